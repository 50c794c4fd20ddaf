"""The stored form of a run: a log of versioned records, and named blobs.

Only its owner writes its log, so these short lists are blobs beside it.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from evolve import events
from evolve.database.storage import Storage
from evolve.errors import DatabaseError
from evolve.events import Event
from evolve.program import Usage
from evolve.serialization import from_plain, plain, to_json

FORMAT_VERSION = 2
"""Format 2 adds the `Requested` event, and fields that have defaults. So format 1 is read as it is."""
_PAGE = 1000
_SUBJECT = re.compile(r'\{"format": \d+, "type": "\w+", "time": [^,]+, "program": (\{"id": )?"([^"]+)"')

_EVENTS: dict[str, type[Event]] = {
    name: kind for name, kind in vars(events).items() if isinstance(kind, type) and issubclass(kind, Event)
}


@dataclass(frozen=True)
class Log:
    storage: Storage
    run: str

    def append(self, event: Event) -> int:
        return self.storage.append(
            self.run, json.dumps({"format": FORMAT_VERSION, "type": type(event).__name__, **plain(event)})
        )

    def read(self, start: int = 0) -> Iterator[tuple[int, Event]]:
        return ((position, self._event(record)) for position, record in self._records(start))

    def subjects(self, start: int) -> Iterator[tuple[int, str, bool]]:
        """Each record's position, the program that it is about, if any, and whether it is that program's proposal."""
        for position, record in self._records(start):
            found = None if '"type": "Reranked"' in record[:40] else _SUBJECT.match(record)
            yield (position, found[2], bool(found[1])) if found else (position, "", False)

    def at(self, position: int) -> Event:
        return self._event(self.storage.read(self.run, position, 1)[0])

    def put(self, name: str, value: object) -> None:
        self.storage.put(self.run, name, to_json({"format": FORMAT_VERSION, "value": value}).encode())

    def get(self, name: str) -> Any:
        content = self.storage.get(self.run, name)
        return None if content is None else self._decoded(content)["value"]

    def _records(self, start: int) -> Iterator[tuple[int, str]]:
        while page := self.storage.read(self.run, start, _PAGE):
            yield from enumerate(page, start)
            start += len(page)

    def _event(self, record: str) -> Event:
        data = self._decoded(record)
        try:
            return from_plain(_EVENTS[data["type"]], data)
        except (KeyError, TypeError) as error:
            raise self._damaged(error) from error

    def _decoded(self, stored: str | bytes) -> Any:
        try:
            data = json.loads(stored)
            newer = data["format"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from error
        if newer:
            raise DatabaseError(
                f"Run {self.run} was written by a newer release of Evolve (format {data['format']}). Upgrade Evolve."
            )
        return data

    def _damaged(self, error: Exception) -> DatabaseError:
        return DatabaseError(f"A record of run {self.run} is damaged ({error!r}). The database was left as it is.")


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
