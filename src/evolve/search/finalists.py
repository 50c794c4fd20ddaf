"""Which finalist is the best, by fresh runs, and which must be run again to tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from evolve.database.strategies import rank_and_length
from evolve.program import Program
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.search.comparison import SAME_RUNS
from evolve.search.noise import NEGLIGIBLE, Noise

MOST_RUNS_EACH = 6
_TIED, _CLEAR = 1, 2
"""The standard errors within which two means tie, and beyond which they clearly differ."""
_STEADIER = 2
"""A program is less steady than another if its standard deviation is over this many times as large."""


@dataclass(eq=False)
class Finalist:
    """A program in the verdict, with its fresh runs."""

    program: Program
    runs: list[Metrics] = field(default_factory=list)
    holdout_runs: list[Metrics] = field(default_factory=list)
    test_runs: tuple[Sequence[Metrics], Sequence[Metrics]] = ((), ())
    """Its own runs and the original's in its latest test."""
    is_slow: bool = False
    is_checked: bool = False
    """Whether it has passed its last check."""

    @property
    def metrics(self) -> Metrics:
        """The means of its fresh runs. The search's score, which luck may have raised, stands in until it has one."""
        return mean_metrics(self.runs) or self.program.metrics


class Standings:
    """The finalists that have not been ruled out, and the order in which their fresh runs put them."""

    def __init__(self, ranking: Ranking, finalists: list[Finalist], original: Program, noise: Noise) -> None:
        self._ranking = ranking
        self.finalists = finalists
        self._original = original
        self._noise = noise

    def add_run(self, finalist: Finalist, metrics: Metrics) -> None:
        """Record a fresh run of a finalist."""
        finalist.runs.append(metrics)
        self._noise.add(finalist.program, metrics)

    def list_undecided(self, contenders: Sequence[Finalist]) -> list[Finalist]:
        """Return the contenders to run next, or none if more runs would not change the choice.

        Only the leader and those that noise could put level with it are run, so steady scores cost nothing.
        """
        leader = min(contenders, key=lambda each: self._ranking.key(each.metrics))
        rivals = [each for each in contenders if each is not leader and self._may_catch_up(each, leader)]
        due = [
            each for each in (leader, *rivals) if rivals and len(each.runs) < MOST_RUNS_EACH and self._is_noisy(each)
        ]
        fewest = min((len(each.runs) for each in due), default=0)
        return [each for each in due if len(each.runs) == fewest]

    def choose(self, contenders: Sequence[Finalist]) -> Finalist:
        """Return the best contender. A tie on every objective goes to the steadier, and then to the shorter."""
        tied = list(contenders)
        for objective in self._ranking.objectives:
            best = min(tied, key=lambda each: objective.losses(each.metrics))
            tied = [each for each in tied if self._ties(objective, each, best)]
        for objective in self._ranking.objectives:
            least = min(self._spread(objective, each) for each in tied)
            tied = [each for each in tied if self._spread(objective, each) <= _STEADIER * least]
        return min(tied, key=lambda each: rank_and_length(each.program)[1])

    def leads(self, finalist: Finalist) -> bool:
        """Tell whether no other finalist would be chosen before this one."""
        return self.choose(self.finalists) is finalist

    def outdoes(self, one: Finalist, other: Finalist) -> bool:
        """Tell whether `one` is clearly better than `other`, or at least as good and steady where `other` is not."""
        if self._ranking.beats(other.metrics, one.metrics):
            return False
        is_steadier = any(
            self._spread(each, other) and not self._spread(each, one) for each in self._ranking.objectives
        )
        is_clear = self._ranking.beats(one.metrics, other.metrics) and not self._may_catch_up(other, one)
        return is_clear or is_steadier

    def _may_catch_up(self, rival: Finalist, leader: Finalist) -> bool:
        """Tell whether noise could explain the leader's lead, or hide a difference between the two."""
        for objective in self._ranking.objectives:
            if objective.metric in self._noise.noisy:
                gain = objective.losses(self._original.metrics)[0] - objective.losses(leader.metrics)[0]
                negligible = NEGLIGIBLE * max(0, gain) if leader.is_slow or rival.is_slow else 0
                return self._is_within(objective, rival, leader, _CLEAR, negligible)
            if objective.beats(leader.metrics, rival.metrics):
                break
        return False

    def _ties(self, objective: Ranking, rival: Finalist, best: Finalist) -> bool:
        """Tell whether the rival is level with the best. Only those that have been measured get a margin for noise."""
        if min(len(rival.runs), len(best.runs)) < SAME_RUNS:
            return not objective.beats(best.metrics, rival.metrics)
        return self._is_within(objective, rival, best, _TIED)

    def _is_within(self, objective: Ranking, rival: Finalist, best: Finalist, errors: float, margin: float = 0) -> bool:
        """Tell whether so many standard errors would put the rival level with the best, or `margin` ahead of it."""
        error = math.hypot(self._estimate_error(objective, rival), self._estimate_error(objective, best))
        gap = objective.losses(rival.metrics)[0] - objective.losses(best.metrics)[0]
        return gap + margin <= errors * error or not (margin or objective.beats(best.metrics, rival.metrics))

    def _is_noisy(self, finalist: Finalist) -> bool:
        return any(self._estimate_error(objective, finalist) for objective in self._ranking.objectives)

    def _spread(self, objective: Ranking, finalist: Finalist) -> float:
        return self._noise.measure_spread(finalist.program, objective)

    def _estimate_error(self, objective: Ranking, finalist: Finalist) -> float:
        """Return the standard error of a finalist's mean."""
        peers = [self._original, *(each.program for each in self.finalists)]
        return self._noise.estimate_spread(finalist.program, objective, peers) / math.sqrt(max(1, len(finalist.runs)))
