"""An executor whose back end's client lives in a process of its own, the driver.

Ray and SWE-ReX both print, block the event loop and keep global state, and Ray ends its process when its cluster is
lost. A driver also outlives a killed coordinator for long enough to clear up.
"""

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from evolve.errors import EvolveError, SandboxError
from evolve.executor.base import Executor
from evolve.executor.pool import WorkerConnection, reject_if_too_large
from evolve.executor.process import ProcessConnection
from evolve.executor.remote.protocol import RelayMessage, RemoteRun
from evolve.executor.scratch import Scratch
from evolve.executor.worker import protocol
from evolve.masking import Mask
from evolve.program import Evaluation, Job

_Self = TypeVar("_Self", bound="RemoteExecutor")


class RemoteExecutor(Executor):
    """An executor that passes jobs to a driver process.

    Entering it waits until the back end is reached. A driver that has ended is replaced at the next job.
    """

    name: str
    """The name of the back end, for messages."""
    driver: str
    """The module that the driver process runs."""
    options: Mapping[str, Any]
    secrets: tuple[str, ...] = ()
    start_seconds: float
    remedy: str
    """What to check when the back end cannot be reached."""
    _client: "_DriverClient | None" = None

    @abstractmethod
    def build_driver_environment(self) -> Mapping[str, str]:
        """Return the environment variables of the driver process."""

    async def __aenter__(self: _Self) -> _Self:
        self._mask = Mask([*self.secrets, *self.settings.env.values()])
        try:
            await self._connect()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.close()

    async def run(self, job: Job) -> Evaluation:
        """Score a job through the driver."""
        if self._client is None:
            raise RuntimeError("An executor runs jobs only inside `async with`.")
        return reject_if_too_large(job) or await (await self._connect()).run(job)

    async def _connect(self) -> "_DriverClient":
        """Return a driver that is ready, starting one if needed."""
        if self._client is None or self._client.ended:
            self._client = self._start_driver()
        client = self._client
        try:
            await asyncio.wait_for(client.wait_until_ready(), self.start_seconds)
        except asyncio.TimeoutError:
            log = await client.close()
            late = f"{self.name} was not ready within {self.start_seconds:g} s. {self.remedy}\n{log}"
            raise SandboxError(late.strip()) from None
        return client

    def _start_driver(self) -> "_DriverClient":
        scratch = Scratch()
        arguments = ("-m", self.driver, str(scratch.path))
        connection = ProcessConnection(self.build_driver_environment(), scratch, self._mask, arguments)
        remote_run = RemoteRun(self.project, self.settings, self.options)
        return _DriverClient(self.name, connection, scratch, remote_run, self._mask)


class _DriverClient:
    """The client of one driver process. It matches answers to jobs by their numbers."""

    def __init__(
        self,
        name: str,
        connection: WorkerConnection,
        scratch: Scratch,
        remote_run: RemoteRun,
        mask: Callable[[str], str],
    ) -> None:
        self._name, self._connection, self._scratch, self._mask = name, connection, scratch, mask
        self._numbers = itertools.count(1)
        self._ready: asyncio.Future[RelayMessage] = asyncio.get_running_loop().create_future()
        self._waiting = {0: self._ready}
        self._outgoing: asyncio.Queue[RelayMessage] = asyncio.Queue()
        self._outgoing.put_nowait(RelayMessage("start", remote_run.encode()))
        self._fatal_error: RelayMessage | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read(remote_run.settings.notify))]
        self._closing: asyncio.Task[str] | None = None

    @property
    def ended(self) -> bool:
        """Whether the driver has ended and been cleaned up."""
        return self._closing is not None and self._closing.done()

    async def wait_until_ready(self) -> None:
        """Wait until the driver has reached its back end. Raise the driver's error if it cannot."""
        if (first := await asyncio.shield(self._ready)).kind != "ready":
            raise first.to_error()

    async def run(self, job: Job) -> Evaluation:
        """Send a job to the driver, and return its evaluation."""
        if self._fatal_error is not None and self.ended:
            raise self._fatal_error.to_error()
        number = next(self._numbers)
        answer: asyncio.Future[RelayMessage] = asyncio.get_running_loop().create_future()
        self._waiting[number] = answer
        self._outgoing.put_nowait(RelayMessage.from_job(job, number))
        try:
            return (await answer).to_evaluation()
        except asyncio.CancelledError:
            self._outgoing.put_nowait(RelayMessage("cancel", number=number))
            raise
        except EvolveError as error:
            raise type(error)(self._mask(str(error))) from None
        finally:
            del self._waiting[number]

    async def close(self) -> str:
        """End the driver. Return the end of what it printed."""
        self._closing = self._closing or asyncio.create_task(self._close())
        return await asyncio.shield(self._closing)

    async def _write(self) -> None:
        """Send the queued messages to the driver."""
        with suppress(OSError):  # The reader meets the same end.
            while True:
                await self._connection.send((await self._outgoing.get()).encode())

    async def _read(self, notify: Callable[[str], None]) -> None:
        """Handle the driver's messages until it ends or reports a fatal error."""
        lines = protocol.LineBuffer(4 * protocol.MAX_ANSWER_BYTES)
        with suppress(OSError, ValueError, TypeError, protocol.ProtocolError):
            while self._fatal_error is None and (chunk := await self._connection.receive()):
                lines.add(chunk)
                while (line := lines.take()) is not None:
                    self._handle_message(RelayMessage.decode(line), notify)
        self._closing = self._closing or asyncio.create_task(self._close())

    def _handle_message(self, message: RelayMessage, notify: Callable[[str], None]) -> None:
        """Show a notice, record a fatal error, or complete the job that a message answers."""
        if message.kind == "notice":
            notify(self._mask(message.text))
        elif message.number == 0 and message.kind != "ready":
            self._fatal_error = message._replace(text=self._mask(message.text))
        elif (answer := self._waiting.get(message.number)) and not answer.done():
            answer.set_result(message)

    async def _close(self) -> str:
        """End the driver, and fail every job that is still waiting."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        log = await self._connection.close()
        await asyncio.to_thread(self._scratch.remove)
        lost = SandboxError(f"The connection to {self._name} ended.\n{log}".strip())
        self._fatal_error = self._fatal_error or RelayMessage.from_error(lost)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(self._fatal_error)
        return log
