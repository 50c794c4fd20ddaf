"""The loop: sample a parent, propose, splice, score, record."""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from evolve.database import ProgramDatabase
from evolve.errors import BudgetSpentError, RejectedError
from evolve.program import PAID, Program, number_of
from evolve.proposers import Proposal, ProposalRequest, Proposer
from evolve.search.budget import Budget
from evolve.search.cancellation import cancel
from evolve.search.candidates import Candidates
from evolve.search.evaluator import Evaluator
from evolve.search.tuning import Tuning

_Work = Callable[[], Awaitable[object]]


class Loop:
    """A steady-state search. Several tasks each take one step after another, and none waits for the others."""

    def __init__(
        self,
        *,
        candidates: Candidates,
        proposer: Proposer,
        database: ProgramDatabase,
        budget: Budget,
        seed: int,
        proposals_at_once: int,
        evaluator: Evaluator,
        tuning: Tuning | None = None,
    ) -> None:
        self._candidates = candidates
        self._population = candidates.population
        self._proposer = proposer
        self._database = database
        self._budget = budget
        self._seed = seed
        self._tuning = tuning
        self._proposing = asyncio.Semaphore(proposals_at_once)
        self._read_evaluations = lru_cache(maxsize=128)(lambda id, records: database.list_search_evaluations(id))
        self._unfinished: deque[_Work] = deque()
        self._evaluator = evaluator
        self._repeating: set[asyncio.Task[None]] = set()
        self._waits_for_repeats = False

    def resume(self) -> None:
        """Queue the work that an earlier part of the run left. The population must have been restored."""
        candidates = self._candidates
        candidates.number = max(map(number_of, self._database.list_ids()))
        for program in filter(None, map(self._database.get, self._database.list_unscored())):
            self._unfinished.append(partial(candidates.score, program))
        for id, parent_id in self._database.unread_replies().items():
            if parent := self._database.get(parent_id):
                candidates.number, self._budget.taken = max(candidates.number, number_of(id)), self._budget.taken + 1
                self._unfinished.append(partial(self._step, id, parent))
        if self._tuning:
            self._unfinished.append(self._tuning.tune_the_leader)
        self._budget.resume()
        self._budget.note_best(self._population.standings[0].metrics)

    def start_from(self, starters: Sequence[Proposal]) -> None:
        """Queue the programs that the run is told to start from, to be scored before any proposal."""
        for proposal in starters:
            child = self._candidates.make(self._candidates.original, self._candidates.next_id(), proposal)
            self._unfinished.append(partial(self._candidates.score, child))

    async def search(self, steps_at_once: int) -> None:
        """Finish the queued work, and then take steps until the budget ends the search."""
        started = self._database.started
        # A free search that takes one step at a time must give the same run for the same seed.
        self._waits_for_repeats = steps_at_once == 1 and not (started and started.proposer in PAID)
        try:
            if self._unfinished:  # First, so that new proposals can build on it.
                await asyncio.gather(*(self._work_until_done(self._next_unfinished) for _ in range(steps_at_once)))
            await asyncio.gather(*(self._work_until_done(self._next_step) for _ in range(steps_at_once)))
            await self._end_repeats()
        except Exception as error:
            self._budget.fail(error)
        finally:
            await self._cancel_repeats()

    async def _work_until_done(self, next_work: Callable[[], _Work | None]) -> None:
        """Do one piece of work after another, and after each one repeat and tune the leaders if that is due."""
        try:
            while work := await self._next_after_pause(next_work):
                try:
                    with self._budget.step():
                        await work()
                except BudgetSpentError:
                    self._budget.taken -= 1
                with suppress(BudgetSpentError):
                    await self._repeat_leaders()
                    if self._tuning:
                        await self._tuning.tune_the_leader()
                await asyncio.sleep(0)  # A step that runs nothing may never have waited.
        except Exception as error:  # The other tasks go on to score what has been paid for.
            self._budget.fail(error)

    async def _next_after_pause(self, next_work: Callable[[], _Work | None]) -> _Work | None:
        if self._repeating and not self._budget.allows_evaluation():  # The room may be held only for a repeat.
            await asyncio.wait(self._repeating)
        await self._budget.steering.wait_if_paused()
        return next_work()

    async def _repeat_leaders(self) -> None:
        """Have the leaders measured again beside the steps. Only a claim to `target_score` is worth waiting for."""
        if self._waits_for_repeats or self._budget.is_on_target(self._population.standings[0].metrics):
            await asyncio.gather(*self._repeating)
            await self._candidates.measure_leaders_again()
        elif len(self._repeating) < max(1, self._evaluator.workers // 2):
            self._repeating.add(task := asyncio.create_task(self._repeat_beside_steps()))
            task.add_done_callback(self._repeating.discard)

    async def _repeat_beside_steps(self) -> None:
        """Measure the leaders again. A slow program gets only a worker that would be idle otherwise."""
        candidates = self._candidates
        try:
            with suppress(BudgetSpentError):
                await candidates.measure_leaders_again(
                    lambda program: self._evaluator.has_idle_worker or not candidates.is_slow(program)
                )
        except Exception as error:
            self._budget.fail(error)

    async def _end_repeats(self) -> None:
        """Finish the repeats that are quick or paid for. The verdict measures slow programs itself."""
        candidates = self._candidates
        busy = filter(None, map(self._population.get, candidates.repeats.busy))
        if not self._budget.cap.evaluation and any(map(candidates.is_slow, busy)):
            await self._cancel_repeats()
        await asyncio.gather(*self._repeating)
        with suppress(BudgetSpentError):
            await candidates.measure_leaders_again(
                lambda program: program.id in candidates.repeats.borrowed or not candidates.is_slow(program)
            )

    async def _cancel_repeats(self) -> None:
        await cancel(*self._repeating)
        self._repeating.clear()

    def _next_unfinished(self) -> _Work | None:
        return self._unfinished.popleft() if self._unfinished else None

    def _next_step(self) -> _Work | None:
        if not self._budget.take_iteration():
            return None
        return partial(self._step, self._candidates.next_id())

    async def _step(self, id: str, parent: Program | None = None) -> None:
        """Take one step: get a proposal for a parent, make the child, and score it.

        The parent is sampled only when the proposer is free, so that the step builds on the latest results.
        """
        async with self._proposing:
            began = self._database.tally.seconds()
            parent = parent or self._population.sample(number_of(id))
            try:
                proposal = await self._proposer.propose(self._build_request(parent, id))
                child = self._candidates.make(parent, id, proposal, began)
            except RejectedError as error:
                child = self._candidates.reject(parent, id, error, began)
        await self._candidates.score(child)

    def _build_request(self, parent: Program, id: str) -> ProposalRequest:
        iterations = self._budget.limits.iterations
        later = self._candidates.number - number_of(id)
        return ProposalRequest(
            id=id,
            project=self._candidates.project,
            parent=parent,
            others=self._population.others(parent),
            failures=self._population.failures(parent),
            attempts=self._population.attempts(parent),
            history=self._population.history(),
            evaluations=lambda id: self._read_evaluations(id, self._database.count_records(id)),
            proposals_left=None if iterations is None else max(0, iterations - self._budget.taken + later),
            guidance=tuple(note.text for note in self._database.guidance),
            solution=self._candidates.solutions.kept,
            rng=random.Random(f"{self._seed} {number_of(id)}"),
            ranking=self._database.ranking,
            try_draft=self._candidates.try_draft,
        )
