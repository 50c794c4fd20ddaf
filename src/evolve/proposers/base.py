"""The proposer plug."""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from evolve.program import Program
from evolve.ranking import Ranking
from evolve.source.project import Project

_Self = TypeVar("_Self", bound="Proposer")


@dataclass(frozen=True, kw_only=True)
class ProposalRequest:
    """What a proposer has to work from."""

    id: str
    """The id of the program that the proposal will become."""
    project: Project
    parent: Program
    others: tuple[Program, ...] = ()
    """A few other good programs, best first."""
    failures: tuple[Program, ...] = ()
    """The parent's latest children that failed or were rejected, oldest first."""
    attempts: tuple[Program, ...] = ()
    """Its latest children that were scored."""
    guidance: tuple[str, ...] = ()
    """What the run's owner has said since it began, oldest first."""
    rng: random.Random
    ranking: Ranking = field(default_factory=Ranking)
    """The rule by which the run ranks programs."""
    try_draft: Callable[[Program], Awaitable[Program | None]] | None = None
    """Scores a spliced and screened draft, and keeps it out of the population."""


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """New code, and the idea behind it. Only the targets, and new names that they use, are lifted out of it."""

    code: str | Mapping[str, str]
    """Definitions or a whole file; as a mapping, by the path or the `Target.id` that each text is meant for."""
    idea: str = ""
    applied_by: str = "splice"
    other_parents: tuple[str, ...] = ()
    """The ids of the programs that it draws on, besides the request's parent."""


class Proposer(ABC):
    """Turns a parent into a proposal. A run enters it with `async with` before the first request."""

    wants_samples = False
    """Whether the run should record the numbers that the original's targets work on, and pass them to `study`."""

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    @abstractmethod
    async def propose(self, request: ProposalRequest) -> Proposal:
        """Raise `RejectedError` to record why this request brought nothing; any other error ends the run."""

    def study(self, samples: str) -> None:
        """Take the samples that `wants_samples` asks for, as JSON, before the first request."""
        return

    def review_winner(self, original: Program, winner: Program) -> tuple[str, ...]:
        """What the user should know of a winner, that only its proposer can tell."""
        return ()

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Hear how a candidate fared. `parent` is `None` if it has left the population.

        A resumed run tells its earlier candidates again, and may do so before it has entered the proposer.
        """
        return
