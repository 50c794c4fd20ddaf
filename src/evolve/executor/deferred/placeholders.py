"""Substitutes for a sandbox that cannot mount anything: folders that hold nothing, and show when they are used."""

import os
import tempfile
from dataclasses import replace
from typing import NamedTuple

from evolve.executor.deferred.base import Substitutes
from evolve.executor.worker.protocol import Start
from evolve.executor.worker.workspace import LISTED_OR_CHANGED

_NOWHERE = "/dev/null/not copied"


class _Placeholder(NamedTuple):
    folder: str
    """The folder of the project that it stands for."""
    link: str
    """One more name of its entries' link, out of the reach of evaluated code."""
    times: tuple[int, int]


class Placeholders(Substitutes):
    """Folders with the right names in them, each of which is a hard link to one symbolic link that leads nowhere.

    No use of one goes unnoticed. The kernel reports when the folder is listed or changed, and a path that leads into it
    sets the link's time of access.
    """

    def prepare(self) -> None:
        """Find the names in each folder. Raise `OSError` if the file system keeps no times of access."""
        link = f"{tempfile.mkdtemp(dir=self._scratch)}/link"
        _make_link(link)
        before = _read_times(link)
        os.path.exists(link)
        if _read_times(link) == before:
            raise OSError("The temporary folder keeps no times of access.")
        self.folders = self._copy.list_deferred()
        self._names = {
            folder: {
                *os.listdir(self._copy.folder / folder),
                *(name for path in listing if (name := path[len(folder) + 1 :]) and "/" not in name),
            }
            for folder, listing in self.folders.items()
        }
        self._by_slot: dict[int, dict[str, _Placeholder]] = {}
        """Each worker's placeholders, by the path at which they were made."""

    def add_to(self, start: Start, slot: int) -> Start:
        """Make a new worker's placeholders, which it moves into its view."""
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
        return replace(super().add_to(start, slot), placeholders={each.folder: path for path, each in made.items()})

    def find_needed(self) -> set[str]:
        """Return the `folders` that evaluated code has used in any way."""
        if (events := self._take_events()) is None:
            return set(self.folders)
        events |= set(map(os.path.dirname, events))
        return {
            each.folder
            for made in self._by_slot.values()
            for path, each in made.items()
            if each.folder in self.folders and (path in events or _read_times(each.link) != each.times)
        }


def _make_link(link: str) -> None:
    os.symlink(_NOWHERE, link)
    os.utime(link, (0, 0), follow_symlinks=False)  # Most systems update a time of access only if it is old.


def _read_times(link: str) -> tuple[int, int]:
    """Return a link's time of access, and the time of the last change, which shows if the first has been set back."""
    status = os.lstat(link)
    return status.st_atime_ns, status.st_ctime_ns
