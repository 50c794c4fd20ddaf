"""The Ray actor that holds one worker on a node.

Ray sends the class by value, and the node may not have Evolve. So the class imports Evolve only after it has
unpacked it.
"""

import asyncio
import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray


class EvolveWorker:
    """A Ray actor that unpacks Evolve from the zip file `library`, and runs jobs in the local sandbox."""

    def __init__(self, library: bytes, import_folders: Sequence[str], env: Mapping[str, str]) -> None:
        os.environ.update(env)
        folder = Path(tempfile.mkdtemp(prefix="evolve-"))
        zipfile.ZipFile(io.BytesIO(library)).extractall(folder)
        sys.path[:0] = [str(folder / name) for name in import_folders]
        from evolve.executor.scratch import SharedScratch

        SharedScratch.adopt(folder)
        self._notices: asyncio.Queue[str] = asyncio.Queue()

    async def get_node_id(self) -> str:
        """Return the id of the node that this actor runs on."""
        return str(ray.get_runtime_context().get_node_id())

    async def start(self, text: str, parts: Sequence[Any], place: str | None, rank: int) -> tuple[str, str | None]:
        """Start a worker over the project at `place`, or over a new copy. Return a message, and the copy's place."""
        from evolve.errors import EvolveError
        from evolve.executor.remote.guest import GuestExecutor
        from evolve.executor.remote.protocol import RelayMessage, RemoteRun
        from evolve.executor.scratch import SharedScratch

        remote_run = RemoteRun.decode(text, self._notices.put_nowait)
        gpus = tuple(ray.get_runtime_context().get_accelerator_ids()["GPU"]) if remote_run.settings.gpus else ()
        remote_run = replace(remote_run, settings=replace(remote_run.settings, workers=1, gpus=gpus))
        scratch = None
        with suppress(OSError):  # The copy went with the last actor that used it.
            scratch = SharedScratch(Path(place)) if place else None
        scratch = scratch or SharedScratch.adopt(Path(tempfile.mkdtemp(prefix="evolve-")))
        self._executor = GuestExecutor(remote_run, (ray.get(part) for part in parts), scratch, rank)
        try:
            await self._executor.__aenter__()
        except EvolveError as error:
            return RelayMessage.from_error(error).encode().decode(), None
        await self._executor.settled.wait()
        return RelayMessage("ready").encode().decode(), str(scratch.path) if self._executor.prepared else None

    async def run(self, line: bytes) -> bytes:
        """Run the job in an encoded message, and return the encoded answer."""
        from evolve.executor.remote import protocol

        return (await protocol.answer_request(self._executor, protocol.RelayMessage.decode(line))).encode()

    async def wait_for_notice(self) -> str:
        """Return the next line to show the user."""
        return await self._notices.get()

    async def stop(self) -> None:
        """End the worker."""
        await self._executor.__aexit__()
