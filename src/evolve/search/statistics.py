"""Whether one set of measurements is better than another. Throughout, less is better.

The test is Wilcoxon's rank sum with its exact permutation distribution, so it holds for noise of any shape, ties
included. It is group sequential: the false-positive rate is spent over the looks and the finalists by Bonferroni's
inequality. Giving up early can only lower that rate.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from evolve.ranking import is_tie, merge_ties

FALSE_POSITIVES = 0.003
TESTS = 3
LOOKS = {8: 0.1, 11: 0.2, 15: 0.25, 22: 0.35}
"""Runs of each side at a look, with the look's share of one test's false positives."""
UNEVEN_LOOK = (4, 20)
"""Runs of the costlier and of the cheaper side at a look that comes first. It has the share that `LOOKS` leaves."""
_HOPELESS = {4: 0.4, 6: 0.55, 8: 0.62, 11: 0.68, 15: 0.72}
"""Runs of each side, with the share of pairs that the new must win for more runs to be worth their cost."""
_WIDE_MARGIN = 5
"""Standard errors."""
STOPS = sorted({*LOOKS, *_HOPELESS})
"""The runs of each side after which `decide` can end the test."""


def decide(new: Sequence[float], old: Sequence[float]) -> Literal["better", "not shown"] | None:
    """Test whether `new` is better than `old`. Return `None` if another run of each is needed."""
    runs = len(new)
    new, old = _without_rounding(new, old)
    threshold = FALSE_POSITIVES / TESTS * LOOKS.get(runs, 0)
    is_ahead = threshold and p_value(new, old) <= threshold and statistics.fmean(new) < statistics.fmean(old)
    if is_ahead and (varies(new) == varies(old) or _beats_a_constant(new, old)):
        return "better"
    wins = sum((one < other) + (one == other) / 2 for one in new for other in old) / (runs * len(old))
    return "not shown" if runs >= max(LOOKS) or wins < _HOPELESS.get(runs, 0) else None


def is_separated(new: Sequence[float], old: Sequence[float]) -> bool:
    """Test whether `new` is better than `old` at the uneven look."""
    threshold = FALSE_POSITIVES / TESTS * (1 - sum(LOOKS.values()))
    return p_value(new, old) <= threshold and statistics.fmean(new) < statistics.fmean(old)


def p_value(new: Sequence[float], old: Sequence[float]) -> float:
    """Return the share of all ways to split the values in which `new` ranks at least as well as it does."""
    new, old = _without_rounding(new, old)
    pooled = sorted([*new, *old])
    doubled_rank = {value: 2 * pooled.index(value) + pooled.count(value) for value in pooled}
    ways = math.comb(len(pooled), len(new))
    width = len(pooled) + 1
    # Digit s of tallies[k], in base 2**width, counts the ways to choose k values whose doubled ranks add up to s.
    tallies = [1] + [0] * len(new)
    for value in pooled:
        for k in range(len(new), 0, -1):
            tallies[k] += tallies[k - 1] << (width * doubled_rank[value])
    observed, digit = sum(doubled_rank[value] for value in new), (1 << width) - 1
    return sum((tallies[-1] >> (width * total)) & digit for total in range(observed + 1)) / ways


def estimate_gain(new: Sequence[float], old: Sequence[float]) -> tuple[float, float, float]:
    """Return Hodges and Lehmann's estimate of how much lower `new` is, and the ends of its 95% interval."""
    differences = sorted(other - one for one in new for other in old)
    spread = math.sqrt(len(differences) * (len(new) + len(old) + 1) / 12)
    cut = max(0, math.floor(len(differences) / 2 - 1.96 * spread) - 1)
    return statistics.median(differences), differences[cut], differences[-1 - cut]


def varies(values: Sequence[float]) -> bool:
    """Tell whether the values differ by more than rounding."""
    return bool(values) and not is_tie(min(values), max(values))


def standard_error(new: Sequence[float], old: Sequence[float]) -> float:
    """Return the standard error of the difference between the two means."""
    return math.sqrt(sum(statistics.variance(values) / len(values) for values in (new, old)))


def _beats_a_constant(new: Sequence[float], old: Sequence[float]) -> bool:
    """Test a gain where only one side varies, by the sign test or by a wide margin.

    The rank sum would count each run of the steady side as new evidence, and pass five times too often.
    """
    runs, wins = len(new), sum(one < other for one, other in zip(new, old, strict=True))
    chance = sum(math.comb(runs, count) for count in range(wins, runs + 1)) / 2**runs
    gap = statistics.fmean(old) - statistics.fmean(new)
    return chance <= FALSE_POSITIVES / TESTS or gap > _WIDE_MARGIN * standard_error(new, old)


def _without_rounding(new: Sequence[float], old: Sequence[float]) -> tuple[list[float], list[float]]:
    """Make the values that tie equal. Ranks would count the least difference as much as a large one."""
    merged = merge_ties([*new, *old])
    return [merged[value] for value in new], [merged[value] for value in old]
