"""Divides a plan's budget among its stages, and enforces the plan's limits.

What one stage leaves goes to the later ones.
"""

import math
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from evolve.database.charges import Charge
from evolve.events import Answered
from evolve.result import StopReason
from evolve.runner.plans.budget import Amounts, find_exhausted, least, subtract_used, total
from evolve.runner.plans.stages import PlanProgress, Stage
from evolve.runner.plans.state import LiveAttempt, PlanState, StageState
from evolve.runner.plans.transfer import BEST_SUBMITTED
from evolve.search.run import Run
from evolve.search.spending import WaitingLine

_TIME = "max_time"
_MOST_STAGES_AT_ONCE = 32
_LEAST_EVALUATIONS = 8
"""A stage's first candidate needs so many, since the original and the starting programs are scored before it."""
PRICED = frozenset({"max_cost", "max_total_tokens"})
_REASONS: dict[str, StopReason] = {
    "iterations": "iterations",
    "max_time": "time",
    "max_total_tokens": "tokens",
    "max_cost": "cost",
    "max_evaluations": "evaluations",
}


class BudgetShares:
    """Divides budgets among the stages that draw on them."""

    def __init__(self, stages: Sequence[Stage], state: PlanState, pool: Amounts, spending: "PlanSpending") -> None:
        """Prepare to divide `pool` among the stages that have no budget of their own.

        Where `pool` is also one of the plan's limits, the other stages' budgets are subtracted from it first.
        """
        self._stages = stages
        self._entries = state.stages
        self._pool = pool
        self._spending = spending
        follows = {stage.name: stage.after for stage in stages}
        self._depth: dict[str, int] = {}
        """Stages of one depth run side by side, and so spend the same seconds."""
        for name in TopologicalSorter(follows).static_order():
            self._depth[name] = 1 + max((self._depth[each] for each in follows[name]), default=0)

    def allot(self, stage: Stage, progress: PlanProgress, request: Amounts) -> dict[str, float]:
        """Return a stage's budget. It covers at least one candidate or one `request`, while the pool has that much."""
        if stage.is_in_a_rung:
            return self._allot_in_rung(stage, request)
        members = self._list_members(stage.pool)
        weights = {
            each.name: each.share * (each.reweigh(progress) if each.reweigh else 1)
            for each in members
            if each.name not in self._entries or self._is_beside(each, stage)
        }
        shares = {}
        for key, whole in self._measure_pool(stage).items():
            left = whole - self._sum_claims(members, key, stage)
            counted = dict(weights)
            if key != _TIME:
                counted = {name: weight for name, weight in weights.items() if name not in self._entries}
            beside = [name for name in counted if self._depth[name] == self._depth[stage.name]]
            if stage.most:  # It takes what it needs, less the shares of other kinds of stage.
                others = sum(each.share for each in members if each.name in counted and not each.most)
                left -= whole * others / sum(each.share for each in members)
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

    def revise(self, progress: PlanProgress) -> None:
        """Allot again to the stages that an earlier start left unfinished, since the budgets may have changed."""
        unfinished = {name: entry for name, entry in self._entries.items() if entry.status == "running"}
        for name in unfinished:
            del self._entries[name]
        for stage in (stage for stage in self._stages if stage.name in unfinished):
            unfinished[stage.name].budget = self.allot(stage, progress, {})
            self._entries[stage.name] = unfinished[stage.name]

    def _measure_pool(self, stage: Stage) -> Amounts:
        """Return the whole budget that a stage draws on."""
        if stage.pool:
            return stage.budget
        caps = self._spending.caps
        return {key: n - (self._sum_own_budgets(key, stage) if key in caps else 0) for key, n in self._pool.items()}

    def _allot_in_rung(self, stage: Stage, request: Amounts) -> dict[str, float]:
        """Return a line's part of its pool, and of each of the plan's limits.

        A budget in generations does not say how much money or time a rung takes, so those are divided as well.
        """
        pattern = [each for each in self._stages if each.group == stage.group]
        rung = [each for each in pattern if each.after == stage.after]
        members, names = self._list_members(stage.pool), {each.name for each in rung}
        others = [each for each in members if each.name not in names]
        pool = {key: whole - self._sum_claims(others, key, stage) for key, whole in self._measure_pool(stage).items()}
        used = total(each.used for name in names & self._entries.keys() for each in self._entries[name].attempts)
        used[_TIME] /= min(len(rung), self._spending.count_stages_at_once())
        limits = {key: left + used[key] for key, left in self._spending.left().items()}
        return least(self._divide(pool, stage, members, request), self._divide(limits, stage, pattern, request))

    def _divide(self, left: Amounts, stage: Stage, among: Sequence[Stage], request: Amounts) -> dict[str, float]:
        """Divide what was `left` when a rung began between it and the later stages, and return one line's part.

        If the rung's part cannot give every line a candidate, only its best lines get any.
        """
        rung = {each.name: each.share for each in among if (each.group, each.after) == (stage.group, stage.after)}
        later = sum(each.share for each in among if each.name not in rung and each.name not in self._entries)
        fraction = sum(rung.values()) / (sum(rung.values()) + later) if later else 1
        units = {**request, "iterations": 1, "max_evaluations": _LEAST_EVALUATIONS}
        affordable = (int(amount * fraction / units[key] + 1e-9) for key, amount in left.items() if units.get(key))
        lines = max(1, min([len(rung), *affordable]))
        if list(rung).index(stage.name) >= lines:
            return dict.fromkeys(left, 0)
        turns = math.ceil(lines / self._spending.count_stages_at_once())
        parts = {}
        for key, amount in left.items():
            part = max(0, min(amount, max(units.get(key, 0), amount * fraction / (turns if key == _TIME else lines))))
            parts[key] = part if key in (_TIME, "max_cost") else int(part + 1e-9)
        return parts

    def _list_members(self, pool: str) -> list[Stage]:
        """Return the stages that draw on a pool."""
        return [stage for stage in self._stages if stage.pool == pool]

    def _is_beside(self, other: Stage, stage: Stage) -> bool:
        """Return whether two stages run side by side."""
        return self._depth[other.name] == self._depth[stage.name]

    def _sum_claims(self, stages: Sequence[Stage], key: str, beside: Stage) -> float:
        """Add up what the ended stages used and the running ones may use.

        Time that is spent side by side counts once.
        """
        begun = [(stage, _claim_of(self._entries[stage.name], key)) for stage in stages if stage.name in self._entries]
        if key != _TIME:
            return sum(claim for _, claim in begun)
        longest: dict[int, float] = {}
        for stage, claim in (pair for pair in begun if not self._is_beside(pair[0], beside)):
            longest[self._depth[stage.name]] = max(claim, longest.get(self._depth[stage.name], 0))
        return sum(longest.values())

    def _sum_own_budgets(self, key: str, stage: Stage) -> float:
        """Return how much of a limit is set aside for the stages that have budgets of their own."""
        promised = 0.0
        for pool in {each.pool for each in self._stages} - {""}:
            members = [each for each in self._list_members(pool) if key != _TIME or not self._is_beside(each, stage)]
            is_open = any(each.name not in self._entries for each in members)
            promised += max(self._sum_claims(members, key, stage), members[0].budget.get(key, 0) if is_open else 0)
        return promised


def _claim_of(entry: StageState, key: str) -> float:
    """Return what a stage has used of a budget or, while it runs, the most that it may use."""
    used = total(attempt.used for attempt in entry.attempts)[key]
    return max(used, entry.budget.get(key, 0)) if entry.status == "running" else used


class PlanSpending:
    """Enforces the limits of a whole plan. Cost and tokens are counted by the `Cap` of the plan's run."""

    def __init__(self, run: Run, state: PlanState, caps: Amounts, live: Mapping[str, LiveAttempt]) -> None:
        self._run = run
        self._state = state
        self.caps = caps
        self._live = live
        self._cap = cap = run.budget.cap
        run.budget.max_time = caps.get(_TIME)
        cap.cost = caps.get("max_cost")
        cap.tokens = int(caps["max_total_tokens"]) if "max_total_tokens" in caps else None
        cap.spent_elsewhere = self._spent_by_stages
        for attempt in state.attempts:
            cap.charges.learn_prices(attempt.largest_request, attempt.largest_scoring_request)
        self.waiting_line = WaitingLine(self._covers) if cap.is_set else WaitingLine()
        """The requests of all the stages wait here until the plan's `Cap` has room for them."""
        self._answers = 0
        self._priced: set[str] = set()
        """The models and agents that have answered."""

    @property
    def request(self) -> dict[str, float]:
        """The most that one request has taken. It is empty until a stage has had an answer."""
        largest = self._cap.charges.largest_request.at_least(self._cap.charges.largest_scoring_request)
        return {"max_cost": largest.cost, "max_total_tokens": largest.tokens} if self._answers else {}

    def record_answer(self, run: Run, answer: Answered) -> None:
        """Update the expected size of a request from an answer that a stage has had."""
        charges = run.database.tally.charges
        self._cap.charges.learn_prices(charges.largest_request, charges.largest_scoring_request)
        self._answers += 1
        self._priced |= _agents_of(run) if answer.kind == "agent" else {answer.model}

    def count_stages_at_once(self) -> int:
        """Return how many stages may run side by side.

        If scoring itself spends limited money or tokens, it is one. A candidate that was paid for is always scored, and
        only a stage that runs alone can reserve enough for that.
        """
        has_a_price = "max_cost" in self.caps and self._cap.charges.largest_evaluation.cost
        return 1 if has_a_price or (self._run.started.settings["judge"] and self._cap.is_set) else _MOST_STAGES_AT_ONCE

    def spent(self) -> dict[str, tuple[float, float]]:
        """Return the amount used and the limit of each of the plan's budgets."""
        tally, stages = self._run.database.tally, total(attempt.used for attempt in self._state.attempts)
        charge = self._spent_by_stages() + tally.charges.total
        used = {**stages, _TIME: tally.seconds(), "max_cost": charge.cost, "max_total_tokens": charge.tokens}
        return {key: (used[key], limit) for key, limit in self.caps.items()}

    def left(self) -> dict[str, float]:
        """Return what the stages may still use, after a reserve for scoring their best again and for the verdict."""
        used = total(attempt.used for attempt in self._state.attempts) | {
            _TIME: self._run.database.tally.seconds() + self._run.budget.reserve_seconds()
        }
        unspent, reserved = self._cap.left(), self._cap.reserved(BEST_SUBMITTED)
        priced = {"max_cost": unspent.cost - reserved.cost, "max_total_tokens": unspent.tokens - reserved.tokens}
        return subtract_used({key: priced.get(key, limit - used[key]) for key, limit in self.caps.items()}, {})

    def _spent_by_stages(self) -> Charge:
        used = total(attempt.used for attempt in self._state.attempts)
        return Charge(used["max_cost"], used["max_total_tokens"])

    def is_over(self) -> bool:
        """Return whether the plan has to stop, and if so stop its run and its live stages."""
        budget = self._run.budget
        if spent := find_exhausted(self.left()):
            budget.stop(_REASONS[spent])
        if budget.is_over() and spent != "iterations":  # A stage stops by itself at its share of the iterations.
            for each in self._live.values():
                each.run.budget.stop("stopped" if budget.error else budget.stop_reason or "stopped")
        return budget.stop_reason is not None

    def _covers(self, requests: int) -> bool:
        """Return whether so many requests may be in flight. That needs a known price for every model in use."""
        asked = (each.run.budget.untried_models | _agents_of(each.run) for each in self._live.values())
        return all(names <= self._priced for names in asked) and self._cap.covers(requests, self._answers)


def _agents_of(run: Run) -> set[str]:
    """Return the run's agent as a set of one name, or an empty set if it has none."""
    return {repr(run.started.settings["agent"])} if run.started.proposer == "agent" else set()
