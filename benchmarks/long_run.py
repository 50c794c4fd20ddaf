"""What a long run costs: to resume, for each further step, and in memory.

A real run of no candidates has that many more written straight into its SQLite log, each with a reply's record, and
with code and a score of its own. It is then resumed for 700 candidates, with an instant scripted model, DSPy, Aider and
the sandbox. Resuming is the time to the first request. A step is the coordinator's processor time between requests 100
and 600, divided by 500. Memory is the coordinator's peak resident size.
"""

import argparse
import json
import random
import re
import shutil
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
from evolve.events import Answered, Evaluated, Proposed
from evolve.executor import Evaluation
from evolve.program import Usage

COMMAND = [sys.executable, "main.py", "--evolve", "--executor", "local", "--json", "--quiet", "--iterations"]
CHOICES = {name: ["--strategy", name] for name in STRATEGIES}
CHOICES["100-islands"] = [*CHOICES["islands"], "--strategy-config", '{"islands": 100}']


def make_run(folder, programs):
    folder.mkdir()
    (folder / "main.py").write_text(SCRIPT)
    subprocess.run([*COMMAND, "0", "--proposer", "builtin"], cwd=folder, check=True, capture_output=True)
    database, rng = ProgramDatabase(folder / ".evolve" / "evolve.db"), random.Random(0)
    original = database.get(f"{database.run}.0")
    with closing(database.storage):
        for number in range(1, programs + 1):
            value, id = rng.uniform(8, 1000), f"{database.run}.{number}"
            targets = {name: text.replace("return 1", f"return {value}") for name, text in original.targets.items()}
            program = replace(original, id=id, parents=(original.id,), targets=targets, status="pending", metrics={})
            evaluation = Evaluation(metrics={"fitness": 7 - value})
            database.log.append(Answered(program=id, parent=original.id, model="scripted", usage=Usage(requests=1)))
            database.log.append(Proposed(program=program))
            database.log.append(Evaluated(program=id, context="search", seed=number, evaluation=evaluation))


def resume(stored, programs, flags):
    marks, rng = {}, random.Random(1)

    def reply(number, request):
        if number in (0, 100, 600):
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text())[1]
            marks[number] = time.monotonic(), sum(run.cpu_times()[:2]), int(peak) / 1000
        line = re.search(r"# The code to improve.*?(    return \S+)", prompt_of(request), re.DOTALL)
        return edit(line[1], f"    return {rng.uniform(8, 1000)}") if line else "- Aim lower."

    with serving() as model, tempfile.TemporaryDirectory() as folder:
        model.script(reply)
        shutil.copytree(stored, folder, dirs_exist_ok=True)
        flags = [*flags, "--resume", "--proposer", "model", "--api-base", model.url, "--model", "scripted"]
        began = time.monotonic()
        run = psutil.Popen([*COMMAND, str(programs + 700), *flags], cwd=folder, stdout=subprocess.PIPE)
        assert json.loads(run.communicate()[0])["counts"]["ok"] == programs + 700
    return marks[0][0] - began, (marks[600][1] - marks[100][1]) / 500 * 1000, marks[600][2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--strategies", nargs="+", default=list(CHOICES), choices=CHOICES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        for programs in options.programs:
            make_run(Path(home, str(programs)), programs)
        for name in options.strategies:
            for programs in options.programs:
                seconds, step, megabytes = resume(Path(home, str(programs)), programs, CHOICES[name])
                figures = f"resumed in {seconds:.1f} s, {step:.2f} ms a step, {megabytes:.0f} MB"
                print(f"{name}, {programs:,} programs: {figures}", flush=True)


if __name__ == "__main__":
    main()
