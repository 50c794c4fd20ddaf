"""Runs the real loop with the built-in proposer, and scores its candidates in this process, with no sandbox.

On scorers of a millisecond that is several times faster. Unlike in a sandbox, NumPy's warnings are silenced, and
one candidate's imports stay for the next. Use it only with the built-in proposer, whose candidates hold nothing but
arithmetic. The script must have one target, and define it before anything else.
"""

import argparse
import ast
import json
import pkgutil
import runpy
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from evolve.config_sources import Layer
from evolve.coordinator import EvolutionCoordinator
from evolve.events import Evaluated, Event
from evolve.executor import Evaluation, Executor, Job
from evolve.executor.worker.samples import SampleRecorder
from evolve.runner.execute import evolve_script
from evolve.runner.request import RunRequest

_FORMULAS = "evolve.proposers.builtin.formulas"
FEATURES: dict[str, tuple[str, object]] = {
    "samples": ("evolve.proposers.builtin.BuiltinProposer.wants_samples", False),
    "surrogate": (f"{_FORMULAS}.selection._GUIDED_CHANCES", (0, 0)),
    "fit": (f"{_FORMULAS}.selection._FIT_CHANCE", 0),
    "novelty": (f"{_FORMULAS}.history.TrialHistory.is_novel", lambda *arguments: True),
    "size-limit": (f"{_FORMULAS}.history.TrialHistory.max_size", 80),
    "brevity": ("evolve.database.strategies.WeightedSamplingStrategy.__init__.__defaults__", (1.5, 0)),
}
"""For each feature that `--without` can turn off, the attribute to patch and its new value."""


@dataclass(frozen=True)
class SearchResult:
    """The winner of one search, and how the search went."""

    target: Any
    """The winning function."""
    formula: str
    loss: float
    curve: list[tuple[int, float]]
    """The number and the loss of each candidate that was the best so far."""
    seconds: float
    """The processor time that the search took."""


class BenchmarkTask:
    """A script that returns a metric named `loss`, loaded into this process. `names` holds its globals."""

    def __init__(self, script: Path, arguments: Sequence[str] = ()) -> None:
        self.script = script
        self.source = script.read_text()
        with mock.patch("sys.argv", [script.name, *arguments]):
            self.names: dict[str, Any] = runpy.run_path(str(script))["main"].__wrapped__.__globals__
        EvolutionCoordinator().reset()
        target = _find_target(self.source)
        self.name = target.name
        self._rest = "".join(self.source.splitlines(keepends=True)[target.end_lineno :])

    def define(self, source: str) -> Any:
        """Replace the target with the one in another version of the script, and return the new function."""
        exec(compile(source.removesuffix(self._rest), str(self.script), "exec"), self.names)
        return self.names[self.name]

    def search(self, seed: int, iterations: int, settings: Mapping[str, Any]) -> SearchResult:
        """Evolve the script with the built-in proposer, and return the winner."""
        curve: list[tuple[int, float]] = []

        def watch(event: Event) -> None:
            if isinstance(event, Evaluated) and event.context == "search" and event.evaluation.metrics:
                loss = event.evaluation.metrics["loss"]
                if not curve or loss < curve[-1][1]:
                    curve.append((int(event.program.rpartition(".")[2]), loss))

        folder = self.script.parent
        started = time.process_time()
        fixed = {"proposer": "builtin", "executor": _InProcessExecutor(self), "database": "memory", "workers": 1}
        overrides = {**fixed, "mount_dir": str(folder), "seed": seed, "iterations": iterations, **settings}
        request = RunRequest(script=self.script, overrides=Layer("the benchmark", folder, overrides), cwd=folder)
        outcome = evolve_script(request, lambda database: database.subscribe(watch), lambda *question: False)
        if outcome.error:
            raise outcome.error
        best = outcome.result.best
        source = best.files.get(self.script.name, self.source)
        formula = ast.unparse(_find_target(source).body[-1]).removeprefix("return ")
        return SearchResult(self.define(source), formula, best.metrics["loss"], curve, time.process_time() - started)


class _InProcessExecutor(Executor):
    """Scores a candidate by calling the task's entry point directly."""

    def __init__(self, task: BenchmarkTask) -> None:
        self._task = task

    async def run(self, job: Job) -> Evaluation:
        task = self._task
        task.define(job.files[task.script.name].decode() if job.files else task.source)
        samples = SampleRecorder(job.sample, str(task.script.parent), job.timeout, lambda: samples.stop())
        try:
            with np.errstate(all="ignore"):
                samples.start()
                metrics = task.names["main"]()
        except Exception as error:
            return Evaluation(error=repr(error))
        finally:
            recorded = samples.finish()
        return Evaluation(metrics=metrics, answer=recorded, target_ran=True)


def parse_arguments(parser: argparse.ArgumentParser, *, iterations: int) -> argparse.Namespace:
    """Add the options that the benchmarks share, parse them, and turn off the features that `--without` names."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--iterations", type=int, default=iterations)
    parser.add_argument("--set", type=_parse_setting, nargs="+", action="extend", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--without", choices=FEATURES, nargs="+", default=[])
    parser.add_argument("--curves", type=Path, help="a JSON file for each run's best loss by candidate")
    arguments = parser.parse_args()
    for feature in arguments.without:
        name, value = FEATURES[feature]
        owner, _, attribute = name.rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, value)
    return arguments


def _parse_setting(text: str) -> tuple[str, Any]:
    """Split `NAME=VALUE`, reading the value as JSON if it is valid JSON."""
    name, _, value = text.partition("=")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _find_target(source: str) -> ast.FunctionDef:
    return next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
