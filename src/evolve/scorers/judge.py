"""Has a model judge programs. Each rubric adds a metric."""

from collections.abc import Mapping
from dataclasses import replace

from evolve.errors import BudgetSpentError, DSPyError, RejectedError
from evolve.events import JUDGE, Context
from evolve.program import TUNED, Evaluation, Program
from evolve.proposers.llm.reply import parse_score
from evolve.proposers.llm.router import Purpose
from evolve.proposers.model.editable import format_editable_code
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport


class JudgedScorer(Scorer):
    """Adds a model's score for each rubric to the metrics of another scorer."""

    def __init__(self, scorer: Scorer, rubrics: Mapping[str, str]) -> None:
        self._scorer = scorer
        self._rubrics = rubrics
        self.runs_user_script = scorer.runs_user_script

    @property
    def may_be_timed(self) -> bool:
        """Whether the other scorer's score may be a time."""
        return self._scorer.may_be_timed

    async def prepare(self, run_job: RunJob) -> None:
        """Prepare the other scorer."""
        self._scorer.setup = self.setup
        await self._scorer.prepare(run_job)

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Score the program with the other scorer and, if it passes, have the model judge it."""
        evaluation = await self._scorer.score(request, run_job)
        if evaluation.status != "ok" or request.context == "sampling":
            return evaluation
        return await self._add_scores(request.program, evaluation, request.context)

    def report(self, winner: Program | None) -> ScorerReport:
        """Return the other scorer's report."""
        return self._scorer.report(winner)

    async def _add_scores(self, program: Program, evaluation: Evaluation, context: Context) -> Evaluation:
        """Add each rubric's score. A program is judged once, except that the verdict judges an objective afresh."""
        objectives, scores = {objective.metric for objective in self.setup.database.ranking.objectives}, {}
        for name in self._rubrics:
            score = program.metrics.get(name)
            if context == "search" and program.applied_by == TUNED:  # Tuning costs no request.
                parent = self.setup.database.get(program.parents[0])
                score = parent.metrics.get(name) if parent else None
            elif context == "search" or (context == "verdict" and name in objectives):
                score = await self._judge(program, name, is_needed=name in objectives)
            if score is not None:
                scores[name] = score
            elif name in objectives:
                return replace(evaluation, error=f'The judge gave no readable score for "{name}".')
        metrics = {name: value for name, value in evaluation.metrics.items() if name not in self._rubrics}
        return replace(evaluation, metrics={**metrics, **scores})

    async def _judge(self, program: Program, name: str, *, is_needed: bool) -> float | None:
        """Ask the model for one rubric's score, and return `None` if it gives no readable one.

        If the score `is_needed` for the ranking, the model is asked twice, and a provider's error is raised.
        """
        from evolve.proposers.llm.signatures import format_rubric_messages

        messages = format_rubric_messages(
            rubric=self._rubrics[name], code=format_editable_code(self.setup.project, program)
        )
        assert self.setup.ask
        purpose = Purpose(kind=JUDGE, program=program.id)
        for _ in range(2 if is_needed else 1):
            try:
                reply = await self.setup.ask(messages, purpose)
                if (score := parse_score(reply)) is not None:
                    return score
            except RejectedError:
                continue
            except (DSPyError, BudgetSpentError) as error:
                if is_needed:
                    raise
                self.setup.database.notify(f'Programs go without a score for "{name}". {error}', warning=True)
                return None
        self.setup.database.notify(f'The judge gave some programs no readable score for "{name}".', warning=True)
        return None
