"""Divides a plan's budget among its stages, and enforces the plan's limits.

What one stage leaves goes to the later ones.
"""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from evolve.database.charges import Charge
from evolve.events import Answered
from evolve.result import StopReason
from evolve.runner.plans.budget import Amounts, exhausted, least, left_of, total
from evolve.runner.plans.stages import Past, Stage
from evolve.runner.plans.state import LiveLeg, PlanState, StageState
from evolve.runner.plans.transfer import HANDED_IN
from evolve.search.run import Run
from evolve.search.spending import WaitingLine

_TIME = "max_time"


class Shares:
    def __init__(self, stages: Sequence[Stage], ledger: PlanState, pool: Amounts, caps: Amounts) -> None:
        """`pool` is for the stages that have no budget. As far as it is the `caps`, the others' come out of it."""
        self._stages, self._entries, self._pool, self._caps = stages, ledger.stages, pool, caps
        follows = {stage.name: stage.after for stage in stages}
        self._depth: dict[str, int] = {}
        """Stages of one depth run side by side, and so spend the same seconds."""
        for name in TopologicalSorter(follows).static_order():
            self._depth[name] = 1 + max((self._depth[each] for each in follows[name]), default=0)

    def allotted(self, stage: Stage, past: Past, request: Amounts) -> dict[str, float]:
        """Never less than one candidate or one `request` needs, while the pool has that much."""
        fellows = self._of(stage.pool)
        weights = {
            each.name: each.share * (each.reweigh(past) if each.reweigh else 1)
            for each in fellows
            if each.name not in self._entries or self._is_beside(each, stage)
        }
        shares = {}
        for key, whole in (stage.budget if stage.pool else self._pool).items():
            whole -= 0 if stage.pool or key not in self._caps else self._promised(key, stage)
            left, counted = whole - self._taken(fellows, key, stage), dict(weights)
            if key != _TIME:
                counted = {name: weight for name, weight in weights.items() if name not in self._entries}
            beside = [name for name in counted if self._depth[name] == self._depth[stage.name]]
            if stage.most:  # It takes what it needs, less the shares of other kinds of stage.
                others = sum(each.share for each in fellows if each.name in counted and not each.most)
                left -= whole * others / sum(each.share for each in fellows)
                share = left if key == _TIME else left / len(beside)
            else:
                share = (
                    left
                    * sum(counted[name] for name in (beside if key == _TIME else [stage.name]))
                    / sum(counted.values())
                )
            unit = 1 if key in ("iterations", "max_evaluations") else request.get(key, 0)
            share = max(0, min(left, max(unit, share)))
            shares[key] = share if key in (_TIME, "max_cost") else round(share)
        return least(shares, stage.most)

    def revise(self, past: Past) -> None:
        """Allot again to the stages that an earlier start left unfinished, since the budgets may have changed."""
        unfinished = {name: entry for name, entry in self._entries.items() if entry.status == "running"}
        for name in unfinished:
            del self._entries[name]
        for stage in (stage for stage in self._stages if stage.name in unfinished):
            unfinished[stage.name].budget = self.allotted(stage, past, {})
            self._entries[stage.name] = unfinished[stage.name]

    def _of(self, pool: str) -> list[Stage]:
        return [stage for stage in self._stages if stage.pool == pool]

    def _is_beside(self, other: Stage, stage: Stage) -> bool:
        return self._depth[other.name] == self._depth[stage.name]

    def _taken(self, stages: Sequence[Stage], key: str, beside: Stage) -> float:
        """What those that have ended used, and those that run may use."""
        begun = [(stage, _claim(self._entries[stage.name], key)) for stage in stages if stage.name in self._entries]
        if key != _TIME:
            return sum(claim for _, claim in begun)
        longest: dict[int, float] = {}
        for stage, claim in (pair for pair in begun if not self._is_beside(pair[0], beside)):
            longest[self._depth[stage.name]] = max(claim, longest.get(self._depth[stage.name], 0))
        return sum(longest.values())

    def _promised(self, key: str, stage: Stage) -> float:
        """To the stages that have budgets of their own."""
        promised = 0.0
        for pool in {each.pool for each in self._stages} - {""}:
            members = [each for each in self._of(pool) if key != _TIME or not self._is_beside(each, stage)]
            is_open = any(each.name not in self._entries for each in members)
            promised += max(self._taken(members, key, stage), members[0].budget.get(key, 0) if is_open else 0)
        return promised


def _claim(entry: StageState, key: str) -> float:
    used = total(leg.used for leg in entry.legs)[key]
    return max(used, entry.budget.get(key, 0)) if entry.status == "running" else used


PRICED = frozenset({"max_cost", "max_total_tokens"})
_REASONS: dict[str, StopReason] = {
    "iterations": "iterations",
    "max_time": "time",
    "max_total_tokens": "tokens",
    "max_cost": "cost",
    "max_evaluations": "evaluations",
}


class Spending:
    def __init__(self, run: Run, ledger: PlanState, caps: Amounts, live: Mapping[str, LiveLeg]) -> None:
        self._run, self._ledger, self.caps, self._live = run, ledger, caps, live
        self._cap = cap = run.budget.cap
        cap.cost, cap.tokens = (
            caps.get("max_cost"),
            int(caps["max_total_tokens"]) if "max_total_tokens" in caps else None,
        )
        cap.spent_elsewhere = self._spent_by_stages
        for leg in ledger.legs:
            cap.charges.learn_prices(leg.largest_request, leg.largest_scoring_request)
        self.gate = WaitingLine(self._covers) if cap.is_set else WaitingLine()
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
        return bool(has_a_price or (self._run.started.settings["judge"] and self._cap.is_set))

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
