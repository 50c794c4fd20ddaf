"""Decides on the system calls that Landlock does not cover and that seccomp cannot judge from numbers alone.

A caller can change a path or an address after it was checked. So the supervisor opens the file itself, checks where
that file is, and makes the call on it; it lets a call proceed only where that would be safe with any memory.
"""

import ctypes
import errno
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evolve.executor.worker import libc, processes
from evolve.executor.worker.confinement.seccomp import NOTIFY, Argument, Rule, Syscall
from evolve.executor.worker.confinement.system import CALLS_ON_A_PROCESS
from evolve.executor.worker.files import is_within
from evolve.executor.worker.layout import Layout

_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_PRIORITIES = {"setpriority": 0, "ioprio_set": 1}
"""The first argument that makes the second a process."""
_METADATA: dict[str, tuple[int | None, int | None, int | None]] = {
    **dict.fromkeys(("chmod", "chown", "lchown", "utime", "utimes"), (None, 0, None)),
    **dict.fromkeys(("fchmod", "fchown"), (0, None, None)),
    "fchmodat": (0, 1, None),
    "futimesat": (0, 1, None),
    "utimensat": (0, 1, 3),
    "fchownat": (0, 1, 4),
}
"""The positions of each call's descriptor, path and flags. The new values follow the path, or else the descriptor."""
_SHARED_MEMORY = {"open": (0,), "openat": (1,), "unlink": (0,), "unlinkat": (1,), "link": (0, 1), "linkat": (1, 3)}
"""The positions of each call's paths."""
_AS_SHARED_MEMORY_OPENS = os.O_RDWR | os.O_NOFOLLOW

SUPERVISED_CALLS = (
    Rule(" ".join([*_METADATA, *_PRIORITIES, "connect link linkat unlink unlinkat"]), NOTIFY),
    Rule(f"{_SIGNALS} {CALLS_ON_A_PROCESS}", NOTIFY, (Argument(0, (0,), negated=True),)),
    Rule("open", NOTIFY, (Argument(1, (0,), negated=True, mask=_AS_SHARED_MEMORY_OPENS),)),
    Rule("openat", NOTIFY, (Argument(2, (0,), negated=True, mask=_AS_SHARED_MEMORY_OPENS),)),
)

_CURRENT_FOLDER, _DO_NOT_FOLLOW, _EMPTY_PATH = -100, 0x100, 0x1000
_SHARED_NAME = re.compile(r"/dev/shm/(?!\.\.?\Z)([^/]+)")
_OWN_PROCESS = re.compile(r"^(?:/proc/(?:self|thread-self)|/dev(?=/fd/))(?=/)")
_ADDRESS_BYTES = 110


class CallSupervisor:
    """Answers the supervised system calls of one child, which arrive on the seccomp listener `descriptor`."""

    def __init__(self, descriptor: int, layout: Layout, *, network: bool) -> None:
        self.descriptor = descriptor
        self._layout = layout
        self._network = network
        self._waiting: list[Syscall] = []
        self._handlers: dict[str, Callable[[Syscall], None]] = {
            **dict.fromkeys([*_SIGNALS.split(), *CALLS_ON_A_PROCESS.split(), *_PRIORITIES], _check_process_call),
            **dict.fromkeys(_METADATA, self._change_metadata),
            **dict.fromkeys(_SHARED_MEMORY, self._share_memory),
            "connect": self._connect,
        }

    def answer(self) -> None:
        """Decide on the call that is waiting."""
        try:
            call = Syscall(self.descriptor)
        except (FileNotFoundError, InterruptedError):
            return
        self._handle(call)

    def retry(self) -> None:
        """Try again the calls that could not be answered at once."""
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            self._handle(call)

    def _handle(self, call: Syscall) -> None:
        try:
            self._handlers[call.name](call)
        except OSError as error:
            call.fail(error.errno or errno.EACCES)
        except OverflowError:
            call.fail(errno.EINVAL)

    def _change_metadata(self, call: Syscall) -> None:
        """Change a file's mode, owner or times for the caller, if it may write to that file."""
        descriptor, path, flags = _METADATA[call.name]
        options = 0 if flags is None else call.read_integer(flags)
        name = call.read_path(path) if path is not None and call.arguments[path] else None
        if name == "" and not options & _EMPTY_PATH:
            raise OSError(errno.ENOENT, "an empty path")
        folder = _CURRENT_FOLDER if descriptor is None else call.read_integer(descriptor)
        follow = call.name != "lchown" and not options & _DO_NOT_FOLLOW
        value = (path or 0) + 1
        with self._open_writable_file(call, folder, name or "", follow=follow) as file:
            if "chmod" in call.name:
                os.chmod(file, call.read_integer(value) & 0o1777)
            elif "chown" in call.name:
                os.chown(file, call.read_integer(value), call.read_integer(value + 1))
            else:
                times = ctypes.create_string_buffer(call.read(value, 32), 32) if call.arguments[value] else None
                if call.name == "utimensat":
                    libc.call("utimensat", _CURRENT_FOLDER, file.encode(), times, 0)
                else:
                    libc.call("utime" if call.name == "utime" else "utimes", file.encode(), times)
        call.succeed()

    def _connect(self, call: Syscall) -> None:
        """Connect to a Unix socket in the sandbox for the caller.

        A new, connected socket replaces the caller's, since Docker forbids borrowing the caller's own.
        """
        address = call.read(1, max(0, min(call.read_integer(2), _ADDRESS_BYTES)))
        if int.from_bytes(address[:2], sys.byteorder) != socket.AF_UNIX and self._network:
            call.proceed()  # With the network granted, a caller that races this check can reach Unix sockets too.
            return
        if not (name := os.fsdecode(address[2:].partition(b"\0")[0])):
            raise OSError(errno.EACCES, "an abstract socket has no folder")
        with open(f"/proc/{call.thread}/fdinfo/{call.read_integer(0)}") as details:
            flags = next(int(line.split()[1], 8) for line in details if line.startswith("flags:"))
        with self._open_writable_file(call, _CURRENT_FOLDER, name, follow=True) as file:
            try:
                connected = _connect_unix_socket(file)
            except BlockingIOError:  # The listener's queue is full.
                if flags & os.O_NONBLOCK:
                    raise
                self._waiting.append(call)
                return
        with connected:
            connected.setblocking(not flags & os.O_NONBLOCK)
            call.give(connected.fileno(), number=call.read_integer(0), inheritable=not flags & os.O_CLOEXEC)
        call.succeed()

    def _share_memory(self, call: Syscall) -> None:
        """Keep semaphores and shared memory in a private folder: `/dev/shm` also holds other programs'."""
        positions = _SHARED_MEMORY[call.name]
        try:
            names = [_SHARED_NAME.fullmatch(call.read_path(position)) for position in positions]
        except OSError:
            names = [None]
        paths = [os.path.join(self._layout.shared_memory, name[1]) for name in names if name]
        if len(paths) < len(positions):
            call.proceed()  # Landlock decides.
        elif call.name.startswith("open"):
            flags = call.read_integer(positions[0] + 1)
            opened = os.open(paths[0], flags & (os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TRUNC), 0o600)
            try:
                call.succeed(call.give(opened, inheritable=not flags & os.O_CLOEXEC))
            finally:
                os.close(opened)
        elif call.name.startswith("link"):
            os.link(paths[0], paths[1])
            call.succeed()
        else:
            os.unlink(paths[0])
            call.succeed()

    @contextmanager
    def _open_writable_file(self, call: Syscall, folder: int, name: str, *, follow: bool) -> Iterator[str]:
        """Yield a path that keeps pointing to the file that the caller named.

        Raise `OSError` if the caller may not write there.
        """
        process = f"/proc/{call.thread}"
        base = f"{process}/cwd" if folder == _CURRENT_FOLDER else f"{process}/fd/{folder}"
        path = os.path.join(base, _OWN_PROCESS.sub(process, name)) if name else base
        opened = os.open(path, os.O_PATH | (0 if follow or not name else os.O_NOFOLLOW))
        try:
            call.confirm()
            place = os.readlink(pinned := f"/proc/self/fd/{opened}")
            if not any(is_within(place, allowed) for allowed in self._layout.writable):
                raise OSError(errno.EACCES, "outside the sandbox")
            yield pinned
        finally:
            os.close(opened)


def _connect_unix_socket(path: str) -> socket.socket:
    """Return a socket that is connected to `path`.

    Each type of socket is tried, since the listener's type is unknown.
    """
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        attempt = socket.socket(socket.AF_UNIX, kind)
        attempt.setblocking(False)
        if (problem := attempt.connect_ex(path)) == 0:
            return attempt
        attempt.close()
        if problem != errno.EPROTOTYPE:
            break
    raise OSError(problem, os.strerror(problem))


def _check_process_call(call: Syscall) -> None:
    """Allow a call that acts on a process only if that process belongs to the evaluation.

    Landlock can do this itself only from Linux 6.12, and only for signals.
    """
    if call.name in _PRIORITIES and call.read_integer(0) != _PRIORITIES[call.name]:
        raise OSError(errno.EPERM, "a group or a user")
    target = call.read_integer(1 if call.name in _PRIORITIES else 0)
    if target < -1 and call.name == "kill":
        # A group lies within one session, and the evaluation's sessions are all its own.
        if not any(process.group == -target for process in processes.Descendants().find()):
            raise OSError(errno.ESRCH, "no such group in the evaluation")
    elif target != 0 and not _descends_from_worker(target):
        raise OSError(errno.EPERM if target < 0 or processes.look_up(target) else errno.ESRCH, "not the evaluation's")
    call.proceed()


def _descends_from_worker(pid: int) -> bool:
    while process := processes.look_up(pid):
        if (pid := process.parent) == os.getpid():
            return True
    return False
