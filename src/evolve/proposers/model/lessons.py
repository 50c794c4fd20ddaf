"""Has the model condense what has been tried into a few lessons, for later prompts and later runs."""

import re
from collections import deque
from collections.abc import Sequence

from evolve.errors import RejectedError
from evolve.events import Learned
from evolve.program import Program
from evolve.proposers.llm.reply import read
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.prompt import outcome_of

MOST_LESSONS, _LONGEST_LESSON = 6, 300
_MOST_ATTEMPTS = 30
_OWN_WORDS = 400
_TAG = re.compile(r"</?lessons>|\[\[ ## \w+ ## ]]")
_BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d{1,2}[.)])[ \t]+(\S.*)$", re.MULTILINE)


class Lessons:
    def __init__(self, models: ModelRouter, *, interval: int, recalled: Sequence[str] = ()) -> None:
        """New ones are drawn after every `interval` proposals, or never if that is 0."""
        self._models = models
        self._database = models.database
        self._interval = interval
        self._recalled = tuple(recalled)
        self._recent: deque[tuple[Program, Program | None]] = deque(maxlen=min(interval, _MOST_ATTEMPTS))
        self._noted = 0
        self._asked_after = self._database.learned.after

    @property
    def current(self) -> Sequence[str]:
        """Those of earlier runs stand until this run has its own, which build on them."""
        return self._database.learned.lessons or self._recalled

    def note(self, program: Program, parent: Program | None) -> None:
        self._noted += 1
        self._recent.append((program, parent))

    async def refresh(self, goal: str, longest: int) -> None:
        """Call it before a proposal, so that none are paid for at a run's end. `longest` bounds the prompt."""
        if not self._interval or self._noted < self._asked_after + self._interval:
            return
        from evolve.proposers.llm.signatures import lesson_messages

        self._asked_after = after = self._noted
        attempts = "\n".join(outcome_of(*pair, self._database.ranking, 300) for pair in self._recent)
        room, earlier = max(200, longest - len(goal) - _OWN_WORDS), "\n".join(f"- {each}" for each in self.current)
        messages = lesson_messages(goal=goal, earlier=earlier[: room // 4], attempts=attempts[-room * 3 // 4 :])
        purpose = Purpose(kind="lessons", program="lessons")
        try:
            reply = await self._models.ask_first(messages, purpose)
            reading = read(reply.text)
            prose = "" if reading.fenced or reading.blocks else _TAG.sub("", reading.bare)
            found = _BULLET.findall(_TAG.sub("\n", reading.bare)) or list(filter(str.strip, prose.split("\n")))
            found = found[:-1] if reply.cut_off else found
        except RejectedError:
            found = []
        lessons = tuple(dict.fromkeys(text.strip()[:_LONGEST_LESSON] for text in found))[:MOST_LESSONS]
        self._database.record(Learned(lessons=lessons or self._database.learned.lessons, after=after))
