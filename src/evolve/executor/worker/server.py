"""The warm worker: it prepares once, and then answers one request at a time."""

import gc
import os
import signal
import sys
import tempfile
from typing import NoReturn

from evolve.executor.worker import preload, processes, protocol
from evolve.executor.worker.confinement import Confinement
from evolve.executor.worker.files import is_within
from evolve.executor.worker.imports import Redirection
from evolve.executor.worker.jobs import JobRunner
from evolve.executor.worker.launcher import Sandbox
from evolve.executor.worker.protocol import Cancel, Channel, Ready, Shell, Start
from evolve.executor.worker.script import Script
from evolve.executor.worker.text import Redactor
from evolve.executor.worker.workspace import Workspace
from evolve.program import Job

_STANDARD_PATHS = (os.path.dirname(os.__file__), os.path.join(os.path.dirname(os.__file__), "lib-dynload"))
_UNWATCHED = (
    "The sandbox looks at every file of the project after each evaluation, which is slower: "
    "this user's inotify quota (sysctl fs.inotify) is used up."
)


class WorkerServer:
    """The worker, which enters the sandbox and answers requests."""

    def __init__(self, start: Start, confinement: Confinement, channel: Channel) -> None:
        self._start = start
        self._confinement = confinement
        self._channel = channel
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A namespace's first process gets only signals that it handles.
        self._adopts = processes.adopt_orphans()
        if start.cores and sys.platform == "linux":
            os.sched_setaffinity(0, start.cores)
        self._layout = confinement.enter()
        self._view = Workspace(self._layout)
        self._descendants = processes.Descendants()
        self._redirect = Redirection(start.root, self._layout.view, self._layout.environments)
        self._set_environment()
        self._script = Script(start, self._layout.view, self._redirect)

    def serve(self) -> NoReturn:
        """Answer requests until the coordinator hangs up, which raises `EOFError`."""
        try:
            jobs, notices = self._warm_up()
            self._channel.send(Ready(notices=notices))
            while True:
                request = self._channel.receive()
                if isinstance(request, Job):
                    self._channel.send(jobs.evaluate(request))
                    jobs.clean_up()
                elif isinstance(request, Shell):
                    self._channel.send(jobs.execute(request))
                elif not isinstance(request, Cancel):  # A cancellation can cross its job's answer.
                    raise protocol.ProtocolError(f"a {type(request).__name__} message out of turn")
        finally:
            self._descendants.spared.clear()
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

    def _warm_up(self) -> tuple[JobRunner, tuple[str, ...]]:
        """Import the project's libraries in advance. Return what runs the jobs, and any notices for the user."""
        notices, forks, own = [], sys.platform == "linux", processes.list_descriptors()
        if forks and self._start.project and not self._view.project.watched:
            notices.append(_UNWATCHED)
        if forks and (reason := preload.preload(self._start.libraries, self._layout.is_project_file)):
            forks = False
            notices.append(f"Each evaluation starts a fresh Python, which is slower: {reason}.")
        sandbox = Sandbox(
            confinement=self._confinement,
            layout=self._layout,
            view=self._view,
            channel=self._channel,
            descendants=self._descendants,
            redact=Redactor(self._layout.view, self._start.secrets),
            inherited=processes.list_descriptors() - own,
            import_paths=sys.path[:],
        )
        # From here on the view holds what candidates write, which the worker must never import.
        sys.path[:] = [path for path in sys.path if not is_within(path, self._layout.view) or path in _STANDARD_PATHS]
        self._descendants.kill()
        self._view.restore()
        # CUDA needs Landlock rules of each process's own, and a template's copies must become the worker's children.
        jobs = JobRunner(sandbox, self._script, forks=forks, has_templates=self._adopts and not self._start.gpu)
        sys.stdout.flush()
        gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
        return jobs, tuple(notices)
