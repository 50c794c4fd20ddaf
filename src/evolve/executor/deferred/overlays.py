"""Substitutes for a sandbox with its own mounts: overlays that show the user's own folders."""

import os
import shutil
import stat
import tempfile
from dataclasses import replace

from evolve.executor.deferred.base import Substitutes
from evolve.executor.worker.protocol import Overlay, Start
from evolve.source.project_copy import Listing, find_touched, list_parents

_FOLDER_MODE = 0o755


class Overlays(Substitutes):
    """Overlay mounts of the user's own folders, without the paths that the snapshot leaves out.

    Each is as good as a copy until the user or evaluated code changes something in it.
    """

    @property
    def read_in_place(self) -> dict[str, Listing]:
        """All of `folders`."""
        return self.folders

    def prepare(self) -> None:
        """Make the layer that lies on the user's folders, and start watching them."""
        copy = self._copy
        copy.copy_folders(folder for folder, listing in copy.list_deferred().items() if not _is_users_own(listing))
        self._layer = self._scratch / "layer"
        with copy.lock:  # Another executor may complete the copy, so no mount may depend on it.
            self.folders = copy.list_deferred()
            for folder in self.folders:
                shutil.copytree(copy.folder / folder, self._layer / folder, symlinks=True)
        self._make_whiteouts()
        self._left_out = {f"{copy.root}/{path}" for path in copy.left_out}
        self._upper_folders: dict[str, str] = {}
        """The folder of the project that each worker's upper layer belongs to."""
        self._changed = self._watch_folders()

    def add_to(self, start: Start, slot: int) -> Start:
        """Make a new worker's own layers, which it mounts."""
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
        return replace(super().add_to(start, slot), overlays=tuple(overlays))

    def find_needed(self) -> set[str]:
        """Return the `folders` in which the user or evaluated code has changed something."""
        if (events := self._take_events()) is None:
            return set(self.folders)
        for path in events - self._left_out:
            if upper := next(filter(self._upper_folders.__contains__, (path, os.path.dirname(path))), None):
                if os.stat(upper).st_mode != stat.S_IFDIR | _FOLDER_MODE or os.listdir(upper):
                    self._changed.add(self._upper_folders[upper])
            else:
                self._changed.update(list_parents(f"{os.path.relpath(path, self._copy.root)}/"))
        self._changed.intersection_update(self.folders)
        return set(self._changed)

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


def _is_users_own(listing: Listing) -> bool:
    """Return whether all of a listing has this process's user and group. An overlay could change nothing else."""
    return {(status.st_uid, status.st_gid) for status in listing.values()} <= {(os.geteuid(), os.getegid())}
