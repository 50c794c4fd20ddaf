"""Checkpoints: the state that follows from the first records of a log, stored so that they need not be read again.

The log stays the truth. A checkpoint that cannot be trusted is treated as missing, and its reader starts at record 0.
"""

import hashlib
import json
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from evolve.database.log import Log
from evolve.errors import DatabaseError
from evolve.serialization import to_lossless_json

DATABASE_CHECKPOINT, SEARCH_CHECKPOINT = "checkpoint", "search checkpoint"
"""The names of the blobs. Each has its own position in the log, and either can be used without the other."""
_STATE_CODE = ("*.py", "database/*.py", "search/*.py", "proposers/model/*.py", "source/fingerprint.py")
"""The modules that decide what state follows from a log, and how it is written."""


class Checkpoint(NamedTuple):
    """The state after the first `length` records of a log, as plain data."""

    length: int
    state: Any


def store_checkpoint(log: Log, name: str, checkpoint: Checkpoint, settings: str = "") -> None:
    """Store a checkpoint, which only a reader with the same `settings` will get.

    A storage that refuses it, perhaps for its size, is no reason to end a run.
    """
    body = to_lossless_json(checkpoint.state).encode()
    with suppress(DatabaseError):
        log.storage.put(log.run, name, _make_header(log, checkpoint.length, body, settings) + b"\n" + body)


def load_checkpoint(log: Log, name: str, settings: str = "") -> Checkpoint | None:
    """Return a checkpoint, unless it is missing or damaged, or comes from other code, settings or records."""
    with suppress(DatabaseError, ValueError, LookupError, TypeError):
        header, _, body = (log.storage.get(log.run, name) or b"").partition(b"\n")
        length = json.loads(header)["length"]
        if header == _make_header(log, length, body, settings):
            return Checkpoint(length, json.loads(body))
    return None


def _make_header(log: Log, length: int, body: bytes, settings: str) -> bytes:
    """Return the first line of a checkpoint, which ties it to all that it was made from.

    The last record has a time, so it tells this log from one that was restored from a backup and has grown again.
    """
    header = {
        "length": length,
        "last record": [zlib.crc32(record.encode()) for record in log.storage.read(log.run, length - 1, 1)],
        "code": hash_own_code(),
        "settings": zlib.crc32(settings.encode()),
        "checksum": zlib.crc32(body),
    }
    return json.dumps(header).encode()


@cache
def hash_own_code() -> str:
    """Return a hash that tells this version of Evolve and Python from others.

    A version number would not do, since a checkout changes under the same one. Python counts because the syntax trees
    by which duplicates are known differ between its versions.
    """
    package = Path(__file__).parents[1]
    files = (file for pattern in _STATE_CODE for file in sorted(package.glob(pattern)))
    return f"{sys.version_info.major}.{sys.version_info.minor} {sys.byteorder} {hash_files(files)}"


def hash_files(files: Iterable[Path]) -> str:
    """Return one hash of the contents of those files that can be read."""
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
