"""Which finalist is the best, by fresh runs, and which must be run again to tell."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import stdev

from evolve.database.strategies import rank_and_length
from evolve.program import Program
from evolve.ranking import Metrics, Ranking, is_tie, mean_metrics
from evolve.search import statistics
from evolve.search.comparison import SAME_RUNS, losses_of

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

    @property
    def metrics(self) -> Metrics:
        """The means of its fresh runs. The search's score, which luck may have raised, stands in until it has one."""
        return mean_metrics(self.runs) or self.program.metrics

    def spread(self, objective: Ranking) -> float:
        """Return the standard deviation of its scores, with the search's among them."""
        losses = losses_of(objective, [self.program.metrics, *self.runs])
        return stdev(map(float, losses)) if statistics.varies(losses) else 0.0


class Standings:
    """The finalists that have not been ruled out, and the order in which their fresh runs put them."""

    def __init__(self, ranking: Ranking, programs: Iterable[Program], noisy: Iterable[str]) -> None:
        self._ranking = ranking
        self.finalists = [Finalist(program) for program in programs]
        self.noisy = set(noisy)
        """The objectives on which some program has scored two ways."""

    def add_run(self, finalist: Finalist, metrics: Metrics) -> None:
        """Record a fresh run of a finalist."""
        finalist.runs.append(metrics)
        self.note_noise(finalist.program.metrics, metrics)

    def note_noise(self, one: Metrics, other: Metrics) -> None:
        """Record the objectives on which two runs of one program differ."""
        names = (each.metric for each in self._ranking.objectives)
        self.noisy |= {name for name in names if not is_tie(one[name], other[name])}

    def find_undecided(self, contenders: Sequence[Finalist]) -> Finalist | None:
        """Return the contender to run next, or `None` if more runs would not change the choice.

        Only the leader and those that noise could put level with it are run, so steady scores cost nothing.
        """
        leader = min(contenders, key=lambda each: self._ranking.key(each.metrics))
        rivals = [each for each in contenders if each is not leader and self._may_catch_up(each, leader)]
        due = [each for each in (leader, *rivals) if len(each.runs) < MOST_RUNS_EACH]
        return min(due, key=lambda each: len(each.runs)) if rivals and due else None

    def choose(self, contenders: Sequence[Finalist]) -> Finalist:
        """Return the best contender. A tie on every objective goes to the steadier, and then to the shorter."""
        tied = list(contenders)
        for objective in self._ranking.objectives:
            best = min(tied, key=lambda each: objective.losses(each.metrics))
            tied = [each for each in tied if self._ties(objective, each, best)]
        for objective in self._ranking.objectives:
            least = min(each.spread(objective) for each in tied)
            tied = [each for each in tied if each.spread(objective) <= _STEADIER * least]
        return min(tied, key=lambda each: rank_and_length(each.program)[1])

    def leads(self, finalist: Finalist) -> bool:
        """Tell whether no other finalist would be chosen before this one."""
        return self.choose(self.finalists) is finalist

    def outdoes(self, one: Finalist, other: Finalist) -> bool:
        """Tell whether `one` is clearly better than `other`, or at least as good and steady where `other` is not."""
        if self._ranking.beats(other.metrics, one.metrics):
            return False
        is_steadier = any(other.spread(each) and not one.spread(each) for each in self._ranking.objectives)
        is_clear = self._ranking.beats(one.metrics, other.metrics) and not self._may_catch_up(other, one)
        return is_clear or is_steadier

    def _may_catch_up(self, rival: Finalist, leader: Finalist) -> bool:
        """Tell whether noise could explain the leader's lead, or hide a difference between the two."""
        for objective in self._ranking.objectives:
            if objective.metric in self.noisy:
                return self._is_within(objective, rival, leader, _CLEAR)
            if objective.beats(leader.metrics, rival.metrics):
                break
        return False

    def _ties(self, objective: Ranking, rival: Finalist, best: Finalist) -> bool:
        """Tell whether the rival is level with the best. Only those that have been measured get a margin for noise."""
        if min(len(rival.runs), len(best.runs)) < SAME_RUNS:
            return not objective.beats(best.metrics, rival.metrics)
        return self._is_within(objective, rival, best, _TIED)

    def _is_within(self, objective: Ranking, rival: Finalist, best: Finalist, errors: float) -> bool:
        """Tell whether the rival is behind the best by at most so many standard errors."""
        error = math.hypot(self._estimate_error(objective, rival), self._estimate_error(objective, best))
        gap = objective.losses(rival.metrics)[0] - objective.losses(best.metrics)[0]
        return gap <= errors * error or not objective.beats(best.metrics, rival.metrics)

    def _estimate_error(self, objective: Ranking, finalist: Finalist) -> float:
        """Return the standard error of a finalist's mean. With few runs, it is taken to be as noisy as the noisiest."""
        measured = [each for each in self.finalists if len(each.runs) >= SAME_RUNS]
        sources = [finalist] if finalist in measured else measured
        spread = max((each.spread(objective) for each in sources), default=math.inf)
        return spread / math.sqrt(max(1, len(finalist.runs)))
