"""The client of the Aider worker."""

import asyncio
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evolve.errors import AiderError, RejectedError
from evolve.proposers.llm.reply import EditBlock, Message
from evolve.text import last_line

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
_LONGEST_LINE = 256 << 20
_START_SECONDS, _CALL_SECONDS = 180, 30
_SHARED: dict[asyncio.AbstractEventLoop, "Aider"] = {}


class AmbiguousEditError(RejectedError):
    """An edit block matches in several places."""


class Aider:
    """Keeps one Aider worker process running, and replaces it if it dies."""

    def __init__(self, python: Path) -> None:
        self._python = python
        self._home = python.parent.parent / "home"
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()
        self._version = ""
        self.users = 0

    @classmethod
    def acquire(cls, python: Path) -> "Aider":
        """Return the instance that all runs on this event loop share. Each caller must later call `release`."""
        aider = _SHARED.setdefault(asyncio.get_running_loop(), cls(python))
        aider.users += 1
        return aider

    async def release(self) -> None:
        """Stop using the shared instance. The last user's call stops the worker."""
        self.users -= 1
        if not self.users:
            del _SHARED[asyncio.get_running_loop()]
            await self.close()

    async def start(self) -> str:
        """Start the worker ahead of its first use, and return Aider's version."""
        async with self._lock:
            return self._version if self._process else await self._start()

    async def close(self) -> None:
        """Stop the worker."""
        process, self._process = self._process, None
        if process:
            _kill(process)
            await process.communicate()

    async def apply(
        self, blocks: Sequence[EditBlock], files: Mapping[str, Sequence[tuple[str, bool]]]
    ) -> dict[str, str]:
        """Apply edit blocks, each labelled with one of the paths or with nothing, and return each file's new text.

        Raises `RejectedError` if a block matches nothing, and `AmbiguousEditError` if it matches in several places.
        Each file is given in pieces, and the pieces marked true are searched first.
        """
        edits = [(block.label, block.search, block.replace) for block in blocks]
        answer = await self._call({"call": "apply", "blocks": edits, "files": files})
        if "ambiguous" in answer:
            raise AmbiguousEditError(
                "A SEARCH block matches the code in more than one place. Quote enough lines to tell which is meant:\n"
                + answer["ambiguous"][:500].rstrip()
            )
        if "failed" in answer:
            raise RejectedError(f"A SEARCH block matches no lines of the code:\n{answer['failed'][:500].rstrip()}")
        return dict(answer["files"])

    async def build_prompt(self, instruction: str, files: Mapping[str, str]) -> list[Message]:
        """Return the messages with which Aider would ask a model to carry out `instruction` on `files`."""
        answer = await self._call({"call": "prompt", "instruction": instruction, "files": files})
        return [Message(message["role"], message["content"]) for message in answer["messages"]]

    async def _call(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return the worker's answer to a request. If the worker dies, try once more with a new one."""
        async with self._lock:
            answer = await self._exchange(request) or await self._exchange(request)
        if not answer or "error" in answer:
            raise RejectedError(f"Aider could not handle the reply: {answer.get('error', 'its worker died twice')}.")
        return answer

    async def _exchange(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send one request, and return the answer. It is empty if the worker died."""
        if self._process is None:
            await self._start()
        assert self._process and self._process.stdin
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return await self._read_answer(_CALL_SECONDS if request["call"] == "apply" else _START_SECONDS)

    async def _read_answer(self, seconds: float) -> dict[str, Any]:
        """Read one answer. If none comes within `seconds`, stop the worker and return an empty one."""
        assert self._process and self._process.stdout
        line, deadline = b"", asyncio.get_running_loop().call_later(seconds, _kill, self._process)
        try:
            line = await self._process.stdout.readline()
        finally:
            deadline.cancel()
            if not line.endswith(b"\n"):  # Also on cancelling: a late answer must not reach the next caller.
                await self.close()
        return dict(json.loads(line)) if line.endswith(b"\n") else {}

    async def _start(self) -> str:
        """Start a worker that has none of the user's keys, and return Aider's version."""
        environment = {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "SYSTEMROOT") if name in os.environ
        }
        environment.update(HOME=str(self._home), USERPROFILE=str(self._home), LITELLM_LOCAL_MODEL_COST_MAP="True")
        log = self._home / "worker.log"
        try:
            self._home.mkdir(exist_ok=True)
            with log.open("wb") as output:
                self._process = await asyncio.create_subprocess_exec(
                    *(self._python, "-I", WORKER_SCRIPT),  # Without -I, a nearby module could shadow Aider's.
                    cwd=self._home,
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    limit=_LONGEST_LINE,
                    start_new_session=True,
                )
        except OSError as error:
            raise AiderError(f"Aider could not be started: {error}.") from error
        if hello := await self._read_answer(_START_SECONDS):
            self._version = str(hello["version"])
            return self._version
        cause = last_line(log.read_text(errors="replace"))
        raise AiderError(
            f"Aider could not be started ({cause}). Delete {self._home.parent} to have it installed again."
        )


def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
