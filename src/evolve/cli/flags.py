"""The flags of a run, made from the settings."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from evolve.config import OTHER_SPELLINGS, SECRETS, EvolveConfig, is_list, setting_named
from evolve.config_sources import Layer

_Command = TypeVar("_Command", bound=Callable[..., None])

_SWITCHES = {
    "json": "End standard output with the result as one line of JSON.",
    "apply": "Write the winner into your files.",
    "require_improvement": "Exit with 3 if there is no gain.",
    "resume": "Go on with the latest run, or with the one that --run names.",
    "quiet": "Show no progress.",
    "verbose": "Show every candidate, and Evolve's own tracebacks.",
}


def with_run_flags(command: _Command) -> _Command:
    """Give a command the flags of a run in place of its `**flags`. A setting that is not given comes as `None`."""
    switches = [_parameter(name, bool, typer.Option(_flag(name), help=text), False) for name, text in _SWITCHES.items()]
    switches.append(
        _parameter("run", str | None, typer.Option("--run", metavar="RUN", help="The run to resume."), None)
    )
    plan = typer.Option("--plan", metavar="FILE", help="Search in the stages of this plan.")
    variable = typer.Option("--var", metavar="NAME=VALUE", help="Set a variable of the plan. May be repeated.")
    switches += [_parameter("plan", Path | None, plan, None), _parameter("var", list[str] | None, variable, None)]
    settings = [_setting(key) for key in EvolveConfig.model_fields if key not in SECRETS]
    return _with_parameters(command, [*switches, *settings])


def with_setting_flags(keys: Iterable[str]) -> Callable[[_Command], _Command]:
    """The same for a command that is no run, and takes only these settings."""
    return lambda command: _with_parameters(command, [_setting(key) for key in keys])


def settings_among(flags: Mapping[str, Any]) -> Layer:
    """Those that were given."""
    given = {key: value for key, value in flags.items() if setting_named(key) and value not in (None, [])}
    return Layer("flags", Path.cwd(), given)


def _with_parameters(command: _Command, added: list[inspect.Parameter]) -> _Command:
    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    parameters = [*own, *added]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def shown_default(key: str) -> str:
    default = EvolveConfig.model_fields[key].default
    default = ", ".join(default) if isinstance(default, list) else default
    return "" if default in (None, "", [], {}) else str(default).lower() if isinstance(default, bool) else str(default)


def _setting(key: str) -> inspect.Parameter:
    """Values stay text here, so that they are checked as they are in any other place."""
    field = EvolveConfig.model_fields[key]
    is_switch = field.annotation is bool
    names = [f"{_flag(key)}/{_flag(f'no_{key}')}" if is_switch else _flag(key)]
    names += [_flag(other) for other, meant in OTHER_SPELLINGS.items() if meant == key]
    option = typer.Option(
        *names,
        help=(field.description or "").replace("`", "") + " May be repeated." * is_list(key),
        show_default=shown_default(key) or False,
        metavar=None if is_switch else "VALUE",
    )
    return _parameter(key, bool | None if is_switch else list[str] | None if is_list(key) else str | None, option, None)


def _parameter(name: str, kind: Any, option: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
