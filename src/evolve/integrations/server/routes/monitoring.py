"""The health checks and the Prometheus metrics that `/health`, `/ready` and `/metrics` serve."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from evolve.errors import DatabaseError, EvolveError
from evolve.integrations.server.streams import Streams
from evolve.runner.builders.executor import try_executor
from evolve.runner.history import StoredRun
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

_LATEST_RUNS, _LINGER_SECONDS = 200, 600
_CHECK_TIMEOUT_SECONDS = 8


class PrometheusMetrics(Collector):
    """The metrics of the service and of its recent runs.

    A run's metrics are read from its stored summary, so the runs of other processes are included.
    """

    def __init__(self, task_service: TaskService, streams: Streams) -> None:
        self._task_service = task_service
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter("evolve_http_requests", "Answers.", ["route", "status"], registry=registry)
        self._seconds = Histogram("evolve_http_seconds", "Until an answer begins.", registry=registry)
        self.checks = Gauge("evolve_check_passing", "The checks of /ready.", ["check"], registry=registry)
        Gauge("evolve_streams", "Open streams.", registry=registry).set_function(lambda: streams.open)
        tasks = Gauge("evolve_tasks", "Tasks that have not ended.", ["state"], registry=registry)
        tasks.labels("active").set_function(lambda: len(task_service.active))
        tasks.labels("waiting").set_function(lambda: len(task_service.waiting))

    def count(self, route: str, status: int, seconds: float) -> None:
        """Count one HTTP response and the time that it took."""
        self._requests.labels(route, status).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the recent runs. Prometheus calls this on each scrape."""
        candidates = CounterMetricFamily("evolve_candidates", "Finished candidates.", labels=["run", "status"])
        tokens = CounterMetricFamily("evolve_tokens", "The model's tokens.", labels=["run", "direction"])
        cost = CounterMetricFamily("evolve_cost_usd", "Where the price is known.", labels=["run"])
        seconds = CounterMetricFamily("evolve_step_seconds", "The time of all steps.", labels=["run", "part"])
        best = GaugeMetricFamily("evolve_best_score", "The primary metric of the best program.", labels=["run"])
        progress = GaugeMetricFamily("evolve_budget_used_ratio", "Of the budget nearest its end.", labels=["run"])
        live = GaugeMetricFamily("evolve_run_live", "1 while a run is searching and not paused.", labels=["run"])
        for stored in self._read_recent_runs():
            summary, account, result, run = stored.summary, stored.account, stored.summary.result, stored.log.run
            for status, count in vars(result.counts).items():
                if status != "proposed":
                    candidates.add_metric([run, status], count)
            tokens.add_metric([run, "input"], result.usage.input_tokens)
            tokens.add_metric([run, "output"], result.usage.output_tokens)
            if result.usage.cost_usd is not None:
                cost.add_metric([run], result.usage.cost_usd)
            for part, spent in result.time_spent.items():
                seconds.add_metric([run, part], spent)
            if account.best is not None:
                best.add_metric([run], account.best)
            progress.add_metric([run], summary.progress)
            live.add_metric([run], account.is_live and account.stage != "paused")
        yield from (candidates, tokens, cost, seconds, best, progress, live)

    def _read_recent_runs(self) -> Iterator[StoredRun]:
        """Yield the recently updated runs. Older runs are left out to limit the number of series."""
        history, ids = self._task_service.history, self._task_service.active
        with suppress(DatabaseError):
            ids |= set(history.storage.runs()[-_LATEST_RUNS:])
        for id in sorted(ids):
            with suppress(DatabaseError):
                if (run := history.read(id)) and time.time() - run.summary.updated < _LINGER_SECONDS:
                    yield run


@dataclass
class _Check:
    """One health check. It runs in a thread, and its result is cached for `cache_seconds`."""

    name: str
    probe: Callable[[], object]
    cache_seconds: float
    _due: float = 0.0
    _passed: bool = False
    _running: "asyncio.Task[None] | None" = None

    async def passes(self) -> bool:
        """Return whether the check passes, running it again if its result is old. A check that hangs has failed."""
        if time.monotonic() >= self._due and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(asyncio.to_thread(self._run))
        assert self._running
        done, _ = await asyncio.wait([self._running], timeout=_CHECK_TIMEOUT_SECONDS)
        return self._passed and bool(done)

    def _run(self) -> None:
        try:
            self.probe()
        except Exception as error:
            self._passed = False
            LOGGER.warning("The %s check fails: %s", self.name, error)
        else:
            self._passed = True
        self._due = time.monotonic() + (self.cache_seconds if self._passed else min(self.cache_seconds, 10))


class Health:
    """Checks the database, the executor and the disk by really using each."""

    def __init__(self, task_service: TaskService) -> None:
        self._task_service = task_service
        is_cheap = task_service.config.executor in ("auto", "local", "unsandboxed", "modal")
        self._checks = [
            _Check("database", self._check_database, 1),
            _Check(
                "executor", lambda: try_executor(task_service.config, task_service.state.root), 60 if is_cheap else 600
            ),
            _Check("disk", self._check_disk, 1),
        ]

    async def run_checks(self) -> dict[str, bool]:
        """Run the checks together, and return whether each one passes."""
        passed = await asyncio.gather(*(check.passes() for check in self._checks))
        return {check.name: each for check, each in zip(self._checks, passed, strict=True)}

    def _check_database(self) -> None:
        """Write to the database and read from it. The write is a lease, because that leaves nothing behind."""
        self._task_service.history.storage.claim("health", "health", 0)
        self._task_service.history.storage.read("health", 0, 1)

    def _check_disk(self) -> None:
        """Check that the state folder and the temporary folder have free space and can be written."""
        for folder in (self._task_service.tasks.folder.parent, tempfile.gettempdir()):
            if (free := shutil.disk_usage(folder).free >> 20) < self._task_service.config.alert_disk_mb:
                raise EvolveError(f"Only {free:,} MB is left for {folder}, which is under `alert_disk_mb`.")
            with tempfile.TemporaryFile(dir=folder) as file:
                os.write(file.fileno(), b".")
