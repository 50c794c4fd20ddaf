"""Works out from the settings which model is meant, where it is, and which key may be sent to it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import SecretStr, TypeAdapter, ValidationError

from evolve import config_types
from evolve.config import EvolveConfig
from evolve.errors import InvalidConfigError, MissingAPIKeyError
from evolve.masking import find_passwords
from evolve.program import PAID
from evolve.proposers.llm.providers import (
    CLOUD_SECRETS,
    PROVIDERS,
    SERVER,
    Provider,
    dspy_provider_of,
    find_provider_by_host,
    split_name,
)

_LOCAL_SERVER = "For a local server, set `api_base`, as in http://localhost:11434/v1."


class Route(NamedTuple):
    """The API that a request goes to, as DSPy names it, and the name that the model has there."""

    provider: str
    model: str


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A model, with the address, key and options that are needed to reach it."""

    model: str
    """The model's name, as the user wrote it."""
    api_base: str | None = field(default=None, repr=False)
    address_origin: str = ""
    """The provider's variable that gave `api_base`, if the setting did not."""
    api_key: str | None = field(default=None, repr=False)
    key_origin: str = "`api_key`"
    temperature: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    timeout: float = 600
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The environment and `.env`, where a cloud's region and sign-in are found."""
    lm: Any = field(default=None, repr=False)
    """The user's own DSPy LM, which then brings its own address, key and options."""

    @cached_property
    def host_provider(self) -> Provider | None:
        """The provider that `api_base` belongs to, if it is a known one."""
        return find_provider_by_host(urlsplit(self.api_base or "").hostname)

    @property
    def is_at_a_provider(self) -> bool:
        """Whether requests go to a known provider, and not to a server of the user's choice."""
        return not self.api_base or self.host_provider is not None

    @cached_property
    def route(self) -> Route:
        """The API that requests go to, and the model's name there.

        The `api_base` setting selects OpenAI's chat dialect. An address from a provider's own variable keeps that
        provider's dialect.
        """
        provider, name = split_name(self.model)
        owner = self.host_provider
        if owner and owner.name == "openrouter":
            return Route(owner.dspy_name, self.model.removeprefix("openrouter/"))
        if self.api_base is None or provider.is_cloud or (self.address_origin and provider.name != "openai"):
            return Route(dspy_provider_of(self.model), name)
        if owner and owner.name in ("openai", "azure") and provider.name == "openai":
            return Route(owner.dspy_name, name)
        has_a_prefix = provider is owner or provider.dspy_name in ("openai", "openrouter", SERVER)
        return Route(SERVER, name if has_a_prefix else self.model)


def find_endpoints(config: EvolveConfig, *, required: bool, or_builtin: bool = True) -> list[Endpoint]:
    """Return where to reach each model of the settings.

    The list is empty if no model is named or `required`, and no key selects one. `or_builtin` says that the built-in
    proposer would do for a user who has no key.
    """
    found = [_find_endpoint(each, required, or_builtin) for each in _split_by_model(config)]
    return [endpoint for endpoint in found if endpoint]


def has_model(config: EvolveConfig) -> bool:
    """Return whether the settings choose a proposer that uses a model, even if its key is missing."""
    try:
        return config.proposer in PAID or (config.proposer == "auto" and bool(find_endpoints(config, required=False)))
    except MissingAPIKeyError:
        return True


def explain_model_setup(config: EvolveConfig) -> str:
    """Return advice for a user who has no model.

    A key that is only in the environment is never used unless the user names a model, so the advice points it out.
    """
    for provider in PROVIDERS.values():
        if provider.host and (name := _find_set_variable(provider.key_variables, config.saved.variables)):
            return f"{name} is set. To use it, add `--model {provider.default_model or provider.name + '/NAME'}`."
    return (
        "To use a model, put OPENROUTER_API_KEY, OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY in .env, "
        "or set `api_base`."
    )


def collect_keys(config: EvolveConfig) -> list[str]:
    """Return every key and password for Evolve's own use that the settings, the environment and `.env` hold."""
    saved = config.saved
    models = [config.model, *(entry.model for entry in config.models)]
    providers = [*PROVIDERS.values(), *(split_name(model)[0] for model in models if isinstance(model, str))]
    names = [*CLOUD_SECRETS, *(name for provider in providers for name in provider.key_variables)]
    names = [name for name in names if name not in config.pass_env]
    names += ["MODAL_TOKEN_SECRET", "CODEX_API_KEY", "CURSOR_API_KEY", *config.agent_env]
    names += [entry.api_key_env or "" for entry in config.models]
    names += [name for server in config.mcp_servers.values() for name in server.variables]
    keys: list[Any] = [place.get(name) for name in names for place in (saved.variables, saved.dotenv)]
    keys += [secret.get_secret_value() for secret in (config.api_key, config.alert_webhook) if secret]
    addresses = [*(entry.api_base for entry in config.models), *(server.url for server in config.mcp_servers.values())]
    addresses += [saved.variables.get(name) for provider in providers for name in provider.address_variables]
    for address in filter(None, (config.database, config.api_base, *addresses)):
        passwords = find_passwords(address)
        if passwords:
            keys += [*passwords, address]  # A short password can be recognised only as part of its address.
    keys += [value for name, value in config.executor_config.items() if name.endswith(("token", "key"))]
    if lm := _find_user_lm(config, "model" in config.model_fields_set):
        keys.append(lm.kwargs.get("api_key"))
    return list(dict.fromkeys(key.strip() for key in keys if isinstance(key, str) and key.strip()))


def _split_by_model(config: EvolveConfig) -> Iterator[EvolveConfig]:
    """Yield a copy of the settings for each entry of `models`.

    An entry gets the shared `api_key` only if it has the address or provider that the key is meant for.
    """
    if not config.models:
        yield config
    providers = {split_name(entry.model)[0].name for entry in config.models}
    key_provider = split_name(str(getattr(config.model, "model", config.model)))[0].name
    if len(providers) == 1 and "model" not in config.model_fields_set:
        key_provider = providers.pop()
    for entry in config.models:
        own = entry.model_dump(exclude_unset=True, exclude={"api_key_env"})
        own["model_options"] = {**config.model_options, **entry.model_options}
        own["api_base"] = entry.api_base if "api_base" in entry.model_fields_set else config.api_base
        if entry.api_key_env:
            if not (key := config.saved.variables.get(entry.api_key_env, "").strip()):
                raise MissingAPIKeyError(
                    f"The `api_key_env` of {entry.model} names a variable that is not set.\n"
                    "Give the variable's name there, and its value in the environment or in .env."
                )
            own["api_key"] = SecretStr(key)
        elif own["api_base"] != config.api_base or (
            not config.api_base and split_name(entry.model)[0].name != key_provider
        ):
            own["api_key"] = None
        yield config.model_copy(update={**own, "models": [entry]})


def _find_endpoint(config: EvolveConfig, required: bool, or_builtin: bool) -> Endpoint | None:
    """Return the endpoint of one model, or `None` if no model is set up, named or `required`.

    Raises `MissingAPIKeyError` if a model is needed and has neither a key nor an address.
    """
    named = "model" in config.model_fields_set
    if lm := _find_user_lm(config, named):
        return Endpoint(model=lm.model, lm=lm, timeout=config.request_timeout, api_key=lm.kwargs.get("api_key"))
    model = config.model if named else _choose_default_provider(config).default_model
    provider = split_name(model)[0]
    address, address_origin = (config.api_base, "") if config.api_base else _find_address(provider, config)
    key, key_origin = _find_key(config, provider, address_origin)
    if key or config.api_base or (named and (address or provider.is_cloud)):
        return Endpoint(
            model=model,
            api_base=address,
            address_origin=address_origin,
            api_key=key,
            key_origin=key_origin,
            temperature=config.temperature,
            options=config.model_options,
            timeout=config.request_timeout,
            variables=config.saved.variables,
        )
    if not named and not required:
        return None
    alternative = " `--proposer builtin` needs no model." if or_builtin else ""
    if not named:
        raise MissingAPIKeyError(f"A model is needed, and none is set up.\n{explain_model_setup(config)}{alternative}")
    remedy = f"Set {provider.key_variables[0]} in the environment or in .env.{alternative} {_LOCAL_SERVER}"
    if provider.dspy_name == SERVER:
        remedy = _LOCAL_SERVER
    elif provider.name not in PROVIDERS and _find_address(PROVIDERS["openai"], config)[0]:
        remedy = f"To ask for it at the address in OPENAI_BASE_URL, name it openai/{model}."
    raise MissingAPIKeyError(f"The model {model} has neither a key nor an address.\n{remedy}")


def _choose_default_provider(config: EvolveConfig) -> Provider:
    """Choose the provider when no model is named: by `api_base`, by the form of `api_key`, or by a key in `.env`."""
    choices = [provider for provider in PROVIDERS.values() if provider.default_model]
    if config.api_base:
        found = [each for each in choices if each.host == urlsplit(config.api_base).hostname]
    elif config.api_key:
        found = [each for each in choices if config.api_key.get_secret_value().startswith(each.key_starts)]
    else:
        passed_on = (*config.pass_env, *config.agent_env)  # Those keys are there for the user's code, or for an agent.
        own = {name: value for name, value in config.saved.dotenv.items() if name not in passed_on}
        found = [each for each in choices if _find_set_variable(each.key_variables, own)]
    return (found or choices)[0]


def _find_address(provider: Provider, config: EvolveConfig) -> tuple[str | None, str]:
    """Return the address that one of the provider's own variables gives, and that variable's name."""
    name = _find_set_variable(provider.address_variables, config.saved.variables)
    if not name:
        return None, ""
    try:
        address: Any = TypeAdapter(config_types.Address).validate_python(config.saved.variables[name].strip())
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InvalidConfigError(f"{name} is not an address: {why}.") from None
    parts = urlsplit(str(address))
    path = parts.path.rstrip("/")
    if provider.version and not path.rpartition("/")[2].startswith("v1"):
        path += f"/{provider.version}"
    return parts._replace(path=path).geturl(), name


def _find_key(config: EvolveConfig, provider: Provider, address_origin: str) -> tuple[str | None, str]:
    """Return the key and where it was found. A provider's key never goes to an `api_base` that is not its own."""
    if config.api_key:
        return config.api_key.get_secret_value(), (config.models and config.models[0].api_key_env) or "`api_key`"
    owner: Provider | None = provider
    if config.api_base and not provider.is_cloud:  # A cloud's customers each have an address of their own.
        address = urlsplit(config.api_base)
        owner = find_provider_by_host(address.hostname) if address.scheme == "https" else None
    saved = config.saved
    # An address in `.env` belongs with the key beside it, and not with one that the shell has for the provider itself.
    is_from_dotenv = address_origin and saved.dotenv.get(address_origin) == saved.variables[address_origin]
    for place in (saved.dotenv, saved.variables) if is_from_dotenv else (saved.variables,):
        if owner and (name := _find_set_variable(owner.key_variables, place)):
            if not place[name].isascii() or len(place[name].split()) > 1:
                raise InvalidConfigError(f"{name} holds a space or a character that no key has. Paste it again.")
            return place[name].strip(), name
    if owner:
        return None, owner.key_variables[0]
    return None, "a variable, and name that in its `api_key_env`" if config.models else "`api_key`"


def _find_user_lm(config: EvolveConfig, named: bool) -> Any:
    """Return the DSPy LM that is given as `model`, or DSPy's configured LM if no model is `named`, or `None`."""
    if not isinstance(config.model, str):
        return config.model
    dspy = sys.modules.get("dspy")
    return None if named or dspy is None else dspy.settings.lm


def _find_set_variable(names: Iterable[str], variables: Mapping[str, str]) -> str:
    """Return the first of `names` that has a value, or an empty string."""
    return next((name for name in names if variables.get(name, "").strip()), "")
