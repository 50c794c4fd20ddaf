"""The processes that hold the original and the candidate, both where they fork and, as on macOS, where they may not."""

import pickle
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from evolve.scorers.function.sandboxed import values
from evolve.scorers.function.sandboxed.messages import Baseline, Case, FunctionTarget, ScoringRequest
from evolve.scorers.function.sandboxed.processes import Lost
from evolve.scorers.function.sandboxed.tracing import Trace
from evolve.scorers.function.sandboxed.values import Node
from evolve.serialization import to_json

START = """
import json, os, sys
from evolve.scorers.function.sandboxed import calls, comparing, order, packing, sides
from evolve.scorers.function.sandboxed.observe import observe
from evolve.serialization import from_plain

sides.MAY_FORK = sys.argv[1] == "fork"
if not sides.MAY_FORK:
    del os.fork
given = from_plain(order.Order, json.load(open("order.json")))
original, candidate = sides.Side(given, original=True), sides.Side(given, original=False)
case = calls.frozen(0, packing.pack(((), {}), {}, ""), "recorded")

def compare():
    comparing.Comparison(given, original, candidate).require_alike([case], shows=True)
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
from evolve.scorers.function.sandboxed import observing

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
    """Runs the code in a process that has both sides, and gives its output."""

    def run(candidate, code):
        (tmp_path / "target.py").write_text(candidate)
        order = ScoringRequest(
            step="search",
            subjects=(FunctionTarget(path="target.py", name="f"),),
            originals={"target.py": "def f():\n    return 1\n"},
            baseline=Baseline(modules={"target.py": "target"}, import_paths=(".",)),
        )
        (tmp_path / "order.json").write_text(to_json(order))
        command = [sys.executable, "-B", "-c", START + textwrap.dedent(code), way]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    return run


def test_each_request_gets_a_fresh_copy_unless_it_stays(run, way):
    code = """
        def call():
            print(candidate.sure(observe, case, 60).ending)

        call()
        with candidate.staying():
            call()
            call()
        call()
        print(original.sure(observe, case, 60).ending)
    """
    forks = int(way == "fork")
    assert run(COUNTS, code).splitlines() == [*(f"returns ({calls}, {forks})" for calls in (1, 1, 2, 1)), "returns 1"]


@pytest.mark.parametrize(
    ("body", "limit", "why"),
    [("while True: pass", 0.2, "takes more than 0.2 s"), ("os._exit(3)", 60, "ends the process (3)")],
)
def test_a_call_that_hangs_or_exits_is_lost_each_time(run, body, limit, why):
    code = f"for _ in range(2): print(candidate.one(observe, case, {limit}).why)"
    assert run(f"import os\ndef f():\n    {body}\n", code).splitlines() == [why, why]


def test_code_that_cannot_be_imported_is_refused_with_its_error(run):
    output = run("import missing_module\n", "compare()")
    assert "The code cannot be imported." in output and "No module named 'missing_module'" in output


@pytest.mark.parametrize(
    "body",
    [
        "[each.send(('done', Trap())) for each in gc.get_objects() if type(each) is Connection and not each.closed]",
        "observing.plain = types.SimpleNamespace(dumps=lambda facts: pickle.dumps(Trap()))",
    ],
    ids=["as a message", "inside an observation"],
)
def test_a_pickle_that_the_candidate_sends_runs_nothing(run, tmp_path, body):
    """The collector's frozen objects, among them the connection, are listed only once they are thawed."""
    assert "mkdir is not plain data" in run(TRAP.format(f"gc.unfreeze()\n    {body}"), "compare()")
    assert not (tmp_path / "sprung").exists()


def test_plain_data_and_the_given_records_come_back_whole():
    case = Case(subject=0, frozen="", origin="recorded")
    value = [
        Node("set", [1j, b"x", None, 2**99]),
        Trace(lines={0: {("a", 1)}}, cut=[case], hits=Counter({("a", 1): 2})),
    ]
    node, trace = back = values.loads(values.dumps(value), Node, Trace, Case)
    assert back == value and (type(node), type(trace.hits)) == (Node, Counter)
    with pytest.raises(pickle.UnpicklingError, match="Case is not plain data"):
        values.loads(values.dumps(value), Node, Trace)


def test_a_pickle_cannot_change_a_class_that_it_may_build():
    sets_an_attribute = b"cevolve.scorers.function.sandboxed.processes\nLost\n(N}Vtimed_out\nI01\nstb."
    values.loads(sets_an_attribute, Lost)
    assert Lost.timed_out is False
