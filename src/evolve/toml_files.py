"""Reads TOML files with variables (blueprints, team templates and plans), and finds them by name."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from evolve import plugins
from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
_Model = TypeVar("_Model", bound=BaseModel)


class TomlTable(BaseModel):
    """The base of every table in these files. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), str_strip_whitespace=True)


_File = TypeVar("_File", bound=TomlTable)


@dataclass(frozen=True, kw_only=True)
class Registry(Generic[_File]):
    """Finds the TOML files of one kind by name: the built-in ones, those of plugins, and the user's own."""

    noun: str
    """What a message calls such a file. It is also the kind of plugin."""
    command: str
    """The subcommand of `evolve` that lists, shows and copies them."""
    model: type[_File]
    folder: Path

    def shipped(self) -> dict[str, Path]:
        """Return the built-in files, by name."""
        return {file.stem: file for file in sorted(self.folder.glob("*.toml"))}

    def available(self) -> dict[str, Path]:
        """Return the built-in files and then those of plugins, by name. Broken plugins are left out."""
        files = self.shipped()
        for plugin in plugins.list_plugins(self.noun, self.shipped()):
            with suppress(InvalidConfigError):
                files[plugin.name] = plugin.file()
        return files

    def listed(self) -> tuple[dict[str, _File], list[str]]:
        """Read every file that can be used by name. Return them, and a message for each plugin that is broken."""
        found, problems = {name: self.read(file) for name, file in self.shipped().items()}, []
        for plugin in plugins.list_plugins(self.noun, self.shipped()):
            try:
                found[plugin.name] = plugin.read(self.read)
            except InvalidConfigError as error:
                problems.append(str(error))
        return found, problems

    def find(self, name: str, folder: Path | None) -> Path:
        """Return the built-in or plugin file with this name, or else the file at this path from `folder`."""
        if file := self.shipped().get(plugins.normalize_name(name)):
            return file
        if plugin := plugins.find_plugin(self.noun, name):
            return plugin.file()
        if folder and "\0" not in name and len(name) < 250:
            for file in (folder / Path(each).expanduser() for each in (name, f"{name}.toml")):
                if file.is_file():
                    return file.resolve()
        if folder and (name.endswith(".toml") or "/" in name or "\\" in name):
            raise InvalidConfigError(f'There is no {self.noun} "{name:.200}": no such file. Paths start from {folder}.')
        names = self.available()
        hint = suggest_name(name, names, '"') or f"Choose from {', '.join(names)}."
        raise InvalidConfigError(f'There is no {self.noun} "{name:.200}". {hint}')

    def describe_shadowing(self, name: str, folder: Path) -> str:
        """Return a warning if an installed file hides the user's file of that name in `folder`, or an empty string."""
        if plugins.normalize_name(name) in self.available() and (folder / f"{name}.toml").is_file():
            return f'"{name}" is the installed {self.noun}. For your own file, write {name}.toml.'
        return ""

    def name_of(self, file: Path) -> str:
        """Return the name with which `find` gives this file again, wherever Evolve is then installed."""
        return next((name for name, each in self.available().items() if each == file), str(file))

    def read(self, file: Path) -> _File:
        """Read and validate one file."""
        remedy = f"`evolve {self.command} new` writes one to start from."
        values = read_toml(file, remedy=remedy, keys=self.model.model_fields)
        return validate(self.model, values, file.name)


def read_toml(
    file: Path, variables: Sequence[str] = (), *, remedy: str = "", keys: Collection[str] = ()
) -> dict[str, Any]:
    """Read a TOML file, and fill in each `${name}` from its `[variables]` table.

    Each of `variables` is a `name=value` that overrides a default. A value that is only `${name}` keeps the variable's
    type, and `$${` stands for `${`. A file without `[variables]` is left as it is.

    `remedy` is added to the error for invalid TOML. `keys` lists the valid top-level keys, so that one which was
    written under `[variables]` by mistake is reported.
    """
    import tomlkit  # Most runs read no TOML.
    from tomlkit.exceptions import TOMLKitError

    try:
        values = tomlkit.parse(read_settings_text(file)).unwrap()
    except (TOMLKitError, RecursionError) as error:
        raise InvalidConfigError(f"{file.name} is not valid TOML: {error}.\n{remedy}".rstrip()) from None
    if "variables" not in values and not variables:
        return values
    defaults = values.pop("variables", {})
    if not isinstance(defaults, dict):
        raise InvalidConfigError(f"{file.name}: `variables` should be a table, written as [variables].")
    used = {name.strip() for name in _PLACEHOLDER.findall(str(values))}
    if misplaced := [key for key in defaults if key in keys and key not in used]:
        raise InvalidConfigError(f"{file.name}: {_describe_misplaced_key(['variables', misplaced[0]])}")
    chosen = {**defaults, **dict(_parse_override(each, defaults, file.name) for each in variables)}
    return {key: _fill_variables(value, chosen, file.name) for key, value in values.items()}


def validate(model: type[_Model], values: Mapping[str, Any], origin: str) -> _Model:
    """Build a model from `values`. The error has a line for each problem, which starts with `origin`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        keys = (
            _locate_problem(each) for each in problems if each["type"] == "extra_forbidden" or "[key]" in each["loc"]
        )
        misplaced = [
            _describe_misplaced_key(place) for place in keys if len(place) > 1 and place[-1] in _list_keys_at((), model)
        ]
        lines = misplaced or [
            _describe_problem(each, model) for each in problems
        ]  # What else is wrong may follow from it.
        raise InvalidConfigError("\n".join(f"{origin}: {line}" for line in lines[:10])) from None


def _parse_override(assignment: str, defaults: Mapping[str, Any], origin: str) -> tuple[str, Any]:
    """Parse `name=value` into a variable's name and a value of the same type as its default."""
    from tomlkit.exceptions import TOMLKitError

    name, equals, text = assignment.partition("=")
    if not equals:
        raise InvalidConfigError(f'"{assignment:.100}" sets no variable. Write it as name=value.')
    default = _get_variable(name := name.strip(), defaults, origin)
    try:
        return name, _parse_like(default, text)
    except (ValueError, TOMLKitError, RecursionError):
        raise InvalidConfigError(
            f'{origin}: the variable `{name}` cannot be "{text:.100}". Give a value like its default, {default!r:.100}.'
        ) from None


def _parse_like(default: Any, text: str) -> Any:
    """Parse text as a value of the same type as `default`."""
    if isinstance(default, str):
        return text
    if not isinstance(default, list | dict):
        return TypeAdapter(type(default)).validate_python(text.strip())
    if isinstance(default, list) and not text.lstrip().startswith("["):
        return [_parse_like(default[0] if default else "", item.strip()) for item in text.split(",") if item.strip()]
    import tomlkit

    return TypeAdapter(type(default)).validate_python(tomlkit.value(text.strip()).unwrap())


def _get_variable(name: str, variables: Mapping[str, Any], origin: str) -> Any:
    if name in variables:
        return variables[name]
    defined = f"It defines {', '.join(variables)}." if variables else "Define it under [variables]."
    raise InvalidConfigError(f"{origin} has no variable `{name:.100}`. {suggest_name(name, variables) or defined}")


def _fill_variables(value: Any, variables: Mapping[str, Any], origin: str) -> Any:
    def look_up(placeholder: re.Match[str]) -> Any:
        return "${" if placeholder[1] is None else _get_variable(placeholder[1].strip(), variables, origin)

    if isinstance(value, dict):
        return {key: _fill_variables(item, variables, origin) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_variables(item, variables, origin) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _PLACEHOLDER.fullmatch(value):
        return look_up(whole)
    return _PLACEHOLDER.sub(lambda placeholder: _as_text(look_up(placeholder)), value)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def suggest_name(name: str, known: Iterable[str], quote: str = "`") -> str:
    """Return "Did you mean ...?" with the closest known name, or an empty string if none is close."""
    close = difflib.get_close_matches(name[:100], list(known), 1)
    return f"Did you mean {quote}{close[0]}{quote}?" if close else ""


def _locate_problem(problem: ErrorDetails) -> list[str]:
    """Return the keys that lead to a problem. Positions in lists are counted from 1."""
    return [str(part + 1) if isinstance(part, int) else part for part in problem["loc"] if part != "[key]"]


def _describe_misplaced_key(place: Sequence[str]) -> str:
    return (
        f"`{place[-1]}` has no meaning in `{'.'.join(place[:-1]):.100}`. "
        "In TOML a key belongs to the table above it, so move it above the first table."
    )


def _describe_problem(problem: ErrorDetails, model: type[BaseModel]) -> str:
    place = _locate_problem(problem)
    where = f"`{'.'.join(place):.100}`"
    if problem["type"] == "extra_forbidden":
        known = _list_keys_at(place[:-1], model)
        return f"unknown key {where}. " + (suggest_name(place[-1], known) or f"It takes {', '.join(known)}.")
    why = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "missing":
        return f"{where} is missing."
    return f"{where}: {why}." if place else f"{why}."


def _list_keys_at(place: Sequence[str], model: type[BaseModel]) -> list[str]:
    """Return the keys of the table at `place`, whose steps are keys, positions in lists and names in mappings."""
    for step in place:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if step in fields:
            model = next(_find_models_in(fields[step].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _find_models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _find_models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
