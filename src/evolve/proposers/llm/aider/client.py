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
from evolve.proposers.llm.reply import Message
from evolve.text import last_line

_WORKER = Path(__file__).with_name("worker.py")
_LONGEST_LINE = 256 << 20
_START_SECONDS, _CALL_SECONDS = 180, 30
_SHARED: dict[asyncio.AbstractEventLoop, "Aider"] = {}


class Aider:
    """One warm worker, which is replaced if it dies."""

    def __init__(self, python: Path) -> None:
        self._python = python
        self._home = python.parent.parent / "home"
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._version = ""
        self._borrowers = 0

    @classmethod
    def borrowed(cls, python: Path) -> "Aider":
        """The one that all the runs of this event loop share. Each must `give_back`."""
        aider = _SHARED.setdefault(asyncio.get_running_loop(), cls(python))
        aider._borrowers += 1
        return aider

    async def give_back(self) -> None:
        self._borrowers -= 1
        if not self._borrowers:
            del _SHARED[asyncio.get_running_loop()]
            await self.close()

    async def start(self) -> str:
        """Start the worker ahead of its first use. Returns Aider's version."""
        async with self._turn:
            return self._version if self._process else await self._start()

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def apply(self, blocks: str, files: Mapping[str, Sequence[tuple[str, bool]]]) -> dict[str, str]:
        """Each file's new text. The files come in pieces; those marked true are searched first."""
        answer = await self._call({"call": "apply", "reply": blocks, "files": files})
        if "failed" in answer:
            raise RejectedError(f"A SEARCH block matches no lines of the code:\n{answer['failed'][:500].rstrip()}")
        return dict(answer["files"])

    async def prompt(self, instruction: str, files: Mapping[str, str]) -> list[Message]:
        """What Aider asks the model, to have `instruction` carried out."""
        answer = await self._call({"call": "prompt", "instruction": instruction, "files": files})
        return [Message(message["role"], message["content"]) for message in answer["messages"]]

    async def _call(self, request: Mapping[str, Any]) -> dict[str, Any]:
        async with self._turn:
            answer = await self._exchange(request) or await self._exchange(request)
        if not answer or "error" in answer:
            raise RejectedError(f"Aider could not handle the reply: {answer.get('error', 'its worker died twice')}.")
        return answer

    async def _exchange(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Empty if the worker died."""
        if self._process is None:
            await self._start()
        assert self._process and self._process.stdin
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return await self._answer(_CALL_SECONDS)

    async def _answer(self, seconds: float) -> dict[str, Any]:
        assert self._process and self._process.stdout
        line = b""
        try:
            with suppress(asyncio.TimeoutError):
                line = await asyncio.wait_for(self._process.stdout.readline(), seconds)
        finally:
            if not line.endswith(b"\n"):  # Also on cancelling: a late answer must not reach the next caller.
                await self.close()
        return dict(json.loads(line)) if line.endswith(b"\n") else {}

    async def _start(self) -> str:
        environment = {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "SYSTEMROOT") if name in os.environ
        }
        environment.update(HOME=str(self._home), USERPROFILE=str(self._home), LITELLM_LOCAL_MODEL_COST_MAP="True")
        log = self._home / "worker.log"
        try:
            self._home.mkdir(exist_ok=True)
            with log.open("wb") as output:
                self._process = await asyncio.create_subprocess_exec(
                    *(self._python, "-I", _WORKER),  # Without -I, `evolve/aider.py` could stand in for Aider.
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
        if hello := await self._answer(_START_SECONDS):
            self._version = str(hello["version"])
            return self._version
        said = last_line(log.read_text(errors="replace"))
        raise AiderError(f"Aider could not be started ({said}). Delete {self._home.parent} to have it installed again.")
