"""Runs each request in new processes: forks of the worker or of a template, or else fresh Pythons."""

import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from evolve.executor.worker import MAIN, child
from evolve.executor.worker.bytecode import BytecodeCache
from evolve.executor.worker.child import ChildTask
from evolve.executor.worker.launcher import Launcher, Sandbox
from evolve.executor.worker.monitor import CANCELLED, Monitor
from evolve.executor.worker.protocol import Shell
from evolve.executor.worker.script import Script
from evolve.executor.worker.separation import setup
from evolve.executor.worker.separation.file_access import Folders
from evolve.executor.worker.template_cache import CancelledError, TemplateCache
from evolve.executor.worker.templates import TemplateProcess
from evolve.executor.worker.text import OutputBuffer
from evolve.program import Evaluation, Job


class JobRunner:
    """Runs a worker's requests. Unless it `forks`, each of a job's processes is a fresh Python."""

    def __init__(self, sandbox: Sandbox, script: Script, *, forks: bool, has_templates: bool) -> None:
        self._sandbox, self._script, self._forks = sandbox, script, forks
        self._start = sandbox.confinement.start
        self._folders = Folders(sandbox.layout.view)
        self._rules = setup.CandidateRules(self._start, sandbox.layout)
        self._bytecode = BytecodeCache(sandbox.layout.view)
        self._bytecode.install()
        self._templates = TemplateCache(sandbox, script, self._bytecode) if forks and has_templates else None

    def evaluate(self, job: Job) -> Evaluation:
        """Write a candidate's files into the view, and score it."""
        try:
            libraries, for_scorer = self._templates.get_libraries(job) if self._templates else (None, None)
            files = {**job.files, **job.separation.scorer_files} if job.separation else job.files
            try:
                self._sandbox.view.write(files)
            except (ValueError, NotADirectoryError, FileExistsError) as error:
                return Evaluation(error=self._sandbox.redact(str(error)))
            if job.separation:
                if isinstance(job.files, dict):
                    job.files.clear()  # The candidate's process is a fork, and must not hold them.
                job = replace(job, separation=replace(job.separation, granted=self._start.read_paths))
            start = self._templates.get_start(job, files) if self._templates else None
        except CancelledError:
            return Evaluation(error=CANCELLED)
        del files
        with Launcher(self._sandbox) as launcher:
            if job.separation:
                pid = self._start_separated(launcher, job, libraries, start or for_scorer)
            else:
                pid = self._launch(launcher, ChildTask(job, result=launcher.their_result), libraries)
                launcher.close(launcher.their_output)
            launcher.close(launcher.their_result)
            output = OutputBuffer(self._sandbox.redact, needs_mark=bool(job.hidden_names) and not job.is_original)
            spent = 0.0
            if start and start.is_usable:
                output.go_on_from(start.output)
                spent = start.seconds
            return Monitor(pid, job, launcher, output).wait(spent=spent)

    def clean_up(self) -> None:
        """Undo what the last job did. This comes after its answer has been sent."""
        self._sandbox.view.restore()
        self._bytecode.compile_missed_files()

    def execute(self, shell: Shell) -> Evaluation:
        """Run a command. What it writes stays."""
        with Launcher(self._sandbox) as launcher:
            pid = launcher.fork(partial(self._execute_command, shell), [launcher.their_result])
            launcher.close(launcher.their_output, launcher.their_result)
            return Monitor(pid, shell, launcher, OutputBuffer(self._sandbox.redact)).wait()

    def _start_separated(
        self, launcher: Launcher, job: Job, libraries: TemplateProcess | None, for_scorer: TemplateProcess | None
    ) -> int:
        """Start the scorer's process and the candidate's, and return the id of the scorer's."""
        assert job.separation
        setup.make_folders(job, self._folders)
        rules = self._rules.update(job.separation, self._folders)

        def start_candidate(stream: socket.socket) -> None:
            task = ChildTask(job, stream=stream.fileno(), rules=rules)
            launcher.add_candidate(self._launch(launcher, task, libraries), stream)

        def accept(listener: socket.socket) -> None:
            with suppress(OSError):  # The process that asked finds its connection closed.
                start_candidate(listener.accept()[0])

        if listener := setup.listen(self._folders):
            launcher.handlers[listener.fileno()] = partial(accept, launcher.opened.enter_context(listener))
        ours, theirs = socket.socketpair()
        with ours:
            scoring = ChildTask(job, result=launcher.their_result, stream=ours.fileno())
            pid = self._launch(launcher, scoring, for_scorer)
            start_candidate(theirs)
        return pid

    def _launch(self, launcher: Launcher, task: ChildTask, template: TemplateProcess | None) -> int:
        """Start a process for a task, as a copy of the template if there is one that works, and return its id."""
        if template and (pid := template.fork(task, launcher.their_output)):
            for supervisor in template.supervisors:
                launcher.supervise(supervisor)
            return pid
        return launcher.fork(partial(self._do_task, task), task.descriptors.values())

    def _do_task(self, task: ChildTask) -> NoReturn:
        """Do a task in this child, or in a new interpreter if forking is unsafe."""
        if self._forks:
            child.run(self._script, task, self._sandbox.redact)
        job_file = child.write_job_file(self._start, task.job)
        arguments = [sys.executable, MAIN, "child", self._sandbox.layout.view, str(job_file)]
        for name, descriptor in task.descriptors.items():
            os.set_inheritable(descriptor, True)
            arguments.append(f"{name}={descriptor}")
        command = self._sandbox.confinement.wrap_command(arguments)
        os.execv(command[0], command)

    def _execute_command(self, shell: Shell) -> NoReturn:
        """Replace this child with the command."""
        os.chdir(self._sandbox.layout.view)
        for stream, (path, flags) in enumerate([(shell.stdin, os.O_RDONLY), (shell.stdout, os.O_WRONLY | os.O_CREAT)]):
            if path:
                os.dup2(os.open(path, flags, 0o600), stream)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        command = self._sandbox.confinement.wrap_command(shell.arguments)
        os.execvpe(command[0], command, {**os.environ, **shell.env})
