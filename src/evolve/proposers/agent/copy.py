"""The agent's copy of the project: what goes into it, and what is taken out again."""

import os
import shutil
from pathlib import Path

from evolve.program import Program
from evolve.proposers.agent.presets import is_kept_out
from evolve.source.secret_files import is_config
from evolve.source.target_file import TargetFile
from evolve.source.veil import Veil

_TABLES = (".csv", ".tsv", ".jsonl", ".dat")
_LARGEST_SETTINGS_BYTES, _LARGEST_CODE_BYTES = 64 << 10, 4 << 20
"""Tables, and larger files, are data, which would take too long to search for credentials."""


class Copy:
    """The snapshot in `folder`, less what the veil hides, and with credentials masked."""

    def __init__(self, veil: Veil, folder: Path) -> None:
        snapshot = veil.project.snapshot
        self.folder = folder
        self.linked = tuple(path for path in snapshot.linked if path not in veil.withheld)
        shutil.copytree(snapshot.folder, folder, symlinks=True, ignore=lambda _, names: set(filter(is_kept_out, names)))
        for path in veil.withheld:
            (folder / path).unlink(missing_ok=True)
        self._credentials = veil.project.sources.credentials
        self._files = dict(veil.project.sources.files)
        for path in veil.altered:
            document = veil.without_holdout(path)
            write(folder, path, document.content)
            if file := self._files.get(path):
                self._files[path] = TargetFile(document, file.targets)
        for path in veil.paths:
            self._mask(path)

    def files_of(self, program: Program) -> dict[str, bytes]:
        """Each file that holds a target."""
        return {path: self._credentials.mask_file(file.render(program), path) for path, file in self._files.items()}

    def _mask(self, path: str) -> None:
        file = self.folder / path
        if not file.is_file() or path.endswith(_TABLES):
            return
        if file.stat().st_size <= (_LARGEST_SETTINGS_BYTES if is_config(path) else _LARGEST_CODE_BYTES):
            content = file.read_bytes()
            if b"\0" not in content and (masked := self._credentials.mask_file(content, path)) != content:
                write(self.folder, path, masked)


def write(folder: Path, path: str, content: bytes) -> None:
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    mode = file.stat().st_mode if file.exists() else 0o644
    file.unlink(missing_ok=True)  # It may be read-only, or a link to one of the user's own files.
    file.write_bytes(content)
    file.chmod(mode | 0o200)


def read_end(folder: Path, path: str, limit: int) -> bytes | None:
    """The last `limit` bytes. This runs unconfined, so it follows no link out of `folder` and opens no pipe."""
    file = Path(os.path.realpath(folder / path))
    try:
        if not file.is_relative_to(folder) or not file.is_file():
            return None
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - limit))
            return opened.read(limit)
    except OSError:
        return None
