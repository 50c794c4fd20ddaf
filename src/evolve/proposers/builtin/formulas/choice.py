"""Makes a few variants of a formula, and chooses the one to propose."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from evolve.proposers.builtin.formulas.fit import Fit, refit
from evolve.proposers.builtin.formulas.history import Aim, Record
from evolve.proposers.builtin.formulas.moves import Moves
from evolve.proposers.builtin.formulas.samples import Stock
from evolve.proposers.builtin.formulas.terms import (
    OPERATIONS,
    Term,
    UnsuitableError,
    Values,
    build,
    carried_up,
    constant,
    graft,
    times,
)
from evolve.proposers.builtin.numbers import rounded

_PATIENCE = 3


class Hazards:
    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._harmless: set[str] = set()

    def learn(self, term: Term, *, failed: bool) -> None:
        if failed:
            self._failures.update(_traits(term) - self._harmless)
        else:
            for trait in _traits(term):
                self._harmless.add(trait)
                self._failures.pop(trait, None)

    def allow(self, term: Term, rng: random.Random) -> bool:
        """A trait that has only ever failed is tried less and less."""
        if max(self._failures.values(), default=0) < _PATIENCE:
            return True
        failures = max(self._failures[trait] for trait in _traits(term))
        return failures < _PATIENCE or rng.random() < failures**-2


def _traits(term: Term) -> set[str]:
    traits = {part.operation or part.name for _, part in term.walk()}
    traits.add("an array" if term.array else "a scalar")
    if term.values.min() < 0:
        traits.add("below zero")
    if (term.values % 1).any():
        traits.add("a fraction")
    return traits


_WAYS = {"+": 3, "-": 3, "*": 2, "/": 2, "min": 0.7, "max": 0.7, "instead": 3}
_BEST = 4


def sweep(root: Term, room: int, stock: Stock, aim: Aim, daring: float, rng: random.Random) -> Iterator[Term]:
    """The few that promise most, of those that add no more than `room` to its size."""
    path, part = rng.choice([place for place in root.walk() if not place[1].truth] or [((), root)])
    [way] = rng.choices(list(_WAYS), list(_WAYS.values())) if room > 1 else ["instead"]
    terms, columns, spreads, sizes = stock.registry(rng)
    factors = np.ones_like(spreads)
    if path and way in "*/" and rng.random() < 0.6:  # The part keeps its weight against the rest of the formula.
        factors = 1 / np.abs(columns).mean(axis=0)
        columns = columns * factors
    elif way not in "*/" and rng.random() < 0.5:
        factors = part.spread() * 10 ** rng.uniform(-1, 0.3) / spreads
        columns, sizes = columns * factors, sizes + 2
    if way != "instead":
        columns, sizes = OPERATIONS[way](_column(part), columns), sizes + part.size + 1
    promise = aim.promise(carried_up(root, path, columns, _column), root.values, daring)
    promise[(sizes - part.size > room) | ~np.isfinite(promise)] = -np.inf
    for place in np.lexsort((sizes, -promise))[:_BEST]:
        if promise[place] == -np.inf or not factors[place]:
            return
        with suppress(UnsuitableError):
            term, factor = terms[place], float(factors[place])
            if way in "*/":
                yield graft(root, path, times(rounded(factor if way == "*" else 1 / factor, 2), build(way, part, term)))
            else:
                term = times(rounded(factor, 2), term)
                yield graft(root, path, term if way == "instead" else build(way, part, term))


def _column(term: Term) -> Values:
    return term.values.astype(np.float32).reshape(-1, 1)


_ATTEMPTS = 30
_LONG = 24
_RIVALS = 6
_RIVALS_TO_FIT = 3
_GUIDED = (0.7, 0.5)
"""The share of proposals that follow an aim for values, and one for order. The rest go on where the aim is wrong."""
_FITTED, _SWEPT = 0.7, 0.5
_DARING = 3
_FROM_ELDERS = 0.6
_NODE_COSTS = (0.04, 0.1, 0.3)
_SECOND_MOVE = 0.25
_OPENING = 300
"""The trials during which small formulas are often tried from scratch."""


@dataclass(frozen=True)
class Variant:
    term: Term
    idea: str


class Choice:
    """For one proposal."""

    def __init__(
        self, root: Term, donors: Sequence[Term], stock: Stock, record: Record, hazards: Hazards, rng: random.Random
    ) -> None:
        self._parent = root
        if record.elders and rng.random() < (_FROM_ELDERS / 2 if record.aim and record.aim.is_curve else _FROM_ELDERS):
            weights = [1 / (place + 2) for place in range(len(record.elders))]
            root, donor = rng.choices(record.elders, weights, k=2)
            donors = [*donors, donor]
        self._root = root
        self._stock = stock
        self._record = record
        self._hazards = hazards
        self._rng = rng
        self._moves = Moves(stock, donors, rng)
        # A formula that came long, from its author or from another record, must be able to grow a little.
        may_grow = record.trials < _OPENING // 10 and root.size < _LONG
        self._largest = max(record.largest, root.size + 4 * may_grow)

    def variant(self, *, alone: bool) -> Variant | None:
        """A formula that is not `alone` in its program has a role to keep, and is seldom begun afresh."""
        aim, rng = self._record.aim, self._rng
        afresh = rng.random() < (0.3 if alone and self._record.trials < _OPENING else 0.02)
        variants = self._usable(self._fresh() if afresh else self._varied())
        if aim is None or not self._root.values.ndim or rng.random() > _GUIDED[aim.weights is None]:
            return next(variants, None)
        daring = rng.expovariate(1 / _DARING)
        if aim.weights is not None and aim.is_curve and rng.random() < _FITTED:
            fit = Fit(aim.ideal, aim.weights, rng.choice(_NODE_COSTS))
            fitted = refit(self._root, self._varied(_RIVALS_TO_FIT), fit, self._stock, rng)
            return next(chain(self._usable(fitted), variants), None)
        if not afresh and rng.random() < _SWEPT:
            swept = sweep(self._root, self._largest - self._root.size, self._stock, aim, daring, rng)
            return next(chain(self._usable((term, "bring in a term") for term in swept), variants), None)
        rivals = list(islice(variants, _RIVALS))
        if not rivals:
            return None
        columns = np.array([rival.term.values for rival in rivals]).T
        return rivals[aim.promise(columns, self._root.values, daring).argmax()]

    def stretched(self) -> Variant | None:
        """The formula scaled and shifted. Its score tells whether only the order of its values counts."""
        term = build("+", times(2, self._parent), constant(rounded(self._parent.spread(), 1)))
        return Variant(term, "scale and shift") if term.values.ndim else None

    def _usable(self, terms: Iterator[tuple[Term, str]]) -> Iterator[Variant]:
        for term, idea in terms:
            is_sound = term.size <= self._largest and term.values.ndim and np.abs(term.values).max() < 1e30
            if is_sound and not term.truth and self._record.is_new(term) and self._hazards.allow(term, self._rng):
                yield Variant(term, idea)

    def _varied(self, attempts: int = _ATTEMPTS) -> Iterator[tuple[Term, str]]:
        for _ in range(attempts):
            with suppress(UnsuitableError):
                term, idea = self._moves.vary(self._root, self._largest - self._root.size)
                if self._rng.random() < _SECOND_MOVE:
                    term, second = self._moves.vary(term, self._largest - term.size)
                    idea = idea if second == idea else f"{idea} and {second}"
                yield term, idea

    def _fresh(self) -> Iterator[tuple[Term, str]]:
        """The smallest are drawn first. Those that were tried are passed over, so all of them soon have been."""
        stock, rng = self._stock, self._rng
        for attempt in range(_ATTEMPTS):
            term = rng.choice(stock.pairs or stock.inputs) if 2 <= attempt < 8 else stock.draw(rng)
            with suppress(UnsuitableError):
                yield term if rng.random() < 0.5 else build("negative", term), "start afresh"
