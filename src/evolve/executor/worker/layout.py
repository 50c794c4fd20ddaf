"""Where a worker's folders are, and what else evaluated code may read."""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import evolve
from evolve.executor.worker import imports
from evolve.executor.worker.files import is_within, remove
from evolve.executor.worker.protocol import Start


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Paths as the worker sees them."""

    view: str
    home: str
    temporary: str
    shared_memory: str
    extra: tuple[str, ...] = ()
    """Further writable folders."""
    startup: str
    """Holds the `sitecustomize` module that redirects a subprocess's imports into the view."""
    project: str | None
    first_home: str | None
    origin: str
    """The user's own folder, of which only `borrowed` can be read."""
    borrowed: tuple[str, ...]
    """What the view links to in `origin`, relative to both: large data, the interpreter, some of `read_paths`."""
    substituted: tuple[str, ...] = ()
    """The folders of the view that are placeholders, relative to it."""
    environments: tuple[str, ...]
    """The interpreter's own folders. Inside the project they are not the user's code."""
    readable: tuple[str, ...]
    """What evaluated code needs or was granted outside the project, the system's folders aside."""
    listable: tuple[str, ...]
    """Folders of which only some entries are `readable`."""

    @property
    def writable(self) -> tuple[str, ...]:
        """The folders that evaluated code may write to."""
        return (self.view, self.home, self.temporary, self.shared_memory, *self.extra)

    def is_project_file(self, path: str) -> bool:
        """Return whether a path is in the view, and not in a Python environment there."""
        inner = (folder for folder in self.environments if is_within(folder, self.view))
        return is_within(path, self.view) and not any(is_within(path, folder) for folder in inner)


def make_layout(start: Start) -> Layout:
    """Create the worker's empty folders, and return their layout."""
    environments = find_environments(start.root)
    needed = [*environments, *evolve.__path__, *start.read_paths]
    inside = [path for path in needed if is_within(path, start.root) and path != start.root]
    folders = [
        path
        for path in find_import_folders([*start.import_paths, *sys.path])
        if os.path.exists(path) and not any(is_within(path, known) for known in (start.root, *environments))
    ]
    tools = [sys.executable, start.packages or "", *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
    layout = Layout(
        view=start.view_folder,
        home=start.home_folder,
        temporary=os.path.join(start.folder, "tmp"),
        shared_memory=os.path.join(start.folder, "shm"),
        startup=os.path.join(start.folder, "startup"),
        project=start.project,
        first_home=start.home,
        origin=start.root,
        borrowed=(*start.linked, *_find_missing_from_snapshot(inside, start)),
        substituted=tuple(start.placeholders),
        environments=environments,
        readable=tuple(path for path in (*needed, *tools, *_list_importable(folders)) if os.path.isabs(path)),
        listable=tuple(filter(os.path.isdir, folders)),
    )
    remove(start.folder)
    for folder in (*layout.writable, layout.startup):
        os.makedirs(folder)
    for path, placeholder in start.placeholders.items():
        os.makedirs(os.path.dirname(place := os.path.join(layout.view, path)), exist_ok=True)
        os.rename(placeholder, place)
    imports.write_startup(layout.startup, start.root, layout.view, environments)
    _link_neighbours(start)
    return layout


def cover_except(path: str, *hidden: str) -> Iterator[str]:
    """Yield the fewest paths that cover `path` and leave out all of `hidden`."""
    if not (inside := [each for each in hidden if is_within(each, path)]):
        yield path
    elif path not in inside and os.access(path, os.R_OK):
        for entry in os.scandir(path):
            if not entry.is_symlink():
                yield from cover_except(entry.path, *inside)


def find_import_folders(paths: Iterable[str]) -> Iterator[str]:
    """Yield the absolute paths among `paths`, and the locations of editable installs that use a finder."""
    yield from filter(os.path.isabs, paths)
    for name, module in sys.modules.copy().items():
        if name.startswith("__editable__"):  # setuptools installs some layouts with a finder and no path.
            for path in getattr(module, "MAPPING", {}).values():
                yield from (path, path + ".py")


def find_environments(root: str) -> tuple[str, ...]:
    """Return the interpreter's own folders, except the project's top folder `root`."""
    folders = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix, *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return tuple(sorted({form for folder in folders for form in (folder, os.path.realpath(folder))} - {root}))


def _list_importable(folders: Iterable[str]) -> Iterator[str]:
    """Yield the entries of import folders, without hidden files and `evolve.json`.

    An import path is often the top of another repository, with its own secrets.
    """
    for folder in folders:
        if not os.path.isdir(folder):
            yield folder
        elif os.access(folder, os.R_OK):
            names = (name for name in os.listdir(folder) if not name.startswith(".") and name != "evolve.json")
            yield from (os.path.join(folder, name) for name in names)


def _find_missing_from_snapshot(paths: Iterable[str], start: Start) -> Iterator[str]:
    """Yield the parts of these project paths that the snapshot lacks, relative to the project."""
    found: list[str] = []
    pending = sorted(set(paths), reverse=True)
    while pending and start.project:
        path = pending.pop()
        relative = os.path.relpath(path, start.root)
        copy = os.path.join(start.project, relative)
        if not os.path.exists(path) or path in start.hidden or any(is_within(path, other) for other in found):
            continue
        if not os.path.lexists(copy) or (os.path.islink(copy) and os.path.realpath(path) == path):
            found.append(path)
            yield relative
        elif os.path.isdir(path) and not os.path.islink(path) and path not in evolve.__path__:
            pending += [os.path.join(path, name) for name in os.listdir(path) if name != "__pycache__"]


def _link_neighbours(start: Start) -> None:
    """Link the `read_paths` outside the project around the view, so that paths such as `../data` work."""
    for granted in sorted(start.read_paths):
        for path in cover_except(granted, start.root):
            link = start.tree_folder + path
            if not is_within(path, start.root) and os.path.realpath(link) == link and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)
