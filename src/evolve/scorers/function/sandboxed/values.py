"""Takes a snapshot of any value as plain data, and describes where two snapshots differ.

Snapshots are sent as pickles, for speed. The reader imports nothing, and builds only the classes that it is given.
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
from itertools import count, islice
from types import ModuleType
from typing import Any, NamedTuple

from evolve.scorers.function.sandboxed.calls import MAX_ITERATOR_ITEMS, is_project_file
from evolve.scorers.function.sandboxed.constants import name_constant
from evolve.scorers.function.sandboxed.messages import ABSOLUTE_TOLERANCE, FLOAT32_TOLERANCE, TOLERANCE
from evolve.scorers.function.sandboxed.packing import LOCKS, dump_database
from evolve.scorers.function.sandboxed.stand_ins import StandIn

SAME_AS = "the same object as"
SHARES_MEMORY = "a view of"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({list, tuple, dict})
_SHOWN_BY_REPR = (enum.Enum, Decimal, range, re.Pattern, re.Match, type, ModuleType, StandIn)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MAX_ARRAYS = 8


class Node(NamedTuple):
    """The snapshot of a value that is not a plain number, string, bytes or `None`."""

    kind: str
    parts: list[Any]
    labels: list[str] | None = None
    """How each part is reached, such as `.name`. Without them it is by position."""
    coarse: bool = False
    """Whether its floats have fewer than 64 bits."""


class ValueSnapshotter:
    """Turns values into snapshots that can be compared across processes.

    Use one for all the values of a call, so that it notices when two of them are the same object.
    """

    def __init__(self, *, consumes: bool = True) -> None:
        """Start with no values seen. Iterators are read, which uses them up, only if `consumes` is true."""
        self._consumes = consumes
        self.opaque: set[str] = set()
        """The kinds of value that it could not look into."""
        self.largest = 0.0
        """The greatest size of any finite float so far."""
        self.nans = 0
        self._seen: dict[int, tuple[str, object]] = {}
        self._arrays: list[tuple[str, Any]] = []

    def snapshot(self, value: Any, where: str) -> Any:
        """Return a snapshot of the value. `where` names the value, for later references to the same object."""
        kind = type(value)
        if kind in _PLAIN:
            if kind is float and self.largest < abs(value) < float("inf"):
                self.largest = abs(value)
            if kind is float and value != value:
                self.nans += 1
            return value
        if kind in _CONTAINERS and id(value) not in self._seen:  # Most values are, and need none of the tests below.
            if kind is not tuple:
                self._seen[id(value)] = (where, value)
            return self._snapshot_content(value, where)
        if (flat := self._snapshot_scalar(value, where)) is not None:
            return flat
        if id(value) in self._seen:
            return Node(SAME_AS, [self._seen[id(value)][0]])
        if name_constant(value) and kind in map(type, getattr(value, "__dict__", {}).values()):
            return Node(remove_addresses(repr(value)), [])  # Its links to other constants may be made on first use.
        self._seen[id(value)] = (where, value)  # Held, so that no later object gets its id.
        node = self._snapshot_array(value, where) or self._snapshot_object(value, where)
        if _is_immutable(value):  # Its identity matters only where it holds itself.
            del self._seen[id(value)]
        return node

    def snapshot_iterator(self, iterator: Iterator[Any], where: str) -> Node:
        """Return a snapshot of an iterator's items, and of the error that ends it, if any.

        All the items are collected before any is examined, as a caller's `list()` would do.
        """
        items, ending = list[Any](), []
        try:
            items.extend(islice(iterator, MAX_ITERATOR_ITEMS))
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            message = [remove_addresses(str(error))] if is_deliberate(error) else []
            ending = [Node(f"raises {type(error).__name__}", message)]
        return Node("iterator", self._snapshot_items(items, where) + ending)

    def _snapshot_scalar(self, value: Any, where: str) -> Any:
        """Return a snapshot of a value whose identity does not matter, such as a date, or `None` for any other."""
        package = type(value).__module__.partition(".")[0]
        if package == "numpy" and isinstance(value, sys.modules["numpy"].generic):
            if isinstance(value, float | str):
                return self.snapshot(value.item(), where)  # type: ignore[union-attr]
            return Node(f"numpy.{value.dtype}", [self.snapshot(value.item(), where)], coarse=_is_coarse(value.dtype))
        if isinstance(value, _SHOWN_BY_REPR):
            return Node(repr(value).partition(" from ")[0], [])
        if type(value) in LOCKS:
            return Node("a free lock" if "unlocked" in repr(value) else "a held lock", [])
        if package in ("datetime", "fractions", "pathlib", "uuid") or type(value).__module__.startswith("pandas._libs"):
            return Node(remove_addresses(repr(value)), [])
        if inspect.isroutine(value) or isinstance(value, partial):
            self.opaque.add("a function")
            return Node("a function", [])
        return None

    def _snapshot_array(self, value: Any, where: str) -> Node | None:
        """Return a snapshot of a NumPy or pandas collection, or `None` for any other value."""
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if numpy and isinstance(value, numpy.ndarray):
            kind = f"{type(value).__name__}[{value.dtype}, {'x'.join(map(str, value.shape))}]"
            parts = self._snapshot_items(numpy.asanyarray(value).flatten().tolist(), where)
            parts += [Node(SHARES_MEMORY, [at]) for at, other in self._arrays if numpy.may_share_memory(value, other)]
            if len(self._arrays) < _MAX_ARRAYS:
                self._arrays.append((where, value))
            return Node(kind, parts, coarse=_is_coarse(value.dtype))
        if pandas and isinstance(value, pandas.DataFrame):
            columns = [(f"[{name!r}]", self._snapshot_column(column, where)) for name, column in value.items()]
            axes = [(f".{axis}", self._snapshot_column(getattr(value, axis), where)) for axis in ("columns", "index")]
            return _make_labelled_node("DataFrame", axes + columns)
        if pandas and isinstance(value, pandas.Series):
            parts = [(".name", self.snapshot(value.name, where)), (".index", self._snapshot_column(value.index, where))]
            return _make_labelled_node("Series", [*parts, (".values", self._snapshot_column(value, where))])
        return self._snapshot_column(value, where) if pandas and isinstance(value, pandas.Index) else None

    def _snapshot_column(self, column: Any, where: str) -> Node:
        names = f" named {list(column.names)}" if any(getattr(column, "names", ())) else ""
        dtype = repr(column.dtype) if hasattr(column.dtype, "categories") else str(column.dtype)
        return Node(dtype + names, self._snapshot_items(column.tolist(), where), coarse=_is_coarse(column.dtype))

    def _snapshot_object(self, value: Any, where: str) -> Node:
        """Return a snapshot of an object's content and attributes."""
        kind = type(value)
        attributes = [(f".{name}", self.snapshot(each, f"{where}.{name}")) for name, each in _list_attributes(value)]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not attributes:
            return self.snapshot_iterator(value, where) if self._consumes else Node(remove_addresses(repr(value)), [])
        content = self._snapshot_content(value, where)
        if content is not None and not attributes:
            return content
        if content is None and not attributes and kind is not object:
            content = self._snapshot_pickled_state(value, where)
        return _make_labelled_node(kind.__qualname__, attributes if content is None else [("", content), *attributes])

    def _snapshot_content(self, value: Any, where: str) -> Node | None:
        """Return a snapshot of what a container or a subclass of a plain type holds, or `None` for any other value."""
        name = type(value).__qualname__
        if isinstance(value, dict) or (isinstance(value, Mapping) and type(value).__module__ == "builtins"):
            pairs = [(format_snapshot(self.snapshot(key, where), 10_000), item) for key, item in value.items()]
            return _make_labelled_node(
                name, [(f"[{key}]", self.snapshot(item, f"{where}[{key:.40}]")) for key, item in pairs]
            )
        if isinstance(value, set | frozenset):
            return Node(name, sorted((ValueSnapshotter().snapshot(item, where) for item in value), key=_sort_key))
        if isinstance(value, list | tuple | deque | bytearray):
            bound = getattr(value, "maxlen", None)
            return Node(name if bound is None else f"{name} of at most {bound}", self._snapshot_items(value, where))
        if isinstance(value, KeysView | ValuesView | type({}.items())) and type(value).__module__ == "builtins":
            return Node(name, self._snapshot_items(value, where))
        if isinstance(value, BaseException):
            return Node(name, self._snapshot_items(value.args, where))
        if hasattr(type(value), "makeelement"):
            parts = {".attrib": dict(value.attrib), ".text": value.text, ".tail": value.tail, "": list(value)}
            shown = [
                (label, self.snapshot(each, where + label))
                for label, each in parts.items()
                if each not in (None, {}, [])
            ]
            return _make_labelled_node(f"<{remove_addresses(str(value.tag))}>", shown)
        if name == "Connection" and (database := _snapshot_database(value)):
            return database
        if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
            return Node(name, [value.getvalue(), value.tell()])
        base = next((base for base in (str, bytes, int, float) if isinstance(value, base)), None)
        return Node(name, [base.__getnewargs__(value)[0]]) if base else None

    def _snapshot_pickled_state(self, value: Any, where: str) -> Node:
        """Return a snapshot of the state that pickle sees, which is all that an object written in C reveals."""
        with suppress(Exception):
            if isinstance(reduced := value.__reduce_ex__(4), tuple):
                return Node("state", self._snapshot_items(reduced[1:], where))
        self.opaque.add(f"a {type(value).__qualname__}")
        return Node("state", [])

    def _snapshot_items(self, items: Iterable[Any], where: str) -> list[Any]:
        return [
            item if type(item) in (int, str) else self.snapshot(item, f"{where}[{number}]")
            for number, item in enumerate(items)
        ]


def format_snapshot(snapshot: Any, max_length: int = 200) -> str:
    """Format a snapshot much as `repr` would format its value, in about `max_length` characters."""
    if not isinstance(snapshot, Node):
        is_huge = type(snapshot) is int and snapshot.bit_length() > 2000
        text = hex(snapshot) if is_huge else repr(snapshot)
        return text if len(text) <= max_length else f"{text[:max_length]}..."
    if snapshot.kind in (SAME_AS, SHARES_MEMORY):
        return f"{snapshot.kind} {snapshot.parts[0]}"
    parts: list[str] = []
    for number, part in enumerate(snapshot.parts):
        if max_length <= 0:
            parts.append(f"... {len(snapshot.parts) - number} more")
            break
        label = snapshot.labels[number] if snapshot.labels else ""
        if label.startswith("["):
            label = f"{label[1:-1]}: "
        elif label:
            label = f"{label[1:]}="
        parts.append(label + format_snapshot(part, max_length))
        max_length -= len(parts[-1]) + 2
    ends = {"list": "[]", "tuple": "()", "dict": "{}"}.get(snapshot.kind)
    if ends:
        comma = "," if ends == "()" and len(parts) == 1 else ""
        return ends[0] + ", ".join(parts) + comma + ends[1]
    return f"{snapshot.kind}({', '.join(parts)})" if parts or snapshot.kind.isidentifier() else snapshot.kind


def remove_unchanged(new: Any, old: Any) -> Any:
    """Return the snapshot `new` with a placeholder for each part that it shares with `old`."""
    if new == old:
        return Node("unchanged", [])
    if not (isinstance(new, Node) and isinstance(old, Node)):
        return new
    before = dict(zip(old.labels or count(), old.parts, strict=False))
    pairs = zip(new.labels or count(), new.parts, strict=False)
    return new._replace(parts=[remove_unchanged(each, before[key]) if key in before else each for key, each in pairs])


def is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` statement in the project raised the error.

    Only then does its message come from the code, and not from Python or a library.
    """
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None:
        return False
    code = trace.tb_frame.f_code
    return (
        is_project_file(code.co_filename, os.getcwd() + os.sep)
        and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    )


def remove_addresses(text: str) -> str:
    """Remove memory addresses from the text, since they differ between processes."""
    return _ADDRESS.sub("", text)


def _snapshot_database(connection: Any) -> Node | None:
    """Return a snapshot of an SQLite connection by its rows, or `None` if it is closed, huge or of another kind."""
    with suppress(Exception):
        if (statements := dump_database(connection)) is not None:
            return Node("database with uncommitted changes" if connection.in_transaction else "database", statements)
    return None


def _make_labelled_node(kind: str, parts: list[tuple[str, Any]]) -> Node:
    return Node(kind, [part for _, part in parts], [label for label, _ in parts])


def _list_attributes(value: Any) -> list[tuple[str, Any]]:
    """List an object's attributes, without the cached properties, which depend on what has been read."""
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
    is_frozen = dataclasses.is_dataclass(type(value)) and getattr(value, "__dataclass_params__").frozen  # noqa: B009
    return is_frozen or isinstance(value, tuple | frozenset | str | bytes | int | float)


def _is_coarse(dtype: Any) -> bool:
    return str(dtype).lower() in ("float16", "float32", "complex64")


def _sort_key(snapshot: Any) -> tuple[int, Any]:
    return (
        (0, snapshot)
        if type(snapshot) in (int, float) and snapshot == snapshot
        else (1, format_snapshot(snapshot, 10_000))
    )


@dataclass(frozen=True)
class Tolerance:
    """The relative and the absolute difference that two floats may have. The default allows none."""

    relative: float = 0.0
    absolute: float = 0.0

    @classmethod
    def for_magnitude(cls, largest: float) -> "Tolerance":
        """Return the tolerance for a call whose largest float argument has this size.

        Rounding errors grow with the arguments, even where those cancel to a small result.
        """
        magnitude = largest or 1
        return cls(TOLERANCE, ABSOLUTE_TOLERANCE * magnitude)

    def for_float32(self) -> "Tolerance":
        """Return the wider tolerance for floats of 32 bits or fewer. An exact tolerance stays exact."""
        if self.relative != TOLERANCE:
            return self
        return Tolerance(FLOAT32_TOLERANCE, self.absolute / ABSOLUTE_TOLERANCE * FLOAT32_TOLERANCE)


def describe_difference(new: Any, old: Any, where: str, tolerance: Tolerance) -> str | None:
    """Describe the first difference between two snapshots, or return `None` if they match. `where` names the value."""
    if not isinstance(new, Node) or not isinstance(old, Node):
        return None if _are_equal(new, old, tolerance) else _describe_both(new, old, where)
    if new.kind != old.kind:
        return _describe_both(new, old, where)
    if new.labels != old.labels:
        is_shuffled = sorted(new.labels or ()) == sorted(old.labels or ())
        return _describe_both(new, old, where) + (
            " (the order differs)" if is_shuffled else _describe_unshared_key(new, old)
        )
    tolerance = tolerance.for_float32() if old.coarse else tolerance
    for number, (one, other) in enumerate(zip(new.parts, old.parts, strict=False)):
        if type(one) is type(other) and type(one) is not Node and one == other:
            continue
        if found := describe_difference(
            one, other, where + (old.labels[number] if old.labels else f"[{number}]"), tolerance
        ):
            is_brief = len(format_snapshot(new)) + len(format_snapshot(old)) < 120
            return (
                _describe_both(new, old, where) if is_brief and format_snapshot(new) != format_snapshot(old) else found
            )
    if len(new.parts) == len(old.parts):
        return None
    is_long = min(len(new.parts), len(old.parts)) > 20
    return (
        f"{where} has {len(new.parts)} items, where the original's has {len(old.parts)}"
        if is_long
        else _describe_both(new, old, where)
    )


def _are_equal(new: Any, old: Any, tolerance: Tolerance) -> bool:
    """Return whether two plain values match.

    An integer may replace a float, as in `sum([])`, but a float may not replace an integer.
    """
    if type(old) not in (float, complex) or type(new) not in (type(old), int):
        return type(new) is type(old) and bool(new == old)
    if new == old or (new != new and old != old):
        return True
    if type(new) is int and new.bit_length() > 1000:
        return False
    return cmath.isclose(new, old, rel_tol=tolerance.relative, abs_tol=tolerance.absolute)


def _describe_both(new: Any, old: Any, where: str) -> str:
    """Describe a difference by showing both values."""
    if isinstance(new, str) and isinstance(old, str) and format_snapshot(new) == format_snapshot(old):
        at = next((at for at, pair in enumerate(zip(new, old, strict=False)) if len(set(pair)) > 1), len(old) - 20)
        return _describe_both(
            new[max(0, at - 20) :][:100], old[max(0, at - 20) :][:100], f"{where}, near character {at},"
        )
    return f"{where} is {format_snapshot(new)}, where the original's is {format_snapshot(old)}"


def _describe_unshared_key(new: Node, old: Node) -> str:
    lone = sorted(set(new.labels or ()) ^ set(old.labels or ()))
    return f" (only one has {lone[0]:.100})" if lone and new.labels and old.labels else ""


def dumps(value: object) -> bytes:
    """Pickle a value that holds only Python's plain types, counters, named tuples and dataclasses."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def loads(data: bytes, *records: type) -> Any:
    """Unpickle the output of `dumps` safely.

    Raises `pickle.UnpicklingError` if the data is broken, or names a function or a class outside `records`.
    """
    builders = {(kind.__module__, kind.__qualname__): kind for kind in (complex, Counter, *records)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Callable[..., object]:
            """Return a function that builds the class, and not the class, whose methods a pickle could replace."""
            if (kind := builders.get((module, name))) is None:
                raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
            return (lambda fields: kind(**fields)) if is_dataclass(kind) else (lambda *parts: kind(*parts))

    try:
        return Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # Broken data can raise almost anything.
        raise pickle.UnpicklingError(str(error)) from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Write a record as a call of its class, since `loads` lets a pickle do nothing else with one."""
        if isinstance(value, tuple):
            return type(value), tuple(value)
        if is_dataclass(type(value)):
            return type(value), (vars(value),)
        return NotImplemented
