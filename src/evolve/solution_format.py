"""The text in which a solution crosses between processes, and in which it is stored.

It is JSON, so reading what a candidate made runs none of its code. Lists and single values stand as they are. Any
other value is an object whose `type` says what to rebuild from its `items`.

A sandbox imports this module, so it may use only the standard library. NumPy is imported only to rebuild an array.
"""

import json
import re
import sys
from typing import Any

MAX_SOLUTION_BYTES = 4 << 20
_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DTYPE = re.compile(r"bool|(u?int|float|complex)\d+")
_PARTS_DESCRIBED, _DEPTH_DESCRIBED, _LONGEST_DESCRIPTION = 8, 3, 400


class NotASolutionError(ValueError):
    """A value cannot be kept. The text completes the sentence "The solution ..."."""


class SolutionTooLargeError(NotASolutionError):
    """A value is past `MAX_SOLUTION_BYTES`."""

    def __init__(self) -> None:
        super().__init__(f"is past the limit of {MAX_SOLUTION_BYTES >> 20} MiB as JSON")


def encode_solution(value: object) -> str:
    """Return a value as text. Raises `NotASolutionError` if it is too large, or is not plain data and arrays."""
    try:
        text = json.dumps(_Encoder().encode(value), separators=(",", ":"))
    except RecursionError:
        raise NotASolutionError("is nested too deeply, or contains itself") from None
    except NotASolutionError:
        raise
    except ValueError:
        raise NotASolutionError("holds a whole number with too many digits") from None
    if len(text) > MAX_SOLUTION_BYTES:
        raise SolutionTooLargeError
    return text


def decode_solution(text: str) -> Any:
    """Return a new copy of the value that was encoded, with its tuples, sets and arrays."""
    return json.loads(text, object_hook=_rebuild)


def to_plain_solution(text: str) -> Any:
    """Return the value as JSON can hold it. Arrays, tuples and sets become lists, and keys become strings."""
    return json.loads(text, object_hook=_flatten)


def describe_solution(text: str) -> str:
    """Return the value's type and shape in one line."""
    value = json.loads(text)
    descriptions = (_describe(value, depth) for depth in range(_DEPTH_DESCRIBED, -1, -1))
    return next((each for each in descriptions if len(each) <= _LONGEST_DESCRIPTION), "a value")


class _Encoder:
    """Converts one value, and gives up as soon as it is sure to be too large."""

    def __init__(self) -> None:
        self._room = MAX_SOLUTION_BYTES // 2  # An item takes a character and a comma at least.

    def encode(self, value: Any) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")  # `isinstance` would ask a proxy for its class.
        if kind in _SCALARS:
            return value
        if numpy and issubclass(kind, numpy.ndarray) and _DTYPE.fullmatch(value.dtype.name):
            if value.size > self._room:
                raise SolutionTooLargeError
            items = self._encode_items(numpy.asarray(value).ravel().tolist())
            return {"type": "array", "dtype": value.dtype.name, "shape": value.shape, "items": items}
        if numpy and issubclass(kind, numpy.generic) and type(value.item()) is not kind:
            return self.encode(value.item())
        if issubclass(kind, list):
            return self._encode_items(value)
        if issubclass(kind, dict):
            return {"type": "dict", "keys": self._encode_items(value), "items": self._encode_items(value.values())}
        if kind is complex:
            return {"type": "complex", "items": [value.real, value.imag]}
        for name, collection in _COLLECTIONS.items():
            if issubclass(kind, collection):
                return {"type": name, "items": self._encode_items(value)}
        raise NotASolutionError(f"holds a {kind.__name__}, which is neither JSON data nor an array of numbers")

    def _encode_items(self, items: Any) -> list[Any]:
        self._room -= len(items)
        if self._room < 0:
            raise SolutionTooLargeError
        return list(items) if set(map(type, items)) <= _SCALARS else [self.encode(item) for item in items]


def _rebuild(node: dict[str, Any]) -> Any:
    kind, items = node["type"], node["items"]
    if kind == "array":
        import numpy

        return numpy.array(items, node["dtype"]).reshape(node["shape"])
    if kind == "dict":
        return dict(zip(node["keys"], items, strict=True))
    return complex(*items) if kind == "complex" else _COLLECTIONS[kind](items)


def _flatten(node: dict[str, Any]) -> Any:
    kind, items = node["type"], node["items"]
    if kind == "dict":
        keys = (key if isinstance(key, str) else json.dumps(key) for key in node["keys"])
        return dict(zip(keys, items, strict=True))
    if kind != "array" or not items:
        return items
    for length in node["shape"][:0:-1]:
        items = [items[start : start + length] for start in range(0, len(items), length)]
    return items if node["shape"] else items[0]


def _describe(node: Any, depth: int) -> str:
    if type(node) in _SCALARS:
        return "None" if node is None else type(node).__name__
    kind, items = ("list", node) if type(node) is list else (node["type"], node["items"])
    if kind == "array":
        return f"{node['dtype']} array of shape {tuple(node['shape'])}"
    if kind == "complex" or not depth:
        return str(kind)
    if not items:
        return f"empty {kind}"
    parts = [_describe(item, depth - 1) for item in items]
    if kind == "dict" and len(items) <= _PARTS_DESCRIBED:
        return "{" + ", ".join(f"{key!r:.40}: {part}" for key, part in zip(node["keys"], parts, strict=True)) + "}"
    if kind == "tuple" and len(items) <= _PARTS_DESCRIBED:
        return f"tuple ({', '.join(parts)})"
    each = f"each {parts[0]}" if len(set(parts)) == 1 else f"the first {parts[0]}"
    return f"{kind} of {len(items)} ({each})"
