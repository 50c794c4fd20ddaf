"""Phrases that several kinds of message and prompt share."""

from pathlib import PurePosixPath

CHARACTERS_IN_A_TOKEN = 4


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def last_line(text: str) -> str:
    """Of a traceback, the exception."""
    return text.strip().rpartition("\n")[2]


def fenced(path: str, text: str) -> str:
    fence = "`" * (4 if "```" in text else 3)
    suffix = PurePosixPath(path).suffix[1:]
    return f"{path}\n{fence}{'python' if suffix == 'py' else suffix}\n{text.rstrip()}\n{fence}\n".lstrip("\n")


def shortened(text: str, limit: int) -> str:
    """The start and the end of a text that is too long."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[...]\n{text[-(limit // 2) :]}" if limit > 1 else ""
