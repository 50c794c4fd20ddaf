"""Notices when a run needs its owner, and posts the alert to a webhook."""

import shutil
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import psutil
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from evolve.database import ProgramDatabase
from evolve.events import Alerted, AlertKind, Evaluated, Event, Limits, Proposed
from evolve.runner.monitoring.logs import LOGGER
from evolve.serialization import to_json

_SECONDS, _TRIES = 10, 3
_FIRST_WAIT = 1
_PARTING_SECONDS = 1


class AlertWebhook:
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


_WINDOW, _FEWEST = 50, 20
_QUIET_SECONDS = 600
"""An alert is not repeated until its cause has been gone for this long."""


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The `alert_` settings. 0 turns one off."""

    stall: float
    failure_rate: float
    budget: float
    memory_mb: int
    disk_mb: int


class Alerts:
    def __init__(self, database: ProgramDatabase, limits: Limits, thresholds: Thresholds, folders: Sequence[Path]):
        self._database = database
        self._limits = limits
        self._thresholds = thresholds
        self._folders = folders
        self._failed: deque[bool] = deque(maxlen=_WINDOW)
        self._moved: float | None = None
        self._last_true: dict[str, float] = {}
        database.subscribe(self._hear)

    def look(self) -> None:
        now = self._database.tally.seconds()
        self._moved = now if self._moved is None else self._moved
        for kind, about, text in self._causes(now - self._moved):
            if now - self._last_true.get(kind + about, -_QUIET_SECONDS) >= _QUIET_SECONDS:
                self._database.record(Alerted(kind=kind, text=text))
            self._last_true[kind + about] = now

    def _hear(self, event: Event) -> None:
        if isinstance(event, Evaluated) or (isinstance(event, Proposed) and event.program.status != "pending"):
            self._moved = self._database.tally.seconds()
        if isinstance(event, Evaluated) and event.context == "search":
            self._failed.append(event.evaluation.status in ("failed", "timeout"))
        elif isinstance(event, Proposed) and event.program.status == "rejected":
            self._failed.append(True)

    def _causes(self, still: float) -> Iterator[tuple[AlertKind, str, str]]:
        set_to, failed = self._thresholds, self._failed
        if 0 < set_to.stall <= still:
            yield "stalled", "", f"No candidate has finished for {still:,.0f} s. Check the model and the executor."
        if len(failed) >= _FEWEST and 0 < set_to.failure_rate <= sum(failed) / len(failed):
            yield (
                "failures",
                "",
                f"{sum(failed)} of the last {len(failed)} candidates failed. `evolve serve` shows why.",
            )
        for name, (used, limit) in self._database.tally.spent(self._limits).items():
            is_a_budget = name != "iterations" and (name != "max_time" or not self._limits.search_seconds)
            if is_a_budget and 0 < set_to.budget <= used / limit:
                yield "budget", name, f"{min(1, used / limit):.0%} of `{name}` is spent."
        if (free := _free_memory() >> 20) < set_to.memory_mb:
            yield "memory", "", f"Only {free:,} MB of memory is left. Lower `workers` or `memory_mb`."
        for folder in self._folders:
            with suppress(OSError):
                if (free := shutil.disk_usage(folder).free >> 20) < set_to.disk_mb:
                    yield "disk", "", f"Only {free:,} MB of disk is left for {folder}. `evolve db prune` frees some."


def _free_memory() -> int:
    """A container sees all of the machine's, and may use only its share."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit, used, details = (Path("/sys/fs/cgroup", f"memory.{name}") for name in ("max", "current", "stat"))
        room = int(limit.read_text()) - int(used.read_text())
        return min(free, room + int(dict(map(str.split, details.read_text().splitlines()))["inactive_file"]))
    return free
