"""Lets workers use a project's large folders in place, and finds out when one has to be copied after all."""

import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from evolve.executor.worker.protocol import Overlay
from evolve.executor.worker.workspace import ChangeQueue
from evolve.source.project_copy import ProjectCopy, find_touched, list_parents

_FOLDER_MODE = 0o755


class Overlays:
    """The deferred folders of a copy, as overlay mounts for the workers of one executor.

    Each shows the user's own folder, without the paths that are left out. It stands for the snapshot only until the
    user or evaluated code changes something in it, which `find_changed` reports.

    Creating one, and `build_for_worker`, raise `OSError` if the system lacks what is needed.
    """

    def __init__(self, copy: ProjectCopy, scratch: Path) -> None:
        self._copy = copy
        self._scratch = scratch
        self._layer = scratch / "layer"
        self.folders = copy.start_layer(self._layer)
        """The listing of each folder that is used in place."""
        self._left_out = {f"{copy.root}/{path}" for path in copy.left_out}
        self._upper_folders: dict[str, str] = {}
        """The folder of the project that each worker's upper layer belongs to."""
        self._changes = ChangeQueue()
        try:
            self._make_whiteouts()
            self._changed = self._watch_folders()
        except OSError:
            self.close()
            raise

    @property
    def descriptor(self) -> int:
        """Readable when `find_changed` may have something new."""
        return self._changes.descriptor

    def build_for_worker(self) -> tuple[Overlay, ...]:
        """Make a new worker's own layers, and return its mounts."""
        overlays = []
        for folder in self.folders:
            own = tempfile.mkdtemp(dir=self._scratch)
            upper, work = f"{own}/upper", f"{own}/work"
            os.mkdir(upper)
            os.mkdir(work)
            os.chmod(upper, _FOLDER_MODE)
            self._changes.watch(upper)
            self._upper_folders[upper] = folder
            lower = (f"{self._layer}/{folder}", f"{self._copy.root}/{folder}")
            overlays.append(Overlay(path=folder, lower=lower, upper=upper, work=work))
        return tuple(overlays)

    def find_changed(self) -> set[str]:
        """Return the `folders` in which the user or evaluated code has changed something."""
        changes = self._changes
        changes.read()
        if not changes.complete:
            self._changed.update(self.folders)
        for path in (changes.paths | changes.folders) - self._left_out:
            if upper := next(filter(self._upper_folders.__contains__, (path, os.path.dirname(path))), None):
                if os.stat(upper).st_mode != stat.S_IFDIR | _FOLDER_MODE or os.listdir(upper):
                    self._changed.add(self._upper_folders[upper])
            else:
                self._changed.update(list_parents(f"{os.path.relpath(path, self._copy.root)}/"))
        changes.paths.clear()
        changes.folders.clear()
        self._changed.intersection_update(self.folders)
        return set(self._changed)

    def select_holding(self, paths: Iterable[str]) -> set[str]:
        """Return the `folders` that hold any of these paths."""
        return {folder for path in paths for folder in list_parents(path) if folder in self.folders}

    def close(self) -> None:
        """Stop watching for changes."""
        os.close(self._changes.descriptor)

    def _make_whiteouts(self) -> None:
        """Take the secret, held and excluded paths out of the user's folders."""
        for path in self._copy.left_out:
            if self.select_holding([path]):
                (self._layer / path).parent.mkdir(parents=True, exist_ok=True)
                os.mknod(self._layer / path, stat.S_IFCHR, 0)

    def _watch_folders(self) -> set[str]:
        """Watch the user's folders from now on, and return those that have changed since the snapshot."""
        changed, root = set(), self._copy.root
        for folder, listing in self.folders.items():
            try:
                for path in (path for path, status in listing.items() if stat.S_ISDIR(status.st_mode)):
                    self._changes.watch(f"{root}/{path}")
            except FileNotFoundError:
                changed.add(folder)
            if any(find_touched(root, listing)):
                changed.add(folder)
        return changed
