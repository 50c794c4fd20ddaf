"""Builds a run's overview, whose size is bounded. It is stored, so showing a long run needs no replay of its log."""

import base64
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from evolve.database.failures import OTHER_CAUSES, extract_cause, merge_causes, strip_details
from evolve.database.tally import Tally
from evolve.events import Alerted, Answered, Evaluated, Event, Notice, Proposed, Reranked, RunStarted, Steered
from evolve.program import Status, number_of
from evolve.ranking import Key, Metrics, Ranking
from evolve.serialization import from_plain

OVERVIEW = "overview"
_MOST_POINTS, _MOST_NODES, _MOST_CAUSES, _EXAMPLES, _MOST_MESSAGES = 300, 1200, 40, 5, 100
_STATUSES: tuple[Status, ...] = get_args(Status)
_COLUMNS = ("_parents", "_generations", "_scores", "_statuses")
_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    """A point on the progress curve, where a program became the best."""

    program: int
    score: float
    candidates: int
    seconds: float
    cost_usd: float
    tokens: int


@dataclass(kw_only=True)
class Contribution:
    """What one model, or one kind of step, has achieved and cost."""

    proposals: int = 0
    ran: int = 0
    beat_parent: int = 0
    new_bests: int = 0
    gain: float = 0.0
    requests: int = 0
    tokens: int = 0
    cost_usd: float | None = 0.0


@dataclass(kw_only=True)
class FailureGroup:
    """The failures that have the same cause, with the numbers of the latest few programs."""

    status: Status
    cause: str
    """It has `…` in place of each number or name by which the failures differ."""
    count: int = 0
    programs: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Tree:
    """The family tree as columns, with a row for each program that is shown. The original's parent is -1."""

    programs: list[int]
    parents: list[int]
    generations: list[int]
    statuses: list[str]
    scores: list[float]


@dataclass(frozen=True, kw_only=True)
class RunMessage:
    """An alert, a warning or a steering action, as the dashboard lists it."""

    time: float
    kind: str
    text: str
    by: str = ""


@dataclass(frozen=True, kw_only=True)
class Niches:
    """How a strategy has divided the population."""

    kind: str
    axes: list[str] = field(default_factory=list)
    bins: list[list[str]] = field(default_factory=list)
    """For each axis, the range of each of its bins."""
    cells: list[list[int]]
    programs: list[int]
    """The best of each cell."""
    scores: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Overview:
    """What the dashboard shows of a run, apart from its result."""

    curve: list[Point]
    tree: Tree
    line: list[int]
    """The best program's line of descent, from the original on."""
    models: dict[str, Contribution]
    kinds: dict[str, Contribution]
    failures: list[FailureGroup]
    messages: list[RunMessage]
    niches: Niches | None = None


class OverviewBuilder:
    """Builds a run's overview from its events, one at a time."""

    def __init__(self) -> None:
        self._ranking = Ranking()
        self._best: Key | None = None
        self._curve: list[Point] = []
        self._parents, self._generations = array("i"), array("i")
        self._scores, self._statuses = array("d"), array("B")
        self._models: dict[str, Contribution] = defaultdict(Contribution)
        self._kinds: dict[str, Contribution] = defaultdict(Contribution)
        self._authors: dict[str, tuple[str | None, str]] = {}
        """The model, if any, and the kind of step to credit for each program that is not scored yet."""
        self._failures: dict[str, FailureGroup] = {}
        self._messages: deque[RunMessage] = deque(maxlen=_MOST_MESSAGES)

    @classmethod
    def of(cls, events: Iterable[Event]) -> "OverviewBuilder":
        """Return a builder that has seen all these events."""
        overview_builder, tally = cls(), Tally()
        for event in events:
            tally.add(event)
            overview_builder.add(event, tally)
        return overview_builder

    def add(self, event: Event, tally: Tally) -> None:
        """Count one event. `tally` must have counted it already."""
        if isinstance(event, RunStarted):
            self._ranking = event.ranking
        elif isinstance(event, Answered):
            self._add_answer(event)
        elif isinstance(event, Proposed):
            self._add_proposal(event)
        elif isinstance(event, Evaluated) and event.context == "search":
            self._add_score(event, tally)
        elif isinstance(event, Evaluated) and event.context == "repeat" and event.evaluation.error:
            self._record_status(number_of(event.program), event.evaluation.status, event.evaluation.error)
        elif isinstance(event, Reranked):
            self._record_new_best(number_of(event.program), event.metrics, event.time, tally)
        elif isinstance(event, Steered):
            self._messages.append(RunMessage(time=event.time, kind=event.action, text=event.text, by=event.by))
        elif isinstance(event, Alerted) or (isinstance(event, Notice) and event.warning):
            self._messages.append(RunMessage(time=event.time, kind="alert", text=event.text[:500]))

    def overview(self, best: int, niches: Niches | None = None) -> Overview:
        """Return the overview so far. `best` is the number of the best program."""
        line = [best] if best < len(self._parents) else []
        while line and 0 <= self._parents[line[-1]] < line[-1]:
            line.append(self._parents[line[-1]])
        line = _downsample(line[::-1], _MOST_POINTS)
        spread = _downsample(range(len(self._parents)), _MOST_NODES)
        numbers = sorted({*spread, *line, *(point.program for point in self._curve)})
        numbers = [number for number in numbers if self._generations[number] >= 0]
        tree = Tree(
            programs=numbers,
            parents=[self._parents[number] for number in numbers],
            generations=[self._generations[number] for number in numbers],
            statuses=[_STATUSES[self._statuses[number]] for number in numbers],
            scores=[self._scores[number] for number in numbers],
        )
        return Overview(
            curve=self._curve,
            tree=tree,
            line=line,
            models=self._models,
            kinds=self._kinds,
            failures=sorted(self._failures.values(), key=lambda failure: -failure.count),
            messages=list(self._messages),
            niches=niches,
        )

    def dump(self) -> dict[str, Any]:
        """Return all that has been counted, for a checkpoint."""
        columns = {name: bytes(getattr(self, name)) for name in _COLUMNS}
        return {**vars(self), **columns, "_messages": list(self._messages)}

    def load(self, state: dict[str, Any]) -> None:
        """Take up what a checkpoint has counted. The builder must be new."""
        self._ranking = from_plain(Ranking, state["_ranking"])
        self._best = state["_best"] and self._ranking.key_of_losses(state["_best"])
        self._curve = [Point(**point) for point in state["_curve"]]
        for name in _COLUMNS:
            getattr(self, name).frombytes(base64.b64decode(state[name]))
        self._models.update({model: Contribution(**each) for model, each in state["_models"].items()})
        self._kinds.update({kind: Contribution(**each) for kind, each in state["_kinds"].items()})
        self._authors = {id: tuple(author) for id, author in state["_authors"].items()}
        self._failures = {kind: FailureGroup(**group) for kind, group in state["_failures"].items()}
        self._messages.extend(RunMessage(**message) for message in state["_messages"])

    def _get_contributions(self, author: tuple[str | None, str]) -> list[Contribution]:
        model, kind = author
        return [self._kinds[kind]] if model is None else [self._models[model], self._kinds[kind]]

    def _add_answer(self, event: Answered) -> None:
        author, usage = (event.model, event.kind), event.usage
        for contribution in self._get_contributions(author):
            contribution.requests += 1
            contribution.tokens += usage.input_tokens + usage.output_tokens
            is_known = contribution.cost_usd is not None and usage.cost_usd is not None
            contribution.cost_usd = (contribution.cost_usd or 0) + (usage.cost_usd or 0) if is_known else None
        if event.parent:
            self._authors[event.program] = author

    def _add_proposal(self, event: Proposed) -> None:
        program, number = event.program, number_of(event.program.id)
        for _ in range(len(self._parents), number + 1):  # Steps end out of order.
            self._parents.append(-1)
            self._generations.append(-1)
            self._scores.append(math.nan)
            self._statuses.append(0)
        if not program.parents:
            self._generations[number] = 0
            return
        self._parents[number] = parent = number_of(program.parents[0])
        self._generations[number] = self._generations[parent] + 1
        if program.id not in self._authors:
            kind = program.applied_by if program.applied_by not in (None, "splice") else "mutation"
            self._authors[program.id] = None, str(kind)
        for contribution in self._get_contributions(self._authors[program.id]):
            contribution.proposals += 1
        if program.status != "pending":
            del self._authors[program.id]
            self._record_status(number, program.status, program.error or "")

    def _add_score(self, event: Evaluated, tally: Tally) -> None:
        number, evaluation, author = number_of(event.program), event.evaluation, self._authors.pop(event.program, None)
        self._record_status(number, evaluation.status, evaluation.error or "")
        if evaluation.status != "ok":
            return
        key, before = self._ranking.key(evaluation.metrics), self._best
        self._scores[number] = evaluation.metrics[self._ranking.metric]
        if before is None or key < before:
            self._record_new_best(number, evaluation.metrics, event.time, tally)
        for contribution in self._get_contributions(author) if author else ():
            contribution.ran += 1
            is_ahead = key[0] < self._ranking.loss(self._scores[self._parents[number]])
            contribution.beat_parent += is_ahead or bool(before and key < before)
            if before and key < before:
                contribution.new_bests += 1
                contribution.gain += before[0] - key[0]

    def _record_new_best(self, number: int, metrics: Metrics, time: float, tally: Tally) -> None:
        score = metrics[self._ranking.metric]
        self._best, self._scores[number] = self._ranking.key(metrics), score
        if self._curve and (self._curve[-1].program, self._curve[-1].score) == (number, score):
            return
        self._curve.append(
            Point(
                program=number,
                score=score,
                candidates=tally.own_finished,
                seconds=round(tally.seconds(time), 3),
                cost_usd=tally.charges.total.cost,
                tokens=int(tally.charges.total.tokens),
            )
        )
        if len(self._curve) > _MOST_POINTS:  # The step that shows least is the one that lasts least.
            at = [point.candidates for point in self._curve]
            del self._curve[min(range(1, len(at) - 1), key=lambda place: at[place + 1] - at[place - 1])]

    def _record_status(self, number: int, status: Status, error: str) -> None:
        """Record how a program ended, and group it with others that failed for the same cause."""
        self._statuses[number] = _STATUSES.index(status)
        if status == "ok":
            return
        cause = extract_cause(error, status)
        kind = f"{status} {strip_details(cause)}"
        if kind not in self._failures and len(self._failures) >= _MOST_CAUSES:
            kind, cause = status, OTHER_CAUSES
        failure = self._failures.setdefault(kind, FailureGroup(status=status, cause=cause))
        if cause != failure.cause:
            failure.cause = merge_causes(failure.cause, cause)
        failure.count += 1
        failure.programs = [*failure.programs, number][-_EXAMPLES:]


def _downsample(items: Sequence[_Item], most: int) -> list[_Item]:
    """Return about `most` evenly spaced items, with both ends.

    The stride is a power of two, so most of the sample stays the same as the sequence grows.
    """
    stride = 1 << ((len(items) - 1) // most).bit_length() if items else 1
    return [*items[:-1:stride], *items[-1:]]
