"""The executor that copies a large folder only when evaluated code uses it."""

import asyncio
import os
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import evolve
from evolve.errors import SandboxError
from evolve.executor.deferred.placeholders import Placeholders, find_inspected
from evolve.executor.pool import WorkerConnection
from evolve.executor.process import ProcessExecutor
from evolve.executor.worker.layout import find_environments
from evolve.executor.worker.protocol import Start
from evolve.program import Evaluation, Job
from evolve.text import list_some

_Self = TypeVar("_Self", bound="DeferringExecutor")
_LEVELS_WITH_PLACEHOLDERS = ("namespaces", "floor")
_CHECKING_SHARE = 0.01
"""The share of the time that may go to looking for edits to large data files."""


class DeferringExecutor(ProcessExecutor):
    """An executor whose workers get placeholders for the snapshot's deferred folders, where its level allows that.

    When evaluated code uses one, the folder is copied, the workers are replaced, and their jobs start again. So every
    score comes from a copy, which later edits do not reach.
    """

    _placeholders: Placeholders | None = None

    async def __aenter__(self: _Self) -> _Self:
        self._copying: asyncio.Task[None] | None = None
        self._reported = set(self.project.snapshot.copy.edited)
        self._next_check = 0.0
        await super().__aenter__()
        if self._placeholders:  # A change must end the jobs at once: no limit counts what they write to a placeholder.
            asyncio.get_running_loop().add_reader(self._placeholders.descriptor, self._start_copying)
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._placeholders:
                asyncio.get_running_loop().remove_reader(self._placeholders.descriptor)
            if self._copying:
                await asyncio.gather(self._copying, return_exceptions=True)
            self._report_edits()
        finally:
            if self._placeholders:
                self._placeholders.close()
                self._placeholders = None  # The jobs that now fail must not start a copy.
            await super().__aexit__(*exception)

    async def run(self, job: Job) -> Evaluation:
        """Score a job, again if a folder turns out to be needed while it runs."""
        scorer_files = job.separation.scorer_files if job.separation else {}
        while (placeholders := self._placeholders) and (placeholders.folders or self._is_copying):
            self._start_copying(placeholders.select_holding([*job.files, *scorer_files]))
            if self._is_copying:
                await self._finish_copying()
                continue
            before = self._copying
            try:
                evaluation = await super().run(job)
            except SandboxError:
                self._start_copying()
                if self._copying is before:
                    raise
                continue
            self._start_copying()
            self._check_now_and_then()
            if self._copying is before:
                return evaluation
        await self._finish_copying()
        evaluation = await super().run(job)
        self._check_now_and_then()
        return evaluation

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a worker, with placeholders for the folders that have not been copied."""
        connection, start = await super().connect(slot)
        try:
            return connection, await self._add_placeholders(start, slot)
        except BaseException:
            await connection.close()
            raise

    async def _add_placeholders(self, start: Start, slot: int) -> Start:
        """Return `start` with placeholders. They could be out of date if the caller waited for anything else."""
        while self._placeholders:
            await self._finish_copying()
            try:
                return self._placeholders.add_to(start, slot)
            except OSError:
                self._start_copying(self._placeholders.folders)
        return start

    def _prepare_copy(self) -> Path:
        copy = self.project.snapshot.copy
        if copy.deferred and self.level in _LEVELS_WITH_PLACEHOLDERS and not self.settings.setup:
            copy.copy_around(self._list_paths_to_copy())
            copy.copy_folders(find_inspected(copy, self.project.shell_command))
            with suppress(OSError), ExitStack() as on_failure:  # Then everything is copied.
                on_failure.callback((placeholders := Placeholders(copy, self._scratch.path)).close)
                placeholders.prepare()
                self._placeholders = placeholders
                on_failure.pop_all()
        return copy.folder if self._placeholders else super()._prepare_copy()

    def _list_paths_to_copy(self) -> Iterator[str]:
        """Yield the paths of the project at which a worker writes a job's files, or puts links."""
        root = self.project.snapshot.root
        yield from (*self.project.sources.files, *self.project.snapshot.held)
        for path in (*find_environments(str(root)), *evolve.__path__, *map(str, self.settings.read_paths)):
            if (full := Path(os.path.abspath(path))).is_relative_to(root):
                yield full.relative_to(root).as_posix()

    @property
    def _is_copying(self) -> bool:
        return self._copying is not None and not self._copying.done()

    def _start_copying(self, also: Collection[str] = ()) -> None:
        """Start to copy the folders that have turned out to be needed, and those in `also`."""
        if self._placeholders and (folders := self._placeholders.find_needed().union(also)):
            self._placeholders.folders -= folders
            self._copying = asyncio.create_task(self._copy(folders, after=self._copying))

    async def _copy(self, folders: set[str], after: "asyncio.Task[None] | None") -> None:
        """End the workers, and copy these folders for those that take their place."""
        await self.replace_workers()
        if after:
            await after
        try:
            await asyncio.to_thread(self.project.snapshot.copy.copy_folders, folders)
        except OSError as error:
            raise SandboxError(f"The project could not be copied for the sandbox: {error}") from error
        self._report(
            self.project.snapshot.copy.edited,
            "before the run first used its folder. The run goes on with that folder as it is now.",
        )

    async def _finish_copying(self) -> None:
        """Wait until no folder is being copied. Raise `SandboxError` if one could not be."""
        while self._copying and not self._copying.done():
            await asyncio.wait([self._copying])
        if self._copying:
            self._copying.result()

    def _check_now_and_then(self) -> None:
        """Look for edits to large data files, unless that was done a short while ago."""
        if (start := time.monotonic()) >= self._next_check:
            self._report_edits()
            self._next_check = start + (time.monotonic() - start) / _CHECKING_SHARE

    def _report_edits(self) -> None:
        self._report(
            set(self.project.snapshot.copy.find_edited_large_files()),
            "during the run, which keeps no copy of large files. If the scorer reads what changed, scores from before "
            "and after cannot be compared, so start a new run.",
        )

    def _report(self, edited: set[str], rest: str) -> None:
        if new := sorted(edited - self._reported):
            self._reported.update(new)
            self.settings.notify(f"{list_some(new)} changed {rest}")
