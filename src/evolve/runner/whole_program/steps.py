"""What has been tried on each hot spot, and which hot spot comes next with how much of the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from evolve.runner.hot_spots import LEAST_SHARE
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.scorers.workload.sandboxed.messages import Profile, ProfiledFunction

_MOST_STEPS = 4
"""How often one function is taken up."""
_FIRST_PROPOSALS = 4
"""A model's most proposals in the first step on a function. Each later step may have twice as many."""
_LEAST_WEIGHT = 0.005
"""What a function counts for if the user asked for it, and the profile did not see it."""
_WEIGHT_WITHOUT_ARGUMENTS = 0.1
StepStatus = Literal["searching", "found", "gained", "no_gain", "skipped"]


@dataclass(kw_only=True)
class HotSpotStep:
    """One stage's work on a hot spot. The stage is an ordinary run, which starts from the gains before it."""

    name: str
    """The name of its stage."""
    function: ProfiledFunction
    callers: tuple[FunctionTarget, ...] = ()
    """The callers that may change as well."""
    lesson: str = ""
    """Why an earlier winner for the function was dropped, for the model."""
    status: StepStatus = "searching"
    """It is `found` while its winner has yet to be tried in the whole program."""
    winner: str = ""
    """The id of the winner in the stage's run."""
    program: str = ""
    """The id of the program that has the winner in it, in the run of the whole program."""
    speedup: float = 1.0
    idea: str = ""
    verdict: str = ""
    checked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class HotSpotState:
    """How far the work on the hot spots has got. It is stored with the run."""

    first: Profile
    """The hot spots of the original."""
    latest: Profile
    profiled_gains: int = 0
    """How many gains the program of the latest profile had."""
    steps: list[HotSpotStep] = field(default_factory=list)

    @property
    def gains(self) -> list[HotSpotStep]:
        """The steps whose winners are in the combined patch."""
        return [step for step in self.steps if step.status == "gained"]

    def list_steps(self, target: FunctionTarget) -> list[HotSpotStep]:
        """Return the steps on one function."""
        return [step for step in self.steps if step.function.target == target]

    def list_open(self) -> list[ProfiledFunction]:
        """Return the functions that are worth another step, the most promising first."""
        current = {each.target: each for each in self.latest.functions}
        listed = {each.target: each for each in self.first.functions}
        functions = [
            current.get(target) or ProfiledFunction(target=target, share=0)
            for target in dict.fromkeys([*listed, *current])
        ]
        return sorted(
            (each for each in functions if self._is_open(each, is_listed=each.target in listed)),
            key=self._weigh,
            reverse=True,
        )

    def _is_open(self, function: ProfiledFunction, *, is_listed: bool) -> bool:
        steps = self.list_steps(function.target)
        if not steps:
            return is_listed or function.share >= LEAST_SHARE
        if skipped := [step for step in steps if step.status == "skipped"]:
            can_go_alone = not any(not step.callers for step in skipped)
            if not can_go_alone and (not function.callers or any(step.callers for step in skipped)):
                return False
        return len(steps) < _MOST_STEPS and (function.share >= LEAST_SHARE or steps[-1].status != "gained")

    def _weigh(self, function: ProfiledFunction) -> float:
        """Return a function's share, lowered for each step that has searched it already."""
        searched = sum(step.status != "skipped" for step in self.list_steps(function.target))
        weight = max(function.share, _LEAST_WEIGHT) / 3.0**searched
        return weight if function.takes_arguments else weight * _WEIGHT_WITHOUT_ARGUMENTS

    def choose_callers(self, function: ProfiledFunction) -> tuple[FunctionTarget, ...]:
        """Return the callers to change in the next step. A function is first tried alone, and then by turns."""
        steps = self.list_steps(function.target)
        skipped = {bool(step.callers) for step in steps if step.status == "skipped"}
        is_due = bool(steps) and (False in skipped or not steps[-1].callers)
        return function.callers if is_due and True not in skipped else ()

    def share_of_budget(self, functions: Sequence[ProfiledFunction]) -> float:
        """Return the share of the remaining budget that the first of the open functions deserves."""
        return self._weigh(functions[0]) / sum(map(self._weigh, functions))

    def allot_proposals(self, functions: Sequence[ProfiledFunction], left: float, *, is_paid: bool) -> float:
        """Return how many of the proposals that are left go to the first of the open functions. It may be infinite."""
        steps = self.list_steps(functions[0].target)
        most = _FIRST_PROPOSALS * 2 ** sum(step.status != "skipped" for step in steps) if is_paid else math.inf
        if left == math.inf:
            return most
        rivals = sum(self._weigh(each) >= self._weigh(functions[0]) / 2 for each in functions[1:])
        # Recording and confirming cost as much for one proposal as for two, and a second one can mend the first.
        return max(1, min(most, left - rivals, max(2, math.ceil(left * self.share_of_budget(functions)))))

    def estimate_speedup(self, extra: Sequence[HotSpotStep] = ()) -> float:
        """Return how much faster the original's hot spots are together, by the timings of the gains and of `extra`."""
        functions = {each.target: each for each in (*(step.function for step in self.steps), *self.first.functions)}
        before = after = 0.0
        for target, function in functions.items():
            steps = (step for step in (*self.gains, *extra) if step.function.target == target)
            before += (weight := max(function.share, _LEAST_WEIGHT))
            after += weight / math.prod(step.speedup for step in steps)
        return before / after

    def describe_outcome(self, target: FunctionTarget) -> str:
        """Say what became of a function, or nothing if it was not tried."""
        steps = self.list_steps(target)
        if gains := [step for step in steps if step.status == "gained"]:
            along = ", with its callers" if any(step.callers for step in gains) else ""
            return f"{format_factor(math.prod(step.speedup for step in gains))} times faster{along}"
        if any(step.status == "no_gain" for step in steps):
            return "No gain"
        return next((f"Skipped: {step.verdict}" for step in steps if step.status == "skipped"), "")


def format_factor(factor: float) -> str:
    """Format how many times faster something is."""
    return f"{factor:,.0f}" if factor >= 20 else f"{factor:.1f}" if factor >= 2 else f"{factor:.2f}"
