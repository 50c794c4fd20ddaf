"""The executor that copies a large folder only when its substitute no longer serves."""

import asyncio
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import evolve
from evolve.errors import SandboxError
from evolve.executor.deferred.base import Substitutes
from evolve.executor.deferred.overlays import Overlays
from evolve.executor.deferred.placeholders import Placeholders
from evolve.executor.pool import WorkerConnection
from evolve.executor.process import ProcessExecutor
from evolve.executor.worker.layout import find_environments
from evolve.executor.worker.protocol import Start
from evolve.program import Evaluation, Job
from evolve.source.project_copy import find_touched
from evolve.source.secret_files import list_some

_Self = TypeVar("_Self", bound="DeferringExecutor")
_SUBSTITUTES: dict[str, type[Substitutes]] = {"namespaces": Overlays, "floor": Placeholders}
_MOUNT_ERROR = re.compile("cross-device|resource busy", re.IGNORECASE)
"""What code gets when it moves or links a file across the edge of a mount, or moves the mount itself."""
_CHECKING_SHARE = 0.01
"""The share of the time that may go to looking for edits that the kernel does not report."""
_FIRST_CHECK_SECONDS = 10


class DeferringExecutor(ProcessExecutor):
    """An executor whose workers get substitutes for the snapshot's deferred folders, where its level has any.

    When a substitute may no longer give the same results as a copy, the folder is copied after all, the workers are
    replaced, and their jobs start again.
    """

    _substitutes: Substitutes | None = None

    async def __aenter__(self: _Self) -> _Self:
        self._copying: asyncio.Task[None] | None = None
        self._has_worked = False
        self._reported = set(self.project.snapshot.copy.edited)
        self._next_check = 0.0
        await super().__aenter__()
        if self._substitutes:  # A change must end the jobs at once: no limit counts what they write to a substitute.
            asyncio.get_running_loop().add_reader(self._substitutes.descriptor, self._start_copying)
            self._next_check = time.monotonic() + _FIRST_CHECK_SECONDS
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._substitutes:
                asyncio.get_running_loop().remove_reader(self._substitutes.descriptor)
            if self._copying:
                await asyncio.gather(self._copying, return_exceptions=True)
            self._report_edits()
        finally:
            if self._substitutes:
                self._substitutes.close()
                self._substitutes = None  # The jobs that now fail must not start a copy.
            await super().__aexit__(*exception)

    async def run(self, job: Job) -> Evaluation:
        """Score a job, again if a folder turns out to be needed while it runs."""
        scorer_files = job.separation.scorer_files if job.separation else {}
        while (substitutes := self._substitutes) and (substitutes.folders or self._is_copying):
            self._start_copying(substitutes.select_holding([*job.files, *scorer_files]))
            if self._is_copying:
                await self._finish_copying()
                continue
            before = self._copying
            try:
                evaluation = await super().run(job)
            except SandboxError:
                self._start_copying(() if self._has_worked or self._copying is not before else substitutes.folders)
                if self._copying is before:
                    raise
                continue
            self._has_worked = True
            texts = (evaluation.error or "", evaluation.output, *evaluation.notes.values())
            self._start_copying(substitutes.read_in_place if any(map(_MOUNT_ERROR.search, texts)) else ())
            self._check_now_and_then()
            if self._copying is before:
                return evaluation
        await self._finish_copying()
        evaluation = await super().run(job)
        self._check_now_and_then()
        return evaluation

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a worker, with substitutes for the folders that have not been copied."""
        connection, start = await super().connect(slot)
        try:
            return connection, await self._add_substitutes(start, slot)
        except BaseException:
            await connection.close()
            raise

    async def _add_substitutes(self, start: Start, slot: int) -> Start:
        """Return `start` with substitutes. They could be out of date if the caller waited for anything else."""
        while self._substitutes:
            await self._finish_copying()
            try:
                return self._substitutes.add_to(start, slot)
            except OSError:
                self._start_copying(self._substitutes.folders)
        return start

    def _prepare_copy(self) -> Path:
        copy = self.project.snapshot.copy
        if copy.deferred and (kind := _SUBSTITUTES.get(self.level)) and not self.settings.setup:
            copy.copy_around(self._list_paths_to_copy())
            with suppress(OSError), ExitStack() as on_failure:  # Then everything is copied.
                on_failure.callback((substitutes := kind(copy, self._scratch.path)).close)
                substitutes.prepare()
                self._substitutes = substitutes
                on_failure.pop_all()
        return copy.folder if self._substitutes else super()._prepare_copy()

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
        if self._substitutes and (folders := self._substitutes.find_needed().union(also)):
            for folder in folders:
                del self._substitutes.folders[folder]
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
        self._report(self.project.snapshot.copy.edited)

    async def _finish_copying(self) -> None:
        """Wait until no folder is being copied. Raise `SandboxError` if one could not be."""
        while self._copying and not self._copying.done():
            await asyncio.wait([self._copying])
        if self._copying:
            self._copying.result()

    def _check_now_and_then(self) -> None:
        """Look for edits that the kernel does not report, such as those to large files or from another machine."""
        if (start := time.monotonic()) >= self._next_check:
            root = self.project.snapshot.root
            mounted = self._substitutes.read_in_place if self._substitutes else {}
            self._start_copying([folder for folder, listing in mounted.items() if any(find_touched(root, listing))])
            copy = self.project.snapshot.copy
            self._report(set(copy.find_edits(copy.large_files)))
            self._next_check = start + (time.monotonic() - start) / _CHECKING_SHARE

    def _report_edits(self) -> None:
        copy = self.project.snapshot.copy
        listings = (copy.large_files, *(self._substitutes.read_in_place.values() if self._substitutes else ()))
        self._report({path for listing in listings for path in copy.find_edits(listing)})

    def _report(self, edited: set[str]) -> None:
        if new := sorted(edited - self._reported):
            self._reported.update(new)
            self.settings.notify(
                f"{list_some(new)} changed during the run, which keeps no copy of large files and folders. If the "
                "scorer reads what changed, scores from before and after cannot be compared, so start a new run."
            )
