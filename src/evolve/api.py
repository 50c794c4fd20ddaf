"""The Python interface: `run()` for one run, `Engine` for many, and `Evolution` for a plan."""

import asyncio
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evolve.cli.progress import showing_progress
from evolve.cli.terminal import confirm
from evolve.config_sources import Layer
from evolve.errors import EvolveError, InvalidConfigError
from evolve.result import Result
from evolve.runner.execute import evolve_script
from evolve.runner.plans.budget import ResourceBudget
from evolve.runner.plans.planner import ExplorationStrategy, OptimizationStrategy, Planner
from evolve.runner.request import RunRequest
from evolve.runner.tasks.policy import on_bare_code
from evolve.runner.tasks.service import TASKS_AT_ONCE, TaskResult, TaskService, TaskStatus

_POLL_SECONDS = 0.1


class Engine:
    """Carries out up to `max_tasks` tasks at once, on one pool of `workers`. Other keywords are settings.

    Tasks are kept in the project's `.evolve` folder, and a new engine goes on with those that had not ended.
    """

    def __init__(self, *, max_tasks: int = TASKS_AT_ONCE, **settings: Any) -> None:
        self._task_service = TaskService(Path.cwd(), Layer("Engine()", Path.cwd(), settings), max_tasks)
        self._is_closed = False

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Leave unfinished tasks for the next engine."""
        if not self._is_closed:
            self._is_closed = True
            await asyncio.to_thread(self._task_service.close)

    async def start_task(
        self,
        code: str | None = None,
        goal: str = "",
        blueprint: str | os.PathLike[str] | None = None,
        *,
        script: str | os.PathLike[str] | None = None,
        files: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> str:
        """Queue a task, and return its id, which is also its run's.

        `code` is a script with the decorators, and `files` what it needs beside it; or `script` is one in the project.
        With a `blueprint`, a name or a file, it is bare code, and `targets` may narrow down its functions.
        Its keywords and `settings` can narrow what the engine allows, and never widen it.
        """
        optimize_request = None if blueprint is None else on_bare_code(os.fspath(blueprint), settings, Path.cwd())
        if not all(isinstance(text, str) for text in (code or "", *(files or {}), *(files or {}).values())):
            raise InvalidConfigError("`code` and `files` must be text. To name a file of the project, use `script`.")
        return await asyncio.to_thread(
            self._open.start,
            code=code,
            script=script if script is None else os.path.abspath(script),
            files=files or {},
            optimize_request=optimize_request,
            settings={**settings, **({"goal": goal} if goal else {})},
        )

    async def get_task_status(self, task_id: str) -> TaskStatus:
        return await asyncio.to_thread(self._open.status, task_id)

    async def get_task_results(self, task_id: str) -> TaskResult:
        """Waits for the task's end. If it has failed, raises an `EvolveError` with the result so far as `result`."""
        while (status := await self.get_task_status(task_id)).stage != "completed" and not status.error:
            await asyncio.sleep(_POLL_SECONDS)
        return await asyncio.to_thread(self._open.result, task_id)

    async def list_tasks(self) -> list[str]:
        """Their ids, oldest first."""
        return [task.id for task in await asyncio.to_thread(self._open.tasks.all)]

    async def provide_guidance(self, task_id: str, guidance: str) -> None:
        await asyncio.to_thread(self._open.steer, task_id, "guide", guidance)

    async def pause_task(self, task_id: str) -> None:
        await asyncio.to_thread(self._open.steer, task_id, "pause")

    async def continue_task(self, task_id: str) -> None:
        """Ends a pause, or resumes a task whose run has failed."""
        await asyncio.to_thread(self._open.steer, task_id, "continue")

    async def cancel_task(self, task_id: str) -> None:
        """One that has begun drops what is in flight, and still gets its verdict."""
        await asyncio.to_thread(self._open.cancel, task_id)

    @property
    def _open(self) -> TaskService:
        if self._is_closed:
            raise InvalidConfigError("This engine is closed. A new one goes on with its tasks.")
        return self._task_service


def run(
    script: str | os.PathLike[str],
    *,
    arguments: Sequence[object] = (),
    apply: bool = False,
    require_improvement: bool = False,
    resume: bool | str = False,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Evolve the targets of `script`, which runs only in the sandbox, with `arguments` as its own.

    `resume` is true for the latest run, or a run's id. Other keywords are settings.
    An `EvolveError` that ends a run under way has the result so far as its `result`.
    """
    request = RunRequest(
        script=Path(script).expanduser().resolve(),
        overrides=Layer("run()", Path.cwd(), settings),
        cwd=Path.cwd(),
        resume=resume,
        arguments=tuple(map(str, arguments)),
    )
    return carry_out(request, apply=apply, require_improvement=require_improvement, quiet=quiet)


def carry_out(request: RunRequest, *, apply: bool, require_improvement: bool, quiet: bool) -> Result:
    with showing_progress(quiet=quiet) as watch:
        outcome = evolve_script(request, watch, confirm)
    try:
        if apply:
            outcome.apply()
        if error := outcome.error or (require_improvement and outcome.lack_of_gain()):
            raise error
    except EvolveError as error:
        error.result = outcome.result
        raise
    return outcome.result


__all__ = ["Evolution", "ExplorationStrategy", "OptimizationStrategy", "ResourceBudget"]

_SWITCHES = ("apply", "require_improvement", "quiet")


class Evolution(Planner):
    """Describes a plan by a chain of calls, and runs it. Keywords are settings."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._script: Path | None = None
        self._arguments: tuple[str, ...] = ()
        self._settings |= settings
        self._files = _calling_files()

    def define_problem(
        self, script: str | os.PathLike[str], *, arguments: Sequence[object] = (), **settings: Any
    ) -> "Evolution":
        """The script with the entry point. Budgets among the settings hold for all the stages together."""
        self._script, self._arguments = Path(script).expanduser().resolve(), tuple(map(str, arguments))
        self._settings |= settings
        return self

    def with_execution(self, executor: Any, **settings: Any) -> "Evolution":
        """The executor, by name or as an instance."""
        self._settings |= {"executor": executor, **settings}
        return self

    def scale_to_cloud(self, max_instances: int = 4, **settings: Any) -> "Evolution":
        """Modal, with that many workers."""
        return self.with_execution("modal", workers=max_instances, **settings)

    def run(self, **keywords: Any) -> Result:
        """Starts afresh. It takes settings, and `apply`, `require_improvement` and `quiet`, as `evolve.run` does."""
        return self._run(keywords, goes_on=False)

    def run_with_checkpoints(self, **keywords: Any) -> Result:
        """The same, but if this plan's latest run was killed, interrupted or has failed, it goes on with that."""
        return self._run(keywords, goes_on=True)

    def _run(self, keywords: dict[str, Any], *, goes_on: bool) -> Result:
        if self._script is None:
            raise InvalidConfigError('The plan has no script. Begin with: Evolution().define_problem("main.py")')
        settings = {**self._settings, **keywords}
        switches = {name: bool(settings.pop(name, False)) for name in _SWITCHES}
        request = RunRequest(
            script=self._script,
            overrides=Layer("Evolution()", Path.cwd(), settings),
            cwd=Path.cwd(),
            arguments=self._arguments,
            plan=replace(
                self._plan(), files=self._files | _calling_files(), keeps_checkpoints=goes_on, goes_on=goes_on
            ),
        )
        return carry_out(request, **switches)


def _calling_files() -> frozenset[Path]:
    return frozenset(Path(frame.f_code.co_filename).resolve() for frame, _ in traceback.walk_stack(sys._getframe()))
