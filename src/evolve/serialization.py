"""Dataclasses as strict JSON, and files that each hold one versioned record."""

import json
import math
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from evolve.errors import DatabaseError

_Data = TypeVar("_Data")


def to_json(value: object) -> str:
    """One line of ASCII. NaN and infinity become `null`."""
    return json.dumps(plain(value), allow_nan=False)


def plain(value: object) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {key: plain(getattr(value, name)) for key, (name, _) in _stored_fields(type(value)).items()}  # type: ignore[arg-type]
    return str(value)


def from_plain(kind: type[_Data], data: Mapping[str, Any]) -> _Data:
    """The reverse of `plain`. A missing field takes its default, so a field can be added without a migration."""
    stored = _stored_fields(kind)  # type: ignore[arg-type]
    return kind(**{name: _typed(hint, data[key]) for key, (name, hint) in stored.items() if key in data})


def _typed(hint: Any, value: Any) -> Any:
    if value is None:
        return math.nan if hint is float else None
    if not isinstance(value, list | dict) or hint is Any:
        return value
    if get_origin(hint) in (Union, types.UnionType):
        hint = get_args(hint)[0]
    if isinstance(value, list):
        return get_origin(hint)(_typed(get_args(hint)[0], item) for item in value)
    if get_origin(hint):
        return {key: _typed(get_args(hint)[1], item) for key, item in value.items()}
    return from_plain(hint, value)


@cache
def _stored_fields(kind: type) -> dict[str, tuple[str, Any]]:
    """Map each key of a record to its field's name and type. A field's metadata may give the key, as `stored_as`."""
    hints = get_type_hints(kind)
    return {field.metadata.get("stored_as", field.name): (field.name, hints[field.name]) for field in fields(kind)}


RECORD_FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def write_record(file: Path, record: object) -> None:
    """A reader finds the old record or the new one, never a part."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps({"format": RECORD_FORMAT_VERSION, **plain(record)}))
    draft.replace(file)


def read_record(file: Path, kind: type[_Record], *, remedy: str) -> _Record | None:
    """`None` if there is no such file. `remedy` is said of one that is damaged."""
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > RECORD_FORMAT_VERSION:
            raise DatabaseError(f"{file} was written by a newer release of Evolve. Upgrade Evolve.")
        return from_plain(kind, stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DatabaseError(f"{file} is damaged ({error}). {remedy}") from error


@contextmanager
def writing_to(folder: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatabaseError(f"Cannot write to {folder}: {error.strerror}. {what} are kept there.") from error
