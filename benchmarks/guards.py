"""What the guards add to a run: the same seeded run, with the default scorer and with one that only runs the script.

The figure is the processor time of all the run's processes, which other work disturbs less than wall time.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from evolve.proposers import Proposal, Proposer
from evolve.scorers import Scorer

HERE = Path(__file__).parent
SLOW_TARGET = """\
from evolve import evolve, main_entrypoint


@evolve(goal="Estimate the mean of the squares")
def estimate(count):
    total = 0
    for step in range(20_000_000):
        total += step
    return 0.5 * count


@main_entrypoint(mount_dir=".")
def main():
    return -abs(estimate(30) - 285)
"""


class Unguarded(Scorer):
    runs_user_script = True

    async def score(self, request, run_job):
        sample = self.setup.project.targets if request.context == "sampling" else ()
        return await run_job(replace(request.job, sample=sample))


class Rising(Proposer):
    """Each candidate takes the lead, which is the most that the guards can cost."""

    async def propose(self, request):
        number = int(request.id.rpartition(".")[2])
        return Proposal(code=f"{request.parent.code.rpartition('return')[0]}return {number / 4 + 1} * count")


def measure(script, iterations, scorer, proposer):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(script)
        flags = ["--proposer", proposer, "--iterations", str(iterations), "--seed", "2", "--workers", "1", "--quiet"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [
            shutil.which("evolve", path=Path(sys.executable).parent),
            "run",
            "main.py",
            "--scorer",
            scorer,
            *flags,
        ]
        subprocess.run(
            command, cwd=folder, check=True, capture_output=True, env={**os.environ, "PYTHONPATH": str(HERE)}
        )
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    demo = (HERE.parent / "examples/bin_packing/main.py").read_text()
    cases = {"The demo": (demo, 2000, "builtin"), "A slow target": (SLOW_TARGET, 20, "guards:Rising")}
    for name, (script, iterations, proposer) in cases.items():
        guarded, bare = (measure(script, iterations, scorer, proposer) for scorer in ("script", "guards:Unguarded"))
        print(f"{name}, {iterations} candidates: {guarded:.1f} s against {bare:.1f} s")
        print(f"  The guards take {1 - bare / guarded:.1%} of the run")
