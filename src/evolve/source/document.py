"""A file that holds targets. It is kept as bytes, so lines that are not replaced stay exactly as they were."""

import codecs
import io
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass

from evolve.errors import InvalidConfigError


@dataclass(frozen=True, order=True)
class Span:
    """Lines `start` to `end`, counted from 0, without `end`."""

    start: int
    end: int


class Document:
    """Reads a file as text with Unix line ends, and writes edits in the file's own encoding and line ends."""

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.content = content
        self.is_python = is_python(path)
        if b"\0" in content:
            raise InvalidConfigError(
                f"{path} is not plain text: it holds zero bytes. If it is UTF-16, save it as UTF-8."
            )
        body = content.removeprefix(codecs.BOM_UTF8)
        self._mark = content[: len(content) - len(body)]
        self._raw = body.splitlines(keepends=True)
        self._newline = next((end for end in (b"\r\n", b"\r") if body and self._raw[0].endswith(end)), b"\n")
        try:
            self._encoding = tokenize.detect_encoding(io.BytesIO(body).readline)[0] if self.is_python else "utf-8"
            errors = "strict" if self.is_python else "surrogateescape"
            self.lines = [line.rstrip(b"\r\n").decode(self._encoding, errors) + "\n" for line in self._raw]
        except (SyntaxError, UnicodeError) as error:
            raise InvalidConfigError(f"Python cannot read {path}: {error}. Save it as UTF-8.") from error

    def text(self, span: Span | None = None) -> str:
        """Return the text of some lines, or of the whole file."""
        return "".join(self.lines[span.start : span.end] if span else self.lines)

    def decode(self, content: bytes) -> str:
        """Decode a version of this file with the file's encoding."""
        return content.decode(self._encoding, "replace")

    def apply_edits(self, edits: Iterable[tuple[Span, str]]) -> bytes:
        """Return the file's bytes with each span's lines replaced. Edits at the same place keep their order."""
        parts, position = [self._mark], 0
        for span, text in sorted(edits, key=lambda edit: edit[0]):
            parts += self._raw[position : span.start]
            parts.append(self._encode(text, span))
            position = span.end
        return b"".join(parts + self._raw[position:])

    def _encode(self, text: str, span: Span) -> bytes:
        """Encode the text that replaces `span`, with the file's own line ends."""
        if span.start < span.end == len(self._raw) and not self._raw[-1].endswith((b"\n", b"\r")):
            text = text.removesuffix("\n")
        errors = "backslashreplace" if self.is_python else "surrogateescape"
        kept = dict(zip(self.lines[span.start : span.end], self._raw[span.start : span.end], strict=True))
        *lines, rest = text.split("\n")
        encoded = []
        for line in lines:
            old = kept.get(line + "\n", b"")  # In a file of mixed line ends, a line that stays keeps its own.
            encoded.append(old if old.endswith((b"\n", b"\r")) else line.encode(self._encoding, errors) + self._newline)
        return b"".join(encoded) + rest.encode(self._encoding, errors)


def is_python(path: str) -> bool:
    """Return whether a path names a Python source file."""
    return path.endswith((".py", ".pyw"))
