"""Turns any value into plain data, and describes where two such values differ.

The format is pickle's, for its speed. The reader imports nothing, and builds only the classes that it is given.
"""

import cmath
import dataclasses
import dis
import enum
import inspect
import io
import os
import pickle
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from evolve.scorers.function.sandboxed.calls import MOST_ITEMS, is_own
from evolve.scorers.function.sandboxed.messages import SINGLE_TOLERANCE, SLACK, TOLERANCE


def dumps(value: object) -> bytes:
    """The value may hold Python's own plain types, counters, named tuples and dataclasses."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def loads(data: bytes, *records: type) -> Any:
    """Raises `pickle.UnpicklingError` if the data is broken, or names a function or a class outside `records`."""
    builders = {(kind.__module__, kind.__qualname__): kind for kind in (complex, Counter, *records)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Callable[..., object]:
            """Never the class itself, whose methods a pickle could replace."""
            if (kind := builders.get((module, name))) is None:
                raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
            return (lambda fields: kind(**fields)) if is_dataclass(kind) else (lambda *parts: kind(*parts))

    try:
        return Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # Broken data can raise almost anything.
        raise pickle.UnpicklingError(str(error)) from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Writes a record as a call of its class, since the reader hands out only something to call."""
        if isinstance(value, tuple):
            return type(value), tuple(value)
        if is_dataclass(type(value)):
            return type(value), (vars(value),)
        return NotImplemented


SAME_AS, SHARES_MEMORY = "the same object as", "a view of"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MOST_ARRAYS = 8


class Node(NamedTuple):
    kind: str
    parts: list[Any]
    labels: list[str] | None = None
    """How each part is reached, such as `.name`. Without them it is by position."""
    coarse: bool = False
    """Whether its floats have fewer than 64 bits."""


class Painter:
    """One painter does all the values of a call, and so sees which of them are one object."""

    def __init__(self, *, consumes: bool = True) -> None:
        """Looking at an iterator's items uses it up, which only `consumes` allows."""
        self._consumes = consumes
        self.opaque: set[str] = set()
        """The kinds of value that it could not look into."""
        self.largest = 0.0
        """The greatest size of any finite float so far."""
        self.nans = 0
        self._seen: dict[int, tuple[str, object]] = {}
        self._arrays: list[tuple[str, Any]] = []

    def paint(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            if kind is float and self.largest < abs(value) < float("inf"):
                self.largest = abs(value)
            self.nans += kind is float and value != value
            return value
        if (flat := self._flat(value, where)) is not None:
            return flat
        if id(value) in self._seen:
            return Node(SAME_AS, [self._seen[id(value)][0]])
        if not _is_immutable(value):
            self._seen[id(value)] = (where, value)  # Held, so that no later object gets its id.
        return self._library(value, where) or self._whole(value, where)

    def items(self, iterator: Iterator[Any], where: str) -> Node:
        """They are gathered before they are looked at, as a caller's `list()` would."""
        items, ending = list[Any](), []
        try:
            items.extend(islice(iterator, MOST_ITEMS))
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            ending = [Node(f"raises {type(error).__name__}", [without_addresses(str(error))] * is_deliberate(error))]
        return Node("iterator", self._parts(items, where) + ending)

    def _flat(self, value: Any, where: str) -> Any:
        """A value that has no identity worth comparing."""
        package = type(value).__module__.partition(".")[0]
        if package == "numpy" and isinstance(value, sys.modules["numpy"].generic):
            if isinstance(value, float | str):
                return self.paint(value.item(), where)  # type: ignore[union-attr]
            return Node(f"numpy.{value.dtype}", [self.paint(value.item(), where)], coarse=_is_coarse(value.dtype))
        if isinstance(value, enum.Enum | Decimal | range | re.Pattern | re.Match | type | ModuleType):
            return Node(repr(value).partition(" from ")[0], [])
        if package in ("datetime", "fractions", "pathlib", "uuid") or type(value).__module__.startswith("pandas._libs"):
            return Node(without_addresses(repr(value)), [])
        if inspect.isroutine(value) or isinstance(value, partial):
            self.opaque.add("a function")
            return Node("a function", [])
        return None

    def _library(self, value: Any, where: str) -> Node | None:
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if numpy and isinstance(value, numpy.ndarray):
            kind = f"{type(value).__name__}[{value.dtype}, {'x'.join(map(str, value.shape))}]"
            parts = self._parts(numpy.asanyarray(value).flatten().tolist(), where)
            parts += [Node(SHARES_MEMORY, [at]) for at, other in self._arrays if numpy.may_share_memory(value, other)]
            self._arrays += [(where, value)] * (len(self._arrays) < _MOST_ARRAYS)
            return Node(kind, parts, coarse=_is_coarse(value.dtype))
        if pandas and isinstance(value, pandas.DataFrame):
            columns = [(f"[{name!r}]", self._column(column, where)) for name, column in value.items()]
            axes = [(f".{axis}", self._column(getattr(value, axis), where)) for axis in ("columns", "index")]
            return _labelled("DataFrame", axes + columns)
        if pandas and isinstance(value, pandas.Series):
            parts = [(".name", self.paint(value.name, where)), (".index", self._column(value.index, where))]
            return _labelled("Series", [*parts, (".values", self._column(value, where))])
        return self._column(value, where) if pandas and isinstance(value, pandas.Index) else None

    def _column(self, column: Any, where: str) -> Node:
        names = f" named {list(column.names)}" if any(getattr(column, "names", ())) else ""
        dtype = repr(column.dtype) if hasattr(column.dtype, "categories") else str(column.dtype)
        return Node(dtype + names, self._parts(column.tolist(), where), coarse=_is_coarse(column.dtype))

    def _whole(self, value: Any, where: str) -> Node:
        kind = type(value)
        attributes = [(f".{name}", self.paint(each, f"{where}.{name}")) for name, each in _attributes(value)]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not attributes:
            return self.items(value, where) if self._consumes else Node(without_addresses(repr(value)), [])
        content = self._content(value, where)
        if content is not None and not attributes:
            return content
        if content is None and not attributes and kind is not object:
            content = self._reduced(value, where)
        return _labelled(kind.__qualname__, [("", content)] * (content is not None) + attributes)

    def _content(self, value: Any, where: str) -> Node | None:
        name = type(value).__qualname__
        if isinstance(value, dict) or (isinstance(value, Mapping) and type(value).__module__ == "builtins"):
            pairs = [(shown(self.paint(key, where), 10_000), item) for key, item in value.items()]
            return _labelled(name, [(f"[{key}]", self.paint(item, f"{where}[{key:.40}]")) for key, item in pairs])
        if isinstance(value, set | frozenset):
            return Node(name, sorted((Painter().paint(item, where) for item in value), key=_order))
        if isinstance(value, list | tuple | deque | bytearray):
            bound = getattr(value, "maxlen", None)
            return Node(name if bound is None else f"{name} of at most {bound}", self._parts(value, where))
        if isinstance(value, KeysView | ValuesView | type({}.items())) and type(value).__module__ == "builtins":
            return Node(name, self._parts(value, where))
        if isinstance(value, BaseException):
            return Node(name, self._parts(value.args, where))
        if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
            return Node(name, [value.getvalue(), value.tell()])
        base = next((base for base in (str, bytes, int, float) if isinstance(value, base)), None)
        return Node(name, [base.__getnewargs__(value)[0]]) if base else None

    def _reduced(self, value: Any, where: str) -> Node:
        """An object that is written in C shows its state only to pickle."""
        with suppress(Exception):
            if isinstance(reduced := value.__reduce_ex__(4), tuple):
                return Node("state", self._parts(reduced[1:], where))
        self.opaque.add(f"a {type(value).__qualname__}")
        return Node("state", [])

    def _parts(self, items: Iterable[Any], where: str) -> list[Any]:
        return [
            item if type(item) in (int, str) else self.paint(item, f"{where}[{number}]")
            for number, item in enumerate(items)
        ]


def shown(portrait: Any, room: int = 200) -> str:
    """Much as `repr` would show the value."""
    if not isinstance(portrait, Node):
        is_huge = type(portrait) is int and portrait.bit_length() > 2000
        text = hex(portrait) if is_huge else repr(portrait)
        return text if len(text) <= room else f"{text[:room]}..."
    if portrait.kind in (SAME_AS, SHARES_MEMORY):
        return f"{portrait.kind} {portrait.parts[0]}"
    parts: list[str] = []
    for number, part in enumerate(portrait.parts):
        if room <= 0:
            parts.append(f"... {len(portrait.parts) - number} more")
            break
        label = portrait.labels[number] if portrait.labels else ""
        label = f"{label[1:-1]}: " if label.startswith("[") else f"{label[1:]}=" * bool(label)
        parts.append(label + shown(part, room))
        room -= len(parts[-1]) + 2
    ends = {"list": "[]", "tuple": "()", "dict": "{}"}.get(portrait.kind)
    if ends:
        return ends[0] + ", ".join(parts) + "," * (ends == "()" and len(parts) == 1) + ends[1]
    return f"{portrait.kind}({', '.join(parts)})" if parts or portrait.kind.isidentifier() else portrait.kind


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` in the project made it. Only then is its message the code's own, and not Python's."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None:
        return False
    code = trace.tb_frame.f_code
    return (
        is_own(code.co_filename, os.getcwd() + os.sep) and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    )


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def _labelled(kind: str, parts: list[tuple[str, Any]]) -> Node:
    return Node(kind, [part for _, part in parts], [label for label, _ in parts])


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Without what `cached_property` has filled in, which depends only on what was looked at."""
    kind = type(value)
    if kind.__module__ == "builtins" and not isinstance(value, BaseException):
        return []
    found = dict(getattr(value, "__dict__", {}))
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots = (name for name, each in vars(base).items() if inspect.ismemberdescriptor(each))
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return sorted(
        (name, each)
        for name, each in found.items()
        if not str(name).endswith("__") and not isinstance(getattr(kind, name, None), cached_property)
    )


def _is_immutable(value: Any) -> bool:
    is_frozen = dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen  # noqa: B009
    return is_frozen or isinstance(value, tuple | frozenset | str | bytes | int | float)


def _is_coarse(dtype: Any) -> bool:
    return str(dtype).lower() in ("float16", "float32", "complex64")


def _order(portrait: Any) -> tuple[int, Any]:
    return (0, portrait) if type(portrait) in (int, float) and portrait == portrait else (1, shown(portrait, 10_000))


@dataclass(frozen=True)
class Tolerance:
    share: float = 0.0
    slack: float = 0.0

    @classmethod
    def after(cls, largest: float) -> "Tolerance":
        """Rounding errors grow with the numbers that went in, even where they cancel to a small result."""
        return cls(TOLERANCE, SLACK * (largest or 1))

    def coarser(self) -> "Tolerance":
        if self.share != TOLERANCE:
            return self
        return Tolerance(SINGLE_TOLERANCE, self.slack / SLACK * SINGLE_TOLERANCE)


def difference(new: Any, old: Any, where: str, tolerance: Tolerance) -> str | None:
    if not isinstance(new, Node) or not isinstance(old, Node):
        return None if _agree(new, old, tolerance) else _both(new, old, where)
    if new.kind != old.kind:
        return _both(new, old, where)
    if new.labels != old.labels:
        is_shuffled = sorted(new.labels or ()) == sorted(old.labels or ())
        return _both(new, old, where) + (" (the order differs)" if is_shuffled else _lone_key(new, old))
    tolerance = tolerance.coarser() if old.coarse else tolerance
    for number, (one, other) in enumerate(zip(new.parts, old.parts, strict=False)):
        if type(one) is type(other) and type(one) is not Node and one == other:
            continue
        if found := difference(one, other, where + (old.labels[number] if old.labels else f"[{number}]"), tolerance):
            is_brief = len(shown(new)) + len(shown(old)) < 120
            return _both(new, old, where) if is_brief and shown(new) != shown(old) else found
    if len(new.parts) == len(old.parts):
        return None
    is_long = min(len(new.parts), len(old.parts)) > 20
    return (
        f"{where} has {len(new.parts)} items, where the original's has {len(old.parts)}"
        if is_long
        else _both(new, old, where)
    )


def _agree(new: Any, old: Any, tolerance: Tolerance) -> bool:
    """An integer may stand for a float, as `sum([])` does, but never a float for an integer."""
    if type(old) not in (float, complex) or type(new) not in (type(old), int):
        return type(new) is type(old) and bool(new == old)
    if new == old or (new != new and old != old):
        return True
    if type(new) is int and new.bit_length() > 1000:
        return False
    return cmath.isclose(new, old, rel_tol=tolerance.share, abs_tol=tolerance.slack)


def _both(new: Any, old: Any, where: str) -> str:
    if isinstance(new, str) and isinstance(old, str) and shown(new) == shown(old):
        at = next((at for at, pair in enumerate(zip(new, old, strict=False)) if len(set(pair)) > 1), len(old) - 20)
        return _both(new[max(0, at - 20) :][:100], old[max(0, at - 20) :][:100], f"{where}, near character {at},")
    return f"{where} is {shown(new)}, where the original's is {shown(old)}"


def _lone_key(new: Node, old: Node) -> str:
    lone = sorted(set(new.labels or ()) ^ set(old.labels or ()))
    return f" (only one has {lone[0]:.100})" if lone and new.labels and old.labels else ""
