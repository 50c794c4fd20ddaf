"""Starts a run's Modal Sandboxes, connects to their workers, and ends them."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import modal
from grpclib import GRPCError
from grpclib.exceptions import StreamTerminatedError
from modal import exception
from modal.container_process import ContainerProcess
from tenacity import AsyncRetrying, RetryError, retry_if_exception, stop_before_delay, wait_fixed

from evolve.errors import ExecutionError, SandboxError
from evolve.executor.base import SandboxSettings
from evolve.executor.environment import python_environment, thread_limits
from evolve.executor.modal import upload
from evolve.executor.modal import upload as places
from evolve.executor.modal.executor import HOW_TO_SIGN_IN
from evolve.executor.modal.image import build_image
from evolve.executor.modal.upload import Upload
from evolve.executor.pool import QuotaError, WorkerConnection
from evolve.masking import Mask

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 45
"""A sandbox ends itself this long after its last heartbeat."""
FAILURES = (modal.Error, GRPCError, StreamTerminatedError, OSError, ValueError, asyncio.TimeoutError)
"""The client lets some of its transport's errors through, and raises `ValueError` for a closed input."""

_WRITE_BYTES = 2 << 20
_LOG_SECONDS, _LOG_BYTES = 2, 2000
_END_SECONDS = 15


class SandboxConnection(WorkerConnection):
    """Keeps the sandbox alive until `close`. `on_end` is given the seconds that it lived."""

    def __init__(self, sandbox: modal.Sandbox, mask: Mask, on_end: Callable[["SandboxConnection", float], None]):
        self._sandbox = sandbox
        self._mask = mask
        self._on_end = on_end
        self._began = time.monotonic()
        self._process: ContainerProcess[bytes] | None = None
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue()
        self._sending = asyncio.Lock()
        self._lost = False
        self._ending: asyncio.Task[str] | None = None
        self._tasks = [asyncio.create_task(self._beat())]

    async def start_worker(self) -> None:
        self._process = await self._sandbox.exec.aio("python", upload.WORKER, text=False)
        self._tasks.append(asyncio.create_task(self._read(self._process)))

    async def send(self, data: bytes) -> None:
        async with self._sending:
            if self._ending or not self._process:
                raise ConnectionError("the sandbox has ended")
            try:
                for offset in range(0, len(data), _WRITE_BYTES):
                    self._process.stdin.write(data[offset : offset + _WRITE_BYTES])
                    await self._process.stdin.drain.aio()
            except FAILURES as error:
                self._lost = True
                raise ConnectionError(str(error)) from error

    async def receive(self) -> bytes:
        return await self._chunks.get()

    async def close(self) -> str:
        return await asyncio.shield(self._end_soon())

    def _end_soon(self) -> "asyncio.Task[str]":
        self._ending = self._ending or asyncio.create_task(self._end())
        return self._ending

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with suppress(*FAILURES):  # The next may get through. If none does, the worker's output ends.
                self._sandbox.stdin.write(b".")
                await asyncio.wait_for(self._sandbox.stdin.drain.aio(), HEARTBEAT_SECONDS)

    async def _read(self, process: ContainerProcess[bytes]) -> None:
        """It reads between jobs too, so that a sandbox whose worker is gone is ended at once and gets no job."""
        try:
            with suppress(*FAILURES):
                async for chunk in process.stdout:
                    self._chunks.put_nowait(chunk)
        finally:
            self._lost = True
            self._chunks.put_nowait(b"")
            self._end_soon()

    async def _end(self) -> str:
        log = b""
        process = self._process if self._lost else None
        for task in self._tasks:
            task.cancel()
        if process:
            with suppress(*FAILURES):
                log = await asyncio.wait_for(process.stderr.read.aio(), _LOG_SECONDS)
        try:
            await asyncio.wait_for(self._sandbox.terminate.aio(), _END_SECONDS)
        except FAILURES:  # With no heartbeat, it ends itself.
            self._began -= SILENCE_SECONDS
        self._on_end(self, time.monotonic() - self._began)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(*FAILURES):
            await asyncio.wait_for(self._sandbox.detach.aio(), _LOG_SECONDS)  # type: ignore[no-untyped-call]
        return self._mask(log.decode(errors="replace"))[-_LOG_BYTES:]


_APP = "evolve"
_LONGEST_LIFE_SECONDS = 24 * 3600
_WORKER_MB = 256
"""Room for the worker beside an evaluation, so that it can name the limit before Modal ends the whole sandbox."""
_FIRST_SECONDS, _FURTHER_SECONDS, _GPU_SECONDS = 300, 60, 1200
"""How long a sandbox may take to come. A further one holds up a job that another could have run."""
_PAUSE_SECONDS, _PROGRESS_SECONDS = 5, 30
_CREATION_SECONDS = 10


class Fleet:
    def __init__(self, settings: SandboxSettings, gpu: str | None) -> None:
        self.seconds = 0.0
        """The lives of the sandboxes that have ended, added up."""
        self._settings = settings
        self._gpu = gpu
        self._mask = Mask(settings.env.values())
        self._creating: set[asyncio.Task[SandboxConnection]] = set()
        self._live: set[SandboxConnection] = set()
        self._has_worked = False
        self._reported = 0.0

    async def prepare(self, base: str | None, upload: Upload) -> None:
        with self._explained("The image could not be built on Modal"):
            self._app = await modal.App.lookup.aio(_APP, create_if_missing=True)
            self._image_id = await build_image(self._app, base, upload, self._settings)

    async def add(self) -> SandboxConnection:
        """A new sandbox, with a worker started in it. Once one has worked, Modal's failures are kept from the job."""
        seconds = _GPU_SECONDS if self._gpu else _FURTHER_SECONDS if self._live else _FIRST_SECONDS
        deadline, cause = time.monotonic() + seconds, "Its quota or capacity may be used up"
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: self._has_worked and isinstance(error, SandboxError)),
            wait=wait_fixed(_PAUSE_SECONDS),
            stop=stop_before_delay(seconds),
        )
        try:
            if connection := await retrying.wraps(self._try_until)(deadline):
                self._has_worked = True
                return connection
        except RetryError as error:
            cause = str(error.last_attempt.exception()).rstrip(".")
        raise (QuotaError if self._live else ExecutionError)(f"Modal gave no sandbox in {seconds} s. {cause}.")

    async def _try_until(self, deadline: float) -> SandboxConnection | None:
        """Where Modal answers "try later", its client does so for ever."""
        # A cancelled request may still make a sandbox, whose id nobody would then know.
        creation = asyncio.create_task(self._create())
        self._creating.add(creation)
        while not (await asyncio.wait([creation], timeout=min(_PROGRESS_SECONDS, deadline - time.monotonic())))[0]:
            if time.monotonic() >= deadline:
                creation.cancel()
                return None
            if not self._live and time.monotonic() - self._reported >= _PROGRESS_SECONDS:
                self._reported = time.monotonic()
                self._settings.notify(f"Waiting for a Modal sandbox, for up to {deadline - self._reported:.0f} s more")
        self._creating.discard(creation)
        with self._explained("A Modal sandbox could not be started"):
            try:
                connection = creation.result()
            except exception.ResourceExhaustedError as error:
                raise QuotaError(f"Modal's quota or capacity is used up ({str(error).rstrip('.')}).") from error
            try:
                await connection.start_worker()
            except FAILURES:
                await connection.close()
                raise
        return connection

    async def end(self) -> None:
        await asyncio.gather(self._close_all(), self._finish_creating())

    async def _close_all(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._live))

    async def _finish_creating(self) -> None:
        """A GPU can take minutes to come. The client ends such a sandbox itself when its wait is cancelled."""
        if self._creating:
            for late in (await asyncio.wait(self._creating, timeout=_CREATION_SECONDS))[1]:
                late.cancel()
            await asyncio.gather(*self._creating, return_exceptions=True)
            await self._close_all()

    async def _create(self) -> SandboxConnection:
        settings = self._settings
        env = thread_limits(settings.cpus or 1) | python_environment(settings.cpus) | {"LANG": "C.UTF-8"}
        created = await modal.Sandbox.create.aio(
            *("python", "-I", "-S", places.WATCHDOG, str(SILENCE_SECONDS)),
            app=self._app,
            image=modal.Image.from_id(self._image_id),  # Given the description, the client hashes the upload again.
            env={name: value for name, value in env.items() if name not in settings.env},
            secrets=[modal.Secret.from_dict(dict(settings.env))] if settings.env else [],
            timeout=_LONGEST_LIFE_SECONDS,
            gpu=self._gpu,
            cpu=(settings.cpus, settings.cpus) if settings.cpus else 1,
            memory=(_WORKER_MB, settings.memory_mb + _WORKER_MB),
            runtime="gvisor",  # Left to choose, Modal may give a VM, which cannot grow past the memory requested.
            block_network=not settings.network,
        )
        connection = SandboxConnection(created, self._mask, self._ended)
        self._live.add(connection)
        return connection

    def _ended(self, connection: SandboxConnection, seconds: float) -> None:
        self._live.discard(connection)
        self.seconds += seconds

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except exception.AuthError as error:
            raise SandboxError(f"Modal refused the credentials: {error}\n{HOW_TO_SIGN_IN}") from error
        except FAILURES as error:
            # A request that is wrong, such as for an unknown GPU, stays so. A conflict is a sandbox that has ended.
            lasts = isinstance(error, exception.InvalidError) and not isinstance(error, exception.ConflictError)
            kind = ExecutionError if lasts else SandboxError
            raise kind(f"{problem}: {self._mask(str(error)) or type(error).__name__}") from error


def greet() -> None:
    """Raises unless Modal answers, and takes the user's credentials."""
    modal.App.lookup(_APP, create_if_missing=True)
