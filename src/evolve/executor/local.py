"""The executors that run candidates on this machine, in a sandbox or without one."""

import asyncio
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from evolve.errors import SandboxError
from evolve.executor.process import ProcessExecutor
from evolve.executor.worker import MAIN
from evolve.executor.worker.protocol import Level


class UnsandboxedExecutor(ProcessExecutor):
    """Runs candidates with all the user's rights. They still get a view of the project, few variables and limits."""

    level = "none"


_Self = TypeVar("_Self", bound="LocalExecutor")
_PROBE_SECONDS = 60

_STOPS = (
    "Evaluated code cannot use the network, see your keys or variables, read files outside the project, "
    "change your files, or signal your processes."
)
_DETAILS: dict[Level, tuple[str, ...]] = {
    "namespaces": (
        _STOPS,
        "It has its own files, processes and loopback network; the project is at its usual path.",
        "System V IPC, io_uring, kernel keyrings and nested containers do not work.",
    ),
    "floor": (
        _STOPS,
        "Landlock and seccomp hold it; the worker makes chmod and Unix connect calls for it, in its own folders only.",
        "It can see whether a file exists, and other processes' command lines.",
        "Absolute paths into the project need `read_paths`, and sockets on loopback need `network`.",
        "Writing to /tmp (use TMPDIR), terminals, Unix datagram sockets, System V IPC and io_uring do not work.",
    ),
    "seatbelt": (
        _STOPS,
        "Seatbelt holds it. This level has never been tested.",
        "Each evaluation starts a fresh Python, and a process that detaches itself at once can outlive it.",
        "Absolute paths into the project need `read_paths`, and sockets on loopback need `network`.",
    ),
    "none": (),
}


@dataclass(frozen=True, kw_only=True)
class SandboxDescription:
    level: Level
    details: tuple[str, ...]
    """Sentences on what this level stops and breaks on this machine, and on why no higher one is used."""


@cache
def describe_sandbox() -> SandboxDescription:
    """The best level that works here. The first call tries them in a short-lived process."""
    if os.name != "posix":
        return SandboxDescription(level="none", details=("The sandbox needs Linux or macOS; on Windows, use WSL.",))
    try:
        probe = subprocess.run(
            [sys.executable, "-I", "-S", MAIN, "probe"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PROBE_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return SandboxDescription(level="none", details=(f"The sandbox could not be tried: {error}.",))
    *remarks, found = probe.stdout.splitlines() or [""]
    for level, details in _DETAILS.items():
        if level == found:
            return SandboxDescription(level=level, details=(*details, *remarks))
    return SandboxDescription(level="none", details=(f"The sandbox could not be tried: {probe.stderr[-300:].strip()}",))


class LocalExecutor(ProcessExecutor):
    """Confines each candidate at the level that `describe_sandbox` finds. Needs no root and no Docker."""

    async def __aenter__(self: _Self) -> _Self:
        self.level = self._level_for(await asyncio.to_thread(describe_sandbox))
        return await super().__aenter__()

    def _level_for(self, sandbox: SandboxDescription) -> Level:
        if sandbox.level == "none":
            remedy = "To run candidates with all your rights and no sandbox, set `executor` to `unsandboxed`."
            raise SandboxError("\n".join(["No sandbox works on this machine.", *sandbox.details, remedy]))
        return sandbox.level
