"""Accepts tasks and reports on them. The engine, the REST API and the MCP server all use this."""

import math
import tempfile
import textwrap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer, read_saved_settings
from evolve.database.log import Log
from evolve.database.programs import new_run_id
from evolve.errors import BusyError, EvolveError, InvalidConfigError, NotLiveError, RunOwnedError
from evolve.events import Action
from evolve.masking import without_password
from evolve.program import OptimizeRequest, Subscriptable
from evolve.proposers.llm.endpoint import has_model
from evolve.result import Result, metric_of_gain
from evolve.runner.account import RunAccount, State, TaskStage, build_task_account
from evolve.runner.builders.executor import is_on_modal, workers_for
from evolve.runner.control import Control, post
from evolve.runner.execute import build_run, require_buildable
from evolve.runner.history import History, StoredRun
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.request import RunRequest
from evolve.runner.state_folder import StateFolder
from evolve.runner.tasks.keys import with_keys_from
from evolve.runner.tasks.policy import Operator, grant_of, may_ask, restrict_to_grant
from evolve.runner.tasks.scheduler import Scheduler
from evolve.runner.tasks.store import SCRIPT, Task, TaskStore
from evolve.search.evaluator import Slots
from evolve.search.run import Run
from evolve.serialization import to_plain
from evolve.source.syntax import indentation

TASKS_AT_ONCE, MOST_WAITING = 16, 500
_OF_THE_PROJECT = ("targets", "goal", "checks", "context_files", "holdout_paths", "start_from", "exclude", "mount_dir")
"""Saved settings that say nothing of a task that brings its own files."""


@dataclass(frozen=True, kw_only=True)
class TaskStatus(Subscriptable):
    """How far a task has got."""

    task_id: str
    stage: TaskStage
    progress: float
    """From 0 to 100, by the budget that is nearest its end; 100 once the task has ended."""
    error: str | None = None
    state: State
    """The state of its run, which tells more cases apart than `stage` does."""


@dataclass(frozen=True, kw_only=True)
class Improvement(Subscriptable):
    """The score before and after a task."""

    improvement: float
    """Per cent of the original's score: 0 with no gain, and infinite for a gain on a score of 0."""
    before: float
    after: float


@dataclass(frozen=True, kw_only=True)
class TaskResult(Result):
    """The result of a task: a run's `Result`, with the code and the gain."""

    code: str
    """The whole file of the targets, as the winner has it, or as it was if there is no gain."""
    metrics: Improvement


class TaskService:
    """Starts, steers and reports on a project's tasks. Every method may block, and may be called from any thread."""

    def __init__(self, folder: Path, settings: Layer, at_once: int = TASKS_AT_ONCE) -> None:
        """Open the project's tasks, and resume the unfinished ones. `settings` override those saved for `folder`."""
        if type(at_once) is not int or at_once < 1:
            raise InvalidConfigError(f"`max_tasks` cannot be {at_once!r}. Give a whole number, 1 or more.")
        self._saved, self._settings = read_saved_settings(folder), settings
        self.config = config = EvolveConfig(self._saved, [settings])
        self._folder, self._first_config = folder.resolve(), config
        self.state = home = StateFolder.of(folder)
        self._location = config.resolve_database() if "database" in config.model_fields_set else home.default_database
        self._temporary_folder = (
            tempfile.TemporaryDirectory(prefix="evolve-engine-") if self._location == "memory" else None
        )
        if self._temporary_folder:
            home = StateFolder(Path(self._temporary_folder.name))
            self._location = home.default_database
        home.create()
        self.tasks = TaskStore(home.tasks_folder)
        self.history = History(self._location, folder, create=True)
        self.history.tasks = self.tasks
        self._slots = Slots(workers_for(config, "modal" if is_on_modal(config) else config.executor))
        shares_no_device = bool(config.gpus or config.cpus)  # A run pins its workers as if it were alone.
        self._scheduler = Scheduler(self.tasks, self._prepare, 1 if shares_no_device else at_once)
        for task in self.tasks.all():
            if not task.ended:
                self._scheduler.enqueue(task.id)

    def close(self) -> None:
        """Stop all work, and close the database. Unfinished tasks are left for the next engine."""
        self._scheduler.close()
        self.history.close()
        if self._temporary_folder:
            self._temporary_folder.cleanup()

    @property
    def active(self) -> set[str]:
        """The ids of the tasks that are running."""
        return set(self._scheduler.active.copy())

    @property
    def waiting(self) -> set[str]:
        """The ids of the tasks that wait for their turn."""
        return self._scheduler.waiting.copy()

    def is_responsive(self) -> bool:
        """Return whether the scheduler answers within a few seconds."""
        return self._scheduler.is_responsive()

    def task(self, id: str) -> Task | None:
        """Return the task with this id, or `None` if there is none."""
        return self.tasks.find(id)

    def resolve_id(self, name: str) -> str:
        """Return the full id of the task with this id, or of the run whose id starts with `name`."""
        return name if self.task(name) else self.history.run_id(name)

    def has_ended(self, id: str) -> bool:
        """Return whether a task or a run has ended."""
        task = self.task(id)
        return task.ended if task else not self.history.run(id).account.is_live

    def start(
        self,
        *,
        code: str | None = None,
        script: str | None = None,
        files: Mapping[str, str] = {},
        folder: Path | None = None,
        optimize_request: OptimizeRequest | None = None,
        settings: Mapping[str, Any],
        id: str | None = None,
    ) -> str:
        """Store and queue a task, and return its id. Raise any error that can be found without running its code.

        Give one of `code`, `script` and `folder`, which is copied as the project of an optimize request. An optimize
        request without targets applies to all of `code` or `script`.

        A caller that must not start a task twice stores a new `id` first, and gives it here.
        """
        if [code, script, folder].count(None) != 2 or (files and code is None) or SCRIPT in files:
            raise InvalidConfigError(f"Give either `script`, or `code` (which is {SCRIPT}) with any other `files`.")
        self.read_keys_again()
        for written, value in settings.items():
            if not may_ask(written, value, self.config):
                raise InvalidConfigError(f"A task may not set `{written}` to that. Only whoever starts the engine may.")
        if len(self._scheduler.waiting) >= MOST_WAITING:
            raise BusyError(f"{MOST_WAITING} tasks are waiting already. Try again when some have ended.")
        task = Task(
            id=id or new_run_id(),
            script=script or "",
            settings=_make_storable(settings),
            grant=grant_of(self.config),
            database=self._database_name(),
            optimize_request=optimize_request
            and replace(optimize_request, targets=optimize_request.targets or (script or SCRIPT,)),
        )
        try:
            if folder:
                self.tasks.copy_project(task.id, folder)
            else:
                self.tasks.write_project(task.id, {} if code is None else {SCRIPT: _dedent(code), **files})
            require_buildable(self._make_request(task))
            self.tasks.save(task)
        except BaseException as error:
            self.tasks.discard(task.id)
            if isinstance(error, InvalidConfigError) and code is not None and str(error).startswith(SCRIPT):
                raise InvalidConfigError(f"In `code`: {error}") from error
            raise
        self._scheduler.enqueue(task.id, is_new=True)
        return task.id

    def status(self, id: str) -> TaskStatus:
        """Return how far a task has got. If the engine that had it is gone, queue it here."""
        self.tasks.get(id)
        account = self.account(id)
        return TaskStatus(
            task_id=id, stage=account.stage, state=account.state, progress=account.progress, error=account.error
        )

    def account(self, name: str) -> RunAccount:
        """Return the account of a run, or of a task that may have no run yet."""
        return self.read(name)[0]

    def accounts(self, latest: int | None = None) -> list[RunAccount]:
        """Return the accounts of all runs and tasks, oldest first, without the stages of plans or any damaged run."""
        return [
            self.account(each.run) if each.is_task and not self._is_settled(each) else each
            for each in self.history.accounts(latest=latest)
        ]

    def _is_settled(self, account: RunAccount) -> bool:
        """Return whether a task's stored account is all there is to say, so that the queue need not be asked."""
        scheduler = self._scheduler
        is_here = account.run in scheduler.waiting or account.run in scheduler.active
        return account.stage in ("completed", "failed") and not is_here and account.run not in scheduler.declined

    def read(self, id: str) -> tuple[RunAccount, StoredRun | None]:
        """Return the account of a run or a task, together with the run that it was made from, if there is one yet."""
        is_waiting, began = id in self._scheduler.waiting, self._scheduler.active.get(id)
        task = self.task(id)  # A run ends before its task does, so this order never shows an ended task as live.
        if task is None:
            found = self.history.run(id)  # It may be only the start of an id.
            return self.read(found.log.run) if found.task and found.log.run != id else (found.account, found)
        run = self.history.read(id)
        account = replace(run, task=task).account if run else build_task_account(task)
        if task.ended:
            return account, run
        why = self._scheduler.declined.get(id)
        if account.is_live and not is_waiting and not why:
            return account, run
        account = replace(account, error=why, stop_reason=None)
        if began and not why:
            is_closing = run is not None and run.summary.updated > began
            return account.with_state("confirming" if is_closing else "starting", is_live=True), run
        if not is_waiting and not why:
            self._scheduler.enqueue(id)  # The engine that had it is gone.
        return account.with_state("queued", is_live=False, why=why and f"This engine cannot run it. {why}"), run

    def result(self, id: str) -> TaskResult:
        """Return the result of a task that has ended. If it failed, raise an error that holds the result so far."""
        task, run = self.tasks.get(id), self.history.read(id)
        if not task.ended:
            raise NotLiveError(f"Task {id} has not ended yet. {self._scheduler.declined.get(id, '')}".strip())
        if run is None or task.error:
            error = EvolveError(task.error or f"The run of task {id} is in {task.database}, unless it was deleted.")
            error.result = run and _make_task_result(run)
            raise error
        return _make_task_result(run)

    def control(self, name: str) -> Control:
        """Return the control of a run, or of a task that may not have begun. A stage gives its plan's."""
        return self.control_of(*self.read(name))

    def control_of(self, account: RunAccount, run: StoredRun | None) -> Control:
        """Return the control of what `read` has returned."""
        stage = None
        if account.plan and self.history.read(account.plan):
            stage, (account, run) = account.run, self.read(account.plan)
        return Control(account, Log(self.history.storage, account.run), run, self.tasks, stage)

    def steer(self, name: str, action: Action, text: str = "", by: str = "") -> str:
        """Send an action to a run or a task, and return what the sender should know, if anything.

        `continue` also resumes a task that has failed.
        """
        if action == "stop":
            return self.stop(name, by)
        control = self.control(name)
        if action == "continue" and not text and control.account.is_task and control.account.state == "failed":
            self._reopen(control.log, by)
            return ""
        return control.send(action, text, by, self.config)

    def stop(self, name: str, by: str = "", *, at_once: bool | None = None) -> str:
        """Stop a run, or cancel a task that waits, as `Control.stop` does."""
        control = self.control(name)
        note = control.stop(by, at_once=at_once)
        if control.account.state == "queued":
            self._scheduler.withdraw(control.log.run)
        return note

    def cancel(self, id: str, by: str = "") -> None:
        """Stop a task without waiting for the work in flight."""
        self.tasks.get(id)
        self.stop(id, by, at_once=True)

    def read_keys_again(self) -> None:
        """Take up the models' keys as they are saved now. If they cannot be read, log why and keep the present ones."""
        try:
            self._read_keys()
        except InvalidConfigError as error:
            LOGGER.warning("The keys could not be read again. %s", error)

    def _read_keys(self) -> None:
        if has_model(self._first_config):  # A key must not make a free engine start to spend.
            saved = with_keys_from(read_saved_settings(self._folder), self._first_config)
            self._saved, self.config = saved, EvolveConfig(saved, [self._settings])

    def _reopen(self, log: Log, by: str) -> None:
        """Queue a failed task again. The note ends any pause that it failed in."""
        self._read_keys()
        post(log, "continue", by=by)
        self.tasks.save(replace(self.tasks.get(log.run), ended=False, error=None))
        self._scheduler.enqueue(log.run, is_new=True)

    def _database_name(self) -> str:
        """Return the database's location without its password, and relative to the project so that it can be moved."""
        return without_password(self._location).removeprefix(f"{self.state.root}/")

    def _prepare(self, task: Task, resources: ExitStack) -> Run:
        """Build a task's run. There is no user to ask, so every question is answered with yes."""
        return build_run(self._make_request(task), resources, lambda question: True, slots=self._slots)

    def _make_request(self, task: Task) -> RunRequest:
        """Make a task's run request, within what its operator allowed."""
        root = self.state.root if task.script else self.tasks.project(task.id).resolve()
        script = (root / (task.script or SCRIPT)).resolve() if "\0" not in task.script else root.parent
        if not script.is_relative_to(root):
            raise InvalidConfigError(f"`script` must be within the project, {root}.")
        if task.database != self._database_name():
            raise RunOwnedError(f"Its run belongs in {task.database}, which is not this engine's `database`.")
        layers = list(self._saved.layers)
        if not task.script:
            layers = [layer.without(lambda written: find_setting(written) in _OF_THE_PROJECT) for layer in layers]
        fixed = {**restrict_to_grant(task.grant, self.config), "database": self._location, "workers": self._slots.size}
        if not (task.script and self.config.mount_dir):
            fixed["mount_dir"] = str(root)
        saved = replace(self._saved, layers=(*layers, self._settings, Layer("the engine", self.state.root, fixed)))
        return RunRequest(
            script=script,
            overrides=Layer("the task's settings", root, task.settings),
            cwd=root,
            resume=task.id,
            optimize_request=task.optimize_request,
            operator=Operator(saved=saved, folder=self.state.root, keeps_runs=not self._temporary_folder),
        )


def _make_storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's settings as plain data."""
    try:
        stored = {
            key: value.total_seconds() if isinstance(value, timedelta) else to_plain(value)
            for key, value in settings.items()
        }
    except RecursionError:
        raise InvalidConfigError("`settings` is nested too deeply.") from None
    return stored


def _make_task_result(run: StoredRun) -> TaskResult:
    """Return a run's result, with the winner's file and the gain in per cent."""
    result, files = run.summary.result, run.sources.files
    path = next(iter(result.best.files), None) or next(iter(files))
    metric = metric_of_gain(result)
    before, after = (version.metrics.get(metric, math.nan) for version in (result.baseline, result.best))
    share = 0.0
    if result.improved:
        share = 100 * abs(after - before) / abs(before) if before else math.inf
    return TaskResult(
        **vars(result),
        code=result.best.files.get(path) or files[path].document.decode(files[path].document.content),
        metrics=Improvement(improvement=share, before=before, after=after),
    )


def _dedent(code: str) -> str:
    """Remove the indentation that code gets from a triple-quoted string inside a function."""
    return textwrap.dedent(code) if indentation(code) else code
