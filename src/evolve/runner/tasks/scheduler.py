"""Carries out many tasks at once, on an event loop of its own."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from filelock import FileLock

from evolve.errors import DatabaseError, EvolveError, MissingAPIKeyError, RunOwnedError
from evolve.runner.monitoring.logs import LOGGER, log_event
from evolve.runner.tasks.store import Task, TaskStore
from evolve.search.run import Run

_RESPONSE_SECONDS, _RETRY_SECONDS = 8, 15


class Scheduler:
    """Runs tasks in order of arrival, up to `at_once` at a time.

    `prepare` builds a task's run, and leaves what must be closed on the stack that it is given.
    """

    def __init__(self, tasks: TaskStore, prepare: Callable[[Task, ExitStack], Run], at_once: int) -> None:
        self.waiting: set[str] = set()
        self.active: dict[str, float] = {}
        """The tasks that have their turn, each with the time at which it came."""
        self.declined: dict[str, str] = {}
        """Why an earlier engine's task cannot go on here. It is left as it is, and tried again now and then."""
        self._tasks = tasks
        self._prepare = prepare
        self._semaphore = asyncio.Semaphore(at_once)
        self._work: dict[str, asyncio.Task[None]] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="evolve-engine", daemon=True)
        self._thread.start()

    def enqueue(self, id: str, *, is_new: bool = False) -> None:
        """Queue a task, unless it has ended or an engine already has it."""
        if (lock := self._tasks.claim(id)) is None:
            self.declined.pop(id, None)
        elif (task := self._tasks.get(id)).ended:
            lock.release()
        else:
            self._add(task, lock, is_new)

    def _add(self, task: Task, lock: FileLock, is_new: bool) -> None:
        """Start a task's coroutine, which holds `lock` until it ends."""

        def begin() -> None:
            self._work[task.id] = work = self._loop.create_task(self._run_task(task, is_new))
            work.add_done_callback(lambda _: lock.release())
            work.add_done_callback(lambda _: self._work.pop(task.id, None))

        self.waiting.add(task.id)
        self._loop.call_soon_threadsafe(begin)

    def withdraw(self, id: str) -> None:
        """Take a cancelled task out of the queue, unless its turn has come."""

        async def withdraw() -> None:
            if id not in self.active:
                self.waiting.discard(id)
                self.declined.pop(id, None)
                if work := self._work.get(id):
                    work.cancel()

        asyncio.run_coroutine_threadsafe(withdraw(), self._loop).result()

    def is_responsive(self) -> bool:
        """Return whether the event loop answers within a few seconds."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return answered.wait(_RESPONSE_SECONDS)

    def close(self) -> None:
        """Stop all work. Unfinished tasks stay as they are, for the next engine."""

        async def drop_all() -> None:
            for work in self._work.values():
                work.cancel()
            await asyncio.gather(*self._work.values(), return_exceptions=True)
            await self._loop.shutdown_default_executor()

        asyncio.run_coroutine_threadsafe(drop_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run_task(self, task: Task, is_new: bool) -> None:
        """Wait for a free place, run the task, and store how it ended."""
        async with self._semaphore:
            self.active[task.id] = time.time()
            self.waiting.discard(task.id)
            try:
                if self._tasks.get(task.id).ended:  # Another process has cancelled it.
                    return
                error = await self._run(task)
                if not is_new and isinstance(error, MissingAPIKeyError | RunOwnedError | DatabaseError):
                    self._decline(task, error)
                elif threading.main_thread().is_alive():  # What fails as Python exits is no fault of the task's.
                    message = None
                    if error is not None:
                        message = str(error) if isinstance(error, EvolveError) else repr(error)
                    self._tasks.save(replace(task, ended=True, error=message))
            except EvolveError as error:
                LOGGER.error("Task %s has ended, but that could not be noted. %s", task.id, error)
            finally:
                del self.active[task.id]

    def _decline(self, task: Task, error: Exception) -> None:
        """Leave a task that cannot run here for another engine, and try it again later."""

        def try_again() -> None:
            with suppress(EvolveError, OSError):  # It has been deleted.
                self.enqueue(task.id)

        if self.declined.get(task.id) != str(error):
            LOGGER.warning("Task %s is left for another engine. %s", task.id, error)
        self.declined[task.id] = str(error)
        self._loop.call_later(_RETRY_SECONDS, try_again)

    async def _run(self, task: Task) -> Exception | None:
        """Build a task's run and carry it out. Return the error that ended it, if any."""
        resources = ExitStack()
        preparing = self._loop.run_in_executor(None, self._prepare, task, resources)
        try:
            run = await asyncio.shield(preparing)
            run.database.subscribe(partial(log_event, task.id))
            self.declined.pop(task.id, None)
            await run.run()
            return run.budget.error
        except Exception as error:
            if not isinstance(error, EvolveError):
                LOGGER.exception("Task %s could not start.", task.id)
            return error
        finally:
            await asyncio.wait([preparing])
            await asyncio.to_thread(resources.close)
