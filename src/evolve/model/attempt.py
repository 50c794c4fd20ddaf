"""What is known of one try of a request, from the moment that it is sent."""

import time
from dataclasses import dataclass, field
from typing import Any

from evolve.program import ReplyProgress


@dataclass(kw_only=True)
class Attempt:
    progress: ReplyProgress
    max_tokens: int | None = None
    """The limit that the budget sets on the reply, if it sets one."""
    last_arrival: float = field(default_factory=time.monotonic)
    """When anything came last, be it only a sign of life."""
    pieces: list[str] = field(default_factory=list)
    """Of the answer's text."""
    finish_reason: str = ""
    is_sent: bool = True
    """False if no connection could be made, so that nothing can be billed."""
    status: int | None = None
    error: Any = None
    """What the provider sent to describe a failure: JSON data, or text."""
    usage: dict[str, Any] = field(default_factory=dict)
    """The provider's own report, as it was sent."""

    def note_arrival(self, text: str = "", thinking: str = "") -> None:
        self.last_arrival = time.monotonic()
        self.progress.thinking_characters += len(thinking)
        self.progress.text_characters += len(text)
        if text:
            self.pieces.append(text)
            self._note_phase()

    def _note_phase(self) -> None:
        """Some servers send the reasoning as text, between tags. A tag may be split over a few pieces."""
        if self.progress.text_characters > len("<think>") and not self.progress.is_writing:
            is_tagged = "".join(self.pieces[:8]).lstrip().startswith("<think")
            self.progress.is_writing = not is_tagged or "</think" in "".join(self.pieces[-8:])
