"""The scorer's end: stubs for the targets, which send each call to the candidate's process and judge its reply."""

import json
import os
import pickle
import signal
import socket
import sys
import threading
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from types import BuiltinMethodType, NoneType
from typing import Any, NoReturn

from evolve.executor.worker import protocol
from evolve.executor.worker.separation.arguments import ArgumentPickler, Crossing
from evolve.executor.worker.separation.calls import CallSummarizer
from evolve.executor.worker.separation.changes import SCALARS, is_array, read_contents, write_contents
from evolve.executor.worker.separation.clock import Clocks, Mark, wall_time
from evolve.executor.worker.separation.connection import OPERATIONS, OPERATORS, Connection, Handles, Proxy, perform
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.file_access import Folders, watch_files
from evolve.executor.worker.separation.messages import INTERRUPT, Call, Environment
from evolve.executor.worker.separation.modules import ProjectModules
from evolve.executor.worker.separation.results import NotPlainError, ResultReader, build_error, require_data_attribute
from evolve.executor.worker.separation.stubs import Stub, StubClass, wrap_in_coroutine
from evolve.executor.worker.separation.variables import SharedVariables
from evolve.executor.worker.solutions import note_result
from evolve.program import Evaluation, Job, Separation
from evolve.solution_format import decode_solution

FOLDERS_VARIABLE = "_EVOLVE_SEPARATION"
"""It tells a process that the scorer starts where to find the candidate."""
_LONGEST_CROSSING, _SECONDS_PER_BYTE = 0.5, 1e-6
"""Time beyond this counts as the target's, whatever its process reports."""
_FREE_LOAD_SECONDS = 0.003
_SECONDS_TO_GIVE_UP = 0.5
_MOST_DISTINCT_CALLS = 100_000
_PRIVATE = ("_", "gi_", "cr_", "ag_", "tb_", "f_", "func", "args", "keywords")
"""Attributes that start like this lead from a callback or a generator to the scorer's own data."""
_DECODER = json.JSONDecoder()
_current: "ScorerProcess | None" = None


@dataclass(slots=True)
class _Timer:
    """When the scorer's clocks were last stopped, and the seconds that the target took."""

    mark: Mark
    wall: float = 0.0
    cpu: float = 0.0


@dataclass(slots=True)
class _Request:
    """What the scorer must remember of a call, in order to read its reply."""

    site: str
    origin: str
    allows_live: bool
    pickler: ArgumentPickler | None = None
    changeable: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each argument whose changes are part of the answer, the range of its pickled objects."""

    def find_argument(self, number: int) -> Any:
        """Return the scorer's own object, for the number that its copy has."""
        assert self.pickler
        return self.pickler.find_object(number)


class ScorerProcess:
    """One of the scorer's processes, and its connection to one of the candidate's."""

    def __init__(
        self, separation: Separation, folders: Folders, report: Callable[[Evaluation], NoReturn] | None = None
    ) -> None:
        """Prepare for any candidate of this scorer. The script's own process can `report` a failure at once."""
        global _current
        _current = self
        self._separation, self._folders, self._report = separation, folders, report
        self._pid = os.getpid()
        self._facts = Facts(separation.facts, is_survey=separation.is_survey, file=folders.facts)
        self._recorder = CallSummarizer(self._facts)
        self._modules = ProjectModules(folders.view, is_loaded=report is None)
        self._handles = Handles(self.operate)
        self._crossing = Crossing(self._facts, self._modules, self._handles)
        self._clocks = Clocks(self._facts)
        self._lock = threading.RLock()
        self._targets: dict[str, str] = {}
        """The name of the module of each file with a target."""
        self._errors: list[BaseException] = []
        self._streams = (sys.stdout, sys.stderr)
        self._calls = self._bytes = self._depth = 0
        self._target_seconds = 0.0
        self._distinct_calls: set[int] = set()
        self._forking: tuple[socket.socket, socket.socket] | None = None
        self._load_seconds = self._start_seconds = 0.0
        self._began = wall_time()
        self._is_connected = False
        if separation.is_survey:
            watch_files(self._note_file)

    def connect(self, separation: Separation, stream: socket.socket | None = None) -> None:
        """Connect this process to a candidate. One that has no `stream` asks the worker for a process."""
        self._separation, self._pid, self._is_connected = separation, os.getpid(), True
        self._crossing.set_candidate(separation)
        self._clocks.restart()
        self._connect(stream)
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)

    def note_entry(self) -> None:
        """Record how long the script took to reach its entry point, unless it has used the candidate by then."""
        self._start_seconds = 0.0 if self._calls else wall_time() - self._began

    def finish(self, evaluation: Evaluation) -> Evaluation:
        """Return the evaluation with the job's facts as its answer, and failed if the candidate broke a rule."""
        self._crossing.generators.note_draws()
        self._recorder.finish()
        facts = self._facts.read_all()
        if refusal := next((fact[1] for fact in facts if fact[0] == "refused"), None):
            evaluation = Evaluation(error=refusal)
        counts = {"calls": self._calls, "bytes": self._bytes, "distinct_calls": len(self._distinct_calls)}
        seconds = {"load_seconds": self._load_seconds, "target_seconds": self._target_seconds}
        seconds["start_seconds"] = self._start_seconds
        return replace(evaluation, answer=json.dumps({"facts": facts, **counts, **seconds}))

    def forget_calls(self) -> None:
        """Leave the calls so far out of what prompts are told."""
        self._recorder.forget()

    def make_stub(self, path: str, name: str, module: str) -> Any:
        """Return a proxy for a top-level name of the candidate's."""
        if path:
            self._targets.setdefault(path, module)
        stub: Stub = object.__new__(type(name, (Stub,), {"_evolve_operate": staticmethod(self.operate)}))
        vars(stub).update(_evolve_handle=(path, name), _evolve_origin=name)
        vars(stub).update(__name__=name, __qualname__=name, __module__=module)
        return stub

    def add_module(self, path: str, namespace: dict[str, Any]) -> None:
        """Take note of a module with a target, in case the scorer has loaded it by its path."""
        module = sys.modules.get(namespace["__name__"])
        if module is None or getattr(module, "__dict__", None) is not namespace:
            self._modules.add_namespace(path, namespace)
        elif path not in self._modules.loaded():
            self._modules.add(path, module)

    def _connect(self, stream: socket.socket | None = None) -> None:
        """Start on a new process of the candidate's, which knows nothing yet."""
        if stream is None:
            stream = socket.socket(socket.AF_UNIX)
            with self._folders.address() as address:
                stream.connect(address)
        stream.settimeout(None)  # The script may have set a default.
        self._connection = Connection(stream)
        self._variables = SharedVariables(self._separation, self._crossing)
        self._loaded: set[str] = set()
        self._environment_key: object = None
        self._load_seconds = self._surcharge = 0.0
        self._is_broken = False
        self._candidate_pid = 0

    def operate(self, proxy: Proxy, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do something to a target or a live object, with the time of crossing kept off the scorer's clocks."""
        if not self._is_connected:
            assert self._report
            self._report(Evaluation(error="The script's start uses the candidate."))
        with self._lock:
            timer = _Timer(self._clocks.mark())
            self._depth += 1
            try:
                return self._exchange(proxy, operation, args, kwargs, timer)
            finally:
                self._depth -= 1
                self._clocks.skip(timer.mark, timer.wall, timer.cpu)

    def _exchange(
        self, proxy: Proxy, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], timer: _Timer
    ) -> Any:
        """Send one operation to the candidate, and return its result."""
        facts, origin, target = self._facts, vars(proxy)["_evolve_origin"], vars(proxy)["_evolve_handle"]
        if operation in OPERATORS and not facts.allows("operator", origin, operation):
            return id(proxy) if operation == "__hash__" else NotImplemented
        if self._is_broken:
            self._connect()
        if type(target) is tuple and operation == "__call__":
            site = origin
        else:
            site = f"{origin}.{args[0] if operation == '__getattr__' else operation}"
        allows_live = facts.is_survey or facts.has("live", site) or not facts.has("called", site)
        request = _Request(site, origin, allows_live)
        updates = self._list_updates()
        if "modules" in updates:
            self._load_modules(request, updates)
            updates = {}
        values = self._pack(request, (None, None, None) if operation == "__exit__" else args, kwargs)
        if facts.is_survey:
            self._survey(site, values)
        if is_recorded := facts.is_survey and (operation == "__call__" or not operation.startswith("__")):
            self._recorder.add_call(site, args, kwargs)
        self._send_call(
            Call(
                target=target,
                operation=operation,
                values=values,
                count=len(args) + len(kwargs),
                keywords=tuple(kwargs),
                changeable=list(request.changeable.values()),
                allows_live=allows_live,
                captures_output=(sys.stdout, sys.stderr) != self._streams,
                reads_cpu=self._clocks.uses_cpu,
                updates=updates,
            )
        )
        value = self._read_reply(request, timer)
        if is_recorded:
            self._recorder.add_result(site, value)
        if operation != "__value__":  # A constant is a setting, for which `None` or a word may be a choice.
            self._check_missing_numbers(value, site)
        if (operation == "__call__" or not operation.startswith("__")) and not issubclass(type(value), Proxy):
            if self._separation.replayed_result:
                value = decode_solution(self._separation.replayed_result)
            note_result(value)
        timer.wall += self._surcharge
        timer.cpu += self._surcharge
        self._target_seconds += timer.wall
        if facts.is_survey and value is not None:
            facts.note("returns", site)
        return (_unpickle, (dict(self._targets), origin, value)) if operation == "__reduce__" else value

    def _pack(self, request: _Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | bytes:
        """Return the arguments as they are sent, and note in the request which of them the target may change."""
        values, facts = [*args, *kwargs.values()], self._facts
        if set(map(type, values)) <= SCALARS:
            return values
        names = [*map(str, range(len(args))), *kwargs]
        changes_all = facts.is_survey or not facts.has("returns", request.site)
        allowed = [changes_all or facts.has("changes", request.site, name) for name in names]
        request.pickler = pickler = ArgumentPickler(self._crossing)
        content = pickler.dump_all(values, counts=any(allowed))
        spans = zip(names, [0, *pickler.ends], pickler.ends, allowed, strict=False)
        request.changeable = {name: (start, end) for name, start, end, is_allowed in spans if is_allowed}
        return content

    def _load_modules(self, request: _Request, updates: dict[str, Any]) -> None:
        """Have the candidate import its files, off the clock.

        If that takes it much longer than it took the original, that time is shared among the distinct calls. So work
        that has only moved to import time is no gain.
        """
        self._send_call(Call(target=("", ""), operation="load", updates=updates))
        self._read_reply(request, timer := _Timer(self._clocks.mark()))
        self._load_seconds += timer.cpu
        if self._load_seconds > 2 * self._separation.load_seconds + _FREE_LOAD_SECONDS:
            self._facts.note("guarded")
            calls = max(1, self._separation.distinct_calls)
            self._surcharge += max(timer.wall, timer.cpu) / calls

    def _survey(self, site: str, values: list[Any] | bytes) -> None:
        if len(self._distinct_calls) < _MOST_DISTINCT_CALLS:
            self._distinct_calls.add(hash((site, values if isinstance(values, bytes) else tuple(values))))
        self._facts.note("called", site)
        if tracemalloc.is_tracing() or sys.gettrace() or sys.getprofile():
            self._facts.note("unsupported", "the scorer traces the targets as they run")

    def _list_updates(self) -> dict[str, Any]:
        updates: dict[str, Any] = {}
        key = (os.getcwd(), len(sys.path), sys.getrecursionlimit(), vars(os.environ)["_data"])
        if key != self._environment_key:
            self._environment_key, main = (*key[:3], dict(key[3])), vars(sys.modules["__main__"])
            place = (self._modules.path_of_file(main.get("__file__")), main.get("__package__"))
            updates["environment"] = tuple(Environment(key[0], sys.path, sys.argv, dict(os.environ), key[2], place))
        if len(self._loaded) != len(self._targets):
            updates["modules"] = {path: name for path, name in self._targets.items() if path not in self._loaded}
            self._loaded.update(self._targets)
        if variables := self._variables.list_updates():
            updates["variables"] = variables
        if generators := self._crossing.generators.list_updates():
            updates["generators"] = generators
        return updates

    def _send_call(self, call: Call) -> None:
        self._calls += 1
        self._send(("call", self._handles.take_released(), *call))

    def _send(self, message: tuple[Any, ...]) -> None:
        content = pickle.dumps(message)
        self._bytes += len(content)
        try:
            self._connection.send(content)
        except EOFError:  # The reply says why the process has gone.
            return

    def _receive(self) -> bytes:
        try:
            return self._connection.receive()
        except EOFError:
            self._refuse("The candidate's process ended before it had answered.")
        except BaseException:  # The scorer's own alarm has cut the call short.
            self._is_broken = True
            self._abandon_call()
            raise

    def _abandon_call(self) -> None:
        """Interrupt the candidate and drop its reply. If none comes, the next call goes to a new process."""
        self._facts.note("guarded")
        stream = self._connection.stream
        with suppress(OSError, EOFError):
            if self._candidate_pid > 0 and self._depth == 1:
                os.kill(self._candidate_pid, INTERRUPT)
                stream.settimeout(_SECONDS_TO_GIVE_UP)
                self._is_broken = self._connection.receive().startswith((b'{"callback"', b'{"exit"'))
                stream.settimeout(None)
        if self._is_broken:
            stream.close()

    def _read_reply(self, request: _Request, timer: _Timer) -> Any:
        """Serve callbacks until the reply comes, then apply its changes and return its value or raise its error."""
        sent_bytes, waited, callbacks = self._bytes, 0.0, None
        try:
            while True:
                began = wall_time()
                content = self._receive()
                waited += wall_time() - began
                self._bytes += len(content)
                if not content.startswith(b'{"callback"'):
                    break
                if callbacks is None and self._depth == 1:
                    (callbacks := ExitStack()).enter_context(self._crossing.generators.set_aside(self._calls))
                self._serve_callback(content, request, timer)
        except BaseException:  # The candidate will not say what the call took, so all of the wait counts.
            timer.wall = timer.cpu = waited + wall_time() - began
            raise
        finally:
            if callbacks:
                callbacks.close()
        reader = self._make_reader(request, is_callback=False)
        try:
            reply = _parse(content, reader)
            if len(reply) == 2 and "seconds" in reply and "value" in reply:  # The usual reply has nothing to apply.
                value, error = reader.read(reply["value"]), None
            else:
                value, error = self._apply_reply(reply, reader, request)
            wall, cpu = map(float, reply.get("seconds", (0, 0)))
        except NotPlainError as problem:
            self._refuse(
                f"{request.site} gives {problem}, where the original gives plain data. A result reaches the scorer as "
                "numbers, strings, lists, dicts, arrays and the project's own classes."
            )
        except Exception as problem:
            self._refuse(f"The result of {request.site} cannot reach the scorer ({problem!r:.200}).")
        size = self._bytes - sent_bytes + (request.pickler.size if request.pickler else 0)
        timer.wall = max(0.0, wall, waited - _LONGEST_CROSSING - size * _SECONDS_PER_BYTE)
        timer.cpu = max(0.0, cpu)
        if reader.found:
            self._check_values(reader.found, request.site)
        if error:
            raise error
        return value

    def _make_reader(self, request: _Request, *, is_callback: bool) -> ResultReader:
        return ResultReader(
            self._handles,
            self._modules,
            origin=request.origin,
            allows_live=request.allows_live or is_callback,
            replaces_infinity=self._separation.replaces_infinity and not is_callback,
            find_argument=request.find_argument,
        )

    def _apply_reply(
        self, reply: dict[str, Any], reader: ResultReader, request: _Request
    ) -> tuple[Any, BaseException | None]:
        """Apply a reply's changes to the scorer's objects, and return its value and its error."""
        site, pickler, changeable = request.site, request.pickler, request.changeable
        self._candidate_pid = int(reply.get("pid", self._candidate_pid))
        if "exit" in reply:
            self._end_like_the_candidate(int(reply["exit"]))
        if "refusal" in reply:
            raise NotPlainError(str(reply["refusal"])[:200])
        for fact in reply.get("facts", ()):
            if self._facts.is_survey or fact in (["landlock"], ["guarded"]):
                self._facts.note(*map(str, fact))
        value = reader.read(reply.get("value"))
        for number, contents in reply.get("changes", ()):
            (name,) = (name for name, (start, end) in changeable.items() if start <= number < end)
            assert pickler
            self._facts.allows("changes", site, name)
            _apply_change(pickler.find_object(number), reader.read(contents))
        for name, data in reply.get("variables", {}).items():
            if name in self._separation.returned_variables:
                self._variables.take_back(name, reader.read(data))
        if any(printed := reply.get("printed", ())):
            is_answer = self._facts.allows("prints", site) or not self._facts.has("returns", site)
            if not is_answer:
                self._facts.note("guarded")
            for stream, text in zip((sys.stdout, sys.stderr) if is_answer else self._streams, printed, strict=True):
                stream.write(text)
        self._handles.release(reply.get("released", ()))
        if "error" not in reply:
            return value, None
        if reply["origin"] is not None:
            return None, self._errors[reply["origin"]]
        found, reader.found = reader.found, set()
        error = build_error(reply["error"], reader)
        reader.found = found - {"nan", "infinity"}
        return None, error

    def _check_values(self, found: set[str], site: str) -> None:
        """Note live objects and infinity in a result, and refuse NaN unless the original gave it too."""
        facts = self._facts
        if "live" in found:
            facts.allows("live", site)
        if "nan" in found and not facts.allows("nan", site):
            self._refuse(f"{site} gives NaN, where the original gives numbers. Return a number for every input.")
        if "infinity" in found and not facts.allows("infinity", site):
            facts.note("infinity", site)

    def _check_missing_numbers(self, value: Any, site: str) -> None:
        """Refuse `None` or text where the original gives only floats. NumPy and pandas would make NaN of it."""
        facts = self._facts
        if not (facts.is_survey or facts.has("floats", site)):
            return
        kinds = set(map(type, value)) if type(value) in (list, tuple) else {type(value)}
        if facts.is_survey and kinds and (all(issubclass(kind, float) for kind in kinds) or _is_float_array(value)):
            facts.note("floats", site)
        if (NoneType in kinds or str in kinds) and not facts.allows("no-number", site):
            self._refuse(f"{site} gives None or text, where the original gives numbers. Return a number every time.")

    def _serve_callback(self, content: bytes, request: _Request, timer: _Timer) -> None:
        """Do what the candidate asks of one of the scorer's objects, with the scorer's clocks running."""
        reader = self._make_reader(request, is_callback=True)
        try:
            message = _parse(content, reader)
            handle, operation, values = message["callback"]
            owner, (args, kwargs) = self._handles.get(handle), reader.read(values)
            name = str(args[0] if operation in ("__getattr__", "__setattr__", "__delattr__") else operation)
            self._handles.release(message.get("released", ()))
        except Exception as problem:
            self._refuse(f"A call from {request.site} cannot reach the scorer ({problem!r:.200}).")
        self._clocks.skip(timer.mark)
        try:
            is_private = name not in OPERATIONS and name != "__name__" and name.startswith(_PRIVATE)
            sets = operation in ("__setattr__", "__delattr__")
            if (is_private and not self._facts.allows("attribute", name)) or (sets and not self._facts.allows("sets")):
                self._facts.note("guarded")
                raise AttributeError(
                    f"A candidate may not {'set' if sets else 'use'} `{name}` on the scorer's objects."
                )
            rows, counters = _count_changed_rows(owner), _read_counters(owner)
            try:
                value = perform(owner, operation, args, kwargs)
            finally:
                timer.mark = self._clocks.mark()
                if rows != _count_changed_rows(owner) and not self._may_change_database(request.site):
                    self._refuse(f"{request.site} changes the scorer's database, which the original only reads.")
                self._check_counters(counters, _read_counters(owner), operation)
            self._send(("value", ArgumentPickler(self._crossing).dump_all([value])))
        except (Exception, SystemExit) as error:
            if self._is_broken:
                raise
            timer.mark = self._clocks.mark()
            kind = next(each for each in type(error).__mro__ if self._crossing.has_definition(each))
            arguments = error.args if set(map(type, error.args)) <= SCALARS else (str(error),)
            self._errors.append(error)
            content = ArgumentPickler(self._crossing).dump_all([(kind, arguments)])
            self._send(("error", content, len(self._errors) - 1))

    def _check_counters(self, before: dict[str, int], after: dict[str, int], method: str) -> None:
        """Refuse a method that turns back one of the scorer's counters, such as a budget's `reset`.

        One step back is allowed, since that is how a search undoes a move.
        """
        for name, count in after.items():
            if count == before.get(name, count):
                continue
            direction, opposite = ("up", "down") if count > before[name] else ("down", "up")
            is_usual = self._facts.allows("moves", name, direction) | self._facts.allows("method", method)
            if not is_usual and abs(count - before[name]) > 1 and self._facts.has("moves", name, opposite):
                self._refuse(f"`{method}` turns the scorer's `{name}` back, which the original never does.")

    def _may_change_database(self, site: str) -> bool:
        return self._facts.allows("changes-database") or not self._facts.has("returns", site)

    def _refuse(self, why: str) -> NoReturn:
        """Fail the evaluation, even if the scorer would catch an exception and go on."""
        self._facts.note("refused", why)
        if self._report and os.getpid() == self._pid:
            self._report(Evaluation(error=why))
        raise RuntimeError(why)

    def _end_like_the_candidate(self, code: int) -> NoReturn:
        """End this process as the candidate's ended, which is what a crash would do in a plain run."""
        if code < 0:
            with suppress(OSError, ValueError):
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)

    def _note_file(self, path: str, writes: bool) -> None:
        name = self._folders.name_of(path, self._separation.granted)
        if name and not writes:
            self._facts.note("scorer-reads", name)
        if name in self._separation.scorer_files:
            caller = sys._getframe(2)
            while caller.f_back and caller.f_globals.get("__name__") in ("pathlib", "pathlib._local", "codecs"):
                caller = caller.f_back
            if self._modules.path_of_file(caller.f_code.co_filename):
                self._facts.note("unsupported", f"the scorer reads {name}")

    def _before_fork(self) -> None:
        """Have the candidate's process fork too, so that the child's calls go to a copy of it."""
        self._lock.acquire()
        mark = self._clocks.mark()
        with suppress(OSError, EOFError):
            self._send(("fork",))
            self._connection.receive()
            self._forking = socket.socketpair()
            socket.send_fds(self._connection.stream, [b"."], [self._forking[1].fileno()])
        self._clocks.skip(mark)

    def _in_parent(self) -> None:
        for stream in self._forking or ():
            stream.close()
        self._forking = None
        self._lock.release()

    def _in_child(self) -> None:
        self._lock, self._depth, self._candidate_pid = threading.RLock(), 0, 0
        self._connection.stream.close()
        if self._forking:
            self._forking[1].close()
            self._connection, self._forking = Connection(self._forking[0]), None


def _read_counters(owner: object) -> dict[str, int]:
    """Return an object's whole numbers, and the lengths of its lists."""
    values = getattr(owner, "__dict__", {}).items()
    return {name: len(value) if type(value) is list else value for name, value in values if type(value) in (int, list)}


def _count_changed_rows(owner: Any) -> int:
    """Return how many rows have been changed through a SQLite connection or cursor, and 0 for any other object."""
    owner = owner.__self__ if isinstance(owner, BuiltinMethodType) else owner
    if (sqlite := sys.modules.get("sqlite3")) and isinstance(owner, sqlite.Connection | sqlite.Cursor):
        with suppress(sqlite.Error):
            return int(getattr(owner, "connection", owner).total_changes)
    return 0


def _is_float_array(value: Any) -> bool:
    return is_array(value) and value.dtype.kind == "f"


def _parse(content: bytes, reader: ResultReader) -> Any:
    """Parse a message. The reader hears of each number that is not finite."""
    text = content.decode()
    if "NaN" in text or "Infinity" in text:
        return json.loads(text, parse_constant=reader.read_constant)
    return _DECODER.raw_decode(text)[0]


def _apply_change(value: Any, contents: Any) -> None:
    old = read_contents(value)
    if isinstance(old, dict) and not isinstance(value, dict):
        for name in contents.keys() - old.keys():
            require_data_attribute(type(value), name)
    write_contents(value, contents)


def _get_current() -> ScorerProcess:
    """Return this process's end. One that the scorer has started makes its own on first use."""
    if _current:
        return _current
    folders = Folders(*os.environ[FOLDERS_VARIABLE].split(os.pathsep * 2))
    with open(folders.job, "rb") as file:
        job = protocol.decode(file.read())
    assert isinstance(job, Job) and job.separation
    scorer = ScorerProcess(job.separation, folders)
    scorer.connect(job.separation)
    return scorer


def define(namespace: dict[str, Any], path: str, kind: str, *names: str) -> None:
    """Bind each name to the candidate's function, class or value. The scorer's files call this in place of a target.

    The `kind` is `function`, `async`, `class` or `value`. It is `registered` for a function whose decorator
    changes the scorer's variables, and so must run now.
    """
    _get_current().add_module(path, namespace)
    for name in names:
        stub = _get_current().make_stub(path, name, namespace["__name__"])
        if kind == "class":
            stub = StubClass(name, (), {"_evolve_target": stub, "__module__": namespace["__name__"]})
        elif kind == "async":
            stub = wrap_in_coroutine(stub, name, namespace["__name__"])
        elif kind == "value":
            stub = _get_current().operate(stub, "__value__", (), {})
        elif kind == "registered":
            _get_current().operate(stub, "__getattr__", ("__doc__",), {})
        namespace[name] = stub


def _unpickle(targets: dict[str, str], origin: str, content: bytes) -> Any:
    """Have this process's candidate rebuild a live object that another pickled. The scorer never opens the bytes."""
    current = _get_current()
    for path, module in targets.items():
        current.make_stub(path, "", module)
    stub = current.make_stub("", "", "")
    vars(stub)["_evolve_origin"] = origin
    return current.operate(stub, "__unpickle__", (content,), {})
