"""Fits sums of terms to the values that a better formula is expected to have."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, islice

import numpy as np

from evolve.proposers.builtin.formulas.samples import TermLibrary
from evolve.proposers.builtin.formulas.terms import (
    ONE,
    InvalidTermError,
    Term,
    TermPath,
    Values,
    build,
    evaluate_with,
    graft,
    make_constant,
    scale,
    split_addends,
)
from evolve.proposers.builtin.numbers import round_to_digits

_PRECISION = 1e-7
_MAX_ADDENDS = 12
_ROUNDS = 4
_SUGGESTIONS = 3
_NONLINEAR = ("sqrt", "log", "log1p", "exp", "**", "/", "*", "min", "max", "abs", "where", "sin", "cos")


def refit(
    root: Term, variants: Iterable[tuple[Term, str]], fit: "LeastSquares", library: TermLibrary, rng: random.Random
) -> Iterator[tuple[Term, str]]:
    """Yield the `variants`, and the root with new terms, each with fitted coefficients. The best fit comes first."""
    [suggest] = rng.choices((_suggest_addends, _suggest_inner_sum, _suggest_piecewise), (5, 2.5, 1.5))
    sums: list[tuple[FittedSum, str]] = []
    with suppress(InvalidTermError):
        for terms, idea in chain(
            ((split_addends(term), f"{idea}, and fit the coefficients") for term, idea in variants),
            ((terms, "fit a new term") for terms in suggest(root, fit, library, rng)),
        ):
            with suppress(InvalidTermError):
                sums.append((fit.fit_sum(terms), idea))
    for found, idea in sorted(sums, key=lambda entry: entry[0].cost):
        with suppress(InvalidTermError):
            yield found.to_term(), idea


@dataclass(frozen=True, kw_only=True)
class FittedSum:
    """A sum of terms with fitted coefficients. Its `cost` grows with both its error and its size."""

    terms: list[Term]
    coefficients: list[float]
    slack: list[float]
    """How far each coefficient may be rounded."""
    cost: float

    def to_term(self) -> Term:
        """Return the sum as one term, with each coefficient rounded as far as its slack allows."""
        total = make_constant(0)
        for term, exact, slack in zip(self.terms, self.coefficients, self.slack, strict=True):
            short = (math.copysign(1, exact), *(round_to_digits(exact, digits) for digits in range(1, 6)))
            coefficient = next((each for each in short if abs(each - exact) <= slack), short[-1])
            total = build("+", total, scale(coefficient, term))
        return total


class LeastSquares:
    """Fits weighted sums of terms to `ideal`, which holds the wanted values already multiplied by `weights`."""

    def __init__(self, ideal: Values, weights: Values, node_cost: float) -> None:
        """Set up a fit. Each operator or operand must lower the squared error by the share `node_cost` to be kept."""
        self._node_cost = node_cost
        self.ideal = ideal
        self.weights = weights
        self._floor = _PRECISION * float((ideal * ideal).sum()) + 1e-300

    def fit_sum(self, terms: Sequence[Term]) -> FittedSum:
        """Fit a sum of these terms and a constant, dropping each term that gains too little for its size."""
        kept = [*terms, ONE]
        while True:
            coefficients, gains, residual = self.solve(kept)
            error = float((residual * residual).sum()) + self._floor
            if not math.isfinite(error):
                raise InvalidTermError
            margins = [
                gain / error - math.expm1(self._node_cost * _size_in_sum(term))
                for gain, term in zip(gains, kept, strict=True)
            ]
            if len(kept) == 1 or min(margins) > 0:
                break
            del kept[margins.index(min(margins))]
        norms = [math.sqrt(((term.values * self.weights) ** 2).sum()) or 1 for term in kept]
        slack = [0.1 * math.sqrt(error) / norm for norm in norms]
        cost = math.log(error) + self._node_cost * sum(map(_size_in_sum, kept))
        return FittedSum(terms=kept, coefficients=coefficients, slack=slack, cost=cost)

    def narrow_to(self, root: Term, path: TermPath, part: Term) -> "LeastSquares":
        """Return the fit for one part of the root, assuming that the root responds linearly to that part."""
        step = 1e-6 * part.spread
        slope = (evaluate_with(root, path, part.values + step, lambda term: term.values) - root.values) / step
        ideal = self.ideal + self.weights * (slope * part.values - root.values)
        return LeastSquares(ideal, self.weights * slope, self._node_cost)

    def solve(self, terms: Sequence[Term]) -> tuple[list[float], list[float], Values]:
        """Return the coefficients, the rise in squared error if each term were left out, and the residual."""
        if len(terms) > _MAX_ADDENDS:
            raise InvalidTermError
        rows = np.array([term.values * self.weights for term in terms])
        gram = np.einsum("ik,jk", rows, rows)
        gram.flat[:: len(terms) + 1] = gram.diagonal() * (1 + 1e-10) + 1e-200
        try:
            inverse = np.linalg.inv(gram)
        except np.linalg.LinAlgError:
            raise InvalidTermError from None
        coefficients = inverse @ np.einsum("ij,j", rows, self.ideal)
        residual = self.ideal - np.einsum("i,ij", coefficients, rows)
        return coefficients.tolist(), (coefficients**2 / inverse.diagonal()).tolist(), residual


def _size_in_sum(term: Term) -> int:
    """Return the size of a term together with its coefficient and its sign."""
    return 2 if term is ONE else term.size + 3


def _suggest_addends(root: Term, fit: LeastSquares, library: TermLibrary, rng: random.Random) -> Iterator[list[Term]]:
    """Yield the root's addends, with one added, replaced or multiplied by a term that suits the residual."""
    terms = split_addends(root)
    coefficients, _, residual = fit.solve([*terms, ONE])
    factor = ONE
    if terms and rng.random() < 0.75:
        index = rng.randrange(len(terms))
        taken = terms.pop(index)
        residual = residual + (coefficients[index] * taken.values + rng.randrange(2) * coefficients[-1]) * fit.weights
        factor = rng.choice((taken, *_list_factors(taken), ONE))
    elif terms and rng.random() < 0.5:
        factor = rng.choice(_list_factors(rng.choice(terms)))
    for term in library.find_similar(residual, factor.values * fit.weights, _SUGGESTIONS):
        with suppress(InvalidTermError):
            yield [*terms, build("*", factor, term)]
    with suppress(InvalidTermError):
        yield [*terms, _fit_power_law(residual / fit.weights, fit.weights, library.inputs, rng)]


def _suggest_inner_sum(root: Term, fit: LeastSquares, library: TermLibrary, rng: random.Random) -> Iterator[list[Term]]:
    """Yield the root's addends, after fitting a sum inside one of its functions, products or fractions."""
    choices = [
        ((*path, index), operand)
        for path, term in root.walk()
        for index, operand in enumerate(term.operands)
        if term.operation in _NONLINEAR and operand.values.ndim and not operand.is_boolean
    ]
    path, part = rng.choice(choices or [((), root)])
    inner = fit.narrow_to(root, path, part)
    for terms in islice(chain([split_addends(part)], _suggest_addends(part, inner, library, rng)), _SUGGESTIONS):
        with suppress(InvalidTermError):
            yield split_addends(graft(root, path, inner.fit_sum(terms).to_term()))


def _suggest_piecewise(root: Term, fit: LeastSquares, library: TermLibrary, rng: random.Random) -> Iterator[list[Term]]:
    """Yield the minimum and the maximum of two terms, each fitted to the rows on which it is the result."""
    second = rng.choice([ONE, *split_addends(root), *library.inputs])
    law = _fit_power_law(
        fit.ideal / fit.weights, fit.weights, [term for term in library.inputs if term is not second], rng
    )
    pair = [law if rng.random() < 0.5 else rng.choice([root, *split_addends(root)]), second]
    columns = np.array([term.values * fit.weights for term in pair])
    for operation, choose in (("min", np.argmin), ("max", np.argmax)):
        deciding = np.ones_like(columns)
        for _ in range(_ROUNDS):
            factors = (deciding * columns * fit.ideal).sum(axis=1) / (deciding * columns**2).sum(axis=1)
            deciding = choose(factors[:, None] * columns / fit.weights, axis=0) == np.arange(2)[:, None]
        with suppress(InvalidTermError):
            ratio, sign = float(factors[0] / abs(factors[1])), float(np.sign(factors[1]))
            yield [build(operation, scale(round_to_digits(ratio, 3), pair[0]), scale(sign, pair[1]))]


def _fit_power_law(targets: Values, weights: Values, inputs: list[Term], rng: random.Random) -> Term:
    """Return the product of powers of the inputs that best matches the targets. Exponents are multiples of 0.5."""
    inputs = [term for term in inputs if 0 < term.values.min() < term.values.max() and rng.random() < 0.9]
    sizes = np.nan_to_num(targets * np.sign(np.nansum(targets * weights**2)), posinf=0, neginf=0).clip(1e-300)
    row_weights = np.abs(sizes * weights)
    logs = [Term(np.log(term.values)) for term in inputs]
    exponents = LeastSquares(np.log(sizes) * row_weights, row_weights, 0).solve([*logs, ONE])[0][:-1]
    if not all(abs(exponent) < 4 for exponent in exponents):
        raise InvalidTermError
    halves = [round(2 * exponent + rng.uniform(-0.4, 0.4)) for exponent in exponents]
    whole = [int(count / 2) for count in halves]
    odd = [count - 2 * power for count, power in zip(halves, whole, strict=True)]
    return build("*", _multiply_powers(inputs, whole), build("sqrt", _multiply_powers(inputs, odd)))


def _multiply_powers(terms: list[Term], powers: list[int]) -> Term:
    """Return the product of the terms, each raised to its power. Negative powers go in the denominator."""
    raised = [(build("**", term, make_constant(abs(n))), n) for term, n in zip(terms, powers, strict=True) if n]
    above, below = ([term for term, power in raised if power * sign > 0] for sign in (1, -1))
    return build("/", *(reduce(partial(build, "*"), group, ONE) for group in (above, below)))


def _list_factors(term: Term) -> list[Term]:
    """Return the term, and the factors of its product or of its numerator."""
    if term.operation not in ("*", "/"):
        return [term]
    parts = term.operands if term.operation == "*" else term.operands[:1]
    return [term, *(factor for part in parts for factor in _list_factors(part))]
