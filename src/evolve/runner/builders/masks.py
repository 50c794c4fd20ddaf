"""Keeps secrets out of prompts, and out of the settings and flags that are stored with a run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evolve.config import SECRETS, EvolveConfig, find_setting
from evolve.config_sources import Layer
from evolve.masking import SHORTEST_KEY, Mask, find_passwords, looks_random, names_a_credential, without_password
from evolve.program import ASKS_THE_MODEL, OptimizeRequest
from evolve.proposers.llm.endpoint import collect_keys
from evolve.runner.builders.limits import choose_strategy
from evolve.serialization import to_plain
from evolve.source.credentials import Credentials

_SHORTEST_PASSED = 8
_MAY_HOLD_CREDENTIALS = ("executor_config", "mcp_servers")
_MAY_HOLD_HEADERS = ("model_options", "models")
_ADDRESS = re.compile(r"\b\w+://\S+")
_PLAIN = (str, int, float, list, tuple, Path, type(None))


def own_keys(config: EvolveConfig) -> list[str]:
    """Return Evolve's own keys, and the credentials in its options, headers and addresses."""
    options = [config.model_options, config.executor_config, *(entry.model_options for entry in config.models)]
    options.append(getattr(config.model, "kwargs", {}))
    addresses = filter(None, (config.otlp_endpoint, config.ray_address))
    return [
        *collect_keys(config),
        *_find_credentials(options),
        *(key for each in addresses for key in find_passwords(each)),
    ]


def _is_headers(option: str) -> bool:
    return "header" in option.lower()


def keys_mask(config: EvolveConfig) -> Mask:
    """Build a prompt's mask that hides Evolve's keys, and whatever looks like a credential."""
    return Mask(own_keys(config), shortest=SHORTEST_KEY, then=Credentials().mask)


def drafts_mask(config: EvolveConfig) -> Mask:
    """Build the mask for scripts that a model drafts, with the shortest length of a key for passed values too.

    The user keeps such a script, and a short value that appears in it is probably there by chance.
    """
    return secrets_mask(config, shortest=SHORTEST_KEY)


def prompts_mask(secrets: Mask, credentials: Credentials) -> Mask:
    """Build a prompt's mask that hides `secrets`, and whatever looks like a credential."""
    return Mask(secrets.values, then=credentials.mask)


def secrets_mask(
    config: EvolveConfig, also: Sequence[str] = (), *, code: str = "", shortest: int = _SHORTEST_PASSED
) -> Mask:
    """Build a mask for the keys, those in `also`, and the `pass_env` values of at least `shortest` characters.

    A passed value that appears in `code` is not hidden, because a model must see its targets as they are.
    """
    keys = [key for key in (*own_keys(config), *also) if len(key) >= SHORTEST_KEY]
    passed = (config.saved.variables.get(name, "") for name in config.pass_env)
    return Mask([*keys, *(value for value in passed if value not in code)], shortest=shortest)


def _find_credentials(value: object, name: str = "", *, in_headers: bool = False) -> Iterator[str]:
    """Yield the credentials in nested options.

    Ordinary header values are left out, because `application/json` must not be masked in the project's files.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_credentials(item, str(key), in_headers=in_headers or _is_headers(str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_credentials(item, name, in_headers=in_headers)
    elif isinstance(value, str):
        yield from find_passwords(value)
        is_named = names_a_credential(name) and not value.startswith(("<", "["))  # `eos_token` is no secret.
        yield from (word.rstrip(";") for word in value.split() if is_named or (in_headers and looks_random(word)))


def select_stored_settings(config: EvolveConfig, proposer: str, models: Sequence[str], mask: Mask) -> dict[str, Any]:
    """Return the settings as plain data to store with a run, without any secret."""
    settings = {key: value for key, value in config if key not in SECRETS}
    settings["strategy"] = choose_strategy(config, proposer)
    settings["models"] = list(models)
    settings["model"] = ", ".join(models) if proposer in ASKS_THE_MODEL else None
    settings["model_options"] = _drop_headers(config.model_options)
    for key in _MAY_HOLD_CREDENTIALS:
        settings[key] = sorted(settings[key])
    for key in ("strategy", "executor"):
        settings[key] = settings[key] if isinstance(settings[key], str) else type(settings[key]).__name__
    return {key: _mask_value(to_plain(value), mask) for key, value in settings.items()}


def select_stored_flags(layers: Sequence[Layer], proposer: str, mask: Mask) -> dict[str, Any]:
    """Return the flags that a resumed run gets again: all that are plain data and hold no secret."""
    flags = _select_plain_flags(layers)
    if len(flags.keys() & {"proposer", "team", "agent"}) > 1:  # In one layer, their order no longer shows.
        flags["proposer"] = proposer
    flags |= {key: _drop_headers(flags[key]) for key in _MAY_HOLD_HEADERS if key in flags}
    return {key: value for key, value in flags.items() if _mask_value(value, mask) == value}


def mask_workload(request: OptimizeRequest, mask: Mask) -> OptimizeRequest:
    """Return an optimize request as it is stored, without any secret in its command."""
    return replace(request, workload=mask(request.workload))


def find_secret_flags(layers: Sequence[Layer], mask: Mask) -> list[str]:
    """Return the flags that are stored only in part, or not at all, because they hold headers or a secret."""
    flags = _select_plain_flags(layers)
    recorded = select_stored_flags(layers, "", mask)
    return [key for key, value in flags.items() if key != "proposer" and recorded.get(key) != value]


def _select_plain_flags(layers: Sequence[Layer]) -> dict[str, Any]:
    """Merge the layers' flags, and keep those that are plain data and not private by their name."""
    flags = {find_setting(key) or key: value for layer in layers for key, value in layer.values.items()}
    private = (*SECRETS, "database", *_MAY_HOLD_CREDENTIALS)
    kept = {key: to_plain(value) for key, value in flags.items() if key not in private and _is_plain(value)}
    return kept | {key: _parse_json(kept[key]) for key in _MAY_HOLD_HEADERS if key in kept}


def _parse_json(value: Any) -> Any:
    """Parse the JSON in a flag's value. A flag gives an object as JSON, and several as a list of such texts."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and "model_options" in value:
        return value | {"model_options": _parse_json(value["model_options"])}
    return [_parse_json(item) for item in value] if isinstance(value, list) else value


def _drop_headers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_headers(item) for key, item in value.items() if not _is_headers(str(key))}
    return [_drop_headers(item) for item in value] if isinstance(value, list) else value


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value.values())) if isinstance(value, dict) else isinstance(value, _PLAIN)


def _mask_value(value: Any, mask: Mask) -> Any:
    """Hide secrets, and the passwords of addresses, in every string of a nested value."""
    if isinstance(value, dict):
        return {key: _mask_value(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_value(item, mask) for item in value]
    return mask(_ADDRESS.sub(lambda found: without_password(found[0]), value)) if isinstance(value, str) else value
