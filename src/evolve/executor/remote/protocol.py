"""The messages between the coordinator, a driver and a remote machine.

They are JSON, since the other process may run a different version of Python.

A `start` is answered by `ready`, and each `job` by an `evaluation` or an error with its number. An error with no
number ends the conversation.
"""

import asyncio
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from evolve.errors import EvolveError, ExecutionError, InvalidConfigError, SandboxError
from evolve.executor.base import Executor, SandboxSettings
from evolve.executor.worker import protocol
from evolve.program import Evaluation, Job
from evolve.serialization import from_plain
from evolve.source.project import Command, Project
from evolve.source.project_copy import ProjectCopy
from evolve.source.snapshot import Snapshot

_ERRORS = {kind.__name__: kind for kind in (SandboxError, ExecutionError, InvalidConfigError)}

_CLEANUP_SECONDS = 25


@dataclass(frozen=True)
class RemoteRun:
    """What a driver or a remote machine must know about a run."""

    project: Project
    settings: SandboxSettings
    options: Mapping[str, Any]
    """The options of the back end."""

    def encode(self) -> str:
        """Return this as JSON, with only the parts of the project that a worker needs."""
        project, snapshot = self.project, self.project.snapshot
        names = [each.name for each in fields(self.settings) if each.name != "notify"]
        data = {
            "snapshot": {"root": snapshot.root, "folder": snapshot.folder, "linked": snapshot.linked},
            "command": asdict(project.command),
            "project": {"entry_point": project.entry_point, "libraries": project.libraries},
            "settings": {name: getattr(self.settings, name) for name in names} | {"env": dict(self.settings.env)},
            "options": dict(self.options),
        }
        return json.dumps(data, default=str)

    @classmethod
    def decode(cls, text: str, notify: Callable[[str], None]) -> "RemoteRun":
        """Read what `encode` wrote. `notify` becomes the settings' way to show the user a line."""
        data = json.loads(text)
        root, folder = (Path(data["snapshot"][name]) for name in ("root", "folder"))
        project = Project(
            snapshot=Snapshot(
                root=root, copy=ProjectCopy(root, folder), hashes={}, linked=tuple(data["snapshot"]["linked"])
            ),
            command=from_plain(Command, data["command"], strict=True),
            entry_point=data["project"]["entry_point"],
            libraries=tuple(data["project"]["libraries"]),
        )
        settings = from_plain(SandboxSettings, data["settings"], strict=True)
        return cls(project, replace(settings, notify=notify), data["options"])


class RelayMessage(NamedTuple):
    """One message. `kind` is its type or an error's class name, and `number` identifies its job."""

    kind: str
    text: str = ""
    number: int = 0

    def encode(self) -> bytes:
        """Return the message as one line of JSON."""
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes | str) -> "RelayMessage":
        """Read a message from one line of JSON."""
        kind, text, number = json.loads(line)
        return cls(str(kind), str(text), int(number))

    @classmethod
    def from_job(cls, job: Job, number: int = 0) -> "RelayMessage":
        """Return the message that asks for a job to be run."""
        return cls("job", protocol.encode(job).decode(), number)

    @classmethod
    def from_error(cls, error: EvolveError, number: int = 0) -> "RelayMessage":
        """Return the message that reports an error."""
        name = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "ExecutionError")
        return cls(name, str(error), number)

    def to_error(self) -> EvolveError:
        """Return the exception that an error message stands for."""
        return _ERRORS.get(self.kind, ExecutionError)(self.text)

    def to_evaluation(self) -> Evaluation:
        """Return the evaluation in an answer, or raise the error that the answer stands for."""
        if self.kind != "evaluation":
            raise self.to_error()
        with suppress(protocol.ProtocolError):
            if isinstance(evaluation := protocol.decode(self.text.encode()), Evaluation):
                return evaluation
        raise SandboxError("The sandbox sent a malformed answer.")


async def answer_request(executor: Executor, request: RelayMessage) -> RelayMessage:
    """Run the job in `request`, and return the message with its evaluation or its error."""
    job = protocol.decode(request.text.encode())
    assert isinstance(job, Job)
    try:
        return RelayMessage("evaluation", protocol.encode(await executor.run(job)).decode(), request.number)
    except EvolveError as error:
        return RelayMessage.from_error(error, request.number)


async def serve(
    executor: Executor, requests: AsyncIterable[RelayMessage], send: Callable[[RelayMessage], None]
) -> None:
    """Enter `executor`, and answer until the requests end."""
    running: dict[int, asyncio.Task[None]] = {}

    async def reply(request: RelayMessage) -> None:
        try:
            send(await answer_request(executor, request))
        except Exception as error:  # The caller would wait for ever.
            send(RelayMessage.from_error(SandboxError(f"The executor failed: {error!r}"), request.number))
        finally:
            del running[request.number]

    async with executor:
        send(RelayMessage("ready"))
        try:
            async for request in requests:
                if request.kind == "job":
                    running[request.number] = asyncio.create_task(reply(request))
                    await asyncio.sleep(0)  # A task that is cancelled before it starts skips its `finally`.
                elif request.number in running:
                    running[request.number].cancel()
        finally:
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)


class CoordinatorConnection:
    """A driver's connection to the coordinator, over the driver's standard input and output."""

    def __init__(self) -> None:
        self._incoming, self._outgoing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._requests: asyncio.Queue[RelayMessage] = asyncio.Queue()
        self.scratch = Path(sys.argv[1])
        self.remote_run = RemoteRun.decode(RelayMessage.decode(self._incoming.readline()).text, self.notify)

    def send(self, message: RelayMessage) -> None:
        """Send a message to the coordinator, unless it has disconnected."""
        with suppress(OSError):  # It has hung up, which `drive` acts on.
            self._outgoing.write(message.encode())
            self._outgoing.flush()

    def notify(self, text: str) -> None:
        """Have the coordinator show the user one line."""
        self.send(RelayMessage("notice", text))

    async def requests(self) -> AsyncIterator[RelayMessage]:
        """Yield the coordinator's messages as they arrive."""
        while True:
            yield await self._requests.get()

    def drive(self, work: Callable[["CoordinatorConnection"], Coroutine[Any, Any, None]]) -> NoReturn:
        """Run `work`, cancel it when the coordinator disconnects, and then end this process."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(work(self))
        threading.Thread(target=self._listen, args=(loop, task), daemon=True).start()
        try:
            loop.run_until_complete(task)
        except asyncio.CancelledError:
            pass
        except EvolveError as error:
            self.send(RelayMessage.from_error(error))
        except Exception:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(0)  # A library's threads may be blocked, and its finalizers would stop things a second time.

    def _listen(self, loop: asyncio.AbstractEventLoop, task: "asyncio.Task[None]") -> None:
        """Queue the coordinator's messages. When they end, cancel `task` and give it a limited time to clean up."""
        with suppress(OSError, ValueError):
            for line in self._incoming:
                loop.call_soon_threadsafe(self._requests.put_nowait, RelayMessage.decode(line))
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(_CLEANUP_SECONDS)
        os._exit(1)
