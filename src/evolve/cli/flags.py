"""Make the flags of a command from the settings, so that each setting is declared only once."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from evolve.config import OTHER_SPELLINGS, SECRETS, SETTING_GROUPS, EvolveConfig, find_setting, is_list_setting
from evolve.config_sources import Layer

_Command = TypeVar("_Command", bound=Callable[..., None])

_COMMON_HEADING = next(iter(SETTING_GROUPS))
_OUTPUT, _PLANS = "Output and exit code", "Earlier runs and plans"

_RUN_SWITCHES = (
    ("apply", None, "Write the winner into your files."),
    ("resume", None, "Resume the latest run, or the one that --run names."),
    ("json", None, "End standard output with the result as one line of JSON."),
    ("quiet", _OUTPUT, "Show no progress."),
    ("verbose", _OUTPUT, "Show every candidate, and Evolve's own tracebacks."),
    ("require_improvement", _OUTPUT, "Exit with code 3 if the run finds no gain."),
)
"""The name, heading and help of each switch of a run that is not a setting. A common one has no heading."""

_RUN_OPTIONS = (
    ("run", str | None, "RUN", "Resume the run with this id."),
    ("plan", Path | None, "FILE", "Search in the stages of this plan."),
    ("var", list[str] | None, "NAME=VALUE", "Set a variable of the plan. You can repeat this flag."),
)


def with_run_flags(command: _Command) -> _Command:
    """Give a command all the flags of a run in place of its `**flags`. A setting that is not given is `None`."""
    parameters = _build_setting_parameters(EvolveConfig.model_fields.keys() - set(SECRETS))
    for name, heading, description in _RUN_SWITCHES:
        option = typer.Option(_format_flag(name), help=description, rich_help_panel=heading)
        parameters.append(_build_parameter(name, bool, option, False))
    for name, kind, metavar, description in _RUN_OPTIONS:
        option = typer.Option(_format_flag(name), metavar=metavar, help=description, rich_help_panel=_PLANS)
        parameters.append(_build_parameter(name, kind, option, None))
    return _add_parameters(command, parameters)


def with_setting_flags(keys: Collection[str]) -> Callable[[_Command], _Command]:
    """Return a decorator that gives a command the flags of only these settings, in place of its `**flags`."""
    return lambda command: _add_parameters(command, _build_setting_parameters(keys))


def collect_settings(flags: Mapping[str, Any]) -> Layer:
    """Return the settings that were given as flags, as a layer."""
    given = {key: value for key, value in flags.items() if find_setting(key) and value not in (None, [])}
    return Layer("flags", Path.cwd(), given)


def _add_parameters(command: _Command, added: list[inspect.Parameter]) -> _Command:
    """Replace a command's `**flags` with these parameters, in the signature that Typer reads."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    parameters = [*own, *added]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def format_default(key: str) -> str:
    """Return a setting's default as a user would type it, or an empty string if it has none."""
    default = EvolveConfig.model_fields[key].default
    if default in (None, "", [], {}):
        return ""
    if isinstance(default, list):
        return ", ".join(default)
    return str(default).lower() if isinstance(default, bool) else str(default)


def _build_setting_parameters(keys: Collection[str]) -> list[inspect.Parameter]:
    """Build the flags of these settings, in the order of `SETTING_GROUPS`."""
    return [
        _build_setting_parameter(key, heading)
        for heading, group in SETTING_GROUPS.items()
        for key in group
        if key in keys
    ]


def _build_setting_parameter(key: str, heading: str) -> inspect.Parameter:
    """Build the flag of one setting. Its help is the first paragraph of the setting's description.

    The value stays text here, so that it is checked in the same way as a value from any other source.
    """
    field = EvolveConfig.model_fields[key]
    description = (field.description or "").partition("\n\n")[0].replace("`", "")
    is_switch = field.annotation is bool
    names = [_format_flag(key), *(_format_flag(other) for other, meant in OTHER_SPELLINGS.items() if meant == key)]
    kind: Any = str | None
    if is_switch:
        kind = bool | None
        names[0] += "/" + _format_flag(f"no_{key}")
    elif is_list_setting(key):
        kind = list[str] | None
        description += " You can repeat this flag."
    option = typer.Option(
        *names,
        help=description,
        show_default=format_default(key) or False,
        metavar=None if is_switch else "VALUE",
        rich_help_panel=None if heading == _COMMON_HEADING else heading,
    )
    return _build_parameter(key, kind, option, None)


def _build_parameter(name: str, kind: Any, option: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
