"""Finds which objects a call has changed in place, and applies or undoes such changes."""

import functools
import operator
import os
import sys
import threading
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from evolve.executor.worker.separation.connection import Proxy
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.modules import ProjectModules

SCALARS = frozenset({type(None), bool, int, float, str})
ATOMS = SCALARS | {bytes, complex, range}

CACHED_FUNCTION = type(functools.lru_cache(len))
_MOST_TRACKED = 20_000
_DEEPEST_COMPARISON = 3
_ALWAYS_CHECKED_CALLS, _CHECK_INTERVAL = 64, 256


def is_array(value: object) -> bool:
    """Tell whether a value is a NumPy array, without importing NumPy."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_table(value: object) -> bool:
    """Tell whether a value is a table or a series of pandas, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return bool(pandas and type(value) in (pandas.DataFrame, pandas.Series))


def read_attributes(value: Any) -> dict[str, Any]:
    """Return an instance's attributes, in its `__dict__` and its slots, without those that only cache a property."""
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__[:-1]:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member).__name__ == "member_descriptor" and hasattr(value, name):
                found[name] = member.__get__(value)
    return {
        name: item
        for name, item in found.items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def read_contents(value: Any) -> Any:
    """Return a shallow copy of what a mutable object holds, or `None` if it is immutable or cannot be seen into."""
    if isinstance(value, Proxy | ModuleType | FunctionType | type | tuple | frozenset) or type(value) in ATOMS:
        return None
    if isinstance(value, list | deque | bytearray | array):
        return list(value)
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, set):
        return set(value)
    if is_array(value) or is_table(value):
        return value.copy()
    if type(value).__module__.partition(".")[0] == "pandas":  # A part of a table, whose attributes are only caches.
        return None
    return read_attributes(value) if type(value).__dictoffset__ or hasattr(type(value), "__slots__") else None


def write_contents(value: Any, contents: Any) -> None:
    """Make an object hold what `read_contents` gave."""
    if isinstance(value, list | deque | bytearray | array):
        value.clear() if isinstance(value, deque) else value.__delitem__(slice(None))
        value.extend(contents)
    elif isinstance(value, dict):
        value.clear()
        for key, item in contents.items():  # A `Counter` would add with `update`.
            value[key] = item
    elif isinstance(value, set):
        value.clear()
        value.update(contents)
    elif is_array(value):
        if value.shape != contents.shape:
            value.shape = contents.shape
        value[...] = contents
    elif is_table(value):
        type(value).__init__(value, contents)
    else:
        old = read_attributes(value)
        for name in old.keys() - contents.keys():
            object.__delattr__(value, name)
        for name, item in contents.items():
            if name not in old or old[name] is not item:
                object.__setattr__(value, name, item)


class ClassAttributes(dict[str, Any]):
    """The data in a class's own attributes. It crosses in the class's place, where both processes define the class."""


def assign_variable(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Set a module's variable. A collection is filled in place, since other modules may have imported it."""
    old = namespace.get(name)
    if isinstance(value, ClassAttributes):
        for attribute, item in value.items():
            setattr(old, attribute, item)
        return
    is_alike = type(old) is type(value) and isinstance(value, list | dict | set | deque)
    if is_alike or (is_array(old) and is_array(value) and (old.shape, old.dtype) == (value.shape, value.dtype)):  # type: ignore[union-attr]
        write_contents(old, value)
    else:
        namespace[name] = value


def find_changes(now: Mapping[int, Any], before: Mapping[int, Any]) -> list[int]:
    """Return the numbers of the objects that differ from their twins. Both are the memos of one pickle's loads."""
    numbers = [{id(value): number for number, value in memo.items()} for memo in (now, before)]
    contents = ((number, read_contents(value)) for number, value in now.items() if value is not before[number])

    def differs(number: int, held: Any) -> bool:
        old = read_contents(before[number])
        if is_table(held):
            return not (held.equals(old) and held.index.names == old.index.names)
        if isinstance(held, dict) and not isinstance(now[number], dict):  # A new private attribute is only a cache.
            held = {name: item for name, item in held.items() if name in old or not name.startswith("_")}
        return _describe(held, numbers[0]) != _describe(old, numbers[1])

    return [number for number, held in contents if held is not None and differs(number, held)]


def find_holders(memo: Mapping[int, Any], numbers: Iterable[int]) -> set[int]:
    """Return these numbers of a pickle's memo, with those of the objects that hold theirs at any depth."""
    owners: dict[int, list[Any]] = {}
    pending, seen = [value for value in memo.values() if type(value) not in ATOMS], set[int]()
    while pending:
        if id(owner := pending.pop()) not in seen:
            seen.add(id(owner))
            for part in _list_parts(owner, read_contents(owner)):
                owners.setdefault(id(part), []).append(owner)
                pending.append(part)
    pending, found = [memo[number] for number in numbers], set[int]()
    while pending:
        if id(value := pending.pop()) not in found:
            found.add(id(value))
            pending += owners.get(id(value), ())
    return {number for number, value in memo.items() if id(value) in found}


def _describe(contents: Any, numbers: Mapping[int, int], depth: int = _DEEPEST_COMPARISON) -> object:
    """Return a value that is equal for two twins' contents, unless one of them has changed."""
    if is_array(contents):
        return contents.shape, repr(contents.tolist()) if contents.dtype.hasobject else contents.tobytes()

    def identify(item: object) -> object:
        if type(item) in ATOMS:
            return type(item), item if item == item else "NaN"
        if id(item) in numbers:
            return numbers[id(item)]
        # It is new, or else its owner made it while it was loaded. Each twin then has its own.
        held = item if isinstance(item, tuple | frozenset) else read_contents(item)
        is_compared = depth and held is not None and not is_table(held)
        return type(item), _describe(held, numbers, depth - 1) if is_compared else None

    if isinstance(contents, dict):
        return [(identify(key), identify(item)) for key, item in contents.items()]
    items = list(map(identify, contents))
    return sorted(map(repr, items)) if isinstance(contents, set | frozenset) else items


class ModuleState:
    """Puts the candidate's modules back as they were loaded, so that a timed call gains nothing from earlier ones.

    What the original also keeps from call to call is left alone.
    """

    def __init__(self, modules: ProjectModules, facts: Facts) -> None:
        self._modules = modules
        self._facts = facts
        self._calls = 0
        self._has_changed = False
        self._namespaces: list[tuple[str, Any, dict[str, Any]]] = []
        self._objects: list[tuple[str, Any, Any]] = []

    def save(self, function: object = None) -> None:
        """Remember what the project's modules hold now, and also a function that a target returned."""
        self._namespaces, self._objects, seen = [], [], set[int]()
        for path, module in self._modules.loaded().items():
            self._namespaces.append((f"{path}::", module, dict(vars(module))))
            for name, value in list(vars(module).items()):
                if not name.startswith("__") and not self._facts.has("keeps", f"{path}::{name}"):
                    self._track(f"{path}::{name}", value, seen)
        if function and not self._facts.has("keeps", "a returned function"):
            self._track("a returned function", function, seen)
        self._track("os.environ", vars(os.environ)["_data"], seen)

    def restore(self) -> None:
        """Undo the changes since `save`. State that has stayed the same for many calls is checked less often."""
        self._calls += 1
        if not self._has_changed and self._calls > _ALWAYS_CHECKED_CALLS and self._calls % _CHECK_INTERVAL:
            return
        for label, owner, saved in self._namespaces:
            if not _holds_the_same(dict(vars(owner)), saved):
                self._restore_names(label, owner, saved)
        for name, value, saved in self._objects:
            if not _holds_the_same(_read_state(value), saved) and self._may_undo(name):
                _write_state(value, saved)

    def _restore_names(self, label: str, owner: Any, saved: dict[str, Any]) -> None:
        now = vars(owner)
        for name in [name for name in {*now, *saved} if now.get(name, self) is not saved.get(name, self)]:
            is_bookkeeping = name.startswith("__") or name == "_abc_impl" or isinstance(now.get(name), ModuleType)
            if not is_bookkeeping and self._may_undo(label + name if label.endswith("::") else label):
                setattr(owner, name, saved[name]) if name in saved else delattr(owner, name)

    def _may_undo(self, name: str) -> bool:
        if self._facts.allows("keeps", name):
            return False
        self._facts.note("guarded")
        self._has_changed = True
        return True

    def _track(self, name: str, root: object, seen: set[int]) -> None:
        pending = [root]
        while pending and len(seen) < _MOST_TRACKED:
            if type(value := pending.pop()) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, type):
                if self._modules.name_of(value):
                    self._namespaces.append((name, value, dict(vars(value))))
                    pending += vars(value).values()
            elif self._is_opaque(value):
                continue
            else:
                if (saved := _read_state(value)) is not None:
                    self._objects.append((name, value, saved))
                pending += _list_parts(value, saved)

    def _is_opaque(self, value: object) -> bool:
        """Tell whether it is a library's own object, such as a logger or a compiled function."""
        if isinstance(value, FunctionType):
            return not self._modules.name_of(value)
        is_data = isinstance(value, list | deque | bytearray | array | Mapping | set | tuple) or is_array(value)
        is_wrapper = isinstance(value, CellType | CACHED_FUNCTION | functools.partial | staticmethod | classmethod)
        is_wrapper = is_wrapper or isinstance(value, threading.local)
        return not (is_data or is_wrapper or self._modules.name_of(type(value)) or "Namespace" in type(value).__name__)


def _read_state(value: Any) -> Any:
    if isinstance(value, CACHED_FUNCTION):
        return value.cache_info().currsize
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    return dict(vars(value)) if isinstance(value, FunctionType) else read_contents(value)


def _write_state(value: Any, saved: Any) -> None:
    if isinstance(value, CACHED_FUNCTION):
        value.cache_clear()
    elif isinstance(value, CellType):
        value.cell_contents = saved[0] if saved else None
    else:
        write_contents(vars(value) if isinstance(value, FunctionType) else value, saved)


def _holds_the_same(now: Any, saved: Any) -> bool:
    if isinstance(saved, int | set):
        return bool(now == saved) or now == 0
    if is_array(saved):
        return bool(now.tobytes() == saved.tobytes())
    if is_table(saved):
        return bool(now.equals(saved))
    if len(now) != len(saved):
        return False
    if isinstance(saved, dict):
        return all(map(operator.is_, now, saved)) and all(map(operator.is_, now.values(), saved.values()))
    return all(map(operator.is_, now, saved)) or (set(map(type, now)) <= SCALARS and bool(now == saved))


def _list_parts(value: Any, contents: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ()))
    elif isinstance(value, CACHED_FUNCTION | staticmethod | classmethod):
        yield value.__wrapped__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, threading.local):
        yield vars(value)
    items = contents.values() if isinstance(contents, dict) else value if isinstance(value, tuple) else contents
    if isinstance(contents, dict) or isinstance(items, list | tuple):
        yield from (item for item in items if type(item) not in ATOMS)
