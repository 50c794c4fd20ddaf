"""How much time an entry point with a cascade saves, on online bin packing with the built-in proposer.

The full score packs 20 instances of 500 items. The cascaded script first packs two of them, which costs a tenth.
Both scripts get the same seeds, the same number of candidates and one worker. Evaluation time is the processor
time of the sandbox over the whole run, its own overhead and the verdict included. The holdout is 40 other instances.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import evolve

SCRIPT = """
import numpy as np

from evolve import evolve, holdout, main_entrypoint


@evolve(goal="Use as few bins as possible")
def priority(item, bins):
    return item - bins


def excess(seed, count):
    used = fewest = 0
    for items in np.random.default_rng(seed).integers(20, 101, (count, 500)):
        bins = np.full(len(items), 150)
        for item in items:
            fits = np.flatnonzero(bins >= item)
            bins[fits[np.argmax(priority(item, bins[fits]))]] -= item
        used, fewest = used + (bins < 150).sum(), fewest + np.ceil(items.sum() / 150)
    return 100 * (used / fewest - 1)


@holdout
def unseen():
    return excess(1, 40)


@main_entrypoint(direction="minimize", timeout=30)
def main():
    {first_level}
    yield excess(0, 20)
"""


def measure(cascaded, seed, candidates):
    """Run one search, and return the sandbox's processor time and the winner's excess on the holdout."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "main.py")
        before = sum(os.times()[2:4])
        script.write_text(SCRIPT.format(first_level="yield excess(0, 2)" if cascaded else ""))
        result = evolve.run(
            script, proposer="builtin", iterations=candidates, seed=seed, workers=1, database="memory", quiet=True
        )
        seconds = sum(os.times()[2:4]) - before
    holdout_excess = result.best.holdout["fitness"]
    print(
        f"cascaded={cascaded} seed={seed}: {seconds:.0f} s, holdout {holdout_excess:.2f}%, {result.counts}", flush=True
    )
    return seconds, holdout_excess


def main():
    """Run every seed with and without the cascade, and print the totals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    options = parser.parse_args()
    for cascaded in (True, False):
        seconds, holdout_excess = zip(
            *(measure(cascaded, seed, options.candidates) for seed in options.seeds), strict=True
        )
        print(
            f"{'Cascaded' if cascaded else 'Plain'}: {sum(seconds):.0f} s of evaluation; "
            f"holdout excess has a median of {statistics.median(holdout_excess):.2f}%, "
            f"from {min(holdout_excess):.2f} to {max(holdout_excess):.2f}"
        )


if __name__ == "__main__":
    main()
