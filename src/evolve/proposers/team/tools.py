"""The tools that every team has. Their docstrings are what the model is told of them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import islice

from evolve.source.veil import Veil

LONGEST_RESULT = 8000
_LONGEST_LINE, _MOST_MATCHES = 400, 60


@dataclass(frozen=True, kw_only=True)
class Tools:
    veil: Veil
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
        if path not in self.veil.paths:
            return self._listing("" if path in ("", ".") else f"{path}/")
        page, room = list[str](), LONGEST_RESULT - 2 * _LONGEST_LINE
        for number, text in self.veil.lines(path):
            if number >= first and room < 0:
                return "\n".join([*page, f"The file goes on at line {number}."])
            if number >= first:
                page.append(f"{number}: {text[:_LONGEST_LINE]}")
                room -= len(page[-1]) + 1
        return "\n".join(page) or "There is no text there."

    def _listing(self, folder: str) -> str:
        inside = (path.removeprefix(folder) for path in self.veil.paths if path.startswith(folder))
        entries = dict.fromkeys(folder + "".join(path.partition("/")[:2]) for path in inside)
        return "\n".join(entries) or 'The project has no such file. Read "" to list what it has.'

    def _search(self, wanted: str, files: str) -> str:
        matches = (
            f"{path}:{number}: {text.strip()[:_LONGEST_LINE]}"
            for path in self.veil.paths
            if (fnmatch(path, files) or fnmatch(path, f"*/{files}")) and self.veil.may_hold(path, wanted)
            for number, text in self.veil.lines(path)
            if wanted in text.lower()
        )
        found = list(islice(matches, _MOST_MATCHES))
        more = ["There are more. Narrow the search."] if next(matches, None) else []
        return "\n".join([*found, *more]) or "No line holds that."
