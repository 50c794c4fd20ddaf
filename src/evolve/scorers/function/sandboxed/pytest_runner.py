"""Runs the project's tests or its workload, and requires a candidate to pass the tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evolve.scorers.function.sandboxed.messages import TAP, RefusalError, ScoringRequest, Secrets, Suite

_NO_TESTS = 5
_OUTPUT_SHOWN = 1500


@dataclass(frozen=True)
class SuiteOutcome:
    passed: bool
    failed: bool
    seconds: float
    reached: bool
    why: str


_GONE = SuiteOutcome(passed=True, failed=False, seconds=0, reached=False, why="")


class SuiteRunner:
    """A folder on the import path of what is run, where the tap leaves what it finds."""

    def __init__(self, order: ScoringRequest) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.seconds = 0.0
        """Of the latest command."""
        self.ending = ""
        """The end of its output."""
        self._order, self._secrets = order, Secrets(order.secrets)
        for name in ("tap.py", "packing.py"):
            shutil.copyfile(Path(__file__).with_name(name), self.folder / f"_evolve_{name}")

    def workload(self) -> None:
        command = re.sub(r"\bPYTHONPATH=", rf"\g<0>${TAP}:", self._order.workload)  # Or it would drop the profiler.
        if code := self._run(["/bin/sh", "-c", command], self._order.cwd):
            raise RefusalError(f"The workload `{self._order.workload}` exited with {code}.\n{self.ending}")

    def tests(self, only: Sequence[str] = (), *, stop_early: bool = False) -> dict[str, SuiteOutcome]:
        """By id. A file that cannot be collected counts as one failed test."""
        (self.folder / "wishes.json").write_text(json.dumps({"only": only, "timeout": self._order.timeout}))
        (log := self.folder / "tests.jsonl").write_text("")
        files = list(dict.fromkeys(id.partition("::")[0] for id in only) or self._order.tests)
        if self._order.tests_may_go and only and not (files := list(filter(os.path.exists, files))):
            return dict.fromkeys(only, _GONE)
        flags = ["-q", "-p", TAP, "--rootdir=.", "--tb=short", "--color=no", "--continue-on-collection-errors"]
        flags += [f"--maxfail={int(stop_early)}", "-o", f"cache_dir={self.folder / 'cache'}"]
        code = self._run([sys.executable, "-m", "pytest", *flags, *(f"./{file}" for file in files)], ".")
        outcomes: dict[str, SuiteOutcome] = {}
        for id, outcome, seconds, reached, why in map(json.loads, log.read_text().splitlines()):
            known = outcomes.get(id := self._secrets.hidden(id))
            if not (known and known.failed):
                reached = reached or bool(known and known.reached)
                outcomes[id] = SuiteOutcome(
                    outcome == "passed", outcome == "failed", seconds, reached, self._secrets.hidden(why)
                )
        if not outcomes and code not in (0, _NO_TESTS):
            raise RefusalError(f"pytest could not run the tests.\n{self.ending}")
        return self._gone(only, outcomes) | outcomes

    def _gone(self, tests: Sequence[str], outcomes: Mapping[str, SuiteOutcome]) -> dict[str, SuiteOutcome]:
        """A test in a file that cannot be imported is still there."""
        if not self._order.tests_may_go or not (collected := self.folder / "collected").exists():
            return {}
        there = {*json.loads(collected.read_bytes()), *outcomes}
        return {id: _GONE for id in tests if there.isdisjoint((id, id.partition("::")[0]))}

    def _run(self, command: list[str], cwd: str) -> int:
        paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(self.folder))))
        began = time.perf_counter()
        with tempfile.TemporaryFile() as output:
            done = subprocess.run(
                command,
                cwd=cwd,
                env={**os.environ, "PYTHONPATH": paths, TAP: str(self.folder)},
                stdout=output,
                stderr=output,
            )
            output.seek(max(0, output.tell() - _OUTPUT_SHOWN))
            self.ending = output.read().decode(errors="replace").strip()
        self.seconds = time.perf_counter() - began
        return done.returncode


_FAILURES_SHOWN, _ONE_FAILURE = 3, 1200


def confirmed(order: ScoringRequest) -> Suite:
    """The suite, once the tests that reach a target have run on their own, as they will for each candidate."""
    suite, bench = order.baseline.suite, SuiteRunner(order)
    if not (tried := (*suite.reaching, *suite.mendable)):
        return suite
    outcomes = bench.tests(tried)
    passed = [id for id in tried if id in outcomes and outcomes[id].passed]
    return replace(
        suite,
        passing=tuple(dict.fromkeys([*suite.passing, *passed])),
        reaching=tuple(passed),
        failing=tuple(id for id in suite.failing if id not in passed),
        mendable=tuple(id for id in suite.mendable if id not in passed),
        reaching_seconds=bench.seconds,
    )


def require_reaching(order: ScoringRequest) -> None:
    if tests := order.baseline.suite.reaching:
        _require(SuiteRunner(order).tests(tests, stop_early=True), tests)


def require_all(order: ScoringRequest) -> None:
    """A test that never calls a target gets a second chance, since it most likely failed by itself."""
    suite, bench = order.baseline.suite, SuiteRunner(order)
    outcomes = bench.tests() if suite.passing else {}
    known = {*suite.passing, *suite.failing}
    new = {id: outcome for id, outcome in outcomes.items() if id not in known}
    for id in (id for id in suite.passing if id not in outcomes):  # A parameter's id may be random, or hold the time.
        namesakes = [outcome for other, outcome in new.items() if other.partition("[")[0] == id.partition("[")[0]]
        outcomes |= {id: min(namesakes, key=lambda outcome: outcome.passed)} if namesakes else {}
    if doubtful := [id for id in _broken(outcomes, suite.passing) if id not in suite.reaching]:
        outcomes |= bench.tests(doubtful)
    _require(outcomes, suite.passing)


def mending(order: ScoringRequest) -> dict[str, object]:
    """The share of the tests that reach a target and pass. None that passed before may fail."""
    suite = order.baseline.suite
    outcomes = SuiteRunner(order).tests(tests := (*suite.reaching, *suite.mendable))
    _require(outcomes, suite.reaching)
    failing = _broken(outcomes, suite.mendable)
    told = [f"{id}\n{_why(outcomes, id)}" for id in failing[:_FAILURES_SHOWN]]
    notes = {"failures": "\n\n".join(told)} if told else {}
    return {"passing": 1 - len(failing) / len(tests), "failing_tests": len(failing), **notes}


def _broken(outcomes: Mapping[str, SuiteOutcome], tests: Sequence[str]) -> list[str]:
    """Those that failed come before those that did not run."""
    return sorted(
        (id for id in tests if id not in outcomes or not outcomes[id].passed), key=lambda id: id not in outcomes
    )


def _require(outcomes: Mapping[str, SuiteOutcome], tests: Sequence[str]) -> None:
    for id in _broken(outcomes, tests)[:1]:
        raise RefusalError(f"{_why(outcomes, id)}\nIt fails the test {id}, which the original passes.")


def _why(outcomes: Mapping[str, SuiteOutcome], id: str) -> str:
    known = outcomes.get(id) or outcomes.get(id.partition("::")[0])
    return (known.why[-_ONE_FAILURE:] or "It was skipped.") if known else "It did not run to its end."
