"""A worker's writable copy of the project, which is put back as it was after each evaluation."""

import os
import shutil
import stat
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from evolve.executor.worker import libc
from evolve.executor.worker.files import is_within, remove, walk_statuses
from evolve.executor.worker.layout import Layout

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED, _CREATE, _DELETE, _SELF_GONE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200, 0xC00
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_WATCHED = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED | _CREATE | _DELETE | _SELF_GONE
_ACCESS, _SELF_MOVED = 0x1, 0x800
LISTED_OR_CHANGED = _ACCESS | _WATCHED & ~_SELF_MOVED
_EVENT = struct.Struct("iIII")

_LINK_ABOVE_BYTES = 4 << 20
_ALWAYS_COPIED = (".py", ".a", ".o")
"""A build may write to its large outputs in place, which a link into the read-only source would not allow."""
_FOLDER_MODE = 0o755

_SMALLEST_FILE_BYTES = 4096  # An empty file takes an inode, and time to remove.


class Workspace:
    """All the folders that evaluated code may write to: the view, its home and its temporary folders."""

    def __init__(self, layout: Layout) -> None:
        links = {path: os.path.join(layout.origin, path) for path in layout.borrowed}
        self.project = Mirror(layout.view, layout.project, links, layout.substituted)
        home = Mirror(layout.home, layout.first_home)
        self._mirrors = (self.project, home, *map(Mirror, (layout.temporary, layout.shared_memory, *layout.extra)))

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write a candidate's files into the view. Raise `ValueError` for a path that leaves it."""
        for relative, content in files.items():
            folder, name = os.path.split(os.path.normpath(os.path.join(self.project.folder, relative)))
            if not is_within(os.path.realpath(folder), self.project.folder):
                raise ValueError(f"The candidate's file {relative} lies outside the project.")
            os.makedirs(folder, exist_ok=True)
            path = os.path.join(folder, name)
            if is_within(real := os.path.realpath(path), self.project.folder):
                path = real
            mode = os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o644
            remove(path)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
            _drop_bytecode(path)

    def restore(self) -> None:
        """Undo every change that the last evaluation made."""
        for mirror in self._mirrors:
            mirror.restore()

    def identify_changes(self) -> object:
        """Return a value that differs after anything more has been written, moved or removed."""
        paths = sorted(path for mirror in self._mirrors for path in mirror.list_written())
        return paths, set(map(_fingerprint, walk_statuses(paths)))

    def wrote_more_than(self, limit: int, unnamed: Iterable[os.stat_result]) -> bool:
        """Return whether the written files, with the deleted but open files in `unnamed`, exceed `limit` bytes."""
        used = 0
        for found in (unnamed, *(walk_statuses(mirror.list_written()) for mirror in self._mirrors)):
            for status in found:
                used += max(status.st_blocks * 512, _SMALLEST_FILE_BYTES)
                if used > limit:
                    return True
        return False

    def close(self) -> None:
        """Stop watching for changes."""
        for mirror in self._mirrors:
            mirror.close()


class ChangeQueue:
    """An inotify queue of changed paths.

    Creating one, and `watch`, raise `OSError` if the user's quota is used up.
    """

    def __init__(self) -> None:
        self.descriptor = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}
        self.paths: set[str] = set()
        """What was written, made, moved or removed."""
        self.folders: set[str] = set()
        """Folders whose mode may have changed."""
        self.complete = True

    def watch(self, folder: str, events: int = _WATCHED) -> None:
        """Report changes to the entries of `folder`, or other `events`, from now on."""
        self._folders[libc.call("inotify_add_watch", self.descriptor, os.fsencode(folder), events)] = folder

    def read(self) -> None:
        """Add the waiting events to `paths` and `folders`."""
        while True:
            try:
                events = os.read(self.descriptor, 1 << 16)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, offset)
                offset += _EVENT.size + length
                self._note(watch, mask, os.fsdecode(events[offset - length : offset].rstrip(b"\0")))

    def reset(self) -> None:
        """Discard all changes so far."""
        self.read()
        self.paths.clear()
        self.folders.clear()
        self.complete = True

    def _note(self, watch: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            self.complete = False
        elif mask & _IGNORED:
            self._folders.pop(watch, None)
        elif folder := self._folders.get(watch):
            changed = self.folders if mask == _ATTRIB | _IS_FOLDER else self.paths
            changed.add(os.path.join(folder, name) if name else folder)


class Mirror:
    """A copy of `source` in `folder` that can be restored quickly.

    `links` gives paths, relative to `folder`, that become links in place of copies. The `foreign` paths are left
    alone, and so is whatever else `folder` holds at the start.
    """

    def __init__(
        self,
        folder: str,
        source: str | None = None,
        links: Mapping[str, str] | None = None,
        foreign: Iterable[str] = (),
    ) -> None:
        self.folder = folder
        self._source = source
        self._links = {os.path.join(folder, path): target for path, target in (links or {}).items()}
        self._foreign = {os.path.join(folder, path) for path in foreign}
        self._fingerprints: dict[str, tuple[int, ...]] = {}
        self._entries: dict[str, set[str]] = {folder: set()}
        """The paths that each folder should hold."""
        self._changes: ChangeQueue | None = None
        if source is not None and sys.platform == "linux":
            with suppress(OSError):
                self._changes = ChangeQueue()
        self._index_source()
        self._foreign |= {os.path.join(folder, name) for name in os.listdir(folder)} - self._entries[folder]
        self._fill(folder)
        if self._changes:
            self._changes.reset()

    @property
    def watched(self) -> bool:
        """Whether `restore` knows what changed. If not, it looks at every file."""
        return self._changes is not None

    def restore(self) -> None:
        """Undo every change. Nothing else may be writing."""
        changed = self._read_reported_changes()
        if self._changes is None or changed is None or self._has_hard_links(changed):
            changed = self._scan(repair=True)
        else:
            for folder in sorted(self._changes.folders):
                if folder in self._entries and not self._is_under_any(folder, self._changes.paths):
                    os.chmod(folder, _FOLDER_MODE)
        for path in changed:
            remove(path)
        for path in changed:
            if path == self.folder or path in self._entries[os.path.dirname(path)]:
                self._fill(path)
        if self._changes:
            self._changes.reset()

    def list_written(self) -> list[str]:
        """Return the paths at or under which something has been written."""
        changed = self._read_reported_changes()
        return self._scan(repair=False) if changed is None else changed

    def close(self) -> None:
        """Stop watching for changes."""
        if self._changes:
            os.close(self._changes.descriptor)
            self._changes = None

    def _index_source(self) -> None:
        """Record which entries each folder should hold."""
        pending = [self.folder] if self._source else []
        while pending:
            folder = pending.pop()
            self._entries[folder] = set()
            for entry in os.scandir(self._source_of(folder)):
                path = os.path.join(folder, entry.name)
                if path in self._foreign:
                    continue
                self._entries[folder].add(path)
                if entry.is_dir(follow_symlinks=False) and path not in self._links:
                    pending.append(path)
        for path in self._links:
            while path != self.folder:
                self._entries.setdefault(os.path.dirname(path), set()).add(path)
                path = os.path.dirname(path)

    def _source_of(self, path: str) -> str:
        return f"{self._source}{path[len(self.folder) :]}"

    def _fill(self, path: str) -> None:
        """Create `path` from the source. Large files become links."""
        source = self._source_of(path)
        if path in self._links:
            os.symlink(self._links[path], path)
        elif path in self._entries:
            os.makedirs(path, _FOLDER_MODE, exist_ok=True)
            self._watch(path)
            for entry in self._entries[path]:
                self._fill(entry)
            return
        elif stat.S_ISLNK((status := os.lstat(source)).st_mode):
            os.symlink(os.readlink(source), path)
        elif not stat.S_ISREG(status.st_mode) or (
            status.st_size > _LINK_ABOVE_BYTES and not path.endswith(_ALWAYS_COPIED)
        ):
            os.symlink(source, path)
        else:
            shutil.copyfile(source, path)
            os.chmod(path, status.st_mode & 0o777)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self._fingerprints[path] = _fingerprint(os.lstat(path))

    def _watch(self, folder: str) -> None:
        try:
            if self._changes:
                self._changes.watch(folder)
        except OSError:
            self.close()

    def _read_reported_changes(self) -> list[str] | None:
        """Return the topmost changed paths, or `None` if the kernel has not reported all changes."""
        if self._changes is None:
            return None
        self._changes.read()
        paths = self._changes.paths
        if not self._changes.complete:
            return None
        return [path for path in paths if not self._is_under_any(os.path.dirname(path), paths)]

    def _is_under_any(self, path: str, paths: set[str]) -> bool:
        while len(path) >= len(self.folder):
            if path in paths:
                return True
            path = os.path.dirname(path)
        return False

    def _has_hard_links(self, paths: list[str]) -> bool:
        """Return whether any of these files has a hard link.

        A write through one is reported only under the link's name.
        """
        return any(stat.S_ISREG(status.st_mode) and status.st_nlink > 1 for status in walk_statuses(paths))

    def _scan(self, *, repair: bool) -> list[str]:
        """Return the changed paths by looking at every file.

        With `repair`, also restore the folders' modes and watches.
        """
        return list(self._find_differences(self.folder, repair))

    def _find_differences(self, path: str, repair: bool) -> Iterator[str]:
        try:
            status = os.lstat(path)
            if path not in self._entries or not stat.S_ISDIR(status.st_mode):
                if _fingerprint(status) != self._fingerprints.get(path):
                    yield path
                return
            if repair:
                if stat.S_IMODE(status.st_mode) != _FOLDER_MODE:
                    os.chmod(path, _FOLDER_MODE)
                self._watch(path)  # It may be a new folder under the old name.
            present = {os.path.join(path, name) for name in os.listdir(path)}
        except OSError:
            yield path
            return
        for entry in (present | self._entries[path]) - self._foreign:
            yield from self._find_differences(entry, repair)


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    """Return the parts of a file's status that change when the file does."""
    return (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _drop_bytecode(path: str) -> None:
    """Delete the cached bytecode of a source file, which `setup` may have left.

    Python would trust it if the new source had the same size and the same time in seconds.
    """
    folder, name = os.path.split(path)
    cache = os.path.join(folder, "__pycache__")
    if name.endswith(".py") and not os.path.islink(cache):
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.listdir(cache):
                if entry.startswith(name.removesuffix("py")):
                    remove(os.path.join(cache, entry))
