"""Finds, measures and ends the processes that descend from this one."""

import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from evolve.executor.worker import libc

_SET_CHILD_SUBREAPER = 36
_CAREFUL_ROUNDS = 100
"""After this many rounds of killing one process at a time, the spared ones are killed too."""
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    """One row of the system's process table."""

    pid: int
    parent: int
    group: int
    resident_bytes: int


def adopt_orphans() -> bool:
    """Become the parent of each descendant whose own parent ends, so that none can slip away. Tell whether it did."""
    if sys.platform == "linux":
        with suppress(OSError):  # An older gVisor cannot.
            libc.prctl(_SET_CHILD_SUBREAPER, 1)
            return True
    return False


class Descendants:
    """Finds and kills the processes that descend from this one."""

    def __init__(self) -> None:
        self._unrelated: set[int] = set()
        self._known: set[int] = set()
        self.spared: dict[int, int] = {}
        """The processes that outlive an evaluation, each with a socket that hangs up when it ends."""

    def find(self) -> list[Process]:
        """Return the descendants that exist now, except the spared ones."""
        children: dict[int, list[Process]] = {}
        table = self._read_proc() if sys.platform == "linux" else _read_ps()
        for process in table:
            children.setdefault(process.parent, []).append(process)
        found = children.pop(os.getpid(), [])
        if sys.platform != "linux":  # Nothing adopts orphans there, so those seen earlier are remembered.
            found += [process for process in children.pop(1, []) if {process.pid, process.group} & self._known]
        for process in found:
            found += children.pop(process.pid, [])
        self._known = {process.pid for process in found}
        # A process whose parent has only just ended may yet turn out to be ours.
        for process in table:
            if process.pid != os.getpid() and (process.parent == 0 or process.parent in self._unrelated):
                self._unrelated.add(process.pid)
        # The id of one that has ended may be another's by now. It is asked only here, after the table was read.
        self.spared = {pid: lifeline for pid, lifeline in self.spared.items() if not has_hung_up(lifeline)}
        return [process for process in found if process.pid not in self.spared]

    def kill(self) -> None:
        """Kill all descendants except the spared ones, and wait until they are gone."""
        for _ in range(_CAREFUL_ROUNDS if self.spared else 0):
            _reap()
            self._unrelated.clear()
            # Any other descendant is, or descends from, a child that stays in the table until it is collected.
            if not (found := self.find()):
                return
            for process in found:
                kill(process.pid, process.group)
            time.sleep(0.0005)
        self.spared.clear()
        while _reap() or (sys.platform != "linux" and self.find()):
            if os.getpid() == 1:  # Here, -1 means the rest of the PID namespace, all at once.
                with suppress(ProcessLookupError):
                    os.kill(-1, signal.SIGKILL)
            else:
                self._unrelated.clear()  # One of those numbers may have been given out again.
                for process in self.find():
                    kill(process.pid, process.group)
            time.sleep(0.0005)

    def _read_proc(self) -> list[Process]:
        """Read the process table from /proc, skipping the processes that are known to be unrelated."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._unrelated &= pids
        return [process for pid in sorted(pids - self._unrelated) if (process := look_up(pid))]


def has_hung_up(descriptor: int) -> bool:
    """Tell whether the other end of a socket has been closed."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(0))


def list_descriptors() -> set[int]:
    """Return this process's open descriptors."""
    folder = os.open("/dev/fd", os.O_RDONLY)
    os.close(folder)  # The listing takes this same number, and names it.
    return set(map(int, os.listdir("/dev/fd"))) - {folder}


def read_small_file(path: str) -> bytes:
    """Return the start of a file. In a new process, this is several times cheaper than `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def kill(pid: int, group: int) -> None:
    """End a process and its group. A group is signalled as one, so no fork can outrun it."""
    if group != os.getpgrp():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def look_up(pid: int) -> Process | None:
    """Return a process or thread by its id, or `None` if it is gone. This works only on Linux."""
    try:
        fields = read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return Process(pid, int(fields[1]), int(fields[2]), int(fields[21]) * _PAGE_BYTES)
    except (OSError, IndexError):
        return None


def measure_memory(process: Process) -> int:
    """Return a process's share, in bytes, of the memory that no file backs.

    This is exact, whereas a sum of resident sizes counts forked pages twice.
    """
    try:
        with open(f"/proc/{process.pid}/smaps_rollup") as file:
            sizes = {words[0]: int(words[1]) for words in map(str.split, file) if words[-1] == "kB"}
        return 1024 * (sizes["Pss:"] - sizes.get("Pss_File:", 0) + sizes["SwapPss:"])
    except (FileNotFoundError, ProcessLookupError):
        return 0 if os.path.exists("/proc/self/smaps_rollup") else process.resident_bytes
    except (OSError, KeyError):
        return process.resident_bytes


def measure_unshared_memory(process: Process) -> int:
    """Return the bytes that no file backs which a process would hold if it shared none with others."""
    try:
        resident, backed = map(int, read_small_file(f"/proc/{process.pid}/statm").split()[1:3])
    except (OSError, ValueError):
        return 0
    return (resident - backed) * _PAGE_BYTES


def has_started_processes() -> bool:
    """Tell whether this process has, or has had, a child."""
    if resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt:
        return True
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def find_deleted_files(processes: Iterable[Process]) -> Iterator[os.stat_result]:
    """Yield the status of the files that these processes hold open, and that no folder lists any more."""
    seen = set()
    for process in processes:
        with suppress(OSError):
            for name in os.listdir(f"/proc/{process.pid}/fd"):
                status = os.stat(f"/proc/{process.pid}/fd/{name}")
                if status.st_nlink == 0 and status.st_blocks and (status.st_dev, status.st_ino) not in seen:
                    seen.add((status.st_dev, status.st_ino))
                    yield status


def _reap() -> bool:
    """Collect the children that have ended, and tell whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _read_ps() -> list[Process]:
    """Read the process table from `ps`, on a system that has no /proc."""
    with subprocess.Popen(["/bin/ps", "-axo", "pid=,ppid=,pgid=,rss="], stdout=subprocess.PIPE) as ps:
        rows = [map(int, line.split()) for line in ps.communicate()[0].splitlines()]
    return [Process(pid, parent, group, 1024 * size) for pid, parent, group, size in rows if pid != ps.pid]
