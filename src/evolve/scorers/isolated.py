"""Decides how a script's scorer is guarded from its candidates, and builds the jobs that separate the two.

The original decides. It runs once as a plain script and once separated, in a survey that records what it does. If both
give the same result, candidates are separated too, and may do only what the original did.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from evolve.executor.worker.separation.calls import FACT, CallSummary, collect_calls
from evolve.program import Evaluation, Fact, Job, Program, Separation
from evolve.ranking import Ranking
from evolve.scorers.base import RunJob
from evolve.serialization import from_plain
from evolve.source.boundary import Boundary
from evolve.source.project import Project
from evolve.text import last_line

_SECONDS_TO_START, _SECONDS_PER_CALL, _SECONDS_PER_BYTE = 0.006, 1e-4, 2e-8
"""What separation is taken to cost. An estimate, unlike a measurement, makes the same choice in every run."""
_SURVEY_TIMEOUTS = 3
_ROUNDING = 1e-9
_SLOW_START_SECONDS = 0.1
NO_WORKER = "the executor does not run Evolve's worker"


@dataclass(frozen=True, kw_only=True)
class Guard:
    """How the scorer is kept from a candidate, as the original's runs decided. It is stored with the run."""

    obstacle: str = ""
    """Why the two must share a process, if they must."""
    facts: tuple[Fact, ...] = ()
    """What the original did. `executor/worker/separation/facts.py` lists the kinds."""
    shares_files: bool = False
    """Whether the original and the scorer pass files to each other, so that they must work in one folder."""
    is_timed: bool = False
    """Whether the score is a measured time."""
    steady_metrics: tuple[str, ...] = ()
    """The metrics of a timed scorer that are no times."""
    keeps_solutions: bool = False
    """Whether a solution decides its score, which it does not if the score is a time."""
    is_exact: bool = False
    """Whether the original scores the same in one process, so that such scores can be ranked with the others."""
    seconds: float = 0.0
    """What the original takes in one process."""
    overhead: float = 0.0
    """The seconds that separation is estimated to add."""
    load_seconds: float = 0.0
    distinct_calls: int = 0
    """These two are as in `Separation`."""
    start_seconds: float = 0.0
    """What the script takes to reach its entry point. It is 0 if the script uses a target before that."""
    calls: tuple[CallSummary, ...] = ()
    """What the original was called with. The holdout's guard has none."""

    def list_details(self, kind: str) -> set[str]:
        """Return the last word of each fact of a kind."""
        return {fact[-1] for fact in self.facts if fact[0] == kind}


@dataclass(frozen=True)
class JobRecord:
    """What a separated job reports, beside its score."""

    facts: tuple[Fact, ...]
    calls: int
    bytes: int
    distinct_calls: int
    load_seconds: float
    target_seconds: float
    start_seconds: float


def read_job_record(evaluation: Evaluation) -> JobRecord | None:
    """Return what a separated job observed, or `None` if it ended without saying."""
    try:
        return from_plain(JobRecord, json.loads(evaluation.answer), strict=True)
    except (ValueError, TypeError, KeyError):
        return None


def have_same_metrics(one: Evaluation, other: Evaluation, names: Iterable[str]) -> bool:
    """Tell whether two evaluations agree on these metrics, within rounding."""
    pairs = ((one.metrics.get(name), other.metrics.get(name)) for name in names)
    return all(
        first == second or (first is not None and second is not None and _is_close(first, second))
        for first, second in pairs
    )


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING) or (first != first and second != second)


class Isolation:
    """Surveys one project's original, and separates its candidates from its scorer."""

    def __init__(self, project: Project, boundary: Boundary, ranking: Ranking) -> None:
        self._project = project
        self._boundary = boundary
        self._original = project.sources.original("")
        self.ranked = ["", *(objective.metric for objective in ranking.objectives)]
        """The metrics that rank programs. A bare number has the empty name until it is recorded."""

    async def survey(
        self, job: Job, run_job: RunJob, plain: Evaluation, earlier: Guard | None = None
    ) -> tuple[Guard, Evaluation]:
        """Find the strongest guard under which the original works, and return it with the original's score under it.

        Args:
            job: The original's job.
            run_job: Runs a job in the sandbox.
            plain: What the job gave in one process.
            earlier: For the holdout's survey, the search's guard. What that withholds stays withheld.
        """
        if obstacle := self._boundary.obstacle or (earlier.obstacle if earlier else ""):
            return await self._share_the_process(obstacle, plain, job, run_job)
        inherited = tuple(fact for fact in earlier.facts if fact[0] == "scorer-reads") if earlier else ()
        for shares_files in (False, True):
            guard = Guard(shares_files=shares_files, seconds=plain.seconds)
            surveyed = await run_job(self.build_job(job, self._original, guard, is_survey=True))
            if (seen := read_job_record(surveyed)) is None and surveyed.status == "ok":
                return await self._share_the_process(NO_WORKER, plain, job, run_job)
            if seen:
                overhead = _SECONDS_TO_START + seen.calls * _SECONDS_PER_CALL + seen.bytes * _SECONDS_PER_BYTE
                facts = (*(fact for fact in seen.facts if fact[0] != FACT), *inherited)
                calls = () if job.holdout else collect_calls(seen.facts)
                guard = replace(guard, facts=facts, overhead=overhead, calls=calls, start_seconds=seen.start_seconds)
                guard = replace(guard, distinct_calls=seen.distinct_calls, load_seconds=seen.load_seconds)
            if not (obstacle := await self._find_obstacle(guard, plain, surveyed, job, run_job)):
                return await self._complete(guard, plain, surveyed, job, run_job)
            if not self._may_need_shared_files(guard, surveyed):
                break
        return await self._share_the_process(obstacle, plain, job, run_job)

    def build_job(self, job: Job, program: Program, guard: Guard, *, is_survey: bool = False) -> Job:
        """Return the job that scores a program in a process apart from the scorer's."""
        boundary = self._boundary
        view = boundary.build_view(program, None if is_survey else guard.list_details("class"))
        separation = Separation(
            scorer_files=boundary.scorer_files,
            candidate_files=view.files,
            definitions=view.definitions,
            variables=view.variables,
            changing_variables=tuple(sorted(boundary.changing_variables)),
            returned_variables=tuple(sorted(boundary.returned_variables)),
            data_classes=tuple(sorted(boundary.data_classes)),
            withheld_files=tuple(sorted(self._list_withheld_files(guard, is_survey=is_survey))),
            shares_files=guard.shares_files,
            facts=guard.facts,
            is_survey=is_survey,
            load_seconds=guard.load_seconds,
            distinct_calls=guard.distinct_calls,
            resets_state=is_survey or guard.is_timed,
            # A copy of a process is slower at first, which must not become part of a score.
            reuses_start=guard.keeps_solutions and guard.start_seconds > _SLOW_START_SECONDS and not is_survey,
        )
        timeout = _SURVEY_TIMEOUTS * job.timeout if is_survey else job.timeout + 3 * guard.overhead
        return replace(job, separation=separation, timeout=timeout, audit=False, watch=())

    async def _share_the_process(
        self, obstacle: str, plain: Evaluation, job: Job, run_job: RunJob
    ) -> tuple[Guard, Evaluation]:
        """Return the guard of an original that cannot be separated. If one solution gets two scores, they are times."""
        again = await run_job(job) if plain.solution else plain
        is_timed = again.solution == plain.solution and not have_same_metrics(plain, again, self.ranked)
        return Guard(obstacle=obstacle, seconds=plain.seconds, keeps_solutions=not is_timed), plain

    async def _find_obstacle(
        self, guard: Guard, plain: Evaluation, surveyed: Evaluation, job: Job, run_job: RunJob
    ) -> str:
        """Return why the survey shows that the original does not work separated, or nothing if it does."""
        if reasons := guard.list_details("unsupported"):
            return min(reasons)
        if surveyed.timed_out:
            return "the original is too slow in a separate process"
        if surveyed.error:
            return f"the original fails in a separate process ({last_line(surveyed.error).rstrip('.')})"
        if not guard.list_details("called"):
            return "the scorer does not call the targets as Python functions"
        if not guard.shares_files and guard.list_details("writes") & guard.list_details("scorer-reads"):
            return "the scorer reads a file that the original writes"
        differing = [name for name in plain.metrics if not have_same_metrics(plain, surveyed, [name])]
        if not set(differing) & set(self.ranked) or guard.list_details("draws") or guard.list_details("clock"):
            return ""
        again = await run_job(job)
        is_steady = again.status == "ok" and have_same_metrics(plain, again, self.ranked)
        return "the original scores differently in a separate process" if is_steady else ""

    async def _complete(
        self, guard: Guard, plain: Evaluation, surveyed: Evaluation, job: Job, run_job: RunJob
    ) -> tuple[Guard, Evaluation]:
        """Return the guard of a survey that worked, and the original's score under that guard."""
        guard = replace(guard, keeps_solutions=True)
        if have_same_metrics(plain, surveyed, self.ranked):
            problem = surveyed.solution_problem
            return replace(guard, is_exact=True), replace(plain, solution=surveyed.solution, solution_problem=problem)
        if guard.list_details("clock"):
            steady = tuple(name for name in plain.metrics if have_same_metrics(plain, surveyed, [name]))
            is_chance = await self._differs_by_chance(guard, plain, surveyed, job, run_job)
            guard = replace(guard, is_timed=True, steady_metrics=steady, keeps_solutions=is_chance)
            if not guard.list_details("draws"):
                return guard, plain
        elif not guard.list_details("draws"):
            return guard, replace(surveyed, target_ran=True)
        evaluation = await run_job(self.build_job(job, self._original, guard))
        if evaluation.error:
            cause = last_line(evaluation.error).rstrip(".")
            return await self._share_the_process(
                f"the original fails in a separate process ({cause})", plain, job, run_job
            )
        return guard, replace(evaluation, target_ran=True)

    async def _differs_by_chance(
        self, guard: Guard, plain: Evaluation, surveyed: Evaluation, job: Job, run_job: RunJob
    ) -> bool:
        """Tell whether a scorer that reads the clock gave two scores only because the original draws random numbers.

        The survey is run again with its seed. If its solution was a call's result, the scorer gets that result again,
        since the original may ignore the seed. Only a score that is no time then comes out the same.
        """
        if not surveyed.solution or surveyed.solution == plain.solution:
            return False
        job = self.build_job(job, self._original, guard, is_survey=True)
        assert job.separation
        replayed = "" if plain.solution else surveyed.solution
        again = await run_job(replace(job, separation=replace(job.separation, replayed_result=replayed)))
        return again.status == "ok" and have_same_metrics(surveyed, again, self.ranked)

    def _may_need_shared_files(self, guard: Guard, surveyed: Evaluation) -> bool:
        """Tell whether a failed survey is worth repeating with both processes in one folder."""
        is_refused = guard.list_details("unsupported") or surveyed.timed_out or not guard.list_details("called")
        return not is_refused and bool(surveyed.error or guard.list_details("writes") or guard.list_details("reads"))

    def _list_withheld_files(self, guard: Guard, *, is_survey: bool) -> set[str]:
        """Return the data files that the scorer opens or names and the original targets do not, and the holdout's."""
        snapshot, command = self._project.snapshot, self._project.command
        if is_survey:
            return set() if guard.shares_files else set(snapshot.held)
        folders = (PurePosixPath(command.cwd), PurePosixPath(self._project.scorer_file or command.script).parent)
        named = {str(folder / text) for text in self._boundary.scorer_literals for folder in folders}
        used = guard.list_details("scorer-reads") | (named & {*snapshot.hashes, *snapshot.linked})
        shared = {name for name in used if self._boundary.is_shared_file(name)}
        code = {*self._boundary.paths, *self._project.sources.files}
        own = guard.list_details("reads") | guard.list_details("writes")
        return ((used - shared - code) | set(snapshot.held)) - own
