"""Chooses the defaults that depend on the proposer: the limits, the strategy, and how much work runs at once."""

from typing import Any

from evolve.config import EvolveConfig
from evolve.events import Limits
from evolve.program import PAID

BUILTIN_SECONDS = 30
CONCURRENCY = 4
_GENERATIONS = 3


def limits_for(config: EvolveConfig, proposer: str) -> Limits:
    """Return the limits that end a run.

    The default of `iterations` is dropped only if there is another budget that this proposer is sure to use up.
    """
    budgets = [config.max_evaluations, config.max_time]
    budgets += [config.max_cost, config.max_total_tokens] if proposer in PAID or config.judge else []
    is_set, is_bounded = "iterations" in config.model_fields_set, any(budgets)
    return Limits(
        iterations=config.iterations if is_set or not (is_bounded or proposer == "builtin") else None,
        cost=config.max_cost,
        tokens=config.max_total_tokens,
        evaluations=config.max_evaluations,
        seconds=config.max_time,
        search_seconds=BUILTIN_SECONDS if proposer == "builtin" and not is_set and not is_bounded else None,
        target_score=config.target_score,
        patience=config.patience,
    )


def choose_strategy(config: EvolveConfig, proposer: str) -> Any:
    """Return the `strategy` setting, with a strategy's name in place of `auto`."""
    if config.strategy != "auto":
        return config.strategy
    return "leader" if proposer in PAID and not config.strategy_config else "weighted"


def choose_concurrency(config: EvolveConfig, limits: Limits, proposer: str, workers: int) -> tuple[int, int]:
    """Return how many model requests, and how many steps, may be in progress at once.

    There are a few more steps than requests, so that neither the model nor the workers wait.
    """
    if proposer == "builtin":
        is_serial = workers == 1 or config.concurrency == 1
        return config.concurrency or CONCURRENCY, 1 if is_serial else workers + 1 + workers // 8
    counts = [count for count in (limits.iterations, limits.evaluations) if count is not None]
    generation = min(counts, default=1_000_000) // _GENERATIONS
    concurrency = config.concurrency or max(1, min(CONCURRENCY, generation))
    return concurrency, 1 if concurrency == 1 else min(concurrency + workers, max(concurrency, generation))
