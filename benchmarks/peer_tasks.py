"""Whether the tasks of OpenEvolve, ShinkaEvolve and SkyDiscover run as they are, with the same score and speed.

    python benchmarks/peer_tasks.py OPENEVOLVE SHINKA SKYDISCOVER [--cap 10] [--only circle_packing]

The three arguments are checkouts. Run it in an environment with the tasks' packages (jax, optax, scipy, sympy, tqdm,
matplotlib, pandas, networkx, scikit-learn and PyWavelets) and `openai`, and with none of the tools installed.

The tasks are all those that need no GPU, network, model, download or further toolchain. Each starting program is scored
twice by its tool, with no sandbox, and the second time counts:

- A task with an `evaluator.py` goes through its tool's `Evaluator` class, in a process that has loaded it already.
- ShinkaEvolve's `evaluate.py` runs in a new process, as there. Of that tool only the evaluation's module is loaded.
- A SkyDiscover container's `evaluate.sh` runs in a new process, without Docker.

A task is left out if its tool takes longer than the cap. Evolve then scores the original as a run does, and once more
under the guard that it chose. That second time counts. Where either side's two scores differ, the score is random or a
time, and it matches if the two sides' ranges come within 10% of each other.
"""

import argparse
import asyncio
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from evolve.config_sources import Layer
from evolve.database import ProgramDatabase
from evolve.errors import EvolveError
from evolve.runner.builders.executor import build_standalone_executor
from evolve.runner.builders.run import ranking_of
from evolve.runner.request import request_for_path
from evolve.runner.task_folder import load_task_folder
from evolve.scorers.task_folder.scorer import TaskFolderScorer
from evolve.search.evaluator import Evaluator

TASKS = {
    "openevolve": [
        "examples/alphaevolve_math_problems/**",
        *(f"examples/{name}" for name in ("background_blur", "circle_packing", "circle_packing_with_artifacts")),
        *(f"examples/{name}" for name in ("claude_code_quickstart", "function_minimization", "k_module_problem")),
        *(f"examples/{name}" for name in ("signal_processing", "web_scraper_optillm")),
    ],
    "shinka": ["examples/circle_packing", "examples/game_2048", "examples/sine_approx_headless"],
    "skydiscover": [
        "benchmarks/math/**",
        "benchmarks/ADRS/prism",
        "benchmarks/ADRS/txn_scheduling",
        "examples/text_similarity",
    ],
}
START_SECONDS = 5
"""What a tool may take to load, beyond the cap."""

CALL_EVALUATOR_CLASS = """
import asyncio, glob, json, sys, time
file = (glob.glob("config.yaml") + sorted(glob.glob("config*.yaml")))[0]
if sys.argv[1] == "openevolve":
    from openevolve.config import Config
    from openevolve.evaluator import Evaluator
    from openevolve.utils.metrics_utils import get_fitness_score
    config = Config.from_yaml(file)
    evaluator = Evaluator(config.evaluator, "evaluator.py")
    score = lambda result: get_fitness_score(result, config.database.feature_dimensions)
else:
    from skydiscover.config import Config
    from skydiscover.evaluation.evaluator import Evaluator
    from skydiscover.utils.metrics import get_score
    config = Config.from_yaml(file)
    config.evaluator.evaluation_file = "evaluator.py"
    evaluator = Evaluator(config.evaluator)
    score = lambda result: get_score(result.metrics)
for _ in range(2):
    began = time.perf_counter()
    result = asyncio.run(evaluator.evaluate_program(open("initial_program.py").read()))
    print(json.dumps([score(result), time.perf_counter() - began]), file=open("measured", "a"), flush=True)
"""
CALL_SHINKA = """
import os, runpy, sys, types
for name in ("shinka", "shinka.core", "shinka.utils"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(os.environ["PYTHONPATH"], *name.split("."))]
if "shinka" in open("evaluate.py").read():
    from shinka.core.wrap_eval import run_shinka_eval
    sys.modules["shinka.core"].run_shinka_eval = run_shinka_eval
runpy.run_path("evaluate.py", run_name="__main__")
"""


def list_tasks(checkout: Path, patterns: list[str]) -> list[Path]:
    folders = (folder for pattern in patterns for folder in sorted(checkout.glob(pattern)))
    return [folder for folder in folders if any(folder.glob("initial*.py"))]


def run_command(words: list[str], folder: Path, checkout: Path, is_too_slow) -> tuple[str, float]:
    """Return a command's output and seconds. Raise `TimeoutError` once `is_too_slow` accepts the seconds so far."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"PATH": path, "PYTHONPATH": str(checkout), "HOME": str(folder), "MPLBACKEND": "Agg"}
    env |= dict.fromkeys(("OPENAI_API_KEY", "GEMINI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    began = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=folder, env=env, text=True, start_new_session=True, **pipes) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=0.5)
                break
            except subprocess.TimeoutExpired:
                if is_too_slow(time.perf_counter() - began):
                    os.killpg(process.pid, signal.SIGKILL)
                    raise TimeoutError from None
    if process.returncode:
        raise RuntimeError(errors.strip().rpartition("\n")[2])
    return output, time.perf_counter() - began


def measure_tool(tool: str, checkout: Path, task: Path, cap: float) -> list[list[float]]:
    """Return the score and the seconds of two evaluations by the task's own tool. It may write to the folder."""
    if (task / "evaluator.py").is_file():
        measured = task / "measured"
        words = [sys.executable, "-c", CALL_EVALUATOR_CLASS, tool]
        run_command(words, task, checkout, lambda seconds: seconds > START_SECONDS + cap * (1 + measured.exists()))
        runs = [json.loads(line) for line in measured.read_text().splitlines()]
        if runs[-1][1] > cap:
            raise TimeoutError
        return runs
    runs = []
    for file in (*task.glob("evaluator/*.py"), *task.glob("evaluator/*.sh")):
        file.write_text(file.read_text().replace("/benchmark/", f"{file.parent}/"))
    for _ in range(2):
        if tool == "shinka":
            words = [sys.executable, "-c", CALL_SHINKA, "--program_path", "initial.py", "--results_dir", "results"]
            seconds = run_command(words, task, checkout, lambda took: took > cap)[1]
            output = (task / "results" / "metrics.json").read_text()
        else:
            words = ["bash", "evaluate.sh", str(task / "initial_program.py"), "train"]
            output, seconds = run_command(words, task / "evaluator", checkout, lambda took: took > cap)
        runs.append([json.loads(output)["combined_score"], seconds])
    return runs


async def measure_evolve(task: Path, scratch: Path) -> tuple[list[list[float]], str]:
    """Return the score and the seconds of two evaluations by Evolve, and what prevents separation, if anything."""
    request = request_for_path(task, Layer("flags", scratch, {"executor": "local", "workers": 1}), scratch)
    config, project = load_task_folder(request, scratch / "copy")
    database = ProgramDatabase()
    database.ranking = ranking_of(config)
    runs = []
    async with build_standalone_executor(request, config, project, lambda _: False, lambda _: None) as executor:
        evaluator = Evaluator(TaskFolderScorer(), executor, database, seed=1, timeout=config.timeout)
        await evaluator.prepare()
        for context in ("search", "repeat"):
            began = time.perf_counter()
            evaluation = await evaluator.score(project.sources.original(f"{database.run}.0"), context)
            if evaluation.error:
                raise EvolveError(evaluation.error)
            runs.append([evaluation.metrics["combined_score"], time.perf_counter() - began])
    return runs, database.log.get("guard").get("obstacle", "")


def compare_scores(theirs: list[float], ours: list[float]) -> str:
    if all(math.isclose(score, theirs[0], rel_tol=1e-6, abs_tol=1e-12) for score in (*theirs, *ours)):
        return "same score"
    gap = max(min(ours) - max(theirs), min(theirs) - max(ours))
    varies = theirs[0] != theirs[1] or ours[0] != ours[1]
    return "varying score, close" if varies and gap <= 0.1 * max(map(abs, theirs)) else "OTHER SCORE"


def measure(tool: str, checkout: Path, task: Path, cap: float) -> tuple[list[str], str]:
    """Return the outcomes to count for one task, and the rest of its line."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        try:
            theirs = measure_tool(tool, checkout, shutil.copytree(task, scratch / "theirs"), cap)
        except TimeoutError:
            return ["left out: too slow"], ""
        except RuntimeError as error:
            return ["left out: its tool fails"], str(error)
        try:
            ours, obstacle = asyncio.run(measure_evolve(task, scratch))
        except EvolveError as error:
            return ["FAILED"], f"theirs {theirs[-1][0]:.6g}; {str(error)[-600:]}"
    scores = [[score for score, _ in runs] for runs in (theirs, ours)]
    is_quick = ours[-1][1] <= 1.1 * theirs[-1][1] + 0.05
    outcomes = [compare_scores(*scores), "in time" if is_quick else "SLOWER", "shared" if obstacle else "separated"]
    sides = (
        f"{side} {runs[0][0]:.6g}, {runs[1][0]:.6g} in {runs[1][1]:.3f} s"
        for side, runs in (("theirs", theirs), ("ours", ours))
    )
    return outcomes, "; ".join([*sides, *filter(None, [obstacle])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for tool in TASKS:
        parser.add_argument(tool, type=lambda text: Path(text).resolve())
    parser.add_argument("--cap", type=float, default=10, help="the most seconds for one evaluation by the task's tool")
    parser.add_argument("--only", nargs="+", default=[""], help="only the tasks whose names hold one of these")
    arguments = parser.parse_args()
    counts = Counter[str]()
    for tool, patterns in TASKS.items():
        checkout = getattr(arguments, tool)
        for task in list_tasks(checkout, patterns):
            name = f"{tool}/{task.relative_to(checkout).as_posix().partition('/')[2]}"
            if any(part in name for part in arguments.only):
                outcomes, details = measure(tool, checkout, task, arguments.cap)
                counts.update(["tasks", *outcomes])
                print(f"{name}: {', '.join(outcomes)}. {details}", flush=True)
    print(*(f"{count:3} {outcome}" for outcome, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
