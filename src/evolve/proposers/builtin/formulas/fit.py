"""Fits sums of terms to the values that a better formula is expected to have."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, islice

import numpy as np

from evolve.proposers.builtin.formulas.samples import Stock
from evolve.proposers.builtin.formulas.terms import (
    ONE,
    Path,
    Term,
    UnsuitableError,
    Values,
    addends,
    build,
    carried_up,
    constant,
    graft,
    times,
)
from evolve.proposers.builtin.numbers import rounded

_PRECISION = 1e-7
_MOST_ADDENDS = 12


@dataclass(frozen=True, kw_only=True)
class Sum:
    terms: list[Term]
    coefficients: list[float]
    slack: list[float]
    """How far each coefficient may be rounded."""
    cost: float

    def term(self) -> Term:
        total = constant(0)
        for term, exact, slack in zip(self.terms, self.coefficients, self.slack, strict=True):
            short = (math.copysign(1, exact), *(rounded(exact, digits) for digits in range(1, 6)))
            coefficient = next((each for each in short if abs(each - exact) <= slack), short[-1])
            total = build("+", total, times(coefficient, term))
        return total


class Fit:
    """Least squares against `ideal`, which is in values times `weights`."""

    def __init__(self, ideal: Values, weights: Values, node_cost: float) -> None:
        """`node_cost` is the share by which each operator or operand must lower the squared distance."""
        self._node_cost = node_cost
        self.ideal = ideal
        self.weights = weights
        self._floor = _PRECISION * float((ideal * ideal).sum()) + 1e-300

    def best_sum(self, terms: Sequence[Term]) -> Sum:
        """Of these terms and a constant, less those that do not pay for their length."""
        kept = [*terms, ONE]
        while True:
            coefficients, worth, rest = self.solve(kept)
            error = float((rest * rest).sum()) + self._floor
            if not math.isfinite(error):
                raise UnsuitableError
            margins = [
                gain / error - math.expm1(self._node_cost * _size(term)) for gain, term in zip(worth, kept, strict=True)
            ]
            if len(kept) == 1 or min(margins) > 0:
                break
            del kept[margins.index(min(margins))]
        norms = [math.sqrt(((term.values * self.weights) ** 2).sum()) or 1 for term in kept]
        slack = [0.1 * math.sqrt(error) / norm for norm in norms]
        cost = math.log(error) + self._node_cost * sum(map(_size, kept))
        return Sum(terms=kept, coefficients=coefficients, slack=slack, cost=cost)

    def within(self, root: Term, path: Path, part: Term) -> "Fit":
        """The fit that a part of the root should have, if the root responds to it as it does to a small change."""
        step = 1e-6 * part.spread()
        slope = (carried_up(root, path, part.values + step, lambda term: term.values) - root.values) / step
        ideal = self.ideal + self.weights * (slope * part.values - root.values)
        return Fit(ideal, self.weights * slope, self._node_cost)

    def solve(self, terms: Sequence[Term]) -> tuple[list[float], list[float], Values]:
        """The coefficients, what leaving out each term would add to the squared distance, and what is left over."""
        if len(terms) > _MOST_ADDENDS:
            raise UnsuitableError
        rows = np.array([term.values * self.weights for term in terms])
        gram = np.einsum("ik,jk", rows, rows)
        gram.flat[:: len(terms) + 1] = gram.diagonal() * (1 + 1e-10) + 1e-200
        try:
            inverse = np.linalg.inv(gram)
        except np.linalg.LinAlgError:
            raise UnsuitableError from None
        coefficients = inverse @ np.einsum("ij,j", rows, self.ideal)
        rest = self.ideal - np.einsum("i,ij", coefficients, rows)
        return coefficients.tolist(), (coefficients**2 / inverse.diagonal()).tolist(), rest


def _size(term: Term) -> int:
    """With its coefficient and its sign."""
    return 2 if term is ONE else term.size + 3


_ROUNDS = 4
_SUGGESTIONS = 3
_CURVED = ("sqrt", "log", "log1p", "exp", "**", "/", "*", "min", "max", "abs", "where", "sin", "cos")


def refit(
    root: Term, variants: Iterable[tuple[Term, str]], fit: Fit, stock: Stock, rng: random.Random
) -> Iterator[tuple[Term, str]]:
    """The root with new terms, and its `variants`, each with fitted coefficients. The best fit comes first."""
    [suggest] = rng.choices((_suggested, _suggested_inside, _suggested_in_pieces), (5, 2.5, 1.5))
    sums: list[tuple[Sum, str]] = []
    with suppress(UnsuitableError):
        for terms, idea in chain(
            ((addends(term), f"{idea}, and fit the coefficients") for term, idea in variants),
            ((terms, "fit a new term") for terms in suggest(root, fit, stock, rng)),
        ):
            with suppress(UnsuitableError):
                sums.append((fit.best_sum(terms), idea))
    for found, idea in sorted(sums, key=lambda entry: entry[0].cost):
        with suppress(UnsuitableError):
            yield found.term(), idea


def _suggested(root: Term, fit: Fit, stock: Stock, rng: random.Random) -> Iterator[list[Term]]:
    """The root's addends with one added, replaced or multiplied, by the terms that suit best."""
    terms = addends(root)
    coefficients, _, rest = fit.solve([*terms, ONE])
    factor = ONE
    if terms and rng.random() < 0.75:
        place = rng.randrange(len(terms))
        taken = terms.pop(place)
        rest = rest + (coefficients[place] * taken.values + rng.randrange(2) * coefficients[-1]) * fit.weights
        factor = rng.choice((taken, *_factors(taken), ONE))
    elif terms and rng.random() < 0.5:
        factor = rng.choice(_factors(rng.choice(terms)))
    for term in stock.alike(rest, factor.values * fit.weights, _SUGGESTIONS):
        with suppress(UnsuitableError):
            yield [*terms, build("*", factor, term)]
    with suppress(UnsuitableError):
        yield [*terms, _power_law(rest / fit.weights, fit.weights, stock.inputs, rng)]


def _suggested_inside(root: Term, fit: Fit, stock: Stock, rng: random.Random) -> Iterator[list[Term]]:
    """The root's addends, after a sum was fitted under a function, a product or a fraction."""
    places = [
        ((*path, place), operand)
        for path, term in root.walk()
        for place, operand in enumerate(term.operands)
        if term.operation in _CURVED and operand.values.ndim and not operand.truth
    ]
    path, part = rng.choice(places or [((), root)])
    inner = fit.within(root, path, part)
    for terms in islice(chain([addends(part)], _suggested(part, inner, stock, rng)), _SUGGESTIONS):
        with suppress(UnsuitableError):
            yield addends(graft(root, path, inner.best_sum(terms).term()))


def _suggested_in_pieces(root: Term, fit: Fit, stock: Stock, rng: random.Random) -> Iterator[list[Term]]:
    """The least and the greatest of two terms, each fitted to the rows on which it decides."""
    second = rng.choice([ONE, *addends(root), *stock.inputs])
    law = _power_law(fit.ideal / fit.weights, fit.weights, [term for term in stock.inputs if term is not second], rng)
    pair = [law if rng.random() < 0.5 else rng.choice([root, *addends(root)]), second]
    columns = np.array([term.values * fit.weights for term in pair])
    for operation, choose in (("min", np.argmin), ("max", np.argmax)):
        deciding = np.ones_like(columns)
        for _ in range(_ROUNDS):
            factors = (deciding * columns * fit.ideal).sum(axis=1) / (deciding * columns**2).sum(axis=1)
            deciding = choose(factors[:, None] * columns / fit.weights, axis=0) == np.arange(2)[:, None]
        with suppress(UnsuitableError):
            ratio, sign = float(factors[0] / abs(factors[1])), float(np.sign(factors[1]))
            yield [build(operation, times(rounded(ratio, 3), pair[0]), times(sign, pair[1]))]


def _power_law(targets: Values, weights: Values, inputs: list[Term], rng: random.Random) -> Term:
    """The product of powers of the inputs that is most like the targets, with its exponents in halves."""
    inputs = [term for term in inputs if 0 < term.values.min() < term.values.max() and rng.random() < 0.9]
    sizes = np.nan_to_num(targets * np.sign(np.nansum(targets * weights**2)), posinf=0, neginf=0).clip(1e-300)
    trust = np.abs(sizes * weights)
    logs = [Term(np.log(term.values)) for term in inputs]
    exponents = Fit(np.log(sizes) * trust, trust, 0).solve([*logs, ONE])[0][:-1]
    if not all(abs(exponent) < 4 for exponent in exponents):
        raise UnsuitableError
    halves = [round(2 * exponent + rng.uniform(-0.4, 0.4)) for exponent in exponents]
    whole = [int(count / 2) for count in halves]
    odd = [count - 2 * power for count, power in zip(halves, whole, strict=True)]
    return build("*", _product(inputs, whole), build("sqrt", _product(inputs, odd)))


def _product(terms: list[Term], powers: list[int]) -> Term:
    raised = [(build("**", term, constant(abs(n))), n) for term, n in zip(terms, powers, strict=True) if n]
    above, below = ([term for term, power in raised if power * sign > 0] for sign in (1, -1))
    return build("/", *(reduce(partial(build, "*"), side, ONE) for side in (above, below)))


def _factors(term: Term) -> list[Term]:
    """The term, and some of what it is a multiple of."""
    parts = term.operands if term.operation == "*" else term.operands[:1] if term.operation == "/" else ()
    return [term, *(factor for part in parts for factor in _factors(part))]
