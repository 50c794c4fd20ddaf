"""Does a worker pay only once for what does not change? Whole runs of 20 proposals, with their verdicts.

    python benchmarks/warm.py [--rounds 3] [--megabytes 300] [--cases scipy start]

A scripted model answers at once, and each of its replies is better than the last. The sandbox and every guard are on.

scipy: the wall time of a run whose proposals all call `scipy.optimize`, over that of a run whose proposals do not. The
    original imports nothing. Half of the proposals import SciPy inside the function. NumPy and SciPy are copied to a
    folder with no bytecode, which the run has first on its path. Rounds alternate, and medians are given.
start: the script loads a file of data at its top level, which its scorer reads. Each time, it also connects to a
    counter on loopback, so the count covers every process of the run except the user's own command.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scripted import fenced, serving

PROPOSALS = 20
SCRIPT = """\
from evolve import evolve, main_entrypoint
{start}

@evolve(goal="Return a larger number.")
def answer():
    return 0


@main_entrypoint
def main():
    return {{"fitness": answer(){bonus}}}


main()
"""
START = """
import socket


def load():
    socket.create_connection(("127.0.0.1", {port})).close()
    with open("data.txt") as file:
        return [sum(map(int, line.split(maxsplit=8)[:8])) for line in file], open("data.txt", "rb").read()


SUMS, DATA = load()
"""
IMPORT = "from scipy.optimize import brentq\n"


def plain_reply(number, request):
    return fenced(f"def answer():\n    return {number + 1}")


def scipy_reply(number, request):
    above, inside = (IMPORT, "") if number % 2 else ("", f"    {IMPORT}")
    return fenced(f"{above}def answer():\n{inside}    return round(brentq(lambda x: x - {number + 1}, 0, 100))")


def time_run(folder, reply, *flags, **variables):
    with serving() as model:
        model.script(reply)
        command = [sys.executable, "main.py", "--evolve", "--executor", "local", "--iterations", str(PROPOSALS)]
        command += ["--api-base", model.url, "--model", "scripted", *flags]
        began = time.monotonic()
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        seconds = time.monotonic() - began
    if done.returncode or "improved" not in (done.stdout + done.stderr).lower():
        sys.exit(f"The run did not improve the original:\n{done.stdout}{done.stderr}")
    return seconds


def copy_without_bytecode(folder):
    for name in ("numpy", "scipy"):
        for source in Path(find_spec(name).origin).parents[1].glob(f"{name}*"):
            if source.name in (name, f"{name}.libs"):
                shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__", "tests"))


def measure_scipy(top, rounds):
    copy_without_bytecode(packages := top / "packages")

    def run(reply):
        folder = Path(tempfile.mkdtemp(dir=top))
        (folder / "main.py").write_text(SCRIPT.format(start="", bonus=""))
        return time_run(folder, reply, PYTHONPATH=str(packages), PYTHONDONTWRITEBYTECODE="1")

    times = [(run(plain_reply), run(scipy_reply)) for _ in range(rounds)]
    without, brought = map(statistics.median, zip(*times, strict=True))
    print(f"{PROPOSALS} proposals take {brought:.1f} s with SciPy and {without:.1f} s without: {brought / without:.2f}")


def measure_start(folder, megabytes):
    folder.mkdir()
    line = "12345 " * 166 + "678\n"
    (folder / "data.txt").write_text(line * (megabytes * 1000))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as counter:
        start = START.format(port=counter.getsockname()[1])
        (folder / "main.py").write_text(SCRIPT.format(start=start, bonus=" + SUMS[0] % DATA[0]"))
        seconds, count = time_run(folder, plain_reply, "--network"), -1
        counter.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                counter.accept()[0].close()
                count += 1
    print(f"{PROPOSALS} proposals load {megabytes} MB of data {count} times, in {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--cases", nargs="+", default=["scipy", "start"], choices=["scipy", "start"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "scipy" in options.cases:
            measure_scipy(Path(folder), options.rounds)
        if "start" in options.cases:
            measure_start(Path(folder, "project"), options.megabytes)


if __name__ == "__main__":
    main()
