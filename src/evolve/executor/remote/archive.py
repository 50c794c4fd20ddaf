"""Packs Evolve's code and a project into bytes, to send to another machine."""

import io
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pathspec

import evolve
from evolve.source.snapshot import Snapshot

IMPORT_FOLDERS = ("library", "requirements")
"""The folders of `pack_library` that belong on `sys.path`. Evaluated code sees only the first."""
_PART_BYTES = 32 << 20


def pack_library() -> bytes:
    """Return a zip file of Evolve, and of the one pure-Python package that its local executor imports."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for top, package in zip(IMPORT_FOLDERS, (evolve, pathspec), strict=True):
            folder = Path(package.__path__[0])
            for file in folder.rglob("*.py"):
                archive.write(file, Path(top, folder.name, file.relative_to(folder)))
    return packed.getvalue()


def pack_project(snapshot: Snapshot) -> Iterator[bytes]:
    """Yield a tar file of the snapshot, with its large files and granted secrets.

    It comes in parts, so that neither machine holds all of it in memory.
    """
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(snapshot.folder, ".", filter=lambda entry: _skip_large_file(entry, snapshot))
            archive.dereference = True
            for path in (*snapshot.linked, *snapshot.granted):
                archive.add(snapshot.root / path, path, filter=_clear_owner)
        packed.seek(0)
        while part := packed.read(_PART_BYTES):
            yield part


def unpack_project(parts: Iterable[bytes], folder: Path) -> None:
    """Replace `folder` with the project that `pack_project` packed."""
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryFile(dir=folder.parent) as packed:
        packed.writelines(parts)
        packed.seek(0)
        with tarfile.open(fileobj=packed) as archive:
            archive.extraction_filter = lambda entry, _: entry  # The default refuses links that leave the project.
            archive.extractall(folder)


def _skip_large_file(entry: tarfile.TarInfo, snapshot: Snapshot) -> tarfile.TarInfo | None:
    """Leave out the snapshot's link to a large file, since the file itself is added later."""
    return None if entry.name.removeprefix("./") in snapshot.linked else _clear_owner(entry)


def _clear_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Remove an entry's owner.

    Root would otherwise unpack it with a user id that the sandbox's user namespace does not know.
    """
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry
