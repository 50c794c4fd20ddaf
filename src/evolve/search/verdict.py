"""The search's best is a claim. The verdict tests it with fresh runs and held-out data."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from evolve.errors import SpentError
from evolve.events import Context
from evolve.program import Evaluation, Program
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.result import Gain, Version
from evolve.search import statistics as evidence
from evolve.search.evaluator import Evaluator
from evolve.text import last_line

SAME_RUNS = 3
"""A scorer that gives each side one value this many times is deterministic."""
NOISY_HOLDOUT_RUNS = 5
MOST_TIMED_RUNS = 90
OUT_OF_BUDGET = "Raise the budget and add `--resume` to finish the verdict."


@dataclass(frozen=True, kw_only=True)
class Verdict:
    reason: str
    baseline: Version
    best: Version
    winner: Program | None = None
    gain: Gain | None = None
    warnings: tuple[str, ...] = ()


class _OverruledError(Exception):
    """Why a finalist does not win. The text follows its id."""


class Verifier:
    """Runs one evaluation at a time, after the search has ended: so on a quiet machine, and on one worker."""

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
        self._tests_left = evidence.TESTS
        self._runs_left = MOST_TIMED_RUNS
        self._fresh: list[Metrics] = []
        self._held: list[Metrics] = []

    async def admit(self, original: Program) -> Evaluation | None:
        """Take the original, and score its holdout: one that is broken should show before anything is spent."""
        self._original = original
        if not self._has_holdout:
            return None
        evaluation = await self._evaluator.score(original, "holdout")
        self._held += [evaluation.metrics] * (evaluation.error is None)
        return evaluation

    def no_gain(self, reason: str) -> Verdict:
        baseline = self._version(self._original, self._fresh, self._held)
        return Verdict(reason=reason, baseline=baseline, best=baseline)

    async def judge(self, finalists: Sequence[Program], *, noisy: Iterable[str]) -> Verdict:
        """The first finalist that passes wins. `noisy` holds the objectives on which the search has seen noise."""
        self._noisy = set(noisy)
        overruled = []
        for finalist in finalists:
            if not self._tests_left or self._runs_left < 2 * min(evidence.LOOKS):
                break
            self._on = self._ranking.deciding(finalist.metrics, self._original.metrics)
            try:
                verdict = await self._try(finalist)
            except _OverruledError as why:
                overruled.append(f"{finalist.id}, at {self._shown(finalist.metrics)} in the search, {why}.")
            except SpentError as why:
                overruled.append(f"{finalist.id} could not be confirmed. {why} {OUT_OF_BUDGET}")
                break
            else:
                return replace(verdict, reason="\n".join([*overruled, verdict.reason]))
        return self.no_gain("\n".join(overruled))

    async def _try(self, finalist: Program) -> Verdict:
        held = await self._hold_out(finalist) if self._has_holdout else []
        new, old = await self._measure(finalist)
        await self._run(finalist, "inspection")
        baseline, best = self._version(self._original, old, self._held), self._version(finalist, new, held)
        lost = [name for name, value in best.metrics.items() if math.isnan(value)]
        warnings = [
            f"The winner's metric \"{name}\" is NaN, and the original's is not."
            for name in lost
            if not math.isnan(baseline.metrics.get(name, math.nan))
        ]
        size, low, high = evidence.gain(self._losses(new), self._losses(old))
        if self._varies(new) or self._varies(old):
            how = f"{size:.4g} (95% interval {low:.4g} to {high:.4g}), over {len(new)} fresh runs of each"
        else:
            how = f"{size:.6g}, and the same in each of {len(new)} fresh runs of both"
        where = f' in "{self._on.metric}"' * bool(self._ranking.then)
        reason = f"The gain of {finalist.id}{where} is {how}."
        if best.holdout and baseline.holdout:
            reason += f" On the holdout it scores {self._shown(best.holdout)} against {self._shown(baseline.holdout)}."
        gain = Gain(metric=self._on.metric, size=size, low=low, high=high, runs=len(new))
        return Verdict(
            reason=reason, baseline=baseline, best=best, winner=finalist, gain=gain, warnings=tuple(warnings)
        )

    async def _measure(self, finalist: Program) -> tuple[list[Metrics], list[Metrics]]:
        """Run both sides in pairs, each in a random order, until the evidence decides."""
        new: list[Metrics] = []
        old: list[Metrics] = []
        decision, is_test = None, False
        while decision is None and self._runs_left >= 2:
            for program, runs in self._rng.sample([(finalist, new), (self._original, old)], 2):
                runs.append((await self._run(program, "verdict")).metrics)
            self._runs_left -= 2
            self._fresh.append(old[-1])
            if self._varies([*old, self._original.metrics]):
                self._noisy.add(self._on.metric)
            if self._on.metric in self._noisy or self._varies([*new, finalist.metrics]):
                self._tests_left, is_test = self._tests_left - (not is_test), True
                decision = evidence.decide(self._losses(new), self._bars(old))
            elif len(new) == SAME_RUNS:
                decision = "better" if self._losses(new)[0] <= self._bars(old)[0] else "not shown"
        if decision != "better" or not self._ranking.beats(mean_metrics(new), mean_metrics(old)):
            means = f"{self._shown(mean_metrics(new))} against the original's {self._shown(mean_metrics(old))}"
            why = (
                f"does not show a gain of {self._min_gain * 100:g}% (`min_gain`)"
                if self._min_gain
                else "could be noise"
            )
            raise _OverruledError(f"scored {means} over {len(new)} fresh runs of each, which {why}")
        return new, old

    async def _hold_out(self, finalist: Program) -> list[Metrics]:
        held: list[Metrics] = []
        while len(held) < (NOISY_HOLDOUT_RUNS if self._differ(held) or self._differ(self._held) else 2):
            held.append((await self._run(finalist, "holdout")).metrics)
            if len(self._held) < len(held):
                self._held.append((await self._run(self._original, "holdout")).metrics)
        new, old = mean_metrics(held), mean_metrics(self._held)
        on = self._ranking.over(old, new).deciding(old, new)
        doubt = evidence.standard_error(*([on.key(run)[0] for run in runs] for runs in (held, self._held)))
        if on.key(new)[0] > on.key(old)[0] + doubt:
            raise _OverruledError(
                f"is worse than the original on the holdout: {self._shown(new)} against {self._shown(old)}"
            )
        return held

    async def _score(self, program: Program, context: Context) -> Evaluation:
        if not self._can_pay():
            raise SpentError("`max_cost` leaves no room for another evaluation.")
        return await self._evaluator.score(
            program, context, alone=context == "verdict" and self._on.metric in self._noisy
        )

    async def _run(self, program: Program, context: Context) -> Evaluation:
        evaluation = await self._score(program, context)
        if evaluation.error:
            who = "could not be compared: the original " * (program is self._original)
            where = {"holdout": "on the holdout", "inspection": "its last check"}.get(context, "when it was run again")
            raise _OverruledError(f"{who}failed {where}: {last_line(evaluation.error).rstrip('.')}")
        return evaluation

    def _version(self, program: Program, runs: Sequence[Metrics], held: Sequence[Metrics]) -> Version:
        return Version(id=program.id, metrics=mean_metrics(runs) or program.metrics, holdout=mean_metrics(held) or None)

    def _losses(self, runs: Sequence[Metrics]) -> list[float]:
        return [self._on.key(run)[0] for run in runs]

    def _bars(self, runs: Sequence[Metrics]) -> list[float]:
        """The losses that a winner has to beat."""
        return [loss - self._min_gain * abs(loss) for loss in self._losses(runs)]

    def _varies(self, runs: Sequence[Metrics]) -> bool:
        return len(set(self._losses(runs))) > 1

    def _differ(self, runs: Sequence[Metrics]) -> bool:
        return len(set(map(self._ranking.over(*runs).key, runs))) > 1

    def _shown(self, metrics: Metrics) -> str:
        return " and ".join(f"{metrics[each.metric]:.6g}" for each in self._ranking.over(metrics).objectives)
