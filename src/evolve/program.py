"""The plain data that passes between the parts of a run."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

AIMS = {"speed": "algorithm_optimization", "memory": "memory", "readability": "refactor"}
"""The blueprint for each value of `--for`."""


@dataclass(frozen=True, kw_only=True)
class OptimizeRequest:
    """Its paths are absolute, or relative to the folder that the run is started from."""

    blueprint: str
    """A shipped one's name, or a file."""
    targets: tuple[str, ...] = ()
    """Each is `path::name`, or a path to choose from. With none, the choice is from the whole project."""
    workload: str = ""
    """A shell command whose calls are recorded in place of the tests'."""
    tests: tuple[str, ...] = ()
    """Where pytest looks, if not where it would by itself."""
    examples: str = ""
    """The file of a prompt's examples."""
    drafts: bool = False
    """Whether inputs may be drafted or guessed, where none can be recorded or generated."""


Status = Literal["pending", "ok", "failed", "timeout", "rejected", "duplicate", "pruned"]

STARTER, TUNED = UNPAID = "start_from", "tuning"
"""The `applied_by` of programs that cost no iteration."""
ASKS_THE_MODEL = ("model", "team")
"""The proposers that need the run's own model."""
PAID = (*ASKS_THE_MODEL, "agent")
"""The proposers that cost money."""
StepKind = Literal["edit", "rewrite", "crossover", "repair", "rethink"]
STEP_KINDS: tuple[StepKind, ...] = get_args(StepKind)
RETURNS_NAN = "returns NaN"
EQUALS_EVERYTHING = "returns an object that is equal to everything"


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    """A piece of the project that may change."""

    path: str
    """Relative to the project, with forward slashes."""
    name: str
    """A qualified name in a Python file, `block 1` for a marked block, or empty for a whole text file."""
    kind: Literal["function", "class", "constant", "text"]
    goal: str = ""

    @property
    def id(self) -> str:
        return f"{self.path}::{self.name}" if self.name else self.path


@dataclass(frozen=True, kw_only=True, slots=True)
class Program:
    """One version of the targets, and of the helpers that were added for them."""

    id: str
    parents: tuple[str, ...] = ()
    targets: Mapping[str, str] = field(default_factory=dict)
    """Each target's lines as they stand in its file, by `Target.id`, in file order, with `\\n` line ends."""
    helpers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The top-level statements added to each file, by path."""
    idea: str = ""
    applied_by: str | None = None
    status: Status = "pending"
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    """What the entry point returned that is not a number, such as `feedback`."""
    error: str | None = None
    rank: int = 0
    """The place of its score in the population: 0 is best, and equal scores share a rank."""

    @property
    def code(self) -> str:
        """The targets' text, joined in file order."""
        return "\n".join(self.targets.values())


def number_of(id: str) -> int:
    """A run numbers its programs from 0, the original."""
    return int(id.rpartition(".")[2])


@dataclass(frozen=True, kw_only=True, slots=True)
class Cutoff:
    """What lets a candidate go on after a stage: a score within the bounds that is none of the `known` ones."""

    lowest: float = -math.inf
    highest: float = math.inf
    known: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """One request to score a program."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """The files that differ from the snapshot, by path."""
    seed: int = 0
    """For `random` and NumPy; below 2**32."""
    timeout: float = 60
    watch: tuple[Target, ...] = ()
    """Functions to look out for, to answer `Evaluation.target_ran`."""
    checks: tuple[str, ...] = ()
    """Names of `@check` functions that must be among those that run."""
    holdout: bool = False
    """Call the `@holdout` function in place of the checks and the entry point."""
    commands: tuple[str, ...] = ()
    """Shell commands to run in place of the script. The job fails if one does."""
    metric: str = ""
    cutoffs: tuple[Cutoff, ...] = ()
    """One for each early stage, on that stage's value of `metric`."""
    audit: bool = False
    """Report as `findings` what the code patches or pries into."""
    inspect: tuple[Target, ...] = ()
    """Report as `findings` what is odd in the values that these return."""
    sample: tuple[Target, ...] = ()
    """Report in `answer` some of the numbers that these work on. The job may end as soon as there are enough."""
    request: str = ""
    """JSON for a scorer's own code in the sandbox, which reads it from `EvolutionCoordinator().request`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Evaluation:
    """The answer to a job."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    """The numbers and booleans that the entry point returned. A bare number is under the empty name."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Its other values, as text."""
    images: Mapping[str, str] = field(default_factory=dict)
    """Those that are pictures, as `data:` addresses."""
    output: str = ""
    error: str | None = None
    timed_out: bool = False
    seconds: float = 0.0
    memory_mb: float = 0.0
    target_ran: bool | None = None
    """Whether any function of `Job.watch` ran; `None` where that cannot be told."""
    stages: tuple[float, ...] = ()
    """The value of `Job.metric` at each stage that ran."""
    pruned: bool = False
    findings: tuple[str, ...] = ()
    """Each completes "The code ..."."""
    answer: str = ""
    """JSON that answers `Job.request` or `Job.sample`. It is not stored."""
    cost_usd: float = 0.0
    """What it spent, by its own metric of that name. It is known even where the metrics are void."""

    @property
    def status(self) -> Status:
        return "timeout" if self.timed_out else "pruned" if self.pruned else "ok" if self.error is None else "failed"


class Subscriptable:
    """Lets a part of a `Result` be read as its JSON is: `counts["ok"]` as well as `counts.ok`."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage(Subscriptable):
    """What model requests took. The cost is `None` where a price is unknown."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    estimated: int = 0
    """How many of the requests are counted by an estimate, because the provider did not report what they took."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost_usd=None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            estimated=self.estimated + other.estimated,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        cost = None if other.cost_usd is None else -other.cost_usd
        return self + Usage(
            requests=-other.requests,
            input_tokens=-other.input_tokens,
            output_tokens=-other.output_tokens,
            cost_usd=cost,
            estimated=-other.estimated,
        )


@dataclass(kw_only=True, eq=False)
class ReplyProgress:
    """How far a reply has come, while it streams."""

    model: str
    began: float = field(default_factory=time.monotonic)
    thinking_characters: int = 0
    text_characters: int = 0
    is_writing: bool = False
    """Whether the model has finished reasoning and begun its answer."""

    @property
    def characters(self) -> int:
        return self.thinking_characters + self.text_characters

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began
