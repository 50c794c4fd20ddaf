"""The stored form of a run: a log of versioned records, and named blobs.

Only a run's owner writes its log. Other processes leave notes, such as steering and questions, in blobs.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from evolve import events
from evolve.database.storage import Storage
from evolve.errors import DatabaseError
from evolve.events import Event, Steered
from evolve.program import Usage
from evolve.serialization import from_plain, to_json, to_plain_fields

FORMAT_VERSION = 2
"""Format 2 adds the `Requested` event, and fields that have defaults. So format 1 is read as it is."""
STEERING, CONVERSATION, QUESTION_USAGE = "steering", "conversation", "question usage"
"""The names of the blobs that other processes write."""
SOLUTION = "solution"
"""The name of the blob with the best solution."""
GUARD, HOLDOUT_GUARD, MACHINE, TASK_OUTCOME = "guard", "holdout guard", "machine", "task outcome"
COMMAND_REPORT, COMMAND_TESTS, COMMAND_PROFILE = "command report", "command tests", "command profile"
SCORER_BLOBS = (GUARD, HOLDOUT_GUARD, MACHINE, TASK_OUTCOME, COMMAND_REPORT, COMMAND_TESTS, COMMAND_PROFILE)
"""The names of the blobs with what scorers learn about the original. A storage cannot list its blobs, so a copy of a
run has only those that `copy_run` names."""
MOST_NOTES = 100
_NOTES_LEASE = "notes"
_NOTES_LEASE_SECONDS = 5
_PAGE = 1000
_Event = TypeVar("_Event", bound=Event)
_TYPE = re.compile(r'\{"format": \d+, "type": "(\w+)"')
_SUBJECT = re.compile(r'\{"format": \d+, "type": "\w+", "time": [^,]+, "program": (\{"id": )?"([^"]+)"')

_EVENTS: dict[str, type[Event]] = {
    name: kind for name, kind in vars(events).items() if isinstance(kind, type) and issubclass(kind, Event)
}


@dataclass(frozen=True)
class Log:
    """Reads and writes one run's events and JSON blobs in a storage."""

    storage: Storage
    run: str

    def append(self, event: Event) -> int:
        """Store an event, and return its position."""
        record = {"format": FORMAT_VERSION, "type": type(event).__name__, **to_plain_fields(event)}
        return self.storage.append(self.run, to_json(record))

    def read(self, start: int = 0) -> Iterator[tuple[int, Event]]:
        """Yield each event from position `start` on, with its position."""
        return ((position, self._decode_event(record)) for position, record in self._read_records(start))

    def scan_program_ids(self, start: int) -> Iterator[tuple[int, str, bool]]:
        """Yield each record's position, its program's id or an empty string, and whether it proposes that program.

        The records are not decoded, so this is much faster than `read`.
        """
        for position, record in self._read_records(start):
            found = None if '"type": "Reranked"' in record[:40] else _SUBJECT.match(record)
            yield (position, found[2], bool(found[1])) if found else (position, "", False)

    def at(self, position: int) -> Event:
        """Return the event at a position."""
        return self._decode_event(self.storage.read(self.run, position, 1)[0])

    def at_if(self, position: int, kind: type[_Event]) -> _Event | None:
        """Return the event at a position if it is of this kind. A record that names another is not decoded."""
        return self._decode_if(self.storage.read(self.run, position, 1)[0], kind)

    def read_if(self, start: int, *kinds: type[Event]) -> Iterator[Event | None]:
        """Yield each event from position `start` on, or `None` for one of another kind, which is not decoded."""
        return (self._decode_if(record, *kinds) for _, record in self._read_records(start))

    def _decode_if(self, record: str, *kinds: type[_Event]) -> _Event | None:
        if (named := _TYPE.match(record)) and not issubclass(_EVENTS.get(named[1], kinds[0]), kinds):
            return None
        return event if isinstance(event := self._decode_event(record), kinds) else None

    def put(self, name: str, value: object) -> None:
        """Store a value as JSON in a named blob."""
        self.storage.put(self.run, name, to_json({"format": FORMAT_VERSION, "value": value}).encode())

    def get(self, name: str) -> Any:
        """Return the value in a named blob, or `None` if there is none."""
        content = self.storage.get(self.run, name)
        return None if content is None else self._decode(content)["value"]

    def _read_records(self, start: int) -> Iterator[tuple[int, str]]:
        while page := self.storage.read(self.run, start, _PAGE):
            yield from enumerate(page, start)
            start += len(page)

    def _decode_event(self, record: str) -> Event:
        data = self._decode(record)
        try:
            return from_plain(_EVENTS[data["type"]], data)
        except (KeyError, TypeError) as error:
            raise self._make_damage_error(error) from error

    def _decode(self, stored: str | bytes) -> Any:
        """Parse a record or blob. Raises `DatabaseError` if it is damaged or was written by a newer release."""
        try:
            data = json.loads(stored)
            newer = data["format"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise self._make_damage_error(error) from error
        if newer:
            raise DatabaseError(
                f"Run {self.run} was written by a newer release of Evolve (format {data['format']}). Upgrade Evolve."
            )
        return data

    def _make_damage_error(self, error: Exception) -> DatabaseError:
        return DatabaseError(f"A record of run {self.run} is damaged ({error!r}). The database was left as it is.")


def read_notes(log: Log, name: str) -> list[dict[str, Any]]:
    """Return the notes in a named blob, oldest first."""
    return log.get(name) or []


def add_notes(log: Log, name: str, *notes: object) -> None:
    """Add notes to a named blob. Only the latest `MOST_NOTES` are kept."""
    with _lock_notes(log):
        log.put(name, [*read_notes(log, name), *notes][-MOST_NOTES:])


def read_steering(log: Log) -> list[Steered]:
    """Return the guidance, pauses and stops that have been posted for a run, oldest first."""
    return [from_plain(Steered, note) for note in read_notes(log, STEERING)]


def list_unread(notes: Sequence[Steered], latest_read: str) -> list[Steered]:
    """Return the notes after the one with the id `latest_read`, or all of them if none has that id."""
    ids = [note.id for note in notes]
    return list(notes[ids.index(latest_read) + 1 :] if latest_read in ids else notes)


@contextmanager
def edit_steering(log: Log) -> Iterator[list[Steered]]:
    """Yield a run's steering notes, and store the list as the block leaves it. No other writer comes between."""
    with _lock_notes(log):
        notes = read_steering(log)
        yield notes
        log.put(STEERING, notes)


def read_question_usage(log: Log) -> Usage:
    """Return what all questions about the run have taken, with an estimate for each that has no answer yet."""
    stored = log.get(QUESTION_USAGE)
    return from_plain(Usage, stored) if stored else Usage()


def charge_question(log: Log, usage: Usage) -> None:
    """Add to what the questions have taken. A negative usage takes an estimate back."""
    with _lock_notes(log):
        log.put(QUESTION_USAGE, read_question_usage(log) + usage)


@contextmanager
def _lock_notes(log: Log) -> Iterator[None]:
    """Keep other writers of notes out. It uses a lease, the only atomic step that every storage has."""
    writer, deadline = os.urandom(8).hex(), time.monotonic() + 3 * _NOTES_LEASE_SECONDS
    while log.storage.claim(_NOTES_LEASE, writer, _NOTES_LEASE_SECONDS) != writer:
        if time.monotonic() > deadline:
            raise DatabaseError(f"The database is too busy to take a note for run {log.run}. Try again.")
        time.sleep(0.005)
    try:
        yield
    finally:
        log.storage.claim(_NOTES_LEASE, writer, 0)
