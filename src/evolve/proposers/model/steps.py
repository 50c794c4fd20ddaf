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
    from evolve.proposers.model.prompt import PromptBuilder

_DECAY = 0.98
"""How much weight earlier results keep after each new one. What works early in a run may not work later."""
_LOWEST_COST_SHARE = 0.05
"""The least that an arm is charged, as a share of the highest cost. Even a free model uses up iterations."""

_FIRST_REWRITE, _FIRST_CROSSOVER = 3, 8
_STALL, _BETWEEN_RETHINKS = 12, 4
_PROMISING_RANK = 3


@dataclass(frozen=True)
class Step:
    """What a model is asked to do: edit, rewrite, crossover, repair or rethink."""

    kind: str
    partner: Program | None = None
    """The second parent of a crossover, or the failed program that a repair fixes."""


@dataclass(frozen=True, kw_only=True)
class Phase:
    """How proposals are asked for during one part of a run."""

    name: str = ""
    begins: float = 0.0
    """The share of the budget, from 0 to 1, that is spent when the phase begins."""
    briefing: "PromptBuilder"
    kinds: Collection[str] = STEP_KINDS
    models: Collection[str] = ()
    """The models to use. If none of them is still in use, any of the run's models is."""


def find_phase(phases: Sequence[Phase], progress: float) -> Phase:
    """Return the phase that applies when the share `progress` of the budget is spent."""
    return [each for each in phases if each.begins <= progress][-1]


class StepChooser:
    """Chooses the kind of each step from how the search has gone so far."""

    def __init__(self) -> None:
        self.bandit = Bandit()
        self._finished = self._since_gain = self._since_rethink = 0
        self._repaired: deque[str] = deque(maxlen=1000)

    def choose(self, request: ProposalRequest, kinds: Collection[str]) -> Step:
        """Choose a step of one of these `kinds`: a rethink if the search has stalled, or else the bandit's choice."""
        self._since_rethink += 1
        if "rethink" in kinds and self._since_gain >= _STALL and self._since_rethink >= _BETWEEN_RETHINKS:
            self._since_rethink = 0
            return Step("rethink")
        possible = {step.kind: step for step in self._list_possible_steps(request, kinds) if step.kind in kinds}
        step = possible[self.bandit.choose(list(possible), request.rng)] if possible else Step("edit")
        if step.kind == "repair" and step.partner:
            self._repaired.append(step.partner.id)
        return step

    def record(self, *, best: bool) -> None:
        """Count a finished proposal, and whether it was a new best."""
        self._finished += 1
        self._since_gain = 0 if best else self._since_gain + 1

    def _list_possible_steps(self, request: ProposalRequest, kinds: Collection[str]) -> list[Step]:
        """Return the steps that make sense for this parent at this point of the run."""
        parent = request.parent
        steps = [Step("edit")]
        broken = [
            failure
            for failure in request.failures
            if failure.status == "failed" and len(failure.parents) == 1 and failure.id not in self._repaired
        ]
        if broken and parent.rank < _PROMISING_RANK and "Traceback" in (broken[-1].error or ""):
            steps.append(Step("repair", broken[-1]))
        if self._finished >= _FIRST_REWRITE or "edit" not in kinds:
            steps.append(Step("rewrite"))
        unrelated = [
            other
            for other in request.others
            if other.parents and other.id not in parent.parents and parent.id not in other.parents
        ]
        if unrelated and parent.parents and self._finished >= _FIRST_CROSSOVER:
            steps.append(Step("crossover", request.rng.choice(unrelated)))
        return steps


@dataclass
class _Arm:
    """The record of one of a bandit's choices."""

    tried: bool = False
    in_flight: int = 0
    rewards: float = 0.0
    misses: float = 0.0
    pulls: int = 0
    usage: Usage = Usage()  # noqa: RUF009


class Bandit:
    """Chooses among named arms by Thompson sampling, for the most reward per unit of cost."""

    def __init__(self) -> None:
        self._arms: dict[str, _Arm] = defaultdict(_Arm)

    def choose(self, names: Sequence[str], rng: random.Random) -> str:
        """Choose one of `names`, after trying each once.

        A request in flight counts as a miss, so that a server that does not answer gets few more.
        """
        arms = {name: self._arms[name] for name in names}
        if untried_models := next((name for name, arm in arms.items() if not arm.tried), None):
            return untried_models
        in_dollars = all(arm.usage.cost_usd is not None for arm in arms.values())
        costs = {name: _measure_cost(arm.usage, in_dollars) / arm.pulls for name, arm in arms.items() if arm.pulls}
        highest_cost = max(costs.values(), default=0) or 1

        def draw(name: str) -> float:
            chance = rng.betavariate(0.5 + arms[name].rewards, 1 + arms[name].misses + arms[name].in_flight)
            return chance / max(costs.get(name, highest_cost), _LOWEST_COST_SHARE * highest_cost)

        return max(arms, key=draw)

    @contextmanager
    def track_in_flight(self, name: str) -> Iterator[None]:
        """Count the arm as in flight while the block runs."""
        arm = self._arms[name]
        arm.tried = True
        arm.in_flight += 1
        try:
            yield
        finally:
            arm.in_flight -= 1

    def learn(self, name: str, reward: float, usage: Usage) -> None:
        """Record an arm's reward, from 0 to 1, and what it cost."""
        for arm in self._arms.values():
            arm.rewards *= _DECAY
            arm.misses *= _DECAY
        arm = self._arms[name]
        arm.tried = True
        arm.pulls += 1
        arm.usage += usage
        arm.rewards += reward
        arm.misses = arm.misses + 1 - reward


def _measure_cost(usage: Usage, in_dollars: bool) -> float:
    """Return the cost in dollars, or else in tokens."""
    return (usage.cost_usd or 0) if in_dollars else usage.input_tokens + usage.output_tokens
