"""The warm worker: it prepares once, then forks a child for each request."""

import gc
import os
import signal
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from evolve.executor.worker import MAIN, child, preload, processes, protocol
from evolve.executor.worker.confinement import Confinement, system
from evolve.executor.worker.files import is_within
from evolve.executor.worker.imports import Redirection
from evolve.executor.worker.monitor import Monitor, ResourceMeter, set_kernel_limits
from evolve.executor.worker.preload import BytecodeCache
from evolve.executor.worker.protocol import Cancel, Channel, Ready, Shell, Start
from evolve.executor.worker.script import Script
from evolve.executor.worker.text import OutputBuffer, Redactor
from evolve.executor.worker.workspace import Workspace
from evolve.program import Evaluation, Job

_STANDARD_PATHS = (os.path.dirname(os.__file__), os.path.join(os.path.dirname(os.__file__), "lib-dynload"))
_UNWATCHED = (
    "The sandbox looks at every file of the project after each evaluation, which is slower: "
    "this user's inotify quota (sysctl fs.inotify) is used up."
)


class WorkerServer:
    """The worker, which enters the sandbox and answers requests.

    `private` is a descriptor that children must not inherit.
    """

    def __init__(self, start: Start, confinement: Confinement, channel: Channel, *, private: int) -> None:
        self._start = start
        self._confinement = confinement
        self._channel = channel
        self._private = private
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A namespace's first process gets only signals that it handles.
        processes.adopt_orphans()
        if start.cores and sys.platform == "linux":
            os.sched_setaffinity(0, start.cores)
        self._layout = confinement.enter()
        self._view = Workspace(self._layout)
        self._descendants = processes.Descendants()
        self._redact = Redactor(self._layout.view, start.secrets)
        self._redirect = Redirection(start.root, self._layout.view, self._layout.environments)
        self._set_environment()
        self._script = Script(start, self._layout.view, self._redirect)
        self._bytecode = BytecodeCache(self._layout.view)
        self._forks = sys.platform == "linux"

    def serve(self) -> NoReturn:
        """Answer requests until the coordinator hangs up, which raises `EOFError`."""
        try:
            self._channel.send(Ready(notices=self._warm_up()))
            while True:
                request = self._channel.receive()
                if isinstance(request, Job):
                    self._channel.send(self._evaluate(request))
                    self._view.restore()
                    self._bytecode.compile_missed_files()
                elif isinstance(request, Shell):
                    self._channel.send(self._run_in_child(request))
                elif not isinstance(request, Cancel):  # A cancellation can cross its job's answer.
                    raise protocol.ProtocolError(f"a {type(request).__name__} message out of turn")
        finally:
            self._descendants.kill()

    def _set_environment(self) -> None:
        start, layout = self._start, self._layout
        packages = [start.packages] if start.packages else []
        import_paths = [*map(self._redirect, start.import_paths), *packages]
        programs = [os.path.join(folder, "bin") for folder in packages]
        programs += map(self._redirect, os.environ.get("PATH", os.defpath).split(os.pathsep))
        startup = [layout.startup] if layout.view != start.root else []
        os.environ.update(
            HOME=layout.home,
            TMPDIR=layout.temporary,
            PATH=os.pathsep.join(programs),
            PYTHONPATH=os.pathsep.join(startup + import_paths),
            PYTHONDONTWRITEBYTECODE="1",
        )
        if libraries_path := os.environ.get("LD_LIBRARY_PATH"):
            os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(self._redirect, libraries_path.split(os.pathsep)))
        tempfile.tempdir = layout.temporary
        sys.dont_write_bytecode = True
        sys.path[:0] = import_paths
        self._redirect.install()

    def _warm_up(self) -> tuple[str, ...]:
        """Import the project's libraries in advance, and return any notices for the user."""
        notices = []
        if self._forks and self._start.project and not self._view.project.watched:
            notices.append(_UNWATCHED)
        if self._forks and (reason := preload.preload(self._start.libraries, self._is_project_file)):
            self._forks = False
            notices.append(f"Each evaluation starts a fresh Python, which is slower: {reason}.")
        # From here on the view holds what candidates write, which the worker must never import.
        self._child_import_paths = sys.path[:]
        sys.path[:] = [path for path in sys.path if not is_within(path, self._layout.view) or path in _STANDARD_PATHS]
        self._descendants.kill()
        self._view.restore()
        sys.stdout.flush()
        gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
        return tuple(notices)

    def _is_project_file(self, path: str) -> bool:
        """Return whether a path is in the view, and not in a Python environment there."""
        inner = (folder for folder in self._layout.environments if is_within(folder, self._layout.view))
        return is_within(path, self._layout.view) and not any(is_within(path, folder) for folder in inner)

    def _evaluate(self, job: Job) -> Evaluation:
        """Write a candidate's files into the view, and score it."""
        try:
            self._view.write({**job.files, **job.separation.scorer_files} if job.separation else job.files)
        except (ValueError, NotADirectoryError, FileExistsError) as error:
            return Evaluation(error=self._redact(str(error)))
        if job.separation:  # The candidate's process is forked from the child, so the child must not hold the files.
            if isinstance(job.files, dict):
                job.files.clear()
            job = replace(job, separation=replace(job.separation, **self._paths))
        return self._run_in_child(job)

    @cached_property
    def _paths(self) -> dict[str, Any]:
        """The fields of a `Separation` that say where this worker's files are."""
        start, layout = self._start, self._layout
        own = (layout.view, layout.home, layout.startup, "/proc", "/dev")
        borrowed = (os.path.join(layout.origin, path) for path in layout.borrowed)
        system_paths = system.list_system_paths(start) if sys.platform == "linux" else []
        return {
            "readable": (*system_paths, *layout.readable, *own, *borrowed),
            "granted": start.read_paths,
            "copies": tuple(filter(None, (layout.project, layout.first_home))),
        }

    def _score(self, job: Job, result: int) -> NoReturn:
        """Score a job in this child, or in a new interpreter if forking is unsafe."""
        if self._forks:
            sys.path[:] = self._child_import_paths
            self._bytecode.install()
            child.run(self._script, job, self._redact, result)
        job_file = child.write_job_file(self._start, job)
        os.set_inheritable(result, True)
        arguments = [sys.executable, MAIN, "child", self._layout.view, str(job_file), str(result)]
        command = self._confinement.wrap_command(arguments)
        os.execv(command[0], command)

    def _execute_command(self, shell: Shell) -> NoReturn:
        """Replace this child with the command."""
        os.chdir(self._layout.view)
        for stream, (path, flags) in enumerate([(shell.stdin, os.O_RDONLY), (shell.stdout, os.O_WRONLY | os.O_CREAT)]):
            if path:
                os.dup2(os.open(path, flags, 0o600), stream)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        command = self._confinement.wrap_command(shell.arguments)
        os.execvpe(command[0], command, {**os.environ, **shell.env})

    def _run_in_child(self, request: Job | Shell) -> Evaluation:
        """Fork a child for a request, and return its evaluation."""
        output, their_output = os.pipe()
        result, their_result = os.pipe()
        self._confinement.before_child()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # With threads about, the child goes straight on to `exec`.
            pid = os.fork()
        if pid == 0:
            try:
                self._become_child(their_output, closing=(output, result, self._private))
                if isinstance(request, Job):
                    self._score(request, their_result)
                self._execute_command(request)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(their_output)
        os.close(their_result)
        meter = ResourceMeter(self._start, self._descendants, self._view)
        needs_mark = isinstance(request, Job) and bool(request.hidden_names) and not request.is_original
        try:
            with self._confinement.supervise() as supervisor:
                printed = OutputBuffer(self._redact, needs_mark=needs_mark)
                monitor = Monitor(pid, request, meter, printed, self._descendants)
                return monitor.wait(self._channel, output, result, supervisor)
        finally:
            os.close(output)
            os.close(result)

    def _become_child(self, output: int, closing: tuple[int, ...]) -> None:
        """Close the worker's descriptors, redirect output, and apply the limits and the sandbox."""
        os.setsid()
        self._channel.close()
        self._view.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, *closing):
            os.close(descriptor)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        set_kernel_limits(self._start.limits)
        self._confinement.confine()
