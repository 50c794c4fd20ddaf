"""Makes text from a sandbox fit to store and show: no secrets, paths relative to the project, a bounded length."""

import os
from collections.abc import Iterable

from evolve.masking import Mask
from evolve.text import take_ends

OUTPUT_CHARACTERS = 8000
START_MARK = b"\0The entry point starts.\0"
"""A child writes this among its output, to have all that came before it dropped."""


class Redactor:
    """Masks secrets in text, and makes paths relative to the project.

    `secrets` are the names of environment variables.
    """

    def __init__(self, view: str, secrets: Iterable[str]) -> None:
        values = [os.environ.get(name, "") for name in secrets]
        self._view = view + "/"
        self._mask = Mask(values)
        self.longest_secret = max((len(os.fsencode(value)) for value in values), default=0)

    def __call__(self, text: str, limit: int | None = None) -> str:
        """Return the redacted text. If it is longer than `limit` characters, its middle is left out."""
        text = self._mask(text).replace(self._view, "").encode(errors="backslashreplace").decode()
        if limit is None or len(text) <= limit:
            return text
        head, tail = take_ends(text, limit)
        return f"{head}\n[... {len(text) - len(head) - len(tail):,} characters left out ...]\n{tail}"


class OutputBuffer:
    """Keeps the head and the tail of what an evaluation prints."""

    def __init__(self, redact: Redactor, *, needs_mark: bool = False) -> None:
        """With `needs_mark`, output that has no `START_MARK` is dropped as a whole."""
        self._redact = redact
        self._needs_mark = needs_mark
        self._kept = OUTPUT_CHARACTERS // 2 + redact.longest_secret
        self._head = self._tail = self._latest = b""
        self.size = 0

    def go_on_from(self, earlier: "OutputBuffer") -> None:
        """Start with the output that another buffer holds, which has no `START_MARK`."""
        self._head, self._tail, self.size = earlier._head, earlier._tail, earlier.size  # noqa: SLF001

    def add(self, chunk: bytes) -> None:
        """Add a chunk of output."""
        _, mark, after = (joined := self._latest + chunk).rpartition(START_MARK)  # Two chunks may share the mark.
        self._latest = joined[1 - len(START_MARK) :]
        if mark:
            chunk, self._head, self._tail, self.size, self._needs_mark = after, b"", b"", 0, False
        room = self._kept - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._kept :]
        self.size += len(chunk)

    def render(self) -> str:
        """Return the redacted output, with a note where its middle was left out."""
        if self._needs_mark:
            return ""
        if self.size <= 2 * self._kept:
            return self._redact((self._head + self._tail).decode(errors="replace"))
        head, tail = (self._redact(part.decode(errors="replace")) for part in (self._head, self._tail))
        edge = self._redact.longest_secret  # A secret that the cut went through is no longer recognised.
        gap = f"\n[... about {self.size - OUTPUT_CHARACTERS:,} bytes left out ...]\n"
        return head[: max(0, len(head) - edge)] + gap + tail[edge:]
