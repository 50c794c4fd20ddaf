import ast
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import evolve
from evolve.coordinator import EvolutionCoordinator

EXAMPLES = Path(__file__).parent.parent / "examples"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


def run(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EVOLVE_")}
    finished = subprocess.run(
        [sys.executable, "main.py", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


@pytest.mark.parametrize(
    ("name", "metric", "iterations", "must_gain"),
    [
        ("bin_packing", "excess_percent", 10, False),
        ("circle_packing", "sum_of_radii", 20, False),
        ("sklearn_pipeline", "log_loss", 2, False),
        ("two_modules", "daily_cost", 60, True),
        pytest.param("c_block", "worst_error", 30, True, marks=needs_cc),
    ],
)
def test_an_example_runs_plainly_and_evolves(name, metric, iterations, must_gain, tmp_path):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns(".evolve", "evolve.json"))
    plain = ast.literal_eval(run(folder)[0])
    flags = f"--evolve --json --proposer builtin --executor local --seed 1 --workers 1 --iterations {iterations}"
    result = json.loads(run(folder, *flags.split())[-1])

    assert result["baseline"]["metrics"][metric] == pytest.approx(plain[metric])
    assert result["counts"]["proposed"] == iterations
    assert result["counts"]["ok"] >= iterations / 2
    if must_gain:
        assert result["best"]["metrics"][metric] < plain[metric]
        assert "main.py" not in result["best"]["files"]


@needs_cc
def test_the_example_with_a_build_evolves(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "c_build", tmp_path / "c", ignore=shutil.ignore_patterns(".evolve")))
    result = evolve.run(iterations=15, seed=1, workers=1, quiet=True)
    assert result.improved and list(result.best.files) == ["hash.c"] and "`make test`" in result.checked[0]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent / "benchmarks")

    def module(path):
        spec = importlib.util.spec_from_file_location("example", EXAMPLES / path)
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded

    yield module
    EvolutionCoordinator().reset()


@pytest.mark.parametrize(
    "priority",
    [lambda item, bins: item - bins, lambda item, bins: 1, lambda item, bins: (abs(bins - item - 16) > 9) / bins],
)
def test_the_table_of_scores_packs_as_the_published_task_does(load, priority):
    example, benchmark = load("bin_packing/main.py"), load("../benchmarks/bin_packing.py")
    example.priority = priority
    instances = np.random.default_rng(0).choice(example.SIZES, size=(12, 500)).tolist()
    expected = benchmark.excess_percent(priority, [{"capacity": 150, "items": items} for items in instances])
    assert example.main()["excess_percent"] == round(expected, 3)


@needs_cc
@pytest.mark.parametrize("distribution", ["uniform", "weibull"])
@pytest.mark.parametrize(
    "priority",
    [lambda item, bins: item - bins, lambda item, bins: 1, lambda item, bins: abs(bins - item - 16) > 9],
)
def test_the_benchmarks_simulator_packs_as_the_published_task_does(load, monkeypatch, distribution, priority):
    monkeypatch.setattr(sys, "argv", ["main.py", distribution])
    task, benchmark = load("../benchmarks/packing_task/main.py"), load("../benchmarks/bin_packing.py")
    task.priority, task.INSTANCES = priority, task.INSTANCES[:2]
    task.FEWEST = np.ceil(task.INSTANCES.sum(axis=1) / task.CAPACITY).sum()
    instances = [{"capacity": task.CAPACITY, "items": items} for items in task.INSTANCES.tolist()]
    assert task.main()["loss"] == pytest.approx(benchmark.excess_percent(priority, instances))


@pytest.mark.parametrize(
    ("priority", "fault"),
    [(lambda item, bins: bins / bins.max(), "other bins"), (lambda item, bins: bins - np.inf, "infinite")],
)
def test_a_priority_that_no_table_can_stand_for_fails(load, priority, fault):
    example = load("bin_packing/main.py")
    example.priority = priority
    with pytest.raises(ValueError, match=fault):
        example.main()


@pytest.mark.parametrize(
    ("first", "fault"),
    [((1 / 16, 1 / 16, 1 / 16 + 2**-56), "leaves the square"), ((1 / 16 + 2**-56, 1 / 16, 1 / 16), "overlap")],
)
def test_circles_may_touch_but_the_smallest_overlap_fails(load, first, fault):
    validate = load("circle_packing/main.py").validate
    grid = [((2 * (n % 8) + 1) / 16, (2 * (n // 8) + 1) / 16, 1 / 16) for n in range(26)]
    validate(grid)
    with pytest.raises(ValueError, match=fault):
        validate([first, *grid[1:]])
