"""Reading a reply generously: with or without field tags, fences, reasoning and chatter."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from evolve.errors import RejectedError
from evolve.program import Usage
from evolve.source.syntax import split_lines, with_plain_line_ends

MAX_REPLY_CHARACTERS = 1_000_000
MAX_PIECES = 200

_THOUGHT = "think|thinking|thought|reasoning"
_OPENS_THOUGHT = re.compile(rf"\s*<({_THOUGHT})>", re.I)
_STRAY_END_OF_THOUGHT = re.compile(r"^[ \t]*</think>|</think>[ \t]*$", re.I | re.M)
_TAG = re.compile(
    r"^[ \t]*(?:</?(?:suggestion|edits)>|\[\[ ## (?:suggestion|edits|completed) ## \]\])"
    r"|</(?:suggestion|edits)>[ \t]*$",
    re.I | re.M,
)
_SUGGESTION = re.compile(r"<suggestion>|\[\[ ## suggestion ## \]\]", re.I)
_FENCE = re.compile(r"([ \t]*)(`{3,20}|~{3,20})([^`\n]*)$")
_FENCE_ALONE = re.compile(r"^[ \t]*(?:<edits>)?```", re.M)
_OPENING_AFTER_WORDS = re.compile(r"([\w:.!]) ?(```\w{1,20})$", re.M)
_CLOSING_AFTER_CODE = re.compile(r"(?<=[^`\s])```$", re.M)
_TAGS_IN_A_ROW = re.compile(r"</suggestion>[ \t]*<edits>", re.I)
_SEARCH = re.compile(r"\s*<{4,9} ?SEARCH>?\s*$", re.I)
_DIVIDER = re.compile(r"\s*={5,9}\s*$")
_REPLACE = re.compile(r"\s*>{4,9} ?REPLACE\s*$", re.I)
_TOP = 10
_NUMBER = r"(-?\d{1,4}(?:\.\d{1,6})?)(?:[*_ ]*(?:/|out of) *(\d{1,4}))?"
_STATED = re.compile(rf"\bscore\b[*_\"' ]*(?:is|of|[:=>])[*_\"':\s]{{0,20}}{_NUMBER}(?![\d-]|[.,]\d)", re.IGNORECASE)
_SCORE_ALONE = re.compile(rf"[*_\s]*{_NUMBER}[*_.\s]*")


class RefusedError(RejectedError):
    """The server will not take this prompt, though it may take others."""


class UnansweredError(Exception):
    """A try has failed, in a request that was not to be tried again."""


class TooLongError(RefusedError):
    """The server says that the prompt does not fit."""


class Message(NamedTuple):
    role: str
    text: str
    stable_start: str = ""
    """The start of the text that later prompts repeat, which a provider can cache."""


def transcript(messages: Sequence[Message]) -> str:
    """A prompt as it is stored."""
    return "\n\n".join(f"[{message.role}]\n{message.text}" for message in messages)


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    prompt: str = ""
    cut_off: bool = False
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Block:
    """A SEARCH/REPLACE block."""

    label: str
    """The words just above it, where a file's name may be."""
    search: str
    replace: str


@dataclass(frozen=True, kw_only=True)
class Fenced:
    label: str = ""
    """The line above the fence, and the words on it."""
    language: str = ""
    text: str
    closed: bool = True


@dataclass(frozen=True, kw_only=True)
class Reading:
    idea: str
    blocks: tuple[Block, ...]
    fenced: tuple[Fenced, ...]
    bare: str
    """What stands outside the suggestion, with no tags."""
    unfinished_block: bool = False


def read(text: str) -> Reading:
    if len(text) > MAX_REPLY_CHARACTERS:
        raise RejectedError(f"The reply is past the limit of {MAX_REPLY_CHARACTERS:,} characters.")
    text = _without_reasoning(with_plain_line_ends(text).lstrip("\ufeff"))
    if not text.strip():
        raise RejectedError("The reply is empty.")
    text = _untangled(text)
    suggestion, rest = _fields(text)
    blocks, outside, unfinished = _blocks(split_lines(_TAG.sub("\n", text) + "\n"))
    fenced, prose = _fences(outside)
    if len(blocks) + len(fenced) > MAX_PIECES:
        raise RejectedError(f"The reply is past the limit of {MAX_PIECES} pieces of code.")
    idea = suggestion or (
        prose.rstrip().removesuffix(blocks[0].label) if blocks and _is_a_word(blocks[0].label) else prose
    )
    return Reading(
        idea=idea.strip(),
        blocks=tuple(blocks),
        fenced=tuple(fenced),
        bare=rest,
        unfinished_block=unfinished,
    )


def read_code(reply: Reply) -> Reading:
    """Of a reply that was cut off, only closed fences count: half a function may well parse."""
    reading = read(reply.text)
    closed = tuple(fence for fence in reading.fenced if fence.closed)
    return replace(reading, fenced=closed, bare="") if reply.cut_off else reading


def _untangled(text: str) -> str:
    """The same reply with no wrapping around it, and with its tags and fences on lines of their own."""
    first, _, rest = text.strip().partition("\n")
    if _FENCE.match(first) and rest.lstrip().startswith(("<suggestion>", "<edits>", '{"', "{\n")):
        inner = rest.rstrip("`~")
        text = inner if inner.lstrip().startswith("<") or _from_json(inner) else text
    text = _from_json(text) or text
    text = _TAGS_IN_A_ROW.sub("\n</suggestion>\n<edits>\n", text)
    if text.count("```") != len(_FENCE_ALONE.findall(text)):
        text = _OPENING_AFTER_WORDS.sub(r"\1\n\2", text)
    if len(_FENCE_ALONE.findall(text)) % 2:
        text = _CLOSING_AFTER_CODE.sub("\n```", text, 1)
    return text


def _from_json(text: str) -> str | None:
    try:
        fields = json.loads(text, strict=False)
        return f"<suggestion>\n{fields.get('suggestion', '')}\n</suggestion>\n<edits>\n{fields['edits'] + ''}\n</edits>"
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _is_a_word(label: str) -> bool:
    return len(label.split()) == 1


def _without_reasoning(text: str) -> str:
    """Only tags before the answer are reasoning: code may hold the same words."""
    position = 0
    while opened := _OPENS_THOUGHT.match(text, position):
        closed = re.compile(rf"</{opened[1]}>", re.I).search(text, opened.end())
        if not closed:
            raise RejectedError(
                "The reply ends inside its reasoning, before any answer. A higher `max_tokens` may help."
            )
        position = closed.end()
    if not position and (stray := _STRAY_END_OF_THOUGHT.search(text)):  # Some chat templates open the tag themselves.
        position = stray.end() if text.count("```", 0, stray.start()) % 2 == 0 else 0
    return text[position:]


def _fields(text: str) -> tuple[str, str]:
    opened = _SUGGESTION.search(text)
    if not opened:
        return "", _TAG.sub("", text)
    inner = text[opened.end() :]
    closed = re.search(r"</suggestion>|<edits>|\[\[ ## ", inner, re.I)
    suggestion, rest = (inner[: closed.start()], inner[closed.start() :]) if closed else (inner, inner)
    return suggestion, _TAG.sub("", re.sub(r"(?i)^</suggestion>\s*", "", rest))


def _blocks(lines: list[str]) -> tuple[list[Block], list[str], bool]:
    """The blocks, the lines outside them, and whether the last one never ends."""
    blocks, label = [], ""
    outside: list[str] = []
    parts: list[list[str]] = []
    fresh = 0
    for line in lines:
        if _SEARCH.match(line):
            words = [above for above in outside[fresh:][-4:] if above.strip(" \t\n`")]
            named = [above for above in words if not _FENCE.match(above.rstrip()) or "." in above]
            label, parts = (named[-1].strip() if named else label), [[]]
        elif not parts:
            outside.append(line)
        elif len(parts) == 1 and _DIVIDER.match(line):
            parts.append([])
        elif len(parts) == 2 and _REPLACE.match(line):
            blocks.append(Block(label=label, search="".join(parts[0]), replace="".join(parts[1])))
            parts, fresh = [], len(outside)
        else:
            parts[-1].append(line)
    return blocks, outside, any(line.strip(" \t\n`") for part in parts for line in part) or (bool(parts) and not blocks)


def _fences(lines: list[str]) -> tuple[list[Fenced], str]:
    """The fenced code, and the words before the first fence."""
    found, prose, above = [], [], ""
    rest = iter(lines)
    for line in rest:
        if opened := _FENCE.match(line.rstrip()):
            margin, fence, info = opened.groups()
            body, closed = _until_closed(rest, fence, len(margin))
            text = "".join(inner.removeprefix(margin) for inner in body)
            if text.strip():
                language = re.split(r"[\s:]", info.strip().lower())[0]
                found.append(Fenced(label=f"{above} {info}", language=language, text=text, closed=closed))
            above = ""
        elif line.strip():
            above = line.strip()
            prose += [line] * (not found)
    return found, "".join(prose)


def _until_closed(lines: Iterator[str], fence: str, margin: int) -> tuple[list[str], bool]:
    body: list[str] = []
    depth = 0
    for line in lines:
        inner = _FENCE.match(line.rstrip())
        if inner and inner[2].startswith(fence) and len(inner[1]) < margin + 4:
            depth += 1 if inner[3].strip() else -1  # A fence that names a language opens an example inside the code.
            if depth < 0:
                return body, True
        body.append(line)
    return body, False


def read_score(reply: Reply) -> float | None:
    text = read(reply.text).bare.strip()
    alone = _SCORE_ALONE.fullmatch(text.rpartition("\n")[2][-100:])
    found = [*_STATED.finditer(text), *([alone] if alone else [])]
    if reply.cut_off or not found or int(found[-1][2] or _TOP) != _TOP:
        return None
    score = float(found[-1][1])
    return score if 0 <= score <= _TOP else None
