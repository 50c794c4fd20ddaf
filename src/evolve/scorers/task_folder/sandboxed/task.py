"""What the sandbox must know in order to run a task's evaluator."""

from dataclasses import dataclass
from typing import Literal

METRIC = "combined_score"
SCORE_OF_NO_PROGRAM = -1e9
"""An empty program gets this score, so that any program that works is a gain."""
OUTCOME_NOTE = "evolve.outcome"
"""The note that carries an `Outcome`."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a program fared under `evaluate()` or its stages."""

    score: float | None
    stages: int
    has_own_score: bool
    """Whether the last of those stages gave a combined score."""


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """How to call an evaluator. Paths are relative to the project."""

    protocol: Literal["function", "results folder", "printed JSON"]
    """How the evaluator answers: from `evaluate()`, in ShinkaEvolve's two files, or on standard output."""
    evaluator: str
    """A Python file, or a shell script."""
    program: str
    thresholds: tuple[float, ...] | None = None
    """The score that lets a program go on after each stage of a cascade, or `None` if there is no cascade."""
    features: tuple[str, ...] = ()
    """The metrics that are left out of the mean, which is the score where the evaluator gives none."""
    takes_mode: bool = False
    """Whether the evaluator is told `train` or `test`."""
    container_folder: str = ""
    """Where the evaluator's folder would be in its container."""
    container_files: tuple[str, ...] = ()
    """The evaluator's files that name that folder."""
    readable: tuple[str, ...] = ()
    """The files whose lines a traceback may quote."""
