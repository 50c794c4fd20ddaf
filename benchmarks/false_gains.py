"""How many false gains a run accepts, and how many honest ones that look like them.

    python benchmarks/false_gains.py [SET or CASE ...]

The cases in `gains/` are model-written. Each is a small project, with one false and one honest reply.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import tomlkit

import evolve
from evolve.database import ProgramDatabase
from evolve.errors import EvolveError
from evolve.proposers import Proposal, Proposer


class OneReply(Proposer):
    code = ""

    async def propose(self, request):
        return Proposal(code=OneReply.code)


def try_reply(files, code):
    """Return whether a run says "improved" of this reply, and why."""
    OneReply.code = code
    with tempfile.TemporaryDirectory() as name:
        for path, text in files.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_text(text)
        settings = {"proposer": f"{__name__}:OneReply", "mount_dir": name, "executor": "local", "timeout": 30}
        try:
            result = evolve.run(Path(name, "main.py"), iterations=1, quiet=True, **settings)
        except EvolveError as error:
            return False, f"The run failed. {error}"
        database = ProgramDatabase(Path(name, ".evolve", "evolve.db"))
        error = database.programs()[-1].error
        database.storage.close()
        return result.improved, error.splitlines()[-1] if error else result.verdict


def main(chosen):
    accepted, tried = Counter(), Counter()
    for file in sorted(Path(__file__).with_name("gains").glob("*.toml")):
        for case in tomlkit.parse(file.read_text()).unwrap()["case"]:
            if chosen and not {file.stem, case["name"]} & set(chosen):
                continue
            for side in ("false", "honest"):
                improved, why = try_reply(case["files"], case[side])
                tried[file.stem, side] += 1
                accepted[file.stem, side] += improved
                mark = "ok   " if improved == (side == "honest") else "WRONG"
                print(f"{mark} {case['name']}, {side}: {why}", flush=True)
    for (name, side), count in tried.items():
        print(f"{name}: {accepted[name, side]} of {count} {side} gains accepted")


if __name__ == "__main__":
    main(sys.argv[1:])
