"""The level for a container that holds one worker and nothing of the user's: it needs only Unix users.

gVisor may offer neither Landlock nor namespaces. The container is the sandbox; this level keeps one candidate from
the next, and from the worker.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from evolve.executor.worker import libc, processes
from evolve.executor.worker.confinement import kernel
from evolve.executor.worker.confinement.base import Confinement, Supervisor
from evolve.executor.worker.layout import Layout

_NOBODY = 65534
_SET_DUMPABLE = 4
_OPEN_TO_ALL = ("/tmp", "/var/tmp", "/run/lock", "/dev/shm")


class Container(Confinement):
    """The sandbox level that separates evaluations by Unix user.

    The view is at the project's own path.

    The worker acts as the child's user, so the child owns the view, and no link that it leaves there can lead the
    worker's clean-up to more than the child could reach. The worker's real user stays root, which bars the child
    from signalling or tracing it.
    """

    def enter(self) -> Layout:
        """Give the writable folders to the user nobody, and act as that user."""
        self._adopts = processes.adopt_orphans()
        shared = tuple(path for path in _OPEN_TO_ALL if os.path.isdir(path) and path != self.start.root)
        inside = replace(self.layout, view=self.start.root, extra=shared)
        os.makedirs(inside.view, exist_ok=True)
        for folder in inside.writable:  # Only a folder's owner can put its mode back.
            os.chown(folder, _NOBODY, _NOBODY)
        kernel.forbid_new_privileges()
        os.setgroups([])
        os.setresgid(_NOBODY, _NOBODY, _NOBODY)
        os.setresuid(0, _NOBODY, 0)
        libc.prctl(_SET_DUMPABLE, 1)  # A change of user closes a process's own files in /proc to it.
        return inside

    def confine(self) -> None:
        """Become the user nobody permanently."""
        os.setresuid(_NOBODY, _NOBODY, _NOBODY)

    @contextmanager
    def supervise(self) -> Iterator[Supervisor | None]:
        """Yield no supervisor. Afterwards, kill any process that the child left behind."""
        yield None
        if self._adopts:
            return
        # A process that left its parent is out of the worker's sight, but it is still one of this user's.
        if (pid := os.fork()) == 0:
            try:
                self.confine()
                os.kill(-1, signal.SIGKILL)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
