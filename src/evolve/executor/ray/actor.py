"""One worker on a node. The class travels by value, so it imports Evolve only once it has unpacked it."""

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
    def __init__(self, library: bytes, import_folders: Sequence[str], env: Mapping[str, str]) -> None:
        os.environ.update(env)
        folder = Path(tempfile.mkdtemp(prefix="evolve-"))
        zipfile.ZipFile(io.BytesIO(library)).extractall(folder)
        sys.path[:0] = [str(folder / name) for name in import_folders]
        from evolve.executor.scratch import SharedScratch

        SharedScratch.adopt(folder)
        self._notices: asyncio.Queue[str] = asyncio.Queue()

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def start(self, text: str, parts: Sequence[Any], place: str | None, rank: int) -> tuple[str, str | None]:
        """Start a worker over the project at `place`, or over a new copy. Return a message, and the copy's place."""
        from evolve.errors import EvolveError
        from evolve.executor.remote.guest import Guest
        from evolve.executor.remote.protocol import RelayMessage, RemoteRun
        from evolve.executor.scratch import SharedScratch

        order = RemoteRun.decode(text, self._notices.put_nowait)
        gpus = tuple(ray.get_runtime_context().get_accelerator_ids()["GPU"]) if order.settings.gpus else ()
        order = replace(order, settings=replace(order.settings, workers=1, gpus=gpus))
        scratch = None
        with suppress(OSError):  # The copy went with the last actor that used it.
            scratch = SharedScratch(Path(place)) if place else None
        scratch = scratch or SharedScratch.adopt(Path(tempfile.mkdtemp(prefix="evolve-")))
        self._guest = Guest(order, (ray.get(part) for part in parts), scratch, rank)
        try:
            await self._guest.__aenter__()
        except EvolveError as error:
            return RelayMessage.of_error(error).encode().decode(), None
        await self._guest.settled.wait()
        return RelayMessage("ready").encode().decode(), str(scratch.path) if self._guest.prepared else None

    async def run(self, line: bytes) -> bytes:
        from evolve.executor.remote import protocol

        return (await protocol.answer(self._guest, protocol.RelayMessage.decode(line))).encode()

    async def notice(self) -> str:
        return await self._notices.get()

    async def stop(self) -> None:
        await self._guest.__aexit__()
