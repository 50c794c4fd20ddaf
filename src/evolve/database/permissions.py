"""Keeps what Evolve stores from the machine's other users: it holds source code, prompts and output."""

import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def restrict_to_owner(path: Path) -> None:
    """Take away all rights but the owner's. A path that is missing, read-only or another user's is left as it is."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
