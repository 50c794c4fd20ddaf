"""Records a sample of the calls to the targets, and is the pytest plugin that reports on each test.

A copy of this file is imported by the tests and the workload, so it must import nothing of Evolve. It writes straight
to a bounded set of files beside it, so a crash loses nothing but the calls that are still reading a generator.
"""

import gc
import inspect
import io
import json
import os
import signal
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, pairwise
from threading import get_ident
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evolve.scorers.function.sandboxed.packing import is_mock, join_streams, mark_stream, pack
else:
    from _evolve_packing import is_mock, join_streams, mark_stream, pack

MAX_PACKED_BYTES = 4 << 20
_SLOTS = 256
_MAX_STREAM_ITEMS, _MAX_STREAM_DEPTH = 5000, 4
_HERE, _STANDARD_LIBRARY = os.path.dirname(__file__), os.path.dirname(os.__file__)
_IS_WORKLOAD = os.path.isdir(f"{_HERE}/counts")
_GROWTH, _POWERS = (1.04, 540) if _IS_WORKLOAD else (1.15, 150)
_SAMPLED = frozenset(range(16)) | {int(16 * _GROWTH**power) for power in range(_POWERS)}
"""The calls of a test, or of a workload, that are recorded: the first few, and then ever fewer."""
_GAPS = [later - earlier for earlier, later in pairwise([-1, *sorted(_SAMPLED)])]
"""How many calls each recorded one stands for."""
_FREE_SECONDS, _SHARE_OF_TIME = 0.3, 0.2
"""Recording may take this many seconds of processor time, plus this share of the time that has passed."""

_recorders: dict[int, "CallRecorder"] = {}
_began = time.perf_counter()


class CallRecorder:
    """Records the calls to one target.

    An instrumented function begins with `recorder.should_record() and recorder.record_call()`. The first of these runs
    no Python code, since it adds to the time of every call. If the result is true, it passes each of its arguments
    through `substitute`.
    """

    seconds_spent = 0.0
    is_busy = False

    def __init__(self, number: int, module: str) -> None:
        self._number, self._module = number, module
        self._signature: inspect.Signature | None = None
        self._has_complained = False
        self._calls = self._saved_calls = self._weighed_calls = 0
        self._substitutes: dict[int, _Stream] = {}
        self.reset()

    def reset(self) -> None:
        """Start sampling again, as for a new test."""
        self.should_record = map(_SAMPLED.__contains__, count()).__next__
        self._gaps = iter(_GAPS)
        self.reached = False

    def record_call(self) -> bool:
        """Record the arguments of the calling function, unless recording has used up its time. It never raises.

        Return whether one of the arguments has a substitute.
        """
        began = time.perf_counter()
        is_first = not self.reached
        self.reached = True
        self._count_calls()
        if CallRecorder.is_busy or CallRecorder.seconds_spent > _FREE_SECONDS + _SHARE_OF_TIME * (began - _began):
            return False
        self._attempt(self._save_call, sys._getframe(1))
        if is_first:
            self._attempt(self._save_variables, sys._getframe(1))
        return bool(self._substitutes)

    def substitute(self, argument: object) -> object:
        """Return the argument or, for a generator, an iterator that notes the items which the call takes from it."""
        return self._substitutes.pop(id(argument), argument)

    def _attempt(self, save: Callable[..., None], *arguments: object) -> None:
        """Call `save`, and count its time. The first error is written to a file."""
        began, was_busy, CallRecorder.is_busy = time.thread_time(), CallRecorder.is_busy, True
        try:
            save(*arguments)
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                with suppress(OSError):
                    _write(f"lost-{self._number}", str(error).encode(errors="replace"))
        finally:
            CallRecorder.is_busy = was_busy
            CallRecorder.seconds_spent += time.thread_time() - began

    def _count_calls(self) -> None:
        """Save the number of calls each time that it has grown by a tenth. Only a workload has the folder for it."""
        self._calls += next(self._gaps, 0)
        if self._calls > 1.1 * self._saved_calls:
            self._saved_calls = self._calls
            with suppress(OSError):
                _write(f"counts/{self._number}-{os.getpid()}", b"%d" % self._calls)

    def _save_call(self, frame: FrameType) -> None:
        if self._signature is None:
            gc.unfreeze()  # A suite may freeze its objects, which hides them from `get_referrers`.
            function = next(each for each in gc.get_referrers(frame.f_code) if isinstance(each, FunctionType))
            self._signature = inspect.signature(function, follow_wrapped=False)
            name = frame.f_globals["__name__"]
            if name == "__main__":
                name = getattr(frame.f_globals.get("__spec__"), "name", self._module)
            self._module = name
            _write(f"module-{self._number}", json.dumps([name, [os.path.abspath(path) for path in sys.path]]).encode())
        values, bound = frame.f_locals, self._signature.bind_partial()
        generators: list[Any] = []
        for name, parameter in self._signature.parameters.items():
            if (value := values[name]) is not parameter.default:
                if _reads_a_generator(value):
                    generators.append(value)
                    value = mark_stream(len(generators) - 1)
                bound.arguments[name] = value
        packed = pack((bound.args, bound.kwargs), frame.f_globals, self._module)
        weight, self._weighed_calls = self._calls - self._weighed_calls, self._calls
        if not generators:
            self._write_call(packed, weight)
            return
        lifetime = _Lifetime()
        taken = [list[Any]() for _ in generators]
        weakref.finalize(lifetime, self._attempt, self._save_streams, packed, weight, taken, frame.f_globals)
        self._substitutes |= {id(each): _Stream(each, taken[at], lifetime) for at, each in enumerate(generators)}

    def _save_streams(self, call: bytes, weight: int, taken: list[list[Any]], namespace: Mapping[str, Any]) -> None:
        self._write_call(join_streams(call, pack(taken, namespace, self._module)), weight)

    def _write_call(self, packed: bytes, weight: int) -> None:
        """Write a call and, in a workload, how many calls it stands for."""
        if len(packed) > MAX_PACKED_BYTES:
            raise OverflowError(f"the arguments are larger than {MAX_PACKED_BYTES >> 20} MiB when compressed")
        # Large calls have a few slots for each size, where small ones cannot evict them.
        size = len(packed).bit_length()
        slot = zlib.crc32(packed) % _SLOTS if size <= 12 else _SLOTS + 8 * size + zlib.crc32(packed) % 8
        _write(f"call-{self._number}-{slot}", packed)
        if _IS_WORKLOAD:
            with io.FileIO(f"{_HERE}/weights", "a") as file:
                file.write(b"%d %d %d\n" % (self._number, zlib.crc32(packed), weight))

    def _save_variables(self, frame: FrameType) -> None:
        """Save the module variables as a test's fixtures have set them, keeping one sample for each size."""
        namespace, kept = frame.f_globals, {}
        for name, value in _find_variables(frame.f_code, namespace).items():
            with suppress(Exception):  # Such as an open file.
                if len(pack(value, namespace, self._module)) <= MAX_PACKED_BYTES // 4:
                    kept[name] = value
        if kept:
            packed = pack(((), kept), namespace, self._module)
            _write(f"variables-{self._number}-{len(packed).bit_length()}", packed)


class _Lifetime:
    """Is shared by the streams of one call. The call is saved when the last of them has been dropped."""


class _Stream:
    """Takes the place of a generator, and notes its items. It never reads ahead, since that could have effects."""

    def __init__(self, source: Any, taken: list[Any], lifetime: _Lifetime) -> None:
        self._source, self._taken, self._lifetime = source, taken, lifetime

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        item = next(self._source)
        if len(self._taken) < _MAX_STREAM_ITEMS:
            self._taken.append(item)
        return item


def _reads_a_generator(value: object, depth: int = _MAX_STREAM_DEPTH) -> bool:
    """Return whether the value is a generator, or one of Python's own iterators around one, such as a `map`."""
    if (kind := type(value)) in (GeneratorType, _Stream):
        return True
    if not depth or kind.__module__ not in ("builtins", "itertools") or not hasattr(kind, "__next__"):
        return False
    held = (part for each in gc.get_referents(value) for part in (each[:8] if type(each) is tuple else [each]))
    return any(_reads_a_generator(each, depth - 1) for each in held)


def get_recorder(number: int, module: str) -> CallRecorder:
    """Return the recorder for the target with this index, creating it on first use."""
    return _recorders.setdefault(number, CallRecorder(number, module))


def _find_variables(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the module variables that the code uses, directly or through other functions of the module.

    Those of another module are named `module:name`. Of a library's, only the mocks count.
    """
    codes, found = [code], dict[str, Any]()
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType) and inner not in codes]
        for name in (name for name in each.co_names if name in namespace and not name.startswith(("__", "_evolve"))):
            if type(value := namespace[name]) is FunctionType and value.__globals__ is namespace:
                if value.__code__ not in codes:
                    codes.append(value.__code__)
            elif _is_variable(value):
                found[name] = value
            elif type(value) is ModuleType:
                file = vars(value).get("__file__") or _STANDARD_LIBRARY
                counts = is_mock if "site-packages" in file or file.startswith(_STANDARD_LIBRARY) else _is_variable
                members = ((key, vars(value)[key]) for key in each.co_names if key in vars(value))
                found |= {f"{value.__name__}:{key}": member for key, member in members if counts(member)}
    return found


def _is_variable(value: object) -> bool:
    return is_mock(value) or not (callable(value) or isinstance(value, ModuleType))


def _write(name: str, content: bytes) -> None:
    """Write a file beside this module atomically. It avoids `open`, which a test may have mocked."""
    with io.FileIO(draft := f"{_HERE}/draft-{os.getpid()}-{get_ident()}", "w") as file:
        file.write(content)
    os.replace(draft, f"{_HERE}/{name}")


def _build_plugin() -> object:
    """Build the pytest plugin that selects the tests, limits their time and logs each outcome."""
    import pytest

    with open(f"{_HERE}/options.json") as file:
        options = json.load(file)
    wanted, log = set(options["only"]), io.FileIO(f"{_HERE}/tests.jsonl", "a")

    def fail_on_timeout(*_: object) -> None:
        pytest.fail(f"The test took more than {options['timeout']:g} s (`timeout`).")

    def log_outcome(report: Any, outcome: str) -> None:
        reached = any(each.reached for each in _recorders.values())
        why = report.longreprtext[-3000:] if report.failed else ""
        log.write(json.dumps([report.nodeid, outcome, getattr(report, "duration", 0), reached, why]).encode() + b"\n")

    class Plugin:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if not wanted or item.nodeid in wanted]
            _write("collected", json.dumps([item.nodeid for item in items]).encode())

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_protocol(self) -> Iterator[None]:
            for each in _recorders.values():
                each.reset()
            signal.signal(signal.SIGALRM, fail_on_timeout)
            signal.setitimer(signal.ITIMER_REAL, options["timeout"])
            yield
            signal.setitimer(signal.ITIMER_REAL, 0)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                log_outcome(report, "failed")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                log_outcome(report, report.outcome)

    return Plugin()


def pytest_configure(config: Any) -> None:
    """Register the plugin. pytest calls this hook."""
    config.pluginmanager.register(_build_plugin())
