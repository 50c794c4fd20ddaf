"""Makes a few variants of a formula, and selects the one to propose."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from evolve.proposers.builtin.formulas.fit import LeastSquares, refit
from evolve.proposers.builtin.formulas.history import TrialHistory
from evolve.proposers.builtin.formulas.moves import MoveSampler
from evolve.proposers.builtin.formulas.samples import TermLibrary
from evolve.proposers.builtin.formulas.terms import InvalidTermError, Term, build, make_constant, scale
from evolve.proposers.builtin.numbers import round_to_digits

_ATTEMPTS = 30
_LONG_SIZE = 24
_VARIANTS_TO_COMPARE = 6
_VARIANTS_TO_FIT = 3
_GUIDED_CHANCES = (0.7, 0.5)
"""The chance that a proposal follows a surrogate of the values, and the chance that it follows one of their order.

The other proposals ignore the surrogate, so that the search goes on where the surrogate is wrong.
"""
_FIT_CHANCE = 0.7
_MEAN_EXPLORATION = 3
_NODE_COSTS = (0.04, 0.1, 0.3)
_SECOND_MOVE_CHANCE = 0.25
_EARLY_TRIALS = 300
"""The number of trials during which small formulas are often tried from scratch."""
_FAILURES_TO_AVOID = 3


@dataclass(frozen=True)
class Variant:
    """A changed formula, and a description of the change."""

    term: Term
    idea: str


class VariantSelector:
    """Selects the variant of a formula for one proposal."""

    def __init__(
        self,
        root: Term,
        donors: Sequence[Term],
        library: TermLibrary,
        history: TrialHistory,
        failure_filter: "FailureFilter",
        rng: random.Random,
    ) -> None:
        self._root = root
        self._library = library
        self._history = history
        self._failure_filter = failure_filter
        self._rng = rng
        self._moves = MoveSampler(library, donors, rng)
        # A formula that is already over the size limit when its history starts must be able to grow a little.
        may_grow = history.trials < _EARLY_TRIALS // 10 and root.size < _LONG_SIZE
        self._max_size = max(history.max_size, root.size + 4 if may_grow else root.size)

    def select(self, *, is_only_formula: bool) -> Variant | None:
        """Return the variant to propose, or `None` if no usable one was found.

        A formula that is not the only one in its program has a role to keep, so it is seldom started from scratch.
        """
        surrogate = self._history.surrogate
        rng = self._rng
        from_scratch = rng.random() < (0.3 if is_only_formula and self._history.trials < _EARLY_TRIALS else 0.02)
        variants = self._filter_usable(self._draw_new_formulas() if from_scratch else self._draw_moves())
        if surrogate is None or not self._root.values.ndim:
            return next(variants, None)
        chance_for_values, chance_for_order = _GUIDED_CHANCES
        if rng.random() > (chance_for_order if surrogate.weights is None else chance_for_values):
            return next(variants, None)
        exploration = rng.expovariate(1 / _MEAN_EXPLORATION)
        if surrogate.weights is not None and surrogate.can_fit_values and rng.random() < _FIT_CHANCE:
            fit = LeastSquares(surrogate.ideal, surrogate.weights, rng.choice(_NODE_COSTS))
            fitted = refit(self._root, self._draw_moves(_VARIANTS_TO_FIT), fit, self._library, rng)
            return next(chain(self._filter_usable(fitted), variants), None)
        options = list(islice(variants, _VARIANTS_TO_COMPARE))
        if not options:
            return None
        columns = np.array([option.term.values for option in options]).T
        return options[surrogate.score_variants(columns, self._root.values, exploration).argmax()]

    def make_probe(self) -> Variant | None:
        """Return the formula scaled and shifted. Its score shows whether only the order of the values counts."""
        term = build("+", scale(2, self._root), make_constant(round_to_digits(self._root.spread, 1)))
        return Variant(term, "scale and shift") if term.values.ndim else None

    def _filter_usable(self, terms: Iterator[tuple[Term, str]]) -> Iterator[Variant]:
        """Yield the variants that are short enough, numeric, not constant, novel and not likely to fail."""
        for term, idea in terms:
            is_valid = term.size <= self._max_size and term.values.ndim and np.abs(term.values).max() < 1e30
            if not is_valid or term.is_boolean:
                continue
            if self._history.is_novel(term) and self._failure_filter.allows(term, self._rng):
                yield Variant(term, idea)

    def _draw_moves(self, attempts: int = _ATTEMPTS) -> Iterator[tuple[Term, str]]:
        """Yield versions of the formula that are one or two random moves away, each with its description."""
        for _ in range(attempts):
            with suppress(InvalidTermError):
                term, idea = self._moves.vary(self._root, self._max_size - self._root.size)
                if self._rng.random() < _SECOND_MOVE_CHANCE:
                    term, second = self._moves.vary(term, self._max_size - term.size)
                    idea = idea if second == idea else f"{idea} and {second}"
                yield term, idea

    def _draw_new_formulas(self) -> Iterator[tuple[Term, str]]:
        """Yield small formulas from the library that are unrelated to the present one.

        Those that were tried before are filtered out later, so all of the smallest ones are soon tried.
        """
        library = self._library
        rng = self._rng
        for attempt in range(_ATTEMPTS):
            term = rng.choice(library.pairs or library.inputs) if 2 <= attempt < 8 else library.draw(rng)
            with suppress(InvalidTermError):
                yield term if rng.random() < 0.5 else build("negative", term), "start afresh"


class FailureFilter:
    """Learns which traits of a formula make the scorer fail, so that formulas with those traits can be avoided."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._harmless: set[str] = set()

    def learn(self, term: Term, *, failed: bool) -> None:
        """Record whether a formula failed. One success clears all of its traits for good."""
        if failed:
            self._failures.update(_list_traits(term) - self._harmless)
        else:
            for trait in _list_traits(term):
                self._harmless.add(trait)
                self._failures.pop(trait, None)

    def allows(self, term: Term, rng: random.Random) -> bool:
        """Decide whether to try a formula. A trait that has only ever failed is tried less and less often."""
        if max(self._failures.values(), default=0) < _FAILURES_TO_AVOID:
            return True
        failures = max(self._failures[trait] for trait in _list_traits(term))
        return failures < _FAILURES_TO_AVOID or rng.random() < failures**-2


def _list_traits(term: Term) -> set[str]:
    """Return what may make a formula fail: its operations, its inputs and the kind of values that it gives."""
    traits = {part.operation or part.name for _, part in term.walk()}
    traits.add("an array" if term.is_array else "a scalar")
    if term.values.min() < 0:
        traits.add("below zero")
    if (term.values % 1).any():
        traits.add("a fraction")
    return traits
