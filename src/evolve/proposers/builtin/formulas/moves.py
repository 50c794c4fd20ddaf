"""Random changes to a formula. Their constants come from the samples, so each is of a size that matters."""

import random
from collections.abc import Callable, Sequence

from evolve.proposers.builtin.formulas.samples import Stock
from evolve.proposers.builtin.formulas.terms import (
    COMPARISONS,
    ONE,
    Path,
    Term,
    UnsuitableError,
    build,
    constant,
    graft,
    times,
)
from evolve.proposers.builtin.numbers import nudge, rounded

_JOINS = ("+", "-", "*", "/", "min", "max")
_OPPOSITES = {"<": ">", "<=": ">", ">": "<", ">=": "<"}

_Places = list[tuple[Path, Term]]


class Moves:
    """`donors` are the same formula in other good programs."""

    def __init__(self, stock: Stock, donors: Sequence[Term], rng: random.Random) -> None:
        self._stock = stock
        self._donors = donors
        self._rng = rng
        self._places: dict[Term, _Places] = {}

    def vary(self, root: Term, room: int) -> tuple[Term, str]:
        """A changed formula and the idea, for one that may grow by `room`. Raises `UnsuitableError` at a dead end."""
        growth = min(1, max(0.1, room / 5))
        places = self._places_in(root)
        numbers = [place for place in places if place[1].number is not None]
        inner = [place for place in places if place[1].operands]
        values = [place for place in places if not place[1].truth and place[1].number is None] or places[:1]
        contrasts = [place for place in places if place[1].operation in ("-", "/")]
        hosts = values + values[:1] * (1 + len(values) // 3)
        options: list[tuple[float, _Places, Callable[[Term], Term], str]] = [
            (min(4, 1.3 * len(numbers)), numbers, self._tune, "tune a number"),
            (7 * growth, values, self._bring_in, "bring in an input"),
            (0.7 * bool(contrasts), contrasts, self._regroup, "trade a difference and a ratio"),
            (2 * growth, hosts, self._add, "add a term"),
            (1.5 * growth, hosts, self._multiply, "add a factor"),
            (2 * growth, hosts, self._bend, "pass a part through a function"),
            (0.7 * growth, hosts, self._bound, "bound a part"),
            (3.5 * growth, hosts, self._step, "add a step"),
            (1 * growth, hosts, self._branch, "add a condition"),
            (2, places, self._replace, "replace a part"),
            (1.2 * bool(self._donors), values, self._cross, "take a part from another program"),
            (0.8 * bool(inner), inner, self._change_operation, "change an operation"),
            (min(2, 0.3 * len(inner)), inner, self._prune, "simplify"),
        ]
        [(_, choices, move, idea)] = self._rng.choices(options, [option[0] for option in options])
        path, part = self._rng.choice(choices)
        return graft(root, path, move(part)), idea

    def _tune(self, part: Term) -> Term:
        assert part.number is not None
        whole = isinstance(part.number, int) and self._rng.random() < (0.3 if abs(part.number) < 4 else 0.9)
        if self._rng.random() < 0.3:
            return constant(nudge(part.number if whole else float(part.number), self._rng))
        moved = (part.number or 0.5) * 2 ** self._rng.gauss(0, self._rng.choice((0.15, 0.5, 1.2)))
        return constant(round(moved) if whole else rounded(moved, 2))

    def _bring_in(self, host: Term) -> Term:
        """There are few of these, and they are the likeliest steps to a plain rule."""
        term = self._rng.choice(self._stock.inputs)
        if self._chance(0.55):
            return self._with_factor(host, term)
        alike = 0.2 < term.magnitude() / host.magnitude() < 5
        term = term if alike and self._chance(0.7) else self._matched(term, host, -0.5, 0.2)
        return build(self._rng.choice(("+", "+", "+", "-", "-", "-", "min", "max")), host, term)

    def _regroup(self, part: Term) -> Term:
        """Both weigh gains against costs, and no small step leads from one to the other."""
        gains, costs = part.operands
        if part.operation == "/":
            return build("-", gains, self._matched(costs, gains, -0.3, 0.3))
        while gains.operation == "-":
            gains, costs = gains.operands[0], build("+", gains.operands[1], costs)
        return build("/", gains, self._positive(costs))

    def _add(self, host: Term) -> Term:
        term = self._term()
        return build(self._rng.choice("+-"), host, term if self._chance(0.3) else self._matched(term, host, -1.3, 0.5))

    def _multiply(self, host: Term) -> Term:
        term = self._term()
        if self._chance(0.15):
            return build("*", host, self._exponential(term))
        if self._chance(0.25):
            term = build("+", term, self._offset(term))
        return self._with_factor(host, term)

    def _with_factor(self, host: Term, term: Term) -> Term:
        product = build("*", host, term) if self._chance(0.5) else build("/", host, self._positive(term))
        return self._rescaled(product, host)

    def _bend(self, host: Term) -> Term:
        if self._chance(0.2):
            return times(rounded(10 ** self._rng.uniform(-1, 1), 2), host)
        return self._rescaled(self._bent(host), host)

    def _bent(self, host: Term) -> Term:
        match self._rng.randrange(10):
            case 0:
                return build("negative", host)
            case 1:
                return build("**", host, constant(2))
            case 2:
                return build("sqrt", host if host.values.min() >= 0 else self._positive(host))
            case 3:
                return build("log", self._positive(host))
            case 4:
                return self._exponential(host)
            case 5:
                return build("/", self._rng.choice((ONE, self._size(host, 0, 1))), self._positive(host))
            case 6:
                return build("abs", build("-", host, self._level(host)))
            case 7:
                return build(self._rng.choice("++-"), host, self._offset(host))
            case 8:
                return build("**", host, constant(self._rng.choice((0.3, 0.7, 1.3, 1.5, 3))))
        return self._rng.choice((build("abs", host), build("max", host, constant(0))))

    def _bound(self, host: Term) -> Term:
        other = self._level(host) if self._chance(0.5) else self._term()
        if other.number is None and self._chance(0.4):
            other = self._matched(other, host, -0.5, 0.5)
        return build(self._rng.choice(("min", "max")), host, other)

    def _step(self, host: Term) -> Term:
        height = self._size(host, -1, 1.3) if self._chance(0.75) else self._matched(self._term(), host, -0.5, 1)
        return build(self._rng.choice("+-"), host, build("*", height, self._condition(host)))

    def _branch(self, host: Term) -> Term:
        condition = self._condition(host)
        match self._rng.randrange(5):
            case 0:
                return build("*", host, condition)
            case 1:
                other = self._level(host) if self._chance(0.5) else build("negative", host)
            case 2:
                other = self._matched(self._term(), host, -0.5, 0.5)
            case _:
                other = self._term()
        return build("where", condition, host, other)

    def _replace(self, part: Term) -> Term:
        if part.truth:
            return self._condition(self._tested())
        if self._chance(0.1):
            return self._level(part)
        return self._term() if self._chance(0.75) else self._matched(self._term(), part, -0.3, 0.3)

    def _cross(self, part: Term) -> Term:
        gift = self._part_of(self._rng.choice(self._donors))
        return gift if self._chance(0.6) else build(self._rng.choice(_JOINS[:4]), part, gift)

    def _change_operation(self, part: Term) -> Term:
        if part.operation in COMPARISONS:
            return build(_OPPOSITES.get(part.operation, "<"), *part.operands)
        if len(part.operands) == 1:
            return self._bend(part.operands[0])
        first, second = self._rng.sample(part.operands[-2:], 2)
        if part.operation == "where":
            return build("where", part.operands[0], first, second)
        if first.truth or second.truth:
            raise UnsuitableError
        return build(self._rng.choice(_JOINS), first, second)

    def _prune(self, part: Term) -> Term:
        if part.truth:
            raise UnsuitableError
        kept = [operand for operand in part.operands if not operand.truth] or [ONE]
        return self._rng.choices(kept, [operand.size for operand in kept])[0]

    def _condition(self, host: Term) -> Term:
        """A test against a level, for lying between two levels, or against another value."""
        if self._stock.truths and self._chance(0.4):
            return self._rng.choice(self._stock.truths)
        tested, symbol = host if host.size <= 4 and self._chance(0.4) else self._tested(), self._rng.choice("<>")
        match self._rng.randrange(5):
            case 0:
                return build(symbol, tested, self._term())
            case 1 | 2:
                one, other = float(self._level(tested).values), float(self._level(tested).values)
                middle, reach = (constant(rounded(each / 2, 2)) for each in (one + other, abs(one - other)))
                return build(symbol, build("abs", build("-", tested, middle)), reach)
        return build(symbol, tested, self._level(tested))

    def _tested(self) -> Term:
        """What a condition looks at is mostly an input, or how two of them compare."""
        margins = [term for term in self._stock.pairs if term.operation in ("-", "/")]
        return self._rng.choice(margins) if margins and self._chance(0.4) else self._term()

    def _term(self) -> Term:
        if self._donors and self._chance(0.2):
            part = self._part_of(self._rng.choice(self._donors))
            if part.size <= 7:
                return part
        return self._stock.draw(self._rng)

    def _part_of(self, root: Term) -> Term:
        parts = [part for _, part in self._places_in(root) if not part.truth and part.number is None]
        return self._rng.choice(parts or self._stock.inputs)

    def _level(self, term: Term) -> Term:
        """One of its values, often from near an end of their range."""
        values = term.values.flat
        if self._chance(0.2) and term.values.min() < 0 < term.values.max():
            return constant(0)
        drawn = [values[self._rng.randrange(len(values))] for _ in range(self._rng.choice((1, 1, 3, 10)))]
        return constant(rounded(self._rng.choice((min, max))(drawn), 2))

    def _offset(self, term: Term) -> Term:
        return ONE if self._chance(0.25) else self._size(term, -1.3, 0.5)

    def _positive(self, term: Term) -> Term:
        if (lowest := term.values.min()) > 0:
            return term
        if lowest < 0 and self._chance(0.5):
            return build("max", term, self._offset(term))
        return build("+", build("abs", term), self._offset(term))

    def _exponential(self, term: Term) -> Term:
        rate = 1 if self._chance(0.25) else rounded(10 ** self._rng.uniform(-0.8, 0.4) / term.spread(), 2)
        return build("exp", times(self._rng.choice((-rate, -rate, rate)), term))

    def _size(self, term: Term, low: float, high: float) -> Term:
        """A number from `low` to `high` decades away from its spread."""
        return constant(rounded(term.spread() * 10 ** self._rng.uniform(low, high), 2))

    def _matched(self, term: Term, host: Term, low: float, high: float) -> Term:
        """A multiple of the term whose spread is from `low` to `high` decades away from the host's."""
        return times(rounded(host.spread() / term.spread() * 10 ** self._rng.uniform(low, high), 2), term)

    def _rescaled(self, term: Term, old: Term) -> Term:
        """Often as large as the part that it replaces, so that the balance with the rest of the formula is kept."""
        ratio = old.magnitude() / term.magnitude()
        is_whole_formula = old in self._places
        return term if is_whole_formula or 0.5 < ratio < 2 or self._chance(0.25) else times(rounded(ratio, 2), term)

    def _places_in(self, root: Term) -> _Places:
        if root not in self._places:
            self._places[root] = list(root.walk())
        return self._places[root]

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability
