"""Sums up the values that one argument or result takes: their types, sizes and ranges, and the start of one."""

import math
import os
import sys
from itertools import islice
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from evolve.masking import find_passwords, looks_random, names_a_credential

_MAX_DEPTH, _MAX_KINDS, _MAX_FIELDS, _MAX_ITEMS = 4, 3, 8, 24
_MAX_ARRAY_ITEMS = 100_000
_SAMPLE_ITEMS, _SAMPLE_TEXT, _SAMPLE_CHARACTERS = 3, 40, 120
_SHORTEST_SECRET = 8
_COLLECTIONS = (list, tuple, set, frozenset)
_ITEM, _KEY = "[item]", "[key]"


class ValueSummary:
    """What some values have in common. Reading them runs none of the user's code and uses up no iterator."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, int], _Kind] = {}

    def add(self, value: Any, depth: int = 0, *, keeps_numbers: bool = True) -> int:
        """Take in a value, and return how many values were looked at for that."""
        name, sizes, parts = _take_apart(value)
        key = (name, len(sizes))
        if key not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            return 1
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind(name, sizes))
        kind.sizes = [(min(low, size), max(high, size)) for (low, high), size in zip(kind.sizes, sizes, strict=True)]
        work = 1
        if keeps_numbers and (numbers := _read_numbers(value)):
            kind.low, kind.high = min(kind.low, numbers[0]), max(kind.high, numbers[1])
            kind.numbers += numbers[2]
            work += 10 + numbers[2] // 1000 if sizes else 0
        # The fields of one of the scorer's objects may hold its answers, so only their types and sizes are kept.
        keeps_numbers &= issubclass(type(value), (dict, *_COLLECTIONS))
        for label, part in parts if depth < _MAX_DEPTH else ():
            if label in kind.parts or len(kind.parts) < _MAX_FIELDS:
                summary = kind.parts.get(label) or kind.parts.setdefault(label, ValueSummary())
                work += summary.add(part, depth + 1, keeps_numbers=keeps_numbers and not names_a_credential(label))
        return work

    def describe(self, least_numbers: float) -> str:
        """Describe the values in a phrase. A range is given only if it covers at least `least_numbers` numbers."""
        return " or ".join(kind.describe(least_numbers) for kind in self._kinds.values())


class _Kind:
    """The values of one type."""

    def __init__(self, name: str, sizes: tuple[int, ...]) -> None:
        self.name = name
        self.sizes = [(size, size) for size in sizes]
        self.low, self.high, self.numbers = math.inf, -math.inf, 0
        self.parts: dict[str, ValueSummary] = {}

    def describe(self, least_numbers: float) -> str:
        """Describe the values in a phrase."""
        text, sizes = self.name, [str(low) if low == high else f"{low} to {high}" for low, high in self.sizes]
        if sizes:
            is_array = self.name.endswith(("array", "DataFrame", "Series", "Tensor"))
            text += f" of shape ({', '.join(sizes)})" if is_array else f" of length {sizes[0]}"
        if self.numbers >= least_numbers:
            low, high = (f"{each:.4g}" if isinstance(each, float) else str(each) for each in (self.low, self.high))
            text += f" equal to {low}" if self.low == self.high else f" from {low} to {high}"
        labels = {_ITEM: "each ", _KEY: "keys "}
        parts = [
            labels.get(label, "" if label.isdecimal() else f"{label}: ") + part.describe(least_numbers)
            for label, part in self.parts.items()
        ]
        return f"{text} ({'; '.join(parts)})" if parts else text


def _take_apart(value: Any) -> tuple[str, tuple[int, ...], list[tuple[str, Any]]]:
    """Return a value's type in words, its sizes, and some of its parts, each with a label."""
    kind = type(value)
    if _is_array(value):
        return f"{value.dtype} array", value.shape, []
    if kind.__module__.startswith(("pandas", "torch")) and kind.__name__ in ("DataFrame", "Series", "Tensor"):
        return kind.__name__, tuple(value.shape), []
    if kind in (str, bytes, bytearray, range):
        return kind.__name__, (len(value),), []
    if issubclass(kind, dict):
        pairs = list(islice(dict.items(value), _MAX_ITEMS))
        if 0 < len(pairs) <= _MAX_FIELDS and all(_is_field_name(key) for key, _ in pairs):
            return kind.__name__, (), [(repr(key)[1:-1], item) for key, item in pairs]
        parts = [part for key, item in pairs for part in ((_KEY, key), (_ITEM, item))]
        return kind.__name__, (dict.__len__(value),), parts
    if issubclass(kind, tuple) and 0 < tuple.__len__(value) <= _MAX_FIELDS:
        labels = getattr(kind, "_fields", None) or map(str, range(_MAX_FIELDS))
        return kind.__name__, (), list(zip(labels, tuple.__iter__(value), strict=False))
    if kind in _COLLECTIONS:
        step = max(1, math.ceil(len(value) / _MAX_ITEMS))
        items = value[::step] if kind in (list, tuple) else islice(value, _MAX_ITEMS)
        return kind.__name__, (len(value),), [(_ITEM, item) for item in items]
    if value is None or kind in (FunctionType, MethodType, GeneratorType):
        return "None" if value is None else kind.__name__, (), []
    if kind.__module__.startswith("evolve.executor"):  # It stands for an object in the other process.
        return "object", (), []
    try:
        fields = object.__getattribute__(value, "__dict__")
    except AttributeError:
        fields = {}
    public = ((f".{name}", item) for name, item in fields.items() if _is_field_name(name) and name[0] != "_")
    return kind.__name__, (), list(islice(public, _MAX_FIELDS))


def _is_field_name(key: object) -> bool:
    return type(key) is str and key.isidentifier() and len(key) <= _SAMPLE_TEXT and not _may_be_secret(key)


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_numpy_number(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "generic", ())) and value.dtype.kind in "iuf"


def _read_numbers(value: Any) -> tuple[float, float, int] | None:
    """Return the least and the greatest number in a number or an array, and how many it holds."""
    if _is_array(value) and value.dtype.kind in "iuf":
        some = value.flat[:: max(1, value.size // _MAX_ARRAY_ITEMS)]
        some = some[some == some]
        return (some.min().item(), some.max().item(), some.size) if some.size else None
    value = value.item() if _is_numpy_number(value) else value
    is_number = (type(value) is float and value == value) or (type(value) is int and abs(value) < 10**20)
    return (value, value, 1) if is_number else None


def format_sample(value: Any, depth: int = 0) -> str:
    """Return the start of a plain value as Python would write it, with `...` for all that is left out."""
    kind = type(value)
    if value is None or kind is bool:
        return repr(value)
    if kind is str:
        start = "" if _may_be_secret(value) else repr(value[:_SAMPLE_TEXT])
        return start if start and len(value) <= _SAMPLE_TEXT else f"{start}..."
    if not _is_array(value) and (numbers := _read_numbers(value)):
        return f"{numbers[0]:.4g}" if isinstance(numbers[0], float) else str(numbers[0])
    if depth >= _MAX_DEPTH or not (kind is dict or kind in _COLLECTIONS or (_is_array(value) and value.ndim)):
        return "..."
    parts: list[str] = []
    for item in islice(value, _SAMPLE_ITEMS):
        part = format_sample(item, depth + 1)
        if kind is dict:
            is_secret = type(item) is str and names_a_credential(item)
            part += f": {'...' if is_secret else format_sample(value[item], depth + 1)}"
        if sum(map(len, parts)) + len(part) > _SAMPLE_CHARACTERS:
            break
        parts.append(part)
    opening, closing = "{}" if kind in (dict, set, frozenset) else "()" if kind is tuple else "[]"
    return opening + ", ".join([*parts, "..."] if len(parts) < len(value) else parts) + closing


def _may_be_secret(text: str) -> bool:
    """Tell whether a text starts with a credential or a variable's value. Once it is cut, no mask would know it."""
    start = text[: 10 * _SAMPLE_TEXT]
    values = (value[:_SAMPLE_TEXT] for value in os.environ.values() if len(value) >= _SHORTEST_SECRET)
    return len(start) >= _SHORTEST_SECRET and (
        looks_random(start) or bool(find_passwords(start)) or any(value in start for value in values)
    )
