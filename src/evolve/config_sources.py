"""Read settings from `evolve.json`, `.env` and the environment, and remember where each was written.

The sources of pydantic-settings are not used, because they can lose a budget. Its dotenv source skips a line that it
cannot parse, its JSON source accepts a repeated key, and its environment source ignores a misspelled name. They also
refuse comments in JSON and UTF-16 files, and do not say where a value came from. The parsing itself is done by
python-dotenv and json5.
"""

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import json5
from dotenv import dotenv_values
from dotenv.parser import parse_stream

from evolve.errors import InvalidConfigError

PREFIX = "EVOLVE_"
MAX_SETTINGS_BYTES = 256 << 10
_OWN_VARIABLE = re.compile(
    rf"^[^\w#;/\n]*(?:export\s+|setx?\s+|env:)?\W?({PREFIX}\w+|\w+_(?:API_KEY|API_BASE|BASE_URL))\b",
    re.IGNORECASE | re.MULTILINE,
)
"""Matches a line that is meant to set one of Evolve's variables, in the syntax of any shell."""


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a file, the environment or the flags."""

    origin: str
    """The name of the source, as error messages give it."""
    folder: Path
    """The folder that its paths are relative to."""
    values: Mapping[str, Any] = field(repr=False)
    text: str = field(default="", repr=False)
    """The text of the file, if the source is a file."""
    variables: bool = False
    """Whether the values come from `EVOLVE_` variables."""

    def without(self, is_dropped: Callable[[str], bool]) -> "Layer":
        """Return a copy without the settings whose names `is_dropped` accepts."""
        return replace(self, values={key: value for key, value in self.values.items() if not is_dropped(key)})

    def place(self, written: str) -> str:
        """Say where a setting was written, for an error message: a variable, a flag, or a file and line."""
        if self.variables:
            return f"{PREFIX}{written.upper()} in {self.origin}"
        if self.origin == "flags":
            return "--" + written.replace("_", "-")
        found = re.search(rf"""(?<![\w-]){re.escape(written)}["']?\s*:""", self.text)
        return f"{self.origin} line {self.text.count(chr(10), 0, found.start()) + 1}" if found else self.origin


@dataclass(frozen=True)
class SavedSettings:
    """The settings and variables that apply before a script or a flag gives any."""

    layers: tuple[Layer, ...]
    variables: Mapping[str, str] = field(repr=False)
    """The variables of `.env` and the environment. The environment wins."""
    dotenv: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables of `.env` alone."""


def read_saved_settings(folder: Path) -> SavedSettings:
    """Read the `evolve.json`, the `.env` files and the environment that apply to a script in `folder`."""
    file = next(
        (file for above in _list_folders_in_repository(folder) if (file := above / "evolve.json").is_file()), None
    )
    layers = [_read_json_layer(file)] if file else []
    variables: dict[str, str] = {}
    for beside in sorted({find_project_root(folder), file.parent if file else folder, folder}):
        if (beside / ".env").is_file():
            found = _read_dotenv(beside / ".env")
            layers.append(_build_variables_layer(_format_path(beside / ".env"), beside, found))
            variables.update(found)
    layers.append(_build_variables_layer("the environment", Path.cwd(), os.environ))
    return SavedSettings(
        tuple(layers),
        {**variables, **{name: value for name, value in os.environ.items() if value or name not in variables}},
        variables,
    )


def find_project_root(folder: Path) -> Path:
    """Return the nearest folder at or above `folder` that has a `pyproject.toml` or `.git`, or else `folder`.

    The search stops below the home folder.
    """
    marked = (
        above
        for above in _list_folders_below_home(folder)
        if (above / "pyproject.toml").is_file() or (above / ".git").exists()
    )
    return next(marked, folder)


def _list_folders_in_repository(folder: Path) -> list[Path]:
    """List `folder` and its parents, up to the top of its repository or project."""
    top = next(
        (above for above in _list_folders_below_home(folder) if (above / ".git").exists()), find_project_root(folder)
    )
    return [above for above in (folder, *folder.parents) if above.is_relative_to(top)]


def _list_folders_below_home(folder: Path) -> Iterator[Path]:
    """Yield `folder` and its parents, except the home folder and those above it."""
    home = Path(os.path.expanduser("~")).resolve()
    return (above for above in (folder, *folder.parents) if not home.is_relative_to(above))


def _read_dotenv(file: Path) -> dict[str, str]:
    """Read the variables of a `.env` file.

    A line that cannot be parsed is an error if it sets one of Evolve's variables, so that a budget or a key is never
    lost. Such lines of other programs are skipped.
    """
    readable = []
    for binding in parse_stream(io.StringIO(read_settings_text(file))):
        text = binding.original.string
        if not binding.error and (binding.key or "_").isidentifier():
            readable.append(text)
        elif meant := _OWN_VARIABLE.search(text):
            line = binding.original.line + text.count("\n", 0, meant.start(1))
            raise InvalidConfigError(
                f"{_format_path(file)} line {line} cannot be read. Write it as {meant[1]}=value, "
                "and close every quote on it and before it."
            )
        elif not binding.error:
            readable.append(text)
    values = dotenv_values(stream=io.StringIO("".join(readable)))
    for name, value in values.items():
        if name.upper().endswith("_API_KEY") and not (value or "").isascii():
            raise InvalidConfigError(
                f"{name} in {_format_path(file)} has a character that no key has, such as a curly quote or an "
                "invisible space. Paste the key again, with no quotes."
            )
    return {name: value for name, value in values.items() if value is not None}


def _build_variables_layer(origin: str, folder: Path, variables: Mapping[str, str]) -> Layer:
    """Build a layer from the `EVOLVE_` variables that are not blank."""
    named = {name[len(PREFIX) :].lower(): value for name, value in variables.items() if name.upper().startswith(PREFIX)}
    return Layer(origin, folder, {key: value for key, value in named.items() if value.strip()}, variables=True)


def _read_json_layer(file: Path) -> Layer:
    """Read an `evolve.json`, which may have comments and trailing commas."""
    text, name = read_settings_text(file), _format_path(file)
    try:
        values = json5.loads(text, allow_duplicate_keys=False) if text.strip() else {}
        values = json.loads(json.dumps(values))  # json5 leaves an escaped surrogate pair as two characters.
    except RecursionError:
        raise InvalidConfigError(f"{name} is nested too deeply to be settings.") from None
    except ValueError as error:
        problem = re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error))
        raise InvalidConfigError(
            f"{name} {problem}.\nIt should be JSON, in which comments are allowed. "
            "Look there, and just before, for a missing comma, quote or bracket."
        ) from None
    if not isinstance(values, dict):
        raise InvalidConfigError(f'{name} should hold one object of settings, such as {{"iterations": 20}}.')
    return Layer(name, file.parent, values, text)


def read_settings_text(file: Path) -> str:
    """Read a small text file in UTF-8, UTF-16 or UTF-32. Raises `InvalidConfigError` if that fails."""
    try:
        if file.stat().st_size > MAX_SETTINGS_BYTES:
            raise InvalidConfigError(
                f"{_format_path(file)} is past the limit of {MAX_SETTINGS_BYTES >> 10} KiB for settings."
            )
        content = file.read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise InvalidConfigError(f"{_format_path(file)} cannot be read: {error.strerror}.") from error
    except UnicodeError:
        raise InvalidConfigError(f"{_format_path(file)} is not UTF-8 text. Save it as UTF-8.") from None


def _format_path(file: Path) -> str:
    """Return a path for a message, relative to the current folder if it is inside it."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
