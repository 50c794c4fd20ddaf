"""Keeps the time that crossing takes off the scorer's clocks, and finds out whether the scorer reads them."""

import builtins
import importlib
import math
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from evolve.executor.worker.separation.facts import Facts

_CLOCKS = {"wall": ("perf_counter", "monotonic", "time"), "cpu": ("process_time", "thread_time")}
_OTHER_CLOCKS = ((time, "clock_gettime"), (time, "clock_gettime_ns"), (os, "times"))
"""These are not adjusted, so a scorer that times a call by one of them is not separated."""
_WAITERS = ("threading", "subprocess", "selectors", "queue", "asyncio", "multiprocessing", "concurrent", "logging")
"""These read a clock for their timeouts and records, and never for a score."""

wall_time, cpu_time = time.perf_counter, time.process_time
"""The real clocks."""

Mark = tuple[float, float]


class Clocks:
    """The scorer's clocks. They stand still while a call crosses, and advance by what the target itself took."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._offsets = {"wall": 0.0, "cpu": 0.0}
        self._read_before_a_call: set[str] = set()
        self._read: set[str] = set()
        self._readings: dict[object, float] = {}
        self.uses_cpu = facts.is_survey or facts.has("clock", "cpu")
        self.is_adjusted = not facts.is_survey and (self.uses_cpu or facts.has("clock", "wall"))
        if facts.is_survey or self.is_adjusted:
            self._install()

    def restart(self) -> None:
        """Forget the last readings, since a forked process's processor time starts again from zero."""
        self._readings.clear()

    def mark(self) -> Mark:
        """Return the real time at which crossing begins."""
        self._read_before_a_call |= self._read
        return wall_time(), cpu_time() if self.uses_cpu else 0.0

    def skip(self, mark: Mark, wall: float = 0.0, cpu: float = 0.0) -> None:
        """Take the time since `mark` off the clocks, but for what the target took."""
        if self.is_adjusted:
            if self.uses_cpu:
                self._offsets["cpu"] += cpu_time() - mark[1] - cpu
            self._offsets["wall"] += wall_time() - mark[0] - wall

    def _install(self) -> None:
        for kind, names in _CLOCKS.items():
            for name in names:
                for suffix, scale in (("", 1), ("_ns", 10**9)):
                    real = getattr(time, name + suffix)
                    clock = self._watch(kind, real) if self._facts.is_survey else self._adjust(kind, real, scale)
                    setattr(time, name + suffix, clock)
        for owner, name in _OTHER_CLOCKS if self._facts.is_survey else ():
            setattr(owner, name, self._watch_other(f"{owner.__name__}.{name}", getattr(owner, name)))
        if "timeit" in sys.modules:  # Its functions hold the real clock as a default.
            importlib.reload(sys.modules["timeit"])

    def _watch(self, kind: str, real: Callable[[], float]) -> Callable[[], float]:
        def read() -> float:
            if str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] not in _WAITERS:
                self._read.add(kind)
                if kind in self._read_before_a_call:
                    self._facts.note("clock", kind)
            return real()

        return read

    def _watch_other(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any) -> Any:
            self._read.add(name)
            if name in self._read_before_a_call:
                self._facts.note("unsupported", f"the scorer reads a clock through {name}")
            return real(*args)

        return read

    def _adjust(self, kind: str, real: Callable[[], float], scale: int) -> Callable[[], float]:
        readings = self._readings

        def read() -> float:
            offset, last = self._offsets[kind] * scale, readings.get(real, 0)
            least = last + 1 if scale > 1 else math.nextafter(last, math.inf)  # No interval may be zero, or less.
            readings[real] = last = max(real() - (int(offset) if scale > 1 else offset), least)
            return last

        return read


class ImportTimer:
    """Measures the wall and processor time of a block, less what it spends on importing libraries."""

    def __init__(self, project: str) -> None:
        self._project = project + os.sep
        self._import = builtins.__import__
        self.seconds: Mark = (0.0, 0.0)

    def __enter__(self) -> "ImportTimer":
        builtins.__import__ = self._import_and_time
        self.seconds = (-wall_time(), -cpu_time())
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = (self.seconds[0] + wall_time(), self.seconds[1] + cpu_time())
        builtins.__import__ = self._import

    def _import_and_time(self, *args: Any, **kwargs: Any) -> ModuleType:
        before = (self.seconds[0] + wall_time(), self.seconds[1] + cpu_time())
        module = self._import(*args, **kwargs)
        if not str(vars(module).get("__file__")).startswith(self._project):
            self.seconds = (before[0] - wall_time(), before[1] - cpu_time())
        return module
