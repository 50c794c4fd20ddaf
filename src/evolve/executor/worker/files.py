"""Operations on folders that a candidate may have left in any state."""

import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress

# Found now, before the project's folders are on PATH.
_CHMOD, _RM = (shutil.which(name, path=os.defpath) or shutil.which(name) or name for name in ("chmod", "rm"))


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies under it. Only the text is compared, and links are not followed."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def remove(path: str) -> None:
    """Remove whatever is at `path`, following no link."""
    try:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return
    if not is_folder:
        os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # Locked or very deep folders.
        subprocess.run([_CHMOD, "-R", "u+rwX", path], env={}, check=False)
        subprocess.run([_RM, "-rf", path], env={}, check=True)


def walk_statuses(paths: Iterable[str]) -> Iterator[os.stat_result]:
    """Yield the status of everything at or under these paths, skipping what vanishes or cannot be read."""
    pending = list(paths)
    while pending:
        path = pending.pop()
        with suppress(OSError):
            status = os.lstat(path)
            yield status
            if stat.S_ISDIR(status.st_mode):
                pending += [os.path.join(path, name) for name in os.listdir(path)]
