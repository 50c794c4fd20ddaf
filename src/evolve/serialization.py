"""Converts dataclasses to and from JSON, and reads and writes files that each hold one versioned record.

A sandbox's worker imports this module, so it may use only the standard library.
"""

import base64
import json
import math
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from evolve.errors import DatabaseError

_Data = TypeVar("_Data")
_Reader = Callable[[Any], Any]

RECORD_FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def to_json(value: object) -> str:
    """Return a value as one line of ASCII JSON. NaN and infinity become `null`."""
    try:
        return _ENCODER.encode(value)
    except (ValueError, TypeError):  # It has a number or a key that JSON cannot hold, which is rare.
        return _ENCODER.encode(to_plain(value))


def to_plain_fields(record: object) -> dict[str, Any]:
    """Return the fields of a dataclass as they are, each under the key that it is stored by."""
    kind: type = type(record)
    return {key: getattr(record, name) for key, name in _get_stored_names(kind).items()}


def _simplify(value: object) -> object:
    """Convert what `json` cannot write by one level, in the way of `to_plain`."""
    if hasattr(type(value), "__dataclass_fields__"):
        return to_plain_fields(value)
    return to_plain(value)


_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, default=_simplify)


def to_plain(value: object) -> Any:
    """Convert a value to dicts, lists and single values that JSON can hold.

    NaN and infinity become `None`, and a value of an unknown type becomes its text.
    """
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {key: to_plain(getattr(value, name)) for key, name in _get_stored_names(type(value)).items()}  # type: ignore[arg-type]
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
    stored = _get_field_readers(kind, strict)  # type: ignore[arg-type]
    values = {}
    for key, value in (_require_type(data, dict) if strict else data).items():
        if strict or key in stored:
            name, hint, read = stored[key]
            values[name] = value if type(value) is hint else read(value)
    return kind(**values)


@cache
def _get_field_readers(kind: type, strict: bool) -> dict[str, tuple[str, Any, _Reader]]:
    """Map each key of a record to its field's name and type, and the function that reads its value."""
    hints = get_type_hints(kind)
    return {
        key: (name, hints[name], _make_reader(hints[name], strict)) for key, name in _get_stored_names(kind).items()
    }


def _make_reader(hint: Any, strict: bool) -> _Reader:
    """Return the function that converts one parsed JSON value to the type `hint`."""
    if hint is Any:
        return lambda value: value
    convert = _make_converter(hint, strict)

    def read(value: Any) -> Any:
        if type(value) is hint:
            return value
        if strict or isinstance(value, (list, dict)):
            return convert(value)
        return math.nan if value is None and hint is float else value

    return read


def _make_converter(hint: Any, strict: bool) -> _Reader:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (Union, types.UnionType):
        read = _make_reader(arguments[0], strict)
        return lambda value: None if value is None else read(value)
    if origin in (tuple, list, set, frozenset):
        read = _make_reader(arguments[0], strict)
        return lambda value: origin(map(read, _require_type(value, list)))
    if origin is not None:
        read = _make_reader(arguments[-1], strict)
        return lambda value: {key: read(item) for key, item in _require_type(value, dict).items()}
    if hint is bytes:
        return base64.b64decode
    if hint is Path:
        return Path
    if isinstance(hint, type) and is_dataclass(hint):
        return lambda value: from_plain(hint, _require_type(value, dict), strict=strict)
    return lambda value: _require_type(value, int | float if hint is float else hint)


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
    return to_plain_fields(value)


@cache
def _get_stored_names(kind: type) -> dict[str, str]:
    """Map each key of a record to its field's name. A field's metadata may give the key, as `stored_as`."""
    return {field.metadata.get("stored_as", field.name): field.name for field in fields(kind)}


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
