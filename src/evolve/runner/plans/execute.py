"""Carries out a plan's stages as ordinary runs, and pauses for reviews.

It is the run's ordinary pause, so every front end can end it.
"""

import asyncio
import importlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig, setting_named
from evolve.config_sources import Layer
from evolve.database.log import STEERING, Log, add_notes
from evolve.database.programs import stage_run_id
from evolve.database.summary import PLAN_STATE
from evolve.errors import ConfigurationError, InvalidConfigError
from evolve.events import Answered, Evaluated, Event, Notice, Steered, Unanswered
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.result import Result
from evolve.runner.control import post
from evolve.runner.plans import state, transfer
from evolve.runner.plans.budget import BUDGETS, Amounts, exhausted, least, left_of, total
from evolve.runner.plans.runs import PlanRun
from evolve.runner.plans.spending import PRICED, Shares, Spending
from evolve.runner.plans.stages import MetricCondition, Stage
from evolve.runner.plans.state import LiveLeg, PlanState, StageAttempt, StageState
from evolve.runner.plans.transfer import Harvest
from evolve.runner.request import RunRequest
from evolve.runner.standalone import PLACE_SETTINGS, SCORING_SETTINGS
from evolve.search.run import Run
from evolve.serialization import from_plain


class Reviews:
    def __init__(self, run: Run, ledger: PlanState, frequency: int | None, save: Callable[[], None]) -> None:
        self._run, self._ledger, self.frequency, self._save = run, ledger, frequency, save
        self._turn = asyncio.Lock()

    def hear(self, event: Event) -> None:
        """A resumed run hears the pause again, or else the answer that was given meanwhile."""
        ledger = self._ledger
        if not isinstance(event, Steered) or not ledger.awaits_review or event.action == "guide":
            return
        if event.action == "pause":
            self._run.database.notify(
                f"A review is due, after {self._done():,} candidates. `evolve show` has the best. "
                "Approve with `evolve continue`, with --parent N to go on from that program, "
                "after any `evolve guide`; or `evolve stop`."
            )
            return
        ledger.awaits_review, ledger.reviewed = False, self._done()
        ledger.parents = event.text.split() if event.action == "continue" else []
        self._save()

    def until_the_next(self) -> dict[str, float]:
        """The candidates that a new leg may have, beside those that the legs under way may."""
        if not self.frequency:
            return {}
        promised = _promised(leg for leg in self._ledger.legs if not leg.stop_reason)
        return {"iterations": max(1, self._ledger.reviewed + self.frequency - self._done() - promised)}

    async def hold_if_due(self, *, is_unfinished: bool, live: Mapping[str, LiveLeg]) -> None:
        """A leg that `is_unfinished` has its candidates already."""
        ledger, run = self._ledger, self._run
        if is_unfinished:
            await run.budget.steering.go_ahead()
            return
        async with self._turn:
            due = ledger.reviewed + (self.frequency or math.inf)
            while live and self._done() + _promised(each.leg for each in live.values()) >= due:
                await asyncio.sleep(0.05)
            if self._done() >= due and not run.budget.is_over():
                post(run.database.log, "pause", by="the plan")
                ledger.awaits_review, ledger.parents = True, []
                self._save()
            await run.budget.steering.go_ahead()

    def _done(self) -> int:
        return int(sum(leg.used.get("iterations", 0) for leg in self._ledger.legs))


def _promised(legs: Iterable[StageAttempt]) -> float:
    """The candidates that they may still have."""
    return sum(left_of(leg.budget, leg.used).get("iterations", 0) for leg in legs)


_RANKING = ("primary_metric", "direction", "objectives")
_THE_PLANS = {
    *SCORING_SETTINGS,
    *PLACE_SETTINGS,
    "targets",
    "holdout_paths",
    "judge",
    "workers",
    "database",
    "min_gain",
    "start_from",
}.difference(_RANKING)
"""All stages share one project and one pool of sandboxes, and their scores must be comparable."""
_BUILTIN_PLATEAU, _MODEL_PLATEAU = 300, 12


def config_for(stage: Stage, config: EvolveConfig, request: RunRequest, budget: Amounts, seed: int) -> EvolveConfig:
    own: dict[str, Any] = {"seed": zlib.crc32(f"{seed} {stage.name}".encode()), **stage.settings, **budget}
    named = set(map(setting_named, stage.settings))
    for key in sorted(_THE_PLANS.intersection(named)):
        raise InvalidConfigError(f'The stage "{stage.name}" sets `{key}`, which holds for a whole plan. Set it there.')
    replaced = [*BUDGETS, "start_from", *["strategy_config"] * ("strategy" in named)]
    replaced += ["objectives"] * bool({"primary_metric", "direction"} & named)
    return config.with_layer(Layer(f'the stage "{stage.name}"', request.overrides.folder, own), without=replaced)


def patience_for(stage: Stage, *, budget: Mapping[str, float], is_builtin: bool) -> dict[str, int]:
    """Without a number, a plateau is a third of the stage's candidates, or what suits its proposer."""
    if stage.plateau is None:
        return {}
    usual = _BUILTIN_PLATEAU if is_builtin else _MODEL_PLATEAU
    return {"patience": stage.plateau or (max(3, int(budget["iterations"] // 3)) if "iterations" in budget else usual)}


BuildLeg = Callable[[Stage, int, Amounts, Sequence[Program], ExitStack], Run]
"""Makes the run of a stage's leg, with that number and budget, which starts from those programs."""

AT_ONCE = 32


class PlanExecution:
    """Carries out a plan's stages for its run."""

    def __init__(
        self,
        run: PlanRun,
        stages: Sequence[Stage],
        build: BuildLeg,
        *,
        pool: Amounts,
        caps: Amounts,
        is_paid: Callable[[Stage], bool],
        review_frequency: int | None,
        checkpoints: Path | None,
    ) -> None:
        """`pool` is for the stages that have no budget of their own, and `caps` hold for all of them together."""
        self._run, self._stages, self._build = run, stages, build
        self._is_paid, self._checkpoints = is_paid, checkpoints
        self._database, self._named = run.database, {stage.name: stage for stage in stages}
        stored = run.database.log.get(PLAN_STATE)
        self._ledger = from_plain(PlanState, stored) if stored else PlanState()
        state.catch_up(self._ledger, run.database.storage)
        self._reviews = Reviews(run, self._ledger, review_frequency, self._save)
        self._shares = Shares(stages, self._ledger, pool, caps)
        self._failures: Counter[str] = Counter()
        self._live: dict[str, LiveLeg] = {}
        self._spending = Spending(run, self._ledger, caps, self._live)
        self._harvest = Harvest(run)
        self._had_ended = run.database.result is not None
        run.keeps_holds = self._ledger.awaits_review
        run.database.subscribe(self._reviews.hear)
        run.database.subscribe(self._forward)

    @property
    def ranking(self) -> Ranking:
        return self._database.ranking

    async def run_stages(self) -> None:
        """Carry out the stages, and have the plan's run take in the best of each. It may be cancelled."""
        run = self._run
        self._starting = [program for program in run.leaders() if program.parents]
        self._room = asyncio.Semaphore(1 if self._spending.pays_for_scoring() else AT_ONCE)
        self._recall()
        self._shares.revise(self)
        if all(map(self.has_ended, self._named)):
            self._database.notify(
                "All the plan's stages have ended, and none runs again, so a larger budget has no effect. "
                f"To go on from its best program, start the plan afresh with: --start-from {self._database.run}",
                warning=self._had_ended,
            )
        for condition in (stage.condition for stage in self._stages if isinstance(stage.condition, MetricCondition)):
            condition(self)  # A misspelt metric shows now, before anything is spent.
        graph = await asyncio.to_thread(importlib.import_module, "evolve.runner.plans.graph")
        await graph.traverse(self._stages, self._carry_out, self._database.run, self._checkpoints)
        ended = [leg.stop_reason for leg in self._ledger.legs if leg.stop_reason]
        if not self._spending.is_over() and ended:
            run.budget.stop(ended[-1])

    async def collect_leaders(self) -> None:
        await self._harvest.hand_in()

    def add_stages_to(self, result: Result) -> Result:
        for each in self._live.values():
            each.note()
        return state.tallied(result, self._stages, self._ledger)

    def progress(self) -> float:
        ended = sum(entry.status != "running" for entry in self._ledger.stages.values())
        partly = sum(each.run.database.tally.progress(each.run.started.limits) for each in self._live.values())
        return min(1, (ended + partly) / len(self._stages))

    def so_far(self) -> Result:
        """There is no verdict yet, so it is `improved` if the best so far beats the original."""
        result = self._run.so_far()
        return replace(result, improved=self.ranking.beats(result.best.metrics, result.baseline.metrics))

    def has_ended(self, stage: str) -> bool:
        return stage in self._ledger.stages and self._ledger.stages[stage].status != "running"

    def leaders(self, stages: Sequence[str]) -> list[Program]:
        runs = (id for name in stages if self.has_ended(name) for id in self._ledger.stages[name].sources)
        return transfer.ranked(
            [program for id in dict.fromkeys(runs) for program in self._harvest.leaders(id)], self.ranking
        )

    def _recall(self) -> None:
        for name, entry in self._ledger.stages.items():
            for leg in (leg for leg in entry.legs if leg.stop_reason):
                if entry.status == "running":  # A kill may have come before its best were handed in.
                    self._harvest.add(leg.run, self._named[name])
                elif focus := self._named[name].focus:
                    self._harvest.components[focus] = leg.run

    async def _carry_out(self, stage: Stage, before: list[str]) -> list[str]:
        """It may be called again for a stage, after a failure or a kill, and then goes on where that was."""
        async with self._room:
            await self._wait_for_a_price(stage)
            if stage.name not in self._ledger.stages and self._spending.is_over():
                return before
            entry = self._ledger.stages.get(stage.name) or self._begin(stage, before)
            while entry.status == "running" and (leg := await self._next_leg(stage, entry)):
                await self._run_leg(stage, entry, leg)
                await self._harvest.hand_in()
            if entry.status == "running" and not self._has_more(entry):
                await self._harvest.hand_in()
                entry.status = "completed"
                self._save()
                score = entry.legs[-1].metrics.get(self.ranking.metric)
                best = f"; its best has {self.ranking.metric} {score:.6g}" if score is not None else ""
                self._database.notify(f"Stage {stage.name} has ended{best}.")
            return entry.sources

    async def _wait_for_a_price(self, stage: Stage) -> None:
        """Cost or tokens are divided among branches once it is known what a request takes."""
        if self._is_paid(stage) and PRICED & {*self._spending.caps, *stage.budget}:
            while not self._spending.request and any(self._is_paid(self._named[name]) for name in self._running()):
                await asyncio.sleep(0.05)

    def _running(self) -> list[str]:
        return [name for name, entry in self._ledger.stages.items() if any(leg.run in self._live for leg in entry.legs)]

    def _begin(self, stage: Stage, before: list[str]) -> StageState:
        budget = self._shares.allotted(stage, self, self._spending.request)
        is_skipped = exhausted(budget) or (stage.condition and not stage.condition(self))
        entry = StageState(status="skipped" if is_skipped else "running", budget=budget, sources=before)
        self._ledger.stages[stage.name] = entry
        return entry

    def _has_more(self, entry: StageState) -> bool:
        if not entry.legs or not entry.legs[-1].stop_reason:
            return True
        is_divided = entry.legs[-1].stop_reason == "iterations" and self._reviews.frequency
        return bool(is_divided) and not exhausted(entry.left)

    async def _next_leg(self, stage: Stage, entry: StageState) -> StageAttempt | None:
        if not self._has_more(entry) or self._spending.is_over():
            return None
        is_unfinished = bool(entry.legs) and not entry.legs[-1].stop_reason
        await self._reviews.hold_if_due(is_unfinished=is_unfinished, live=self._live)
        if self._spending.is_over():
            return None
        if is_unfinished:  # The stage's budget may have been revised. A review still comes where it was to.
            *earlier, leg = entry.legs
            until_the_review = {"iterations": leg.budget["iterations"]} if self._reviews.frequency else {}
            leg.budget = least(left_of(entry.budget, total(each.used for each in earlier)), until_the_review)
            return leg
        id = stage_run_id(self._database.run, stage.name, len(entry.legs))
        entry.legs.append(leg := StageAttempt(run=id, budget=least(entry.left, self._reviews.until_the_next())))
        self._save()
        return leg

    async def _run_leg(self, stage: Stage, entry: StageState, leg: StageAttempt) -> None:
        with ExitStack() as resources:
            add_notes(Log(self._database.storage, leg.run), STEERING, *self._database.guidance)  # Each counts once.
            plateau = patience_for(stage, budget=entry.budget, is_builtin=not self._is_paid(stage))
            room = {key: left + leg.used.get(key, 0) for key, left in self._spending.left().items()}
            budget = {"iterations": 0} if exhausted(leg.budget) else {**least(leg.budget, room), **plateau}
            run = self._build(stage, len(entry.legs) - 1, budget, self._starts(stage, entry), resources)
            run.budget.shared, run.database.streaming = self._spending.gate, self._database.streaming
            run.database.subscribe(lambda event: self._hear(leg, run, event))
            self._live[leg.run] = LiveLeg(leg, run)
            goes_on = len(entry.legs) > 1 or run.database.started
            self._database.notify(f"Stage {stage.name} {'goes on' if goes_on else 'has begun'}, as run {leg.run}.")
            running = asyncio.create_task(run.run())
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                run.interrupt()
                await running
                raise
            finally:
                self._end_leg(stage, entry, leg, run)
        if error := run.budget.error:
            self._failures[stage.name] += 1
            if self._failures[stage.name] <= stage.retries and not isinstance(error, ConfigurationError):
                raise error
            self._run.budget.fail(error)  # Raising it would cancel the other branches' requests in flight.
            self._spending.is_over()

    def _end_leg(self, stage: Stage, entry: StageState, leg: StageAttempt, run: Run) -> None:
        self._live.pop(leg.run).note()
        self._harvest.add(leg.run, stage, run)
        result = run.database.result
        left = left_of(leg.budget, leg.used)
        had_room = not exhausted(left) and all(
            left.get(key, math.inf) >= n for key, n in self._spending.request.items()
        )
        is_cut_short = self._spending.is_over() and had_room
        if result and result.status == "completed" and not is_cut_short:
            leg.stop_reason, entry.sources, self._ledger.parents = result.stop_reason or "iterations", [leg.run], []
        self._save()

    def _starts(self, stage: Stage, entry: StageState) -> list[Program]:
        if chosen := [program for id in self._ledger.parents if (program := self._database.get(id))]:
            return chosen
        before = [self._harvest.leaders(id) for id in entry.sources] or [self._starting]
        if len(entry.legs) > 1:
            return transfer.best_and_front(before[0], self.ranking, transfer.MOST_STARTERS)
        before += [self._harvest.together()] if sum(bool(self._named[name].focus) for name in stage.after) > 1 else []
        return transfer.starts_of(stage, before, self.ranking, lambda name: self.leaders([name]))

    def _hear(self, leg: StageAttempt, run: Run, event: Event) -> None:
        if isinstance(event, Answered):
            self._spending.learn(run, event)
        if isinstance(event, Answered | Unanswered | Evaluated):
            state.note_spending(leg, run.database.tally)
            if self._spending.caps.keys() - {"max_time", "iterations"}:
                self._spending.is_over()
        elif isinstance(event, Notice) and event.warning:
            self._database.notify(event.text, warning=True)

    def _forward(self, event: Event) -> None:
        if isinstance(event, Steered):
            for each in self._live.values():
                add_notes(each.run.database.log, STEERING, event)

    def _save(self) -> None:
        self._database.store(self._database.log.put, PLAN_STATE, self._ledger)
