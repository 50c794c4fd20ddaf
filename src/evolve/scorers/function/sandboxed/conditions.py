"""Gives a call the same random numbers and the same clock, whichever version makes it and whenever it does."""

import ctypes
import gc
import os
import random
import sys
import time
import zlib
from collections.abc import Callable
from datetime import datetime, timezone, tzinfo
from functools import cache
from typing import Any

from evolve.scorers.function.sandboxed.calls import LoadedCode
from evolve.scorers.function.sandboxed.messages import Case

_DELAYS = (0, 0, 0.5, 7, 90, 4000, 90_000)
"""How many seconds after the recording a generated call takes place. A rewrite that keeps the time then shows."""
_FREE_READS, _TICK = 100_000, 0.001


def seed_generators(version: LoadedCode, case: Case) -> None:
    """Seed `random`, NumPy, and the generators that the targets' modules hold. Each case has its own seed."""
    random.seed(seed := _seed_of(case))
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)
    for each in _find_generators(version):
        if type(each).__name__ == "Generator":
            each.bit_generator.state = type(each.bit_generator)(seed).state
        else:
            each.seed(seed)


def fix_conditions(version: LoadedCode, case: Case) -> None:
    """Set the seeds, the system's randomness and the clock for a case. The process never gets the real ones back."""
    seed_generators(version, case)
    _replace_sources(version, os.getpid()).reset(case)


def _seed_of(case: Case) -> int:
    return zlib.crc32(case.packed[-64:].encode())


@cache
def _find_generators(version: LoadedCode) -> list[Any]:
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    return [each for module in version.modules.values() for each in vars(module).values() if type(each) in kinds]


class _Sources:
    """A clock that stands still unless the code sleeps, and a seeded stream in place of the system's randomness.

    A rewrite may therefore read the time less often. After very many reads the clock moves, so that a wait ends.
    """

    def __init__(self, version: LoadedCode) -> None:
        self._version, self.stream = version, random.Random(0)
        self._passed, self._reads, self._ticks = 0.0, 0, 0

    def reset(self, case: Case) -> None:
        """Go back to the state in which this case begins."""
        self.stream.seed(-1 - _seed_of(case))
        self._passed = _DELAYS[_seed_of(case) % len(_DELAYS)] if case.origin == "generated" else 0
        self._reads = self._ticks = 0

    def now(self) -> float:
        """Return the seconds since 1970."""
        return self._version.request.baseline.time + self._read()

    def list_replacements(self) -> dict[Any, Callable[..., Any]]:
        """Map each real function to the one that takes its place."""
        real_sleep, real_local, real_utc, real_format = time.sleep, time.localtime, time.gmtime, time.strftime

        def sleep(seconds: float) -> None:
            real_sleep(seconds)
            self._passed += seconds

        return {
            time.time: self.now,
            time.time_ns: lambda: int(self.now() * 1e9),
            time.sleep: sleep,
            time.localtime: lambda at=None: real_local(self.now() if at is None else at),
            time.gmtime: lambda at=None: real_utc(self.now() if at is None else at),
            time.strftime: lambda form, at=None: real_format(form, at or real_local(self.now())),
            time.monotonic: self._in_project(time.monotonic, self._read),
            time.perf_counter: self._in_project(time.perf_counter, self._tick),
            os.urandom: self.stream.randbytes,
        }

    def _in_project(self, real: Callable[[], float], read: Callable[[], float]) -> Callable[[], float]:
        """Return a clock that is replaced only for the project's code, since an event loop needs the real one."""
        version = self._version

        def clock() -> float:
            is_own = version.is_project_file(sys._getframe(1).f_code.co_filename)
            return version.request.baseline.monotonic_time + read() if is_own else real()

        return clock

    def _read(self) -> float:
        self._reads += 1
        return self._passed + _TICK * max(0, self._reads - _FREE_READS)

    def _tick(self) -> float:
        """Move at each read, since code divides by the durations that it measures."""
        self._ticks += 1
        return self._passed + _TICK * self._ticks


@cache
def _replace_sources(version: LoadedCode, pid: int) -> _Sources:
    """Replace the clocks and the system's randomness in the process with this id. A test's mock of one stays."""
    sources, real_seed = _Sources(version), random.Random.seed
    replacements = {id(old): new for old, new in sources.list_replacements().items() if type(old) is type(len)}
    for namespace in (vars(time), vars(os), vars(random), *version.list_project_namespaces()):
        namespace.update({name: replacements[id(each)] for name, each in namespace.items() if id(each) in replacements})

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        real_seed(self, sources.stream.getrandbits(64) if a is None else a, version)

    def now(cls: type[datetime], /, tz: tzinfo | None = None) -> datetime:
        return cls.fromtimestamp(sources.now(), tz)

    random.Random.seed = seed  # type: ignore[method-assign]
    # A subclass in place of `datetime` would change the type of results, so the class itself is changed.
    members = gc.get_referents(vars(datetime))[0]
    members["now"] = classmethod(now)
    members["utcnow"] = classmethod(lambda cls: now(cls, timezone.utc).replace(tzinfo=None))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))
    return sources
