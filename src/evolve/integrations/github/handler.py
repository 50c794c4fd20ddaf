"""`IssueHandler`: a comment, carried out within a call."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError, needing
from evolve.integrations.github.commands import command_in, require_thread
from evolve.integrations.github.queue import IGNORED, CommandOutcome
from evolve.runner.tasks.service import TaskService

if TYPE_CHECKING:
    from evolve.integrations.github.responder import Responder

_Answer = TypeVar("_Answer")


class IssueHandler:
    """Answers `/evolve` commands as the account in the environment. Its keywords are the operator's settings."""

    def __init__(self, **settings: Any) -> None:
        self._settings = Layer("IssueHandler()", Path.cwd(), settings)
        self._turn = threading.Lock()
        self._task_service: TaskService | None = None
        self._calls = 0

    async def process_comment(
        self, repo: str, issue_number: int, comment_body: str, *, author: str | None = None
    ) -> CommandOutcome:
        """Returns when all is done, a run and its pull request included.

        `author` needs write access. Without it, that is asked of whoever last wrote this text in the thread, and if
        nobody did, of the token's own user, unless the thread shows that it may be a stranger's. A deleted comment
        does not show, so always give it for words that are someone else's.
        """
        require_thread(repo, issue_number)
        if not isinstance(comment_body, str):
            raise InvalidConfigError("`comment_body` must be the comment's text.")
        if command_in(comment_body) is None:  # Opening the desk would make folders, and wake every unfinished task.
            return IGNORED

        def process(responder: "Responder") -> CommandOutcome:
            from evolve.integrations.github.responder import answer_call

            return answer_call(responder, repo, issue_number, comment_body, author)

        return await self._with_responder(process)

    async def resume(self) -> list[CommandOutcome]:
        """Finish what earlier calls in this project left, when they were cancelled or their process ended."""
        orders = await self._with_responder(lambda responder: responder.orders.open())
        return await asyncio.gather(*(self._carry_out(order.comment.key) for order in orders))

    async def _carry_out(self, key: str) -> CommandOutcome:
        return await self._with_responder(lambda responder: responder.carry_out(key))

    async def _with_responder(self, work: Callable[["Responder"], _Answer]) -> _Answer:
        with needing("github", "`IssueHandler`"):
            from evolve.integrations.github.client import RetryPolicy
            from evolve.integrations.github.responder import Responder
        patience = RetryPolicy()

        def in_thread() -> _Answer:
            with self._shared_desk() as task_service:
                return work(Responder(task_service, patience, listens=True))

        # A thread of its own: a run takes long, and the loop's few would soon leave none for `/evolve stop`.
        with ThreadPoolExecutor(1, "evolve-github") as pool:
            done = asyncio.wrap_future(pool.submit(in_thread))
            try:
                return await asyncio.shield(done)
            finally:
                patience.end()
                with suppress(Exception):
                    await done

    @contextmanager
    def _shared_desk(self) -> Iterator[TaskService]:
        with self._turn:
            task_service = self._task_service = self._task_service or TaskService(self._settings.folder, self._settings)
            self._calls += 1
        try:
            yield task_service
        finally:
            with self._turn:
                self._calls -= 1
                if not self._calls:
                    self._task_service = None
                    task_service.close()
