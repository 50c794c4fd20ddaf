"""What a submitted task may choose. Its sandbox, keys, endpoints, plugins, paths and spending are the operator's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evolve import config_types, plugins
from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer, SavedSettings
from evolve.errors import InvalidConfigError, RunOwnedError
from evolve.events import Limits
from evolve.program import PAID, OptimizeRequest
from evolve.proposers.llm.endpoint import has_model
from evolve.runner.builders.limits import CONCURRENCY
from evolve.scorers import blueprints

FREE = (
    *("goal", "targets", "primary_metric", "direction", "objectives", "strategy_config", "seed", "checks"),
    *("holdout_paths", "context_files", "hide", "steps", "instructions", "target_score", "patience", "min_gain"),
)
CAPPED = (
    *("iterations", "max_cost", "max_total_tokens", "max_evaluations", "max_time"),
    *("timeout", "memory_mb", "concurrency", "workers"),
)
MOST_PROPOSALS, MOST_SECONDS = 100, 3600
"""For a task whose operator has set no budget that its proposer is sure to use up."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    """Whoever started the engine. Their settings limit what each task may do."""

    saved: SavedSettings
    folder: Path
    """Where plugins are looked for, which must never be among a task's files."""
    keeps_runs: bool = True

    def settings_for(self, asked: Sequence[Layer]) -> EvolveConfig:
        """Return the operator's settings, with as much of the task's as is allowed. Each refusal becomes a warning."""
        own = EvolveConfig(self.saved)
        allowed = []
        warnings = []
        for layer in asked:
            refused = [written for written, value in layer.values.items() if not may_ask(written, value, own)]
            warnings += [f"{layer.origin}: `{key}` is the operator's to set, and was ignored." for key in refused]
            allowed.append(layer.without(refused.__contains__))
        wanted = EvolveConfig(self.saved, allowed)
        ceilings: dict[str, Any] = {}
        if wanted.checks != own.checks:
            ceilings["checks"] = list(dict.fromkeys([*own.checks, *wanted.checks]))
        if own.holdout_paths and wanted.holdout_paths != own.holdout_paths:
            ceilings["holdout_paths"] = [
                *_resolve_paths(own, "holdout_paths"),
                *_resolve_paths(wanted, "holdout_paths"),
            ]
        for key in CAPPED:
            ceiling, value = _ceiling_of(own, key), getattr(wanted, key)
            is_lifted = value is None and (key != "concurrency" or own.concurrency is not None)
            if ceiling is not None and (is_lifted or (value or 0) > ceiling):
                ceilings[key] = ceiling
                warnings.append(f"`{key}` is held to the operator's {ceiling:,g}.")
        config = EvolveConfig(self.saved, [*allowed, Layer("the operator's settings", self.folder, ceilings)])
        config.warnings.extend(warnings)
        return config

    def bound_limits(self, limits: Limits, proposer: str) -> Limits:
        """Return limits that are sure to end the run, even if the operator has set no budget that would."""
        own = EvolveConfig(self.saved)
        if "iterations" in own.model_fields_set or own.max_evaluations or own.max_time:
            return limits
        if proposer == "builtin":
            return replace(limits, seconds=min(limits.seconds or MOST_SECONDS, MOST_SECONDS))
        if proposer in PAID and (own.max_cost or own.max_total_tokens):
            return limits
        asked = MOST_PROPOSALS if limits.iterations is None else limits.iterations
        return replace(limits, iterations=min(asked, MOST_PROPOSALS))


def make_optimize_request(blueprint: str, settings: dict[str, Any], folder: Path | None = None) -> OptimizeRequest:
    """Make the optimize request for code that has no scorer. `targets` is removed from `settings`.

    Without `folder`, the blueprint must be given by name and not as a file.
    """
    file = blueprints.REGISTRY.find(blueprint, folder)
    try:
        named = TypeAdapter(config_types.Names).validate_python(settings.pop("targets", None) or [])
    except ValidationError:
        raise InvalidConfigError('`targets` should be a list, such as ["main.py::rank"].') from None
    return OptimizeRequest(blueprint=blueprints.REGISTRY.name_of(file), targets=tuple(named), drafts=True)


def may_ask(written: str, value: Any, own: EvolveConfig) -> bool:
    """Return whether a task may give this value to a setting.

    An unknown name is allowed here, so that it is refused later with a suggestion.
    """
    key = find_setting(written)
    if key == "strategy":
        return isinstance(value, str) and not (
            plugins.is_reference(value) or plugins.find_plugin(key, value, config_types.STRATEGIES)
        )
    if key == "proposer":
        if value in PAID and value == own.proposer:
            return True
        return value == "builtin" or (value in ("auto", "model") and own.proposer in ("auto", "model"))
    if key == "tune_constants":
        return value is False or own.tune_constants
    return key is None or key in FREE or key in CAPPED


def is_sandboxed(config: EvolveConfig) -> bool:
    """Return whether the settings run evaluated code in a sandbox."""
    return bool(config.executor != "unsandboxed" and type(config.executor).__name__ != "UnsandboxedExecutor")


def grant_of(own: EvolveConfig) -> dict[str, Any]:
    """Return what an operator allows, as it is stored with a task. It holds no secret."""
    grant = {key: _ceiling_of(own, key) for key in CAPPED if key not in ("concurrency", "workers")}
    return {
        "ceilings": {key: ceiling for key, ceiling in grant.items() if ceiling is not None},
        "network": own.network,
        "pass_env": own.pass_env,
        "read_paths": _resolve_paths(own, "read_paths"),
        "sandboxed": is_sandboxed(own),
        "has_model": has_model(own),
    }


def restrict_to_grant(grant: Mapping[str, Any], own: EvolveConfig) -> dict[str, Any]:
    """Return settings that give a resumed task no more than both its first operator and the present one allow."""
    now = grant_of(own)
    if grant["sandboxed"] and not now["sandboxed"]:
        raise RunOwnedError("The task was accepted to run in a sandbox, and this engine has none.")
    settings = {key: min(ceiling, now["ceilings"].get(key, ceiling)) for key, ceiling in grant["ceilings"].items()}
    settings |= {key: [each for each in now[key] if each in grant[key]] for key in ("pass_env", "read_paths")}
    settings["network"] = grant["network"] and now["network"]
    return settings | ({"proposer": "model"} if grant["has_model"] and own.proposer == "auto" else {})


def _resolve_paths(config: EvolveConfig, key: str) -> list[str]:
    return [str(config.resolve_path(key, written)) for written in getattr(config, key)]


def _ceiling_of(own: EvolveConfig, key: str) -> float | None:
    """Return the highest value that a task may give a setting, or `None` if there is no limit."""
    if key == "iterations" and key not in own.model_fields_set:
        return None
    ceiling: float | None = getattr(own, key)
    return ceiling or CONCURRENCY if key == "concurrency" else ceiling
