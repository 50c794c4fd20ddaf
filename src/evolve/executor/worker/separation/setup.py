"""What the worker makes for a separated job before it starts any process: its folders, and the candidate's rules."""

import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from evolve.executor.worker import protocol
from evolve.executor.worker.confinement import kernel, system
from evolve.executor.worker.files import is_within
from evolve.executor.worker.layout import Layout, cover_except
from evolve.executor.worker.protocol import Start
from evolve.executor.worker.separation.file_access import Folders
from evolve.executor.worker.solutions import write_solution
from evolve.program import Job, Separation

_JOBS_PER_RULESET = 16
"""A rule keeps its file's inode, even a deleted one, so a ruleset is not added to for ever."""


def make_folders(job: Job, folders: Folders) -> None:
    """Make the job's folders, with the project as the candidate sees it."""
    separation = job.separation
    assert separation
    os.mkdir(folders.top, 0o700)
    os.mkdir(folders.temporary)
    write_solution(job.solution, folders.temporary)
    with open(folders.job, "wb") as file:
        emptied = dict.fromkeys(separation.candidate_files, b"")
        file.write(protocol.encode(Job(separation=replace(separation, scorer_files={}, candidate_files=emptied))))
    inside = {name: None for name in separation.withheld_files if not name.startswith(("/", "~/"))}
    _link_folder(folders.view, folders.candidate, {**inside, **separation.candidate_files})


def listen(folders: Folders) -> socket.socket | None:
    """Return the socket at which a process that the scorer starts asks for a candidate's, if there can be one."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        with folders.address() as address:
            listener.bind(address)
        listener.listen(128)
    except OSError:
        listener.close()
        return None
    return listener


class CandidateRules:
    """The Landlock rules of the candidate's processes. Those for the files that never change serve several jobs."""

    def __init__(self, start: Start, layout: Layout) -> None:
        self._start, self._layout = start, layout
        self._ruleset: kernel.Ruleset | None = None
        self._jobs = 0
        self._denied: list[str] = []
        self._changing: list[str] = []

    def update(self, separation: Separation, folders: Folders) -> int | None:
        """Return the descriptor of the rules for a job whose folders exist, or `None` if it is to have none."""
        if separation.shares_files or sys.platform != "linux":
            return None
        names = (*separation.withheld_files, *separation.candidate_files)
        denied = [os.path.realpath(folders.path_of(name)) for name in names]
        denied += filter(None, (os.path.dirname(folders.top), self._layout.project, self._layout.first_home))
        try:
            if not self._ruleset or denied != self._denied or self._jobs >= _JOBS_PER_RULESET:
                self._begin(denied)
        except OSError:  # There is no Landlock.
            return None
        assert self._ruleset
        self._jobs += 1
        for top in self._changing:
            self._allow_reading(top)
        for path in (folders.candidate, folders.temporary):
            self._ruleset.allow(path, kernel.WRITE)
        return self._ruleset.fileno()

    def _begin(self, denied: list[str]) -> None:
        """Start a ruleset that leaves out these paths."""
        layout, ruleset = self._layout, kernel.Ruleset(kernel.get_landlock_version())
        if self._ruleset:
            os.close(self._ruleset.fileno())
        self._ruleset, self._denied, self._jobs = ruleset, denied, 0
        own = (layout.view, layout.home, layout.startup, "/proc", "/dev")
        borrowed = (os.path.join(layout.origin, path) for path in layout.borrowed)
        tops = set(map(os.path.realpath, (*system.list_system_paths(self._start), *layout.readable, *own, *borrowed)))
        # Only these are put back after a job, which gives their files new inodes.
        restored = [os.path.realpath(folder) for folder in (layout.view, layout.home)]
        self._changing = [top for top in tops if any(is_within(top, each) or is_within(each, top) for each in restored)]
        for top in tops.difference(self._changing):
            self._allow_reading(top)
        ruleset.allow("/dev", kernel.USE)
        ruleset.allow("/dev/shm", kernel.WRITE)

    def _allow_reading(self, top: str) -> None:
        assert self._ruleset
        with suppress(OSError):
            self._ruleset.allow(top, kernel.LIST)
            for path in cover_except(top, *self._denied):
                self._ruleset.allow(path, kernel.READ)


def _link_folder(source: str, folder: str, special: Mapping[str, bytes | None]) -> None:
    """Fill a new folder with links to the entries of `source`. A `special` path gets other content, or is left out."""
    os.mkdir(folder)
    inner: dict[str, dict[str, bytes | None]] = {}
    for path, content in special.items():
        name, _, rest = path.partition("/")
        inner.setdefault(name, {})[rest] = content
    for name in os.listdir(source):
        original, path = os.path.join(source, name), os.path.join(folder, name)
        if name not in inner:
            os.symlink(original, path)
        elif "" not in inner[name]:
            _link_folder(original, path, inner[name])
        elif (content := inner[name][""]) is not None:
            with open(path, "wb") as file:
                file.write(content)
