"""The `evolve` command in this process, which spares a test the start of another."""

import os
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from typer.testing import CliRunner

from evolve.cli.app import app
from evolve.runner.history import History
from evolve.runner.next_steps import build_next_steps


def types(*words, exits=0):
    done = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert done.exit_code == exits, done.output
    return done


class Shell:
    """Pastes the commands that a run's page shows. Those of `evolve` are carried out in this process."""

    def __init__(self, user, database=None):
        self.user, self.database = user, database

    def read(self, name=None):
        with closing(History(self.database, self.user.folder)) as history:
            run = history.run(name)
            return run.summary.result, build_next_steps(run)

    def go_on(self, title, name=None):
        self.paste({step.title: step.command for step in self.read(name)[1].go_on}[title])
        return self.read()[0]

    def paste(self, command):
        _, folder, _, program, *words = shlex.split(command)
        if program == "evolve":
            os.chdir(folder)
            types(*words)
        else:
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            subprocess.run(["bash", "-c", command], cwd="/", env=os.environ | {"PATH": path}, check=True)
