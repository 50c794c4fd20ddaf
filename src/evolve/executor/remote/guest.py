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
from evolve.executor.environment import worker_cores
from evolve.executor.local import LocalExecutor, SandboxDescription
from evolve.executor.pool import WorkerConnection
from evolve.executor.remote.archive import unpack_project
from evolve.executor.remote.protocol import RemoteRun
from evolve.executor.scratch import Scratch, SharedScratch
from evolve.executor.worker.protocol import Level, Start


class Guest(LocalExecutor):
    """Guests that hold the same `scratch` share one copy of the project, and what `setup` made of it.

    The first must have `settled` before the next is entered. `rank` counts the workers of those other guests.
    """

    def __init__(self, order: RemoteRun, parts: Iterable[bytes], scratch: SharedScratch, rank: int = 0) -> None:
        self._parts, self._shared, self._rank = parts, scratch, rank
        self._large = order.project.snapshot.linked
        self.settled = asyncio.Event()
        # The root stays the user's: on their own machine, editable installs lead there.
        snapshot = replace(order.project.snapshot, folder=scratch.path / "project", linked=())
        library = os.path.dirname(evolve.__path__[0])  # For the Pythons that evaluated code starts.
        command = replace(order.project.command, import_paths=(*order.project.command.import_paths, library))
        self.project, self.settings = replace(order.project, snapshot=snapshot, command=command), order.settings

    @property
    def prepared(self) -> bool:
        return self._record.exists()

    @property
    def _record(self) -> Path:
        return self._shared.path / "prepared.json"

    async def prepare(self) -> None:
        try:
            if not self.prepared:
                await self._prepare_once()
                self._record.write_text(json.dumps(self._inherited))
            self._inherited = json.loads(self._record.read_text())
        finally:
            self.settled.set()

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        connection, start = await super().connect(slot)
        return connection, replace(start, cores=worker_cores(self.settings, self._rank + slot))

    async def _prepare_once(self) -> None:
        await asyncio.to_thread(unpack_project, self._parts, self.project.snapshot.folder)
        await super().prepare()
        self._keep_large_files()

    def _start_in(self, name: str, env: Mapping[str, str]) -> Start:
        return super()._start_in(f"{os.getpid()}-{name}", env)

    def _level_for(self, sandbox: SandboxDescription) -> Level:
        if sandbox.level == "none":
            remedy = "It needs user namespaces, or Linux 5.13 or later with Landlock."
            raise SandboxError("\n".join([f"No sandbox works on {platform.node()}.", *sandbox.details, remedy]))
        return sandbox.level

    def _make_scratch(self) -> Scratch:
        return self._shared

    def _packages_base(self) -> Path:
        return self.project.snapshot.folder

    def _keep_large_files(self) -> None:
        """`setup` leaves a view, whose links to large files led somewhere only inside its own sandbox."""
        for path in self._large:
            left = Path(self._inherited["project"], path)
            if left.is_symlink() and left.parent.resolve() == left.parent:
                left.unlink()
                os.link(self.project.snapshot.folder / path, left)
