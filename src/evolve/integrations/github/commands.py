"""Reads a comment, and finds the `/evolve` command in it."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from markdown_it import MarkdownIt

from evolve.errors import InvalidConfigError
from evolve.events import MAX_GUIDANCE
from evolve.program import AIMS

MOST_TARGETS = 10
BLUEPRINTS = {**AIMS, "bug_fix": "bug_fix"}
"""By aim: the shipped ones that need nothing but targets."""

_MARKDOWN = MarkdownIt("commonmark").disable("entity")  # Or a stand-in could be spelled as one.
_CALL = re.compile(r"^(\s*)/evolve:?(?=\s|$)", re.IGNORECASE)
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|code|details|pre|script|style|textarea)\b", re.IGNORECASE)
_LEFT_OPEN = re.compile(r"<[!?/a-z]|```|~~~", re.IGNORECASE)
_NOT_OWN = re.compile(
    r"(?P<code>^ *(?P<fence>`{3,}|~{3,})(?s:.*?)(?:^ *(?P=fence)|\Z)|`[^`\n]+`)"
    r"|<!--(?s:.*?)(?:-->|\Z)|<blockquote(?s:.*?)(?:</blockquote>|\Z)"
    r"|^(?:On .*(?:\n(?!On ).*)?wrote:\n+)? *>.*\n?|^[-=]{3,}$"  # A quote, with a mail's heading for it; a rule.
    r"|^(?:-- ?$|_{10,}$|-+ ?Original Message|Sent from my |Get Outlook for )(?s:.*)",  # The rest of a mail.
    re.MULTILINE,
)
_WORD = re.compile(r'`([^`]+)`|["“]([^"“”]+)["”]|([^\s,]+)')
_FILLERS = ("", "and", "&", "please", "thanks")
_AIMS = "|".join(f"(?P<{aim}>{f'{aim}|{name}'.replace('_', '[ _-]?')})" for aim, name in BLUEPRINTS.items())
_AIM = re.compile(
    rf"for\s+`?(?:{_AIMS})\b`?"
    r"(?: (?:usage|consumption)\b)?(?:[\s,.:;!]|(?:please|thanks)\b)*",
    re.IGNORECASE,
)
_TARGET = re.compile(r"(?:\./)?((?:\w[\w .+-]*/)*\w[\w .+-]*\.py)(?:::(\w+(?:(?:\.|::)\w+)*)(?:\(\))?)?")
_PUNCTUATION = ".,:;!?"
_STAND_IN = "\ue000"


@dataclass(frozen=True, kw_only=True)
class Optimize:
    targets: tuple[str, ...]
    aim: str = "speed"
    goal: str = ""

    @property
    def paths(self) -> list[str]:
        return sorted({target.partition("::")[0] for target in self.targets})


@dataclass(frozen=True)
class Steer:
    action: Literal["guide", "stop"]
    text: str = ""


@dataclass(frozen=True)
class Status:
    pass


@dataclass(frozen=True)
class Help:
    mistake: str = ""


Command = Optimize | Steer | Status | Help


def command_in(body: str, about: str = "") -> Command | None:
    """The first that starts a line of the author's own words. `about` is the file that a review comment is on."""
    if "/evolve" not in body.lower():
        return None
    lines = re.split(r"\r\n?|\n", body.removeprefix("\ufeff"))
    if (start := next(_calls(lines), None)) is None:
        return None
    first, *below = _own_words("\n".join(lines[start:])).split("\n")
    verb, rest = [*first.split(maxsplit=2), "", ""][1:3]
    match verb.lower().rstrip(_PUNCTUATION):
        case "optimize" | "optimise":
            return _optimize(rest, "\n".join(below).strip(), about)
        case "guide":
            text = "\n".join([rest, *below]).strip()
            return Steer("guide", text) if text else Help("Say what to try after `/evolve guide`.")
        case "stop":
            return Steer("stop")
        case "status":
            return Status()
        case "help" | "":
            return Help()
    return Help(f"There is no command `{verb:.50}`.")


def _calls(lines: Sequence[str]) -> Iterator[int]:
    """The line of each command. Quotes, lists, code and HTML comments hold none.

    Markdown draws a line into the quote, list or HTML just above it. One that is not indented counts all the same.
    """
    # Only the parser knows whether a line lies within a code span, and it keeps no positions there.
    marked = (_CALL.sub(rf"\1{_STAND_IN}{n}", line.replace(_STAND_IN, "?")) for n, line in enumerate(lines))
    depth = 0
    for token in _MARKDOWN.parse("\n".join(marked)):
        is_html, before = token.type == "html_block", depth
        for part in (_MARKDOWN.parseInline(token.content)[0] if is_html else token).children or ():
            if part.type == "html_inline":
                depth = _depth_after(part.content, depth)
            elif part.type == "text":
                found = None if depth else re.match(rf"\s*{_STAND_IN}(\d+)", part.content)
                if found and ((token.level == 1 and not is_html) or lines[int(found[1])].startswith("/")):
                    yield int(found[1])
                if is_html and _LEFT_OPEN.search(part.content):
                    break
        if is_html:
            depth = _depth_after(token.content, before)


def _own_words(text: str) -> str:
    """Without quotes, HTML comments and what a mail program adds. Code stays whole."""
    return _NOT_OWN.sub(lambda found: found["code"] or "", text)


def _depth_after(html: str, depth: int) -> int:
    for closing in _QUOTING_TAG.findall(html):
        depth = max(0, depth + (-1 if closing else 1))
    return depth


def _optimize(line: str, goal: str, about: str) -> Optimize | Help:
    if asked := next((word for word in _WORD.finditer(line) if word[0].lower() == "for"), None):
        line, rest = line[: asked.start()], line[asked.start() :]
        if not (named := _AIM.match(rest)):
            return Help(f"Evolve cannot optimize {rest.strip():.50}. Choose from {', '.join(BLUEPRINTS)}.")
        goal = f"{rest[named.end() :]}\n{goal}".strip()
    elif named := _AIM.fullmatch(goal.partition("\n")[0]):  # Not "For readability, keep the names."
        goal = goal[named.end() :].strip()
    aim = named.lastgroup if named and named.lastgroup else "speed"
    words = ["".join(groups).rstrip(_PUNCTUATION) for groups in _WORD.findall(line)]
    words = [word for word in words if word.lower() not in _FILLERS]
    if not (words := words or [about] * bool(about)):
        return Help("Name the file to optimize.")
    if len(words) > MOST_TARGETS:
        return Help(f"Name at most {MOST_TARGETS} targets, and put any other words on the next line.")
    if len(goal) > MAX_GUIDANCE:
        return Help(f"The words after the command have {len(goal):,} characters. Give at most {MAX_GUIDANCE:,}.")
    targets = []
    for word in words:
        if len(word) > 300 or not (found := _TARGET.fullmatch(word)):
            return Help(
                f"`{word:.100}` is not a target. Give a Python file by its path from the top of the repository, "
                "and put any other words on the next line."
            )
        targets.append(f"{found[1]}::{found[2].replace('::', '.')}" if found[2] else found[1])
    return Optimize(targets=tuple(dict.fromkeys(targets)), aim=aim, goal=goal)


EVENTS = {
    "issue_comment": ("created", "issue", "comment"),
    "pull_request_review_comment": ("created", "pull_request", "comment"),
    "pull_request_review": ("submitted", "pull_request", "review"),
}
"""For each event: the one action that counts, and where its payload has the thread and the comment."""

_REPO = re.compile(r"\w[\w-]*/(?!\.+$)[\w.-]+", re.ASCII)
_LOGIN = re.compile(r"\w[\w-]*(\[bot\])?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Comment:
    key: str
    """The same however often, and by whichever way, the comment arrives."""
    repo: str
    number: int
    """Of its issue or pull request."""
    author: str
    body: str
    written: float
    edited: float = 0
    """When it last changed, if it has since it was written. GitHub does not say that of a review."""
    is_by_bot: bool = False
    about: str = ""
    """The file that a review comment is on."""

    def __post_init__(self) -> None:
        require_thread(self.repo, self.number)
        if not _LOGIN.fullmatch(self.author):
            raise InvalidConfigError(f"{self.author!r:.100} is not a login on GitHub. Give one such as octocat.")

    @property
    def thread(self) -> tuple[str, int]:
        return self.repo.lower(), self.number


def require_thread(repo: str, number: int) -> None:
    if not isinstance(repo, str) or not _REPO.fullmatch(repo):
        raise InvalidConfigError(f"{repo!r:.100} is not a repository. Give it as owner/name.")
    if type(number) is not int or number < 1:
        raise InvalidConfigError(f"{number!r:.100} is not the number of an issue or a pull request.")


def comment_in(event: str, payload: Any) -> Comment | None:
    """`None` for any other event, and for an edit, which someone besides the author can make."""
    if event not in EVENTS:
        return None
    action, thread, comment = EVENTS[event]
    try:
        if payload["action"] != action:
            return None
        return as_comment(event, payload["repository"]["full_name"], payload[thread]["number"], payload[comment])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InvalidConfigError(f"That is not the payload of GitHub's event {event} ({error!r:.100}).") from error


def as_comment(event: str, repo: str, number: int, item: Mapping[str, Any]) -> Comment | None:
    """`None` if its author's account is gone, or it is a review that is still a draft."""
    user, written = item["user"], item.get("submitted_at") or item.get("created_at")
    if not user or (event == "pull_request_review" and not written):
        return None
    updated = item.get("updated_at")
    return Comment(
        key=f"{event}-{int(item['id'])}",
        repo=repo,
        number=number,
        author=user["login"],
        body=str(item["body"] or ""),
        written=seconds_of(written) if written else time.time(),
        edited=seconds_of(updated) if written and updated and seconds_of(updated) > seconds_of(written) else 0,
        is_by_bot=is_bot(user),
        about=str(item.get("path") or ""),
    )


def is_bot(user: Mapping[str, Any]) -> bool:
    return bool(user.get("type") == "Bot" or user["login"].endswith("[bot]"))


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
