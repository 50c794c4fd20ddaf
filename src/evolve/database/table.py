"""Sorts, filters and pages the programs of a run, or of a plan and its stages."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

from evolve.database.failures import OTHER_CAUSES, strip_details
from evolve.database.programs import ProgramIndex
from evolve.database.segments import Segment
from evolve.program import Program

_MOST_METRICS = 100


@dataclass(frozen=True, kw_only=True)
class ProgramQuery:
    """Which programs a table has, and in what order."""

    metric: str | None = None
    """The metric to sort by, in place of the number. Programs that lack it come last, and ties go by number."""
    descending: bool = False
    statuses: Set[str] = frozenset()
    text: str = ""
    """Text that the idea or the error must contain, in any case."""
    cause: str | None = None
    """The cause of a failure group."""
    listed_causes: Set[tuple[str, str]] = frozenset()
    """The status and cause of each failure group. They tell which failures have other causes."""
    as_of: float = math.inf
    """Only events up to this time count, so the order stays as it is while the run grows."""


@dataclass(frozen=True, kw_only=True)
class ProgramPage:
    """A part of a table."""

    programs: list[Program]
    """They are in their present state, which may be later than `as_of`."""
    total: int
    as_of: float
    """The time of the latest event that counted."""
    new: int
    """How many programs have come to match the query since then."""
    metrics: list[str]
    """The names of the metrics to sort by."""


@dataclass
class _Matches:
    """The programs of one run that match a query, each with its value to sort by."""

    query: ProgramQuery
    values: dict[int, Any] = field(default_factory=dict)
    later: dict[int, bool] = field(default_factory=dict)
    """Whether each program that changed after the query's time matches now, apart from its text."""
    with_text: dict[int, float] = field(default_factory=dict)
    """The time from which each program has had the text."""
    as_of: float = 0.0
    metrics: dict[str, None] = field(default_factory=dict)

    def add(self, segment: Segment) -> None:
        query, values = self.query, self.values
        times, numbers = segment.read("time"), segment.read("number")
        scores = repeat(None) if query.metric is None else segment.read_metric(query.metric)
        for time, number, score, passes in zip(times, numbers, scores, self._filter(segment), strict=False):
            if time > query.as_of:
                self.later[number] = passes
            elif passes:
                values[number] = score
            else:
                values.pop(number, None)
        if text := query.text.casefold():
            for number, time in compress(zip(numbers, times, strict=True), (text in x for x in segment.read("text"))):
                self.with_text.setdefault(number, time)
        self.as_of = max(self.as_of, min(query.as_of, max(times, default=0.0)))
        if len(self.metrics) < _MOST_METRICS:
            self.metrics |= dict.fromkeys(segment.metrics)

    def _filter(self, segment: Segment) -> Iterator[bool]:
        """Yield whether each row has the status and the cause that the query asks for."""
        if not self.query.statuses and self.query.cause is None:
            return repeat(True)
        kinds = list(zip(segment.read("status"), segment.read("cause"), strict=True))
        return map(set(filter(_build_test(self.query), set(kinds))).__contains__, kinds)

    def finish(self) -> int:
        """Leave only the programs that had the text, and return the number of those that have matched only since."""
        if self.query.text:
            since, as_of = self.with_text, self.query.as_of
            self.values = {n: value for n, value in self.values.items() if n in since and since[n] <= as_of}
            self.later = {number: passes for number, passes in self.later.items() if number in since}
        return sum(passes and number not in self.values for number, passes in self.later.items())


def find_programs(indexes: Sequence[ProgramIndex], query: ProgramQuery, offset: int, limit: int) -> ProgramPage:
    """Return a page of the programs of a run, which is the first of `indexes`, and of the stages that follow it.

    It holds one segment at a time, and a number or two for each match.
    """
    found, new = [_Matches(query) for _ in indexes], 0
    for index, matches in zip(indexes, found, strict=True):
        for segment in index.read_segments():
            matches.add(segment)
        new += matches.finish()
    keys = heapq.nsmallest(offset + limit, _list_sort_keys(found, query))[offset:]
    programs = (indexes[abs(run)].get(f"{indexes[abs(run)].run}.{abs(number)}") for _, run, number in keys)
    return ProgramPage(
        programs=[program for program in programs if program],
        total=sum(len(matches.values) for matches in found),
        as_of=max((matches.as_of for matches in found), default=0.0),
        new=new,
        metrics=list(dict.fromkeys(name for matches in found for name in matches.metrics))[:_MOST_METRICS],
    )


def _list_sort_keys(found: Sequence[_Matches], query: ProgramQuery) -> Iterator[tuple[float, int, int]]:
    """Yield each match's value, its run's place and its number, with the signs that put the first one lowest."""
    sign = -1 if query.descending else 1
    for run, matches in enumerate(found):
        if query.metric is None:
            numbers = reversed(matches.values) if query.descending else matches.values  # It spares the heap work.
            yield from ((0, sign * run, sign * number) for number in numbers)
        else:
            yield from ((math.inf if x is None else sign * x, run, number) for number, x in matches.values.items())


def _build_test(query: ProgramQuery) -> Callable[[tuple[str, str | None]], bool]:
    """Return the function that tells whether a status, with a cause that has no details, matches the query."""
    wanted = strip_details(query.cause or "")
    listed = {(status, strip_details(cause)) for status, cause in query.listed_causes}

    def matches(kind: tuple[str, str | None]) -> bool:
        status, cause = kind
        if query.statuses and status not in query.statuses:
            return False
        if query.cause == OTHER_CAUSES:
            return cause is not None and kind not in listed
        return query.cause is None or cause == wanted

    return matches
