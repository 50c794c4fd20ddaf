"""The tools that a team's roles can call: the built-in ones, and those of MCP servers.

They run outside the sandbox. The docstrings of the public methods of `BuiltinTools` are sent to the model.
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
_LOG_END_CHARACTERS = 500

LONGEST_RESULT = 8000
_LONGEST_LINE, _MOST_MATCHES = 400, 60


@dataclass(frozen=True, kw_only=True)
class BuiltinTools:
    """The built-in tools. They never show the holdout."""

    holdout_filter: HoldoutFilter
    lessons: Callable[[], Sequence[str]]
    score_draft: Callable[[str], Awaitable[str]]

    async def read_file(self, path: str = "", line: int = 1) -> str:
        """Read a file of the project as it was when the search began, from a line on. A folder, or "", is listed."""
        return await asyncio.to_thread(self._read_page, path.strip().removeprefix("./").rstrip("/"), line)

    async def search_files(self, text: str, files: str = "*") -> str:
        """Find the project's lines that hold some text, in either case. `files` is a pattern such as *.py."""
        return await asyncio.to_thread(self._search, text.lower(), files)

    def recall_lessons(self) -> str:
        """Recall what this search, or an earlier one like it, has learnt about what gains and what fails."""
        return "\n".join(f"- {lesson}" for lesson in self.lessons()) or "There are no lessons yet."

    async def try_draft(self, code: str = "") -> str:
        """Score whole new definitions of the code in the sandbox. With no code, it scores the team's latest draft."""
        return await self.score_draft(code)

    def _read_page(self, path: str, first: int) -> str:
        """Return a page of a file's numbered lines from line `first`, or the entries of a folder."""
        if path not in self.holdout_filter.paths:
            return self._list_folder("" if path in ("", ".") else f"{path}/")
        page: list[str] = []
        room = LONGEST_RESULT - 2 * _LONGEST_LINE
        for number, text in self.holdout_filter.lines(path):
            if number >= first and room < 0:
                return "\n".join([*page, f"The file goes on at line {number}."])
            if number >= first:
                page.append(f"{number}: {text[:_LONGEST_LINE]}")
                room -= len(page[-1]) + 1
        return "\n".join(page) or "There is no text there."

    def _list_folder(self, folder: str) -> str:
        inside = (path.removeprefix(folder) for path in self.holdout_filter.paths if path.startswith(folder))
        entries = dict.fromkeys(folder + "".join(path.partition("/")[:2]) for path in inside)
        return "\n".join(entries) or 'The project has no such file. Read "" to list what it has.'

    def _search(self, wanted: str, files: str) -> str:
        """Return the lines that contain `wanted`, in the files that match the pattern `files`."""
        matches = (
            f"{path}:{number}: {text.strip()[:_LONGEST_LINE]}"
            for path in self.holdout_filter.paths
            if (fnmatch(path, files) or fnmatch(path, f"*/{files}")) and self.holdout_filter.may_contain(path, wanted)
            for number, text in self.holdout_filter.lines(path)
            if wanted in text.lower()
        )
        found = list(islice(matches, _MOST_MATCHES))
        more = ["There are more. Narrow the search."] if next(matches, None) else []
        return "\n".join([*found, *more]) or "No line holds that."


@dataclass(kw_only=True)
class ToolServer:
    """A connection to an MCP server. Entering it connects to the server and fills in `tools`."""

    name: str
    entry: McpServer
    variables: Mapping[str, str] = field(repr=False)
    folder: Path
    timeout: float
    """The most seconds that one call may take."""
    mask: Mask
    tools: list[Any] = field(default_factory=list)

    async def __aenter__(self) -> None:
        self._ready, self._leaving = asyncio.Event(), asyncio.Event()
        self._connection_task = asyncio.create_task(self._keep_connected())
        ready = asyncio.create_task(self._ready.wait())
        try:
            await asyncio.wait(
                [ready, self._connection_task], timeout=_SECONDS_TO_START, return_when=asyncio.FIRST_COMPLETED
            )
            why = (
                self._connection_task.result()
                if self._connection_task.done()
                else f"it was silent for {_SECONDS_TO_START} s"
            )
        finally:
            ready.cancel()
            if not self._ready.is_set():
                self._connection_task.cancel()
                await self.__aexit__()
        if not self._ready.is_set():
            raise IntegrationError(
                f'The MCP server "{self.name}" cannot be used: {why.rstrip(".")}.\nCheck its entry in `mcp_servers`.'
            )

    async def __aexit__(self, *exception: object) -> None:
        self._leaving.set()
        await asyncio.gather(self._connection_task, return_exceptions=True)

    async def _keep_connected(self) -> str:
        """Keep the connection open until exit, and return a description of any failure.

        This runs as its own task, because the MCP client must be closed by the task that opened it.
        """
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                await self._connect(log)
            except Exception as error:
                while inner := getattr(error, "exceptions", None):
                    error = inner[0]
                log.seek(0)
                said = self.mask(log.read()).strip()[-_LOG_END_CHARACTERS:]
                cause = self.mask(str(error) or type(error).__name__)
                return f"{cause}. It said: {said}" if said else cause
        return ""

    async def _connect(self, log: TextIO) -> None:
        """Connect, list the server's tools, and wait for exit. The server's standard error goes to `log`."""
        await asyncio.to_thread(importlib.import_module, "mcp")  # A slow import must not block the event loop.
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        from evolve.proposers.team.react import wrap_mcp_tool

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
            self.tools = [wrap_mcp_tool(client, each, self.name) for each in listed]
            self._ready.set()
            await self._leaving.wait()
