"""Follows one evaluation to the end of all its processes, and enforces its limits."""

import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace

from evolve.executor.worker import processes, protocol
from evolve.executor.worker.confinement import Supervisor
from evolve.executor.worker.protocol import Channel, ResourceLimits, Shell, Start
from evolve.executor.worker.text import OutputBuffer
from evolve.executor.worker.workspace import Workspace
from evolve.program import Evaluation, Job

_DISK_SECONDS = 0.25
_WAIT_PER_EFFORT = 10
"""A slow measurement is taken less often, so that measuring takes at most about a tenth of a core."""
_THREADS_PER_PROCESS = 16
_FASTEST_GROWTH = 10 << 30
"""Bytes a second. One process that is far below its limit cannot reach it soon, and is sampled less often."""

_MAX_RESULT_BYTES = protocol.MAX_ANSWER_BYTES // 2
_CHUNK_BYTES = 1 << 16
_SIGNAL_CAUSES: dict[int, str] = {
    signal.SIGSEGV: "it crashed in native code, or overflowed the stack",
    signal.SIGBUS: "it crashed in native code",
    signal.SIGILL: "it crashed in native code",
    signal.SIGFPE: "native code divided by zero",
    signal.SIGABRT: "it aborted",
    signal.SIGKILL: "it was killed, perhaps because the machine ran out of memory before `memory_mb` was reached",
}


class ResourceMeter:
    """Measures the processes, memory and disk use of one evaluation.

    It takes samples, since a limit on address space would break threads, CUDA and mapped files.
    """

    def __init__(self, start: Start, descendants: processes.Descendants, view: Workspace) -> None:
        self.limits = start.limits
        self._memory_mb = start.memory_mb
        self._descendants = descendants
        self._view = view
        self.peak_bytes = self._resident_when_measured = 0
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
            self.peak_bytes = max(self.peak_bytes, used)
        if used > self._memory_mb << 20:
            return f"The evaluation was stopped: it used more than {self._memory_mb} MB of memory (`memory_mb`)."
        safe = min(_DISK_SECONDS, ((self._memory_mb << 20) - used) / _FASTEST_GROWTH) if len(running) == 1 else 0
        self.due = _schedule_next_sample(began, max(safe, self.limits.sample_seconds))
        return self._check_disk(running) if time.monotonic() >= self._disk_due else None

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
        with suppress(OSError), open("/proc/loadavg", "rb", buffering=0) as load:
            # This limit counts threads, and all of the user's.
            running = int(load.read(100).split()[3].partition(b"/")[2])
            _lower_limit(resource.RLIMIT_NPROC, running + _THREADS_PER_PROCESS * limits.processes)
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"1000")


def _lower_limit(kind: int, value: int) -> None:
    """Lower a resource limit to `value`, unless it is already lower."""
    soft = resource.getrlimit(kind)[0]
    value = value if soft == resource.RLIM_INFINITY else min(value, soft)
    resource.setrlimit(kind, (value, value))


def _schedule_next_sample(effort_began: float, shortest: float) -> float:
    """Return when to measure again. The wait grows with the processor time that the last measurement took."""
    return time.monotonic() + max(shortest, _WAIT_PER_EFFORT * (time.process_time() - effort_began))


class Monitor:
    """Waits for the result of one child, and stops the child if it exceeds a limit."""

    def __init__(
        self,
        pid: int,
        request: Job | Shell,
        meter: ResourceMeter,
        output: OutputBuffer,
        descendants: processes.Descendants,
    ) -> None:
        self._pid = pid
        self._request = request
        self._meter = meter
        self._output = output
        self._descendants = descendants
        self._began = time.monotonic()
        self._result = protocol.LineBuffer(_MAX_RESULT_BYTES)
        self._exit_code: int | None = None
        self._peak_bytes = 0

    def wait(self, channel: Channel, output: int, result: int, supervisor: Supervisor | None) -> Evaluation:
        """Read the child's `output` and `result` pipes until it has an outcome, then end its processes."""
        os.set_blocking(output, False)
        os.set_blocking(result, False)
        try:
            outcome = self._follow(channel, output, result, supervisor)
            seconds = time.monotonic() - self._began
        finally:
            if self._exit_code is None:
                processes.kill(self._pid, self._pid)
                self._reap(self._pid, 0)
            self._descendants.kill()
        while chunk := _read_available(output):
            self._output.add(chunk)
        memory_mb = max(self._peak_bytes, self._meter.peak_bytes) / (1 << 20)
        return replace(outcome, output=self._output.render(), seconds=seconds, memory_mb=round(memory_mb, 1))

    def _follow(self, channel: Channel, output: int, result: int, supervisor: Supervisor | None) -> Evaluation:
        """Poll the child until it reports, ends, exceeds a limit or is cancelled."""
        poll = select.poll()
        for descriptor in (channel.incoming, output, result, *([supervisor.descriptor] if supervisor else [])):
            poll.register(descriptor, select.POLLIN)
        deadline, must_poll_often = self._began + self._request.timeout, supervisor is not None
        while channel.take_buffered() is None:
            pause = min(self._meter.due, deadline) - time.monotonic()
            pause = min(pause, self._meter.limits.sample_seconds) if must_poll_often else pause
            for descriptor, events in poll.poll(1000 * max(0, pause)):
                if descriptor == channel.incoming:
                    channel.fill()
                elif not events & select.POLLIN:
                    poll.unregister(descriptor)
                    must_poll_often = True  # The child is ending, and nothing will say when it has.
                elif descriptor == output:
                    self._output.add(_read_available(output))
                elif supervisor and descriptor == supervisor.descriptor:
                    supervisor.answer()
            if supervisor:
                supervisor.retry()
            self._reap(-1, os.WNOHANG)
            if outcome := self._read_result(result) or self._explain_exit() or self._check_limits(deadline):
                return outcome
        return Evaluation(error="The evaluation was cancelled.")

    def _reap(self, pid: int, options: int) -> None:
        """Collect the processes that have ended, and record the child's exit code and peak memory."""
        with suppress(ChildProcessError):
            while (ended := os.wait4(pid, options))[0]:
                if ended[0] == self._pid:
                    self._exit_code = os.waitstatus_to_exitcode(ended[1])
                    self._peak_bytes = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _read_result(self, result: int) -> Evaluation | None:
        """Return the evaluation that the child has sent, or `None` if it has not sent one yet."""
        try:
            while chunk := _read_available(result):
                self._result.add(chunk)
                if (line := self._result.take()) is not None:
                    if isinstance(message := protocol.decode(line), Evaluation):
                        return message
                    raise protocol.ProtocolError("something other than a result")
        except protocol.ProtocolError as error:
            return Evaluation(error=f"The evaluation's result could not be read: it sent {error}.")
        return None

    def _explain_exit(self) -> Evaluation | None:
        """Return the evaluation of a child that has exited without a result, or `None` if it still runs."""
        code = self._exit_code
        if code is None:
            return None
        if code < 0:
            cause = f": {_SIGNAL_CAUSES[-code]}" if -code in _SIGNAL_CAUSES else ""
            name = next((each.name for each in signal.Signals if each == -code), str(-code))
            return Evaluation(error=f"The process was ended by signal {name}{cause}.")
        if isinstance(self._request, Shell):
            return Evaluation(error=f"It exited with code {code}." if code else None)
        return Evaluation(error=f"The process exited at once (os._exit) with code {code}, before it had a result.")

    def _check_limits(self, deadline: float) -> Evaluation | None:
        """Return a failed evaluation if the child has exceeded a limit, and otherwise `None`."""
        now, output_mb = time.monotonic(), self._meter.limits.output_mb
        if now >= deadline:
            setting = " (`timeout`)" if isinstance(self._request, Job) else ""
            error = f"The evaluation was stopped: it took more than {self._request.timeout:g} s{setting}."
            return Evaluation(error=error, timed_out=True)
        if self._output.size > output_mb << 20:
            return Evaluation(error=f"The evaluation was stopped: it printed more than {output_mb} MB.")
        if now >= self._meter.due and (excess := self._meter.check_limits()):
            return Evaluation(error=excess)
        return None


def _read_available(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK_BYTES)
    except BlockingIOError:
        return b""
