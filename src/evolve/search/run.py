"""One search of one project under one budget: the original, the loop, then the verdict."""

import asyncio
import math
import random
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evolve.database import ProgramDatabase, SamplingStrategy
from evolve.database.lease import Lease
from evolve.database.log import read_question_usage
from evolve.database.overview import OverviewBuilder
from evolve.database.programs import apply_evaluation
from evolve.database.summary import Summary, store_project
from evolve.database.verdict_record import VERDICT_RECORD, VerdictRecord
from evolve.events import Evaluated, Event, Proposed, RunEnded, RunStarted, Steered
from evolve.executor import Executor
from evolve.executor.hiding import HidingExecutor
from evolve.program import PAID, Evaluation, KeptSolution, Program
from evolve.proposers import Proposal, Proposer
from evolve.result import Result, RunStatus
from evolve.scorers.base import Scorer, ScorerReport
from evolve.search.budget import Budget
from evolve.search.cancellation import cancel
from evolve.search.candidates import Candidates
from evolve.search.checkpoints import Checkpoints
from evolve.search.evaluator import Evaluator, Slots, require_working_original
from evolve.search.fresh_runs import Allowance
from evolve.search.loop import Loop
from evolve.search.population import Population
from evolve.search.solutions import SOLUTION_FILE, Solutions
from evolve.search.status import StatusWriter
from evolve.search.tuning import Tuning
from evolve.search.verdict import OUT_OF_BUDGET, Verdict, Verifier
from evolve.source.patch import render_patch

if TYPE_CHECKING:
    from evolve.proposers.llm.router import ModelRouter

HEARTBEAT_SECONDS = 1
_CHECKS_PER_HEARTBEAT = 5
_GRACE_SECONDS = 2
_SAMPLING_SECONDS = 10
_NO_VERDICT = "The run ended before its verdict."


@dataclass(kw_only=True)
class Run:
    """One search: it scores the original, runs the loop, and gives the verdict.

    It goes on from whatever its database holds, so a new run and a resumed one are the same.
    """

    started: RunStarted
    strategy: SamplingStrategy
    proposer: Proposer
    scorer: Scorer
    executor: Executor
    database: ProgramDatabase
    overview_builder: OverviewBuilder
    """It must already follow the database's events."""
    lease: Lease
    budget: Budget
    steps_at_once: int
    proposals_at_once: int
    timeout: float
    patch_file: Path
    commands: Sequence[str] = ()
    starters: Sequence[Proposal] = ()
    earlier_solutions: Sequence[tuple[KeptSolution, str]] = ()
    """The solutions of earlier runs with the same scoring, each with its text."""
    models: "ModelRouter | None" = None
    """The scorer may ask these."""
    mask: Callable[[str], str] = str
    """Hides the run's secrets in a text that is to be stored."""
    min_gain: float = 0.0
    keeps_the_original: bool = True
    tunes: bool = False
    slots: Slots | None = None
    """The evaluation slots, if it shares them with other runs."""
    keeps_pause_and_stop: bool = False
    """Whether a pause or stop that it read before this start still stands."""
    on_heartbeat: list[Callable[[], None]] = field(default_factory=list)
    notices: list[tuple[str, bool]] = field(default_factory=list)
    """What to tell the user once the run has started, each with whether it is a warning."""

    def __post_init__(self) -> None:
        seed, ranking = self.started.seed, self.started.ranking
        self.slots = self.slots or Slots(self.executor.settings.workers)
        self.database.ranking = ranking
        self.strategy.rng = random.Random(f"{seed} {self.database.tally.counts.proposed}")
        self.database.before_writing = self.lease.renew_if_due
        self.winner: Program | None = None
        self._earlier = self.database.result, self.database.tally.evaluations
        self._project = self.executor.project
        self._original = self._project.sources.original(f"{self.database.run}.0")
        self._population = Population(self.strategy, ranking, keeps_the_original=self.keeps_the_original)
        self.solutions = Solutions(self.database, self.patch_file.with_name(SOLUTION_FILE))
        self.evaluator = Evaluator(
            self.scorer,
            HidingExecutor(self.executor) if self._project.hide or self._project.hidden else self.executor,
            self.database,
            seed=seed,
            timeout=self.timeout,
            commands=self.commands,
            models=self.models,
            slots=self.slots,
            solutions=self.solutions,
            mask=self.mask,
        )
        self.verifier = Verifier(
            self.evaluator,
            ranking,
            has_holdout=self.scores_holdout,
            seed=seed,
            min_gain=self.min_gain,
            target_score=self.budget.limits.target_score,
            allowance=Allowance(
                can_pay=self.budget.allows_verdict_run,
                can_spare=self.budget.cap.can_spare,
                seconds_left=self.budget.seconds_left_in_all,
            ),
            on_progress=partial(setattr, self.database, "verdict_progress"),
        )
        self.candidates = Candidates(
            project=self._project,
            population=self._population,
            proposer=self.proposer,
            evaluator=self.evaluator,
            database=self.database,
            budget=self.budget,
            solutions=self.solutions,
        )
        self.budget.max_time = None if self.started.part_of else self.budget.limits.seconds
        self.budget.cap.is_noisy = lambda: bool(self.candidates.repeats.noise.noisy)
        self._loop = Loop(
            candidates=self.candidates,
            proposer=self.proposer,
            database=self.database,
            budget=self.budget,
            seed=seed,
            proposals_at_once=self.proposals_at_once,
            evaluator=self.evaluator,
            tuning=Tuning(self.candidates, self.database, self.budget, seed, self.executor.settings.workers)
            if self.tunes
            else None,
        )
        self._checkpoints = Checkpoints(self.candidates, self.strategy, self.proposer, self.database, self.budget)
        self._interrupted = asyncio.Event()
        self._effect_is_unproven = False
        self._original_seconds = 0.0
        self._status_writer = StatusWriter(
            self.started,
            self.database,
            self.overview_builder,
            self._population,
            self.budget,
            self.executor,
            self.lease.owner,
        )

    @property
    def scores_holdout(self) -> bool:
        """Whether the run scores the original and the finalists on held-out data."""
        return bool(self._project.holdout)

    @property
    def summary(self) -> Summary:
        """The run's latest summary."""
        return self._status_writer.latest or Summary(started=self.started, result=self.so_far())

    def interrupt(self) -> None:
        """End the search now and go to the verdict. Call it from the run's own event loop."""
        self.database.notify("Stopping, and checking the best so far. Interrupt again to leave at once.")
        self._status_writer.ending = self._status_writer.ending or "stopping"
        self._interrupted.set()

    def leaders(self) -> list[Program]:
        """Return the population's programs, best first."""
        return self._population.leaders()

    def so_far(self) -> Result:
        """Return the result as it stands. Its `best` is only the search's claim."""
        return replace(self._status_writer.so_far(self._original), solution=self.solutions.report())

    def progress(self) -> float:
        """Return the share of the search that is done, from 0 to 1."""
        return self.database.tally.progress(self.started.limits)

    def spent(self) -> dict[str, tuple[float, float]]:
        """Return the amount used and the limit of each budget that is set, by the setting's name."""
        return self.database.tally.spent(self.started.limits)

    async def run(self) -> Result:
        """Carry out the run, and return its result. An error that ended it early is left in `budget.error`."""
        self._begin()
        heartbeat, verdict = asyncio.create_task(self._heartbeat()), None
        try:
            async with AsyncExitStack() as parts:
                await self._until_interrupted(asyncio.create_task(self._start_and_search(parts)))
                self._checkpoints.save_last()
                if self._original.status == "ok":
                    self._status_writer.ending = "confirming"  # The next heartbeat stores it.
                    verdict = await self.give_verdict()
        except Exception as error:
            self.budget.fail(error)
        finally:
            await cancel(heartbeat)
        return self._end(verdict)

    async def _start_and_search(self, parts: AsyncExitStack) -> None:
        """Start the executor and the proposer, score the original, and search. `parts` stay open for the verdict."""
        await parts.enter_async_context(self.executor)
        await parts.enter_async_context(self.evaluator)
        async with AsyncExitStack() as proposing:
            proposes = self.budget.limits.iterations != 0 or self.database.unread_replies()
            warming = asyncio.create_task(
                proposing.enter_async_context(self.proposer) if proposes else asyncio.sleep(0)
            )
            try:
                await self.evaluator.prepare()
                first = await self._score_original()
                await warming
                self._original_seconds = first.seconds
            finally:
                await cancel(warming)
            if proposes and self.proposer.wants_samples and self.scorer.runs_user_script and not first.cost_usd:
                seconds = min(_SAMPLING_SECONDS + 10 * first.seconds, (self.budget.seconds_left() or math.inf) / 3)
                self.proposer.study(await self.evaluator.sample(self._original, max(1, seconds)))
            await self.search()
            if self.budget.taken != self.budget.limits.iterations or self.database.failure:
                self.budget.is_over()

    async def search(self) -> None:
        """Run the loop until the budget ends it. Time is taken by the run's own clock, which stops in a pause."""
        # A reply that was paid for is always scored. A free candidate that hangs is not waited for.
        left = None if self.started.proposer in PAID else self.budget.seconds_left()
        seconds = math.inf if left is None else left + _GRACE_SECONDS + 2 * self._original_seconds
        search, end = (
            asyncio.create_task(self._loop.search(self.steps_at_once)),
            self.database.tally.seconds() + seconds,
        )
        try:
            while not search.done() and self.database.tally.seconds() < end:
                await asyncio.wait([search], timeout=0.2)
        finally:
            await cancel(search)

    async def _until_interrupted(self, search: asyncio.Task[None]) -> None:
        """Wait for the search, or cancel it when the run is interrupted."""
        interrupted = asyncio.create_task(self._interrupted.wait())
        try:
            await asyncio.wait([search, interrupted], return_when=asyncio.FIRST_COMPLETED)
            if not search.done():
                self.budget.stop_reason = (
                    "error" if self.budget.error else "stopped" if self.budget.steering.stops else "interrupted"
                )
            elif isinstance(error := search.exception(), Exception):
                self.budget.fail(error)
        finally:
            await cancel(search)
            await cancel(interrupted)

    async def _score_original(self) -> Evaluation:
        """Score the original unless that was done before, require it to work, and rebuild the population."""
        earlier = [
            event.evaluation for event in self.database.evaluations(self._original.id) if event.context == "search"
        ]
        if earlier and earlier[-1].error is None:
            evaluation, self.evaluator.tolerated = earlier[-1], frozenset(earlier[-1].findings)
        else:
            evaluation = await self.evaluator.score(self._original, "search")
        require_working_original(evaluation, self._project, self.timeout)
        if held := await self.verifier.admit(apply_evaluation(self._original, evaluation)):
            require_working_original(held, self._project, self.timeout, holdout=True)
        if self.database.failure:
            raise self.database.failure
        self._checkpoints.restore()
        self._loop.resume()
        self._original = self.candidates.original
        self._effect_is_unproven = evaluation.target_ran is None and not earlier
        self._loop.start_from(self.starters)
        self.budget.estimate_ending = self._estimate_ending
        self._publish()
        return evaluation

    def _estimate_ending(self) -> float:
        """Return the seconds that scoring one more candidate like the leader, and then the verdict, would take."""
        leader = self._population.standings[0]
        return self.evaluator.seconds_of(leader) + self.verifier.estimate_seconds(leader, self.candidates.repeats.noise)

    async def give_verdict(self) -> Verdict:
        """Test the search's best programs against the original, with fresh evaluations."""
        if earlier := self._find_earlier_verdict():
            return earlier
        counts, finalists = self.database.tally.counts, self._population.finalists(self.candidates.original)
        unearned = self.candidates.repeats.excluded | self.candidates.repeats.borrowed
        finalists = [each for each in finalists if each.id not in unearned]
        if self._effect_is_unproven and counts.ok > 1:
            self.database.notify(
                "No change moved any metric. Check that the entry point uses the targets.", warning=True
            )
        if not counts.proposed and self.budget.stop_reason == "time":
            return self.verifier.no_gain(
                "No candidate was tried before the time was up. Raise `max_time`, and add `--resume`."
            )
        if not finalists:
            return self.verifier.no_gain(
                "No candidate beat the original." if counts.proposed else "No candidate was tried."
            )
        self.database.notify("Measuring the original and the best again.")
        self.budget.begin_verdict()
        return await self.verifier.judge(finalists, self.candidates.repeats.noise)

    def _find_earlier_verdict(self) -> Verdict | None:
        """Return the verdict from before a resume, if nothing has been scored since.

        Testing the same finalists again would give luck another chance.
        """
        ended, evaluations = self._earlier
        if ended is None or evaluations != self.database.tally.evaluations:
            return None
        if ended.verdict == _NO_VERDICT or ended.verdict.endswith(OUT_OF_BUDGET):
            return None
        return Verdict(
            reason=ended.verdict,
            baseline=ended.baseline,
            best=ended.best,
            winner=self.database.get(ended.best.id) if ended.improved else None,
            gain=ended.gain,
            warnings=tuple(ended.warnings),
            is_new=False,
        )

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Steered):
            self._publish()
        if isinstance(event, Evaluated) and event.evaluation.metrics not in ({}, self._original.metrics):
            self._effect_is_unproven = False

    def _begin(self) -> None:
        """Store the project and the start of the run, and show the notices that were waiting."""
        if self.database.started is None:
            store_project(self.database.log, self._project)
        self._count_questions()
        self.solutions.restore()
        for kept, text in self.earlier_solutions:
            self.solutions.adopt(kept, text)
        self._publish()
        self.database.record(self.started)
        if self.database.get(self._original.id) is None:
            self.database.record(Proposed(program=self._original))
        self.database.subscribe(self._on_event)
        for text, warning in self.notices:
            self.database.notify(text, warning=warning)
        self.budget.steering.begin(keeps_pause_and_stop=self.keeps_pause_and_stop)

    def _end(self, verdict: Verdict | None) -> Result:
        """Write the winner's patch, record the end of the run, and return its result."""
        for watcher in self.on_heartbeat:
            watcher()
        self.winner = verdict.winner if verdict else None
        patch_file, warnings = None, list(verdict.warnings if verdict else ())
        if self.winner:
            patch_file = self._write_patch(self.winner)
            warnings += self.proposer.review_winner(self._original, self.winner)
            self._population.front.prefer(self.winner)
        report = self.scorer.report(self.winner) if verdict else ScorerReport()
        if verdict and report.verdict and report.verdict[0] not in verdict.reason:  # A resumed run may have them.
            verdict = replace(verdict, reason=" ".join([verdict.reason, *report.verdict]))
        self._store_verdict(verdict, report)
        for warning in (*warnings, *report.warnings):
            self.database.notify(warning, warning=True)
        if self.database.failure:
            self.budget.fail(self.database.failure)
        result = replace(
            self._add_verdict(self._build_result(), verdict), checked=list(report.checked), patch=patch_file
        )
        if self.started.settings.get("objectives") and not result.front:  # There is only one.
            result = replace(result, front=[result.best])
        self._status_writer.publish(result, self.progress(), self.spent())
        self.database.record(RunEnded(result=result))
        return result

    def _store_verdict(self, verdict: Verdict | None, report: ScorerReport) -> None:
        """Store what the verdict measured and decided, for the page."""
        if verdict and verdict.is_new:
            guard = tuple(report.verdict) if verdict.winner else ()
            record = VerdictRecord(verdict=verdict.reason, finalists=verdict.finalists, guard=guard)
            self.database.store(self.database.log.put, VERDICT_RECORD, record)

    def _build_result(self) -> Result:
        """Return the result so far, with how the search ended and the files of its Pareto front."""
        reason, error = self.budget.stop_reason or "iterations", self.budget.error
        status: RunStatus = "failed" if reason == "error" else "interrupted" if reason == "interrupted" else "completed"
        result = replace(
            self.so_far(),
            status=status,
            stop_reason=reason,
            error=self.mask(str(error) or repr(error)) if error else None,
        )
        front = zip(result.front, self._population.front.programs(), strict=True)
        texts = self._project.sources.texts
        return replace(result, front=[replace(version, files=texts(program)) for version, program in front])

    def _add_verdict(self, result: Result, verdict: Verdict | None) -> Result:
        """Return the result with the verdict's figures in place of the search's."""
        if verdict is None:
            return replace(result, best=result.baseline, verdict=_NO_VERDICT)
        return replace(
            result,
            improved=verdict.winner is not None,
            baseline=verdict.baseline,
            best=replace(verdict.best, files=self._project.sources.texts(verdict.winner) if verdict.winner else {}),
            verdict=verdict.reason,
            gain=verdict.gain,
            advice=result.advice if self.scorer.runs_user_script else "",
        )

    def _write_patch(self, winner: Program) -> str | None:
        """Write the winner's patch and return its path, or warn and return `None`."""
        try:
            self.patch_file.parent.mkdir(parents=True, exist_ok=True)
            draft = self.patch_file.with_suffix(".draft")  # A full disk must not leave half a patch.
            draft.write_bytes(render_patch(self._project.sources, winner))
            draft.replace(self.patch_file)
        except OSError as error:
            self.database.notify(
                f"The patch could not be written to {self.patch_file}: {error.strerror}.", warning=True
            )
            return None
        return str(self.patch_file)

    def _publish(self) -> None:
        self._status_writer.publish(self.so_far(), self.progress(), self.spent())

    def _count_questions(self) -> None:
        """Add what questions from other processes have cost to the run's charges."""
        if asked := self.database.store(read_question_usage, self.database.log):
            self.database.tally.charges.questions = asked

    async def _heartbeat(self) -> None:
        """Read what other processes have posted, and keep the summary fresh. Writing it renews the lease too."""
        while True:
            for _ in range(_CHECKS_PER_HEARTBEAT):
                await asyncio.sleep(HEARTBEAT_SECONDS / _CHECKS_PER_HEARTBEAT)
                self.budget.steering.look()
                self._count_questions()
                if self.budget.steering.stops > 1:
                    self._interrupted.set()
            for watcher in self.on_heartbeat:
                watcher()
            self._publish()
            self._checkpoints.save_if_due()
