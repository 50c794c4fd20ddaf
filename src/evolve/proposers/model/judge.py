"""A model as judge: each rubric adds a metric."""

import re
from collections.abc import Mapping
from dataclasses import replace

from evolve.errors import DSPyError, RejectedError, SpentError
from evolve.events import JUDGE, Context
from evolve.model.reply import Reply, read
from evolve.program import TUNED, Evaluation, Program
from evolve.proposers.model.models import Models, Purpose
from evolve.proposers.model.prompt import shown_code
from evolve.source.project import Project

_TOP = 10
_NUMBER = r"(-?\d{1,4}(?:\.\d{1,6})?)(?:[*_ ]*(?:/|out of) *(\d{1,4}))?"
_STATED = re.compile(rf"\bscore\b[*_\"' ]*(?:is|of|[:=>])[*_\"':\s]{{0,20}}{_NUMBER}(?![\d-]|[.,]\d)", re.IGNORECASE)
_ALONE = re.compile(rf"[*_\s]*{_NUMBER}[*_.\s]*")


class ModelJudge:
    def __init__(self, models: Models, project: Project, rubrics: Mapping[str, str]) -> None:
        self.models = models
        self._project = project
        self._rubrics = rubrics

    async def judged(self, program: Program, evaluation: Evaluation, context: Context) -> Evaluation:
        """A program is judged once, except that the verdict needs fresh scores on an objective."""
        objectives, scores = {objective.metric for objective in self.models.database.ranking.objectives}, {}
        for name in self._rubrics:
            score = program.metrics.get(name)
            if context == "search" and program.applied_by == TUNED:  # Tuning costs no request.
                parent = self.models.database.get(program.parents[0])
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
        from evolve.dspy import rubric_messages

        messages = rubric_messages(rubric=self._rubrics[name], code=shown_code(self._project, program))
        models, purpose = self.models, Purpose(kind=JUDGE, program=program.id)
        for _ in range(2 if is_needed else 1):
            try:
                reply = await models.ask_first(messages, purpose)
                if (score := read_score(reply)) is not None:
                    return score
            except RejectedError:
                continue
            except (DSPyError, SpentError) as error:
                if is_needed:
                    raise
                models.database.notify(f'Programs go without a score for "{name}". {error}', warning=True)
                return None
        models.database.notify(f'The judge gave some programs no readable score for "{name}".', warning=True)
        return None


def read_score(reply: Reply) -> float | None:
    text = read(reply.text).bare.strip()
    alone = _ALONE.fullmatch(text.rpartition("\n")[2][-100:])
    found = [*_STATED.finditer(text), *([alone] if alone else [])]
    if reply.cut_off or not found or int(found[-1][2] or _TOP) != _TOP:
        return None
    score = float(found[-1][1])
    return score if 0 <= score <= _TOP else None
