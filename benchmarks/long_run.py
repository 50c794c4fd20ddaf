"""What a long run costs: to resume, for each further step, and in memory.

A real run of no candidates has nearly all of its programs written straight into its SQLite log, each with the four
records that a model's candidate leaves, and with code and a score of its own. It is resumed once, which reads the whole
log and stores the checkpoints. The remaining programs are then written: as many as can follow a checkpoint before the
next is due. That is the run as a kill at the worst moment leaves it. One more resume gives the run as it is after it
has ended.

Resuming is the time from the command to the first request, as the median of `--repeats`. The run that has ended is also
resumed for 700 candidates, with an instant scripted model, DSPy, Aider and the sandbox. A step is the coordinator's
processor time between requests 100 and 600, divided by 500. Memory is the coordinator's peak resident size. The last
line divides each figure for the most programs by that for the fewest.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from people import SCRIPT
from scripted import edit, prompt_of, serving

from evolve.database import ProgramDatabase
from evolve.database.strategies import STRATEGIES
from evolve.events import Answered, Evaluated, Proposed, Requested
from evolve.executor import Evaluation
from evolve.program import Usage
from evolve.search.checkpoints import count_records_between

COMMAND = [sys.executable, "main.py", "--evolve", "--executor", "local", "--json", "--quiet"]
CHOICES = {name: ["--strategy", name] for name in STRATEGIES}
CHOICES["100-islands"] = [*CHOICES["islands"], "--strategy-config", '{"islands": 100}']
RECORDS_OF_A_PROGRAM = 4


def run_to_the_end(folder, iterations, flags):
    """Return the result, and for a few requests the seconds until it, the processor time and the peak memory."""
    marks, rng = {}, random.Random(0)

    def reply(number, request):
        if number in (0, 100, 600):
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text())[1]
            marks[number] = time.monotonic() - began, sum(run.cpu_times()[:2]), int(peak) / 1000
        line = re.search(r"# The code to improve.*?(    return \S+)", prompt_of(request), re.DOTALL)
        return edit(line[1], f"    return {rng.uniform(8, 1000)}") if line else "- Aim lower."

    with serving() as model:
        model.script(reply)
        flags = [*flags, "--proposer", "model", "--api-base", model.url, "--model", "scripted"]
        began = time.monotonic()
        run = psutil.Popen([*COMMAND, "--iterations", str(iterations), *flags], cwd=folder, stdout=subprocess.PIPE)
        output = run.communicate()[0]
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, COMMAND, output)
    return json.loads(output), marks


def write_programs(folder, numbers):
    database, rng = ProgramDatabase(folder / ".evolve" / "evolve.db"), random.Random(numbers.start)
    original, usage = database.get(f"{database.run}.0"), Usage(requests=1)
    with closing(database.storage):
        database.log.append(replace(database.started, time=time.time()))
        for number in numbers:
            value, id = rng.uniform(8, 1000), f"{database.run}.{number}"
            targets = {name: text.replace("return 1", f"return {value}") for name, text in original.targets.items()}
            program = replace(original, id=id, parents=(original.id,), targets=targets, status="pending", metrics={})
            evaluation = Evaluation(metrics={"fitness": 7 - value})
            database.log.append(Requested(number=number, model="scripted", kind="edit", program=id))
            database.log.append(Answered(program=id, parent=original.id, model="scripted", usage=usage, request=number))
            database.log.append(Proposed(program=program))
            database.log.append(Evaluated(program=id, context="search", seed=number, evaluation=evaluation))


def resume_a_copy(stored, programs, further, flags):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(stored, folder, dirs_exist_ok=True)
        result, marks = run_to_the_end(folder, programs + further, [*flags, "--resume"])
    assert result["counts"]["ok"] == programs + further
    return marks


def measure(programs, flags, repeats):
    def time_resume():
        return statistics.median(resume_a_copy(folder, programs, 1, flags)[0][0] for _ in range(repeats))

    late = min(programs // 2, count_records_between(programs * RECORDS_OF_A_PROGRAM) // RECORDS_OF_A_PROGRAM)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "main.py").write_text(SCRIPT)
        run_to_the_end(folder, 0, flags)
        write_programs(folder, range(1, programs - late + 1))
        began = time.monotonic()
        run_to_the_end(folder, 0, [*flags, "--resume"])
        figures = {"s to read the whole log and end": time.monotonic() - began}
        write_programs(folder, range(programs - late + 1, programs + 1))
        figures["s to resume after a kill"] = time_resume()
        run_to_the_end(folder, 0, [*flags, "--resume"])
        figures["s to resume after an end"] = time_resume()
        marks = resume_a_copy(folder, programs, 700, flags)
    return {**figures, "ms a step": (marks[600][1] - marks[100][1]) / 500 * 1000, "MB": marks[600][2]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--strategies", nargs="+", default=["leader"], choices=CHOICES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.strategies:
        found = {}
        for programs in options.programs:
            found[programs] = figures = measure(programs, CHOICES[name], options.repeats)
            shown = ", ".join(f"{value:.2f} {unit}" for unit, value in figures.items())
            print(f"{name}, {programs:,} programs: {shown}", flush=True)
        most, fewest = found[max(found)], found[min(found)]
        print(f"{name}, ratios: " + ", ".join(f"{most[unit] / fewest[unit]:.2f} for {unit}" for unit in most))


if __name__ == "__main__":
    main()
