"""The two kinds of run in a plan: the plan's own, and those of its stages."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evolve.errors import BudgetSpentError
from evolve.proposers import Proposal, Proposer
from evolve.ranking import Ranking
from evolve.result import Result
from evolve.runner.plans.focus import FocusedProposer
from evolve.search.run import Run
from evolve.search.verdict import Verdict

if TYPE_CHECKING:
    from evolve.runner.plans.execute import PlanExecution


@dataclass(kw_only=True)
class PlanRun(Run):
    """A run whose stages search in its place. It scores the best of each stage again, and gives the one verdict."""

    execution: "PlanExecution" = field(init=False)

    async def search(self) -> None:
        """Score the programs that the run starts from, and then carry out the stages."""
        await super().search()
        await self.execution.run_stages()

    async def give_verdict(self) -> Verdict:
        """Score the best programs of any stages that were cut short, and then give the verdict."""
        await self.execution.collect_leaders()
        return await super().give_verdict()

    def so_far(self) -> Result:
        """Return the result so far, with the stages, their candidates and what they spent."""
        return self.execution.add_stages_to(super().so_far())

    def progress(self) -> float:
        """Return the share of the stages that is done."""
        return self.execution.progress()

    def spent(self) -> dict[str, tuple[float, float]]:
        """Return what all the stages have used of the plan's limits."""
        return self.execution.spent()

    async def score_from_stage(self, proposals: Sequence[Proposal]) -> None:
        """Score programs that a stage found."""
        candidates = self.candidates
        children = [candidates.make(candidates.original, candidates.next_id(), each) for each in proposals]
        with suppress(BudgetSpentError):
            await asyncio.gather(*map(candidates.score, children))
            await candidates.measure_leaders_again()


@dataclass(kw_only=True)
class StageRun(Run):
    """The run of one stage. It never scores the holdout, and leaves the verdict to the plan's run."""

    focus: str = ""
    """The id of the only target that it may change, if it may not change them all."""
    take_proposer: Callable[[Ranking], Proposer | None]
    """Returns a built-in proposer that an earlier stage has left for this ranking, if there is one."""
    builtin_proposer: Proposer | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.started.proposer == "builtin":
            if earlier := self.take_proposer(self.started.ranking):
                earlier.wants_samples = False  # Studying them again would make it forget what it has learned.
                self.proposer = earlier
            self.builtin_proposer = self.proposer
        if self.focus:
            self.proposer = FocusedProposer(self.proposer, self.focus)
        super().__post_init__()

    @property
    def scores_holdout(self) -> bool:
        """A stage never does, so that no choice between stages is made on held-out data."""
        return False

    async def give_verdict(self) -> Verdict:
        """Claim no gain, and name the run that will test it."""
        return self.verifier.no_gain(f"This is a stage of run {self.started.part_of}, which gives the verdict.")
