import tempfile
import textwrap
from dataclasses import replace

import pytest

from evolve.scorers.function.sandboxed.compare import BehaviourCheck
from evolve.scorers.function.sandboxed.full_check import FullCheck
from evolve.scorers.function.sandboxed.in_place import pack_live_call
from evolve.scorers.function.sandboxed.inputs.generate import run_drafted_generator
from evolve.scorers.function.sandboxed.messages import (
    Baseline,
    CheckReport,
    FunctionTarget,
    ScoringRequest,
)
from evolve.scorers.function.sandboxed.processes import CodeProcess
from evolve.scorers.function.sandboxed.reliance import RelianceCheck


class Pair:
    """An original and a rewrite of `f`, with recorded calls that are written as expressions."""

    def __init__(self, folder, old, new, calls="", *, shared="", host_test=""):
        old, new = (textwrap.dedent(shared) + textwrap.dedent(each) for each in (old, new))
        (folder / "subject.py").write_text(new)
        self.sources = {"subject.py": new.encode()}
        request = ScoringRequest(
            step="full",
            targets=(FunctionTarget(path="subject.py", name="f"),),
            originals={"subject.py": old},
            generator=yielding(calls),
            baseline=Baseline(modules={"subject.py": "subject"}, import_paths=(".",), host_test=host_test),
        )
        run = CodeProcess(request, original=True).run_or_raise
        made = [run(pack_live_call, None, 60)] if host_test else run(run_drafted_generator, 0, 60)
        assert made or not calls
        self.cases = tuple(replace(each, origin="recorded") for each in made)
        self.start(replace(request, generator="", baseline=replace(request.baseline, cases=self.cases)))

    def start(self, request):
        self.request = request
        self.processes = CodeProcess(request, original=True), CodeProcess(request, original=False)
        self.check = BehaviourCheck(request, *self.processes)

    def compare(self):
        self.check.require_same_behaviour(self.cases, reveal_input=True)

    def probe(self):
        return RelianceCheck(self.request, *self.processes, self.check).require_same_behaviour(self.sources)

    def challenge(self, calls, report=None):
        self.start(replace(self.request, generator=yielding(calls), report=report or CheckReport()))
        return FullCheck(self.request, *self.processes, self.sources).finish()


def yielding(calls):
    return f"def inputs(rng):\n    return (('f', each) for each in [{calls}])"


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return lambda *parts, **options: Pair(tmp_path, *parts, **options)
