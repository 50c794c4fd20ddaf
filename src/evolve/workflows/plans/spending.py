"""Holds all of a plan's stages together to its caps."""

from collections.abc import Mapping

from evolve.database.charges import Charge
from evolve.events import Answered
from evolve.result import StopReason
from evolve.search.gate import Gate
from evolve.search.run import Run
from evolve.workflows.plans.accounts import LiveLeg
from evolve.workflows.plans.budgets import Amounts, exhausted, left_of, total
from evolve.workflows.plans.harvest import HANDED_IN
from evolve.workflows.plans.ledger import Ledger

PRICED = frozenset({"max_cost", "max_total_tokens"})
_REASONS: dict[str, StopReason] = {
    "iterations": "iterations",
    "max_time": "time",
    "max_total_tokens": "tokens",
    "max_cost": "cost",
    "max_evaluations": "evaluations",
}


class Spending:
    def __init__(self, run: Run, ledger: Ledger, caps: Amounts, live: Mapping[str, LiveLeg]) -> None:
        self._run, self._ledger, self.caps, self._live = run, ledger, caps, live
        self._cap = cap = run.budget.cap
        cap.cost, cap.tokens = (
            caps.get("max_cost"),
            int(caps["max_total_tokens"]) if "max_total_tokens" in caps else None,
        )
        cap.spent_elsewhere = self._spent_by_stages
        for leg in ledger.legs:
            cap.charges.learn_prices(leg.largest_request, leg.largest_scoring_request)
        self.gate = Gate(self._covers) if cap.is_set else Gate()
        """Every stage's requests pass it."""
        self._answers = 0
        self._priced: set[str] = set()
        """The models and agents that have answered."""

    @property
    def request(self) -> dict[str, float]:
        """The most that one request has taken. It is empty until a stage has had an answer."""
        largest = self._cap.charges.largest_request.at_least(self._cap.charges.largest_scoring_request)
        return {"max_cost": largest.cost, "max_total_tokens": largest.tokens} if self._answers else {}

    def learn(self, run: Run, answer: Answered) -> None:
        charges = run.database.tally.charges
        self._cap.charges.learn_prices(charges.largest_request, charges.largest_scoring_request)
        self._answers += 1
        self._priced |= _agents_of(run) if answer.kind == "agent" else {answer.model}

    def pays_for_scoring(self) -> bool:
        """Out of a cap. No gate holds back a score that is owed, so only a run on its own can reserve for it."""
        has_a_price = "max_cost" in self.caps and self._cap.charges.largest_evaluation.cost
        return bool(has_a_price or (self._run.judge and self._cap.is_set))

    def left(self) -> dict[str, float]:
        """What the stages may still use. The plan's own run has to score their best again, and give the verdict."""
        tally = self._run.database.tally
        used = total(leg.used for leg in self._ledger.legs) | {"max_time": tally.seconds()}
        own = tally.charges.total + self._cap.reserved(HANDED_IN)
        used["max_cost"] += own.cost
        used["max_total_tokens"] += own.tokens
        return left_of(self.caps, used)

    def _spent_by_stages(self) -> Charge:
        used = total(leg.used for leg in self._ledger.legs)
        return Charge(used["max_cost"], used["max_total_tokens"])

    def is_over(self) -> bool:
        """Once the plan is, so are its live stages."""
        budget = self._run.budget
        if spent := exhausted(self.left()):
            budget.stop(_REASONS[spent])
        if budget.is_over():
            for each in self._live.values() if spent != "iterations" else ():  # Each has its own share of those.
                each.run.budget.stop("stopped" if budget.error else budget.stop_reason or "stopped")
        return budget.stop_reason is not None

    def _covers(self, requests: int) -> bool:
        asked = (each.run.budget.untried | _agents_of(each.run) for each in self._live.values())
        return all(names <= self._priced for names in asked) and self._cap.covers(requests, self._answers)


def _agents_of(run: Run) -> set[str]:
    return {repr(run.started.settings["agent"])} if run.started.proposer == "agent" else set()
