"""Decides when a search stops or pauses.

It counts from the run's events, so a resumed run counts its earlier part too.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import time

from evolve.database import ProgramDatabase
from evolve.database.charges import SETTINGS, describe
from evolve.database.log import STEERING, add_notes, read_notes
from evolve.errors import EvolutionError
from evolve.events import Limits, Steered
from evolve.program import UNPAID, Program
from evolve.ranking import Metrics
from evolve.result import StopReason
from evolve.search.spending import Cap, WaitingLine
from evolve.serialization import from_plain


class Steering:
    def __init__(self, database: ProgramDatabase) -> None:
        self.stops = 0
        self.latest = ""
        self._database = database
        self._seen: set[str] = set()
        self._stored: bytes | None = None
        self._released = asyncio.Event()
        self._released.set()

    def begin(self, *, keeps_holds: bool) -> None:
        """With `keeps_holds`, a pause or stop from before this start still stands, unless it was obeyed then.

        Guidance always stands.
        """
        database = self._database
        database.store(add_notes, database.log, STEERING)
        holds = [note for note in database.store(self._notes) or () if note.action != "guide"]
        outdated = [note for note in holds[:-1] if note.action != "stop"] if keeps_holds else holds
        self._seen = {note.id for note in (*database.guidance, *outdated)} | database.obeyed
        self.look()

    def look(self) -> None:
        database = self._database
        stored = database.store(database.storage.get, database.run, STEERING)
        if stored != self._stored:
            self._stored = stored
            for note in database.store(self._notes) or ():
                if note.id not in self._seen:
                    self._seen.add(note.id)
                    self.latest = note.id
                    self.stops += note.action == "stop"
                    database.record(replace(note, time=time()))
        if database.tally.is_paused and not self.stops and not database.failure:
            self._released.clear()
        else:
            self._released.set()

    async def go_ahead(self) -> None:
        """Wait out a pause. Whoever runs the search must `look` meanwhile."""
        self.look()
        await self._released.wait()

    def _notes(self) -> list[Steered]:
        return [from_plain(Steered, note) for note in read_notes(self._database.log, STEERING)]


BARREN_LIMIT, BUILTIN_BARREN_LIMIT = 25, 20_000


class Budget:
    def __init__(self, limits: Limits, database: ProgramDatabase, *, builtin: bool = False) -> None:
        self.limits = limits
        self.cap = Cap(database.tally.charges, limits.cost, limits.tokens)
        self.stop_reason: StopReason | None = None
        self.error: Exception | None = None
        self.steps = 0
        """Those in flight that may yet run a program."""
        self.taken = 0
        """Iterations used, and in use."""
        self.untried: set[str] = set()
        """Models that are about to be tried. Until each has answered, the price of a request is not known."""
        self.shared = WaitingLine()
        """What its requests pass after its own gate, if it draws on one purse with other runs."""
        self.steering = Steering(database)
        self._database = database
        self._tally = database.tally
        self._barren_limit = BUILTIN_BARREN_LIMIT if builtin else BARREN_LIMIT
        self._barren: Counter[str | None] = Counter()
        self._since_gain = 0
        self._fitted: Counter[bool] = Counter()

    def take(self) -> bool:
        """Whether a lane may propose another candidate. Near a limit, the last lane left goes on alone."""
        if self._tally.search_began is None:
            self._tally.search_began = self._tally.seconds()
        if self.is_over() or (self.limits.iterations is not None and self.taken >= self.limits.iterations):
            return False
        if not self.allows_evaluation():
            return False
        self.taken += 1
        return True

    @contextmanager
    def step(self) -> Iterator[None]:
        self.steps += 1
        try:
            yield
        finally:
            self.steps -= 1

    def allows_evaluation(self) -> bool:
        """Whether there is room for one beyond those of the steps in flight."""
        limits, tally = self.limits, self._tally
        if limits.evaluations is not None and tally.evaluations + self.steps >= limits.evaluations:
            return False
        cap = self.cap
        if not cap.is_set or not cap.evaluation:
            return True
        return not cap.exceeded_by(cap.charges.largest_request * self.steps + cap.reserved(self.steps + 1))

    def allows_verdict_run(self) -> bool:
        """Whether the cap has room for one more evaluation of the verdict."""
        cost = self.cap.charges.largest_evaluation
        return not cost.cost or self.cap.exceeded_by(cost) != "cost"

    def allows_tuning(self) -> bool:
        """It needs no model, so it goes on after the model's budgets are spent."""
        self.is_over()
        is_ended = self.stop_reason in ("error", "target", "interrupted") or self.seconds_left() == 0
        return not is_ended and not self.steering.stops and self.allows_evaluation()

    def is_over(self) -> bool:
        limits, tally = self.limits, self._tally
        if self._database.failure:
            self.fail(self._database.failure)
        if self.steering.stops:
            self.stop("stopped")
        if self.seconds_left() == 0:
            self.stop("time")
        if self.cap.is_set:
            self._stop_at_the_cap()
        if limits.evaluations is not None and tally.evaluations >= limits.evaluations:
            self.stop("evaluations")
        return self.stop_reason is not None

    def _stop_at_the_cap(self) -> None:
        """The search ends when there is no room for one more proposal, its score and the verdict."""
        limits, cap = self.limits, self.cap
        ends_anyway = any(limit is not None for limit in (limits.iterations, limits.evaluations, limits.seconds))
        if not self.error and (problem := cap.why_uncountable(ends_anyway=ends_anyway)):
            self.fail(EvolutionError(problem))
        if self.stop_reason or not (unit := cap.exceeded_by(cap.charges.largest_request + cap.reserved(1))):
            return
        self.stop(unit)
        if not self.taken and cap.evaluation and cap.verdict_share is not None and not cap.spent_elsewhere():
            self._database.notify(
                f"`{SETTINGS[unit]}` leaves no room for a candidate. Scoring one takes about "
                f"{describe(cap.evaluation, unit)}, and {describe(cap.for_the_verdict(), unit)} is kept for the "
                "verdict. Raise it, and add `--resume`.",
                warning=True,
            )

    def covers(self, requests: int) -> bool:
        """Whether that many requests in flight are sure to fit. The first to each model goes alone."""
        cap, charges = self.cap, self.cap.charges
        is_priced = self.untried <= charges.largest_reply.keys()
        fits = not cap.is_set or (is_priced and cap.covers(requests, charges.answers, self.steps))
        self._fitted[fits] += 1
        return fits

    @property
    def holds_back(self) -> bool:
        """Whether it has kept requests waiting more often than it has let them out."""
        return self._fitted[False] > self._fitted[True]

    def progress(self) -> float:
        """From 0 to 1, as it stands for the step that was taken last."""
        iterations = self.limits.iterations
        return max(self._tally.progress(self.limits), (self.taken - 1) / iterations if iterations else 0)

    def seconds_left(self) -> float | None:
        limits, tally = self.limits, self._tally
        left = [] if limits.seconds is None else [limits.seconds - tally.seconds()]
        if limits.search_seconds is not None and not (limits.cost and self.cap.evaluation.cost):
            left.append(limits.search_seconds - tally.searched())
        return max(0.0, min(left)) if left else None

    def stop(self, reason: StopReason) -> None:
        self.stop_reason = self.stop_reason or reason

    def fail(self, error: Exception) -> None:
        self.stop_reason, self.error = "error", self.error or error

    def note_best(self, best: Metrics) -> None:
        ranking, target = self._database.ranking, self.limits.target_score
        if target is not None and ranking.key(best)[0] <= ranking.loss(target):
            self.stop("target")

    def note(self, program: Program, *, gained: bool) -> None:
        """Count a finished candidate against `patience`, and against proposals that bring nothing to run."""
        self._since_gain = 0 if gained else self._since_gain + (program.applied_by not in UNPAID)
        if program.applied_by in UNPAID:
            return
        if self.limits.patience is not None and self._since_gain >= self.limits.patience:
            self.stop("patience")
        if program.status not in ("rejected", "duplicate"):
            self._barren.clear()
            return
        self._barren[program.error if program.status == "rejected" else None] += 1
        if self._barren.total() < self._barren_limit:
            return
        if self._barren[None] > self._barren_limit / 2:
            self.stop("converged")
            return
        cause, count = next(item for item in self._barren.most_common() if item[0])
        self.fail(
            EvolutionError(
                f"{self._barren_limit} proposals in a row brought nothing to run. {count} had this cause: {cause}\n"
                "Read one with `evolve show`, then try a stronger model or add `instructions`."
            )
        )

    def resume(self, *, since_gain: int) -> None:
        """Go on from an earlier part of the run, which ended `since_gain` candidates after its last gain."""
        self._since_gain = since_gain
        if self.limits.patience is not None and since_gain >= self.limits.patience:
            self.stop("patience")
