"""The stand-in's sandboxes, and the processes in them."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path

from . import containers


class Output:
    """All that a stream has held, so that a reader can come back at any offset."""

    def __init__(self, stream):
        self._data = bytearray()
        self._changed = asyncio.Event()
        self._ended = False
        self._reading = asyncio.create_task(self._read(stream))

    async def _read(self, stream):
        while not self._ended:
            chunk = await stream.read(1 << 15)
            self._data += chunk
            self._ended = self._ended or not chunk
            self._changed.set()

    def interrupt(self):
        self._ended = True
        self._changed.set()

    async def chunks(self, offset):
        while offset < len(self._data) or not self._ended:
            if chunk := bytes(self._data[offset : offset + (1 << 15)]):
                offset += len(chunk)
                yield chunk
            else:
                self._changed.clear()
                await self._changed.wait()


class Process:
    def __init__(self, process):
        self.process = process
        self.outputs = (Output(process.stdout), Output(process.stderr))
        self._written = 0

    async def write(self, data, offset=None):
        """A repeated write is taken once."""
        new = data if offset is None else data[self._written - offset :]
        self._written += len(new)
        self.process.stdin.write(new)
        await self.process.stdin.drain()


class Sandbox:
    """It lasts as long as its first process."""

    def __init__(self, definition, env):
        self.definition = definition
        self.env = env
        self.ended = None
        """How: the end of the name of one of Modal's statuses."""
        self.dropped = False
        """Whether its streams fail, while it goes on running."""
        self.executions = {}

    async def start(self, image, folder, *, network):
        command = [*image.entrypoint, *self.definition.entrypoint_args]
        arguments = containers.command(image.layers, folder, command, network=network)
        process = await self._spawn(arguments)
        assert await process.stdout.readline() == containers.STARTED, await process.stderr.read()
        self._first = containers.first_process(process.pid)
        self.root = Path(f"/proc/{self._first}/root")
        while self.root.samefile("/"):  # An execution must not join before `chroot`.
            await asyncio.sleep(0.002)
        self.entry = Process(process)
        self.finished = asyncio.create_task(self._finish())

    async def execute(self, name, arguments):
        self.executions[name] = Process(await self._spawn(containers.joining(self._first, arguments)))

    def end(self, how):
        if not self.ended:
            self.ended = how
            with suppress(ProcessLookupError):
                os.kill(self._first, signal.SIGKILL)

    def drop(self):
        self.dropped = True
        for execution in self.executions.values():
            for output in execution.outputs:
                output.interrupt()

    async def _spawn(self, arguments):
        env = containers.ENV | self.env
        return await asyncio.create_subprocess_exec(
            *arguments, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
        )

    async def _finish(self):
        code = await self.entry.process.wait()
        self.ended = self.ended or ("FAILURE" if code else "SUCCESS")
        for each in (self.entry, *self.executions.values()):
            await each.process.wait()
            each.process.stdin.close()
