"""Runs the user's script in this process as `python script.py` or `python -m module` would."""

import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, FrozenImporter, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType

from evolve.executor.worker.files import is_within
from evolve.executor.worker.protocol import Start

_ALWAYS_LOADED = frozenset({"__main__", "abc", "codecs", "encodings", "evolve", "io", "os", "site", "stat"})


class Script:
    """The user's script, as it runs in the view. `redirect` maps a path under the user's own folder into the view."""

    def __init__(self, start: Start, view: str, redirect: Callable[[str], str]) -> None:
        self.entry_point = start.entry_point
        self.view = view
        self._module = start.module
        self._path = os.path.join(view, start.script)
        self._cwd = os.path.normpath(os.path.join(view, start.cwd))
        self._arguments = [_redirect_argument(argument, redirect) for argument in start.arguments]
        self._first_import_path = self._cwd if start.module else os.path.dirname(os.path.realpath(self._path))
        searched = [self._first_import_path, *map(redirect, start.import_paths)]
        self.own_names = {name for folder in searched if is_within(folder, view) for name in _list_module_names(folder)}

    def run(self) -> None:
        """Run the script as `__main__`, with the user's arguments and working folder."""
        os.makedirs(self._cwd, exist_ok=True)  # The user may have been in an excluded folder.
        os.chdir(self._cwd)
        os.environ["PWD"] = self._cwd
        sys.path.insert(0, self._first_import_path)
        self._forget_shadowed_modules()
        sys.argv = [self._path if self._module else os.path.relpath(self._path, self._cwd), *self._arguments]
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __file__=self._path, __cached__=None)
        exec(self._load_module_code(self._module, main) if self._module else self._load_script_code(main), vars(main))

    def _load_script_code(self, main: ModuleType) -> CodeType:
        main.__loader__ = SourceFileLoader("__main__", self._path)
        with open(self._path, "rb") as file:
            return compile(file.read(), self._path, "exec", dont_inherit=True)

    def _load_module_code(self, name: str, main: ModuleType) -> CodeType:
        spec = find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = find_spec(f"{name}.__main__")
        code: CodeType | None = spec.loader.get_code(spec.name) if spec else None  # type: ignore[union-attr]
        if spec is None or code is None:
            raise ModuleNotFoundError(f"No module named {name!r}")
        vars(main).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent, __file__=spec.origin)
        return code

    def _forget_shadowed_modules(self) -> None:
        """Unload the modules whose names the project also uses.

        For example, the user's `queue.py` must win over the `queue` that the worker has loaded.
        """
        if shadowed := self.own_names & sys.modules.keys():
            for name in [name for name in sys.modules.copy() if name.partition(".")[0] in shadowed]:
                del sys.modules[name]


def _list_module_names(folder: str) -> set[str]:
    """Return the modules and packages in a folder that can shadow a loaded module."""
    entries = os.listdir(folder) if os.path.isdir(folder) else []
    names = {entry.removesuffix(".py") for entry in entries if entry.endswith(".py")}
    names |= {entry for entry in entries if os.path.exists(os.path.join(folder, entry, "__init__.py"))}
    return {
        name
        for name in names - _ALWAYS_LOADED
        if not (BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name))
    }


def _redirect_argument(argument: str, redirect: Callable[[str], str]) -> str:
    """Return a command-line argument with any path into the project moved into the view."""
    flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
    moved = redirect(value) if "\0" not in value else value
    if value.endswith("/") and not moved.endswith("/"):
        moved += "/"
    return flag + equals + moved
