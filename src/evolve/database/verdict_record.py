"""What the verdict measured and decided, as data. It is stored beside the log, and is never part of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from evolve.ranking import Metrics, Ranking, mean_metrics

VERDICT_RECORD = "verdict"
"""The name of its blob."""
FinalistOutcome = Literal[
    "winner",
    "outranked",
    "untested",
    "unfinished",
    "holdout",
    "noise",
    "min_gain",
    "failed",
    "check",
    "slower",
    "unconfirmed",
]
"""`unconfirmed` is for a run whose log shows that a finalist fell, and not why."""
REFUSALS: tuple[FinalistOutcome, ...] = ("holdout", "noise", "min_gain", "failed", "check", "slower", "unconfirmed")
FAILURES: dict[str, tuple[FinalistOutcome, str]] = {
    "verdict": ("failed", "when it was run again"),
    "holdout": ("holdout", "on the holdout"),
    "inspection": ("check", "its last check"),
}
"""By the context of a run that fails: the finalist's outcome, and the words for where it failed."""


@dataclass(frozen=True, kw_only=True)
class ComparedRuns:
    """The runs of a finalist beside those of the original, on one metric."""

    metric: str
    direction: str
    runs: tuple[float, ...] = ()
    original_runs: tuple[float, ...] = ()
    score: float | None = None
    original_score: float | None = None
    """The figure that stands for each side's runs."""
    average: Literal["mean", "median"] = "mean"


@dataclass(frozen=True, kw_only=True)
class FinalistRecord:
    """What became of one finalist."""

    id: str
    outcome: FinalistOutcome
    reason: str = ""
    """Why it did not win, as a sentence."""
    metric: str
    """The objective on which the search claimed a gain."""
    search_score: float | None
    fresh: ComparedRuns | None = None
    """The runs of its test or, if it was not tested, those that were made to choose among the finalists."""
    holdout: ComparedRuns | None = None


@dataclass(frozen=True, kw_only=True)
class VerdictRecord:
    """The finalists in the search's order, and how the scorer was kept from them."""

    verdict: str = ""
    """The `Result.verdict` that it belongs to. A run that is resumed leaves its record behind."""
    finalists: tuple[FinalistRecord, ...] = ()
    guard: tuple[str, ...] = ()
    """Sentences on the guard that the winner ran under."""


def compare_runs(
    objective: Ranking, new: Sequence[Metrics], old: Sequence[Metrics], *, is_speedup: bool = False
) -> ComparedRuns | None:
    """Return the runs of both sides, if the finalist has any. A speedup is 1 for the original by its definition."""
    metric = objective.metric
    runs, original_runs = (tuple(run[metric] for run in side if metric in run) for side in (new, old))
    if not runs:
        return None
    return ComparedRuns(
        metric=metric,
        direction=objective.direction,
        runs=runs,
        original_runs=original_runs,
        score=median(runs) if is_speedup else mean_metrics(new).get(metric),
        original_score=1.0 if is_speedup else mean_metrics(old).get(metric),
        average="median" if is_speedup else "mean",
    )
