"""A temporary folder that goes away even if its owner is killed."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# `read` returns at a line, or once every holder of the pipe has ended.
_REMOVE = 'read line; exec <&-; rm -rf "$1" || { chmod -R u+rwX "$1"; rm -rf "$1"; }'
# Ray kills an actor's children with it, so this one leaves its parent.
_REMOVE_DETACHED = f"exec 3<&0; {{ exec <&3 3<&-; {_REMOVE}; }} &"


class Scratch:
    """A temporary folder that is removed even if this process is killed.

    The folder at `path` lasts until `remove`, or until this process and all that inherit `hold` have ended.
    """

    def __init__(self) -> None:
        parent = "/tmp" if sys.platform == "darwin" else None  # Its usual one leaves no room for a socket's name.
        self.path = Path(tempfile.mkdtemp(prefix="evolve-", dir=parent)).resolve()
        waiting, self.hold = os.pipe()
        self._remover = _start_remover(_REMOVE, self.path, waiting)
        os.close(waiting)

    def remove(self) -> None:
        """Remove the folder, and wait until it is gone."""
        with suppress(BrokenPipeError):
            os.write(self.hold, b"\n")
        os.close(self.hold)
        self._remover.wait()


class SharedScratch(Scratch):
    """A reference to a temporary folder that is removed when its last reference is released.

    Creating one raises `OSError` if that has already happened.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.hold = os.open(path / "hold", os.O_WRONLY | os.O_NONBLOCK)

    @classmethod
    def adopt(cls, path: Path) -> "SharedScratch":
        """Make an existing folder temporary, and return the first reference to it."""
        os.mkfifo(path / "hold")
        waiting = os.open(path / "hold", os.O_RDONLY | os.O_NONBLOCK)
        scratch = cls(path)
        os.set_blocking(waiting, True)
        _start_remover(_REMOVE_DETACHED, scratch.path, waiting).wait()
        os.close(waiting)
        return scratch

    def remove(self) -> None:
        """Release this reference. The folder is removed if it was the last."""
        os.close(self.hold)


def _start_remover(script: str, path: Path, waiting: int) -> "subprocess.Popen[bytes]":
    """Start a shell that removes `path` once the pipe `waiting` gives a line or is closed."""
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "evolve-scratch", path],
        stdin=waiting,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])},
        start_new_session=True,
    )
