"""Redirects imports from the user's own folder into the view.

A copy of this file is the `sitecustomize` of the processes that a candidate starts, so it imports nothing of Evolve.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Importing `typing` would slow the start of each of those processes.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


class Redirection:
    """Maps paths under `root`, but not under `environments`, to the same place under `view`."""

    def __init__(self, root: str, view: str, environments: Sequence[str]) -> None:
        self._root = root
        self._view = view
        self._kept = tuple(folder + "/" for folder in (view, *environments) if folder.startswith(root + "/"))

    def __call__(self, path: str) -> str:
        """Return the path in the view, or `path` itself if it is not redirected."""
        if not os.path.isabs(path) or (path + "/").startswith((self._view + "/", *self._kept)):
            return path
        for form in (os.path.normpath, os.path.realpath):
            if (full := form(path) + "/").startswith(self._root + "/"):
                return path if full.startswith(self._kept) else self._view + full[len(self._root) : -1]
        return path

    def install(self) -> None:
        """Redirect this process's imports into the view."""
        if self._root != self._view:
            sys.path[:] = map(self, sys.path)
            sys.path_hooks.insert(0, self._find_path_finder)
            sys.meta_path[:] = [self._wrap_finder(finder) for finder in sys.meta_path]
            for path in [path for path in sys.path_importer_cache if (path + "/").startswith(self._root + "/")]:
                del sys.path_importer_cache[path]

    def _find_path_finder(self, path: str) -> Any:
        """Return a finder in the view for a path that the script adds to `sys.path` itself."""
        if (moved := self(path)) != path:
            for hook in sys.path_hooks:
                try:
                    return hook(moved)
                except ImportError:
                    continue
        raise ImportError

    def _wrap_finder(self, finder: Any) -> Any:
        """Return a finder whose results are redirected. Python's own finders need no wrapper."""
        built_in = getattr(finder, "__module__", "").startswith(("_frozen_importlib", "importlib."))
        return finder if built_in or not hasattr(finder, "find_spec") else _RedirectedFinder(finder, self)


class _RedirectedFinder:
    """A wrapper for the finder of an editable install, which finds modules without `sys.path`."""

    def __init__(self, finder: Any, redirection: Redirection) -> None:
        self._finder = finder
        self._redirect = redirection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, *context: Any, **keywords: Any) -> ModuleSpec | None:
        """Return the wrapped finder's spec, with its file moved into the view."""
        spec: ModuleSpec | None = self._finder.find_spec(name, *context, **keywords)
        if spec is None or spec.origin is None or (origin := self._redirect(spec.origin)) == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, origin)


def write_startup(folder: str, root: str, view: str, environments: Sequence[str]) -> None:
    """Write the `sitecustomize` module that a subprocess finds when `folder` is on its `PYTHONPATH`."""
    with open(__file__, encoding="utf-8") as source:
        text = f"{source.read()}\n_start_up({root!a}, {view!a}, {tuple(environments)!a})\n"
    with open(os.path.join(folder, "sitecustomize.py"), "w", encoding="utf-8") as copy:
        copy.write(text)


def _start_up(root: str, view: str, environments: Sequence[str]) -> None:
    """Install the redirection in a subprocess, and run the `sitecustomize` that this copy hides, if any."""
    Redirection(root, view, environments).install()
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    hidden = PathFinder.find_spec("sitecustomize", others)
    if hidden is not None and hidden.loader is not None:
        from importlib.util import module_from_spec

        hidden.loader.exec_module(module_from_spec(hidden))
