"""A formula as a tree with its values on the samples, and building such trees in their simplest form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolve.proposers.builtin import expression
from evolve.proposers.builtin.expression import Expression
from evolve.proposers.builtin.numbers import rounded

Values = NDArray[Any]
Path = tuple[int, ...]
"""The way from a term to one within it, as places among operands."""

COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
OF_ONE: dict[str, Callable[..., Any]] = {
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
    **OF_ONE,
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


class UnsuitableError(Exception):
    """A term cannot be built, or would not be defined on all the samples."""


@dataclass(slots=True, eq=False)
class Term:
    """An input, a number, or an operation on other terms. It is never changed, so trees share their branches."""

    values: Values
    operation: str = ""
    operands: tuple["Term", ...] = ()
    size: int = 1
    array: bool = False
    """Whether the code sees an array here."""
    truth: bool = False
    number: float | None = None
    written: Expression | None = None
    """Its text, if it has one already."""

    @property
    def name(self) -> str:
        """That of an input. Other terms have none."""
        return self.written.text if self.written and not self.operands and self.number is None else ""

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Term"]]:
        yield path, self
        for place, operand in enumerate(self.operands):
            yield from operand.walk((*path, place))

    def magnitude(self) -> float:
        return float(np.abs(self.values).sum() / self.values.size or 1)

    def spread(self) -> float:
        """How far apart two of its values typically are, or the size of one that never varies."""
        apart = np.abs(self.values - self.values[::-1]).sum() / self.values.size if self.values.ndim else 0
        return float(apart or self.magnitude())


def constant(value: float) -> Term:
    if not abs(value) < 1e100:
        raise UnsuitableError
    value = int(value) if value == int(value) and abs(value) < 1e6 else value
    return Term(np.array(float(value)), number=value, written=expression.number(value))


def operate(operation: str, *operands: Term) -> Term:
    """The operation just as it is given. `algebra.build` also guards and simplifies."""
    values, truth = OPERATIONS[operation](*[operand.values for operand in operands]), operation in COMPARISONS
    size, array = 1, False
    for operand in operands:
        size += operand.size
        array |= operand.array
    return Term(values.astype(float) if truth else values, operation, operands, size, array, truth)


def carried_up(root: Term, path: Path, values: Values, values_of: Callable[[Term], Values]) -> Values:
    """The root's values, if these were at the end of the path."""
    if not path:
        return values
    operands = [values_of(operand) for operand in root.operands]
    operands[path[0]] = carried_up(root.operands[path[0]], path[1:], values, values_of)
    carried: Values = OPERATIONS[root.operation](*operands).astype(values.dtype, copy=False)
    return carried


ONE = constant(1)
_LARGEST_EXPONENT = 20
_GUARDS = ("abs", "min", "max")
_OTHER_SIGN = {"+": "-", "-": "+"}


def build(operation: str, *operands: Term) -> Term:
    """Raises `UnsuitableError` where the samples come near to where the operation is undefined."""
    _require_defined(operation, operands[0], operands[-1])
    if all(operand.number is not None for operand in operands):
        if operation in COMPARISONS:
            raise UnsuitableError
        digits = 6 if operation in _OTHER_SIGN else max(3, *(_digits(operand) for operand in operands))
        return constant(rounded(float(operate(operation, *operands).values), digits))
    if simpler := _simplify(operation, operands[0], operands[-1]):
        return simpler
    term = operate(operation, *operands)
    if term.truth and term.values.min() == term.values.max():
        raise UnsuitableError
    if operation in _GUARDS:
        return next((operand for operand in operands if (operand.values == term.values).all()), term)
    return term


def graft(root: Term, path: Path, new: Term) -> Term:
    """The root, with `new` at the end of the path."""
    if not path:
        return new
    operands = list(root.operands)
    operands[path[0]] = graft(operands[path[0]], path[1:], new)
    return (operate if _is_the_authors(root) else build)(root.operation, *operands)


def _is_the_authors(term: Term) -> bool:
    """Whether `build` would not have made it: it is daring, or a guard against inputs that the samples lack."""
    try:
        _require_defined(term.operation, term.operands[0], term.operands[-1])
    except UnsuitableError:
        return True
    return term.operation in _GUARDS and any((operand.values == term.values).all() for operand in term.operands)


def times(factor: float, term: Term) -> Term:
    return build("*", constant(factor), term)


def addends(term: Term) -> list[Term]:
    """What a term sums, each without its sign and its constant factor."""
    if term.operation in _OTHER_SIGN:
        return [*addends(term.operands[0]), *addends(term.operands[1])]
    core = _core(term)
    if core is not term:
        return addends(core)
    return [] if term.number is not None else [term]


def _core(term: Term) -> Term:
    if term.operation == "negative":
        return term.operands[0]
    if term.operation not in ("*", "/"):
        return term
    left, right = term.operands
    if right.number is not None:
        return left
    if left.number is not None:
        return right if term.operation == "*" else term if left.number == 1 else build("/", ONE, right)
    return term if (core := _core(left)) is left else build(term.operation, core, right)


def _require_defined(operation: str, first: Term, last: Term) -> None:
    match operation:
        case "/" | "//" | "%":
            defined = last.values.min() > 0 or last.values.max() < 0
        case "log":
            defined = first.values.min() > 0
        case "sqrt" | "log1p":
            defined = first.values.min() >= 0
        case "exp":
            defined = first.values.max() < _LARGEST_EXPONENT and first.values.max() > -_LARGEST_EXPONENT
        case "**":  # NumPy refuses a negative power of a whole number.
            power = last.number or 0
            defined = 0 < power <= 6 and (isinstance(power, int) or first.values.min() >= 0)
        case _:
            defined = True
    # NumPy cannot negate a truth, and takes the sum of two for their `or`.
    if not defined or (first.truth and last.truth):
        raise UnsuitableError


def _simplify(operation: str, left: Term, right: Term) -> Term | None:
    match operation:
        case "negative":
            return _negated(left)
        case "+" | "-":
            return _simpler_sum(operation, left, right)
        case "*":
            return _simpler_product(left, right)
        case "/":
            return _simpler_quotient(left, right)
        case "**" if right.number == 1:
            return left
        case "**" if left.operation == "sqrt" and right.number == 2:
            return left.operands[0]
        case "log" | "exp" if {operation, left.operation} == {"log", "exp"}:
            return left.operands[0]
    return None


def _negated(term: Term) -> Term | None:
    match term.operation, term.operands:
        case "negative", (inner,):
            return inner
        case "-", (left, right):
            return build("-", right, left)
        case "*" | "/", (left, right) if not left.truth:
            return build(term.operation, build("negative", left), right)
    return None


def _simpler_sum(sign: str, left: Term, right: Term) -> Term | None:
    if right.number == 0 and not left.truth:
        return left
    if left.number == 0 and not right.truth:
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
    if _same(left, right):
        return times(2, left) if sign == "+" else constant(0)
    return None


def _simpler_product(left: Term, right: Term) -> Term | None:
    if right.number is not None:
        return build("*", right, left)
    if left.number == 0:
        return left
    if left.number in (1, -1) and not right.truth:
        return right if left.number == 1 else build("negative", right)
    if right.operation in ("*", "/"):
        return build(right.operation, build("*", left, right.operands[0]), right.operands[1])
    if right.operation == "negative" and not left.truth:
        return build("*", build("negative", left), right.operands[0])
    if left.operation == "/" and left.operands[0].number is not None:
        return build("/", build("*", left.operands[0], right), left.operands[1])
    return build("**", left, constant(2)) if _same(left, right) else None


def _simpler_quotient(left: Term, right: Term) -> Term | None:
    if right.number == 1 and not left.truth:
        return left
    if right.operation == "/":
        return build("/", build("*", left, right.operands[1]), right.operands[0])
    if left.operation == "*":
        for kept, cancelled in (left.operands, left.operands[::-1]):
            if _same(cancelled, right) and not kept.truth:
                return kept
    return ONE if _same(left, right) else None


def _digits(term: Term) -> int:
    return len(f"{term.number:e}".partition("e")[0].replace(".", "").strip("-0"))


def _has_minus(term: Term) -> bool:
    """Whether its text starts with a sign that covers all of it."""
    while term.operation in ("*", "/"):
        term = term.operands[0]
    return term.operation == "negative" or (term.number or 0) < 0


def _same(one: Term, other: Term) -> bool:
    return one.size == other.size and one.operation == other.operation and np.array_equal(one.values, other.values)
