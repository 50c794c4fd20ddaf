"""Scores a program by running the user's script, whose `@main_entrypoint` returns the metrics.

A candidate may change its score only by its answer. `isolated.py` finds the guard that holds it to that.
"""

import asyncio
import math
from dataclasses import replace

from evolve.database.log import GUARD, HOLDOUT_GUARD
from evolve.program import PAID, Evaluation, Job, Program
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport, fail_as_cheat
from evolve.scorers.isolated import NO_WORKER, Guard, Isolation, have_same_metrics, read_job_record
from evolve.scorers.remarks import store_machine, write_remarks
from evolve.serialization import from_plain
from evolve.source.cheat_checks import describe_cheat
from evolve.source.import_lines import list_imports
from evolve.text import last_line

_BLOBS = {False: GUARD, True: HOLDOUT_GUARD}
"""Where each guard is stored, by whether it is the holdout's."""
_CHEAP_SHARE = 0.1
_CHEAP_BESIDE_A_MODEL = 1.0
"""Separation that takes this many seconds is nothing beside a model's reply."""
_SHORT_CALL_SECONDS = 2e-4
_NOT_INSPECTED = "What the winner's targets do was not looked at, since that run passed the `timeout`."


class ScriptScorer(Scorer):
    """The default scorer. Extend it to add metrics to those that the script returns."""

    runs_user_script = True
    _imports_candidates = True
    """Whether a job's own process imports the candidate, and so gains from having its libraries loaded."""

    @property
    def may_be_timed(self) -> bool:
        """Whether the scorer reads a clock around a call, or could not be watched for that."""
        return any(each.obstacle or each.list_details("clock") for each in self._guards.values())

    async def prepare(self, run_job: RunJob) -> None:
        """Take up the guards that an earlier part of the run found."""
        project, database = self.setup.project, self.setup.database
        assert project.sources.boundary
        self._boundary = project.sources.boundary
        self._isolation = Isolation(project, self._boundary, database.ranking)
        stored = {is_holdout: database.log.get(blob) for is_holdout, blob in _BLOBS.items()}
        self._guards = {is_holdout: from_plain(Guard, each) for is_holdout, each in stored.items() if each}
        if False in self._guards:
            write_remarks(project, database, self._guards[False].calls)
        self._surveying = asyncio.Lock()
        self._least_losses: dict[str, float] = {}
        self._original: Evaluation | None = None
        self._tolerated: dict[bool, frozenset[str]] = {}
        self._uninspected: set[str] = set()

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Run the script on the program under its guard, and return what its entry point returned."""
        job, program, targets = request.job, request.program, self.setup.project.targets
        if request.context == "sampling":
            return await run_job(replace(job, sample=targets))
        if job.holdout not in self._guards:
            async with self._surveying:
                first = None if job.holdout in self._guards else await self._survey(request, run_job)
            if first and not self.setup.project.sources.render(program):
                return first
        guard = self._guards[job.holdout]
        if not guard.keeps_solutions:
            job = replace(job, wants_solution=False)
        if self._imports_candidates:
            is_untimed = guard.keeps_solutions and not guard.obstacle  # An import in a function is part of its time.
            job = replace(job, imports=list_imports(program, nested=is_untimed))
        request = replace(request, job=job)
        if request.context == "inspection":
            return await self._check_finalist(request, guard, run_job)
        if guard.obstacle:
            return await self._score_in_one_process(request, run_job)
        if request.context == "search" and not self._is_cheap(guard):
            evaluation = await run_job(job)
            if not self._takes_the_lead(evaluation) and not self._may_be_kept(evaluation, request):
                return evaluation
        evaluation = await self._score_separated(job, program, guard, run_job)
        self._note_score(evaluation, job)
        return evaluation

    def report(self, winner: Program | None) -> ScorerReport:
        """Say which guard held, and which of the scorer's variables the winner newly reads."""
        if winner is None or False not in self._guards:
            return ScorerReport()
        sentences = [self._describe_guard(self._guards[False])]
        if (holdout := self._guards.get(True)) and holdout.obstacle != self._guards[False].obstacle:
            sentences.append(f"On the holdout it shared the scorer's process, because {holdout.obstacle}.")
        if names := sorted(self._boundary.list_used(winner) & self._boundary.problem_variables):
            listed = ", ".join(f"`{name.partition('::')[2]}`" for name in names)
            sentences.append(f"It reads {listed}, which the original does not. Check that this is part of the problem.")
        return ScorerReport(verdict=sentences, warnings=[_NOT_INSPECTED] if winner.id in self._uninspected else [])

    async def _survey(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Run the original, and find and store its guard. Return the original's evaluation."""
        project, database = self.setup.project, self.setup.database
        job = replace(request.job, files=project.snapshot.held if request.job.holdout else {})
        if project.sources.render(request.program):
            job = replace(job, audit=False)
        plain = await run_job(replace(job, watch=() if job.holdout else project.targets))
        if plain.status != "ok" or (plain.target_ran is False and not request.program.parents):
            self._guards[job.holdout] = Guard(obstacle="the original does not work")
            return replace(plain, solution="")
        earlier = self._guards.get(False) if job.holdout else None
        guard, evaluation = await self._isolation.survey(job, run_job, plain, earlier)
        self._guards[job.holdout] = guard
        database.store(database.log.put, _BLOBS[job.holdout], guard)
        self._note_score(evaluation, job)
        if not job.holdout:
            self._original = plain
            store_machine(database, plain)
            write_remarks(project, database, guard.calls)
        if not guard.keeps_solutions:
            if plain.solution:
                database.notify("No solution is kept, since the score appears to be a measured time.")
            evaluation = replace(evaluation, solution="", solution_problem="")
        return replace(evaluation, findings=plain.findings)

    def _is_cheap(self, guard: Guard) -> bool:
        """Tell whether every candidate is separated, and not only one that takes the lead."""
        started = self.setup.database.started
        is_paid = started is None or started.proposer in PAID
        allowed = max(_CHEAP_SHARE * guard.seconds, _CHEAP_BESIDE_A_MODEL if is_paid else 0)
        return not guard.is_exact or guard.overhead <= allowed

    def _list_losses(self, evaluation: Evaluation) -> dict[str, float]:
        ranking = self.setup.database.ranking
        scores = {name or ranking.metric: value for name, value in evaluation.metrics.items()}
        found = (each for each in ranking.objectives if each.metric in scores and evaluation.status == "ok")
        return {each.metric: each.loss(scores[each.metric]) for each in found}

    def _takes_the_lead(self, evaluation: Evaluation) -> bool:
        """Tell whether a score beats every guarded one so far on some objective, or has no objective to go by."""
        losses = self._list_losses(evaluation)
        if evaluation.status == "ok" and len(losses) < len(self.setup.database.ranking.objectives):
            return True
        return any(loss < self._least_losses.get(metric, math.inf) for metric, loss in losses.items())

    def _may_be_kept(self, evaluation: Evaluation, request: ScoreRequest) -> bool:
        """Tell whether an evaluation's solution may replace the run's, so that it needs the full guard."""
        losses, kept = self._list_losses(evaluation), request.kept_solution
        if not losses or not evaluation.solution:
            return False
        best = self._list_losses(Evaluation(metrics=kept.metrics)) if kept else {}
        return any(loss < best.get(metric, math.inf) for metric, loss in losses.items())

    def _note_score(self, evaluation: Evaluation, job: Job) -> None:
        is_own = not (job.holdout or evaluation.used_solution)
        for metric, loss in self._list_losses(evaluation).items() if is_own else ():
            if math.isfinite(loss):
                self._least_losses[metric] = min(loss, self._least_losses.get(metric, math.inf))

    async def _score_separated(self, job: Job, program: Program, guard: Guard, run_job: RunJob) -> Evaluation:
        """Score a program in its own process. If it newly gives infinity, make sure that this is only a mask."""
        plain_job, job = job, self._isolation.build_job(job, program, guard)
        evaluation = await run_job(job)
        if evaluation.timed_out:
            limit = f"more than {job.timeout - 3 * guard.overhead:g} s"
            return replace(evaluation, error=(evaluation.error or "").replace(f"more than {job.timeout:g} s", limit))
        seen = read_job_record(evaluation)
        sites = [fact[1] for fact in seen.facts if fact[0] == "infinity"] if seen else []
        if evaluation.status != "ok" or not seen:
            return evaluation
        if not sites:
            has_short_calls = seen.target_seconds < _SHORT_CALL_SECONDS * seen.calls
            is_timed = guard.is_timed and not guard.keeps_solutions
            if is_timed and has_short_calls and ("guarded",) not in seen.facts:
                return await self._time_in_one_process(plain_job, evaluation, guard, run_job)
            return evaluation
        assert job.separation
        finite = await run_job(replace(job, separation=replace(job.separation, replaces_infinity=True)))
        if finite.error or not (guard.is_timed or have_same_metrics(evaluation, finite, self._isolation.ranked)):
            error = (
                f"{sites[0]} gives infinity, where the original gives finite numbers, and a huge finite number in its "
                "place changes the score. Use infinity only to rule a choice out."
            )
            return replace(evaluation, error=error)
        return evaluation

    async def _time_in_one_process(self, job: Job, apart: Evaluation, guard: Guard, run_job: RunJob) -> Evaluation:
        """Take the times of a program that needed no guard from a plain run, if its other metrics are the same there.

        After crossing, the processor's caches are cold, which would add microseconds to each of its short calls.
        """
        plain = await run_job(replace(job, audit=True))
        return plain if plain.status == "ok" and have_same_metrics(apart, plain, guard.steady_metrics) else apart

    async def _score_in_one_process(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Score a program beside the scorer, and inspect it if it takes the lead or is given held-out data."""
        evaluation = await run_job(request.job)
        is_leader = request.context == "search" and self._takes_the_lead(evaluation)
        matters = is_leader or request.job.holdout or self._may_be_kept(evaluation, request)
        is_due = evaluation.status == "ok" and request.program.parents and matters
        if (
            is_due
            and self._guards[request.job.holdout].obstacle != NO_WORKER
            and (error := await self._inspect(request, run_job))
        ):
            return fail_as_cheat(evaluation, error)
        self._note_score(evaluation, request.job)
        return evaluation

    async def _inspect(self, request: ScoreRequest, run_job: RunJob) -> str | None:
        """Watch the targets' first calls, and return an error if they do something suspect that the original does not.

        Watching slows the script down, so neither its score nor its failure counts against the program.
        """
        project = self.setup.project
        if not self._boundary.has_python_targets:
            return None
        job = replace(request.job, inspect=project.targets, audit=False)
        evaluation = await run_job(job)
        if evaluation.timed_out:
            self._uninspected.add(request.program.id)
        if evaluation.findings and job.holdout not in self._tolerated:
            original = await run_job(replace(job, files=project.snapshot.held if job.holdout else {}))
            self._tolerated[job.holdout] = frozenset(original.findings)
        cheats = sorted(set(evaluation.findings) - self._tolerated.get(job.holdout, frozenset()))
        return describe_cheat(cheats[0]) if cheats else None

    async def _check_finalist(self, request: ScoreRequest, guard: Guard, run_job: RunJob) -> Evaluation:
        """Give a finalist its last check. One that was scored apart must also work as the patch will run."""
        passed = Evaluation(metrics=request.program.metrics)
        if guard.obstacle:
            return replace(passed, error=await self._inspect(request, run_job))
        plain = await run_job(request.job)
        if plain.error and not plain.timed_out:
            return replace(plain, error=f"{plain.error}\nIn a plain run it fails: {last_line(plain.error)}")
        if plain.error or guard.list_details("draws") or not guard.is_exact or not request.job.files:
            return passed
        passed = Evaluation(metrics=plain.metrics, seconds=plain.seconds)
        self._original = self._original or await run_job(replace(request.job, files={}))  # A resumed run has none.
        new, old = self._list_losses(plain), self._list_losses(self._original)
        if (
            new
            and len(new) == len(old) == len(self.setup.database.ranking.objectives)
            and [*new.values()] >= [*old.values()]
        ):
            again = await run_job(replace(request.job, seed=request.job.seed ^ 1))
            if have_same_metrics(plain, again, self._isolation.ranked):
                error = "In a plain run it scores no better than the original. It may change the scorer's data."
                return replace(passed, error=error)
        return passed

    def _describe_guard(self, guard: Guard) -> str:
        if not self._boundary.has_python_targets:
            return "The targets are not Python, so only the way that your script runs them keeps them from the scorer."
        if guard.obstacle:
            return f"It shared the scorer's process and was watched for known cheats, because {guard.obstacle}."
        sentence = "It ran in a process apart from the scorer"
        if live := sorted(guard.list_details("live")):
            sentence += f", which used the objects from {live[0].partition('.')[0]} there"
        if not guard.list_details("landlock"):
            return f"{sentence}. Python, and not the kernel, kept it from the scorer's files."
        return f"{sentence}."
