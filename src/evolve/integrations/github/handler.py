"""`IssueHandler`, which carries out a comment's command from Python."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError, importing_extra
from evolve.integrations.github.commands import parse_command, require_thread
from evolve.integrations.github.queue import IGNORED, CommandOutcome
from evolve.runner.tasks.service import TaskService

if TYPE_CHECKING:
    from evolve.integrations.github.responder import Responder

_Answer = TypeVar("_Answer")


class IssueHandler:
    """Answers `/evolve` commands on GitHub, with the token or the App that the environment gives.

    Args:
        **settings: The operator's settings, which apply to every run that a comment starts.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = Layer("IssueHandler()", Path.cwd(), settings)
        self._lock = threading.Lock()
        self._task_service: TaskService | None = None
        self._calls = 0

    async def process_comment(
        self, repo: str, issue_number: int, comment_body: str, *, author: str | None = None
    ) -> CommandOutcome:
        """Carry out the command in a comment, and wait for any run and its pull request.

        The author needs write access. If `author` is not given, it is whoever last wrote this text in the thread. If
        nobody did, it is the token's own user, unless the thread shows that the text may come from someone without
        write access. A deleted comment cannot be seen, so always give `author` for text that someone else wrote.

        Args:
            repo: The repository, as `owner/name`.
            issue_number: The number of the issue or pull request.
            comment_body: The text of the comment.
            author: The GitHub login of the comment's author.

        Returns:
            The outcome, with its `state` and any links. A run that fails gives the state `failed`.

        Raises:
            InvalidConfigError: An argument or the credentials are invalid, or the author cannot be determined.
            IntegrationError: GitHub refused a request or cannot be reached.
        """
        require_thread(repo, issue_number)
        if not isinstance(comment_body, str):
            raise InvalidConfigError("`comment_body` must be the comment's text.")
        if parse_command(comment_body) is None:  # Opening the service would make folders and resume unfinished tasks.
            return IGNORED

        def process(responder: "Responder") -> CommandOutcome:
            from evolve.integrations.github.responder import answer_call

            return answer_call(responder, repo, issue_number, comment_body, author)

        return await self._call_with_responder(process)

    async def resume(self) -> list[CommandOutcome]:
        """Finish the commands that earlier calls in this project left when they were cancelled or their process ended.

        Returns:
            The outcome of each command, oldest first.

        Raises:
            IntegrationError: GitHub refused a request or cannot be reached.
        """
        pending = await self._call_with_responder(lambda responder: responder.queue.list_open())
        return await asyncio.gather(*(self._carry_out(queued.comment.key) for queued in pending))

    async def _carry_out(self, key: str) -> CommandOutcome:
        return await self._call_with_responder(lambda responder: responder.carry_out(key))

    async def _call_with_responder(self, work: Callable[["Responder"], _Answer]) -> _Answer:
        """Call `work` with a responder in a new thread. If this is cancelled, the thread is stopped and awaited."""
        with importing_extra("github", "`IssueHandler`"):
            from evolve.integrations.github.client import RetryPolicy
            from evolve.integrations.github.responder import Responder
        retry = RetryPolicy()

        def in_thread() -> _Answer:
            with self._share_task_service() as task_service:
                return work(Responder(task_service, retry, listens=True))

        # Use a new thread. Long runs would fill the event loop's small pool, and leave no thread for `/evolve stop`.
        with ThreadPoolExecutor(1, "evolve-github") as pool:
            done = asyncio.wrap_future(pool.submit(in_thread))
            try:
                return await asyncio.shield(done)
            finally:
                retry.shut_down()
                with suppress(Exception):
                    await done

    @contextmanager
    def _share_task_service(self) -> Iterator[TaskService]:
        """Yield the task service that concurrent calls share. The last call to finish closes it."""
        with self._lock:
            task_service = self._task_service = self._task_service or TaskService(self._settings.folder, self._settings)
            self._calls += 1
        try:
            yield task_service
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._task_service = None
                    task_service.close()
