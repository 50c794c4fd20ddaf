"""Times code so that other programs on the machine count as little as possible."""

import resource
import sys
from functools import cache
from time import perf_counter, sleep, thread_time

_PROBE_SECONDS = 0.0002


class Stopwatch:
    """Measures processor time while the thread only computes, and elapsed time once it has waited for anything.

    On an idle machine both are the same. On a busy one, processor time leaves out the turns of other programs.
    """

    def __init__(self) -> None:
        self._waits = _count_waits() if _has_processor_clock() else None
        self._processor, self._began = thread_time(), perf_counter()

    def read(self) -> float:
        """Return the seconds since the stopwatch was made."""
        elapsed, processor = perf_counter() - self._began, thread_time() - self._processor
        return min(elapsed, processor) if self._waits == _count_waits() else elapsed


def _count_waits() -> int:
    """Return how often this thread has given up the processor by itself."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


@cache
def _has_processor_clock() -> bool:
    """Tell whether the system counts waits and has a fine processor clock. macOS and gVisor do not."""
    waits, before = _count_waits(), thread_time()
    sleep(_PROBE_SECONDS)
    return _count_waits() > waits and 0 < thread_time() - before < 5 * _PROBE_SECONDS
