"""The Python interface: `run()` for one run, `Engine` for many, and `Evolution` for a plan."""

import asyncio
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evolve.cli.progress import show_progress
from evolve.cli.terminal import confirm
from evolve.config_sources import Layer
from evolve.errors import EvolveError, InvalidConfigError
from evolve.result import Result
from evolve.runner.execute import evolve_script
from evolve.runner.plans.budget import ResourceBudget
from evolve.runner.plans.planner import ExplorationStrategy, OptimizationStrategy, Planner
from evolve.runner.request import RunRequest, request_for_path
from evolve.runner.tasks.policy import make_optimize_request
from evolve.runner.tasks.service import TASKS_AT_ONCE, TaskResult, TaskService, TaskStatus

__all__ = ["Engine", "Evolution", "ExplorationStrategy", "OptimizationStrategy", "ResourceBudget", "run"]

_POLL_SECONDS = 0.1
_SWITCHES = ("apply", "require_improvement", "quiet")


def run(
    script: str | os.PathLike[str] | None = None,
    *,
    arguments: Sequence[object] = (),
    apply: bool = False,
    require_improvement: bool = False,
    resume: bool | str = False,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Evolve the targets of a script, and return the result. The script runs only in the sandbox.

    Args:
        script: The file with the `@main_entrypoint`, or the folder of another tool's task. Leave it out to score by
            the `command` setting.
        arguments: The script's own command-line arguments.
        apply: Whether to write the winner into the project's files.
        require_improvement: Whether to raise an error if there is no gain.
        resume: `True` to resume the latest run, or the id of a run to resume.
        quiet: Whether to hide the progress display.
        **settings: Any settings.

    Returns:
        The result of the run.

    Raises:
        ConfigurationError: If the settings or the script are invalid.
        NoImprovementError: If `require_improvement` is set and there is no gain.
        ConvergenceError: In its place, if the proposer only repeated itself.
        EvolveError: If an error ends the run. Its `result` holds the result so far.
    """
    path, overrides = None if script is None else Path(script), Layer("run()", Path.cwd(), settings)
    request = replace(request_for_path(path, overrides, Path.cwd(), list(map(str, arguments))), resume=resume)
    return _run_request(request, apply=apply, require_improvement=require_improvement, quiet=quiet)


class Engine:
    """Carries out many tasks at once, on one pool of `workers`.

    Tasks are kept in the project's `.evolve` folder, and a new engine resumes those that had not ended. Use it with
    `async with`, or call `close`.

    Args:
        max_tasks: The most tasks that run at once.
        **settings: Any settings. They are also the limits of what a task may ask for.

    Raises:
        InvalidConfigError: If a setting is invalid.
    """

    def __init__(self, *, max_tasks: int = TASKS_AT_ONCE, **settings: Any) -> None:
        self._task_service = TaskService(Path.cwd(), Layer("Engine()", Path.cwd(), settings), max_tasks)
        self._is_closed = False

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stop the engine. Unfinished tasks are left for the next one."""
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
        """Queue a task. Give either `code` or `script`.

        Args:
            code: The text of a script with Evolve's decorators, or of bare code if there is a `blueprint`.
            goal: What a better version is.
            blueprint: The name or the file of a blueprint that scores bare code. The setting `targets` may then choose
                among its functions.
            script: The path of a script in the project.
            files: Other files that `code` needs, as a mapping from path to text.
            **settings: Settings for this task. They can narrow what the engine allows, but never widen it.

        Returns:
            The task's id, which is also its run's.

        Raises:
            InvalidConfigError: If the code or a setting is invalid, or the task may not set it.
            BusyError: If too many tasks are waiting.
        """
        optimize_request = (
            None if blueprint is None else make_optimize_request(os.fspath(blueprint), settings, Path.cwd())
        )
        if not all(isinstance(text, str) for text in (code or "", *(files or {}), *(files or {}).values())):
            raise InvalidConfigError("`code` and `files` must be text. To name a file of the project, use `script`.")
        return await asyncio.to_thread(
            self._service.start,
            code=code,
            script=script if script is None else os.path.abspath(script),
            files=files or {},
            optimize_request=optimize_request,
            settings={**settings, **({"goal": goal} if goal else {})},
        )

    async def get_task_status(self, task_id: str) -> TaskStatus:
        """Return how far a task has got.

        Args:
            task_id: The id that `start_task` returned.

        Returns:
            Its `stage`, its `progress` from 0 to 100, and any `error`.

        Raises:
            NoRunError: If there is no such task.
        """
        return await asyncio.to_thread(self._service.status, task_id)

    async def get_task_results(self, task_id: str) -> TaskResult:
        """Wait for a task to end, and return its result.

        Args:
            task_id: The id that `start_task` returned.

        Returns:
            The run's result, with the best `code` and the gain in `metrics`.

        Raises:
            EvolveError: If the task has failed. Its `result` holds the result so far.
        """
        while (status := await self.get_task_status(task_id)).stage != "completed" and not status.error:
            await asyncio.sleep(_POLL_SECONDS)
        return await asyncio.to_thread(self._service.result, task_id)

    async def list_tasks(self) -> list[str]:
        """List the project's tasks.

        Returns:
            Their ids, oldest first.
        """
        return [task.id for task in await asyncio.to_thread(self._service.tasks.all)]

    async def provide_guidance(self, task_id: str, guidance: str) -> str:
        """Add advice to a task's later prompts.

        Args:
            task_id: The id that `start_task` returned.
            guidance: The advice.

        Returns:
            What you should know, such as which earlier advice no longer fits in a prompt. It is usually empty.

        Raises:
            InvalidConfigError: If the advice is empty or too long.
            NotLiveError: If the task has ended, or is stopping.
        """
        return await asyncio.to_thread(self._service.steer, task_id, "guide", guidance)

    async def pause_task(self, task_id: str) -> None:
        """Pause a task until `continue_task` is called.

        Args:
            task_id: The id that `start_task` returned.

        Raises:
            NotLiveError: If the task has ended.
        """
        await asyncio.to_thread(self._service.steer, task_id, "pause")

    async def continue_task(self, task_id: str) -> None:
        """End a task's pause, or resume a task whose run has failed.

        Args:
            task_id: The id that `start_task` returned.

        Raises:
            NotLiveError: If the task has ended in any other way.
        """
        await asyncio.to_thread(self._service.steer, task_id, "continue")

    async def cancel_task(self, task_id: str) -> None:
        """Cancel a task. One that has begun drops the work in flight, and still gets its verdict.

        Args:
            task_id: The id that `start_task` returned.

        Raises:
            NoRunError: If there is no such task.
            NotLiveError: If the task has ended.
        """
        await asyncio.to_thread(self._service.cancel, task_id)

    @property
    def _service(self) -> TaskService:
        """The task service. Using it raises once the engine is closed."""
        if self._is_closed:
            raise InvalidConfigError("This engine is closed. A new one goes on with its tasks.")
        return self._task_service


def _run_request(request: RunRequest, *, apply: bool, require_improvement: bool, quiet: bool) -> Result:
    """Carry out a request with a progress display, and apply or require a gain if asked to."""
    with show_progress(quiet=quiet) as watch:
        outcome = evolve_script(request, watch, confirm)
    try:
        if apply:
            outcome.apply()
        if error := outcome.error or (require_improvement and outcome.make_no_gain_error()):
            raise error
    except EvolveError as error:
        error.result = outcome.result
        raise
    return outcome.result


class Evolution(Planner):
    """Describes a plan by a chain of calls, and runs it.

    Args:
        **settings: Settings for the whole plan.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._script: Path | None = None
        self._arguments: tuple[str, ...] = ()
        self._has_problem = False
        self._settings |= settings
        self._files = _find_calling_files()

    def define_problem(
        self, script: str | os.PathLike[str] | None = None, *, arguments: Sequence[object] = (), **settings: Any
    ) -> "Evolution":
        """Name the script whose targets the plan evolves.

        Args:
            script: The file with the `@main_entrypoint`, or the folder of another tool's task. Leave it out to score
                by the `command` setting.
            arguments: The script's own command-line arguments.
            **settings: Settings for the whole plan. A budget among them limits all the stages together.

        Returns:
            This object.
        """
        self._script = None if script is None else Path(script).expanduser().resolve()
        self._arguments, self._has_problem = tuple(map(str, arguments)), True
        self._settings |= settings
        return self

    def with_execution(self, executor: Any, **settings: Any) -> "Evolution":
        """Choose where candidates are evaluated.

        Args:
            executor: An executor's name, or an instance.
            **settings: More settings for the whole plan.

        Returns:
            This object.
        """
        self._settings |= {"executor": executor, **settings}
        return self

    def scale_to_cloud(self, max_instances: int = 4, **settings: Any) -> "Evolution":
        """Evaluate candidates on Modal.

        Args:
            max_instances: The number of workers.
            **settings: More settings for the whole plan.

        Returns:
            This object.
        """
        return self.with_execution("modal", workers=max_instances, **settings)

    def run(self, **keywords: Any) -> Result:
        """Run the plan from its start.

        Args:
            **keywords: Settings, and `apply`, `require_improvement` and `quiet`, as for `evolve.run`.

        Returns:
            The result of the whole plan, with a row for each stage.

        Raises:
            InvalidConfigError: If the plan or its settings are invalid.
            EvolveError: If an error ends the plan. Its `result` holds the result so far.
        """
        return self._run(keywords, resumes=False)

    def run_with_checkpoints(self, **keywords: Any) -> Result:
        """Run the plan, or resume its latest run if that was killed, was interrupted or has failed.

        Args:
            **keywords: The same as for `run`.

        Returns:
            The result of the whole plan, with a row for each stage.

        Raises:
            InvalidConfigError: If the plan is invalid, or the project has changed since the run to resume.
            EvolveError: If an error ends the plan. Its `result` holds the result so far.
        """
        return self._run(keywords, resumes=True)

    def _run(self, keywords: dict[str, Any], *, resumes: bool) -> Result:
        """Make the plan's run request, and carry it out."""
        if not self._has_problem:
            raise InvalidConfigError('The plan has no script. Begin with: Evolution().define_problem("main.py")')
        settings = {**self._settings, **keywords}
        switches = {name: bool(settings.pop(name, False)) for name in _SWITCHES}
        files = self._files | _find_calling_files()
        program = tuple(sys.argv) if resumes and Path(sys.argv[0]).resolve() in files else ()
        request = replace(
            request_for_path(self._script, Layer("Evolution()", Path.cwd(), settings), Path.cwd(), self._arguments),
            plan=replace(self._plan(), files=files, keeps_checkpoints=resumes, resumes=resumes, program=program),
        )
        return _run_request(request, **switches)


def _find_calling_files() -> frozenset[Path]:
    """Return the files on the call stack. They describe the plan, so editing them does not prevent a resume."""
    return frozenset(Path(frame.f_code.co_filename).resolve() for frame, _ in traceback.walk_stack(sys._getframe()))
