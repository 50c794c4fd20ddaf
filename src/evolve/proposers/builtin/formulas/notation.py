"""Converts Python's syntax trees to terms, and terms back to source text."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from evolve.proposers.builtin.expression import SYMBOLS, Expression, Precedence, join, negate
from evolve.proposers.builtin.formulas.terms import (
    UNARY_FUNCTIONS,
    InvalidTermError,
    Term,
    apply_operation,
    make_constant,
)
from evolve.proposers.builtin.usage import is_maths_call, read_literal

_NUMPY_NAMES = {"min": "minimum", "max": "maximum"}
_CALLS = {
    **{(name, 1): name for name in UNARY_FUNCTIONS},
    **{(spelling, 2): name for name, other in _NUMPY_NAMES.items() for spelling in (name, other)},
    ("where", 3): "where",
}


def read_term(node: ast.expr, inputs: Mapping[str, Term], text_of: Callable[[ast.expr], Expression]) -> Term:
    """Convert an expression to a term. Raises `InvalidTermError` unless it is known arithmetic on the inputs."""
    if (value := read_literal(node)) is not None:
        term = make_constant(value)
    elif operation := _read_operation(node):
        term = apply_operation(operation[0], *(read_term(operand, inputs, text_of) for operand in operation[1]))
    elif (name := ast.unparse(node)) in inputs:
        return inputs[name]
    else:
        raise InvalidTermError
    return replace(term, expression=text_of(node))


def _read_operation(node: ast.expr) -> tuple[str, list[ast.expr]] | None:
    """Return the name and the operands of a node's operation, or `None` if it is not a known one."""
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
            known = is_maths_call(node) or (isinstance(node.func, ast.Name) and name in _NUMPY_NAMES)
            if known and (name, len(node.args)) in _CALLS:
                return _CALLS[name, len(node.args)], node.args
    return None


@dataclass(frozen=True)
class TermWriter:
    """Writes terms as source text for one file. It uses NumPy's functions on arrays, and Python's own on scalars."""

    imported: Mapping[str, str]
    """Maps each name that the file imports to its full name, such as `np` to `numpy`."""

    def write(self, term: Term) -> Expression:
        """Return the source text of a term. A part that came from the source keeps its text."""
        if term.expression:
            return term.expression
        operation = term.operation
        operands = [self.write(operand) for operand in term.operands]
        if operation == "negative":
            return negate(operands[0])
        if not operation.isalnum():
            return join(operands[0], operation, operands[1])
        if operation == "where" and not term.operands[0].is_array:
            test, body, otherwise = (operand.parenthesize(Precedence.LOGIC) for operand in operands)
            return Expression(f"{body} if {test} else {otherwise}", Precedence.ANY)
        return Expression(f"{self._name_function(term)}({', '.join(operand.text for operand in operands)})")

    def find_missing_imports(self, text: str) -> list[str]:
        """Return the import lines that a written text needs and the file does not have."""
        usual = {"math": "import math\n", "np": "import numpy as np\n"}
        return [line for name, line in usual.items() if f"{name}." in text and name not in self.imported]

    def _name_function(self, term: Term) -> str:
        """Return the name by which this file can call a term's function."""
        name = term.operation
        if name == "abs" or (name in _NUMPY_NAMES and not term.is_array):
            return name
        if term.is_array:
            module, usual = "numpy", "np"
            name = _NUMPY_NAMES.get(name, name)
        else:
            module = usual = "math"
        names = {full: given for given, full in self.imported.items()}
        return names.get(f"{module}.{name}") or f"{names.get(module, usual)}.{name}"
