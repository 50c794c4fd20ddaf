"""Thin bindings to Linux: Landlock, namespaces, mounts and privileges."""

import os
import re
import stat
import struct

from evolve.executor.worker import libc

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 1 << 12, 1 << 14, 1 << 17, 1 << 18
_DETACH = 2

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICE, _REFER, _TRUNCATE = 1 << 6 | 1 << 11, 1 << 13, 1 << 14
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

LIST = _READ_FOLDER
READ = _EXECUTE | _READ_FILE | _READ_FOLDER
USE = READ | _WRITE_FILE | _TRUNCATE
"""Read and write the files that are there."""
WRITE = (2 * _TRUNCATE - 1) & ~_MAKE_DEVICE

MOVES_SINCE, TRUNCATION_SINCE = 2, 3

_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522


def enter_user_namespace() -> None:
    """Keep the user's ids, gain capabilities over new namespaces, and make the next child process 1 of its own."""
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", NEW_USERS | NEW_PIDS)
    for name, content in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(content)


def begin_root(folder: str, *, network: bool) -> None:
    """Enter the other namespaces, and mount a future root at `folder` that holds only `/proc`."""
    libc.call("unshare", NEW_MOUNTS | NEW_IPC | (0 if network else NEW_NETWORK))
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)
    mount_new("tmpfs", folder, "mode=755")
    _mount(None, folder, None, _UNBINDABLE)
    os.mkdir(f"{folder}/proc")
    _mount("proc", f"{folder}/proc", "proc", _NO_SUID | _NO_DEVICES | _NO_EXEC)


def switch_root(folder: str) -> None:
    """Make `folder` the root of the file system, and detach the old root."""
    os.chdir(folder)
    libc.call("pivot_root", b".", b".")
    libc.call("umount2", b".", _DETACH)
    os.chdir("/")


def mount_new(kind: str, target: str, options: str) -> None:
    """Mount a new file system of the type `kind` at `target`."""
    _mount(kind, target, kind, _NO_SUID, options)


def bind(source: str, target: str) -> None:
    """Make `source`, with the mounts under it, appear at `target`."""
    _mount(source, target, None, _BIND | _RECURSIVE)


def make_read_only(target: str) -> None:
    """Remount `target` as read-only."""
    locked = os.statvfs(target).f_flag & (_NO_DEVICES | _NO_EXEC)  # The kernel refuses a remount that drops these.
    _mount(None, target, None, _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | locked)


def list_mount_points() -> set[str]:
    """Return the paths of all mounts that this process can see."""
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[4] for line in table]
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in escaped}


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    texts = [None if text is None else os.fsencode(text) for text in (source, target, kind, options)]
    try:
        libc.call("mount", *texts[:3], flags, texts[3])
    except OSError as error:
        raise OSError(error.errno, error.strerror, source or target) from None


def get_landlock_version() -> int:
    """Return the version of the kernel's Landlock interface. Raise `OSError` if there is none."""
    return libc.call("syscall", _CREATE_RULESET, None, 0, 1)


class Ruleset:
    """A set of Landlock rules.

    It uses nothing newer than version 3, so that every kernel from 6.2 on behaves the same.
    """

    def __init__(self, version: int) -> None:
        self._handled = _REFER - 1  # All the rights of version 1.
        if version >= MOVES_SINCE:
            self._handled |= _REFER
        if version >= TRUNCATION_SINCE:
            self._handled |= _TRUNCATE
        self._descriptor = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", self._handled), 8, 0)

    def allow(self, path: str, rights: int) -> None:
        """Allow `rights` at and under `path`, if it can be reached."""
        try:
            opened = os.open(path, os.O_PATH)
        except OSError:
            return
        try:
            rights &= self._handled if stat.S_ISDIR(os.fstat(opened).st_mode) else self._handled & _FOR_FILES
            if rights:
                libc.call("syscall", _ADD_RULE, self._descriptor, 1, struct.pack("=Qi", rights, opened), 0)
        finally:
            os.close(opened)

    def enforce(self) -> None:
        """Restrict this process and its future children to these rules."""
        enforce_ruleset(self._descriptor)

    def fileno(self) -> int:
        """Return the descriptor by which another process can enforce these rules."""
        return self._descriptor


def enforce_ruleset(descriptor: int) -> None:
    """Restrict this process and its future children to a `Ruleset`, and close its descriptor."""
    libc.call("syscall", _RESTRICT_SELF, descriptor, 0)
    os.close(descriptor)


def forbid_new_privileges() -> None:
    """Prevent any program that is executed from now on from gaining rights, even if it is set-user-ID."""
    libc.prctl(_SET_NO_NEW_PRIVS, 1)


def drop_capabilities() -> None:
    """Give up all of this process's capabilities."""
    libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
