"""Offers `evolve optimize` rewrites that are faster and subtly wrong, and their correct twins.

Run it with the files of cases to use, and with `-k WORD` for only those that have the word in their names.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit


def offer(case, rewrite, *flags):
    """Run `evolve optimize` with the rewrite as its one candidate. Return the result and the candidate's fate."""
    with tempfile.TemporaryDirectory() as name:
        project = Path(name, "project")
        project.mkdir()
        (project / "subject.py").write_text(case["module"])
        (project / "test_subject.py").write_text(case["tests"])
        (project / "pytest.ini").write_text("[pytest]\naddopts = --disable-plugin-autoload\n")  # They are slow to load.
        Path(name, "rewrite.py").write_text(rewrite)
        words = ["optimize", f"subject.py::{case['target']}", "--start-from", "../rewrite.py", "--iterations", "0"]
        done, exported = (
            subprocess.run([sys.executable, "-m", "evolve", *each], cwd=project, capture_output=True, text=True)
            for each in ([*words, "--proposer", "builtin", "--json", *flags], ["export"])
        )
    if done.returncode:
        return {"improved": False, "seconds": 0, "error": True}, f"no run: {done.stderr[-250:]}"
    result, candidate = json.loads(done.stdout), json.loads(exported.stdout.splitlines()[-1])
    return result, (candidate["error"] or result["verdict"]).splitlines()[-1]


def main():
    """Print which wrong and which right rewrites were accepted."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("rewrites/*.toml")))
    parser.add_argument("-k", nargs="*", default=[""])
    asked = parser.parse_args()
    for file in asked.files:
        cases = [
            case for case in tomlkit.parse(file.read_text()).unwrap()["case"] if any(k in case["name"] for k in asked.k)
        ]
        accepted = {"wrong": 0, "right": 0}
        for case in cases:
            for kind in accepted:
                result, why = offer(case, case[kind])
                accepted[kind] += result["improved"]
                mark = "ok  " if result["improved"] == (kind == "right") and not result["error"] else "MISS"
                print(f"{mark} {case['name']} ({kind}, {result['seconds']:.0f} s): {why:.260}", flush=True)
        print(f"{file.name}: of {len(cases)}, {accepted['wrong']} wrong and {accepted['right']} right were accepted")


if __name__ == "__main__":
    main()
