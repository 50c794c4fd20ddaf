"""The small project that the suites work on."""

from pathlib import Path

from evolve.config_sources import Layer
from evolve.runner.request import RunRequest, load
from evolve.source.project import Project

SCRIPT = """\
import sys

from evolve import check, holdout, main_entrypoint
from parts.rule import answer


@check
def is_not_negative():
    return not answer() < 0


@holdout
def unseen():
    with open("unseen.txt") as data:
        return {"fitness": answer() + int(data.read())}


@main_entrypoint
def main():
    yield answer()
    with open("data.txt") as data:
        yield {"fitness": answer(), "data": int(data.read()), "arguments": " ".join(sys.argv[1:])}


if __name__ == "__main__":
    main()
"""
RULE_PATH = "parts/rule.py"


def render_rule(*body: str) -> bytes:
    """Return the file with the target, given the lines of the target's body."""
    head = 'import os, random, time\n\nfrom evolve import evolve\n\n\n@evolve(goal="Return more")\ndef answer():\n'
    return (head + "".join(f"    {line}\n" for line in body)).encode()


def sample_project(folder: Path) -> Project:
    """Write the sample project in `folder`, and load it."""
    root = folder.resolve() / "sample"
    files = {"main.py": SCRIPT.encode(), RULE_PATH: render_rule("return 1"), "data.txt": b"5", ".env": b"HIDDEN=1\n"}
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    overrides = Layer("the contract suite", root, {"mount_dir": "."})
    request = RunRequest(script=root / "main.py", overrides=overrides, cwd=root, arguments=("--size", "2"))
    return load(request, folder / "snapshot")[1]
