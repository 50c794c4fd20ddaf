"""Takes GitHub's deliveries, and carries out their commands in the background, across restarts."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from githubkit.webhooks import verify

from evolve.errors import BusyError, EvolveError, InvalidConfigError
from evolve.integrations.github.client import Closing, RetryPolicy
from evolve.integrations.github.commands import comment_in
from evolve.integrations.github.responder import Admission, Responder
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

MOST_UNDER_WAY = 1000
SWEEP_SECONDS = 300.0
_LEAVING_SECONDS = 10


class GitHubWebhook:
    """Anyone may install a public App, so it serves only `repositories`: patterns such as `acme/*`."""

    def __init__(self, task_service: TaskService, repositories: Sequence[str]) -> None:
        for pattern in (pattern for pattern in repositories if pattern.count("/") != 1):
            raise InvalidConfigError(f'--github cannot be "{pattern:.100}". Give owner/name, or owner/* for all.')
        self._patterns = [pattern.lower() for pattern in repositories]
        self._patience = RetryPolicy()
        self._responder = Responder(task_service, self._patience, listens=False)
        self._secret = self._responder.account.variables.get("GITHUB_WEBHOOK_SECRET", "")
        if not self._secret.strip():
            raise InvalidConfigError("--github needs GITHUB_WEBHOOK_SECRET: the secret that the webhook has on GitHub.")
        self._turn = threading.Lock()
        self._threads: dict[str, threading.Thread] = {}
        self._sweeper = threading.Thread(target=self._sweep, name="evolve-github", daemon=True)
        self._sweeper.start()

    def close(self) -> None:
        """Open orders stay as they are, for the next service."""
        self._patience.end()
        self._sweeper.join()
        for thread in self._threads.copy().values():
            thread.join(_LEAVING_SECONDS)

    def is_signed(self, body: bytes, signature: str) -> bool:
        """githubkit would take SHA-1 as well."""
        return signature.isascii() and signature.startswith("sha256=") and verify(self._secret, body, signature)

    def take(self, event: str, body: bytes) -> Admission:
        """A delivery that is signed. It asks GitHub nothing, since GitHub waits only ten seconds for the answer."""
        try:
            payload = json.loads(body)
        except (ValueError, RecursionError):
            raise InvalidConfigError("That is not JSON. Set the webhook's content type to application/json.") from None
        if (comment := comment_in(event, payload)) is None or not self._serves(comment.repo):
            return "ignored"
        if len(self._threads) >= MOST_UNDER_WAY:
            raise BusyError(f"{MOST_UNDER_WAY:,} commands are under way already. Deliver this one again later.")
        if (admission := self._responder.admit(comment)) == "accepted":
            self._take_on(comment.key)
        return admission

    def _serves(self, repo: str) -> bool:
        return any(fnmatchcase(repo.lower(), pattern) for pattern in self._patterns)

    def _sweep(self) -> None:
        with suppress(Closing):
            while True:
                for order in self._responder.orders.open():
                    if self._serves(order.comment.repo):
                        self._take_on(order.comment.key)
                self._patience.wait(SWEEP_SECONDS)

    def _take_on(self, key: str) -> None:
        with self._turn:
            if key not in self._threads:
                self._threads[key] = thread = threading.Thread(target=self._carry_out, args=[key], daemon=True)
                thread.start()

    def _carry_out(self, key: str) -> None:
        try:
            with suppress(Closing):
                self._responder.carry_out(key)
        except EvolveError as error:
            LOGGER.error("The command in %s was not carried out. %s", key, error)
        except Exception:
            LOGGER.exception("The command in %s was not carried out.", key)
        finally:
            with self._turn:
                del self._threads[key]
