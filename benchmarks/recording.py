"""What recording adds to a test suite's time and memory, on functions that the suite calls very often."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from real_packages import download_source

from evolve.scorers.function.instrument import instrument
from evolve.scorers.function.sandboxed.messages import RECORDER, ScoringRequest
from evolve.scorers.function.sandboxed.pytest_runner import SuiteRunner
from evolve.source.document import Document

SUITES = {
    "more-itertools==11.2.1": ("more_itertools/recipes.py::is_prime", "tests"),
    "toolz==1.2.0": ("toolz/functoolz.py::curry.__call__", "."),
    "networkx==3.6.1": ("networkx/classes/graph.py::Graph.add_edge", "networkx/classes networkx/generators"),
}
LOOP = "from add import add\ndef test_many():\n    for number in range({calls}):\n        add([number], [1])\n"


def measure_tests(project, tests, *flags, path=""):
    """Run the tests, and return their seconds and their peak memory in megabytes."""
    began, env = time.perf_counter(), {**os.environ, "PYTHONPATH": str(path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags, *tests.split()]
    process = subprocess.Popen(command, cwd=project, env=env, stdout=subprocess.DEVNULL)
    megabytes = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    return time.perf_counter() - began, megabytes


def compare(label, project, target, tests):
    """Print the cost of the tests without and with the recording of one target."""
    path, _, name = target.partition("::")
    seconds, megabytes = measure_tests(project, tests)
    module = path.removesuffix(".py").replace("/", ".")
    (project / path).write_bytes(instrument(Document(path, (project / path).read_bytes()), {0: name}, module))
    folder = SuiteRunner(ScoringRequest(step="record")).folder
    (folder / "options.json").write_text('{"only": [], "timeout": 600}')
    recording, peak = measure_tests(project, tests, "-p", RECORDER, path=folder)
    kept = [file.stat().st_size for file in folder.glob("call-*")]
    print(
        f"{label}: {seconds:.1f} s and {megabytes:.0f} MB; recording, {recording:.1f} s "
        f"({recording / seconds:.2f} times) and {peak:.0f} MB; {len(kept)} calls kept in {sum(kept) / 1024:.0f} KiB",
        flush=True,
    )


def main():
    """Measure the real test suites, and then a loop of trivial calls."""
    for requirement, (target, tests) in SUITES.items():
        with tempfile.TemporaryDirectory() as folder:
            compare(f"{requirement}, {target}", download_source(requirement, folder), target, tests)
    for calls in (10**5, 3 * 10**7):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "add.py").write_text("def add(a, b):\n    return a + b\n")
            Path(folder, "test_add.py").write_text(LOOP.format(calls=calls))
            compare(f"{calls:,} calls of a one-line function", Path(folder), "add.py::add", ".")


if __name__ == "__main__":
    main()
