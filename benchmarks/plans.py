"""What plans cost. Name any of: overhead, kills, branches. All use the built-in proposer.

overhead: three stages of 40 candidates that take 0.25 s each, against the same three runs chained by `start_from`.
kills: SIGKILL up to eight times a plan, at moments drawn evenly from the first 80% of its undisturbed time,
through every pattern in turn, until there are 100. A stage ran again if it has a candidate after a complete end.
branches: 100 stages side by side. Memory is the peak PSS of all the processes.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import evolve
from evolve import Evolution
from evolve.database import ProgramDatabase
from evolve.events import Proposed, RunEnded
from evolve.runner.control import post
from evolve.runner.history import History

SELF = Path(__file__).resolve()
SCRIPT = """
import math, time
from evolve import evolve, main_entrypoint

@evolve(goal="Fit")
def wave(x):
    return 0.5 * x

@evolve(goal="Fit")
def bump(x):
    return 0.2 * x + 0.1

def error(function, truth):
    return math.sqrt(sum((function(n / 10) - truth(n / 10)) ** 2 for n in range(1, 41)) / 40)

@main_entrypoint(direction="minimize", primary_metric="error")
def main():
    time.sleep({sleep})
    one, two = error(wave, lambda x: math.sin(2 * x) + x / 3), error(bump, lambda x: x * x * math.exp(-x))
    return {{"error": one + two, "wave": one, "bump": two}}
"""
AIMS = {"error": "minimize", "wave": "minimize", "bump": "minimize"}
PATTERNS = {
    "explore, optimize": lambda plan, n: plan.explore_phase(n // 3).optimize_phase(n - n // 3),
    "explore, optimize by halving": lambda plan, n: plan.explore_phase(n // 3).optimize_phase(n - n // 3, "hyperband"),
    "exploration_to_optimization": lambda plan, n: plan.exploration_to_optimization(budget=n),
    "hyperband_search": lambda plan, n: plan.hyperband_search(max(1, n // 69), 9 * max(1, n // 69)),
    "pareto_optimization, adaptive": lambda plan, n: plan.pareto_optimization(AIMS, "adaptive", budget=n),
    "co_evolve": lambda plan, n: plan.co_evolve(["wave", "bump"], n // 12, budget=n),
    "iterate_cycle": lambda plan, n: plan.add_stage("step", n // 6).iterate_cycle(["wave", "bump"], 3),
    "branches": lambda plan, n: plan.add_stage("a", n // 3).add_stage("b", n // 3, after=[]).add_stage("c", n // 3),
    "with_human_guidance": lambda plan, n: plan.add_stage("a", n).with_human_guidance(n // 2),
}


def begin_plan(**settings):
    """Begin a quiet plan for main.py with the built-in proposer."""
    return Evolution().define_problem("main.py", proposer="builtin", quiet=True, **settings)


def start(*words):
    """Run `child` in another process."""
    return psutil.Popen([sys.executable, SELF, "child", *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def child(what, name=""):
    """Run one plan, or a chain of plain runs, and print its status and its number of candidates."""
    if what == "pattern":
        result = PATTERNS[name](begin_plan(), 72).run_with_checkpoints()
    elif what == "chain":
        result = None
        for _ in range(3):
            earlier = [result.run] if result else []
            result = evolve.run("main.py", iterations=40, workers=1, proposer="builtin", quiet=True, start_from=earlier)
    else:
        plan = begin_plan(workers=1) if what == "stages" else begin_plan()
        for number in range(3 if what == "stages" else 100):
            plan = plan.add_stage(str(number), 40) if what == "stages" else plan.add_stage(str(number), 10, after=[])
        result = plan.run_with_checkpoints()
    print(json.dumps([result.status, result.counts.proposed]))


def enter_new_project(sleep):
    """Move to a new project whose script takes `sleep` seconds."""
    os.chdir(tempfile.mkdtemp(dir=HOME))
    Path("main.py").write_text(SCRIPT.format(sleep=sleep))


def overhead():
    """Time a plan of three stages against three chained runs."""
    took = {}
    for what in ("chain", "stages"):
        enter_new_project(0.25)
        began = time.monotonic()
        assert b"completed" in start(what).communicate()[0]
        took[what] = time.monotonic() - began
    print(
        f"plain runs {took['chain']:.1f} s; the plan {took['stages']:.1f} s ({took['stages'] / took['chain'] - 1:+.1%})"
    )


def finish(process, seconds):
    """Wait for the process, and approve any review. Return whether it ended within `seconds`."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
        with suppress(Exception):
            run = History().run()
            if run.summary.result.awaits_review and run.summary.paused:
                post(run.log, "continue")
            run.log.storage.close()
    return process.poll() is not None


def kills():
    """Kill and resume plans of every pattern, and count the candidates of stages that ran again."""
    rng, count, plans, again, longest = random.Random(0), 0, 0, 0, {}
    while count < 100:
        for name in PATTERNS:
            enter_new_project(0.02)
            limit = min(100, count + 8)
            while True:
                began, process = time.monotonic(), start("pattern", name)
                if finish(process, rng.uniform(0, 0.8 * longest[name]) if name in longest and count < limit else 600):
                    break
                process.kill()
                process.communicate()
                count += 1
            output, errors = process.communicate()
            assert b"completed" in output, errors.decode()
            longest.setdefault(name, time.monotonic() - began)
            storage, plans = ProgramDatabase(".evolve/evolve.db").storage, plans + 1
            for run in (run for run in storage.runs() if run.startswith("s")):
                has_ended = False
                for _, event in ProgramDatabase(storage, run).log.read():
                    again += has_ended and isinstance(event, Proposed)
                    has_ended |= isinstance(event, RunEnded) and event.result.status == "completed"
            storage.close()
    print(f"{count} kills in {plans} plans; all finished; {again} candidates came after their stage's end")


def branches():
    """Measure the time and the memory of 100 stages that run side by side."""
    enter_new_project(0)
    began, process, peak = time.monotonic(), start("branches"), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))
        time.sleep(0.2)
    ending = process.communicate()[0].decode().strip()
    print(f"100 branches: {ending} in {time.monotonic() - began:.0f} s and {peak >> 20} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        child(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as HOME:
            for measure in sys.argv[1:] or ["overhead", "kills", "branches"]:
                globals()[measure]()
