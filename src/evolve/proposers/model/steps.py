"""Chooses which kind of step, and which model, to ask for next."""

import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evolve.program import STEP_KINDS, Program, Usage
from evolve.proposers.base import ProposalRequest

if TYPE_CHECKING:
    from evolve.proposers.model.prompt import Briefing

_FADE = 0.98
"""What pays early in a run may not pay late."""
_CHEAPEST = 0.05
"""Even a free model takes iterations, so it is charged this share of the dearest one's cost."""


@dataclass
class _Arm:
    tried: bool = False
    in_flight: int = 0
    gains: float = 0.0
    misses: float = 0.0
    pulls: int = 0
    usage: Usage = Usage()  # noqa: RUF009


class Bandit:
    def __init__(self) -> None:
        self._arms: dict[str, _Arm] = defaultdict(_Arm)

    def choose(self, names: Sequence[str], rng: random.Random) -> str:
        """Each is tried once first. A request in flight counts as a miss, so a silent server draws few more."""
        arms = {name: self._arms[name] for name in names}
        if untried := next((name for name, arm in arms.items() if not arm.tried), None):
            return untried
        in_dollars = all(arm.usage.cost_usd is not None for arm in arms.values())
        costs = {name: _cost(arm.usage, in_dollars) / arm.pulls for name, arm in arms.items() if arm.pulls}
        dearest = max(costs.values(), default=0) or 1

        def draw(name: str) -> float:
            chance = rng.betavariate(0.5 + arms[name].gains, 1 + arms[name].misses + arms[name].in_flight)
            return chance / max(costs.get(name, dearest), _CHEAPEST * dearest)

        return max(arms, key=draw)

    @contextmanager
    def pulling(self, name: str) -> Iterator[None]:
        arm = self._arms[name]
        arm.tried, arm.in_flight = True, arm.in_flight + 1
        try:
            yield
        finally:
            arm.in_flight -= 1

    def learn(self, name: str, gain: float, usage: Usage) -> None:
        """`gain` is from 0 to 1."""
        for arm in self._arms.values():
            arm.gains, arm.misses = arm.gains * _FADE, arm.misses * _FADE
        arm = self._arms[name]
        arm.tried, arm.pulls, arm.usage = True, arm.pulls + 1, arm.usage + usage
        arm.gains, arm.misses = arm.gains + gain, arm.misses + 1 - gain


def _cost(usage: Usage, in_dollars: bool) -> float:
    return (usage.cost_usd or 0) if in_dollars else usage.input_tokens + usage.output_tokens


_FIRST_REWRITE, _FIRST_CROSSOVER = 3, 8
_STALL, _BETWEEN_RETHINKS = 12, 4
_PROMISING_RANK = 3


@dataclass(frozen=True)
class Step:
    kind: str
    partner: Program | None = None
    """The second parent of a crossover, or the failure that a repair mends."""


@dataclass(frozen=True, kw_only=True)
class Phase:
    """How proposals are asked for, from the moment when a share of the budget is spent."""

    name: str = ""
    begins: float = 0.0
    briefing: "Briefing"
    kinds: Collection[str] = STEP_KINDS
    models: Collection[str] = ()
    """Where none of them is left, any of the run's stands in."""


def phase_at(phases: Sequence[Phase], progress: float) -> Phase:
    return [each for each in phases if each.begins <= progress][-1]


class Steps:
    def __init__(self) -> None:
        self.bandit = Bandit()
        self._finished = self._since_gain = self._since_rethink = 0
        self._repaired: deque[str] = deque(maxlen=1000)

    def choose(self, request: ProposalRequest, kinds: Collection[str]) -> Step:
        self._since_rethink += 1
        if "rethink" in kinds and self._since_gain >= _STALL and self._since_rethink >= _BETWEEN_RETHINKS:
            self._since_rethink = 0
            return Step("rethink")
        possible = {step.kind: step for step in self._possible(request, kinds) if step.kind in kinds}
        step = possible[self.bandit.choose(list(possible), request.rng)] if possible else Step("edit")
        if step.kind == "repair" and step.partner:
            self._repaired.append(step.partner.id)
        return step

    def note(self, *, best: bool) -> None:
        self._finished += 1
        self._since_gain = 0 if best else self._since_gain + 1

    def _possible(self, request: ProposalRequest, kinds: Collection[str]) -> list[Step]:
        parent, steps = request.parent, [Step("edit")]
        broken = [
            failure
            for failure in request.failures
            if failure.status == "failed" and len(failure.parents) == 1 and failure.id not in self._repaired
        ]
        if broken and parent.rank < _PROMISING_RANK and "Traceback" in (broken[-1].error or ""):
            steps.append(Step("repair", broken[-1]))
        if self._finished >= _FIRST_REWRITE or "edit" not in kinds:
            steps.append(Step("rewrite"))
        strangers = [
            other
            for other in request.others
            if other.parents and other.id not in parent.parents and parent.id not in other.parents
        ]
        if strangers and parent.parents and self._finished >= _FIRST_CROSSOVER:
            steps.append(Step("crossover", request.rng.choice(strangers)))
        return steps
