"""The local executor, on a machine that was sent the project."""

import asyncio
import json
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import evolve
from evolve.errors import SandboxError
from evolve.executor.environment import choose_cores
from evolve.executor.local import LocalExecutor, SandboxDescription
from evolve.executor.pool import WorkerConnection
from evolve.executor.remote.archive import unpack_project
from evolve.executor.remote.protocol import RemoteRun
from evolve.executor.scratch import Scratch, SharedScratch
from evolve.executor.worker.protocol import Level, Start
from evolve.source.project_copy import ProjectCopy


class GuestExecutor(LocalExecutor):
    """The local executor on a remote machine, which first unpacks the project that it was sent.

    Executors with the same `scratch` share one copy of the project, and the results of `setup`. The first must have
    set `settled` before the next is entered. `rank` is the number of workers that the others have.
    """

    def __init__(self, remote_run: RemoteRun, parts: Iterable[bytes], scratch: SharedScratch, rank: int = 0) -> None:
        self._parts, self._shared, self._rank = parts, scratch, rank
        self._large = remote_run.project.snapshot.linked
        self.settled = asyncio.Event()
        # The root stays the user's: on their own machine, editable installs lead there.
        copy = ProjectCopy(remote_run.project.snapshot.root, scratch.path / "project")
        snapshot = replace(remote_run.project.snapshot, copy=copy, linked=())
        library = os.path.dirname(evolve.__path__[0])  # For the Pythons that evaluated code starts.
        command = replace(remote_run.project.command, import_paths=(*remote_run.project.command.import_paths, library))
        self.project, self.settings = (
            replace(remote_run.project, snapshot=snapshot, command=command),
            remote_run.settings,
        )

    @property
    def prepared(self) -> bool:
        """Whether the project has been unpacked and set up in the shared folder."""
        return self._record.exists()

    @property
    def _record(self) -> Path:
        return self._shared.path / "prepared.json"

    async def prepare(self) -> None:
        """Unpack and set up the project, unless another executor on this machine has done so."""
        try:
            if not self.prepared:
                await self._prepare_once()
                self._record.write_text(json.dumps(self._inherited))
            self._inherited = json.loads(self._record.read_text())
        finally:
            self.settled.set()

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a worker on cores that the other executors on this machine do not use."""
        connection, start = await super().connect(slot)
        return connection, replace(start, cores=choose_cores(self.settings, self._rank + slot))

    async def _prepare_once(self) -> None:
        await asyncio.to_thread(unpack_project, self._parts, self.project.snapshot.folder)
        await super().prepare()
        self._keep_large_files()

    def _build_start(self, name: str, env: Mapping[str, str]) -> Start:
        return super()._build_start(f"{os.getpid()}-{name}", env)

    def _choose_level(self, sandbox: SandboxDescription) -> Level:
        if sandbox.level == "none":
            remedy = "It needs user namespaces, or Linux 5.13 or later with Landlock."
            raise SandboxError("\n".join([f"No sandbox works on {platform.node()}.", *sandbox.details, remedy]))
        return sandbox.level

    def _make_scratch(self) -> Scratch:
        return self._shared

    def _get_packages_folder(self) -> Path:
        return self.project.snapshot.folder

    def _keep_large_files(self) -> None:
        """Replace the links to large files that `setup` left with hard links.

        Those links were valid only inside the sandbox of `setup`.
        """
        for path in self._large:
            left = Path(self._inherited["project"], path)
            if left.is_symlink() and left.parent.resolve() == left.parent:
                left.unlink()
                os.link(self.project.snapshot.folder / path, left)
