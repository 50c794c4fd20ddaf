"""Reads the settings that are given to decorators as keywords."""

import ast
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from evolve.errors import InvalidConfigError
from evolve.source.decorators import Mark
from evolve.source.imports import Module
from evolve.source.names import bound_names, changed_names, find_definitions

Seen = Mapping[tuple[str, int], Mapping[str, Any]]
"""The values that decorators were really given, by the path and line of the call."""

_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class Decoration:
    """One decorator, with the values of its keywords."""

    path: str
    mark: Mark
    keywords: Mapping[str, Any]

    @property
    def place(self) -> str:
        """The decorator's file and line, for a message."""
        return f"{self.path} line {self.mark.decorator.lineno}"


def read_decorations(modules: Iterable[Module], seen: Seen, *, overridden: Collection[str] = ()) -> list[Decoration]:
    """Read each decorator's keywords: from its call if it has run, and otherwise from its source."""
    found = []
    for module in modules:
        for mark in module.marks:
            lines = range(mark.decorator.lineno, (mark.decorator.end_lineno or 0) + 1)
            given = next((seen[module.path, line] for line in lines if (module.path, line) in seen), None)
            found.append(
                Decoration(module.path, mark, _read_keywords(module, mark, overridden) if given is None else given)
            )
    return found


def _read_keywords(module: Module, mark: Mark, overridden: Collection[str]) -> dict[str, Any]:
    """Read a decorator's keywords from its source. One that cannot be read is an error, unless it is `overridden`."""
    if not isinstance(mark.decorator, ast.Call):
        return {}
    written = [(keyword.arg, keyword.value) for keyword in mark.decorator.keywords]
    keywords: dict[str, Any] = {}
    for name, node in [("goal", argument) for argument in mark.decorator.args[:1]] + written:
        try:
            value = _evaluate(node, module.tree)
            keywords.update({name: value} if name else value)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            if name not in overridden:
                raise InvalidConfigError(
                    f"{module.path} line {node.lineno}: the keyword `{name or '**' + ast.unparse(node)}` "
                    "cannot be read without running your code.\nMake it a literal or a module-level constant, "
                    "or have the script import this module and start it with `--evolve`."
                ) from error
    return keywords


def _evaluate(node: ast.expr, module: ast.Module) -> Any:
    """Evaluate literals, module-level constants and simple arithmetic, without running any code."""
    if isinstance(node, ast.Name):
        return _evaluate(_find_constant(node.id, module), module)
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate(item, module) for item in node.elts]
    if isinstance(node, ast.Dict) and all(node.keys):
        return {
            _evaluate(key, module): _evaluate(item, module)
            for key, item in zip(node.keys, node.values, strict=True)
            if key
        }
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_evaluate(node.left, module), _evaluate(node.right, module))
    return ast.literal_eval(node)


def _find_constant(name: str, module: ast.Module) -> ast.expr:
    """Return the expression of a module-level name. Raises `ValueError` unless it is set once and never changed."""
    setters = [node for node in module.body if name in bound_names([node]) | changed_names(node)]
    node = dict(find_definitions(setters)).get(name)
    if (
        len(setters) != 1
        or node is not setters[0]
        or not isinstance(node, ast.Assign | ast.AnnAssign)
        or not node.value
    ):
        raise ValueError(name)
    return node.value
