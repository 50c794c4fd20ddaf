import asyncio
import random

from evolve.program import Evaluation, Program
from evolve.ranking import Ranking
from evolve.search.comparison import PairedComparison


class Dice:
    """Scores each program by the function that its id names."""

    def __init__(self, **sides):
        self._sides = sides

    async def score(self, program, context):
        metrics = self._sides[program.id]()
        return Evaluation(metrics=metrics if isinstance(metrics, dict) else {"fitness": metrics})


def loss(new, old, ranking=None):
    comparison = PairedComparison(Dice(new=new, old=old), "verdict", Program(id="new"), Program(id="old"))
    return asyncio.run(comparison.loss(ranking or Ranking()))


def test_noise_is_no_loss_and_a_loss_under_noise_is():
    new, old = random.Random(1), random.Random(2)
    assert not any(loss(lambda: new.gauss(0, 1), lambda: old.gauss(0, 1)) for _ in range(50))
    assert all(loss(lambda: new.gauss(-4, 1), lambda: old.gauss(0, 1)) for _ in range(10))


def test_a_coin_that_falls_one_way_three_times_is_no_loss():
    new, old = iter([0, 0, 0] + [1, 0] * 10), iter([1, 1, 1] + [0, 1] * 10)
    assert not loss(lambda: next(new), lambda: next(old))


def test_rounding_is_no_loss_but_a_small_steady_one_is():
    assert not loss(lambda: 0.3, lambda: 0.1 + 0.2)
    assert loss(lambda: 0.3, lambda: 0.300001)


def test_a_later_objective_counts_only_where_the_earlier_are_level():
    ranking = Ranking(then=(Ranking(metric="calls", direction="minimize"),))
    assert loss(lambda: {"fitness": 1, "calls": 9}, lambda: {"fitness": 1, "calls": 2}, ranking).metric == "calls"
    assert not loss(lambda: {"fitness": 2, "calls": 9}, lambda: {"fitness": 1, "calls": 2}, ranking)
