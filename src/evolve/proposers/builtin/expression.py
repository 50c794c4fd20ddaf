"""Builds Python expressions as text, and the edits that put them into a target."""

import ast
from dataclasses import dataclass
from enum import IntEnum

_MAX_IDEA_LENGTH = 100


class Precedence(IntEnum):
    """How tightly an expression's outermost operator binds, from the loosest to the tightest."""

    ANY = 0
    LOGIC = 1
    COMPARISON = 2
    BITS = 3
    SUM = 4
    PRODUCT = 5
    SIGN = 6
    POWER = 7
    ATOM = 8


SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_PRECEDENCES = {
    **dict.fromkeys(("+", "-"), Precedence.SUM),
    **dict.fromkeys(("*", "/", "//", "%"), Precedence.PRODUCT),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), Precedence.COMPARISON),
    "**": Precedence.POWER,
}


@dataclass(frozen=True, slots=True)
class Expression:
    """The source text of an expression. It keeps its author's layout wherever it is moved."""

    text: str
    precedence: Precedence = Precedence.ATOM

    def parenthesize(self, min_precedence: int) -> str:
        """Return the text, in brackets if it binds less tightly than `min_precedence`."""
        return self.text if self.precedence >= min_precedence else f"({self.text})"


def format_number(value: int | float) -> Expression:
    """Return a number as an expression."""
    text = repr(value)
    return Expression(text, Precedence.SIGN if text.startswith("-") else Precedence.ATOM)


def join(left: Expression, symbol: str, right: Expression) -> Expression:
    """Join two expressions with a binary operator, adding brackets only where they are needed."""
    on_left, on_right = operand_precedences_of(symbol)
    return Expression(f"{left.parenthesize(on_left)} {symbol} {right.parenthesize(on_right)}", _PRECEDENCES[symbol])


def negate(operand: Expression) -> Expression:
    """Return the expression with a minus sign before it."""
    return Expression(f"-{operand.parenthesize(Precedence.POWER)}", Precedence.SIGN)


def wrap_in_abs(operand: Expression) -> Expression:
    """Return the expression inside a call of `abs`."""
    return Expression(f"abs({operand.text})")


def operand_precedences_of(symbol: str) -> tuple[int, int]:
    """Return the lowest precedence that an operator's left and right operands may have without brackets."""
    precedence = _PRECEDENCES[symbol]
    if precedence is Precedence.POWER:
        return Precedence.ATOM, Precedence.SIGN
    if precedence is Precedence.COMPARISON:  # Without brackets, two comparisons would form a chain.
        return precedence + 1, precedence + 1
    return precedence, precedence + 1


def precedence_of(node: ast.expr) -> Precedence:
    """Return the precedence of a node's outermost operator."""
    match node:
        case ast.BinOp(op=op):
            return _PRECEDENCES[SYMBOLS[type(op)]] if type(op) in SYMBOLS else Precedence.BITS
        case ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return Precedence.LOGIC
        case ast.UnaryOp() | ast.Await():
            return Precedence.SIGN
        case ast.Compare():
            return Precedence.COMPARISON
        case ast.IfExp() | ast.Lambda() | ast.NamedExpr() | ast.Yield() | ast.YieldFrom():
            return Precedence.ANY
    return Precedence.ATOM


@dataclass(frozen=True, slots=True)
class Edit:
    """A change to a text, which puts `new` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    new: str
    idea: str

    def apply(self, text: str) -> str:
        """Return the text with this edit made."""
        return text[: self.start] + self.new + text[self.end :]

    def overlaps(self, other: "Edit") -> bool:
        """Return whether the two edits replace any of the same characters."""
        return self.start < other.end and other.start < self.end


def shorten_idea(idea: str) -> str:
    """Return the description of a change on one line, cut short if it is long."""
    idea = " ".join(idea.split())
    return idea if len(idea) <= _MAX_IDEA_LENGTH else idea[: _MAX_IDEA_LENGTH - 3] + "..."
