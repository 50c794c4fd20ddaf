"""TOML files with variables (blueprints, team templates and plans), and finding them by name."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

import tomlkit
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from tomlkit.exceptions import TOMLKitError

from evolve import plugins
from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError

_MENTION = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
_Model = TypeVar("_Model", bound=BaseModel)


class TomlTable(BaseModel):
    """A table of such a file. It refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), str_strip_whitespace=True)


def read_toml(
    file: Path, variables: Sequence[str] = (), *, remedy: str = "", keys: Collection[str] = ()
) -> dict[str, Any]:
    """The file's values, with each `${name}` filled in from its `[variables]`, which `name=value` overrides.

    A value that is only `${name}` keeps the variable's type, and `$${` stands for `${`.
    A file without `[variables]` is left as it is. `remedy` is said of one that is not TOML.
    `keys` are those of its top level, which are not to pass for variables that nothing uses.
    """
    try:
        values = tomlkit.parse(read_settings_text(file)).unwrap()
    except (TOMLKitError, RecursionError) as error:
        raise InvalidConfigError(f"{file.name} is not valid TOML: {error}.\n{remedy}".rstrip()) from None
    if "variables" not in values and not variables:
        return values
    defaults = values.pop("variables", {})
    if not isinstance(defaults, dict):
        raise InvalidConfigError(f"{file.name}: `variables` should be a table, written as [variables].")
    used = {name.strip() for name in _MENTION.findall(str(values))}
    if astray := [key for key in defaults if key in keys and key not in used]:
        raise InvalidConfigError(f"{file.name}: {_astray(['variables', astray[0]])}")
    chosen = {**defaults, **dict(_override(each, defaults, file.name) for each in variables)}
    return {key: _filled(value, chosen, file.name) for key, value in values.items()}


def validate(model: type[_Model], values: Mapping[str, Any], origin: str) -> _Model:
    """Check `values`. The error has a line for each problem, which starts with `origin`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        keys = (_place(each) for each in problems if each["type"] == "extra_forbidden" or "[key]" in each["loc"])
        astray = [_astray(place) for place in keys if len(place) > 1 and place[-1] in _keys_at((), model)]
        lines = astray or [_explained(each, model) for each in problems]  # What else is wrong may follow from it.
        raise InvalidConfigError("\n".join(f"{origin}: {line}" for line in lines[:10])) from None


def _override(assignment: str, defaults: Mapping[str, Any], origin: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise InvalidConfigError(f'"{assignment:.100}" sets no variable. Write it as name=value.')
    default = _variable(name := name.strip(), defaults, origin)
    try:
        return name, _like(default, text)
    except (ValueError, TOMLKitError, RecursionError):
        raise InvalidConfigError(
            f'{origin}: the variable `{name}` cannot be "{text:.100}". Give a value like its default, {default!r:.100}.'
        ) from None


def _like(default: Any, text: str) -> Any:
    if isinstance(default, str):
        return text
    if not isinstance(default, list | dict):
        return TypeAdapter(type(default)).validate_python(text.strip())
    if isinstance(default, list) and not text.lstrip().startswith("["):
        return [_like(default[0] if default else "", item.strip()) for item in text.split(",") if item.strip()]
    return TypeAdapter(type(default)).validate_python(tomlkit.value(text.strip()).unwrap())


def _variable(name: str, variables: Mapping[str, Any], origin: str) -> Any:
    if name in variables:
        return variables[name]
    defined = f"It defines {', '.join(variables)}." if variables else "Define it under [variables]."
    raise InvalidConfigError(f"{origin} has no variable `{name:.100}`. {suggestion(name, variables) or defined}")


def _filled(value: Any, variables: Mapping[str, Any], origin: str) -> Any:
    def meaning(mention: re.Match[str]) -> Any:
        return "${" if mention[1] is None else _variable(mention[1].strip(), variables, origin)

    if isinstance(value, dict):
        return {key: _filled(item, variables, origin) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables, origin) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _MENTION.fullmatch(value):
        return meaning(whole)
    return _MENTION.sub(lambda mention: _as_text(meaning(mention)), value)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def suggestion(name: str, known: Iterable[str], quote: str = "`") -> str:
    close = difflib.get_close_matches(name[:100], list(known), 1)
    return f"Did you mean {quote}{close[0]}{quote}?" if close else ""


def _place(problem: ErrorDetails) -> list[str]:
    return [str(part + 1) if isinstance(part, int) else part for part in problem["loc"] if part != "[key]"]


def _astray(place: Sequence[str]) -> str:
    return (
        f"`{place[-1]}` has no meaning in `{'.'.join(place[:-1]):.100}`. "
        "In TOML a key belongs to the table above it, so move it above the first table."
    )


def _explained(problem: ErrorDetails, model: type[BaseModel]) -> str:
    place = _place(problem)
    where = f"`{'.'.join(place):.100}`"
    if problem["type"] == "extra_forbidden":
        known = _keys_at(place[:-1], model)
        return f"unknown key {where}. " + (suggestion(place[-1], known) or f"It takes {', '.join(known)}.")
    why = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{where} is missing." if problem["type"] == "missing" else f"{where}: {why}." if place else f"{why}."


def _keys_at(place: Sequence[str], model: type[BaseModel]) -> list[str]:
    """The keys of the table at `place`, whose steps are keys, positions in lists and names in mappings."""
    for step in place:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if step in fields:
            model = next(_models_in(fields[step].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


_File = TypeVar("_File", bound=TomlTable)


@dataclass(frozen=True, kw_only=True)
class Registry(Generic[_File]):
    noun: str
    """The kind of plugin, too."""
    command: str
    """The subcommand of `evolve` that lists, shows and copies them."""
    model: type[_File]
    folder: Path

    def shipped(self) -> dict[str, Path]:
        return {file.stem: file for file in sorted(self.folder.glob("*.toml"))}

    def available(self) -> dict[str, Path]:
        """Those that ship, then those of plugins. `listed` and `evolve doctor` name the ones that are left out."""
        files = self.shipped()
        for plugin in plugins.registered(self.noun, self.shipped()):
            with suppress(InvalidConfigError):
                files[plugin.name] = plugin.file()
        return files

    def listed(self) -> tuple[dict[str, _File], list[str]]:
        """All that can be used by name, and what is wrong with each plugin that cannot."""
        found, problems = {name: self.read(file) for name, file in self.shipped().items()}, []
        for plugin in plugins.registered(self.noun, self.shipped()):
            try:
                found[plugin.name] = plugin.read(self.read)
            except InvalidConfigError as error:
                problems.append(str(error))
        return found, problems

    def find(self, name: str, folder: Path | None) -> Path:
        """The file that ships or is registered by this name, or else the path from `folder` that it is."""
        if file := self.shipped().get(plugins.plain_name(name)):
            return file
        if plugin := plugins.named(self.noun, name):
            return plugin.file()
        if folder and "\0" not in name and len(name) < 250:
            for file in (folder / Path(each).expanduser() for each in (name, f"{name}.toml")):
                if file.is_file():
                    return file.resolve()
        if folder and (name.endswith(".toml") or "/" in name or "\\" in name):
            raise InvalidConfigError(f'There is no {self.noun} "{name:.200}": no such file. Paths start from {folder}.')
        names = self.available()
        hint = suggestion(name, names, '"') or f"Choose from {', '.join(names)}."
        raise InvalidConfigError(f'There is no {self.noun} "{name:.200}". {hint}')

    def passed_over(self, name: str, folder: Path) -> str:
        """A warning, if `find` takes this name for another than the file in `folder` that has it."""
        if plugins.plain_name(name) in self.available() and (folder / f"{name}.toml").is_file():
            return f'"{name}" is the installed {self.noun}. For your own file, write {name}.toml.'
        return ""

    def name_of(self, file: Path) -> str:
        """What `find` takes to give this file again, wherever Evolve is then installed."""
        return next((name for name, each in self.available().items() if each == file), str(file))

    def read(self, file: Path) -> _File:
        remedy = f"`evolve {self.command} new` writes one to start from."
        values = read_toml(file, remedy=remedy, keys=self.model.model_fields)
        return validate(self.model, values, file.name)
