"""The one rule that says which of two programs is better."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from evolve.program import Evaluation

Metrics = Mapping[str, float]
Key = tuple[float, ...]

_RELATIVE_ROUNDING = 2e-11
"""Adding 0.1 a million times is off by 1.3e-11 of the sum."""
_ABSOLUTE_ROUNDING = 1e-15
_RESIDUE_BITS = 12
_LARGEST_COUNT = 2**45
"""Above this, a float has so few bits left for a fraction that it may be whole by accident."""


def is_tie(one: float, other: float) -> bool:
    """Tell whether two scores differ by no more than rounding. Whole numbers are exact.

    A score near zero is often what is left of a subtraction, and carries the rounding of the larger numbers that went
    in. Such a residue has only a few significant bits, whereas a quantity that is just small has them all.
    """
    gap, size = abs(one - other), max(abs(one), abs(other))
    if gap <= _RELATIVE_ROUNDING * size and gap < math.inf:
        are_whole = size < _LARGEST_COUNT and one % 1 == other % 1 == 0
        return not gap or not (are_whole or (isinstance(one, int) and isinstance(other, int)))
    if gap > _RELATIVE_ROUNDING:
        return False
    return gap <= _ABSOLUTE_ROUNDING or (math.frexp(gap)[0] * 2**_RESIDUE_BITS).is_integer()


def is_far(one: float, other: float) -> bool:
    """Tell whether two scores are so far apart that neither ties with the other, or with what ties with the other."""
    return abs(one - other) > 4 * _RELATIVE_ROUNDING * max(1, abs(one), abs(other))


def merge_ties(losses: Iterable[float]) -> dict[float, float]:
    """Map each loss to the least one of its group of ties.

    Each member ties with that least one, so a chain of tiny steps does not make a real difference a tie.
    """
    merged, least = {}, math.nan
    for loss in sorted(set(losses)):
        merged[loss] = least = least if is_tie(least, loss) else loss
    return merged


class _RoundedLoss(float):
    """A part of a sort key, which compares as equal to whatever it ties with. Its hash is that of the exact value."""

    __slots__ = ()
    __hash__ = float.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | float) and is_tie(self.real, other.real)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: float) -> bool:
        return self.real < other.real and self != other

    def __gt__(self, other: float) -> bool:
        return self.real > other.real and self != other

    def __le__(self, other: float) -> bool:
        return not self > other

    def __ge__(self, other: float) -> bool:
        return not self < other


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Orders programs by a metric, and then by any further objectives."""

    metric: str = "fitness"
    direction: Literal["maximize", "minimize"] = "maximize"
    then: tuple["Ranking", ...] = ()
    """Further objectives, which break ties in turn."""

    @cached_property
    def objectives(self) -> tuple["Ranking", ...]:
        """Each objective as a ranking of its own, the main one first."""
        return (replace(self, then=()), *self.then)

    def key(self, metrics: Metrics) -> Key:
        """Return a sort key that puts better metrics first. Keys that differ only by rounding compare as equal."""
        return self.key_of_losses(self.losses(metrics))

    def key_of_losses(self, losses: Iterable[float]) -> Key:
        """Return the sort key for the exact loss on each objective."""
        return tuple([loss if isinstance(loss, int) else _RoundedLoss(loss) for loss in losses])

    def losses(self, metrics: Metrics) -> Key:
        """Return the exact loss on each objective."""
        return tuple([objective.loss(metrics[objective.metric]) for objective in self.objectives])

    def loss(self, score: float) -> float:
        """Return the score with the sign that makes less better. Applying it twice gives the score back."""
        return -score if self.direction == "maximize" else score

    def beats(self, one: Metrics, other: Metrics) -> bool:
        """Return whether `one` is better than `other` by more than rounding."""
        return self.key(one) < self.key(other)

    def covers(self, one: Metrics, other: Metrics) -> bool:
        """Return whether `one` is at least as good as `other` on every objective."""
        return not any(objective.beats(other, one) for objective in self.objectives)

    def find_deciding_objective(self, one: Metrics, other: Metrics) -> "Ranking":
        """Return the first objective on which they differ, or the main one if they are equal."""
        differing = (each for each in self.objectives if not is_tie(one[each.metric], other[each.metric]))
        return next(differing, self.objectives[0])

    def over(self, *runs: Metrics) -> "Ranking":
        """Return this ranking without the further objectives that any of the runs lacks."""
        return replace(self, then=tuple(each for each in self.then if all(each.metric in run for run in runs)))

    def describe(self) -> str:
        """Describe the objectives in words, for a prompt or a message."""
        return ", and then ".join(f'{each.direction} the metric "{each.metric}"' for each in self.objectives)

    def describe_scores(self, metrics: Metrics) -> str:
        """Format the value of each objective, for a prompt."""
        return ", ".join(f"{each.metric} = {metrics[each.metric]:.10g}" for each in self.objectives)

    def checked(self, evaluation: Evaluation) -> Evaluation:
        """Return the evaluation with a bare number named, or as a failure if it has nothing to rank by."""
        if 0 < evaluation.metrics.get("cost_usd", 0) < math.inf:
            evaluation = replace(evaluation, cost_usd=float(evaluation.metrics["cost_usd"]))
        if evaluation.status != "ok":
            return replace(evaluation, metrics={}, error=evaluation.error or "The evaluation ran out of time.")
        metrics = {name or self.metric: value for name, value in evaluation.metrics.items()}
        setting = "objectives" if self.then else "primary_metric"
        problems = (
            _find_problem(objective.metric, metrics, evaluation.notes, setting) for objective in self.objectives
        )
        problem = next(filter(None, problems), None)
        return replace(evaluation, metrics={} if problem else metrics, error=problem)


def _find_problem(metric: str, metrics: Metrics, notes: Mapping[str, str], setting: str) -> str | None:
    """Return why a metric cannot be ranked, or `None` if it can. `setting` is the one that names the metric."""
    if metric in notes:
        return f'The metric "{metric}" is not a number: {notes[metric][:200]}'
    if metric not in metrics:
        returned = ", ".join(f'"{name}"' for name in [*metrics, *notes][:20]) or "none"
        return (
            f'The entry point returned no metric named "{metric}". It returned: {returned}.\n'
            f"Return that metric, or name another in the `{setting}` setting."
        )
    try:
        finite = math.isfinite(metrics[metric])
    except OverflowError:
        return f'The metric "{metric}" is too large to compare.'
    return None if finite else f'The metric "{metric}" is {metrics[metric]}, which cannot be ranked.'


def mean_metrics(runs: Sequence[Metrics]) -> dict[str, float]:
    """Return each metric's mean over the runs that have it. One that never varies keeps its exact value and type."""
    columns = {name: [run[name] for run in runs if name in run] for run in runs for name in run}
    return {name: values[0] if len(set(values)) == 1 else _mean(values) for name, values in columns.items()}


def _mean(values: Sequence[float]) -> float:
    """Return the mean without overflow. If any value is infinite or NaN, so is the result."""
    return math.fsum(value / len(values) for value in values) if all(map(math.isfinite, values)) else sum(values)
