"""From Python's syntax to terms, and back to text."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from evolve.proposers.builtin.expression import SYMBOLS, Binding, Expression, join, negate
from evolve.proposers.builtin.formulas.terms import OF_ONE, Term, UnsuitableError, constant, operate
from evolve.proposers.builtin.usage import is_maths, literal

_FOR_ARRAYS = {"min": "minimum", "max": "maximum"}
_CALLS = {
    **{(name, 1): name for name in OF_ONE},
    **{(spelling, 2): name for name, other in _FOR_ARRAYS.items() for spelling in (name, other)},
    ("where", 3): "where",
}


def read(node: ast.expr, inputs: Mapping[str, Term], text_of: Callable[[ast.expr], Expression]) -> Term:
    """Raises `UnsuitableError` for anything but known arithmetic on the inputs."""
    if (value := literal(node)) is not None:
        term = constant(value)
    elif operation := _operation(node):
        term = operate(operation[0], *(read(operand, inputs, text_of) for operand in operation[1]))
    elif (name := ast.unparse(node)) in inputs:
        return inputs[name]
    else:
        raise UnsuitableError
    return replace(term, written=text_of(node))


def _operation(node: ast.expr) -> tuple[str, list[ast.expr]] | None:
    match node:
        case ast.BinOp(op=op) if type(op) in SYMBOLS:
            return SYMBOLS[type(op)], [node.left, node.right]
        case ast.Compare(ops=[comparison]) if type(comparison) in SYMBOLS:
            return SYMBOLS[type(comparison)], [node.left, *node.comparators]
        case ast.UnaryOp(op=ast.USub()):
            return "negative", [node.operand]
        case ast.IfExp():
            return "where", [node.test, node.body, node.orelse]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), keywords=[]):
            known = is_maths(node) or (isinstance(node.func, ast.Name) and name in _FOR_ARRAYS)
            if known and (name, len(node.args)) in _CALLS:
                return _CALLS[name, len(node.args)], node.args
    return None


@dataclass(frozen=True)
class Notation:
    """Writes terms for one file: with NumPy's functions on arrays, and Python's own on scalars."""

    imported: Mapping[str, str]
    """The full names of what the file imports, by the names that it gives them."""

    def write(self, term: Term) -> Expression:
        if term.written:
            return term.written
        operation, operands = term.operation, [self.write(operand) for operand in term.operands]
        if operation == "negative":
            return negate(operands[0])
        if not operation.isalnum():
            return join(operands[0], operation, operands[1])
        if operation == "where" and not term.operands[0].array:
            test, body, otherwise = (operand.within(Binding.LOGIC) for operand in operands)
            return Expression(f"{body} if {test} else {otherwise}", Binding.ANY)
        return Expression(f"{self._function(term)}({', '.join(operand.text for operand in operands)})")

    def missing_imports(self, text: str) -> list[str]:
        usual = {"math": "import math\n", "np": "import numpy as np\n"}
        return [line for name, line in usual.items() if f"{name}." in text and name not in self.imported]

    def _function(self, term: Term) -> str:
        name = term.operation
        if name == "abs" or (name in _FOR_ARRAYS and not term.array):
            return name
        module, usual, name = ("numpy", "np", _FOR_ARRAYS.get(name, name)) if term.array else ("math", "math", name)
        names = {full: given for given, full in self.imported.items()}
        return names.get(f"{module}.{name}") or f"{names.get(module, usual)}.{name}"
