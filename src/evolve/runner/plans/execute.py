"""Carries out a plan's stages as ordinary runs, and pauses for reviews.

A review uses the run's ordinary pause, so every front end can end it.
"""

import asyncio
import importlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer
from evolve.database.programs import stage_run_id
from evolve.database.summary import PLAN_STATE
from evolve.errors import ConfigurationError, InvalidConfigError
from evolve.events import Answered, Evaluated, Event, Notice, Steered, Unanswered
from evolve.program import Program
from evolve.proposers import Proposer
from evolve.ranking import Ranking
from evolve.result import Result
from evolve.runner.control import post
from evolve.runner.plans import transfer
from evolve.runner.plans.budget import BUDGETS, Amounts, find_exhausted, least, subtract_used, total
from evolve.runner.plans.runs import PlanRun, StageRun
from evolve.runner.plans.spending import PRICED, BudgetShares, PlanSpending
from evolve.runner.plans.stages import MetricCondition, Stage
from evolve.runner.plans.state import (
    LiveAttempt,
    PlanState,
    StageAttempt,
    StageState,
    add_stage_results,
    catch_up,
    update_spending,
)
from evolve.runner.plans.transfer import ProposerMemory, StageLeaders
from evolve.runner.request import RunRequest
from evolve.runner.standalone import EXECUTOR_SETTINGS, SCORING_SETTINGS
from evolve.search.run import Run
from evolve.serialization import from_plain

_RANKING = ("primary_metric", "direction", "objectives")
_PLAN_WIDE_SETTINGS = {
    *SCORING_SETTINGS,
    *EXECUTOR_SETTINGS,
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
BuildAttempt = Callable[
    [Stage, int, Amounts, Sequence[Program], Callable[[Ranking], Proposer | None], ExitStack], StageRun
]
"""Builds the run of a stage attempt, given its number, its budget, and the programs and proposer to start from."""


class PlanExecution:
    """Carries out a plan's stages for its run."""

    def __init__(
        self,
        run: PlanRun,
        stages: Sequence[Stage],
        build: BuildAttempt,
        *,
        pool: Amounts,
        caps: Amounts,
        is_paid: Callable[[Stage], bool],
        review_frequency: int | None,
        checkpoints: Path | None,
    ) -> None:
        """Load the plan's stored state, if it has any.

        `pool` is for the stages that have no budget of their own, and `caps` limit all the stages together.
        """
        self._run = run
        self._stages = stages
        self._build = build
        self._is_paid = is_paid
        self._checkpoints = checkpoints
        self._database = run.database
        self._named = {stage.name: stage for stage in stages}
        stored = run.database.log.get(PLAN_STATE)
        self._state = from_plain(PlanState, stored) if stored else PlanState()
        catch_up(self._state, run.database.storage)
        self._reviews = Reviews(run, self._state, review_frequency, self._save)
        self._failures: Counter[str] = Counter()
        self._live: dict[str, LiveAttempt] = {}
        self._spending = PlanSpending(run, self._state, caps, self._live)
        self._shares = BudgetShares(stages, self._state, pool, self._spending)
        self._leaders = StageLeaders(run)
        self._proposers = ProposerMemory()
        self._had_ended = run.database.result is not None
        run.keeps_pause_and_stop = self._state.awaits_review
        run.database.subscribe(self._reviews.on_event)

    @property
    def ranking(self) -> Ranking:
        """How the plan ranks programs."""
        return self._database.ranking

    async def run_stages(self) -> None:
        """Carry out the stages, and have the plan's run score the best programs of each. It may be cancelled."""
        run = self._run
        self._starting = run.leaders()
        self._semaphore = asyncio.Semaphore(self._spending.count_stages_at_once())
        self._restore_leaders()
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
        await graph.run_graph(self._stages, self._run_stage, self._database.run, self._checkpoints)
        ended = [attempt.stop_reason for attempt in self._state.attempts if attempt.stop_reason]
        if not self._spending.is_over() and ended:
            run.budget.stop(ended[-1])

    async def collect_leaders(self) -> None:
        """Have the plan's run score the stages' best programs that it has not scored yet."""
        await self._leaders.submit_best()

    def add_stages_to(self, result: Result) -> Result:
        """Return the result with a row for each stage, and with the stages' candidates and usage."""
        for each in self._live.values():
            each.update()
        return add_stage_results(result, self._stages, self._state, self._run.budget.stop_reason)

    def progress(self) -> float:
        """Return the share of the stages that is done, from 0 to 1."""
        ended = sum(entry.status != "running" for entry in self._state.stages.values())
        partly = sum(each.run.database.tally.progress(each.run.started.limits) for each in self._live.values())
        return min(1, (ended + partly) / len(self._stages))

    def spent(self) -> dict[str, tuple[float, float]]:
        """Return the amount used and the limit of each of the plan's budgets."""
        return self._spending.spent()

    def so_far(self) -> Result:
        """Return the result as it stands.

        There is no verdict yet, so `improved` means only that the best beats the original.
        """
        result = self._run.so_far()
        return replace(result, improved=self.ranking.beats(result.best.metrics, result.baseline.metrics))

    def has_ended(self, stage: str) -> bool:
        """Return whether the stage has completed or was skipped."""
        return stage in self._state.stages and self._state.stages[stage].status != "running"

    def leaders(self, stages: Sequence[str]) -> list[Program]:
        """Return the best programs of those of the stages that have ended, best first."""
        runs = (id for name in stages if self.has_ended(name) for id in self._state.stages[name].sources)
        return transfer.rank_programs(
            [program for id in dict.fromkeys(runs) for program in self._leaders.leaders(id)], self.ranking
        )

    def _restore_leaders(self) -> None:
        """Register the stage attempts that ended before the plan was resumed."""
        for name, entry in self._state.stages.items():
            for attempt in (attempt for attempt in entry.attempts if attempt.stop_reason):
                if entry.status == "running":  # The process may have died before the plan's run scored its best.
                    self._leaders.add(attempt.run, self._named[name])
                elif focus := self._named[name].focus:
                    self._leaders.components[focus] = attempt.run

    async def _run_stage(self, stage: Stage, before: list[str]) -> list[str]:
        """Carry out a stage that follows the runs in `before`, and return the runs that hold its best programs.

        If it is called again after a failure or a kill, it continues where it stopped.
        """
        async with self._semaphore:
            await self._wait_for_a_price(stage)
            if stage.name not in self._state.stages and self._spending.is_over():
                return before
            entry = self._state.stages.get(stage.name) or self._begin(stage, before)
            while entry.status == "running" and (attempt := await self._start_next_attempt(stage, entry)):
                await self._run_attempt(stage, entry, attempt)
                await self._leaders.submit_best()
            if entry.status == "running" and not self._has_more(entry):
                await self._leaders.submit_best()
                entry.status = "completed"
                self._save()
                score = entry.attempts[-1].metrics.get(self.ranking.metric)
                best = f"; its best has {self.ranking.metric} {score:.6g}" if score is not None else ""
                self._database.notify(f"Stage {stage.name} has ended{best}.")
            return entry.sources

    async def _wait_for_a_price(self, stage: Stage) -> None:
        """Wait until it is known what one request takes, since cost and tokens cannot be divided before that."""
        if self._is_paid(stage) and PRICED & {*self._spending.caps, *stage.budget}:
            while not self._spending.request and any(self._is_paid(self._named[name]) for name in self._list_running()):
                await asyncio.sleep(0.05)

    def _list_running(self) -> list[str]:
        """Return the names of the stages that have a live attempt."""
        return [
            name
            for name, entry in self._state.stages.items()
            if any(attempt.run in self._live for attempt in entry.attempts)
        ]

    def _begin(self, stage: Stage, before: list[str]) -> StageState:
        """Allot a stage's budget, and decide whether it runs or is skipped."""
        budget = self._shares.allot(stage, self, self._spending.request)
        is_skipped = find_exhausted(budget) or (stage.condition and not stage.condition(self))
        entry = StageState(status="skipped" if is_skipped else "running", budget=budget, sources=before)
        if stage.place is not None and (line := self._select_line(stage, stage.place, before)):
            entry.sources, entry.continues = [line], "" if is_skipped else line
        self._state.stages[stage.name] = entry
        return entry

    def _select_line(self, stage: Stage, place: int, before: Sequence[str]) -> str:
        """Return the run that a stage continues. A run that an earlier stage continued is no longer a line's end."""
        continued = {entry.continues for name in stage.after if (entry := self._state.stages.get(name))}
        lines = {id: self._list_line(id) for id in before if id not in continued}
        return transfer.select_line(place, lines, self.ranking)

    def _list_line(self, id: str) -> list[Program]:
        """Return the best programs of a line. Every run holds the original, which would hide a start that is worse."""
        keeps_the_original = all(each.keeps_the_original for each in self._state.attempts if each.run == id)
        return [program for program in self._leaders.leaders(id) if program.parents or keeps_the_original]

    def _has_more(self, entry: StageState) -> bool:
        """Return whether the stage needs an attempt: its first, an unfinished one, or the next after a review."""
        if not entry.attempts or not entry.attempts[-1].stop_reason:
            return True
        is_divided = entry.attempts[-1].stop_reason == "iterations" and self._reviews.frequency
        return bool(is_divided) and not find_exhausted(entry.left)

    async def _start_next_attempt(self, stage: Stage, entry: StageState) -> StageAttempt | None:
        """Wait for any review, and return the attempt to run next, or `None` if there is none."""
        if not self._has_more(entry) or self._spending.is_over():
            return None
        is_unfinished = bool(entry.attempts) and not entry.attempts[-1].stop_reason
        await self._reviews.pause_if_due(is_unfinished=is_unfinished, live=self._live)
        if self._spending.is_over():
            return None
        if is_unfinished:  # The stage's budget may have changed, but the next review does not move.
            *earlier, attempt = entry.attempts
            until_the_review = {"iterations": attempt.budget["iterations"]} if self._reviews.frequency else {}
            attempt.budget = least(subtract_used(entry.budget, total(each.used for each in earlier)), until_the_review)
            return attempt
        id = stage_run_id(self._database.run, stage.name, len(entry.attempts))
        entry.attempts.append(
            attempt := StageAttempt(run=id, budget=least(entry.left, self._reviews.budget_until_review()))
        )
        self._save()
        return attempt

    async def _run_attempt(self, stage: Stage, entry: StageState, attempt: StageAttempt) -> None:
        """Build an attempt's run and carry it out. Raise its error only if the stage should be retried."""
        with ExitStack() as resources:
            plateau = patience_for(stage, budget=entry.budget, is_builtin=not self._is_paid(stage))
            room = {key: left + attempt.used.get(key, 0) for key, left in self._spending.left().items()}
            budget = {"iterations": 0} if find_exhausted(attempt.budget) else {**least(attempt.budget, room), **plateau}
            starters, take_proposer = self._find_starters(stage, entry), partial(self._proposers.take, entry.sources)
            run = self._build(stage, len(entry.attempts) - 1, budget, starters, take_proposer, resources)
            attempt.keeps_the_original = run.keeps_the_original
            run.solutions.plan = self._run.solutions
            run.budget.shared = self._spending.waiting_line
            run.database.streaming = self._database.streaming
            run.database.subscribe(lambda event: self._on_stage_event(attempt, run, event))
            self._live[attempt.run] = LiveAttempt(attempt, run)
            is_resumed = len(entry.attempts) > 1 or run.database.started
            self._database.notify(
                f"Stage {stage.name} {'goes on' if is_resumed else 'has begun'}, as run {attempt.run}."
            )
            running = asyncio.create_task(run.run())
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                run.interrupt()
                await running
                raise
            finally:
                self._end_attempt(stage, entry, attempt, run)
        if error := run.budget.error:
            self._failures[stage.name] += 1
            if self._failures[stage.name] <= stage.retries and not isinstance(error, ConfigurationError):
                raise error
            self._run.budget.fail(error)  # Raising it would cancel the other branches' requests in flight.
            self._spending.is_over()

    def _end_attempt(self, stage: Stage, entry: StageState, attempt: StageAttempt, run: StageRun) -> None:
        """Store what an attempt did. One that the plan's end cut short stays unfinished, so that it can be resumed."""
        self._live.pop(attempt.run).update()
        self._leaders.add(attempt.run, stage, run)
        unfinished = (each for each in self._stages if not self.has_ended(each.name))
        self._proposers.retain({name for each in unfinished for name in (each.name, *each.after)})
        self._proposers.add(stage, run)
        result = run.database.result
        left = subtract_used(attempt.budget, attempt.used)
        had_room = not find_exhausted(left) and all(
            left.get(key, math.inf) >= n for key, n in self._spending.request.items()
        )
        is_cut_short = self._spending.is_over() and had_room
        if result and result.status == "completed" and not is_cut_short:
            attempt.stop_reason = result.stop_reason or "iterations"
            entry.sources = [attempt.run]
            self._state.parents = []
        self._save()

    def _find_starters(self, stage: Stage, entry: StageState) -> list[Program]:
        """Return the programs that the stage's next attempt starts from. A reviewer's choice comes first."""
        if chosen := [program for id in self._state.parents if (program := self._database.get(id))]:
            return chosen
        is_one_line = stage.place is not None or (stage.is_in_a_rung and len(entry.attempts) > 1)
        before = [self._list_line(id) if is_one_line else self._leaders.leaders(id) for id in entry.sources]
        before = before or [self._starting]
        if len(entry.attempts) > 1:
            return transfer.select_best_and_front(before[0], self.ranking, transfer.MOST_STARTERS)
        if sum(bool(self._named[name].focus) for name in stage.after) > 1:
            before.append(self._leaders.combine_components())
        return transfer.select_starters(stage, before, self.ranking, lambda name: self.leaders([name]))

    def _on_stage_event(self, attempt: StageAttempt, run: Run, event: Event) -> None:
        """Follow what a stage spends, and pass its warnings on to the plan's run."""
        if isinstance(event, Answered):
            self._spending.record_answer(run, event)
        if isinstance(event, Answered | Unanswered | Evaluated):
            update_spending(attempt, run.database.tally)
            if self._spending.caps.keys() - {"max_time", "iterations"}:
                self._spending.is_over()
        elif isinstance(event, Notice) and event.warning:
            self._database.notify(event.text, warning=True)

    def _save(self) -> None:
        self._database.store(self._database.log.put, PLAN_STATE, self._state)


class Reviews:
    """Pauses a plan for a person's review after every `frequency` candidates."""

    def __init__(self, run: Run, state: PlanState, frequency: int | None, save: Callable[[], None]) -> None:
        self._run = run
        self._state = state
        self.frequency = frequency
        self._save = save
        self._lock = asyncio.Lock()

    def on_event(self, event: Event) -> None:
        """Announce a review when the run pauses, and store its outcome when the pause ends.

        A resumed run gets the pause again, or else the answer that was given in the meantime.
        """
        state = self._state
        if not isinstance(event, Steered) or not state.awaits_review or event.action == "guide":
            return
        if event.action == "pause":
            self._run.database.notify(
                f"A review is due, after {self._count_candidates():,} candidates. `evolve show` has the best. "
                "Approve with `evolve continue`, with --parent N to go on from that program, "
                "after any `evolve guide`; or `evolve stop`."
            )
            return
        state.awaits_review = False
        state.reviewed = self._count_candidates()
        state.parents = event.text.split() if event.action == "continue" else []
        self._save()

    def budget_until_review(self) -> dict[str, float]:
        """Return how many candidates a new attempt may have before the next review, beside the live attempts."""
        if not self.frequency:
            return {}
        promised = _count_remaining(attempt for attempt in self._state.attempts if not attempt.stop_reason)
        return {"iterations": max(1, self._state.reviewed + self.frequency - self._count_candidates() - promised)}

    async def pause_if_due(self, *, is_unfinished: bool, live: Mapping[str, LiveAttempt]) -> None:
        """Pause for a review if one is due, and wait until the run may go on.

        An attempt that `is_unfinished` was given its candidates earlier, so it starts no review.
        """
        state, run = self._state, self._run
        if is_unfinished:
            await run.budget.steering.wait_if_paused()
            return
        async with self._lock:
            due = state.reviewed + (self.frequency or math.inf)
            while live and self._count_candidates() + _count_remaining(each.attempt for each in live.values()) >= due:
                await asyncio.sleep(0.05)
            if self._count_candidates() >= due and not run.budget.is_over():
                post(run.database.log, "pause", by="the plan")
                state.awaits_review = True
                state.parents = []
                self._save()
            await run.budget.steering.wait_if_paused()

    def _count_candidates(self) -> int:
        return int(sum(attempt.used.get("iterations", 0) for attempt in self._state.attempts))


def _count_remaining(attempts: Iterable[StageAttempt]) -> float:
    """Count the candidates that these attempts may still have."""
    return sum(subtract_used(attempt.budget, attempt.used).get("iterations", 0) for attempt in attempts)


def config_for(stage: Stage, config: EvolveConfig, request: RunRequest, budget: Amounts, seed: int) -> EvolveConfig:
    """Return a stage's settings: the plan's, with the stage's own settings, budget and seed over them."""
    own: dict[str, Any] = {"seed": zlib.crc32(f"{seed} {stage.name}".encode()), **stage.settings, **budget}
    named = set(map(find_setting, stage.settings))
    if key := min(_PLAN_WIDE_SETTINGS.intersection(named), default=None):
        raise InvalidConfigError(f'The stage "{stage.name}" sets `{key}`, which holds for a whole plan. Set it there.')
    replaced = [*BUDGETS, "start_from"]
    if "strategy" in named:
        replaced.append("strategy_config")
    if {"primary_metric", "direction"} & named:
        replaced.append("objectives")
    return config.with_layer(Layer(f'the stage "{stage.name}"', request.overrides.folder, own), without=replaced)


def patience_for(stage: Stage, *, budget: Mapping[str, float], is_builtin: bool) -> dict[str, int]:
    """Return the `patience` setting of a stage that ends at a plateau.

    If the stage gives no number, it is a third of the stage's candidates, or a default that suits its proposer.
    """
    if stage.plateau is None:
        return {}
    usual = _BUILTIN_PLATEAU if is_builtin else _MODEL_PLATEAU
    return {"patience": stage.plateau or (max(3, int(budget["iterations"] // 3)) if "iterations" in budget else usual)}
