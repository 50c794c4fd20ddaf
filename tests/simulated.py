"""Plugs that put the real loop, budget and verdict through many runs quickly, with no process and no server."""

import asyncio
import random
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from people import SCRIPT

import evolve
from evolve.database import ProgramDatabase
from evolve.errors import BudgetSpentError
from evolve.events import Answered, Limits
from evolve.executor import Evaluation, Executor
from evolve.program import Usage
from evolve.proposers import Proposal, Proposer
from evolve.search.budget import Budget
from evolve.search.request_limiter import RequestLimiter

NOISES = {
    "normal": lambda rng: rng.gauss(0, 1),
    "student-t(3)": lambda rng: rng.gauss(0, 1) / (rng.gammavariate(1.5, 2) / 3) ** 0.5,
    "log-normal": lambda rng: rng.lognormvariate(0, 1),
    "coin": lambda rng: rng.randrange(2),
    "none": lambda rng: 0,
}
MEDIANS = {"log-normal": 1, "coin": 0.5}


class Numbered(Proposer):
    """Candidate n returns 100 + n."""

    async def propose(self, request):
        return Proposal(code=f"def answer():\n    return {100 + int(request.id.rpartition('.')[2])}")


class NumberedWithChance(Proposer):
    """As `Numbered`, with code that draws a random number."""

    async def propose(self, request):
        number = 100 + int(request.id.rpartition(".")[2])
        return Proposal(code=f"def answer():\n    import random\n    return {number} + random.random()")


class Noisy(Executor):
    """Scores candidate n as `gains[n]`, or 0, plus noise. `jobs` keeps them all.

    Each candidate says that it took `seconds`. A `steady` original scores the median of the noise.
    """

    def __init__(self, noise, gains=(), *, seconds=0, steady=False):
        self.seconds, self.median = seconds, MEDIANS.get(noise, 0) if steady else None
        self.noise, self.gains, self.jobs = NOISES[noise], dict(gains), []

    async def run(self, job):
        self.jobs.append(job)
        number = int(re.search(rb"return (\d+)", job.files["main.py"])[1]) - 100 if job.files else 0
        rng = random.Random(f"noise {job.seed}")
        noise = self.noise(rng) if number or self.median is None else self.median
        return Evaluation(metrics={"fitness": self.gains.get(number, 0) + noise}, seconds=self.seconds if number else 0)


class Table(Executor):
    """Scores the value that a program returns by a table, and fails where that has `None`.

    An evaluation waits while `holds(value, times scored before)` is true.
    """

    def __init__(self, scores, holds=lambda value, times: False):
        self.scores, self.holds, self.seen = scores, holds, []

    async def run(self, job):
        value = int(re.search(rb"return (\d+)", job.files["main.py"])[1]) if job.files else 1
        times = self.seen.count(value)
        self.seen.append(value)
        while self.holds(value, times):
            await asyncio.sleep(0.01)
        if (score := self.scores.get(value, 0)) is None:
            return Evaluation(error=f"Traceback:\nKeyError: {value}")
        return Evaluation(metrics={"fitness": score, "size": value % 3})


def simulate(executor, seed, iterations=25, proposer="simulated:Numbered", **settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(SCRIPT)
        plugs = {"proposer": proposer, "executor": executor, "database": "memory", "mount_dir": folder}
        return evolve.run(Path(folder, "main.py"), **plugs, seed=seed, iterations=iterations, quiet=True, **settings)


async def spend_all(tokens, concurrency, size, rng):
    """The sizes of the replies that a budget of tokens lets through. Each takes a random number of turns."""
    database, spent = ProgramDatabase(), []
    limiter = RequestLimiter(Budget(Limits(tokens=tokens), database), concurrency)

    async def request():
        for _ in range(rng.randrange(5, 50)):
            await asyncio.sleep(0)
        spent.append(size())
        database.record(Answered(program="1", parent="0", model="", usage=Usage(requests=1, output_tokens=spent[-1])))

    async def lane():
        with suppress(BudgetSpentError):
            while True:
                await limiter.spend(request)

    await asyncio.gather(*(lane() for _ in range(concurrency + 2)))
    return spent
