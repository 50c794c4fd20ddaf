"""Carry out one `/evolve optimize` command, from its first reply to its last."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone

from evolve.database.programs import new_run_id
from evolve.errors import DatabaseError, EvolveError, InvalidConfigError, NothingChangedError, RunOwnedError
from evolve.integrations.github import messages
from evolve.integrations.github.commands import BLUEPRINTS, OptimizeCommand
from evolve.integrations.github.pull_request import Checkout, deliver, fetch_checkout
from evolve.integrations.github.queue import CommandOutcome, CommandQueue, QueuedCommand, TaskStart
from evolve.integrations.github.thread import Thread, ThreadReply
from evolve.program import OptimizeRequest
from evolve.runner.markup import format_prose
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.policy import grant_of
from evolve.runner.tasks.service import TaskResult, TaskService
from evolve.runner.tasks.store import CANCELLED

POLL_SECONDS, LISTEN_SECONDS = 0.5, 30.0
EDIT_SECONDS, HEARTBEAT_SECONDS = 60.0, 300.0


class GitHubRequest:
    """One `/evolve optimize` command, which continues from the state that the queue holds for it.

    `listen` is called regularly while the task runs, to look for new commands in the thread.
    """

    def __init__(
        self,
        task_service: TaskService,
        queue: CommandQueue,
        thread: Thread,
        queued: QueuedCommand,
        command: OptimizeCommand,
        listen: Callable[[], None],
    ) -> None:
        self._task_service, self._queue, self._thread = task_service, queue, thread
        self._queued, self._listen = queued, listen
        self._command = replace(command, goal=f"{task_service.config.goal}\n{command.goal}".strip())

    def run(self) -> CommandOutcome:
        """Start the task if needed, report its progress until it ends, and deliver its result."""
        if (start := self._queued.start) is None:
            mine = self._post(messages.render_fetching(self._command), is_live=True)
            if other := self._find_other_run(mine):
                return self._finish(CommandOutcome(state="answered", message=messages.render_busy(other.url)))
            try:
                start = self._start_task()
            except EvolveError as error:
                return self._finish(self._describe_failure(error))
            self._save(replace(self._queued, start=start))
        try:
            self._follow(start)
            outcome = deliver(self._thread, self._queued.comment, self._command, start, self._get_result(start))
        except (RunOwnedError, DatabaseError):  # The task is not over, so the command must stay open.
            raise
        except EvolveError as error:
            outcome = self._describe_failure(error)
        return self._finish(replace(outcome, task_id=start.task))

    def _find_other_run(self, mine: ThreadReply) -> ThreadReply | None:
        """Return the reply of another run that is under way in this thread, or `None`.

        Call this after posting `mine`, so that two jobs that start together agree on which was first.
        """
        known = {
            queued.stamp: queued.start
            for queued in self._queue.list_others_in_thread(self._queued.comment)
            if queued.start
        }
        for reply in self._thread.list_replies():
            if start := known.get(reply.stamp):
                if (task := self._task_service.task(start.task)) and not task.ended:
                    return reply
            elif reply.is_live and reply.id < mine.id:
                return reply
        return None

    def _start_task(self) -> TaskStart:
        """Fetch the code and start the task."""
        base, config = self._thread.find_base(), self._task_service.config
        if not base.branch and (config.pass_env or not grant_of(config)["sandboxed"]):
            raise InvalidConfigError(
                "This code is a fork's, and Evolve is set up with `pass_env` or with no sandbox. "
                "Once you trust the code, push it to a branch here and ask on that."
            )
        with fetch_checkout(self._thread, base) as checkout:
            blobs = checkout.find_blobs(self._command.paths) if self._command.paths else checkout.find_python_blobs()
            if path := next((path for path in self._command.paths if path not in blobs), None):
                raise InvalidConfigError(
                    f"There is no file {path} in {base.branch or 'this pull request'}, unless it is behind a link or "
                    "in a submodule. Give its own path from the top of the repository."
                )
            optimize_request = self._make_optimize_request(checkout)
            if earlier := self._queued.intended:  # An earlier process ended while it was creating the task.
                self._task_service.tasks.discard(earlier.task)
            start = TaskStart(task=new_run_id(), url=base.url, branch=base.branch, commit=checkout.commit, blobs=blobs)
            self._save(replace(self._queued, intended=start))
            # `instructions` adds to the blueprint's goal, whereas `goal` would replace it.
            settings = {"instructions": f"{config.instructions}\n{self._command.goal}".strip()}
            self._task_service.start(
                folder=checkout.write_files(), optimize_request=optimize_request, settings=settings, id=start.task
            )
        return start

    def _make_optimize_request(self, checkout: Checkout) -> OptimizeRequest:
        """Return what the task is asked to do. Its folder has no Git history, so the changes are listed here."""
        command = self._command
        functions = checkout.list_changed_functions(command.changed) if command.changed else []
        if command.changed and not functions:
            raise NothingChangedError(f"No function differs from {command.changed}, so there is nothing to improve.")
        return OptimizeRequest(
            blueprint=BLUEPRINTS[command.aim],
            targets=command.targets or (".",),
            whole_program=bool(command.changed) or not command.targets,
            changed=command.changed,
            changed_functions=tuple(functions),
        )

    def _follow(self, start: TaskStart) -> None:
        """Wait for the task to end, and keep its comment on GitHub up to date."""
        shown = stage = ""
        edited = listened = time.monotonic()
        while (status := self._task_service.status(start.task)).stage not in ("completed", "failed"):
            run = self._task_service.history.read(start.task)
            text = messages.render_progress(self._command, start, status, run.summary.result if run else None)
            has_changed, age = status.stage != stage or status.error, time.monotonic() - edited
            try:
                if has_changed or age >= (HEARTBEAT_SECONDS if text == shown else EDIT_SECONDS):
                    shown, stage, edited = text, status.stage, time.monotonic()
                    # The time makes every edit a real change, which tells other jobs that this one is alive.
                    self._post(f"{text} As of {datetime.now(timezone.utc):%H:%M} UTC.", is_live=True)
                if time.monotonic() - listened >= LISTEN_SECONDS:
                    listened = time.monotonic()
                    self._listen()
            except EvolveError as error:
                LOGGER.warning("Task %s continues, but cannot reach GitHub. %s", start.task, error)
            if status.error:
                raise RunOwnedError(f"Task {start.task} cannot go on here. {status.error}")
            self._thread.client.retry.wait(POLL_SECONDS)

    def _get_result(self, start: TaskStart) -> TaskResult:
        """Return the task's result. A task that failed after it found a gain still has one."""
        try:
            return self._task_service.result(start.task)
        except EvolveError as error:
            # A run that a provider's error ended still has a verdict.
            if isinstance(error.result, TaskResult) and error.result.improved:
                return error.result
            raise

    def _describe_failure(self, error: EvolveError) -> CommandOutcome:
        if str(error) == CANCELLED:
            return CommandOutcome(state="no_gain", message=messages.render_cancelled(self._command))
        if isinstance(error, NothingChangedError):
            return CommandOutcome(state="no_gain", message=format_prose(str(error)))
        detail = self._thread.client.mask(str(error)).replace(f"{self._task_service.state.root}/", "")
        return CommandOutcome(state="failed", message=messages.render_failed(self._command, detail))

    def _finish(self, outcome: CommandOutcome) -> CommandOutcome:
        """Post the final message, and return the outcome with that comment's address."""
        return replace(outcome, comment_url=self._post(outcome.message).url)

    def _post(self, text: str, *, is_live: bool = False) -> ThreadReply:
        """Post this command's reply, or edit it if it exists."""
        queued = self._queued
        reply = self._thread.reply(queued.comment.key, queued.stamp, text, is_live=is_live, over=queued.reply)
        if reply.id != queued.reply:
            self._save(replace(queued, reply=reply.id))
        return reply

    def _save(self, queued: QueuedCommand) -> None:
        self._queue.save(queued)
        self._queued = queued
