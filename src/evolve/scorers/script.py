"""Scores a program by running the user's script, whose `@main_entrypoint` returns the metrics."""

from dataclasses import replace

from evolve.program import RETURNS_NAN, Evaluation, Program
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.source.cheat_checks import describe_cheat

_NOT_INSPECTED = "What the winner's targets return was not looked at, since that run passed the `timeout`."
_NEW_NAN = "The winner returns NaN in places, and the original does not."


class ScriptScorer(Scorer):
    """The default scorer. Extend it to add metrics to those that the script returns."""

    runs_user_script = True
    _inspection_warnings: tuple[str, ...] = ()
    """Those of the latest finalist, which is the winner if there is one."""

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Run the script on the program, and return what its entry point returned."""
        job, targets = request.job, self.setup.project.targets
        if request.context == "inspection":
            return await self._inspect(request, run_job)
        if request.context == "sampling":
            job = replace(job, sample=targets)
        elif request.context == "search" and not request.program.parents:
            job = replace(job, watch=targets)
        return await run_job(job)

    def report(self, winner: Program | None) -> ScorerReport:
        """Warn of anything odd that the winner's targets return."""
        return ScorerReport(warnings=self._inspection_warnings if winner else ())

    async def _inspect(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Fail a finalist whose targets return odd values where the original's do not.

        Inspection slows the script down, so neither its score nor its own failure counts against the finalist.
        """
        job = replace(request.job, inspect=self.setup.project.targets)
        evaluation = await run_job(job)
        findings = set() if evaluation.timed_out else set(evaluation.findings)
        if findings:
            findings -= set((await run_job(replace(job, files={}))).findings)
        if evaluation.timed_out:
            self._inspection_warnings = (_NOT_INSPECTED,)
        else:
            self._inspection_warnings = (_NEW_NAN,) if RETURNS_NAN in findings else ()
        cheats = sorted(findings - {RETURNS_NAN})
        error = describe_cheat(cheats[0]) if cheats else None
        return replace(evaluation, metrics=request.program.metrics, timed_out=False, error=error)
