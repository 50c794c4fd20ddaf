"""The process that keeps the workers warm inside a SWE-ReX deployment.

SWE-ReX has no streams, and its server answers nobody while it executes a command. So messages are files, numbered from
0: the driver writes `in/N`, and reads `out/N`, which is empty until it is whole.
"""

import asyncio
import os
import subprocess
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evolve.errors import EvolveError, SandboxError
from evolve.executor.local import SandboxDescription
from evolve.executor.remote import protocol
from evolve.executor.remote.guest import GuestExecutor
from evolve.executor.remote.protocol import RelayMessage, RemoteRun
from evolve.executor.scratch import SharedScratch
from evolve.executor.worker.imports import Redirection
from evolve.executor.worker.protocol import Level, Start

_CONTAINER_ONLY_NOTICE = (
    "The deployment has neither namespaces nor Landlock, so its container is the only sandbox: "
    "one evaluation runs at a time, as the user nobody, with whatever network the container has."
)

SILENCE_SECONDS = 60
"""After this long without a message, the driver is taken for dead."""
_POLL_SECONDS = 0.005


async def host(folder: Path) -> None:
    """Serve the driver's jobs from the messages in `folder`, which is removed afterwards."""
    SharedScratch.adopt(folder)
    mailbox = Mailbox(folder)
    requests = mailbox.requests()
    try:
        remote_run = RemoteRun.decode(
            (await anext(requests)).text, lambda text: mailbox.send(RelayMessage("notice", text))
        )
        kind = ContainerExecutor if remote_run.options["disposable"] else GuestExecutor
        await protocol.serve(
            kind(remote_run, _read_project_parts(folder), SharedScratch(folder)), requests, mailbox.send
        )
    except Exception as error:
        failure = error if isinstance(error, EvolveError) else SandboxError(f"The deployment failed: {error!r}")
        mailbox.send(RelayMessage.from_error(failure))
        async for _ in requests:  # The folder must last until the driver has read that.
            pass


class ContainerExecutor(GuestExecutor):
    """A guest executor that uses its container as the sandbox when no other sandbox works.

    Use it only in a container that holds nothing of value: the level `container` takes over /tmp.
    """

    @property
    def size(self) -> int:
        """The largest number of workers that run at once."""
        return 1 if self.level == "container" else super().size  # Its evaluations are all one user.

    def _choose_level(self, sandbox: SandboxDescription) -> Level:
        if sandbox.level != "none" or os.geteuid() != 0:
            return super()._choose_level(sandbox)
        self.settings.notify(_CONTAINER_ONLY_NOTICE)
        return "container"

    async def _run_setup(self) -> None:
        await self._make_readable()
        await super()._run_setup()

    async def _prepare_once(self) -> None:
        await super()._prepare_once()
        await self._make_readable()

    def _build_start(self, name: str, env: Mapping[str, str]) -> Start:
        start = super()._build_start(name, env)
        if self.level != "container":
            return start
        # That level writes the view at the root itself, where the user may have mounted their own files.
        root = os.path.join(start.folder, "view")
        return replace(start, root=root, import_paths=tuple(map(Redirection(start.root, root, ()), start.import_paths)))

    def _get_view_folder(self, start: Start) -> str:
        return start.root if self.level == "container" else super()._get_view_folder(start)

    async def _make_readable(self) -> None:
        """Let evaluated code read all that has been prepared, and change none of it."""
        if self.level == "container":
            self._shared.path.chmod(0o755)
            folders = [entry for entry in self._shared.path.iterdir() if entry.name not in ("in", "out", "hold")]
            for command in (("chown", "-hR", "0:0"), ("chmod", "-R", "a+rX,go-w")):
                await asyncio.to_thread(subprocess.check_call, [*command, *map(str, folders)])


class Mailbox:
    """The host's end of the two folders of message files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent = self._received = self._removed = 0

    def send(self, message: RelayMessage) -> None:
        """Write the next message for the driver, atomically."""
        outbox = self._folder / "out"
        (outbox / "next").write_bytes(message.encode())
        (outbox / str(self._sent + 1)).touch()
        (outbox / "next").replace(outbox / str(self._sent))
        self._sent += 1

    async def requests(self) -> AsyncIterator[RelayMessage]:
        """Yield the driver's requests until it ends, and delete the messages that it has read."""
        while (message := await self._receive()).kind != "end":
            if message.kind == "read":
                for number in range(self._removed, message.number):
                    (self._folder / "out" / str(number)).unlink()
                self._removed = message.number
            else:
                yield message

    async def _receive(self) -> RelayMessage:
        """Wait for the driver's next message. Return `end` if the driver has been silent for too long."""
        file, deadline = self._folder / "in" / str(self._received), time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                if (line := file.read_bytes()).endswith(b"\n"):
                    file.unlink()
                    self._received += 1
                    return RelayMessage.decode(line)
            await asyncio.sleep(_POLL_SECONDS)
        return RelayMessage("end")


def _read_project_parts(folder: Path) -> Iterator[bytes]:
    """Yield the uploaded parts of the project, deleting each one after it is read."""
    for file in sorted(folder.glob("part-*")):
        yield file.read_bytes()
        file.unlink()
