"""How far a run goes past its budget, with 16 requests allowed at once.

The real budget lets simulated requests out; cost follows the same rule as tokens. Each of 1,000 seeded runs has a
budget of between 3 and 300 mean replies. No reply is limited in length, as at a server with no listed price.
"""

import asyncio
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulated import spend_all

SIZES = {
    "evenly from 100 to 1,000": lambda rng: rng.randint(100, 1000),
    "100 or 1,000, as often": lambda rng: rng.choice((100, 1000)),
    "100, and one in ten 1,000": lambda rng: 1000 if rng.random() < 0.1 else 100,
}


def overrun(draw, seed):
    """How far one run went past its budget, as a share of its largest reply."""
    rng = random.Random(seed)
    budget = round(statistics.fmean(draw(rng) for _ in range(100)) * 3 * 100 ** rng.random())
    spent = asyncio.run(spend_all(budget, 16, lambda: draw(rng), rng))
    return (sum(spent) - budget) / max(spent)


if __name__ == "__main__":
    for name, draw in SIZES.items():
        runs = [overrun(draw, seed) for seed in range(1000)]
        within, near = (sum(each <= limit for each in runs) / 10 for limit in (0, 1))
        print(f"Replies of {name} tokens: {within}% of runs stay within the budget, and {near}% within one reply of it")
