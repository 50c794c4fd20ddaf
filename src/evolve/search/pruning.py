"""Learns from the population what a candidate must score at an early cascade level to be worth the later levels."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from evolve.program import Cutoff, Evaluation, Program
from evolve.ranking import Ranking

_WARM_UP = 5
_LEADERS = 5
_UNPRUNED = 40
"""One candidate in this many runs every level, so that a misleading early level can be found out."""
_RECENT, _PASSING = 40, 5
"""While more than `_PASSING` of this many candidates get through a level, a tie with its cut-off is not enough."""
_KNOWN = 200


class Pruner:
    """Learns a cutoff for each early level of an entry point that yields several scores."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._finished = 0
        self._scores: dict[str, Sequence[float]] = {}
        self._early: list[_CascadeLevel] = []

    def learn(self, id: str, evaluation: Evaluation) -> None:
        """Learn from one evaluation how far it got, and what its early scores led to."""
        if not self._finished:
            self._early = [_CascadeLevel(self._ranking) for _ in evaluation.stages[1:]]
        for number, level in enumerate(self._early[: len(evaluation.stages)]):
            level.passed.append(not evaluation.pruned or number + 1 < len(evaluation.stages))
        if evaluation.status != "ok":
            return
        self._finished += 1
        if self._early and len(evaluation.stages) == len(self._early) + 1:
            self._scores[id] = evaluation.stages
            for score, level in zip(evaluation.stages, self._early, strict=False):
                level.learn(score, evaluation.metrics[self._ranking.metric])

    def cutoffs(self, standings: Sequence[Program], number: int) -> tuple[Cutoff, ...]:
        """Return the cutoffs for candidate `number`. `standings` holds the best programs, best first."""
        if not self._early or self._finished < _WARM_UP or number % _UNPRUNED == 0:
            return ()
        by_rank = {program.rank: self._scores.get(program.id) for program in reversed(standings)}
        leaders = [scores for _, scores in sorted(by_rank.items())[:_LEADERS] if scores]
        return tuple(
            level.find_cutoff([scores[place] for scores in leaders]) for place, level in enumerate(self._early)
        )

    def dump(self, members: Iterable[str]) -> dict[str, Any]:
        """Return what has been learned, for a checkpoint. Only the scores of the population's `members` matter."""
        scores = {id: self._scores[id] for id in members if id in self._scores}
        return {"finished": self._finished, "scores": scores, "levels": [level.dump() for level in self._early]}

    def load(self, state: dict[str, Any]) -> None:
        """Take up what a checkpoint has learned."""
        self._finished = state["finished"]
        self._scores = {id: tuple(scores) for id, scores in state["scores"].items()}
        self._early = [_CascadeLevel(self._ranking) for _ in state["levels"]]
        for level, stored in zip(self._early, state["levels"], strict=True):
            level.load(stored)


class _CascadeLevel:
    """What is known of one early level: who passed it, and which final scores its scores led to."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self.passed: deque[bool] = deque(maxlen=_RECENT)
        self._outcomes: dict[float, float] = {}
        """The final score that each of its recent scores led to."""
        self._predicted: deque[bool] = deque(maxlen=20)
        """Whether a score that had been seen before led to the same final score again."""

    def learn(self, score: float, final: float) -> None:
        """Record that this score at the level led to that final score."""
        if score in self._outcomes:
            self._predicted.append(self._outcomes.pop(score) == final)
        self._outcomes[score] = final
        if len(self._outcomes) > _KNOWN:
            del self._outcomes[next(iter(self._outcomes))]

    def dump(self) -> list[Any]:
        """Return what is known of the level, for a checkpoint."""
        return [list(self.passed), list(self._outcomes.items()), list(self._predicted)]

    def load(self, state: list[Any]) -> None:
        """Take up what a checkpoint knows of the level."""
        passed, outcomes, predicted = state
        self.passed.extend(passed)
        self._outcomes.update(outcomes)
        self._predicted.extend(predicted)

    def find_cutoff(self, leaders: Sequence[float]) -> Cutoff:
        """Return a cutoff that the median leader, and the best program itself, would pass."""
        losses = [self._ranking.loss(score) for score in leaders]
        if not losses or any(map(math.isnan, losses)):
            return Cutoff()
        cutoff = self._ranking.loss(max(sorted(losses)[len(losses) // 2], losses[0]))
        # The best score may be the most that the level can give, as a smoke test's is, so a tie there says nothing.
        known = sorted(self._outcomes, key=self._ranking.loss)[1:]
        if len(self._predicted) < _WARM_UP or sum(self._predicted) < 0.8 * len(self._predicted):
            is_crowded = len(self.passed) == _RECENT and sum(self.passed) > _PASSING
            known = [cutoff] if is_crowded and cutoff in known else []
        if self._ranking.direction == "maximize":
            return Cutoff(lowest=cutoff, known=tuple(known))
        return Cutoff(highest=cutoff, known=tuple(known))
