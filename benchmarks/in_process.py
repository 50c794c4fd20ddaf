"""Runs the real loop with the built-in proposer, and scores its candidates in this process, with no sandbox.

On scorers of a millisecond that is several times faster. Unlike in a sandbox, NumPy's warnings are silenced, and
one candidate's imports stay for the next. It is only for the built-in
proposer, whose candidates hold nothing but arithmetic, and for scripts whose one target comes before all else that
they define.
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
from evolve.executor.worker.samples import Samples
from evolve.runner.execute import evolve_script
from evolve.runner.request import RunRequest

_FORMULAS = "evolve.proposers.builtin.formulas"
FEATURES: dict[str, tuple[str, object]] = {
    "samples": ("evolve.proposers.builtin.BuiltinProposer.wants_samples", False),
    "aim": (f"{_FORMULAS}.choice._GUIDED", (0, 0)),
    "fit": (f"{_FORMULAS}.choice._FITTED", 0),
    "sweep": (f"{_FORMULAS}.choice._SWEPT", 0),
    "families": (f"{_FORMULAS}.choice._FROM_ELDERS", 0),
    "novelty": (f"{_FORMULAS}.record.Record.is_new", lambda *arguments: True),
    "size-limit": (f"{_FORMULAS}.record.Record.largest", 80),
    "brevity": ("evolve.database.strategies.WeightedSamplingStrategy.__init__.__defaults__", (1.5, 0)),
}
"""What `--without` can turn off, and the patch that does it."""


@dataclass(frozen=True)
class Found:
    target: Any
    """The winning function."""
    formula: str
    loss: float
    curve: list[tuple[int, float]]
    """The number of each candidate that took the lead, and its loss."""
    seconds: float
    """Of processor time."""


class Task:
    """A script that returns a metric named `loss`. `names` are its globals."""

    def __init__(self, script: Path, arguments: Sequence[str] = ()) -> None:
        self.script, self.source = script, script.read_text()
        with mock.patch("sys.argv", [script.name, *arguments]):
            self.names: dict[str, Any] = runpy.run_path(str(script))["main"].__wrapped__.__globals__
        EvolutionCoordinator().reset()
        target = _target(self.source)
        self.name = target.name
        self._rest = "".join(self.source.splitlines(keepends=True)[target.end_lineno :])

    def define(self, source: str) -> Any:
        """Put the target of another version of the script in place, and return it."""
        exec(compile(source.removesuffix(self._rest), str(self.script), "exec"), self.names)
        return self.names[self.name]

    def search(self, seed: int, iterations: int, settings: Mapping[str, Any]) -> Found:
        curve: list[tuple[int, float]] = []

        def watch(event: Event) -> None:
            if isinstance(event, Evaluated) and event.context == "search" and event.evaluation.metrics:
                loss = event.evaluation.metrics["loss"]
                if not curve or loss < curve[-1][1]:
                    curve.append((int(event.program.rpartition(".")[2]), loss))

        folder, started = self.script.parent, time.process_time()
        fixed = {"proposer": "builtin", "executor": _Executor(self), "database": "memory", "workers": 1}
        overrides = {**fixed, "mount_dir": str(folder), "seed": seed, "iterations": iterations, **settings}
        request = RunRequest(script=self.script, overrides=Layer("the benchmark", folder, overrides), cwd=folder)
        outcome = evolve_script(request, lambda database: database.subscribe(watch), lambda *question: False)
        if outcome.error:
            raise outcome.error
        best = outcome.result.best
        source = best.files.get(self.script.name, self.source)
        formula = ast.unparse(_target(source).body[-1]).removeprefix("return ")
        return Found(self.define(source), formula, best.metrics["loss"], curve, time.process_time() - started)


class _Executor(Executor):
    def __init__(self, task: Task) -> None:
        self._task = task

    async def run(self, job: Job) -> Evaluation:
        task = self._task
        task.define(job.files[task.script.name].decode() if job.files else task.source)
        samples = Samples(job.sample, str(task.script.parent), job.timeout, lambda: samples.stop())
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
    """Adds the options that the benchmarks share, and turns off what `--without` names."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--iterations", type=int, default=iterations)
    parser.add_argument("--set", type=_setting, nargs="+", action="extend", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--without", choices=FEATURES, nargs="+", default=[])
    parser.add_argument("--curves", type=Path, help="a JSON file for each run's best loss by candidate")
    arguments = parser.parse_args()
    for feature in arguments.without:
        name, value = FEATURES[feature]
        owner, _, attribute = name.rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, value)
    return arguments


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _target(source: str) -> ast.FunctionDef:
    return next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
