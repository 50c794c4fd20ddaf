"""Runs workers over a project whose large folders and files are used in place, and not copied."""

import asyncio
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import evolve
from evolve.errors import SandboxError
from evolve.executor.overlays import Overlays
from evolve.executor.pool import WorkerConnection
from evolve.executor.process import ProcessExecutor
from evolve.executor.worker.layout import find_environments
from evolve.executor.worker.protocol import Overlay, Start
from evolve.program import Evaluation, Job
from evolve.source.project_copy import find_touched
from evolve.source.secret_files import list_some

_Self = TypeVar("_Self", bound="InPlaceExecutor")
_MOUNT_ERROR = re.compile("cross-device|resource busy", re.IGNORECASE)
"""What code gets when it moves or links a file across the edge of a mount, or moves the mount itself."""
_CHECKING_SHARE = 0.01
"""The share of the time that may go to looking for edits that the kernel does not report."""
_FIRST_CHECK_SECONDS = 10


class InPlaceExecutor(ProcessExecutor):
    """An executor that mounts the snapshot's deferred folders, where its level allows that.

    A mount is used only while nothing changes in it. At the first change, by evaluated code or by the user, the folder
    is copied after all, the workers are replaced, and their jobs start again. So no result comes from a changed mount.
    """

    _overlays: Overlays | None = None

    async def __aenter__(self: _Self) -> _Self:
        self._copying: asyncio.Task[None] | None = None
        self._has_mounted = False
        self._reported = set(self.project.snapshot.copy.edited)
        self._next_check = 0.0
        await super().__aenter__()
        if self._overlays:  # A change must end the jobs at once: no limit counts what they write to a mount.
            asyncio.get_running_loop().add_reader(self._overlays.descriptor, self._start_copying)
            self._next_check = time.monotonic() + _FIRST_CHECK_SECONDS
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._overlays:
                asyncio.get_running_loop().remove_reader(self._overlays.descriptor)
            if self._copying:
                await asyncio.gather(self._copying, return_exceptions=True)
            self._report_edits()
        finally:
            await super().__aexit__(*exception)
            if self._overlays:
                self._overlays.close()

    async def run(self, job: Job) -> Evaluation:
        """Score a job, again if a mounted folder changed while it ran."""
        scorer_files = job.separation.scorer_files if job.separation else {}
        while (overlays := self._overlays) and (overlays.folders or self._is_copying):
            self._start_copying(overlays.select_holding([*job.files, *scorer_files]))
            if self._is_copying:
                await self._finish_copying()
                continue
            before = self._copying
            try:
                evaluation = await super().run(job)
            except SandboxError:
                self._start_copying(() if self._has_mounted or self._copying is not before else overlays.folders)
                if self._copying is before:
                    raise
                continue
            self._has_mounted = True
            texts = (evaluation.error or "", evaluation.output, *evaluation.notes.values())
            self._start_copying(overlays.folders if any(map(_MOUNT_ERROR.search, texts)) else ())
            self._check_now_and_then()
            if self._copying is before:
                return evaluation
        await self._finish_copying()
        evaluation = await super().run(job)
        self._check_now_and_then()
        return evaluation

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a worker that mounts the folders which have not been copied."""
        connection, start = await super().connect(slot)
        try:
            mounts = await self._build_mounts()  # Nothing may wait after this, or the mounts could be out of date.
        except BaseException:
            await connection.close()
            raise
        inside = tuple(f"{mount.path}/" for mount in mounts)
        linked = tuple(path for path in start.linked if not path.startswith(inside))
        return connection, replace(start, overlays=mounts, linked=linked)

    async def _build_mounts(self) -> tuple[Overlay, ...]:
        while self._overlays:
            await self._finish_copying()
            try:
                return self._overlays.build_for_worker()
            except OSError:
                self._start_copying(self._overlays.folders)
        return ()

    def _prepare_copy(self) -> Path:
        copy = self.project.snapshot.copy
        if copy.deferred and self.level == "namespaces" and not self.settings.setup:
            copy.copy_around(self._list_unmountable_paths())
            with suppress(OSError):  # Then everything is copied.
                self._overlays = Overlays(copy, self._scratch.path) if copy.deferred else None
        return copy.folder if self._overlays else super()._prepare_copy()

    def _list_unmountable_paths(self) -> Iterator[str]:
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
        """Stop using the mounts that have changed, and those in `also`."""
        if self._overlays and (folders := self._overlays.find_changed().union(also)):
            for folder in folders:
                del self._overlays.folders[folder]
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
            mounted = self._overlays.folders if self._overlays else {}
            self._start_copying([folder for folder, listing in mounted.items() if any(find_touched(root, listing))])
            copy = self.project.snapshot.copy
            self._report(set(copy.find_edits(copy.large_files)))
            self._next_check = start + (time.monotonic() - start) / _CHECKING_SHARE

    def _report_edits(self) -> None:
        copy = self.project.snapshot.copy
        listings = (copy.large_files, *(self._overlays.folders.values() if self._overlays else ()))
        self._report({path for listing in listings for path in copy.find_edits(listing)})

    def _report(self, edited: set[str]) -> None:
        if new := sorted(edited - self._reported):
            self._reported.update(new)
            self.settings.notify(
                f"{list_some(new)} changed during the run, which keeps no copy of large files and folders. If the "
                "scorer reads what changed, scores from before and after cannot be compared, so start a new run."
            )
