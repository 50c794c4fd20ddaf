"""The original and the candidate, each imported in a process of its own, so that neither can touch the other.

The process that compares them imports neither, and takes only plain data from them.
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
from evolve.executor.worker.outcome import of_error
from evolve.executor.worker.text import Redactor
from evolve.scorers.function.sandboxed import values
from evolve.scorers.function.sandboxed.calls import LoadedCode, is_own, restore
from evolve.scorers.function.sandboxed.measure import TimingTraits
from evolve.scorers.function.sandboxed.messages import Case, RefusalError, ScoringRequest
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
class Lost:
    """Work that did not come to its end."""

    why: str
    timed_out: bool = False


_RECORDS = (Case, TimingTraits, Lost, Observation, Trace)
"""The classes that a result may hold."""


class Side:
    def __init__(self, order: ScoringRequest, *, original: bool) -> None:
        """Where processes may fork, the import goes on in the background."""
        self._connection, theirs = Pipe()
        self._stays = False
        if not MAY_FORK:
            threading.Thread(target=_spawn_copies, args=(order, theirs, original), daemon=True).start()
            return
        _connections.add(self._connection)
        if _fork() == 0:
            for each in _connections:  # Or one side could send the other its requests.
                each.close()
            _fork_copies(order, theirs, original)
        theirs.close()

    @contextmanager
    def staying(self) -> Iterator[None]:
        """Within this, all work is done in one copy of the process."""
        self._stays = True
        yield
        self._stays = False
        self._connection.send((None, [], [], False))
        self._receive()

    def each(
        self, work: Callable[[LoadedCode, _Item], _Done], items: Sequence[_Item], limits: Sequence[float]
    ) -> list[_Done | Lost]:
        """Work on the items in turn, in one fresh copy of the process. The list ends at the first that is lost."""
        try:
            self._connection.send((work, items, limits, self._stays))
            done: list[_Done | Lost] = []
            while (message := self._receive())[0] == "done":
                done.append(message[1])
        except (EOFError, OSError):
            raise RefusalError("The process ended while the code was being imported.") from None
        if len(done) < len(items) and not (done and isinstance(done[-1], Lost)):
            is_late = message[1] == -signal.SIGALRM
            why = f"takes more than {limits[len(done)]:.3g} s" if is_late else f"ends the process ({message[1]})"
            done.append(Lost(why, is_late))
        return done

    def one(self, work: Callable[[LoadedCode, _Item], _Done], item: _Item, limit: float) -> _Done | Lost:
        return self.each(work, [item], [limit])[0]

    def sure(self, work: Callable[[LoadedCode, _Item], _Done], item: _Item, limit: float) -> _Done:
        if isinstance(done := self.one(work, item, limit), Lost):
            raise RefusalError(f"The code could not be measured: it {done.why}.")
        return done

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, content = values.loads(self._connection.recv_bytes(), *_RECORDS)
        except pickle.UnpicklingError as error:
            raise RefusalError(f"The code's process sent something other than a result: {error}.") from None
        if kind == "unimportable":
            raise RefusalError(f"The code cannot be imported.\n{content}")
        return kind, content


def _send(connection: Connection, kind: str, content: object) -> None:
    connection.send_bytes(values.dumps((kind, content)))


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _fork_copies(order: ScoringRequest, connection: Connection, original: bool) -> NoReturn:
    """Imports the code once, and forks a copy for each request."""
    try:
        sys.settrace(None)  # The worker may be looking out for the targets, which would slow them.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        try:
            version = _imported(order, original)
        except BaseException as error:
            while connection.recv_bytes():
                _send(connection, "unimportable", _traceback(error))
        gc.freeze()
        while request := connection.recv():
            if (pid := _fork()) == 0:
                _serve(version, connection, request)
                break
            _send(connection, "ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _spawn_copies(order: ScoringRequest, connection: Connection, original: bool) -> None:
    """Starts a new Python for each request. It is a thread of the process that compares, so it unpickles nothing."""
    setup = pickle.dumps((sys.path, order, original))
    command = [sys.executable, "-c", _START_COPY, evolve.__file__, str(connection.fileno())]
    with connection, suppress(EOFError, OSError):
        while request := connection.recv_bytes():
            copy = subprocess.run(
                command,
                input=setup + request,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[connection.fileno()],
            )
            _send(connection, "ended", copy.returncode)


def run_copy(descriptor: int) -> NoReturn:
    """The main function of a new Python, which reads what to do from its standard input."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        (paths, order, original), request = pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer)
        sys.path[:] = paths
        try:
            version = _imported(order, original)
        except BaseException as error:
            _send(connection, "unimportable", _traceback(error))
        else:
            gc.freeze()
            _serve(version, connection, request)
    finally:
        os._exit(0)


def _serve(version: LoadedCode, connection: Connection, request: Sequence[Any]) -> None:
    """Does the request, and the next ones for as long as each asks the copy to stay."""
    *job, stays = request
    while _work(version, connection, *job) and stays:
        _send(connection, "ended", 0)
        *job, stays = connection.recv()


def _work(
    version: LoadedCode, connection: Connection, work: Callable[..., Any], items: Sequence[Any], limits: Sequence[float]
) -> bool:
    """The alarm kills, since a handler cannot interrupt one long operation, such as a huge power."""
    restore(version.shared_files)
    for item, limit in zip(items, limits, strict=True):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            done = work(version, item)
        except BaseException as error:
            done = Lost("fails with " + last_line(_traceback(error))[:300])
        signal.setitimer(signal.ITIMER_REAL, 0)
        _send(connection, "done", done)
        if isinstance(done, Lost):
            return False
    return True


def _imported(order: ScoringRequest, original: bool) -> LoadedCode:
    here = os.getcwd() + os.sep
    for name, module in list(sys.modules.items()):  # A library of the harness may have imported the project.
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        is_kept = name.partition(".")[0] in ("evolve", "__main__") or str(file).startswith(sys.base_prefix + os.sep)
        if is_own(file, here) and not is_kept:
            del sys.modules[name]
    sources, get_data = (
        {os.path.realpath(path): order.original(path) for path in order.originals if original},
        _Loader.get_data,
    )
    _Loader.get_data = lambda self, path: sources.get(os.path.realpath(path)) or get_data(self, path)
    sys.path += [path for path in map(os.path.abspath, order.baseline.import_paths) if path not in sys.path]
    modules = {path: importlib.import_module(name) for path, name in order.baseline.modules.items()}
    del _Loader.get_data
    for path, module in modules.items():
        if not os.path.samefile(getattr(module, "__file__", None) or os.sep, path):
            raise RefusalError(f"`import {module.__name__}` gives another module, not {path}. Rename the file.")
    return LoadedCode(order, modules, original)


def _traceback(error: BaseException) -> str:
    return of_error(error, Redactor(os.getcwd(), ())).error or ""
