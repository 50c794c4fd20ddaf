import functools
import math
import operator
import random

import pytest
from simulated import Noisy, simulate

from evolve.database import RandomSamplingStrategy
from evolve.program import Program
from evolve.ranking import Ranking, merge_ties
from evolve.search.pareto import ParetoFront
from evolve.search.population import Population
from evolve.search.statistics import decide

TWO = Ranking(then=(Ranking(metric="calls", direction="minimize"),))


def add_up(values):
    return functools.reduce(operator.add, values)


def programs(*scores):
    return [
        Program(id=str(number), status="ok", metrics={"fitness": fitness, "calls": calls})
        for number, (fitness, calls) in enumerate(scores)
    ]


@pytest.mark.parametrize(
    "low, high",
    [(0.3, 0.1 + 0.2), (0, 0.1 + 0.2 - 0.3), (add_up([0.1] * 1000) - 100, 0.0), (1e-33, 3e-32), (1e20, 1e20 + 2**15)],
)
def test_rounding_is_a_tie(low, high):
    one, other, ranking = {"fitness": high}, {"fitness": low}, Ranking()
    assert low < high and not ranking.beats(one, other) and ranking.key(one) == ranking.key(other)


def test_a_reordered_sum_is_a_tie():
    rng = random.Random(0)
    values = [rng.random() for _ in range(100_000)]
    sums = {add_up(values), add_up(sorted(values)), add_up(reversed(values)), math.fsum(values)}
    assert len(sums) > 1 and len(set(merge_ties(sums).values())) == 1


@pytest.mark.parametrize(
    "low, high",
    [(2.6, 2.6 + 1e-9), (-1e-13, 0), (1e-12, 2e-12), (1e12, 1e12 + 1), (10**30, 10**30 + 1), (-1e308, 1e308)],
)
def test_a_small_real_gain_is_a_gain(low, high):
    assert Ranking().beats({"fitness": high}, {"fitness": low})


def test_tiny_steps_add_up_to_a_difference():
    assert len(set(merge_ties(1 + step * 1e-11 for step in range(100)).values())) > 10


def test_the_next_objective_decides_a_tie_in_the_population_and_on_the_front():
    population = Population(RandomSamplingStrategy(), TWO)
    for program in (members := programs((0.3, 5), (0.1 + 0.2, 5), (0.1 + 0.2, 9), (0.3, 2))):
        population.add(program)
    assert [program.rank for program in population.leaders()] == [0, 1, 1, 2]
    assert [program.id for program in population.finalists(members[0])] == ["3"]
    assert [program.id for program in ParetoFront(TWO, members).programs()] == ["3"]


def test_rounding_does_not_tip_the_test_of_a_noisy_score():
    assert decide([0.3] * 19 + [0.0] * 3, [0.1 + 0.2] * 19 + [0.0] * 3) == "not shown"


def test_rounding_neither_wins_nor_renews_patience():
    result = simulate(Noisy("none", {n: 0.3 + n * 1e-14 for n in range(26)}), 1, concurrency=1, patience=5)
    assert (result.improved, result.stop_reason, result.counts.ok) == (False, "patience", 5)
