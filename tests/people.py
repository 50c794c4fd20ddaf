"""A user's folder, and what the user does in it."""

import json
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import evolve
from evolve.config_sources import Layer
from evolve.database import ProgramDatabase
from evolve.errors import NoRunError
from evolve.runner.history import History
from evolve.runner.request import RunRequest, load

KEY = "sk-test-5d41402abc4b2a76"
COMMAND = str(Path(sys.executable).with_name("evolve"))

SCRIPT = """\
from evolve import evolve, main_entrypoint


@evolve(goal="Hit the mark")
def answer():
    return 1


def distance(value):
    return abs(value - 7)


@main_entrypoint
def main():
    return {"fitness": -distance(answer())}


if __name__ == "__main__":
    print(main())
"""


def script(body, score="0"):
    """`body` between the usual imports and an entry point that returns `score`."""
    return (
        f"from evolve import check, evolve, holdout, main_entrypoint\n\n\n{textwrap.dedent(body).strip()}\n\n\n"
        f"@main_entrypoint\ndef main():\n    return {score}\n"
    )


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class User:
    def __init__(self, folder):
        self.folder = folder
        self.write(SCRIPT)

    def write(self, content, path="main.py"):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)

    def read(self, path="main.py"):
        return (self.folder / path).read_bytes().decode()

    def load(self, path="main.py", **settings):
        """The settings and the project, as a run would have them."""
        request = RunRequest(
            script=self.folder / path, overrides=Layer("run()", self.folder, settings), cwd=self.folder
        )
        return load(request, self.folder.parent / "snapshot")

    def run(self, iterations=1, **settings):
        return evolve.run("main.py", iterations=iterations, quiet=True, **settings)

    def candidates(self):
        database = ProgramDatabase(self.folder / ".evolve" / "evolve.db")
        try:
            return database.programs()[1:]
        finally:
            database.storage.close()

    def start(self, *words):
        program = {"python": sys.executable, "evolve": COMMAND}.get(words[0], words[0])
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([program, *map(str, words[1:])], **pipes, encoding="utf-8")

    def types(self, *words, exits=0):
        with self.start(*words) as process:
            stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == exits, stdout + stderr
        return subprocess.CompletedProcess(words, exits, stdout, stderr)

    @contextmanager
    def running(self, *flags):
        """A run in another process, once its original is scored."""
        with self.start("evolve", "run", "main.py", "--json", "--quiet", *flags) as process:
            try:
                eventually(
                    lambda: process.poll() is not None or ((now := self.summary()) and now.result.baseline.metrics)
                )
                yield process
            finally:
                process.kill()

    def summary(self):
        with suppress(NoRunError), closing(History(folder=self.folder)) as history:
            return history.run().summary

    def exported(self, *words):
        return [json.loads(line) for line in self.types("evolve", "export", *words).stdout.splitlines()]
