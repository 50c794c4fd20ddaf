"""The base class of proposers, with the request that a proposer gets and the proposal that it returns."""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evolve.program import Attempt, Evaluation, KeptSolution, Program
from evolve.ranking import Ranking
from evolve.source.project import Project

_Self = TypeVar("_Self", bound="Proposer")


@dataclass(frozen=True, kw_only=True)
class ProposalRequest:
    """Everything that a proposer is given to write one proposal."""

    id: str
    """The id of the program that the proposal will become."""
    project: Project
    """The user's project, with the targets that may change."""
    parent: Program
    """The program to improve. The proposal's code is spliced into it."""
    others: tuple[Program, ...] = ()
    """A few other good programs: the best ones first, and then some that are the best on an example."""
    failures: tuple[Program, ...] = ()
    """The parent's latest children that failed or were rejected, oldest first."""
    attempts: tuple[Program, ...] = ()
    """The parent's latest children that were scored."""
    history: tuple[Attempt, ...] = ()
    """The run's latest candidates of any parent and any status, oldest first."""
    evaluations: Callable[[str], Sequence[Evaluation]] = lambda id: ()
    """Gives a program's evaluations in the search, by its id, with their time and what they printed."""
    proposals_left: int | None = None
    """How many proposals may follow this one, if `iterations` limits them."""
    guidance: tuple[str, ...] = ()
    """The instructions that the user has given since the run began, oldest first."""
    solution: KeptSolution | None = None
    """The best solution so far, if the run has one. New code can start from it with `evolve.best_solution()`."""
    rng: random.Random
    """The source for all random choices. It is seeded from the run's seed and `id`, so the choices can be repeated."""
    ranking: Ranking = field(default_factory=Ranking)
    """The rule by which the run ranks programs.

    Use it to compare metrics, since a higher value is not always better: `ranking.beats(a.metrics, b.metrics)` tells
    whether `a` is better than `b`, and `ranking.key(program.metrics)` sorts the best first.
    """
    try_draft: Callable[[Program], Awaitable[Program | None]] | None = None
    """An async function that scores a draft, so that a proposer can test code before it proposes it.

    The draft is a `Program` whose `id` is this request's. The function runs it as it is, so splice it and check it for
    cheating first. It returns the draft with its `status`, `metrics` and `error` filled in, or `None` if the budget
    allows no further evaluation. The evaluation counts toward the budget, but the draft does not join the population.
    The same draft is scored only once for a request, even after a resume.

    The field is `None` where drafts cannot be scored, as in a request that a test builds.
    """


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """New code, and the idea behind it.

    The run takes from it only the targets, and the new imports, helpers and constants that they use.
    """

    code: str | Mapping[str, str]
    """Definitions or a whole file. A mapping gives each text under the path or the `Target.id` that it is for."""
    idea: str = ""
    """A short description of the change, which is stored with the program and shown to the user."""
    applied_by: str = "splice"
    """A label for how the change was made, which is stored with the program."""
    other_parents: tuple[str, ...] = ()
    """The ids of the programs that it draws on, besides the request's parent."""


class Proposer(ABC):
    """Writes new versions of a program. A subclass must implement `propose`, and the other methods are optional.

    A run enters the proposer with `async with`, and calls `study` if `wants_samples` is set. It then calls `propose`
    for each new program and `learn` with each result, and at the end it calls `review_winner`. All calls are made on
    the run's event loop, so move slow work to a thread.
    """

    wants_samples = False
    """Set this to true to have the run call `study` with samples of the numbers that the targets work on.

    Recording them takes one extra evaluation of the original program.
    """

    async def __aenter__(self: _Self) -> _Self:
        """Acquire what the proposer needs, such as a connection, and return the proposer."""
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Release what `__aenter__` acquired."""
        return

    @abstractmethod
    async def propose(self, request: ProposalRequest) -> Proposal:
        """Write a new version of `request.parent`. Several calls may be in progress at once.

        Args:
            request: The parent, and what the run knows of other programs.

        Returns:
            The new code. The run splices it into the parent, checks it and scores it.

        Raises:
            RejectedError: If there is no proposal for this request. The run records the message and continues. Any
                other error ends the run.
        """

    def study(self, samples: str) -> None:
        """Receive samples of the numbers that the original's targets work on. By default, ignore them.

        The run calls this before the first `propose`, and only if `wants_samples` is true. It skips the call if the
        scorer does not run the user's script, or if evaluating the original cost money, so `propose` must also work
        without samples.

        Args:
            samples: The recorded values, as JSON text. The text is empty if nothing could be recorded.
        """
        return

    def review_winner(self, original: Program, winner: Program) -> tuple[str, ...]:
        """Return warnings about the winning program that only its proposer can give. By default, there are none.

        The run calls this at its end, if it has a winner. The warnings do not change which program wins.

        Args:
            original: The program that the run started from.
            winner: The program that the run reports as the best.

        Returns:
            Sentences that are shown to the user and added to the result's `warnings`.
        """
        return ()

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Receive the outcome of a candidate, to guide later proposals. By default, ignore it.

        The run calls this for each candidate, including those that failed, but not for the original. A resumed run
        calls it again for its earlier candidates, and may do so before it has entered the proposer. That takes a while
        in a very long run, unless the proposer also defines `dump_learned` and `load_learned`.

        Args:
            program: The candidate, with its `status`, and its `metrics` or `error`.
            parent: Its parent, or `None` if the parent has left the population.
            best: Whether the candidate is the new best program.
        """
        return

    def dump_learned(self) -> Any:
        """Return what `learn` has taught the proposer so far, for a checkpoint of a long run.

        The run calls this only if it is defined by the class that defines `learn`, or by a subclass of that.

        Returns:
            Data that JSON can hold, or `None` if a resumed run must call `learn` for every earlier candidate.
        """
        return {}

    def load_learned(self, state: Any) -> None:
        """Take up what `dump_learned` returned. A resumed run then calls `learn` only for the later candidates.

        Args:
            state: The data, as it was read back from JSON.
        """
        return
