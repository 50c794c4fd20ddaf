"""What workers get in place of the folders that have not been copied: folders that show when they are used."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from evolve.executor.worker.protocol import Start
from evolve.executor.worker.workspace import LISTED_OR_CHANGED, ChangeQueue
from evolve.source.project_copy import ProjectCopy, list_parents

_NOWHERE = "/dev/null/not copied"
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".mk", "")
_FOLLOWS_NO_LINK = re.compile(rb"""\blstat\(|["'](?:find|du|stat)["']|(?<![\w.])(?:find|du|stat) +(?:[-"'$\\{]|\S*/)""")


class _Placeholder(NamedTuple):
    folder: str
    """The folder of the project that it stands for."""
    link: str
    """One more name of its entries' link, out of the reach of evaluated code."""
    times: tuple[int, int]


class Placeholders:
    """Folders with the right names in them, each of which is a hard link to one symbolic link that leads nowhere.

    The kernel reports when such a folder is listed or changed, and a path that leads into it sets the link's time of
    access. Only `lstat` of a known name goes unnoticed, which `find_inspected` is for.

    Creating them, `prepare` and `add_to` raise `OSError` if the system lacks what they need.
    """

    def __init__(self, copy: ProjectCopy, scratch: Path) -> None:
        self._copy = copy
        self._scratch = scratch
        self._changes = ChangeQueue()
        self.folders: set[str] = set()
        """The folders that have a placeholder. The executor removes those that it copies."""

    @property
    def descriptor(self) -> int:
        """Readable when `find_needed` may have something new."""
        return self._changes.descriptor

    def prepare(self) -> None:
        """Find the names in each folder. Raise `OSError` if the file system keeps no times of access."""
        link = f"{tempfile.mkdtemp(dir=self._scratch)}/link"
        _make_link(link)
        before = _read_times(link)
        os.path.exists(link)
        if _read_times(link) == before:
            raise OSError("The temporary folder keeps no times of access.")
        deferred = self._copy.list_deferred()
        self.folders = set(deferred)
        self._names = {
            folder: {
                *os.listdir(self._copy.folder / folder),
                *(name for path in listing if (name := path[len(folder) + 1 :]) and "/" not in name),
            }
            for folder, listing in deferred.items()
        }
        self._by_slot: dict[int, dict[str, _Placeholder]] = {}
        """Each worker's placeholders, by the path at which they were made."""

    def add_to(self, start: Start, slot: int) -> Start:
        """Make a new worker's placeholders, which it moves into its view, and return its first message with them."""
        made = self._by_slot[slot] = {}
        for folder in self.folders:
            own = tempfile.mkdtemp(dir=self._scratch)
            path, link = f"{own}/folder", f"{own}/link"
            os.mkdir(path)
            _make_link(link)
            for name in self._names[folder]:
                os.link(link, f"{path}/{name}", follow_symlinks=False)
            self._changes.watch(path, LISTED_OR_CHANGED)
            made[path] = _Placeholder(folder, link, _read_times(link))
        inside = tuple(f"{folder}/" for folder in self.folders)
        return replace(
            start,
            linked=tuple(path for path in start.linked if not path.startswith(inside)),
            placeholders={each.folder: path for path, each in made.items()},
        )

    def find_needed(self) -> set[str]:
        """Return the `folders` that evaluated code has used in any way."""
        changes = self._changes
        changes.read()
        if not changes.complete:
            return set(self.folders)
        events = changes.paths | changes.folders
        events |= set(map(os.path.dirname, events))
        changes.paths.clear()
        changes.folders.clear()
        return {
            each.folder
            for made in self._by_slot.values()
            for path, each in made.items()
            if each.folder in self.folders and (path in events or _read_times(each.link) != each.times)
        }

    def select_holding(self, paths: Iterable[str]) -> set[str]:
        """Return the `folders` that hold any of these paths."""
        return {folder for path in paths for folder in list_parents(path) if folder in self.folders}

    def close(self) -> None:
        """Stop watching for changes."""
        os.close(self._changes.descriptor)


def find_inspected(copy: ProjectCopy, command: str) -> Iterator[str]:
    """Yield the deferred folders that the command or a copied script names, if it uses `find`, `du`, `stat` or `lstat`.

    Those follow no link, so `find data/train` would find nothing in a placeholder, and leave no trace.
    """
    names = {folder: os.fsencode(PurePosixPath(folder).name) for folder in copy.list_deferred()}
    for text in filter(_FOLLOWS_NO_LINK.search, chain([os.fsencode(command)], _read_scripts(copy.folder))):
        yield from (folder for folder, name in names.items() if name in text)


def _read_scripts(folder: Path) -> Iterator[bytes]:
    for parent, _, names in os.walk(folder):
        for name in names:
            if os.path.splitext(name)[1] in _SCRIPT_SUFFIXES and not (file := Path(parent, name)).is_symlink():
                with suppress(OSError):
                    yield file.read_bytes()


def _make_link(link: str) -> None:
    os.symlink(_NOWHERE, link)
    os.utime(link, (0, 0), follow_symlinks=False)  # Most systems update a time of access only if it is old.


def _read_times(link: str) -> tuple[int, int]:
    """Return a link's time of access, and the time of the last change, which shows if the first has been set back."""
    status = os.lstat(link)
    return status.st_atime_ns, status.st_ctime_ns
