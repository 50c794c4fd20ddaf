"""Starts the confined processes of one request."""

import os
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from evolve.executor.worker import processes
from evolve.executor.worker.confinement import Confinement, Supervisor
from evolve.executor.worker.layout import Layout
from evolve.executor.worker.limits import set_kernel_limits
from evolve.executor.worker.protocol import Channel
from evolve.executor.worker.separation.connection import Connection
from evolve.executor.worker.separation.messages import encode_reply
from evolve.executor.worker.text import Redactor
from evolve.executor.worker.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """The parts of a worker that every request uses."""

    confinement: Confinement
    layout: Layout
    view: Workspace
    channel: Channel
    descendants: processes.Descendants
    redact: Redactor
    inherited: Collection[int]
    """The descriptors that the preloaded libraries hold. A child gets no other of the worker's."""
    import_paths: list[str]
    """A child's `sys.path`, which unlike the worker's leads into the view."""


class Launcher:
    """The processes of one request, and the pipes that they write to. Leaving its block closes the pipes."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.opened = ExitStack()
        self.output, self.their_output = os.pipe()
        self.result, self.their_result = os.pipe()
        self._open = {self.output, self.their_output, self.result, self.their_result}
        self.supervisors: list[Supervisor] = []
        self.handlers: dict[int, Callable[[], object]] = {}
        """What to call when a descriptor is readable."""
        self.needs_polling = False
        """Whether something can happen that no descriptor announces."""
        self._closers: dict[int, Callable[[], None]] = {}
        self._streams: dict[int, socket.socket] = {}

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams.values():
            stream.close()
        self.close(*self._open)
        self.opened.close()

    def close(self, *descriptors: int) -> None:
        """Close the worker's copies of these descriptors."""
        for descriptor in descriptors:
            self._open.remove(descriptor)
            os.close(descriptor)

    def fork(self, work: Callable[[], NoReturn], descriptors: Collection[int]) -> int:
        """Fork a confined child that keeps these descriptors and does the `work`, and return its id."""
        confinement = self.sandbox.confinement
        confinement.before_child()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # With threads about, the child goes straight on to `exec`.
            pid = os.fork()
        if pid == 0:
            try:
                self._become_child({0, 1, 2, *descriptors, *self.sandbox.inherited})
                work()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        opened = self.opened.enter_context(ExitStack())
        if supervisor := opened.enter_context(confinement.supervise()):
            self.supervise(supervisor)
            self._closers[supervisor.descriptor] = opened.close
        return pid

    def supervise(self, supervisor: Supervisor) -> None:
        """Answer a supervisor's calls while the request runs."""
        if supervisor not in self.supervisors:
            self.supervisors.append(supervisor)
            self.handlers[supervisor.descriptor] = supervisor.answer
            self.needs_polling = True

    def add_candidate(self, pid: int, stream: socket.socket) -> None:
        """Keep a candidate's end of its connection, on which to tell the scorer if that process dies."""
        self._streams[pid] = stream
        try:
            ended = os.pidfd_open(pid)  # type: ignore[attr-defined, unused-ignore]
        except (AttributeError, OSError):
            self.needs_polling = True
        else:
            self._open.add(ended)
            self.handlers[ended] = partial(self.release, ended)
            self._closers[ended] = partial(self.close, ended)

    def release(self, descriptor: int) -> None:
        """Stop watching a descriptor whose processes have ended. A scorer may start thousands, one after another."""
        del self.handlers[descriptor]
        self.supervisors = [each for each in self.supervisors if each.descriptor != descriptor]
        if close := self._closers.pop(descriptor, None):
            close()

    def report_exit(self, pid: int, code: int) -> None:
        """Tell the scorer how a process has ended, if it is one of the candidate's."""
        if stream := self._streams.pop(pid, None):
            with stream, suppress(OSError):  # The worker must never wait for evaluated code to read.
                stream.send(Connection.frame(encode_reply({"exit": code})), socket.MSG_DONTWAIT)

    def list_candidates(self) -> list[int]:
        """Return the ids of the candidate's processes that have not been collected."""
        return list(self._streams)

    def _become_child(self, kept: set[int]) -> None:
        """Redirect output, close the worker's descriptors, and apply the limits and the sandbox."""
        os.setsid()
        os.dup2(self.their_output, 1)
        os.dup2(self.their_output, 2)
        confinement = self.sandbox.confinement
        # They go first, since the job's other processes may be able to reach into a confined one.
        for descriptor in processes.list_descriptors() - kept - set(confinement.list_descriptors()):
            os.close(descriptor)
        sys.path[:] = self.sandbox.import_paths
        signal.signal(signal.SIGINT, signal.default_int_handler)
        set_kernel_limits(confinement.start.limits)
        confinement.confine()
