"""Describes the content of data files that a snapshot does not copy, without reading them on every start."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import platformdirs

from evolve.source.project_copy import load_hash_function

MAX_HASHED_BYTES = 4 << 30
"""How much of a project's large data is hashed, smallest file first. The rest is known by its size and time."""
MAX_LISTED_FILES = 10_000
_SETTLED_SECONDS = 2
"""A file that changed more recently could change again within one tick of the file system's clock."""


def describe_files(root: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return `SIZE bytes TIME HASH` for each file that exists, and a hash of the listing of each folder.

    A file is read only if it has changed since it was last hashed.
    """
    described, files = {}, {}
    for path in paths:
        with suppress(OSError):
            if (root / path).is_dir():
                described[path] = _hash_listing(root / path)
            elif (root / path).is_file():
                files[path] = (root / path).stat()
    cache = _read_cache(root) if files else {}
    settled, room = {}, MAX_HASHED_BYTES
    for path, stat in sorted(files.items(), key=lambda item: item[1].st_size):
        described[path] = f"{stat.st_size} bytes {stat.st_mtime_ns}"
        if (room := room - stat.st_size) >= 0:
            stamp = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            is_settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
            with suppress(OSError):
                digest = cache.get(stamp) or hash_file(root / path)
                described[path] += f" {digest}"
                if is_settled:
                    settled[stamp] = digest
    if settled.keys() - cache.keys():
        with suppress(OSError):  # Without the cache, the files are only read again.
            _cache_file(root).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _cache_file(root).write_text(json.dumps(settled))
    return described


def is_same_content(then: str, now: str | None) -> bool:
    """Return whether two hashes or descriptions are of the same content, by the best evidence that both hold."""
    if now is None or " bytes" not in then or " bytes" not in now:
        return then == now
    shared = list(zip(then.split(), now.split(), strict=False))  # An older run has only the size.
    return shared[0][0] == shared[0][1] and shared[-1][0] == shared[-1][1]


def is_sha256(stored: str) -> bool:
    """Return whether a stored hash is a SHA-256, which older runs have for every file."""
    return len(stored) == 64 and " " not in stored


def hash_like(stored: str, content: bytes) -> str:
    """Hash a file's content with the function that gave `stored`."""
    return hashlib.sha256(content).hexdigest() if is_sha256(stored) else load_hash_function()(content)


def hash_file(file: Path) -> str:
    """Return the SHA-256 of a file."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _hash_listing(folder: Path) -> str:
    """Return a hash of the names, sizes and times of a folder's files."""

    def list_files() -> Iterable[str]:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
            yield from (os.path.join(parent, name) for name in sorted(names))

    digest = hashlib.sha256()
    for file in islice(list_files(), MAX_LISTED_FILES):
        with suppress(OSError):
            stat = os.stat(file)
            digest.update(os.fsencode(f"{os.path.relpath(file, folder)} {stat.st_size} {stat.st_mtime_ns}\n"))
    return digest.hexdigest()


def _cache_file(root: Path) -> Path:
    return platformdirs.user_cache_path("evolve") / "hashes" / f"{hashlib.sha256(os.fsencode(root)).hexdigest()}.json"


def _read_cache(root: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_cache_file(root).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
