"""Records the trials of one formula, and fits a surrogate model that predicts what a better formula looks like.

The surrogate assumes that the loss grows with the squared distance of a formula's values from some ideal values, and
estimates those from the scores so far. That is exact for a squared error, and a fair guess near the best formula for
many other losses. The surrogate only chooses what to try. Every score still comes from running the program.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evolve.proposers.builtin.formulas.samples import SampleTable
from evolve.proposers.builtin.formulas.terms import Term, Values
from evolve.ranking import Metrics, Ranking

_MAX_BEHAVIOURS = 20_000
_MIN_TRIALS = 12
_MIN_ACCURACY_TO_FIT = 0.7
_BEST_TRIALS, _RECENT_TRIALS = 20, 40
"""The trials that a surrogate is fitted to. With under a hundred in all, LAPACK uses one thread."""
_TRIALS_PER_UPDATE = 16
_INITIAL_SIZE, _ALWAYS_ALLOWED_SIZE, _MAX_SIZE = 9, 15, 30
_TRIALS_PER_NODE = 80
"""The size limit rises by at most one operator or operand in this many trials."""
_HEADROOM, _ROOM_FOR_COEFFICIENTS = 7, 2
_NEGLIGIBLE_SHARE = 0.03
"""A gain is negligible if it is below this share of all that longer formulas have gained over a simple one."""


@dataclass(frozen=True, slots=True, eq=False)
class _Trial:
    """One version of the formula, and the metrics that it scored."""

    term: Term
    metrics: Metrics


class TrialHistory:
    """The versions of one formula that were tried, and the surrogate and size limit that follow from them."""

    def __init__(self, table: SampleTable, ranking: Ranking) -> None:
        self._table = table
        self.ranking = ranking
        self._shortest_sizes: dict[int, int] = {}
        """The size of the shortest proposed formula, by the hash of its behaviour."""
        self._kept: list[_Trial] = []
        self._recent: deque[_Trial] = deque(maxlen=_RECENT_TRIALS)
        self._probe_ties = deque([False], maxlen=2)
        self.trials = self.probes = 0
        self.surrogate: Surrogate | None = None
        self._needed_size = 0

    @property
    def max_size(self) -> int:
        """The size that the formula may grow to. It rises slowly, and only while longer formulas score better."""
        allowed = min(_MAX_SIZE, max(_ALWAYS_ALLOWED_SIZE, self._needed_size + _HEADROOM))
        if self.surrogate and self.surrogate.can_fit_values:  # A fit penalizes size itself, and needs room.
            return allowed + _ROOM_FOR_COEFFICIENTS
        return min(allowed, _INITIAL_SIZE + self.trials // _TRIALS_PER_NODE)

    @property
    def order_only(self) -> bool:
        """Whether the score seems to depend only on the order of the values, as it does for a priority."""
        return all(self._probe_ties)

    def is_novel(self, term: Term) -> bool:
        """Return whether a formula behaves differently from every proposed one that is no longer than it.

        If only the order of the values counts, two formulas with the same order behave the same.
        """
        shortest = self._shortest_sizes.get(self._hash_behaviour(term, order_only=self.order_only))
        return shortest is None or term.size < shortest

    def record_proposal(self, term: Term) -> None:
        """Remember a formula's values and their order, for `is_novel`. When memory is full, forget the older half."""
        for order_only in (True, False):
            key = self._hash_behaviour(term, order_only=order_only)
            self._shortest_sizes[key] = min(term.size, self._shortest_sizes.get(key, term.size))
        if len(self._shortest_sizes) > _MAX_BEHAVIOURS:
            self._shortest_sizes = dict(list(self._shortest_sizes.items())[_MAX_BEHAVIOURS // 2 :])

    def record_probe(self, metrics: Metrics, before: Metrics) -> None:
        """Record whether scaling and shifting the formula, which keeps the order of its values, changed its score."""
        self._probe_ties.append(self._loss_of(metrics) == self._loss_of(before))

    def record_trial(self, term: Term, metrics: Metrics) -> None:
        """Record the metrics of one version of the formula, and update the surrogate every few trials."""
        self._recent.append(_Trial(term, metrics))
        self.trials += 1
        if self.trials % _TRIALS_PER_UPDATE == 0:
            self._update()

    def _hash_behaviour(self, term: Term, *, order_only: bool) -> int:
        """Return a hash of a formula's values on the samples, or of their order alone."""
        behaviour = self._table.compare_rows(term.values) if order_only else term.values.astype(np.float32)
        return hash(behaviour.tobytes())

    def _loss_of(self, metrics: Metrics) -> float | None:
        """Return the primary metric, signed so that less is better, or `None` if the metrics lack it."""
        score = metrics.get(self.ranking.metric)
        return None if score is None else self.ranking.loss(score)

    def _update(self) -> None:
        """Fit the surrogate again, and find the smallest size that scores nearly as well as the best trial."""
        scored = ((trial, self._loss_of(trial.metrics)) for trial in (*self._kept, *self._recent))
        losses = {trial: loss for trial, loss in scored if loss is not None}
        ranked = sorted(losses, key=lambda trial: (losses[trial], trial.term.size))
        if not ranked:
            return
        front = ranked[:1]  # The trials that no shorter formula beats, best first.
        for trial in ranked:
            if trial.term.size < front[-1].term.size:
                front.append(trial)
        simple = next((trial for trial in front if trial.term.size <= 3), front[-1])
        enough = losses[front[0]] + _NEGLIGIBLE_SHARE * (losses[simple] - losses[front[0]])
        self._needed_size = min(trial.term.size for trial in front if losses[trial] <= enough)
        self._kept = [*ranked[:_BEST_TRIALS], *front]
        used = list(dict.fromkeys([*ranked[:_BEST_TRIALS], *(trial for trial in self._recent if trial in losses)]))
        scores = np.array([losses[trial] for trial in used], dtype=float)
        self.surrogate = fit_surrogate(
            np.array([trial.term.values for trial in used]), scores, self._table, order_only=self.order_only
        )


@dataclass(frozen=True, kw_only=True)
class Surrogate:
    """A model that predicts a formula's loss from the distance between its values and the `ideal` ones."""

    table: SampleTable
    weights: Values | None
    """The weight of each row's value, or `None` if only the order of the values counts."""
    ideal: Values
    uncertainty: float
    """The typical error of a predicted squared distance, for each unit of distance from a known formula."""
    accuracy: float
    """The rank correlation of the losses with their predictions, each made without its own score."""

    @property
    def can_fit_values(self) -> bool:
        """Whether the ideal values are known well enough to fit a formula to them directly."""
        return self.weights is not None and self.accuracy > _MIN_ACCURACY_TO_FIT

    def score_variants(self, columns: Values, parent: Values, exploration: float) -> Values:
        """Score each column of values, where higher is more promising.

        A higher `exploration` favours values that are far from the parent's.
        """
        points = _project(columns, self.table, self.weights)
        steps = points - _project(parent.reshape(-1, 1), self.table, self.weights).astype(points.dtype)
        errors = points - self.ideal[:, None].astype(points.dtype)
        scores: Values = exploration * self.uncertainty * _row_norms(steps.T) - _row_norms(errors.T) ** 2
        return scores


def fit_surrogate(trials: Values, losses: Values, table: SampleTable, *, order_only: bool) -> Surrogate | None:
    """Return the surrogate that predicts the losses best, or `None` if none can be fitted.

    `trials` has one row of values for each trial, and the first row must be the one with the lowest loss.
    """
    sizes = np.abs(trials[0])
    typical_size = sizes.mean() or 1
    relative = 1 / (sizes + 0.05 * typical_size)
    weightings = [None] if order_only else [None, np.ones_like(sizes), relative / relative.mean()]
    surrogates = [surrogate for weights in weightings for surrogate in _fit_surrogates(trials, losses, table, weights)]
    return max(surrogates, key=lambda surrogate: surrogate.accuracy, default=None)


def _fit_surrogates(trials: Values, losses: Values, table: SampleTable, weights: Values | None) -> Iterator[Surrogate]:
    """Yield several ridge regressions of `rise = slope * (|step|^2 - 2 step . (ideal - best))`.

    A trial's `step` is its values minus those of the best trial, and its `rise` is how much higher its loss is.
    """
    points = _project(trials.T, table, weights).T.copy()
    steps = points[1:] - points[0]
    lengths = _row_norms(steps)
    usable = (lengths > 0) & (lengths < 1e30)
    if usable.sum() < _MIN_TRIALS:
        return
    steps, lengths, others = steps[usable], lengths[usable], losses[1:][usable]
    # The model is less accurate far from the best trial, so distant trials get less weight.
    scales = lengths * np.sqrt(1 + (lengths / np.median(lengths)) ** 2)
    steps = steps / scales[:, None]
    quadratic = lengths**2 / scales
    # `einsum` stays on one core, where a matrix product would wake a pool of threads.
    gram = np.einsum("ik,jk", steps, steps)
    ranks = _center_ranks(others)
    # Try the loss as it is, its square (it may be a root of a squared error), and its rank (it may have jumps).
    rises = [others - losses[0], np.abs(others**2 - losses[0] ** 2), ranks - ranks.min() + 1]
    for ridge in (0.2,) if weights is None else (1e-6, 1e-3, 0.05):
        inverse = np.linalg.inv(gram + ridge * np.eye(len(gram)))
        solved = np.einsum("ij,j", inverse, quadratic)
        for rise in rises:
            slope = (solved * rise / scales).sum() / (solved * quadratic).sum()
            if 0 < slope < np.inf:
                shares = np.einsum("ij,j", inverse, quadratic - rise / scales / slope)
                errors = shares / inverse.diagonal() * scales
                predicted = _center_ranks(rise / slope + errors)
                yield Surrogate(
                    table=table,
                    weights=weights,
                    ideal=points[0] + np.einsum("i,ij", shares, steps) / 2,
                    uncertainty=float(np.sqrt(((errors / scales) ** 2).mean())),
                    accuracy=float((predicted * ranks).sum() / (ranks * ranks).sum()),
                )


def _project(columns: Values, table: SampleTable, weights: Values | None) -> Values:
    """Return columns of values in the form in which distances are measured: weighted, or as comparisons of rows."""
    if weights is None:
        return table.compare_rows(columns, subset=True).astype(np.float32)
    points: Values = columns * weights[:, None].astype(columns.dtype)
    return points


def _row_norms(rows: Values) -> Values:
    lengths: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return lengths


def _center_ranks(values: Values) -> Values:
    """Return the rank of each value, shifted so that the mean rank is zero."""
    ranks: Values = values.argsort(kind="stable").argsort() - (len(values) - 1) / 2
    return ranks
