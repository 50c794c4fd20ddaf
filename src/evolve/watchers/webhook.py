"""Posts alerts from a thread of its own, so that a slow or dead receiver costs the run nothing."""

import threading
import time
import urllib.request
from http.client import HTTPException

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from evolve.events import Alerted, Event
from evolve.logs import LOGGER
from evolve.records import to_json

_SECONDS, _TRIES = 10, 3
_FIRST_WAIT = 1
_PARTING_SECONDS = 1


class Webhook:
    def __init__(self, address: str, run: str) -> None:
        self._address = address
        self._run = run
        self._posts: list[threading.Thread] = []

    def hear(self, event: Event) -> None:
        if isinstance(event, Alerted):
            body = {"text": f"Evolve run {self._run}: {event.text}", "run": self._run, "kind": event.kind}
            post = threading.Thread(target=self._post, args=[to_json({**body, "time": event.time})], daemon=True)
            self._posts = [*filter(threading.Thread.is_alive, self._posts), post]
            post.start()

    def close(self) -> None:
        end = time.monotonic() + _PARTING_SECONDS
        for post in self._posts:
            post.join(max(0, end - time.monotonic()))

    def _post(self, body: str) -> None:
        for attempt in Retrying(
            retry=retry_if_exception_type((OSError, HTTPException, ValueError)),
            stop=stop_after_attempt(_TRIES),
            wait=wait_exponential(_FIRST_WAIT, exp_base=5),
            after=self._warn,
            retry_error_callback=lambda _: None,
        ):
            with attempt:
                request = urllib.request.Request(self._address, body.encode(), {"Content-Type": "application/json"})
                urllib.request.urlopen(request, timeout=_SECONDS).close()

    def _warn(self, state: RetryCallState) -> None:
        """Logs the first failure, without its own words: they may quote the address, which is a secret."""
        if state.attempt_number == 1 and state.outcome:
            error = state.outcome.exception()
            why = getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
            LOGGER.warning("Run %s: `alert_webhook` did not take an alert (%s).", self._run, why)
