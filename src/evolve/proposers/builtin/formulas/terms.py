"""Represents a formula as a tree that knows its values on the samples, and builds such trees in their simplest form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolve.proposers.builtin.expression import Expression, format_number
from evolve.proposers.builtin.numbers import round_to_digits

Values = NDArray[Any]
TermPath = tuple[int, ...]
"""The way from a term down to one within it, as the index of an operand at each level."""

COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
UNARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": np.log,
    "log1p": np.log1p,
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **UNARY_FUNCTIONS,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "where": np.where,
}
_MAX_EXPONENT = 20
_GUARDS = ("abs", "min", "max")
_OTHER_SIGN = {"+": "-", "-": "+"}


class InvalidTermError(Exception):
    """A term cannot be built, or would not be defined on all the samples."""


@dataclass(slots=True, eq=False)
class Term:
    """An input, a number, or an operation on other terms. It is never changed, so trees share their branches."""

    values: Values
    operation: str = ""
    operands: tuple["Term", ...] = ()
    size: int = 1
    is_array: bool = False
    """Whether the user's code has an array here, rather than a scalar."""
    is_boolean: bool = False
    number: float | None = None
    """Its value, if it is a constant."""
    expression: Expression | None = None
    """Its source text, if it has any yet."""

    @property
    def name(self) -> str:
        """The name of the input that this term is, or an empty string if it is not an input."""
        return self.expression.text if self.expression and not self.operands and self.number is None else ""

    def walk(self, path: TermPath = ()) -> Iterator[tuple[TermPath, "Term"]]:
        """Yield this term and every term within it, each with its path."""
        yield path, self
        for index, operand in enumerate(self.operands):
            yield from operand.walk((*path, index))

    @property
    def magnitude(self) -> float:
        """The mean absolute value, or 1 if all the values are zero."""
        return float(np.abs(self.values).sum() / self.values.size or 1)

    @property
    def spread(self) -> float:
        """The typical distance between two of the values, or the magnitude if they never vary."""
        apart = np.abs(self.values - self.values[::-1]).sum() / self.values.size if self.values.ndim else 0
        return float(apart or self.magnitude)


def make_constant(value: float) -> Term:
    """Return the term for a number. Raises `InvalidTermError` if the number is huge or not finite."""
    if not abs(value) < 1e100:
        raise InvalidTermError
    value = int(value) if value == int(value) and abs(value) < 1e6 else value
    return Term(np.array(float(value)), number=value, expression=format_number(value))


def apply_operation(operation: str, *operands: Term) -> Term:
    """Return the term for an operation exactly as it is given. Unlike `build`, this neither checks nor simplifies."""
    values = OPERATIONS[operation](*[operand.values for operand in operands])
    is_boolean = operation in COMPARISONS
    size, is_array = 1, False
    for operand in operands:
        size += operand.size
        is_array |= operand.is_array
    return Term(values.astype(float) if is_boolean else values, operation, operands, size, is_array, is_boolean)


def evaluate_with(root: Term, path: TermPath, values: Values, values_of: Callable[[Term], Values]) -> Values:
    """Return the values that the root would have if the term at `path` had these `values`."""
    if not path:
        return values
    operands = [values_of(operand) for operand in root.operands]
    operands[path[0]] = evaluate_with(root.operands[path[0]], path[1:], values, values_of)
    carried: Values = OPERATIONS[root.operation](*operands).astype(values.dtype, copy=False)
    return carried


ONE = make_constant(1)


def build(operation: str, *operands: Term) -> Term:
    """Return the simplest term for an operation on these operands.

    Raises `InvalidTermError` if the operation is undefined on the samples or near them, or is a comparison whose result
    never varies.
    """
    _require_defined(operation, operands[0], operands[-1])
    if all(operand.number is not None for operand in operands):
        if operation in COMPARISONS:
            raise InvalidTermError
        digits = 6 if operation in _OTHER_SIGN else max(3, *(_count_digits(operand) for operand in operands))
        return make_constant(round_to_digits(float(apply_operation(operation, *operands).values), digits))
    if simpler := _simplify(operation, operands[0], operands[-1]):
        return simpler
    term = apply_operation(operation, *operands)
    if term.is_boolean and term.values.min() == term.values.max():
        raise InvalidTermError
    if operation in _GUARDS:
        return next((operand for operand in operands if (operand.values == term.values).all()), term)
    return term


def graft(root: Term, path: TermPath, new: Term) -> Term:
    """Return a copy of the root in which `new` replaces the term at `path`."""
    if not path:
        return new
    operands = list(root.operands)
    operands[path[0]] = graft(operands[path[0]], path[1:], new)
    if _must_keep_operation(root):
        return apply_operation(root.operation, *operands)
    return build(root.operation, *operands)


def _must_keep_operation(term: Term) -> bool:
    """Return whether a term's operation must be kept as its author wrote it, because `build` would not make it.

    Either it may be undefined near the samples, or it guards against inputs that the samples lack.
    """
    try:
        _require_defined(term.operation, term.operands[0], term.operands[-1])
    except InvalidTermError:
        return True
    return term.operation in _GUARDS and any((operand.values == term.values).all() for operand in term.operands)


def scale(factor: float, term: Term) -> Term:
    """Return the term multiplied by a constant factor."""
    return build("*", make_constant(factor), term)


def split_addends(term: Term) -> list[Term]:
    """Return the non-constant terms of a sum, each without its sign and its constant factor."""
    if term.operation in _OTHER_SIGN:
        return [*split_addends(term.operands[0]), *split_addends(term.operands[1])]
    core = _strip_factor(term)
    if core is not term:
        return split_addends(core)
    return [] if term.number is not None else [term]


def _strip_factor(term: Term) -> Term:
    """Return the term without its outermost sign or constant factor, or the term itself if it has none."""
    if term.operation == "negative":
        return term.operands[0]
    if term.operation not in ("*", "/"):
        return term
    left, right = term.operands
    if right.number is not None:
        return left
    if left.number is not None:
        if term.operation == "*":
            return right
        return term if left.number == 1 else build("/", ONE, right)
    return term if (core := _strip_factor(left)) is left else build(term.operation, core, right)


def _require_defined(operation: str, first: Term, last: Term) -> None:
    """Raise `InvalidTermError` unless an operation is safe on its first and last operands."""
    match operation:
        case "/" | "//" | "%":
            defined = last.values.min() > 0 or last.values.max() < 0
        case "log":
            defined = first.values.min() > 0
        case "sqrt" | "log1p":
            defined = first.values.min() >= 0
        case "exp":
            defined = first.values.max() < _MAX_EXPONENT and first.values.max() > -_MAX_EXPONENT
        case "**":  # NumPy refuses a negative power of an integer.
            power = last.number or 0
            defined = 0 < power <= 6 and (isinstance(power, int) or first.values.min() >= 0)
        case _:
            defined = True
    # NumPy cannot negate a boolean, and it computes the sum of two booleans as their `or`.
    if not defined or (first.is_boolean and last.is_boolean):
        raise InvalidTermError


def _simplify(operation: str, left: Term, right: Term) -> Term | None:
    """Return a simpler term that equals the operation, or `None` if there is none."""
    match operation:
        case "negative":
            return _simplify_negation(left)
        case "+" | "-":
            return _simplify_sum(operation, left, right)
        case "*":
            return _simplify_product(left, right)
        case "/":
            return _simplify_quotient(left, right)
        case "**" if right.number == 1:
            return left
        case "**" if left.operation == "sqrt" and right.number == 2:
            return left.operands[0]
        case "log" | "exp" if {operation, left.operation} == {"log", "exp"}:
            return left.operands[0]
    return None


def _simplify_negation(term: Term) -> Term | None:
    match term.operation, term.operands:
        case "negative", (inner,):
            return inner
        case "-", (left, right):
            return build("-", right, left)
        case "*" | "/", (left, right) if not left.is_boolean:
            return build(term.operation, build("negative", left), right)
    return None


def _simplify_sum(sign: str, left: Term, right: Term) -> Term | None:
    if right.number == 0 and not left.is_boolean:
        return left
    if left.number == 0 and not right.is_boolean:
        return right if sign == "+" else build("negative", right)
    if _has_minus(right):
        return build(_OTHER_SIGN[sign], left, build("negative", right))
    if sign == "+" and _has_minus(left):
        return build("-", right, build("negative", left))
    if sign == "+" and right.operation in _OTHER_SIGN:
        return build(right.operation, build("+", left, right.operands[0]), right.operands[1])
    if right.number is not None and left.operation in _OTHER_SIGN and left.operands[1].number is not None:
        merged = build("+" if sign == left.operation else "-", left.operands[1], right)
        return build(left.operation, left.operands[0], merged)
    if _is_same(left, right):
        return scale(2, left) if sign == "+" else make_constant(0)
    return None


def _simplify_product(left: Term, right: Term) -> Term | None:
    if right.number is not None:
        return build("*", right, left)
    if left.number == 0:
        return left
    if left.number in (1, -1) and not right.is_boolean:
        return right if left.number == 1 else build("negative", right)
    if right.operation in ("*", "/"):
        return build(right.operation, build("*", left, right.operands[0]), right.operands[1])
    if right.operation == "negative" and not left.is_boolean:
        return build("*", build("negative", left), right.operands[0])
    if left.operation == "/" and left.operands[0].number is not None:
        return build("/", build("*", left.operands[0], right), left.operands[1])
    return build("**", left, make_constant(2)) if _is_same(left, right) else None


def _simplify_quotient(left: Term, right: Term) -> Term | None:
    if right.number == 1 and not left.is_boolean:
        return left
    if right.operation == "/":
        return build("/", build("*", left, right.operands[1]), right.operands[0])
    if left.operation == "*":
        for kept, cancelled in (left.operands, left.operands[::-1]):
            if _is_same(cancelled, right) and not kept.is_boolean:
                return kept
    return ONE if _is_same(left, right) else None


def _count_digits(term: Term) -> int:
    """Return the number of significant digits in a constant."""
    return len(f"{term.number:e}".partition("e")[0].replace(".", "").strip("-0"))


def _has_minus(term: Term) -> bool:
    """Return whether a term's text starts with a minus sign that applies to all of it."""
    while term.operation in ("*", "/"):
        term = term.operands[0]
    return term.operation == "negative" or (term.number or 0) < 0


def _is_same(one: Term, other: Term) -> bool:
    """Return whether two terms have the same size, operation and values."""
    return one.size == other.size and one.operation == other.operation and np.array_equal(one.values, other.values)
