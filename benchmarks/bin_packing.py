"""How well the built-in proposer's winners pack data that they never saw.

    python benchmarks/bin_packing.py uniform or3.json [--seeds 1 2] [--iterations 5000] [--set strategy=islands]
    python benchmarks/bin_packing.py weibull weibull_5k.json

The data file is a JSON list of `{"capacity": ..., "items": [...]}`, such as OR3 from J. E. Beasley's OR-Library.

The search starts from best fit, and trains on instances that `packing_task` generates from the named distribution.
The loop is the real one, but candidates are scored in this process and not in the sandbox: see `in_process.py`.

The winner is then scored on the data file with the task of Romera-Paredes et al. (FunSearch, Nature, 2023). There are
as many bins as items. `priority` receives the free space of every bin that the item fits, unopened ones included, and
the item goes to the first with the highest score. Excess is the mean of the bins used over the mean of
`ceil(sum(items) / capacity)`, minus 1.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from in_process import BenchmarkTask, parse_arguments

SCRIPT = Path(__file__).resolve().with_name("packing_task") / "main.py"


def excess_percent(priority: Callable[..., Any], instances: list[dict[str, Any]]) -> float:
    """Pack the instances with a priority function, and return the percentage of bins used above the lower bound."""
    used = fewest = 0
    for instance in instances:
        capacity, items = instance["capacity"], instance["items"]
        bins = np.full(len(items), capacity)
        for item in items:
            fits = np.flatnonzero(bins >= item)
            with np.errstate(all="ignore"):
                bins[fits[np.argmax(priority(item, bins[fits]))]] -= item
        used += int((bins < capacity).sum())
        fewest += math.ceil(sum(items) / capacity)
    return 100 * (used / fewest - 1)


def main() -> None:
    """Run one search for each seed, and print each winner's excess on the data file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("distribution", choices=("uniform", "weibull"))
    parser.add_argument("data", type=Path)
    arguments = parse_arguments(parser, iterations=5000)
    task = BenchmarkTask(SCRIPT, [arguments.distribution])
    instances = json.loads(arguments.data.read_text())
    print(f"Best fit: {excess_percent(task.names['priority'], instances):.2f}%")
    print("seed seconds training unseen")
    runs = []
    for seed in arguments.seeds:
        found = task.search(seed, arguments.iterations, dict(arguments.set))
        excess = excess_percent(found.target, instances)
        print(f"{seed:>4} {found.seconds:>7.0f} {found.loss:>7.2f}% {excess:>5.2f}%  {found.formula}", flush=True)
        runs.append({"seed": seed, "excess": excess, "winner": found.formula, "curve": found.curve})
    print(f"Median: {statistics.median(run['excess'] for run in runs):.2f}%")
    if arguments.curves:
        arguments.curves.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
