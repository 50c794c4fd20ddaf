"""Scores a program with the evaluator of another tool's task."""

import json
import re
from dataclasses import replace
from functools import partial

from evolve.database.log import TASK_OUTCOME
from evolve.program import Evaluation, Job, Program
from evolve.scorers.base import RunJob, ScoreRequest, ScorerReport
from evolve.scorers.script import ScriptScorer
from evolve.scorers.task_folder.sandboxed.task import OUTCOME_NOTE
from evolve.scorers.task_folder.sandboxed.tracebacks import hide_source
from evolve.source.holdout_filter import RestrictedProject

_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")
_MISSING_PROGRAM = re.compile(r"No such file or directory: '([\w+-]+)'|([\w+-]+): (?:command )?not found")
_TOOLS = ("openevolve", "shinka", "skydiscover")
_FROM_NOTHING = "It shared the evaluator's process and was watched for known cheats, because there was no original."


class TaskFolderScorer(ScriptScorer):
    """Runs the generated script, which calls the task's evaluator, under the same guards as any script."""

    async def prepare(self, run_job: RunJob) -> None:
        """Take up how the original fared in an earlier part of the run."""
        await super().prepare(run_job)
        self._outcome = self.setup.database.log.get(TASK_OUTCOME)

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Score a program, and keep the evaluator's source and private metrics out of what is stored."""
        project = self._get_project()
        if name := self._find_private_name(request.program):
            return Evaluation(error=f"The code uses {name}, which is hidden from a candidate. Do without it.")
        evaluation = await super().score(request, partial(self._run_evaluator, run_job))
        if evaluation.error and not request.program.parents:
            return replace(evaluation, error=evaluation.error + _suggest_remedy(evaluation))
        output = "" if project.prints_private_data else hide_source(evaluation.output, project.readable)
        error = evaluation.error and hide_source(evaluation.error, project.readable)
        return replace(evaluation, output=output, error=error)

    def report(self, winner: Program | None) -> ScorerReport:
        """Say which guard held."""
        if winner and not self.setup.project.sources.original("").code.strip():
            return ScorerReport(verdict=[_FROM_NOTHING])
        return super().report(winner)

    async def _run_evaluator(self, run_job: RunJob, job: Job) -> Evaluation:
        """Run a job, and tell it how the original fared, so that its score can be compared with that one."""
        evaluation = await run_job(replace(job, request=json.dumps(self._outcome)))
        notes, database = dict(evaluation.notes), self.setup.database
        if (outcome := notes.pop(OUTCOME_NOTE, None)) and not (self._outcome or job.files or job.separation):
            self._outcome = json.loads(outcome)
            database.store(database.log.put, TASK_OUTCOME, self._outcome)
        return replace(evaluation, notes=notes)

    def _get_project(self) -> RestrictedProject:
        assert isinstance(self.setup.project, RestrictedProject)
        return self.setup.project

    def _find_private_name(self, program: Program) -> str | None:
        """Return something that a candidate newly imports from a hidden file, even if it is only a constant."""
        project = self._get_project()
        assert project.sources.boundary
        list_used = project.sources.boundary.list_used
        used = list_used(program) - list_used(project.sources.original("")) if program.parents else ()
        hidden = (name.partition("::") for name in sorted(used) if name.partition("::")[0] not in project.readable)
        return next((f"`{name}` of {path}" for path, _, name in hidden), None)


def _suggest_remedy(failure: Evaluation) -> str:
    """Return a line on the package or program that the original lacks, or nothing."""
    text = f"{failure.error}\n{failure.output}"
    if missing := _MISSING_MODULE.search(text):
        package = missing[1].partition(".")[0]
        if package in _TOOLS:
            return f"\nEvolve has no stand-in for {missing[1]}. Add that tool's package to `extra_packages`."
        return (
            f"\nAdd the package that has {package} to `extra_packages`. "
            "If it is a file outside the task's folder, set `mount_dir` to a folder that holds both."
        )
    if (missing := _MISSING_PROGRAM.search(text)) and "`read_paths`" not in text:
        return f"\nIf {missing[1] or missing[2]} is a program, install it and put it on the PATH."
    return ""
