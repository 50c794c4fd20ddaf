"""Lets an engine take up a key that was corrected after it started."""

from collections.abc import Mapping

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import SavedSettings
from evolve.proposers.llm.providers import CLOUD_SECRETS


def with_keys_from(fresh: SavedSettings, config: EvolveConfig) -> SavedSettings:
    """Return the saved settings of `config`, with the models' keys that `fresh` has in place of its own.

    Every other setting and variable stays as it was, since those limit what a task may do and say where keys are sent.
    """
    saved = config.saved
    named = {*CLOUD_SECRETS, "AWS_ACCESS_KEY_ID", *config.agent_env, *(entry.api_key_env for entry in config.models)}

    def select_keys(variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value
            for name, value in variables.items()
            if value.strip() and (name in named or name.upper().endswith("_API_KEY"))
        }

    keys = (layer.without(lambda written: find_setting(written) != "api_key") for layer in fresh.layers)
    return SavedSettings(
        (*saved.layers, *keys),
        {**saved.variables, **select_keys(fresh.variables)},
        {**saved.dotenv, **select_keys(fresh.dotenv)},
    )
