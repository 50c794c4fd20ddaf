"""Scores a whole program by the time of its command, and checks it by the command's output and by the tests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from evolve import errors
from evolve.database.summary import BASELINE
from evolve.errors import ExecutionError, SandboxError
from evolve.program import Evaluation, Job, Program
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.scorers.function.report import require_no_error
from evolve.scorers.function.sandboxed.messages import Baseline, ScoringRequest, Suite
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.workload.output import count_lines, find_difference
from evolve.scorers.workload.sandboxed.messages import PREFIX, PRINTED, Outputs, Profile, ProgramRun, WorkloadRequest
from evolve.serialization import from_plain, to_json
from evolve.text import format_count

TIMEOUTS_FOR_A_PROGRAM = 30
"""A profile, a run of the original's command or a whole test suite may take this many times `timeout`."""
_SLOWEST = 5
"""A changed program's command may take this many times as long as the original's, plus `timeout`."""
_LEAST_SECONDS = 1e-6
_Answer = TypeVar("_Answer", Profile, ProgramRun)


@dataclass(frozen=True, kw_only=True)
class WorkloadBaseline:
    """What is known of the original program."""

    seconds: float
    outputs: tuple[Outputs, ...] = ()
    """The output of each of its runs."""
    modules: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()


class WorkloadScorer(Scorer):
    """The scorer of the run that combines the gains in a program's functions. Its metric is `speedup`."""

    def __init__(self, spec: OptimizeSpec) -> None:
        self._scoring = replace(spec.scoring_request, targets=(), originals={})
        self._compares_output = bool(spec.optimize_request.workload)
        self.known_speedups: dict[str, float] = {}
        """The programs, by id, whose score in the search comes from the timing of their functions."""
        self.checked_before: list[str] = []
        """What has been checked of the winner's functions, for the report."""

    async def prepare(self, run_job: RunJob) -> None:
        """Run the original's command and tests, unless the run has done that before."""
        database = self.setup.database
        if stored := database.log.get(BASELINE):
            self._baseline = from_plain(WorkloadBaseline, stored)
        else:
            self._store(await self._build_baseline(run_job))

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Time the program in a fresh sandbox, and compare its output. The last check runs the whole suite."""
        if request.context == "search" and request.program.id in self.known_speedups:
            return Evaluation(metrics={"speedup": self.known_speedups[request.program.id]})
        try:
            if request.context == "inspection":
                await self._require_tests(request.job, run_job)
                return Evaluation(metrics={"speedup": 1})
            seconds = max(_LEAST_SECONDS, await self._time(request.job, run_job))
            before = self._baseline.seconds
            if request.context == "search":  # The machine's load may have changed since the baseline was timed.
                original = replace(request.job, files={})
                before = max(_LEAST_SECONDS, await self._time(original, run_job)) if request.job.files else seconds
        except SandboxError:
            raise
        except ExecutionError as error:
            return Evaluation(error=str(error), timed_out=isinstance(error, errors.TimeoutError))
        return Evaluation(metrics={"speedup": before / seconds, "seconds": seconds, "original_seconds": before})

    def report(self, winner: Program | None) -> ScorerReport:
        """Say what was checked of the combined patch."""
        if winner is None:
            return ScorerReport()
        checked, warnings, baseline = list(self.checked_before), [], self._baseline
        if self._compares_output:
            (lines, loose), files = count_lines(baseline.outputs), len(baseline.outputs[0].keys() - {PRINTED})
            written = f", and writes the same {format_count(files, 'file')}" if files else ""
            but = f", apart from times and other parts that vary in {format_count(loose, 'line')}" if loose else ""
            if lines > loose:
                checked.append(f"The workload prints what it did before{written}{but}.")
            else:
                warnings.append("The workload has no output that repeats, so only its exit code was checked.")
        if baseline.passing:
            tests = format_count(len(baseline.passing), "test")
            checked.append(f"The combined patch passes the {tests} that the original passes.")
        else:
            checked.append("No test was run, since none was found that passes.")
        return ScorerReport(checked=checked, warnings=warnings)

    async def _build_baseline(self, run_job: RunJob) -> WorkloadBaseline:
        notify, scoring = self.setup.database.notify, self._scoring
        job = Job(timeout=TIMEOUTS_FOR_A_PROGRAM * scoring.timeout)
        tests = ProgramRun(seconds=0)
        if scoring.has_tests:
            notify("Running the whole test suite on the original.")
            tests = await _ask(run_job, job, WorkloadRequest(action="list_tests", scoring=scoring), ProgramRun)
        if not scoring.workload:
            return WorkloadBaseline(seconds=tests.seconds, passing=tests.passing)
        notify(f"Timing the original {'workload' if self._compares_output else 'benchmarks'}.")
        first = await self._run_command(job, run_job, None)
        second = await self._run_command(job, run_job, first.modules)
        outputs = (first.outputs, second.outputs) if self._compares_output else ()
        return WorkloadBaseline(seconds=second.seconds, outputs=outputs, modules=first.modules, passing=tests.passing)

    def _store(self, baseline: WorkloadBaseline) -> None:
        database, self._baseline = self.setup.database, baseline
        database.store(database.log.put, BASELINE, baseline)

    async def _time(self, job: Job, run_job: RunJob) -> float:
        """Return the program's seconds. Raises `ExecutionError` if it fails, or if its output is not the original's."""
        baseline = self._baseline
        if not self._scoring.workload:
            job = replace(job, timeout=TIMEOUTS_FOR_A_PROGRAM * job.timeout)
            request = WorkloadRequest(action="list_tests", scoring=self._scoring)
            return (await _ask(run_job, job, request, ProgramRun)).seconds
        job = replace(job, timeout=job.timeout + _SLOWEST * baseline.seconds)
        done = await self._run_command(job, run_job, baseline.modules)
        if self._compares_output and find_difference(done.outputs, baseline.outputs):
            # The original's output may have moved on as well, as a date does.
            again = await self._run_command(replace(job, files={}), run_job, baseline.modules) if job.files else done
            self._store(baseline := replace(baseline, outputs=(*baseline.outputs, again.outputs)))
            if why := find_difference(done.outputs, baseline.outputs):
                raise ExecutionError(f"The workload's output has changed. {why}")
        return done.seconds

    async def _run_command(self, job: Job, run_job: RunJob, modules: tuple[str, ...] | None) -> ProgramRun:
        request = WorkloadRequest(action="run", scoring=self._scoring, modules=modules)
        return await _ask(run_job, job, request, ProgramRun)

    async def _require_tests(self, job: Job, run_job: RunJob) -> None:
        if passing := self._baseline.passing:
            scoring = replace(self._scoring, baseline=Baseline(suite=Suite(passing=passing)))
            job = replace(job, timeout=TIMEOUTS_FOR_A_PROGRAM * job.timeout)
            await _ask(run_job, job, WorkloadRequest(action="require_tests", scoring=scoring), ProgramRun)


async def fetch_profile(run_job: RunJob, scoring: ScoringRequest, files: Mapping[str, bytes] = {}) -> Profile:
    """Profile the command or the tests, with these files in place of the project's.

    Raises `ExecutionError` if that fails or takes too long.
    """
    job = Job(files=files, timeout=TIMEOUTS_FOR_A_PROGRAM * scoring.timeout)
    return await _ask(run_job, job, WorkloadRequest(action="profile", scoring=replace(scoring, originals={})), Profile)


async def _ask(run_job: RunJob, job: Job, request: WorkloadRequest, kind: type[_Answer]) -> _Answer:
    """Run a request in the sandbox, and return its answer. Raises `ExecutionError` if the job fails."""
    evaluation = await run_job(replace(job, request=PREFIX + to_json(request), holdout=False, audit=False))
    if evaluation.timed_out:
        raise errors.TimeoutError(
            f"The tests or the workload took more than {job.timeout:g} s.\n"
            "Raise `timeout`, or give a smaller --workload or fewer --tests."
        )
    require_no_error(evaluation)
    try:
        return from_plain(kind, json.loads(evaluation.answer), strict=True)
    except (ValueError, TypeError, KeyError) as error:
        raise ExecutionError(f"The sandbox's answer cannot be read ({error}).") from error
