"""Lets an engine take up a key that was corrected after it started."""

from collections.abc import Mapping

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer, SavedSettings
from evolve.proposers.llm.providers import CLOUD_SECRETS


def with_keys_from(fresh: SavedSettings, config: EvolveConfig) -> SavedSettings:
    """Return the saved settings of `config`, with the models' keys as `fresh` has them.

    Every other setting and variable stays as it was, since those limit what a task may do and say where keys are sent.
    """
    saved = config.saved
    named = {*CLOUD_SECRETS, "AWS_ACCESS_KEY_ID", *config.agent_env, *(entry.api_key_env for entry in config.models)}

    def is_key(variable: str) -> bool:
        return variable in named or variable.upper().endswith("_API_KEY")

    def merge(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in old.items() if not is_key(name)}
        return kept | {name: value for name, value in new.items() if is_key(name)}

    return SavedSettings(
        (*(layer.without(_names_the_key) for layer in saved.layers), *map(_keep_only_the_key, fresh.layers)),
        merge(saved.variables, fresh.variables),
        merge(saved.dotenv, fresh.dotenv),
    )


def _names_the_key(written: str) -> bool:
    return find_setting(written) == "api_key"


def _keep_only_the_key(layer: Layer) -> Layer:
    return layer.without(lambda written: not _names_the_key(written))
