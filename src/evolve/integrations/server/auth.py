"""Who may use the service, and what they did. Tokens are kept only as hashes."""

import hashlib
import re
import secrets
import sqlite3
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from evolve.errors import DatabaseError, InvalidConfigError, UnknownNameError

Role = Literal["viewer", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
OWNER = "owner"
MOST_REFUSALS = 100_000
"""The oldest go past this, so that a flood can neither fill the disk nor push out a change."""

_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS tokens (name TEXT PRIMARY KEY, role TEXT NOT NULL, hash TEXT NOT NULL UNIQUE, created REAL);
CREATE TABLE IF NOT EXISTS audit (
    number INTEGER PRIMARY KEY, time REAL, who TEXT, address TEXT, action TEXT, status INTEGER, refusal INTEGER UNIQUE
);
PRAGMA user_version = {_VERSION};
"""


@dataclass(frozen=True)
class Holder:
    name: str
    role: Role

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class Access:
    """Several processes may share the file, so a token that one revokes is refused by all at once."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._turn = threading.Lock()
        self._owners: set[str] = set()
        try:
            file.touch(0o600)
            self._connection = sqlite3.connect(file, 10, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            if self._connection.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise DatabaseError(f"{file} was written by a newer release of Evolve. Upgrade Evolve.")
            self._connection.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from error

    def close(self) -> None:
        self._connection.close()

    def create(self, name: str, role: Role) -> str:
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name, re.ASCII) or name == OWNER:
            raise InvalidConfigError(f'A token\'s `name` is up to 64 letters, digits and . _ @ -, and not "{OWNER}".')
        token = _new_token()
        if not self._run("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?)", name, role, _hash(token), time.time())[1]:
            raise InvalidConfigError(f'A token has the `name` "{name}" already. Revoke it, or choose another.')
        return token

    def revoke(self, name: str) -> None:
        if not self._run("DELETE FROM tokens WHERE name = ?", name.encode(errors="replace").decode())[1]:
            raise UnknownNameError(f'There is no token "{name:.100}". `evolve token list` shows them.')

    def tokens(self) -> list[dict[str, Any]]:
        return self._run("SELECT name, role, created FROM tokens ORDER BY created")[0]

    def for_the_owner(self) -> str:
        """An admin's token that ends with this process."""
        self._owners.add(_hash(token := _new_token()))
        return token

    def exchange(self, token: str) -> str:
        """Void one of the owner's tokens for a new one, since a link's was on the browser's command line."""
        if _hash(token) not in self._owners:
            raise InvalidConfigError("Only the token of a link that `evolve serve` opened can be exchanged.")
        self._owners.discard(_hash(token))
        return self.for_the_owner()

    def holder(self, token: str) -> Holder | None:
        if _hash(token) in self._owners:
            return Holder(OWNER, "admin")
        found, _ = self._run("SELECT name, role FROM tokens WHERE hash = ?", _hash(token))
        return Holder(**found[0]) if found else None

    def note(self, who: str, address: str, action: str, status: int) -> None:
        refusal = "(SELECT coalesce(max(refusal), 0) + 1 FROM audit)" if status >= 400 else "NULL"
        action = action[:300].encode(errors="replace").decode()
        self._run(
            f"INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, {refusal})", time.time(), who, address, action, status
        )
        self._run("DELETE FROM audit WHERE refusal <= (SELECT max(refusal) FROM audit) - ?", MOST_REFUSALS)

    def audit(self, offset: int, limit: int) -> tuple[list[dict[str, Any]], int]:
        """Newest first, and how many there are."""
        query = "SELECT time, who, address, action, status FROM audit ORDER BY number DESC LIMIT ? OFFSET ?"
        return self._run(query, limit, offset)[0], self._run("SELECT count(*) AS n FROM audit")[0][0]["n"]

    def _run(self, statement: str, *values: object) -> tuple[list[dict[str, Any]], int]:
        """The rows that it found, and how many it changed."""
        try:
            with self._turn:
                cursor = self._connection.execute(statement, values)
                return [dict(row) for row in cursor], cursor.rowcount
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> DatabaseError:
        return DatabaseError(f"{self._file}, which holds the tokens and the audit log, cannot be used: {error}.")


def _new_token() -> str:
    return "evo_" + secrets.token_urlsafe(32)


def _hash(token: str) -> str:
    """A token is 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
