"""Loads a user's own parts: a class named as `module:Class`, or what a package registers as an entry point."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from evolve.errors import InvalidConfigError

GROUPS = {
    "strategy": "evolve.strategies",
    "proposer": "evolve.proposers",
    "scorer": "evolve.scorers",
    "executor": "evolve.executors",
    "database": "evolve.databases",
    "blueprint": "evolve.blueprints",
    "team template": "evolve.templates",
}
"""The group of entry points for each kind of plugin."""
DATABASES = ("memory",)

_TAKE_KEYWORDS = ("strategy", "executor")
_REFERENCE = re.compile(r"[^\W\d][\w.]+:[^\W\d]\w*|[^\W\d]:[A-Z]\w*")
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_SHADOWED = "that name is one of Evolve's own"
_Read = TypeVar("_Read")


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """One entry point of an installed package. Creating this object imports nothing."""

    kind: str
    name: str
    target: str
    """`module:Class`, or `package:file.toml`."""
    package: str
    """The name and version of the package that registers it. It is empty for a `module:Class` in the settings."""
    flaw: str = ""
    """Why its name cannot be used, or an empty string if it can."""

    @property
    def is_shadowed(self) -> bool:
        """Whether a built-in part has the same name."""
        return self.flaw == _SHADOWED

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}" of {self.package}' if self.package else f'{self.kind} "{self.target}"'

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn any error inside the block into an `InvalidConfigError` that names the plugin."""
        try:
            if self.flaw:
                raise InvalidConfigError(self.flaw)
            yield
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, InvalidConfigError) else f"{type(error).__name__}: {error}"
            raise InvalidConfigError(
                f"The {self} cannot be used: {cause.rstrip('.')}.\nFix or uninstall that package."
            ) from error

    def load(self, base: type) -> Any:
        """Import the plugin's class, and check that it is a usable subclass of `base`."""
        with self._translate_errors():
            found = _import_target(self.target)
            if requirement := _find_unmet_requirement(self.kind, found, base):
                raise InvalidConfigError(f"{self.target} {requirement}")
            return found

    def file(self) -> Path:
        """Return the plugin's TOML file. It is found without importing the package."""
        with self._translate_errors():
            package, _, name = (part.strip() for part in self.target.partition(":"))
            top, *below = package.split(".")
            spec = importlib.util.find_spec(top)
            for folder in (spec and spec.submodule_search_locations) or ():
                if name.endswith(".toml") and (file := Path(folder, *below, name)).is_file():
                    return file.resolve()
            raise InvalidConfigError(f"{self.target} should name an installed file, as in my_package:mine.toml")

    def read(self, reader: Callable[[Path], _Read]) -> _Read:
        """Read the plugin's file with `reader`. An error names the plugin."""
        file = self.file()
        with self._translate_errors():
            return reader(file)


def list_plugins(kind: str, built_in: Collection[str] = ()) -> list[Plugin]:
    """Return the installed plugins of one kind, sorted by name, including those that have a flaw."""
    entries = sorted(_read_entry_points(GROUPS[kind])) if kind in GROUPS else []

    def flaw(name: str, package: str) -> str:
        if name in built_in:
            return _SHADOWED
        if not _NAME.fullmatch(name):
            return "a name has only letters, digits, - and _, and starts with a letter"
        if sum(each == name for each, _, _ in entries) > 1:
            others = [other for each, other, _ in entries if each == name and other != package]
            return f"{' and '.join(others) or 'it'} registers that name too"
        return ""

    return [
        Plugin(kind=kind, name=name, target=target, package=package, flaw=flaw(name, package))
        for name, package, target in entries
    ]


def find_plugin(kind: str, written: str, built_in: Collection[str] = ()) -> Plugin | None:
    """Return the plugin with this name, or `None` if there is none or the name is `built_in`."""
    name = normalize_name(written)
    if name in built_in or not _NAME.fullmatch(name):
        return None
    return next((each for each in list_plugins(kind) if each.name == name), None)


def normalize_name(written: str) -> str:
    """Return a name in lower case, with underscores for hyphens."""
    return written.strip().lower().replace("-", "_")


def is_reference(text: str) -> bool:
    """Return whether a text has the form `module:Class`."""
    return _REFERENCE.fullmatch(text) is not None


def is_file(database: str) -> bool:
    """Return whether a value of the `database` setting is a path."""
    if database in DATABASES or "://" in database or is_reference(database):
        return False
    return find_plugin("database", database, DATABASES) is None


def load_class(setting: str, reference: str, base: type, folders: Iterable[Path] = ()) -> Any:
    """Import a subclass of `base`, by its registered name or as `module:Class`. `folders` are searched last."""
    if plugin := find_plugin(setting, reference):
        return plugin.load(base)
    added = [str(folder) for folder in folders if str(folder) not in sys.path]
    sys.path += added
    try:
        found = _import_target(reference)
    except Exception as error:
        raise InvalidConfigError(
            f'The {setting} "{reference}" cannot be loaded: {type(error).__name__}: {error}.\n'
            "Name a class in a module that is installed or stands beside the script."
        ) from error
    finally:
        for folder in added:
            sys.path.remove(folder)
    if requirement := _find_unmet_requirement(setting, found, base):
        raise InvalidConfigError(f'The {setting} "{reference}" {requirement}.')
    return found


def build(setting: str, kind: Any, /, *arguments: object, **options: object) -> Any:
    """Create an instance of the class `kind`. Bad options raise an `InvalidConfigError` that names the setting."""
    try:
        return kind(*arguments, **options)
    except (TypeError, ValueError) as error:
        hint = f" Check `{setting}_config`." if options else ""
        raise InvalidConfigError(f"The {setting} {kind.__name__} cannot be made: {error}.{hint}") from error


def _read_entry_points(group: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, package and target of each entry point in a group.

    The standard `entry_points()` is not used, because it fails if any package has damaged metadata.
    """
    seen = set()
    for package in distributions():
        try:
            entries = package.entry_points.select(group=group)
            title, version = (package.name, package.version) if entries else ("", "")
        except (OSError, ValueError, TypeError, KeyError):
            continue
        if title not in seen:  # Of two copies, Python imports the first on its path.
            seen.add(title)
            yield from ((normalize_name(each.name), f"{title} {version}", each.value) for each in entries)


def _import_target(target: str) -> Any:
    module, _, name = (part.strip() for part in target.partition("[")[0].partition(":"))
    return reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


def _find_unmet_requirement(kind: str, found: object, base: type) -> str:
    """Return why a class cannot serve as a `base`, or an empty string. None of its code is run."""
    if not (isinstance(found, type) and issubclass(found, base)):
        return f"must be a subclass of {_public_name_of(base)}"
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        return f"must define {', '.join(missing)}"
    for name, method in inspect.getmembers(base, inspect.isfunction):
        own, is_async = getattr(found, name), inspect.iscoroutinefunction(method)
        if is_async not in map(inspect.iscoroutinefunction, (own, inspect.unwrap(own))):
            return f"must define {name} with `{'async def' if is_async else 'def'}`"
    if kind in GROUPS and (needed := _find_unfillable_parameters(found, has_keywords=kind in _TAKE_KEYWORDS)):
        return f"must not need {', '.join(needed)} in its constructor, which Evolve cannot pass"
    return ""


def _find_unfillable_parameters(found: type, *, has_keywords: bool) -> list[str]:
    """Return the required parameters of a constructor that Evolve has no way to pass."""
    try:
        parameters = inspect.signature(found).parameters.values()
    except ValueError:  # A constructor that is written in C may have none.
        return []
    return [
        each.name
        for each in parameters
        if each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and (each.kind is each.POSITIONAL_ONLY or not has_keywords)
    ]


def _public_name_of(base: type) -> str:
    return f"{base.__module__.rpartition('.')[0]}.{base.__name__}"
