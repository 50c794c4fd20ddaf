"""Finds the module variables that a target reads and the project changes, and makes calls in which they differ."""

import ast
import inspect
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode
from evolve.scorers.function.sandboxed.inputs.objects import with_attributes
from evolve.scorers.function.sandboxed.inputs.shapes import attributes_of
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.observe import CACHE_NAME
from evolve.source.names import Function

_MAX_FUNCTIONS, _MAX_VARIABLES, _MAX_DEPTH = 60, 8, 3
_CHANGING_METHOD = re.compile(
    r"(add|append|clear|discard|extend|insert|pop|popitem|register|remove|reset|set|setdefault|update)(_\w+)?"
)
_TESTS = re.compile(r"tests?|test_.*|.*_test\.py|conftest\.py|\..*|site-packages")


def vary_variables(version: LoadedCode, cases: Sequence[Case]) -> list[Case]:
    """Return the cases of one target again for each variable that the project changes, with that variable altered."""
    index, varied = cases[0].target_index, list[Case]()
    variables, readers = _find_read_variables(version, index)
    sources = list(_read_sources()) if variables else []
    for (module, name), value in variables.items():
        with suppress(Exception):
            if _is_changed(module, name, sources, readers) and len(varied) < _MAX_VARIABLES * len(cases):
                fewer = [dict(list(value.items())[at::2]) for at in (0, 1)] if type(value) is dict else []
                for other in (_alter(value), *fewer):
                    packed = version.pack_case(index, ((), {f"{module.__name__}:{name}": other}), "generated")
                    varied += [replace(case, variables=packed) for case in cases]
    return varied


def _find_read_variables(version: LoadedCode, index: int) -> tuple[dict[tuple[ModuleType, str], Any], set[str]]:
    """Return the variables that the target and its callees in the project name, and the names of those functions."""
    owner, found = version.owner_of(index), dict[tuple[ModuleType, str], Any]()
    functions = [each for each in [inspect.unwrap(version.functions[index])] if isinstance(each, FunctionType)]
    for function in functions:
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        names = sorted({name for code in codes for name in code.co_names if not name.startswith("__")})
        holders = [inspect.getmodule(function), owner]
        for holder in holders:
            for name, value in ((name, vars(holder)[name]) for name in names if holder and name in vars(holder)):
                if isinstance(value, ModuleType):
                    if value not in holders and version.is_project_file(getattr(value, "__file__", None)):
                        holders.append(value)
                elif isinstance(value, FunctionType):
                    is_new = value not in functions and len(functions) < _MAX_FUNCTIONS
                    if is_new and version.is_project_file(value.__code__.co_filename):
                        functions.append(value)
                elif isinstance(holder, ModuleType) and not callable(value) and not CACHE_NAME.search(name):
                    found[holder, name] = value
    return found, {each.__name__ for each in functions}


def _read_sources() -> Iterator[tuple[str, bytes]]:
    """Yield the project's Python files, without its tests."""
    for folder, folders, files in os.walk(os.getcwd()):
        folders[:] = [name for name in folders if not _TESTS.fullmatch(name)]
        for path in (Path(folder, name) for name in files if name.endswith(".py") and not _TESTS.fullmatch(name)):
            with suppress(OSError):
                yield str(path), path.read_bytes()


def _is_changed(module: ModuleType, name: str, sources: Sequence[tuple[str, bytes]], readers: set[str]) -> bool:
    """Return whether a function that the target does not call assigns to the variable, or changes its content."""
    qualified = f"{module.__name__.rpartition('.')[2]}.{name}"
    for path, source in (each for each in sources if name.encode() in each[1]):
        with suppress(SyntaxError, ValueError):
            functions = (each for each in ast.walk(outline.parse(source)) if isinstance(each, Function))
            for function in (each for each in functions if each.name not in readers):
                assigned, changed = _list_writes(function)
                is_global = any(name in each.names for each in ast.walk(function) if isinstance(each, ast.Global))
                is_local = not is_global and name in assigned | {each.arg for each in function.args.args}
                if (is_global and name in assigned and path == module.__file__) or (name in changed and not is_local):
                    return True
                if any(f".{each}".endswith(f".{qualified}") for each in assigned | changed):
                    return True
    return False


def _list_writes(function: Function) -> tuple[set[str], set[str]]:
    """Return the expressions that a function assigns to, and those whose content it changes."""
    assigned, changed = set[str](), set[str]()
    for node in ast.walk(function):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_stored:
            assigned.add(ast.unparse(node))
        is_changing = isinstance(node, ast.Attribute) and _CHANGING_METHOD.fullmatch(node.attr)
        while (is_stored or is_changing) and isinstance(node, ast.Attribute | ast.Subscript):
            changed.add(ast.unparse(node := node.value))
    return assigned, changed


def _alter(value: Any, depth: int = 0) -> Any:
    """Return another value of the same type."""
    kind = type(value)
    if kind is bool:
        return not value
    if kind in (int, float) or kind.__name__ == "Decimal":
        return value + 1
    if kind is str:
        return value + (value[-1:] or "a")
    if depth > _MAX_DEPTH:
        return value
    if kind is dict:
        return {key: _alter(each, depth + 1) for key, each in value.items()}
    if kind in (list, tuple, set, frozenset):
        return kind(_alter(each, depth + 1) for each in value)
    attributes = {name: _alter(each, depth + 1) for name, each in attributes_of(value).items()}
    return with_attributes(value, attributes) if attributes else value
