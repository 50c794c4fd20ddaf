"""What evaluated code may read at the levels where it sees the machine's own file tree."""

import os
from collections.abc import Iterable, Iterator

import evolve
from evolve.executor.worker.files import within
from evolve.executor.worker.layout import Layout, around
from evolve.executor.worker.protocol import Start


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
