"""Phrases that several kinds of message and prompt share."""

import posixpath
import re
from collections.abc import Iterator, Sequence

CHARACTERS_IN_A_TOKEN = 4
_MOST_LISTED = 5
_GAP = "[...]"
_TOP_LEVEL_START = re.compile(r"(?<=\n\n)(?=[^\s)\]}])")
_CLASS_START = re.compile(r"(?:[^\n]*\n){0,10}?(?:\w+ ){0,4}(?:class|impl)\b[^\n]*\n(?:\S[^\n]*\n|\n){0,4}([ \t]+)\S")


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 file` or `1,200 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def list_some(names: Sequence[str]) -> str:
    """Join the first few names for a message, and say how many more there are."""
    first = ", ".join(names[:_MOST_LISTED])
    return f"{first} and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else first


def first_line(text: str) -> str:
    """Return a text's first line."""
    return text.strip().partition("\n")[0]


def last_line(text: str) -> str:
    """Return a text's last line. In a traceback, that is the exception."""
    return text.strip().rpartition("\n")[2]


def format_code_block(path: str, text: str) -> str:
    """Return a file's path, followed by its text in a Markdown code block."""
    fence = "`" * (4 if "```" in text else 3)
    suffix = posixpath.splitext(path)[1][1:]
    return f"{path}\n{fence}{'python' if suffix == 'py' else suffix}\n{text.rstrip()}\n{fence}\n".lstrip("\n")


def shorten(text: str, limit: int) -> str:
    """Return a text, or only its start and end if it is longer than `limit`. It is cut between lines, or else words."""
    if len(text) <= limit:
        return text
    return f"\n{_GAP}\n".join(take_ends(text, limit)) if limit > 1 else ""


def take_ends(text: str, limit: int) -> tuple[str, str]:
    """Return the start and the end of a longer text, in `limit` characters together, as whole lines or else words."""
    half = limit // 2
    return _drop_last_part(text[: half + 1]), _drop_last_part(text[-half - 1 :][::-1])[::-1]


def _drop_last_part(text: str) -> str:
    """Remove the last line, or else the last word, unless that is over half of the text."""
    end = next((end for mark in "\n " if (end := text.rfind(mark)) >= len(text) // 2), -1)
    return text[:end]


def shorten_code(text: str, limit: int) -> str:
    """Return a file of any language without the top-level definitions, or paragraphs, that do not fit in `limit`."""
    if len(text) <= limit:
        return text
    kept, room = [""], limit
    for part in _split_into_units(text, limit):
        if len(part) <= room:
            kept.append(part)
            room -= len(part)
        elif kept[-1] != f"{_GAP}\n\n":
            kept.append(f"{_GAP}\n\n")
    return "".join(kept) if room < 0.9 * limit else shorten(text, limit)


def _split_into_units(text: str, limit: int) -> Iterator[str]:
    """Yield the top-level parts of a file. A class that is longer than `limit` is divided into its members."""
    for part in _TOP_LEVEL_START.split(text):
        if len(part) > limit and (start := _CLASS_START.match(part)):
            yield from re.split(rf"(?<=\n\n)(?={start[1]}[^\s)\]}}])", part)
        else:
            yield part
