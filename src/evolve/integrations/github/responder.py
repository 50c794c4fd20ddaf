"""Decide how to respond to a comment. The webhook, the Action and `IssueHandler` all use this module."""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Literal

from evolve.errors import BusyError, EvolveError, InvalidConfigError, NoRunError, NotLiveError
from evolve.integrations.github import messages
from evolve.integrations.github.client import GitHubClient, RetryPolicy, TransientError
from evolve.integrations.github.commands import (
    Command,
    Comment,
    HelpCommand,
    OptimizeCommand,
    StatusCommand,
    SteerCommand,
    parse_command,
)
from evolve.integrations.github.queue import IGNORED, CommandOutcome, CommandQueue, QueuedCommand, TaskStart
from evolve.integrations.github.request import POLL_SECONDS, GitHubRequest
from evolve.integrations.github.thread import REPLY_MARKER, STALE_REPLY_SECONDS, Thread, ThreadReply
from evolve.runner.markup import format_prose
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

Admission = Literal["accepted", "repeated", "ignored"]

UNPOSTED = "call-"
"""The prefix of the key of a command that was given in a Python call and is not on GitHub."""
GIVE_UP_SECONDS = 7 * 86400
SUSPECT_SECONDS = 86400
"""How long a comment counts as a possible source of text that is passed without its author."""
_BEGINNING_SECONDS = 120
_UNEDITED_SECONDS = 2
"""GitHub's `updated_at` can be a second late on a comment that nobody has edited."""
_REPEATED = CommandOutcome(state="repeated", message="That comment has been handled already.")


class Responder:
    """Queues the commands in comments, checks their authors' access, and carries them out.

    With `listens`, a run polls its thread for `guide` and `stop`. That is needed when no webhook delivers them.
    """

    def __init__(self, task_service: TaskService, retry: RetryPolicy, *, listens: bool) -> None:
        self.client = GitHubClient(task_service.config, retry)
        self.queue = CommandQueue(task_service.tasks.folder.parent / "github")
        self._task_service, self._listens = task_service, listens

    def admit(self, comment: Comment) -> Admission:
        """Put a comment's command in the queue if it is new. This sends no request to GitHub."""
        if _command_of(comment) is None:
            return "ignored"
        return "accepted" if self.queue.admit(replace(comment, body=self.client.mask(comment.body))) else "repeated"

    def handle(self, comment: Comment | None) -> CommandOutcome:
        """Queue a comment's command and carry it out. If it was left unfinished before, it is continued."""
        if comment is None or self.admit(comment) == "ignored":
            return IGNORED
        return self.carry_out(comment.key)

    def carry_out(self, key: str) -> CommandOutcome:
        """Carry out a queued command, and close it.

        If this raises, the command stays open when another attempt may succeed or when its task has started.
        """
        with self.queue.claim(key) as queued:
            if queued is None:
                return _REPEATED
            try:
                outcome = self._dispatch(self._recover_start(queued))
            except EvolveError as error:
                is_worth_keeping = isinstance(error, TransientError) or self._has_task(self.queue.get(key) or queued)
                if not is_worth_keeping or time.time() - queued.comment.written > GIVE_UP_SECONDS:
                    self.queue.close(key)
                raise
            self.queue.close(key)
        LOGGER.info("%s#%d, from %s: %s.", *queued.comment.thread, queued.comment.author, outcome.state)
        return outcome

    def abandon(self) -> None:
        """Tell each open command's thread that its run will not continue. Failed requests are not retried."""
        self.client.retry.shut_down()
        for queued in (queued for queued in self.queue.list_open() if queued.reply):
            self._thread_of(queued.comment).reply(
                queued.comment.key, queued.stamp, messages.ABANDONED, over=queued.reply
            )

    def _has_task(self, queued: QueuedCommand) -> bool:
        return bool(queued.start or (queued.intended and self._task_service.task(queued.intended.task)))

    def _recover_start(self, queued: QueuedCommand) -> QueuedCommand:
        """Record that a command's task has started, if a process ended after starting it and before saving that."""
        if queued.start is None and self._has_task(queued):
            self.queue.save(queued := replace(queued, start=queued.intended))
        return queued

    def _dispatch(self, queued: QueuedCommand) -> CommandOutcome:
        """Check the author's access and that nobody has answered yet, and then run or answer the command."""
        comment = queued.comment
        thread = self._thread_of(comment)
        command = _command_of(comment) or HelpCommand()
        if queued.start is None and not thread.may_write(comment.author):
            # Do not reply, because then anyone could make Evolve post.
            return CommandOutcome(state="denied", message=f"{comment.author} has no write access to {comment.repo}.")
        replies = [] if queued.start else thread.list_replies()
        if earlier := next((reply for reply in replies if reply.key == comment.key), None):
            if earlier.stamp != queued.stamp or not isinstance(command, OptimizeCommand):
                return replace(_REPEATED, comment_url=earlier.url)
            self.queue.save(queued := replace(queued, reply=earlier.id))
        if isinstance(command, OptimizeCommand):
            listen = partial(self._listen, thread, comment, {})
            return GitHubRequest(self._task_service, self.queue, thread, queued, command, listen).run()
        if (text := self._answer(thread, comment, command, replies)) is None:
            return CommandOutcome(
                state="answered", message="The run is another job's, which reads this thread and answers."
            )
        return CommandOutcome(
            state="answered", message=text, comment_url=thread.reply(comment.key, queued.stamp, text).url
        )

    def _answer(
        self,
        thread: Thread,
        comment: Comment,
        command: SteerCommand | StatusCommand | HelpCommand,
        replies: list[ThreadReply],
    ) -> str | None:
        """Act on a command that starts no run, and return the reply. `None` means that another job will answer."""
        if isinstance(command, HelpCommand):
            return messages.render_usage(command.mistake)
        live = next((reply for reply in replies if reply.is_live), None)
        if isinstance(command, StatusCommand):
            if live:
                return messages.render_status(live.url, live.text)
            return messages.ABOUT_TO_BEGIN if self._is_run_starting(thread, comment, replies) else messages.NO_RUN
        start = self._find_local_task(comment)
        try:
            if start:
                note = self._task_service.steer(start.task, command.action, command.text, f"github:{comment.author}")
                return messages.render_steered(command.action, note)
        except NoRunError:
            return messages.NO_RUN
        except NotLiveError as error:
            is_ending = start is not None and not self._task_service.has_ended(start.task)
            return format_prose(str(error)) if is_ending else messages.NO_RUN
        except (InvalidConfigError, BusyError) as error:
            return format_prose(str(error))
        if live is None and not self._is_run_starting(thread, comment, replies):
            return messages.NO_RUN
        if live is None and not self._listens:
            return messages.NOT_BEGUN
        return messages.OUT_OF_REACH if comment.key.startswith(UNPOSTED) else None

    def _is_run_starting(self, thread: Thread, comment: Comment, replies: list[ThreadReply]) -> bool:
        """Return whether a run was requested just before and has no reply yet. Its job may still be starting."""
        posted = thread.list_comments(since=comment.written - STALE_REPLY_SECONDS)
        return any(
            isinstance(_command_of(each), OptimizeCommand) and thread.may_write(each.author)
            for each in (*posted, *(queued.comment for queued in self.queue.list_others_in_thread(comment)))
            if each.written <= comment.written and all(reply.key != each.key for reply in replies)
        )

    def _find_local_task(self, comment: Comment) -> TaskStart | None:
        """Return the task that runs here for the comment's thread, or `None`.

        Waits if it is still fetching its code.
        """
        deadline = time.monotonic() + _BEGINNING_SECONDS
        while runs := [
            each
            for each in self.queue.list_others_in_thread(comment)
            if isinstance(_command_of(each.comment), OptimizeCommand)
        ]:
            if start := next((queued.start for queued in reversed(runs) if queued.start), None):
                return start
            if time.monotonic() > deadline:
                raise InvalidConfigError(messages.NOT_BEGUN)
            self.client.retry.wait(POLL_SECONDS)
        return None

    def _listen(self, thread: Thread, cause: Comment, first_seen: dict[str, str]) -> None:
        """Handle the `guide` and `stop` commands that were posted after `cause`.

        An edited comment is ignored, because someone other than the author can edit it.
        """
        for comment in thread.list_comments(since=int(cause.written)) if self._listens else ():
            is_as_seen = first_seen.setdefault(comment.key, comment.body) == comment.body
            is_as_written = is_as_seen and comment.edited <= comment.written + _UNEDITED_SECONDS
            if is_as_written and isinstance(_command_of(comment), SteerCommand):
                self.handle(comment)

    def _thread_of(self, comment: Comment) -> Thread:
        return Thread(self.client, comment.repo, comment.number)


def _command_of(comment: Comment) -> Command | None:
    """Return a comment's command, or `None` if it has none or was written by a bot or by Evolve.

    With a person's token, Evolve's replies appear under that person's name, so they are recognized by their marker.
    """
    return None if comment.is_by_bot or REPLY_MARKER.match(comment.body) else parse_command(comment.body, comment.about)


def answer_call(responder: Responder, repo: str, number: int, body: str, author: str | None) -> CommandOutcome:
    """Handle a comment's text that was passed to `IssueHandler`, after working out who wrote it.

    Text that is in the thread belongs to its author there. Passing it on must not give it the caller's access.
    """
    thread = Thread(responder.client, repo, number)
    words = body.split()
    is_assumed = not author
    for posted in reversed(comments := thread.list_comments()):
        if posted.body.split() == words and posted.author.lower() == (author or posted.author).lower():
            return responder.handle(posted)
    if not (author := author or thread.fetch_own_login() or responder.client.variables.get("GITHUB_ACTOR")):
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
    for unfinished in (queued.comment for queued in responder.queue.list_others_in_thread(new)):
        if (unfinished.author, unfinished.body) == (author, body):
            return responder.handle(unfinished)
    suspects = {each.author for each in comments if is_assumed and _may_be_source(each, body)}
    if stranger := next((login for login in sorted(suspects) if not thread.may_write(login)), None):
        reason = f"That text may be from {stranger}, who has no write access to {repo}. Say whose it is with `author`."
        return CommandOutcome(state="denied", message=reason)
    return responder.handle(new)


def _may_be_source(comment: Comment, body: str) -> bool:
    """Return whether a recent comment has this text, or may have had it before an edit.

    Any review may have had it, because GitHub does not show whether a review was edited.
    """
    if comment.is_by_bot or time.time() - max(comment.written, comment.edited) > SUSPECT_SECONDS:
        return False
    holds_it = " ".join(body.split()) in " ".join(comment.body.split())
    return holds_it or bool(comment.edited) or comment.key.startswith("pull_request_review-")
