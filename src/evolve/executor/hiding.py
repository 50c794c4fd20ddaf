"""Takes the holdout's code, and what `hide` names, out of evaluations before they are stored and can reach a prompt."""

from dataclasses import replace

from evolve.executor.base import Executor
from evolve.program import Evaluation, Job
from evolve.source.hide import QuoteFilter


class HidingExecutor(Executor):
    """Runs jobs on another executor, which its owner starts and stops, and filters their text."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.project, self.settings = executor.project, executor.settings
        self._filter = QuoteFilter(executor.project)

    async def run(self, job: Job) -> Evaluation:
        """Score one job. Its error, output and notes quote no hidden line."""
        evaluation = await self._executor.run(job)
        if not self.project.hide and (job.holdout or (job.is_original and evaluation.error)):
            return evaluation  # Only the user reads these, who needs the whole traceback.
        return replace(
            evaluation,
            error=evaluation.error and self._filter(evaluation.error),
            output=self._filter(evaluation.output),
            notes={name: self._filter(text) for name, text in evaluation.notes.items()},
        )
