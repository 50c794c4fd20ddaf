"""The strongest level: the worker is process 1 of new Linux namespaces that hold only what evaluated code may see."""

import errno
import fcntl
import os
import socket
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from evolve.executor.worker.confinement import kernel, system
from evolve.executor.worker.confinement.base import Confinement
from evolve.executor.worker.confinement.seccomp import Argument, Filter, Rule, fail
from evolve.executor.worker.files import is_within
from evolve.executor.worker.layout import Layout

_SANDBOX_FOLDER = "/.sandbox"
_SHARED_PARENTS = ("/", "/tmp", "/dev/shm")
"""The sandbox has its own of these, so a grant of one is a grant of its entries."""
_KERNEL_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi")
"""Root may write to these by its id alone."""
_DEVICE_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_MAX_LINKS = 40


class Namespaces(Confinement):
    """The sandbox level that gives the worker its own files, processes and network."""

    def before_worker(self) -> None:
        """Enter a user namespace, so that the worker becomes process 1 of a new process namespace."""
        kernel.enter_user_namespace()

    def enter(self) -> Layout:
        """Build the sandbox's file tree, make it the root, and install the filter of denied calls."""
        start, outside = self.start, self.layout
        inside = replace(
            outside,
            view=start.root,
            home=f"{_SANDBOX_FOLDER}/home",
            # Not /tmp, where the read-only folders above a project may take a name.
            temporary=f"{_SANDBOX_FOLDER}/tmp",
            extra=("/tmp",) if start.root != "/tmp" else (),
            shared_memory="/dev/shm",
            project=outside.project and f"{_SANDBOX_FOLDER}/project",
            first_home=outside.first_home and f"{_SANDBOX_FOLDER}/first-home",
            origin=f"{_SANDBOX_FOLDER}/origin",
        )
        root = _Root(os.path.join(start.folder, "root"), network=start.network)
        root.bind(outside.home, inside.home, writable=True)
        root.bind(outside.temporary, inside.temporary, writable=True)
        root.bind(outside.shared_memory, inside.shared_memory, writable=True)
        for path in inside.extra:
            root.bind(tempfile.mkdtemp(dir=start.folder), path, writable=True)
        root.show([*system.list_system_paths(start), *system.list_devices(start), *outside.readable], hidden=start.root)
        for source, target in ((outside.project, inside.project), (outside.first_home, inside.first_home)):
            if source and target:
                root.bind(source, target)
        for path in outside.borrowed:
            if os.path.exists(source := os.path.join(outside.origin, path)):
                root.bind(source, os.path.join(inside.origin, path))
                real = os.path.realpath(source)
                for secret in (secret for secret in start.hidden if is_within(secret, real)):
                    root.cover(os.path.join(inside.origin, path) + secret[len(real) :])
        for secret in start.hidden:
            root.cover(secret)
        root.bind(outside.view, inside.view, writable=True)
        root.enter()
        if not start.network:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        kernel.forbid_new_privileges()
        protect_worker = Rule(system.CALLS_ON_A_PROCESS, fail(errno.EPERM), (Argument(0, (1,)),))
        Filter([*system.DENIED_CALLS, protect_worker]).install()
        return inside

    def confine(self) -> None:
        """Drop the child's capabilities."""
        kernel.drop_capabilities()  # The worker keeps its own, which also bars the child from tracing it.


class _Root:
    """A file tree that is put together at `folder` and then becomes `/`."""

    def __init__(self, folder: str, *, network: bool) -> None:
        os.mkdir(folder)
        kernel.begin_root(folder, network=network)
        self._folder = folder
        self._writable: list[str] = []
        os.makedirs(f"{folder}/dev/pts")
        with suppress(OSError):  # Without it, only terminals are missing.
            kernel.mount_new("devpts", f"{folder}/dev/pts", "newinstance,ptmxmode=666")
        for name, target in _DEVICE_LINKS.items():
            os.symlink(target, f"{folder}/dev/{name}")
        for path in _KERNEL_CONTROLS:
            if os.path.exists(folder + path):
                kernel.bind(folder + path, folder + path)

    def bind(self, source: str, target: str, *, writable: bool = False) -> None:
        """Make `source` appear at `target`. It is read-only after `enter`, unless it is `writable`."""
        place = self._folder + target
        self._make_folder(target if os.path.isdir(source) else os.path.dirname(target))
        if not os.path.lexists(place):
            os.close(os.open(place, os.O_CREAT, 0o600))
        kernel.bind(source, place)
        if writable:
            self._writable.append(target)

    def show(self, paths: Iterable[str], hidden: str) -> None:
        """Make each path lead where it does outside, read-only, unless that is under `hidden`."""
        links: dict[str, str] = {}
        shown: set[str] = set()
        for path in sorted(set(_resolve_paths(paths, links)), key=len):
            if not is_within(path, hidden) and not any(parent in shown for parent in _list_parents(path)):
                self.bind(path, path)
                shown.add(path)
        for link, target in links.items():
            if not is_within(link, hidden) and not os.path.lexists(self._folder + link):
                self._make_folder(os.path.dirname(link))
                os.symlink(target, self._folder + link)

    def cover(self, path: str) -> None:
        """Put a file or folder that cannot be opened over the path, if it is shown."""
        if os.path.exists(place := self._folder + path):
            if os.path.isdir(place):
                blank = tempfile.mkdtemp(dir=os.path.dirname(self._folder))
            else:
                descriptor, blank = tempfile.mkstemp(dir=os.path.dirname(self._folder))
                os.close(descriptor)
            os.chmod(blank, 0)
            kernel.bind(blank, place)

    def enter(self) -> None:
        """Make this tree the root, and make all but its writable mounts read-only."""
        kernel.switch_root(self._folder)
        for path in kernel.list_mount_points() - {"/proc", "/dev/pts", *self._writable}:
            try:
                kernel.make_read_only(path)
            except OSError as error:  # These mean that no path leads to the mount, as when a later one covers it.
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL):
                    raise

    def _make_folder(self, path: str) -> None:
        if not os.path.isdir(place := self._folder + path):
            self._make_folder(os.path.dirname(path))
            os.mkdir(place)
            if os.path.dirname(path) in self._writable:  # As a mount, it can be neither written to nor moved.
                kernel.mount_new("tmpfs", place, "mode=755")


def _resolve_paths(paths: Iterable[str], links: dict[str, str]) -> Iterator[str]:
    """Yield the real paths to mount for `paths`, and record in `links` each link that leads to them."""
    for path in paths:
        real = _resolve(path, links)
        if real in _SHARED_PARENTS:
            yield from _resolve_paths((entry.path for entry in os.scandir(real) if not entry.is_symlink()), links)
        elif os.path.exists(real) and real != "/dev" and not is_within(real, "/proc"):  # Devices ignore "read-only".
            yield real


def _resolve(path: str, links: dict[str, str]) -> str:
    """Return the real path, as `os.path.realpath` does, and record in `links` each link that is followed."""
    real, pending, followed = "/", path.split("/")[::-1], 0
    while pending and followed <= _MAX_LINKS:
        real = os.path.normpath(os.path.join(real, pending.pop()))
        if os.path.islink(real):
            target = links[real] = os.readlink(real)
            real = "/" if target.startswith("/") else os.path.dirname(real)
            pending += target.split("/")[::-1]
            followed += 1
    return "" if pending else real


def _list_parents(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))
