"""What a run costs when its candidates are real solvers: its wall time over the sum of their first runs.

    python benchmarks/solver_replies.py FOLDER

The folder holds replies for the circle example, as files named `*.reply`. A scripted server gives them at once, in the
order of their names, to `python main.py --evolve` with default settings. The wall time is that of the whole command.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from scripted import serving

from evolve.database import ProgramDatabase


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    replies = [path.read_text() for path in sorted(parser.parse_args().folder.glob("*.reply"))]
    with serving() as model, tempfile.TemporaryDirectory() as folder:
        model.script(*replies)
        shutil.copy(Path(__file__).parents[1] / "examples" / "circle_packing" / "main.py", folder)
        command = [sys.executable, "main.py", "--evolve", "--json", "--iterations", str(len(replies))]
        command += ["--api-base", model.url, "--model", "scripted", "--executor", "local"]
        began = time.perf_counter()
        result = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
        wall = time.perf_counter() - began
        database = ProgramDatabase(Path(folder, ".evolve", "evolve.db"))
        runs = [each for program in database if program.parents for each in database.evaluations(program.id)]
    seconds = Counter()
    for each in runs:
        seconds[each.context] += each.evaluation.seconds
    print(result["verdict"])
    print("Seconds of the candidates' runs:", ", ".join(f"{name} {total:.0f}" for name, total in seconds.items()))
    print(f"{wall:.0f} s over {seconds['search']:.0f} s of first runs: {wall / seconds['search']:.2f}")


if __name__ == "__main__":
    main()
