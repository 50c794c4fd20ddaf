"""What runs inside a sandbox. It needs only the standard library and Evolve's plain data.

The view is a worker's writable copy of the project. There are three kinds of process:

keeper        outlives the worker, and ends all that it started
└─ server     the worker: stays warm, holds the view, answers one job at a time
   └─ child   one for each job: confined, and runs the user's script
"""

import os

MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
"""The script that starts a worker."""
