"""Makes one call, and notes its result and all of its effects."""

import gc
import inspect
import logging
import operator
import os
import pickle
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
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
    MAX_ITERATOR_ITEMS,
    Call,
    LoadedCode,
    describe_content,
    describe_file_changes,
    files_of,
    resolve_result,
    unpack_call,
)
from evolve.scorers.function.sandboxed.clock import Stopwatch
from evolve.scorers.function.sandboxed.conditions import fix_conditions
from evolve.scorers.function.sandboxed.live_objects import live
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.packing import RECORDED
from evolve.scorers.function.sandboxed.stand_ins import NotRecordedError, activity
from evolve.scorers.function.sandboxed.values import (
    Node,
    Tolerance,
    ValueSnapshotter,
    describe_difference,
    format_snapshot,
    is_deliberate,
    remove_addresses,
    remove_unchanged,
)

_WRITES = os.O_WRONLY | os.O_RDWR
_FILE_EVENTS = {"os.rename": 2, "os.remove": 1, "sqlite3.connect": 1}
"""More audit events, each with how many of its arguments are paths."""
_IGNORED_WARNINGS = (RuntimeWarning, ResourceWarning)
"""These are not behaviour: NumPy's overflow warnings depend on the method, and open-file warnings on timing."""
CACHE_NAME = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)
_MAX_WATCHED_ITEMS = 2000
_MAX_WATCHED_BYTES = 20_000
_RESULT = "the result"
_EXCEPTION = "the exception"

_earlier_results: dict[int, object] = {}


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Everything that one call did: its result or exception, and its side effects."""

    facts: bytes
    """A mapping from the description of each effect to its snapshot. It is kept as bytes, which compare quickly."""
    seconds: float
    raises: bool
    is_incidental_error: bool
    """Whether Python or a library raised, so that only the exception's type is the code's behaviour."""
    largest: float
    """The largest absolute value among the floats in the arguments."""
    passes_nan_on: bool
    """Whether NaN went in, and either came out or there is no result."""
    nans: int
    """How many NaNs the result holds."""
    opaque: tuple[str, ...]
    """The kinds of value in the result that cannot be compared."""

    is_shared: bool
    """Whether an earlier call returned the same mutable object, which its caller may have changed since."""

    @property
    def ending(self) -> str:
        """How the call ended, as in "returns 1" or "raises KeyError()"."""
        return _describe_ending(values.loads(self.facts, Node))

    @property
    def is_failed_lookup(self) -> bool:
        """Whether the call ended because a key or an attribute was missing."""
        return self.ending.startswith(("raises KeyError", "raises AttributeError"))

    def find_difference(self, old: "Observation", *, exactly: bool = False, ignore_history: bool = False) -> str | None:
        """Describe the first difference from the observation `old`, or return `None` if there is none.

        `exactly` allows no rounding error. `ignore_history` leaves out whatever depends on earlier calls.
        """
        if self.is_shared and not old.is_shared and not ignore_history:
            return "the result is the very object that an earlier call returned, where the original's is a new one"
        if self.facts == old.facts:
            return None
        mine, theirs = values.loads(self.facts, Node), values.loads(old.facts, Node)
        if (_RESULT in mine) != (_RESULT in theirs):
            return f"it {_describe_ending(mine)}, where the original {_describe_ending(theirs)}"
        if old.is_incidental_error and mine[_EXCEPTION].kind == theirs[_EXCEPTION].kind and not exactly:
            return None
        tolerance = Tolerance() if exactly else Tolerance.for_magnitude(old.largest)
        names = [*theirs, *(name for name in mine if name.startswith("the global") and name not in theirs)]
        names = [name for name in names if not (ignore_history and name.startswith("the global"))]
        unchanged = Node("unchanged", [])
        pairs = ((mine.get(name, unchanged), theirs.get(name, unchanged), name) for name in names)
        return next(
            filter(None, (describe_difference(new, other, name, tolerance) for new, other, name in pairs)), None
        )


def observe(version: LoadedCode, case: Case, change: Callable[[Call], Call] = lambda call: call) -> Observation:
    """Run a case, and return what the call did. `change` may replace its arguments first."""
    version.prepare_case(case)
    arguments, keywords = call = change(unpack_call(case))
    named, snapshotter, facts = name_arguments(version, case, call), ValueSnapshotter(), dict[str, Any]()
    fix_conditions(version, case)
    activity.reset()
    before, remaining = snapshot_variables(version, case.target_index), list[Any]()
    sources = [each for each in named.values() if isinstance(each, Iterator)]
    at_start = _snapshot_arguments(named, ValueSnapshotter(consumes=False)) if live.arguments else {}
    held = {} if live.arguments else _list_public_collections(named)
    value = failure = rest = None
    with capture_effects() as effects:
        stopwatch = Stopwatch()
        try:
            value = resolve_result(version.functions[case.target_index](*arguments, **keywords))
            if isinstance(value, Iterator):
                rest = _consume(value, sources, remaining)
        except (RecursionError, MemoryError, NotRecordedError):
            raise  # The limits of recursion and memory are not part of the behaviour.
        except BaseException as error:
            failure = error
        seconds = stopwatch.read()
    is_raised_by_code = failure is not None and is_deliberate(failure)
    after = _snapshot_arguments(named, snapshotter)
    after |= {f"the collection that `{name}` held": snapshotter.snapshot(each, name) for name, each in held.items()}
    # Each version's test has made its own live objects, which may differ in a port or a path from the start.
    after |= {name: remove_unchanged(after.get(name), each) for name, each in at_start.items()}
    after["what it leaves in its open files"] = ", ".join(map(describe_content, live.flush_files()))
    after["the list of its calls to mocks"] = _snapshot_mock_calls()
    largest, nans, snapshotter.opaque = snapshotter.largest, snapshotter.nans, set()
    if failure is not None:
        message = [remove_addresses(str(failure))] if is_raised_by_code else []
        facts[_EXCEPTION] = Node(type(failure).__name__, message)
        facts["what the exception holds"] = snapshotter.snapshot(
            dict(sorted(vars(failure).items())) if is_raised_by_code else {}, _EXCEPTION
        )
    elif rest is not None:
        facts[_RESULT] = snapshotter.snapshot_iterator(rest, _RESULT)
        facts["what is left of its input after the call and after one item"] = Node("list", remaining)
    else:
        facts[_RESULT] = snapshotter.snapshot(value, _RESULT)
    if failure is None or is_raised_by_code:  # After an incidental error, partial effects do not count.
        changed = {
            name: now for name, now in snapshot_variables(version, case.target_index).items() if now != before.get(name)
        }
        facts["the change to its files"] = describe_file_changes(version.shared_files | files_of(case))
        facts |= after | effects | {f"the global `{name}`": now for name, now in changed.items()}
    return Observation(
        facts=values.dumps(facts),
        seconds=seconds,
        raises=failure is not None or getattr(rest, "fails", False),
        is_incidental_error=failure is not None and not is_raised_by_code,
        largest=largest,
        passes_nan_on=bool(nans)
        and (snapshotter.nans > nans or value is None or any(value is each for each in named.values())),
        nans=snapshotter.nans - nans,
        opaque=tuple(snapshotter.opaque),
        is_shared=_is_shared(value),
    )


def _snapshot_arguments(named: dict[str, Any], snapshotter: ValueSnapshotter) -> dict[str, Any]:
    found = {f"afterwards, `{name}`": snapshotter.snapshot(each, f"`{name}`") for name, each in named.items()}
    for name, each in named.items():
        if state := _list_callback_state(each):
            found[f"afterwards, what `{name}` has kept"] = snapshotter.snapshot(state, f"the state of `{name}`")
    return found


def _list_public_collections(named: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments' public lists, dicts and sets. A caller that shares one would notice if it is replaced."""
    objects = {name: each for name, each in named.items() if not (inspect.ismodule(each) or callable(each))}
    return {
        f"{name}.{key}": value
        for name, each in objects.items()
        for key, value in getattr(each, "__dict__", {}).items()
        if type(value) in (list, dict, set) and not key.startswith("_")
    }


def _list_callback_state(value: Any) -> list[Any]:
    """List what a function that was passed in can change: the object of a method, or the variables of a closure."""
    if not inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        return []
    cells = (each for cell in getattr(value, "__closure__", None) or () for each in gc.get_referents(cell))
    held = (getattr(value, "__self__", None), *cells)
    return [each for each in held if not (each is None or callable(each) or inspect.ismodule(each))]


def _snapshot_mock_calls() -> Node:
    """Return a snapshot of the calls to mocks. Awaited calls that only fetch an answer may come in any order."""
    ordered, unordered = list[Node](), list[Node]()
    for spec, arguments, keywords in activity.calls:
        given = (*arguments, *sorted(keywords.items()))
        call = Node(spec.name, [ValueSnapshotter(consumes=False).snapshot(each, "") for each in given])
        is_read = spec.is_async and (spec.function or any(each is not None for each in spec.answers))
        (unordered if is_read else ordered).append(call)
    return Node("list", [*ordered, *sorted(unordered, key=repr)])


def observe_twice(version: LoadedCode, case: Case) -> Observation:
    """Run a case twice, and return the second observation, which shows any state that the first call left."""
    observe(version, case)
    return observe(version, case)


def format_call(version: LoadedCode, case: Case) -> str:
    """Return the case's call as a user might type it, followed by its files and variables."""
    arguments, keywords = unpack_call(case)
    parts = [format_snapshot(ValueSnapshotter().snapshot(each, ""), 300) for each in arguments]
    parts += [
        f"{name}={format_snapshot(ValueSnapshotter().snapshot(each, ''), 300)}" for name, each in keywords.items()
    ]
    files = [(name.rpartition("/")[2], content) for name, content in files_of(case).items() if content]
    contents = "".join(f", where {name} holds {content!r:.300}" for name, content in files[:3])
    for name, value in unpack_call(case.variables)[1].items() if case.variables else ():
        shown = format_snapshot(ValueSnapshotter().snapshot(value, ""), 300)
        contents += f", where {name.replace(':', '.')} is {shown}"
    return f"{version.request.targets[case.target_index].name.partition('#')[0]}({', '.join(parts)}){contents}"


class _EffectCapture:
    """Captures what this process prints, logs and writes to files.

    Output is captured at the file descriptors, since code may keep a stream from before the call.
    """

    def __init__(self) -> None:
        self.files = {descriptor: tempfile.TemporaryFile() for descriptor in (1, 2)}  # noqa: SIM115
        self.logged: list[str] = []
        self.before: dict[str, bytes | None] = {}
        """The earlier content of each file that the call wrote, moved or removed, or `None` for a new file."""
        self.is_watching = False
        self.temporary: list[str] = []
        self._recorded = os.path.join(tempfile.gettempdir(), RECORDED, "")
        for descriptor, file in self.files.items():
            os.dup2(file.fileno(), descriptor)
        logging.Logger.callHandlers = lambda _, record: self.logged.append(  # type: ignore[method-assign, assignment]
            f"{record.levelname}: {record.getMessage()}"
        )
        sys.addaudithook(self._audit)

    def take_output(self, descriptor: int) -> str:
        """Return what has been printed to a descriptor, and clear it."""
        (sys.stdout if descriptor == 1 else sys.stderr).flush()
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        os.ftruncate(descriptor, 0)
        os.lseek(descriptor, 0, os.SEEK_SET)
        return remove_addresses(content.decode(errors="replace"))

    def undo_change(self, path: str, before: bytes | None) -> str:
        """Restore a file for the next call, and describe how it had changed.

        A temporary file's name is random, so it is left out of the description.
        """
        name, change = "a temporary file" if path.startswith(tuple(self.temporary)) else path, ""
        with suppress(OSError):
            if os.path.isfile(path):
                if Path(path).read_bytes() != before:
                    change = f"{describe_content(Path(path))} to {name}"
            elif before is not None:
                change = f"the removal of {name}"
            if change and before is not None:
                Path(path).write_bytes(before)
            elif change and name == path:
                os.remove(path)
        return change

    def _save_content(self, path: Any) -> None:
        """Remember a file's content before the call changes it.

        Recorded files are skipped because they are compared separately, and a library's cache because it is not
        behaviour.
        """
        with suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(path))
            if path not in self.before and not path.startswith((self._recorded, os.path.expanduser("~/.cache/"))):
                self.before[path] = Path(path).read_bytes() if os.path.isfile(path) else None

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITES) or event in _FILE_EVENTS:
            for path in arguments[: _FILE_EVENTS.get(event, 1)] if self.is_watching else ():
                self._save_content(path)
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self.temporary.append(os.fsdecode(arguments[0]))


@cache
def _get_capture(pid: int) -> _EffectCapture:
    """Return the one capture of the process with this id."""
    return _EffectCapture()


@contextmanager
def capture_effects() -> Iterator[dict[str, Any]]:
    """Capture side effects, and yield a mapping that is filled on exit with a description of each kind."""
    capture, effects = _get_capture(os.getpid()), dict[str, Any]()
    for descriptor in capture.files:
        capture.take_output(descriptor)
    capture.logged.clear()
    capture.before, capture.is_watching = {}, True
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield effects
    capture.is_watching = False
    effects["what it prints"] = capture.take_output(1)
    effects["what it prints to standard error"] = capture.take_output(2)
    effects["what it logs"] = remove_addresses("\n".join(capture.logged))
    kinds = {each.category.__name__ for each in warned if not issubclass(each.category, _IGNORED_WARNINGS)}
    effects["what it warns of"] = ", ".join(sorted(kinds))
    effects["what it writes to files"] = ", ".join(
        sorted(filter(None, starmap(capture.undo_change, capture.before.items())))
    )


def snapshot_variables(version: LoadedCode, target_index: int) -> dict[str, Any]:
    """Return a snapshot of each module or class variable that a target uses, by name."""
    watched = _select_watched_variables(version, target_index)
    return {
        label: ValueSnapshotter(consumes=False).snapshot(getattr(owner, name, None), label)
        for label, owner, name in watched
    }


@cache
def _select_watched_variables(version: LoadedCode, target_index: int) -> list[tuple[str, Any, str]]:
    """List the label, owner and name of each variable to compare.

    Caches are left out because a candidate need not use them, and large values because they are too slow to compare.
    """
    found = []
    for label, owner, name in _find_used_variables(version, target_index):
        value = vars(owner)[name]
        is_code = inspect.ismodule(value) or callable(value) or hasattr(value, "__get__")
        if not (is_code or CACHE_NAME.search(name) or name.endswith("__") or isinstance(value, logging.Logger)):
            with suppress(Exception):
                is_small = (
                    length_hint(value) <= _MAX_WATCHED_ITEMS and getattr(value, "nbytes", 0) <= _MAX_WATCHED_BYTES
                )
                if (
                    is_small
                    and len(pickle.dumps(ValueSnapshotter(consumes=False).snapshot(value, label))) <= _MAX_WATCHED_BYTES
                ):
                    found.append((label, owner, name))
    return found


def _find_used_variables(version: LoadedCode, target_index: int) -> Iterator[tuple[str, Any, str]]:
    module = version.modules[version.request.targets[target_index].path]
    yield from ((name, module, name) for name in version.variables[target_index] if name in vars(module))
    for owner in (version.owner_of(target_index), *map(vars(module).get, version.variables[target_index])):
        if isinstance(owner, type) and owner.__module__ == module.__name__ and not issubclass(owner, Enum):
            yield from ((f"{owner.__name__}.{name}", owner, name) for name in vars(owner))


class _Replay(Iterator[Any]):
    """An iterator that yields items that were already consumed, and then raises the error that ended them."""

    def __init__(self, items: list[Any], error: Exception | None) -> None:
        self._items, self._error = iter(items), error
        self.fails = error is not None

    def __next__(self) -> Any:
        for item in self._items:
            return item
        raise self._error or StopIteration


def _consume(iterator: Iterator[Any], sources: list[Iterator[Any]], remaining: list[Any]) -> _Replay:
    """Consume a returned iterator, and return a replay of it.

    The number of items left in each of `sources` is added to `remaining` at the start and after one item. This shows
    whether lazy code has stayed lazy.
    """
    items: list[Any] = []
    try:
        for count in (1, MAX_ITERATOR_ITEMS - 2):
            remaining += [operator.length_hint(source, -1) for source in sources]
            items.extend(islice(iterator, count))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        return _Replay(items, error)
    return _Replay(items, None)


def _is_shared(value: Any) -> bool:
    """Return whether an earlier call returned this same mutable object, and remember it for later calls."""
    is_known = id(value) in _earlier_results
    if isinstance(value, list | dict | set | bytearray) or type(value).__name__ in ("ndarray", "DataFrame"):
        _earlier_results[id(value)] = value
    return is_known


def name_arguments(version: LoadedCode, case: Case, call: Call) -> dict[str, Any]:
    """Return the arguments of a call by the names of their parameters."""
    arguments, keywords = call
    names = version.parameters[case.target_index]
    return {
        names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(arguments)
    } | keywords


def _describe_ending(facts: dict[str, Any]) -> str:
    return (
        f"returns {format_snapshot(facts[_RESULT])}"
        if _RESULT in facts
        else f"raises {format_snapshot(facts[_EXCEPTION])}"
    )
