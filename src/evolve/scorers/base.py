"""The scorer plug, which decides how a program is scored."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evolve.database import ProgramDatabase
from evolve.database.charges import Charge, Unit
from evolve.events import Context
from evolve.program import Evaluation, Job, KeptSolution, Program
from evolve.source.project import Project

if TYPE_CHECKING:
    from evolve.proposers.llm.reply import Message, Reply
    from evolve.proposers.llm.router import Purpose

RunJob = Callable[[Job], Awaitable[Evaluation]]
"""Runs one job on the run's executor, when a worker is free."""
Ask = Callable[[Sequence["Message"], "Purpose"], Awaitable["Reply"]]
"""Asks the run's model. The request is paid from the run's budget, and is stored."""


@dataclass(frozen=True, kw_only=True)
class ScorerSetup:
    """What a scorer may use for the whole of a run."""

    project: Project
    database: ProgramDatabase
    """The run's programs and evaluations. Its `notify` tells the user something."""
    ask: Ask | None = None
    """It is `None` if the run has no model."""
    exceeded_by: Callable[[Charge], Unit | None] = lambda needed: None
    """Says which limit of the run, if any, leaves no room for a charge."""


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """One request to score one program."""

    program: Program
    context: Context
    """Why the program is scored.

    In `search` and `repeat`, the evaluation's words may reach a prompt, so they must not come from held-out data. In
    `holdout`, score on that data. `verdict` is a fresh measurement of a finalist. In `inspection`, a finalist gets its
    last check: an error rules it out, and its metrics are ignored.
    """
    job: Job
    """The job that runs the project's script on this program. A scorer may change it, or run several."""
    kept_solution: KeptSolution | None = None
    """The run's best solution. It keeps a better one that an evaluation holds, so that one must have been checked."""


@dataclass(frozen=True, kw_only=True)
class ScorerReport:
    """What a scorer tells the user at the end of a run."""

    checked: Sequence[str] = ()
    """Sentences that say what was checked. They become `Result.checked`."""
    verdict: Sequence[str] = ()
    """Sentences on the winner, which are added to `Result.verdict`."""
    warnings: Sequence[str] = ()


def fail_as_cheat(evaluation: Evaluation, error: str) -> Evaluation:
    """Return the evaluation as a failure. Its output and notes are dropped, since they may hold what it pried into."""
    return replace(evaluation, pruned=False, error=error, output="", notes={})


class Scorer(ABC):
    """Turns a program into an evaluation, by running jobs in the sandbox.

    A scorer runs in Evolve's own process, so it must never run or unpickle anything of a candidate's.
    """

    runs_user_script = False
    """Whether the score comes from the user's own entry point.

    Only then does a run ask for the `sampling` context, or advise the user on making the script faster.
    """

    setup: ScorerSetup
    """A run sets this before it calls `prepare`."""

    @property
    def may_be_timed(self) -> bool:
        """Whether a score may be a measured time. If it may, the verdict's runs of a noisy score take turns."""
        return True

    async def prepare(self, run_job: RunJob) -> None:
        """Learn what is needed about the original, before any program is scored. A resumed run calls this again.

        Args:
            run_job: Runs a job in the sandbox.

        Raises:
            EvolveError: If the project cannot be scored. That ends the run.
        """
        return

    @abstractmethod
    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Score one program. A run makes several such calls at once.

        Args:
            request: The program, the reason for scoring it, and the usual job.
            run_job: Runs a job in the sandbox.

        Returns:
            The program's metrics. A failure of the program is returned in `error`, and is not raised.
        """

    def report(self, winner: Program | None) -> ScorerReport:
        """Say what was checked, and what the user should know.

        Args:
            winner: The program that passed the verdict, if there is one.

        Returns:
            Sentences for the run's result.
        """
        return ScorerReport()
