"""The tasks of an engine, each in a folder of its own, so that they outlive the process."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock, Timeout

from evolve import serialization
from evolve.errors import DatabaseError, InvalidConfigError, NoRunError
from evolve.program import OptimizeRequest
from evolve.runner.monitoring.logs import LOGGER
from evolve.source.snapshot import walk_shareable

SCRIPT = "main.py"
MAX_FILES = 1000
CANCELLED = "The task was cancelled while it waited."


@dataclass(frozen=True, kw_only=True)
class Task:
    """A submitted task, as it is stored."""

    id: str
    """The id of the task, and also of its run."""
    script: str = ""
    """A script in the engine's own project. Without one, the task has its own files."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    grant: Mapping[str, Any] = field(default_factory=dict)
    """What the operator allowed when the task was accepted."""
    database: str = ""
    created: float = field(default_factory=time.time)
    ended: bool = False
    error: str | None = None
    optimize_request: OptimizeRequest | None = field(default=None, metadata={"stored_as": "commission"})


@dataclass(frozen=True)
class TaskStore:
    """Keeps each task's record and files in a folder of its own."""

    folder: Path

    def project(self, id: str) -> Path:
        """Return the folder that holds a task's own files."""
        return self.folder / id / "project"

    def write_project(self, id: str, files: Mapping[str, str]) -> None:
        """Write a task's files. Raise `InvalidConfigError` for a path that leaves its project."""
        if len(files) > MAX_FILES:
            raise InvalidConfigError(f"`files` is past the limit of {MAX_FILES:,}.")
        with serialization.writing_to(self.folder, "Tasks"):
            self.project(id).mkdir(parents=True)
        for name, text in files.items():
            path = PurePosixPath(name)
            if path.is_absolute() or {"..", ".evolve"} & set(path.parts) or "\\" in name:
                raise InvalidConfigError(f'`files` names "{name:.100}". Give a path within the project, with / in it.')
            try:
                (file := self.project(id) / path).parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as new:
                    new.write(text.encode())
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", None) or "its name or its content is not valid text"
                raise InvalidConfigError(f'"{name:.100}" of `files` cannot be written: {why}.') from error

    def copy_project(self, id: str, folder: Path) -> None:
        """Copy a folder as a task's project, without its secrets and without links that lead out of it."""
        with serialization.writing_to(self.folder, "Tasks"):
            self.project(id).mkdir(parents=True)
            for path, entry in walk_shareable(folder := folder.resolve()):
                if entry.is_symlink():
                    if (real := Path(os.path.realpath(entry))).is_relative_to(folder):
                        (self.project(id) / path).symlink_to(os.path.relpath(real, Path(entry).parent))
                elif entry.is_dir():
                    (self.project(id) / path).mkdir()
                else:
                    shutil.copy(entry, self.project(id) / path)

    def save(self, task: Task) -> None:
        """Store a task's record."""
        with serialization.writing_to(self.folder, "Tasks"):
            serialization.write_record(self.folder / task.id / "task.json", task)

    def cancel(self, id: str) -> None:
        """Mark a task that waits as cancelled, so that no engine starts it."""
        if not (task := self.get(id)).ended:
            self.save(replace(task, ended=True, error=CANCELLED))

    def discard(self, id: str) -> None:
        """Delete a task's record and files."""
        shutil.rmtree(self.folder / id, ignore_errors=True)

    def get(self, id: str) -> Task:
        """Read a task. Raise `NoRunError` if there is none with this id."""
        file, remedy = self.folder / id / "task.json", "It was left as it is."
        if re.fullmatch(r"\w{1,40}", id) and (task := serialization.read_record(file, Task, remedy=remedy)):
            return task
        raise NoRunError(f'There is no task "{id:.100}".')

    def find(self, id: str) -> Task | None:
        """Return the task with this id, or `None` if there is none."""
        with suppress(NoRunError):
            return self.get(id)
        return None

    def ids(self) -> list[str]:
        """Return the names of the tasks' folders, without reading the tasks."""
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def all(self) -> list[Task]:
        """Read all the tasks, oldest first. One that cannot be read is logged and skipped."""
        found = []
        for file in self.folder.glob("*/task.json"):
            try:
                found.append(self.get(file.parent.name))
            except (DatabaseError, NoRunError) as error:
                LOGGER.warning("%s", error)
        return sorted(found, key=lambda task: task.created)

    def claim(self, id: str) -> FileLock | None:
        """Lock a task for this engine, and return the held lock. Return `None` if another engine has it."""
        lock = FileLock(self.folder / id / "lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return None
        return lock
