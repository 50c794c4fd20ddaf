"""How many fresh runs a finalist and the original need, and whether those show a gain."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from evolve.program import Program
from evolve.ranking import Metrics, Ranking, is_tie, mean_metrics
from evolve.scorers import speedup
from evolve.search import statistics
from evolve.search.comparison import SAME_RUNS, losses_of
from evolve.search.noise import ENOUGH_RUNS, NEGLIGIBLE, SLOW_SECONDS, Noise, is_coarse, uses_chance

Decision = Literal["better", "not shown"]
Counts = tuple[int, int]
"""Runs of the finalist and of the original."""
_EXACT_RUNS = 2
"""A slow program needs only so many if its score has too many digits to come twice by chance."""
_CHANCE_RUNS = 10
"""A coin falls one way so many times in 0.1% of tries, which is one test's share of false positives."""
_COSTLIER = 5


@dataclass(kw_only=True)
class SequentialTest:
    """Tests a finalist against the original, and stops as soon as the evidence suffices.

    Earlier runs only say how noisy each of the two is. The decision rests on `new` and `old`, which the caller fills.
    """

    finalist: Program
    original: Program
    objective: Ranking
    noise: Noise
    min_gain: float
    seconds: tuple[float, float]
    """What one run of each takes."""
    is_timed: bool
    new: list[Metrics] = field(default_factory=list)
    old: list[Metrics] = field(default_factory=list)
    is_check_scored: bool = False
    """Whether the finalist's last check gives a score, and so shows as well as a run that it is steady."""

    @property
    def is_slow(self) -> bool:
        """Whether either program is slow enough for each run to count."""
        return max(self.seconds) > SLOW_SECONDS

    @property
    def is_steady(self) -> bool:
        """Whether neither program has shown any noise that matters."""
        return self._is_steady(self.finalist) and self._is_steady(self.original)

    def advance(self) -> Decision | Counts:
        """Return the decision, or else the runs of each side that the next look needs."""
        if self.is_steady:
            counts = (
                self._count_steady_runs(self.finalist, 0) - self.is_check_scored,
                self._count_steady_runs(self.original, 1),
            )
            if not self._has(counts):
                return counts
            is_better = reaches_min_gain(self.objective, self.min_gain, mean_metrics(self.new), mean_metrics(self.old))
            return "better" if is_better else "not shown"
        new = losses_of(self.objective, self.new)
        bar = [raise_bar(loss, self.min_gain) for loss in losses_of(self.objective, self.old)]
        if uneven := self._find_uneven_look():
            if not self._has(uneven):
                return uneven
            if statistics.is_separated(new[: uneven[0]], bar[: uneven[1]]):
                return "better"
        if self.objective.metric == speedup.METRIC and self.objective.direction == "maximize":
            if not self._has((SAME_RUNS, SAME_RUNS)):
                return SAME_RUNS, SAME_RUNS
            if speedup.is_clear_gain(self.new[:SAME_RUNS], self.old[:SAME_RUNS], self.min_gain):
                return "better"
        for count in statistics.STOPS:
            if not self._has((count, count)):
                return count, count
            decision = statistics.decide(new[:count], bar[:count])
            if decision and not (decision == "better" and self._may_be_a_streak(new[:count], bar[:count])):
                return decision
        return "not shown"

    def count_fewest_runs(self, counts: Counts) -> Counts:
        """Return the fewest runs with which the test can pass, given those of its next look."""
        is_pairs = not self.is_steady and counts[0] == counts[1] > SAME_RUNS
        return (max(counts[0], min(statistics.LOOKS)),) * 2 if is_pairs else counts

    def _has(self, counts: Counts) -> bool:
        return len(self.new) >= counts[0] and len(self.old) >= counts[1]

    def _may_be_a_streak(self, new: Sequence[float], old: Sequence[float]) -> bool:
        """Tell whether both sides have repeated one score, but too few times for a program that uses chance."""
        has_varied = statistics.varies(new) or statistics.varies(old)
        return len(new) < _CHANCE_RUNS and not has_varied and (uses_chance(self.finalist) or uses_chance(self.original))

    def _is_steady(self, program: Program) -> bool:
        """Tell whether the program's scores agree, and chance is an unlikely reason for that.

        If another candidate has varied by as much as half of the gain, the finalist may have been lucky each time.
        """
        new, old = (losses_of(self.objective, self.noise.list_runs(each)) for each in (self.finalist, self.original))
        gain = max(0, raise_bar(min(old), self.min_gain) - max(new))
        widest = self.noise.widest.get(self.objective.metric, 0)
        if program is self.finalist and widest and 2 * widest >= gain:
            return False
        return self.noise.measure_range(program, self.objective) <= (NEGLIGIBLE * gain if self.is_slow else 0)

    def _count_steady_runs(self, program: Program, side: int) -> int:
        """Return the fresh runs that a steady program needs. The search may have had no time to repeat a slow one."""
        is_exact = self.seconds[side] > SLOW_SECONDS and not is_coarse(program.metrics[self.objective.metric])
        if uses_chance(program) and not is_exact:
            return _CHANCE_RUNS
        if not self.is_slow or self.is_timed:
            return SAME_RUNS
        return _EXACT_RUNS if is_exact else ENOUGH_RUNS

    def _find_uneven_look(self) -> Counts | None:
        """Return a look that puts most runs on the cheaper side, if the other side is slow and steady."""
        few, many = statistics.UNEVEN_LOOK
        new, old = self.seconds
        if not self.is_slow or self.is_timed:
            return None
        if new > _COSTLIER * old and self._is_steady(self.finalist):
            return few, many
        return (many, few) if old > _COSTLIER * new and self._is_steady(self.original) else None


def raise_bar(loss: float, min_gain: float) -> float:
    """Return a loss of the original's, lowered by `min_gain`."""
    return loss - min_gain * abs(loss) if min_gain else loss


def reaches_min_gain(objective: Ranking, min_gain: float, new: Metrics, old: Metrics) -> bool:
    """Tell whether `new` is at least as good as `old` improved by `min_gain`."""
    [loss], bar = objective.losses(new), raise_bar(objective.losses(old)[0], min_gain)
    return loss < bar or is_tie(loss, bar)
