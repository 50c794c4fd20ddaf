"""Makes a real call larger and keeps its shape, so that it can be timed in place of a test's tiny one.

A collection is extended with copies of itself that have new numbers and names. So what was in order stays in order,
the share of repeats stays the same, and a graph's edges still lead to its nodes. One edge joins each copy of a graph
to the next, since a search would otherwise stay in the first.
"""

import copy
import random
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from enum import Enum
from itertools import pairwise
from typing import Any

from evolve.scorers.function.sandboxed.calls import Call, LoadedCode, files_of, unpack_call, with_files
from evolve.scorers.function.sandboxed.constants import is_pinned
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.stand_ins import StandIn

_SEQUENCES = (list, tuple, deque, set, frozenset)
_LONGEST_RECORD = 4
_MAX_DEPTH = 4
_MIN_TABLE_KEYS = 8


@dataclass(frozen=True)
class Style:
    """One way to enlarge a call."""

    renames: bool
    """Whether the copies get new numbers and names. Some values, such as a date in a string, do not allow it."""
    grows_all: bool
    """Whether every collection grows, or only the longest."""
    grows_number: bool = False
    """Whether the largest number grows in place of the collections, as a depth or a count of steps may have to."""


STYLES = (Style(True, True), Style(True, False), Style(False, True), Style(False, False), Style(False, False, True))
"""The most faithful comes first."""


def enlarge_case(version: LoadedCode, job: tuple[Case, int, Style, Sequence[str]]) -> Case:
    """Return a case that is larger by a factor. `job` holds the case, the factor, the style and the code's words."""
    case, factor, style, keywords = job
    if not (files := {name: content for name, content in files_of(case).items() if content}):
        call = enlarge_call(unpack_call(case, keep_paths=True), factor, style, keywords)
        return version.pack_case(case.target_index, call, "enlarged")
    longest = max(files, key=lambda name: len(files[name]))
    header, *rows = files[longest].decode().splitlines()
    lines = [header, *_Enlarger([], factor, style, keywords).extend(rows)] if rows else [header] * factor
    return replace(with_files(case, {longest: "\n".join([*lines, ""]).encode()}), origin="enlarged")


def enlarge_call(call: Call, factor: int, style: Style = STYLES[0], kept: Iterable[str] = ()) -> Call:
    """Return the call with `factor` times as many items in its collections, or else its texts or its largest number.

    The words in `kept` mean something to the code, so they are never renamed. Nor is a word that is an argument.
    """
    arguments, keywords = call
    enlarger = _Enlarger([*arguments, *keywords.values()], factor, style, kept)
    return tuple(map(enlarger.enlarge, arguments)), {name: enlarger.enlarge(each) for name, each in keywords.items()}


class _Enlarger:
    def __init__(self, values: Sequence[Any], factor: int, style: Style, kept: Iterable[str]) -> None:
        self._kept = {*kept, *(each for each in values if type(each) is str)}
        self._factor, self._renames = factor, style.renames
        parts = [part for each in values for part in _list_parts(each)]
        grown = [each for each in parts if _is_collection(each)]
        longest = max(map(len, grown), default=0)
        texts = [each for each in (*values, *parts) if type(each) in (str, bytes) and len(each) > max(1, 4 * longest)]
        grown = [each for each in texts if not grown or len(each.split()) > longest] or grown
        longest = max(map(len, grown), default=0)
        grown = [each for each in grown if style.grows_all or len(each) == longest]
        counts = sorted(each for each in values if type(each) is int and each > 1)
        self._grown = {id(each) for each in (counts[-1:] if style.grows_number or not grown else grown)}
        leaves = list(_list_leaves(grown))
        numbers = [each for each in leaves if type(each) in (int, float) and abs(each) < 1e300]
        days = [each.toordinal() for each in leaves if isinstance(each, date)]
        self._span = int(max(numbers, default=0) - min(numbers, default=0)) + 1
        self._days = timedelta(max(days, default=0) - min(days, default=0) + 1)
        self._made: dict[int, Any] = {}

    def enlarge(self, value: Any) -> Any:
        """Return an argument with its chosen parts enlarged."""
        if id(value) in self._grown:
            if id(value) not in self._made:
                self._made[id(value)] = self._grow(value)
            return self._made[id(value)]
        if not (fields := _get_fields(value)):
            return value
        made = copy.copy(value)
        grown = {name: self.enlarge(each) for name, each in fields.items() if id(each) in self._grown}
        (made if isinstance(made, dict) else vars(made)).update(grown)
        return made

    def extend(self, items: list[Any]) -> list[Any]:
        """Return the items with their copies, sorted if the items were, and otherwise shuffled."""
        made = [self._copy(each, number) for number in range(self._factor) for each in items]
        if self._renames and _are_edges(items):
            for last, first in zip(made[len(items) - 1 :: len(items)], made[len(items) :: len(items)], strict=False):
                made.append((last[1], first[0], *last[2:]))
        with suppress(TypeError, ValueError):
            if all(one <= other for one, other in pairwise(items)):
                return sorted(made)
            if all(one >= other for one, other in pairwise(items)):
                return sorted(made, reverse=True)
        if self._renames and all(type(each) in (int, float) for each in items):  # The copies alone would ascend.
            random.Random(0).shuffle(made)
        return made

    def _grow(self, value: Any) -> Any:
        kind, factor = type(value), self._factor
        if kind is str:
            gap = "" if value[-1].isspace() else next((each for each in "\n " if each in value), "")
            return gap.join(self._copy(value, number) if gap else value for number in range(factor))
        if kind in (int, bytes):
            return value * factor
        if isinstance(value, dict):
            made = copy.copy(value)
            for number in range(1, factor):
                for key, each in value.items():
                    made[self._copy(key, number)] = self._copy(each, number)
            if self._renames and _is_adjacency(value):
                first, last = next(iter(value)), next(key for key in reversed(value) if value[key])
                for number in range(1, factor):
                    key = self._copy(last, number - 1)
                    made[key] = [*made[key], self._copy(first, number)]
            return made
        if kind not in _SEQUENCES:
            return self._grow_table(value)
        if len(value) > 1 and all(type(row) is list and len(row) == len(value) for row in value):
            return kind(copy.deepcopy(row) * factor for _ in range(factor) for row in value)
        return kind(self.extend(list(value)))

    def _grow_table(self, table: Any) -> Any:
        """Repeat the rows of an array, a series or a frame. An index or a sorted column goes on ascending."""
        numpy, factor = sys.modules["numpy"], self._factor
        if not hasattr(table, "index"):
            if table.ndim == 1:
                return _continue_column(table, factor) if self._renames else numpy.tile(table, factor)
            return numpy.tile(table, [factor if size == len(table) else 1 for size in table.shape])
        made = table.iloc[numpy.tile(numpy.arange(len(table)), factor)].copy()
        if type(index := table.index).__name__ == "RangeIndex":
            made.index = type(index)(index.start, index.start + index.step * len(made), index.step, name=index.name)
        elif isinstance(index.dtype, numpy.dtype):
            made.index = type(index)(_continue_column(index.to_numpy(), factor), name=index.name)
        for name, column in table.items() if table.ndim > 1 and self._renames else ():
            if isinstance(column.dtype, numpy.dtype):
                made[name] = _continue_column(column.to_numpy(), factor)
        return made

    def _copy(self, value: Any, number: int, depth: int = 0) -> Any:
        """Return the item as it is in the copy with this number."""
        kind = type(value)
        if not (number and self._renames) or depth > _MAX_DEPTH:
            return copy.deepcopy(value) if number else value
        if kind in (int, float):
            return value + number * self._span
        if isinstance(value, date):
            return value + number * self._days
        if kind is str:
            suffix = "".join(chr(ord("a") + int(digit)) for digit in str(number))
            return re.sub(r"[^\W\d_]+", lambda word: word[0] + suffix * (word[0] not in self._kept), value)
        if kind in _SEQUENCES or hasattr(kind, "_make"):
            return getattr(kind, "_make", kind)([self._copy(each, number, depth + 1) for each in value])
        if kind is dict:
            return {key: self._copy(each, number, depth + 1) for key, each in value.items()}
        if fields := _get_fields(value):
            made = copy.copy(value)
            vars(made).update({name: self._copy(each, number, depth + 1) for name, each in fields.items()})
            return made
        return value if callable(value) else copy.deepcopy(value)


def _continue_column(column: Any, factor: int) -> Any:
    """Repeat an array of one dimension. If it ascends, each copy begins where the last one ended."""
    numpy = sys.modules["numpy"]
    if column.dtype.kind not in "iufM" or len(column) < 2 or not (column[1:] >= column[:-1]).all():
        return numpy.tile(column, factor)
    span = column[-1] - column[0] + (column[1:] - column[:-1]).max()
    return numpy.concatenate([column + number * span for number in range(factor)])


def _are_edges(items: list[Any]) -> bool:
    """Tell whether the items are pairs, perhaps with a weight, of which one begins where another ends."""
    if not all(type(each) is tuple and len(each) in (2, 3) and type(each[0]) is type(each[1]) for each in items):
        return False
    return all(type(each[0]) in (int, str) for each in items) and bool(
        {each[0] for each in items} & {each[1] for each in items}
    )


def _is_adjacency(table: dict[Any, Any]) -> bool:
    """Tell whether the values are lists that name the table's own keys."""
    if not all(type(each) is list and all(type(node) in (int, str) for node in each) for each in table.values()):
        return False
    return any(node in table for each in table.values() for node in each)


def _is_collection(value: Any) -> bool:
    """Tell whether the value is a run of like items, and not a record."""
    kind = type(value)
    if kind.__name__ in ("ndarray", "Series", "DataFrame"):
        return bool(value.ndim and len(value))
    if isinstance(value, dict):
        return len(set(map(type, value.values()))) == 1 or len(value) >= _MIN_TABLE_KEYS
    return kind in _SEQUENCES and len(value) > (_LONGEST_RECORD if kind is tuple else 0)


def _get_fields(value: Any) -> dict[Any, Any]:
    """Return the attributes of an object, or the items of a dict that is a record."""
    is_fixed = is_pinned(value) or isinstance(value, type | Enum | StandIn | type(sys) | type(_get_fields))
    if is_fixed or _is_collection(value):
        return {}
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _list_parts(value: Any) -> list[Any]:
    return list(_get_fields(value).values()) or [value]


def _list_leaves(value: Any, depth: int = -2) -> Iterator[Any]:
    if depth > _MAX_DEPTH:
        return
    inner = [*value, *value.values()] if isinstance(value, dict) else _get_fields(value).values()
    for each in value if isinstance(value, _SEQUENCES) else inner:
        yield from _list_leaves(each, depth + 1)
    yield value
