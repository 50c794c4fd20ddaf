"""Reads the result of timing a program against the original, and puts it into words."""

from collections.abc import Sequence
from statistics import median

from evolve.ranking import Metrics, Ranking

METRIC = "speedup"
STEADY = (0.8, 1.25)
"""The range in which the original scores against itself, unless the machine is too noisy."""
_CLEAR = 1.5
_SAME = 1.02
_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def ranks_by_speedup(ranking: Ranking) -> bool:
    """Tell whether the one objective is a higher speedup."""
    return ranking.metric == METRIC and ranking.direction == "maximize" and not ranking.then


def is_timing(metrics: Metrics) -> bool:
    """Tell whether the metrics come from timing a program in turns with the original, as `evolve optimize` does."""
    return all(metrics.get(name, 0) > 0 for name in (METRIC, "seconds", "original_seconds"))


def is_clear_gain(new: Sequence[Metrics], old: Sequence[Metrics], min_gain: float = 0) -> bool:
    """Tell whether every run shows a gain far beyond noise, while the original is steady against itself."""
    if not (new and old and all(map(is_timing, (*new, *old)))):
        return False
    controls = [run[METRIC] for run in old]
    is_steady = STEADY[0] <= min(controls) and max(controls) <= STEADY[1]
    return is_steady and min(run[METRIC] for run in new) >= _CLEAR * (1 + min_gain) * max(1, *controls)


def summarize_timings(runs: Sequence[Metrics]) -> dict[str, float]:
    """Return the median speedup of the runs, with seconds that agree with it."""
    speedup, before = (median(run[name] for run in runs) for name in (METRIC, "original_seconds"))
    return {METRIC: speedup, "seconds": before / speedup, "original_seconds": before}


def describe_speedup(metrics: Metrics) -> str:
    """Describe a timing, as in "6.0 times faster, 18 ms → 3 ms"."""
    ratio = max(speedup := metrics[METRIC], 1 / speedup)
    figure = f"{ratio:.2f}" if ratio < 1.5 else f"{ratio:.1f}" if ratio < 100 else f"{ratio:,.0f}"
    words = "about as fast" if ratio < _SAME else f"{figure} times {'faster' if speedup > 1 else 'slower'}"
    return f"{words}, {format_seconds(metrics['original_seconds'])} → {format_seconds(metrics['seconds'])}"


def format_seconds(seconds: float) -> str:
    """Format a time with three significant digits, in the unit that suits it."""
    size, unit = next((each for each in _UNITS if seconds >= 0.9995 * each[0]), _UNITS[-1])
    return f"{float(f'{seconds / size:.3g}'):,g} {unit}"
