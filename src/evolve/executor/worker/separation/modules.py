"""Names the project's modules and definitions by their paths, which are the same in both processes."""

import os
import sys
from functools import reduce
from itertools import takewhile
from types import ModuleType
from typing import Any


class ProjectModules:
    """The loaded modules whose files lie under one folder."""

    def __init__(self, folder: str, *, is_loaded: bool = False) -> None:
        """Unless some of the project `is_loaded` already, skip the modules that are, since there may be thousands."""
        self._prefix = folder + os.sep
        self._own = sys.modules["evolve"].__path__[0] + os.sep
        self._by_path: dict[str, ModuleType] = {}
        self._count = 0
        self._last_preloaded = "" if is_loaded else "evolve"
        if not is_loaded:  # A look at any module before this one would copy its page of memory.
            sys.modules["evolve"] = sys.modules.pop("evolve")

    def path_of_file(self, file: object) -> str | None:
        """Return a file's path in the project, or `None` if it belongs to a library."""
        if not isinstance(file, str) or "site-packages" in file or file.startswith(self._own):
            return None
        file = file if os.path.isabs(file) or file.startswith("<") else os.path.abspath(file)
        return os.path.normpath(file.removeprefix(self._prefix)) if file.startswith(self._prefix) else None

    def name_of(self, definition: Any) -> str | None:
        """Return a function or class of the project as `path::qualified name`, and anything else as `None`."""
        module = sys.modules.get(getattr(definition, "__module__", None) or "")
        path = self.path_of_file(vars(module).get("__file__")) if type(module) is ModuleType else None
        return path and f"{path}::{getattr(definition, '__qualname__', '')}"

    def loaded(self) -> dict[str, ModuleType]:
        """Return the project's modules by path."""
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            names = list(takewhile(self._last_preloaded.__ne__, reversed(sys.modules)))
            for module in map(sys.modules.get, ("__main__", *reversed(names))):
                if type(module) is ModuleType and (path := self.path_of_file(vars(module).get("__file__"))):
                    self._by_path.setdefault(path, module)
        return self._by_path

    def add(self, path: str, module: ModuleType) -> None:
        """Name a module that is in `sys.modules` under a name that was already taken."""
        self._by_path[path] = module

    def add_namespace(self, path: str, namespace: dict[str, Any]) -> None:
        """Name a module that is not in `sys.modules`, of which only the variables can be had."""
        holder = type("Module", (), {})()
        holder.__dict__ = namespace
        self._by_path[path] = holder

    def find(self, name: str) -> Any:
        """Return the definition that `name_of` gave this name. Its module must be loaded."""
        path, _, qualified = name.partition("::")
        return reduce(getattr, qualified.split("."), self.loaded()[path])
