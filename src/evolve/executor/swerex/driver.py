"""The process that holds a SWE-ReX deployment."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from swerex.runtime.abstract import Command, ReadFileRequest, UploadRequest, WriteFileRequest

from evolve.errors import EvolveError, InvalidConfigError, SandboxError
from evolve.executor.remote.archive import IMPORT_FOLDERS, pack_library, pack_project
from evolve.executor.remote.protocol import CoordinatorConnection, RelayMessage
from evolve.executor.swerex import SWEReXExecutor, build_deployment_config
from evolve.executor.swerex.host import SILENCE_SECONDS

_Result = TypeVar("_Result")
_REQUEST_SECONDS = 45
_UPLOAD_SECONDS = 300
_STOP_SECONDS = 10
_POLL_SECONDS = (0.005, 0.25)

_MAKE_FOLDER = """\
import os, sys, tempfile
if sys.version_info < (3, 10):
    sys.exit("Evolve needs Python 3.10 or later, and this is " + sys.version.split()[0])
folder = tempfile.mkdtemp(prefix="evolve-")
for name in ("in", "out"):
    os.mkdir(os.path.join(folder, name), 0o700)
open(os.path.join(folder, "out", "0"), "w").close()
print(folder)
"""
_REMOVE_FOLDER = "import shutil, sys; shutil.rmtree(sys.argv[1])"
# The command returns once the host has been imported, and has let go of the output that the server waits on.
_START_HOST = """\
import asyncio, os, pathlib, sys, zipfile
folder = pathlib.Path(sys.argv[1])
zipfile.ZipFile(folder / "library.zip").extractall(folder)
sys.path[:1] = [str(folder / name) for name in sys.argv[2:]]
from evolve.executor.swerex.host import host
if os.fork() == 0:
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    asyncio.run(host(folder))
"""


async def drive(coordinator: CoordinatorConnection) -> None:
    """Start the deployment, relay messages until the coordinator disconnects, and stop the deployment."""
    logging.disable()  # SWE-ReX logs the tokens that it makes.
    kind = coordinator.remote_run.options["type"]
    deployment = None
    try:
        deployment = build_deployment_config(kind, coordinator.remote_run.options["deployment"]).get_deployment()
        if kind not in ("local", "remote"):
            coordinator.notify(f"Starting SWE-ReX's {kind} deployment")
        await deployment.start()
        _drain(deployment)
        await _Relay(deployment.runtime, coordinator).run()
    except EvolveError:
        raise
    except ImportError as error:
        raise InvalidConfigError(
            f'SWE-ReX\'s {kind} deployment needs {error.name}. Run: pip install "swe-rex[{kind}]"'
        ) from error
    except Exception as error:
        raise SandboxError(
            f"SWE-ReX's {kind} deployment failed: {_describe_error(error)}\n{SWEReXExecutor.remedy}"
        ) from error
    finally:
        # Stopping a remote one closes the sessions of the server's other users.
        if deployment is not None and kind != "remote":
            await _stop(deployment)


async def _stop(deployment: Any) -> None:
    """Stop a deployment, even if its server no longer answers."""
    try:
        await asyncio.wait_for(deployment.stop(), _STOP_SECONDS)
    except Exception:  # It first asks the server to close, and leaves the container running if no answer comes.
        deployment._runtime = None  # noqa: SLF001
        with suppress(Exception):
            await deployment.stop()


def _drain(deployment: Any) -> None:
    """Read and discard a Docker deployment's output.

    Its server would otherwise block once its log had filled the pipe.
    """
    if container := getattr(deployment, "_container_process", None):
        for pipe in (container.stdout, container.stderr):
            threading.Thread(target=deque, args=(pipe, 0), daemon=True).start()


def _describe_error(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError) and not str(error):
        return "its server did not answer in time."
    return f"{type(error).__name__}: {error}"


class _Relay:
    """Installs the host process in the deployment, and passes messages between it and the coordinator."""

    def __init__(self, runtime: Any, coordinator: CoordinatorConnection) -> None:
        self._runtime, self._coordinator = runtime, coordinator
        options = coordinator.remote_run.options
        self._python = options["python"] or (sys.executable if options["type"] == "local" else "python3")
        self._sending = asyncio.Lock()
        self._sent = self._read = 0
        self._last_request_time = time.monotonic()
        self._request_sent = asyncio.Event()

    async def run(self) -> None:
        """Start the host, and pass messages in both directions until either end stops."""
        await self._install()
        remote_run = self._coordinator.remote_run
        await self._send(
            RelayMessage(
                "start", replace(remote_run, options={"disposable": remote_run.options["disposable"]}).encode()
            )
        )
        tasks = [asyncio.create_task(work) for work in (self._forward(), self._fetch(), self._send_heartbeats())]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            with suppress(Exception):  # Left alone, the host ends after `SILENCE_SECONDS`.
                await asyncio.wait_for(self._end(), _STOP_SECONDS)

    async def _install(self) -> None:
        """Upload Evolve and the project, and start the host."""
        alive = await self._runtime.is_alive(timeout=_REQUEST_SECONDS / 3)
        if not alive:
            lines = alive.message.strip().splitlines()
            cause = " ".join(dict.fromkeys([*lines[:1], *lines[-1:]]))
            raise SandboxError(
                f"SWE-ReX's server cannot be used: {cause}\n"
                "Check that it is running, and `host`, `port` and `auth_token` in `executor_config`."
            )
        self._folder = (await self._execute(_MAKE_FOLDER)).splitlines()[-1]
        try:
            await self._upload("library.zip", pack_library())
            for number, part in enumerate(pack_project(self._coordinator.remote_run.project.snapshot)):
                await self._upload(f"part-{number:06}", part)
            await self._execute(_START_HOST, self._folder, *IMPORT_FOLDERS)
        except BaseException:
            with suppress(Exception):  # No host is there to remove the folder.
                await asyncio.wait_for(self._execute(_REMOVE_FOLDER, self._folder), _STOP_SECONDS)
            raise

    async def _execute(self, code: str, *arguments: str) -> str:
        """Run Python code in the deployment, and return what it printed."""
        # Through a shell, a missing interpreter is an exit code and not an exception in the server.
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", self._python, "-c", code, *arguments]
        done = await _await_with_timeout(self._runtime.execute(Command(command=command, timeout=_REQUEST_SECONDS)))
        if done.exit_code != 0:
            raise SandboxError(
                f"{self._python} failed in SWE-ReX's deployment: {done.stderr[-1000:].strip()}\n"
                "Name a Python of 3.10 or later as `python` in `executor_config`."
            )
        return str(done.stdout)

    async def _upload(self, name: str, content: bytes) -> None:
        file = self._coordinator.scratch / name
        file.write_bytes(content)
        request = UploadRequest(source_path=str(file), target_path=f"{self._folder}/{name}")
        await asyncio.wait_for(self._runtime.upload(request), _UPLOAD_SECONDS)
        os.remove(file)

    async def _send(self, message: RelayMessage) -> None:
        async with self._sending:
            request = WriteFileRequest(path=f"{self._folder}/in/{self._sent}", content=message.encode().decode())
            await _await_with_timeout(self._runtime.write_file(request))
            self._sent += 1

    async def _forward(self) -> None:
        """Pass the coordinator's messages to the host."""
        async for request in self._coordinator.requests():
            await asyncio.shield(self._send(request))
            self._last_request_time = time.monotonic()
            self._request_sent.set()

    async def _send_heartbeats(self) -> None:
        """Tell the host regularly how many of its messages were read, which also keeps it alive."""
        while True:
            await asyncio.sleep(SILENCE_SECONDS / 10)
            await asyncio.shield(self._send(RelayMessage("read", number=self._read)))

    async def _fetch(self) -> None:
        """Poll for the host's messages, and pass them to the coordinator."""
        shortest, longest = _POLL_SECONDS
        while True:
            if line := await self._read_next_message():
                self._read += 1
                self._coordinator.send(RelayMessage.decode(line))
                continue
            self._request_sent.clear()
            with suppress(asyncio.TimeoutError):  # The longer a job has run, the less a late look costs.
                pause = min(longest, shortest + (time.monotonic() - self._last_request_time) / 10)
                await asyncio.wait_for(self._request_sent.wait(), pause)

    async def _read_next_message(self) -> str:
        """Return the host's next message, or an empty string if there is none yet."""
        request = ReadFileRequest(path=f"{self._folder}/out/{self._read}")
        return str((await _await_with_timeout(self._runtime.read_file(request))).content)

    async def _end(self) -> None:
        """Tell the host to end. This always finishes with an error, when the host's folder is gone."""
        await self._read_next_message()  # Writing would make a lost host's folder anew.
        await self._send(RelayMessage("end"))
        while True:
            await asyncio.sleep(0.02)
            await self._read_next_message()


async def _await_with_timeout(request: Awaitable[_Result]) -> _Result:
    return await asyncio.wait_for(request, _REQUEST_SECONDS)


if __name__ == "__main__":
    CoordinatorConnection().drive(drive)
