"""Decides when a search stops or pauses.

It counts from the run's events, so a resumed run counts its earlier part too.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import time

from evolve.database import ProgramDatabase
from evolve.database.charges import SETTINGS, format_charge
from evolve.database.log import STEERING, add_notes, list_unread, read_steering
from evolve.errors import EvolutionError
from evolve.events import Limits, Steered
from evolve.program import UNPAID, Program
from evolve.ranking import Metrics
from evolve.result import StopReason
from evolve.search.spending import Cap, WaitingLine

UNUSABLE_LIMIT, BUILTIN_UNUSABLE_LIMIT = 25, 20_000
"""A search ends after this many proposals in a row that were rejected or duplicates."""
_TIME_MARGIN = 1.25


class Steering:
    """Reads the guidance, pauses and stops that other processes post for a run, and records them in its log."""

    def __init__(self, database: ProgramDatabase) -> None:
        self.stops = 0
        self.plan: Steering | None = None
        """For a stage, the steering of its plan. A stage follows that, and has no notes of its own."""
        self._database = database
        self._seen: set[str] = set()
        self.received: list[Steered] = []
        """The notes that have been recorded since this start."""
        self._followed = 0
        """How many of the notes that its plan has received a stage has looked at."""
        self._stored: bytes | None = None
        self._released = asyncio.Event()
        self._released.set()

    @property
    def latest(self) -> str:
        """The id of the latest note that the run has read."""
        return next(reversed(self._database.steered), "")

    def begin(self, *, keeps_pause_and_stop: bool) -> None:
        """Start to follow the notes. Earlier guidance stands, and so does every note that the run has not read.

        With `keeps_pause_and_stop`, a pause or stop that it has read stands too, unless that stop ended the run.
        """
        database = self._database
        self._seen = {note.id for note in database.guidance}
        if self.plan:
            self._followed = len(self.plan.received)
            self._receive(self.plan.list_standing())
        else:
            database.store(add_notes, database.log, STEERING)
            notes = database.store(read_steering, database.log) or []
            read = notes[: len(notes) - len(list_unread(notes, self.latest))]
            standing = _list_standing_holds(notes) if keeps_pause_and_stop else []
            self._seen |= database.obeyed | {
                note.id for note in read if note.action != "guide" and note not in standing
            }
        self.look()

    def look(self) -> None:
        """Read and record any new notes, and pause or continue the run as they say."""
        database = self._database
        if self.plan:
            self.plan.look()
            followed, self._followed = self._followed, len(self.plan.received)
            self._receive(self.plan.received[followed:])
        elif (stored := database.store(database.storage.get, database.run, STEERING)) != self._stored:
            self._stored = stored
            self._receive(database.store(read_steering, database.log) or ())
        if database.tally.is_paused and not self.stops and not database.failure:
            self._released.clear()
        else:
            self._released.set()

    async def wait_if_paused(self) -> None:
        """Wait until the run is not paused. Another task must call `look` meanwhile."""
        self.look()
        await self._released.wait()

    def _receive(self, notes: Iterable[Steered]) -> None:
        for note in notes:
            if note.id not in self._seen:
                self._seen.add(note.id)
                self.received.append(note)
                self.stops += note.action == "stop"
                self._database.record(replace(note, time=time()))

    def list_standing(self) -> list[Steered]:
        """Return the notes that hold for a stage that begins now."""
        return [*self._database.guidance, *_list_standing_holds(self.received)]


def _list_standing_holds(notes: Sequence[Steered]) -> list[Steered]:
    """Return the stops among these notes, and the last pause unless the run was continued or stopped after it."""
    holds = [note for note in notes if note.action != "guide"]
    return [note for note in holds if note.action == "stop" or (note.action == "pause" and note is holds[-1])]


class Budget:
    """Holds a search to its limits, and knows why it stopped."""

    def __init__(self, limits: Limits, database: ProgramDatabase, *, builtin: bool = False) -> None:
        self.limits = limits
        self.cap = Cap(database.tally.charges, limits.cost, limits.tokens)
        self.stop_reason: StopReason | None = None
        self.error: Exception | None = None
        self.steps = 0
        """The number of steps in flight that may still run a program."""
        self.taken = 0
        """The number of iterations that are used or in use."""
        self.since_gain = 0
        """The number of iterations since the latest gain."""
        self.untried_models: set[str] = set()
        """Models that are about to be tried. Until each has answered, the price of a request is not known."""
        self.shared = WaitingLine()
        """A second line that its requests wait in, if it shares its limits with other runs."""
        self.max_time: float | None = None
        """The limit on the search and the verdict together. A stage's time is for its search alone."""
        self.estimate_ending: Callable[[], float] = float
        """Returns the seconds that the run would still take if no further step began."""
        self.steering = Steering(database)
        self._database = database
        self._tally = database.tally
        self._unusable_limit = BUILTIN_UNUSABLE_LIMIT if builtin else UNUSABLE_LIMIT
        self._unusable: Counter[str | None] = Counter()
        self._requests_that_fit: Counter[bool] = Counter()

    def take_iteration(self) -> bool:
        """Use one iteration, and return whether another candidate may be proposed.

        Near a limit this refuses some callers, so the last steps are taken one at a time.
        """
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
        """Count a step as in flight, so that room is kept for its evaluation."""
        self.steps += 1
        try:
            yield
        finally:
            self.steps -= 1

    def allows_evaluation(self) -> bool:
        """Tell whether there is room for one more evaluation, beyond those of the steps in flight."""
        limits, tally = self.limits, self._tally
        if limits.evaluations is not None and tally.evaluations + self.steps >= limits.evaluations:
            return False
        cap = self.cap
        if not cap.is_set or not cap.evaluation:
            return True
        return not cap.exceeded_by(cap.charges.largest_request * self.steps + cap.reserved(self.steps + 1))

    def allows_verdict_run(self) -> bool:
        """Tell whether the cap has room for one more evaluation in the verdict."""
        cost = self.cap.charges.largest_evaluation
        return not cost.cost or self.cap.exceeded_by(cost) != "cost"

    def allows_tuning(self) -> bool:
        """Tell whether constants may still be tuned. Tuning needs no model, so it outlasts the model's budgets."""
        self.is_over()
        is_ended = self.stop_reason in ("error", "target", "interrupted") or self.seconds_left() == 0
        return not is_ended and not self.steering.stops and self.allows_evaluation()

    def is_over(self) -> bool:
        """Check the limits on time, cost and evaluations, and tell whether the search has ended for any reason."""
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
        """End the search if there is no room for one more proposal, its score and the verdict."""
        limits, cap = self.limits, self.cap
        ends_anyway = any(limit is not None for limit in (limits.iterations, limits.evaluations, limits.seconds))
        if not self.error and (problem := cap.explain_unenforceable(ends_anyway=ends_anyway)):
            self.fail(EvolutionError(problem))
        if self.stop_reason or not (unit := cap.exceeded_by(cap.charges.largest_request + cap.reserved(1))):
            return
        self.stop(unit)
        if not self.taken and cap.evaluation and cap.verdict_share is not None and not cap.spent_elsewhere():
            self._database.notify(
                f"`{SETTINGS[unit]}` leaves no room for a candidate. Scoring one takes about "
                f"{format_charge(cap.evaluation, unit)}, and {format_charge(cap.verdict_reserve(), unit)} is kept "
                "for the verdict. Raise it, and add `--resume`.",
                warning=True,
            )

    def covers(self, requests: int) -> bool:
        """Tell whether this many requests in flight are sure to fit. The first request to each model goes alone."""
        cap, charges = self.cap, self.cap.charges
        is_priced = self.untried_models <= charges.largest_reply.keys()
        fits = not cap.is_set or (is_priced and cap.covers(requests, charges.answers, self.steps))
        self._requests_that_fit[fits] += 1
        return fits

    @property
    def holds_back(self) -> bool:
        """Whether the cap has kept requests waiting more often than it has let them go."""
        return self._requests_that_fit[False] > self._requests_that_fit[True]

    def progress(self) -> float:
        """Return the share of the search that was done when the latest step began, from 0 to 1."""
        iterations = self.limits.iterations
        return max(self._tally.progress(self.limits), (self.taken - 1) / iterations if iterations else 0)

    def seconds_left(self) -> float | None:
        """Return the time that the search has left, or `None` if it has no time limit."""
        limits, tally = self.limits, self._tally
        left = [] if limits.seconds is None else [limits.seconds - tally.seconds() - self.reserve_seconds()]
        if limits.search_seconds is not None and not (limits.cost and self.cap.evaluation.cost):
            left.append(limits.search_seconds - tally.searched())
        return max(0.0, min(left)) if left else None

    def seconds_left_in_all(self) -> float:
        """Return what is left of `max_time`, for the search and the verdict together."""
        return math.inf if self.max_time is None else self.max_time - self._tally.seconds()

    def reserve_seconds(self) -> float:
        """Return the part of `max_time` that is kept for the verdict, which is at most half."""
        return 0 if self.max_time is None else min(self.max_time / 2, _TIME_MARGIN * self.estimate_ending())

    def begin_verdict(self) -> None:
        """Release what was kept for the verdict. It gets its time even if a slow candidate has overrun the search's."""
        self.cap.verdict_share = None
        if self.max_time is not None:
            self.max_time = max(self.max_time, self._tally.seconds() + self.reserve_seconds())

    def stop(self, reason: StopReason) -> None:
        """End the search. The first reason that is given stands."""
        self.stop_reason = self.stop_reason or reason

    def fail(self, error: Exception) -> None:
        """End the search with an error. The first error stands."""
        self.stop_reason, self.error = "error", self.error or error

    def note_best(self, best: Metrics) -> None:
        """End the search if the best program has reached `target_score`."""
        if self.is_on_target(best):
            self.stop("target")

    def is_on_target(self, metrics: Metrics) -> bool:
        """Tell whether the metrics reach `target_score`."""
        ranking, target = self._database.ranking, self.limits.target_score
        return target is not None and ranking.key(metrics)[0] <= ranking.loss(target)

    def count_candidate(self, program: Program, *, gained: bool) -> None:
        """Count a finished candidate, and end the search after too many without a gain or with nothing to run."""
        if gained:
            self.since_gain = 0
        if program.applied_by in UNPAID:
            return
        if not gained:
            self.since_gain += 1
        if self.limits.patience is not None and self.since_gain >= self.limits.patience:
            self.stop("patience")
        if program.status not in ("rejected", "duplicate"):
            self._unusable.clear()
            return
        self._unusable[program.error if program.status == "rejected" else None] += 1
        if self._unusable.total() < self._unusable_limit:
            return
        if self._unusable[None] > self._unusable_limit / 2:
            self.stop("converged")
            return
        cause, count = next(item for item in self._unusable.most_common() if item[0])
        self.fail(
            EvolutionError(
                f"{self._unusable_limit} proposals in a row brought nothing to run. {count} had this cause: {cause}\n"
                "Read one with `evolve show`, then try a stronger model or add `instructions`."
            )
        )

    def resume(self) -> None:
        """Go on from an earlier part of the run, once `since_gain` has been restored."""
        self.taken += self._tally.counts.proposed - self._tally.unpaid
        if self.limits.patience is not None and self.since_gain >= self.limits.patience:
            self.stop("patience")
