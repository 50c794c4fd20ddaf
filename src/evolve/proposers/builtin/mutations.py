"""Mutates a target blindly, which means without knowing the values that it works on.

Every operation that a mutation adds to Python code works on numbers and on arrays alike.
"""

import ast
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from evolve.proposers.builtin.expression import (
    SYMBOLS,
    Edit,
    Expression,
    Precedence,
    format_number,
    join,
    negate,
    wrap_in_abs,
)
from evolve.proposers.builtin.numbers import draw_number, find_numbers, nudge, rescale
from evolve.proposers.builtin.sites import Site, SiteRole, Subexpression, find_sites
from evolve.proposers.builtin.usage import read_literal
from evolve.source.syntax import parse

_READABLE_SIZE = 15
"""The size of a formula, in operators and operands, at which it grows half as often and is pruned twice as often."""
_MAX_PART_SIZE = 12

Change = tuple[Expression, str] | None
"""The new expression and a description of the change, or `None` if the mutation does not apply."""
Mutation = Callable[[Site, "ExpressionSampler"], Change]


class PythonMutator:
    """Mutates one version of a Python target. Its length is the count of its sites."""

    def __init__(self, text: str, observed: Mapping[str, Iterable[str]]) -> None:
        found = find_sites(text, observed)
        self._text = text
        self.parts = tuple(part for part in found.parts if part.size <= _MAX_PART_SIZE)
        self.sites = found.sites
        self.expression_of = found.expression_of
        self._sites: dict[Mutation, list[Site]] = {}
        self._site_weights: dict[Mutation, list[float]] = {}
        self._size_bias: dict[Mutation, float] = {}
        formula = None
        # A site is recorded after those within it, so in reverse each formula comes before its operands.
        for site in reversed(found.sites):
            if formula is None or not formula.start <= site.start < formula.end:
                formula = site
            size_penalty = 1 + (formula.part.size / _READABLE_SIZE) ** 3
            for mutation in _list_mutations(site):
                bias = 1.0
                if mutation in _GROWING:
                    bias = 1 / size_penalty
                elif mutation is prune:
                    bias = min(size_penalty, 4)
                self._sites.setdefault(mutation, []).append(site)
                self._site_weights.setdefault(mutation, []).append(
                    bias * (3 if site is formula and mutation in _GROWING else 1)
                )
                self._size_bias[mutation] = max(bias, self._size_bias.get(mutation, 0))

    def __len__(self) -> int:
        return len(self.sites)

    def mutate(self, rng: random.Random, donors: Sequence[Subexpression] = ()) -> Edit | None:
        """Draw one change, or return `None` if it does not apply. `donors` are parts of other programs."""
        kinds = list(self._sites)
        mutation = rng.choices(kinds, [_WEIGHTS[kind] * self._size_bias[kind] for kind in kinds])[0]
        site = rng.choices(self._sites[mutation], self._site_weights[mutation])[0]
        parts = [part for part in (*self.parts, *donors) if part.names <= site.scope]
        change = mutation(site, ExpressionSampler(parts=parts, integers_only=site.role is SiteRole.INTEGER, rng=rng))
        return self.make_edit(site, *change) if change else None

    def make_edit(self, site: Site, expression: Expression, idea: str) -> Edit:
        """Return the edit that puts an expression at a site, with the brackets and spaces that it needs."""
        new = expression.parenthesize(site.min_precedence)
        # Text that spans lines may have relied on brackets that are being replaced.
        if "\n" in new and not _parses_alone(new) and _parses_alone(self._text[site.start : site.end]):
            new = f"({new})"
        # The old text may have touched a keyword, as in `return(a)*2`.
        before = " " if self._text[site.start - 1].isalpha() else ""
        after = " " if self._text[site.end : site.end + 1].isalpha() else ""
        return Edit(site.start, site.end, before + new + after, idea)


class TextMutator:
    """Mutates the numbers of a target that is not Python. Its length is the count of those numbers."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._numbers = find_numbers(text)

    def __len__(self) -> int:
        return len(self._numbers)

    def mutate(self, rng: random.Random) -> Edit:
        """Draw a change to one number.

        An integer stays an integer, because types are unknown. A sign stays too, so `a-1` never becomes `a--1`.
        """
        start, end, value = rng.choice(self._numbers)
        new = repr(rescale(value, rng))
        return Edit(start, end, new, f"change {self._text[start:end]} to {new}")


@dataclass(frozen=True, kw_only=True)
class ExpressionSampler:
    """Draws random expressions that are valid at one site."""

    parts: Sequence[Subexpression]
    """The expressions in scope there. Every method but `draw_constant` needs at least one."""
    integers_only: bool
    """Whether fractions must be avoided."""
    rng: random.Random

    def draw_constant(self, low: float = 0.1, high: float = 100) -> Expression:
        """Draw a positive number between `low` and `high`."""
        return format_number(self._draw_number(low, high))

    def draw_value(self) -> Expression:
        """Draw a name or an expression that the code already has, preferring short ones."""
        return self.rng.choices(self.parts, [1 / part.size for part in self.parts])[0].expression

    def draw_quantity(self) -> Expression:
        """Draw a value, either alone or combined with a name by one operator."""
        first = self.draw_value()
        names = [part.expression for part in self.parts if part.size == 1 and part.expression != first]
        if not names or self.rng.random() < 0.45:
            return first
        return join(first, self.rng.choice("---+*" if self.integers_only else "---+*//"), self.rng.choice(names))

    def draw_smooth_term(self) -> Expression:
        """Draw a term that contains no comparison, and so has no sudden step."""
        quantity = self.draw_quantity()
        match self.rng.randrange(4 if self.integers_only else 5):
            case 0 | 1:
                return quantity
            case 2:
                return join(self.draw_constant(0.03, 30), "*", quantity)
            case 3:
                return self.draw_distance(quantity)
        return join(self.draw_constant(), "/", join(wrap_in_abs(quantity), "+", self.draw_constant(0.1, 10)))

    def draw_distance(self, quantity: Expression) -> Expression:
        """Draw an expression for the distance of a quantity from a random level."""
        return self._build_distance(quantity, self._draw_level())

    def draw_condition(self, quantity: Expression) -> Expression:
        """Draw a comparison of a quantity with another value, with a level, or with a band around a level."""
        symbol = self.rng.choice("<>")
        other = self.draw_value()
        level = self._draw_level()
        match self.rng.randrange(4):
            case 0 if other != quantity:
                return join(quantity, symbol, other)
            case 1 | 2:
                return join(self._build_distance(quantity, level), symbol, self.draw_constant(level / 5, level))
        return join(quantity, symbol, format_number(self.rng.choice((level, level, -level))))

    def _build_distance(self, quantity: Expression, level: float) -> Expression:
        return wrap_in_abs(join(quantity, self.rng.choice("+-"), format_number(level)))

    def _draw_level(self) -> float:
        return self._draw_number(self.rng.choice((0.1, 2, 2)), 100)

    def _draw_number(self, low: float, high: float) -> float:
        return draw_number(self.rng, low=low, high=high, integer=self.integers_only)


def tune_number(site: Site, sampler: ExpressionSampler) -> Change:
    """Change a numeric literal, as far as the role of its site allows."""
    old = read_literal(site.node)
    assert old is not None
    if site.role is SiteRole.SETTING:
        new = rescale(old, sampler.rng)
    elif site.role is SiteRole.EXPONENT:
        new = rescale(old, sampler.rng, decades=0.2)
    else:
        # Steps of one are too coarse for a small factor.
        fraction = not sampler.integers_only and sampler.rng.random() < (0.5 if abs(old) < 4 else 0.15)
        new = nudge(float(old) if fraction else old, sampler.rng)
        if (
            site.min_precedence == Precedence.PRODUCT and old > 0
        ):  # It may follow a sign already, and `a - -1` reads badly.
            new = abs(new)
    return format_number(new), f"change {old} to {new}"


def flip_condition(site: Site, sampler: ExpressionSampler) -> Change:
    """Swap `True` and `False`, or change the operator of a comparison."""
    if isinstance(site.node, ast.Constant):
        new = str(not site.node.value)
        return Expression(new), f"change {site.part.expression.text} to {new}"
    assert isinstance(site.node, ast.Compare)
    return _swap_operator(SYMBOLS[type(site.node.ops[0])], ("<", "<=", ">", ">="), site, sampler)


def change_operator(site: Site, sampler: ExpressionSampler) -> Change:
    """Replace an arithmetic operator with another."""
    assert isinstance(site.node, ast.BinOp)
    # A comparison is zero wherever it is false.
    divisible = not sampler.integers_only and not isinstance(site.node.right, ast.Compare)
    symbols = ("+", "-", "*", "/") if divisible else ("+", "-", "*")
    return _swap_operator(SYMBOLS[type(site.node.op)], symbols, site, sampler)


def substitute(site: Site, sampler: ExpressionSampler) -> Change:
    """Replace the expression with another. This is a crossover if the new one comes from another program."""
    new = sampler.draw_quantity() if sampler.parts and sampler.rng.random() < 0.85 else sampler.draw_constant()
    return new, f"use {new.text} for {site.part.expression.text}"


def add_term(site: Site, sampler: ExpressionSampler) -> Change:
    """Add, subtract, multiply by or divide by a new term."""
    if not sampler.parts:
        return None
    symbol = sampler.rng.choice("+-*" if sampler.integers_only else "+-*/")
    term = sampler.draw_smooth_term() if symbol in "+-" else sampler.draw_quantity()
    verb = {"+": "add", "-": "subtract", "*": "multiply by", "/": "divide by"}[symbol]
    return join(site.part.expression, symbol, term), f"{verb} {term.text}"


def add_threshold(site: Site, sampler: ExpressionSampler) -> Change:
    """Add a step at a threshold. The comparison is used as 0 or 1, which, unlike `if`, also works on arrays."""
    if not sampler.parts:
        return None
    current = site.part.expression
    on_itself = site.part.size <= 5 and "\n" not in current.text and sampler.rng.random() < 0.5
    condition = sampler.draw_condition(current if on_itself else sampler.draw_quantity())
    if sampler.rng.random() < 0.2:
        return join(current, "*", condition), f"keep {current.text} only where {condition.text}"
    height = sampler.draw_constant(0.3, 1000) if sampler.rng.random() < 0.8 else sampler.draw_value()
    step = join(height, "*", condition)
    return join(current, sampler.rng.choice("+-"), step), f"add a step where {condition.text}"


def apply_function(site: Site, sampler: ExpressionSampler) -> Change:
    """Pass the expression through a simple function, such as `abs` or a square."""
    current = site.part.expression
    node = site.node
    has_constant = isinstance(node, ast.BinOp) and (read_literal(node.left), read_literal(node.right)) != (None, None)
    match sampler.rng.randrange(6 if sampler.integers_only else 7):
        case 3 | 4 if has_constant:
            return None
        case 0:
            new = negate(current)
        case 1:
            new = wrap_in_abs(current)
        case 2:
            new = join(current, "**", format_number(2))
        case 3:
            new = join(current, sampler.rng.choice("+-"), sampler.draw_constant())
        case 4:
            new = join(sampler.draw_constant(0.1, 10), "*", current)
        case 5:
            new = sampler.draw_distance(current)
        case _:
            new = join(wrap_in_abs(current), "**", format_number(0.5))
    return new, f"use {new.text} for {current.text}"


def prune(site: Site, sampler: ExpressionSampler) -> Change:
    """Replace the expression with one of its own parts, preferring large ones."""
    kept = sampler.rng.choices(site.inner, [part.size**2 for part in site.inner])[0].expression
    return kept, f"simplify {site.part.expression.text} to {kept.text}"


def _swap_operator(old: str, symbols: tuple[str, ...], site: Site, sampler: ExpressionSampler) -> Change:
    """Replace the site's operator `old` with another of the `symbols`."""
    if not site.operands:
        return None
    left, right = site.operands
    new = sampler.rng.choice([symbol for symbol in symbols if symbol != old])
    return join(left, new, right), f"use {new} for {old} in {site.part.expression.text}"


_WEIGHTS: dict[Mutation, float] = {
    tune_number: 5,
    flip_condition: 0.4,
    change_operator: 1,
    substitute: 1.5,
    add_term: 3,
    add_threshold: 3,
    apply_function: 1.5,
    prune: 1,
}
_GROWING = (add_term, add_threshold, apply_function)


def _list_mutations(site: Site) -> list[Mutation]:
    """Return the mutations that may be applied at a site."""
    if site.role is SiteRole.CONDITION:
        return [flip_condition]
    if read_literal(site.node) is not None:
        if site.role in (SiteRole.SETTING, SiteRole.EXPONENT):
            return [tune_number]
        return [tune_number, add_term] if site.is_outermost else [tune_number, substitute]
    found: list[Mutation] = list(_GROWING)
    if not site.has_comment:
        found.append(substitute)
        if site.inner:
            found.append(prune)
        if isinstance(site.node, ast.BinOp):
            found.append(change_operator)
    return found


def _parses_alone(expression: str) -> bool:
    """Return whether a text is a single valid statement without brackets around it."""
    try:
        return len(parse(expression).body) == 1
    except SyntaxError:
        return False
