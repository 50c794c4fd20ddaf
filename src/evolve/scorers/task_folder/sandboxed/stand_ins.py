"""Evolve's own versions of the few helpers that tasks import from their tools."""

import importlib.util
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


@dataclass
class EvaluationResult:
    """Metrics, with artifacts beside them, as OpenEvolve and SkyDiscover take them."""

    metrics: dict[str, Any]
    artifacts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, metrics: dict[str, Any]) -> "EvaluationResult":
        """Return a result with no artifacts."""
        return cls(metrics)

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics."""
        return self.metrics

    def has_artifacts(self) -> bool:
        """Tell whether there is any artifact."""
        return len(self.artifacts) > 0

    def get_artifact_keys(self) -> list[str]:
        """Return the names of the artifacts."""
        return [*self.artifacts]


def load_program(program_path: str) -> Any:
    """Run a Python file, and return it as a module."""
    spec = importlib.util.spec_from_file_location("program", program_path)
    if not (spec and spec.loader):
        raise ImportError(f"{program_path} is no Python file.")
    program = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(program)
    return program


def save_json_results(
    results_dir: str, metrics: dict[str, Any], correct: bool, error: str | None = None, verbose: bool = True
) -> None:
    """Write ShinkaEvolve's two result files."""
    Path(results_dir).mkdir(parents=True, exist_ok=True)
    for name, content in (("metrics.json", metrics), ("correct.json", {"correct": correct, "error": error})):
        Path(results_dir, name).write_text(json.dumps(content, default=_to_plain), encoding="utf-8")


def run_shinka_eval(
    program_path: str,
    results_dir: str,
    experiment_fn_name: str,
    num_runs: int,
    get_experiment_kwargs: Callable[[int], dict[str, Any]] | None = None,
    aggregate_metrics_fn: Callable[[list[Any]], dict[str, Any]] | None = None,
    validate_fn: Callable[[Any], tuple[bool, str | None]] | None = None,
    *unused: object,
    **unused_options: object,
) -> tuple[dict[str, Any], bool, str | None]:
    """Call a function of the program several times, judge the results, and write the result files.

    Every run is made, one after another, and nothing is plotted.

    Returns:
        The metrics, whether the program is correct, and the first error.
    """
    results, seconds, problems = [], [], []
    metrics: dict[str, Any] = {"combined_score": 0.0}
    try:
        experiment = getattr(load_program(program_path), experiment_fn_name)
        for run in range(num_runs):
            keywords = get_experiment_kwargs(run) if get_experiment_kwargs else {"seed": run + 1}
            began = time.perf_counter()
            results.append(experiment(**keywords))
            seconds.append(time.perf_counter() - began)
            is_valid, why = validate_fn(results[-1]) if validate_fn else (True, None)
            if not is_valid:
                problems.append(why or "the result is not valid")
        metrics = aggregate_metrics_fn(results) if aggregate_metrics_fn else {"num_successful_runs": len(results)}
        error = f"Validation failed: {problems[0]}" if problems else None
        if not error and not math.isfinite(metrics.get("combined_score", 0)):
            error = f"combined_score is {metrics['combined_score']}"
    except Exception:
        error = traceback.format_exc()
    metrics.pop("extra_data", None)
    metrics.update(
        execution_time_mean=statistics.fmean(seconds or [0]),
        execution_time_std=statistics.pstdev(seconds or [0.0]),
        num_valid_runs=len(results) - len(problems),
        num_invalid_runs=len(problems),
        all_validation_errors=list(dict.fromkeys(problems)),
    )
    save_json_results(results_dir, metrics, error is None, error)
    return metrics, error is None, error


def _to_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_MODULES: dict[str, dict[str, tuple[Any, ...]]] = {
    "openevolve": {"": (), ".evaluation_result": (EvaluationResult,)},
    "skydiscover": {"": (), ".evaluation": (EvaluationResult,), ".evaluation.evaluation_result": (EvaluationResult,)},
    "shinka": {
        "": (),
        ".core": (run_shinka_eval,),
        ".core.wrap_eval": (run_shinka_eval, load_program, save_json_results),
    },
}
"""For each tool, its modules, each after its package, and what they hold."""


def install() -> None:
    """Make the helpers of each tool that is not installed importable in this process."""
    for tool, modules in _MODULES.items():
        if tool in sys.modules or ((found := importlib.util.find_spec(tool)) and found.origin):
            continue
        for ending, members in modules.items():
            name = tool + ending
            module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(module).update({member.__name__: member for member in members})
            if ending:
                package, _, last = name.rpartition(".")
                setattr(sys.modules[package], last, module)
