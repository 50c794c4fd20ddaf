"""Mutates a Python target: chooses a site, and a kind of change.

Every operation here works on numbers and on arrays alike.

Each returns the new one and the idea, or `None` where it does not apply.
"""

import ast
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from evolve.proposers.builtin import numbers as numerals
from evolve.proposers.builtin.expression import SYMBOLS, Binding, Edit, Expression, absolute, join, negate, number
from evolve.proposers.builtin.sites import Part, Site, SiteRole, survey
from evolve.proposers.builtin.usage import literal
from evolve.source.syntax import parse


@dataclass(frozen=True, kw_only=True)
class TermBuilder:
    """Draws terms for one site."""

    parts: Sequence[Part]
    """The expressions that can be used there; `value` and all that builds on it need at least one."""
    whole: bool
    """Whether fractions must be avoided."""
    rng: random.Random

    def constant(self, low: float = 0.1, high: float = 100) -> Expression:
        return number(self._draw(low, high))

    def value(self) -> Expression:
        """A name or a short expression that the code has already."""
        return self.rng.choices(self.parts, [1 / part.size for part in self.parts])[0].expression

    def quantity(self) -> Expression:
        """A value, alone or combined with a name."""
        first = self.value()
        names = [part.expression for part in self.parts if part.size == 1 and part.expression != first]
        if not names or self.rng.random() < 0.45:
            return first
        return join(first, self.rng.choice("---+*" if self.whole else "---+*//"), self.rng.choice(names))

    def smooth(self) -> Expression:
        """A term with no step in it."""
        quantity = self.quantity()
        match self.rng.randrange(4 if self.whole else 5):
            case 0 | 1:
                return quantity
            case 2:
                return join(self.constant(0.03, 30), "*", quantity)
            case 3:
                return self.distance(quantity)
        return join(self.constant(), "/", join(absolute(quantity), "+", self.constant(0.1, 10)))

    def distance(self, quantity: Expression) -> Expression:
        """How far a quantity is from some level."""
        return self._distance(quantity, self._level())

    def condition(self, quantity: Expression) -> Expression:
        """A test of a quantity: against another value, for being near a level, or against a level."""
        symbol, other, level = self.rng.choice("<>"), self.value(), self._level()
        match self.rng.randrange(4):
            case 0 if other != quantity:
                return join(quantity, symbol, other)
            case 1 | 2:
                return join(self._distance(quantity, level), symbol, self.constant(level / 5, level))
        return join(quantity, symbol, number(self.rng.choice((level, level, -level))))

    def _distance(self, quantity: Expression, level: float) -> Expression:
        return absolute(join(quantity, self.rng.choice("+-"), number(level)))

    def _level(self) -> float:
        return self._draw(self.rng.choice((0.1, 2, 2)), 100)

    def _draw(self, low: float, high: float) -> float:
        return numerals.draw(self.rng, low=low, high=high, whole=self.whole)


Change = tuple[Expression, str] | None
Mutation = Callable[[Site, TermBuilder], Change]


def tune(site: Site, terms: TermBuilder) -> Change:
    old = literal(site.node)
    assert old is not None
    if site.role is SiteRole.SETTING:
        new = numerals.rescale(old, terms.rng)
    elif site.role is SiteRole.EXPONENT:
        new = numerals.rescale(old, terms.rng, reach=0.2)
    else:
        # Steps of one are too coarse for a small factor.
        fraction = not terms.whole and terms.rng.random() < (0.5 if abs(old) < 4 else 0.15)
        new = numerals.nudge(float(old) if fraction else old, terms.rng)
        if site.needs == Binding.PRODUCT and old > 0:  # It may follow a sign already, and `a - -1` reads badly.
            new = abs(new)
    return number(new), f"change {old} to {new}"


def flip(site: Site, terms: TermBuilder) -> Change:
    """Turn a truth value over, or change a comparison."""
    if isinstance(site.node, ast.Constant):
        new = str(not site.node.value)
        return Expression(new), f"change {site.part.expression.text} to {new}"
    assert isinstance(site.node, ast.Compare)
    return _with_another(SYMBOLS[type(site.node.ops[0])], ("<", "<=", ">", ">="), site, terms)


def change_operator(site: Site, terms: TermBuilder) -> Change:
    assert isinstance(site.node, ast.BinOp)
    # A comparison is zero wherever it is false.
    divisible = not terms.whole and not isinstance(site.node.right, ast.Compare)
    symbols = ("+", "-", "*", "/") if divisible else ("+", "-", "*")
    return _with_another(SYMBOLS[type(site.node.op)], symbols, site, terms)


def substitute(site: Site, terms: TermBuilder) -> Change:
    """Put another value in this one's place. One that comes from another program makes this a crossover."""
    new = terms.quantity() if terms.parts and terms.rng.random() < 0.85 else terms.constant()
    return new, f"use {new.text} for {site.part.expression.text}"


def add_term(site: Site, terms: TermBuilder) -> Change:
    if not terms.parts:
        return None
    symbol = terms.rng.choice("+-*" if terms.whole else "+-*/")
    term = terms.smooth() if symbol in "+-" else terms.quantity()
    verb = {"+": "add", "-": "subtract", "*": "multiply by", "/": "divide by"}[symbol]
    return join(site.part.expression, symbol, term), f"{verb} {term.text}"


def add_threshold(site: Site, terms: TermBuilder) -> Change:
    """Add a step. A comparison counts as 0 or 1, which unlike `if` also works on arrays."""
    if not terms.parts:
        return None
    own = site.part.expression
    on_itself = site.part.size <= 5 and "\n" not in own.text and terms.rng.random() < 0.5
    condition = terms.condition(own if on_itself else terms.quantity())
    if terms.rng.random() < 0.2:
        return join(own, "*", condition), f"keep {own.text} only where {condition.text}"
    height = terms.constant(0.3, 1000) if terms.rng.random() < 0.8 else terms.value()
    step = join(height, "*", condition)
    return join(own, terms.rng.choice("+-"), step), f"add a step where {condition.text}"


def reshape(site: Site, terms: TermBuilder) -> Change:
    """Pass the value through a simple function."""
    own = site.part.expression
    node = site.node
    has_constant = isinstance(node, ast.BinOp) and (literal(node.left), literal(node.right)) != (None, None)
    match terms.rng.randrange(6 if terms.whole else 7):
        case 3 | 4 if has_constant:
            return None
        case 0:
            new = negate(own)
        case 1:
            new = absolute(own)
        case 2:
            new = join(own, "**", number(2))
        case 3:
            new = join(own, terms.rng.choice("+-"), terms.constant())
        case 4:
            new = join(terms.constant(0.1, 10), "*", own)
        case 5:
            new = terms.distance(own)
        case _:
            new = join(absolute(own), "**", number(0.5))
    return new, f"use {new.text} for {own.text}"


def prune(site: Site, terms: TermBuilder) -> Change:
    """Keep one piece of an expression, a large one for choice."""
    kept = terms.rng.choices(site.inner, [part.size**2 for part in site.inner])[0].expression
    return kept, f"simplify {site.part.expression.text} to {kept.text}"


def _with_another(old: str, symbols: tuple[str, ...], site: Site, terms: TermBuilder) -> Change:
    if not site.operands:
        return None
    left, right = site.operands
    new = terms.rng.choice([symbol for symbol in symbols if symbol != old])
    return join(left, new, right), f"use {new} for {old} in {site.part.expression.text}"


_WEIGHTS: dict[Mutation, float] = {
    tune: 5,
    flip: 0.4,
    change_operator: 1,
    substitute: 1.5,
    add_term: 3,
    add_threshold: 3,
    reshape: 1.5,
    prune: 1,
}
_GROWING = (add_term, add_threshold, reshape)

_READABLE = 15
"""The size of a formula, in operators and operands, at which it grows half as often and is pruned twice as often."""
_LARGEST_PART = 12


class PythonMutator:
    """The changes that one version of a target is open to."""

    def __init__(self, text: str, observed: Mapping[str, Iterable[str]]) -> None:
        found = survey(text, observed)
        self._text = text
        self.parts = tuple(part for part in found.parts if part.size <= _LARGEST_PART)
        self.sites, self.expression_of = found.sites, found.expression_of
        self._sites: dict[Mutation, list[Site]] = {}
        self._odds: dict[Mutation, list[float]] = {}
        self._crowding: dict[Mutation, float] = {}
        formula = None
        # A site is recorded after those within it, so backwards each formula comes before its operands.
        for site in reversed(found.sites):
            if formula is None or not formula.start <= site.start < formula.end:
                formula = site
            crowding = 1 + (formula.part.size / _READABLE) ** 3
            for mutation in _mutations_for(site):
                bias = 1 / crowding if mutation in _GROWING else min(crowding, 4) if mutation is prune else 1
                self._sites.setdefault(mutation, []).append(site)
                self._odds.setdefault(mutation, []).append(
                    bias * (3 if site is formula and mutation in _GROWING else 1)
                )
                self._crowding[mutation] = max(bias, self._crowding.get(mutation, 0))

    def __len__(self) -> int:
        return len(self.sites)

    def mutate(self, rng: random.Random, donors: Sequence[Part] = ()) -> Edit | None:
        """One change, or `None` if the one drawn does not apply. `donors` are parts of other programs."""
        kinds = list(self._sites)
        mutation = rng.choices(kinds, [_WEIGHTS[kind] * self._crowding[kind] for kind in kinds])[0]
        site = rng.choices(self._sites[mutation], self._odds[mutation])[0]
        parts = [part for part in (*self.parts, *donors) if part.names <= site.scope]
        change = mutation(site, TermBuilder(parts=parts, whole=site.role is SiteRole.WHOLE, rng=rng))
        return self.edit(site, *change) if change else None

    def edit(self, site: Site, expression: Expression, idea: str) -> Edit:
        new = expression.within(site.needs)
        # Text that spans lines may have relied on brackets that are being replaced.
        if "\n" in new and not _stands_alone(new) and _stands_alone(self._text[site.start : site.end]):
            new = f"({new})"
        # The old text may have touched a keyword, as in `return(a)*2`.
        before = " " if self._text[site.start - 1].isalpha() else ""
        after = " " if self._text[site.end : site.end + 1].isalpha() else ""
        return Edit(site.start, site.end, before + new + after, idea)


def _mutations_for(site: Site) -> list[Mutation]:
    if site.role is SiteRole.CONDITION:
        return [flip]
    if literal(site.node) is not None:
        if site.role in (SiteRole.SETTING, SiteRole.EXPONENT):
            return [tune]
        return [tune, add_term] if site.outermost else [tune, substitute]
    found: list[Mutation] = list(_GROWING)
    if not site.commented:
        found.append(substitute)
        if site.inner:
            found.append(prune)
        if isinstance(site.node, ast.BinOp):
            found.append(change_operator)
    return found


def _stands_alone(expression: str) -> bool:
    try:
        return len(parse(expression).body) == 1
    except SyntaxError:
        return False
