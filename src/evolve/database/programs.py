"""One run's programs, built from its log."""

import hashlib
import math
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from evolve.database.checkpoint import DATABASE_CHECKPOINT, Checkpoint, load_checkpoint, store_checkpoint
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.overview import OverviewBuilder
from evolve.database.segments import Segment, SegmentReader, SegmentWriter
from evolve.database.storage import Storage
from evolve.database.tally import Tally
from evolve.errors import DatabaseError
from evolve.events import (
    Answered,
    Evaluated,
    Event,
    Learned,
    Notice,
    Proposed,
    Requested,
    RunEnded,
    RunStarted,
    Steered,
    Unanswered,
)
from evolve.program import Evaluation, Program, ReplyProgress, VerdictProgress
from evolve.ranking import Ranking, mean_metrics
from evolve.result import Result
from evolve.serialization import from_plain, to_plain

_NOT_STORED = -1
_STAGE_RUN_PREFIX = "s"
_CACHED_ANSWERS = 256
_Written = TypeVar("_Written")
_Event = TypeVar("_Event", bound=Event)


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One request to a model, and its answer."""

    prompt: str
    reply: str
    cut_off: bool = False
    kind: str = "edit"


class ProgramDatabase:
    """The programs of one run. Only their positions in the log are kept in memory.

    Args:
        storage: A `Storage`, or a value of the `database` setting such as a file's path.
        run: The run's id. The default is the storage's latest run, or a new run if it has none.
        overview_builder: A new builder that is to follow the run's events, including those that are already stored.

    Raises:
        DatabaseError: If the storage cannot be opened, or the run is damaged.
    """

    def __init__(
        self,
        storage: Storage | str | os.PathLike[str] = "memory",
        run: str | None = None,
        *,
        overview_builder: OverviewBuilder | None = None,
    ) -> None:
        """Open the storage and read the run's log, from its checkpoint on if it has one."""
        self.storage = storage if isinstance(storage, Storage) else open_storage(os.fspath(storage))
        self.run = run or (list_run_ids(self.storage) or [new_run_id()])[-1]
        self.log = Log(self.storage, self.run)
        self.started: RunStarted | None = None
        self.result: Result | None = None
        self.obeyed: set[str] = set()
        """The ids of the stop requests that ended an earlier part of the run."""
        self._stops: set[str] = set()
        self.so_far: tuple[Result, float] | None = None
        """A live run's result and progress, as last published, for a watcher in this process."""
        self.streaming: list[ReplyProgress] = []
        """The replies that are on their way, for a watcher in this process."""
        self.verdict_progress: VerdictProgress | None = None
        """How far a live run's verdict has come, for a watcher in this process."""
        self.ranking = Ranking()
        self.tally = Tally()
        self.learned = Learned()
        self.guidance: list[Steered] = []
        self.steered: list[str] = []
        """The ids of the steering notes that the run has read, in the order in which it first read them."""
        self.length = 0
        """The number of records that have been read or written."""
        self.warnings: list[str] = []
        self.failure: DatabaseError | None = None
        """Why a run's events are no longer stored."""
        self.before_writing: Callable[[], None] = lambda: None
        self._positions: dict[str, list[int]] = {}
        self._order: list[str] = []
        self._unread: dict[str, str] = {}
        self._unscored: dict[str, None] = {}
        self._answers: dict[str, list[Answered]] = {}
        """The answers for the latest programs, so that a step need not read its own records back."""
        self._subscribers: list[Callable[[Event], None]] = []
        self._overview_builder = overview_builder
        self._segment_writer = SegmentWriter(self.log, self._read_program)
        self._load()

    def _load(self) -> None:
        if checkpoint := load_checkpoint(self.log, DATABASE_CHECKPOINT):
            self._load_index(checkpoint)
            self._load_totals(checkpoint.state)
        for position, event in self.log.read(self.length):
            self._index(position, event)

    def _load_index(self, checkpoint: Checkpoint) -> None:
        self.length, state = checkpoint
        self._positions, self._order = state["positions"], state["order"]

    def _load_totals(self, state: dict[str, Any]) -> None:
        self.started = from_plain(RunStarted, state["started"])
        self.ranking = self.started.ranking
        self.result = state["result"] and from_plain(Result, state["result"])
        self.obeyed, self._stops = set(state["obeyed"]), set(state["stops"])
        self.learned = from_plain(Learned, state["learned"])
        self.guidance = [from_plain(Steered, note) for note in state["guidance"]]
        self.steered, self.warnings = state["steered"], state["warnings"]
        self._unread, self._unscored = state["unread"], state["unscored"]
        self.tally.load(state["tally"])
        if self._overview_builder:
            self._overview_builder.load(state["overview"])

    def save_checkpoint(self) -> None:
        """Store all that follows from the log so far. The run must have started, and have an overview."""
        assert self.started and self._overview_builder
        state = {
            "positions": self._positions,
            "order": self._order,
            "started": to_plain(self.started),
            "result": to_plain(self.result),
            "obeyed": list(self.obeyed),
            "stops": list(self._stops),
            "learned": self.learned,
            "guidance": self.guidance,
            "steered": self.steered,
            "warnings": self.warnings,
            "unread": self._unread,
            "unscored": self._unscored,
            "tally": self.tally.dump(),
            "overview": self._overview_builder.dump(),
        }
        self.store(store_checkpoint, self.log, DATABASE_CHECKPOINT, Checkpoint(self.length, state))
        for start in self._segment_writer.list_unchecked(self.length):
            self.store(self._segment_writer.store_if_missing, start)

    def add(self, program: Program) -> None:
        """Store a program as it is.

        Args:
            program: The program, with an id that is new in this run.

        Raises:
            ValueError: If the run already has a program with that id.
            DatabaseError: If it cannot be stored.
        """
        if self.get(program.id):
            raise ValueError(f"Run {self.run} already has a program {program.id}.")
        self.record(Proposed(program=program))
        if self.failure:
            raise self.failure

    def get(self, id: str) -> Program | None:
        """Return one program.

        Args:
            id: The program's id.

        Returns:
            The program, whose metrics are the means of its evaluations in the search, or `None` if there is none.
        """
        return self._read_program(id)

    def _read_program(self, id: str, before: float = math.inf) -> Program | None:
        """Return a program as the records `before` that position describe it."""
        program, evaluations = self.read_search_results(id, before)
        if program is None or not evaluations:
            return program
        failure = next((each for each in evaluations if each.error and program.parents), None)
        own = [each for each in evaluations if not each.used_solution] or evaluations
        runs = [each.metrics for each in own if not each.error]
        return apply_evaluation(program, failure or replace(evaluations[0], metrics=mean_metrics(runs)))

    def best(self) -> Program | None:
        """Return the first program that reached the search's best score.

        This may not be the winner, which is measured again and is the `best` of the run's result.

        Returns:
            The program, or `None` if no program has a score.
        """
        ranked = (p for p in self if p.status == "ok" and not self.ranking.checked(Evaluation(metrics=p.metrics)).error)
        return min(ranked, key=lambda program: self.ranking.key(program.metrics), default=None)

    def programs(self) -> list[Program]:
        """Return all programs, oldest first."""
        return list(self)

    def __iter__(self) -> Iterator[Program]:
        return (program for id in self._order if (program := self.get(id)))

    def list_ids(self) -> list[str]:
        """Return the ids of all programs, oldest first."""
        return list(self._order)

    def list_unscored(self) -> list[str]:
        """Return the ids of the programs that are still to be scored, oldest first."""
        return list(self._unscored)

    def unread_replies(self) -> dict[str, str]:
        """Return the parent of each program for which a model's reply is stored, but which was never built."""
        return dict(self._unread)

    def bulky_blobs(self) -> Iterator[tuple[str, str]]:
        """Yield a program's id and a blob's name, for each prompt, output or image blob that may exist."""
        for id in self._positions:
            for number, event in self._read_events(id, Event):
                kinds = {Answered: ["exchange"], Evaluated: ["output", "images"]}.get(type(event), [])
                yield from ((id, f"{kind}/{id}/{number}") for kind in kinds)

    def count_records(self, id: str) -> int:
        """Return how many records the log has about a program."""
        return len(self._positions.get(id, ()))

    def subscribe(self, subscriber: Callable[[Event], None]) -> None:
        """Call a function with each event that is recorded from now on."""
        self._subscribers.append(subscriber)

    def record(self, event: Event) -> None:
        """Store an event, and then pass it to the subscribers."""
        stored = event
        if isinstance(event, Evaluated) and (event.evaluation.output or event.evaluation.images):
            images = event.evaluation.images if event.context == "search" else {}
            for kind, bulk in (("output", event.evaluation.output), ("images", images)):
                if bulk:
                    self.store(self.log.put, f"{kind}/{event.program}/{self.count_records(event.program)}", bulk)
            stored = replace(event, evaluation=replace(event.evaluation, output="", images={}))
        position = self.store(self.log.append, stored)
        self._index(_NOT_STORED if position is None else position, event)
        if position is not None:
            self.store(self._segment_writer.add, position, event)
        for subscriber in self._subscribers:
            subscriber(event)

    def store(self, write: Callable[..., _Written], *arguments: object) -> _Written | None:
        """Call `write` with the arguments, unless an earlier write has failed.

        A failure is kept in `failure` and not raised, so the run can still score what it has paid for and return its
        best program.
        """
        try:
            if self.failure:
                return None
            self.before_writing()
            return write(*arguments)
        except DatabaseError as error:
            self.failure = error
            return None

    @contextmanager
    def requesting(self, request: Requested) -> Iterator[tuple[int, ReplyProgress]]:
        """Record a model request before it is sent, and yield its number and its progress.

        If no answer or failure has been recorded when the block ends, the request is charged at its estimate.
        """
        number, progress = self.tally.charges.sent + 1, ReplyProgress(model=request.model)
        self.record(replace(request, number=number))
        self.streaming.append(progress)
        try:
            yield number, progress
        finally:
            self.streaming.remove(progress)
            if number in self.tally.charges.in_flight:
                self.record(Unanswered(request=number, timed_out=True))

    def record_answer(self, event: Answered, exchange: Exchange) -> None:
        """Store a model's prompt and reply, and then record the event."""
        self.store(self.log.put, f"exchange/{event.program}/{self.count_records(event.program)}", exchange)
        self.record(event)

    def notify(self, text: str, *, warning: bool = False) -> None:
        """Record a message for the user, unless the same warning has been given already."""
        if text not in self.warnings:
            self.record(Notice(text=text, warning=warning))

    def answers(self, id: str) -> list[Answered]:
        """Return the model's answers that were requested to make a program."""
        return self._answers.get(id) or [event for _, event in self._read_events(id, Answered) if event.parent]

    def exchanges(self, id: str) -> list[Exchange]:
        """Return the prompts and replies for a program, unless they have been pruned."""
        found = (self.log.get(f"exchange/{id}/{number}") for number, _ in self._read_events(id, Answered))
        return [Exchange(**stored) for stored in found if stored]

    def evaluations(self, id: str) -> list[Evaluated]:
        """Return every evaluation of a program, with its output."""
        return [
            replace(event, evaluation=replace(event.evaluation, output=self.log.get(f"output/{id}/{number}") or ""))
            for number, event in self._read_events(id, Evaluated)
        ]

    def list_search_evaluations(self, id: str) -> list[Evaluation]:
        """Return a program's evaluations in the search. Only the first has its output."""
        repeats: list[Evaluation] = []
        for number, position in reversed(list(enumerate(self._positions.get(id, ())))):
            event = None if position == _NOT_STORED else self.log.at(position)
            if isinstance(event, Evaluated) and event.context == "repeat":
                repeats.insert(0, event.evaluation)
            elif isinstance(event, Evaluated) and event.context == "search":
                output = self.log.get(f"output/{id}/{number}")
                return [replace(event.evaluation, output=output) if output else event.evaluation, *repeats]
        return repeats

    def images(self, id: str) -> dict[str, str]:
        """Return the images from a program's evaluation in the search."""
        numbers = [number for number, event in self._read_events(id, Evaluated) if event.context == "search"]
        return (self.log.get(f"images/{id}/{numbers[-1]}") or {}) if numbers else {}

    def events(self, id: str) -> list[Event]:
        """Return every stored event about a program, in order."""
        return [event for _, event in self._read_events(id, Event)]

    def _read_events(self, id: str, kind: type[_Event]) -> Iterator[tuple[int, _Event]]:
        """Yield a program's events of one kind, each with its index among all of that program's events."""
        numbered = enumerate(self.log.at_if(at, kind) for at in self._positions.get(id, ()) if at != _NOT_STORED)
        return ((number, event) for number, event in numbered if event)

    def read_search_results(self, id: str, before: float = math.inf) -> tuple[Program | None, list[Evaluation]]:
        """Return a program as it was proposed, with its evaluations in the search that are `before` that position."""
        program, evaluations = None, []
        for event in (self.log.at(at) for at in self._positions.get(id, ()) if _NOT_STORED < at < before):
            if isinstance(event, Proposed):
                program = event.program
            elif isinstance(event, Evaluated) and event.context == "search":
                evaluations = [event.evaluation]  # An original that failed is scored again at a resume.
            elif isinstance(event, Evaluated) and event.context == "repeat":
                evaluations.append(event.evaluation)
        return program, evaluations

    def _index(self, position: int, event: Event) -> None:
        """Update the totals and the indexes for one event."""
        self.tally.add(event)
        if self._overview_builder:
            self._overview_builder.add(event, self.tally)
        self.length = max(self.length, position + 1)
        if isinstance(event, RunStarted):
            self.started = event
            self.ranking = event.ranking
            self.result = None
            self.warnings = []
        elif isinstance(event, RunEnded):
            self.result = event.result
            if event.result.stop_reason == "stopped":
                self.obeyed |= self._stops
        elif isinstance(event, Steered):
            self._index_steering(event)
        elif isinstance(event, Learned):
            self.learned = event
        elif isinstance(event, Notice) and event.warning:
            self.warnings.append(event.text)
        elif isinstance(event, Proposed):
            self._positions.setdefault(event.program.id, []).append(position)
            self._order.append(event.program.id)
            self._unread.pop(event.program.id, None)
            if event.program.status == "pending":
                self._unscored[event.program.id] = None
        elif isinstance(event, Answered | Evaluated):
            if isinstance(event, Answered) and event.parent:
                self._cache_answer(event)
            elif isinstance(event, Evaluated) and event.context == "search":
                self._unscored.pop(event.program, None)
            self._positions.setdefault(event.program, []).append(position)

    def _index_steering(self, event: Steered) -> None:
        if event.id not in self.steered:
            self.steered.append(event.id)
        if event.action == "stop":
            self._stops.add(event.id)
        elif event.action == "guide":
            self.guidance.append(event)

    def _cache_answer(self, event: Answered) -> None:
        self._unread[event.program] = event.parent
        self._answers[event.program] = [*self.answers(event.program), event]
        if len(self._answers) > _CACHED_ANSWERS:
            del self._answers[next(iter(self._answers))]


def apply_evaluation(program: Program, evaluation: Evaluation) -> Program:
    """Return the program with the status, metrics, notes and error of an evaluation."""
    return replace(
        program,
        status=evaluation.status,
        metrics=evaluation.metrics,
        notes=evaluation.notes,
        example_scores=evaluation.example_scores,
        error=evaluation.error,
        solution_metrics=evaluation.solution_metrics,
        solution_gain=evaluation.solution_gain,
    )


def stage_run_id(plan_run: str, stage: str, attempt: int) -> str:
    """Return the run id of one stage attempt. It is the same after a resume, and no other id has its first letter."""
    return _STAGE_RUN_PREFIX + hashlib.sha256(f"{plan_run} {stage} {attempt}".encode()).hexdigest()[:9]


def list_run_ids(storage: Storage) -> list[str]:
    """Return the ids of the runs, oldest first. The stages of a plan are left out: the plan's run leads to them."""
    return [run for run in storage.runs() if not is_stage_run(run)]


def is_stage_run(id: str) -> bool:
    """Return whether a run id is that of a plan's stage."""
    return re.fullmatch(f"{_STAGE_RUN_PREFIX}[0-9a-f]{{9}}", id) is not None


def new_run_id() -> str:
    """Return a random id of eight characters for a new run."""
    return secrets.choice("abcdef") + secrets.token_hex(4)[1:]  # A letter first keeps it from being read as a number.


class ProgramIndex(ProgramDatabase):
    """A quick view of a run's programs. It finds their records without decoding the log, and so has no totals."""

    def _load(self) -> None:
        self._lock = threading.Lock()
        self._segment_reader = SegmentReader(self.log, self._read_program)

    def refresh(self) -> "ProgramIndex":
        """Index the records that were added since the last call, and return this index."""
        with self._lock:
            if not self.length and (checkpoint := load_checkpoint(self.log, DATABASE_CHECKPOINT)):
                self._load_index(checkpoint)
            for position, id, is_new in self.log.scan_program_ids(self.length):
                if id:
                    self._positions.setdefault(id, []).append(position)
                if is_new:
                    self._order.append(id)
                self.length = position + 1
        return self

    def __len__(self) -> int:
        return len(self._order)

    def read_segments(self) -> Iterator[Segment]:
        """Yield the segments of the log, as far as it has been indexed."""
        return self._segment_reader.read(self.length)
