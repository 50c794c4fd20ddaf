"""The base class of storages, which plugins may extend."""

import stat
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class Storage(ABC):
    """Keeps a log and some named blobs for each run.

    What a call has written must survive the process. A method raises `DatabaseError` if the storage fails. Test a
    subclass with `evolve.testing.StorageContract`.
    """

    @abstractmethod
    def append(self, run: str, record: str) -> int:
        """Add a record to a run's log.

        Args:
            run: The run's id. Its log need not exist yet.
            record: The text to store.

        Returns:
            The record's position, counted from 0.
        """

    @abstractmethod
    def read(self, run: str, start: int, limit: int) -> list[str]:
        """Read a part of a run's log.

        Args:
            run: The run's id.
            start: The position of the first record.
            limit: The most records to return.

        Returns:
            The records in order, or an empty list if there are none.
        """

    @abstractmethod
    def put(self, run: str, name: str, content: bytes) -> None:
        """Store a blob, replacing any that has the same name.

        Args:
            run: The run's id.
            name: The blob's name, which may contain slashes.
            content: The bytes to store.
        """

    @abstractmethod
    def get(self, run: str, name: str) -> bytes | None:
        """Read a blob.

        Args:
            run: The run's id.
            name: The blob's name.

        Returns:
            Its content, or `None` if there is no such blob.
        """

    @abstractmethod
    def delete(self, run: str, name: str) -> None:
        """Delete a blob, if it exists.

        Args:
            run: The run's id.
            name: The blob's name.
        """

    @abstractmethod
    def claim(self, run: str, owner: str, seconds: float) -> str:
        """Take or renew a run's lease, unless another owner has one that has not expired.

        The test and the write must be one atomic step.

        Args:
            run: The run's id.
            owner: A name that is unique to the caller.
            seconds: How long the lease lasts from now. An owner gives it up by passing 0.

        Returns:
            The lease's holder, which is `owner` if the claim succeeded.
        """

    @abstractmethod
    def runs(self) -> list[str]:
        """Return the ids of the runs that have a log, oldest first."""

    @abstractmethod
    def delete_run(self, run: str) -> None:
        """Delete a run's log, blobs and lease.

        Args:
            run: The run's id.
        """

    def warnings(self) -> list[str]:
        """Return what a user should know before trusting this storage with a run."""
        return []

    def compact(self) -> None:
        """Free the space of what was deleted."""
        return

    def close(self) -> None:
        """Release what the storage holds open."""
        return


def restrict_to_owner(path: Path) -> None:
    """Take away all rights but the owner's. A path that is missing, read-only or another user's is left as it is."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
