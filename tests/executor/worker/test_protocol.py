"""The messages, and the client's answer to a worker that breaks the rules."""

import asyncio
import math
import subprocess
import sys

import pytest

from evolve.errors import SandboxError
from evolve.executor.pool import WorkerClient, WorkerConnection
from evolve.executor.worker import MAIN, protocol
from evolve.executor.worker.protocol import Ready, Start
from evolve.program import Evaluation, Job, Target
from evolve.serialization import from_plain


class Scripted(WorkerConnection):
    def __init__(self, chunks):
        self.chunks = iter(chunks)

    async def send(self, data):
        pass

    async def receive(self):
        return next(self.chunks, b"")

    async def close(self):
        return "its last words"


def test_a_job_survives_the_trip():
    job = Job(files={"é.py": b"\xff\n\0"}, seed=7, watch=(Target(path="é.py", name="f", kind="function"),))
    assert protocol.decode(protocol.encode(job)) == job


def test_a_stored_record_may_hold_what_a_sandbox_may_not_send():
    stored = from_plain(Evaluation, {"unknown": 1, "seconds": None, "stages": [1, None]})
    assert math.isnan(stored.seconds) and stored.stages[0] == 1 and math.isnan(stored.stages[1])
    for fields in ({"unknown": 1}, {"seconds": None}, {"stages": "12"}, {"findings": [[]]}, {"error": 1}, []):
        with pytest.raises((KeyError, TypeError)):
            from_plain(Evaluation, fields, strict=True)


def test_an_answer_may_come_in_any_chunks():
    answer = Evaluation(metrics={"a": math.inf, "b": True}, output="one\ntwo", target_ran=False)
    chunks = [bytes([byte]) for byte in protocol.encode(answer)]
    assert asyncio.run(WorkerClient(Scripted(chunks)).run(Job())) == answer


@pytest.mark.parametrize(
    "chunk, problem",
    [
        (b"", "ended unexpectedly"),
        (b"hello\n", "malformed"),
        (b"[" * 100_000 + b"\n", "malformed"),
        (b'{"type": "Evaluation", "fields": {"metrics": {"a": "1"}}}\n', "malformed"),
        (b'{"type": "Evaluation", "fields": {"unknown": 1}}\n', "malformed"),
        (protocol.encode(Ready()), "out of turn"),
        (bytes(protocol.MAX_ANSWER_BYTES + 1), "past the limit"),
    ],
    ids=["nothing", "text", "nested", "wrong-type", "unknown-field", "wrong-message", "endless"],
)
def test_a_bad_answer_is_the_sandboxs_fault(chunk, problem):
    client = WorkerClient(Scripted([chunk]))
    with pytest.raises(SandboxError, match=f"(?s){problem}.*its last words"):
        asyncio.run(client.run(Job()))
    assert client.closed


def test_the_worker_needs_only_the_standard_library_and_two_pipes(tmp_path):
    (tmp_path / "upload").mkdir()
    folders = {"folder": str(tmp_path / "worker"), "project": str(tmp_path / "upload")}
    script = b"from evolve import main_entrypoint\nprint('chatter')\nmain_entrypoint(lambda: 3)()"
    with subprocess.Popen([sys.executable, "-I", "-S", MAIN], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        answers = []
        for message in (Start(root="/elsewhere/project", script="main.py", **folders), Job(files={"main.py": script})):
            worker.stdin.write(protocol.encode(message))
            worker.stdin.flush()
            answers.append(protocol.decode(worker.stdout.readline()))
    assert answers[0] == Ready()
    assert (answers[1].metrics, answers[1].output) == ({"": 3}, "chatter\n")
