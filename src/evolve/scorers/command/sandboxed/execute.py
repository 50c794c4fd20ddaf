"""Runs the command, and collects its output, its exit code and its time."""

import atexit
import os
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from evolve.executor.worker import libc
from evolve.executor.worker.protocol import Start
from evolve.executor.worker.script import Script
from evolve.scorers.command.command_line import PythonCall

_OPENED, _CLOSED_AFTER_WRITING, _MOVED_HERE = 0x20, 0x8, 0x80
_EVENT = struct.Struct("iIII")


@dataclass(frozen=True, kw_only=True)
class Finished:
    """How a command ended."""

    code: int
    stdout: str
    stderr: str
    seconds: float
    is_ended_by_target: bool = False


def run_in_shell(command: str) -> Finished:
    """Run a command in a new process."""
    began = time.perf_counter()
    done = subprocess.run(command, shell=True, capture_output=True)
    seconds = time.perf_counter() - began
    return Finished(code=done.returncode, stdout=_decode(done.stdout), stderr=_decode(done.stderr), seconds=seconds)


def run_in_this_process(call: PythonCall, view: str, targets: Sequence[str], clock: Callable[[], float]) -> Finished:
    """Run a Python program as a new interpreter would. Its exception is raised, and its output is then passed on.

    Only this process's descriptors are redirected, so what a separated candidate prints is not collected.
    """
    path = os.path.abspath(call.file) if call.file else call.module
    start = Start(root=view, script=path, module=call.module or None, arguments=call.arguments, cwd=os.getcwd())
    script, code, is_ended_by_target = Script(start, view, lambda path: path), 0, False
    with tempfile.TemporaryFile("a+b") as stdout, tempfile.TemporaryFile("a+b") as stderr:
        try:
            with _redirect(1, stdout), _redirect(2, stderr):
                atexit._clear()  # noqa: SLF001
                began = clock()
                try:
                    script.run()
                except SystemExit as ending:
                    code, is_ended_by_target = _read_exit_code(ending), _is_raised_in(ending, targets)
                vars(threading)["_shutdown"]()  # It waits for the program's threads, and ends its pools.
                atexit._run_exitfuncs()  # noqa: SLF001
                seconds = clock() - began
                _flush_open_files()
        except BaseException:
            os.write(1, _read(stdout) + _read(stderr))
            raise
        return Finished(
            code=code,
            stdout=_decode(_read(stdout)),
            stderr=_decode(_read(stderr)),
            seconds=seconds,
            is_ended_by_target=is_ended_by_target,
        )


class WriteCounter:
    """Counts how often a file is written or replaced. Without inotify, the count stays at zero."""

    def __init__(self, path: str) -> None:
        folder, self._name = os.path.split(os.fsencode(path))
        self._queue = -1
        if sys.platform == "linux":
            with suppress(OSError):
                self._queue = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
                # The kernel merges equal events that follow each other, so the opens must stand between them.
                libc.call("inotify_add_watch", self._queue, folder, _OPENED | _CLOSED_AFTER_WRITING | _MOVED_HERE)

    def count(self) -> int:
        """Return the number of writes since the last call."""
        events, writes = b"", 0
        with suppress(OSError):
            events = os.read(self._queue, 1 << 16)
        while events:
            _, kind, _, length = _EVENT.unpack_from(events)
            name, events = events[_EVENT.size : _EVENT.size + length], events[_EVENT.size + length :]
            if kind != _OPENED and name.rstrip(b"\0") == self._name:
                writes += 1
        return writes


def _read_exit_code(ending: SystemExit) -> int:
    """Return the exit code that Python would give."""
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    print(ending.code, file=sys.stderr)
    return 1


def _is_raised_in(error: BaseException, files: Sequence[str]) -> bool:
    """Tell whether an exception came from one of these files, or from the candidate's process."""
    return "_evolve_frames" in vars(error) or any(
        os.path.abspath(frame.f_code.co_filename) in files for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _flush_open_files() -> None:
    """Flush the files that the program's variables hold, as the end of an interpreter would."""
    for value in list(vars(sys.modules["__main__"]).values()):
        if type(value).__module__ == "_io":
            with suppress(OSError, ValueError):
                value.flush()


@contextmanager
def _redirect(descriptor: int, file: IO[bytes]) -> Iterator[None]:
    saved = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):  # The program may have closed or replaced it.
                stream.flush()  # type: ignore[union-attr]
        with suppress(OSError):
            libc.call("fflush", None)
        os.dup2(saved, descriptor)
        os.close(saved)


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _decode(output: bytes) -> str:
    return output.decode(errors="replace")
