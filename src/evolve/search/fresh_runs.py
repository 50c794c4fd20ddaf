"""Makes the verdict's runs: side by side unless they are timed, and within the budgets of money and time."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from evolve.errors import BudgetSpentError
from evolve.events import Context
from evolve.program import Evaluation, Program, VerdictProgress
from evolve.search.cancellation import cancel

GRACE_SECONDS = 5
"""A run of the verdict may end so long after `max_time`."""

FreshRun = tuple[Program, Context]


class TimesPrograms(Protocol):
    """What the verdict needs of an `Evaluator`."""

    @property
    def workers(self) -> int:
        """How many evaluations can run at once."""

    @property
    def may_be_timed(self) -> bool:
        """Whether a score may be a measured time."""

    def seconds_of(self, program: Program) -> float:
        """Return what one evaluation of a program takes."""

    async def score(self, program: Program, context: Context, *, alone: bool = False) -> Evaluation:
        """Score a program once."""


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """What the budgets leave for the verdict."""

    can_pay: Callable[[], bool] = lambda: True
    """Whether there is room for one more evaluation."""
    can_spare: Callable[[int], bool] = lambda runs: True
    """Whether there is room for so many, beside those of the holdout and the last check."""
    seconds_left: Callable[[], float] = lambda: math.inf


class FreshRuns:
    """Scores programs for the verdict, and reports how far it has come."""

    def __init__(
        self, evaluator: TimesPrograms, allowance: Allowance, on_progress: Callable[[VerdictProgress], None]
    ) -> None:
        self._evaluator = evaluator
        self._allowance = allowance
        self._on_progress = on_progress
        self._done = 0
        self.must_leave_room = False
        """Whether a confirmed finalist still needs its last check, which other runs must not take the money for."""

    def has_time_for(self, runs: Sequence[FreshRun], *, is_timed: bool) -> bool:
        """Tell whether the runs are expected to end within `max_time`."""
        return self.estimate_seconds(runs, is_timed=is_timed) <= self._allowance.seconds_left() + GRACE_SECONDS

    async def make(
        self, runs: Sequence[FreshRun], *, is_timed: bool, later: Sequence[FreshRun] = ()
    ) -> list[Evaluation]:
        """Return the evaluation of each run. When they take turns, the list ends at the first failure.

        `later` holds the runs that are sure to follow if all goes well.

        Raises:
            BudgetSpentError: If `max_cost` has no room for one of them.
        """
        if is_timed or self._evaluator.workers == 1 or not self._allowance.can_spare(len(runs)):
            done: list[Evaluation] = []
            for place, run in enumerate(runs):
                self._report([*runs[place:], *later], is_timed)
                done.append(await self._score(*run, alone=is_timed))
                if done[-1].error:
                    break
            return done
        ends = self._report([*runs, *later], is_timed).ends
        planned = self._done + len(runs) + len(later)

        async def score(program: Program, context: Context) -> Evaluation:
            evaluation = await self._score(program, context, alone=False)
            self._on_progress(VerdictProgress(done=self._done, planned=planned, ends=ends))
            return evaluation

        tasks = [asyncio.create_task(score(*run)) for run in runs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)

    async def _score(self, program: Program, context: Context, *, alone: bool) -> Evaluation:
        must_spare = self.must_leave_room and context != "inspection"
        if not self._allowance.can_pay() or (must_spare and not self._allowance.can_spare(1)):
            raise BudgetSpentError("`max_cost` leaves no room for another evaluation.")
        evaluation = await self._evaluator.score(program, context, alone=alone)
        self._done += 1
        return evaluation

    def _report(self, runs: Sequence[FreshRun], is_timed: bool) -> VerdictProgress:
        ends = time.time() + self.estimate_seconds(runs, is_timed=is_timed)
        self._on_progress(progress := VerdictProgress(done=self._done, planned=self._done + len(runs), ends=ends))
        return progress

    def estimate_seconds(self, runs: Sequence[FreshRun], *, is_timed: bool) -> float:
        """Return how long the runs would take."""
        programs, counts = {program.id: program for program, _ in runs}, Counter(program.id for program, _ in runs)
        workers = 1 if is_timed else self._evaluator.workers
        return sum(
            math.ceil(count / workers) * self._evaluator.seconds_of(programs[id]) for id, count in counts.items()
        )
