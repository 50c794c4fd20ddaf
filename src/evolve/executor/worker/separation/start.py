"""Starts the candidate's processes, before any of the user's code has run."""

import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from evolve.executor.worker import libc, protocol
from evolve.executor.worker.confinement import kernel
from evolve.executor.worker.separation.candidate_process import CandidateProcess
from evolve.executor.worker.separation.connection import Connection
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.file_access import CandidateFiles, Folders
from evolve.executor.worker.separation.messages import encode_reply
from evolve.executor.worker.separation.scorer_process import FOLDERS_VARIABLE, ScorerProcess
from evolve.executor.worker.solutions import offer_solution
from evolve.program import Evaluation, Job, Separation

_SET_DUMPABLE = 4


def separate(
    job: Job, view: str, report: Callable[[Evaluation], NoReturn], in_the_fork: Callable[[], None]
) -> ScorerProcess:
    """Fork a process for the candidate, and make this one the scorer's.

    Args:
        job: A job with a `separation`.
        view: The project's folder.
        report: Ends the evaluation.
        in_the_fork: Called first in the candidate's process, to close what it must not have.
    """
    assert job.separation
    folders = Folders(view, tempfile.mkdtemp(prefix="e"))
    os.mkdir(folders.temporary)
    offer_solution(job.solution, folders.temporary)
    with open(folders.job, "wb") as file:
        emptied = dict.fromkeys(job.separation.candidate_files, b"")
        file.write(protocol.encode(Job(separation=replace(job.separation, candidate_files=emptied))))
    ours, theirs = socket.socketpair()
    with socket.socket(socket.AF_UNIX) as listener, theirs:
        with suppress(OSError), folders.address() as address:  # Only processes that the scorer starts need it.
            listener.bind(address)
            listener.listen(128)
        if os.fork() == 0:
            try:
                ours.close()
                in_the_fork()
                _ForkServer(job.separation, folders, listener).serve(theirs)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
    os.environ[FOLDERS_VARIABLE] = f"{view}{os.pathsep * 2}{folders.top}"
    _protect_memory()
    return ScorerProcess(job.separation, folders, ours, report)


def _protect_memory() -> None:
    """Keep the candidate from reading this process's memory. Where there is Landlock, that does it already."""
    if sys.platform == "linux":
        try:
            kernel.get_landlock_version()
        except OSError:
            libc.prctl(_SET_DUMPABLE, 0)


class _ForkServer:
    """Forks one candidate's process for each of the scorer's, and tells the scorer if one dies."""

    def __init__(self, separation: Separation, folders: Folders, listener: socket.socket) -> None:
        self._separation, self._folders, self._listener = separation, folders, listener
        self._facts = Facts(separation.facts, is_survey=separation.is_survey)
        self._files = CandidateFiles(separation, folders, self._facts)
        self._streams: dict[int, socket.socket] = {}

    def serve(self, first: socket.socket) -> NoReturn:
        self._files.confine()
        signal.signal(signal.SIGCHLD, self._report_ends)
        self._fork(first)
        with suppress(OSError):
            while True:
                self._fork(self._listener.accept()[0])
        while True:
            signal.pause()

    def _fork(self, stream: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            for other in (self._listener, *self._streams.values()):
                other.close()
            CandidateProcess(stream, self._separation, self._folders, self._files, self._facts).serve()
        self._streams[pid] = stream
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _report_ends(self, *signalled: object) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with self._streams.pop(ended[0]) as stream, suppress(EOFError):
                    Connection(stream).send(encode_reply({"exit": os.waitstatus_to_exitcode(ended[1])}))
