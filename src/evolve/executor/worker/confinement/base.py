"""What every level of the sandbox must do, and what evaluated code may read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import evolve
from evolve.executor.worker.files import is_within
from evolve.executor.worker.layout import Layout, cover_except
from evolve.executor.worker.protocol import Start


class Supervisor(Protocol):
    """Decides on a child's system calls while it runs."""

    descriptor: int
    """Readable when a call is waiting."""

    def answer(self) -> None:
        """Decide on the call that is waiting."""

    def retry(self) -> None:
        """Go on with the calls that could not be answered at once."""


class Confinement:
    """The base class of sandbox levels, which itself confines nothing.

    Its methods are listed in the order in which they are called.
    """

    def __init__(self, start: Start, layout: Layout) -> None:
        self.start = start
        self.layout = layout

    def before_worker(self) -> None:
        """Prepare the sandbox in the keeper, before it forks the worker."""

    def enter(self) -> Layout:
        """Enter the sandbox, once, in the worker. Return the paths as they are from then on."""
        return self.layout

    def before_child(self) -> None:
        """Prepare for a child. The worker calls this before each fork."""

    def list_descriptors(self) -> list[int]:
        """Return the descriptors that `confine` needs, and closes. The child closes the worker's others first."""
        return []

    def confine(self) -> None:
        """Confine the child. The child calls this before it runs any of the user's code."""

    def wrap_command(self, arguments: Sequence[str]) -> list[str]:
        """Return the command that a child must execute to run `arguments` inside the sandbox."""
        return list(arguments)

    @contextmanager
    def supervise(self) -> Iterator[Supervisor | None]:
        """Yield the supervisor of a child's system calls, if any.

        The worker stays in this block while the child runs.
        """
        yield None


def find_readable_paths(start: Start, layout: Layout, system: Iterable[str]) -> Iterator[str]:
    """Yield the paths that evaluated code may read.

    The user's own project folder holds secrets and the original targets, so it is left out even when a folder above
    it is granted.
    """
    for path in {os.path.realpath(path) for path in (*system, *layout.readable)}:
        if not is_within(path, start.root):
            yield from cover_except(path, start.root, *start.hidden)
    for path in _find_needed_project_paths(start, layout):
        yield from cover_except(os.path.realpath(path), *start.hidden)
    yield from filter(None, (layout.project, layout.first_home, layout.startup, start.tree_folder))


def find_listable_paths(start: Start, layout: Layout) -> Iterator[str]:
    """Yield the folders that evaluated code may list, although it may not read all their entries."""
    folders = map(os.path.realpath, (*layout.listable, *start.read_paths))
    yield from (path for path in folders if not is_within(path, start.root))
    for top in {os.path.realpath(path) for path in (*layout.readable, *_find_needed_project_paths(start, layout))}:
        for path in start.hidden:  # A folder that holds a secret is granted entry by entry, and not itself.
            while path != top and is_within(path, top):
                yield (path := os.path.dirname(path))


def _find_needed_project_paths(start: Start, layout: Layout) -> Iterator[str]:
    """Yield the paths in the user's own project folder that evaluated code must read in place."""
    needed = (*layout.environments, *evolve.__path__, *start.read_paths)
    yield from (path for path in needed if is_within(path, start.root))
    yield from (os.path.join(layout.origin, path) for path in layout.borrowed)
