"""Templates: confined processes that have done slow work once, and that fork a copy of themselves for each task.

A template never runs a candidate's code, and must stay out of the reach of the copies that do. They cannot read or
write its memory, and it blocks their signals. What they can still do to a process of their own user, such as killing it
or lowering its limits, the worker notices before it uses the template again.
"""

import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from evolve.executor.worker import libc, processes
from evolve.executor.worker.child import ChildTask
from evolve.executor.worker.confinement import Supervisor
from evolve.executor.worker.protocol import Channel
from evolve.executor.worker.separation.connection import Connection
from evolve.executor.worker.text import OutputBuffer
from evolve.program import Evaluation

_GET_DUMPABLE, _SET_DUMPABLE = 3, 4
_FORK_SECONDS = 10
_MOST_DESCRIPTORS = 8


@dataclass
class TemplateProcess:
    """The worker's end of a template."""

    pid: int
    control: socket.socket
    supervisors: list[Supervisor]
    """They decide on the system calls of its copies too."""
    opened: ExitStack
    seconds: float
    output: OutputBuffer
    """What its work took, and what it printed."""
    has_numpy: bool
    is_usable: bool = True
    """It is not once it has failed to fork."""

    def __post_init__(self) -> None:
        self._settings = self._read_settings()

    def is_intact(self) -> bool:
        """Tell whether the template still runs, with the limits, cores and priority that it started with."""
        is_running = self.is_usable and not processes.has_hung_up(self.control.fileno())
        return is_running and self._read_settings() == self._settings

    def fork(self, task: ChildTask, output: int) -> int | None:
        """Start a copy, which becomes the worker's own child, and return its id, or `None` if that failed."""
        if not self.is_usable or processes.has_hung_up(self.control.fileno()):
            self.is_usable = False
            return None
        ours, theirs = socket.socketpair()
        with ours, suppress(OSError, EOFError):
            with theirs:
                os.kill(self.pid, signal.SIGCONT)
                socket.send_fds(self.control, [b"."], [theirs.fileno(), output, *task.descriptors.values()])
            ours.settimeout(_FORK_SECONDS)
            connection = Connection(ours)
            connection.send(pickle.dumps(task))
            return int(connection.receive())
        self.is_usable = False
        return None

    def _read_settings(self) -> object:
        """Return what a copy inherits and another process can change."""
        with suppress(OSError):
            files = [processes.read_small_file(f"/proc/{self.pid}/{name}") for name in ("limits", "oom_score_adj")]
            priority = os.getpriority(os.PRIO_PROCESS, self.pid), os.sched_getscheduler(self.pid)
            return files, priority, os.sched_getaffinity(self.pid)
        return None


def refuse(result: int, reason: str) -> NoReturn:
    """Tell the worker that this process cannot be a template, and end."""
    Channel(result, result).send(Evaluation(error=reason))
    os._exit(0)


def serve_copies(control: int, result: int) -> ChildTask:
    """Say on `result` that this process is a template, and fork as `control` asks. Only the copies return."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    was_dumpable = libc.call("prctl", _GET_DUMPABLE, 0, 0, 0, 0) == 1
    libc.prctl(_SET_DUMPABLE, 0)
    Channel(result, result).send(Evaluation(metrics={"has_numpy": "numpy" in sys.modules}))
    os.close(result)
    with socket.socket(fileno=control) as requests:
        requests.settimeout(None)  # The script may have set a default.
        while descriptors := socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)[1]:
            if _fork_orphan():
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)
    try:
        libc.prctl(_SET_DUMPABLE, was_dumpable)
        task = _take_task(*descriptors)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return task


def _fork_orphan() -> bool:
    """Fork a process that the worker adopts. Return `True` in it once that has happened, and `False` here."""
    adopted, told = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            is_copy = os.fork() == 0
        except OSError:
            is_copy = False
        if not is_copy:
            os._exit(0)
        os.close(told)
        os.read(adopted, 1)
        os.close(adopted)
        return True
    with suppress(ChildProcessError):  # The script may ignore SIGCHLD.
        os.waitpid(pid, 0)
    os.close(adopted)
    os.close(told)
    return False


def _take_task(request: int, output: int, *descriptors: int) -> ChildTask:
    """Read this copy's task, so that the template never holds one, and tell the worker its id."""
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with socket.socket(fileno=request) as stream:
        connection = Connection(stream)
        task: ChildTask = pickle.loads(connection.receive())
        connection.send(b"%d" % os.getpid())
    return replace(task, **dict(zip(task.descriptors, descriptors, strict=True)))  # type: ignore[arg-type]
