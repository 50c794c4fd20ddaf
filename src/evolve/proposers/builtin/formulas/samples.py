"""Reads the samples that a worker recorded, and builds a library of small terms from them.

The samples come from a sandbox, so they are not trusted and everything in them is checked.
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
from evolve.proposers.builtin.formulas.terms import ONE, InvalidTermError, Term, Values, build, make_constant, scale
from evolve.proposers.builtin.numbers import round_to_digits

_MAX_CHARACTERS = 4_000_000
_MIN_ROWS, _MAX_ROWS = 6, 512
_MAX_COLUMNS = 32
_VARIABLE = r"[^\W\d]\w{0,60}(?:\.[^\W\d_]\w{0,60}|\['[\w .-]{0,60}'\]|\[\d\]){0,2}"
_INPUT = re.compile(rf"{_VARIABLE}|len\({_VARIABLE}\)")
_NEIGHBOURS = 4
_ZERO, _TWO = make_constant(0), make_constant(2)
_MAX_PAIRS = 200
_MAX_LARGER = 1600
_MAX_PIECEWISE_INPUTS = 8


_Recipe = tuple[str, Term] | tuple[str, Term, Term]
"""An operation and its operands, as the arguments of `build`."""


def read_tables(samples: str) -> dict[str, dict[str, "SampleTable"]]:
    """Parse the samples into tables, by target id and function name. A malformed or tiny table is left out."""
    tables: dict[str, dict[str, SampleTable]] = {}
    errors = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
    with suppress(*errors):
        for target, functions in json.loads(samples[:_MAX_CHARACTERS]).items():
            for function, recorded in functions.items():
                with suppress(*errors):
                    tables.setdefault(target, {})[function] = SampleTable(recorded)
    return tables


class SampleTable:
    """The recorded values of one function's inputs, with up to a few hundred rows."""

    def __init__(self, recorded: Any) -> None:
        groups = np.array(recorded["groups"], dtype=int)
        if groups.ndim != 1 or not _MIN_ROWS <= len(groups) <= _MAX_ROWS:
            raise ValueError("too few rows, or too many")
        columns = {}
        finite_rows = np.ones(len(groups), dtype=bool)
        for name, column in list(recorded["columns"].items())[:_MAX_COLUMNS]:
            values = np.array(column, dtype=float)
            if not _is_input(name) or values.shape != groups.shape:
                continue
            # Drop the rows with NaN or infinity. If that would leave half of the rows or fewer, drop the column.
            remaining = finite_rows & (np.abs(values) < 1e30)
            if remaining.mean() > 0.5:
                columns[name] = values
                finite_rows = remaining
        groups = groups[finite_rows]
        self.inputs: dict[str, Term] = {}
        for name, values in columns.items():
            is_array = name in recorded["arrays"]
            is_boolean = name in recorded["truths"]
            self.inputs[name] = Term(
                values[finite_rows], is_array=is_array, is_boolean=is_boolean, expression=Expression(name)
            )
        if not any(np.ptp(term.values) and not term.is_boolean for term in self.inputs.values()):
            raise ValueError("nothing varies")
        self._pairs = _pair_rows(groups.tolist(), across_groups=not any(term.is_array for term in self.inputs.values()))

    def list_inputs(self, names: frozenset[str]) -> tuple[str, ...]:
        """Return the inputs that can be read at a place where these `names` are in scope."""
        return tuple(name for name in self.inputs if re.split(r"\W", name.removeprefix("len("))[0] in names)

    def compare_rows(self, values: Values, *, subset: bool = False) -> Values:
        """Compare the values of fixed pairs of rows, giving 1 where the first is higher, -1 if lower and 0 if equal.

        With `subset`, only some of the pairs are compared, which is faster.
        """
        pairs = self._pairs[:, : 2 * len(values)] if subset else self._pairs
        first, second = values.take(pairs[0], axis=0), values.take(pairs[1], axis=0)
        order: Values = (first > second).view(np.int8) - (first < second).view(np.int8)
        return order


def _is_input(name: str) -> bool:
    """Return whether a column's name only reads a value. It must do nothing else, as it is written into programs."""
    try:
        return bool(_INPUT.fullmatch(name)) and ast.unparse(ast.parse(name, mode="eval")) == name
    except SyntaxError:
        return False


def _pair_rows(groups: list[int], *, across_groups: bool) -> Values:
    """Return the pairs of rows whose values the user's code may compare with each other.

    Rows of one group, such as the items of one array, are paired. With scalar inputs any two calls may be compared, so
    `across_groups` adds random pairs.
    """
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    pairs = [
        (row, rows[(index + step) % len(rows)])
        for step in range(1, _NEIGHBOURS + 1)
        for rows in members.values()
        for index, row in enumerate(rows)
    ]
    if across_groups:
        pairs += enumerate(random.Random(0).sample(range(len(groups)), len(groups)))
    return np.array(pairs).T.copy()


class TermLibrary:
    """Small terms built from the inputs, for use as new parts of a formula.

    Apart from the inputs themselves, no term is constant and no two differ only by a constant factor.
    """

    def __init__(self, inputs: Sequence[Term], size_divisor: int = 1) -> None:
        """Build the library. A `size_divisor` above 1 makes it that many times smaller."""
        self._known: set[bytes] = set()
        self.booleans = [term for term in inputs if term.is_boolean]
        self.inputs = [term for term in inputs if not term.is_boolean]
        self._keep_distinct(self.inputs)
        rng = random.Random(0)
        mixed = [(op, *pair) for pair in combinations(self.inputs, 2) for op in ("-", "*", "+")]
        mixed += [("/", *pair) for pair in permutations(self.inputs, 2)]
        self.pairs = self._build_all(_sample_at_most(mixed, max(20, _MAX_PAIRS // size_divisor), rng))
        self._transformed = self._build_all(recipe for term in self.inputs for recipe in _list_transforms(term))
        bounds = [(op, *pair) for pair in combinations(self.inputs, 2) for op in ("min", "max")]
        self._transformed += self._build_all(_sample_at_most(bounds, _MAX_PAIRS // size_divisor, rng))
        self._larger = self._build_all(recipe for term in self.pairs for recipe in _list_transforms(term))
        triples = [
            recipe
            for term in (*self.pairs, *self._transformed)
            for other in self.inputs
            for recipe in (("*", term, other), ("/", term, other), ("/", other, term))
        ]
        triples += [(op, term, other) for term in self.pairs for other in self.inputs for op in "+-"]
        self._larger += self._build_all(_sample_at_most(triples, _MAX_LARGER // size_divisor, rng))

    def draw(self, rng: random.Random) -> Term:
        """Draw a random term, preferring small ones."""
        [group] = rng.choices((self.inputs, self.pairs, self._transformed, self._larger), (45, 28, 10, 17))
        return rng.choice(group or self.inputs)

    def find_similar(self, targets: Values, factor: Values, count: int) -> list[Term]:
        """Return the `count` terms whose product with `factor` is nearest to a multiple of `targets`."""
        terms, values, squares = self._matrix
        targets, factor = (_normalize(each).astype(np.float32) for each in (targets, factor))
        # `einsum` stays on one core, where a matrix product would wake a pool of threads.
        along, lengths = np.einsum("ij,j", values, targets * factor), np.einsum("ij,j", squares, factor * factor)
        return [terms[index] for index in np.argsort(-(along**2) / (lengths + 1e-30), kind="stable")[:count]]

    @cached_property
    def _matrix(self) -> tuple[list[Term], Values, Values]:
        """The terms that `find_similar` searches, with their normalized values and the squares of those.

        Periodic and piecewise terms appear only here, since they are useful only when they fit a known shape.
        """
        waves = self._build_all((op, term) for term in (*self.inputs, *self.pairs) for op in ("sin", "cos"))
        piecewise = self._build_all(_list_piecewise(self.inputs[:_MAX_PIECEWISE_INPUTS]))
        terms = [*self.inputs, *self.pairs, *self._transformed, *self._larger, *waves, *piecewise]
        values = np.array([_normalize(term.values) for term in terms], dtype=np.float32)
        values[np.abs(values) < 1e-9] = 0  # Their squares would be subnormal, and slow.
        return terms, values, values * values

    def _build_all(self, recipes: Iterable[_Recipe]) -> list[Term]:
        """Build the recipes, and return the terms that are valid and new."""
        terms = []
        for recipe in recipes:
            with suppress(InvalidTermError):
                terms.append(build(*recipe))
        return self._keep_distinct(terms)

    def _keep_distinct(self, terms: Iterable[Term]) -> list[Term]:
        """Return the terms that vary and are not a multiple of a known term, and remember them."""
        kept = []
        for term in terms:
            if 0 < np.ptp(term.values) < np.inf:
                key = np.abs(_normalize(term.values)[::4]).round(7).tobytes()
                if key not in self._known:
                    self._known.add(key)
                    kept.append(term)
        return kept


def _list_transforms(term: Term) -> Iterator[_Recipe]:
    """Yield recipes that pass a term through a simple function, such as a root or a logarithm."""
    yield from (("sqrt", term), ("log", term), ("**", term, _TWO), ("/", ONE, term))
    with suppress(InvalidTermError):
        if term.values.min() < 0:
            yield from (("abs", term), ("max", term, _ZERO), ("min", term, _ZERO))
        else:
            yield from (("log1p", term), ("/", ONE, build("+", term, ONE)))
        typical = term.magnitude
        yield "exp", scale(-1 if 0.2 < typical < 5 else -round_to_digits(1 / typical, 1), term)


def _list_piecewise(inputs: Sequence[Term]) -> Iterator[_Recipe]:
    """Yield recipes that compare or clip each input at its quantiles, or compare two inputs."""
    for term in inputs:
        for quantile in np.quantile(term.values, np.arange(1, 8) / 8):
            level = make_constant(round_to_digits(quantile, 2))
            yield from ((operation, term, level) for operation in ("<", ">", "min", "max"))
    yield from (("<", *pair) for pair in permutations(inputs, 2))


def _sample_at_most(recipes: Sequence[_Recipe], limit: int, rng: random.Random) -> Sequence[_Recipe]:
    return recipes if len(recipes) <= limit else rng.sample(recipes, limit)


def _normalize(values: Values) -> Values:
    """Scale values so that the largest absolute value is 1."""
    unit: Values = values / (np.abs(values).max() or 1)
    return unit
