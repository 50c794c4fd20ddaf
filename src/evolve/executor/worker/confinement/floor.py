"""The level for Linux without namespaces: Landlock for files, and seccomp for what Landlock does not see."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from evolve.executor.worker.confinement import base, kernel, system
from evolve.executor.worker.confinement.base import Confinement, Supervisor
from evolve.executor.worker.confinement.seccomp import Argument, Filter, Rule, fail
from evolve.executor.worker.confinement.supervisor import SUPERVISED_CALLS, CallSupervisor
from evolve.executor.worker.layout import Layout

_SIGNAL_OWNER_COMMANDS = (8, 15)  # F_SETOWN and F_SETOWN_EX have a file signal any process of the user.
_SIGNAL_OWNER_REQUESTS = (0x8901, 0x8902)
_FILE_ATTRIBUTE_REQUESTS = (0x40086602, 0x40087602, 0x401C5820, 0x40806685)  # Flags, version, attributes, verity.
_IS_UNIX = Argument(0, (socket.AF_UNIX,))
_NOT_CONNECTED = Argument(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), negated=True, mask=0xF)

_DENIED_CALLS = (
    Rule("fchmodat2 pidfd_send_signal", fail(errno.ENOSYS)),
    Rule("setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr", fail(errno.ENOTSUP)),
    Rule("fcntl", fail(errno.EPERM), (Argument(1, _SIGNAL_OWNER_COMMANDS),)),
    Rule("ioctl", fail(errno.EPERM), (Argument(1, _SIGNAL_OWNER_REQUESTS + _FILE_ATTRIBUTE_REQUESTS),)),
    # A datagram reaches any socket by its address, with no call of connect.
    Rule("socket socketpair", fail(errno.EACCES), (_IS_UNIX, _NOT_CONNECTED)),
)
_NO_NETWORK = (Rule("socket socketpair", fail(errno.ENETUNREACH), (_IS_UNIX._replace(negated=True),)),)
_NO_TRUNCATION = (
    Rule("truncate", fail(errno.EACCES)),
    Rule("openat2", fail(errno.ENOSYS)),
    *(
        Rule(call, fail(errno.EACCES), (Argument(flags, (os.O_TRUNC, os.O_TRUNC | 3), mask=os.O_TRUNC | 3),))
        for call, flags in (("open", 1), ("openat", 2))
    ),
)


class Floor(Confinement):
    """The sandbox level that uses Landlock and seccomp.

    The worker stays outside Landlock, where a child can neither trace it nor read its memory.
    """

    def enter(self) -> Layout:
        """Prepare the children's rules, drop privileges, and install the filter of denied calls."""
        self._version = kernel.get_landlock_version()
        self._ruleset = self._make_ruleset()
        self._supervised = Filter(SUPERVISED_CALLS)
        rules = [*system.DENIED_CALLS, *_DENIED_CALLS]
        if not self.start.network:
            rules += _NO_NETWORK
        if self._version < kernel.TRUNCATION_SINCE:
            rules += _NO_TRUNCATION
        kernel.forbid_new_privileges()
        kernel.drop_capabilities()
        Filter(rules).install()
        return self.layout

    def before_child(self) -> None:
        """Open the socket through which the child sends its seccomp listener."""
        self._ours, self._theirs = socket.socketpair()

    def list_descriptors(self) -> list[int]:
        """Return the descriptors of the rules and of the socket."""
        return [each.fileno() for each in (self._ruleset, self._ours, self._theirs)]

    def confine(self) -> None:
        """Enforce the Landlock rules, and send the worker a listener for the supervised calls."""
        ruleset = self._ruleset
        if self.start.gpu:  # CUDA names its threads through this folder, and fails if it cannot.
            ruleset = self._make_ruleset()
            ruleset.allow("/proc/self/task", kernel.USE)
        ruleset.enforce()
        listener = self._supervised.install(listen=True)
        with self._ours, self._theirs:
            socket.send_fds(self._theirs, [b"."], [listener])
        os.close(listener)

    @contextmanager
    def supervise(self) -> Iterator[Supervisor | None]:
        """Receive the child's listener, and yield a supervisor for it."""
        self._theirs.close()
        with self._ours:
            listeners = socket.recv_fds(self._ours, 1, 1)[1]
        if not listeners:
            raise OSError("The child could not be confined with Landlock and seccomp.")
        try:
            yield CallSupervisor(listeners[0], self.layout, network=self.start.network)
        finally:
            os.close(listeners[0])

    def _make_ruleset(self) -> kernel.Ruleset:
        start, layout = self.start, self.layout
        ruleset = kernel.Ruleset(self._version)
        for paths, rights in (
            (base.find_readable_paths(start, layout, [*system.list_system_paths(start), "/proc"]), kernel.READ),
            (base.find_listable_paths(start, layout), kernel.LIST),
            (system.list_devices(start), kernel.USE),
            # Only the supervisor writes to the shared memory's folder, so it meets no links there.
            ((layout.view, layout.home, layout.temporary), kernel.WRITE),
        ):
            for path in paths:
                ruleset.allow(path, rights)
        return ruleset
