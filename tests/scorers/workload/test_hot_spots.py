import shlex
import shutil
import subprocess
import sys

from evolve.scorers.function.sandboxed.messages import ScoringRequest
from evolve.scorers.function.targets import find_targets, label_of
from evolve.scorers.workload.benchmarks import find_benchmarks
from evolve.scorers.workload.sandboxed import run_benchmarks
from evolve.scorers.workload.sandboxed.profile import profile_program
from evolve.source.snapshot import take_snapshot

LIBRARY = """\
import time
from typing import overload

TABLE = None

def build(seconds):
    time.sleep(seconds)
    return 1

AT_IMPORT = build(0.3)

@overload
def look_up(key: int) -> int: ...
def look_up(key):
    global TABLE
    if TABLE is None:
        TABLE = build(0.3)
    time.sleep(0.01)

def look_up_all(keys):
    return [look_up(key) for key in keys]
"""


def test_set_up_is_no_hot_spot_and_a_hot_spot_knows_its_caller(user):
    user.write(LIBRARY, "library.py")
    snapshot = take_snapshot(user.folder, user.folder.parent / "copy")
    targets = tuple(find_targets(snapshot, ["library.py"]))
    command = shlex.join([sys.executable, "-c", "import library; library.look_up_all(range(110))"])
    first, *others = profile_program(ScoringRequest(step="skip", targets=targets, workload=command)).functions
    assert label_of(first.target, targets) == "library.py::look_up"
    assert [each.name for each in first.callers] == ["look_up_all"]
    assert "build" not in [each.target.name for each in others]


def test_each_kind_of_benchmark_is_found_and_runs_once_without_its_tool(user):
    user.write("def test_it(benchmark):\n    benchmark(open, 'pytest ran', 'x')\n", "tests/test_speed.py")
    user.write(
        "class Suite:\n    params = [1, 2]\n    def setup(self, n):\n        self.name = f'asv ran {n}'\n"
        "    def time_it(self, n):\n        open(self.name, 'x')\n",
        "benchmarks/suite.py",
    )
    user.write("open('script ran', 'x')\n", "benchmarks/plain.py")
    found = find_benchmarks(take_snapshot(user.folder, user.folder.parent / "copy"))
    assert found == ("asv:benchmarks/suite.py", "pytest:tests/test_speed.py")
    runner = shutil.copy(run_benchmarks.__file__, user.folder.parent)
    subprocess.run([sys.executable, runner, *found, "script:benchmarks/plain.py"], check=True)
    assert {file.name for file in user.folder.glob("* ran*")} == {"asv ran 1", "asv ran 2", "pytest ran", "script ran"}
