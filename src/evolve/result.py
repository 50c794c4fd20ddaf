"""How a run ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from evolve.program import Subscriptable, Usage

NOTHING_CHECKED = "Nothing checked correctness"
"""The start of a sentence in `Result.checked` that a summary shows before all else."""
RunStatus = Literal["running", "completed", "interrupted", "failed"]
StopReason = Literal[
    "iterations",
    "cost",
    "tokens",
    "evaluations",
    "time",
    "target",
    "patience",
    "converged",
    "hot_spots",
    "stopped",
    "interrupted",
    "error",
]


@dataclass(frozen=True, kw_only=True)
class Counts(Subscriptable):
    """The number of candidates with each status. The original is not counted."""

    proposed: int = 0
    ok: int = 0
    failed: int = 0
    timeout: int = 0
    rejected: int = 0
    duplicate: int = 0
    pruned: int = 0


@dataclass(frozen=True, kw_only=True)
class Version(Subscriptable):
    """The original or the winner, with its measurements."""

    id: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    holdout: Mapping[str, float] | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    """The whole new text of each file that it changes."""


@dataclass(frozen=True, kw_only=True)
class Gain(Subscriptable):
    """How much better the winner is, with the ends of its 95% interval."""

    metric: str = ""
    """The first objective on which it differs from the original."""
    size: float
    low: float
    high: float
    runs: int
    """The number of fresh evaluations of the winner in its test."""


@dataclass(frozen=True, kw_only=True)
class Solution(Subscriptable):
    """The solution of the run's best single evaluation."""

    path: str
    """The JSON file that holds it."""
    metrics: Mapping[str, float]
    """The metrics of that evaluation."""
    program: str
    """The id of the program that made it, which need not be the winner."""


@dataclass(frozen=True, kw_only=True)
class StageResult(Subscriptable):
    """The state of one stage of a plan."""

    name: str
    status: Literal["waiting", "running", "completed", "skipped", "stopped"]
    runs: list[str] = field(default_factory=list)
    candidates: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The metrics of its best program, as measured in the search."""
    failed: int = 0
    """The candidates that failed or timed out."""
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    proposer: str = ""
    """The name of its proposer, once it has begun."""
    strategy: str = ""
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class HotSpot(Subscriptable):
    """A function in which the original program spends much of its time."""

    target: str
    """Its `path::name`."""
    share: float
    """Its share of the time, from 0 to 1, without one-time set-up."""
    outcome: str = ""
    """What the run did about it. It is empty if the budget did not reach it."""


@dataclass(frozen=True, kw_only=True)
class WorkloadTime(Subscriptable):
    """The median seconds of the workload, in alternating fresh runs without and with the combined patch."""

    before: float
    after: float
    runs: int
    """The number of runs of each."""


@dataclass(frozen=True, kw_only=True)
class Branch(Subscriptable):
    """The Git branch that holds the gains."""

    name: str
    commits: list[str]
    """One for each gain, oldest first."""
    pull_request: str
    """The path of a Markdown file with the text of a pull request."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a run found. `--json` prints the same fields."""

    run: str
    """The run's id."""
    status: RunStatus
    """Whether the run is still running, or how it ended."""
    stop_reason: StopReason | None = None
    """The budget or event that ended the search."""
    improved: bool = False
    """Whether a gain survived fresh measurement. If not, `best` is the original."""
    proposer: str
    """The name of the proposer that made the candidates."""
    executor: str
    """The name of the executor that ran them."""
    seed: int
    """The seed of the run's random choices."""
    seconds: float = 0.0
    """How long the run was live, without pauses."""
    primary_metric: str
    """The metric that programs are ranked by first."""
    direction: str
    """Whether that metric is to `maximize` or `minimize`."""
    objectives: Mapping[str, str] = field(default_factory=dict)
    """The direction of each objective, by metric."""
    baseline: Version
    """The original program."""
    best: Version
    """The winner, or the original if nothing beat it."""
    verdict: str = ""
    """Why `improved` is what it is."""
    gain: Gain | None = None
    """The size of the improvement, if it was estimated."""
    checked: list[str] = field(default_factory=list)
    """What the scoring of a blueprint or a command has checked, in sentences."""
    front: list[Version] = field(default_factory=list)
    """With several objectives, the Pareto front, by its scores in the search."""
    stages: list[StageResult] = field(default_factory=list)
    """The stages of the run's plan, if it has one."""
    awaits_review: bool = False
    """Whether the plan has paused for a person's review."""
    lessons: list[str] = field(default_factory=list)
    """What the model concluded from the run's proposals."""
    counts: Counts = field(default_factory=Counts)
    """The number of candidates with each status."""
    usage: Usage = field(default_factory=Usage)
    """The requests, tokens and money that the run spent."""
    sandbox_seconds: float | None = None
    """How long the executor's billed sandboxes lived, in all."""
    time_spent: Mapping[str, float] = field(default_factory=dict)
    """The seconds that all steps spent on each activity.

    The keys are `queued` and `model` for requests, `proposing` for the rest of a proposal, and `waiting` and
    `evaluating` for evaluations.
    """
    advice: str = ""
    """The setting that would make the run faster."""
    patch: str | None = None
    """The path of the winner's patch file, if one was written."""
    solution: Solution | None = None
    """The best solution that any evaluation made, if the run kept one."""
    hot_spots: list[HotSpot] = field(default_factory=list)
    """For a whole program, the functions in which the original spends its time, the slowest first."""
    workload: WorkloadTime | None = None
    """For a whole program, the time of its command or its benchmarks."""
    branch: Branch | None = None
    """The branch that `--branch` has made."""
    warnings: list[str] = field(default_factory=list)
    """The warnings that the run gave."""
    error: str | None = None
    """The message of the error that ended the run, if any."""


def metric_of_gain(result: Result) -> str:
    """Return the objective on which the winner won, or else the primary metric."""
    return (result.gain and result.gain.metric) or result.primary_metric
