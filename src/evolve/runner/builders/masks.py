"""Which values are kept out of prompts and of what is stored."""

from collections.abc import Iterator, Mapping, Sequence

from evolve.config import EvolveConfig
from evolve.masking import SHORTEST_KEY, Mask, looks_random, names_a_credential, password_in
from evolve.proposers.llm.endpoint import keys_in
from evolve.source.credentials import Credentials

_SHORTEST_PASSED = 8


def own_keys(config: EvolveConfig) -> list[str]:
    """The keys of Evolve's own, with the credentials in its options, headers and addresses."""
    options = [config.model_options, config.executor_config, *(entry.model_options for entry in config.models)]
    options.append(getattr(config.model, "kwargs", {}))
    addresses = filter(None, (config.otlp_endpoint, config.ray_address))
    return [*keys_in(config), *_credentials_in(options), *(key for each in addresses for key in password_in(each))]


def is_headers(option: str) -> bool:
    return "header" in option.lower()


def keys_mask(config: EvolveConfig) -> Mask:
    """For a prompt: the keys, and whatever looks like a credential."""
    return Mask(own_keys(config), shortest=SHORTEST_KEY, then=Credentials().mask)


def drafts_mask(config: EvolveConfig) -> Mask:
    """For drafting code that a user keeps, in which a short passed value is more likely chance."""
    return secrets_mask(config, shortest=SHORTEST_KEY)


def prompts_mask(secrets: Mask, credentials: Credentials) -> Mask:
    """The secrets, and whatever looks like a credential."""
    return Mask(secrets.values, then=credentials.mask)


def secrets_mask(
    config: EvolveConfig, also: Sequence[str] = (), *, code: str = "", shortest: int = _SHORTEST_PASSED
) -> Mask:
    """The keys, those in `also`, and the values of `pass_env` that have at least `shortest` characters.

    A passed value that `code` holds stays, since a model must see its targets as they are.
    """
    keys = [key for key in (*own_keys(config), *also) if len(key) >= SHORTEST_KEY]
    passed = (config.saved.variables.get(name, "") for name in config.pass_env)
    return Mask([*keys, *(value for value in passed if value not in code)], shortest=shortest)


def _credentials_in(value: object, name: str = "", *, in_headers: bool = False) -> Iterator[str]:
    """Other headers stay, since `application/json` must not be masked in the project's files."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _credentials_in(item, str(key), in_headers=in_headers or is_headers(str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _credentials_in(item, name, in_headers=in_headers)
    elif isinstance(value, str):
        yield from password_in(value)
        is_named = names_a_credential(name) and not value.startswith(("<", "["))  # As `eos_token` is not.
        yield from (word.rstrip(";") for word in value.split() if is_named or (in_headers and looks_random(word)))
