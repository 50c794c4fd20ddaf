"""The candidate's process: it loads the targets, and answers the scorer's calls."""

import fcntl
import importlib
import importlib.util
import io
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from types import CoroutineType, FunctionType, ModuleType
from typing import IO, Any, NoReturn

from evolve.executor.worker.files import is_within
from evolve.executor.worker.separation.arguments import ArgumentLoader
from evolve.executor.worker.separation.changes import (
    ATOMS,
    CACHED_FUNCTION,
    SCALARS,
    ModuleState,
    assign_variable,
    find_changes,
    find_holders,
    read_contents,
)
from evolve.executor.worker.separation.clock import ImportTimer, cpu_time, wall_time
from evolve.executor.worker.separation.connection import OPERATIONS, Connection, Handles, Proxy, perform
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.file_access import CandidateFiles, Folders
from evolve.executor.worker.separation.generators import get_global_state, set_global_state
from evolve.executor.worker.separation.messages import INTERRUPT, Call, Environment, encode_reply
from evolve.executor.worker.separation.modules import ProjectModules
from evolve.executor.worker.separation.results import NotPlainError, ResultWriter, describe_error, write_scalar
from evolve.program import Fact, Separation

_OWN_FRAMES = 20
_FIRST_CALLS = 64
"""Of a timed target's calls, this many are checked for changed arguments, and after those one in this many."""
_MAIN_NAMES = ("__main__", "__mp_main__")
_current: "CandidateProcess | None" = None


class Withheld:
    """Stands for a name that the candidate may not use. Any use of it raises an error that says so."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        if _current:
            _current.facts.note("guarded")
        raise NameError(
            f"`{vars(self)['_name']}` belongs to the scorer, so a candidate may not use it. "
            "The `share` setting can allow that."
        )


for _operation in OPERATIONS - {"__hash__", "__repr__"}:
    setattr(Withheld, _operation, Withheld.__getattr__)


def fill(namespace: dict[str, Any], path: str, *names: str) -> None:
    """Give each name the scorer's value, or withhold it. The candidate's files call this in place of a statement."""
    for name in names:
        if not (_current and _current.load_variable(namespace, f"{path}::{name}")):
            namespace.setdefault(name, Withheld(name))


class CandidateProcess:
    """Serves one of the scorer's processes."""

    def __init__(
        self, stream: socket.socket, separation: Separation, folders: Folders, files: CandidateFiles, facts: Facts
    ) -> None:
        global _current
        _current = self
        self._connection = Connection(stream)
        self._separation = separation
        self._folders = folders
        self._files = files
        self.facts = facts
        self._reported: set[Fact] = set()
        self._modules = ProjectModules(folders.candidate)
        self.handles = Handles(self._call_back)
        self._state = ModuleState(self._modules, facts)
        self._function_states: dict[int, ModuleState] = {}
        self._load_seconds = (0.0, 0.0)
        self._data_classes = set(separation.data_classes)
        self._environment: Environment | None = None
        self._has_main = False
        self._variables: dict[str, bytes] = {}
        """The pickles of the scorer's variables that are not yet in their modules."""
        self._generators: dict[int, Any] = {}
        self._seeded: dict[str, bytes] = {}
        """The state that was given to each global generator that a timed scorer draws from too."""
        self._lock = threading.RLock()
        self._lock_file: IO[bytes] | None = None
        self._pinned: list[Proxy] = []
        """The proxies that were pickled, as for a process pool. They must outlive their pickles."""
        self._has_forked = False
        self._waited = [0.0, 0.0]
        self._depth = self._calls = 0
        self._loop: Any = None
        self._is_running = False
        signal.signal(INTERRUPT, self._interrupt)
        os.register_at_fork(before=self._note_fork)

    def serve(self) -> NoReturn:
        """Answer calls until the scorer's process has gone, and then end."""
        with suppress(EOFError):
            while True:
                self._answer(pickle.loads(self._connection.receive()))
        os._exit(0)

    def load_variable(self, namespace: dict[str, Any], name: str) -> bool:
        """Put the scorer's value of a variable into its module, if it has come and its classes are defined."""
        if (content := self._variables.pop(name, None)) is None:
            return False
        try:
            (value,) = self._load(content, 1)[0]
        except AttributeError:
            self._variables[name] = content
            return False
        assign_variable(namespace, name.partition("::")[2], value)
        return True

    def _answer(self, message: tuple[Any, ...]) -> None:
        if message[0] == "fork":
            self._fork()
            return
        self.handles.release(message[1])
        call = Call(*message[2:])
        reply: dict[str, Any] = {}
        self._depth += 1
        try:
            self._carry_out(call, reply)
        except NotPlainError as error:
            reply = {"refusal": str(error)}
        except BaseException as error:
            folders = (self._folders.candidate, self._folders.view)
            reply["error"] = describe_error(error, self._make_writer(allows_live=False), folders)
            reply["origin"] = vars(error).get("_evolve_origin")
        self._depth -= 1
        if len(self.facts.noted) != len(self._reported):
            reply["facts"] = list(self.facts.noted - self._reported)
            self._reported |= self.facts.noted
        for stream in (sys.__stdout__, sys.__stderr__):
            try:
                stream.flush()  # type: ignore[union-attr]
            except Exception:  # The candidate may have closed it.
                continue
        self._send(reply)

    def _carry_out(self, call: Call, reply: dict[str, Any]) -> None:
        """Make one call, and put its result, its time and its changes into the reply."""
        is_target = type(call.target) is tuple
        if self._depth == 1 and self._separation.resets_state and call.operation != "load":
            self._forget_earlier_calls(call)
        if call.updates:
            self._update(call.updates)
            if "modules" in call.updates:
                reply.update(seconds=self._load_seconds, pid=os.getpid())
                return
        owner = self._find_target(*call.target) if is_target else self.handles.get(call.target)
        values, loader = self._load(call.values, call.count) if type(call.values) is bytes else (call.values, None)
        split = len(values) - len(call.keywords)
        args, kwargs = values[:split], dict(zip(call.keywords, values[split:], strict=True))
        function = owner if call.operation == "__call__" else self._bind(owner, call.operation)
        waited = self._waited[:]
        began = wall_time()
        if call.captures_output:
            with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
                result, error, seconds, cpu = self._time_call(function, args, kwargs, reads_cpu=call.reads_cpu)
            reply["printed"] = [output.getvalue(), errors.getvalue()]
        else:
            result, error, seconds, cpu = self._time_call(function, args, kwargs, reads_cpu=call.reads_cpu)
        has_threads = threading.active_count() > 1
        lazy = self._write_result(call, result, loader, values, reply)
        if has_threads:  # One of them may still have been filling the result.
            self.facts.note("guarded")
            lazy = wall_time() - began - seconds
        reply["seconds"] = [seconds + lazy - self._waited[0] + waited[0], cpu + lazy - self._waited[1] + waited[1]]
        if error:
            raise error

    def _time_call(
        self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], *, reads_cpu: bool
    ) -> tuple[Any, BaseException | None, float, float]:
        """Call a function, and return its result, its error, and its wall and processor time."""
        result = error = None
        cpu = cpu_time() if reads_cpu else 0.0
        began = wall_time()
        try:
            self._is_running = True
            try:
                result = function(*args, **kwargs)
                if type(result) is CoroutineType:
                    result = self._await(result)
            finally:
                self._is_running = False
        except BaseException as raised:
            error = raised
        return result, error, wall_time() - began, cpu_time() - cpu if reads_cpu else 0.0

    def _note_fork(self) -> None:
        """Prepare to share the connection with a child."""
        self._has_forked = True
        self._lock_file = self._lock_file or tempfile.TemporaryFile(dir=self._folders.temporary)  # noqa: SIM115

    def _interrupt(self, *signalled: object) -> None:
        if self._is_running:
            raise KeyboardInterrupt

    def _forget_earlier_calls(self, call: Call) -> None:
        """Undo what earlier calls left behind, before a timed call of a target or of a function that one returned.

        The methods of an instance are left alone, since what it keeps in `self` is its own.
        """
        if type(call.target) is tuple:
            self._function_states.clear()
            self._state.restore()
        elif isinstance(function := self.handles.get(call.target), FunctionType | CACHED_FUNCTION | partial):
            if call.target not in self._function_states:
                self._function_states[call.target] = state = ModuleState(self._modules, self.facts)
                state.save(function)
            self._function_states[call.target].restore()
        else:
            return
        self._files.remove_new_files()

    def _write_result(
        self, call: Call, result: object, loader: ArgumentLoader | None, values: list[Any], reply: dict[str, Any]
    ) -> float:
        """Write the result, and the changes to the arguments. Return the time that lazy values took."""
        self._calls += 1
        is_checked = self._separation.resets_state and (self._calls < _FIRST_CALLS or not self._calls % _FIRST_CALLS)
        is_scalar = type(result) in SCALARS
        if is_scalar and not (call.changeable or is_checked or self._separation.returned_variables):
            reply["value"] = write_scalar(result)
            return 0.0
        memo = loader.memo.copy() if loader else {}
        numbers = {id(value): number for number, value in memo.items() if type(value) not in ATOMS}
        writer = self._make_writer(allows_live=call.allows_live, arguments=numbers)
        is_iterator = hasattr(type(result), "__next__") and not call.allows_live and not isinstance(result, Proxy)
        began = wall_time()
        result = list(result) if is_iterator else result  # type: ignore[call-overload]
        lazy = wall_time() - began if is_iterator else 0.0
        reply["value"] = writer.write(result)
        changed = self._find_changes(call, memo) if call.changeable or is_checked or writer.names_an_argument else []
        kept = [number for number in changed if any(start <= number < end for start, end in call.changeable)]
        if len(kept) < len(changed):  # The scorer's objects will stay as they were, so the result cannot name them.
            stale = find_holders(memo, set(changed) - set(kept))
            numbers = {key: number for key, number in numbers.items() if number not in stale}
            writer = self._make_writer(allows_live=call.allows_live, arguments=numbers)
            reply["value"] = writer.write(result)
        if len(kept) < len(changed) or is_iterator or writer.has_converted or (is_checked and self._has_drawn()):
            self.facts.note("guarded")
        if kept:
            reply["changes"] = [[number, writer.write(read_contents(memo[number]))] for number in kept]
        if self._separation.returned_variables:
            reply["variables"] = {name: writer.write(value) for name, value in self._list_returned_variables()}
        return lazy + writer.lazy_seconds

    def _has_drawn(self) -> bool:
        """Tell whether the candidate has made draws that would shift the scorer's in a plain run."""
        return any(state != pickle.dumps(get_global_state(name)) for name, state in self._seeded.items())

    def _find_changes(self, call: Call, memo: dict[int, Any]) -> list[int]:
        if not memo:
            return []
        loader = ArgumentLoader(call.values, self._find_reference, self._load_main)
        loader.load_all(call.count)
        return find_changes(memo, loader.memo.copy())

    def _list_returned_variables(self) -> list[tuple[str, Any]]:
        modules = self._modules.loaded()
        places = ((name, *name.split("::")) for name in self._separation.returned_variables)
        found = ((name, vars(modules[path]).get(variable)) for name, path, variable in places if path in modules)
        return [(name, value) for name, value in found if not isinstance(value, Withheld)]

    def _make_writer(self, *, allows_live: bool, arguments: dict[int, int] | None = None) -> ResultWriter:
        return ResultWriter(
            self.handles, self._modules, self._data_classes, allows_live=allows_live, arguments=arguments
        )

    def _bind(self, owner: Any, operation: str) -> Callable[..., Any]:
        """Return the function that does an operation, found before the clock starts where that is possible."""
        if operation in _OWN_OPERATIONS:
            return partial(_OWN_OPERATIONS[operation], owner)
        if not operation.startswith("__"):
            method: Callable[..., Any] = getattr(owner, operation)
            return method
        return lambda *args, **kwargs: perform(owner, operation, args, kwargs)

    def _await(self, coroutine: Any) -> Any:
        self._loop = self._loop or importlib.import_module("asyncio").new_event_loop()
        return self._loop.run_until_complete(coroutine)

    def _update(self, updates: dict[str, Any]) -> None:
        """Take over the scorer's working folder, import paths, variables and random seeds."""
        if environment := updates.get("environment"):
            self._environment = environment = Environment(*environment)
            own = {name: os.environ[name] for name in ("TMPDIR", "XDG_CACHE_HOME", "MPLCONFIGDIR")}
            os.environ.update(environment.variables, **own)
            if paths := os.environ.get("PYTHONPATH"):
                os.environ["PYTHONPATH"] = os.pathsep.join(map(self._translate, paths.split(os.pathsep)))
            tempfile.tempdir = self._folders.temporary
            sys.path[:] = [self._translate(os.path.join(environment.folder, path)) for path in environment.import_paths]
            sys.argv = environment.arguments
            sys.setrecursionlimit(environment.recursion_limit + _OWN_FRAMES)
            with suppress(OSError):
                os.chdir(environment.folder if self._separation.shares_files else self._translate(environment.folder))
        self._variables.update(updates.get("variables", {}))
        if "modules" in updates:
            with ImportTimer(self._folders.candidate) as timer:
                for path, name in updates["modules"].items():
                    self._import(path, name)
            self._load_seconds = timer.seconds
        for name in list(self._variables):
            if module := self._modules.loaded().get(name.partition("::")[0]):
                self.load_variable(vars(module), name)
        for name, state in updates.get("generators", ()):
            set_global_state(name, state)
            if self._separation.resets_state and self.facts.has("draws", name):
                self._seeded[name] = pickle.dumps(get_global_state(name))
        if self._separation.resets_state and updates.keys() & {"variables", "modules"}:
            self._state.save()
            self._function_states.clear()

    def _translate(self, path: str) -> str:
        """Return the candidate's path for one of the scorer's."""
        view, path = self._folders.view, os.path.normpath(path)
        is_source = is_within(path, view) and "site-packages" not in path and not is_within(path, sys.base_prefix)
        return self._folders.candidate + path[len(view) :] if is_source else path

    def _import(self, path: str, name: str) -> None:
        if path in self._modules.loaded():
            return
        if name in _MAIN_NAMES:
            self._load_main(name)
            return
        with suppress(ImportError):
            if importlib.util.find_spec(name):
                importlib.import_module(name)
        if path not in self._modules.loaded():  # The scorer loaded it by its path.
            self._execute(path, name)

    def _load_main(self, name: str) -> None:
        """Run the candidate's version of the scorer's main module, the first time that it is needed."""
        if name in _MAIN_NAMES and not self._has_main and self._environment:
            self._has_main = True
            path, package = self._environment.main
            if path and path in self._separation.candidate_files:
                self._execute(path, "__main__", package)

    def _execute(self, path: str, name: str, package: str | None = None) -> None:
        module, file = ModuleType(name), os.path.join(self._folders.candidate, path)
        vars(module).update(__file__=file, __package__=package)
        sys.modules.update(dict.fromkeys(_MAIN_NAMES if name in _MAIN_NAMES else [name], module))
        self._modules.add(path, module)
        with open(file, "rb") as source:
            code = compile(source.read(), file, "exec", dont_inherit=True)
        exec(code, vars(module))

    def _find_target(self, path: str, name: str) -> Any:
        if not name:
            return None
        try:
            return vars(self._modules.loaded()[path])[name]
        except KeyError:
            raise NameError(f"name {name!r} is not defined") from None

    def _load(self, content: bytes, count: int) -> tuple[list[Any], ArgumentLoader]:
        loader = ArgumentLoader(content, self._load_reference, self._load_main)
        values = loader.load_all(count)
        self._data_classes.update(filter(None, map(self._modules.name_of, loader.classes)))
        return values, loader

    def _load_reference(self, kind: str, *details: Any) -> Any:
        if kind == "live":
            return self.handles.load_proxy(*details)
        if kind == "generator" and details[1] is not None:
            self._generators[details[0]] = pickle.loads(details[1])
        return self._find_reference(kind, *details)

    def _find_reference(self, kind: str, key: Any, *details: Any) -> Any:
        """Return an object that was not copied, when its message has been loaded once already."""
        if kind == "candidate's":
            return self._find_target(*key) if type(key) is tuple else self.handles.get(key)
        if kind == "module":
            return importlib.import_module(key)
        return self._generators[key] if kind == "generator" else self.handles.find_proxy(key)

    def _call_back(self, proxy: Proxy, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Have the scorer's process do something to one of its own objects. Any thread or forked process may."""
        handle = vars(proxy)["_evolve_handle"]
        if operation == "__reduce__":
            self._pinned.append(proxy)
            return _find_proxy, (handle,)
        if operation in ("__copy__", "__deepcopy__") and callable(proxy):
            return proxy
        if operation == "__exit__":
            args = (None, None, None)
        with self._lock:
            began, cpu = wall_time(), cpu_time()
            if shared := self._lock_file if self._has_forked else None:
                fcntl.lockf(shared, fcntl.LOCK_EX)
            try:
                values = self._make_writer(allows_live=True).write([list(args), kwargs])
                self._send({"callback": [handle, operation, values]})
                while (message := pickle.loads(self._connection.receive()))[0] not in ("value", "error"):
                    self._answer(message)
                (value,) = self._load(message[1], 1)[0]
            finally:
                if shared:
                    fcntl.lockf(shared, fcntl.LOCK_UN)
                self._waited[0] += wall_time() - began
                self._waited[1] += cpu_time() - cpu
        if message[0] == "value":
            return value
        kind, arguments = value
        error = kind.__new__(kind)
        error.args = arguments
        vars(error)["_evolve_origin"] = message[2]
        raise error

    def _send(self, reply: dict[str, Any]) -> None:
        if self.handles.released and not self._has_forked:
            reply["released"] = self.handles.take_released()
        self._connection.send(encode_reply(reply))

    def _fork(self) -> None:
        """Fork, since the scorer's process is about to, and serve its child from ours."""
        self._connection.send(b"{}")
        descriptor = socket.recv_fds(self._connection.stream, 1, 1)[1][0]
        has_forked = self._has_forked
        pid = os.fork()
        self._has_forked = has_forked
        if pid == 0:
            self._connection.stream.close()
            self._connection = Connection(socket.socket(fileno=descriptor))
            self._lock, self._depth = threading.RLock(), 0
            self.serve()
        os.close(descriptor)


def _find_proxy(handle: int) -> Proxy | None:
    assert _current
    return _current.handles.find_proxy(handle)


_OWN_OPERATIONS: dict[str, Callable[..., Any]] = {
    "__value__": lambda owner: owner,
    "__reduce__": lambda owner: pickle.dumps(owner),
    "__unpickle__": lambda owner, content: pickle.loads(content),
}
