"""The service's tokens and its audit log. Tokens are stored only as hashes."""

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
MAX_REFUSALS = 100_000
"""The audit log keeps only this many refusals, so that a flood cannot fill the disk. It keeps every change."""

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
    """The name and role of a token's holder."""

    name: str
    role: Role

    def has_role(self, role: Role) -> bool:
        """Return whether the holder has this role or a higher one."""
        return ROLES.index(self.role) >= ROLES.index(role)


class AccessStore:
    """The tokens and the audit log, in one SQLite file.

    Several processes may share the file, so a token that one of them revokes is refused by all at once.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._owners: set[str] = set()
        try:
            file.touch(0o600)
            self._connection = sqlite3.connect(file, 10, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            if self._connection.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise DatabaseError(f"{file} was written by a newer release of Evolve. Upgrade Evolve.")
            self._connection.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise self._build_error(error) from error

    def close(self) -> None:
        """Close the file."""
        self._connection.close()

    def create(self, name: str, role: Role) -> str:
        """Create a token and return it. Raises `InvalidConfigError` if the name is invalid or taken."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name, re.ASCII) or name == OWNER:
            raise InvalidConfigError(f'A token\'s `name` is up to 64 letters, digits and . _ @ -, and not "{OWNER}".')
        token = _generate_token()
        if not self._execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?)", name, role, _hash(token), time.time())[
            1
        ]:
            raise InvalidConfigError(f'A token has the `name` "{name}" already. Revoke it, or choose another.')
        return token

    def revoke(self, name: str) -> None:
        """Delete a token. Raises `UnknownNameError` if none has this name."""
        if not self._execute("DELETE FROM tokens WHERE name = ?", name.encode(errors="replace").decode())[1]:
            raise UnknownNameError(f'There is no token "{name:.100}". `evolve token list` shows them.')

    def list_tokens(self) -> list[dict[str, Any]]:
        """List the name, role and creation time of each token, oldest first."""
        return self._execute("SELECT name, role, created FROM tokens ORDER BY created")[0]

    def create_owner_token(self) -> str:
        """Create an admin token that is valid only in this process."""
        self._owners.add(_hash(token := _generate_token()))
        return token

    def exchange(self, token: str) -> str:
        """Replace one of the owner's tokens with a new one.

        The token in a link was on the browser's command line, where other users could see it.
        """
        if _hash(token) not in self._owners:
            raise InvalidConfigError("Only the token of a link that `evolve serve` opened can be exchanged.")
        self._owners.discard(_hash(token))
        return self.create_owner_token()

    def find_holder(self, token: str) -> Holder | None:
        """Return the holder of a token, or `None` if the token is unknown or revoked."""
        if _hash(token) in self._owners:
            return Holder(OWNER, "admin")
        found, _ = self._execute("SELECT name, role FROM tokens WHERE hash = ?", _hash(token))
        return Holder(**found[0]) if found else None

    def record(self, who: str, address: str, action: str, status: int) -> None:
        """Add an entry to the audit log."""
        refusal = "(SELECT coalesce(max(refusal), 0) + 1 FROM audit)" if status >= 400 else "NULL"
        action = action[:300].encode(errors="replace").decode()
        self._execute(
            f"INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, {refusal})", time.time(), who, address, action, status
        )
        self._execute("DELETE FROM audit WHERE refusal <= (SELECT max(refusal) FROM audit) - ?", MAX_REFUSALS)

    def read_audit(self, offset: int, limit: int) -> tuple[list[dict[str, Any]], int]:
        """Return one page of the audit log, newest first, and the total number of entries."""
        query = "SELECT time, who, address, action, status FROM audit ORDER BY number DESC LIMIT ? OFFSET ?"
        return self._execute(query, limit, offset)[0], self._execute("SELECT count(*) AS n FROM audit")[0][0]["n"]

    def _execute(self, statement: str, *values: object) -> tuple[list[dict[str, Any]], int]:
        """Execute a statement. Return the rows that it found and the number of rows that it changed."""
        try:
            with self._lock:
                cursor = self._connection.execute(statement, values)
                return [dict(row) for row in cursor], cursor.rowcount
        except sqlite3.Error as error:
            raise self._build_error(error) from error

    def _build_error(self, error: Exception) -> DatabaseError:
        return DatabaseError(f"{self._file}, which holds the tokens and the audit log, cannot be used: {error}.")


def _generate_token() -> str:
    return "evo_" + secrets.token_urlsafe(32)


def _hash(token: str) -> str:
    """Hash a token. A fast hash is enough, because a token has 256 random bits."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
