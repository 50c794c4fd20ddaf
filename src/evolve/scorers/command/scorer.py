"""Scores a program by the `command` setting. The generated script runs it, so it is guarded as any script is."""

import asyncio
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from evolve.database.log import COMMAND_PROFILE, COMMAND_REPORT, COMMAND_TESTS
from evolve.errors import InvalidConfigError
from evolve.program import PAID, Evaluation, Job, Program
from evolve.result import NOTHING_CHECKED
from evolve.scorers.base import RunJob, ScoreRequest, ScorerReport
from evolve.scorers.command.cheat_checks import find_command_cheat, find_printed_metric
from evolve.scorers.command.command_line import list_python_calls
from evolve.scorers.command.project_tests import PassingTests, find_passing_tests, run_tests
from evolve.scorers.command.sandboxed.messages import REPORT_NOTE, WALL_TIME, CommandRequest, Report
from evolve.scorers.isolated import Guard, read_job_record
from evolve.scorers.script import ScriptScorer
from evolve.serialization import from_plain, to_json
from evolve.source.project import GENERATED_SCRIPT, HotFunction

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".rs", ".go", ".java", ".zig", ".pyx", ".f90")
_PROFILE_TIMEOUTS = 3
_MISSING_PROGRAM = re.compile(
    r"(?:sh: (?:line )?(?:\d+: )?|make(?:\[\d+\])?: )([\w+.-]+): (?:(?:command )?not found|No such file)"
)
_MISSING_MODULE = re.compile(r"No module named '?(\w+)")
_MISSING_HEADER = re.compile(r"fatal error: '?([\w/.+-]+?)'?(?:: No such file| file not found)")
_OWN_FRAME = re.compile(rf'  File "{re.escape(GENERATED_SCRIPT)}".*\n(?:    .*\n)*')
_OWN_SCORE = (
    "{}, so a candidate could print any score.\nCompute and print it in the benchmark, or narrow `targets` to "
    "functions, as in lib.py::solve, or to a block between EVOLVE-BLOCK-START and EVOLVE-BLOCK-END comments."
)


class CommandScorer(ScriptScorer):
    """Reads metrics from a command's output. Without `checks`, the project's tests check each candidate."""

    _imports_candidates = False

    def __init__(self, *, has_checks: bool, judged: frozenset[str] = frozenset()) -> None:
        """`judged` names the metrics that a judge adds, which the command need not give."""
        self._has_checks = has_checks
        self._judged = judged

    @property
    def may_be_timed(self) -> bool:
        """Whether the ranking is by `wall_time`, or the command may read a clock."""
        return WALL_TIME in self._ranked or super().may_be_timed

    async def prepare(self, run_job: RunJob) -> None:
        """Take up what an earlier part of the run learned about the original."""
        await super().prepare(run_job)
        log, ranking = self.setup.database.log, self.setup.database.ranking
        self._ranked = tuple(each.metric for each in ranking.objectives if each.metric not in self._judged)
        if printed := find_printed_metric(self.setup.project.sources, set(self._ranked) - {WALL_TIME}):
            raise InvalidConfigError(_OWN_SCORE.format(printed))
        self._report = from_plain(Report, stored) if (stored := log.get(COMMAND_REPORT)) else None
        self._tests = from_plain(PassingTests, stored) if (stored := log.get(COMMAND_TESTS)) else None
        self.setup.project.profile[:] = [from_plain(HotFunction, each) for each in log.get(COMMAND_PROFILE) or ()]
        self._studying = asyncio.Lock()

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Check a candidate, and run the command on it."""
        sources, run_command = self.setup.project.sources, partial(self._run_command, request, run_job)
        async with self._studying:
            if self._tests is None:
                original = replace(request, program=sources.original(request.program.id))
                first = await self._study_original(replace(original, job=replace(request.job, files={})), run_job)
                if first.status != "ok" or first.target_ran is False or not request.job.files:
                    return first
        assert self._report and self._tests
        if request.job.files and request.context == "search":
            if cheat := find_command_cheat(sources, request.program, self._report):
                return Evaluation(error=cheat)
            if failure := await run_tests(self._tests, request.job, run_job):
                return failure
        return await super().score(request, run_command)

    def report(self, winner: Program | None) -> ScorerReport:
        """Add what checked correctness, or that nothing did."""
        report = super().report(winner)
        if self._has_checks or self._tests is None:
            return report
        if tests := self._tests.describe():
            return replace(report, checked=[f"Each candidate had to pass {tests}, as the original does."])
        return replace(report, checked=[self._describe_missing_tests(self._tests)])

    async def _study_original(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Score the original. If it works, make sure that the targets count, and find its tests and its profile."""
        project, database = self.setup.project, self.setup.database
        run_command = partial(self._run_command, request, run_job)
        first = await super().score(request, run_command)
        if first.error:
            return replace(first, error=first.error + _suggest_remedy(first.error))
        if first.target_ran is False:
            return first
        if WALL_TIME in self._ranked:  # The first run was cold, and watched.
            first = replace(await super().score(request, run_command), target_ran=first.target_ran)
        await self._require_a_build(request.job, run_command)
        tests = PassingTests()
        if not self._has_checks:
            tests = await find_passing_tests(project, request.job.timeout, run_job)
            if names := tests.describe():
                database.notify(f"Each candidate must pass {names}, as the original does.")
            else:
                database.notify(self._describe_missing_tests(tests))
        if database.started and database.started.proposer in PAID and list_python_calls(project.shell_command):
            job = Job(timeout=_PROFILE_TIMEOUTS * request.job.timeout, request=to_json(CommandRequest(step="profile")))
            rows = json.loads((await run_job(job)).answer or "[]")
            project.profile[:] = [from_plain(HotFunction, each) for each in rows]
            database.store(database.log.put, COMMAND_PROFILE, rows)
        self._tests = tests
        database.store(database.log.put, COMMAND_TESTS, tests)
        return first

    async def _require_a_build(self, job: Job, run_command: RunJob) -> None:
        """Raise `InvalidConfigError` if the command still works when its compiled targets do not compile."""
        project = self.setup.project
        paths = [path for path in project.sources.files if PurePosixPath(path).suffix.lower() in _COMPILED]
        broken = replace(job, files=dict.fromkeys(paths, b"} This does not compile.\n"), audit=False)
        if paths and (await run_command(broken)).status == "ok":
            raise InvalidConfigError(
                f"`{project.shell_command}` does not compile {', '.join(paths)}, so no change could move the score.\n"
                'Put the build into the command, as in: --command "make && ./bench"'
            )

    async def _run_command(self, request: ScoreRequest, run_job: RunJob, job: Job) -> Evaluation:
        """Run a job of the generated script. The first that works is the original's, and fixes how metrics are read."""
        database, targets = self.setup.database, tuple(self.setup.project.sources.files)
        # A survey that saw the clock would take any score that varies for a time. Later jobs still leave crossing out.
        hides_clock = bool(job.separation and job.separation.is_survey and WALL_TIME not in self._ranked)
        if job.separation and not job.separation.is_survey:
            job = replace(job, separation=replace(job.separation, facts=(*job.separation.facts, ("clock", "wall"))))
        compares_time = WALL_TIME in self._ranked or request.context == "verdict"
        asked = CommandRequest(
            ranked=self._ranked,
            report=self._report,
            hides_clock=hides_clock,
            targets=targets,
            rebuilds_targets=compares_time,
        )
        job = replace(job, request=to_json(asked))
        evaluation = await run_job(job)
        evaluation = replace(evaluation, error=evaluation.error and _OWN_FRAME.sub("", evaluation.error))
        notes = dict(evaluation.notes)
        if (report := notes.pop(REPORT_NOTE, None)) is None:
            self._require_benchmarks_metrics(job, evaluation)
            return evaluation
        if self._report is None:
            self._report = from_plain(Report, json.loads(report))
            database.store(database.log.put, COMMAND_REPORT, self._report)
        seconds = evaluation.metrics[WALL_TIME]
        if job.separation and self._report.is_in_process:
            seen = read_job_record(evaluation)
            seconds += seen.load_seconds if seen else 0.0  # The candidate imports its files off the scorer's clock.
        elif job.separation and not job.separation.is_survey and compares_time:
            plain = await run_job(replace(job, separation=None))  # Another process's crossing cannot be left out.
            if plain.status != "ok":
                return plain
            seconds = plain.metrics[WALL_TIME]
        return replace(evaluation, notes=notes, metrics={**evaluation.metrics, WALL_TIME: seconds})

    def _require_benchmarks_metrics(self, job: Job, evaluation: Evaluation) -> None:
        """Raise `InvalidConfigError` if the survey shows that a ranked metric is printed by a target."""
        is_survey = job.separation and job.separation.is_survey and job.separation.shares_files
        for name in self._ranked if is_survey and self._report and self._report.source != "file" else ():
            if f'gave no value for "{name}"' in (evaluation.error or ""):
                raise InvalidConfigError(_OWN_SCORE.format(f'A target prints "{name}"'))

    def _describe_missing_tests(self, tests: PassingTests) -> str:
        return f"{NOTHING_CHECKED}, since {tests.why_none}. Unless the command does, add tests or `checks`."

    def _describe_guard(self, guard: Guard) -> str:
        if self._boundary.has_python_targets:
            return super()._describe_guard(guard)
        return "The targets are not Python, so they ran inside the command, and were checked for known cheats."


def _suggest_remedy(error: str) -> str:
    """Return a line on what the original's command lacks, unless the executor has already added one."""
    if "`read_paths`" in error or "`extra_packages`" in error:
        return ""
    if found := _MISSING_PROGRAM.search(error):
        return f"\nThe sandbox has no {found[1]}. Install it, or name one that is installed."
    if found := _MISSING_MODULE.search(error):
        return f"\nInstall the package that has {found[1]} beside Evolve, or name it in `extra_packages`."
    if found := _MISSING_HEADER.search(error):
        return f"\nInstall the library that has {found[1]}, or add its folder to `read_paths`."
    return ""
