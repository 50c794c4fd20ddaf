"""Keeps the scorer's files from the candidate."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from evolve.executor.worker.confinement import kernel
from evolve.executor.worker.files import is_within, remove
from evolve.executor.worker.separation.facts import Facts
from evolve.program import Separation

_LONGEST_ADDRESS = 100
_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGING_EVENTS = {"os.remove": 1, "os.truncate": 1, "os.chmod": 1, "os.rename": 2, "os.link": 2}
"""Each audit event that changes files, with how many of its first arguments are paths."""


class Folders:
    """The folders of one separated job, and the names by which facts know the files in them."""

    def __init__(self, view: str, top: str = "") -> None:
        """By default, `top` has one name in every job, since a script's start that is reused may have noted it."""
        self.view = view
        self.top = top = top or os.path.join(os.environ["TMPDIR"], ".job")
        self.candidate = os.path.join(top, "project")
        """The project as the candidate sees it."""
        self.temporary = os.path.join(top, "tmp")
        self.facts = os.path.join(top, "facts")
        self.job = os.path.join(top, "job")
        self._home = os.environ.get("HOME", "")

    @contextmanager
    def address(self) -> Iterator[str]:
        """Yield the address at which a new process of the scorer's finds the candidate. It must be short."""
        descriptor = os.open(self.top, os.O_RDONLY)
        try:
            is_long = len(os.fsencode(self.top)) > _LONGEST_ADDRESS
            yield os.path.join(f"/proc/self/fd/{descriptor}" if is_long else self.top, "s")
        finally:
            os.close(descriptor)

    def name_of(self, path: str, granted: Collection[str]) -> str | None:
        """Return a data file's path in the project, under `~` or in a granted folder, and `None` for any other."""
        path = os.path.abspath(path)
        if "site-packages" in path or "__pycache__" in path or is_within(path, sys.modules["evolve"].__path__[0]):
            return None
        for folder, prefix in ((self.candidate, ""), (self.view, ""), (self._home, "~/")):
            if folder and is_within(path, folder):
                return prefix + os.path.relpath(path, folder)
        return path if any(is_within(path, folder) for folder in granted) else None

    def path_of(self, name: str) -> str:
        """Return where the scorer has the file of this name."""
        return os.path.join(self._home, name[2:]) if name.startswith("~/") else os.path.join(self.view, name)


def watch_files(on_open: Callable[[str, bool], None]) -> None:
    """Call `on_open` with each path that Python opens or changes, and with whether it writes there."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect"):
            paths, writes = arguments[:1], event == "open" and bool(arguments[2] & _WRITING)
        elif event in _CHANGING_EVENTS:
            paths, writes = arguments[: _CHANGING_EVENTS[event]], True
        else:
            return
        for path in paths:
            if isinstance(path, str | bytes | os.PathLike):
                on_open(os.fsdecode(path), writes)

    sys.addaudithook(audit)


class CandidateFiles:
    """Limits what the candidate's process may open."""

    def __init__(self, separation: Separation, folders: Folders, facts: Facts) -> None:
        self._separation = separation
        self._folders = folders
        self._facts = facts
        self._withheld = frozenset(separation.withheld_files)
        self._written: set[str] = set()

    def confine(self, rules: int | None) -> None:
        """Limit this process and all that it starts. Without the Landlock `rules`, the audit hook is all that holds."""
        os.environ.update(dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "MPLCONFIGDIR"), self._folders.temporary))
        if rules is not None:
            kernel.forbid_new_privileges()
            kernel.enforce_ruleset(rules)
            self._facts.note("landlock")
        watch_files(self._check)

    def remove_new_files(self) -> None:
        """Delete what the candidate has written, so that a file cannot carry a result to the next timed call."""
        written, self._written = self._written, set()
        for path in written if not self._facts.is_survey else ():
            name = self._folders.name_of(path, ())
            is_own = is_within(path, self._folders.top) or is_within(path, "/dev/shm")
            if is_own and not self._facts.has("writes", name or "") and name not in self._separation.candidate_files:
                self._facts.note("guarded")
                remove(path)
        self._written.clear()

    def _check(self, path: str, writes: bool) -> None:
        folders, separation = self._folders, self._separation
        if path == folders.temporary:  # A file with no name, which nobody can open again.
            return
        name = folders.name_of(path, separation.granted)
        is_scorers_source = name in separation.candidate_files and not is_within(os.path.abspath(path), folders.top)
        if name in self._withheld or is_scorers_source:
            self._facts.note("guarded")
            raise PermissionError(
                f"{name} is a file that only the scorer uses, so a candidate may not open it. "
                "The `share` setting can allow that."
            )
        if writes:
            self._written.add(os.path.abspath(path))
        if self._facts.is_survey and (name or writes):
            self._facts.note("writes" if writes else "reads", name or "")
