"""The commands that have arrived, kept on disk so that none is lost and none is obeyed twice."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from evolve import serialization
from evolve.errors import DatabaseError
from evolve.integrations.github.commands import Comment
from evolve.program import Subscriptable
from evolve.runner.monitoring.logs import LOGGER


@dataclass(frozen=True, kw_only=True)
class TaskStart:
    """What a task began from."""

    task: str
    url: str
    branch: str
    """Empty for a fork's code."""
    commit: str
    blobs: Mapping[str, str]
    """The ids of the targets' files."""


@dataclass(frozen=True, kw_only=True)
class QueuedCommand:
    comment: Comment
    stamp: str = field(default_factory=lambda: os.urandom(6).hex())
    """Tells its own reply from one that another machine gave to the same comment."""
    reply: int = 0
    intended: TaskStart | None = None
    """Noted before its task is started, which may therefore not exist."""
    start: TaskStart | None = None


@dataclass(frozen=True, kw_only=True)
class CommandOutcome(Subscriptable):
    """What came of a comment."""

    state: Literal["ignored", "repeated", "denied", "answered", "opened", "improved", "no_gain", "failed"]
    message: str = ""
    comment_url: str | None = None
    pull_request_url: str | None = None
    task_id: str | None = None
    patch: str | None = None


IGNORED = CommandOutcome(state="ignored", message="That is not a new comment by a person with a command in it.")


@dataclass(frozen=True)
class CommandQueue:
    """An open order is a file. Of a closed one only the key is kept."""

    folder: Path

    def admit(self, comment: Comment) -> bool:
        """Whether it is new."""
        with serialization.writing_to(self.folder, "Commands"):
            for part in ("open", "closed"):
                (self.folder / part).mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                if self._file(comment.key).exists() or (self.folder / "closed" / comment.key).exists():
                    return False
                self.save(QueuedCommand(comment=comment))
        return True

    def save(self, order: QueuedCommand) -> None:
        with serialization.writing_to(self.folder, "Commands"):
            serialization.write_record(self._file(order.comment.key), order)

    def close(self, key: str) -> None:
        with serialization.writing_to(self.folder, "Commands"):
            (self.folder / "closed" / key).touch()
            self._file(key).unlink()

    def get(self, key: str) -> QueuedCommand | None:
        return serialization.read_record(self._file(key), QueuedCommand, remedy="Delete it, and comment again.")

    def open(self) -> list[QueuedCommand]:
        """Oldest first. One that cannot be read holds up no other."""
        found = []
        for file in self.folder.glob("open/*.json"):
            try:
                found.append(self.get(file.stem))
            except DatabaseError as error:
                LOGGER.warning("%s", error)
        return sorted(filter(None, found), key=lambda order: order.comment.written)

    def beside(self, comment: Comment) -> list[QueuedCommand]:
        """The other open orders of its thread."""
        return [o for o in self.open() if o.comment.thread == comment.thread and o.comment.key != comment.key]

    @contextmanager
    def claimed(self, key: str) -> Iterator[QueuedCommand | None]:
        """`None` if it is closed, or is being carried out already."""
        lock = FileLock(self._file(key).with_suffix(".lock"), blocking=False)
        with serialization.writing_to(self.folder, "Commands"), suppress(Timeout):
            lock.acquire()
        try:
            yield self.get(key) if lock.is_locked else None
        finally:
            if lock.is_locked and not self._file(key).exists():
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def _file(self, key: str) -> Path:
        return self.folder / "open" / f"{key}.json"
