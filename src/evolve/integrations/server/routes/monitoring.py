"""The routes of health checks and Prometheus metrics.

Those of runs are read from their stored summaries, so runs of other processes count too.

Each check does the real thing, in a thread, and is remembered for a while.
"""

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

from evolve.database.summary import Summary
from evolve.errors import DatabaseError, EvolveError
from evolve.integrations.server.streams import Streams
from evolve.runner.builders.executor import try_executor
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService

_LATEST_RUNS, _LINGER_SECONDS = 200, 600


class PrometheusMetrics(Collector):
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
        self._requests.labels(route, status).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        candidates = CounterMetricFamily("evolve_candidates", "Finished candidates.", labels=["run", "status"])
        tokens = CounterMetricFamily("evolve_tokens", "The model's tokens.", labels=["run", "direction"])
        cost = CounterMetricFamily("evolve_cost_usd", "Where the price is known.", labels=["run"])
        seconds = CounterMetricFamily("evolve_step_seconds", "The time of all steps.", labels=["run", "part"])
        best = GaugeMetricFamily("evolve_best_score", "The primary metric of the best program.", labels=["run"])
        progress = GaugeMetricFamily("evolve_budget_used_ratio", "Of the budget nearest its end.", labels=["run"])
        live = GaugeMetricFamily("evolve_run_live", "1 while a run is searching and not paused.", labels=["run"])
        for summary in self._recent():
            result, run = summary.result, summary.result.run
            for status, count in vars(result.counts).items():
                if status != "proposed":
                    candidates.add_metric([run, status], count)
            tokens.add_metric([run, "input"], result.usage.input_tokens)
            tokens.add_metric([run, "output"], result.usage.output_tokens)
            if result.usage.cost_usd is not None:
                cost.add_metric([run], result.usage.cost_usd)
            for part, spent in result.time_spent.items():
                seconds.add_metric([run, part], spent)
            if result.best.metrics:
                best.add_metric([run], result.best.metrics[result.primary_metric])
            progress.add_metric([run], summary.progress)
            live.add_metric([run], result.status == "running" and not summary.paused)
        yield from (candidates, tokens, cost, seconds, best, progress, live)

    def _recent(self) -> Iterator[Summary]:
        """A run's series end a while after it does, so that their number stays bounded."""
        history, ids = self._task_service.history, self._task_service.active
        with suppress(DatabaseError):
            ids |= set(history.storage.runs()[-_LATEST_RUNS:])
        for id in sorted(ids):
            with suppress(DatabaseError):
                if (run := history.read(id)) and time.time() - run.summary.updated < _LINGER_SECONDS:
                    yield run.summary


_PATIENCE_SECONDS = 8


@dataclass
class _Check:
    name: str
    examine: Callable[[], object]
    lasts: float
    _due: float = 0.0
    _passed: bool = False
    _running: "asyncio.Task[None] | None" = None

    async def passes(self) -> bool:
        """One that hangs has failed."""
        if time.monotonic() >= self._due and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(asyncio.to_thread(self._examine))
        assert self._running
        done, _ = await asyncio.wait([self._running], timeout=_PATIENCE_SECONDS)
        return self._passed and bool(done)

    def _examine(self) -> None:
        try:
            self.examine()
        except Exception as error:
            self._passed = False
            LOGGER.warning("The %s check fails: %s", self.name, error)
        else:
            self._passed = True
        self._due = time.monotonic() + (self.lasts if self._passed else min(self.lasts, 10))


class Health:
    def __init__(self, task_service: TaskService) -> None:
        self._task_service = task_service
        is_cheap = task_service.config.executor in ("auto", "local", "unsandboxed", "modal")
        self._checks = [
            _Check("database", self._database, 1),
            _Check(
                "executor", lambda: try_executor(task_service.config, task_service.state.root), 60 if is_cheap else 600
            ),
            _Check("disk", self._disk, 1),
        ]

    async def checks(self) -> dict[str, bool]:
        passed = await asyncio.gather(*(check.passes() for check in self._checks))
        return {check.name: each for check, each in zip(self._checks, passed, strict=True)}

    def _database(self) -> None:
        """A lease is the one write that leaves nothing behind."""
        self._task_service.history.storage.claim("health", "health", 0)
        self._task_service.history.storage.read("health", 0, 1)

    def _disk(self) -> None:
        for folder in (self._task_service.tasks.folder.parent, tempfile.gettempdir()):
            if (free := shutil.disk_usage(folder).free >> 20) < self._task_service.config.alert_disk_mb:
                raise EvolveError(f"Only {free:,} MB is left for {folder}, which is under `alert_disk_mb`.")
            with tempfile.TemporaryFile(dir=folder) as file:
                os.write(file.fileno(), b".")
