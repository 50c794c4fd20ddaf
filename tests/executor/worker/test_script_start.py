"""A job that goes on from a script's reused start scores as one that runs the script from its first line."""

import pytest

from evolve.program import Separation

REUSED = Separation(reuses_start=True)
IS_REUSED = "STARTED_IN != os.readlink('/proc/self')"


def write(sandbox, start, body):
    start = f"import os, random, time\nSTARTED_IN = os.readlink('/proc/self')\n{start}\n"
    sandbox.write("main.py", start + sandbox.entry(body))


def value(sandbox, **job):
    evaluation = sandbox.run(separation=REUSED, **job)
    assert evaluation.error is None, evaluation.error
    return evaluation.metrics[""]


def test_a_start_that_puts_a_generator_back_leaves_each_job_its_own_seed(sandbox):
    start = "STATE = random.getstate()\nrandom.seed(5)\nDATA = random.random()\nrandom.setstate(STATE)"
    write(sandbox, start, "return random.random()")
    assert value(sandbox, seed=1) == value(sandbox, seed=1, afresh=True) != value(sandbox, seed=2)


@pytest.mark.parametrize(
    "start",
    [
        "from timeit import default_timer as timer\nBEGAN = timer()",
        "import dataclasses\n@dataclasses.dataclass\nclass Budget:\n"
        "    began: float = dataclasses.field(default_factory=time.monotonic)\nBUDGET = Budget()",
    ],
)
def test_a_start_that_reads_a_clock_indirectly_is_run_each_time(sandbox, start):
    write(sandbox, start, f"return {IS_REUSED}")
    sandbox.start(libraries=("timeit",))
    assert not value(sandbox)


def test_a_job_gets_its_working_folder_though_an_earlier_one_removed_it(sandbox):
    sandbox.write("data/rows.txt", "7")
    body = (
        f"import shutil\nrows = open('rows.txt').read()\nshutil.rmtree(os.getcwd())\nreturn int(rows) + ({IS_REUSED})"
    )
    write(sandbox, "os.chdir('data')", body)
    assert value(sandbox) == value(sandbox) == 8


@pytest.mark.parametrize("anywhere", ["none"], indirect=True)
def test_the_attempt_to_reuse_a_start_ends_before_it_spawns_a_process(anywhere):
    runs = anywhere.outside / "runs.txt"
    start = "import multiprocessing.resource_tracker as tracker\ntracker.ensure_running()\n"
    write(anywhere, f"{start}with open({str(runs)!r}, 'a') as file:\n    file.write('x')", f"return {IS_REUSED}")
    anywhere.start(libraries=("multiprocessing",))
    assert not value(anywhere) and runs.read_text() == "x"
