"""The executors that run candidates on this machine, in a sandbox or without one."""

import asyncio
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from evolve.errors import SandboxError
from evolve.executor.deferred.executor import DeferringExecutor
from evolve.executor.worker import MAIN
from evolve.executor.worker.protocol import Level

_Self = TypeVar("_Self", bound="LocalExecutor")
_PROBE_SECONDS = 60

_GUARANTEES = (
    "Evaluated code cannot use the network, see your keys or variables, read files outside the project, "
    "change your files, or signal your processes."
)
_DETAILS: dict[Level, tuple[str, ...]] = {
    "namespaces": (
        _GUARANTEES,
        "It has its own files, processes and loopback network; the project is at its usual path.",
        "System V IPC, io_uring, kernel keyrings and nested containers do not work.",
    ),
    "floor": (
        _GUARANTEES,
        "Landlock and seccomp hold it; the worker makes chmod and Unix connect calls for it, in its own folders only.",
        "It can see whether a file exists, and other processes' command lines.",
        "Absolute paths into the project need `read_paths`, and sockets on loopback need `network`.",
        "Writing to /tmp (use TMPDIR), terminals, Unix datagram sockets, System V IPC and io_uring do not work.",
    ),
    "seatbelt": (
        _GUARANTEES,
        "Seatbelt holds it. This level has never been tested.",
        "Each evaluation starts a fresh Python, and a process that detaches itself at once can outlive it.",
        "Absolute paths into the project need `read_paths`, and sockets on loopback need `network`.",
    ),
    "none": (),
}


class UnsandboxedExecutor(DeferringExecutor):
    """An executor that runs candidates on this machine with all the user's rights.

    Candidates still get their own copy of the project, few environment variables, and resource limits.
    """

    level = "none"


@dataclass(frozen=True, kw_only=True)
class SandboxDescription:
    """The level of the sandbox that works on this machine, with an explanation for the user."""

    level: Level
    details: tuple[str, ...]
    """Sentences on what this level stops and breaks on this machine, and on why no higher one is used."""


@cache
def describe_sandbox() -> SandboxDescription:
    """Return the best level of the sandbox that works here.

    The first call tries each level in a short-lived process.
    """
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


class LocalExecutor(DeferringExecutor):
    """An executor that runs each candidate in a sandbox on this machine.

    It uses the strongest sandbox that works here, and needs neither root nor Docker. Entering it raises
    `SandboxError` if no sandbox works.
    """

    async def __aenter__(self: _Self) -> _Self:
        self.level = self._choose_level(await asyncio.to_thread(describe_sandbox))
        return await super().__aenter__()

    def _choose_level(self, sandbox: SandboxDescription) -> Level:
        """Return the level to use, or raise `SandboxError` if no sandbox works."""
        if sandbox.level == "none":
            remedy = "To run candidates with all your rights and no sandbox, set `executor` to `unsandboxed`."
            raise SandboxError("\n".join(["No sandbox works on this machine.", *sandbox.details, remedy]))
        return sandbox.level
