"""Limits the processes, memory and disk space of one evaluation."""

import os
import resource
import sys
import time
from contextlib import suppress

from evolve.executor.worker import processes
from evolve.executor.worker.protocol import ResourceLimits, Start
from evolve.executor.worker.workspace import Workspace

_DISK_SECONDS = 0.25
_WAIT_PER_EFFORT = 10
"""A slow measurement is taken less often, so that measuring takes at most about a tenth of a core."""
_THREADS_PER_PROCESS = 16
_FASTEST_GROWTH = 10 << 30
"""Bytes a second, for one process. An evaluation that cannot reach its limit soon is sampled less often."""
_USUAL_PROCESSES = 2
"""The scorer's and the candidate's."""
_SMALL_BYTES = 48 << 20
"""Up to this resident size, the processes are little more than copies of the worker."""


class ResourceMeter:
    """Measures the processes, memory and disk use of one evaluation.

    It takes samples, since a limit on address space would break threads, CUDA and mapped files.
    """

    def __init__(self, start: Start, descendants: processes.Descendants, view: Workspace) -> None:
        self.limits = start.limits
        self._memory_mb = start.memory_mb
        self._descendants = descendants
        self._view = view
        self.peak_bytes = 0
        self._resident_when_measured = _SMALL_BYTES
        self.due = time.monotonic() + self.limits.sample_seconds
        self._disk_due = time.monotonic() + _DISK_SECONDS

    def check_limits(self) -> str | None:
        """Take a sample. Return an error message if a limit was exceeded, and otherwise `None`."""
        began = time.process_time()
        running = self._descendants.find()
        if len(running) > self.limits.processes:
            return f"The evaluation was stopped: it ran more than {self.limits.processes} processes at once."
        used = sum(process.resident_bytes for process in running)
        # The exact figure is slow to get, so it is asked for only near the limit or a new peak.
        if used > self._memory_mb << 20 or (used > 1.1 * self._resident_when_measured and len(running) > 1):
            self._resident_when_measured = used
            used = sum(map(processes.measure_memory, running))
            if self._descendants.spared:  # What a process shares with its template is its own all the same.
                used = max(used, *map(processes.measure_unshared_memory, running))
            self.peak_bytes = max(self.peak_bytes, used)
        if used > self._memory_mb << 20:
            return f"The evaluation was stopped: it used more than {self._memory_mb} MB of memory (`memory_mb`)."
        room = (self._memory_mb << 20) - used
        room -= self._make_room(room) if self._descendants.spared else 0
        safe = min(_DISK_SECONDS, room / _FASTEST_GROWTH / len(running)) if 0 < len(running) <= _USUAL_PROCESSES else 0
        self.due = _schedule_next_sample(began, max(safe, self.limits.sample_seconds))
        return self._check_disk(running) if time.monotonic() >= self._disk_due else None

    def _make_room(self, room: int) -> int:
        """End the worker's templates if they take more memory than the evaluation leaves. Return what they still take.

        A container has room for `memory_mb` and little more.
        """
        templates = list(filter(None, map(processes.look_up, self._descendants.spared)))
        if (held := sum(each.resident_bytes for each in templates)) <= room:
            return held
        if sum(map(processes.measure_memory, templates)) > room:
            for each in templates:
                processes.kill(each.pid, each.group)
        return room

    def _check_disk(self, running: list[processes.Process]) -> str | None:
        began = time.process_time()
        if self._view.wrote_more_than(self.limits.disk_mb << 20, processes.find_deleted_files(running)):
            return f"The evaluation was stopped: it wrote more than {self.limits.disk_mb} MB of files."
        self._disk_due = _schedule_next_sample(began, _DISK_SECONDS)
        return None


def set_kernel_limits(limits: ResourceLimits) -> None:
    """Set the kernel's limits, in the child, on what could grow too far between two samples."""
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_FSIZE, limits.disk_mb << 20)
    if sys.platform == "linux":
        with suppress(OSError):
            # This limit counts threads, and all of the user's.
            running = int(processes.read_small_file("/proc/loadavg").split()[3].partition(b"/")[2])
            _lower_limit(resource.RLIMIT_NPROC, running + _THREADS_PER_PROCESS * limits.processes)
        with suppress(OSError):
            score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
            try:
                os.write(score, b"1000")
            finally:
                os.close(score)


def _lower_limit(kind: int, value: int) -> None:
    """Lower a resource limit to `value`, unless it is already lower."""
    soft = resource.getrlimit(kind)[0]
    value = value if soft == resource.RLIM_INFINITY else min(value, soft)
    resource.setrlimit(kind, (value, value))


def _schedule_next_sample(effort_began: float, shortest: float) -> float:
    """Return when to measure again. The wait grows with the processor time that the last measurement took."""
    return time.monotonic() + max(shortest, _WAIT_PER_EFFORT * (time.process_time() - effort_began))
