"""The plain data that passes between the coordinator and the code that runs a whole program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from evolve.scorers.function.sandboxed.messages import FunctionTarget, ScoringRequest

PREFIX = "workload "
"""It starts the request of a job for the whole program."""
PRINTED = "what it prints"
"""The key of standard output among a command's outputs. The other keys are the paths of the files that it writes."""
Outputs = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class WorkloadRequest:
    """Tells the code in the sandbox what to do with the whole program in one job."""

    action: Literal["profile", "run", "list_tests", "require_tests"]
    scoring: ScoringRequest
    """It has the command, the tests, and the functions to profile."""
    modules: tuple[str, ...] | None = None
    """The files to compile before a run is timed. With `None`, the run finds out which those are."""


@dataclass(frozen=True, kw_only=True)
class ProfiledFunction:
    """A function, and how much of a program's time it takes."""

    target: FunctionTarget
    share: float
    """It includes the libraries that the function calls, and not the other functions that may be changed."""
    takes_arguments: bool = True
    callers: tuple[FunctionTarget, ...] = ()
    """The functions from which it gets most of its work."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Where a program's time goes, without its one-time set-up."""

    functions: tuple[ProfiledFunction, ...] = ()
    """The slowest first."""
    counts_lines: bool = False
    """Whether the program was too quick to time, so that the shares are of the lines that ran."""
    installed_copy: str = ""
    """A file that ran in place of the project's file of that name, if one did."""


@dataclass(frozen=True, kw_only=True)
class ProgramRun:
    """What one run of the command, or of the tests, did."""

    seconds: float
    outputs: Outputs = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    """The project's files that it imported."""
    passing: tuple[str, ...] = ()
    """The ids of the tests that passed."""
