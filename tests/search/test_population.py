import random
from collections import Counter

import pytest

from evolve.database import Program, RandomSamplingStrategy, SamplingStrategy
from evolve.database.strategies import POPULATION_BOUND, STRATEGIES
from evolve.errors import InvalidConfigError
from evolve.program import Evaluation
from evolve.ranking import Ranking
from evolve.search.population import Population


class Watching(RandomSamplingStrategy):
    def sample(self, programs):
        self.seen = programs
        return super().sample(programs)


def filled(strategy, scores, direction="maximize"):
    strategy.rng = random.Random(1)
    population = Population(strategy, Ranking(direction=direction))
    for number, score in enumerate(scores):
        population.add(Program(id=str(number), status="ok", metrics={"fitness": score}))
    return population


def test_equal_scores_share_a_rank():
    filled(strategy := Watching(), [5, 1, 5, 3], "minimize").sample()
    assert [program.rank for program in strategy.seen] == [2, 0, 2, 1]


def test_ranks_that_are_updated_for_each_newcomer_are_those_of_ranking_all_at_once():
    rng = random.Random(0)
    for base in (0, 1, 1e12):
        steps = [0, 0, 1, 0.5, 1e-16, 2**-40, *(n * 1e-11 * (base or 1) for n in (1, 2, 3, 9, 10))]
        scores = [base + rng.randrange(6) * rng.choice(steps) + rng.choice(steps) for _ in range(80)]
        population = filled(Watching(), [])
        for number, score in enumerate(scores):
            population.add(Program(id=str(number), status="ok", metrics={"fitness": score}))
            expected = filled(Watching(), scores[: number + 1])
            assert (population.standings, population.leaders()) == (expected.standings, expected.leaders())


@pytest.mark.parametrize("name, expected", [("best", "1"), ("linear", "2")])
def test_a_fixed_strategy_picks_its_program(name, expected):
    assert filled(STRATEGIES[name](), [1, 9, 5]).sample().id == expected


def test_weighted_favours_the_better_but_tries_all():
    population = filled(STRATEGIES["weighted"](), [1, 9, 5])
    assert [id for id, _ in Counter(population.sample().id for _ in range(500)).most_common()] == ["1", "2", "0"]


@pytest.mark.parametrize("keep", [SamplingStrategy.keep, lambda self, programs: [], lambda self, programs: programs])
def test_the_population_is_bounded_and_holds_the_best_whatever_is_kept(keep):
    strategy = type("Own", (Watching,), {"keep": keep})()
    filled(strategy, range(600, 0, -1)).sample()
    assert len(strategy.seen) <= POPULATION_BOUND and strategy.seen[0].id == "0"


def test_a_strategy_must_return_a_program():
    with pytest.raises(InvalidConfigError, match=r"Lazy\.sample"):
        filled(type("Lazy", (SamplingStrategy,), {"sample": lambda self, programs: 0})(), [1]).sample()


@pytest.mark.parametrize(
    "evaluation, said",
    [
        (Evaluation(metrics={"accuracy": 1}), '"accuracy"'),
        (Evaluation(notes={"fitness": "high"}), "not a number"),
        (Evaluation(metrics={"": float("nan")}), "nan"),
        (Evaluation(metrics={"fitness": 10**400}), "too large"),
    ],
)
def test_what_cannot_be_ranked_fails_and_has_no_score(evaluation, said):
    checked = Ranking().checked(evaluation)
    assert (checked.status, checked.metrics) == ("failed", {}) and said in checked.error
