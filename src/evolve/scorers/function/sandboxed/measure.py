"""Measures the time or the memory of calls."""

import builtins
import gc
import os
import sys
import tracemalloc
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from types import FunctionType, ModuleType

from evolve.scorers.function.sandboxed.calls import (
    MAX_ITERATOR_ITEMS,
    Call,
    LoadedCode,
    get_event_loop,
    resolve_result,
    unpack_call,
)
from evolve.scorers.function.sandboxed.clock import Stopwatch
from evolve.scorers.function.sandboxed.conditions import seed_generators
from evolve.scorers.function.sandboxed.messages import Case, TimingTraits
from evolve.scorers.function.sandboxed.stand_ins import activity

_MIN_TIMING_SECONDS = 0.0004
_MAX_PROFILED, _LONGEST_WARM_UP = 3, 0.1
_THREADS_FOLDER = "/proc/self/task"
_PARALLELISM_EVENTS = ("_thread.start", "os.fork", "os.posix_spawn", "os.system", "subprocess.")
_MAX_OBJECTS = 100_000
_ATOMS = (int, float, str, bytes, bool, type(None), ModuleType)


def time_call(version: LoadedCode, case: Case, unpacked: Call | None = None) -> float:
    """Call the target once, and return the seconds that it took.

    Consuming a returned iterator counts. Unpacking the arguments does not.
    """
    (arguments, keywords), function = unpacked or unpack_call(case), version.functions[case.target_index]
    seed_generators(version, case)
    activity.reset()
    stopwatch = Stopwatch()
    with suppress(Exception):
        value = function(*arguments, **keywords)
        seconds = stopwatch.read()
        if (given := resolve_result(value)) is value and not isinstance(value, Iterator):
            return seconds
        if isinstance(given, Iterator):
            deque(islice(given, MAX_ITERATOR_ITEMS), 0)
    return stopwatch.read()


def time_concurrent_calls(version: LoadedCode, case: Case, count: int) -> float:
    """Make `count` calls to an async target at once, and return the seconds per call."""
    import asyncio

    function, calls = version.functions[case.target_index], [unpack_call(case) for _ in range(count)]

    async def finish(call: Call) -> None:
        value = function(*call[0], **call[1])
        if isinstance(value, AsyncIterator):
            for _ in range(MAX_ITERATOR_ITEMS):
                await anext(value)
        else:
            await value

    async def finish_all() -> None:
        await asyncio.gather(*map(finish, calls), return_exceptions=True)

    seed_generators(version, case)
    loop, stopwatch = get_event_loop(), Stopwatch()
    loop.run_until_complete(finish_all())
    return stopwatch.read() / count


def time_import(version: LoadedCode, path: str) -> float:
    """Run a module's top level again, and return the seconds that it took. What it imports is loaded already."""
    code = compile(version.read_source(path), path, "exec", dont_inherit=True)
    namespace = {name: value for name, value in vars(version.modules[path]).items() if name.startswith("__")}
    stopwatch = Stopwatch()
    with suppress(Exception):  # It may refuse to register something twice.
        exec(code, namespace)
    return stopwatch.read()


def split_for_profile(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Return the timed cases to profile, and other cases to run first, so that one-time set-up is left out.

    No case is in both, since a cache would then hide its work. None is held out.
    """
    ordered = sorted((case for case in cases if not case.is_held_out), key=lambda case: -case.seconds)
    timed = [case for case in ordered if case.timed]
    heaviest = [case for case in timed[:_MAX_PROFILED] if case.seconds >= timed[0].seconds / 4]
    if len(timed) > _MAX_PROFILED and all(case.weight for case in timed):  # They are a sample of a workload.
        heaviest = [case for at, case in enumerate(timed) if at % 3 != 1]
    return heaviest, [case for case in ordered if case not in heaviest and case.seconds < _LONGEST_WARM_UP]


@dataclass(frozen=True, kw_only=True)
class TimingRequest:
    """Says how one case is to be timed."""

    case: Case
    core: int | None
    """The core to run on, since two cores of a shared machine can differ in speed by half."""
    repeats: bool
    """Whether a very short call may be repeated."""
    concurrency: int = 1
    """How many calls to an async target are made at once."""


def measure_seconds(version: LoadedCode, timing: TimingRequest) -> float:
    """Time a case. If the call is repeated, return its shortest time, since noise only adds time."""
    if timing.core is not None and sys.platform == "linux":
        os.sched_setaffinity(0, [timing.core])
    case = timing.case
    if timing.concurrency > 1:
        return time_concurrent_calls(version, case, timing.concurrency)
    deadline, best = perf_counter() + _MIN_TIMING_SECONDS, time_call(version, case)
    while timing.repeats and perf_counter() < deadline:
        best = min(best, time_call(version, case))
    return best


def measure_peak_bytes(version: LoadedCode, case: Case) -> int:
    """Return the peak of the memory that Python and NumPy allocate during the call."""
    unpacked = unpack_call(case)
    gc.collect()
    tracemalloc.start()
    time_call(version, case, unpacked)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def detect_timing_traits(version: LoadedCode, cases: Sequence[Case]) -> TimingTraits:
    """Run the cases, and find out whether the code keeps state or starts threads or processes.

    Every object that the project's modules can reach is examined, so a cache is found however it is written.
    """
    events: set[str] = set()
    sys.addaudithook(lambda event, _: events.add(event))
    initializes, keeps_state = (
        _changes_state(version, [c for c in cases if c.is_warmup is is_warmup]) for is_warmup in (True, False)
    )
    has_threads = not os.path.isdir(_THREADS_FOLDER) or len(os.listdir(_THREADS_FOLDER)) > 1
    return TimingTraits(
        initializes=initializes,
        keeps_state=keeps_state or "os.putenv" in events,
        is_parallel=has_threads or any(event.startswith(_PARALLELISM_EVENTS) for event in events),
    )


def _changes_state(version: LoadedCode, cases: Sequence[Case]) -> bool:
    """Run the cases, and return whether any object of the project changed."""
    before = [(each, _list_referents(each)) for each in _find_reachable_objects(version)]
    for case in cases:
        time_call(version, case)
    return any(_referents_differ(held, _list_referents(each)) for each, held in before)


def _find_reachable_objects(version: LoadedCode) -> list[object]:
    own = version.list_project_namespaces()
    found: list[object] = [*version.functions, *map(vars, version.modules.values()), *own]
    seen = {*map(id, found), id(vars(builtins))}
    for each in found:
        for inner in _list_referents(each) if len(found) < _MAX_OBJECTS else ():
            if id(inner) not in seen and not isinstance(inner, _ATOMS) and not _is_foreign(version, inner):
                seen.add(id(inner))
                found.append(inner)
    return found


def _is_foreign(version: LoadedCode, value: object) -> bool:
    """Return whether the value belongs to a library or to Python, and so is not the project's state."""
    if isinstance(value, dict) and "__builtins__" in value:
        return not version.is_project_file(value.get("__file__"))
    if isinstance(value, type):
        return not version.is_project_file(getattr(sys.modules.get(str(value.__module__)), "__file__", None))
    return type(value).__module__.partition(".")[0] in ("logging", "_frozen_importlib", "_frozen_importlib_external")


def _list_referents(value: object) -> list[object]:
    """List the objects that a value refers to, with a checksum for the content of an array."""
    held = gc.get_referents(value)
    if type(value) is FunctionType:
        held.append(vars(value))
    if type(value).__name__ in ("ndarray", "bytearray", "array") and hasattr(value, "__len__"):
        held.append(str(zlib.crc32(getattr(value, "tobytes", lambda: value)())))  # type: ignore[arg-type]
    return held


def _referents_differ(before: list[object], after: list[object]) -> bool:
    if len(before) != len(after):
        return True
    return any(
        one is not other and not (type(one) is str and one == other) for one, other in zip(before, after, strict=True)
    )
