"""Whether one program scores worse than another, beyond noise."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.events import Context
from evolve.program import Evaluation, Program
from evolve.ranking import Metrics, Ranking
from evolve.search import statistics as evidence
from evolve.search.evaluator import Evaluator
from evolve.search.verdict import SAME_RUNS

_ROUNDING = 1e-12


@dataclass(frozen=True, kw_only=True)
class Loss:
    """How much worse a program is, with the ends of the 95% interval."""

    metric: str
    size: float
    low: float
    high: float


class FailedRunError(Exception):
    def __init__(self, program: Program, evaluation: Evaluation) -> None:
        self.program = program
        self.evaluation = evaluation


class PairedComparison:
    """Runs both programs in pairs, each pair in a random order, until the evidence decides."""

    def __init__(self, evaluator: Evaluator, context: Context, program: Program, reference: Program) -> None:
        self._evaluator, self._context = evaluator, context
        self.runs: list[Metrics] = []
        self.reference_runs: list[Metrics] = []
        self._sides = [(program, self.runs), (reference, self.reference_runs)]
        self._rng = random.Random()

    async def loss(self, ranking: Ranking) -> Loss | None:
        """On the first objective where the two are shown to differ. Raises `FailedRunError`."""
        await self._run_pairs(SAME_RUNS)
        objectives = ranking.over(*self.runs, *self.reference_runs).objectives
        for objective in objectives:
            if await self._beats(objective, self.reference_runs, self.runs):
                size, low, high = evidence.gain(_losses(objective, self.reference_runs), _losses(objective, self.runs))
                return Loss(metric=objective.metric, size=size, low=low, high=high)
            if objective is not objectives[-1] and await self._beats(objective, self.runs, self.reference_runs):
                break
        return None

    async def _beats(self, objective: Ranking, one: Sequence[Metrics], other: Sequence[Metrics]) -> bool:
        """A steady difference takes the whole test too, since a coin can fall one way three times."""
        for count in range(SAME_RUNS, max(evidence.LOOKS) + 1):
            await self._run_pairs(count)
            ours, theirs = _losses(objective, one[:count]), _losses(objective, other[:count])
            is_level = math.isclose(statistics.fmean(ours), statistics.fmean(theirs), rel_tol=_ROUNDING)
            if len(set(ours)) == len(set(theirs)) == 1 and (is_level or ours[0] > theirs[0]):
                return False
            if decision := evidence.decide(ours, theirs):
                return decision == "better"
        return False

    async def _run_pairs(self, count: int) -> None:
        while len(self.runs) < count:
            for program, runs in self._rng.sample(self._sides, 2):
                evaluation = await self._evaluator.score(program, self._context)
                if evaluation.error:
                    raise FailedRunError(program, evaluation)
                runs.append(evaluation.metrics)


def _losses(objective: Ranking, runs: Sequence[Metrics]) -> list[float]:
    return [objective.loss(run[objective.metric]) for run in runs if objective.metric in run]
