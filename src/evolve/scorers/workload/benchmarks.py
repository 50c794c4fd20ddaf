"""Finds a project's own benchmarks."""

import re
import shlex
from pathlib import PurePosixPath

from evolve.scorers.function.sandboxed.messages import FOLDER
from evolve.scorers.function.targets import is_benchmark_file, is_test_file
from evolve.source.snapshot import Snapshot

RUNNER = f"{FOLDER}/run_benchmarks.py"
"""Where a snapshot gets its copy of `sandboxed/run_benchmarks.py`."""
_KINDS = {
    "pytest": re.compile(rb"def (test|bench)\w*\([^)]*\bbenchmark\b"),
    "asv": re.compile(rb"def time_\w+\("),
    "script": re.compile(rb"^(if __name__ ==|for |with |[\w.]+\()", re.MULTILINE),
}


def find_benchmarks(snapshot: Snapshot) -> tuple[str, ...]:
    """Return the files of benchmarks, each as `kind:path`. Plain scripts count only if there is no other kind."""
    found: dict[str, str] = {}
    for path in sorted(path for path in snapshot.hashes if path.endswith(".py") and not path.startswith(FOLDER)):
        is_own = is_benchmark_file(path) and PurePosixPath(path).name not in ("__init__.py", "conftest.py", "setup.py")
        for kind in _KINDS if is_own else ["pytest"] if is_test_file(path) else ():
            if path not in found and _KINDS[kind].search(snapshot.read(path)):
                found[path] = kind
    chosen = [path for path, kind in found.items() if kind != "script"] or list(found)
    return tuple(f"{found[path]}:{path}" for path in chosen)


def format_benchmark_command(benchmarks: tuple[str, ...]) -> str:
    """Return the command that runs these benchmarks from the project's folder."""
    return shlex.join(["python", RUNNER, *benchmarks])
