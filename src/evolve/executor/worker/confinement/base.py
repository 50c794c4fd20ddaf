"""What every level of the sandbox must do, and what evaluated code may read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import evolve
from evolve.executor.worker.files import within
from evolve.executor.worker.layout import Layout, around
from evolve.executor.worker.protocol import Start


class Supervisor(Protocol):
    """Decides on a child's system calls while it runs."""

    descriptor: int
    """Readable when a call is waiting."""

    def answer(self) -> None: ...

    def retry(self) -> None:
        """Go on with the calls that could not be answered at once."""


class Confinement:
    """The steps in the order that they are taken. As it stands, it confines nothing."""

    def __init__(self, start: Start, layout: Layout) -> None:
        self.start = start
        self.layout = layout

    def before_worker(self) -> None:
        """In the keeper, before it forks the worker."""

    def enter(self) -> Layout:
        """In the worker, once. Returns where things are from then on."""
        return self.layout

    def before_child(self) -> None:
        """In the worker, before each fork."""

    def confine(self) -> None:
        """In the child, before any of the user's code."""

    def command(self, arguments: Sequence[str]) -> list[str]:
        """In a child that goes on to another program: what to execute."""
        return list(arguments)

    @contextmanager
    def supervising(self) -> Iterator[Supervisor | None]:
        """In the worker, for as long as the child runs."""
        yield None


def readable_paths(start: Start, layout: Layout, system: Iterable[str]) -> Iterator[str]:
    """The user's own folder holds secrets and the old targets, so a grant of a folder above it leaves it out."""
    for path in {os.path.realpath(path) for path in (*system, *layout.readable)}:
        if not within(path, start.root):
            yield from around(path, start.root, *start.hidden)
    for path in _in_the_project(start, layout):
        yield from around(os.path.realpath(path), *start.hidden)
    yield from filter(None, (layout.project, layout.first_home, layout.startup, start.tree_folder))


def listable_paths(start: Start, layout: Layout) -> Iterator[str]:
    folders = map(os.path.realpath, (*layout.listable, *start.read_paths))
    yield from (path for path in folders if not within(path, start.root))
    for top in {os.path.realpath(path) for path in (*layout.readable, *_in_the_project(start, layout))}:
        for path in start.hidden:  # A folder that holds a secret is granted entry by entry, and not itself.
            while path != top and within(path, top):
                yield (path := os.path.dirname(path))


def _in_the_project(start: Start, layout: Layout) -> Iterator[str]:
    needed = (*layout.environments, *evolve.__path__, *start.read_paths)
    yield from (path for path in needed if within(path, start.root))
    yield from (os.path.join(layout.origin, path) for path in layout.borrowed)
