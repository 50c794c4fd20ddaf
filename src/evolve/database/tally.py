"""The running totals of a run."""

import time
from collections import Counter
from typing import Any

from evolve.database.charges import Charges
from evolve.events import Answered, Evaluated, Event, Limits, Proposed, RunStarted, Steered
from evolve.program import STARTER, TUNED, UNPAID, Usage
from evolve.result import Counts

_FINISHED = ("ok", "failed", "timeout", "rejected", "duplicate", "pruned")


class Tally:
    """Counts a run's candidates, evaluations, spending and time, from its events."""

    def __init__(self) -> None:
        self.charges = Charges()
        self.evaluations = 0
        """The number of evaluations in the search."""
        self.unpaid = 0
        """The number of candidates that cost no iteration."""
        self.tuned: Counter[str] = Counter()
        """The number of tuned versions of each program, by its id."""
        self.search_began: float | None = None
        """The value of `seconds()` when the search last started."""
        self.first_start: float | None = None
        """The time at which the run was first started."""
        self._times = dict.fromkeys(("queued", "model", "proposing", "waiting", "evaluating"), 0.0)
        self._paused_at: float | None = None
        self._statuses: Counter[str] = Counter()
        self._starter_statuses: Counter[str] = Counter()
        self._starters: list[str] = []
        self._is_stage = False
        self._original: str | None = None
        self._earlier_seconds = 0.0
        self._began = self._latest = time.time()

    @property
    def usage(self) -> Usage:
        """What model requests and evaluations have spent."""
        return self.charges.usage

    @property
    def counts(self) -> Counts:
        """The number of candidates with each status."""
        return Counts(**{status: count for status, count in self._statuses.items() if status != "pending"})

    @property
    def own_counts(self) -> Counts:
        """The counts, without the programs that a stage started from. Those are other stages' candidates."""
        statuses = self._statuses - self._starter_statuses
        return Counts(**{status: count for status, count in statuses.items() if status != "pending"})

    @property
    def own_finished(self) -> int:
        """The number of `own_counts` that are no longer pending."""
        return self.finished - sum(self._starter_statuses[status] for status in _FINISHED)

    @property
    def finished(self) -> int:
        """The number of candidates that are no longer pending."""
        return sum(self._statuses[status] for status in _FINISHED)

    @property
    def is_paused(self) -> bool:
        """Whether the run is paused."""
        return self._paused_at is not None

    @property
    def time_spent(self) -> dict[str, float]:
        """The seconds that all steps have spent on each activity, as in `Result.time_spent`."""
        times = {
            **self._times,
            "proposing": max(0.0, self._times["proposing"] - self._times["model"] - self._times["queued"]),
        }
        return {part: round(seconds, 3) for part, seconds in times.items()}

    def seconds(self, at: float | None = None) -> float:
        """Return how long the run has been live and not paused, up to the time `at` or now."""
        return self._earlier_seconds + max(0.0, (self._paused_at or at or time.time()) - self._began)

    def searched(self) -> float:
        """Return the seconds since the search started, without pauses."""
        return 0.0 if self.search_began is None else self.seconds() - self.search_began

    def spent(self, limits: Limits) -> dict[str, tuple[float, float]]:
        """Return the amount used and the limit of each budget that is set, by the setting's name."""
        used = {
            "iterations": self.finished - self.unpaid,
            "max_cost": self.charges.total.cost,
            "max_total_tokens": self.charges.total.tokens,
            "max_evaluations": self.evaluations,
            "max_time": self.searched() if limits.search_seconds else self.seconds(),
        }
        return {name: (used[name], limit) for name, limit in limits.by_setting().items() if limit and name in used}

    def progress(self, limits: Limits) -> float:
        """Return the used share, from 0 to 1, of the budget that is nearest its end."""
        return min(1.0, max([0.0, *(used / limit for used, limit in self.spent(limits).values())]))

    def add(self, event: Event) -> None:
        """Count one event."""
        self.charges.add(event)
        if isinstance(event, RunStarted):
            self._earlier_seconds = self.seconds(self._latest)
            self._began = event.time
            self._paused_at = None
            self.first_start = self.first_start or event.time
            self._is_stage = bool(event.part_of)
        elif isinstance(event, Steered) and event.action != "guide":
            self._earlier_seconds, self._began = self.seconds(event.time), event.time
            self._paused_at = event.time if event.action == "pause" else None
        elif isinstance(event, Answered):
            self._times["model"] += event.seconds
            self._times["queued"] += event.waited
        elif isinstance(event, Proposed):
            self._original = self._original or event.program.id
            self._times["proposing"] += event.seconds
            if event.program.applied_by in UNPAID:
                self.unpaid += 1
            if event.program.applied_by == STARTER and self._is_stage:
                self._starters.append(event.program.id)
            if event.program.applied_by == TUNED:
                self.tuned.update(event.program.parents[:1])
            self._count(event.program.id, "proposed", event.program.status)
        elif isinstance(event, Evaluated):
            self._add_evaluation(event)
        self._latest = event.time

    def dump(self) -> dict[str, Any]:
        """Return what follows from the events, for a checkpoint."""
        return {**vars(self), "charges": self.charges.dump(), "search_began": None}

    def load(self, state: dict[str, Any]) -> None:
        """Take up the totals from a checkpoint."""
        self.charges.load(state["charges"])
        vars(self).update(state, charges=self.charges)
        self.tuned, self._statuses = Counter(state["tuned"]), Counter(state["_statuses"])
        self._starter_statuses = Counter(self._starter_statuses)

    def _add_evaluation(self, event: Evaluated) -> None:
        status = event.evaluation.status
        if event.context in ("search", "repeat", "draft", "borrowed"):
            self.evaluations += 1
            self._times["waiting"] += event.waited
            self._times["evaluating"] += event.took
        if event.context == "search":
            self._count(event.program, status)
        elif event.context == "repeat" and status != "ok" and event.program != self._original:
            self._statuses.update({"ok": -1, status: 1})
            if event.program in self._starters:
                self._starter_statuses.update({"ok": -1, status: 1})

    def _count(self, id: str, *statuses: str) -> None:
        """Count a program under these statuses, unless it is the original."""
        if id != self._original:
            self._statuses.update(statuses)
        if id in self._starters:
            self._starter_statuses.update(statuses)
