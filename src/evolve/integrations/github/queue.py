"""The commands that have arrived. They are kept on disk, so that none is lost and none is carried out twice."""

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
    """The id of a command's task, and the commit that the task started from."""

    task: str
    url: str
    branch: str
    """The branch that a pull request would target. It is empty for a fork's code."""
    commit: str
    blobs: Mapping[str, str]
    """The blob id of each target's file, by path. If the command names none, it has every Python file."""


@dataclass(frozen=True, kw_only=True)
class QueuedCommand:
    """A comment with a command in it, and how far the work on it has come."""

    comment: Comment
    stamp: str = field(default_factory=lambda: os.urandom(6).hex())
    """A random id in this command's reply, which distinguishes it from another machine's reply to the same comment."""
    reply: int = 0
    """The id of Evolve's reply on GitHub, or 0 if there is none yet."""
    intended: TaskStart | None = None
    """The task that is about to start. It is saved first, so the task may not exist."""
    start: TaskStart | None = None
    """The task, once it has started."""


@dataclass(frozen=True, kw_only=True)
class CommandOutcome(Subscriptable):
    """The result of handling a comment: its state, Evolve's message, and links to what was made."""

    state: Literal["ignored", "repeated", "denied", "answered", "opened", "improved", "no_gain", "failed"]
    message: str = ""
    comment_url: str | None = None
    pull_request_url: str | None = None
    task_id: str | None = None
    patch: str | None = None


IGNORED = CommandOutcome(state="ignored", message="That is not a new comment by a person with a command in it.")


@dataclass(frozen=True)
class CommandQueue:
    """A folder of commands. An open command is a JSON file, and a closed one leaves only its key."""

    folder: Path

    def admit(self, comment: Comment) -> bool:
        """Add a comment to the queue unless it was added before, and return whether it is new."""
        with serialization.writing_to(self.folder, "Commands"):
            for part in ("open", "closed"):
                (self.folder / part).mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                if self._file_of(comment.key).exists() or (self.folder / "closed" / comment.key).exists():
                    return False
                self.save(QueuedCommand(comment=comment))
        return True

    def save(self, queued: QueuedCommand) -> None:
        """Write an open command to disk."""
        with serialization.writing_to(self.folder, "Commands"):
            serialization.write_record(self._file_of(queued.comment.key), queued)

    def close(self, key: str) -> None:
        """Mark a command as finished, so that it is never carried out again."""
        with serialization.writing_to(self.folder, "Commands"):
            (self.folder / "closed" / key).touch()
            self._file_of(key).unlink()

    def get(self, key: str) -> QueuedCommand | None:
        """Return the open command with this key, or `None`."""
        return serialization.read_record(self._file_of(key), QueuedCommand, remedy="Delete it, and comment again.")

    def list_open(self) -> list[QueuedCommand]:
        """List the open commands, oldest first. One that cannot be read is logged and skipped."""
        found = []
        for file in self.folder.glob("open/*.json"):
            try:
                found.append(self.get(file.stem))
            except DatabaseError as error:
                LOGGER.warning("%s", error)
        return sorted(filter(None, found), key=lambda queued: queued.comment.written)

    def list_others_in_thread(self, comment: Comment) -> list[QueuedCommand]:
        """List the other open commands in a comment's thread."""
        return [
            each
            for each in self.list_open()
            if each.comment.thread == comment.thread and each.comment.key != comment.key
        ]

    @contextmanager
    def claim(self, key: str) -> Iterator[QueuedCommand | None]:
        """Lock a command for the block, and yield it. Yields `None` if it is closed or is locked already."""
        lock = FileLock(self._file_of(key).with_suffix(".lock"), blocking=False)
        with serialization.writing_to(self.folder, "Commands"), suppress(Timeout):
            lock.acquire()
        try:
            yield self.get(key) if lock.is_locked else None
        finally:
            if lock.is_locked and not self._file_of(key).exists():
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def _file_of(self, key: str) -> Path:
        return self.folder / "open" / f"{key}.json"
