"""Makes text from a sandbox fit to store and show: no secrets, paths relative to the project, a bounded length."""

import os
from collections.abc import Iterable

from evolve.masking import Mask

OUTPUT_CHARACTERS = 8000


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
        return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-(limit // 2) :]}"


class OutputBuffer:
    """Keeps the head and the tail of what an evaluation prints."""

    def __init__(self, redact: Redactor) -> None:
        self._redact = redact
        self._kept = OUTPUT_CHARACTERS // 2 + redact.longest_secret
        self._head = self._tail = b""
        self.size = 0

    def add(self, chunk: bytes) -> None:
        """Add a chunk of output."""
        room = self._kept - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._kept :]
        self.size += len(chunk)

    def render(self) -> str:
        """Return the redacted output, with a note where its middle was left out."""
        if self.size <= 2 * self._kept:
            return self._redact((self._head + self._tail).decode(errors="replace"))
        head, tail = (self._redact(part.decode(errors="replace")) for part in (self._head, self._tail))
        edge = self._redact.longest_secret  # A secret that the cut went through is no longer recognised.
        gap = f"\n[... about {self.size - OUTPUT_CHARACTERS:,} bytes left out ...]\n"
        return head[: max(0, len(head) - edge)] + gap + tail[edge:]
