"""A sandbox's first process. It ends, and so does the sandbox, when its input is silent for some seconds.

Modal does not notice that a client was killed. Only the heartbeat uses this input, so no job can delay it.
"""

import os
import select
import signal
import sys


def main(seconds: str) -> None:
    """Return when standard input closes, or has been silent for `seconds`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans may come to it, and must not stay as zombies.
    while select.select([0], [], [], float(seconds))[0] and os.read(0, 4096):
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
