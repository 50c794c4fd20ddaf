"""Kills runs with SIGKILL at random moments, and resumes each until it finishes.

Runs alternate between SQLite and Redis. Each has 40 iterations, four requests in flight, a scripted model that takes up
to 0.3 s, and a noisy scorer. A kill comes at a moment drawn evenly from the time that a whole run takes, so kills fall
in start-up, in the search and in the verdict. Every reply returns a number of its own.

A reply is lost if it was sent at least 200 ms before the next kill and the finished run has no scored program with its
number. Were one asked for again, its program would have another number, so that counts as lost too. A process is left
if it descends from the killed one and still lives 5 s later.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from people import script
from redis_server import RedisServer
from scripted import answer, serving

from evolve.database import ProgramDatabase

ITERATIONS = 40
SCRIPT = script(
    "import random, time\n@evolve()\ndef answer():\n    return 0", "time.sleep(0.03) or answer() + random.random()"
)


class Trial:
    """One run that is killed and resumed until it finishes."""

    def __init__(self, model, database, rng):
        self.model, self.database, self.rng = model, database, rng
        self.sent, self.kills, self.left = {}, [], 0
        model.script(self._reply)

    def _reply(self, number, request):
        time.sleep(self.rng.uniform(0, 0.3))
        self.sent[number + 1] = time.time()
        return answer(number + 1)

    def run(self, folder, kills, longest):
        """Kill the run up to `kills` times, and return the seconds that its last start took."""
        Path(folder, "main.py").write_text(SCRIPT + "main()")
        command = [sys.executable, "main.py", "--evolve", "--json", "--quiet", "--executor", "local", "--resume"]
        command += ["--api-base", self.model.url, "--model", "scripted", "--database", self.database]
        command += ["--iterations", str(ITERATIONS), "--concurrency", "4", "--lesson-interval", "0"]
        while True:
            began = time.monotonic()
            process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            try:
                output, errors = process.communicate(
                    timeout=self.rng.uniform(0, longest) if len(self.kills) < kills else None
                )
            except subprocess.TimeoutExpired:
                self._kill(process)
            else:
                assert process.returncode == 0, errors.decode()
                self.result = json.loads(output)
                return time.monotonic() - began

    def _kill(self, process):
        """Kill the process, and count its descendants that survive."""
        family = []
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            self.kills.append(time.time())
            family = process.children(recursive=True)
            process.kill()
        process.wait()
        deadline = time.monotonic() + 5
        while (alive := sum(map(is_alive, family))) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.left += alive

    def lost(self):
        """Count the replies that were sent well before a kill and never scored."""
        database = ProgramDatabase(self.database, self.result["run"])
        with closing(database.storage):
            kept = {int(re.search(r"return (\d+)", each.code)[1]) for each in database if each.status == "ok"}
        assert len(kept) == ITERATIONS + 1 and self.result["improved"], self.result
        spared = {number for number, at in self.sent.items() if any(abs(kill - at) < 0.2 for kill in self.kills)}
        late = {number for number, at in self.sent.items() if any(0 < at - kill < 0.4 for kill in self.kills)}
        return len(self.sent.keys() - kept - spared - late)


def is_alive(process):
    """Return whether the process is running, and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main():
    """Run trials until there have been enough kills, and print the totals after each."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    wanted, rng = parser.parse_args().kills, random.Random(0)
    kills = runs = lost = left = replies = longest = 0
    with serving() as model, tempfile.TemporaryDirectory() as home, RedisServer(home) as redis:
        while kills < wanted:
            folder = Path(home, str(runs))
            folder.mkdir()
            location = redis.url if runs % 2 else str(Path(home, f"{runs}.db"))
            with closing(ProgramDatabase(location).storage) as storage:
                for run in storage.runs():
                    storage.delete_run(run)
            trial = Trial(model, location, rng)
            seconds = trial.run(folder, wanted - kills if runs else 0, longest)
            longest = longest or seconds
            runs, kills, replies = runs + 1, kills + len(trial.kills), replies + len(trial.sent)
            lost, left = lost + trial.lost(), left + trial.left
            print(f"{runs} runs finished, {kills} kills, {lost} of {replies} replies lost, {left} processes left")


if __name__ == "__main__":
    main()
