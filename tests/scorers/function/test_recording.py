"""What a recorded call gets when it is replayed."""

import copy
import importlib
import re
import sys

import pytest

from evolve.scorers.function.instrument import instrument
from evolve.scorers.function.sandboxed.calls import make_case, unpack_call
from evolve.scorers.function.sandboxed.messages import FunctionTarget, ScoringRequest
from evolve.scorers.function.sandboxed.packing import pack
from evolve.scorers.function.sandboxed.record import record_calls
from evolve.scorers.function.sandboxed.values import ValueSnapshotter
from evolve.source.document import Document

KINDS = """
class Kind(tuple):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, made := Kind((*self, name)))
        made.parent = self
        return made

class Missing:
    pass

class Tally:
    def __init__(self):
        self.count = 0

Root, missing, TALLY = Kind(), Missing(), Tally()
"""
STREAMS = """
import inspect

def first_two(items, read):
    return inspect.isgenerator(items), next(items), next(items), len(read)

read = []
numbers = (read.append(each) or each for each in range(9))
assert first_two(numbers, read) == (True, 0, 1, 2) and next(numbers) == 2
assert first_two(map(str, numbers), []) == (False, "3", "4", 0)
"""


def replay(*arguments, **options):
    return unpack_call(make_case(0, pack((arguments, {}), {}, ""), "recorded"), **options)[0]


@pytest.fixture
def kinds(tmp_path, monkeypatch):
    (tmp_path / f"{(name := f'kinds_{len(tmp_path.name)}_{id(tmp_path)}')}.py").write_text(KINDS)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(name)


def test_a_constant_keeps_its_identity_and_an_object_with_state_is_copied(kinds):
    word, missing, tally = replay(kinds.Root.Text.Word, kinds.missing, kinds.TALLY)
    assert word is kinds.Root.Text.Word and missing is kinds.missing and tally is not kinds.TALLY
    assert copy.deepcopy(replay([word], keep_paths=True))[0][0] is word


def test_a_constant_is_compared_without_the_members_that_it_makes_on_first_use(kinds):
    before = ValueSnapshotter().snapshot(kinds.Root.Text, "it")
    assert before != ValueSnapshotter().snapshot(kinds.Root.Text.Word, "it")
    assert before == ValueSnapshotter().snapshot(kinds.Root.Text, "it")
    assert before != ValueSnapshotter().snapshot(kinds.Kind(("Text",)), "it")


def test_a_match_is_found_again():
    matches = [*re.finditer(r"(\d)(x)?", "a1 2x"), re.fullmatch("a|ab", "ab")]
    assert [(each.regs, each.string) for each in replay(*matches)] == [(each.regs, each.string) for each in matches]


class Wrapper:
    def __reduce__(self):
        return Wrapper, (self.inner,)


def test_an_object_can_be_recorded_before_its_constructor_has_run():
    assert type(replay(Wrapper())[0]) is Wrapper


@pytest.fixture
def record(tmp_path, monkeypatch):
    def record(source, name):
        (tmp_path / "job.py").write_bytes(instrument(Document("job.py", source.encode()), {0: name}, "job"))
        target = FunctionTarget(path="job.py", name=name)
        return record_calls(ScoringRequest(step="record", targets=(target,), workload=f"{sys.executable} job.py")).cases

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return record


def test_a_generator_is_recorded_as_far_as_the_call_reads_it(record):
    assert {tuple(unpack_call(case)[0][0]) for case in record(STREAMS, "first_two")} == {(0, 1), ("3", "4")}


def test_a_recorded_call_stands_for_those_that_were_skipped(record):
    cases = record("def f(is_late):\n    pass\n\nfor at in range(4000):\n    f(at >= 1000)\n", "f")
    weights = {unpack_call(case)[0][0]: case.weight for case in cases}
    assert weights == pytest.approx({False: 1000, True: 3000}, rel=0.1)
