"""Makes and keeps a worker's templates: one for each set of modules that candidates bring, and the script's start."""

import gc
import hashlib
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import IO, NoReturn

from evolve.executor.worker import child, processes
from evolve.executor.worker.brought import BroughtModules
from evolve.executor.worker.bytecode import BytecodeCache
from evolve.executor.worker.child import ChildTask
from evolve.executor.worker.launcher import Launcher, Sandbox
from evolve.executor.worker.monitor import CANCELLED, Monitor
from evolve.executor.worker.preload import preload
from evolve.executor.worker.script import Script
from evolve.executor.worker.script_start import ReusedStart
from evolve.executor.worker.templates import TemplateProcess, refuse, serve_copies
from evolve.executor.worker.text import OutputBuffer
from evolve.program import Job

_MOST_LIBRARY_TEMPLATES = 4
_IMPORT_SECONDS = 30
"""With a job's own timeout, this stays within the time that the pool waits for an answer."""


class CancelledError(Exception):
    """The job was cancelled while its template was being made."""


class TemplateCache:
    """The templates of one worker. Each is made by the first job that needs it."""

    def __init__(self, sandbox: Sandbox, script: Script, bytecode: BytecodeCache) -> None:
        self._sandbox, self._script, self._bytecode = sandbox, script, bytecode
        self._brought = BroughtModules(sandbox.confinement.start, sandbox.layout.view, script.own_names)
        self._libraries: dict[tuple[str, ...], TemplateProcess] = {}
        """By the modules that each has imported. The last was used last."""
        self._unsafe: set[tuple[str, ...]] = set()
        self._start: TemplateProcess | None = None
        self._start_key: object = None
        self._may_reuse_start = True

    def get_libraries(self, job: Job) -> tuple[TemplateProcess | None, TemplateProcess | None]:
        """Return the templates, if any, for a job's candidate and for its scorer. The view must hold no candidate.

        A candidate must not choose what a separate scorer imports. That gets only NumPy, to read arrays with.
        """
        candidates = self._get_modules(self._brought.find(job))
        is_shared = job.separation and candidates and candidates.has_numpy and "numpy" not in sys.modules
        return candidates, self._get_modules(("numpy",)) if is_shared else None

    def _get_modules(self, modules: tuple[str, ...]) -> TemplateProcess | None:
        if not modules or modules in self._unsafe:
            return None
        if not (template := self._keep_if_intact(self._libraries.pop(modules, None))):
            if len(self._libraries) == _MOST_LIBRARY_TEMPLATES:
                self._discard(self._libraries.pop(next(iter(self._libraries))))
            try:
                with tempfile.TemporaryFile() as code:
                    work = partial(self._import_modules, modules, code)
                    template = self._make(work, Job(timeout=_IMPORT_SECONDS), code.fileno())
                    self._bytecode.read_libraries(code)
            finally:
                self._sandbox.view.restore()
        if template:
            self._libraries[modules] = template
        else:
            self._unsafe.add(modules)
        return template

    def get_start(self, job: Job, files: Mapping[str, bytes]) -> TemplateProcess | None:
        """Return the template that waits at the script's entry point, if a job may use one.

        `files` are those that have been written into the view for it.
        """
        if job.afresh and self._start:  # The run is ending, and the job needs the memory.
            self._start = self._discard(self._start)
        is_plain = not (job.afresh or job.holdout or job.audit or job.watch or job.inspect or job.sample)
        if not (self._may_reuse_start and is_plain and job.separation and job.separation.reuses_start):
            return None
        separation = replace(job.separation, candidate_files={}, definitions=(), variables=(), replaces_infinity=False)
        common = replace(job, separation=separation, seed=0, cutoffs=(), solution="", is_original=False, imports=())
        key = (replace(common, timeout=0), {path: hashlib.sha256(data).digest() for path, data in files.items()})
        if self._start and key != self._start_key:
            self._start = self._discard(self._start)
        self._start, self._start_key = self._keep_if_intact(self._start), key
        if not self._start:
            self._start = self._make(partial(self._run_start, common), common)
            if not self._start:
                self._may_reuse_start = False
                self._sandbox.view.restore()
                self._sandbox.view.write(files)
        return self._start

    def _make(self, work: Callable[[int, int], NoReturn], job: Job, *descriptors: int) -> TemplateProcess | None:
        """Fork a child whose `work` makes it a template, within the limits of a job. Return `None` if it does not.

        One that writes a file is of no use either, since the file would be gone after the first job.
        """
        before = self._sandbox.view.identify_changes()
        ours, theirs = socket.socketpair()
        with Launcher(self._sandbox) as launcher:
            with theirs:
                kept = (theirs.fileno(), launcher.their_result)
                pid = launcher.fork(partial(work, *kept), [*kept, *descriptors])
            launcher.close(launcher.their_output, launcher.their_result)
            launcher.opened.enter_context(ours)
            output = OutputBuffer(self._sandbox.redact)
            outcome = Monitor(pid, job, launcher, output).wait(lifeline=ours.fileno())
            if outcome.error == CANCELLED:
                raise CancelledError
            if pid not in self._sandbox.descendants.spared:
                return None
            opened, has_numpy = launcher.opened.pop_all(), bool(outcome.metrics["has_numpy"])
            template = TemplateProcess(pid, ours, launcher.supervisors, opened, outcome.seconds, output, has_numpy)
        return template if self._sandbox.view.identify_changes() == before else self._discard(template)

    def _keep_if_intact(self, template: TemplateProcess | None) -> TemplateProcess | None:
        return template if template is None or template.is_intact() else self._discard(template)

    def _discard(self, template: TemplateProcess) -> TemplateProcess | None:
        """End a template, and return `None` to put in its place."""
        descendants = self._sandbox.descendants
        if descendants.spared.get(template.pid) == template.control.fileno():
            del descendants.spared[template.pid]
        descendants.kill()
        template.opened.close()
        return None

    def _import_modules(self, modules: tuple[str, ...], code: IO[bytes], control: int, result: int) -> NoReturn:
        """Import the modules in this child, and serve copies of it if that is safe."""
        descriptors = processes.list_descriptors() - {code.fileno()}
        with code, self._bytecode.record_libraries(code):
            hazard = preload(modules, self._sandbox.layout.is_project_file)
        if hazard or not all(map(sys.modules.get, modules)):
            refuse(result, hazard or "an import fails")
        if processes.list_descriptors() - descriptors:  # Copies would share its position, or what is written to it.
            refuse(result, "a library leaves a file open")
        sys.stdout.flush()
        gc.freeze()
        child.run(self._script, serve_copies(control, result), self._sandbox.redact)

    def _run_start(self, job: Job, control: int, result: int) -> NoReturn:
        """Run the script in this child, and serve copies of it from its entry point if that is safe."""
        layout = self._sandbox.layout
        pause = ReusedStart(layout.view, layout.writable, control, result)
        child.run(self._script, ChildTask(job, result=result), self._sandbox.redact, pause)
