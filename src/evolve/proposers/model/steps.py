"""Chooses which kind of step, and which model, to ask for next."""

import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from evolve.program import STEP_KINDS, Program, Usage
from evolve.proposers.base import ProposalRequest
from evolve.ranking import Ranking
from evolve.serialization import from_plain

if TYPE_CHECKING:
    from evolve.proposers.model.prompt import PromptBuilder

_DECAY = 0.98
"""How much weight earlier results keep after each new one. What works early in a run may not work later."""
_LOWEST_COST_SHARE = 0.05
"""The least that an arm is charged, as a share of the highest cost. Even a free model uses up iterations."""

_STALL = 3
"""After this many proposals without a real gain, other kinds of step take turns with edits."""
_WHEN_STALLED = ("rethink", "edit", "crossover", "edit", "rewrite", "edit")
_REAL_GAIN = 1e-4
"""A new best that gains a smaller share of the score is only polish, and does not end a stall."""
_DIRECTIONS = (
    "Use a different method, and not the first one that comes to mind.",
    "Keep the method, and mend its weakest part or the cases where it does worst.",
    "Find structure in this particular problem and its inputs, and make use of it.",
    "Keep the method, and make it do more with the same resources, or choose its parameters better.",
    "Combine two methods whose strengths differ.",
    "Drop an assumption that every version so far has made.",
)


@dataclass(frozen=True)
class Step:
    """What a model is asked to do: edit, rewrite, crossover, repair or rethink."""

    kind: str
    partner: Program | None = None
    """The second parent of a crossover, or the failed program that a repair fixes."""
    direction: str = ""
    """What sets it apart from the other requests in flight."""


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

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._best: float | None = None
        self._since_gain = self._stalled_steps = 0
        self._repaired: deque[str] = deque(maxlen=1000)
        self._directions = Directions()

    def choose(self, request: ProposalRequest, kinds: Collection[str]) -> Step:
        """Choose one of these `kinds`: a repair if an attempt has just broken, an edit while edits gain, or another."""
        broken = self._find_broken(request)
        if broken and "repair" in kinds:
            self._repaired.append(broken.id)
            return Step("repair", broken)
        partner = _find_partner(request)
        possible = [kind for kind in _WHEN_STALLED if kind in kinds and (partner or kind != "crossover")] or ["edit"]
        if self._since_gain < _STALL and "edit" in possible:
            return Step("edit")
        kind = possible[self._stalled_steps % len(possible)]
        self._stalled_steps += 1
        return Step(kind, partner if kind == "crossover" else None)

    @contextmanager
    def direct(self, step: Step) -> Iterator[Step]:
        """Yield the step with a direction that no other request in flight has. A lone one is left free."""
        if step.kind == "repair":
            yield step
            return
        with self._directions.take() as direction:
            yield replace(step, direction=direction)

    def record(self, program: Program, *, best: bool) -> None:
        """Count a finished proposal, and whether it was a new best."""
        self._since_gain += 1
        if best:
            score = program.metrics[self._ranking.metric]
            if self._best is None or self._ranking.then or abs(score - self._best) > _REAL_GAIN * abs(self._best):
                self._best, self._since_gain, self._stalled_steps = score, 0, 0

    def dump(self) -> object:
        """Return what `record` has counted, for a checkpoint."""
        return self._best, self._since_gain

    def load(self, state: Any) -> None:
        """Take up the counts of a checkpoint."""
        self._best, self._since_gain = state

    def _find_broken(self, request: ProposalRequest) -> Program | None:
        """Return the latest attempt on the parent if it failed or timed out, unless it is a repair or has had one."""
        children = (each.program for each in reversed(request.history))
        latest = next((each for each in children if each.parents[0] == request.parent.id), None)
        if latest is None or latest.status not in ("failed", "timeout"):
            return None
        return latest if len(latest.parents) == 1 and latest.id not in self._repaired else None


class Directions:
    """Gives the proposals that are in flight together different directions."""

    def __init__(self) -> None:
        self._lanes: set[int] = set()

    @contextmanager
    def take(self) -> Iterator[str]:
        """Yield a direction that no other proposal has while the block runs. The first is empty."""
        self._lanes.add(lane := next(number for number in count() if number not in self._lanes))
        try:
            yield describe_direction(lane)
        finally:
            self._lanes.remove(lane)


def describe_direction(lane: int) -> str:
    """Return the direction for the request that finds `lane` others in flight."""
    if lane == 0:
        return ""
    repeat, place = divmod(lane - 1, len(_DIRECTIONS))
    further = f" Think of {repeat + 1} ways to do that, and take the last." if repeat else ""
    return f"Other attempts are being made now, so take this direction: {_DIRECTIONS[place]}{further}"


def _find_partner(request: ProposalRequest) -> Program | None:
    """Return a program to combine with the parent: a specialist if there is one, or else one from another line."""
    parent = request.parent
    others = [each for each in request.others if each.parents and parent.parents and each.id not in parent.parents]
    partners = [each for each in others if each.example_wins] or others
    return request.rng.choice(partners) if partners else None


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

    def dump(self) -> object:
        """Return what `learn` has recorded, for a checkpoint."""
        return {name: replace(arm, in_flight=0) for name, arm in self._arms.items() if arm.pulls}

    def load(self, state: Any) -> None:
        """Take up the records of a checkpoint."""
        self._arms.update({name: from_plain(_Arm, arm) for name, arm in state.items()})


def _measure_cost(usage: Usage, in_dollars: bool) -> float:
    """Return the cost in dollars, or else in tokens."""
    return (usage.cost_usd or 0) if in_dollars else usage.input_tokens + usage.output_tokens
