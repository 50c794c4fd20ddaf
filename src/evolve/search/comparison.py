"""Compares two programs by running them in pairs. The verdict, `evolve eval` and `evolve design` all use this."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from evolve.events import Context
from evolve.program import Evaluation, Program
from evolve.ranking import Metrics, Ranking
from evolve.search import statistics

SAME_RUNS = 3
"""A scorer that gives each program one value this many times is taken to be deterministic."""


class ScoresPrograms(Protocol):
    """What a comparison needs of an `Evaluator`."""

    async def score(self, program: Program, context: Context) -> Evaluation:
        """Score a program once."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    """How much worse a program is, with the ends of the 95% interval."""

    metric: str
    size: float
    low: float
    high: float


class FailedRunError(Exception):
    """One of the two programs failed, so they cannot be compared."""

    def __init__(self, program: Program, evaluation: Evaluation) -> None:
        self.program = program
        self.evaluation = evaluation


class PairedComparison:
    """Runs a program and a reference in pairs. Each pair is in a random order, so that drift favours neither."""

    def __init__(
        self,
        evaluator: ScoresPrograms,
        context: Context,
        program: Program,
        reference: Program,
        rng: random.Random | None = None,
    ) -> None:
        self._evaluator, self._context = evaluator, context
        self.runs: list[Metrics] = []
        self.reference_runs: list[Metrics] = []
        self._programs = [(program, self.runs), (reference, self.reference_runs)]
        self._rng = rng or random.Random()

    async def run_pairs(self, count: int) -> None:
        """Run pairs until there are `count` of them. Raises `FailedRunError` if either program fails."""
        while len(self.runs) < count:
            for program, runs in self._rng.sample(self._programs, 2):
                evaluation = await self._evaluator.score(program, self._context)
                if evaluation.error:
                    raise FailedRunError(program, evaluation)
                runs.append(evaluation.metrics)

    async def loss(self, ranking: Ranking) -> Loss | None:
        """Return how much worse the program is, on the first objective where the two are shown to differ.

        Returns `None` if it is not shown to be worse. Raises `FailedRunError` if either program fails.
        """
        await self.run_pairs(SAME_RUNS)
        objectives = ranking.over(*self.runs, *self.reference_runs).objectives
        for objective in objectives:
            if await self._beats(objective, self.reference_runs, self.runs):
                better, worse = losses_of(objective, self.reference_runs), losses_of(objective, self.runs)
                size, low, high = statistics.estimate_gain(better, worse)
                return Loss(metric=objective.metric, size=size, low=low, high=high)
            if objective is not objectives[-1] and await self._beats(objective, self.runs, self.reference_runs):
                break
        return None

    async def _beats(self, objective: Ranking, one: Sequence[Metrics], other: Sequence[Metrics]) -> bool:
        """Run pairs until the test decides whether `one` is better than `other`.

        A steady difference takes the whole test too, since a coin can fall the same way three times.
        """
        for count in range(SAME_RUNS, max(statistics.LOOKS) + 1):
            await self.run_pairs(count)
            ours, theirs = losses_of(objective, one[:count]), losses_of(objective, other[:count])
            is_steady = not statistics.varies(ours) and not statistics.varies(theirs)
            if is_steady and not objective.beats(one[0], other[0]):
                return False
            if decision := statistics.decide(ours, theirs):
                return decision == "better"
        return False


def losses_of(objective: Ranking, runs: Sequence[Metrics]) -> list[float]:
    """Return each run's score on one objective, turned so that less is better."""
    return [objective.loss(run[objective.metric]) for run in runs if objective.metric in run]
