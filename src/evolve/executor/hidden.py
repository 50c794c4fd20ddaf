"""Finds the secrets in the folders that evaluated code may read in place: `read_paths` and the import paths.

A worker cannot do this itself, since it must not import the libraries that know a secret.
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

from evolve.executor.worker.files import within
from evolve.executor.worker.layout import import_folders
from evolve.source.secret_files import has_secret_name, is_secret
from evolve.source.snapshot import is_environment

MOST_ENTRIES = 20_000
"""Searched in each folder, nearest the top first. A data set may have millions."""
_MAY_HOLD_KEYS = ("evolve.json", ".evolve", ".git", ".hg", ".svn")
_OF_THE_KERNEL = ("/proc", "/sys", "/dev/fd")
"""Reading a file there may never end."""


def find_hidden(root: str, read_paths: Sequence[Path], import_paths: Sequence[str]) -> tuple[str, ...]:
    """The real paths of those secret files and folders. One that `read_paths` names itself is not among them."""
    granted = {os.path.realpath(path) for path in read_paths}
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    editable = dropwhile(lambda path: path not in sites, sys.path)  # What comes before is not on a worker's path.
    imported = {os.path.realpath(path) for path in import_folders([*import_paths, *editable])}
    known = [os.path.realpath(path) for path in (root, *sites)]
    folders = granted | {path for path in imported if not any(within(path, other) for other in known)}
    opened = [path for path in granted if has_secret_name(f"{_short(path)}/") or path.endswith(_MAY_HOLD_KEYS)]
    found = {path for folder in folders for path in _secrets_in(folder, root)}
    found = {path for path in found if not any(within(path, other) for other in opened)}
    return tuple(sorted(part for path in found for part in _less(path, {root, *folders})))


def _secrets_in(top: str, root: str) -> Iterator[str]:
    by_content = find_spec("detect_secrets") is not None  # A cluster's node need not have Evolve's dependencies.
    if any(within(top, folder) for folder in _OF_THE_KERNEL):
        return
    pending, left = deque([(top, f"{os.path.basename(top)}/")]), MOST_ENTRIES
    while pending and left > 0:
        folder, prefix = pending.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in () if is_environment(Path(folder)) else entries:
                if (left := left - 1) < 0:
                    break
                if entry.is_symlink() or entry.path in (root, *_OF_THE_KERNEL) or entry.name == "__pycache__":
                    continue
                path = prefix + entry.name + "/" * entry.is_dir()
                if entry.name in _MAY_HOLD_KEYS or is_secret(path, entry, by_content=by_content):
                    yield entry.path
                elif entry.is_dir():
                    pending.append((entry.path, path))


def _less(path: str, granted: set[str]) -> Iterator[str]:
    """The parts of a secret that are not granted."""
    if not any(within(other, path) for other in granted):
        yield path
    elif path not in granted:
        with suppress(OSError), os.scandir(path) as entries:
            yield from (part for entry in entries if not entry.is_symlink() for part in _less(entry.path, granted))


def _short(path: str) -> str:
    """Its name and its parent's. The folders further up say nothing about it."""
    return "/".join(path.split("/")[-2:])
