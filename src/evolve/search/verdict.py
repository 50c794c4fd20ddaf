"""The search's best is a claim. The verdict tests it with fresh runs and held-out data."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from evolve.errors import BudgetSpentError
from evolve.events import Context
from evolve.program import Evaluation, Program
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.result import Gain, Version
from evolve.search import statistics
from evolve.search.comparison import SAME_RUNS, PairedComparison, losses_of
from evolve.search.evaluator import Evaluator
from evolve.text import last_line

NOISY_HOLDOUT_RUNS = 5
MOST_TIMED_RUNS = 90
OUT_OF_BUDGET = "Raise the budget and add `--resume` to finish the verdict."


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The outcome of the verdict: the winner, if there is one, and the fresh figures of both programs."""

    reason: str
    baseline: Version
    best: Version
    winner: Program | None = None
    gain: Gain | None = None
    warnings: tuple[str, ...] = ()


class _FinalistError(Exception):
    """Why a finalist does not win. The text follows its id in a sentence."""


class Verifier:
    """Tests the finalists against the original, with fresh evaluations and the holdout.

    It runs one evaluation at a time, after the search has ended, so the machine is quiet.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        ranking: Ranking,
        *,
        has_holdout: bool,
        seed: int,
        min_gain: float = 0,
        can_pay: Callable[[], bool] = lambda: True,
    ) -> None:
        """`can_pay` says whether the budget has room for one more evaluation."""
        self._can_pay = can_pay
        self._min_gain = min_gain
        self._evaluator = evaluator
        self._ranking = ranking
        self._has_holdout = has_holdout
        self._rng = random.Random(seed)
        self._tests_left = statistics.TESTS
        self._runs_left = MOST_TIMED_RUNS
        self._original_runs: list[Metrics] = []
        self._original_holdout: list[Metrics] = []

    async def admit(self, original: Program) -> Evaluation | None:
        """Remember the original, and score its holdout, so that a broken holdout shows before anything is spent."""
        self._original = original
        if not self._has_holdout:
            return None
        evaluation = await self._evaluator.score(original, "holdout")
        if evaluation.error is None:
            self._original_holdout.append(evaluation.metrics)
        return evaluation

    def no_gain(self, reason: str) -> Verdict:
        """Return the verdict that nothing was gained, for this reason."""
        baseline = self._build_version(self._original, self._original_runs, self._original_holdout)
        return Verdict(reason=reason, baseline=baseline, best=baseline)

    async def judge(self, finalists: Sequence[Program], *, noisy: Iterable[str]) -> Verdict:
        """Test the finalists in order, and return the verdict. The first that passes wins.

        `noisy` holds the objectives on which the search has seen noise.
        """
        self._noisy = set(noisy)
        refusals = []
        for finalist in finalists:
            if not self._tests_left or self._runs_left < 2 * min(statistics.LOOKS):
                break
            self._objective = self._ranking.find_deciding_objective(finalist.metrics, self._original.metrics)
            try:
                verdict = await self._test_finalist(finalist)
            except _FinalistError as why:
                refusals.append(f"{finalist.id}, at {self._format(finalist.metrics)} in the search, {why}.")
            except BudgetSpentError as why:
                refusals.append(f"{finalist.id} could not be confirmed. {why} {OUT_OF_BUDGET}")
                break
            else:
                return replace(verdict, reason="\n".join([*refusals, verdict.reason]))
        return self.no_gain("\n".join(refusals))

    async def _test_finalist(self, finalist: Program) -> Verdict:
        """Return the verdict that this finalist wins, or raise `_FinalistError`."""
        held = await self._check_holdout(finalist) if self._has_holdout else []
        new, old = await self._measure(finalist)
        await self.score(finalist, "inspection")
        baseline, best = (
            self._build_version(self._original, old, self._original_holdout),
            self._build_version(finalist, new, held),
        )
        lost = [name for name, value in best.metrics.items() if math.isnan(value)]
        warnings = [
            f"The winner's metric \"{name}\" is NaN, and the original's is not."
            for name in lost
            if not math.isnan(baseline.metrics.get(name, math.nan))
        ]
        size, low, high = statistics.estimate_gain(self._losses(new), self._losses(old))
        if self._varies(new) or self._varies(old):
            how = f"{size:.4g} (95% interval {low:.4g} to {high:.4g}), over {len(new)} fresh runs of each"
        else:
            how = f"{size:.6g}, and the same in each of {len(new)} fresh runs of both"
        where = f' in "{self._objective.metric}"' if self._ranking.then else ""
        reason = f"The gain of {finalist.id}{where} is {how}."
        if best.holdout and baseline.holdout:
            reason += (
                f" On the holdout it scores {self._format(best.holdout)} against {self._format(baseline.holdout)}."
            )
        gain = Gain(metric=self._objective.metric, size=size, low=low, high=high, runs=len(new))
        return Verdict(
            reason=reason, baseline=baseline, best=best, winner=finalist, gain=gain, warnings=tuple(warnings)
        )

    async def _measure(self, finalist: Program) -> tuple[list[Metrics], list[Metrics]]:
        """Run the finalist and the original in pairs until the test decides. Return the runs of each."""
        pairs = PairedComparison(self, "verdict", finalist, self._original, self._rng)
        new, old = pairs.runs, pairs.reference_runs
        decision, is_test = None, False
        while decision is None and self._runs_left >= 2:
            await pairs.run_pairs(len(new) + 1)
            self._runs_left -= 2
            self._original_runs.append(old[-1])
            if self._varies([*old, self._original.metrics]):
                self._noisy.add(self._objective.metric)
            if self._objective.metric in self._noisy or self._varies([*new, finalist.metrics]):
                if not is_test:
                    self._tests_left -= 1
                    is_test = True
                decision = statistics.decide(self._losses(new), self._losses_to_beat(old))
            elif len(new) == SAME_RUNS:
                decision = "better" if self._losses(new)[0] <= self._losses_to_beat(old)[0] else "not shown"
        if decision != "better" or not self._ranking.beats(mean_metrics(new), mean_metrics(old)):
            means = f"{self._format(mean_metrics(new))} against the original's {self._format(mean_metrics(old))}"
            why = (
                f"does not show a gain of {self._min_gain * 100:g}% (`min_gain`)"
                if self._min_gain
                else "could be noise"
            )
            raise _FinalistError(f"scored {means} over {len(new)} fresh runs of each, which {why}")
        return new, old

    async def _check_holdout(self, finalist: Program) -> list[Metrics]:
        """Score the finalist on the holdout and return its runs. Refuse it if it is worse than the original."""
        held: list[Metrics] = []
        while len(held) < (NOISY_HOLDOUT_RUNS if self._differ(held) or self._differ(self._original_holdout) else 2):
            held.append((await self.score(finalist, "holdout")).metrics)
            if len(self._original_holdout) < len(held):
                self._original_holdout.append((await self.score(self._original, "holdout")).metrics)
        new, old = mean_metrics(held), mean_metrics(self._original_holdout)
        on = self._ranking.over(old, new).find_deciding_objective(old, new)
        doubt = statistics.standard_error(
            *([on.key(run)[0] for run in runs] for runs in (held, self._original_holdout))
        )
        if on.key(new)[0] > on.key(old)[0] + doubt:
            raise _FinalistError(
                f"is worse than the original on the holdout: {self._format(new)} against {self._format(old)}"
            )
        return held

    async def score(self, program: Program, context: Context) -> Evaluation:
        """Score a program for the verdict. A failure rules out the finalist that is being tested."""
        if not self._can_pay():
            raise BudgetSpentError("`max_cost` leaves no room for another evaluation.")
        is_timing = context == "verdict" and self._objective.metric in self._noisy
        evaluation = await self._evaluator.score(program, context, alone=is_timing)
        if evaluation.error:
            who = "could not be compared: the original " if program is self._original else ""
            where = {"holdout": "on the holdout", "inspection": "its last check"}.get(context, "when it was run again")
            raise _FinalistError(f"{who}failed {where}: {last_line(evaluation.error).rstrip('.')}")
        return evaluation

    def _build_version(self, program: Program, runs: Sequence[Metrics], held: Sequence[Metrics]) -> Version:
        return Version(id=program.id, metrics=mean_metrics(runs) or program.metrics, holdout=mean_metrics(held) or None)

    def _losses(self, runs: Sequence[Metrics]) -> list[float]:
        return losses_of(self._objective, runs)

    def _losses_to_beat(self, runs: Sequence[Metrics]) -> list[float]:
        """Return the original's losses, lowered by `min_gain`."""
        return [loss - self._min_gain * abs(loss) for loss in self._losses(runs)]

    def _varies(self, runs: Sequence[Metrics]) -> bool:
        """Tell whether the runs differ on the objective that is being tested."""
        return len(set(self._losses(runs))) > 1

    def _differ(self, runs: Sequence[Metrics]) -> bool:
        """Tell whether the runs differ on any objective."""
        return len(set(map(self._ranking.over(*runs).key, runs))) > 1

    def _format(self, metrics: Metrics) -> str:
        return " and ".join(f"{metrics[each.metric]:.6g}" for each in self._ranking.over(metrics).objectives)
