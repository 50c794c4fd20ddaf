"""Each limit stops the candidate, says so, and leaves the worker fit for the next."""

import os

import pytest

from evolve.executor.worker.protocol import ResourceLimits


def test_time(anywhere):
    body = "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass"
    evaluation = anywhere.score(body, timeout=0.2)
    assert evaluation.status == "timeout" and "0.2 s (`timeout`)" in evaluation.error
    assert anywhere.value("return 1") == 1


def test_memory_is_summed_over_processes(anywhere):
    anywhere.start(memory_mb=150)
    evaluation = anywhere.score("os.fork(), os.fork()\nheld = b'x' * (50 << 20)\ntime.sleep(50)")
    assert "150 MB of memory (`memory_mb`)" in evaluation.error and evaluation.memory_mb > 150
    assert anywhere.value("return 1") == 1


def test_address_space_and_pages_shared_by_forks_are_not_memory_in_use(confined):
    confined.start(memory_mb=150)
    assert confined.value("""
        import mmap
        reserved, held = mmap.mmap(-1, 1 << 30), b"x" * (60 << 20)
        os.fork(), os.fork()
        time.sleep(0.3)
        return 1
    """)


def test_processes_output_and_disk(confined):
    confined.start(limits=ResourceLimits(processes=8, output_mb=1, disk_mb=2))
    excesses = {
        "[subprocess.Popen(['sleep', '50']) for _ in range(12)]": "more than 8 processes",
        "print('x' * (2 << 20))": "printed more than 1 MB",
        "[open(str(n), 'w').write('x' * (1 << 20)) for n in range(4)]": "wrote more than 2 MB",
        "import tempfile\nheld = [tempfile.TemporaryFile() for _ in range(4)]\n"
        "[file.write(bytes(1 << 20)) for file in held]": "wrote more than 2 MB",
        "open('one', 'w').write('x' * (3 << 20))": "limit on a file's size",
    }
    for body, message in excesses.items():
        assert message in confined.score(f"{body}\ntime.sleep(50)").error
    assert confined.value("return 1") == 1


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_worker_has_its_own_cores(sandbox):
    sandbox.start(workers=2, cpus=1)
    script = sandbox.entry("(core,) = os.sched_getaffinity(0)\nreturn {'core': core, **os.environ}")
    first, second = (each.result() for each in [sandbox.begin({"main.py": script}) for _ in range(2)])
    assert first.metrics["core"] != second.metrics["core"]
    assert first.notes["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize("gpus, seen", [(("3", "5"), {"3", "5"}), ((), {""})])
def test_each_worker_has_one_of_the_gpus(confined, gpus, seen):
    confined.start(workers=4 if gpus else 1, gpus=gpus)
    script = confined.entry("return {'gpu': os.environ['CUDA_VISIBLE_DEVICES']}")
    assert {each.result().notes["gpu"] for each in [confined.begin({"main.py": script}) for _ in range(4)]} == seen
