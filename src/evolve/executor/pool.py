"""The pool of warm workers behind every built-in executor, and the client of one worker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from evolve.errors import ExecutionError, SandboxError
from evolve.executor.base import Executor
from evolve.executor.worker import protocol
from evolve.executor.worker.protocol import Cancel, Ready, Shell, Start
from evolve.program import Evaluation, Job

START_SECONDS = 600
GRACE_SECONDS = 60
"""How long past a job's own timeout its answer may take: the worker first cleans up after the previous job."""

_Answer = TypeVar("_Answer", Ready, Evaluation)

_Self = TypeVar("_Self", bound="WorkerPool")
_Result = TypeVar("_Result")
_FIRST_CONNECTION_SECONDS = 0.05
_QUOTA_PAUSES = (1, 2, 4, 8, 15, *[30] * 9)
"""The seconds between tries while there is no room for even one worker. One that has just ended may still count."""


def reject_if_too_large(job: Job) -> Evaluation | None:
    """Return a failed evaluation if the job is too large for a worker, and otherwise `None`."""
    if sum(map(len, job.files.values())) + len(job.request) <= protocol.MAX_JOB_BYTES:
        return None
    return Evaluation(error=f"The candidate's files are past the limit of {protocol.MAX_JOB_BYTES >> 20} MiB.")


class UndeliveredError(SandboxError):
    """The worker ended before it received the request, so the request is not the cause."""


class WorkerConnection(ABC):
    """The standard input and output of a started worker."""

    @abstractmethod
    async def send(self, data: bytes) -> None:
        """Write to the worker's standard input. Raise `OSError` if the worker is out of reach."""

    @abstractmethod
    async def receive(self) -> bytes:
        """Return the next bytes of the worker's output, or `b""` at its end.

        Chunks may have any size. Raise `OSError` if the worker cannot be reached.
        """

    @abstractmethod
    async def close(self) -> str:
        """End the worker and all that it started. Return the end of its standard error."""


class WorkerClient:
    """The client of one worker. It sends one request at a time, and is `closed` after a `SandboxError`."""

    def __init__(self, connection: WorkerConnection) -> None:
        self._connection = connection
        self._lines = protocol.LineBuffer(protocol.MAX_ANSWER_BYTES)
        self._closing: asyncio.Task[str] | None = None

    @property
    def closed(self) -> bool:
        """Whether the connection has been closed, or is closing."""
        return self._closing is not None

    async def start(self, start: Start) -> Ready:
        """Send the worker its first message, and wait until it is ready."""
        return await self._ask(start, Ready, START_SECONDS)

    async def run(self, request: Job | Shell) -> Evaluation:
        """Have the worker run a job or a command, and return the result."""
        # The worker may first try the script's start by itself, and find that it cannot be reused.
        runs = 2 if isinstance(request, Job) and request.separation and request.separation.reuses_start else 1
        return await self._ask(request, Evaluation, runs * request.timeout + GRACE_SECONDS)

    async def cancel(self) -> None:
        """Make the pending `run` return now."""
        try:
            await self._connection.send(protocol.encode(Cancel()))
        except OSError:
            await self.close()

    async def close(self) -> str:
        """End the worker, and return the end of its standard error. It is safe to call this again."""
        self._closing = self._closing or asyncio.create_task(self._connection.close())
        return await asyncio.shield(self._closing)

    async def _ask(self, request: protocol.Message, expected: type[_Answer], seconds: float) -> _Answer:
        """Send a request and return its answer. If that fails, close the worker and raise `SandboxError`."""
        failure, self._delivered = SandboxError, False
        try:
            return await asyncio.wait_for(self._exchange(request, expected), seconds)
        except asyncio.TimeoutError:
            problem = f"did not answer within {seconds:g} s"
        except (OSError, EOFError):
            problem = "ended unexpectedly"
            failure = SandboxError if self._delivered else UndeliveredError
        except protocol.ProtocolError as error:
            problem = f"sent {error}"
        raise failure(f"The sandbox's worker {problem}.\n{await self.close()}".strip())

    async def _exchange(self, request: protocol.Message, expected: type[_Answer]) -> _Answer:
        """Send a request, and read one message of the type `expected`."""
        await self._connection.send(protocol.encode(request))
        self._delivered = True
        while (line := self._lines.take()) is None:
            chunk = await self._connection.receive()
            if not chunk:
                raise EOFError
            self._lines.add(chunk)
        answer = protocol.decode(line)
        if not isinstance(answer, expected):
            raise protocol.ProtocolError(f"a {type(answer).__name__} message out of turn")
        return answer


class QuotaError(Exception):
    """There is no room for another worker. The message is a sentence that says which service refused."""


@dataclass
class _Slot:
    """A place for one worker, with the number of times in a row that its start was refused."""

    number: int
    worker: "asyncio.Task[WorkerClient] | None" = None
    refusals: int = 0


class WorkerPool(Executor):
    """An executor that keeps warm workers.

    It starts one at once and others on demand, and replaces those that die. A subclass implements `connect`.
    """

    _prepared: "asyncio.Task[None] | None" = None

    @property
    def size(self) -> int:
        """The largest number of workers that run at once."""
        return min(self.settings.workers, len(self.settings.gpus) or self.settings.workers)

    @abstractmethod
    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start `python worker/__main__.py` somewhere. Return its streams, and the first message to send it.

        `slot` is below `size`, and no two live workers share one. `QuotaError` makes the pool smaller.
        """

    async def prepare(self) -> None:
        """Do what all workers need, once, before the first is connected. `run` raises what this raises."""

    def build_first_message(self, **place: Any) -> Start:
        """Return a `Start` message for this project and these settings.

        `place` overrides its fields, such as the worker's folders.
        """
        command, boundary = self.project.command, self.project.sources.boundary
        start = Start(
            root=str(self.project.snapshot.root),
            script=command.script,
            module=command.module,
            arguments=command.arguments,
            cwd=command.cwd,
            import_paths=command.import_paths,
            entry_point=self.project.entry_point,
            libraries=self.project.libraries,
            modules=boundary.paths if boundary else (),
            secrets=tuple(self.settings.env),
            network=self.settings.network,
            memory_mb=self.settings.memory_mb,
        )
        return replace(start, **place)

    async def __aenter__(self: _Self) -> _Self:
        self._free: asyncio.LifoQueue[_Slot] = asyncio.LifoQueue()  # The last one used is warm.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._clients: dict[int, WorkerClient] = {}
        self._notices: set[str] = set()
        self._refused = False
        self._replacements = 0
        self._connected = asyncio.Event()
        self._prepared = self._spawn(self.prepare())
        self._slots = [_Slot(0, self._spawn(self._start_worker(0))), *map(_Slot, range(1, self.size))]
        for slot in reversed(self._slots):
            self._free.put_nowait(slot)
        # The caller may now hold up the event loop with imports, while the first worker could be warming.
        try:
            await asyncio.wait([self._spawn(self._connected.wait())], timeout=_FIRST_CONNECTION_SECONDS)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._prepared = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def run(self, job: Job) -> Evaluation:
        """Score a job on the next free worker. If an idle worker has died, the job goes to another."""
        if not self._prepared:
            raise RuntimeError("An executor runs jobs only inside `async with`.")
        if refusal := reject_if_too_large(job):
            return refusal
        while True:
            slot, client, was_waiting = await self._acquire()
            answer = self._spawn(client.run(job))
            try:
                return await asyncio.shield(answer)
            except UndeliveredError:
                if not was_waiting:  # Workers that end as soon as they start must not be replaced for ever.
                    raise
            finally:
                if answer.done():
                    self._release(slot, client)
                else:
                    self._spawn(self._abandon(slot, client, answer))

    async def replace_workers(self) -> None:
        """End all workers. Their jobs raise `SandboxError`, and later jobs get new workers."""
        self._replacements += 1
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def _acquire(self) -> tuple[_Slot, WorkerClient, bool]:
        """Wait for a free slot. Return it, its worker, and whether that worker was already started."""
        while True:
            slot = await self._free.get()
            try:
                if self._prepared is None:
                    raise SandboxError("The executor closed while the job was waiting for a worker.")
                slot.worker = slot.worker or self._spawn(self._start_worker(slot.number))
                was_waiting = slot.worker.done()
                return slot, await asyncio.shield(slot.worker), was_waiting
            except QuotaError as refusal:
                self._on_refusal(slot, refusal)
            except BaseException as error:
                if isinstance(error, Exception):
                    slot.worker = None
                self._free.put_nowait(slot)
                raise

    def _on_refusal(self, slot: _Slot, refusal: QuotaError) -> None:
        """Shrink the pool after a quota refusal, or try again later if no other worker exists."""
        slot.worker = None
        if not self._refused:
            self._refused = True
            self.settings.notify(f"{refusal} The run goes on with as many workers as it is given.")
        if any(other.worker for other in self._slots):
            self._slots.remove(slot)
            return
        self._free.put_nowait(slot)
        if slot.refusals == len(_QUOTA_PAUSES):
            slot.refusals = 0
            raise ExecutionError(f"{refusal} There was no room for one worker in {sum(_QUOTA_PAUSES)} s.") from refusal
        slot.worker = self._spawn(self._start_worker(slot.number, _QUOTA_PAUSES[slot.refusals]))
        slot.refusals += 1

    async def _start_worker(self, number: int, pause: float = 0) -> WorkerClient:
        """Start the worker of a slot after `pause` seconds, and show its notices."""
        if pause:
            await asyncio.sleep(pause)
        if self._prepared is not None:
            await asyncio.shield(self._prepared)
        try:
            connection, start = await self.connect(number)
        except OSError as error:
            raise SandboxError(f"The sandbox's worker could not be started: {error}") from error
        client = self._clients[number] = WorkerClient(connection)
        self._connected.set()
        replacements = self._replacements
        try:
            ready = await client.start(start)
        except SandboxError:
            if replacements == self._replacements:
                raise
            return await self._start_worker(number)
        for notice in ready.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                self.settings.notify(notice)
        return client

    async def _abandon(self, slot: _Slot, client: WorkerClient, answer: "asyncio.Task[Evaluation]") -> None:
        """Cancel a job that nobody waits for, and free its slot once it has ended."""
        await client.cancel()
        await asyncio.wait([answer])
        self._release(slot, client)

    def _release(self, slot: _Slot, client: WorkerClient) -> None:
        slot.refusals = 0
        if client.closed:
            slot.worker = None
        self._free.put_nowait(slot)

    def _spawn(self, work: Coroutine[Any, Any, _Result]) -> "asyncio.Task[_Result]":
        """Start a task that is cancelled when the executor is left."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Whoever waits for the task gets it; asyncio must not log it when nobody does.
