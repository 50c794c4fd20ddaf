"""The base class of executors, and the settings of the sandbox."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from evolve.program import Evaluation, Job
from evolve.source.project import Project

_Self = TypeVar("_Self", bound="Executor")


@dataclass(frozen=True, kw_only=True)
class SandboxSettings:
    """The resources, permissions and limits of evaluated code. The fields are the settings of the same names."""

    workers: int = 1
    memory_mb: int = 4096
    cpus: int | None = None
    gpus: tuple[str, ...] = ()
    network: bool = False
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The environment variables that `pass_env` names, with their values."""
    read_paths: tuple[Path, ...] = ()
    setup: tuple[str, ...] = ()
    extra_packages: tuple[str, ...] = ()
    packages_folder: Path | None = None
    """The folder for relative paths in `extra_packages` and for uv's settings. By default it is the project."""
    notify: Callable[[str], None] = lambda message: None
    """Shows the user one line, such as the progress of a slow start."""


class Executor(ABC):
    """The base class of executors, which score jobs against one project.

    Use one inside `async with executor.over(project, settings)`.

    The constructor of a subclass takes only its own options, from `executor_config`. Create any state that changes
    in `__aenter__`.
    """

    project: Project
    settings: SandboxSettings

    def over(self: _Self, project: Project, settings: SandboxSettings) -> _Self:
        """Return a copy of this executor that is bound to one run.

        Args:
            project: The project whose candidates are scored.
            settings: The resources, permissions and limits of evaluated code.

        Returns:
            The copy, which must be entered with `async with` before it runs jobs.
        """
        bound = copy.copy(self)
        bound.project, bound.settings = project, settings
        return bound

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    @abstractmethod
    async def run(self, job: Job) -> Evaluation:
        """Score one job.

        Up to `settings.workers` calls run at once.

        Args:
            job: The candidate's files, and how to score them.

        Returns:
            The evaluation. An error in it counts as the candidate's failure.

        Raises:
            SandboxError: The sandbox failed, and the job should be tried again.
        """
