"""Finds the installed modules that a candidate imports and that the worker has not loaded.

The answer depends only on the job, so a program gets the same modules whatever ran before it.
"""

import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property, lru_cache
from importlib.machinery import PathFinder, all_suffixes

from evolve.executor.worker.protocol import Start
from evolve.program import Job

_SETS_VARIABLES = re.compile(
    rb"\benviron(?:\[[^\]]*\]\s*=(?!=)|\.(?:setdefault|update|pop)\b)|\b(?:putenv|load_dotenv)\b"
)
"""A library may read a variable when it is imported, so such code must run before that."""


class BroughtModules:
    """Finds the modules that a job may have loaded beforehand. `own_names` are those that the project has."""

    def __init__(self, start: Start, view: str, own_names: Iterable[str]) -> None:
        self._files = [os.path.join(view, path) for path in start.modules]
        nested = (part for path in start.modules for part in path.removesuffix(".py").split("/"))
        self._skipped = {*own_names, *nested, *sys.stdlib_module_names, "evolve"}
        self._resolve = lru_cache(4096)(_find_installed_module)

    def find(self, job: Job) -> tuple[str, ...]:
        """Return the modules' names. The view must hold no candidate's files."""
        if job.afresh or not job.imports:
            return ()
        wanted = (name for name in job.imports if name.partition(".")[0] not in self._skipped)
        found = {module for name in wanted if (module := self._resolve(name)) and module not in sys.modules}
        sources = (content for path, content in job.files.items() if path.endswith(".py"))
        if not found or any(map(_SETS_VARIABLES.search, sources)) or self._sets_variables:
            return ()
        return tuple(sorted(name for name in found if not any(other.startswith(f"{name}.") for other in found)))

    @cached_property
    def _sets_variables(self) -> bool:
        """Whether the project's own code sets environment variables."""
        for path in filter(os.path.isfile, self._files):
            with open(path, "rb") as file:
                if _SETS_VARIABLES.search(file.read()):
                    return True
        return False


def _find_installed_module(name: str) -> str | None:
    """Return the longest start of a dotted name that is a module on the worker's own paths. Nothing is imported."""
    module, *parts = name.split(".")
    spec = PathFinder.find_spec(module) if module.isidentifier() else None
    if spec is None or spec.origin is None:
        return None
    folder = os.path.dirname(spec.origin) if spec.submodule_search_locations else None
    for part in parts:
        if not folder or not part.isidentifier() or part == "__main__":
            break
        path = os.path.join(folder, part)
        folder = path if os.path.isfile(os.path.join(path, "__init__.py")) else None
        if folder or any(os.path.isfile(path + suffix) for suffix in all_suffixes()):
            module += f".{part}"
    return module
