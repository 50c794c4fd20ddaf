"""The parts of a Linux system that evaluated code may use, and the system calls that it never may."""

import errno
import socket
from glob import glob

from evolve.executor.worker.confinement.kernel import NEW_USERS
from evolve.executor.worker.confinement.seccomp import Argument, Rule, fail
from evolve.executor.worker.protocol import Start

_PROGRAMS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store", "/opt/rh", "/opt/rocm*"),
    *("/opt/cuda", "/opt/nvidia", "/opt/intel", "/home/linuxbrew/.linuxbrew", "/var/cache/fontconfig"),
)
_HARDWARE = ("/sys/devices", "/sys/fs/cgroup", "/sys/kernel/mm", "/sys/bus", "/sys/class", "/sys/module")
# By name, since the rest of /etc holds passwords and tokens, and root could read them all.
_CONFIGURATION = (
    *("ld.so.*", "ld-musl-*", "alternatives", "passwd", "group", "nsswitch.conf", "hosts", "host.conf", "gai.conf"),
    *("localtime", "timezone", "locale.alias", "os-release", "debian_version", "mime.types", "magic", "services"),
    *("protocols", "fonts", "python3*", "matplotlibrc", "java*", "perl", "R", "OpenCL", "clang", "crypto-policies"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/ca-trust", "pki/tls/certs"),
    *("pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri", "/dev/dxg")

_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
DENIED_CALLS = (
    # Programs that use these have another way when the kernel lacks them.
    Rule("io_uring_setup clone3 userfaultfd add_key request_key keyctl", fail(errno.ENOSYS)),
    # What these make outlives its process, unseen by the limits.
    Rule("shmget shmat shmctl semget semop semctl semtimedop", fail(errno.ENOSYS)),
    Rule("msgget msgsnd msgrcv msgctl mq_open mq_unlink", fail(errno.ENOSYS)),
    Rule("bpf syslog setns", fail(errno.EPERM)),
    Rule("clone unshare", fail(errno.EPERM), (Argument(0, (NEW_USERS,), mask=NEW_USERS),)),
    Rule("socket socketpair", fail(errno.EAFNOSUPPORT), (Argument(0, _FAMILIES, negated=True),)),
)
CALLS_ON_A_PROCESS = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr"
"""These change the process that their first argument names, and need only its user."""


def list_system_paths(start: Start) -> list[str]:
    """Return the system's programs, libraries and configuration files that evaluated code may read."""
    configuration = (*_CONFIGURATION, "resolv.conf") if start.network else _CONFIGURATION
    return _expand_patterns(*_PROGRAMS, *_HARDWARE, *(f"/etc/{name}" for name in configuration))


def list_devices(start: Start) -> list[str]:
    """Return the device files that evaluated code may use."""
    return _expand_patterns(*_DEVICES, *(_GPU_DEVICES if start.gpu else ()))


def _expand_patterns(*patterns: str) -> list[str]:
    return [path for pattern in patterns for path in glob(pattern)]
