"""Phrases that several kinds of message and prompt share."""

import re
from pathlib import PurePosixPath

CHARACTERS_IN_A_TOKEN = 4
_GAP = "[...]"
_TOP_LEVEL_START = re.compile(r"(?<=\n\n)(?=[^\s)\]}])")


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 file` or `1,200 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def last_line(text: str) -> str:
    """Return a text's last line. In a traceback, that is the exception."""
    return text.strip().rpartition("\n")[2]


def format_code_block(path: str, text: str) -> str:
    """Return a file's path, followed by its text in a Markdown code block."""
    fence = "`" * (4 if "```" in text else 3)
    suffix = PurePosixPath(path).suffix[1:]
    return f"{path}\n{fence}{'python' if suffix == 'py' else suffix}\n{text.rstrip()}\n{fence}\n".lstrip("\n")


def shorten(text: str, limit: int) -> str:
    """Return a text, or only its start and end if it is longer than `limit`. It is cut between lines, or else words."""
    if len(text) <= limit:
        return text
    if (half := limit // 2) < 1:
        return ""
    return f"{_drop_last_part(text[: half + 1])}\n{_GAP}\n{_drop_last_part(text[-half - 1 :][::-1])[::-1]}"


def _drop_last_part(text: str) -> str:
    """Remove the last line, or else the last word, unless that is over half of the text."""
    end = next((end for mark in "\n " if (end := text.rfind(mark)) >= len(text) // 2), -1)
    return text[:end]


def shorten_code(text: str, limit: int) -> str:
    """Return a file of any language without the top-level definitions, or paragraphs, that do not fit in `limit`."""
    if len(text) <= limit:
        return text
    kept, room = [""], limit
    for part in _TOP_LEVEL_START.split(text):
        if len(part) <= room:
            kept.append(part)
            room -= len(part)
        elif kept[-1] != f"{_GAP}\n\n":
            kept.append(f"{_GAP}\n\n")
    return "".join(kept) if room < 0.9 * limit else shorten(text, limit)
