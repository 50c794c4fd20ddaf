"""Storage in one SQLite file, which several processes may share."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evolve.database.storage import Storage, restrict_to_owner
from evolve.errors import DatabaseError

SCHEMA_VERSION = 1
_APPLICATION_ID = 0x45564F4C  # "EVOL"
_BUSY_SECONDS = 30
_CHECKED_BYTES = 64 << 20
"""A larger file takes too long to check at each opening; its damage shows when it is read."""

_SCHEMA = (
    "CREATE TABLE runs (number INTEGER PRIMARY KEY, run TEXT NOT NULL UNIQUE)",
    "CREATE TABLE records (run TEXT, position INTEGER, record TEXT NOT NULL, PRIMARY KEY (run, position))",
    "CREATE TABLE blobs (run TEXT, name TEXT, content BLOB NOT NULL, PRIMARY KEY (run, name))",
    "CREATE TABLE leases (run TEXT PRIMARY KEY, owner TEXT NOT NULL, expires REAL NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
_APPEND_AT = "INSERT OR IGNORE INTO records VALUES (?, ?, (SELECT ? FROM records WHERE run = ? AND position = ?))"
"""It adds nothing if the position is taken, or if the one before it is not, which makes the record null."""


class SQLiteStorage(Storage):
    """Keeps runs in one SQLite file. A file that cannot be written is opened for reading only."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Open the file, and create it if it is missing, unless `read_only` is set."""
        self.path = path
        self._lock = threading.RLock()
        self._lengths: dict[str, int] = {}
        """The length of each log after this object's latest record. Another process may have changed it since."""
        with self._translate_errors():
            self._is_write_protected = _is_write_protected(path)
            read_only = read_only or self._is_write_protected
            path.parent.mkdir(parents=True, exist_ok=True)
            if not read_only:
                with suppress(FileExistsError):  # To open and close one that exists would drop this process's locks.
                    path.touch(mode=0o600, exist_ok=False)
            address = self._make_read_only_uri() if read_only else path
            self._connection = sqlite3.connect(
                address, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=read_only
            )
        try:
            if read_only:
                self._check()
            else:
                self._prepare()
                for ending in ("", "-wal", "-shm"):
                    restrict_to_owner(Path(f"{path}{ending}"))
        except DatabaseError:
            self.close()
            raise

    def warnings(self) -> list[str]:
        if self._is_write_protected:
            return [f"{self.path} or its folder is read-only. Its runs can be shown, but no run can be stored in it."]
        return []

    def append(self, run: str, record: str) -> int:
        with self._lock:
            position = self._lengths.get(run, 0)
            if not position or not self._append_at(run, position, record):
                position = self._append_at_end(run, record)
            self._lengths[run] = position + 1
            return position

    def _append_at(self, run: str, position: int, record: str) -> bool:
        """Add a record if `position` is the log's end, and return whether it was. One statement is the quickest."""
        try:
            return self._connection.execute(_APPEND_AT, (run, position, record, run, position - 1)).rowcount == 1
        except sqlite3.Error as error:
            raise self._translate(error) from error

    def _append_at_end(self, run: str, record: str) -> int:
        with self._transaction():
            [(position,)] = self._run("SELECT coalesce(max(position) + 1, 0) FROM records WHERE run = ?", run)
            if position == 0:
                self._run("INSERT OR IGNORE INTO runs (run) VALUES (?)", run)
            self._run("INSERT INTO records VALUES (?, ?, ?)", run, position, record)
        return int(position)

    def read(self, run: str, start: int, limit: int) -> list[str]:
        query = "SELECT record FROM records WHERE run = ? AND position >= ? ORDER BY position LIMIT ?"
        return [record for (record,) in self._run(query, run, start, limit)]

    def put(self, run: str, name: str, content: bytes) -> None:
        self._run("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?)", run, name, content)

    def get(self, run: str, name: str) -> bytes | None:
        rows = self._run("SELECT content FROM blobs WHERE run = ? AND name = ?", run, name)
        return rows[0][0] if rows else None

    def delete(self, run: str, name: str) -> None:
        self._run("DELETE FROM blobs WHERE run = ? AND name = ?", run, name)

    def claim(self, run: str, owner: str, seconds: float) -> str:
        with self._transaction():
            now = time.time()
            self._run("DELETE FROM leases WHERE run = ? AND (owner = ? OR expires <= ?)", run, owner, now)
            self._run("INSERT OR IGNORE INTO leases VALUES (?, ?, ?)", run, owner, now + seconds)
            return str(self._run("SELECT owner FROM leases WHERE run = ?", run)[0][0])

    def runs(self) -> list[str]:
        return [run for (run,) in self._run("SELECT run FROM runs ORDER BY number")]

    def delete_run(self, run: str) -> None:
        with self._transaction():
            for table in ("runs", "records", "blobs", "leases"):
                self._run(f"DELETE FROM {table} WHERE run = ?", run)

    def compact(self) -> None:
        """Shrink the file, unless a run is live: its writes could time out. New records reuse the space anyway."""
        if not self._run("SELECT 1 FROM leases WHERE expires > ?", time.time()):
            self._run("VACUUM")

    def seal(self) -> None:
        """Put all the data in the one file, in a form that can be read from a read-only folder."""
        self._run("PRAGMA journal_mode = DELETE")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _make_read_only_uri(self) -> str:
        """Return the URI that opens the file for reading.

        Even to read, SQLite creates two files beside the database, unless it is told that the database is immutable.
        That makes it ignore a log beside the file, so it is only right when there is none.
        """
        file = self.path.resolve()
        has_log = any(os.path.exists(f"{file}{ending}") for ending in ("-wal", "-journal"))
        option = "immutable=1" if self._is_write_protected and not has_log else "mode=ro"
        return f"{file.as_uri()}?{option}"

    def _prepare(self) -> None:
        """Create the tables if the file is new, check it, and set it up for shared writing."""
        if self._is_empty():
            with self._transaction():
                for statement in _SCHEMA if self._is_empty() else ():  # Another process may have come first.
                    self._run(statement)
        self._check()
        self._use_write_ahead_log()
        self._run("PRAGMA synchronous = NORMAL")  # With that log, a commit survives any crash but the machine's.

    def _check(self) -> None:
        """Raise `DatabaseError` unless the file is an undamaged database that this release can read."""
        if self._is_empty():
            raise DatabaseError(f"{self.path} is empty.")
        if self._run("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise DatabaseError(f"{self.path} is another program's database. Name another file in `database`.")
        [(version,)] = self._run("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise DatabaseError(
                f"{self.path} was written by a newer release of Evolve (format {version}). Upgrade Evolve."
            )
        if self.path.stat().st_size < _CHECKED_BYTES and (found := self._run("PRAGMA quick_check(1)")) != [("ok",)]:
            raise self._make_damage_error(" ".join(found[0][0].split()))

    def _use_write_ahead_log(self) -> None:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._run("PRAGMA journal_mode = WAL")
                return
            except DatabaseError as error:  # For this one change, SQLite does not wait for other connections.
                if "locked" not in str(error.__cause__) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _make_damage_error(self, why: object) -> DatabaseError:
        return DatabaseError(
            f"The database {self.path} is damaged ({why}), and was left as it is.\n"
            "Move it away and use `evolve db restore`, or name another file in `database`."
        )

    def _is_empty(self) -> bool:
        return not self._run("SELECT 1 FROM sqlite_master LIMIT 1")

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise self._translate(error) from error

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._translate_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._translate(error) from error

    def _translate(self, error: Exception) -> DatabaseError:
        """Turn an error of SQLite or of the file system into a `DatabaseError`."""
        if type(error) is sqlite3.DatabaseError:
            return self._make_damage_error(error)
        return DatabaseError(
            f"The database {self.path} cannot be used: {error}.\nFix that, or name another file in `database`."
        )


def _is_write_protected(path: Path) -> bool:
    """Return whether a database exists, and this user may not write to it or to its folder."""
    file = path.resolve()
    return file.is_file() and not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK))
