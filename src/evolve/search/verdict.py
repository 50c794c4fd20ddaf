"""The search's best is a claim. The verdict tests it with fresh runs and held-out data."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from evolve.database.verdict_record import FAILURES, FinalistOutcome, FinalistRecord, compare_runs
from evolve.errors import BudgetSpentError
from evolve.program import Evaluation, Program, VerdictProgress
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.result import Gain, Version
from evolve.scorers import speedup
from evolve.search import statistics
from evolve.search.comparison import SAME_RUNS, losses_of
from evolve.search.finalists import MOST_RUNS_EACH, Finalist, Standings
from evolve.search.fresh_runs import Allowance, FreshRun, FreshRuns, TimesPrograms
from evolve.search.holdout import STEADY_RUNS, HoldoutCheck
from evolve.search.noise import SLOW_SECONDS, Noise
from evolve.search.sequential import Counts, SequentialTest, reaches_min_gain
from evolve.text import format_count, last_line

MOST_RUNS = 90
MOST_CHOOSING_RUNS = 24
"""How many of the runs may go to choosing among the finalists."""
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
    finalists: tuple[FinalistRecord, ...] = ()
    is_new: bool = True
    """It is false for a verdict that an earlier part of the run gave, whose record is stored already."""


class _FinalistError(Exception):
    """Why a finalist does not win. The text follows its id in a sentence."""

    def __init__(self, outcome: FinalistOutcome, text: str, program: Program | None = None) -> None:
        """`program` is the one that failed, where several were run."""
        super().__init__(text)
        self.outcome = outcome
        self.program = program


class Verifier:
    """Chooses the best finalist by fresh evaluations, and tests it against the original and on the holdout.

    All that is known of a finalist counts in choosing it, but its test uses only runs that are made after it was
    chosen. So the luck that got it chosen cannot also get it confirmed.

    It begins after the search has ended, so the machine is quiet.
    """

    def __init__(
        self,
        evaluator: TimesPrograms,
        ranking: Ranking,
        *,
        has_holdout: bool,
        seed: int,
        min_gain: float = 0,
        target_score: float | None = None,
        allowance: Allowance | None = None,
        on_progress: Callable[[VerdictProgress], None] = lambda progress: None,
    ) -> None:
        self._allowance = allowance or Allowance()
        self._fresh = FreshRuns(evaluator, self._allowance, on_progress)
        self._min_gain = min_gain
        self._evaluator = evaluator
        self._ranking = ranking
        self._has_holdout = has_holdout
        self._rng = random.Random(seed)
        self._tests_left = statistics.TESTS
        self._runs_left = MOST_RUNS
        self._choosing_runs_left = MOST_CHOOSING_RUNS
        self._original_runs: list[Metrics] = []
        self._holdout = HoldoutCheck(self._score_on_holdout, ranking, target_score)
        self._is_speedup = False
        """Whether the score is a ratio of times that were measured in turns, and so is 1 for the original."""
        self._began = self._slowest_run = 0.0
        self._is_out_of_time = False
        self._confirmed: dict[str, Verdict] = {}
        """The verdict that each finalist would get, for those that lack only the last check."""
        self._fallen: dict[str, _FinalistError] = {}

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

    def estimate_seconds(self, leader: Program, noise: Noise) -> float:
        """Return how long the verdict would take to confirm this program, if its gain is clear."""
        test = self._make_test(leader, noise)
        counts = test.advance()
        assert isinstance(counts, tuple)
        new, old = test.count_fewest_runs(counts)
        held, choosing = STEADY_RUNS * self._has_holdout, 0 if test.is_steady else MOST_RUNS_EACH
        runs: list[FreshRun] = [(leader, "verdict")] * (new + held + choosing + 1)
        return self._fresh.estimate_seconds(runs + [(self._original, "verdict")] * (old + held), is_timed=test.is_timed)

    async def judge(self, finalists: Sequence[Program], noise: Noise) -> Verdict:
        """Return the verdict for the best finalist that passes.

        `finalists` are in the search's order, and `noise` holds the runs that it repeated.
        """
        self._noise = noise
        entries = [Finalist(each, is_slow=self._evaluator.seconds_of(each) > SLOW_SECONDS) for each in finalists]
        self._standings = Standings(self._ranking, entries.copy(), self._original, noise)
        self._is_speedup = speedup.ranks_by_speedup(self._ranking) and all(
            speedup.is_timing(each.metrics) for each in (self._original, *finalists)
        )
        self._began = time.monotonic()
        verdict = await self._find_winner()
        return replace(verdict, finalists=tuple(self._record(each, verdict) for each in entries))

    async def _find_winner(self) -> Verdict:
        """Choose a finalist and confirm it, until one passes or none is left."""
        standings = self._standings
        refusals: list[str] = []
        is_paid = True
        while contenders := self._list_contenders(confirmed_only=not is_paid):
            self._fresh.must_leave_room = bool(self._confirmed)
            reruns = self._list_reruns(contenders) if is_paid else []
            finalist = reruns[0] if reruns else standings.choose(contenders)
            program = finalist.program
            self._objective = self._find_objective(program)
            try:
                if reruns:
                    await self._run_to_choose(reruns)
                elif program.id not in self._confirmed:
                    await self._confirm(finalist, has_rivals=len(contenders) > 1)
                else:
                    if not finalist.is_checked:
                        await self._run([(program, "inspection")])
                    verdict = self._confirmed[program.id]
                    lines = [*refusals, *self._explain_choice(finalist), verdict.reason]
                    if self._is_speedup:
                        lines = [verdict.reason, *refusals]
                    return replace(verdict, reason="\n".join(lines))
            except _FinalistError as why:
                finalist = next((each for each in contenders if each.program is why.program), finalist)
                program = finalist.program
                if self._is_speedup:
                    refusals.append(f"{program.id} was {self._format(program.metrics)}, in the search, but {why}.")
                else:
                    refusals.append(f"{program.id}, at {self._format(program.metrics)} in the search, {why}.")
                standings.finalists.remove(finalist)
                self._confirmed.pop(program.id, None)
                self._fallen[program.id] = why
            except BudgetSpentError as why:
                if is_paid and self._confirmed:
                    is_paid = False
                    continue
                refusals.append(f"{program.id} could not be confirmed. {why} {OUT_OF_BUDGET}")
                return self.no_gain("\n".join(refusals))
        if not is_paid:
            refusals.append(f"The other finalists could not be confirmed. {OUT_OF_BUDGET}")
        elif self._is_out_of_time:
            refusals.append(OUT_OF_BUDGET)
        return self.no_gain("\n".join(refusals))

    def _record(self, finalist: Finalist, verdict: Verdict) -> FinalistRecord:
        """Return a finalist's record. If its test decided, its figures are those of the test, as in the result."""
        outcome, reason = self._find_outcome(finalist, verdict)
        objective, held = self._find_objective(finalist.program), finalist.holdout_runs
        is_tested = outcome in ("winner", "noise", "min_gain")
        new, old = finalist.test_runs if is_tested else (finalist.runs, self._original_runs)
        on_holdout = objective if all(objective.metric in run for run in held) else self._ranking
        return FinalistRecord(
            id=finalist.program.id,
            outcome=outcome,
            reason=reason,
            metric=objective.metric,
            search_score=finalist.program.metrics.get(objective.metric),
            fresh=compare_runs(objective, new, old, is_speedup=self._is_speedup),
            holdout=compare_runs(on_holdout, held, self._holdout.original_runs, is_speedup=self._is_speedup),
        )

    def _find_outcome(self, finalist: Finalist, verdict: Verdict) -> tuple[FinalistOutcome, str]:
        """Return what became of a finalist, with a sentence on why it did not win."""
        if why := self._fallen.get(finalist.program.id):
            return why.outcome, f"It {why}."
        if verdict.winner is finalist.program:
            return "winner", ""
        if verdict.winner and finalist.runs:
            return "outranked", "It was run again, and gave way to the winner."
        if verdict.winner:
            return "untested", "The winner was confirmed first, and this one showed no clear lead over it."
        if verdict.reason.endswith(OUT_OF_BUDGET):
            return "unfinished", "The budget ran out before it could be confirmed."
        if not self._may_reach_min_gain(finalist.program):
            return "min_gain", f"Its score falls short of a gain of {self._min_gain * 100:g}% (`min_gain`)."
        return "untested", "The verdict had used up its tests on other finalists."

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
        if objective.metric in self._noise.noisy or len(self._original_runs) < SAME_RUNS:
            return True
        return reaches_min_gain(objective, self._min_gain, program.metrics, self._original.metrics)

    def _list_reruns(self, contenders: Sequence[Finalist]) -> list[Finalist]:
        """Return the contenders to run now, to choose among them."""
        undecided = self._standings.list_undecided(contenders)[: 1 if self._is_timed(self._noise) else None]
        while undecided and not self._can_choose(undecided):
            undecided.pop()
        return undecided

    def _can_choose(self, reruns: Sequence[Finalist]) -> bool:
        """Tell whether these runs can go to choosing, and still leave enough to confirm the choice."""
        if self._is_speedup and time.monotonic() - self._began > _CHOOSING_SECONDS:
            return False
        count, program = len(reruns), reruns[0].program
        if self._choosing_runs_left < count or self._runs_left < count + _SHORTEST_TEST:
            return False
        seconds = count * self._evaluator.seconds_of(program) + self.estimate_seconds(program, self._noise)
        return self._allowance.can_spare(count + _SHORTEST_TEST) and seconds <= self._allowance.seconds_left()

    async def _run_to_choose(self, finalists: Sequence[Finalist]) -> None:
        self._choosing_runs_left -= len(finalists)
        self._runs_left -= len(finalists)
        first = finalists[0].program
        later = self._list_due_runs(self._make_test(first, self._noise), (min(statistics.LOOKS),) * 2)
        runs = await self._run([(each.program, "verdict") for each in finalists], [*later, (first, "inspection")])
        for finalist, evaluation in zip(finalists, runs, strict=True):
            self._standings.add_run(finalist, evaluation.metrics)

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
            raise _FinalistError("holdout", f"{flaw}: {scores}")
        if test := await self._test(finalist, has_rivals=has_rivals):
            self._confirmed[finalist.program.id] = self._build_verdict(test, held)

    async def _find_holdout_flaw(self, finalist: Finalist) -> str | None:
        """Return why the holdout rules the finalist out, if it does. A clear speedup needs only one run."""
        if self._is_speedup:
            if not finalist.holdout_runs:
                finalist.holdout_runs += await self._score_on_holdout([finalist.program])
            if speedup.is_clear_gain(finalist.holdout_runs, self._holdout.original_runs):
                return None
        return await self._holdout.find_flaw(finalist, self._original, self._objective)

    async def _score_on_holdout(self, programs: Sequence[Program]) -> list[Metrics]:
        return [each.metrics for each in await self._run([(program, "holdout") for program in programs])]

    def _build_verdict(self, test: SequentialTest, held: Sequence[Metrics]) -> Verdict:
        """Return the verdict that a finalist wins, from the runs of its test."""
        finalist, new, old = test.finalist, test.new, test.old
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
        runs = _describe_runs(test)
        if not (self._varies(new) or self._varies(old)):
            how = f"{size:.6g}, and the same over {runs}"
        elif test.is_steady:
            how = f"{size:.4g} (from {low:.4g} to {high:.4g}), over {runs}"
        else:
            how = f"{size:.4g} (95% interval {low:.4g} to {high:.4g}), over {runs}"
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

    async def _test(self, finalist: Finalist, *, has_rivals: bool) -> SequentialTest | None:
        """Run the finalist and the original until the test decides, and return the test if it passes.

        Returns `None` if the runs are the first to show noise, so that the choice must be made again.
        """
        test = self._make_test(finalist.program, self._noise)
        finalist.test_runs = test.new, test.old
        was_steady, is_counted = test.is_steady, False
        while isinstance(step := test.advance(), tuple):
            if not test.is_steady and not is_counted:
                if was_steady and has_rivals and self._can_choose([finalist]):
                    return None
                self._tests_left -= 1
                is_counted = True
                # With no budget for choosing, the test goes on unless these runs have cost it the lead.
                if was_steady and has_rivals and self._tests_left and not self._standings.leads(finalist):
                    return None
            if len(self._list_due_runs(test, step)) > self._runs_left:
                break
            await self._reach_look(test, finalist, step)
        new, old = mean_metrics(test.new) or finalist.metrics, mean_metrics(test.old) or self._original.metrics
        if step == "better" and self._ranking.beats(new, old):
            return test
        why = f"does not show a gain of {self._min_gain * 100:g}% (`min_gain`)" if self._min_gain else "could be noise"
        outcome: FinalistOutcome = "min_gain" if self._min_gain else "noise"
        if self._is_speedup:
            raise _FinalistError(
                outcome, f"was {self._format_runs(test.new or [new])}, in {len(test.new)} fresh runs, which {why}"
            )
        means = f"{self._format(new)} against the original's {self._format(old)}"
        raise _FinalistError(outcome, f"scored {means} over {_describe_runs(test)}, which {why}")

    async def _reach_look(self, test: SequentialTest, finalist: Finalist, counts: Counts) -> None:
        """Make the runs that a look lacks. A steady finalist's last check runs beside them.

        If the finalist is slow, that check may stand for one of them.
        """
        check: list[FreshRun] = [] if finalist.is_checked else [(finalist.program, "inspection")]
        is_brief = test.is_steady and (test.is_timed or not self._allowance.can_spare(sum(counts) + _SHORTEST_TEST))
        checks_now = bool(check) and test.is_steady and not is_brief
        saved = checks_now and finalist.is_slow
        # One pair at a time, so that no run is wasted if noise shows and the choice is made again.
        runs = self._list_due_runs(test, (counts[0] - saved, counts[1]))[: 2 if is_brief else None]
        later = self._list_due_runs(test, test.count_fewest_runs(counts))[len(runs) + saved :]
        self._runs_left -= len(runs)
        runs, later = (runs + check, later) if checks_now else (runs, later + check)
        for (program, context), evaluation in zip(runs, await self._run(runs, later), strict=True):
            if context == "inspection":
                finalist.is_checked = True
                test.is_check_scored = saved and evaluation.seconds > 0
                if test.is_check_scored:  # It may have run with no guard, so it can only show noise, and never a gain.
                    self._noise.add(program, evaluation.metrics)
            elif program is self._original:
                test.old.append(evaluation.metrics)
                self._original_runs.append(evaluation.metrics)
                self._noise.add(program, evaluation.metrics)
            else:
                test.new.append(evaluation.metrics)
                self._standings.add_run(finalist, evaluation.metrics)

    def _make_test(self, program: Program, noise: Noise) -> SequentialTest:
        return SequentialTest(
            finalist=program,
            original=self._original,
            objective=self._find_objective(program),
            noise=noise,
            min_gain=self._min_gain,
            seconds=(self._evaluator.seconds_of(program), self._evaluator.seconds_of(self._original)),
            is_timed=self._is_timed(noise),
        )

    def _list_due_runs(self, test: SequentialTest, counts: Counts) -> list[FreshRun]:
        """Return the runs that a test lacks. Each pair is in a random order, so that drift favours neither side."""
        sides = (test.finalist, len(test.new), counts[0]), (test.original, len(test.old), counts[1])
        pairs = ([program for program, has, needs in sides if has <= place < needs] for place in range(max(counts)))
        return [(program, "verdict") for pair in pairs for program in self._rng.sample(pair, len(pair))]

    def _is_timed(self, noise: Noise) -> bool:
        """Tell whether runs must take turns. A score that the original has repeated exactly is no measured time."""
        original = self._original
        varies = any(noise.measure_range(original, each) for each in self._ranking.objectives)
        return self._evaluator.may_be_timed and (varies or original.id not in noise.runs)

    async def _run(self, runs: Sequence[FreshRun], later: Sequence[FreshRun] = ()) -> list[Evaluation]:
        """Make runs for the verdict. A failure rules out the finalist that failed, or the one that is being tested.

        A last check is never refused for lack of time, since all that came before it would be lost.
        """
        is_last_check = all(context == "inspection" for _, context in runs)
        on_holdout = any(context == "holdout" for _, context in runs)
        is_timed = self._evaluator.may_be_timed if on_holdout else self._is_timed(self._noise)
        began, limit = time.monotonic(), max(_TIMING_SECONDS, _TIMING_RUNS * self._slowest_run)
        if self._is_speedup and not is_last_check and began - self._began > limit:
            raise _FinalistError("unfinished", f"was not confirmed within the verdict's time limit of {limit:.0f} s")
        if not is_last_check and not self._fresh.has_time_for([*runs, *later], is_timed=is_timed):
            self._is_out_of_time = True
            raise _FinalistError("unfinished", "could not be confirmed within `max_time`")
        done = await self._fresh.make(runs, is_timed=is_timed, later=later)
        self._slowest_run = max(self._slowest_run, (time.monotonic() - began) / max(1, len(done)))
        for (program, context), evaluation in zip(runs, done, strict=False):
            if evaluation.error:
                outcome, where = FAILURES[context]
                why = f"failed {where}: {last_line(evaluation.error).rstrip('.')}"
                if program is self._original:
                    raise _FinalistError("unfinished", f"could not be compared: the original {why}")
                raise _FinalistError(outcome, why, program)
        return done

    def _build_version(self, program: Program, runs: Sequence[Metrics], held: Sequence[Metrics]) -> Version:
        return Version(id=program.id, metrics=mean_metrics(runs) or program.metrics, holdout=mean_metrics(held) or None)

    def _losses(self, runs: Sequence[Metrics]) -> list[float]:
        return losses_of(self._objective, runs)

    def _find_objective(self, program: Program) -> Ranking:
        """Return the objective on which the search claims a gain for the program."""
        return self._ranking.find_deciding_objective(program.metrics, self._original.metrics)

    def _varies(self, runs: Sequence[Metrics]) -> bool:
        """Tell whether the runs differ on the objective that is being tested."""
        return statistics.varies(self._losses(runs))

    def _format_runs(self, runs: Sequence[Metrics]) -> str:
        return speedup.describe_speedup(speedup.summarize_timings(runs))

    def _format(self, metrics: Metrics) -> str:
        if self._is_speedup:
            return self._format_runs([metrics])
        return " and ".join(f"{metrics[each.metric]:.6g}" for each in self._ranking.over(metrics).objectives)


def _describe_runs(test: SequentialTest) -> str:
    new, old = format_count(len(test.new), "fresh run"), len(test.old)
    if test.is_check_scored:
        return f"{new} and its last check, against {old} of the original"
    return f"{new} of each" if len(test.new) == old else f"{new}, against {old} of the original"
