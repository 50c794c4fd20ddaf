import random

import pytest
from simulated import Noisy, simulate

from evolve.database import Program
from evolve.database.strategies import STRATEGIES, IslandsSamplingStrategy, MapElitesSamplingStrategy
from evolve.errors import InvalidConfigError
from evolve.ranking import Ranking
from evolve.search.population import Population


def filled(strategy, metrics):
    strategy.rng = random.Random(1)
    population = Population(strategy, Ranking())
    for number, each in enumerate(metrics):
        population.add(Program(id=str(number), status="ok", metrics=each))
    return population


def parents(population, number):
    return {int(population.sample(number).id) for _ in range(300)}


def test_an_island_breeds_alone_until_its_neighbours_best_arrives():
    population = filled(IslandsSamplingStrategy(3, migration_interval=3), ({"fitness": n} for n in range(7)))
    assert parents(population, 8) == {0, 2, 5}
    assert {int(other.id) for other in population.others(population.get("5"))} == {0, 2}
    assert parents(population, 11) == {0, 2, 5, 4}


def test_each_of_a_hundred_islands_keeps_its_own_best():
    scores = ({"fitness": 1000 * (n % 100) - abs(n // 100 - 2)} for n in range(1500))
    population = filled(IslandsSamplingStrategy(100), scores)
    assert all(population.get(str(200 + island)) for island in range(100))
    assert {number % 100 for number in parents(population, 1507)} <= {0, 7}


def test_map_elites_keeps_a_weak_program_that_is_alone_in_its_cell():
    metrics = [{"fitness": n, "depth": int(n == 3)} for n in range(500)] + [{"fitness": -1}]
    assert parents(filled(MapElitesSamplingStrategy("depth", bins=2), metrics), 0) == {3, 499, 500}


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_best_is_never_culled(name):
    population = filled(STRATEGIES[name](), ({"fitness": -abs(n - 5)} for n in range(450)))
    assert population.standings[0].id == "5"


@pytest.mark.parametrize("name", ["tournament", "map_elites", "islands"])
def test_a_run_takes_it_by_name(name):
    assert simulate(Noisy("none", {9: 1}), 1, strategy=name).best.id.endswith(".9")


@pytest.mark.parametrize(
    "name, options, said",
    [
        ("map_elites", {"features": ["dept"]}, '"dept".*"fitness", "size", "structure"'),
        ("islands", {"islands": 0}, "from 1 to 1,000"),
        ("tournament", {"sise": 2}, "strategy_config"),
    ],
)
def test_wrong_options_are_explained(name, options, said):
    with pytest.raises(InvalidConfigError, match=said):
        simulate(Noisy("none"), 1, strategy=name, strategy_config=options)
