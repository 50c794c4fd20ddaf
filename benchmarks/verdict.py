"""How often the verdict is wrong. Seeds run from 0, and noise is drawn from each job's own seed.

These are whole runs of the real loop and verdict; only the proposer and the executor are simulated.

False gains: 25 distinct candidates, each exactly as good as the original. A slow one says that it took 30 s. A steady
original always scores the median of the noise, so that only the candidates vary. Their code then either draws a random
number itself, or shows no sign of chance, as when a library draws it.
Three finalists: the verdict alone is given three programs, with the one that is better by two standard deviations of
one execution in each place in turn.
Three gains: the same, but all three beat the original by a further four standard deviations.
One among 25: a whole run in which one candidate, at a random place, is better by that much.
"""

import argparse
import asyncio
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulated import Noisy, simulate

from evolve.program import Evaluation, Program
from evolve.ranking import Ranking
from evolve.search.noise import Noise
from evolve.search.verdict import Verifier

HIDDEN, VISIBLE = "simulated:Numbered", "simulated:NumberedWithChance"
SETTINGS = {
    "quick": ({}, HIDDEN),
    "slow": ({"seconds": 30}, HIDDEN),
    "quick beside a steady original": ({"steady": True}, VISIBLE),
    "slow beside a steady original": ({"seconds": 30, "steady": True}, VISIBLE),
    "quick beside it, with hidden chance": ({"steady": True}, HIDDEN),
    "slow beside it, with hidden chance": ({"seconds": 30, "steady": True}, HIDDEN),
}


class DrawingScorer:
    workers, may_be_timed = 2, False

    def seconds_of(self, program):
        return 0

    def __init__(self, seed, better, gain):
        self.rng, self.better, self.gain, self.executions = random.Random(seed), better, gain, 0

    async def score(self, program, context, *, alone=False):
        self.executions += 1
        mean = 0 if program.id == "0" else self.gain + (2 if program.id == self.better else 0)
        return Evaluation(metrics={"fitness": self.rng.gauss(mean, 1)})


async def three_finalists(seed, gain=0):
    scorer = DrawingScorer(seed, better=str(1 + seed % 3), gain=gain)
    original, *finalists = (
        Program(id=str(number), parents=("0",)[:number], metrics={"fitness": number and gain + 1})
        for number in range(4)
    )
    judge = Verifier(scorer, Ranking(), has_holdout=False, seed=seed)
    await judge.admit(original)
    verdict = await judge.judge(finalists, Noise(Ranking()))
    return verdict.best.id == scorer.better, scorer.executions


def one_among_25(seed):
    better = random.Random(seed).randint(1, 25)
    executor = Noisy("normal", {better: 2})
    result = simulate(executor, seed)
    return result.best.id.endswith(f".{better}"), sum(job.audit for job in executor.jobs) - 26


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=500)
    seeds = range(parser.parse_args().runs)
    won, executions = zip(*(asyncio.run(three_finalists(seed)) for seed in seeds), strict=True)
    print(f"Three finalists: confirmed in {sum(won)} of {len(seeds)}, with {max(executions)} executions at most")
    won, executions = zip(*(asyncio.run(three_finalists(seed, gain=4)) for seed in seeds), strict=True)
    print(f"Three gains: the best won {sum(won)} of {len(seeds)}, with {max(executions)} executions at most")
    won, extra = zip(*map(one_among_25, seeds), strict=True)
    print(f"One among 25: won {sum(won)} of {len(seeds)}, with {max(extra)} extra executions at most")
    for noise in ("normal", "student-t(3)", "log-normal", "coin"):
        false = [
            sum(simulate(Noisy(noise, **kind), seed, proposer=proposer).improved for seed in seeds)
            for kind, proposer in SETTINGS.values()
        ]
        counts = ", ".join(f"{count} {name}" for name, count in zip(SETTINGS, false, strict=True))
        print(f"False gains in {len(seeds)} runs with {noise} noise: {counts}", flush=True)


if __name__ == "__main__":
    main()
