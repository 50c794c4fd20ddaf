"""Makes sure that only one live process writes a run."""

import os
import shutil
import socket
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock, Timeout

from evolve.database.storage import Storage
from evolve.errors import DatabaseError, RunOwnedError

LEASE_SECONDS = 30
_FOLDER_PREFIX = "evolve-lease-"


@dataclass
class Lease:
    """The right to write one run. It expires unless its owner renews it."""

    storage: Storage
    run: str
    owner: str
    renewed: float = 0.0

    def renew_if_due(self) -> None:
        """Renew the lease, at most once a second. Raises `DatabaseError` if another process has taken the run.

        It uses the wall clock, which keeps running while a process is suspended or its machine sleeps.
        """
        if abs(time.time() - self.renewed) < 1:
            return
        self.renewed = time.time()
        if self.storage.claim(self.run, self.owner, LEASE_SECONDS) != self.owner:
            raise DatabaseError(f"Another process has taken over run {self.run}, since this one was silent too long.")


@contextmanager
def hold_lease(storage: Storage, run: str) -> Iterator[Lease]:
    """Hold a run's lease inside a `with` block. Raises `RunOwnedError` if a live process holds it.

    The owner's name includes the path of a file lock, which the system frees however the process ends. So a run that
    was killed can be resumed at once on the same machine.
    """
    with (
        TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder,
        FileLock(lock := os.path.join(folder, "lock"), thread_local=False),
    ):
        owner = f"{socket.gethostname()} {os.getpid()} {lock}"
        holder = storage.claim(run, owner, LEASE_SECONDS)
        dead_owner = ""
        if holder != owner and is_dead(holder):
            dead_owner = holder
            storage.claim(run, holder, 0)
            holder = storage.claim(run, owner, LEASE_SECONDS)
        if holder != owner:
            host, _, rest = holder.partition(" ")
            raise RunOwnedError(
                f"Run {run} is live, in process {rest.partition(' ')[0]} on {host}.\n"
                f"Stop it first. If that machine is gone, try again in {LEASE_SECONDS} s."
            )
        try:
            _remove_abandoned_folders(dead_owner)
            yield Lease(storage, run, owner)
        finally:
            with suppress(DatabaseError):  # It expires by itself.
                storage.claim(run, owner, 0)


def _remove_abandoned_folders(dead_owner: str) -> None:
    """Remove the lock folders that this user's killed processes have left in the temporary folder.

    A new folder stays, unless it is the `dead_owner`'s, because its process may be about to lock it.
    """
    for folder in Path(gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            status, lock = folder.lstat(), str(folder / "lock")
            is_ours = stat.S_ISDIR(status.st_mode) and (os.name != "posix" or status.st_uid == os.getuid())
            is_old = time.time() - status.st_mtime > LEASE_SECONDS
            if is_ours and (is_old or dead_owner.endswith(f" {lock}")) and _is_unlocked(lock):
                shutil.rmtree(folder)


def is_dead(owner: str) -> bool:
    """Return whether a lease's owner is known to have ended. That can only be known on its own machine."""
    host, pid, lock = [*owner.split(" ", 2), "", ""][:3]
    if host != socket.gethostname():
        return False
    if not os.path.exists(lock):  # It was removed, or is another user's, or is in a private temporary folder.
        return not _is_another_process(pid)
    return _is_unlocked(lock)


def _is_unlocked(lock: str) -> bool:
    """Return whether no process holds a lock. A shared lock tests it, so that two who test do not see each other."""
    try:
        if sys.platform == "win32":
            with FileLock(lock, blocking=False):
                return True
        import fcntl

        with open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    except FileNotFoundError:
        return True
    except (Timeout, OSError):
        return False


def _is_another_process(pid: str) -> bool:
    """Return whether a process other than this one is running with this id."""
    if os.name != "posix" or not pid.isdecimal() or int(pid) == os.getpid():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
