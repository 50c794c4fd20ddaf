"""Records a sample of the calls to the targets, and is the pytest plugin that reports on each test.

A copy of this file is imported by the tests and the workload, which may be unable to import Evolve. What it finds
goes straight to a bounded set of files beside it, so it holds nothing in memory and a crash loses nothing.
"""

import gc
import inspect
import io
import json
import os
import signal
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evolve.scorers.function.sandboxed.packing import pack
else:
    from _evolve_packing import pack

MAX_PACKED_BYTES = 4 << 20
_SLOTS = 256
_SAMPLED = frozenset(range(16)) | {int(16 * 1.15**power) for power in range(150)}
"""The calls of a test, or of a workload, that are recorded: the first few, and then ever fewer."""
_FREE_SECONDS, _SHARE_OF_TIME = 0.3, 0.2
_HERE = os.path.dirname(__file__)

_taps: dict[int, "Tap"] = {}
_began = time.perf_counter()


def _variables_of(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The data of its module that the code uses, also through the functions there."""
    codes, found = [code], dict[str, Any]()
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType) and inner not in codes]
        for name in (name for name in each.co_names if name in namespace and not name.startswith(("__", "_evolve"))):
            if type(value := namespace[name]) is FunctionType and value.__globals__ is namespace:
                codes += [value.__code__] * (value.__code__ not in codes)
            elif not (callable(value) or isinstance(value, ModuleType)):
                found[name] = value
    return found


class Tap:
    """A tapped function begins with `tap.wants() and tap.note()`. The first is all C, since every call pays for it."""

    spent = 0.0
    busy = False

    def __init__(self, number: int, module: str) -> None:
        self._number, self._module = number, module
        self._signature: inspect.Signature | None = None
        self._has_complained = False
        self.begin()

    def begin(self) -> None:
        self.wants = map(_SAMPLED.__contains__, count()).__next__
        self.reached = False

    def note(self) -> None:
        is_first, self.reached, began = not self.reached, True, time.perf_counter()
        if Tap.busy or Tap.spent > _FREE_SECONDS + _SHARE_OF_TIME * (began - _began):
            return
        Tap.busy = True
        try:
            self._keep(sys._getframe(1))
            if is_first:
                self._keep_variables(sys._getframe(1))
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                with suppress(OSError):
                    _write(f"lost-{self._number}", str(error).encode(errors="replace"))
        finally:
            Tap.busy, Tap.spent = False, Tap.spent + time.perf_counter() - began

    def _keep(self, frame: FrameType) -> None:
        if self._signature is None:
            function = next(each for each in gc.get_referrers(frame.f_code) if isinstance(each, FunctionType))
            self._signature = inspect.signature(function, follow_wrapped=False)
            name = frame.f_globals["__name__"]
            if name == "__main__":
                name = getattr(frame.f_globals.get("__spec__"), "name", self._module)
            self._module = name
            _write(f"module-{self._number}", json.dumps([name, [os.path.abspath(path) for path in sys.path]]).encode())
        values, bound = frame.f_locals, self._signature.bind_partial()
        for name, parameter in self._signature.parameters.items():
            if values[name] is not parameter.default:
                bound.arguments[name] = values[name]
        packed = pack((bound.args, bound.kwargs), frame.f_globals, self._module)
        if len(packed) > MAX_PACKED_BYTES:
            raise OverflowError(f"the arguments are larger than {MAX_PACKED_BYTES >> 20} MiB when compressed")
        # Large calls have a few slots for each size, where small ones cannot evict them.
        size = len(packed).bit_length()
        slot = zlib.crc32(packed) % _SLOTS if size <= 12 else _SLOTS + 8 * size + zlib.crc32(packed) % 8
        _write(f"call-{self._number}-{slot}", packed)

    def _keep_variables(self, frame: FrameType) -> None:
        """As a test's fixtures have left them: one sample for each of a few sizes."""
        space, kept = frame.f_globals, {}
        for name, value in _variables_of(frame.f_code, space).items():
            with suppress(Exception):  # Such as a lock.
                if len(pack(value, space, self._module)) <= MAX_PACKED_BYTES // 4:
                    kept[name] = value
        if kept:
            packed = pack(((), kept), space, self._module)
            _write(f"variables-{self._number}-{len(packed).bit_length()}", packed)


def tap(number: int, module: str) -> Tap:
    return _taps.setdefault(number, Tap(number, module))


def _write(name: str, content: bytes) -> None:
    """Past `open`, which a test may have mocked."""
    with io.FileIO(draft := f"{_HERE}/draft-{os.getpid()}", "w") as file:
        file.write(content)
    os.replace(draft, f"{_HERE}/{name}")


def _plugin() -> object:
    import pytest

    with open(f"{_HERE}/wishes.json") as file:
        wishes = json.load(file)
    wanted, log = set(wishes["only"]), io.FileIO(f"{_HERE}/tests.jsonl", "a")

    def too_slow(*_: object) -> None:
        pytest.fail(f"The test took more than {wishes['timeout']:g} s (`timeout`).")

    def tell(report: Any, outcome: str) -> None:
        reached = any(each.reached for each in _taps.values())
        why = report.longreprtext[-3000:] if report.failed else ""
        log.write(json.dumps([report.nodeid, outcome, getattr(report, "duration", 0), reached, why]).encode() + b"\n")

    class Plugin:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if not wanted or item.nodeid in wanted]
            _write("collected", json.dumps([item.nodeid for item in items]).encode())

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_protocol(self) -> Iterator[None]:
            for each in _taps.values():
                each.begin()
            signal.signal(signal.SIGALRM, too_slow)
            signal.setitimer(signal.ITIMER_REAL, wishes["timeout"])
            yield
            signal.setitimer(signal.ITIMER_REAL, 0)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                tell(report, "failed")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                tell(report, report.outcome)

    return Plugin()


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(_plugin())
