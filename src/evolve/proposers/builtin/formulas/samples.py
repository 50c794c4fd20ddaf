"""The samples that a worker recorded, and the small terms that can be built from them.

They come from a sandbox, so nothing about them is taken on trust.
"""

import ast
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations, permutations
from typing import Any

import numpy as np

from evolve.proposers.builtin.expression import Expression
from evolve.proposers.builtin.formulas.terms import ONE, Term, UnsuitableError, Values, build, constant, times
from evolve.proposers.builtin.numbers import rounded

_MOST_CHARACTERS = 4_000_000
_FEWEST_ROWS, _MOST_ROWS = 6, 512
_MOST_COLUMNS = 32
_PLACE = r"[^\W\d]\w{0,60}(?:\.[^\W\d_]\w{0,60}|\['[\w .-]{0,60}'\]|\[\d\]){0,2}"
_INPUT = re.compile(rf"{_PLACE}|len\({_PLACE}\)")
_NEIGHBOURS = 4


class Table:
    """One function's inputs, on a few hundred rows."""

    def __init__(self, recorded: Any) -> None:
        groups = np.array(recorded["groups"], dtype=int)
        if groups.ndim != 1 or not _FEWEST_ROWS <= len(groups) <= _MOST_ROWS:
            raise ValueError("too few rows, or too many")
        columns, sound = {}, np.ones(len(groups), dtype=bool)
        for name, column in list(recorded["columns"].items())[:_MOST_COLUMNS]:
            values = np.array(column, dtype=float)
            if (
                _is_input(name)
                and values.shape == groups.shape
                and (rest := sound & (np.abs(values) < 1e30)).mean() > 0.5
            ):
                columns[name], sound = values, rest  # Rows with NaN or infinity go, while most are left.
        groups, self.inputs = groups[sound], dict[str, Term]()
        for name, values in columns.items():
            array, truth = name in recorded["arrays"], name in recorded["truths"]
            self.inputs[name] = Term(values[sound], array=array, truth=truth, written=Expression(name))
        if not any(np.ptp(term.values) and not term.truth for term in self.inputs.values()):
            raise ValueError("nothing varies")
        self._pairs = _pairs(groups.tolist(), across=not any(term.array for term in self.inputs.values()))

    def in_scope(self, names: frozenset[str]) -> tuple[str, ...]:
        """The inputs that can be read where these names have values."""
        return tuple(name for name in self.inputs if re.split(r"\W", name.removeprefix("len("))[0] in names)

    def order(self, values: Values, *, brief: bool = False) -> Values:
        """For pairs of rows that may be rivals, or for some of those, which has the higher value: 1, -1 or 0."""
        pairs = self._pairs[:, : 2 * len(values)] if brief else self._pairs
        first, second = values.take(pairs[0], axis=0), values.take(pairs[1], axis=0)
        order: Values = (first > second).view(np.int8) - (first < second).view(np.int8)
        return order


def read_tables(samples: str) -> dict[str, dict[str, Table]]:
    """By target and function. What is malformed, or too small to learn from, is left out."""
    tables: dict[str, dict[str, Table]] = {}
    faults = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
    with suppress(*faults):
        for target, functions in json.loads(samples[:_MOST_CHARACTERS]).items():
            for function, recorded in functions.items():
                with suppress(*faults):
                    tables.setdefault(target, {})[function] = Table(recorded)
    return tables


def _is_input(name: str) -> bool:
    """A name is written into programs, so it must do nothing but read a value."""
    try:
        return bool(_INPUT.fullmatch(name)) and ast.unparse(ast.parse(name, mode="eval")) == name
    except SyntaxError:
        return False


def _pairs(groups: list[int], *, across: bool) -> Values:
    """The rivals in an array are known. With scalars, any two calls may be."""
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    pairs = [
        (row, rows[(place + step) % len(rows)])
        for step in range(1, _NEIGHBOURS + 1)
        for rows in members.values()
        for place, row in enumerate(rows)
    ]
    if across:
        pairs += enumerate(random.Random(0).sample(range(len(groups)), len(groups)))
    return np.array(pairs).T.copy()


_MOST_PAIRS = 200
_MOST_LARGER = 1600
_MOST_KINKED = 8
_SHELF = 128
_ZERO, _TWO = constant(0), constant(2)

_Shelf = tuple[list[Term], Values, Values, Values]
_Recipe = tuple[str, Term] | tuple[str, Term, Term]


class Stock:
    """No two of its terms differ only by a constant factor, and none is constant but an input."""

    def __init__(self, inputs: Sequence[Term], shares: int = 1) -> None:
        """With more `shares`, it is that much smaller."""
        self._known: set[bytes] = set()
        self.truths = [term for term in inputs if term.truth]
        self.inputs = [term for term in inputs if not term.truth]
        self._distinct(self.inputs)
        rng = random.Random(0)
        mixed = [(op, *pair) for pair in combinations(self.inputs, 2) for op in ("-", "*", "+")]
        mixed += [("/", *pair) for pair in permutations(self.inputs, 2)]
        self.pairs = self._built(_some(mixed, max(20, _MOST_PAIRS // shares), rng))
        self._bent = self._built(recipe for term in self.inputs for recipe in _bends(term))
        bounds = [(op, *pair) for pair in combinations(self.inputs, 2) for op in ("min", "max")]
        self._bent += self._built(_some(bounds, _MOST_PAIRS // shares, rng))
        self._larger = self._built(recipe for term in self.pairs for recipe in _bends(term))
        triples = [
            recipe
            for term in (*self.pairs, *self._bent)
            for other in self.inputs
            for recipe in (("*", term, other), ("/", term, other), ("/", other, term))
        ]
        triples += [(op, term, other) for term in self.pairs for other in self.inputs for op in "+-"]
        self._larger += self._built(_some(triples, _MOST_LARGER // shares, rng))

    def draw(self, rng: random.Random) -> Term:
        [registry] = rng.choices((self.inputs, self.pairs, self._bent, self._larger), (45, 28, 10, 17))
        return rng.choice(registry or self.inputs)

    def registry(self, rng: random.Random) -> _Shelf:
        """Some terms, mostly the smallest, with a column of values, a spread and a size for each."""
        return self._shelves[0] if rng.random() < 0.7 else rng.choice(self._shelves)

    def alike(self, targets: Values, factor: Values, count: int) -> list[Term]:
        """The terms whose product with `factor` comes nearest to a multiple of `targets`."""
        terms, values, squares = self._matrix
        targets, factor = (_unit(each).astype(np.float32) for each in (targets, factor))
        # `einsum` stays on one core, where a matrix product would wake a pool of threads.
        along, lengths = np.einsum("ij,j", values, targets * factor), np.einsum("ij,j", squares, factor * factor)
        return [terms[place] for place in np.argsort(-(along**2) / (lengths + 1e-30), kind="stable")[:count]]

    @cached_property
    def _shelves(self) -> list[_Shelf]:
        small = [*self.inputs, *self.pairs, *self._bent]
        larger = (self._larger[start : start + _SHELF] for start in range(0, len(self._larger), _SHELF))
        return [
            (
                terms,
                np.array([term.values for term in terms], dtype=np.float32).T.copy(),
                np.array([term.spread() for term in terms], dtype=np.float32),
                np.array([term.size for term in terms]),
            )
            for terms in (small, *larger)
        ]

    @cached_property
    def _matrix(self) -> tuple[list[Term], Values, Values]:
        """Waves and kinks are only here, where they must fit a known shape."""
        waves = self._built((op, term) for term in (*self.inputs, *self.pairs) for op in ("sin", "cos"))
        kinks = self._built(_kinks(self.inputs[:_MOST_KINKED]))
        terms = [*self.inputs, *self.pairs, *self._bent, *self._larger, *waves, *kinks]
        values = np.array([_unit(term.values) for term in terms], dtype=np.float32)
        values[np.abs(values) < 1e-9] = 0  # Their squares would be subnormal, and slow.
        return terms, values, values * values

    def _built(self, recipes: Iterable[_Recipe]) -> list[Term]:
        terms = []
        for recipe in recipes:
            with suppress(UnsuitableError):
                terms.append(build(*recipe))
        return self._distinct(terms)

    def _distinct(self, terms: Iterable[Term]) -> list[Term]:
        kept = []
        for term in terms:
            if 0 < np.ptp(term.values) < np.inf:
                key = np.abs(_unit(term.values)[::4]).round(7).tobytes()
                if key not in self._known:
                    self._known.add(key)
                    kept.append(term)
        return kept


def _bends(term: Term) -> Iterator[_Recipe]:
    yield from (("sqrt", term), ("log", term), ("**", term, _TWO), ("/", ONE, term))
    with suppress(UnsuitableError):
        if term.values.min() < 0:
            yield from (("abs", term), ("max", term, _ZERO), ("min", term, _ZERO))
        else:
            yield from (("log1p", term), ("/", ONE, build("+", term, ONE)))
        typical = term.magnitude()
        yield "exp", times(-1 if 0.2 < typical < 5 else -rounded(1 / typical, 1), term)


def _kinks(inputs: Sequence[Term]) -> Iterator[_Recipe]:
    for term in inputs:
        for quantile in np.quantile(term.values, np.arange(1, 8) / 8):
            level = constant(rounded(quantile, 2))
            yield from ((operation, term, level) for operation in ("<", ">", "min", "max"))
    yield from (("<", *pair) for pair in permutations(inputs, 2))


def _some(recipes: Sequence[_Recipe], most: int, rng: random.Random) -> Sequence[_Recipe]:
    return recipes if len(recipes) <= most else rng.sample(recipes, most)


def _unit(values: Values) -> Values:
    unit: Values = values / (np.abs(values).max() or 1)
    return unit
