"""Formats text from a user, a model or a test, so that it cannot act as markup or as a command on GitHub."""

import re

_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIECE = re.compile(r"`([^`]+)`([.,;:)]*)(?!\S)|(\S+?)([.,;:)]*)(?!\S)")
_HARMLESS = re.compile(r"\(?(?:[A-Za-z]+(?:['-][A-Za-z]+)*'?|\d{1,6}(?:[.,]\d{1,6})*[%x]?)|→|µs")
_COMMIT_COMMANDS = {
    r"(?<!\w)@+(?=\w)": "",
    r"(#|\bGH-|/issues/|/pull/)(?=\d)": r"\1 ",
    r"\[([^\[\]]*\b(?:skip|no)[ _-]*(?:ci|actions)\b[^\[\]]*|(?:ci|actions)[ _-]*skip)\]": r"(\1)",
    r"(-by|skip-checks):": r"\1",
}
"""Replacements for mentions, references that close an issue, orders to skip CI, and trailers."""


def format_code(text: str) -> str:
    """Format untrusted text as an inline code span."""
    text = escape_invisible(" ".join(text.split())) or " "
    ticks = make_backticks(text, 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def format_prose(text: str, limit: int = 600) -> str:
    """Format untrusted text as one line of prose, cut to `limit` characters.

    Any word that is not plain becomes code, because a backslash stops neither a mention nor a link.
    """
    text = text if len(text) <= limit else f"{text[:limit]} ..."
    return " ".join(
        (word if _HARMLESS.fullmatch(word) else format_code(word or span)) + (after_span or after_word)
        for span, after_span, word, after_word in _PIECE.findall(text)
    )


def format_commit_text(text: str) -> str:
    """Format untrusted text as one line for a commit message, which has no way to quote."""
    text = escape_invisible(" ".join(text.split()))
    for pattern, replacement in _COMMIT_COMMANDS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text


def make_backticks(text: str, fewest: int) -> str:
    """Return a run of backticks that is longer than any in the text, and at least `fewest` long."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def escape_invisible(text: str) -> str:
    """Replace control characters and other invisible characters with escapes."""
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
