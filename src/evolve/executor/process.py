"""Workers as processes of this machine.

This works on text and outside the sandbox: the denied call may have been a subprocess's, and from inside,
a hidden file looks like one that does not exist.
"""

import asyncio
import os
import re
import shutil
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
from evolve.executor.environment import (
    certificate_paths,
    install_command,
    installer_environment,
    worker_cores,
    worker_environment,
)
from evolve.executor.hidden import find_hidden
from evolve.executor.pool import WorkerClient, WorkerConnection, WorkerPool
from evolve.executor.scratch import Scratch
from evolve.executor.worker import MAIN
from evolve.executor.worker.protocol import Level, ResourceLimits, Shell, Start
from evolve.masking import Mask
from evolve.program import Evaluation, Job
from evolve.source.project import Project

HIDDEN_GPUS = "The sandbox hides GPUs. List the ones to use in `gpus`."

_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|nodename nor servname|Could not resolve host"
    r"|Connection refused|Address family not supported|gaierror|urlopen error|ConnectError|NewConnectionError"
    r"|(?:\.connect|socket)\(.*\n(?:.*\n)?PermissionError"
)
_GPU = re.compile(r"no CUDA(?:-capable)? (?:GPUs|device)|no NVIDIA driver|CUDA_ERROR_NO_DEVICE|No HIP GPUs", re.I)
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]{2,}\b")
_VARIABLE_TROUBLE = re.compile(r"^KeyError|environment variable|is not set", re.I)
_PATH_TROUBLE = re.compile(r"No such file|not found|does not exist|Permission denied|Read-only file|not permitted")
_PATH = re.compile(r"'([^']+)'|\"([^\"]+)\"|(?:^|: )([^:'\"]+?)(?=: [A-Z]|:? not found)")
_WRITE = re.compile(r"Read-only file|open\(.*['\"][wax]b?\+?['\"]|\.write|\.save|\.to_|mkdir|makedirs")
_LINES_READ = 12


def explain_denial(evaluation: Evaluation, project: Project, settings: SandboxSettings) -> str | None:
    """One sentence on the remedy, if this failure looks like the sandbox's doing."""
    error = evaluation.error or ""
    lines = error.splitlines()[-_LINES_READ:]
    if "CalledProcessError" in error or "exited" in error:
        lines = evaluation.output.splitlines()[-_LINES_READ:] + lines
    text = "\n".join(lines)
    if not settings.network and _NETWORK.search(text):
        return "The sandbox denies the network. Set `network` to true to allow it."
    if not settings.gpus and _GPU.search(text):
        return HIDDEN_GPUS
    for line in reversed(lines):
        for name in _VARIABLE.findall(line) if _VARIABLE_TROUBLE.search(line) else ():
            if name not in settings.env and (name in os.environ or "environ" in text):
                return f"The sandbox hides environment variables. Add {name} to `pass_env` to pass it in."
        for found in _PATH.finditer(line) if _PATH_TROUBLE.search(line) else ():
            if remedy := _for_path(found[found.lastindex or 0], bool(_WRITE.search(text)), project):
                return remedy
    return None


def _for_path(named: str, writing: bool, project: Project) -> str | None:
    snapshot = project.snapshot
    program = shutil.which(named) if os.sep not in named else None
    if program and not program.startswith(("/usr/", "/bin/", "/sbin/", sys.prefix)):
        return f"The sandbox hides {program}. Add it, and the folders that it needs, to `read_paths`."
    # An error shows paths under the project relative to its top, and others as the script gave them.
    for base in (snapshot.root / project.command.cwd, snapshot.root):
        path = Path(os.path.normpath(base / named))
        relative = path.relative_to(snapshot.root).as_posix() if path.is_relative_to(snapshot.root) else None
        if writing and relative in snapshot.linked:
            return f"{relative} is large, so the sandbox has it read-only. Write to another file."
        if writing and (relative is None or os.path.isabs(named)):
            return "The sandbox allows writing only to the project, by a relative path, and to the folder in TMPDIR."
        if not os.path.exists(path):
            continue
        if relative is None or not Path(os.path.realpath(path)).is_relative_to(snapshot.root):
            return f"The sandbox hides files outside the project. Add {os.path.realpath(path)} to `read_paths`."
        if not os.path.exists(snapshot.folder / relative):
            real = path.resolve().relative_to(snapshot.root).as_posix()
            return (
                f"{real} is left out of the sandbox, as a secret or by `exclude`. "
                "Add it to `read_paths`, or pass variables with `pass_env`."
            )
        if os.path.isabs(named):
            return f"The sandbox has a copy of the project. Use a relative path for {relative}, or `read_paths`."
    return None


_Self = TypeVar("_Self", bound="ProcessExecutor")
_UNLIMITED_MB = 1 << 30
_EXIT_SECONDS = 30
_LOG_BYTES = 2000


class ProcessConnection(WorkerConnection):
    """Python with `arguments`, in a session of its own, out of reach of the terminal's Ctrl-C."""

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
        async with self._sending:
            await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def receive(self) -> bytes:
        return await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)

    async def close(self) -> str:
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


class ProcessExecutor(WorkerPool):
    """Runs workers here, confined to `level`."""

    level: Level = "none"
    limits = ResourceLimits()

    async def __aenter__(self: _Self) -> _Self:
        if os.name != "posix":
            raise SandboxError("Evolve's worker needs Linux or macOS. On Windows, run Evolve inside WSL.")
        self._hidden = await asyncio.to_thread(self._find_hidden)
        self._scratch = self._make_scratch()
        self._inherited: dict[str, Any] = {"project": str(self.project.snapshot.folder.resolve())}
        return await super().__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        try:
            await super().__aexit__(*exception)
        finally:
            await asyncio.to_thread(self._scratch.remove)

    async def run(self, job: Job) -> Evaluation:
        evaluation = await super().run(job)
        if evaluation.error is None or self.level == "none":
            return evaluation
        return replace(evaluation, error=evaluation.error + self._remedy(evaluation, self.settings))

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        env = worker_environment(self.settings, slot, self.size)
        return self._request(env), replace(self._start_in(str(slot), env), cores=worker_cores(self.settings, slot))

    async def prepare(self) -> None:
        if self.settings.extra_packages:
            await self._install_packages()
        if self.settings.setup:
            await self._run_setup()

    def _find_hidden(self) -> tuple[str, ...]:
        if self.level == "none":
            return ()
        return find_hidden(str(self.project.snapshot.root), self.settings.read_paths, self.project.command.import_paths)

    def _make_scratch(self) -> Scratch:
        return Scratch()

    def _packages_base(self) -> Path:
        """What a path in `extra_packages` is relative to."""
        return self.settings._packages_folder or self.project.snapshot.root

    async def _install_packages(self) -> None:
        target, root = self._scratch.path / "packages", self.project.snapshot.root
        command = install_command(self.settings.extra_packages, self._packages_base(), target)
        start = Start(root=str(root), folder=str(self._scratch.path / "install"))
        step = f"Installing `extra_packages` ({', '.join(self.settings.extra_packages)})"
        env = worker_environment(self.settings, 0, 1)
        await self._run_steps(env, start, [(step, Shell(arguments=command, env=installer_environment()))])
        self._inherited["packages"] = str(target)

    async def _run_setup(self) -> None:
        env = worker_environment(replace(self.settings, network=True, cpus=None), 0, 1)
        start = replace(self._start_in("setup", env), network=True, libraries=())
        steps = [
            (f"Running `setup` ({line})", Shell(arguments=("/bin/sh", "-c", line))) for line in self.settings.setup
        ]
        await self._run_steps(env, start, steps)
        self._inherited |= {"project": self._view_of(start), "home": start.home_folder}

    def _view_of(self, start: Start) -> str:
        return start.view_folder

    async def _run_steps(self, env: Mapping[str, str], start: Start, steps: Sequence[tuple[str, Shell]]) -> None:
        client = WorkerClient(self._request(env))
        try:
            await client.start(replace(start, memory_mb=_UNLIMITED_MB, limits=ResourceLimits(disk_mb=_UNLIMITED_MB)))
            for step, shell in steps:
                self.settings.notify(step)
                done = await client.run(shell)
                if done.error is not None:
                    remedy = self._remedy(done, replace(self.settings, network=True)) if start.level != "none" else ""
                    raise ExecutionError(f"{step} failed. {done.error}\n{done.output}{remedy}".strip())
        finally:
            await client.close()

    def _remedy(self, evaluation: Evaluation, settings: SandboxSettings) -> str:
        remedy = explain_denial(evaluation, self.project, settings)
        return f"\n{remedy}" if remedy else ""

    def _request(self, env: Mapping[str, str]) -> WorkerConnection:
        return ProcessConnection(env, self._scratch, Mask(self.settings.env.values()))

    def _start_in(self, name: str, env: Mapping[str, str]) -> Start:
        return self.first_message(
            level=self.level,
            limits=self.limits,
            folder=str(self._scratch.path / name),
            linked=self.project.snapshot.linked,
            read_paths=(*map(os.path.abspath, self.settings.read_paths), *certificate_paths(env)),
            hidden=self._hidden,
            gpu=bool(self.settings.gpus),
            **self._inherited,
        )
