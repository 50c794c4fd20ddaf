"""Runs the original and the candidate in separate processes, so that neither can affect the other.

The process that compares them imports neither, and accepts only plain data from them.
"""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

import evolve
from evolve.executor.worker.outcome import evaluation_from_error
from evolve.executor.worker.text import Redactor
from evolve.scorers.function.sandboxed import values
from evolve.scorers.function.sandboxed.calls import LoadedCode, is_project_file, restore_recorded_files
from evolve.scorers.function.sandboxed.in_place import run_to_call
from evolve.scorers.function.sandboxed.live_objects import live
from evolve.scorers.function.sandboxed.messages import Callee, Case, RefusalError, ScoringRequest, TimingTraits
from evolve.scorers.function.sandboxed.observe import Observation
from evolve.scorers.function.sandboxed.tracing import Trace
from evolve.text import last_line

MAY_FORK = sys.platform != "darwin"
"""The system libraries of macOS can crash in a forked process, so there each copy is a new Python."""

_START_COPY = """\
import sys
del sys.path[0]
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("evolve", sys.argv[1])
sys.modules["evolve"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["evolve"])
from evolve.scorers.function.sandboxed.processes import run_copy
run_copy(int(sys.argv[2]))
"""
"""Evolve is loaded by its path, since a sandbox may not have it installed."""

_Item = TypeVar("_Item")
_Done = TypeVar("_Done")
_Loader: Any = SourceFileLoader
_connections: WeakSet[Connection] = WeakSet()


@dataclass(frozen=True)
class WorkFailure:
    """The result of work that raised, timed out or ended its process."""

    why: str
    timed_out: bool = False


_RECORDS = (Callee, Case, TimingTraits, WorkFailure, Observation, Trace)
"""The classes that a result may hold."""


class CodeProcess:
    """Runs functions on one version of the code, each time in a fresh copy of a process that has imported it."""

    def __init__(self, request: ScoringRequest, *, original: bool) -> None:
        """Start the process. Where forking is allowed, the code is imported in the background."""
        self._connection, theirs = Pipe()
        self._reuses_process = False
        self._is_in_place = bool(request.baseline.host_test)
        if not MAY_FORK:
            threading.Thread(target=_spawn_copies, args=(request, theirs, original), daemon=True).start()
            return
        _connections.add(self._connection)
        if _fork() == 0:
            for each in _connections:  # Otherwise one version could send requests to the other.
                each.close()
            _fork_copies(request, theirs, original)
        theirs.close()

    @contextmanager
    def reuse_process(self) -> Iterator[None]:
        """Do all work inside this context in one copy of the process, so that its state is kept."""
        self._reuses_process = True
        yield
        self._reuses_process = False
        self._connection.send((None, [], [], False))
        self._receive()

    def run_each(
        self, work: Callable[[LoadedCode, _Item], _Done], items: Sequence[_Item], limits: Sequence[float]
    ) -> list[_Done | WorkFailure]:
        """Apply `work` to each item in one copy of the process, allowing each its limit in seconds.

        The list of results ends at the first `WorkFailure`. Inside a test, each item gets a copy of its own, since
        nothing else can restore the live objects.
        """
        done: list[_Done | WorkFailure] = []
        if self._is_in_place and len(items) > 1 and not self._reuses_process:
            for item, limit in zip(items, limits, strict=True):
                done.append(self.run_one(work, item, limit))
                if isinstance(done[-1], WorkFailure):
                    break
            return done
        try:
            self._connection.send((work, items, limits, self._reuses_process))
            while (message := self._receive())[0] == "done":
                done.append(message[1])
        except (EOFError, OSError):
            raise RefusalError("The process ended while the code was being imported.") from None
        if len(done) < len(items) and not (done and isinstance(done[-1], WorkFailure)):
            is_late = message[1] == -signal.SIGALRM
            why = f"takes more than {limits[len(done)]:.3g} s" if is_late else f"ends the process ({message[1]})"
            done.append(WorkFailure(why, is_late))
        return done

    def run_one(self, work: Callable[[LoadedCode, _Item], _Done], item: _Item, limit: float) -> _Done | WorkFailure:
        """Apply `work` to one item, and return its result or a `WorkFailure`."""
        return self.run_each(work, [item], [limit])[0]

    def run_or_raise(self, work: Callable[[LoadedCode, _Item], _Done], item: _Item, limit: float) -> _Done:
        """Apply `work` to one item and return its result. Raises `RefusalError` if the work fails."""
        if isinstance(done := self.run_one(work, item, limit), WorkFailure):
            raise RefusalError(f"The code could not be measured: it {done.why}.")
        return done

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, content = values.loads(self._connection.recv_bytes(), *_RECORDS)
        except pickle.UnpicklingError as error:
            raise RefusalError(f"The code's process sent something other than a result: {error}.") from None
        if kind == "unusable":
            raise RefusalError(content)
        return kind, content


def _send(connection: Connection, kind: str, content: object) -> None:
    connection.send_bytes(values.dumps((kind, content)))


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _fork_copies(request: ScoringRequest, connection: Connection, original: bool) -> NoReturn:
    """Import the code once, and then fork a copy for each message that arrives."""
    try:
        sys.settrace(None)  # The worker may be tracing the targets, which would slow them.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        try:
            version = _import_code(request, original)
            if not request.baseline.host_test:
                for name in request.baseline.libraries:  # Otherwise each copy would import them again.
                    with suppress(Exception):
                        importlib.import_module(name)
                _fork_on_request(version, connection)
            run_to_call(version, lambda: _fork_on_request(version, connection))
            why = f"The test {request.baseline.host_test} ends without calling the code."
        except BaseException as error:
            why = _explain_failed_import(error)
        while connection.recv_bytes():
            _send(connection, "unusable", why)
    finally:
        os._exit(0)


def _fork_on_request(version: LoadedCode, connection: Connection) -> NoReturn:
    try:
        gc.freeze()
        while message := connection.recv():
            if (pid := _fork()) == 0:
                live.rewind_files()
                _serve(version, connection, message)
                break
            _send(connection, "ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _spawn_copies(request: ScoringRequest, connection: Connection, original: bool) -> None:
    """Start a new Python for each message that arrives.

    This runs as a thread of the comparing process, so it must not unpickle anything.
    """
    setup = pickle.dumps((sys.path, request, original))
    command = [sys.executable, "-c", _START_COPY, evolve.__file__, str(connection.fileno())]
    with connection, suppress(EOFError, OSError):
        while message := connection.recv_bytes():
            copy = subprocess.run(
                command,
                input=setup + message,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[connection.fileno()],
            )
            _send(connection, "ended", copy.returncode)


def run_copy(descriptor: int) -> NoReturn:
    """Serve as the main function of a spawned Python, which reads its work from standard input."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        (paths, request, original), message = pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer)
        sys.path[:] = paths
        try:
            version = _import_code(request, original)
        except BaseException as error:
            _send(connection, "unusable", _explain_failed_import(error))
        else:
            gc.freeze()
            _serve(version, connection, message)
    finally:
        os._exit(0)


def _serve(version: LoadedCode, connection: Connection, message: Sequence[Any]) -> None:
    """Do the work in a message, and in the following ones for as long as each asks to reuse this process."""
    *job, reuses_process = message
    while _work(version, connection, *job) and reuses_process:
        _send(connection, "ended", 0)
        *job, reuses_process = connection.recv()


def _work(
    version: LoadedCode, connection: Connection, work: Callable[..., Any], items: Sequence[Any], limits: Sequence[float]
) -> bool:
    """Apply `work` to each item and send the results. Return whether all succeeded.

    A timeout kills the process, since a signal handler cannot interrupt one long operation, such as a huge power.
    """
    restore_recorded_files(version.shared_files)
    for item, limit in zip(items, limits, strict=True):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            done = work(version, item)
        except BaseException as error:
            done = WorkFailure("fails with " + last_line(_format_traceback(error))[:300])
        signal.setitimer(signal.ITIMER_REAL, 0)
        _send(connection, "done", done)
        if isinstance(done, WorkFailure):
            return False
    return True


def _import_code(request: ScoringRequest, original: bool) -> LoadedCode:
    """Import the targets' modules, from the original source or from the candidate's files."""
    here = os.getcwd() + os.sep
    for name, module in sys.modules.copy().items():  # One of the scorer's libraries may have imported the project.
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        is_kept = name.partition(".")[0] in ("evolve", "__main__") or str(file).startswith(sys.base_prefix + os.sep)
        if is_project_file(file, here) and not is_kept:
            del sys.modules[name]
    sources = {os.path.realpath(path): request.original_source(path) for path in request.originals if original}
    get_data = _Loader.get_data
    _Loader.get_data = lambda self, path: sources.get(os.path.realpath(path)) or get_data(self, path)
    sys.path += [path for path in map(os.path.abspath, request.baseline.import_paths) if path not in sys.path]
    modules = {path: importlib.import_module(name) for path, name in request.baseline.modules.items()}
    del _Loader.get_data
    if "numpy" in sys.modules and any("random" in text for text in request.originals.values()):
        importlib.import_module("numpy.random")  # NumPy would load it during the first call, too late to seed it.
    for path, module in modules.items():
        if not os.path.samefile(getattr(module, "__file__", None) or os.sep, path):
            raise RefusalError(f"`import {module.__name__}` gives another module, not {path}. Rename the file.")
    return LoadedCode(request, modules, original)


def _explain_failed_import(error: BaseException) -> str:
    return f"The code cannot be imported.\n{_format_traceback(error)}"


def _format_traceback(error: BaseException) -> str:
    return evaluation_from_error(error, Redactor(os.getcwd(), ())).error or ""
