"""The folder that a snapshot copies a project into. It puts off copying large folders, which may never be used."""

import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from functools import cache
from pathlib import Path

from evolve.source.own_keys import mask_keys
from evolve.source.secret_files import is_secret

ALWAYS_COPIED_FILES = 500
"""The smallest folders are copied at once, up to the cost of this many small files."""
MAX_DEFERRED_FOLDERS = 128
"""Every worker needs a placeholder for each one."""
_BYTES_PER_FILE = 64 << 10
"""Copying this many bytes costs about as much as making one file."""
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)

Listing = dict[str, os.stat_result]
"""The status of files and folders by path, a folder before its contents."""


class ProjectCopy:
    """A copy of the project at `root` in `folder`, which lacks the files of the `deferred` folders."""

    def __init__(self, root: Path, folder: Path, keys: Sequence[str] = ()) -> None:
        self.root = root
        self.folder = folder
        self.deferred: dict[str, Listing] = {}
        """What has yet to be copied, by the topmost folder that holds it."""
        self.edited: set[str] = set()
        """The files that were changed or removed before they could be copied."""
        self.large_files: Listing = {}
        """The large data files, which are never copied. The copy has links to them."""
        self._keys = keys
        self._hashes: Mapping[str, str] = {}
        self.lock = threading.RLock()
        """Held while files are copied."""

    def defer(self, listing: Listing, hashes: Mapping[str, str]) -> None:
        """Take on the files and folders of `listing`, and copy all but the large folders.

        A file that has no hash is large data.
        """
        self._hashes = hashes
        self.large_files = {
            path: status for path, status in listing.items() if path not in hashes and stat.S_ISREG(status.st_mode)
        }
        self._divide("", listing)
        self._copy_smallest()

    def read(self, path: str) -> bytes:
        """Return the content of a file. One that was removed before it could be copied is empty."""
        with self.lock:
            if self._is_deferred(path):
                return self._read_original(path) or b""
            if path in self.edited and not os.path.exists(self.folder / path):
                return b""
        return (self.folder / path).read_bytes()

    def has(self, path: str) -> bool:
        """Return whether the complete copy has a file or a folder at this path."""
        return self._is_deferred(path) or os.path.exists(self.folder / path)

    def copy_files(self, paths: Iterable[str]) -> None:
        """Copy these files now, so that later edits do not reach them. Their folders stay deferred."""
        with self.lock:
            for path in paths:
                for folder in list_parents(path):
                    if status := self.deferred.get(folder, {}).pop(path, None):
                        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                        self._copy({path: status})

    def copy_around(self, paths: Iterable[str]) -> None:
        """Copy whatever is needed for no deferred folder to hold one of these paths, or to lie within one."""
        with self.lock:
            for path in paths:
                for folder in list_parents(path):
                    if folder in self.deferred:
                        self._divide(f"{folder}/", self.deferred.pop(folder))
                self.copy_folders([path])
            self._copy_smallest()

    def copy_folders(self, folders: Iterable[str]) -> None:
        """Copy all that is still deferred within these folders."""
        with self.lock:
            prefixes = tuple(f"{folder}/" for folder in folders)
            for folder in [folder for folder in self.deferred if f"{folder}/".startswith(prefixes)]:
                self._copy(self.deferred[folder])
                del self.deferred[folder]

    def find_edited_large_files(self) -> Iterator[str]:
        """Yield the large data files that have changed since the snapshot."""
        return (path for path, then in self.large_files.items() if not _has_same_size_and_time(self.root / path, then))

    def list_deferred(self) -> dict[str, Listing]:
        """Return what `deferred` holds now."""
        with self.lock:
            return {folder: dict(listing) for folder, listing in self.deferred.items()}

    def duplicate(self, folder: Path) -> "ProjectCopy":
        """Return the same copy in another folder. The files that both have so far are hard links."""

        def link(source: str, copy: str) -> None:
            try:
                os.link(source, copy)
            except OSError:
                shutil.copy2(source, copy)

        with self.lock:
            shutil.copytree(self.folder, folder, symlinks=True, copy_function=link)
            other = shallow_copy(self)
            other.folder, other.edited = folder, set(self.edited)
            other.deferred = self.list_deferred()
        return other

    def _is_deferred(self, path: str) -> bool:
        return any(path in self.deferred.get(folder, ()) for folder in list_parents(path))

    def _divide(self, prefix: str, listing: Listing) -> None:
        """Copy the files that lie directly in the folder `prefix`, and defer each folder there by itself."""
        direct = {}
        for path, status in listing.items():
            if (end := path.find("/", len(prefix))) >= 0:
                self.deferred[path[:end]][path] = status
            else:
                direct[path] = status
                if stat.S_ISDIR(status.st_mode) and path.startswith(prefix):
                    self.deferred[path] = {path: status}
        self._copy(direct)

    def _copy_smallest(self) -> None:
        """Copy the folders that cost little, and those that would be too many."""
        costs = {folder: self._estimate_cost(listing) for folder, listing in self.deferred.items()}
        room = ALWAYS_COPIED_FILES
        for folder in sorted(costs, key=costs.__getitem__):
            room -= costs[folder]
            if room >= 0 or len(self.deferred) > MAX_DEFERRED_FOLDERS:
                self.copy_folders([folder])

    def _estimate_cost(self, listing: Listing) -> int:
        size = sum(status.st_size for path, status in listing.items() if path in self._hashes)
        return len(listing) + size // _BYTES_PER_FILE

    def _copy(self, listing: Listing) -> None:
        for path, status in listing.items():
            copy = f"{self.folder}/{path}"
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(copy, exist_ok=True)
                continue
            if path in self.large_files:
                os.symlink(self.root / path, copy)
                continue
            content = self._read_original(path)
            if not self._is_unchanged(path, content):
                self.edited.add(path)
            if content is not None:
                _write_file(copy, content, status)

    def _is_unchanged(self, path: str, content: bytes | None) -> bool:
        return content is not None and load_hash_function()(content) == self._hashes[path]

    def _read_original(self, path: str) -> bytes | None:
        """Return a file as the user has it now, with keys masked, or `None` if it is gone or has become a secret."""
        with suppress(OSError):
            file = f"{self.root}/{path}"
            if stat.S_ISREG((status := os.lstat(file)).st_mode):
                content = mask_keys(read_file(file, status), self._keys)
                if self._is_unchanged(path, content) or not _has_become_secret(path, file):
                    return content
        return None


@cache
def load_hash_function() -> Callable[[bytes], str]:
    """Return the function that hashes a project's files. SHA-256 would take three times as long as reading them."""
    from xxhash import xxh3_128_hexdigest  # A cluster's node, which imports this module, need not have it.

    return xxh3_128_hexdigest


def list_parents(path: str) -> Iterator[str]:
    """Yield the folders above a relative path, outermost first."""
    end = 0
    while (end := path.find("/", end + 1)) >= 0:
        yield path[:end]


def read_file(file: str, status: os.stat_result) -> bytes:
    """Return the content of a file that had this status, with less work for the system than `open` makes."""
    size, flags = status.st_size, _READ_FLAGS
    if sys.platform == "linux" and status.st_uid == os.geteuid():
        flags |= os.O_NOATIME  # Only the owner may spare the disk this write.
    descriptor = os.open(file, flags)
    try:
        content = os.read(descriptor, size + 1)
        while len(content) != size and (more := os.read(descriptor, 1 << 20)):
            content += more
        return content
    finally:
        os.close(descriptor)


def _write_file(file: str, content: bytes, status: os.stat_result) -> None:
    """Write a file with the mode and the times of `status`."""
    with open(file, "wb") as stream:
        stream.write(content)
    os.chmod(file, stat.S_IMODE(status.st_mode))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def _has_same_size_and_time(file: Path, then: os.stat_result) -> bool:
    try:
        now = file.stat()
    except OSError:
        return False
    return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)


def _has_become_secret(path: str, file: str) -> bool:
    with os.scandir(os.path.dirname(file)) as entries:
        return any(is_secret(path, entry) for entry in entries if entry.name == os.path.basename(file))
