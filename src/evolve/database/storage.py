"""The storage plug."""

import stat
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path


class Storage(ABC):
    """Keeps a log and some named blobs for each run. What a call has written must survive the process."""

    @abstractmethod
    def append(self, run: str, record: str) -> int:
        """Add a record to the run's log, which need not exist yet. Returns its position, counted from 0."""

    @abstractmethod
    def read(self, run: str, start: int, limit: int) -> list[str]:
        """Up to `limit` records, from position `start` on."""

    @abstractmethod
    def put(self, run: str, name: str, content: bytes) -> None:
        """Store a blob, in place of any with that name."""

    @abstractmethod
    def get(self, run: str, name: str) -> bytes | None:
        """A blob, or `None` if there is none."""

    @abstractmethod
    def delete(self, run: str, name: str) -> None:
        """Forget a blob, if there is one."""

    @abstractmethod
    def claim(self, run: str, owner: str, seconds: float) -> str:
        """Hold the run's lease for `seconds` from now, unless another owner's has not expired. Returns its holder.

        The test and the write are one atomic step. An owner gives the lease up by claiming it for 0 seconds.
        """

    @abstractmethod
    def runs(self) -> list[str]:
        """The runs that have a log, oldest first."""

    @abstractmethod
    def delete_run(self, run: str) -> None:
        """Forget a run's log, blobs and lease."""

    def warnings(self) -> list[str]:
        """What a user should know before trusting this storage with a run."""
        return []

    def compact(self) -> None:
        """Give back the space of what was deleted."""
        return

    def close(self) -> None:
        """Release what the storage holds open."""
        return


_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def restrict_to_owner(path: Path) -> None:
    """Take away all rights but the owner's. A path that is missing, read-only or another user's is left as it is."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
