"""Runs workers as processes of this machine."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from evolve.errors import ExecutionError, SandboxError
from evolve.executor.base import SandboxSettings
from evolve.executor.denials import explain_denial
from evolve.executor.environment import (
    build_install_command,
    build_installer_environment,
    build_worker_environment,
    choose_cores,
    get_certificate_paths,
)
from evolve.executor.hidden import find_hidden
from evolve.executor.pool import WorkerClient, WorkerConnection, WorkerPool
from evolve.executor.scratch import Scratch
from evolve.executor.worker import MAIN
from evolve.executor.worker.protocol import Level, ResourceLimits, Shell, Start
from evolve.masking import Mask
from evolve.program import Evaluation, Job

_Self = TypeVar("_Self", bound="ProcessExecutor")
_UNLIMITED_MB = 1 << 30
_EXIT_SECONDS = 30
_LOG_BYTES = 2000


class ProcessExecutor(WorkerPool):
    """An executor whose workers are processes of this machine, confined at the sandbox level `level`."""

    level: Level = "none"
    limits = ResourceLimits()

    async def __aenter__(self: _Self) -> _Self:
        if os.name != "posix":
            raise SandboxError("Evolve's worker needs Linux or macOS. On Windows, run Evolve inside WSL.")
        self._hidden = await asyncio.to_thread(self._find_hidden)
        self._scratch = self._make_scratch()
        self._inherited: dict[str, Any] = {"project": str((await asyncio.to_thread(self._prepare_copy)).resolve())}
        return await super().__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        try:
            await super().__aexit__(*exception)
        finally:
            await asyncio.to_thread(self._scratch.remove)

    async def run(self, job: Job) -> Evaluation:
        """Score a job, and add advice to its error if the sandbox seems to be the cause."""
        evaluation = await super().run(job)
        if evaluation.error is None or self.level == "none":
            return evaluation
        return replace(evaluation, error=evaluation.error + self._format_advice(evaluation, self.settings))

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a worker process, and return its connection and its first message."""
        env = build_worker_environment(self.settings, slot, self.size)
        return self._start_process(env), replace(
            self._build_start(str(slot), env), cores=choose_cores(self.settings, slot)
        )

    async def prepare(self) -> None:
        """Install `extra_packages` and run `setup`."""
        if self.settings.extra_packages:
            await self._install_packages()
        if self.settings.setup:
            await self._run_setup()

    def _find_hidden(self) -> tuple[str, ...]:
        if self.level == "none":
            return ()
        return find_hidden(str(self.project.snapshot.root), self.settings.read_paths, self.project.command.import_paths)

    def _prepare_copy(self) -> Path:
        """Return the folder that workers copy the project from."""
        return self.project.snapshot.folder

    def _make_scratch(self) -> Scratch:
        return Scratch()

    def _get_packages_folder(self) -> Path:
        """Return the folder that paths in `extra_packages` are relative to."""
        return self.settings.packages_folder or self.project.snapshot.root

    async def _install_packages(self) -> None:
        target, root = self._scratch.path / "packages", self.project.snapshot.root
        command = build_install_command(self.settings.extra_packages, self._get_packages_folder(), target)
        start = Start(root=str(root), folder=str(self._scratch.path / "install"))
        step = f"Installing `extra_packages` ({', '.join(self.settings.extra_packages)})"
        env = build_worker_environment(self.settings, 0, 1)
        await self._run_steps(env, start, [(step, Shell(arguments=command, env=build_installer_environment()))])
        self._inherited["packages"] = str(target)

    async def _run_setup(self) -> None:
        env = build_worker_environment(replace(self.settings, network=True, cpus=None), 0, 1)
        start = replace(self._build_start("setup", env), network=True, libraries=())
        steps = [
            (f"Running `setup` ({line})", Shell(arguments=("/bin/sh", "-c", line))) for line in self.settings.setup
        ]
        await self._run_steps(env, start, steps)
        self._inherited |= {"project": self._get_view_folder(start), "home": start.home_folder}

    def _get_view_folder(self, start: Start) -> str:
        """Return the folder that holds the worker's copy of the project."""
        return start.view_folder

    async def _run_steps(self, env: Mapping[str, str], start: Start, steps: Sequence[tuple[str, Shell]]) -> None:
        """Run commands in a temporary worker with no memory or disk limit. Raise `ExecutionError` if one fails."""
        client = WorkerClient(self._start_process(env))
        try:
            await client.start(replace(start, memory_mb=_UNLIMITED_MB, limits=ResourceLimits(disk_mb=_UNLIMITED_MB)))
            for step, shell in steps:
                self.settings.notify(step)
                done = await client.run(shell)
                if done.error is not None:
                    remedy = (
                        self._format_advice(done, replace(self.settings, network=True)) if start.level != "none" else ""
                    )
                    raise ExecutionError(f"{step} failed. {done.error}\n{done.output}{remedy}".strip())
        finally:
            await client.close()

    def _format_advice(self, evaluation: Evaluation, settings: SandboxSettings) -> str:
        """Return a line of advice to append to an error, or an empty string."""
        remedy = explain_denial(evaluation, self.project, settings)
        return f"\n{remedy}" if remedy else ""

    def _start_process(self, env: Mapping[str, str]) -> WorkerConnection:
        return ProcessConnection(env, self._scratch, Mask(self.settings.env.values()))

    def _build_start(self, name: str, env: Mapping[str, str]) -> Start:
        """Return the first message for a worker whose scratch folder is called `name`."""
        return self.build_first_message(
            level=self.level,
            limits=self.limits,
            folder=str(self._scratch.path / name),
            linked=self.project.snapshot.linked,
            read_paths=(*map(os.path.abspath, self.settings.read_paths), *get_certificate_paths(env)),
            hidden=self._hidden,
            gpu=bool(self.settings.gpus),
            **self._inherited,
        )


class ProcessConnection(WorkerConnection):
    """A connection to a new Python process that is started with `arguments`.

    The process has its own session, so Ctrl-C in the terminal does not reach it.
    """

    def __init__(
        self, env: Mapping[str, str], scratch: Scratch, mask: Mask, arguments: Sequence[str] = (MAIN,)
    ) -> None:
        self._mask = mask
        self._log = tempfile.TemporaryFile(dir=scratch.path)  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._sending = asyncio.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._log,
                pass_fds=[scratch.hold],
                cwd="/",
                env=env,
                start_new_session=True,
            )

    async def send(self, data: bytes) -> None:
        """Write to the process's standard input."""
        async with self._sending:
            await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def receive(self) -> bytes:
        """Read the next bytes of the process's standard output."""
        return await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)

    async def close(self) -> str:
        """End the process, and return the end of its standard error with secrets masked."""
        with self._socket, self._log:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            await asyncio.to_thread(self._wait)
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 16 * _LOG_BYTES))
            return self._mask(self._log.read().decode(errors="replace"))[-_LOG_BYTES:]

    def _wait(self) -> None:
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
