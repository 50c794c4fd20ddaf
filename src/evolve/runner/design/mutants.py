"""Versions of a target that are broken on purpose, to see whether a scorer notices."""

import ast
import copy
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from evolve.program import Program, Target
from evolve.source.names import Function, in_scope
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
# It works only once, so that it is faster than the original: a timing alone must not seem to have caught it.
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
class Broken:
    how: str
    """Completes "A version that ..."."""
    program: Program


def broken_versions(sources: Sources, original: Program, target: Target) -> Iterator[Broken]:
    """Those that run, and are of no use."""
    if target.kind == "text":
        yield Broken("is empty", _with_text(original, target, "\n"))
    elif target.kind == "constant":
        yield Broken("has a wrong value", _changed(sources, original, target, _spoil))
    else:
        yield Broken("does nothing", _changed(sources, original, target, _do_nothing))
        if any(map(_gives_answers, _functions(sources.files[target.path].definitions[target.name]))):
            yield Broken("gives wrong answers", _changed(sources, original, target, _answer_wrongly))


def raising_version(sources: Sources, original: Program, target: Target) -> Broken | None:
    """Whatever calls it fails. There is none of a constant or a text."""
    is_called = target.kind in ("function", "class")
    return Broken("raises an error", _changed(sources, original, target, _raise)) if is_called else None


def _changed(sources: Sources, original: Program, target: Target, change: Callable[[ast.stmt], None]) -> Program:
    node = copy.deepcopy(sources.files[target.path].definitions[target.name])
    change(node)
    text = textwrap.indent(ast.unparse(node) + "\n", indentation(original.targets[target.id]))
    return replace(_with_text(original, target, text), helpers={target.path: (_SPOIL, _WRONG)})


def _with_text(original: Program, target: Target, text: str) -> Program:
    return replace(original, targets={**original.targets, target.id: text})


def _spoil(node: ast.stmt) -> None:
    assert isinstance(node, ast.Assign | ast.AnnAssign) and node.value
    node.value = ast.Call(ast.Name("_evolve_spoil"), [node.value], [])


def _do_nothing(node: ast.stmt) -> None:
    _set_bodies(node, "return None")


def _raise(node: ast.stmt) -> None:
    _set_bodies(node, "raise RuntimeError('This version is broken on purpose.')")


def _answer_wrongly(node: ast.stmt) -> None:
    for function in filter(_gives_answers, _functions(node)):
        function.decorator_list.append(ast.Name("_evolve_wrong"))


def _set_bodies(node: ast.stmt, code: str) -> None:
    for function in _functions(node):
        function.body = ast.parse(code + "\nyield" * _yields(function)).body


def _functions(node: ast.stmt) -> list[Function]:
    """A class keeps its constructor, so that the break shows in what it does and not in a missing attribute."""
    if isinstance(node, Function):
        return [node]
    methods = [member for member in getattr(node, "body", ()) if isinstance(member, Function)]
    return [method for method in methods if method.name not in ("__init__", "__new__", "__post_init__")] or methods


def _gives_answers(function: Function) -> bool:
    returned = (node.value for node in in_scope(function.body) if isinstance(node, ast.Return) and node.value)
    return not _yields(function) and any(ast.unparse(value) != "None" for value in returned)


def _yields(function: Function) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in in_scope(function.body))
