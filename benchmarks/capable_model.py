"""What a capable model reaches in eight proposals on a task of SkyDiscover, by three ways of asking it.

    python benchmarks/capable_model.py SKYDISCOVER math/signal_processing evolve FOLDER --api-base URL [--model NAME]
    python benchmarks/capable_model.py SKYDISCOVER math/signal_processing score FOLDER

The first argument is a checkout. Run it in an environment with OpenEvolve and the task's packages.

- `evolve` has its default settings, with one request at a time.
- `first-replies` sends Evolve's first prompt eight times, and delivers the reply that scores best in one run.
- `openevolve` has the settings that suit so short a run: one island, the best program as every parent, whole rewrites,
  and each proposal scored before the next is asked for.

All get the same copy of the task. It has a shorter time limit, which its description states, and no cascade.

`score` has the task's own evaluator score the program that a run delivered, three times and with no sandbox. Do that on
a quiet machine, since a run that fails or is too slow scores 0.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import yaml

import evolve
from evolve.database import ProgramDatabase
from evolve.proposers.model import prompt, steps
from evolve.search.population import Population
from evolve.search.repeats import Repeats

TASKS = (
    "ADRS/txn_scheduling",
    "math/signal_processing",
    "math/second_autocorr_ineq",
    "math/first_autocorr_ineq",
    "math/third_autocorr_ineq",
    "math/hexagon_packing/12",
)
PROPOSALS, FRESH_RUNS, SECONDS = 8, 3, 20
WAIT_FOR_A_REPLY = 7200
SCORE_ONE = """
import evaluator, os
result = evaluator.evaluate(os.path.abspath("delivered.py"))
print("\\n", getattr(result, "metrics", result).get("combined_score", 0))
"""


def copy_task(task: Path, folder: Path) -> None:
    """Copy a task in OpenEvolve's layout."""
    folder.mkdir(parents=True)
    for file in (task / "initial_program.py", *task.glob("evaluator/*.py")):
        shutil.copy(file, folder)
    description = yaml.safe_load((task / "config.yaml").read_text())["prompt"]["system_message"]
    description += f"\n\nA whole evaluation may take {SECONDS} seconds."
    config = {"prompt": {"system_message": description}, "evaluator": {"timeout": SECONDS, "cascade_evaluation": False}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def run_evolve(folder: Path, model: str, api_base: str, concurrency: int = 1) -> str:
    os.chdir(folder)
    result = evolve.run(
        ".",
        model=f"openai/{model}",
        api_base=api_base,
        iterations=PROPOSALS,
        concurrency=concurrency,
        workers=1,
        request_timeout=WAIT_FOR_A_REPLY,
    )
    return result.best.files.get("initial_program.py") or (folder / "initial_program.py").read_text()


def run_first_replies(folder: Path, model: str, api_base: str) -> str:
    steps.describe_direction = lambda lane: ""
    prompt._describe_budget = lambda request: ""
    Repeats.choose_next = lambda *arguments: None
    Population.finalists = lambda *arguments: []
    run_evolve(folder, model, api_base, PROPOSALS)
    best = ProgramDatabase(folder / ".evolve" / "evolve.db").best()
    patch = subprocess.check_output([sys.executable, "-m", "evolve", "diff", best.id], cwd=folder)
    subprocess.run(["patch", "-p1"], input=patch, cwd=folder, check=True)
    return (folder / "initial_program.py").read_text()


def run_openevolve(folder: Path, model: str, api_base: str) -> str:
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["evaluator"] |= {"parallel_evaluations": 1, "max_retries": 0}
    config |= {
        "llm": {"models": [{"name": model}], "api_base": api_base, "max_tokens": 32_000, "timeout": WAIT_FOR_A_REPLY},
        "database": {"num_islands": 1, "archive_size": 1, "exploration_ratio": 0.0, "exploitation_ratio": 1.0},
        "diff_based_evolution": False,
        "max_code_length": 60_000,
        "checkpoint_interval": 1,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "openevolve.cli", "initial_program.py", "evaluator.py", "--config", "config.yaml"]
    environment = {"OPENAI_API_KEY": "unused", **os.environ, "PYTHONPATH": str(folder)}
    for _ in range(PROPOSALS):  # Within one start, it always has two requests in flight.
        saved = sorted(folder.glob("output/checkpoints/*"))
        resume = ["--checkpoint", str(saved[-1])] if saved else []
        subprocess.run([*command, "-o", "output", "-i", "1", *resume], cwd=folder, env=environment, check=True)
    return (folder / "output" / "best" / "best_program.py").read_text()


def score_once(folder: Path) -> float:
    try:
        # The two seconds are for starting Python and the evaluator.
        output = subprocess.check_output([sys.executable, "-c", SCORE_ONE], cwd=folder, timeout=SECONDS + 2)
    except subprocess.SubprocessError:
        return 0.0
    return float(output.split()[-1])


def main() -> None:
    ways = {"evolve": run_evolve, "first-replies": run_first_replies, "openevolve": run_openevolve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("way", choices=[*ways, "score"])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--api-base")
    parser.add_argument("--model", default="relay")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.way == "score":
        scores = [score_once(folder) for _ in range(FRESH_RUNS)]
        print(json.dumps({"task": arguments.task, "mean": statistics.mean(scores), "runs": scores}))
    else:
        copy_task(arguments.checkout / "benchmarks" / arguments.task, folder)
        (folder / "delivered.py").write_text(ways[arguments.way](folder, arguments.model, arguments.api_base))


if __name__ == "__main__":
    main()
