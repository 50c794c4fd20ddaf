"""Whether a finalist's gain also shows on data that the search never saw."""

from collections.abc import Awaitable, Callable, Sequence

from evolve.program import Program
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.search import statistics
from evolve.search.comparison import losses_of
from evolve.search.finalists import Finalist

STEADY_RUNS = 2
_SIGNIFICANT = 0.025
_LOOKS = {5: 0.5, 10: 0.25, 20: 0}
"""Runs of each side at a look, with the largest p-value at which more runs are worth their cost."""
_WORSE = "is worse than the original on the holdout"
_NO_GAIN = "shows no gain on unseen data, since it ties with the original on the holdout"


class HoldoutCheck:
    """Compares finalists with the original on the holdout. They all share the original's runs."""

    def __init__(
        self,
        score: Callable[[Sequence[Program]], Awaitable[list[Metrics]]],
        ranking: Ranking,
        target_score: float | None,
    ) -> None:
        """`score` runs each of the programs on the holdout."""
        self._score = score
        self._ranking = ranking
        self._target_score = target_score
        self.original_runs: list[Metrics] = []

    async def find_flaw(self, finalist: Finalist, original: Program, claimed: Ranking) -> str | None:
        """Return why the holdout rules the finalist out, or `None` if it does not.

        The gain must show on the objective that is `claimed`, or on an earlier one. A holdout that lacks that
        objective cannot show it, so there the finalist only has to be no worse.
        """
        new, old = finalist.holdout_runs, self.original_runs
        await self._run(finalist, original, STEADY_RUNS)
        for objective in self._ranking.over(*new, *old).objectives:
            is_noisy = any(statistics.varies(losses_of(objective, runs)) for runs in (new, old))
            if is_noisy:
                await self._run(finalist, original, min(_LOOKS))
            must_gain = objective == claimed and self._leaves_room(objective, finalist.program)
            if is_noisy:
                is_better = await self._test(finalist, original, objective, goes_on=must_gain)
            else:
                is_better = objective.beats(new[0], old[0])
            if is_better:
                return None
            if self._is_worse(objective, new):
                return _WORSE
            if must_gain:
                return _NO_GAIN
        return None

    def _leaves_room(self, objective: Ranking, program: Program) -> bool:
        """Tell whether the original, on the holdout, falls short of both `target_score` and the search's score."""
        marks = [program.metrics]
        if self._target_score is not None and objective.metric == self._ranking.metric:
            marks.append({objective.metric: self._target_score})
        return all(objective.beats(mark, mean_metrics(self.original_runs)) for mark in marks)

    async def _test(self, finalist: Finalist, original: Program, objective: Ranking, *, goes_on: bool) -> bool:
        """Tell whether the finalist is better by more than noise. If `goes_on`, an open case gets more runs."""
        new, old = finalist.holdout_runs, self.original_runs
        for count, promising in _LOOKS.items():
            await self._run(finalist, original, count)
            p_value = statistics.p_value(losses_of(objective, new), losses_of(objective, old))
            if p_value <= _SIGNIFICANT and objective.beats(mean_metrics(new), mean_metrics(old)):
                return True
            if not goes_on or p_value > promising:
                break
        return False

    def _is_worse(self, objective: Ranking, runs: list[Metrics]) -> bool:
        """Tell whether the mean of the runs is worse than the original's by more than a standard error."""
        new, old = mean_metrics(runs), mean_metrics(self.original_runs)
        doubt = statistics.standard_error(losses_of(objective, runs), losses_of(objective, self.original_runs))
        return objective.beats(old, new) and objective.losses(new)[0] > objective.losses(old)[0] + doubt

    async def _run(self, finalist: Finalist, original: Program, count: int) -> None:
        """Run both in turn until each has `count` runs."""
        sides = (finalist.program, finalist.holdout_runs), (original, self.original_runs)
        due = [(program, runs) for done in range(count) for program, runs in sides if len(runs) <= done]
        for (_, runs), metrics in zip(due, await self._score([program for program, _ in due]), strict=True):
            runs.append(metrics)
