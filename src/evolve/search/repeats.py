"""Chooses programs to measure again during the search, so that one lucky run does not rule the population."""

import math
from collections.abc import Sequence

from evolve.program import Program
from evolve.ranking import Metrics, Ranking
from evolve.search.noise import ENOUGH_RUNS, Noise, uses_chance

_CONTENDERS = 12
_SURE_LEAD, _SURE_LAG = 2, 1
"""The standard errors by which a leader must be ahead, and a rival behind, to need no further run."""


class Repeats:
    """Finds the programs for which one more run could change who leads."""

    def __init__(self, ranking: Ranking, target_score: float | None = None) -> None:
        self._objective = ranking.objectives[0]
        self._target_score = target_score
        self.noise = Noise(ranking)
        self.busy: set[str] = set()
        self.borrowed: set[str] = set()
        """The programs whose only score is from the kept solution. A repeat has none, and replaces that score."""
        self.excluded: set[str] = set()
        """The programs that are known to need the kept solution."""

    def add(self, program: Program, metrics: Metrics) -> list[Metrics]:
        """Record one more run of a program, and return all of its runs."""
        if program.id in self.borrowed:
            self.borrowed.remove(program.id)
            self.noise.runs[program.id] = []
        self.noise.add(program, metrics)
        return self.noise.runs[program.id]

    def choose_next(self, standings: Sequence[Program], original: Program) -> Program | None:
        """Return a program to measure again, if any. `standings` holds the best programs, best first."""
        contenders = [each for each in standings if each.id not in self.excluded][:_CONTENDERS] or [original]
        leader = contenders[0]
        if leader.id in self.borrowed:
            due = [leader]
        elif self._objective.metric in self.noise.noisy:
            due = self._list_undecided(contenders, original)
        else:
            due = self._list_probes(leader, original)
        return next((each for each in due if each.id not in self.busy), None)

    def _list_undecided(self, contenders: Sequence[Program], original: Program) -> list[Program]:
        """Return the leader if noise could explain its lead, or else the rivals that noise could hold back."""
        noise, objective, peers = self.noise, self._objective, [original, *contenders]
        leader, *rivals = contenders
        errors = {
            each.id: noise.estimate_spread(each, objective, peers) / math.sqrt(len(noise.list_runs(each)))
            for each in contenders
        }

        def is_open(program: Program) -> bool:
            return errors[program.id] > 0 and len(noise.list_runs(program)) < ENOUGH_RUNS

        [mark] = objective.losses(leader.metrics)
        gaps = [(objective.losses(each.metrics)[0] - mark, errors[each.id]) for each in rivals]
        if self._target_score is not None and mark <= objective.loss(self._target_score):
            gaps.append((objective.loss(self._target_score) - mark, 0))
        if is_open(leader) and any(gap < _SURE_LEAD * math.hypot(error, errors[leader.id]) for gap, error in gaps):
            return [leader]
        return [
            each for each, (gap, error) in zip(rivals, gaps, strict=False) if is_open(each) and gap < _SURE_LAG * error
        ]

    def _list_probes(self, leader: Program, original: Program) -> list[Program]:
        """Return the programs whose repeat may show that scores are noisy, while none has shown it yet.

        Those are the original, the first leader, and any leader that starts to use chance or a clock.
        """
        if not leader.parents:
            return []
        brings_chance = uses_chance(leader) and not uses_chance(original)
        is_first = not (self.noise.runs.keys() | self.busy) - {original.id}
        doubtful = [original, leader] if brings_chance or is_first else [original]
        return [each for each in doubtful if each.id not in self.noise.runs]
