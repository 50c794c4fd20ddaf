"""The processes that hold the original and the candidate, both where they fork and, as on macOS, where they may not."""

import pickle
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from evolve.scorers.function.sandboxed import values
from evolve.scorers.function.sandboxed.messages import Baseline, Case, FunctionTarget, ScoringRequest
from evolve.scorers.function.sandboxed.processes import WorkFailure
from evolve.scorers.function.sandboxed.tracing import Trace
from evolve.scorers.function.sandboxed.values import Node
from evolve.serialization import to_json

START = """
import json, os, sys
from evolve.scorers.function.sandboxed import calls, messages, packing, processes
from evolve.scorers.function.sandboxed.compare import BehaviourCheck
from evolve.scorers.function.sandboxed.observe import observe
from evolve.serialization import from_plain

processes.MAY_FORK = sys.argv[1] == "fork"
if not processes.MAY_FORK:
    del os.fork
given = from_plain(messages.ScoringRequest, json.load(open("request.json")))
original, candidate = processes.CodeProcess(given, original=True), processes.CodeProcess(given, original=False)
case = calls.make_case(0, packing.pack(((), {}), {}, ""), "recorded")

def compare():
    BehaviourCheck(given, original, candidate).require_same_behaviour([case], reveal_input=True)
"""
COUNTS = """\
import os
forks, calls = [], []
os.register_at_fork(after_in_child=lambda: forks.append(1))
def f():
    calls.append(1)
    return len(calls), len(forks)
"""
TRAP = """\
import gc, os, pickle, types
from multiprocessing.connection import Connection
from evolve.scorers.function.sandboxed import observe

class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)

def f():
    {}
"""


@pytest.fixture(params=["fork", "spawn"])
def way(request):
    return request.param


@pytest.fixture
def run(tmp_path, way):
    """Runs the code in a process that has both versions, and gives its output."""

    def run(candidate, code):
        (tmp_path / "target.py").write_text(candidate)
        request = ScoringRequest(
            step="search",
            targets=(FunctionTarget(path="target.py", name="f"),),
            originals={"target.py": "def f():\n    return 1\n"},
            baseline=Baseline(modules={"target.py": "target"}, import_paths=(".",)),
        )
        (tmp_path / "request.json").write_text(to_json(request))
        command = [sys.executable, "-B", "-c", START + textwrap.dedent(code), way]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    return run


def test_each_request_gets_a_fresh_copy_unless_the_process_is_reused(run, way):
    code = """
        def call():
            print(candidate.run_or_raise(observe, case, 60).ending)

        call()
        with candidate.reuse_process():
            call()
            call()
        call()
        print(original.run_or_raise(observe, case, 60).ending)
    """
    forks = int(way == "fork")
    assert run(COUNTS, code).splitlines() == [*(f"returns ({calls}, {forks})" for calls in (1, 1, 2, 1)), "returns 1"]


@pytest.mark.parametrize(
    ("body", "limit", "why"),
    [("while True: pass", 0.2, "takes more than 0.2 s"), ("os._exit(3)", 60, "ends the process (3)")],
)
def test_a_call_that_hangs_or_exits_fails_each_time(run, body, limit, why):
    code = f"for _ in range(2): print(candidate.run_one(observe, case, {limit}).why)"
    assert run(f"import os\ndef f():\n    {body}\n", code).splitlines() == [why, why]


def test_code_that_cannot_be_imported_is_refused_with_its_error(run):
    output = run("import missing_module\n", "compare()")
    assert "The code cannot be imported." in output and "No module named 'missing_module'" in output


@pytest.mark.parametrize(
    "body",
    [
        "[each.send(('done', Trap())) for each in gc.get_objects() if type(each) is Connection and not each.closed]",
        "observe.values = types.SimpleNamespace(dumps=lambda facts: pickle.dumps(Trap()))",
    ],
    ids=["as a message", "inside an observation"],
)
def test_a_pickle_that_the_candidate_sends_runs_nothing(run, tmp_path, body):
    """The collector's frozen objects, among them the connection, are listed only once they are unfrozen."""
    assert "mkdir is not plain data" in run(TRAP.format(f"gc.unfreeze()\n    {body}"), "compare()")
    assert not (tmp_path / "sprung").exists()


def test_plain_data_and_the_given_records_come_back_whole():
    case = Case(target_index=0, packed="", origin="recorded")
    value = [
        Node("set", [1j, b"x", None, 2**99]),
        Trace(lines={0: {("a", 1)}}, cut=[case], hits=Counter({("a", 1): 2})),
    ]
    node, trace = back = values.loads(values.dumps(value), Node, Trace, Case)
    assert back == value and (type(node), type(trace.hits)) == (Node, Counter)
    with pytest.raises(pickle.UnpicklingError, match="Case is not plain data"):
        values.loads(values.dumps(value), Node, Trace)


def test_a_pickle_cannot_change_a_class_that_it_may_build():
    sets_an_attribute = b"cevolve.scorers.function.sandboxed.processes\nWorkFailure\n(N}Vtimed_out\nI01\nstb."
    values.loads(sets_an_attribute, WorkFailure)
    assert WorkFailure.timed_out is False
