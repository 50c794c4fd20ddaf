"""Measures the time or the memory of calls."""

import builtins
import gc
import os
import sys
import tracemalloc
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from types import FunctionType, ModuleType

from evolve.scorers.function.sandboxed.calls import MOST_ITEMS, Call, LoadedCode, settled, thaw
from evolve.scorers.function.sandboxed.messages import Case

_LEAST_SECONDS = 0.0004


def call(version: LoadedCode, case: Case, thawed: Call | None = None) -> float:
    """The seconds that it takes, with an iterator's items and without the copying of the arguments."""
    (arguments, keywords), function = thawed or thaw(case), version.functions[case.subject]
    began = perf_counter()
    with suppress(Exception):
        value = function(*arguments, **keywords)
        ended = perf_counter()
        if (given := settled(value)) is value and not isinstance(value, Iterator):
            return ended - began
        if isinstance(given, Iterator):
            deque(islice(given, MOST_ITEMS), 0)
    return perf_counter() - began


@dataclass(frozen=True, kw_only=True)
class Timing:
    case: Case
    core: int | None
    """Two cores of a shared machine can differ in speed by half."""
    repeats: bool


def timed(version: LoadedCode, timing: Timing) -> float:
    """A very short call may be repeated, and its least time counts, since noise only ever adds."""
    if timing.core is not None and sys.platform == "linux":
        os.sched_setaffinity(0, [timing.core])
    case = timing.case
    deadline, best = perf_counter() + _LEAST_SECONDS, call(version, case)
    while timing.repeats and perf_counter() < deadline:
        best = min(best, call(version, case))
    return best


def peak_bytes(version: LoadedCode, case: Case) -> int:
    """What Python and NumPy allocate during the call, at the most."""
    thawed = thaw(case)
    gc.collect()
    tracemalloc.start()
    call(version, case, thawed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


_THREADS = "/proc/self/task"
_STARTS = ("_thread.start", "os.fork", "os.posix_spawn", "os.system", "subprocess.")
_MOST_OBJECTS = 100_000
_ATOMS = (int, float, str, bytes, bool, type(None), ModuleType)


@dataclass(frozen=True)
class TimingTraits:
    sets_up: bool
    """Whether a first call changes anything."""
    keeps_state: bool
    """Whether the later calls do."""
    is_parallel: bool


def habits(version: LoadedCode, cases: Sequence[Case]) -> TimingTraits:
    """It looks at all that the project's modules can reach, so a cache is found however it is written."""
    events: set[str] = set()
    sys.addaudithook(lambda event, _: events.add(event))
    sets_up, keeps_state = (_changes(version, [c for c in cases if c.warms is warms]) for warms in (True, False))
    has_threads = not os.path.isdir(_THREADS) or len(os.listdir(_THREADS)) > 1
    return TimingTraits(
        sets_up=sets_up,
        keeps_state=keeps_state or "os.putenv" in events,
        is_parallel=has_threads or any(event.startswith(_STARTS) for event in events),
    )


def _changes(version: LoadedCode, cases: Sequence[Case]) -> bool:
    before = [(each, _held_by(each)) for each in _reachable(version)]
    for case in cases:
        call(version, case)
    return any(_differs(held, _held_by(each)) for each, held in before)


def _reachable(version: LoadedCode) -> list[object]:
    spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    own = [space for space in spaces if version.is_own(space.get("__file__")) and space["__name__"] != "__main__"]
    found: list[object] = [*version.functions, *map(vars, version.modules.values()), *own]
    seen = {*map(id, found), id(vars(builtins))}
    for each in found:
        for inner in _held_by(each) if len(found) < _MOST_OBJECTS else ():
            if id(inner) not in seen and not isinstance(inner, _ATOMS) and not _is_foreign(version, inner):
                seen.add(id(inner))
                found.append(inner)
    return found


def _is_foreign(version: LoadedCode, value: object) -> bool:
    if isinstance(value, dict) and "__builtins__" in value:
        return not version.is_own(value.get("__file__"))
    if isinstance(value, type):
        return not version.is_own(getattr(sys.modules.get(str(value.__module__)), "__file__", None))
    return type(value).__module__.partition(".")[0] in ("logging", "_frozen_importlib", "_frozen_importlib_external")


def _held_by(value: object) -> list[object]:
    held = gc.get_referents(value)
    if type(value) is FunctionType:
        held.append(vars(value))
    if type(value).__name__ in ("ndarray", "bytearray", "array") and hasattr(value, "__len__"):
        held.append(str(zlib.crc32(getattr(value, "tobytes", lambda: value)())))  # type: ignore[arg-type]
    return held


def _differs(before: list[object], after: list[object]) -> bool:
    if len(before) != len(after):
        return True
    return any(
        one is not other and not (type(one) is str and one == other) for one, other in zip(before, after, strict=True)
    )
