"""Seccomp: filters on system calls, and the notifications through which a supervisor decides on some."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from evolve.executor.worker import libc

# Each call's name, its number on x86-64, and its number on AArch64, which lacks the older calls.
_TABLE = """
open:2: openat:257:56 openat2:437:437 truncate:76:45 link:86: linkat:265:37 unlink:87: unlinkat:263:35 chmod:90:
fchmod:91:52 fchmodat:268:53 fchmodat2:452:452 chown:92: fchown:93:55 lchown:94: fchownat:260:54 utime:132:
utimes:235: futimesat:261: utimensat:280:88 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7 removexattr:197:14
lremovexattr:198:15 fremovexattr:199:16 ioctl:16:29 fcntl:72:25 socket:41:198 socketpair:53:199 connect:42:203
kill:62:129 tkill:200:130 tgkill:234:131 pidfd_send_signal:424:424 rt_sigqueueinfo:129:138 rt_tgsigqueueinfo:297:240
prlimit64:302:261 sched_setaffinity:203:122 sched_setparam:142:118 sched_setscheduler:144:119 sched_setattr:314:274
setpriority:141:140 ioprio_set:251:30 shmget:29:194 shmat:30:196 shmctl:31:195 mq_open:240:180 mq_unlink:241:181
semget:64:190 semop:65:193 semctl:66:191 semtimedop:220:192 msgget:68:186 msgsnd:69:189 msgrcv:70:188 msgctl:71:187
add_key:248:217 request_key:249:218 keyctl:250:219 syslog:103:116 bpf:321:280 userfaultfd:323:282
io_uring_setup:425:425 seccomp:317:277 clone:56:220 clone3:435:435 unshare:272:97 setns:308:268
"""
_FIRST_UNREVIEWED = 463  # Later calls, such as setxattrat, are new ways to do what the rules deny.
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
_COLUMN, _ARCHITECTURE = _MACHINES.get(os.uname().machine, (1, 0))
_NUMBERS = {row[0]: int(row[_COLUMN]) if row[_COLUMN] else None for row in (cell.split(":") for cell in _TABLE.split())}
_NAMES = {number: name for name, number in _NUMBERS.items()}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE, _AT_NUMBER = 1, 1
_LONGEST_PATH = 4096

NOTIFY = 0x7FC00000

_Step = tuple[int, int, int, int]


def fail(number: int) -> int:
    """Return the action that makes a call fail with this error number."""
    return _ERRNO | number


class Argument(NamedTuple):
    """A condition on one argument of a system call.

    It holds if the argument's low 32 bits, under `mask`, are among `values`. If it is `negated`, it holds if they
    are not.
    """

    position: int
    values: tuple[int, ...]
    negated: bool = False
    mask: int = 0xFFFFFFFF


class Rule(NamedTuple):
    """A rule that takes `action` on some system calls if every condition in `when` holds.

    `calls` has their names, separated by spaces.
    """

    calls: str
    action: int
    when: tuple[Argument, ...] = ()


class Filter:
    """A compiled seccomp filter. The first rule that matches decides, and other calls are allowed."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        if not _ARCHITECTURE or struct.calcsize("P") != 8:
            raise OSError(errno.ENOSYS, "its seccomp filters are for 64-bit Python on x86-64 and AArch64 only")
        unknown = (_RETURN, 0, 0, fail(errno.ENOSYS))
        program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), unknown]
        program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_UNREVIEWED), unknown]
        for rule in rules:
            numbers = [number for name in rule.calls.split() if (number := _NUMBERS[name]) is not None]
            body = [(_RETURN, 0, 0, rule.action)]
            for argument in reversed(rule.when):
                load = [(_LOAD, 0, 0, 16 + 8 * argument.position), (_AND, 0, 0, argument.mask)]
                body = load + _guard_steps(body, argument.values, argument.negated)
            if rule.when:  # The next rule needs the call's number again, in place of an argument.
                body.append((_LOAD, 0, 0, 0))
            if numbers:
                program += _guard_steps(body, numbers, False)
        program.append((_RETURN, 0, 0, _ALLOW))
        self._code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        self._program = struct.pack("HP", len(program), ctypes.addressof(self._code))

    def install(self, *, listen: bool = False) -> int:
        """Apply the filter to this thread and its future children.

        With `listen`, return the listener's descriptor.
        """
        return libc.call("syscall", _NUMBERS["seccomp"], _SET_FILTER, _NEW_LISTENER if listen else 0, self._program)


def _guard_steps(body: list[_Step], values: Iterable[int], negated: bool) -> list[_Step]:
    """Return steps that run `body` only if the loaded word is among `values`, or is not if `negated`."""
    steps: list[_Step] = []
    for later, value in enumerate(values):
        on_match = later + (len(body) if negated else 0)
        steps.insert(0, (_IF_EQUAL, on_match, len(body) if later == 0 and not negated else 0, value))
    return steps + body


class Syscall:
    """A system call that waits for the supervisor. Making one raises `OSError` if its caller has gone."""

    def __init__(self, listener: int) -> None:
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        libc.call("ioctl", listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        self.thread: int = thread
        self.name = _NAMES[number]
        self.arguments: list[int] = arguments

    def read_integer(self, position: int) -> int:
        """Return an argument that is a C `int`."""
        return ctypes.c_int(self.arguments[position]).value

    def read(self, position: int, size: int) -> bytes:
        """Return up to `size` bytes from where an argument points. The caller can change them afterwards."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[position])
        except (OSError, OverflowError):
            raise OSError(errno.EFAULT, "bad address") from None
        finally:
            os.close(memory)

    def read_path(self, position: int) -> str:
        """Return the path that an argument points to."""
        return os.fsdecode(self.read(position, _LONGEST_PATH).partition(b"\0")[0])

    def confirm(self) -> None:
        """Raise `OSError` unless the caller still waits, which shows that `thread` was its number all along."""
        libc.call("ioctl", self._listener, _IS_VALID, struct.pack("Q", self._id))

    def give(self, descriptor: int, *, number: int | None = None, inheritable: bool = False) -> int:
        """Copy a descriptor into the caller, over `number` if that is given."""
        place = (0, descriptor, 0) if number is None else (_AT_NUMBER, descriptor, number)
        request = struct.pack("QIIII", self._id, *place, 0 if inheritable else os.O_CLOEXEC)
        return libc.call("ioctl", self._listener, _ADD_DESCRIPTOR, request)

    def succeed(self, value: int = 0) -> None:
        """Make the call return `value`, without the kernel running it."""
        self._respond(value, 0, 0)

    def fail(self, number: int) -> None:
        """Make the call fail with this error number."""
        self._respond(0, -number, 0)

    def proceed(self) -> None:
        """Let the kernel make the call. Safe only if the decision did not rest on the caller's memory."""
        self._respond(0, 0, _CONTINUE)

    def _respond(self, value: int, error: int, flags: int) -> None:
        with suppress(FileNotFoundError):  # The caller was interrupted or killed.
            libc.call("ioctl", self._listener, _SEND, struct.pack("QqiI", self._id, value, error, flags))
