"""What workers get in place of the folders that have not been copied."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from evolve.executor.worker.protocol import Start
from evolve.executor.worker.workspace import ChangeQueue
from evolve.source.project_copy import Listing, ProjectCopy, list_parents


class Substitutes(ABC):
    """The base class of substitutes for a copy's deferred folders, for the workers of one executor.

    Creating them, `prepare` and `add_to` raise `OSError` if the system lacks what they need.
    """

    def __init__(self, copy: ProjectCopy, scratch: Path) -> None:
        self._copy = copy
        self._scratch = scratch
        self._changes = ChangeQueue()
        self.folders: dict[str, Listing] = {}
        """The folders that have a substitute. The executor removes those that it copies."""

    @property
    def descriptor(self) -> int:
        """Readable when `find_needed` may have something new."""
        return self._changes.descriptor

    @property
    def read_in_place(self) -> dict[str, Listing]:
        """Those of `folders` in which evaluated code reads the user's own files."""
        return {}

    @abstractmethod
    def prepare(self) -> None:
        """Fill in `folders`, and make what all workers share."""

    def add_to(self, start: Start, slot: int) -> Start:
        """Make a new worker's own substitutes, and return its first message with them."""
        inside = tuple(f"{folder}/" for folder in self.folders)
        return replace(start, linked=tuple(path for path in start.linked if not path.startswith(inside)))

    @abstractmethod
    def find_needed(self) -> set[str]:
        """Return the `folders` that must be copied, since their substitutes may no longer give the same results."""

    def select_holding(self, paths: Iterable[str]) -> set[str]:
        """Return the `folders` that hold any of these paths."""
        return {folder for path in paths for folder in list_parents(path) if folder in self.folders}

    def close(self) -> None:
        """Stop watching for changes."""
        os.close(self._changes.descriptor)

    def _take_events(self) -> set[str] | None:
        """Return the paths that the kernel has reported since the last call, or `None` if it has lost some."""
        changes = self._changes
        changes.read()
        paths = changes.paths | changes.folders
        changes.paths.clear()
        changes.folders.clear()
        return paths if changes.complete else None
