"""What other processes add to a run. Only its owner writes its log, so these short lists are blobs beside it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evolve.database.log import Log
from evolve.errors import DatabaseError
from evolve.program import Usage
from evolve.records import from_plain

STEERING, CONVERSATION, QUESTION_USAGE = "steering", "conversation", "question usage"
MOST_NOTES = 100
_TURN, _TURN_SECONDS = "notes", 5


def read_notes(log: Log, name: str) -> list[dict[str, Any]]:
    return log.get(name) or []


def add_notes(log: Log, name: str, *notes: object) -> None:
    with _turn(log):
        log.put(name, [*read_notes(log, name), *notes][-MOST_NOTES:])


def question_usage(log: Log) -> Usage:
    """Return what all questions about the run have taken, with an estimate for each that has no answer yet."""
    stored = log.get(QUESTION_USAGE)
    return from_plain(Usage, stored) if stored else Usage()


def charge_question(log: Log, usage: Usage) -> None:
    """Add to what the questions have taken. A negative usage takes an estimate back."""
    with _turn(log):
        log.put(QUESTION_USAGE, question_usage(log) + usage)


@contextmanager
def _turn(log: Log) -> Iterator[None]:
    """Writers take turns by a lease, which is the one atomic step that every storage has."""
    writer, deadline = os.urandom(8).hex(), time.monotonic() + 3 * _TURN_SECONDS
    while log.storage.claim(_TURN, writer, _TURN_SECONDS) != writer:
        if time.monotonic() > deadline:
            raise DatabaseError(f"The database is too busy to take a note for run {log.run}. Try again.")
        time.sleep(0.005)
    try:
        yield
    finally:
        log.storage.claim(_TURN, writer, 0)
