"""Segments: what each stretch of a log did to its programs, stored by column so that a table need not read the log.

The log stays the truth. A segment that is missing or cannot be trusted is made again from its records.
"""

import io
import json
import math
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from evolve.database.failures import extract_cause, strip_details
from evolve.database.log import Log
from evolve.errors import DatabaseError
from evolve.events import Evaluated, Event, Proposed
from evolve.program import Evaluation, Program

RECORDS = 2000
"""The number of records in a segment. Only the last of a log has fewer, and that one is not stored."""
_VERSION = 1
_MOST_METRICS = 100
_METRIC = "metric "
_ReadProgram = Callable[[str, float], Program | None]
"""Returns a program as the records before a position describe it."""


class Segment:
    """Has a row for each record that changed a program, with the state in which it left that program.

    The columns are `time`, `number`, `status`, `cause` (without its details), `text` (the idea or error, case-folded)
    and one for each metric. Each is compressed by itself, so a reader pays only for those that it uses.
    """

    def __init__(self, content: bytes) -> None:
        header, _, self._body = content.partition(b"\n")
        self._header = json.loads(header)

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that have a column."""
        return [name.removeprefix(_METRIC) for name in self._header["columns"] if name.startswith(_METRIC)]

    def read(self, column: str) -> list[Any]:
        """Return a column's value in each row."""
        start, end = self._header["columns"][column]
        return list(json.loads(zlib.decompress(self._body[start:end])))

    def read_metric(self, name: str) -> list[float | None]:
        """Return a metric's value in each row, or `None` where it has no finite value."""
        return self.read(_METRIC + name) if name in self.metrics else [None] * int(self._header["rows"])

    def fits(self, log: Log, start: int) -> bool:
        """Return whether it is undamaged, and was made from the records of this log from `start` on."""
        return bool(self._header["made from"] == _describe_origin(log, start, self._body))


class _Rows:
    """Collects the rows of the segment that begins at position `start`."""

    def __init__(self, log: Log, read_program: _ReadProgram, start: int) -> None:
        self.start = self.end = start
        self._log, self._read_program = log, read_program
        self._columns: dict[str, list[Any]] = {name: [] for name in ("time", "number", "status", "cause", "text")}
        self._metrics: dict[str, dict[int, float]] = {}

    def read_until(self, end: int) -> "_Rows":
        for event in islice(self._log.read_if(self.end, Proposed, Evaluated), max(0, end - self.end)):
            self.add(event)
        return self

    def add(self, event: Event | None) -> None:
        """Take up the log's next event."""
        self.end += 1
        if isinstance(event, Proposed):
            self._add_row(event.time, event.program.id, event.program, event.program.idea)
        elif isinstance(event, Evaluated) and event.context == "search":
            self._add_row(event.time, event.program, event.evaluation)
        elif isinstance(event, Evaluated) and event.context == "repeat":
            self._add_row(event.time, event.program, self._read_program(event.program, self.end) or event.evaluation)

    def _add_row(self, time: float, id: str, outcome: Program | Evaluation, idea: str = "") -> None:
        if not (number := id.rpartition(".")[2]).isdecimal():  # `ProgramDatabase.add` takes any id.
            return
        status, error, row = outcome.status, outcome.error or "", len(self._columns["time"])
        cause = None if status in ("ok", "pending") else strip_details(extract_cause(error, status))
        values = time, int(number), status, cause, f"{idea}\n{error}".casefold()
        for column, value in zip(self._columns.values(), values, strict=True):
            column.append(value)
        for name, score in outcome.metrics.items():
            if -math.inf < score < math.inf and (name in self._metrics or len(self._metrics) < _MOST_METRICS):
                self._metrics.setdefault(name, {})[row] = score

    def pack(self) -> bytes:
        """Return the content of the segment: a line of JSON that locates the columns, and then each of them."""
        rows, body, places = range(len(self._columns["time"])), io.BytesIO(), {}
        metrics = {_METRIC + name: [scores.get(row) for row in rows] for name, scores in self._metrics.items()}
        for name, values in (self._columns | metrics).items():
            start = body.tell()
            places[name] = start, start + body.write(zlib.compress(json.dumps(values).encode(), 1))
        origin = _describe_origin(self._log, self.start, body.getvalue())
        return (
            json.dumps({"made from": origin, "rows": len(rows), "columns": places}).encode() + b"\n" + body.getvalue()
        )


class SegmentWriter:
    """Stores the segments of a log that this process writes. A storage that refuses one is no reason to end a run."""

    def __init__(self, log: Log, read_program: _ReadProgram) -> None:
        self._log, self._read_program = log, read_program
        self._rows: _Rows | None = None
        self._checked: set[int] = set()

    def add(self, position: int, event: Event) -> None:
        """Take up an event that has just been stored, and store the segment that it completes."""
        if position % RECORDS == 0:
            self._rows = _Rows(self._log, self._read_program, position)
        if self._rows and self._rows.end == position:
            self._rows.add(event)
            if self._rows.end == self._rows.start + RECORDS:
                self._store(self._rows)

    def list_unchecked(self, length: int) -> list[int]:
        """Return the starts of the whole segments that may be missing, since other processes wrote their records."""
        return [start for start in _list_starts(length) if start not in self._checked]

    def store_if_missing(self, start: int) -> None:
        """Make a whole segment from the log and store it, unless it is there."""
        self._checked.add(start)
        if not _load(self._log, start):
            self._store(_Rows(self._log, self._read_program, start).read_until(start + RECORDS))

    def _store(self, rows: _Rows) -> None:
        self._checked.add(rows.start)
        with suppress(DatabaseError):
            self._log.storage.put(self._log.run, _name(rows.start), rows.pack())


class SegmentReader:
    """Reads the segments of a log, one at a time. It keeps only those that it had to make itself."""

    def __init__(self, log: Log, read_program: _ReadProgram) -> None:
        self._log, self._read_program = log, read_program
        self._made: dict[int, Segment] = {}
        self._last = _Rows(log, read_program, 0)
        self._lock = threading.Lock()

    def read(self, length: int) -> Iterator[Segment]:
        """Yield the segments of the first `length` records, in order."""
        for start in _list_starts(length):
            yield self._made.get(start) or _load(self._log, start) or self._make_whole(start)
        yield self._make_last(length)

    def _make_whole(self, start: int) -> Segment:
        with self._lock:
            if start not in self._made:
                rows = _Rows(self._log, self._read_program, start).read_until(start + RECORDS)
                self._made[start] = Segment(rows.pack())
            return self._made[start]

    def _make_last(self, length: int) -> Segment:
        with self._lock:
            if self._last.start != (start := length - length % RECORDS):
                self._last = _Rows(self._log, self._read_program, start)
            return Segment(self._last.read_until(length).pack())


def list_segment_names(length: int) -> list[str]:
    """Return the names of the blobs that may hold the segments of a log of this length."""
    return [_name(start) for start in _list_starts(length)]


def _list_starts(length: int) -> range:
    return range(0, length - RECORDS + 1, RECORDS)


def _name(start: int) -> str:
    return f"segment/{start}"


def _load(log: Log, start: int) -> Segment | None:
    with suppress(ValueError, LookupError, TypeError):
        if (segment := Segment(log.storage.get(log.run, _name(start)) or b"")).fits(log, start):
            return segment
    return None


def _describe_origin(log: Log, start: int, body: bytes) -> list[int]:
    """Return what ties a segment to its log, which may since have been restored from a backup and have grown again."""
    last = log.storage.read(log.run, start + RECORDS - 1, 1)
    return [_VERSION, RECORDS, zlib.crc32("".join(last).encode()), zlib.crc32(body)]
