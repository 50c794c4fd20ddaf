"""Decides how to respond to a comment.

The webhook, the Action and `IssueHandler` are all fronts to this.
"""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Literal

from evolve.errors import EvolveError, InvalidConfigError, NoRunError, NotLiveError
from evolve.integrations.github import messages
from evolve.integrations.github.client import GitHubClient, PassingError, RetryPolicy
from evolve.integrations.github.commands import Command, Comment, Help, Optimize, Status, Steer, command_in
from evolve.integrations.github.messages import prose
from evolve.integrations.github.queue import IGNORED, CommandOutcome, CommandQueue, QueuedCommand, TaskStart
from evolve.integrations.github.request import LOOK_SECONDS, GitHubRequest
from evolve.integrations.github.thread import MARK, SILENT_WHEN_DEAD_SECONDS, Thread, ThreadReply
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

Admission = Literal["accepted", "repeated", "ignored"]

UNPOSTED = "call-"
"""Starts the key of a command that was given in a call, and is not on GitHub."""
GIVE_UP_SECONDS = 7 * 86400
_BEGINNING_SECONDS = 120
_UNEDITED_SECONDS = 2
"""GitHub's `updated_at` can be a second late on a comment that nobody has edited."""
_REPEATED = CommandOutcome(state="repeated", message="That comment has been taken up already.")


class Responder:
    """With `listens`, a run reads its thread for `guide` and `stop`, which nothing else would bring it."""

    def __init__(self, task_service: TaskService, patience: RetryPolicy, *, listens: bool) -> None:
        self.account = GitHubClient(task_service.config, patience)
        self.orders = CommandQueue(task_service.tasks.folder.parent / "github")
        self._task_service, self._listens = task_service, listens

    def admit(self, comment: Comment) -> Admission:
        """Puts a new command's order on disk. GitHub is not asked."""
        if _command_of(comment) is None:
            return "ignored"
        return "accepted" if self.orders.admit(replace(comment, body=self.account.mask(comment.body))) else "repeated"

    def handle(self, comment: Comment | None) -> CommandOutcome:
        """Returns when all is done. A comment whose order was left open is gone on with."""
        if comment is None or self.admit(comment) == "ignored":
            return IGNORED
        return self.carry_out(comment.key)

    def carry_out(self, key: str) -> CommandOutcome:
        """If this raises, the order stays open where a later try may help or paid work is at stake."""
        with self.orders.claimed(key) as order:
            if order is None:
                return _REPEATED
            try:
                outcome = self._obey(self._caught_up(order))
            except EvolveError as error:
                is_worth_keeping = isinstance(error, PassingError) or self._has_task(self.orders.get(key) or order)
                if not is_worth_keeping or time.time() - order.comment.written > GIVE_UP_SECONDS:
                    self.orders.close(key)
                raise
            self.orders.close(key)
        LOGGER.info("%s#%d, from %s: %s.", *order.comment.thread, order.comment.author, outcome.state)
        return outcome

    def abandon(self) -> None:
        """Say that nobody will go on with the open orders. There is no second try."""
        self.account.patiently.end()
        for order in (order for order in self.orders.open() if order.reply):
            self._thread(order.comment).reply(order.comment.key, order.stamp, messages.ABANDONED, over=order.reply)

    def _has_task(self, order: QueuedCommand) -> bool:
        return bool(order.start or (order.intended and self._task_service.task(order.intended.task)))

    def _caught_up(self, order: QueuedCommand) -> QueuedCommand:
        """Its process may have ended between starting the task and saying so."""
        if order.start is None and self._has_task(order):
            self.orders.save(order := replace(order, start=order.intended))
        return order

    def _obey(self, order: QueuedCommand) -> CommandOutcome:
        comment, thread, command = order.comment, self._thread(order.comment), _command_of(order.comment) or Help()
        if order.start is None and not thread.may_write(comment.author):
            # With no reply, or anyone could make Evolve post.
            return CommandOutcome(state="denied", message=f"{comment.author} has no write access to {comment.repo}.")
        replies = [] if order.start else thread.replies()
        if earlier := next((reply for reply in replies if reply.key == comment.key), None):
            if earlier.stamp != order.stamp or not isinstance(command, Optimize):
                return replace(_REPEATED, comment_url=earlier.url)
            self.orders.save(order := replace(order, reply=earlier.id))
        if isinstance(command, Optimize):
            listen = partial(self._listen, thread, comment, {})
            return GitHubRequest(self._task_service, self.orders, thread, order, command, listen).run()
        if (text := self._answer(thread, comment, command, replies)) is None:
            return CommandOutcome(
                state="answered", message="The run is another job's, which reads this thread and answers."
            )
        return CommandOutcome(
            state="answered", message=text, comment_url=thread.reply(comment.key, order.stamp, text).url
        )

    def _answer(
        self, thread: Thread, comment: Comment, command: Steer | Status | Help, replies: list[ThreadReply]
    ) -> str | None:
        if isinstance(command, Help):
            return messages.usage(command.mistake)
        live = next((reply for reply in replies if reply.is_live), None)
        if isinstance(command, Status):
            if live:
                return messages.status(live.url, live.text)
            return messages.ABOUT_TO_BEGIN if self._is_awaited(thread, comment, replies) else messages.NO_RUN
        try:
            if start := self._started_here(comment):
                note = self._task_service.steer(start.task, command.action, command.text, f"github:{comment.author}")
                return messages.steered(command.action, note)
        except (NotLiveError, NoRunError):
            return messages.NO_RUN
        except InvalidConfigError as error:
            return prose(str(error))
        if live is None and not self._is_awaited(thread, comment, replies):
            return messages.NO_RUN
        if live is None and not self._listens:
            return messages.NOT_BEGUN
        return messages.OUT_OF_REACH if comment.key.startswith(UNPOSTED) else None

    def _is_awaited(self, thread: Thread, comment: Comment, replies: list[ThreadReply]) -> bool:
        """Whether a run was asked for just before, and has no reply yet. Its job may still be starting."""
        posted = thread.comments(since=comment.written - SILENT_WHEN_DEAD_SECONDS)
        return any(
            isinstance(_command_of(each), Optimize) and thread.may_write(each.author)
            for each in (*posted, *(order.comment for order in self.orders.beside(comment)))
            if each.written <= comment.written and all(reply.key != each.key for reply in replies)
        )

    def _started_here(self, comment: Comment) -> TaskStart | None:
        """Waits for a run that was asked for just before, and is still fetching its code."""
        deadline = time.monotonic() + _BEGINNING_SECONDS
        while runs := [o for o in self.orders.beside(comment) if isinstance(_command_of(o.comment), Optimize)]:
            if start := next((order.start for order in reversed(runs) if order.start), None):
                return start
            if time.monotonic() > deadline:
                raise InvalidConfigError(messages.NOT_BEGUN)
            self.account.patiently.wait(LOOK_SECONDS)
        return None

    def _listen(self, thread: Thread, cause: Comment, first_seen: dict[str, str]) -> None:
        """An edit does not count, since someone besides the author can make it."""
        for comment in thread.comments(since=int(cause.written)) if self._listens else ():
            is_as_seen = first_seen.setdefault(comment.key, comment.body) == comment.body
            is_as_written = is_as_seen and comment.edited <= comment.written + _UNEDITED_SECONDS
            if is_as_written and isinstance(_command_of(comment), Steer):
                self.handle(comment)

    def _thread(self, comment: Comment) -> Thread:
        return Thread(self.account, comment.repo, comment.number)


def _command_of(comment: Comment) -> Command | None:
    """With a person's token Evolve's replies are that person's, and are known by their mark."""
    return None if comment.is_by_bot or MARK.match(comment.body) else command_in(comment.body, comment.about)


SUSPECT_SECONDS = 86400


def answer_call(responder: Responder, repo: str, number: int, body: str, author: str | None) -> CommandOutcome:
    """A text that stands in the thread is its author's: passing it on must not lend it the caller's access."""
    thread, words, is_assumed = Thread(responder.account, repo, number), body.split(), not author
    for posted in reversed(comments := thread.comments()):
        if posted.body.split() == words and posted.author.lower() == (author or posted.author).lower():
            return responder.handle(posted)
    if not (author := author or thread.own_login() or responder.account.variables.get("GITHUB_ACTOR")):
        raise InvalidConfigError(
            f"No comment of {repo}#{number} has that text, and the token is no user's. Say whose it is with `author`."
        )
    new = Comment(
        key=UNPOSTED + os.urandom(8).hex(),
        repo=repo,
        number=number,
        author=author,
        body=body,
        written=time.time(),
        is_by_bot=author.endswith("[bot]"),
    )
    for left in (order.comment for order in responder.orders.beside(new)):
        if (left.author, left.body) == (author, body):
            return responder.handle(left)
    suspects = {each.author for each in comments if is_assumed and _may_have_said(each, body)}
    for stranger in (login for login in sorted(suspects) if not thread.may_write(login)):
        said = f"That text may be from {stranger}, who has no write access to {repo}. Say whose it is with `author`."
        return CommandOutcome(state="denied", message=said)
    return responder.handle(new)


def _may_have_said(comment: Comment, body: str) -> bool:
    """Any review may have, since its edits do not show."""
    if comment.is_by_bot or time.time() - max(comment.written, comment.edited) > SUSPECT_SECONDS:
        return False
    holds_it = " ".join(body.split()) in " ".join(comment.body.split())
    return holds_it or bool(comment.edited) or comment.key.startswith("pull_request_review-")
