"""Times a whole program with and without the combined patch."""

import statistics
import time
from collections.abc import Callable

from evolve.database.verdict_record import ComparedRuns
from evolve.program import Program
from evolve.result import Gain, WorkloadTime
from evolve.scorers.speedup import format_seconds
from evolve.search.comparison import PairedComparison, ScoresPrograms
from evolve.search.statistics import decide, estimate_gain
from evolve.text import format_count

_FEWEST_PAIRS = 3
_PATIENT_SECONDS = 20
_CLEAR_MARGIN = 0.1
"""After `_PATIENT_SECONDS`, the test ends if every new run has beaten every old run by this much more than it must.

A rank test needs eight pairs, which is long to wait for a slow program whose gains have each passed a test already.
"""
_SECONDS_BETWEEN_LINES = 10


class WorkloadComparison:
    """Runs the workload of a program and of a reference in turns. Its methods raise `FailedRunError` if one fails."""

    def __init__(
        self, evaluator: ScoresPrograms, program: Program, reference: Program, notify: Callable[[str], None]
    ) -> None:
        self._pairs = PairedComparison(evaluator, "verdict", program, reference)
        self._notify = notify
        self._began = self._said = time.monotonic()

    async def test_for_gain(self, min_gain: float, seconds: float) -> bool:
        """Run pairs until the program is shown to be faster by `min_gain`, or is not, or the seconds are up."""
        while True:
            await self._add_pair()
            new, old = self._list_seconds()
            bar, elapsed = [each / (1 + min_gain) for each in old], time.monotonic() - self._began
            if decision := decide(new, bar):
                return decision == "better"
            if len(new) >= _FEWEST_PAIRS and elapsed > _PATIENT_SECONDS and max(new) * (1 + _CLEAR_MARGIN) < min(bar):
                return True
            if len(new) >= _FEWEST_PAIRS and elapsed > seconds:
                return False

    async def is_always_slower(self, margin: float) -> bool:
        """Run a few pairs, and return whether the program is slower by the margin in every one."""
        for _ in range(_FEWEST_PAIRS):
            await self._add_pair()
            new, old = self._list_seconds()
            if new[-1] <= old[-1] * (1 + margin):
                return False
        return True

    async def measure(self) -> None:
        """Run the fewest pairs that give a figure."""
        for _ in range(_FEWEST_PAIRS):
            await self._add_pair()

    @property
    def time(self) -> WorkloadTime:
        """The medians of the runs so far."""
        new, old = self._list_seconds()
        return WorkloadTime(before=statistics.median(old), after=statistics.median(new), runs=len(new))

    @property
    def gain(self) -> Gain:
        """The gain in `speedup`, which is 1 for the reference."""
        new, old = ([-self.time.before / each for each in side] for side in self._list_seconds())
        size, low, high = estimate_gain(new, old)
        return Gain(metric="speedup", size=size, low=low, high=high, runs=len(new))

    @property
    def compared(self) -> ComparedRuns | None:
        """The seconds of each run so far, if there is one of each side."""
        new, old = self._list_seconds()
        if not (new and old):
            return None
        return ComparedRuns(
            metric="seconds",
            direction="minimize",
            runs=tuple(new),
            original_runs=tuple(old),
            score=self.time.after,
            original_score=self.time.before,
            average="median",
        )

    async def _add_pair(self) -> None:
        await self._pairs.run_pairs(len(self._pairs.runs) + 1)
        if time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
            self._said = time.monotonic()
            self._notify(f"So far, {describe_time(self.time)}.")

    def _list_seconds(self) -> tuple[list[float], list[float]]:
        return [run["seconds"] for run in self._pairs.runs], [run["seconds"] for run in self._pairs.reference_runs]


def describe_time(time: WorkloadTime) -> str:
    """Give the times before and after, and how many runs they come from."""
    runs = format_count(time.runs, "fresh run")
    return f"{format_seconds(time.before)} → {format_seconds(time.after)}, over {runs} of each"
