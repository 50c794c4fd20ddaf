"""What the command scorer asks of the sandbox, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

WALL_TIME = "wall_time"
METRICS_VARIABLE = "EVOLVE_METRICS"
REPORT_NOTE = "evolve.report"
"""The note that carries a `Report`, since separation uses the evaluation's `answer`."""

Source = Literal["file", "json", "lines", "number", "none"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """How the original reported its metrics. A candidate must do the same."""

    source: Source
    counts: Mapping[str, int] = field(default_factory=dict)
    """How often it reported each metric."""
    units: Mapping[str, str] = field(default_factory=dict)
    """The unit that it printed after a metric, where it printed one."""
    is_ended_by_target: bool = False
    """Whether a target asked Python to exit."""
    is_in_process: bool = False
    """Whether the command ran in the scorer's own process, whose clock leaves out the time of crossing."""


@dataclass(frozen=True, kw_only=True)
class CommandRequest:
    """One job of the command scorer."""

    step: Literal["score", "profile", "test"] = "score"
    ranked: tuple[str, ...] = ()
    """The metrics that the command must give, the primary one first."""
    report: Report | None = None
    """It is `None` in the original's first run."""
    hides_clock: bool = False
    """Whether to take `wall_time` from a clock that the survey does not watch."""
    targets: tuple[str, ...] = ()
    """The paths of the files with targets."""
    rebuilds_targets: bool = False
    """Whether a build must take every target as changed, so that `wall_time` can be compared between programs."""
    tests: tuple[str, ...] = ()
    """The ids of the tests to run, or nothing for all."""
    stops_early: bool = False
    """Whether the tests end at the first failure."""


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    """How the project's Python tests ended."""

    passed: tuple[str, ...] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """The report on each test or file that failed, by its id."""
    loads_a_target: bool = True
    """It is false only if the tests are sure to have used no file with a target."""
    has_pytest: bool = True
