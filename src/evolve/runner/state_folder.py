"""The `.evolve` folder of a project: its patches, and which database its latest run used. It is private."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from evolve.config_sources import find_project_root
from evolve.database.storage import restrict_to_owner
from evolve.errors import DatabaseError
from evolve.masking import without_password
from evolve.plugins import is_file


@dataclass(frozen=True)
class Latest:
    """Which run was the project's latest, and where it is stored."""

    run: str
    database: str
    script_folder: Path


@dataclass(frozen=True)
class StateFolder:
    """The paths and small files within a project's `.evolve` folder."""

    root: Path
    """The project."""

    @classmethod
    def above(cls, folder: Path) -> "StateFolder | None":
        """Find the nearest state folder at or above `folder`, if there is one."""
        return next((cls(above) for above in (folder, *folder.parents) if (above / ".evolve").is_dir()), None)

    @classmethod
    def of(cls, folder: Path) -> "StateFolder":
        """Find the nearest state folder at or above `folder`, or else return the one that its project would get."""
        return cls.above(folder) or cls(find_project_root(folder))

    @property
    def path(self) -> Path:
        """The `.evolve` folder itself."""
        return self.root / ".evolve"

    @property
    def default_database(self) -> str:
        """The database that is used unless `database` is set."""
        return str(self.path / "evolve.db")

    @property
    def tasks_folder(self) -> Path:
        """The folder of the submitted tasks."""
        return self.path / "tasks"

    @property
    def service_file(self) -> Path:
        """The database of the service's own records."""
        return self.path / "service.db"

    def checkpoints_file(self, run: str) -> Path:
        """Return the path of a plan's checkpoints."""
        return self.path / run / "plan.db"

    def patch_file(self, run: str) -> Path:
        """Return the path of a run's patch."""
        return self.path / run / "best.patch"

    def remember(self, latest: Latest) -> None:
        """Store which run is the latest. Paths within the project are kept relative, so that it can be moved."""
        database = (
            self._relative(Path(latest.database)) if is_file(latest.database) else without_password(latest.database)
        )
        record = {"run": latest.run, "database": database, "script_folder": self._relative(latest.script_folder)}
        self._write("latest.json", json.dumps(record))

    def create(self) -> None:
        """Create the folder, readable only by its owner and ignored by Git."""
        self._write(".gitignore", "*\n")

    def may_upload(self) -> bool:
        """Return whether the user has agreed to upload the project to Modal."""
        return (self.path / "may-upload").exists()

    def allow_upload(self) -> None:
        """Store that the user has agreed to upload the project to Modal."""
        self._write("may-upload", "This project may go up to Modal. Delete this file to be asked again.\n")

    def _write(self, name: str, text: str) -> None:
        """Replace a file in the folder in one step, so that no reader sees a part of it."""
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            restrict_to_owner(self.path)
            (self.path / ".gitignore").write_text("*\n")
            draft = self.path / f"{name}.{os.urandom(4).hex()}"
            draft.touch(mode=0o600)
            draft.write_text(text)
            draft.replace(self.path / name)
        except OSError as error:
            raise DatabaseError(
                f"Cannot write to {self.path}: {error.strerror}. Evolve keeps its patches there."
            ) from error

    def latest(self) -> Latest | None:
        """Read which run is the latest, if there has been one."""
        try:
            record = json.loads((self.path / "latest.json").read_bytes())
            database = str(self.root / record["database"]) if is_file(record["database"]) else record["database"]
            return Latest(record["run"], database, self.root / record["script_folder"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DatabaseError(f"{self.path / 'latest.json'} is damaged ({error}). It is safe to delete.") from error

    def _relative(self, path: Path) -> str:
        return f"./{path.relative_to(self.root).as_posix()}" if path.is_relative_to(self.root) else str(path)
