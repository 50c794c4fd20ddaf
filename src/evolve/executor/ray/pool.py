"""Starts the Ray actors of one run, and gives them jobs."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from evolve.errors import EvolveError, SandboxError
from evolve.executor.base import Executor
from evolve.executor.environment import build_thread_limits
from evolve.executor.ray import actor
from evolve.executor.remote.archive import IMPORT_FOLDERS, pack_library, pack_project
from evolve.executor.remote.protocol import RelayMessage, RemoteRun
from evolve.program import Evaluation, Job

_QUIET_SECONDS = 20
_PLACEMENT_SECONDS = 600
_STOP_SECONDS = 5
_FAILED_STARTS = 3


@dataclass(eq=False)
class _Actor:
    """A Ray actor. Once it is placed, it has a `node` and a `rank` among that node's actors."""

    handle: Any
    node: "_Node | None" = None
    rank: int = 0


@dataclass
class _Node:
    """A machine of the cluster, whose actors share one copy of the project."""

    place: str | None = None
    """The folder of its copy of the project."""
    unpacking: asyncio.Lock = field(default_factory=asyncio.Lock)


class ActorPool(Executor):
    """An executor that runs jobs on Ray actors.

    A job takes the next idle actor, never one that still waits for room, so `workers` may exceed the size of the
    cluster. `env` is added to each actor's environment variables.
    """

    def __init__(self, remote_run: RemoteRun, env: Mapping[str, str]) -> None:
        self.project, self.settings = remote_run.project, remote_run.settings
        self._encoded_run = remote_run.encode()
        self._resources = {"num_cpus": remote_run.settings.cpus or 1, "num_gpus": 1 if remote_run.settings.gpus else 0}
        self._env = {**env, **build_thread_limits(self._resources["num_cpus"])}
        self._actors: set[_Actor] = set()
        self._idle: list[_Actor] = []
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._changed = asyncio.Event()
        self._jobs = 0
        self._failures: list[EvolveError] = []
        """The errors of the starts that have failed since the last one that worked."""
        self._notices: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "ActorPool":
        ray.cloudpickle.register_pickle_by_value(actor)  # type: ignore[no-untyped-call]
        self._remote = ray.remote(actor.EvolveWorker).options(**self._resources)
        self._library = ray.put(pack_library())
        parts = map(ray.put, pack_project(self.project.snapshot))
        self._parts = asyncio.ensure_future(asyncio.to_thread(list, parts))
        self._add_actor()
        return self

    async def __aexit__(self, *exception: object) -> None:
        actors = list(self._actors)
        if stopping := [asyncio.ensure_future(each.handle.stop.remote()) for each in actors if each.node]:
            await asyncio.wait(stopping, timeout=_STOP_SECONDS)
        for task in self._tasks:
            task.cancel()
        for each in actors:
            self._drop(each)

    async def run(self, job: Job) -> Evaluation:
        """Score a job on the next idle actor."""
        self._jobs += 1
        try:
            return await self._ask(await self._acquire(), job)
        finally:
            self._jobs -= 1

    async def _ask(self, taken: _Actor, job: Job) -> Evaluation:
        """Run a job on an actor. Raise `SandboxError` if the actor is lost."""
        call = taken.handle.run.remote(RelayMessage.from_job(job).encode())
        try:
            line = await call
        except asyncio.CancelledError:
            ray.cancel(call)
            self._release(taken)  # Its own pool makes the next job wait for this one's end.
            raise
        except RayError as error:
            self._drop(taken)
            # If the node is gone, its other idle actors would use up the job's other attempts.
            for neighbour in [each for each in self._idle if each.node is taken.node]:
                self._idle.remove(neighbour)
                self._spawn(self._check(neighbour))
            raise SandboxError(f"Ray lost a worker: {error}") from error
        self._release(taken)
        return RelayMessage.decode(line).to_evaluation()

    async def _acquire(self) -> _Actor:
        """Wait for an idle actor, starting more if there are jobs for them."""
        unplaced = 0
        while not self._idle:
            placed = any(each.node for each in self._actors)
            if len(self._failures) < _FAILED_STARTS:
                for _ in range(min(self._jobs, self.settings.workers) - len(self._actors)):
                    self._add_actor()
            elif not placed:
                raise self._failures.pop()
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), _QUIET_SECONDS)
            except asyncio.TimeoutError:
                unplaced = 0 if any(each.node for each in self._actors) else unplaced + _QUIET_SECONDS
                self._report_wait(unplaced)
        return self._idle.pop()

    def _report_wait(self, seconds: float) -> None:
        """Tell the user that no actor has been placed yet, or raise `SandboxError` after too long."""
        room = f"room for a worker ({self._resources['num_cpus']} CPU, {self._resources['num_gpus']} GPU)"
        if seconds >= _PLACEMENT_SECONDS:
            raise SandboxError(f"Ray had no {room} in {seconds:g} s. See `ray status`, and check `cpus` and `gpus`.")
        if seconds:
            self._notify_once(f"Waiting for Ray to find {room}")

    def _add_actor(self) -> None:
        added = _Actor(self._remote.remote(self._library, IMPORT_FOLDERS, self._env))
        self._actors.add(added)
        self._spawn(self._start(added))

    async def _start(self, new: _Actor) -> None:
        """Wait until an actor is placed, start its worker, and mark it idle."""
        try:
            node = self._nodes[await new.handle.get_node_id.remote()]
            ranks = {each.rank for each in self._actors if each.node is node}
            new.node, new.rank = node, next(rank for rank in itertools.count() if rank not in ranks)
            self._spawn(self._listen(new))
            parts = await asyncio.shield(self._parts)
            async with node.unpacking:
                line, node.place = await new.handle.start.remote(self._encoded_run, parts, node.place, new.rank)
            failure = None if (message := RelayMessage.decode(line)).kind == "ready" else message.to_error()
        except (RayError, OSError) as error:
            failure = SandboxError(f"Ray could not start a worker: {error}")
        if failure is None:
            self._failures.clear()
            self._release(new)
            return
        self._failures.append(failure)
        self._drop(new)
        if len(self._failures) == _FAILED_STARTS and any(each.node for each in self._actors):
            self._notify_once(f"The run goes on with fewer workers. {failure}")

    async def _listen(self, started: _Actor) -> None:
        """Show an actor's notices. The pending call also reveals when an idle actor dies."""
        with suppress(RayError):
            while True:
                self._notify_once(await started.handle.wait_for_notice.remote())
        self._drop(started)

    async def _check(self, suspect: _Actor) -> None:
        """Mark an actor idle if it still answers, and otherwise drop it."""
        try:
            await suspect.handle.get_node_id.remote()
        except RayError:
            self._drop(suspect)
        else:
            self._release(suspect)

    def _release(self, free: _Actor) -> None:
        if free in self._actors:
            self._idle.append(free)
            self._changed.set()

    def _drop(self, lost: _Actor) -> None:
        """Kill an actor and forget it."""
        if lost in self._actors:
            self._actors.remove(lost)
            self._idle = [each for each in self._idle if each is not lost]
            ray.kill(lost.handle)
            self._changed.set()

    def _notify_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self.settings.notify(text)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
