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
from evolve.executor.pool import WorkerConnection, too_large
from evolve.executor.process import ProcessConnection
from evolve.executor.remote.protocol import RelayMessage, RemoteRun
from evolve.executor.scratch import Scratch
from evolve.executor.worker import protocol
from evolve.masking import Mask
from evolve.program import Evaluation, Job

_Self = TypeVar("_Self", bound="DrivenExecutor")


class DrivenExecutor(Executor):
    """Entering waits until the back end is reached. A driver that ends is replaced at the next job."""

    name: str
    """The back end's, as messages give it."""
    driver: str
    """The module to run."""
    options: Mapping[str, Any]
    secrets: tuple[str, ...] = ()
    start_seconds: float
    remedy: str
    """What to check when the back end cannot be reached."""
    _link: "_Link | None" = None

    @abstractmethod
    def environment(self) -> Mapping[str, str]:
        """The driver's variables."""

    async def __aenter__(self: _Self) -> _Self:
        self._mask = Mask([*self.secrets, *self.settings.env.values()])
        try:
            await self._linked()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    async def run(self, job: Job) -> Evaluation:
        if self._link is None:
            raise RuntimeError("An executor runs jobs only inside `async with`.")
        return too_large(job) or await (await self._linked()).run(job)

    async def _linked(self) -> "_Link":
        if self._link is None or self._link.ended:
            self._link = self._request()
        link = self._link
        try:
            await asyncio.wait_for(link.ready(), self.start_seconds)
        except asyncio.TimeoutError:
            log = await link.close()
            late = f"{self.name} was not ready within {self.start_seconds:g} s. {self.remedy}\n{log}"
            raise SandboxError(late.strip()) from None
        return link

    def _request(self) -> "_Link":
        scratch = Scratch()
        arguments = ("-m", self.driver, str(scratch.path))
        connection = ProcessConnection(self.environment(), scratch, self._mask, arguments)
        order = RemoteRun(self.project, self.settings, self.options)
        return _Link(self.name, connection, scratch, order, self._mask)


class _Link:
    """The conversation with one driver."""

    def __init__(
        self, name: str, connection: WorkerConnection, scratch: Scratch, order: RemoteRun, mask: Callable[[str], str]
    ) -> None:
        self._name, self._connection, self._scratch, self._mask = name, connection, scratch, mask
        self._numbers = itertools.count(1)
        self._ready: asyncio.Future[RelayMessage] = asyncio.get_running_loop().create_future()
        self._waiting = {0: self._ready}
        self._outgoing: asyncio.Queue[RelayMessage] = asyncio.Queue()
        self._outgoing.put_nowait(RelayMessage("order", order.encode()))
        self._last: RelayMessage | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read(order.settings.notify))]
        self._closing: asyncio.Task[str] | None = None

    @property
    def ended(self) -> bool:
        return self._closing is not None and self._closing.done()

    async def ready(self) -> None:
        if (first := await asyncio.shield(self._ready)).kind != "ready":
            raise first.error()

    async def run(self, job: Job) -> Evaluation:
        if self._last is not None and self.ended:
            raise self._last.error()
        number = next(self._numbers)
        answer: asyncio.Future[RelayMessage] = asyncio.get_running_loop().create_future()
        self._waiting[number] = answer
        self._outgoing.put_nowait(RelayMessage.of_job(job, number))
        try:
            return (await answer).evaluation()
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
        with suppress(OSError):  # The reader meets the same end.
            while True:
                await self._connection.send((await self._outgoing.get()).encode())

    async def _read(self, notify: Callable[[str], None]) -> None:
        lines = protocol.Lines(4 * protocol.MAX_ANSWER_BYTES)
        with suppress(OSError, ValueError, TypeError, protocol.ProtocolError):
            while self._last is None and (chunk := await self._connection.receive()):
                lines.add(chunk)
                while (line := lines.take()) is not None:
                    self._take(RelayMessage.decode(line), notify)
        self._closing = self._closing or asyncio.create_task(self._close())

    def _take(self, message: RelayMessage, notify: Callable[[str], None]) -> None:
        if message.kind == "notice":
            notify(self._mask(message.text))
        elif message.number == 0 and message.kind != "ready":
            self._last = message._replace(text=self._mask(message.text))
        elif (answer := self._waiting.get(message.number)) and not answer.done():
            answer.set_result(message)

    async def _close(self) -> str:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        log = await self._connection.close()
        await asyncio.to_thread(self._scratch.remove)
        lost = SandboxError(f"The connection to {self._name} ended.\n{log}".strip())
        self._last = self._last or RelayMessage.of_error(lost)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(self._last)
        return log
