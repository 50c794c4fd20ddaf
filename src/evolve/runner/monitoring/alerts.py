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
_CLOSING_SECONDS = 1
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
    """Records an alert when a run stalls, fails often, or runs low on budget, memory or disk."""

    def __init__(self, database: ProgramDatabase, limits: Limits, thresholds: Thresholds, folders: Sequence[Path]):
        self._database = database
        self._limits = limits
        self._thresholds = thresholds
        self._folders = folders
        self._failed: deque[bool] = deque(maxlen=_WINDOW)
        self._last_progress: float | None = None
        self._last_true: dict[str, float] = {}
        database.subscribe(self._on_event)

    def check(self) -> None:
        """Record an alert for each problem that is new."""
        now = self._database.tally.seconds()
        self._last_progress = now if self._last_progress is None else self._last_progress
        for kind, about, text in self._find_causes(now - self._last_progress):
            if now - self._last_true.get(kind + about, -_QUIET_SECONDS) >= _QUIET_SECONDS:
                self._database.record(Alerted(kind=kind, text=text))
            self._last_true[kind + about] = now

    def _on_event(self, event: Event) -> None:
        """Note when a candidate last finished, and whether it failed."""
        if isinstance(event, Evaluated) or (isinstance(event, Proposed) and event.program.status != "pending"):
            self._last_progress = self._database.tally.seconds()
        if isinstance(event, Evaluated) and event.context == "search":
            self._failed.append(event.evaluation.status in ("failed", "timeout"))
        elif isinstance(event, Proposed) and event.program.status == "rejected":
            self._failed.append(True)

    def _find_causes(self, idle_seconds: float) -> Iterator[tuple[AlertKind, str, str]]:
        """Yield each present problem: its kind, which budget it is about if any, and its message."""
        thresholds, failed = self._thresholds, self._failed
        if 0 < thresholds.stall <= idle_seconds:
            yield (
                "stalled",
                "",
                f"No candidate has finished for {idle_seconds:,.0f} s. Check the model and the executor.",
            )
        if len(failed) >= _FEWEST and 0 < thresholds.failure_rate <= sum(failed) / len(failed):
            yield (
                "failures",
                "",
                f"{sum(failed)} of the last {len(failed)} candidates failed. `evolve serve` shows why.",
            )
        for name, (used, limit) in self._database.tally.spent(self._limits).items():
            is_a_budget = name != "iterations" and (name != "max_time" or not self._limits.search_seconds)
            if is_a_budget and 0 < thresholds.budget <= used / limit:
                yield "budget", name, f"{min(1, used / limit):.0%} of `{name}` is spent."
        if (free := _free_memory() >> 20) < thresholds.memory_mb:
            yield "memory", "", f"Only {free:,} MB of memory is left. Lower `workers` or `memory_mb`."
        for folder in self._folders:
            with suppress(OSError):
                if (free := shutil.disk_usage(folder).free >> 20) < thresholds.disk_mb:
                    yield "disk", "", f"Only {free:,} MB of disk is left for {folder}. `evolve db prune` frees some."


class AlertWebhook:
    """Posts a run's alerts to a web address, without holding up the run."""

    def __init__(self, address: str, run: str) -> None:
        self._address = address
        self._run = run
        self._posts: list[threading.Thread] = []

    def on_event(self, event: Event) -> None:
        """Post the event in a new thread if it is an alert."""
        if isinstance(event, Alerted):
            body = {"text": f"Evolve run {self._run}: {event.text}", "run": self._run, "kind": event.kind}
            post = threading.Thread(target=self._post, args=[to_json({**body, "time": event.time})], daemon=True)
            self._posts = [*filter(threading.Thread.is_alive, self._posts), post]
            post.start()

    def close(self) -> None:
        """Wait briefly for the posts that are still in progress."""
        end = time.monotonic() + _CLOSING_SECONDS
        for post in self._posts:
            post.join(max(0, end - time.monotonic()))

    def _post(self, body: str) -> None:
        """Post one alert, with a few retries."""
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
        """Log the first failure. The error's own text is left out, because it may quote the secret address."""
        if state.attempt_number == 1 and state.outcome:
            error = state.outcome.exception()
            why = getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
            LOGGER.warning("Run %s: `alert_webhook` did not take an alert (%s).", self._run, why)


def _free_memory() -> int:
    """Return the bytes of free memory. In a container, only the container's share counts."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit, used, details = (Path("/sys/fs/cgroup", f"memory.{name}") for name in ("max", "current", "stat"))
        room = int(limit.read_text()) - int(used.read_text())
        return min(free, room + int(dict(map(str.split, details.read_text().splitlines()))["inactive_file"]))
    return free
