"""Finds a proposal's changes that cannot be kept and that its targets rely on: around marked blocks, or in other files.

The text may be in any language, so a definition is taken to be an unindented line with the lines below it.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from evolve.errors import RejectedError
from evolve.source.decorators import BLOCK_END, BLOCK_START

_WORD = re.compile(r"[^\W\d]\w*")
_COMMENT = re.compile(r"(?:^|\s)(?:#(?!\s*define\b)|//|/\*).*|^\s*(?:\* |--).*")
_DEFINED = re.compile(
    r"\b(?:define|class|struct|enum)\s+(\w+)|(\w+)\s*(?:\[\w*\]\s*)*(?::[^=()]*)?=(?!=)|(\w+)\s*\(|^\s*(\w+)\s*:"
)
_GAP = re.compile(r"^\s*\.\.\.|\.\.\.\s*[\]})]*\s*$")
_BLOCK = re.compile(rf"^([ \t]*)[^\n]*{BLOCK_START}.*?{BLOCK_END}[^\n]*$", re.DOTALL | re.MULTILINE)
_HOLE = "    @block"
"""Stands for a marked block that is inside a definition."""


def require_unused_changes(
    code: Iterable[str], old: Mapping[str, str], new: Mapping[str, str], between: Iterable[str] = ()
) -> None:
    """Raise `RejectedError` if `code` uses a definition that differs between the `old` and `new` text of a file.

    A new text may be only a part of its file. `between` has more text through which the code may use a definition.
    """
    before = {path: _split_definitions(text) for path, text in old.items()}
    after = {path: _split_definitions(text) for path, text in new.items()}
    changed = {path: set(_find_changed_names(before[path], parts)) for path, parts in after.items() if parts}
    if not any(changed.values()):
        return
    every = [each for parts in (*before.values(), *after.values(), *map(_split_definitions, between)) for each in parts]
    used = _follow_words({word for text in code for word in _WORD.findall("\n".join(_list_lines(text)))}, every)
    for path in changed:
        if names := sorted(used & changed[path]):
            raise RejectedError(
                f"The code changes `{names[0]}` in {path}, which is not a target, and then uses it. "
                f"Leave `{names[0]}` as it is, and make the change inside the target."
            )


def list_defined_names(text: str) -> set[str]:
    """Return the names that a text in any language seems to define at its outermost level."""
    return {_name_of(part[0]) for part in _split_definitions(textwrap.dedent(text))} - {""}


def _list_lines(text: str) -> list[str]:
    return [code for line in text.split("\n") if (code := _COMMENT.sub("", line).rstrip())]


def _split_definitions(text: str) -> list[list[str]]:
    """Return the lines of each definition, without comments and marked blocks."""
    parts: list[list[str]] = []
    for line in _list_lines(_BLOCK.sub(lambda block: _HOLE if block[1] else "", text)):
        if not parts or line[0] not in " \t{})]":
            parts.append([])
        parts[-1].append(line)
    return parts


def _name_of(line: str) -> str:
    found = _DEFINED.search(line[:300])
    return "".join(filter(None, found.groups())) if found else ""


def _follow_words(words: set[str], parts: Sequence[list[str]]) -> set[str]:
    """Return the words, with those in the definitions that they name, and so on."""
    by_name: dict[str, list[str]] = {}
    for part in parts:
        by_name.setdefault(_name_of(part[0]), []).extend(line for line in part if _HOLE not in part)
    pending = list(words)
    while pending:
        found = set(_WORD.findall("\n".join(by_name.pop(pending.pop(), ())))) - words
        words, pending = words | found, [*pending, *found]
    return words


def _find_changed_names(old: Sequence[list[str]], new: Sequence[list[str]]) -> Iterator[str]:
    """Yield the name of each definition that is new or different, and of each changed variable beside a block."""

    def squeeze(lines: Iterable[str]) -> str:
        return "".join("".join(line for line in lines if line != _HOLE).split()).replace("'", '"')

    known, known_lines = set(map(squeeze, old)), {squeeze([line]) for part in old for line in part}
    for part in new:
        if squeeze(part) in known or any(map(_GAP.search, part)):
            continue
        if _HOLE in part:
            yield from (_name_of(line) for line in part if "=" in line and squeeze([line]) not in known_lines)
        else:
            yield _name_of(part[0])
