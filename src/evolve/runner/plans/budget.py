"""The budget of a stage, and arithmetic on budgets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, SavedSettings
from evolve.errors import InvalidConfigError

Amounts = Mapping[str, float]
"""Amounts of a budget, each under the name of the setting that limits it."""
BUDGETS = ("iterations", "max_time", "max_total_tokens", "max_cost", "max_evaluations")
_WHOLE = ("iterations", "max_total_tokens", "max_evaluations")


@dataclass(frozen=True)
class ResourceBudget:
    """The limits of one stage of a plan. The first that is reached ends the stage.

    Args:
        generations: The most candidates, as the setting `iterations`.
        time: The longest time, as `max_time`.
        tokens: The most tokens, as `max_total_tokens`.
        cost: The most US dollars, as `max_cost`.

    Raises:
        InvalidConfigError: If a limit is not valid for its setting.
    """

    generations: int | None = None
    time: float | str | timedelta | None = None
    """Seconds, or as in `30min` and `1hr`."""
    tokens: int | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        amounts_of(self)


def amounts_of(budget: Any) -> dict[str, float]:
    """Convert a `ResourceBudget`, a mapping of its fields, a number of generations or a time to amounts."""
    if isinstance(budget, str | timedelta):
        budget = ResourceBudget(time=budget)
    if isinstance(budget, Mapping):
        if unknown := min(budget.keys() - {field.name for field in fields(ResourceBudget)}, key=str, default=None):
            raise InvalidConfigError(f"A budget has `generations`, `time`, `tokens` and `cost`, but no `{unknown}`.")
        budget = ResourceBudget(**budget)
    values = vars(budget).values() if isinstance(budget, ResourceBudget) else [budget]
    return validate_amounts(dict(zip(BUDGETS, values, strict=False)), "A budget")


def validate_amounts(given: Mapping[str, Any], origin: str) -> dict[str, float]:
    """Validate budget settings, and return their amounts. An error names `origin` as their source."""
    return amounts_in(EvolveConfig(SavedSettings((), {}), [Layer(origin, Path(), given)]))


def amounts_in(config: EvolveConfig) -> dict[str, float]:
    """Return the budgets that were set explicitly."""
    found = {key: getattr(config, key) for key in BUDGETS if key in config.model_fields_set}
    return {key: amount for key, amount in found.items() if amount is not None}


def total(parts: Iterable[Amounts]) -> dict[str, float]:
    """Add up amounts. The result has every budget's key."""
    summed = dict.fromkeys(BUDGETS, 0.0)
    for part in parts:
        for key, amount in part.items():
            summed[key] += amount
    return summed


def subtract_used(budget: Amounts, used: Amounts) -> dict[str, float]:
    """Return what is left of each budget, which is never less than 0."""
    left = {key: max(0, amount - used.get(key, 0)) for key, amount in budget.items()}
    return {key: round(amount) if key in _WHOLE else amount for key, amount in left.items()}


def least(*budgets: Amounts) -> dict[str, float]:
    """Return the smallest amount of each budget that any of the arguments has."""
    return {key: min(each[key] for each in budgets if key in each) for budget in budgets for key in budget}


def find_exhausted(left: Amounts) -> str | None:
    """Return the name of a budget that has nothing left, if there is one."""
    return next((key for key, amount in left.items() if amount <= 1e-9), None)
