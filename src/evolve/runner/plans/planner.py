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
from evolve.config import find_setting
from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError
from evolve.result import Result
from evolve.runner.plans import patterns
from evolve.runner.plans.budget import BUDGETS, ResourceBudget, amounts_of, validate_amounts
from evolve.runner.plans.stages import MetricCondition, Pattern, Plan, PlanContext, PlanProgress, Stage, attach_stage
from evolve.toml_files import read_toml

_Self = TypeVar("_Self", bound="Planner")
StageBudget = ResourceBudget | float | str | None
Criteria = str | Sequence[str] | Mapping[str, float] | None

_COMPARISON = re.compile(r"\s*(.+?)\s*(<=|>=|==|!=|<|>)\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*")
_INSTEAD = {"depends_on": "`after`", "follows": "`after`"}
_MAY_HOLD_A_KEY = ("llm_settings", "model_options")
_Share = Annotated[float, config_types.Number, Field(gt=0, le=1)]
_Positive = Annotated[float, config_types.Number, Field(gt=0, le=1e9)]
_Name = Annotated[str, Field(min_length=1, max_length=100)]
_Whole = Annotated[int, config_types.Number, Field(ge=1)]
_SAMPLING = {
    "diverse_sampling": "map_elites",
    "random_search": "random",
    "focused_search": "tournament",
    "hill_climbing": "best",
    "hyperband": "weighted",
}
_KEYS = ("description", "variables", "settings", "stages")


class ExplorationStrategy(str, Enum):
    """How an exploring stage chooses parents."""

    DIVERSE_SAMPLING = "diverse_sampling"
    """The best of each size and structure: `map_elites`."""
    ISLANDS = "islands"
    RANDOM_SEARCH = "random_search"


class OptimizationStrategy(str, Enum):
    """How a refining stage chooses parents."""

    FOCUSED_SEARCH = "focused_search"
    """Mostly the best few: `tournament`."""
    HILL_CLIMBING = "hill_climbing"
    HYPERBAND = "hyperband"
    """A line of descent for each of the best programs, of which the best third go on each time."""


class Planner:
    """Describes a plan. Each method adds to it and returns the planner, so that calls can be chained.

    A method that adds a pattern also takes `name`, `after`, `max_generations` and `llm_settings`, as `add_stage` does.
    A method raises `InvalidConfigError` if an argument is invalid.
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
        budget: StageBudget = None,
        share: float = 1,
        after: str | Sequence[str] | None = None,
        condition: str | Callable[[Result], bool] | None = None,
        retries: int = 0,
        **settings: Any,
    ) -> _Self:
        """Add one plain stage.

        Args:
            name: The stage's name, which must be unique in the plan.
            max_generations: The most candidates that the stage may have.
            llm_settings: Settings for the stage's model. Other keys are sent to the model as options.
            budget: A `ResourceBudget`, a number of candidates, or a time such as `"30min"`.
            share: The stage's weight in the plan's budget, if it has no budget of its own.
            after: The stages that it follows, or `[]` for none. By default, those that nothing follows yet.
            condition: Run the stage only if this holds: a comparison such as `"fitness < 0.9"`, or a function of the
                result so far.
            retries: How many times to try the stage again after an error.
            **settings: Settings for this stage.

        Returns:
            The planner.
        """
        given = {"name": name, "after": after, "max_generations": max_generations, "llm_settings": llm_settings}
        stage = replace(
            _make_stage(name, budget, {**settings, **given}),
            share=_validate("share", _Positive, share),
            condition=_parse_condition(condition),
            retries=_validate("retries", Annotated[int, config_types.Number, Field(ge=0, le=100)], retries),
        )
        self._written.append(stage)
        self._patterns.append(lambda _, stages: [*stages, attach_stage(stage, stages)])
        return self

    def explore_phase(
        self: _Self, budget: StageBudget = None, strategy: Any = ExplorationStrategy.DIVERSE_SAMPLING, **settings: Any
    ) -> _Self:
        """Add a stage that searches widely.

        Args:
            budget: The stage's budget, as for `add_stage`.
            strategy: An `ExplorationStrategy`, or any value of the setting `strategy`.
            **settings: Settings for this stage.

        Returns:
            The planner.
        """
        return self._add_with_strategy(_make_stage("explore", budget, {**settings, "strategy": strategy}), strategy)

    def optimize_phase(
        self: _Self,
        budget: StageBudget = None,
        strategy: Any = OptimizationStrategy.FOCUSED_SEARCH,
        prune_threshold: float = 0.2,
        **settings: Any,
    ) -> _Self:
        """Add a stage that refines the best programs so far.

        Args:
            budget: The stage's budget, as for `add_stage`.
            strategy: An `OptimizationStrategy`, or any value of the setting `strategy`.
            prune_threshold: The share of the programs so far that it starts from. It takes at most 20.
            **settings: Settings for this stage.

        Returns:
            The planner.
        """
        if isinstance(budget, float) and 0 < budget < 1:  # A fraction cannot be a budget, so it is the threshold.
            return self.optimize_phase(None, strategy, budget, **settings)
        keep = _validate("prune_threshold", _Share, prune_threshold)
        stage = _make_stage("optimize", budget, {**settings, "strategy": strategy})
        return self._add_with_strategy(replace(stage, keep=keep if keep < 1 else 1000), strategy)

    def exploration_to_optimization(
        self: _Self,
        exploration_budget: float = 0.3,
        transition_criteria: Criteria = "performance_plateau",
        optimization_strategy: Any = OptimizationStrategy.FOCUSED_SEARCH,
        *,
        budget: StageBudget = None,
        **settings: Any,
    ) -> _Self:
        """Add a stage that explores, and one that refines with all the budget that is left.

        Args:
            exploration_budget: The share of the budget that exploring may use.
            transition_criteria: `"performance_plateau"` ends exploring early when it stops gaining. `None` never does.
            optimization_strategy: The strategy of the second stage.
            budget: The budget of both stages together.
            **settings: Settings for both stages.

        Returns:
            The planner.
        """
        share = _validate(
            "exploration_budget", Annotated[float, config_types.Number, Field(gt=0, lt=1)], exploration_budget
        )
        criteria = _parse_criteria("transition_criteria", transition_criteria, ["performance_plateau"])
        plateau = int(criteria["performance_plateau"] or 0) if criteria else None
        first = _make_stage("explore", budget, {**settings, "strategy": "diverse_sampling"})
        second = _make_stage("optimize", budget, {**settings, "strategy": optimization_strategy})
        own = settings.get("name")
        name = self._make_unique(f"{own}, optimize" if own else "optimize")

        def unroll(base: Stage, _: PlanContext) -> list[Stage]:
            later = replace(second, name=name, after=(base.name,), pool=base.pool, share=1 - share, keep=0.2)
            later = replace(later, group=base.group if own else name)
            return [replace(base, share=share, plateau=plateau), *_unroll_strategy(later, optimization_strategy)]

        return self._add_pattern(first, unroll)

    def hyperband_search(
        self: _Self,
        initial_budget: ResourceBudget | int = 3,
        max_budget: ResourceBudget | int = 27,
        eta: float = 3,
        phases: Sequence[str] = (),
        **settings: Any,
    ) -> _Self:
        """Add the stages of Hyperband: brackets of successive halving.

        Args:
            initial_budget: The budget of one line of descent in the lowest rung.
            max_budget: The most that one line of descent gets in all.
            eta: One line in this many goes on to the next rung.
            phases: Names for the rungs, lowest first.
            **settings: Settings for these stages.

        Returns:
            The planner.
        """
        unroll = partial(
            patterns.unroll_hyperband,
            least=amounts_of(initial_budget),
            most=amounts_of(max_budget),
            eta=_validate("eta", Annotated[float, config_types.Number, Field(ge=1.5, le=100)], eta),
            phases=_validate("phases", config_types.Names, phases or []),
        )
        stage = _make_stage("hyperband", settings.pop("budget", None), settings)
        if stage.budget:
            raise InvalidConfigError(
                f'The stage "{stage.name}" takes no budget for the whole. Use `initial_budget` and `max_budget`.'
            )
        return self._add_pattern(stage, lambda base, _: unroll(base))

    hyperband_phases = hyperband_search

    def pareto_optimization(
        self: _Self,
        objectives: Mapping[str, str] | Sequence[str],
        budget_allocation: str | Mapping[str, float] = "equal",
        *,
        budget: StageBudget = None,
        **settings: Any,
    ) -> _Self:
        """Add a search on several objectives, and keep the Pareto front of the whole plan.

        Args:
            objectives: The metrics, or a mapping from each to its direction.
            budget_allocation: `"equal"`, `"adaptive"`, or a weight for each objective.
            budget: The budget of these stages together.
            **settings: Settings for these stages.

        Returns:
            The planner.
        """
        self._settings["objectives"] = aims = _validate(
            "objectives", Annotated[config_types.Objectives, Field(min_length=1)], objectives
        )
        stage = _make_stage("pareto", budget, settings)
        if budget_allocation in ("equal", "uniform"):
            return self._add_pattern(stage, lambda base, _: [base])
        if budget_allocation != "adaptive" and not (
            isinstance(budget_allocation, Mapping) and budget_allocation.keys() == aims.keys()
        ):
            raise InvalidConfigError(
                '`budget_allocation` should be "equal", "adaptive", or a weight for each objective.'
            )
        weights = (
            None
            if budget_allocation == "adaptive"
            else _validate("budget_allocation", dict[str, _Positive], budget_allocation)
        )
        return self._add_pattern(stage, lambda base, _: patterns.unroll_objectives(base, aims, weights))

    multi_objective_search = pareto_optimization

    def co_evolve(
        self: _Self,
        components: Sequence[str] = (),
        interaction_frequency: int = 10,
        *,
        budget: StageBudget = None,
        **settings: Any,
    ) -> _Self:
        """Add stages that evolve each target in a population of its own.

        Args:
            components: The names of the targets. The default is all of them.
            interaction_frequency: After this many candidates, each population gets the best of the others.
            budget: The budget of these stages together.
            **settings: Settings for these stages.

        Returns:
            The planner.
        """
        names = _validate("components", config_types.Names, components or [])
        frequency = _validate("interaction_frequency", _Whole, interaction_frequency)
        return self._add_pattern(
            _make_stage("co-evolve", budget, settings),
            lambda base, context: patterns.unroll_coevolution(base, context, names, frequency),
        )

    def iterate_cycle(
        self: _Self,
        components: Sequence[str] = (),
        max_cycles: int = 3,
        convergence_criteria: Criteria = "performance_plateau",
    ) -> _Self:
        """Repeat the stages that were added so far.

        Args:
            components: Targets that each cycle works on, one at a time. By default it works on all together.
            max_cycles: The most cycles.
            convergence_criteria: What ends the cycles early: `"performance_plateau"`, `"diversity_threshold"`, a list
                of them, or a mapping from each to its number.

        Returns:
            The planner.
        """
        names = _validate("components", config_types.Names, components or [])
        count = _validate("max_cycles", _Whole, max_cycles)
        criteria = _parse_criteria(
            "convergence_criteria", convergence_criteria, ["performance_plateau", "diversity_threshold"]
        )
        self._patterns.append(
            lambda context, stages: patterns.unroll_cycles(
                stages or [Stage(name="search")], context, names, count, criteria
            )
        )
        return self

    def with_human_guidance(self: _Self, review_frequency: int = 10) -> _Self:
        """Make the plan pause for a person's review at regular points.

        Args:
            review_frequency: The number of candidates between reviews.

        Returns:
            The planner.
        """
        self._review_frequency = _validate("review_frequency", _Whole, review_frequency)
        return self

    def _plan(self) -> Plan:
        """Return the plan as it has been described so far."""
        return Plan(
            patterns=tuple(self._patterns), written=tuple(self._written), review_frequency=self._review_frequency
        )

    def _add_with_strategy(self: _Self, stage: Stage, strategy: Any) -> _Self:
        return self._add_pattern(stage, lambda base, _: _unroll_strategy(base, strategy))

    def _make_unique(self, name: str) -> str:
        """Return a pattern's name, with a number after it if the name has been used before."""
        self._uses[name] += 1
        return f"{name} ({self._uses[name]})" if self._uses[name] > 1 else name

    def _add_pattern(self: _Self, stage: Stage, unroll: Callable[[Stage, PlanContext], list[Stage]]) -> _Self:
        """Add a pattern, which `unroll` expands from `stage` once the script has been read."""
        name = self._make_unique(stage.name)
        base = replace(stage, name=name, group=name, pool=stage.pool and name)
        self._written.append(base)
        self._patterns.append(lambda context, stages: stages + unroll(attach_stage(base, stages), context))
        return self


def _unroll_strategy(stage: Stage, strategy: Any) -> list[Stage]:
    """Return the stages of successive halving for the `hyperband` strategy, and otherwise the stage alone."""
    return patterns.unroll_halving(stage) if _normalize_strategy(strategy) == "hyperband" else [stage]


def _is_like_a_setting(name: str) -> bool:
    """Return whether the name is a setting's, or close to one.

    A misspelt setting is then refused by name, and not sent to the model as an option.
    """
    return bool(find_setting(name) or difflib.get_close_matches(name, ("model", "temperature", "api_base"), 1, 0.85))


def _normalize_strategy(strategy: Any) -> Any:
    """Return a strategy's name in lower case. A class, an instance or a reference is returned as it is."""
    value = strategy.value if isinstance(strategy, Enum) else strategy
    return value.strip().lower() if isinstance(value, str) and ":" not in value else value


def _merge_llm_settings(settings: dict[str, Any], given: Any) -> dict[str, Any]:
    """Add `llm_settings` to the settings. Keys that are not settings become options for the model."""
    asked = _validate("llm_settings", dict[str, Any], given or {})
    options = {key: value for key, value in asked.items() if not _is_like_a_setting(key)}
    settings = {**{key: asked[key] for key in asked.keys() - options.keys()}, **settings}
    if options:
        settings["model_options"] = {
            **_validate("model_options", config_types.Options, settings.get("model_options", {})),
            **options,
        }
    return settings


def _make_stage(usual_name: str, budget: StageBudget, keywords: Mapping[str, Any]) -> Stage:
    """Make a stage from a method's keywords. Budget settings among them are added to `budget`."""
    settings = dict(keywords)
    name, after = _validate("name", _Name, settings.pop("name", usual_name)), settings.pop("after", None)
    follows = (
        None if after is None else tuple([after] if isinstance(after, str) else _validate("after", list[str], after))
    )
    generations, llm_settings = settings.pop("max_generations", None), settings.pop("llm_settings", None)
    settings = _merge_llm_settings(settings, llm_settings) | (
        {} if generations is None else {"iterations": generations}
    )
    own = {key: value for key, value in settings.items() if find_setting(key) in BUDGETS}
    if wrong := min(settings.keys() & _INSTEAD.keys(), default=None):
        raise InvalidConfigError(f'The stage "{name}" takes no `{wrong}`. Use {_INSTEAD[wrong]}.')
    if budget is not None and (twice := amounts_of(budget).keys() & set(map(find_setting, own))):
        raise InvalidConfigError(f'The stage "{name}" has `{min(twice)}` twice, once in its `budget`. Keep one.')
    amounts = {**({} if budget is None else amounts_of(budget)), **validate_amounts(own, f'The stage "{name}"')}
    rest = {key: value for key, value in settings.items() if key not in own}
    if isinstance(strategy := _normalize_strategy(rest.get("strategy")), str):
        rest["strategy"] = _SAMPLING.get(strategy, strategy)
        is_known = strategy in (*_SAMPLING, *config_types.STRATEGIES) or plugins.find_plugin("strategy", strategy)
        if not is_known and (close := difflib.get_close_matches(strategy, _SAMPLING, 1)):
            raise InvalidConfigError(f'There is no strategy "{strategy}". Did you mean "{close[0]}"?')
    return Stage(name=name, follows=follows, settings=rest, pool=name if amounts else "", budget=amounts)


def _validate(name: str, kind: Any, value: Any) -> Any:
    """Return the value as the type `kind`, or raise an `InvalidConfigError` that names the argument."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "used" if name in _MAY_HOLD_A_KEY else f"{value!r:.80}"
        raise InvalidConfigError(f"`{name}` cannot be {shown}: {why}.") from None


def _parse_criteria(name: str, given: Criteria, known: Sequence[str]) -> dict[str, float | None]:
    """Return a mapping from each criterion to its number, or to `None` if it was given without one."""
    if isinstance(given, Mapping):
        criteria = _validate(name, dict[str, _Positive], given)
    else:
        criteria = dict.fromkeys(_validate(name, config_types.Names, given or []))
    if unknown := sorted(criteria.keys() - set(known)):
        raise InvalidConfigError(f"`{name}` cannot hold {unknown[0]!r:.80}. It takes {' and '.join(known)}.")
    for key, kind in {"performance_plateau": _Whole, "diversity_threshold": _Share}.items():
        _validate(key, kind, criteria.get(key) or 1)
    return dict(criteria)


def _parse_condition(given: str | Callable[[Result], bool] | None) -> Callable[[PlanProgress], bool] | None:
    """Turn a comparison, or a function of the result, into a stage's condition."""
    if given is None or callable(given):
        return given and (lambda progress: bool(given(progress.so_far())))
    found = _COMPARISON.fullmatch(given[:300]) if isinstance(given, str) else None
    if not found:
        raise InvalidConfigError(
            f'`condition` cannot be {given!r:.80}. Compare a metric with a number: "fitness < 0.9".'
        )
    return MetricCondition(found[1], found[2], _validate("condition", float, found[3]))


_PATTERNS = [name for name in vars(Planner) if not name.startswith("_")]


def read_plan(file: Path, variables: Sequence[str] = ()) -> Plan:
    """Read a plan from a TOML file. Each of `variables` is `name=value`."""
    table = read_toml(file, variables)
    planner = _FilePlanner()
    if unknown := sorted(table.keys() - set(_KEYS)):
        raise InvalidConfigError(f"{file.name}: unknown key `{unknown[0]:.100}`. A plan has {', '.join(_KEYS)}.")
    stages, settings = table.get("stages"), table.get("settings", {})
    if not stages or not isinstance(stages, list) or not all(isinstance(each, dict) for each in (*stages, settings)):
        raise InvalidConfigError(f"{file.name} should have a [[stages]] table for each stage, and may have [settings].")
    for number, keywords in enumerate(stages, 1):
        try:
            _call_pattern(planner, keywords.pop("pattern", "add_stage"), keywords)
        except InvalidConfigError as error:
            raise InvalidConfigError(f"{file.name}, stage {number}: {error}") from None
    flags = ("--plan", str(file), *(word for each in variables for word in ("--var", each)))
    return replace(planner.to_plan(file, settings), flags=flags)


class _FilePlanner(Planner):
    """The planner that a plan file's tables are applied to."""

    def to_plan(self, file: Path, settings: Mapping[str, Any]) -> Plan:
        """Return the plan, with the file's `[settings]` and those that its patterns imply."""
        layer = Layer(file.name, file.parent, {**settings, **self._settings})
        return replace(self._plan(), settings=(layer,), files=frozenset({file}))


def _call_pattern(planner: Planner, pattern: Any, keywords: dict[str, Any]) -> None:
    """Call the planner's method that a `[[stages]]` table names."""
    if pattern not in _PATTERNS:
        close = difflib.get_close_matches(str(pattern)[:100], _PATTERNS, 1)
        hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(_PATTERNS)}."
        raise InvalidConfigError(f"there is no pattern {pattern!r:.100}. {hint}")
    method = getattr(planner, pattern)
    try:
        method(**keywords)
    except TypeError as error:
        raise InvalidConfigError(f"{str(error).removeprefix('Planner.')}.") from None
