"""What has been tried for one formula, and what that predicts of a better one.

The loss is taken to grow with the squared distance from some ideal behaviour. Scores then place that ideal, as
distances from known points place a ship. That is exact for a squared error, and a fair guess near the best formula
for much else. It only chooses what to try: every score still comes from running the program.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evolve.proposers.builtin.formulas.samples import Table
from evolve.proposers.builtin.formulas.terms import Term, Values
from evolve.proposers.builtin.yardstick import Yardstick
from evolve.ranking import Metrics

_FEWEST_TRIALS = 12
_SKILL_TO_FIT = 0.7


@dataclass(frozen=True, kw_only=True)
class Aim:
    table: Table
    weights: Values | None
    """What each row's value counts for, or `None` if only their order counts."""
    ideal: Values
    doubt: float
    """The typical error of a predicted squared distance, for each unit of distance from a known formula."""
    skill: float
    """The rank correlation of the losses with their predictions, each made without its own score."""

    @property
    def is_curve(self) -> bool:
        """Whether the values themselves are known well enough to be fitted."""
        return self.weights is not None and self.skill > _SKILL_TO_FIT

    def promise(self, columns: Values, parent: Values, daring: float) -> Values:
        """For each column of values, and higher is better. `daring` favours what is far from the parent."""
        seen = _seen(columns, self.table, self.weights)
        steps = seen - _seen(parent.reshape(-1, 1), self.table, self.weights).astype(seen.dtype)
        misses = seen - self.ideal[:, None].astype(seen.dtype)
        promise: Values = daring * self.doubt * _lengths(steps.T) - _lengths(misses.T) ** 2
        return promise


def estimate(trials: Values, losses: Values, table: Table, *, order_only: bool) -> Aim | None:
    """The aim that predicts best, from a row of values for each trial. The first has the least loss."""
    sizes = np.abs(trials[0])
    relative = 1 / (sizes + 0.05 * (sizes.mean() or 1))
    views = [None] if order_only else [None, np.ones_like(sizes), relative / relative.mean()]
    aims = [aim for weights in views for aim in _aims(trials, losses, table, weights)]
    return max(aims, key=lambda aim: aim.skill, default=None)


def _aims(trials: Values, losses: Values, table: Table, weights: Values | None) -> Iterator[Aim]:
    """Fits `rise = slope * (|step|^2 - 2 step . (ideal - best))` by ridge regression, in a few ways."""
    seen = _seen(trials.T, table, weights).T.copy()
    steps = seen[1:] - seen[0]
    lengths = _lengths(steps)
    usable = (lengths > 0) & (lengths < 1e30)
    if usable.sum() < _FEWEST_TRIALS:
        return
    steps, lengths, others = steps[usable], lengths[usable], losses[1:][usable]
    # The model holds less well far away.
    scales = lengths * np.sqrt(1 + (lengths / np.median(lengths)) ** 2)
    steps, bowl = steps / scales[:, None], lengths**2 / scales
    # `einsum` stays on one core, where a matrix product would wake a pool of threads.
    gram, places = np.einsum("ik,jk", steps, steps), _ranks(others)
    # An error may come squared or not, and a loss that jumps is best known by its rank.
    rises = [others - losses[0], np.abs(others**2 - losses[0] ** 2), places - places.min() + 1]
    for ridge in (0.2,) if weights is None else (1e-6, 1e-3, 0.05):
        inverse = np.linalg.inv(gram + ridge * np.eye(len(gram)))
        pull = np.einsum("ij,j", inverse, bowl)
        for rise in rises:
            slope = (pull * rise / scales).sum() / (pull * bowl).sum()
            if 0 < slope < np.inf:
                shares = np.einsum("ij,j", inverse, bowl - rise / scales / slope)
                misses = shares / inverse.diagonal() * scales
                predicted = _ranks(rise / slope + misses)
                yield Aim(
                    table=table,
                    weights=weights,
                    ideal=seen[0] + np.einsum("i,ij", shares, steps) / 2,
                    doubt=float(np.sqrt(((misses / scales) ** 2).mean())),
                    skill=float((predicted * places).sum() / (places * places).sum()),
                )


def _seen(columns: Values, table: Table, weights: Values | None) -> Values:
    if weights is None:
        return table.order(columns, brief=True).astype(np.float32)
    seen: Values = columns * weights[:, None].astype(columns.dtype)
    return seen


def _lengths(rows: Values) -> Values:
    lengths: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return lengths


def _ranks(values: Values) -> Values:
    """Centred on zero."""
    ranks: Values = values.argsort(kind="stable").argsort() - (len(values) - 1) / 2
    return ranks


_REMEMBERED = 20_000
_BEST, _FAMILIES, _RECENT = 20, 38, 40
"""The trials that an aim is estimated from. With under a hundred in all, LAPACK uses one thread."""
_TRIALS_PER_AIM = 16
_HEADROOM, _FOR_COEFFICIENTS = 7, 2
_TRIALS_PER_NODE = 80
_AT_FIRST, _ALWAYS_ALLOWED, _LARGEST = 9, 15, 30
_NEGLIGIBLE = 0.03
"""A share of all that length has gained."""
_TOLL = 0.02
"""The share of it that each operator or operand must earn."""
_KINDS = {"/": "/", "min": "bound", "max": "bound", "<": "test", ">": "test", "exp": "exp"}


@dataclass(frozen=True, slots=True, eq=False)
class _Trial:
    term: Term
    family: frozenset[str]
    metrics: Metrics


class Record:
    def __init__(self, table: Table, yardstick: Yardstick) -> None:
        self._table = table
        self._yardstick = yardstick
        self._shortest: dict[int, int] = {}
        self._kept: list[_Trial] = []
        self._recent: deque[_Trial] = deque(maxlen=_RECENT)
        self._ties = deque([False], maxlen=2)
        self.trials = self.probes = 0
        self.aim: Aim | None = None
        self._needed = 0
        self.elders: list[Term] = []
        """The best of each family for its length, best first. A run's population is soon all of one family."""

    @property
    def largest(self) -> int:
        """The size that a formula may grow to. It rises slowly, and only as far as length has been paying."""
        earned = min(_LARGEST, max(_ALWAYS_ALLOWED, self._needed + _HEADROOM))
        if self.aim and self.aim.is_curve:  # A fit has its own price for length, and needs room for coefficients.
            return earned + _FOR_COEFFICIENTS
        return min(earned, _AT_FIRST + self.trials // _TRIALS_PER_NODE)

    @property
    def order_only(self) -> bool:
        """Whether the score seems to depend only on which values are higher, as that of a priority does."""
        return all(self._ties)

    def is_new(self, term: Term) -> bool:
        """Whether nothing as short that was proposed behaves the same."""
        return term.size < self._shortest.get(self._key(term, self.order_only), term.size + 1)

    def note_proposed(self, term: Term) -> None:
        for key in (self._key(term, True), self._key(term, False)):
            self._shortest[key] = min(term.size, self._shortest.get(key, term.size))
        if len(self._shortest) > _REMEMBERED:
            self._shortest = dict(list(self._shortest.items())[_REMEMBERED // 2 :])

    def note_stretched(self, metrics: Metrics, before: Metrics) -> None:
        """Note the score of a formula that was scaled and shifted, which leaves its order as it was."""
        self._ties.append(self._yardstick.loss(metrics) == self._yardstick.loss(before))

    def note_scored(self, term: Term, metrics: Metrics) -> None:
        self._recent.append(_Trial(term, _family(term), metrics))
        self.trials += 1
        if self.trials % _TRIALS_PER_AIM == 0:
            self._review()

    def _review(self) -> None:
        scored = ((trial, self._yardstick.loss(trial.metrics)) for trial in (*self._kept, *self._recent))
        losses = {trial: loss for trial, loss in scored if loss is not None}
        ranked = sorted(losses, key=lambda trial: (losses[trial], trial.term.size))
        if not ranked:
            return
        front = ranked[:1]
        for trial in ranked:
            if trial.term.size < front[-1].term.size:
                front.append(trial)
        plain = next((trial for trial in front if trial.term.size <= 3), front[-1])
        enough = losses[front[0]] + _NEGLIGIBLE * (losses[plain] - losses[front[0]])
        self._needed = min(trial.term.size for trial in front if losses[trial] <= enough)
        toll = _TOLL * (losses[plain] - losses[front[0]])
        heads: dict[frozenset[str], _Trial] = {}
        for trial in sorted(ranked, key=lambda trial: losses[trial] + toll * trial.term.size):
            heads.setdefault(trial.family, trial)
        elders = list(heads.values())[:_FAMILIES]
        self.elders = [trial.term for trial in elders]
        self._kept = [*ranked[:_BEST], *front, *elders]
        used = list(dict.fromkeys([*ranked[:_BEST], *elders, *(trial for trial in self._recent if trial in losses)]))
        scores = np.array([losses[trial] for trial in used], dtype=float)
        self.aim = estimate(
            np.array([trial.term.values for trial in used]), scores, self._table, order_only=self.order_only
        )

    def _key(self, term: Term, order_only: bool) -> int:
        return hash((self._table.order(term.values) if order_only else term.values.astype(np.float32)).tobytes())


def _family(term: Term) -> frozenset[str]:
    """The inputs that it reads, and the kinds of operation that shape it most."""
    parts = [part for _, part in term.walk()]
    return frozenset(_KINDS.get(part.operation, "") or part.name for part in parts)
