"""How much of a textbook rule's gain the built-in proposer finds, on data that it never saw.

    python benchmarks/rules.py [--tasks cache cooling] [--seeds 1 2] [--set strategy=islands] [--without surrogate]

Each script in `rule_tasks` starts from its first input alone. The figure is (winner - start) / (textbook - start) on
the script's `unseen()` data, which neither the search nor its verdict reads. The loop is the real one, with the
database in memory, but candidates are scored in this process and not in the sandbox: see `in_process.py`.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import numpy as np
from in_process import BenchmarkTask, parse_arguments

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).resolve().with_name("rule_tasks").glob("*.py"))}


def measure_unseen_loss(task: BenchmarkTask, target: object) -> float:
    """Return a function's loss on the task's unseen data, or infinity if the function fails there."""
    task.names[task.name] = target
    try:
        with np.errstate(all="ignore"):
            loss = float(task.names["unseen"]())
    except (ArithmeticError, ValueError):
        return math.inf
    return math.inf if math.isnan(loss) else loss


def main() -> None:
    """Run one search for each task and seed, and print each winner's share of the textbook rule's gain."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", choices=SCRIPTS, nargs="+", default=list(SCRIPTS))
    arguments = parse_arguments(parser, iterations=2000)
    runs = []
    for name in arguments.tasks:
        task = BenchmarkTask(SCRIPTS[name])
        shares = []
        start = measure_unseen_loss(task, task.names[task.name])
        textbook = measure_unseen_loss(task, task.names["textbook"])
        for seed in arguments.seeds:
            found = task.search(seed, arguments.iterations, dict(arguments.set))
            shares.append((measure_unseen_loss(task, found.target) - start) / (textbook - start))
            print(f"{name:<11} seed {seed} {shares[-1]:7.3f} {found.seconds:4.0f} s  {found.formula}", flush=True)
            runs.append(
                {"task": name, "seed": seed, "share": shares[-1], "winner": found.formula, "curve": found.curve}
            )
        print(f"{name:<11} median {statistics.median(shares):7.3f}", flush=True)
        if arguments.curves:
            arguments.curves.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
