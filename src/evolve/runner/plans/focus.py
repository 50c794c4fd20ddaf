"""Confines a search to one of the targets."""

from collections.abc import Mapping
from dataclasses import replace

from evolve.program import STARTER, Program
from evolve.proposers import Proposal, ProposalRequest, Proposer
from evolve.source.project import Sources
from evolve.source.splice import splice


def combine_targets(program: Program, others: Mapping[str, Program]) -> Program:
    """Return `program`, with each target in `others` taken from the program that is given for it."""
    every = [program, *others.values()]
    helpers = {
        path: tuple(dict.fromkeys(text for each in every for text in each.helpers.get(path, ())))
        for path in dict.fromkeys(path for each in every for path in each.helpers)
    }
    targets = {id: others[id].targets[id] if id in others else text for id, text in program.targets.items()}
    return replace(program, targets=targets, helpers=helpers)


def as_proposal(program: Program, sources: Sources, idea: str) -> Proposal:
    """Turn a program from another run into a proposal that a run can start from."""
    return Proposal(code=sources.whole(program), idea=idea, applied_by=STARTER)


class FocusedProposer(Proposer):
    """Wraps a proposer so that it changes only one target. Its changes to any other are dropped."""

    def __init__(self, proposer: Proposer, target: str) -> None:
        self._proposer, self._target = proposer, target
        self.wants_samples = proposer.wants_samples
        self.__wrapped__ = proposer
        """Where a checkpoint finds the proposer that does the learning."""

    async def __aenter__(self) -> "FocusedProposer":
        await self._proposer.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._proposer.__aexit__(*exception)

    async def propose(self, request: ProposalRequest) -> Proposal:
        """Ask the wrapped proposer about the one target, and keep only its change to that target."""
        project, parent = request.project, request.parent
        narrowed = replace(project, targets=tuple(each for each in project.targets if each.id == self._target))
        proposal = await self._proposer.propose(replace(request, project=narrowed))
        child = splice(project.sources, parent, proposal.code)
        if all(text == child.targets[id] for id, text in parent.targets.items() if id != self._target):
            return proposal
        return replace(proposal, code=project.sources.whole(combine_targets(parent, {self._target: child})))

    def study(self, samples: str) -> None:
        """Pass the samples on to the wrapped proposer."""
        self._proposer.study(samples)

    def review_winner(self, original: Program, winner: Program) -> tuple[str, ...]:
        """Return the wrapped proposer's warnings."""
        return self._proposer.review_winner(original, winner)

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Pass the scored program on to the wrapped proposer."""
        self._proposer.learn(program, parent, best=best)
