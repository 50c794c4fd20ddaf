"""Runs `evolve optimize --workload --branch` on a real package, and then tests and times the branch by itself.

    python benchmarks/whole_programs.py markdown --api-base URL --model NAME
    python benchmarks/whole_programs.py some-package==1.0 --workload job.py --api-base URL --model NAME

The package comes from its source distribution. Flags that this script does not know go to `evolve optimize`. The five
packages and their workloads were chosen before any result.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from real_packages import download_source

WORKLOADS = Path(__file__).with_name("workloads")
PACKAGES = {
    "markdown": ("markdown==3.11.5", "markdown_site.py", []),
    "tabulate": ("tabulate==0.10.0", "tabulate_report.py", []),
    "textdistance": ("textdistance==4.6.3", "textdistance_match.py", []),
    "sqlparse": ("sqlparse==0.5.3", "sqlparse_format.py", []),
    "networkx": (  # Its whole suite takes minutes, so the search has only the tests of what the workload uses.
        "networkx==3.6.1",
        "networkx_social.py",
        [
            f"networkx/algorithms/{part}"
            for part in ("centrality", "shortest_paths", "tests/test_cluster.py", "tests/test_core.py")
        ],
    ),
}
BRANCH, PAIRS, WANTED = "faster", 7, 1.3


def git(folder, *words):
    """Run a Git command in the folder."""
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def run_python(folder, *words):
    """Run Python in a copy of the package, which comes before any installed one."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "src"), str(folder)]), "PYTHONHASHSEED": "0"}
    return subprocess.run([sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True)


def list_passing(folder):
    """Return the ids of the tests of the package's whole suite that pass."""
    report = run_python(folder, "-m", "pytest", "-q", "-rp", "--tb=no", "--color=no", "--continue-on-collection-errors")
    return set(re.findall(r"^PASSED (.*)", report.stdout, re.MULTILINE))


def time_in_turns(folders):
    """Return the workload's median seconds in each folder, and whether it prints the same in all."""
    printed = [run_python(folder, "workload.py") for folder in folders]  # This also compiles the package.
    seconds = {folder: [] for folder in folders}
    for turn in range(PAIRS):
        for folder in folders[:: 1 if turn % 2 else -1]:
            began = time.perf_counter()
            run_python(folder, "workload.py").check_returncode()
            seconds[folder].append(time.perf_counter() - began)
    return *map(statistics.median, seconds.values()), len({each.stdout for each in printed}) == 1


def judge_branch(project, workload):
    """Test and time fresh clones of the original and of the branch, without Evolve."""
    folders = [project.with_name(name) for name in ("before", "after")]
    for folder, branch in zip(folders, ("original", BRANCH), strict=True):
        git(project, "clone", "--quiet", "--branch", branch, ".", folder)
        shutil.copyfile(workload, folder / "workload.py")
    before, after, is_same = time_in_turns(folders)
    old, new = map(list_passing, folders)
    return {
        "before": before,
        "after": after,
        "speedup": before / after,
        "same_output": is_same,
        "passing": len(old),
        "broken": sorted(old - new),
        "reached": before / after >= WANTED and is_same and bool(old) and old <= new,
    }


def main():
    """Optimize one package, and print a line of JSON with Evolve's claim and this script's own figures."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("package", help=f"one of {', '.join(PACKAGES)}, or a requirement such as name==1.0")
    parser.add_argument("--workload", type=Path, help="a script that uses the package")
    parser.add_argument("--api-base", required=True)
    parser.add_argument("--iterations", default="12")
    parser.add_argument("--folder", type=Path, help="a new folder to work in, which is kept")
    asked, flags = parser.parse_known_args()
    requirement, script, tests = PACKAGES.get(asked.package, (asked.package, None, []))
    if not (script or asked.workload):
        parser.error("Give a --workload for this package.")
    workload = asked.workload.resolve() if asked.workload else WORKLOADS / script
    folder = (asked.folder or Path(tempfile.mkdtemp(prefix="whole-program-"))).resolve()
    project = download_source(requirement, folder)
    for words in (["init", "--initial-branch=original"], ["add", "--all", "--force"], ["commit", "-m", requirement]):
        git(project, *words)
    shutil.copyfile(workload, project / "workload.py")
    flags += ["--workload", "python workload.py", "--branch", BRANCH, "--json"]
    flags += ["--api-base", asked.api_base, "--iterations", asked.iterations]
    flags += [word for path in tests for word in ("--tests", path)]
    done = subprocess.run([sys.executable, "-m", "evolve", "optimize", *flags], cwd=project, stdout=subprocess.PIPE)
    if not done.stdout:
        sys.exit(done.returncode)
    result = json.loads(done.stdout.splitlines()[-1])
    claim = {key: result[key] for key in ("verdict", "workload", "hot_spots", "branch", "seconds", "usage")}
    measured = judge_branch(project, workload) if result["branch"] else {"reached": False}
    print(json.dumps({"package": requirement, "folder": str(project), "evolve": claim, **measured}))


if __name__ == "__main__":
    main()
