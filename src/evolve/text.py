"""Phrases that several kinds of message and prompt share."""

from pathlib import PurePosixPath

CHARACTERS_IN_A_TOKEN = 4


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
    """Return a text, or only its start and end if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[...]\n{text[-(limit // 2) :]}" if limit > 1 else ""
