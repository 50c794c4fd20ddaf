"""The settings and flags of a run as its start event records them, with no secret among them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evolve.config import SECRETS, EvolveConfig, setting_named
from evolve.layers import Layer
from evolve.masking import Mask, without_password
from evolve.program import ASKS_THE_MODEL
from evolve.records import plain
from evolve.workflows.masks import is_headers

_MAY_HOLD_CREDENTIALS = ("executor_config", "mcp_servers")
_MAY_HOLD_HEADERS = ("model_options", "models")
_ADDRESS = re.compile(r"\b\w+://\S+")
_PLAIN = (str, int, float, list, tuple, Path, type(None))


def recorded_settings(config: EvolveConfig, proposer: str, models: Sequence[str], mask: Mask) -> dict[str, Any]:
    settings = {key: value for key, value in config if key not in SECRETS}
    settings["models"] = list(models)
    settings["model"] = ", ".join(models) if proposer in ASKS_THE_MODEL else None
    settings["model_options"] = _without_headers(config.model_options)
    for key in _MAY_HOLD_CREDENTIALS:
        settings[key] = sorted(settings[key])
    for key in ("strategy", "executor"):
        settings[key] = settings[key] if isinstance(settings[key], str) else type(settings[key]).__name__
    return {key: _masked(plain(value), mask) for key, value in settings.items()}


def recorded_flags(layers: Sequence[Layer], proposer: str, mask: Mask) -> dict[str, Any]:
    """The flags that a resumed run is given again: all that are plain data and no secret."""
    flags = _plain_flags(layers)
    if len(flags.keys() & {"proposer", "team", "agent"}) > 1:  # In one layer, their order no longer shows.
        flags["proposer"] = proposer
    flags |= {key: _without_headers(flags[key]) for key in _MAY_HOLD_HEADERS if key in flags}
    return {key: value for key, value in flags.items() if _masked(value, mask) == value}


def secret_flags(layers: Sequence[Layer], mask: Mask) -> list[str]:
    """The flags that are recorded only in part, or not at all, for what they hold."""
    flags = _plain_flags(layers)
    recorded = recorded_flags(layers, "", mask)
    return [key for key, value in flags.items() if key != "proposer" and recorded.get(key) != value]


def _plain_flags(layers: Sequence[Layer]) -> dict[str, Any]:
    flags = {setting_named(key) or key: value for layer in layers for key, value in layer.values.items()}
    private = (*SECRETS, "database", *_MAY_HOLD_CREDENTIALS)
    kept = {key: plain(value) for key, value in flags.items() if key not in private and _is_plain(value)}
    return kept | {key: _parsed(kept[key]) for key in _MAY_HOLD_HEADERS if key in kept}


def _parsed(value: Any) -> Any:
    """A flag gives an object as JSON, and several as a list of such texts."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and "model_options" in value:
        return value | {"model_options": _parsed(value["model_options"])}
    return [_parsed(item) for item in value] if isinstance(value, list) else value


def _without_headers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_headers(item) for key, item in value.items() if not is_headers(str(key))}
    return [_without_headers(item) for item in value] if isinstance(value, list) else value


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value.values())) if isinstance(value, dict) else isinstance(value, _PLAIN)


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(_ADDRESS.sub(lambda found: without_password(found[0]), value)) if isinstance(value, str) else value
