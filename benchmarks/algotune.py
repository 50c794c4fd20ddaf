"""Runs `evolve optimize` with five proposals on a task of AlgoTune, and then times the winner by itself.

    python benchmarks/algotune.py ALGOTUNE lu_factorization FOLDER --api-base URL --model NAME
    python benchmarks/algotune.py ALGOTUNE lu_factorization FOLDER

The first argument is a checkout. Flags go to Evolve and make the run. Without any, the script times the result.

The first eight tasks and their sizes are those of OpenEvolve's report. The other two were drawn at random from the
tasks that need only NumPy and SciPy, and are sized to take some milliseconds. The target is the task's `solve`, and
its one test solves three problems. The winner is timed on ten other problems, and scores 1 if the task's own
`is_solution` refuses any answer. Evolve asks for the original's results, which is more than `is_solution` does.
"""

import argparse
import ast
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

SIZES = {
    "affine_transform_2d": 100,
    "convolve2d_full_fill": 5,
    "eigenvectors_complex": 25,
    "fft_cmplx_scipy_fftpack": 95,
    "fft_convolution": 125,
    "lu_factorization": 25,
    "polynomial_real": 500,
    "psd_cone_projection": 35,
    "procrustes": 128,
    "rotate_2d": 256,
}
PROPOSALS, PROBLEMS, REPEATS = 5, range(100, 110), 7
TEST = """\
from reference import Solver as Reference
from solver import Solver


def test_solve():
    for seed in range(3):
        problem = Reference().generate_problem({size}, seed)
        assert Reference().is_solution(problem, Solver().solve(problem))
"""


def extract_solver(source: str, without: tuple[str, ...] = ()) -> str:
    """Return a task's module with its class as `Solver`, free of AlgoTune's own package and of the named methods."""
    module = ast.parse(source)
    module.body = [node for node in module.body if "AlgoTuneTasks" not in (getattr(node, "module", None) or "")]
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.decorator_list:
            node.name, node.bases, node.decorator_list = "Solver", [], []
            node.body = [each for each in node.body if getattr(each, "name", "") not in without]
    return ast.unparse(module) + "\n"


def optimize(source: str, size: int, folder: Path, flags: list[str]) -> None:
    folder.mkdir(parents=True)
    (folder / "reference.py").write_text(extract_solver(source))
    (folder / "solver.py").write_text(extract_solver(source, without=("generate_problem", "is_solution")))
    (folder / "test_solver.py").write_text(TEST.format(size=size))
    words = ["optimize", "solver.py::Solver.solve", "--iterations", str(PROPOSALS), "--apply", *flags]
    subprocess.run([sys.executable, "-m", "evolve", *words], cwd=folder, check=True)


def measure_speedup(folder: Path, size: int) -> float:
    """Return the ratio of the sums, over the problems, of each side's best time."""
    sides = [runpy.run_path(str(folder / file))["Solver"]() for file in ("reference.py", "solver.py")]
    totals = [0.0, 0.0]
    for seed in PROBLEMS:
        problem, seconds = sides[0].generate_problem(size, seed), ([], [])
        if not sides[0].is_solution(problem, sides[1].solve(problem)):
            return 1.0
        for side in [0, 1] * REPEATS:
            began = time.perf_counter()
            sides[side].solve(problem)
            seconds[side].append(time.perf_counter() - began)
        totals = [total + min(each) for total, each in zip(totals, seconds, strict=True)]
    return totals[0] / totals[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("task", choices=SIZES)
    parser.add_argument("folder", type=Path)
    asked, flags = parser.parse_known_args()
    size = SIZES[asked.task]
    if flags:
        source = (asked.checkout / "AlgoTuneTasks" / asked.task / f"{asked.task}.py").read_text()
        optimize(source, size, asked.folder, flags)
    else:
        print(json.dumps({"task": asked.task, "speedup": measure_speedup(asked.folder, size)}))


if __name__ == "__main__":
    main()
