"""How many hot functions of real packages reach the model under `evolve optimize`, how soon, and with how many inputs.

    python benchmarks/hot_functions.py FOLDER [-k WORD ...]

The packages were chosen before any result, for test suites that take only seconds. Each comes from its source
distribution, and their tests need pytest-cov, freezegun, PyYAML and wcwidth. Evolve profiles each suite, and 60
functions are drawn from all the hot spots with a fixed seed. The folder keeps the packages and the draw. Each function
then gets a run with one proposal, in which a scripted model replies with no code. The wait is the time until that
request arrives, less the time of plain pytest on the suite.
"""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing
from itertools import dropwhile, takewhile
from pathlib import Path

from real_packages import download_source

from evolve.database import ProgramDatabase
from evolve.database.summary import BASELINE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scripted import serving

PACKAGES = (
    "cachetools==5.5.2",
    "humanize==4.12.1",
    "inflection==0.5.1",
    "isodate==0.7.2",
    "jmespath==1.0.1",
    "markdown==3.11.5",
    "mistune==3.1.3",
    "parse==1.20.2",
    "semver==3.0.4",
    "sqlparse==0.5.3",
    "tabulate==0.10.0",
    "toolz==1.2.0",
)
FUNCTIONS, ENOUGH_INPUTS = 60, 50
HOT_SPOT = re.compile(r" *\d+%  (\S+)")


def start_module(project, *words):
    """Start a module in the project, whose package comes before any installed one."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(project / "src"), str(project)])}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", *words], cwd=project, env=env, text=True, **pipes)


def list_hot_spots(requirement, folder):
    """Download a package, and return the hot spots that Evolve prints, each with the time of the suite."""
    project = download_source(requirement, folder / requirement)
    began = time.monotonic()
    start_module(project, "pytest", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors").communicate()
    seconds = time.monotonic() - began
    with start_module(project, "evolve", "optimize", "--iterations", "0", "--proposer", "builtin") as process:
        lines = takewhile(HOT_SPOT.match, dropwhile(lambda line: not HOT_SPOT.match(line), process.stderr))
        targets = [HOT_SPOT.match(line)[1] for line in lines]
        process.kill()
    print(f"{requirement}: {len(targets)} hot spots, and {seconds:.1f} s of tests", flush=True)
    return [{"project": str(project), "target": target, "suite": seconds} for target in targets]


def measure(function, model):
    """Return the seconds of the wait, or `None` if no request came, and the number of distinct inputs."""
    project, arrivals = Path(function["project"]), []
    shutil.rmtree(project / ".evolve", ignore_errors=True)
    model.script(lambda *_: (arrivals.append(time.monotonic()), "I have no idea.")[1])
    began = time.monotonic()
    flags = ["--api-base", model.url, "--model", "scripted", "--iterations", "1"]
    _, printed = start_module(project, "evolve", "optimize", function["target"], *flags).communicate()
    if not arrivals:
        print(f"MISS {project.name} {function['target']}: {printed[-400:]}", flush=True)
        return None, 0
    database = ProgramDatabase(project / ".evolve" / "evolve.db")
    with closing(database.storage):
        inputs = len({case["frozen"] for case in database.log.get(BASELINE)["cases"]})
    wait, mark = arrivals[0] - began - function["suite"], "ok  " if inputs >= ENOUGH_INPUTS else "FEW "
    print(f"{mark} {project.name} {function['target']}: {inputs} inputs, {wait:.1f} s", flush=True)
    return wait, inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("-k", nargs="*", default=[""], help="only the functions that have one of these words")
    asked = parser.parse_args()
    draw = asked.folder / "draw.json"
    if not draw.exists():
        hot_spots = [each for requirement in PACKAGES for each in list_hot_spots(requirement, asked.folder)]
        draw.write_text(json.dumps(random.Random(0).sample(hot_spots, FUNCTIONS)))
    functions = [each for each in json.loads(draw.read_text()) if any(word in each["target"] for word in asked.k)]
    with serving() as model:
        measured = [measure(each, model) for each in functions]
    waits = [wait for wait, _ in measured if wait is not None]
    enough = sum(inputs >= ENOUGH_INPUTS for _, inputs in measured)
    print(f"Of {len(functions)}, {len(waits)} reached the model, and {enough} had at least {ENOUGH_INPUTS} inputs.")
    if waits:
        print(f"The median wait was {statistics.median(waits):.1f} s.")


if __name__ == "__main__":
    main()
