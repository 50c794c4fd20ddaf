"""Compares each pattern of a plan with one plain run that has as many candidates, seed by seed.

    python benchmarks/plan_patterns.py [--tasks optimizer schedule] [--patterns hyperband_search] [--seeds 1 2]

The tasks in `plan_tasks` were chosen before any comparison. Seeds under 100 are for tuning, and the others for
reporting. The plain run gets the same starts and the same objectives as the plan. A task with several objectives is
judged by the hypervolume of its front: the share of the box from 0 to twice the original's scores that it dominates.
The interval is Student's 95% interval of the mean difference between the plan and the plain run of one seed.

The loop and the built-in proposer are the real ones, but candidates are scored in this process, with no sandbox.
"""

import argparse
import ast
import os
import runpy
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import evolve
from evolve import Evolution
from evolve.coordinator import EvolutionCoordinator
from evolve.executor import Evaluation, Executor, Job
from evolve.executor.worker.samples import SampleRecorder

FOLDER = Path(__file__).resolve().with_name("plan_tasks")
CANDIDATES = 414
"""What Hyperband's brackets add up to when a line gets from 6 to 54 candidates."""
REFERENCE = 2
OBJECTIVES = {
    "schedule": dict.fromkeys(["waiting", "worst_delay", "late_jobs"], "minimize"),
    "inventory": dict.fromkeys(["lost_sales", "stock_held", "orders"], "minimize"),
}
THIRD = CANDIDATES // 3
PATTERNS: dict[str, Callable[[Evolution, str], Evolution]] = {
    "hyperband_search": lambda plan, _: plan.hyperband_search(6, 54),
    "halving": lambda plan, _: plan.optimize_phase(CANDIDATES, "hyperband", prune_threshold=1),
    "adaptive": lambda plan, task: plan.pareto_optimization(OBJECTIVES[task], "adaptive", budget=CANDIDATES),
    "phases": lambda plan, _: plan.explore_phase(THIRD).optimize_phase(2 * THIRD),
    "transition": lambda plan, _: plan.exploration_to_optimization(budget=CANDIDATES),
    "co_evolve": lambda plan, _: plan.co_evolve(["wave", "bump"], 35, budget=CANDIDATES),
    "iterate_cycle": lambda plan, _: plan.add_stage("step", THIRD // 2).iterate_cycle(["wave", "bump"], 3),
    "branches": lambda plan, _: plan.add_stage("a", THIRD).add_stage("b", THIRD, after=[]).add_stage("c", THIRD),
}
TASKS = {
    "optimizer": ["hyperband_search", "halving"],
    "controller": ["hyperband_search", "halving"],
    "schedule": ["adaptive"],
    "inventory": ["adaptive"],
    "formulas": ["iterate_cycle", "co_evolve", "phases", "transition", "branches", "hyperband_search"],
}
"""The patterns that each task measures."""


class InProcessExecutor(Executor):
    """Scores a candidate by calling the entry point of a script that defines its targets before anything else."""

    evaluations = 0
    """The count is kept in the class, since a run works with a copy of its executor."""

    def __init__(self, script: Path) -> None:
        InProcessExecutor.evaluations = 0
        self._script = script
        self._source = script.read_text()
        self._names = runpy.run_path(str(script))["main"].__wrapped__.__globals__
        EvolutionCoordinator().reset()
        functions = [node for node in ast.parse(self._source).body if isinstance(node, ast.FunctionDef)]
        last_target = [node for node in functions if node.decorator_list and node.name != "main"][-1]
        self._rest = "".join(self._source.splitlines(keepends=True)[last_target.end_lineno :])

    async def run(self, job: Job) -> Evaluation:
        """Define the candidate's targets, and return the entry point's metrics."""
        InProcessExecutor.evaluations += 1
        source = job.files[self._script.name].decode() if job.files else self._source
        exec(compile(source.removesuffix(self._rest), str(self._script), "exec"), self._names)
        samples = SampleRecorder(job.sample, str(self._script.parent), job.timeout, lambda: samples.stop())
        try:
            with np.errstate(all="ignore"):
                samples.start()
                metrics = self._names["main"]()
        except Exception as error:
            return Evaluation(error=repr(error))
        finally:
            recorded = samples.finish()
        return Evaluation(metrics=metrics, answer=recorded, target_ran=True)


def write_starts(task: str) -> list[str]:
    """Write each of the task's further starts to a file, under the target's name, and return the files."""
    file = FOLDER / f"{task}_starts.py"
    names = []
    for function in ast.parse(file.read_text()).body[1:] if file.exists() else ():
        names.append(f"{function.name}.py")
        function.name = "rule"
        Path(names[-1]).write_text(ast.unparse(function))
    return names


def hypervolume(points: Sequence[Sequence[float]]) -> float:
    """Return the share of the box from 0 to `REFERENCE` that the points dominate."""
    ordered = sorted(point for point in points if max(point) < REFERENCE)
    if not ordered or len(ordered[0]) == 1:
        return 1 - ordered[0][0] / REFERENCE if ordered else 0
    ends = [*(point[0] for point in ordered[1:]), REFERENCE]
    return sum(
        (end - ordered[at][0]) / REFERENCE * hypervolume([point[1:] for point in ordered[: at + 1]])
        for at, end in enumerate(ends)
    )


def search(task: str, pattern: str | None, seed: int) -> tuple[float, int, int]:
    """Run a plan, or a plain run if there is no pattern. Return its figure, its candidates and its evaluations."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        executor = InProcessExecutor(Path(shutil.copy(FOLDER / f"{task}.py", folder)).resolve())
        starts = write_starts(task)
        settings: dict[str, Any] = {"proposer": "builtin", "executor": executor, "database": "memory", "workers": 1}
        settings |= {"seed": seed, "quiet": True, "start_from": starts}
        if pattern:
            result = PATTERNS[pattern](Evolution().define_problem(f"{task}.py", **settings), task).run()
        else:
            aims = {"objectives": OBJECTIVES[task]} if task in OBJECTIVES else {}
            result = evolve.run(f"{task}.py", iterations=CANDIDATES, **aims, **settings)
        os.chdir(FOLDER)
    if task in OBJECTIVES:
        figure = hypervolume([[each.metrics[name] for name in OBJECTIVES[task]] for each in result.front])
    else:
        figure = result.best.metrics["loss"]
    return figure, result.counts.proposed - (0 if pattern else len(starts)), executor.evaluations


def main() -> None:
    """Print a row for each task's plain run, and one for each of its patterns."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    parser.add_argument("--patterns", choices=PATTERNS, nargs="+", default=list(PATTERNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(101, 107))
    arguments = parser.parse_args()
    print("| Task | Pattern | Mean | Difference | Interval | Seeds won | Candidates | Evaluations |")
    for task in arguments.tasks:
        plain = None
        for pattern in [None, *(each for each in TASKS[task] if each in arguments.patterns)]:
            figures, candidates, evaluations = np.array([search(task, pattern, seed) for seed in arguments.seeds]).T
            comparison = "| |"
            if plain is None:
                plain = figures
            else:
                gaps = figures - plain
                low, high = stats.t.interval(0.95, len(gaps) - 1, gaps.mean(), stats.sem(gaps))
                won = sum(gaps > 0 if task in OBJECTIVES else gaps < 0)
                comparison = f"{gaps.mean():+.3f} | {low:+.3f} to {high:+.3f} | {won} of {len(gaps)}"
            used = f"{statistics.fmean(candidates):.0f} | {statistics.fmean(evaluations):.0f}"
            print(f"| {task} | {pattern or 'plain'} | {figures.mean():.3f} | {comparison} | {used} |", flush=True)


if __name__ == "__main__":
    main()
