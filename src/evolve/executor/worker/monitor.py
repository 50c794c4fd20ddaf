"""Follows one evaluation to the end of all its processes, and enforces its limits."""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace

from evolve.executor.worker import processes, protocol
from evolve.executor.worker.launcher import Launcher
from evolve.executor.worker.limits import ResourceMeter
from evolve.executor.worker.protocol import Channel, Shell
from evolve.executor.worker.text import OutputBuffer
from evolve.program import Evaluation, Job

CANCELLED = "The evaluation was cancelled."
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


class Monitor:
    """Waits for the result of one child, and stops the child if it exceeds a limit."""

    def __init__(self, pid: int, request: Job | Shell, launcher: Launcher, output: OutputBuffer) -> None:
        sandbox = launcher.sandbox
        self._pid = pid
        self._request = request
        self._launcher = launcher
        self._meter = ResourceMeter(sandbox.confinement.start, sandbox.descendants, sandbox.view)
        self._output = output
        self._began = time.monotonic()
        self._result = protocol.LineBuffer(_MAX_RESULT_BYTES)
        self._exit_code: int | None = None
        self._peak_bytes = 0

    def wait(self, *, spent: float = 0.0, lifeline: int | None = None) -> Evaluation:
        """Read the child's pipes until it has an outcome, then end the request's processes.

        Args:
            spent: The seconds of the timeout that the child's template has used.
            lifeline: For a template, the worker's end of its socket. It is spared if it succeeds.
        """
        launcher, descendants = self._launcher, self._launcher.sandbox.descendants
        os.set_blocking(launcher.output, False)
        os.set_blocking(launcher.result, False)
        try:
            outcome = self._follow(launcher.sandbox.channel, self._began + self._request.timeout - spent)
            seconds = time.monotonic() - self._began
            if lifeline is not None and outcome.error is None:
                descendants.spared[self._pid] = lifeline
        finally:
            is_left = self._exit_code is None and self._pid not in descendants.spared
            running = [*launcher.list_candidates(), *[self._pid] * is_left]
            for pid in running:
                processes.kill(pid, pid)
            for pid in running:
                self._reap(pid, 0)
            descendants.kill()
        while chunk := _read_available(launcher.output):
            self._output.add(chunk)
        memory_mb = max(self._peak_bytes, self._meter.peak_bytes) / (1 << 20)
        return replace(outcome, output=self._output.render(), seconds=seconds, memory_mb=round(memory_mb, 1))

    def _follow(self, channel: Channel, deadline: float) -> Evaluation:
        """Poll the child until it reports, ends, exceeds a limit or is cancelled."""
        launcher, closed = self._launcher, set[int]()
        while channel.take_buffered() is None:
            poll = select.poll()
            for descriptor in {channel.incoming, launcher.output, launcher.result, *launcher.handlers} - closed:
                poll.register(descriptor, select.POLLIN)
            pause = min(self._meter.due, deadline) - time.monotonic()
            if closed or launcher.needs_polling:  # After a pipe has closed, nothing will say when the child has ended.
                pause = min(pause, self._meter.limits.sample_seconds)
            for descriptor, events in poll.poll(1000 * max(0, pause)):
                if descriptor == channel.incoming:
                    channel.fill()
                elif not events & select.POLLIN and descriptor in launcher.handlers:
                    launcher.release(descriptor)
                elif not events & select.POLLIN:
                    closed.add(descriptor)
                elif descriptor == launcher.output:
                    self._output.add(_read_available(descriptor))
                elif descriptor != launcher.result:
                    launcher.handlers[descriptor]()
            for supervisor in launcher.supervisors:
                supervisor.retry()
            self._reap(-1, os.WNOHANG)
            if outcome := self._read_result(launcher.result) or self._explain_exit() or self._check_limits(deadline):
                return outcome
        return Evaluation(error=CANCELLED)

    def _reap(self, pid: int, options: int) -> None:
        """Collect the processes that have ended, and record the child's exit code and peak memory."""
        with suppress(ChildProcessError):
            while (ended := os.wait4(pid, options))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                self._launcher.report_exit(ended[0], code)
                if ended[0] == self._pid:
                    self._exit_code = code
                    self._peak_bytes = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                if ended[0] == pid:
                    return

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
