"""The methods that describe a plan, and the TOML file that calls them.

`Evolution` and plan files both come through here.
"""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from evolve import config_types, plugins
from evolve.config import setting_named
from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError
from evolve.result import Result
from evolve.runner.plans import patterns
from evolve.runner.plans.budget import BUDGETS, ResourceBudget, amounts_of, checked_amounts
from evolve.runner.plans.stages import Ground, MetricCondition, Past, Pattern, Plan, Stage, placed
from evolve.toml_files import read_toml

_Self = TypeVar("_Self", bound="Planner")
Budget = ResourceBudget | float | str | None
Criteria = str | Sequence[str] | Mapping[str, float] | None

_COMPARISON = re.compile(r"\s*(.+?)\s*(<=|>=|==|!=|<|>)\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*")
_INSTEAD = {"depends_on": "`after`", "follows": "`after`"}
_MAY_HOLD_A_KEY = ("llm_settings", "model_options")
_Share = Annotated[float, config_types.Number, Field(gt=0, le=1)]
_Positive = Annotated[float, config_types.Number, Field(gt=0, le=1e9)]
_Name = Annotated[str, Field(min_length=1, max_length=100)]
_Whole = Annotated[int, config_types.Number, Field(ge=1)]


class ExplorationStrategy(str, Enum):
    DIVERSE_SAMPLING = "diverse_sampling"
    """The best of each size and structure: `map_elites`."""
    ISLANDS = "islands"
    RANDOM_SEARCH = "random_search"


class OptimizationStrategy(str, Enum):
    FOCUSED_SEARCH = "focused_search"
    """Mostly the best few: `tournament`."""
    HILL_CLIMBING = "hill_climbing"
    HYPERBAND = "hyperband"
    """A line of descent for each of the best programs, of which the best third go on each time."""


_SAMPLING = {
    "diverse_sampling": "map_elites",
    "random_search": "random",
    "focused_search": "tournament",
    "hill_climbing": "best",
    "hyperband": "weighted",
}


class Planner:
    """Each method returns the planner. Further keywords are settings for its stages.

    A pattern also takes `name`, `after`, `max_generations` and `llm_settings`, as `add_stage` does.
    """

    def __init__(self) -> None:
        self._patterns: list[Pattern] = []
        self._written: list[Stage] = []
        self._uses: Counter[str] = Counter()
        self._settings: dict[str, Any] = {}
        self._review_frequency: int | None = None

    def add_stage(
        self: _Self,
        name: str,
        max_generations: int | None = None,
        llm_settings: Mapping[str, Any] | None = None,
        *,
        budget: Budget = None,
        share: float = 1,
        after: str | Sequence[str] | None = None,
        condition: str | Callable[[Result], bool] | None = None,
        retries: int = 0,
        **settings: Any,
    ) -> _Self:
        """A plain stage. It follows the stages that nothing follows yet, or those in `after`; with `[]`, none.

        `condition` is as in `"fitness < 0.9"`, or a function of the result so far.
        """
        given = {"name": name, "after": after, "max_generations": max_generations, "llm_settings": llm_settings}
        stage = replace(
            _stage(name, budget, {**settings, **given}),
            share=_checked("share", _Positive, share),
            condition=_condition(condition),
            retries=_checked("retries", Annotated[int, config_types.Number, Field(ge=0, le=100)], retries),
        )
        self._written.append(stage)
        self._patterns.append(lambda _, stages: [*stages, placed(stage, stages)])
        return self

    def explore_phase(
        self: _Self, budget: Budget = None, strategy: Any = ExplorationStrategy.DIVERSE_SAMPLING, **settings: Any
    ) -> _Self:
        """A diverse search."""
        return self._phase(_stage("explore", budget, {**settings, "strategy": strategy}), strategy)

    def optimize_phase(
        self: _Self,
        budget: Budget = None,
        strategy: Any = OptimizationStrategy.FOCUSED_SEARCH,
        prune_threshold: float = 0.2,
        **settings: Any,
    ) -> _Self:
        """Refines the best programs so far: the share `prune_threshold` of them, and at most 20."""
        if isinstance(budget, float) and 0 < budget < 1:  # No budget is a fraction.
            return self.optimize_phase(None, strategy, budget, **settings)
        keep = _checked("prune_threshold", _Share, prune_threshold)
        stage = _stage("optimize", budget, {**settings, "strategy": strategy})
        return self._phase(replace(stage, keep=keep if keep < 1 else 1000), strategy)

    def exploration_to_optimization(
        self: _Self,
        exploration_budget: float = 0.3,
        transition_criteria: Criteria = "performance_plateau",
        optimization_strategy: Any = OptimizationStrategy.FOCUSED_SEARCH,
        *,
        budget: Budget = None,
        **settings: Any,
    ) -> _Self:
        """Explores with that share of the budget, or until a plateau, and refines with all that is left."""
        share = _checked(
            "exploration_budget", Annotated[float, config_types.Number, Field(gt=0, lt=1)], exploration_budget
        )
        criteria = _criteria("transition_criteria", transition_criteria, ["performance_plateau"])
        plateau = int(criteria["performance_plateau"] or 0) if criteria else None
        first = _stage("explore", budget, {**settings, "strategy": "diverse_sampling"})
        second = _stage("optimize", budget, {**settings, "strategy": optimization_strategy})
        own = settings.get("name")
        name = self._unique(f"{own}, optimize" if own else "optimize")

        def both(base: Stage, _: Ground) -> list[Stage]:
            later = replace(second, name=name, after=(base.name,), pool=base.pool, share=1 - share, keep=0.2)
            later = replace(later, group=base.group if own else name)
            return [replace(base, share=share, plateau=plateau), *_refined(later, optimization_strategy)]

        return self._add(first, both)

    def hyperband_search(
        self: _Self,
        initial_budget: ResourceBudget | int = 3,
        max_budget: ResourceBudget | int = 27,
        eta: float = 3,
        phases: Sequence[str] = (),
        **settings: Any,
    ) -> _Self:
        """Brackets of successive halving. The budgets are those of one line of descent; `phases` names the rungs."""
        unroll = partial(
            patterns.hyperband,
            least=amounts_of(initial_budget),
            most=amounts_of(max_budget),
            eta=_checked("eta", Annotated[float, config_types.Number, Field(ge=1.5, le=100)], eta),
            phases=_checked("phases", config_types.Names, phases or []),
        )
        stage = _stage("hyperband", settings.pop("budget", None), settings)
        if stage.budget:
            raise InvalidConfigError(
                f'The stage "{stage.name}" takes no budget for the whole. Use `initial_budget` and `max_budget`.'
            )
        return self._add(stage, lambda base, _: unroll(base))

    hyperband_phases = hyperband_search

    def pareto_optimization(
        self: _Self,
        objectives: Mapping[str, str] | Sequence[str],
        budget_allocation: str | Mapping[str, float] = "equal",
        *,
        budget: Budget = None,
        **settings: Any,
    ) -> _Self:
        """Keeps the front of the whole plan. `budget_allocation` is `equal`, `adaptive`, or a weight for each."""
        self._settings["objectives"] = aims = _checked(
            "objectives", Annotated[config_types.Objectives, Field(min_length=1)], objectives
        )
        stage = _stage("pareto", budget, settings)
        if budget_allocation in ("equal", "uniform"):
            return self._add(stage, lambda base, _: [base])
        if budget_allocation != "adaptive" and not (
            isinstance(budget_allocation, Mapping) and budget_allocation.keys() == aims.keys()
        ):
            raise InvalidConfigError(
                '`budget_allocation` should be "equal", "adaptive", or a weight for each objective.'
            )
        weights = (
            None
            if budget_allocation == "adaptive"
            else _checked("budget_allocation", dict[str, _Positive], budget_allocation)
        )
        return self._add(stage, lambda base, _: patterns.by_objective(base, aims, weights))

    multi_objective_search = pareto_optimization

    def co_evolve(
        self: _Self,
        components: Sequence[str] = (),
        interaction_frequency: int = 10,
        *,
        budget: Budget = None,
        **settings: Any,
    ) -> _Self:
        """A population for each target. After every `interaction_frequency` candidates each gets the others' best."""
        names = _checked("components", config_types.Names, components or [])
        frequency = _checked("interaction_frequency", _Whole, interaction_frequency)
        return self._add(
            _stage("co-evolve", budget, settings),
            lambda base, ground: patterns.in_parallel(base, ground, names, frequency),
        )

    def iterate_cycle(
        self: _Self,
        components: Sequence[str] = (),
        max_cycles: int = 3,
        convergence_criteria: Criteria = "performance_plateau",
    ) -> _Self:
        """Repeats the stages so far, on each named target in turn."""
        names, count = (
            _checked("components", config_types.Names, components or []),
            _checked("max_cycles", _Whole, max_cycles),
        )
        criteria = _criteria(
            "convergence_criteria", convergence_criteria, ["performance_plateau", "diversity_threshold"]
        )
        self._patterns.append(
            lambda ground, stages: patterns.cycles(stages or [Stage(name="search")], ground, names, count, criteria)
        )
        return self

    def with_human_guidance(self: _Self, review_frequency: int = 10) -> _Self:
        """The plan pauses for a review after every so many candidates."""
        self._review_frequency = _checked("review_frequency", _Whole, review_frequency)
        return self

    def _plan(self) -> Plan:
        return Plan(
            patterns=tuple(self._patterns), written=tuple(self._written), review_frequency=self._review_frequency
        )

    def _phase(self: _Self, stage: Stage, strategy: Any) -> _Self:
        return self._add(stage, lambda base, _: _refined(base, strategy))

    def _unique(self, name: str) -> str:
        """A pattern that is used again gets a number after its name."""
        self._uses[name] += 1
        return name + f" ({self._uses[name]})" * (self._uses[name] > 1)

    def _add(self: _Self, stage: Stage, unroll: Callable[[Stage, Ground], list[Stage]]) -> _Self:
        name = self._unique(stage.name)
        base = replace(stage, name=name, group=name, pool=stage.pool and name)
        self._written.append(base)
        self._patterns.append(lambda ground, stages: stages + unroll(placed(base, stages), ground))
        return self


def _refined(stage: Stage, strategy: Any) -> list[Stage]:
    return patterns.halving(stage) if _word(strategy) == "hyperband" else [stage]


def _is_like_a_setting(name: str) -> bool:
    """A misspelt one is then refused by name, and not sent to the model as an option."""
    return bool(setting_named(name) or difflib.get_close_matches(name, ("model", "temperature", "api_base"), 1, 0.85))


def _word(strategy: Any) -> Any:
    value = strategy.value if isinstance(strategy, Enum) else strategy
    return value.strip().lower() if isinstance(value, str) and ":" not in value else value


def _with_llm_settings(settings: dict[str, Any], given: Any) -> dict[str, Any]:
    """Those that are no settings are options for the model."""
    asked = _checked("llm_settings", dict[str, Any], given or {})
    options = {key: value for key, value in asked.items() if not _is_like_a_setting(key)}
    settings = {**{key: asked[key] for key in asked.keys() - options.keys()}, **settings}
    if options:
        settings["model_options"] = {
            **_checked("model_options", config_types.Options, settings.get("model_options", {})),
            **options,
        }
    return settings


def _stage(usual_name: str, budget: Budget, keywords: Mapping[str, Any]) -> Stage:
    """Budgets among the `keywords` join its own."""
    settings = dict(keywords)
    name, after = _checked("name", _Name, settings.pop("name", usual_name)), settings.pop("after", None)
    follows = (
        None if after is None else tuple([after] if isinstance(after, str) else _checked("after", list[str], after))
    )
    generations, llm_settings = settings.pop("max_generations", None), settings.pop("llm_settings", None)
    settings = _with_llm_settings(settings, llm_settings) | ({} if generations is None else {"iterations": generations})
    own = {key: value for key, value in settings.items() if setting_named(key) in BUDGETS}
    for wrong in settings.keys() & _INSTEAD.keys():
        raise InvalidConfigError(f'The stage "{name}" takes no `{wrong}`. Use {_INSTEAD[wrong]}.')
    if budget is not None and (twice := amounts_of(budget).keys() & set(map(setting_named, own))):
        raise InvalidConfigError(f'The stage "{name}" has `{min(twice)}` twice, once in its `budget`. Keep one.')
    amounts = {**({} if budget is None else amounts_of(budget)), **checked_amounts(own, f'The stage "{name}"')}
    rest = {key: value for key, value in settings.items() if key not in own}
    if isinstance(strategy := _word(rest.get("strategy")), str):
        rest["strategy"] = _SAMPLING.get(strategy, strategy)
        is_known = strategy in (*_SAMPLING, *config_types.STRATEGIES) or plugins.named("strategy", strategy)
        if not is_known and (close := difflib.get_close_matches(strategy, _SAMPLING, 1)):
            raise InvalidConfigError(f'There is no strategy "{strategy}". Did you mean "{close[0]}"?')
    return Stage(name=name, follows=follows, settings=rest, pool=name * bool(amounts), budget=amounts)


def _checked(name: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "used" if name in _MAY_HOLD_A_KEY else f"{value!r:.80}"
        raise InvalidConfigError(f"`{name}` cannot be {shown}: {why}.") from None


def _criteria(name: str, given: Criteria, known: Sequence[str]) -> dict[str, float | None]:
    if isinstance(given, Mapping):
        criteria = _checked(name, dict[str, _Positive], given)
    else:
        criteria = dict.fromkeys(_checked(name, config_types.Names, given or []))
    for unknown in criteria.keys() - set(known):
        raise InvalidConfigError(f"`{name}` cannot hold {unknown!r:.80}. It takes {' and '.join(known)}.")
    for key, kind in {"performance_plateau": _Whole, "diversity_threshold": _Share}.items():
        _checked(key, kind, criteria.get(key) or 1)
    return dict(criteria)


def _condition(given: str | Callable[[Result], bool] | None) -> Callable[[Past], bool] | None:
    if given is None or callable(given):
        return given and (lambda past: bool(given(past.so_far())))
    found = _COMPARISON.fullmatch(given[:300]) if isinstance(given, str) else None
    if not found:
        raise InvalidConfigError(
            f'`condition` cannot be {given!r:.80}. Compare a metric with a number: "fitness < 0.9".'
        )
    return MetricCondition(found[1], found[2], _checked("condition", float, found[3]))


_KEYS = ("description", "variables", "settings", "stages")
_PATTERNS = [name for name in vars(Planner) if not name.startswith("_")]


def read_plan(file: Path, variables: Sequence[str] = ()) -> Plan:
    """Each of `variables` is `name=value`."""
    table, planner = read_toml(file, variables), Planner()
    for unknown in sorted(table.keys() - set(_KEYS)):
        raise InvalidConfigError(f"{file.name}: unknown key `{unknown:.100}`. A plan has {', '.join(_KEYS)}.")
    stages, settings = table.get("stages"), table.get("settings", {})
    if not stages or not isinstance(stages, list) or not all(isinstance(each, dict) for each in (*stages, settings)):
        raise InvalidConfigError(f"{file.name} should have a [[stages]] table for each stage, and may have [settings].")
    for number, keywords in enumerate(stages, 1):
        try:
            _call(planner, keywords.pop("pattern", "add_stage"), keywords)
        except InvalidConfigError as error:
            raise InvalidConfigError(f"{file.name}, stage {number}: {error}") from None
    layer = Layer(file.name, file.parent, {**settings, **planner._settings})
    return replace(planner._plan(), settings=(layer,), files=frozenset({file}))


def _call(planner: Planner, pattern: Any, keywords: dict[str, Any]) -> None:
    if pattern not in _PATTERNS:
        close = difflib.get_close_matches(str(pattern)[:100], _PATTERNS, 1)
        hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(_PATTERNS)}."
        raise InvalidConfigError(f"there is no pattern {pattern!r:.100}. {hint}")
    method = getattr(planner, pattern)
    try:
        method(**keywords)
    except TypeError as error:
        raise InvalidConfigError(f"{str(error).removeprefix('Planner.')}.") from None
