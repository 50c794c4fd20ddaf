"""Has the model condense what has been tried into a few lessons, for later prompts and later runs."""

import re
import textwrap
from collections import deque
from collections.abc import Sequence
from typing import Any

from evolve.errors import RejectedError
from evolve.events import Learned
from evolve.program import Program
from evolve.proposers.llm.reply import parse_reply
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.feedback import describe_outcome
from evolve.serialization import from_plain, to_plain
from evolve.text import shorten

MOST_LESSONS, _LONGEST_LESSON = 6, 300
_MOST_ATTEMPTS = 30
_INSTRUCTION_CHARACTERS = 400
_TAG = re.compile(r"</?lessons>|\[\[ ## \w+ ## ]]")
_BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d{1,2}[.)])[ \t]+(\S.*)$", re.MULTILINE)


class Lessons:
    """The lessons that a model draws from a run's attempts, to be shown in later prompts."""

    def __init__(self, models: ModelRouter, *, interval: int, recalled: Sequence[str] = ()) -> None:
        """Ask for new lessons after every `interval` proposals, or never if it is 0.

        `recalled` are the lessons of earlier runs.
        """
        self._models = models
        self._database = models.database
        self._interval = interval
        self._recalled = tuple(recalled)
        self._recent: deque[tuple[Program, Program | None]] = deque(maxlen=_MOST_ATTEMPTS)
        self._finished = 0
        self._asked_after = self._database.learned.after

    @property
    def current(self) -> Sequence[str]:
        """The latest lessons. Those of earlier runs are used until this run has its own, which build on them."""
        return self._database.learned.lessons or self._recalled

    def record(self, program: Program, parent: Program | None) -> None:
        """Record a finished attempt."""
        self._finished += 1
        self._recent.append((program, parent))

    def dump(self) -> object:
        """Return the recorded attempts, for a checkpoint."""
        return self._finished, to_plain(list(self._recent))

    def load(self, state: Any) -> None:
        """Take up the attempts of a checkpoint."""
        self._finished, recent = state
        for child, parent in recent:
            self._recent.append((from_plain(Program, child), parent and from_plain(Program, parent)))

    async def refresh(self, goal: str, longest: int) -> None:
        """Ask for new lessons if they are due, in a prompt of about `longest` characters at most.

        Call it before a proposal and not after, so that no lessons are paid for when the run is about to end.
        """
        if not self._interval or self._finished < self._asked_after + self._interval:
            return
        from evolve.proposers.llm.signatures import format_lesson_messages

        self._asked_after = after = self._finished
        recent = list(self._recent)[-self._interval :]
        attempts = "\n".join(describe_outcome(*pair, self._database.ranking, 1000) for pair in recent)
        room = max(200, longest - len(goal) - _INSTRUCTION_CHARACTERS)
        earlier = "\n".join(f"- {each}" for each in self.current)
        messages = format_lesson_messages(
            goal=goal, earlier=shorten(earlier, room // 4), attempts=shorten(attempts, room * 3 // 4 - 20)
        )
        purpose = Purpose(kind="lessons", program="lessons")
        try:
            reply = await self._models.ask_first(messages, purpose)
            parsed = parse_reply(reply.text)
            prose = "" if parsed.fenced or parsed.blocks else _TAG.sub("", parsed.bare)
            found = _BULLET.findall(_TAG.sub("\n", parsed.bare)) or list(filter(str.strip, prose.split("\n")))
            found = found[:-1] if reply.cut_off else found
        except RejectedError:
            found = []
        lessons = tuple(dict.fromkeys(textwrap.shorten(text, _LONGEST_LESSON) for text in found))[:MOST_LESSONS]
        self._database.record(Learned(lessons=lessons or self._database.learned.lessons, after=after))
