"""What happens in a run. Events are the only way out of the loop, and a stored run is their log."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from evolve.program import Evaluation, OptimizeRequest, Program, Target, Usage
from evolve.ranking import Ranking
from evolve.result import Result

Context = Literal["search", "repeat", "verdict", "holdout", "inspection", "sampling", "draft", "borrowed"]
"""Why a program was run. `borrowed` is a run from the kept solution, which a `search` run without it follows."""
Action = Literal["guide", "pause", "continue", "stop"]
AlertKind = Literal["stalled", "failures", "budget", "memory", "disk"]
JUDGE, EXAMPLE, HELD_OUT_EXAMPLE = SCORING_KINDS = "judge", "example", "held-out example"
"""The kinds of request that score a program."""
MAX_GUIDANCE = 4000
"""Characters in one piece of guidance."""
GUIDANCE_CHARACTERS, GUIDANCE_PIECES = 3 * MAX_GUIDANCE, 20
"""The most guidance that a prompt holds."""


def fit_guidance(texts: Sequence[str]) -> list[str]:
    """Return as many of the latest pieces of guidance as a prompt holds, oldest first."""
    kept = list(texts[-GUIDANCE_PIECES:])
    while len(kept) > 1 and sum(map(len, kept)) > GUIDANCE_CHARACTERS:
        del kept[0]
    return kept


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The budgets of a run."""

    iterations: int | None = None
    cost: float | None = None
    tokens: int | None = None
    evaluations: int | None = None
    seconds: float | None = None
    search_seconds: float | None = None
    """The built-in proposer's default, which starts once the original is scored."""
    target_score: float | None = None
    patience: int | None = None

    def by_setting(self) -> dict[str, float]:
        """Return the limits that are set, each by the name of its setting."""
        limits = {
            "iterations": self.iterations,
            "max_cost": self.cost,
            "max_total_tokens": self.tokens,
            "max_evaluations": self.evaluations,
            "max_time": self.search_seconds or self.seconds,
            "target_score": self.target_score,
            "patience": self.patience,
        }
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """Something that happened in a run. The names of subclasses and of their fields are stored, so must not change."""

    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunStarted(Event):
    """A run has started. It is recorded again each time that the run is resumed."""

    root: str
    script: str
    targets: tuple[Target, ...]
    ranking: Ranking
    proposer: str
    executor: str
    seed: int
    arguments: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    flags: Mapping[str, Any] = field(default_factory=dict)
    """The flags that a resumed run is given again. Their paths are relative to `flags_folder`."""
    flags_folder: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's settings, without API keys."""
    optimize_request: OptimizeRequest | None = field(default=None, metadata={"stored_as": "commission"})
    """The optimize request, if the script was generated for one."""
    module: str | None = None
    entry_point: str = ""
    plan: str = ""
    """A fingerprint of the run's plan, if it has one. The plan's stages then do the searching."""
    part_of: str = ""
    """The id of the plan's run, if this run is one of its stages."""
    command: str = ""
    """The `command` setting, if the script was generated for it."""
    task_folder: str = ""
    """The folder of another tool's task, relative to `root`, if the script was generated for it."""
    is_started_by_script: bool = False
    """Whether `--evolve` started it. `evolve run` may then find another entry point, or none."""
    plan_flags: tuple[str, ...] = ()
    """`--plan` with the full path of the plan's file, and each `--var`."""
    plan_program: tuple[str, ...] = ()
    """The script that built the plan, with its arguments, if running that again resumes the plan."""

    @property
    def models(self) -> list[str]:
        """The names of the models that the run asks."""
        return list(self.settings.get("models") or ())

    @property
    def strategy(self) -> str:
        """The name of the run's sampling strategy."""
        return str(self.settings.get("strategy") or "")

    @property
    def scored_by(self) -> str:
        """The command, the task's folder or the script, as the user knows it."""
        return self.command or (f"{self.task_folder}/" if self.task_folder else self.script)


@dataclass(frozen=True, kw_only=True, slots=True)
class Requested(Event):
    """One try of a model request is about to be sent. If no outcome is recorded, it is charged at its `estimate`."""

    number: int = 0
    model: str = ""
    kind: str = ""
    program: str = ""
    estimate: Usage = field(default_factory=lambda: Usage(requests=1, cost_usd=None, estimated=1))


@dataclass(frozen=True, kw_only=True, slots=True)
class Answered(Event):
    """A model has answered a request that was made for a program. The prompt and the reply are in a blob."""

    program: str
    parent: str
    """The id of the program's parent. It is empty if the request was not for a new program."""
    model: str
    usage: Usage
    kind: str = "edit"
    """A kind of step, or what else was asked for, such as `judge` or `lessons`."""
    partner: str = ""
    seconds: float = 0.0
    waited: float = 0.0
    """The seconds that the request was queued before it was sent."""
    request: int = 0
    """The number of the `Requested` event that it answers."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Unanswered(Event):
    """One try of a request has failed."""

    timed_out: bool = False
    """Whether it may be billed although no `usage` is known."""
    usage: Usage | None = None
    request: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Proposed(Event):
    """A program has joined the run: `pending`, or already `rejected` or a `duplicate`."""

    program: Program
    seconds: float = 0.0
    """The seconds since its step began."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Evaluated(Event):
    """A program has been run once. Its output and its images are in blobs."""

    program: str
    context: Context
    seed: int
    evaluation: Evaluation
    began: float = 0.0
    """The time at which it was given a worker."""
    waited: float = 0.0
    """The seconds that it waited for a worker."""
    took: float = 0.0
    """The seconds that it occupied the worker."""
    draft: str = ""
    """The fingerprint of the code, where a proposer tried it on the way to the program."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Reranked(Event):
    """A program was measured again, and this is now the best program."""

    program: str
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True, slots=True)
class Learned(Event):
    """The run has new lessons, which replace its earlier ones."""

    lessons: tuple[str, ...] = ()
    after: int = 0
    """How many proposals they draw on."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Steered(Event):
    """The run has handled a request to guide, pause, continue or stop it."""

    id: str
    action: Action
    text: str = ""
    """The guidance. When `continue` ends a plan's review, it is the ids of the programs to continue from."""
    by: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Alerted(Event):
    """Monitoring has found a problem, such as a stalled search or a nearly full disk."""

    kind: AlertKind
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Notice(Event):
    """A message for the user."""

    text: str
    warning: bool = False
    """Warnings are repeated in the result."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunEnded(Event):
    """The run has ended or been interrupted."""

    result: Result
