"""What a stage may spend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, Saved
from evolve.errors import InvalidConfigError

Amounts = Mapping[str, float]
"""By the name of the setting that limits each."""
BUDGETS = ("iterations", "max_time", "max_total_tokens", "max_cost", "max_evaluations")
_WHOLE = ("iterations", "max_total_tokens", "max_evaluations")


@dataclass(frozen=True)
class ResourceBudget:
    """`iterations`, `max_time`, `max_total_tokens` and `max_cost`, for one phase. The first that is reached ends it."""

    generations: int | None = None
    time: float | str | timedelta | None = None
    """Seconds, or as in `30min` and `1hr`."""
    tokens: int | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        amounts_of(self)


def amounts_of(budget: Any) -> dict[str, float]:
    """From a `ResourceBudget`, its fields as a mapping, a number of generations, or a time as text."""
    if isinstance(budget, str | timedelta):
        budget = ResourceBudget(time=budget)
    if isinstance(budget, Mapping):
        for unknown in budget.keys() - ResourceBudget.__dataclass_fields__.keys():
            raise InvalidConfigError(f"A budget has `generations`, `time`, `tokens` and `cost`, but no `{unknown}`.")
        budget = ResourceBudget(**budget)
    values = vars(budget).values() if isinstance(budget, ResourceBudget) else [budget]
    return checked_amounts(dict(zip(BUDGETS, values, strict=False)), "A budget")


def checked_amounts(given: Mapping[str, Any], origin: str) -> dict[str, float]:
    return amounts_in(EvolveConfig(Saved((), {}), [Layer(origin, Path(), given)]))


def amounts_in(config: EvolveConfig) -> dict[str, float]:
    found = {key: getattr(config, key) for key in BUDGETS if key in config.model_fields_set}
    return {key: amount for key, amount in found.items() if amount is not None}


def total(parts: Iterable[Amounts]) -> dict[str, float]:
    summed = dict.fromkeys(BUDGETS, 0.0)
    for part in parts:
        for key, amount in part.items():
            summed[key] += amount
    return summed


def left_of(budget: Amounts, used: Amounts) -> dict[str, float]:
    left = {key: max(0, amount - used.get(key, 0)) for key, amount in budget.items()}
    return {key: round(amount) if key in _WHOLE else amount for key, amount in left.items()}


def least(*budgets: Amounts) -> dict[str, float]:
    return {key: min(each[key] for each in budgets if key in each) for budget in budgets for key in budget}


def exhausted(left: Amounts) -> str | None:
    return next((key for key, amount in left.items() if amount <= 1e-9), None)
