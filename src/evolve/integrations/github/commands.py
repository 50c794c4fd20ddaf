"""Read a comment from GitHub's JSON, and find the `/evolve` command in it."""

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

MAX_TARGETS = 10
BLUEPRINTS = {**AIMS, "bug_fix": "bug_fix"}
"""The blueprint for each aim. These are the built-in blueprints that need nothing but targets."""

EVENTS = {
    "issue_comment": ("created", "issue", "comment"),
    "pull_request_review_comment": ("created", "pull_request", "comment"),
    "pull_request_review": ("submitted", "pull_request", "review"),
}
"""For each event: the action that Evolve answers, and the payload's keys for the thread and the comment."""

_REPO = re.compile(r"\w[\w-]*/(?!\.+$)[\w.-]+", re.ASCII)
_LOGIN = re.compile(r"\w[\w-]*(\[bot\])?", re.ASCII)
_MARKDOWN = MarkdownIt("commonmark").disable("entity")  # Otherwise an entity could spell the placeholder.
_COMMAND_START = re.compile(r"^(\s*)/evolve:?(?=\s|$)", re.IGNORECASE)
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|code|details|pre|script|style|textarea)\b", re.IGNORECASE)
_LEFT_OPEN = re.compile(r"<[!?/a-z]|```|~~~", re.IGNORECASE)
_QUOTED_TEXT = re.compile(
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
_CHANGED = "--changed"
_REF = re.compile(r"\w[\w./-]{0,200}", re.ASCII)
_PUNCTUATION = ".,:;!?"
_PLACEHOLDER = "\ue000"


@dataclass(frozen=True, kw_only=True)
class OptimizeCommand:
    """The command `/evolve optimize`, which starts a run."""

    targets: tuple[str, ...]
    """With none, the run works down the hot spots of the project's benchmarks or tests."""
    changed: str = ""
    """A branch, tag or commit. Only the functions that differ from it are looked at."""
    aim: str = "speed"
    goal: str = ""

    @property
    def paths(self) -> list[str]:
        """The files that hold the targets, sorted."""
        return sorted({target.partition("::")[0] for target in self.targets})


@dataclass(frozen=True)
class SteerCommand:
    """The command `/evolve guide` or `/evolve stop`."""

    action: Literal["guide", "stop"]
    text: str = ""


@dataclass(frozen=True)
class StatusCommand:
    """The command `/evolve status`."""


@dataclass(frozen=True)
class HelpCommand:
    """The command `/evolve help`, or a command with a mistake in it, which `mistake` describes."""

    mistake: str = ""


Command = OptimizeCommand | SteerCommand | StatusCommand | HelpCommand


def parse_command(body: str, about: str = "") -> Command | None:
    """Return the first command that starts a line of the author's own text, or `None`.

    `about` is the file that a review comment is on. It is the target if the command names none.
    """
    if "/evolve" not in body.lower():
        return None
    lines = re.split(r"\r\n?|\n", body.removeprefix("\ufeff"))
    if (start := next(_find_command_lines(lines), None)) is None:
        return None
    first, *below = _remove_quoted_text("\n".join(lines[start:])).split("\n")
    verb, rest = [*first.split(maxsplit=2), "", ""][1:3]
    match verb.lower().rstrip(_PUNCTUATION):
        case "optimize" | "optimise":
            return _parse_optimize(rest, "\n".join(below).strip(), about)
        case "guide":
            text = "\n".join([rest, *below]).strip()
            return SteerCommand("guide", text) if text else HelpCommand("Say what to try after `/evolve guide`.")
        case "stop":
            return SteerCommand("stop")
        case "status":
            return StatusCommand()
        case "help" | "":
            return HelpCommand()
    return HelpCommand(f"There is no command `{verb:.50}`.")


def _find_command_lines(lines: Sequence[str]) -> Iterator[int]:
    """Yield the index of each line that starts with `/evolve`, outside quotes, lists, code and HTML comments.

    Markdown joins a line to the quote, list or HTML just above it. Such a line still counts if it is not indented.
    """
    # The parser keeps no positions within a paragraph, so replace each command with a placeholder and its line number.
    marked = (
        _COMMAND_START.sub(rf"\1{_PLACEHOLDER}{n}", line.replace(_PLACEHOLDER, "?")) for n, line in enumerate(lines)
    )
    depth = 0
    for token in _MARKDOWN.parse("\n".join(marked)):
        is_html, before = token.type == "html_block", depth
        for part in (_MARKDOWN.parseInline(token.content)[0] if is_html else token).children or ():
            if part.type == "html_inline":
                depth = _count_open_tags(part.content, depth)
            elif part.type == "text":
                found = None if depth else re.match(rf"\s*{_PLACEHOLDER}(\d+)", part.content)
                if found and ((token.level == 1 and not is_html) or lines[int(found[1])].startswith("/")):
                    yield int(found[1])
                if is_html and _LEFT_OPEN.search(part.content):
                    break
        if is_html:
            depth = _count_open_tags(token.content, before)


def _remove_quoted_text(text: str) -> str:
    """Remove quotes, HTML comments and the text that a mail program adds. Code is kept whole."""
    return _QUOTED_TEXT.sub(lambda found: found["code"] or "", text)


def _count_open_tags(html: str, depth: int) -> int:
    """Return how many quoting tags, such as `<blockquote>`, are open after this HTML."""
    for closing in _QUOTING_TAG.findall(html):
        depth = max(0, depth + (-1 if closing else 1))
    return depth


def _parse_optimize(line: str, goal: str, about: str) -> OptimizeCommand | HelpCommand:
    """Parse the rest of an `optimize` line. `goal` is the text below that line."""
    if for_word := next((word for word in _WORD.finditer(line) if word[0].lower() == "for"), None):
        line, rest = line[: for_word.start()], line[for_word.start() :]
        if not (named := _AIM.match(rest)):
            return HelpCommand(f"Evolve cannot optimize {rest.strip():.50}. Choose from {', '.join(BLUEPRINTS)}.")
        goal = f"{rest[named.end() :]}\n{goal}".strip()
    elif named := _AIM.fullmatch(goal.partition("\n")[0]):  # Not "For readability, keep the names."
        goal = goal[named.end() :].strip()
    aim = named.lastgroup if named and named.lastgroup else "speed"
    words = ["".join(groups).rstrip(_PUNCTUATION) for groups in _WORD.findall(line)]
    words = [part for word in words for part in (word.split("=", 1) if word.startswith(f"{_CHANGED}=") else [word])]
    words = [word for word in words if word.lower() not in _FILLERS]
    changed = ""
    if _CHANGED in words:
        at = words.index(_CHANGED)
        if not _REF.fullmatch(changed := "".join(words[at + 1 : at + 2])):
            return HelpCommand(f"After `{_CHANGED}`, name a branch, a tag or the whole id of a commit, such as `main`.")
        del words[at : at + 2]
    elif not words and about:
        words = [about]
    if len(words) > MAX_TARGETS:
        return HelpCommand(f"Name at most {MAX_TARGETS} targets, and put any other words on the next line.")
    if len(goal) > MAX_GUIDANCE:
        return HelpCommand(f"The words after the command have {len(goal):,} characters. Give at most {MAX_GUIDANCE:,}.")
    targets = []
    for word in words:
        if len(word) > 300 or not (found := _TARGET.fullmatch(word)):
            return HelpCommand(
                f"`{word:.100}` is not a target. Give a Python file by its path from the top of the repository, "
                "and put any other words on the next line."
            )
        targets.append(f"{found[1]}::{found[2].replace('::', '.')}" if found[2] else found[1])
    return OptimizeCommand(targets=tuple(dict.fromkeys(targets)), changed=changed, aim=aim, goal=goal)


@dataclass(frozen=True, kw_only=True)
class Comment:
    """A comment or a review on GitHub. It is stored in the command queue."""

    key: str
    """Identifies the comment, however often and in whichever way it arrives."""
    repo: str
    number: int
    """The number of its issue or pull request."""
    author: str
    body: str
    written: float
    edited: float = 0
    """When it was last edited, or 0 if it never was. GitHub does not give this for a review."""
    is_by_bot: bool = False
    about: str = ""
    """The file that a review comment is on."""

    def __post_init__(self) -> None:
        require_thread(self.repo, self.number)
        if not _LOGIN.fullmatch(self.author):
            raise InvalidConfigError(f"{self.author!r:.100} is not a login on GitHub. Give one such as octocat.")

    @property
    def thread(self) -> tuple[str, int]:
        """The repository and the number, which identify the issue or pull request."""
        return self.repo.lower(), self.number


def require_thread(repo: str, number: int) -> None:
    """Raise `InvalidConfigError` unless these are a valid repository name and issue number."""
    if not isinstance(repo, str) or not _REPO.fullmatch(repo):
        raise InvalidConfigError(f"{repo!r:.100} is not a repository. Give it as owner/name.")
    if type(number) is not int or number < 1:
        raise InvalidConfigError(f"{number!r:.100} is not the number of an issue or a pull request.")


def parse_event(event: str, payload: Any) -> Comment | None:
    """Return the new comment in an event's payload, or `None` if there is none.

    An edit is ignored, because someone other than the author can make it.
    """
    if event not in EVENTS:
        return None
    action, thread, comment = EVENTS[event]
    try:
        if payload["action"] != action:
            return None
        return parse_comment(event, payload["repository"]["full_name"], payload[thread]["number"], payload[comment])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InvalidConfigError(f"That is not the payload of GitHub's event {event} ({error!r:.100}).") from error


def parse_comment(event: str, repo: str, number: int, item: Mapping[str, Any]) -> Comment | None:
    """Build a `Comment` from GitHub's JSON. Return `None` if its author's account is gone or it is a draft review."""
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
        written=parse_timestamp(written) if written else time.time(),
        edited=parse_timestamp(updated)
        if written and updated and parse_timestamp(updated) > parse_timestamp(written)
        else 0,
        is_by_bot=is_bot(user),
        about=str(item.get("path") or ""),
    )


def is_bot(user: Mapping[str, Any]) -> bool:
    """Return whether a user in GitHub's JSON is a bot."""
    return bool(user.get("type") == "Bot" or user["login"].endswith("[bot]"))


def parse_timestamp(timestamp: str) -> float:
    """Convert one of GitHub's timestamps to seconds since the epoch."""
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
