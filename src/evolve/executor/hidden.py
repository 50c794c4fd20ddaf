"""Finds the secrets in the folders that evaluated code may read in place: `read_paths` and the import paths.

A worker cannot do this itself, since it must not import the libraries that detect secrets.
"""

import os
import site
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path

from evolve.executor.worker.files import is_within
from evolve.executor.worker.layout import find_import_folders
from evolve.source.secret_files import has_secret_name, is_secret
from evolve.source.snapshot import is_environment

_MAX_ENTRIES = 20_000
"""How many entries are searched under each folder, breadth first. A data set may have millions."""
_MAY_HOLD_KEYS = ("evolve.json", ".evolve", ".git", ".hg", ".svn")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")
"""Reading a file there may never end."""


def find_hidden(root: str, read_paths: Sequence[Path], import_paths: Sequence[str]) -> tuple[str, ...]:
    """Return the real paths of the secret files and folders to hide.

    A path that `read_paths` names directly is not hidden.
    """
    granted = {os.path.realpath(path) for path in read_paths}
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    editable = dropwhile(lambda path: path not in sites, sys.path)  # What comes before is not on a worker's path.
    imported = {os.path.realpath(path) for path in find_import_folders([*import_paths, *editable])}
    known = [os.path.realpath(path) for path in (root, *sites)]
    folders = granted | {path for path in imported if not any(is_within(path, other) for other in known)}
    opened = [
        path for path in granted if has_secret_name(f"{_keep_last_two_names(path)}/") or path.endswith(_MAY_HOLD_KEYS)
    ]
    found = {path for folder in folders for path in _find_secrets(folder, root)}
    found = {path for path in found if not any(is_within(path, other) for other in opened)}
    return tuple(sorted(part for path in found for part in _exclude_granted(path, {root, *folders})))


def _find_secrets(top: str, root: str) -> Iterator[str]:
    """Yield the secret files and folders under `top`, skipping the project at `root`."""
    by_content = find_spec("detect_secrets") is not None  # A cluster's node need not have Evolve's dependencies.
    if any(is_within(top, folder) for folder in _KERNEL_FOLDERS):
        return
    pending, left = deque([(top, f"{os.path.basename(top)}/")]), _MAX_ENTRIES
    while pending and left > 0:
        folder, prefix = pending.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in () if is_environment(Path(folder)) else entries:
                if (left := left - 1) < 0:
                    break
                if entry.is_symlink() or entry.path in (root, *_KERNEL_FOLDERS) or entry.name == "__pycache__":
                    continue
                path = prefix + entry.name + ("/" if entry.is_dir() else "")
                if entry.name in _MAY_HOLD_KEYS or is_secret(path, entry, by_content=by_content):
                    yield entry.path
                elif entry.is_dir():
                    pending.append((entry.path, path))


def _exclude_granted(path: str, granted: set[str]) -> Iterator[str]:
    """Yield the parts of the secret at `path` that the user has not granted."""
    if not any(is_within(other, path) for other in granted):
        yield path
    elif path not in granted:
        with suppress(OSError), os.scandir(path) as entries:
            yield from (
                part for entry in entries if not entry.is_symlink() for part in _exclude_granted(entry.path, granted)
            )


def _keep_last_two_names(path: str) -> str:
    """Return a path's name with its parent's. Folders further up do not tell whether it is a secret."""
    return "/".join(path.split("/")[-2:])
