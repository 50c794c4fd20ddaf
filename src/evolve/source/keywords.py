"""The settings that decorators carry."""

import ast
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from evolve.errors import InvalidConfigError
from evolve.source.decorators import Mark
from evolve.source.imports import Module
from evolve.source.names import bound_names, changed_names, definitions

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
        return f"{self.path} line {self.mark.decorator.lineno}"


def decorations(modules: Iterable[Module], seen: Seen, *, overridden: Collection[str] = ()) -> list[Decoration]:
    """Read each decorator's keywords: as it was called if it has run, else from its source."""
    found = []
    for module in modules:
        for mark in module.marks:
            lines = range(mark.decorator.lineno, (mark.decorator.end_lineno or 0) + 1)
            given = next((seen[module.path, line] for line in lines if (module.path, line) in seen), None)
            found.append(Decoration(module.path, mark, _read(module, mark, overridden) if given is None else given))
    return found


def _read(module: Module, mark: Mark, overridden: Collection[str]) -> dict[str, Any]:
    if not isinstance(mark.decorator, ast.Call):
        return {}
    written = [(keyword.arg, keyword.value) for keyword in mark.decorator.keywords]
    keywords: dict[str, Any] = {}
    for name, node in [("goal", argument) for argument in mark.decorator.args[:1]] + written:
        try:
            value = _value(node, module.tree)
            keywords.update({name: value} if name else value)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            if name not in overridden:
                raise InvalidConfigError(
                    f"{module.path} line {node.lineno}: the keyword `{name or '**' + ast.unparse(node)}` "
                    "cannot be read without running your code.\nMake it a literal or a module-level constant, "
                    "or have the script import this module and start it with `--evolve`."
                ) from error
    return keywords


def _value(node: ast.expr, module: ast.Module) -> Any:
    if isinstance(node, ast.Name):
        return _value(_constant(node.id, module), module)
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item, module) for item in node.elts]
    if isinstance(node, ast.Dict) and all(node.keys):
        return {
            _value(key, module): _value(item, module) for key, item in zip(node.keys, node.values, strict=True) if key
        }
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_value(node.left, module), _value(node.right, module))
    return ast.literal_eval(node)


def _constant(name: str, module: ast.Module) -> ast.expr:
    setters = [node for node in module.body if name in bound_names([node]) | changed_names(node)]
    node = dict(definitions(setters)).get(name)
    if (
        len(setters) != 1
        or node is not setters[0]
        or not isinstance(node, ast.Assign | ast.AnnAssign)
        or not node.value
    ):
        raise ValueError(name)
    return node.value
