"""One `/evolve optimize`, from its first reply to its last. It goes on from wherever its order was left."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone

from evolve.database.programs import new_run_id
from evolve.errors import DatabaseError, EvolveError, InvalidConfigError, NotOursError
from evolve.integrations.github import messages
from evolve.integrations.github.commands import BLUEPRINTS, Optimize
from evolve.integrations.github.pull_request import deliver, fetched
from evolve.integrations.github.queue import CommandOutcome, CommandQueue, QueuedCommand, TaskStart
from evolve.integrations.github.thread import Thread, ThreadReply
from evolve.program import OptimizeRequest
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.policy import grant_of
from evolve.runner.tasks.scheduler import CANCELLED
from evolve.runner.tasks.service import TaskResult, TaskService

LOOK_SECONDS, LISTEN_SECONDS = 0.5, 30.0
EDIT_SECONDS, HEARTBEAT_SECONDS = 60.0, 300.0


class GitHubRequest:
    """`listen` is called now and then while the task runs."""

    def __init__(
        self,
        task_service: TaskService,
        orders: CommandQueue,
        thread: Thread,
        order: QueuedCommand,
        asked: Optimize,
        listen: Callable[[], None],
    ) -> None:
        self._task_service, self._orders, self._thread = task_service, orders, thread
        self._order, self._listen = order, listen
        self._asked = replace(asked, goal=f"{task_service.config.goal}\n{asked.goal}".strip())

    def run(self) -> CommandOutcome:
        if (start := self._order.start) is None:
            mine = self._say(messages.fetching(self._asked), is_live=True)
            if rival := self._rival_of(mine):
                return self._end(CommandOutcome(state="answered", message=messages.busy(rival.url)))
            try:
                start = self._begin()
            except EvolveError as error:
                return self._end(self._failure(error))
            self._save(replace(self._order, start=start))
        try:
            self._follow(start)
            outcome = deliver(self._thread, self._order.comment, self._asked, start, self._result(start))
        except (NotOursError, DatabaseError):  # The task is not over, so neither is its order.
            raise
        except EvolveError as error:
            outcome = self._failure(error)
        return self._end(replace(outcome, task_id=start.task))

    def _rival_of(self, mine: ThreadReply) -> ThreadReply | None:
        """Looked for after posting, so that of two jobs that begin at once, both see which was first."""
        known = {order.stamp: order.start for order in self._orders.beside(self._order.comment) if order.start}
        for reply in self._thread.replies():
            if start := known.get(reply.stamp):
                if (task := self._task_service.task(start.task)) and not task.ended:
                    return reply
            elif reply.is_live and reply.id < mine.id:
                return reply
        return None

    def _begin(self) -> TaskStart:
        base, config = self._thread.base(), self._task_service.config
        if not base.branch and (config.pass_env or not grant_of(config)["sandboxed"]):
            raise InvalidConfigError(
                "This code is a fork's, and Evolve is set up with `pass_env` or with no sandbox. "
                "Once you trust the code, push it to a branch here and ask on that."
            )
        with fetched(self._thread, base) as checkout:
            blobs = checkout.blobs(self._asked.paths)
            for path in (path for path in self._asked.paths if path not in blobs):
                raise InvalidConfigError(
                    f"There is no file {path} in {base.branch or 'this pull request'}, unless it is behind a link or "
                    "in a submodule. Give its own path from the top of the repository."
                )
            optimize_request = OptimizeRequest(blueprint=BLUEPRINTS[self._asked.aim], targets=self._asked.targets)
            if earlier := self._order.intended:  # Its process ended before the task was whole.
                self._task_service.tasks.discard(earlier.task)
            start = TaskStart(task=new_run_id(), url=base.url, branch=base.branch, commit=checkout.commit, blobs=blobs)
            self._save(replace(self._order, intended=start))
            # They follow the blueprint's goal in a prompt, whereas `goal` would take its place.
            settings = {"instructions": f"{config.instructions}\n{self._asked.goal}".strip()}
            self._task_service.start(
                folder=checkout.files(), optimize_request=optimize_request, settings=settings, id=start.task
            )
        return start

    def _follow(self, start: TaskStart) -> None:
        shown, stage, edited, listened = "", "", time.monotonic(), time.monotonic()
        while (status := self._task_service.status(start.task)).stage not in ("completed", "failed"):
            run = self._task_service.history.read(start.task)
            text = messages.progress(self._asked, start, status, run.summary.result if run else None)
            is_news, age = status.stage != stage or status.error, time.monotonic() - edited
            try:
                if is_news or age >= (HEARTBEAT_SECONDS if text == shown else EDIT_SECONDS):
                    shown, stage, edited = text, status.stage, time.monotonic()
                    # The time makes each edit a change, by which other jobs know that this one is alive.
                    self._say(f"{text} As of {datetime.now(timezone.utc):%H:%M} UTC.", is_live=True)
                if time.monotonic() - listened >= LISTEN_SECONDS:
                    listened = time.monotonic()
                    self._listen()
            except EvolveError as error:
                LOGGER.warning("Task %s goes on, but is out of touch with GitHub. %s", start.task, error)
            if status.error:
                raise NotOursError(f"Task {start.task} cannot go on here. {status.error}")
            self._thread.account.patiently.wait(LOOK_SECONDS)

    def _result(self, start: TaskStart) -> TaskResult:
        try:
            return self._task_service.result(start.task)
        except EvolveError as error:
            # A run that its provider cut short has still had its verdict.
            if isinstance(error.result, TaskResult) and error.result.improved:
                return error.result
            raise

    def _failure(self, error: EvolveError) -> CommandOutcome:
        if str(error) == CANCELLED:
            return CommandOutcome(state="no_gain", message=messages.withdrawn(self._asked))
        said = self._thread.account.mask(str(error)).replace(f"{self._task_service.state.root}/", "")
        return CommandOutcome(state="failed", message=messages.failed(self._asked, said))

    def _end(self, outcome: CommandOutcome) -> CommandOutcome:
        return replace(outcome, comment_url=self._say(outcome.message).url)

    def _say(self, text: str, *, is_live: bool = False) -> ThreadReply:
        order = self._order
        reply = self._thread.reply(order.comment.key, order.stamp, text, is_live=is_live, over=order.reply)
        if reply.id != order.reply:
            self._save(replace(order, reply=reply.id))
        return reply

    def _save(self, order: QueuedCommand) -> None:
        self._orders.save(order)
        self._order = order
