"""Finds the best level of the sandbox that works here. Prints remarks for the user, and then the level's name."""

import os
import sys
from collections.abc import Callable

from evolve.executor.worker.confinement import kernel, seccomp

SANDBOX_EXEC = "/usr/bin/sandbox-exec"


def main() -> None:
    """Print the remarks and the best level, and end this process."""
    print(_find_best_level(), flush=True)
    os._exit(0)


def _find_best_level() -> str:
    if sys.platform == "linux":
        if _succeeds_in_child(_try_namespaces, "Namespaces cannot be used here"):
            return "namespaces"
        return (
            "floor"
            if _succeeds_in_child(_try_floor, "Landlock with seccomp (Linux 5.13 or later) cannot be used here")
            else "none"
        )
    else:  # noqa: RET505
        return "seatbelt" if _succeeds_in_child(_try_seatbelt, "Seatbelt cannot be used here") else "none"


def _succeeds_in_child(attempt: Callable[[], None], problem: str) -> bool:
    """Run `attempt` in a child, so that this process stays unconfined, and return whether it worked."""
    if (pid := os.fork()) == 0:
        try:
            attempt()
            os._exit(0)
        except (OSError, AttributeError) as error:
            print(f"{problem}: {getattr(error, 'strerror', error)}.", flush=True)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _try_namespaces() -> None:
    kernel.enter_user_namespace()
    if pid := os.fork():
        os._exit(1 if os.waitpid(pid, 0)[1] else 0)
    kernel.begin_root("/dev", network=False)  # Any folder does: nobody else sees the mount.
    kernel.switch_root("/dev")
    kernel.forbid_new_privileges()
    seccomp.Filter([]).install()


def _try_floor() -> None:
    version = kernel.get_landlock_version()
    kernel.forbid_new_privileges()
    kernel.Ruleset(version).enforce()
    seccomp.Filter([]).install(listen=True)
    if version < kernel.TRUNCATION_SINCE:
        print("This kernel is older than 6.2, so truncating a file by its name does not work either.", flush=True)
    if version < kernel.MOVES_SINCE:
        print("Nor does renaming or linking a file into another folder, which needs 5.19.", flush=True)


def _try_seatbelt() -> None:
    os.execv(SANDBOX_EXEC, [SANDBOX_EXEC, "-p", "(version 1) (allow default) (deny network*)", "/usr/bin/true"])
