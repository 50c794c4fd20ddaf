"""Converts dataclasses to and from JSON, and reads and writes files that each hold one versioned record.

A sandbox's worker imports this module, so it may use only the standard library.
"""

import base64
import json
import math
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from evolve.errors import DatabaseError

_Data = TypeVar("_Data")

RECORD_FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def to_json(value: object) -> str:
    """Return a value as one line of ASCII JSON. NaN and infinity become `null`."""
    return json.dumps(to_plain(value), allow_nan=False)


def to_plain(value: object) -> Any:
    """Convert a value to dicts, lists and single values that JSON can hold.

    NaN and infinity become `None`, and a value of an unknown type becomes its text.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {key: to_plain(getattr(value, name)) for key, (name, _) in _get_stored_fields(type(value)).items()}  # type: ignore[arg-type]
    return str(value)


def to_lossless_json(value: object) -> str:
    """Return a value as one line of JSON that `from_plain(..., strict=True)` reads back unchanged.

    Unlike `to_json`, it keeps NaN and infinity, which only Python's `json` reads. Bytes are written as base64.
    """
    return json.dumps(value, default=_encode_object)


def from_plain(kind: type[_Data], data: Mapping[str, Any], *, strict: bool = False) -> _Data:
    """Build the dataclass `kind` from parsed JSON. A missing field takes its default.

    By default the data is a stored record, which another release may have written: unknown keys are ignored, single
    values are not checked, and `null` in a float field becomes NaN.

    Use `strict` for what another process sends, such as a sandbox. An unknown key then raises `KeyError`, and a value
    that does not match its field's annotation raises `TypeError` or `ValueError`.
    """
    stored = _get_stored_fields(kind)  # type: ignore[arg-type]
    values = {}
    for key, value in (_require_type(data, dict) if strict else data).items():
        if strict or key in stored:
            name, hint = stored[key]
            values[name] = _read_value(hint, value, strict)
    return kind(**values)


def _read_value(hint: Any, value: Any, strict: bool) -> Any:
    """Convert one parsed JSON value to the type `hint`."""
    if type(value) is hint or hint is Any:
        return value
    if not strict and not isinstance(value, list | dict):
        return math.nan if value is None and hint is float else value
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return None if value is None else _read_value(arguments[0], value, strict)
    if origin is Literal:
        return arguments[arguments.index(value)]
    if origin in (tuple, list, set, frozenset):
        return origin(_read_value(arguments[0], item, strict) for item in _require_type(value, list))
    if origin is not None:
        return {key: _read_value(arguments[1], item, strict) for key, item in _require_type(value, dict).items()}
    if hint is bytes:
        return base64.b64decode(value)
    if hint is Path:
        return Path(value)
    if isinstance(hint, type) and is_dataclass(hint):
        return from_plain(hint, _require_type(value, dict), strict=strict)
    return _require_type(value, int | float if hint is float else hint)


def _require_type(value: Any, kind: Any) -> Any:
    """Return `value`, or raise `TypeError` if it is not an instance of `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind}, got {type(value).__name__}")
    return value


def _encode_object(value: Any) -> Any:
    """Convert bytes, a mapping or a dataclass to something that `json` can write."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    kind: type = type(value)
    return {key: getattr(value, name) for key, (name, _) in _get_stored_fields(kind).items()}


@cache
def _get_stored_fields(kind: type) -> dict[str, tuple[str, Any]]:
    """Map each key of a record to its field's name and type. A field's metadata may give the key, as `stored_as`."""
    hints = get_type_hints(kind)
    return {field.metadata.get("stored_as", field.name): (field.name, hints[field.name]) for field in fields(kind)}


def write_record(file: Path, record: object) -> None:
    """Write a dataclass to a file atomically, so that a reader never sees half a record."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps({"format": RECORD_FORMAT_VERSION, **to_plain(record)}))
    draft.replace(file)


def read_record(file: Path, kind: type[_Record], *, remedy: str) -> _Record | None:
    """Read the dataclass that `write_record` wrote, or return `None` if there is no such file.

    Raise `DatabaseError` if the file is too new or damaged. For a damaged file, the message ends with `remedy`.
    """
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
    """Turn an `OSError` in the block into a `DatabaseError` that says that `what` is kept in `folder`."""
    try:
        yield
    except OSError as error:
        raise DatabaseError(f"Cannot write to {folder}: {error.strerror}. {what} are kept there.") from error
