"""Versions of a target that are broken on purpose, to see whether a scorer notices."""

import ast
import copy
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from evolve.program import Program, Target
from evolve.source.names import Function, walk_scope
from evolve.source.project import Sources
from evolve.source.syntax import indentation

_SPOIL = """\
def _evolve_spoil(value):
    from random import uniform

    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float, complex)):
        return type(value)(-(abs(value) + 1) * uniform(10, 1000))
    if isinstance(value, (str, bytes)):
        return value[::-1][1:] if value else "?" if isinstance(value, str) else b"?"
    if type(value) in (list, tuple, set, frozenset):
        return type(value)([_evolve_spoil(item) for item in value][::-1] or [0])
    if isinstance(value, dict):
        return {key: _evolve_spoil(item) for key, item in value.items()} or {0: 0}
    if hasattr(value, "dtype"):
        return ~value if value.dtype == bool else -(abs(value) + 1) * int(uniform(10, 100))
    return None
"""
# It calls the function only once, so it is faster than the original. A script that only times it will not catch it.
_WRONG = """\
def _evolve_wrong(function):
    from functools import wraps
    from inspect import iscoroutinefunction

    first = []

    @wraps(function)
    def wrong(*args, **kwargs):
        if not first:
            first.append(function(*args, **kwargs))
        return _evolve_spoil(first[0])

    @wraps(function)
    async def wrong_later(*args, **kwargs):
        if not first:
            first.append(await function(*args, **kwargs))
        return _evolve_spoil(first[0])

    return wrong_later if iscoroutinefunction(function) else wrong
"""


@dataclass(frozen=True)
class Mutant:
    """A version of the program with one target broken on purpose."""

    how: str
    """Completes "A version that ..."."""
    program: Program


def make_mutants(sources: Sources, original: Program, target: Target) -> Iterator[Mutant]:
    """Yield versions of the target that still run, but are useless."""
    if target.kind == "text":
        yield Mutant("is empty", _with_text(original, target, "\n"))
    elif target.kind == "constant":
        yield Mutant("has a wrong value", _mutate(sources, original, target, _spoil))
    else:
        yield Mutant("does nothing", _mutate(sources, original, target, _do_nothing))
        if any(map(_gives_answers, _list_functions(sources.files[target.path].definitions[target.name]))):
            yield Mutant("gives wrong answers", _mutate(sources, original, target, _answer_wrongly))


def make_raising_mutant(sources: Sources, original: Program, target: Target) -> Mutant | None:
    """Return a version of the target that raises when it is called, or `None` for a constant or a text."""
    is_called = target.kind in ("function", "class")
    return Mutant("raises an error", _mutate(sources, original, target, _raise)) if is_called else None


def _mutate(sources: Sources, original: Program, target: Target, change: Callable[[ast.stmt], None]) -> Program:
    """Return the program with `change` applied to a copy of the target's syntax tree."""
    node = copy.deepcopy(sources.files[target.path].definitions[target.name])
    change(node)
    text = textwrap.indent(ast.unparse(node) + "\n", indentation(original.targets[target.id]))
    return replace(_with_text(original, target, text), helpers={target.path: (_SPOIL, _WRONG)})


def _with_text(original: Program, target: Target, text: str) -> Program:
    return replace(original, targets={**original.targets, target.id: text})


def _spoil(node: ast.stmt) -> None:
    """Give a constant a wrong value."""
    assert isinstance(node, ast.Assign | ast.AnnAssign) and node.value
    node.value = ast.Call(ast.Name("_evolve_spoil"), [node.value], [])


def _do_nothing(node: ast.stmt) -> None:
    """Make each function return `None`."""
    _set_bodies(node, "return None")


def _raise(node: ast.stmt) -> None:
    """Make each function raise an error."""
    _set_bodies(node, "raise RuntimeError('This version is broken on purpose.')")


def _answer_wrongly(node: ast.stmt) -> None:
    """Make each function that returns a value return a wrong one."""
    for function in filter(_gives_answers, _list_functions(node)):
        function.decorator_list.append(ast.Name("_evolve_wrong"))


def _set_bodies(node: ast.stmt, code: str) -> None:
    """Replace the body of each function with `code`. A generator stays a generator."""
    for function in _list_functions(node):
        function.body = ast.parse(f"{code}\nyield" if _yields(function) else code).body


def _list_functions(node: ast.stmt) -> list[Function]:
    """Return the function itself, or the methods of a class.

    Constructors are left out, so that the break shows in what the class does and not as a missing attribute.
    """
    if isinstance(node, Function):
        return [node]
    methods = [member for member in getattr(node, "body", ()) if isinstance(member, Function)]
    return [method for method in methods if method.name not in ("__init__", "__new__", "__post_init__")] or methods


def _gives_answers(function: Function) -> bool:
    """Return whether the function returns something other than `None`, and is not a generator."""
    returned = (node.value for node in walk_scope(function.body) if isinstance(node, ast.Return) and node.value)
    return not _yields(function) and any(ast.unparse(value) != "None" for value in returned)


def _yields(function: Function) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk_scope(function.body))
