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
from evolve.executor.environment import build_python_environment, build_thread_limits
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

_APP = "evolve"
_LONGEST_LIFE_SECONDS = 24 * 3600
_WORKER_MB = 256
"""Room for the worker beside an evaluation, so that it can name the limit before Modal ends the whole sandbox."""
_FIRST_SECONDS, _FURTHER_SECONDS, _GPU_SECONDS = 300, 60, 1200
"""How long to wait for a sandbox. The wait for a further one is short, since it delays a job that could run."""
_PAUSE_SECONDS, _PROGRESS_SECONDS = 5, 30
_CREATION_SECONDS = 10


class SandboxConnection(WorkerConnection):
    """A connection to the worker in one Modal Sandbox, which it keeps alive until `close`.

    `on_end` is called with the sandbox's lifetime in seconds.
    """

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
        self._tasks = [asyncio.create_task(self._send_heartbeats())]

    async def start_worker(self) -> None:
        """Start the worker in the sandbox, and begin to read its output."""
        self._process = await self._sandbox.exec.aio("python", places.WORKER, text=False)
        self._tasks.append(asyncio.create_task(self._read(self._process)))

    async def send(self, data: bytes) -> None:
        """Write to the worker's standard input. Raise `ConnectionError` if the sandbox is gone."""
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
        """Return the next bytes of the worker's output."""
        return await self._chunks.get()

    async def close(self) -> str:
        """End the sandbox, and return the end of the worker's standard error."""
        return await asyncio.shield(self._end_soon())

    def _end_soon(self) -> "asyncio.Task[str]":
        """Return the task that ends the sandbox, starting it if needed."""
        self._ending = self._ending or asyncio.create_task(self._end())
        return self._ending

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with suppress(*FAILURES):  # The next may get through. If none does, the worker's output ends.
                self._sandbox.stdin.write(b".")
                await asyncio.wait_for(self._sandbox.stdin.drain.aio(), HEARTBEAT_SECONDS)

    async def _read(self, process: ContainerProcess[bytes]) -> None:
        """Queue the worker's output.

        It reads between jobs too, so that a sandbox whose worker has died ends at once and gets no job.
        """
        try:
            with suppress(*FAILURES):
                async for chunk in process.stdout:
                    self._chunks.put_nowait(chunk)
        finally:
            self._lost = True
            self._chunks.put_nowait(b"")
            self._end_soon()

    async def _end(self) -> str:
        """Terminate the sandbox, report its lifetime, and return the log of a worker that was lost."""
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


class Fleet:
    """The Modal Sandboxes of one run."""

    def __init__(self, settings: SandboxSettings, gpu: str | None) -> None:
        self.seconds = 0.0
        """The total lifetime of the sandboxes that have ended."""
        self._settings = settings
        self._gpu = gpu
        self._mask = Mask(settings.env.values())
        self._creating: set[asyncio.Task[SandboxConnection]] = set()
        self._live: set[SandboxConnection] = set()
        self._has_worked = False
        self._reported = 0.0

    async def prepare(self, base: str | None, upload: Upload) -> None:
        """Look up the Modal app, and build the image on the registry tag `base`, if one is given."""
        with self._translate_errors("The image could not be built on Modal"):
            self._app = await modal.App.lookup.aio(_APP, create_if_missing=True)
            self._image_id = await build_image(self._app, base, upload, self._settings)

    async def add(self) -> SandboxConnection:
        """Start a sandbox with a worker in it.

        Once one sandbox has worked, Modal's failures are retried here and do not fail the job.
        """
        seconds = _FURTHER_SECONDS if self._live else _FIRST_SECONDS
        if self._gpu:
            seconds = _GPU_SECONDS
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
        error_type = QuotaError if self._live else ExecutionError
        raise error_type(f"Modal gave no sandbox in {seconds} s. {cause}.")

    async def _try_until(self, deadline: float) -> SandboxConnection | None:
        """Start a sandbox, or return `None` at the deadline.

        Modal's client has no deadline of its own when the service answers "try later".
        """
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
        with self._translate_errors("A Modal sandbox could not be started"):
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
        """End all sandboxes, including those that are still being created."""
        await asyncio.gather(self._close_all(), self._finish_creating())

    async def _close_all(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._live))

    async def _finish_creating(self) -> None:
        """Wait briefly for sandboxes that are being created, and end them.

        A GPU can take minutes to arrive. The client ends such a sandbox itself when its wait is cancelled.
        """
        if self._creating:
            for late in (await asyncio.wait(self._creating, timeout=_CREATION_SECONDS))[1]:
                late.cancel()
            await asyncio.gather(*self._creating, return_exceptions=True)
            await self._close_all()

    async def _create(self) -> SandboxConnection:
        """Create a sandbox that runs only the watchdog."""
        settings = self._settings
        env = build_thread_limits(settings.cpus or 1) | build_python_environment(settings.cpus) | {"LANG": "C.UTF-8"}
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
        connection = SandboxConnection(created, self._mask, self._on_sandbox_end)
        self._live.add(connection)
        return connection

    def _on_sandbox_end(self, connection: SandboxConnection, seconds: float) -> None:
        self._live.discard(connection)
        self.seconds += seconds

    @contextmanager
    def _translate_errors(self, problem: str) -> Iterator[None]:
        """Turn Modal's errors into Evolve's, with a message that starts with `problem`."""
        try:
            yield
        except exception.AuthError as error:
            raise SandboxError(f"Modal refused the credentials: {error}\n{HOW_TO_SIGN_IN}") from error
        except FAILURES as error:
            # A request that is wrong, such as for an unknown GPU, stays so. A conflict is a sandbox that has ended.
            is_permanent = isinstance(error, exception.InvalidError) and not isinstance(error, exception.ConflictError)
            kind = ExecutionError if is_permanent else SandboxError
            raise kind(f"{problem}: {self._mask(str(error)) or type(error).__name__}") from error


def check_connection() -> None:
    """Check that Modal answers and accepts the user's credentials. Raise Modal's own error if not."""
    modal.App.lookup(_APP, create_if_missing=True)
