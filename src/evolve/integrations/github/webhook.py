"""Receive GitHub's webhook deliveries, and carry out their commands in the background, even after a restart."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from githubkit.webhooks import verify

from evolve.errors import BusyError, EvolveError, InvalidConfigError
from evolve.integrations.github.client import RetryPolicy, ShuttingDown
from evolve.integrations.github.commands import parse_event
from evolve.integrations.github.responder import Admission, Responder
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

MAX_ACTIVE_COMMANDS = 1000
RETRY_SECONDS = 300.0
_SHUTDOWN_SECONDS = 10


class GitHubWebhook:
    """Queues the commands that GitHub delivers, and carries out each in a thread.

    Anyone may install a public App, so only `repositories` are served. They are patterns such as `acme/*`.
    """

    def __init__(self, task_service: TaskService, repositories: Sequence[str]) -> None:
        for pattern in repositories:
            if pattern.count("/") != 1:
                raise InvalidConfigError(f'--github cannot be "{pattern:.100}". Give owner/name, or owner/* for all.')
        self._patterns = [pattern.lower() for pattern in repositories]
        self._retry = RetryPolicy()
        self._responder = Responder(task_service, self._retry, listens=False)
        self._secret = self._responder.client.variables.get("GITHUB_WEBHOOK_SECRET", "")
        if not self._secret.strip():
            raise InvalidConfigError("--github needs GITHUB_WEBHOOK_SECRET: the secret that the webhook has on GitHub.")
        self._lock = threading.Lock()
        self._threads: dict[str, threading.Thread] = {}
        self._retry_thread = threading.Thread(target=self._retry_open_commands, name="evolve-github", daemon=True)
        self._retry_thread.start()

    def close(self) -> None:
        """Stop the threads. Open commands stay in the queue for the next start of the service."""
        self._retry.shut_down()
        self._retry_thread.join()
        for thread in self._threads.copy().values():
            thread.join(_SHUTDOWN_SECONDS)

    def is_signed(self, body: bytes, signature: str) -> bool:
        """Return whether a delivery has a valid SHA-256 signature. githubkit alone would also accept SHA-1."""
        return signature.isascii() and signature.startswith("sha256=") and verify(self._secret, body, signature)

    def receive(self, event: str, body: bytes) -> Admission:
        """Queue the command in a delivery whose signature has been checked, and start it in the background.

        This sends no request to GitHub, because GitHub waits only ten seconds for the response.
        """
        try:
            payload = json.loads(body)
        except (ValueError, RecursionError):
            raise InvalidConfigError("That is not JSON. Set the webhook's content type to application/json.") from None
        if (comment := parse_event(event, payload)) is None or not self._serves(comment.repo):
            return "ignored"
        if len(self._threads) >= MAX_ACTIVE_COMMANDS:
            raise BusyError(f"{MAX_ACTIVE_COMMANDS:,} commands are under way already. Deliver this one again later.")
        if (admission := self._responder.admit(comment)) == "accepted":
            self._start_command(comment.key)
        return admission

    def _serves(self, repo: str) -> bool:
        return any(fnmatchcase(repo.lower(), pattern) for pattern in self._patterns)

    def _retry_open_commands(self) -> None:
        """Start every open command at regular intervals, until the webhook is closed."""
        with suppress(ShuttingDown):
            while True:
                for queued in self._responder.queue.list_open():
                    if self._serves(queued.comment.repo):
                        self._start_command(queued.comment.key)
                self._retry.wait(RETRY_SECONDS)

    def _start_command(self, key: str) -> None:
        """Start a thread for a command, unless it has one."""
        with self._lock:
            if key not in self._threads:
                self._threads[key] = thread = threading.Thread(target=self._carry_out, args=[key], daemon=True)
                thread.start()

    def _carry_out(self, key: str) -> None:
        try:
            with suppress(ShuttingDown):
                self._responder.carry_out(key)
        except EvolveError as error:
            LOGGER.error("The command in %s was not carried out. %s", key, error)
        except Exception:
            LOGGER.exception("The command in %s was not carried out.", key)
        finally:
            with self._lock:
                del self._threads[key]
