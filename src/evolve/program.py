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
    """What `evolve optimize` was asked to do. Paths are absolute, or relative to the folder where the run starts."""

    blueprint: str
    """The name of a built-in blueprint, or a file."""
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
    whole_program: bool = field(default=False, compare=False)
    """Whether the run works down the list of hot spots. A run stores it as false if it could not."""
    changed: str = ""
    """A commit. Only the functions that differ from it are chosen from."""
    changed_functions: tuple[str, ...] = ()
    """Those functions, each as `path::name`, if the project's folder has no Git history to tell them."""
    branch: str = field(default="", compare=False)
    """The Git branch to commit the gains to."""
    benchmarks: tuple[str, ...] = field(default=(), compare=False)
    """The project's benchmarks that stand in for a workload, each as `kind:path`. A run fills this in."""
    workload_folder: str = field(default="", compare=False)
    """Where the workload starts, relative to the project. A run fills this in."""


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
GIVES_NONE = "makes a check return None: "
"""The start of a finding, which the check's name ends."""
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
        """The target's unique name: `path::name`, or only the path for a whole file."""
        return f"{self.path}::{self.name}" if self.name else self.path


@dataclass(frozen=True, kw_only=True, slots=True)
class Program:
    """One version of the targets, and of the helpers that were added for them."""

    id: str
    """The run's id, a dot and the program's number."""
    parents: tuple[str, ...] = ()
    """The ids of the programs that it was made from. The original has none."""
    targets: Mapping[str, str] = field(default_factory=dict)
    """Each target's lines as they stand in its file, by `Target.id`, in file order, with `\\n` line ends."""
    helpers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The top-level statements added to each file, by path."""
    idea: str = ""
    """The proposer's description of the change."""
    applied_by: str | None = None
    """What produced the code, such as `splice` or `tuning`."""
    status: Status = "pending"
    """Whether it is still pending, was scored, or how it failed."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The numbers that the entry point returned."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """What the entry point returned that is not a number, such as `feedback`."""
    error: str | None = None
    """Why it failed or was rejected."""
    rank: int = 0
    """The place of its score in the population: 0 is best, and equal scores share a rank."""
    example_scores: Mapping[str, float] = field(default_factory=dict)
    """Its score on each example, if the entry point returns `example_scores`."""
    example_wins: int = 0
    """On how many examples it is the best of the population, and better than the program with the best score."""
    solution_metrics: Mapping[str, float] = field(default_factory=dict)
    """What it scored when it started from `best_solution()`. It is empty if it did not use the kept solution.

    Its `metrics` are then those that it gets with `None`, unless it is too poor to be a finalist even with that help.
    """
    solution_gain: float = 0.0
    """How much it improved the kept solution by starting from it, on the first objective that changed.

    It is never negative. A program with a gain is a good parent whatever its `rank`, which it earns alone. The
    program with the latest gain is `KeptSolution.program`, unless another has found a better solution from scratch.
    """

    @property
    def code(self) -> str:
        """The targets' text, joined in file order."""
        return "\n".join(self.targets.values())


@dataclass(frozen=True, slots=True, eq=False)
class Attempt:
    """A finished candidate, with the program that it was made from."""

    program: Program
    parent: Program | None
    """It is `None` if the parent had left the population by then."""


@dataclass(frozen=True, kw_only=True, slots=True)
class KeptSolution:
    """What is known of the best solution so far, which `best_solution()` gives to evaluated code."""

    program: str
    """The id of the program that made it."""
    metrics: Mapping[str, float]
    """The metrics of the one evaluation that it came from."""
    description: str = ""
    """Its type and shape in one line, such as `tuple (float64 array of shape (26, 2), float)`."""


def number_of(id: str) -> int:
    """Return the number in a program's id. A run numbers its programs from 0, which is the original."""
    return int(id.rpartition(".")[2])


@dataclass(frozen=True, kw_only=True, slots=True)
class Cutoff:
    """What a candidate needs to pass a cascade level: a score within the bounds, and none of the `known` scores."""

    lowest: float = -math.inf
    highest: float = math.inf
    known: tuple[float, ...] = ()


Fact = tuple[str, ...]
"""Something that the original was seen to do, in a few words."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Separation:
    """How a job runs the candidate in a process apart from the scorer. A name is written `path::name`."""

    scorer_files: Mapping[str, bytes] = field(default_factory=dict)
    """The scorer's version of each file with a Python target. It takes the place of the one in `Job.files`."""
    candidate_files: Mapping[str, bytes] = field(default_factory=dict)
    """The candidate's version of those files, and of each other that holds something of the scorer's."""
    definitions: tuple[str, ...] = ()
    """The names that the candidate's files define."""
    variables: tuple[str, ...] = ()
    """The names whose values the candidate gets from the scorer."""
    changing_variables: tuple[str, ...] = ()
    """Those that the scorer is known to change in place."""
    returned_variables: tuple[str, ...] = ()
    """Those that the scorer gets back after each call."""
    data_classes: tuple[str, ...] = ()
    """The project's classes whose instances reach the scorer as copies."""
    withheld_files: tuple[str, ...] = ()
    shares_files: bool = False
    """Whether the candidate works in the scorer's folder, and not in one of its own."""
    facts: tuple[Fact, ...] = ()
    is_survey: bool = False
    """Whether the job collects the facts of the original, and allows it everything."""
    resets_state: bool = False
    """Whether the candidate's modules are put back as they were before each call."""
    load_seconds: float = 0.0
    """The processor time that the original's files took to import."""
    distinct_calls: int = 0
    """How many of the calls to the original had different arguments."""
    replaces_infinity: bool = False
    """Whether the scorer gets a huge finite number in place of infinity."""
    replayed_result: str = ""
    """A solution that the scorer gets in place of each call's result, to see whether the score depends on more."""
    reuses_start: bool = False
    """Whether the script takes so long to reach its entry point that a worker should try to do that only once."""
    granted: tuple[str, ...] = ()
    """The `read_paths`, which the worker fills in."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """One request to score a program."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """The files that differ from the snapshot, by path."""
    seed: int = 0
    """The seed for `random` and NumPy. It is below 2**32."""
    timeout: float = 60
    """The time limit, in seconds."""
    watch: tuple[Target, ...] = ()
    """The functions whose calls set `Evaluation.target_ran`."""
    checks: tuple[str, ...] = ()
    """Names of `@check` functions that must be among those that run."""
    holdout: bool = False
    """Call the `@holdout` function in place of the checks and the entry point."""
    hidden_names: tuple[str, ...] = ()
    """The names of held-out or hidden code. A script may use them before its entry point starts.

    So if there are any, the evaluation leaves out what was printed, and what the targets were called with, until then.
    """
    is_original: bool = False
    """If so, a failure before the entry point is reported in full. It ends the run, and reaches only the user."""
    commands: tuple[str, ...] = ()
    """Shell commands to run in place of the script. The job fails if one does."""
    metric: str = ""
    """The name of the metric that `cutoffs` apply to."""
    cutoffs: tuple[Cutoff, ...] = ()
    """The cutoff for each cascade level before the last."""
    audit: bool = False
    """Report as `findings` what the code patches, and which internals it reads."""
    inspect: tuple[Target, ...] = ()
    """Report as `findings` what is odd in the values that these return."""
    sample: tuple[Target, ...] = ()
    """Report in `answer` some of the numbers that these work on. The job may end as soon as there are enough."""
    request: str = ""
    """JSON for a scorer's own code in the sandbox, which reads it from `EvolutionCoordinator().request`."""
    solution: str = ""
    """What `best_solution()` gives, in the form of `evolve.solution_format`. If it is empty, that gives `None`."""
    wants_solution: bool = False
    """Report the solution that the evaluation makes."""
    imports: tuple[str, ...] = ()
    """The dotted names that the candidate imports, which a worker may load beforehand. Some may not be modules."""
    afresh: bool = False
    """Run the script from its first line, and use no template that an earlier job made. The verdict asks for this."""
    separation: Separation | None = None
    """How to keep the candidate from the scorer. An executor that does not run Evolve's worker may ignore it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Evaluation:
    """The result of a job."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    """The numbers and booleans that the entry point returned. A bare number is under the empty name."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The other values that the entry point returned, as text."""
    example_scores: Mapping[str, float] = field(default_factory=dict)
    """The score on each example, by its name. The main objective's direction says which is better."""
    images: Mapping[str, str] = field(default_factory=dict)
    """The images that the entry point returned, as `data:` URLs."""
    output: str = ""
    """What the code printed."""
    error: str | None = None
    """Why the job failed, or `None` if it did not."""
    timed_out: bool = False
    seconds: float = 0.0
    memory_mb: float = 0.0
    target_ran: bool | None = None
    """Whether any function of `Job.watch` ran; `None` where that cannot be told."""
    stages: tuple[float, ...] = ()
    """The value of `Job.metric` at each cascade level that ran."""
    pruned: bool = False
    """Whether it was stopped early for missing a cutoff."""
    findings: tuple[str, ...] = ()
    """Signs of cheating. Each completes the sentence "The code ..."."""
    answer: str = ""
    """JSON that answers `Job.request` or `Job.sample`. It is not stored."""
    cost_usd: float = 0.0
    """What it spent, according to its own `cost_usd` metric. It is kept even if the metrics are discarded."""
    solution: str = ""
    """The solution that it made, in the form of `evolve.solution_format`. Only the run's best is stored."""
    solution_problem: str = ""
    """Why its solution cannot be kept. It completes the sentence "The solution ..."."""
    used_solution: bool = False
    """Whether the code got a solution from `best_solution()`."""
    solution_metrics: Mapping[str, float] = field(default_factory=dict)
    solution_gain: float = 0.0
    """The run fills in these two, which are as in `Program`."""

    @property
    def status(self) -> Status:
        """The status that this evaluation gives its program."""
        if self.timed_out:
            return "timeout"
        if self.pruned:
            return "pruned"
        return "ok" if self.error is None else "failed"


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


@dataclass(frozen=True, kw_only=True)
class VerdictProgress:
    """How far the verdict has come."""

    done: int
    planned: int
    """The runs that it takes at least, with those that are done. Noise or a failure can add to them."""
    ends: float
    """The time at which those runs are expected to end."""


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
        """The characters received so far, including reasoning."""
        return self.thinking_characters + self.text_characters

    @property
    def seconds(self) -> float:
        """The seconds since the request was sent."""
        return time.monotonic() - self.began
