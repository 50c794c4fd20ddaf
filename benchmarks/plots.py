"""Draws the plot of docs/benchmarks.md.

python benchmarks/plots.py docs/images/curves.svg weighted.json islands.json  # from rules.py --curves

A curve is the median over tasks and seeds of the best training loss so far, as a share of the way from the start to
the lowest loss that any of the runs reached on that task.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def curves(axes, files):
    sets = {file.stem: json.loads(file.read_text()) for file in files}
    every = [run for runs in sets.values() for run in runs]
    lowest = {
        run["task"]: min(other["curve"][-1][1] for other in every if other["task"] == run["task"]) for run in every
    }
    last = max(run["curve"][-1][0] for run in every)
    steps = sorted({round(last ** (step / 80)) for step in range(81)})

    def share(run, step):
        start, best = run["curve"][0][1], min(loss for number, loss in run["curve"] if number <= step)
        return (start - best) / (start - lowest[run["task"]] or 1)

    for name, runs in sets.items():
        axes.plot(steps, [statistics.median(share(run, step) for run in runs) for step in steps], label=name)
    axes.set(xscale="log", xlabel="Candidates", ylabel="Share of the gain")
    axes.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    matplotlib.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure = Figure(figsize=(7, 3), layout="constrained")
    curves(figure.subplots(), options.results)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
