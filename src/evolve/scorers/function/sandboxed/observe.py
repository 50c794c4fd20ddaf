"""Makes one call, and notes its result and all of its effects."""

import inspect
import logging
import operator
import os
import pickle
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import islice, starmap
from operator import length_hint
from pathlib import Path
from typing import Any

from evolve.scorers.function.sandboxed import values
from evolve.scorers.function.sandboxed.calls import (
    MOST_ITEMS,
    Call,
    LoadedCode,
    changes_to,
    content_of,
    files_of,
    settled,
    thaw,
)
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.packing import RECORDED
from evolve.scorers.function.sandboxed.values import (
    Node,
    Painter,
    Tolerance,
    difference,
    is_deliberate,
    shown,
    without_addresses,
)

_WRITES = os.O_WRONLY | os.O_RDWR
_CHANGES = {"os.rename": 2, "os.remove": 1, "sqlite3.connect": 1}
"""More audit events, each with how many of its arguments are paths."""
_NOT_THE_CODES = (RuntimeWarning, ResourceWarning)
"""NumPy warns of overflow by how a result was reached, and Python of an open file by when it was collected."""


class _Catcher:
    """Output is taken from the descriptors, since code may hold on to a stream from before the call."""

    def __init__(self) -> None:
        self.files = {descriptor: tempfile.TemporaryFile() for descriptor in (1, 2)}  # noqa: SIM115
        self.logged: list[str] = []
        self.before: dict[str, bytes | None] = {}
        """What each file held that the call has written, moved or removed, if it was there."""
        self.is_watching = False
        self.temporary: list[str] = []
        self._recorded = os.path.join(tempfile.gettempdir(), RECORDED, "")
        for descriptor, file in self.files.items():
            os.dup2(file.fileno(), descriptor)
        logging.Logger.callHandlers = lambda _, record: self.logged.append(  # type: ignore[method-assign, assignment]
            f"{record.levelname}: {record.getMessage()}"
        )
        sys.addaudithook(self._audit)

    def printed(self, descriptor: int) -> str:
        (sys.stdout if descriptor == 1 else sys.stderr).flush()
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        os.ftruncate(descriptor, 0)
        os.lseek(descriptor, 0, os.SEEK_SET)
        return without_addresses(content.decode(errors="replace"))

    def undone(self, path: str, before: bytes | None) -> str:
        """Says what became of a file, and puts it back for the next call. A temporary one's name is random."""
        name, said = "a temporary file" if path.startswith(tuple(self.temporary)) else path, ""
        with suppress(OSError):
            if os.path.isfile(path):
                said = f"{content_of(Path(path))} to {name}" * (Path(path).read_bytes() != before)
            elif before is not None:
                said = f"the removal of {name}"
            if said and before is not None:
                Path(path).write_bytes(before)
            elif said and name == path:
                os.remove(path)
        return said

    def _note(self, path: Any) -> None:
        """The recorded files are compared as a whole, and a library's cache is no behaviour."""
        with suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(path))
            if path not in self.before and not path.startswith((self._recorded, os.path.expanduser("~/.cache/"))):
                self.before[path] = Path(path).read_bytes() if os.path.isfile(path) else None

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITES) or event in _CHANGES:
            for path in arguments[: _CHANGES.get(event, 1)] if self.is_watching else ():
                self._note(path)
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self.temporary.append(os.fsdecode(arguments[0]))


@cache
def _catcher(pid: int) -> _Catcher:
    return _Catcher()


@contextmanager
def caught() -> Iterator[dict[str, Any]]:
    """Gives a mapping that is filled at the end, from the words for each kind of effect to what was done."""
    catcher, effects = _catcher(os.getpid()), dict[str, Any]()
    for descriptor in catcher.files:
        catcher.printed(descriptor)
    catcher.logged.clear()
    catcher.before, catcher.is_watching = {}, True
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield effects
    catcher.is_watching = False
    effects["what it prints"] = catcher.printed(1)
    effects["what it prints to standard error"] = catcher.printed(2)
    effects["what it logs"] = without_addresses("\n".join(catcher.logged))
    kinds = {each.category.__name__ for each in warned if not issubclass(each.category, _NOT_THE_CODES)}
    effects["what it warns of"] = ", ".join(sorted(kinds))
    effects["what it writes to files"] = ", ".join(
        sorted(filter(None, starmap(catcher.undone, catcher.before.items())))
    )


_CACHE = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)
_MOST_ITEMS, _MOST_BYTES = 2000, 20_000


def variables(version: LoadedCode, subject: int) -> dict[str, Any]:
    """Portraits, by name. A cache may be used or not, and a large table is too dear to look at for every call."""
    watched = _watched(version, subject)
    return {label: Painter(consumes=False).paint(getattr(owner, name, None), label) for label, owner, name in watched}


@cache
def _watched(version: LoadedCode, subject: int) -> list[tuple[str, Any, str]]:
    found = []
    for label, owner, name in _variables_named(version, subject):
        value = vars(owner)[name]
        is_code = inspect.ismodule(value) or callable(value) or hasattr(value, "__get__")
        if not (is_code or _CACHE.search(name) or name.endswith("__") or isinstance(value, logging.Logger)):
            with suppress(Exception):
                is_small = length_hint(value) <= _MOST_ITEMS and getattr(value, "nbytes", 0) <= _MOST_BYTES
                if is_small and len(pickle.dumps(Painter(consumes=False).paint(value, label))) <= _MOST_BYTES:
                    found.append((label, owner, name))
    return found


def _variables_named(version: LoadedCode, subject: int) -> Iterator[tuple[str, Any, str]]:
    module = version.modules[version.order.subjects[subject].path]
    yield from ((name, module, name) for name in version.variables[subject] if name in vars(module))
    for owner in (version.owner(subject), *map(vars(module).get, version.variables[subject])):
        if isinstance(owner, type) and owner.__module__ == module.__name__ and not issubclass(owner, Enum):
            yield from ((f"{owner.__name__}.{name}", owner, name) for name in vars(owner))


_RESULT, _EXCEPTION = "the result", "the exception"

_earlier_results: dict[int, object] = {}


@dataclass(frozen=True, kw_only=True)
class Observation:
    facts: bytes
    """Portraits by the words for them. They are kept as bytes, which are quick to compare."""
    seconds: float
    raises: bool
    is_accident: bool
    """Whether Python or a library raised, so that only the exception's type is the code's behaviour."""
    largest: float
    """Of the floats in the arguments."""
    passes_nan_on: bool
    """Whether NaN went in, and either came out or there is no result."""
    opaque: tuple[str, ...]

    is_shared: bool
    """Whether an earlier call returned the same mutable object, which its caller may have changed since."""

    @property
    def ending(self) -> str:
        return _ending(values.loads(self.facts, Node))

    def unlike(self, old: "Observation", *, exactly: bool = False, alone: bool = False) -> str | None:
        """`alone` leaves out what depends on the calls before this one."""
        if self.is_shared and not old.is_shared and not alone:
            return "the result is the very object that an earlier call returned, where the original's is a new one"
        if self.facts == old.facts:
            return None
        mine, theirs = values.loads(self.facts, Node), values.loads(old.facts, Node)
        if (_RESULT in mine) != (_RESULT in theirs):
            return f"it {_ending(mine)}, where the original {_ending(theirs)}"
        if old.is_accident and mine[_EXCEPTION].kind == theirs[_EXCEPTION].kind and not exactly:
            return None
        tolerance = Tolerance() if exactly else Tolerance.after(old.largest)
        names = [*theirs, *(name for name in mine if name.startswith("the global") and name not in theirs)]
        names = [name for name in names if not (alone and name.startswith("the global"))]
        unchanged = Node("unchanged", [])
        pairs = ((mine.get(name, unchanged), theirs.get(name, unchanged), name) for name in names)
        return next(filter(None, (difference(new, other, name, tolerance) for new, other, name in pairs)), None)


def observe(version: LoadedCode, case: Case) -> Observation:
    version.vary(case)
    arguments, keywords = call = thaw(case)
    named, painter, facts = _named(version, case, call), Painter(), dict[str, Any]()
    before, taken = variables(version, case.subject), list[Any]()
    sources = [each for each in named.values() if isinstance(each, Iterator)]
    value = failure = rest = None
    with caught() as effects:
        began = time.perf_counter()
        try:
            value = settled(version.functions[case.subject](*arguments, **keywords))
            if isinstance(value, Iterator):
                rest = _consumed(value, sources, taken)
        except (RecursionError, MemoryError):
            raise  # How deep or how large a version can go is not its behaviour.
        except BaseException as error:
            failure = error
        seconds = time.perf_counter() - began
    says_why = failure is not None and is_deliberate(failure)
    after = {f"afterwards, `{name}`": painter.paint(each, f"`{name}`") for name, each in named.items()}
    largest, nans, painter.opaque = painter.largest, painter.nans, set()
    if failure is not None:
        facts[_EXCEPTION] = Node(type(failure).__name__, [without_addresses(str(failure))] * says_why)
        facts["what the exception holds"] = painter.paint(
            dict(sorted(vars(failure).items())) if says_why else {}, _EXCEPTION
        )
    elif rest is not None:
        facts[_RESULT] = painter.items(rest, _RESULT)
        facts["what is left of its input after the call and after one item"] = Node("list", taken)
    else:
        facts[_RESULT] = painter.paint(value, _RESULT)
    if failure is None or says_why:  # Where Python raises, how far the code had got is an accident.
        changed = {name: now for name, now in variables(version, case.subject).items() if now != before.get(name)}
        facts["the change to its files"] = changes_to(version.shared_files | files_of(case))
        facts |= after | effects | {f"the global `{name}`": now for name, now in changed.items()}
    return Observation(
        facts=values.dumps(facts),
        seconds=seconds,
        raises=failure is not None or getattr(rest, "fails", False),
        is_accident=failure is not None and not says_why,
        largest=largest,
        passes_nan_on=bool(nans)
        and (painter.nans > nans or value is None or any(value is each for each in named.values())),
        opaque=tuple(painter.opaque),
        is_shared=_is_shared(value),
    )


def observe_twice(version: LoadedCode, case: Case) -> Observation:
    """The second of two like calls, which shows what the first has left behind."""
    observe(version, case)
    return observe(version, case)


def described(version: LoadedCode, case: Case) -> str:
    """The call, as it might be typed."""
    arguments, keywords = thaw(case)
    parts = [shown(Painter().paint(each, ""), 300) for each in arguments]
    parts += [f"{name}={shown(Painter().paint(each, ''), 300)}" for name, each in keywords.items()]
    files = [(name.rpartition("/")[2], content) for name, content in files_of(case).items() if content]
    contents = "".join(f", where {name} holds {content!r:.300}" for name, content in files[:3])
    for name, value in thaw(case.variables)[1].items() if case.variables else ():
        contents += f", where {name} is {shown(Painter().paint(value, ''), 300)}"
    return f"{version.order.subjects[case.subject].name.partition('#')[0]}({', '.join(parts)}){contents}"


class _Replay(Iterator[Any]):
    """Items that have been taken, and then the error that ended them."""

    def __init__(self, items: list[Any], error: Exception | None) -> None:
        self._items, self._error = iter(items), error
        self.fails = error is not None

    def __next__(self) -> Any:
        for item in self._items:
            return item
        raise self._error or StopIteration


def _consumed(iterator: Iterator[Any], sources: list[Iterator[Any]], taken: list[Any]) -> _Replay:
    """How much of the `sources` is left at two moments goes into `taken`: lazy code must stay lazy."""
    items: list[Any] = []
    try:
        for count in (1, MOST_ITEMS - 2):
            taken += [operator.length_hint(source, -1) for source in sources]
            items.extend(islice(iterator, count))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        return _Replay(items, error)
    return _Replay(items, None)


def _is_shared(value: Any) -> bool:
    is_known = id(value) in _earlier_results
    if isinstance(value, list | dict | set | bytearray) or type(value).__name__ in ("ndarray", "DataFrame"):
        _earlier_results[id(value)] = value
    return is_known


def _named(version: LoadedCode, case: Case, call: Call) -> dict[str, Any]:
    arguments, keywords = call
    names = version.parameters[case.subject]
    return {
        names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(arguments)
    } | keywords


def _ending(facts: dict[str, Any]) -> str:
    return f"returns {shown(facts[_RESULT])}" if _RESULT in facts else f"raises {shown(facts[_EXCEPTION])}"
