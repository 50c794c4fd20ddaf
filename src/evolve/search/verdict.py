"""The search's best is a claim. The verdict tests it with fresh runs and held-out data."""

import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from evolve.errors import BudgetSpentError
from evolve.events import Context
from evolve.program import Evaluation, Program
from evolve.ranking import Metrics, Ranking, is_tie, mean_metrics
from evolve.result import Gain, Version
from evolve.scorers import speedup
from evolve.search import statistics
from evolve.search.comparison import SAME_RUNS, PairedComparison, losses_of
from evolve.search.evaluator import Evaluator
from evolve.search.finalists import Finalist, Standings
from evolve.search.holdout import HoldoutCheck
from evolve.text import last_line

MOST_TIMED_RUNS = 90
MOST_CHOOSING_RUNS = 24
"""How many of the timed runs may go to choosing among the finalists."""
_SHORTEST_TEST = 2 * min(statistics.LOOKS)
_CHOOSING_SECONDS = 3
"""How long choosing may take when the finalists are timed against the original."""
_TIMING_SECONDS, _TIMING_RUNS = 120, 40
"""Such a verdict ends after these seconds, or after this many times its slowest run if that is longer."""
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
    """Chooses the best finalist by fresh evaluations, and tests it against the original and on the holdout.

    All that is known of a finalist counts in choosing it, but its test uses only runs that are made after it was
    chosen. So the luck that got it chosen cannot also get it confirmed.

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
        target_score: float | None = None,
        can_pay: Callable[[], bool] = lambda: True,
        can_spare: Callable[[int], bool] = lambda runs: True,
    ) -> None:
        """`can_pay` says whether the budget has room for one more evaluation.

        `can_spare` says whether it has room for so many, beside those of the holdout and the last check.
        """
        self._can_pay, self._can_spare = can_pay, can_spare
        self._min_gain = min_gain
        self._evaluator = evaluator
        self._ranking = ranking
        self._has_holdout = has_holdout
        self._rng = random.Random(seed)
        self._tests_left = statistics.TESTS
        self._runs_left = MOST_TIMED_RUNS
        self._choosing_runs_left = MOST_CHOOSING_RUNS
        self._original_runs: list[Metrics] = []
        self._holdout = HoldoutCheck(self, ranking, target_score)
        self._is_speedup = False
        """Whether the score is a ratio of times that were measured in turns, and so is 1 for the original."""
        self._began = self._slowest_run = 0.0
        self._confirmed: dict[str, Verdict] = {}
        """The verdict that each finalist would get, for those that lack only the last check."""

    async def admit(self, original: Program) -> Evaluation | None:
        """Remember the original, and score its holdout, so that a broken holdout shows before anything is spent."""
        self._original = original
        if not self._has_holdout:
            return None
        evaluation = await self._evaluator.score(original, "holdout")
        if evaluation.error is None:
            self._holdout.original_runs.append(evaluation.metrics)
        return evaluation

    def no_gain(self, reason: str) -> Verdict:
        """Return the verdict that nothing was gained, for this reason."""
        baseline = self._build_version(self._original, self._original_runs, self._holdout.original_runs)
        return Verdict(reason=reason, baseline=baseline, best=baseline)

    async def judge(self, finalists: Sequence[Program], *, noisy: Iterable[str]) -> Verdict:
        """Return the verdict for the best finalist that passes. The winner's last check is the last evaluation.

        `finalists` are in the search's order, and `noisy` holds the objectives on which it has seen noise.
        """
        self._standings = standings = Standings(self._ranking, finalists, noisy)
        self._is_speedup = speedup.ranks_by_speedup(self._ranking) and all(
            speedup.is_timing(each.metrics) for each in (self._original, *finalists)
        )
        self._began = time.monotonic()
        refusals: list[str] = []
        is_paid = True
        while contenders := self._list_contenders(confirmed_only=not is_paid):
            rerun = standings.find_undecided(contenders) if is_paid and self._can_choose() else None
            finalist = rerun or standings.choose(contenders)
            program = finalist.program
            self._objective = self._find_objective(program)
            try:
                if rerun:
                    await self._run_to_choose(rerun)
                elif program.id not in self._confirmed:
                    await self._confirm(finalist, has_rivals=len(contenders) > 1)
                else:
                    await self.score(program, "inspection")
                    verdict = self._confirmed[program.id]
                    lines = [*refusals, *self._explain_choice(finalist), verdict.reason]
                    if self._is_speedup:
                        lines = [verdict.reason, *refusals]
                    return replace(verdict, reason="\n".join(lines))
            except _FinalistError as why:
                if self._is_speedup:
                    refusals.append(f"{program.id} was {self._format(program.metrics)}, in the search, but {why}.")
                else:
                    refusals.append(f"{program.id}, at {self._format(program.metrics)} in the search, {why}.")
                standings.finalists.remove(finalist)
                self._confirmed.pop(program.id, None)
            except BudgetSpentError as why:
                if is_paid and self._confirmed:
                    is_paid = False
                    continue
                refusals.append(f"{program.id} could not be confirmed. {why} {OUT_OF_BUDGET}")
                return self.no_gain("\n".join(refusals))
        if not is_paid:
            refusals.append(f"The other finalists could not be confirmed. {OUT_OF_BUDGET}")
        return self.no_gain("\n".join(refusals))

    def _list_contenders(self, *, confirmed_only: bool) -> list[Finalist]:
        """Return the finalists that can still win. Once one is confirmed, another must clearly outdo it."""
        standings = self._standings
        confirmed = [each for each in standings.finalists if each.program.id in self._confirmed]
        if confirmed_only or not self._tests_left or self._runs_left < _SHORTEST_TEST:
            return confirmed
        return [
            each
            for each in standings.finalists
            if each in confirmed
            or (self._may_reach_min_gain(each.program) and all(standings.outdoes(each, other) for other in confirmed))
        ]

    def _may_reach_min_gain(self, program: Program) -> bool:
        """Tell whether the program may pass. It cannot if scores have proved steady and its own is too poor."""
        objective = self._find_objective(program)
        if objective.metric in self._standings.noisy or len(self._original_runs) < SAME_RUNS:
            return True
        return self._reaches_min_gain(objective, program.metrics, self._original.metrics)

    def _can_choose(self) -> bool:
        """Tell whether one more run can go to choosing, and still leave enough to confirm the choice."""
        if self._is_speedup and time.monotonic() - self._began > _CHOOSING_SECONDS:
            return False
        return self._choosing_runs_left > 0 and self._runs_left > _SHORTEST_TEST and self._can_spare(1 + _SHORTEST_TEST)

    async def _run_to_choose(self, finalist: Finalist) -> None:
        self._choosing_runs_left -= 1
        self._runs_left -= 1
        self._standings.add_run(finalist, (await self.score(finalist.program, "verdict")).metrics)

    def _explain_choice(self, winner: Finalist) -> list[str]:
        """Say what became of the finalists that the search had put above the winner."""
        finalists = self._standings.finalists
        return [
            f"{each.program.id}, at {self._format(each.program.metrics)} in the search, scored "
            f"{self._format(each.metrics)} when it was run again, and gave way to {winner.program.id}."
            for each in finalists[: finalists.index(winner)]
            if each.runs
        ]

    async def _confirm(self, finalist: Finalist, *, has_rivals: bool) -> None:
        """Add the finalist to the confirmed, or raise `_FinalistError`, or do neither if the choice is open again."""
        held = finalist.holdout_runs
        if self._has_holdout and (flaw := await self._find_holdout_flaw(finalist)):
            new, old = mean_metrics(held), mean_metrics(self._holdout.original_runs)
            scores = self._format_runs(held) if self._is_speedup else f"{self._format(new)} against {self._format(old)}"
            raise _FinalistError(f"{flaw}: {scores}")
        if pairs := await self._measure(finalist, has_rivals=has_rivals):
            verdict = self._build_verdict(finalist.program, pairs.runs, pairs.reference_runs, held)
            self._confirmed[finalist.program.id] = verdict

    async def _find_holdout_flaw(self, finalist: Finalist) -> str | None:
        """Return why the holdout rules the finalist out, if it does. A clear speedup needs only one run."""
        if self._is_speedup:
            if not finalist.holdout_runs:
                finalist.holdout_runs.append((await self.score(finalist.program, "holdout")).metrics)
            if speedup.is_clear_gain(finalist.holdout_runs, self._holdout.original_runs):
                return None
        return await self._holdout.find_flaw(finalist, self._original, self._objective)

    def _build_verdict(
        self, finalist: Program, new: Sequence[Metrics], old: Sequence[Metrics], held: Sequence[Metrics]
    ) -> Verdict:
        """Return the verdict that this finalist wins, from the runs of its test."""
        baseline, best = (
            self._build_version(self._original, old, self._holdout.original_runs),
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
        if self._is_speedup:  # The result has one figure for the gain, wherever it is shown.
            timing = speedup.summarize_timings(new)
            unchanged = {
                speedup.METRIC: 1.0,
                "seconds": timing["original_seconds"],
                "original_seconds": timing["original_seconds"],
            }
            best = replace(best, metrics={**best.metrics, **timing})
            baseline = replace(baseline, metrics={**baseline.metrics, **unchanged})
            size = timing[speedup.METRIC] - 1
            low, high = min(low, size), max(high, size)
            reason = f"{self._format(timing)}. That is the median of {len(new)} fresh runs of {finalist.id}."
        gain = Gain(metric=self._objective.metric, size=size, low=low, high=high, runs=len(new))
        return Verdict(
            reason=reason, baseline=baseline, best=best, winner=finalist, gain=gain, warnings=tuple(warnings)
        )

    async def _measure(self, finalist: Finalist, *, has_rivals: bool) -> PairedComparison | None:
        """Run the finalist and the original in pairs until the test decides, and return the pairs if it passes.

        Returns `None` if the runs are the first to show noise, so that the choice must be made again.
        """
        standings, objective = self._standings, self._objective
        pairs = PairedComparison(self, "verdict", finalist.program, self._original, self._rng)
        new, old = pairs.runs, pairs.reference_runs
        was_steady = objective.metric not in standings.noisy
        decision, is_test = None, False
        while decision is None and self._runs_left >= 2:
            await pairs.run_pairs(len(new) + 1)
            self._runs_left -= 2
            self._original_runs.append(old[-1])
            standings.add_run(finalist, new[-1])
            standings.note_noise(self._original.metrics, old[-1])
            if objective.metric in standings.noisy:
                if not is_test:
                    if was_steady and has_rivals and self._can_choose():
                        return None
                    self._tests_left -= 1
                    is_test = True
                    # With no budget for choosing, the test goes on unless these runs have cost it the lead.
                    if was_steady and has_rivals and self._tests_left and not standings.leads(finalist):
                        return None
                decision = statistics.decide(self._losses(new), [self._raise_bar(loss) for loss in self._losses(old)])
                may_end_early = len(new) == SAME_RUNS and speedup.ranks_by_speedup(self._ranking)
                if may_end_early and speedup.is_clear_gain(new, old, self._min_gain):
                    decision = "better"
            elif len(new) == SAME_RUNS:
                decision = "better" if self._reaches_min_gain(objective, new[0], old[0]) else "not shown"
        if decision != "better" or not self._ranking.beats(mean_metrics(new), mean_metrics(old)):
            means = f"{self._format(mean_metrics(new))} against the original's {self._format(mean_metrics(old))}"
            why = (
                f"does not show a gain of {self._min_gain * 100:g}% (`min_gain`)"
                if self._min_gain
                else "could be noise"
            )
            if self._is_speedup:
                raise _FinalistError(f"in {len(new)} fresh runs it was {self._format_runs(new)}, which {why}")
            raise _FinalistError(f"scored {means} over {len(new)} fresh runs of each, which {why}")
        return pairs

    async def score(self, program: Program, context: Context) -> Evaluation:
        """Score a program for the verdict. A failure rules out the finalist that is being tested."""
        must_leave_room = bool(self._confirmed) and context != "inspection"
        if not self._can_pay() or (must_leave_room and not self._can_spare(1)):
            raise BudgetSpentError("`max_cost` leaves no room for another evaluation.")
        is_timing = context == "verdict" and bool(self._standings.noisy)
        began, limit = time.monotonic(), max(_TIMING_SECONDS, _TIMING_RUNS * self._slowest_run)
        if self._is_speedup and context != "inspection" and began - self._began > limit:
            raise _FinalistError(f"was not confirmed within the verdict's time limit of {limit:.0f} s")
        evaluation = await self._evaluator.score(program, context, alone=is_timing)
        self._slowest_run = max(self._slowest_run, time.monotonic() - began)
        if evaluation.error:
            who = "could not be compared: the original " if program is self._original else ""
            where = {"holdout": "on the holdout", "inspection": "its last check"}.get(context, "when it was run again")
            raise _FinalistError(f"{who}failed {where}: {last_line(evaluation.error).rstrip('.')}")
        return evaluation

    def _build_version(self, program: Program, runs: Sequence[Metrics], held: Sequence[Metrics]) -> Version:
        return Version(id=program.id, metrics=mean_metrics(runs) or program.metrics, holdout=mean_metrics(held) or None)

    def _losses(self, runs: Sequence[Metrics]) -> list[float]:
        return losses_of(self._objective, runs)

    def _find_objective(self, program: Program) -> Ranking:
        """Return the objective on which the search claims a gain for the program."""
        return self._ranking.find_deciding_objective(program.metrics, self._original.metrics)

    def _raise_bar(self, loss: float) -> float:
        """Return a loss of the original's, lowered by `min_gain`."""
        return loss - self._min_gain * abs(loss) if self._min_gain else loss

    def _reaches_min_gain(self, objective: Ranking, new: Metrics, old: Metrics) -> bool:
        [loss], bar = objective.losses(new), self._raise_bar(objective.losses(old)[0])
        return loss < bar or is_tie(loss, bar)

    def _varies(self, runs: Sequence[Metrics]) -> bool:
        """Tell whether the runs differ on the objective that is being tested."""
        return statistics.varies(self._losses(runs))

    def _format_runs(self, runs: Sequence[Metrics]) -> str:
        return speedup.describe_speedup(speedup.summarize_timings(runs))

    def _format(self, metrics: Metrics) -> str:
        if self._is_speedup:
            return self._format_runs([metrics])
        return " and ".join(f"{metrics[each.metric]:.6g}" for each in self._ranking.over(metrics).objectives)
