"""The messages between the coordinator, a driver and a remote machine.

It is JSON, since that process may be another Python.

An `order` is answered by `ready`, and each `job` by an `evaluation` or an error with its number. An error with no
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
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from evolve.errors import EvolveError, ExecutionError, InvalidConfigError, SandboxError
from evolve.executor.base import Executor, SandboxSettings
from evolve.executor.worker import protocol
from evolve.program import Evaluation, Job
from evolve.source.project import Command, Project
from evolve.source.snapshot import Snapshot


@dataclass(frozen=True)
class RemoteRun:
    project: Project
    settings: SandboxSettings
    options: Mapping[str, Any]
    """The back end's own."""

    def encode(self) -> str:
        project, snapshot = self.project, self.project.snapshot
        names = [each.name for each in fields(self.settings) if each.name != "notify"]
        plain = {
            "snapshot": {"root": snapshot.root, "folder": snapshot.folder, "linked": snapshot.linked},
            "command": asdict(project.command),
            "project": {"entry_point": project.entry_point, "libraries": project.libraries},
            "settings": {name: getattr(self.settings, name) for name in names} | {"env": dict(self.settings.env)},
            "options": dict(self.options),
        }
        return json.dumps(plain, default=str)

    @classmethod
    def decode(cls, text: str, notify: Callable[[str], None]) -> "RemoteRun":
        plain = json.loads(text)
        parts = ("snapshot", "command", "project", "settings")
        snapshot, command, project, settings = (_with_tuples(plain[part]) for part in parts)
        snapshot |= {"root": Path(snapshot["root"]), "folder": Path(snapshot["folder"]), "hashes": {}}
        settings["read_paths"] = tuple(map(Path, settings["read_paths"]))
        return cls(
            Project(snapshot=Snapshot(**snapshot), command=Command(**command), **project),
            SandboxSettings(notify=notify, **settings),
            plain["options"],
        )


def _with_tuples(plain: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()}


_ERRORS = {kind.__name__: kind for kind in (SandboxError, ExecutionError, InvalidConfigError)}


class RelayMessage(NamedTuple):
    kind: str
    text: str = ""
    number: int = 0

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes | str) -> "RelayMessage":
        kind, text, number = json.loads(line)
        return cls(str(kind), str(text), int(number))

    @classmethod
    def of_job(cls, job: Job, number: int = 0) -> "RelayMessage":
        return cls("job", protocol.encode(job).decode(), number)

    @classmethod
    def of_error(cls, error: EvolveError, number: int = 0) -> "RelayMessage":
        name = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "ExecutionError")
        return cls(name, str(error), number)

    def error(self) -> EvolveError:
        return _ERRORS.get(self.kind, ExecutionError)(self.text)

    def evaluation(self) -> Evaluation:
        """What an answer holds, or the error that it stands for, raised."""
        if self.kind != "evaluation":
            raise self.error()
        with suppress(protocol.ProtocolError):
            if isinstance(evaluation := protocol.decode(self.text.encode()), Evaluation):
                return evaluation
        raise SandboxError("The sandbox sent a malformed answer.")


async def answer(executor: Executor, request: RelayMessage) -> RelayMessage:
    job = protocol.decode(request.text.encode())
    assert isinstance(job, Job)
    try:
        return RelayMessage("evaluation", protocol.encode(await executor.run(job)).decode(), request.number)
    except EvolveError as error:
        return RelayMessage.of_error(error, request.number)


async def serve(
    executor: Executor, requests: AsyncIterable[RelayMessage], send: Callable[[RelayMessage], None]
) -> None:
    """Enter `executor`, and answer until the requests end."""
    running: dict[int, asyncio.Task[None]] = {}

    async def reply(request: RelayMessage) -> None:
        try:
            send(await answer(executor, request))
        except Exception as error:  # The caller would wait for ever.
            send(RelayMessage.of_error(SandboxError(f"The executor failed: {error!r}"), request.number))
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


_CLEARING_SECONDS = 25


class Coordinator:
    """The coordinator, as its driver sees it."""

    def __init__(self) -> None:
        self._incoming, self._outgoing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._requests: asyncio.Queue[RelayMessage] = asyncio.Queue()
        self.scratch = Path(sys.argv[1])
        self.order = RemoteRun.decode(RelayMessage.decode(self._incoming.readline()).text, self.notify)

    def send(self, message: RelayMessage) -> None:
        with suppress(OSError):  # It has hung up, which `drive` acts on.
            self._outgoing.write(message.encode())
            self._outgoing.flush()

    def notify(self, text: str) -> None:
        self.send(RelayMessage("notice", text))

    async def requests(self) -> AsyncIterator[RelayMessage]:
        while True:
            yield await self._requests.get()

    def drive(self, work: Callable[["Coordinator"], Coroutine[Any, Any, None]]) -> NoReturn:
        """Run `work`, and cancel it when the coordinator hangs up."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(work(self))
        threading.Thread(target=self._listen, args=(loop, task), daemon=True).start()
        try:
            loop.run_until_complete(task)
        except asyncio.CancelledError:
            pass
        except EvolveError as error:
            self.send(RelayMessage.of_error(error))
        except Exception:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(0)  # A library's threads may be blocked, and its finalizers would stop things a second time.

    def _listen(self, loop: asyncio.AbstractEventLoop, task: "asyncio.Task[None]") -> None:
        with suppress(OSError, ValueError):
            for line in self._incoming:
                loop.call_soon_threadsafe(self._requests.put_nowait, RelayMessage.decode(line))
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(_CLEARING_SECONDS)
        os._exit(1)
