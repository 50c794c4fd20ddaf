"""What files that no scorer reads add to a run: `python unused_files.py [--files N] [--rounds N] [KIND ...]`.

It times `python main.py --evolve` from start to exit, for 20 proposals from a scripted model that answers at once,
in a project that holds only the script and in one that also holds the unused files, of 25 kB each. The two alternate,
and each figure is the median of the rounds. Every run starts with no `.evolve` folder, and reads every file once. The
files have just been written, so the system has them in memory.

For the sandbox without namespaces, put `python tests/executor/without_namespaces.py` before the command.

The temporary space is what the run's `TMPDIR` holds when the model gets its last request. It is measured in one more
run, which is not timed. The stored size is that of `.evolve` afterwards.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from people import SCRIPT
from scripted import serving

PROPOSALS = 20
KEY = "made-up-0123456789abcdef0123456789abcdef"
"""Every file is searched for the key, so a run without one would have less to do."""
FILE_BYTES = 25_000
KINDS = {
    "data": lambda number: f"data/part{number // 200}/{number}.bin",
    "flat": lambda number: f"data/{number}.csv",
    "top": lambda number: f"{number}.csv",
    "text": lambda number: f"corpus/{number // 200}/{number}.json",
    "python": lambda number: f"vendor/package{number // 20}/module{number}.py",
    "node_modules": lambda number: f"node_modules/package{number // 24}/lib/part{number // 8 % 3}/file{number}.js",
}


def make_project(folder, kind, files):
    folder.mkdir()
    (folder / "main.py").write_text(SCRIPT)
    for number in range(files):
        file = folder / KINDS[kind](number)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text((f"value_{number} = {number}\n" * FILE_BYTES)[:FILE_BYTES])
    return folder


def measure_megabytes(folder):
    listed = subprocess.run(["du", "-sk", folder], capture_output=True, text=True).stdout
    return int(listed.split()[0]) * 1024 / 1e6


def run(project, temporary, at_last_request=lambda: None):
    """Return the seconds and the processor seconds of one run."""
    shutil.rmtree(project / ".evolve", ignore_errors=True)
    numbers = iter(range(2, 1000))

    def answer(*request):
        if (number := next(numbers)) == PROPOSALS + 1:
            at_last_request()
        return f"```python\ndef answer():\n    return {number}\n```"

    with serving() as model:
        model.script(answer)
        command = [sys.executable, "main.py", "--evolve", "--iterations", str(PROPOSALS), "--executor", "local"]
        command += ["--api-base", model.url, "--model", "scripted"]
        env = os.environ | {"TMPDIR": str(temporary), "EVOLVE_API_KEY": KEY}
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(command, cwd=project, env=env, capture_output=True)
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode or next(numbers) <= PROPOSALS + 1:
        sys.exit(f"The run did not make {PROPOSALS} proposals.\n{done.stderr.decode()}")
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(kind, files, rounds):
    with tempfile.TemporaryDirectory() as name:
        (temporary := Path(name, "tmp")).mkdir()
        projects = [make_project(Path(name, "empty"), kind, 0), make_project(Path(name, "large"), kind, files)]
        os.sync()
        space = []
        for project in projects:
            run(project, temporary, lambda: space.append(measure_megabytes(temporary)))
        stored = [measure_megabytes(project / ".evolve") for project in projects]
        times = [[run(project, temporary) for project in projects] for _ in range(rounds)]
    wall, processor = ([statistics.median(each[side][clock] for each in times) for side in (0, 1)] for clock in (0, 1))
    print(
        f"{kind}: {wall[1]:.2f} s against {wall[0]:.2f} s, {wall[1] / wall[0]:.2f} times; "
        f"processor {processor[1]:.2f} s against {processor[0]:.2f} s; "
        f"temporary {space[1]:.1f} MB against {space[0]:.1f} MB; stored {stored[1]:.2f} MB against {stored[0]:.2f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=["data", "node_modules"], help=", ".join(KINDS))
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for kind in arguments.kinds:
        compare(kind, arguments.files, arguments.rounds)


if __name__ == "__main__":
    main()
