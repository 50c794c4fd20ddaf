"""Expressions as text, and edits that put them into a target."""

import ast
from dataclasses import dataclass
from enum import IntEnum


class Binding(IntEnum):
    """How tightly an expression holds together, loosest first."""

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
_BINDINGS = {
    **dict.fromkeys(("+", "-"), Binding.SUM),
    **dict.fromkeys(("*", "/", "//", "%"), Binding.PRODUCT),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), Binding.COMPARISON),
    "**": Binding.POWER,
}


@dataclass(frozen=True, slots=True)
class Expression:
    """Source text, which keeps its author's layout wherever it is moved."""

    text: str
    binding: Binding = Binding.ATOM

    def within(self, needed: int) -> str:
        """The text for a place that needs at least this binding."""
        return self.text if self.binding >= needed else f"({self.text})"


def number(value: int | float) -> Expression:
    text = repr(value)
    return Expression(text, Binding.SIGN if text.startswith("-") else Binding.ATOM)


def join(left: Expression, symbol: str, right: Expression) -> Expression:
    on_left, on_right = operand_bindings(symbol)
    return Expression(f"{left.within(on_left)} {symbol} {right.within(on_right)}", _BINDINGS[symbol])


def negate(operand: Expression) -> Expression:
    return Expression(f"-{operand.within(Binding.POWER)}", Binding.SIGN)


def absolute(operand: Expression) -> Expression:
    return Expression(f"abs({operand.text})")


def operand_bindings(symbol: str) -> tuple[int, int]:
    """What an operator needs on its left and on its right."""
    binding = _BINDINGS[symbol]
    if binding is Binding.POWER:
        return Binding.ATOM, Binding.SIGN
    return binding + (binding is Binding.COMPARISON), binding + 1


def binding_of(node: ast.expr) -> Binding:
    match node:
        case ast.BinOp(op=op):
            return _BINDINGS[SYMBOLS[type(op)]] if type(op) in SYMBOLS else Binding.BITS
        case ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return Binding.LOGIC
        case ast.UnaryOp() | ast.Await():
            return Binding.SIGN
        case ast.Compare():
            return Binding.COMPARISON
        case ast.IfExp() | ast.Lambda() | ast.NamedExpr() | ast.Yield() | ast.YieldFrom():
            return Binding.ANY
    return Binding.ATOM


_IDEA_LENGTH = 100


@dataclass(frozen=True, slots=True)
class Edit:
    """Puts `new` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    new: str
    idea: str

    def apply(self, text: str) -> str:
        return text[: self.start] + self.new + text[self.end :]

    def overlaps(self, other: "Edit") -> bool:
        return self.start < other.end and other.start < self.end


def shorten(idea: str) -> str:
    idea = " ".join(idea.split())
    return idea if len(idea) <= _IDEA_LENGTH else idea[: _IDEA_LENGTH - 3] + "..."
