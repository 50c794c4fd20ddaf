"""Carries out a plan's stages as ordinary runs, which share the sandboxes and the storage of the plan's own run."""

import asyncio
import importlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from evolve.database.archive import LEDGER
from evolve.database.log import Log
from evolve.database.notes import STEERING, add_notes
from evolve.database.programs import stage_run_id
from evolve.errors import ConfigurationError
from evolve.events import Answered, Evaluated, Event, Notice, Steered, Unanswered
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.records import from_plain
from evolve.result import Result
from evolve.search.director import Director
from evolve.search.run import Run
from evolve.workflows.plans import accounts, starts
from evolve.workflows.plans.accounts import LiveLeg
from evolve.workflows.plans.budgets import Amounts, exhausted, least, left_of, total
from evolve.workflows.plans.harvest import Harvest
from evolve.workflows.plans.ledger import Entry, Ledger, Leg
from evolve.workflows.plans.reviews import Reviews
from evolve.workflows.plans.settings import patience_for
from evolve.workflows.plans.shares import Shares
from evolve.workflows.plans.spending import PRICED, Spending
from evolve.workflows.plans.stages import Comparison, Stage

BuildLeg = Callable[[Stage, int, Amounts, Sequence[Program], ExitStack], Run]
"""Makes the run of a stage's leg, with that number and budget, which starts from those programs."""

AT_ONCE = 32


class PlanDirector(Director):
    def __init__(
        self,
        run: Run,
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
        stored = run.database.log.get(LEDGER)
        self._ledger = from_plain(Ledger, stored) if stored else Ledger()
        accounts.catch_up(self._ledger, run.database.storage)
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

    async def direct(self, run: Run) -> None:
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
        for condition in (stage.condition for stage in self._stages if isinstance(stage.condition, Comparison)):
            condition(self)  # A misspelt metric shows now, before anything is spent.
        graph = await asyncio.to_thread(importlib.import_module, "evolve.workflows.plans.graph")
        await graph.traverse(self._stages, self._carry_out, self._database.run, self._checkpoints)
        ended = [leg.stop_reason for leg in self._ledger.legs if leg.stop_reason]
        if not self._spending.is_over() and ended:
            run.budget.stop(ended[-1])

    async def wind_up(self) -> None:
        await self._harvest.hand_in()

    def tallied(self, result: Result) -> Result:
        for each in self._live.values():
            each.note()
        return accounts.tallied(result, self._stages, self._ledger)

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
        return starts.ranked(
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

    def _begin(self, stage: Stage, before: list[str]) -> Entry:
        budget = self._shares.allotted(stage, self, self._spending.request)
        is_skipped = exhausted(budget) or (stage.condition and not stage.condition(self))
        entry = Entry(status="skipped" if is_skipped else "running", budget=budget, sources=before)
        self._ledger.stages[stage.name] = entry
        return entry

    def _has_more(self, entry: Entry) -> bool:
        if not entry.legs or not entry.legs[-1].stop_reason:
            return True
        is_divided = entry.legs[-1].stop_reason == "iterations" and self._reviews.frequency
        return bool(is_divided) and not exhausted(entry.left)

    async def _next_leg(self, stage: Stage, entry: Entry) -> Leg | None:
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
        entry.legs.append(leg := Leg(run=id, budget=least(entry.left, self._reviews.until_the_next())))
        self._save()
        return leg

    async def _run_leg(self, stage: Stage, entry: Entry, leg: Leg) -> None:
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

    def _end_leg(self, stage: Stage, entry: Entry, leg: Leg, run: Run) -> None:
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

    def _starts(self, stage: Stage, entry: Entry) -> list[Program]:
        if chosen := [program for id in self._ledger.parents if (program := self._database.get(id))]:
            return chosen
        before = [self._harvest.leaders(id) for id in entry.sources] or [self._starting]
        if len(entry.legs) > 1:
            return starts.best_and_front(before[0], self.ranking, starts.MOST_STARTERS)
        before += [self._harvest.together()] if sum(bool(self._named[name].focus) for name in stage.after) > 1 else []
        return starts.starts_of(stage, before, self.ranking, lambda name: self.leaders([name]))

    def _hear(self, leg: Leg, run: Run, event: Event) -> None:
        if isinstance(event, Answered):
            self._spending.learn(run, event)
        if isinstance(event, Answered | Unanswered | Evaluated):
            accounts.note_spending(leg, run.database.tally)
            if self._spending.caps.keys() - {"max_time", "iterations"}:
                self._spending.is_over()
        elif isinstance(event, Notice) and event.warning:
            self._database.notify(event.text, warning=True)

    def _forward(self, event: Event) -> None:
        if isinstance(event, Steered):
            for each in self._live.values():
                add_notes(each.run.database.log, STEERING, event)

    def _save(self) -> None:
        self._database.store(self._database.log.put, LEDGER, self._ledger)
