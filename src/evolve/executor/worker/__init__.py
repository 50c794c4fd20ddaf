"""What runs inside a sandbox. It needs only the standard library and Evolve's plain data.

The view is a worker's writable copy of the project. There are four kinds of process:

keeper          outlives the worker, and ends all that it started
└─ server       the worker: stays warm, holds the view, answers one job at a time
   ├─ child     confined: runs the user's script, or in a separated job the scorer or the candidate
   └─ template  confined: has done slow work once, and forks children that the server adopts
"""

import os

MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
"""The script that starts a worker."""
