"""Messages and replies, and a tolerant parser that accepts replies with or without tags, fences and reasoning."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from evolve.errors import RejectedError
from evolve.program import Usage
from evolve.source.syntax import normalize_line_ends, split_lines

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
_SUGGESTION_ON_ITS_LINE = re.compile(rf"^[ \t]*(?:{_SUGGESTION.pattern})", re.I | re.M)
_EDITS = re.compile(r"^[ \t]*(?:<edits>|\[\[ ## edits ## \]\])", re.I | re.M)
_HUNK = re.compile(r"^@@.*\n", re.M)
_FENCE = re.compile(r"([ \t]*)(`{3,20}|~{3,20})([^`\n]*)$")
_FENCE_ALONE = re.compile(r"^[ \t]*(?:<edits>)?```", re.M)
_OPENING_AFTER_WORDS = re.compile(r"([\w:.!]) ?(```\w{1,20})$", re.M)
_CLOSING_AFTER_CODE = re.compile(r"(?<=[^`\s])```$", re.M)
_TAGS_IN_A_ROW = re.compile(r"</suggestion>[ \t]*<edits>", re.I)
_SEARCH = re.compile(r"\s*<{4,9} ?SEARCH>?\s*$", re.I)
_DIVIDER = re.compile(r"\s*={5,9}\s*$")
_REPLACE = re.compile(r"\s*>{4,9} ?REPLACE\s*$", re.I)
_SHORTEST_IDEA, _LONGEST_IDEA = 80, 3000
_BLOCK_PLACE = "\r\n"
"""A blank line that stands where an edit block was. A reply's own line ends are normalized."""
_TOP_SCORE = 10
_NUMBER = r"(-?\d{1,4}(?:\.\d{1,6})?)(?:[*_ ]*(?:/|out of) *(\d{1,4}))?"
_STATED_SCORE = re.compile(
    rf"\bscore\b[*_\"' ]*(?:is|of|[:=>])[*_\"':\s]{{0,20}}{_NUMBER}(?![\d-]|[.,]\d)", re.IGNORECASE
)
_SCORE_ALONE = re.compile(rf"[*_\s]*{_NUMBER}[*_.\s]*")


class RefusedError(RejectedError):
    """The server refuses this prompt, though it may accept others."""


class UnansweredError(Exception):
    """A try failed and was not repeated, because another model can take the request."""


class TooLongError(RefusedError):
    """The server says that the prompt does not fit."""


class Message(NamedTuple):
    """One message of a prompt."""

    role: str
    text: str
    stable_start: str = ""
    """The start of the text that later prompts repeat, which a provider can cache."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A model's answer to one request, with what it cost."""

    text: str
    prompt: str = ""
    cut_off: bool = False
    """Whether it stopped at the limit on tokens."""
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EditBlock:
    """A SEARCH/REPLACE block."""

    label: str
    """The line just above the block, which may name a file."""
    search: str
    replace: str


@dataclass(frozen=True, kw_only=True)
class FencedCode:
    """The code inside one Markdown fence."""

    label: str = ""
    """The line above the fence and the text on the fence, either of which may name a file."""
    language: str = ""
    text: str
    closed: bool = True


@dataclass(frozen=True, kw_only=True)
class ParsedReply:
    """The parts of a reply: its idea in words, its edit blocks and its fenced code."""

    idea: str
    blocks: tuple[EditBlock, ...]
    fenced: tuple[FencedCode, ...]
    bare: str
    """All the text outside the suggestion, without tags."""
    unfinished_block: bool = False


def format_transcript(messages: Sequence[Message]) -> str:
    """Join messages into the text that is stored as the prompt."""
    return "\n\n".join(f"[{message.role}]\n{message.text}" for message in messages)


def parse_reply(text: str) -> ParsedReply:
    """Split a reply's text into its parts. Raises `RejectedError` if it is empty, too large or only reasoning."""
    if len(text) > MAX_REPLY_CHARACTERS:
        raise RejectedError(f"The reply is past the limit of {MAX_REPLY_CHARACTERS:,} characters.")
    text = _strip_reasoning(normalize_line_ends(text).lstrip("\ufeff"))
    if not text.strip():
        raise RejectedError("The reply is empty.")
    text = _normalize_layout(text)
    suggestion, rest = _split_suggestion(text)
    blocks, outside, unfinished = _find_blocks(split_lines(_TAG.sub("\n", text) + "\n"))
    fenced, prose = _find_fences(outside)
    if len(blocks) + len(fenced) > MAX_PIECES:
        raise RejectedError(f"The reply is past the limit of {MAX_PIECES} pieces of code.")
    if blocks and (edits := _EDITS.search(text)):  # Blocks before the answer are drafts, if the answer has code.
        final, around, _ = _find_blocks(split_lines(_TAG.sub("\n", text[edits.start() :]) + "\n"))
        blocks = final if final or _find_fences(around)[0] else blocks
    if blocks:
        prose = _find_fences(outside[: outside.index(_BLOCK_PLACE)])[1]
    elif fenced:
        longest = max(len(fence.text) for fence in fenced)
        last = max(number for number, fence in enumerate(fenced) if 2 * len(fence.text) >= longest)
        prose = prose[: last + 1] if "".join(prose[: last + 1]).strip() else prose
    idea = suggestion.partition("```")[0] or suggestion or _state_idea(prose, has_code=bool(blocks or fenced))
    idea = idea if idea.strip() or not blocks else _state_idea(_find_fences(outside)[1], has_code=True)
    return ParsedReply(
        idea=idea.strip(),
        blocks=tuple(blocks),
        fenced=tuple(fenced),
        bare=rest,
        unfinished_block=unfinished,
    )


def parse_code(reply: Reply) -> ParsedReply:
    """Parse a reply for its code. If it was cut off, keep only closed fences: half a function may still parse."""
    parsed = parse_reply(reply.text)
    closed = tuple(fence for fence in parsed.fenced if fence.closed)
    if closed and not max(parsed.fenced, key=lambda fence: len(fence.text)).closed:
        closed = ()  # They are fragments from the reasoning.
    return replace(parsed, fenced=closed, bare="") if reply.cut_off else parsed


def convert_diffs(parsed: ParsedReply) -> tuple[EditBlock, ...]:
    """Return an edit block for each hunk of the reply's unified diffs."""
    blocks = []
    for fence in (fence for fence in parsed.fenced if fence.language in ("diff", "patch") and fence.closed):
        for part in re.split(r"^(?:diff .*\n(?:index .*\n)?)?--- .*\n(?=\+\+\+ )", fence.text, flags=re.M):
            label, _, body = part.partition("\n") if part.startswith("+++ ") else (fence.label, "", part)
            for hunk in map(split_lines, _HUNK.split(body)):
                old, new = (
                    "".join(line[1:] or "\n" for line in hunk if line[0] not in (other, "\\")) for other in ("+", "-")
                )
                if old != new and old.strip():
                    blocks.append(EditBlock(label=label, search=old, replace=new))
    return tuple(blocks)


def shorten_at_a_word(text: str, limit: int = _LONGEST_IDEA) -> str:
    """Return a text, or if it is longer than `limit` its start, up to the end of a sentence or else of a word."""
    if len(text) <= limit:
        return text
    start = text[: limit - 3]
    sentences = re.match(r".*[.!?](?=\s)", start, re.S)
    return sentences[0] if sentences and 2 * sentences.end() > limit else f"{start.rsplit(None, 1)[0]} ..."


def parse_score(reply: Reply) -> float | None:
    """Return the last score from 0 to 10 that a reply states, or `None` if it has none or was cut off."""
    text = parse_reply(reply.text).bare.strip()
    alone = _SCORE_ALONE.fullmatch(text.rpartition("\n")[2][-100:])
    found = [*_STATED_SCORE.finditer(text), *([alone] if alone else [])]
    if reply.cut_off or not found or int(found[-1][2] or _TOP_SCORE) != _TOP_SCORE:
        return None
    score = float(found[-1][1])
    return score if 0 <= score <= _TOP_SCORE else None


def _normalize_layout(text: str) -> str:
    """Remove any outer fence or JSON wrapping from a reply, and put its tags and fences on lines of their own."""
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
    """Convert a reply that is a JSON object to the tagged form. Return `None` for any other reply."""
    try:
        fields = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or not isinstance(fields.get("edits"), str):
        return None
    return f"<suggestion>\n{fields.get('suggestion', '')}\n</suggestion>\n<edits>\n{fields['edits']}\n</edits>"


def _state_idea(prose: Sequence[str], *, has_code: bool) -> str:
    """Return the last paragraphs of the prose: enough of them to say more than "Here is the code"."""
    text = "\n".join(prose).strip()
    if not has_code:
        return text
    above, _, last = text.rpartition("\n")
    text = above if re.fullmatch(r"\S*\w\.\w+\W*|#+ .*", last.strip()[:200]) else text  # A file's name, or a heading.
    paragraphs = [each.strip("\n") for each in re.split(r"\n[ \t]*\n", text) if each.strip()]
    kept: list[str] = []
    while paragraphs and (sum(map(len, kept)) < _SHORTEST_IDEA or re.match(r"\s*([-*]|\d+[.)]) ", kept[0])):
        if len(kept) > 1 and sum(map(len, (*kept, paragraphs[-1]))) > _LONGEST_IDEA:
            break
        kept.insert(0, paragraphs.pop())
    return "\n\n".join(kept)


def _strip_reasoning(text: str) -> str:
    """Remove the reasoning before the answer. Later tags are kept, because code may contain the same text."""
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


def _split_suggestion(text: str) -> tuple[str, str]:
    """Return the reply's suggestion, and the rest of it without tags."""
    opened = _SUGGESTION_ON_ITS_LINE.search(text) or _SUGGESTION.search(text)
    if not opened:
        return "", _TAG.sub("", text)
    inner = text[opened.end() :]
    closed = re.search(r"</suggestion>|<edits>|\[\[ ## ", inner, re.I)
    suggestion, rest = (inner[: closed.start()], inner[closed.start() :]) if closed else (inner, inner)
    rest = _TAG.sub("", re.sub(r"(?i)^</suggestion>\s*", "", rest))
    return suggestion, rest if rest.strip() else _TAG.sub("", text[: opened.start()])


def _find_blocks(lines: list[str]) -> tuple[list[EditBlock], list[str], bool]:
    """Return the edit blocks, the lines outside them, and whether the last block is unfinished."""
    blocks, label = [], ""
    outside: list[str] = []
    inside: list[str] | None = None
    after_last_block, margin = 0, 0
    for line in lines:
        if _SEARCH.match(line):
            words = [above for above in outside[after_last_block:][-4:] if above.strip(" \t\r\n`")]
            named = [above for above in words if not _FENCE.match(above.rstrip()) or "." in above]
            if named:
                label = named[-1].strip()
            inside, margin = [], len(line) - len(line.lstrip())
            outside.append(_BLOCK_PLACE)
        elif inside is None:
            outside.append(line)
        elif _REPLACE.match(line) and (divider := _find_divider(inside, margin)) is not None:
            search, new = "".join(inside[:divider]), "".join(inside[divider + 1 :])
            blocks.append(EditBlock(label=label, search=search, replace=new))
            inside, after_last_block = None, len(outside)
        else:
            inside.append(line)
    has_leftover_text = any(line.strip(" \t\n`=") for line in inside or ())
    return blocks, outside, has_leftover_text or (inside is not None and not blocks)


def _find_divider(lines: Sequence[str], margin: int) -> int | None:
    """Return which of a block's lines divides it. One that is not drawn like the block's markers is an underline."""
    found = [number for number, line in enumerate(lines) if _DIVIDER.match(line)]
    return min(found, key=lambda n: (lines[n].index("=") != margin, lines[n].count("=") != 7), default=None)


def _find_fences(lines: list[str]) -> tuple[list[FencedCode], list[str]]:
    """Return the fenced code, and the prose before each fence and after the last."""
    found, prose, above = [], [list[str]()], ""
    rest = iter(lines)
    for line in rest:
        if opened := _FENCE.match(line.rstrip()):
            margin, fence, info = opened.groups()
            body, closed = _read_fence_body(rest, fence, len(margin))
            text = "".join(inner.removeprefix(margin) for inner in body if inner != _BLOCK_PLACE)
            if text.strip():
                language = re.split(r"[\s:]", info.strip().lower())[0]
                found.append(FencedCode(label=f"{above} {info}", language=language, text=text, closed=closed))
                prose.append([])
            above = ""
        else:
            above = line.strip() or above
            prose[-1].append(line)
    return found, ["".join(each) for each in prose]


def _read_fence_body(lines: Iterator[str], fence: str, margin: int) -> tuple[list[str], bool]:
    """Consume lines up to the closing fence. Return them, and whether the fence was closed."""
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
