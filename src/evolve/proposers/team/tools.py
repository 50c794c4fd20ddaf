"""The tools that a team's roles can call: the built-in ones, and those of MCP servers.

They run beside Evolve, outside the sandbox.

Their docstrings are what the model is told of them.
"""

import asyncio
import importlib
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from evolve.config_types import McpServer
from evolve.errors import IntegrationError
from evolve.masking import Mask
from evolve.source.holdout_filter import HoldoutFilter

_SECONDS_TO_START = 120
_LAST_WORDS = 500


@dataclass(kw_only=True)
class ToolServer:
    """Entering it connects, and fills in `tools`."""

    name: str
    entry: McpServer
    variables: Mapping[str, str] = field(repr=False)
    folder: Path
    timeout: float
    """Seconds for one call."""
    mask: Mask
    tools: list[Any] = field(default_factory=list)

    async def __aenter__(self) -> None:
        self._ready, self._leaving = asyncio.Event(), asyncio.Event()
        self._holding = asyncio.create_task(self._hold())
        ready = asyncio.create_task(self._ready.wait())
        try:
            await asyncio.wait([ready, self._holding], timeout=_SECONDS_TO_START, return_when=asyncio.FIRST_COMPLETED)
            why = self._holding.result() if self._holding.done() else f"it was silent for {_SECONDS_TO_START} s"
        finally:
            ready.cancel()
            if not self._ready.is_set():
                self._holding.cancel()
                await self.__aexit__()
        if not self._ready.is_set():
            raise IntegrationError(
                f'The MCP server "{self.name}" cannot be used: {why.rstrip(".")}.\nCheck its entry in `mcp_servers`.'
            )

    async def __aexit__(self, *exception: object) -> None:
        self._leaving.set()
        await asyncio.gather(self._holding, return_exceptions=True)

    async def _hold(self) -> str:
        """The client must be left by the task that entered it, which a run does not promise. Returns what failed."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                await self._connect(log)
            except Exception as error:
                while inner := getattr(error, "exceptions", None):
                    error = inner[0]
                log.seek(0)
                said = self.mask(log.read()).strip()[-_LAST_WORDS:]
                return self.mask(str(error) or type(error).__name__) + f". It said: {said}" * bool(said)
        return ""

    async def _connect(self, log: TextIO) -> None:
        await asyncio.to_thread(importlib.import_module, "mcp")  # Slow, and the original is running.
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        from evolve.proposers.team.react import tool_from

        entry = self.entry
        async with AsyncExitStack() as parts:
            if entry.url:
                headers = {"Authorization": f"Bearer {self.variables[entry.api_key_env]}"} if entry.api_key_env else {}
                http = await parts.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=self.timeout))
                transport = streamable_http_client(entry.url, http_client=http)
            else:
                started = mcp.StdioServerParameters(
                    command=entry.command, args=entry.args, env=dict(self.variables), cwd=self.folder
                )
                transport = mcp.stdio_client(started, log)
            client = await parts.enter_async_context(mcp.Client(transport, read_timeout_seconds=self.timeout))
            page = await client.list_tools()
            listed = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                listed += page.tools
            self.tools = [tool_from(client, each, self.name) for each in listed]
            self._ready.set()
            await self._leaving.wait()


LONGEST_RESULT = 8000
_LONGEST_LINE, _MOST_MATCHES = 400, 60


@dataclass(frozen=True, kw_only=True)
class Tools:
    holdout_filter: HoldoutFilter
    lessons: Callable[[], Sequence[str]]
    tried: Callable[[str], Awaitable[str]]

    async def read_file(self, path: str = "", line: int = 1) -> str:
        """Read a file of the project as it was when the search began, from a line on. A folder, or "", is listed."""
        return await asyncio.to_thread(self._read, path.strip().removeprefix("./").rstrip("/"), line)

    async def search_files(self, text: str, files: str = "*") -> str:
        """Find the project's lines that hold some text, in either case. `files` is a pattern such as *.py."""
        return await asyncio.to_thread(self._search, text.lower(), files)

    def recall_lessons(self) -> str:
        """What this search, or an earlier one like it, has learnt about what gains and what fails."""
        return "\n".join(f"- {lesson}" for lesson in self.lessons()) or "There are no lessons yet."

    async def try_draft(self, code: str = "") -> str:
        """Score whole new definitions of the code in the sandbox. With no code, it scores the team's latest draft."""
        return await self.tried(code)

    def _read(self, path: str, first: int) -> str:
        if path not in self.holdout_filter.paths:
            return self._listing("" if path in ("", ".") else f"{path}/")
        page, room = list[str](), LONGEST_RESULT - 2 * _LONGEST_LINE
        for number, text in self.holdout_filter.lines(path):
            if number >= first and room < 0:
                return "\n".join([*page, f"The file goes on at line {number}."])
            if number >= first:
                page.append(f"{number}: {text[:_LONGEST_LINE]}")
                room -= len(page[-1]) + 1
        return "\n".join(page) or "There is no text there."

    def _listing(self, folder: str) -> str:
        inside = (path.removeprefix(folder) for path in self.holdout_filter.paths if path.startswith(folder))
        entries = dict.fromkeys(folder + "".join(path.partition("/")[:2]) for path in inside)
        return "\n".join(entries) or 'The project has no such file. Read "" to list what it has.'

    def _search(self, wanted: str, files: str) -> str:
        matches = (
            f"{path}:{number}: {text.strip()[:_LONGEST_LINE]}"
            for path in self.holdout_filter.paths
            if (fnmatch(path, files) or fnmatch(path, f"*/{files}")) and self.holdout_filter.may_hold(path, wanted)
            for number, text in self.holdout_filter.lines(path)
            if wanted in text.lower()
        )
        found = list(islice(matches, _MOST_MATCHES))
        more = ["There are more. Narrow the search."] if next(matches, None) else []
        return "\n".join([*found, *more]) or "No line holds that."
