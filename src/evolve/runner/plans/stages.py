"""A plan as data, and all that can be found wrong with it before it runs."""

import difflib
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Protocol

from evolve.config import EvolveConfig
from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError
from evolve.program import Program, Target
from evolve.proposers.llm.endpoint import collect_keys
from evolve.ranking import Ranking
from evolve.result import Result
from evolve.runner.plans.budget import Amounts, total

MOST_STAGES = 1000
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class PlanProgress(Protocol):
    """What a stage's conditions may look at."""

    @property
    def ranking(self) -> Ranking:
        """How the plan ranks programs."""

    def so_far(self) -> Result:
        """Return the plan's result as it stands."""

    def leaders(self, stages: Sequence[str]) -> list[Program]:
        """Return the best programs of those of the stages that have ended, best first."""

    def has_ended(self, stage: str) -> bool:
        """Return whether the stage has completed or was skipped."""


class MetricCondition:
    """A condition on a metric of the best program so far."""

    def __init__(self, metric: str, sign: str, number: float) -> None:
        self.metric = metric
        self._holds = _OPERATORS[sign]
        self._number = number

    def __call__(self, progress: PlanProgress) -> bool:
        """Return whether the condition holds. Raise `InvalidConfigError` if there is no such metric."""
        metrics = progress.so_far().best.metrics
        if self.metric not in metrics:
            raise InvalidConfigError(f'A `condition` names "{self.metric}", and the metrics are: {", ".join(metrics)}.')
        return bool(self._holds(metrics[self.metric], self._number))


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One node of a plan's graph, which is carried out as an ordinary run."""

    name: str
    after: tuple[str, ...] = ()
    follows: tuple[str, ...] | None = None
    """Its `after` as the user wrote it, if they did."""
    group: str = ""
    """The name of the pattern that it is part of."""
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    pool: str = ""
    """The name of the budget that it draws on. Without one, it draws on the plan's."""
    budget: Amounts = field(default_factory=dict)
    """The whole budget of that pool."""
    share: float = 1.0
    most: Amounts = field(default_factory=dict)
    """If set, the stage takes as much of its pool as this many candidates need, instead of a share."""
    reweigh: Callable[[PlanProgress], float] | None = None
    """Scales the share, by how the plan has gone."""
    condition: Callable[[PlanProgress], bool] | None = None
    retries: int = 0
    plateau: int | None = None
    """It ends after so many candidates without a gain; 0 for a number that suits its budget."""
    keep: float = 3
    """How many of the best programs before it start it, or what share of them if that is under 1."""
    place: int | None = None
    """If set, it continues only one of the lines of descent before it: the one with this rank."""
    line: int | None = None
    """If set, it starts from only one program: the one with this rank."""
    focus: str = ""
    """The id of the one target that it may change."""
    partners: Mapping[str, str] = field(default_factory=dict)
    """For each target that is evolved apart, the stage that has its latest population."""

    @property
    def is_in_a_rung(self) -> bool:
        """Whether it is one line of descent in a rung of successive halving."""
        return self.place is not None or self.line is not None


@dataclass(frozen=True, kw_only=True)
class PlanContext:
    """What patterns need to know, once the script has been read."""

    targets: Sequence[Target]
    budget: Amounts
    """The budgets that were set for the whole plan."""

    def target(self, name: object) -> str:
        """Return the id of the target with this name. Raise `InvalidConfigError` unless exactly one has it."""
        found = [each.id for each in self.targets if name in (each.id, each.name, each.name.rpartition(".")[2])]
        if len(found) != 1:
            known = ", ".join(each.id for each in self.targets)
            raise InvalidConfigError(f"The component {name!r:.100} should name one target. They are: {known}.")
        return found[0]


Pattern = Callable[[PlanContext, list[Stage]], list[Stage]]
"""Takes the stages so far, and returns them together with the pattern's own."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan as it was described. Its patterns become stages once the script has been read."""

    patterns: tuple[Pattern, ...]
    settings: tuple[Layer, ...] = ()
    """The settings of a plan file. Only the flags override them."""
    written: tuple[Stage, ...] = ()
    """The stages as they were given, before any pattern is unrolled."""
    files: frozenset[Path] = frozenset()
    """The files that describe the plan. They may be edited before it is resumed."""
    review_frequency: int | None = None
    keeps_checkpoints: bool = True
    resumes: bool = False
    """Whether an unfinished run of the same plan is resumed without being named."""
    flags: tuple[str, ...] = ()
    """The flags that give this plan, if it comes from a file."""
    program: tuple[str, ...] = ()
    """The script that resumes this plan when it is run again, with its arguments."""

    def stages(self, context: PlanContext) -> list[Stage]:
        """Unroll the patterns into stages. An empty plan has one stage."""
        stages: list[Stage] = []
        for pattern in self.patterns:
            stages = pattern(context, stages)
        return stages or [Stage(name="search")]

    def keys(self, config: EvolveConfig) -> tuple[str, ...]:
        """Return the API keys in the plan's settings and in each stage's."""
        layers = (Layer(f'the stage "{stage.name}"', Path(), stage.settings) for stage in self.written)
        return tuple(
            dict.fromkeys(key for each in (config, *map(config.with_layer, layers)) for key in collect_keys(each))
        )


def require_stage_limit(count: float, what: str) -> None:
    """Raise `InvalidConfigError` if `count` is more stages than a plan may have."""
    if count > MOST_STAGES:
        raise InvalidConfigError(f"{what} would make {count:,.0f} stages or more, past the limit of {MOST_STAGES:,}.")


def require_valid_graph(stages: Sequence[Stage], whole: Amounts) -> None:
    """Raise `InvalidConfigError` for a repeated or unknown name, a cycle, or budgets that exceed `whole`."""
    require_stage_limit(len(stages), "The plan")
    names = [stage.name for stage in stages]
    for stage in stages:
        if names.count(stage.name) > 1:
            raise InvalidConfigError(f'Two stages are named "{stage.name}". Give each its own name.')
        if missing := set(stage.after) - set(names):
            unknown = min(missing)
            close = difflib.get_close_matches(unknown, names, 1)
            hint = f'Did you mean "{close[0]}"?' if close else f"The stages are: {', '.join(names[:20])}."
            raise InvalidConfigError(f'The stage "{stage.name}" follows "{unknown}", which does not exist. {hint}')
    try:
        order = list(TopologicalSorter({stage.name: stage.after for stage in stages}).static_order())
    except CycleError as error:
        raise InvalidConfigError(
            f"The stages form a cycle: {', then '.join(error.args[1])}.\nTo repeat stages, use `iterate_cycle`."
        ) from None
    _require_affordable({stage.name: stage for stage in stages}, order, whole)


def _require_affordable(stages: Mapping[str, Stage], order: Sequence[str], whole: Amounts) -> None:
    """Raise if the stages' budgets exceed the plan's.

    A stage with a condition may never run, so it is not counted. Branches spend their time side by side.
    """
    certain = [stage for stage in stages.values() if stage.condition is None]
    needed, ends = total({stage.pool: stage.budget for stage in certain}.values()), dict[str, float]()
    for stage in (stages[name] for name in order):
        is_alone = stage.pool == stage.name and stage.condition is None
        seconds = stage.budget.get("max_time", 0) if is_alone else 0
        ends[stage.name] = max((ends[name] for name in stage.after), default=0) + seconds
    needed["max_time"] = max(ends.values())
    if whole.get("iterations") and any(not stage.pool for stage in certain):
        needed["iterations"] += 1  # The stages without a budget need at least one candidate.
    if key := next((key for key in whole if needed[key] > whole[key] + 1e-9), None):
        raise InvalidConfigError(
            f"The stages' budgets need `{key}` of {needed[key]:,g}, and the plan has {whole[key]:,g}.\n"
            "Raise the plan's, leave it out, or lower the stages'."
        )


def ends_of(stages: Sequence[Stage]) -> tuple[str, ...]:
    """Return the names of the stages that no other follows. A new stage follows these by default."""
    followed = {name for stage in stages for name in stage.after}
    return tuple(stage.name for stage in stages if stage.name not in followed)


def attach_stage(stage: Stage, stages: Sequence[Stage]) -> Stage:
    """Return the stage with `after` filled in. The name of an earlier pattern stands for its last stages."""
    if stage.follows is None:
        return replace(stage, after=ends_of(stages))
    groups = (ends_of([each for each in stages if each.group == name]) or (name,) for name in stage.follows)
    return replace(stage, after=tuple(name for group in groups for name in group))


def fingerprint(stages: Sequence[Stage], review_frequency: int | None) -> str:
    """Return a hash of the plan's graph. Budgets and settings are left out, since they may change at a resume."""
    shape = [(stage.name, stage.after, stage.focus, stage.place, stage.line) for stage in stages]
    return hashlib.sha256(repr((shape, bool(review_frequency))).encode()).hexdigest()[:16]
