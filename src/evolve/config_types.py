"""The types of the settings' values. Each accepts the forms in which people write it."""

import json
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from evolve import plugins
from evolve.program import PAID, StepKind

STRATEGIES = ("auto", "leader", "weighted", "linear", "random", "best", "tournament", "map_elites", "islands")
SCORERS = ("script",)
PROPOSERS = ("auto", *PAID, "builtin")
EXECUTORS = ("auto", "local", "modal", "ray", "swerex", "unsandboxed")

_SPAN_OF_TIME = re.compile(r"(\d+\.?\d*|\.\d+)([a-z]*)")
_SECONDS_IN = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _parse_dollars(value: Any) -> Any:
    return value.strip().removeprefix("$") if isinstance(value, str) else _reject_bool(value)


def _parse_duration(value: Any) -> Any:
    """Convert a `timedelta`, or text such as `1h30m`, to seconds."""
    if not isinstance(value, str):
        return value.total_seconds() if isinstance(value, timedelta) else value
    parts = _SPAN_OF_TIME.findall(text := value.lower().replace(" ", "")[:100])
    if not parts or "".join(map("".join, parts)) != text or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError("it should be seconds, or a time such as 90s, 30min or 1h30m")
    if len(parts) > 1 and not parts[-1][1]:
        raise ValueError("its last number needs a unit, as in 1h30m")
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in parts)


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError('it should be a JSON object, such as {"name": 1}') from None


def _build_list_validator(separator: str | None) -> BeforeValidator:
    """Build a validator that makes a list of strings from a list, a JSON array, or text split at `separator`."""

    def to_list(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [part for item in value for part in to_list(item)]
        if isinstance(value, str) and re.fullmatch(r'\[\s*(".*"|\d[\d, ]*)?\s*]', value.strip(), re.DOTALL):
            return to_list(_parse_json(value))
        if isinstance(value, str) and separator:
            return [part.strip() for part in value.split(separator) if part.strip()]
        return [_path_as_text(str(value) if type(value) is int else value)]

    return BeforeValidator(to_list)


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def one_of(*names: str, or_object: str = "") -> AfterValidator:
    """Build a validator that accepts one of `names`, a `module:Class`, or an object with the attribute `or_object`.

    If the field is named after a kind of plugin, such as `strategy`, the names of installed plugins are accepted too.
    """

    def check(value: Any, field: ValidationInfo) -> Any:
        kind = field.field_name or ""
        if isinstance(value, str) and value.strip().lower() in names:
            return value.strip().lower()
        if plugins.is_reference(value) if isinstance(value, str) else hasattr(value, or_object):
            return value
        if isinstance(value, str) and (plugin := plugins.find_plugin(kind, value, names)):
            return plugin.name
        installed = [each.name for each in plugins.list_plugins(kind, names) if not each.flaw]
        raise ValueError(f"it should be {', '.join([*names, *installed])} or module:Class")

    return AfterValidator(check)


def _check_address(value: str) -> str:
    """Check an HTTP address, and remove a final slash or `/chat/completions`."""
    if not value.lower().startswith(("http://", "https://")):
        raise ValueError("it should start with http:// or https://")
    if not urlsplit(value).hostname or urlsplit(value).port == 0:
        raise ValueError("it has no host")
    return value.rstrip("/").removesuffix("/chat/completions")


def _check_model(value: Any) -> Any:
    if not (value.strip() if isinstance(value, str) else hasattr(value, "acall")):
        raise ValueError("it should be a model's name or a DSPy LM")
    return value.strip() if isinstance(value, str) else value


def _parse_model_entries(value: Any) -> Any:
    """Make a list of model entries from a list, from JSON, or from names with commas between them."""
    if isinstance(value, list | tuple):
        return [entry for item in value for entry in _parse_model_entries(item)]
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return _parse_model_entries(_parse_json(value))
    return [{"model": name} for name in value.split(",") if name.strip()] if isinstance(value, str) else [value]


def _parse_objectives(value: Any) -> Any:
    """Make a mapping of objectives from an object or from names. A name is maximized unless it is `name=minimize`."""
    if isinstance(value, str):
        value = _parse_json(value) if value.lstrip().startswith(("[", "{")) else value.split(",")
    if isinstance(value, list | tuple):
        pairs = [str(item).partition("=") for item in value if str(item).strip()]
        return {name.strip(): direction or "maximize" for name, _, direction in pairs}
    return value


def _reject_connection_options(options: dict[str, Any]) -> dict[str, Any]:
    if {"api_key", "api_base", "base_url"} & options.keys():
        raise ValueError("the address and the key belong in the settings `api_base` and `api_key`")
    return options


def _check_key(value: SecretStr) -> SecretStr:
    if not all("!" <= character <= "~" for character in value.get_secret_value().strip()):
        raise ValueError("it holds a space or a character that no key has. Paste it again")
    return SecretStr(value.get_secret_value().strip())


def _check_secret_address(value: SecretStr) -> SecretStr:
    _check_address(value.get_secret_value().strip())
    return SecretStr(value.get_secret_value().strip())


Number = BeforeValidator(_reject_bool)
Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Count = Annotated[int, Number, Field(ge=1, le=10_000)]
Seconds = Annotated[float, Number, Field(gt=0, le=30 * 86_400)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Names = Annotated[list[str], _build_list_validator(",")]
Lines = Annotated[list[str], _build_list_validator(None)]
Options = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
Temperature = Annotated[float, Number, Field(ge=0, le=2)] | None
Address = Annotated[str, AfterValidator(_check_address)] | None
Direction = Annotated[Literal["maximize", "minimize"], Word]
Kind = Annotated[StepKind, Word]
Text = Annotated[str, Field(min_length=1)]
ModelOptions = Annotated[Options, AfterValidator(_reject_connection_options)]


class ModelEntry(BaseModel):
    """One entry of the setting `models`. A field that it leaves out comes from the setting of the same name."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), str_strip_whitespace=True)

    model: Text
    api_base: Address = None
    api_key_env: str | None = None
    temperature: Temperature = None
    model_options: ModelOptions = {}


class McpServer(BaseModel):
    """One entry of the setting `mcp_servers`: a program to start, or the address of a running server."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    command: str = ""
    args: list[str] = []
    pass_env: Names = []
    url: Address = None
    api_key_env: str | None = None

    @model_validator(mode="after")
    def _require_one_kind(self) -> "McpServer":
        has_fields_of_other_kind = (self.args or self.pass_env) if self.url else self.api_key_env
        if bool(self.command) == bool(self.url) or has_fields_of_other_kind:
            raise ValueError(
                "each server needs `command`, with any `args` and `pass_env`, or `url`, with any `api_key_env`"
            )
        return self

    @property
    def variables(self) -> list[str]:
        """The names of the environment variables that this server is given."""
        return [self.api_key_env] if self.api_key_env else self.pass_env


Share = Annotated[float, Number, Field(ge=0, le=1)]
Megabytes = Annotated[int, Number, Field(ge=0)]
Span = Annotated[float, Number, Field(ge=0, allow_inf_nan=False), BeforeValidator(_parse_duration)]
SecretAddress = Annotated[SecretStr, AfterValidator(_check_secret_address)]
Dollars = Annotated[float, BeforeValidator(_parse_dollars), Field(gt=0, allow_inf_nan=False)]
Duration = Annotated[Seconds, BeforeValidator(_parse_duration)]
Objectives = Annotated[dict[Text, Direction], BeforeValidator(_parse_objectives), Field(max_length=16)]
Rubrics = Annotated[dict[Text, Text], BeforeValidator(_parse_json), Field(max_length=16)]
Model = Annotated[Any, AfterValidator(_check_model)]
Models = Annotated[list[ModelEntry], BeforeValidator(_parse_model_entries), Field(max_length=100)]
Key = Annotated[SecretStr, AfterValidator(_check_key)]
Kinds = Annotated[list[Kind], _build_list_validator(","), Field(min_length=1)]
McpServers = Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], McpServer], BeforeValidator(_parse_json)]
Prompts = Annotated[dict[Kind, Any], BeforeValidator(_parse_json)]
