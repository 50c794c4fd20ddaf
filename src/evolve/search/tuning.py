"""Has the numbers of each new leader tuned, outside the count of iterations."""

import asyncio
from typing import cast

from evolve.database import ProgramDatabase
from evolve.program import TUNED, Program, number_of
from evolve.proposers import Proposal
from evolve.proposers.tuning import MAX_TUNING_EVALUATIONS, Tuner
from evolve.ranking import Key
from evolve.search.budget import Budget
from evolve.search.candidates import Candidates


class Tuning:
    """Tunes the constants of the leading program, with evaluations that do not count as iterations."""

    def __init__(self, candidates: Candidates, database: ProgramDatabase, budget: Budget, seed: int, workers: int):
        self._candidates = candidates
        self._database = database
        self._budget = budget
        self._seed = seed
        self._slots = asyncio.Semaphore(workers)
        self._begun: set[str] = set()
        self._latest = ""

    async def tune_the_leader(self) -> None:
        """Tune the leader's constants, unless that was done before.

        If another proposal takes the lead meanwhile, it is tuned instead. One that only ties is not.
        """
        candidates, ranking = self._candidates, self._database.ranking
        leader = min(candidates.population.standings, key=lambda program: (program.rank, number_of(program.id)))
        id = leader.parents[0] if leader.applied_by == TUNED else leader.id
        if not leader.parents or id in self._begun or not (proposal := self._database.get(id)):
            return
        self._begun.add(id)
        self._latest, seed = id, self._seed + candidates.number
        most = MAX_TUNING_EVALUATIONS - self._database.tally.tuned[id]  # A resumed run does not start again.
        tuner = Tuner(candidates.project.sources, leader, ranking.key(leader.metrics), seed=seed, max_evaluations=most)
        if not tuner.has_numbers:
            self._database.notify(f"Program {number_of(id)} has no number to tune.")
        while self._latest == id and self._budget.allows_tuning() and (generation := tuner.ask()):
            # None may be left running when one fails.
            scores = await asyncio.gather(
                *(self._score_version(proposal, each) for each in generation), return_exceptions=True
            )
            if errors := [score for score in scores if isinstance(score, BaseException)]:
                raise errors[0]
            tuner.tell(cast(list[Key | None], scores))
            await candidates.measure_leaders_again()

    async def _score_version(self, parent: Program, proposal: Proposal) -> Key | None:
        """Score one tuned version, and return its ranking key. Return `None` if it failed or was not run."""
        async with self._slots:
            await self._budget.steering.wait_if_paused()
            if not self._budget.allows_tuning():
                return None
            child = self._candidates.make(parent, self._candidates.next_id(), proposal)
            with self._budget.step():
                evaluation = await self._candidates.score(child)
        return self._database.ranking.key(evaluation.metrics) if evaluation and evaluation.status == "ok" else None
