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
from evolve.proposers.llm.endpoint import keys_in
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


class Past(Protocol):
    """What a stage's conditions may look at."""

    @property
    def ranking(self) -> Ranking: ...

    def so_far(self) -> Result: ...

    def leaders(self, stages: Sequence[str]) -> list[Program]:
        """The best programs of those stages that have ended, best first."""

    def has_ended(self, stage: str) -> bool: ...


class MetricCondition:
    """A condition on a metric of the best program so far."""

    def __init__(self, metric: str, sign: str, number: float) -> None:
        self.metric, self._holds, self._number = metric, _OPERATORS[sign], number

    def __call__(self, past: Past) -> bool:
        metrics = past.so_far().best.metrics
        if self.metric not in metrics:
            raise InvalidConfigError(f'A `condition` names "{self.metric}", and the metrics are: {", ".join(metrics)}.')
        return bool(self._holds(metrics[self.metric], self._number))


@dataclass(frozen=True, kw_only=True)
class Stage:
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
    """That pool's whole."""
    share: float = 1.0
    most: Amounts = field(default_factory=dict)
    """With this it takes as much of its pool as so many candidates need, in place of a share."""
    reweigh: Callable[[Past], float] | None = None
    """Scales the share, by how the plan has gone."""
    condition: Callable[[Past], bool] | None = None
    retries: int = 0
    plateau: int | None = None
    """It ends after so many candidates without a gain; 0 for a number that suits its budget."""
    keep: float = 3
    """How many of the best programs before it start it, or what share of them if that is under 1."""
    place: int | None = None
    """It goes on with only one of the stages before it: that with this place in their ranking."""
    line: int | None = None
    """It goes on with only one of the programs: that with this place."""
    focus: str = ""
    """The id of the one target that it may change."""
    partners: Mapping[str, str] = field(default_factory=dict)
    """For each target that is evolved apart, the stage that has its latest population."""


@dataclass(frozen=True, kw_only=True)
class Ground:
    """What patterns need to know, once the script has been read."""

    targets: Sequence[Target]
    budget: Amounts
    """The plan's, as far as it was set."""

    def target(self, name: object) -> str:
        found = [each.id for each in self.targets if name in (each.id, each.name, each.name.rpartition(".")[2])]
        if len(found) != 1:
            known = ", ".join(each.id for each in self.targets)
            raise InvalidConfigError(f"The component {name!r:.100} should name one target. They are: {known}.")
        return found[0]


Pattern = Callable[[Ground, list[Stage]], list[Stage]]
"""From the stages so far to the stages with its own."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    patterns: tuple[Pattern, ...]
    settings: tuple[Layer, ...] = ()
    """A file's, which come just before the flags."""
    written: tuple[Stage, ...] = ()
    """The stages as they were given, before any pattern is unrolled."""
    files: frozenset[Path] = frozenset()
    """Those that describe it, which may be mended before a resume."""
    review_frequency: int | None = None
    keeps_checkpoints: bool = True
    goes_on: bool = False
    """Whether an unfinished run of the same plan is resumed without being named."""

    def stages(self, ground: Ground) -> list[Stage]:
        stages: list[Stage] = []
        for pattern in self.patterns:
            stages = pattern(ground, stages)
        return stages or [Stage(name="search")]

    def keys(self, config: EvolveConfig) -> tuple[str, ...]:
        """Those of the plan's settings, and of each stage's."""
        layers = (Layer(f'the stage "{stage.name}"', Path(), stage.settings) for stage in self.written)
        return tuple(dict.fromkeys(key for each in (config, *map(config.with_layer, layers)) for key in keys_in(each)))


def require_few(count: float, what: str) -> None:
    if count > MOST_STAGES:
        raise InvalidConfigError(f"{what} would make {count:,.0f} stages or more, past the limit of {MOST_STAGES:,}.")


def require_sound(stages: Sequence[Stage], whole: Amounts) -> None:
    """`whole` is the budget that the user has given this plan."""
    require_few(len(stages), "The plan")
    names = [stage.name for stage in stages]
    for stage in stages:
        if names.count(stage.name) > 1:
            raise InvalidConfigError(f'Two stages are named "{stage.name}". Give each its own name.')
        for unknown in sorted(set(stage.after) - set(names)):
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
    """A stage that has a condition may never run, so it is not counted. Branches spend their time side by side."""
    certain = [stage for stage in stages.values() if stage.condition is None]
    needed, ends = total({stage.pool: stage.budget for stage in certain}.values()), dict[str, float]()
    for stage in (stages[name] for name in order):
        is_alone = stage.pool == stage.name and stage.condition is None
        ends[stage.name] = (
            max((ends[name] for name in stage.after), default=0) + stage.budget.get("max_time", 0) * is_alone
        )
    needed["max_time"] = max(ends.values())
    needed["iterations"] += any(not stage.pool for stage in certain) and bool(whole.get("iterations"))
    for key in (key for key in whole if needed[key] > whole[key] + 1e-9):
        raise InvalidConfigError(
            f"The stages' budgets need `{key}` of {needed[key]:,g}, and the plan has {whole[key]:,g}.\n"
            "Raise the plan's, leave it out, or lower the stages'."
        )


def ends_of(stages: Sequence[Stage]) -> tuple[str, ...]:
    """Those that no other follows, which a new stage does by default."""
    followed = {name for stage in stages for name in stage.after}
    return tuple(stage.name for stage in stages if stage.name not in followed)


def placed(stage: Stage, stages: Sequence[Stage]) -> Stage:
    """With the stages that it follows. The name of an earlier pattern stands for that pattern's last stages."""
    if stage.follows is None:
        return replace(stage, after=ends_of(stages))
    groups = (ends_of([each for each in stages if each.group == name]) or (name,) for name in stage.follows)
    return replace(stage, after=tuple(name for group in groups for name in group))


def fingerprint(stages: Sequence[Stage], review_frequency: int | None) -> str:
    """Of the graph. Budgets and settings may change at a resume, as a run's may."""
    shape = [(stage.name, stage.after, stage.focus, stage.place, stage.line) for stage in stages]
    return hashlib.sha256(repr((shape, bool(review_frequency))).encode()).hexdigest()[:16]
