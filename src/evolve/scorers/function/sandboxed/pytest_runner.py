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

from evolve.scorers.function.sandboxed.messages import (
    FAILED_TEST,
    RECORDER,
    RefusalError,
    ScoringRequest,
    Secrets,
    Suite,
)

_NO_TESTS_EXIT_CODE = 5
_OUTPUT_SHOWN = 1500
_FAILURES_SHOWN = 3
_FAILURE_LENGTH = 1200


@dataclass(frozen=True)
class SuiteOutcome:
    """The result of one test. `reached` says whether it called a target, and `why` is the report of a failure."""

    passed: bool
    failed: bool
    seconds: float
    reached: bool
    why: str


_REMOVED = SuiteOutcome(passed=True, failed=False, seconds=0, reached=False, why="")


class SuiteRunner:
    """Runs the tests or the workload with the call recorder, which leaves its files in `folder`."""

    def __init__(self, request: ScoringRequest) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="suite-"))
        self.seconds = 0.0
        """How long the latest command took."""
        self.output_tail = ""
        """The end of its output."""
        self._request, self._secrets = request, Secrets(request.secrets)
        for name in ("tap.py", "packing.py", "constants.py"):
            shutil.copyfile(Path(__file__).with_name(name), self.folder / f"_evolve_{name}")

    def run_workload(self) -> None:
        """Run the workload. Raises `RefusalError` if it fails."""
        (self.folder / "counts").mkdir(exist_ok=True)
        # A workload that sets its own `PYTHONPATH` must still find the profiler.
        command = re.sub(r"\bPYTHONPATH=", rf"\g<0>${RECORDER}:", self._request.workload)
        if code := self._run(["/bin/sh", "-c", command], self._request.cwd):
            raise RefusalError(f"The workload `{self._request.workload}` exited with {code}.\n{self.output_tail}")

    def run_tests(self, only: Sequence[str] = (), *, stop_early: bool = False) -> dict[str, SuiteOutcome]:
        """Run the tests in `only`, or else all tests, and return the outcomes by id.

        A file that cannot be collected counts as one failed test.
        """
        (self.folder / "options.json").write_text(json.dumps({"only": only, "timeout": self._request.timeout}))
        (log := self.folder / "tests.jsonl").write_text("")
        files = list(dict.fromkeys(id.partition("::")[0] for id in only) or self._request.tests)
        if self._request.tests_may_go and only and not (files := list(filter(os.path.exists, files))):
            return dict.fromkeys(only, _REMOVED)
        flags = ["-q", "-p", RECORDER, "--rootdir=.", "--tb=short", "--color=no", "--continue-on-collection-errors"]
        flags += [f"--maxfail={int(stop_early)}", "-o", f"cache_dir={self.folder / 'cache'}"]
        code = self._run([sys.executable, "-m", "pytest", *flags, *(f"./{file}" for file in files)], ".")
        outcomes: dict[str, SuiteOutcome] = {}
        for id, outcome, seconds, reached, why in map(json.loads, log.read_text().splitlines()):
            known = outcomes.get(id := self._secrets.redact(id))
            if not (known and known.failed):
                reached = reached or bool(known and known.reached)
                outcomes[id] = SuiteOutcome(
                    outcome == "passed", outcome == "failed", seconds, reached, self._secrets.redact(why)
                )
        if not outcomes and code not in (0, _NO_TESTS_EXIT_CODE):
            raise RefusalError(f"pytest could not run the tests.\n{self.output_tail}")
        return self._find_removed_tests(only, outcomes) | outcomes

    def _find_removed_tests(
        self, tests: Sequence[str], outcomes: Mapping[str, SuiteOutcome]
    ) -> dict[str, SuiteOutcome]:
        """Return a passing outcome for each test that the user has removed, where that is allowed.

        A test in a file that cannot be imported does not count as removed.
        """
        if not self._request.tests_may_go or not (collected := self.folder / "collected").exists():
            return {}
        existing = {*json.loads(collected.read_bytes()), *outcomes}
        return {id: _REMOVED for id in tests if existing.isdisjoint((id, id.partition("::")[0]))}

    def _run(self, command: list[str], cwd: str) -> int:
        """Run a command with the recorder on its import path, and return its exit code."""
        paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(self.folder))))
        began = time.perf_counter()
        with tempfile.TemporaryFile() as output:
            done = subprocess.run(
                command,
                cwd=cwd,
                env={**os.environ, "PYTHONPATH": paths, RECORDER: str(self.folder)},
                stdout=output,
                stderr=output,
            )
            output.seek(max(0, output.tell() - _OUTPUT_SHOWN))
            self.output_tail = output.read().decode(errors="replace").strip()
        self.seconds = time.perf_counter() - began
        return done.returncode


def confirm_suite(request: ScoringRequest) -> Suite:
    """Run the tests that call a target on their own, as for each candidate, and return the updated suite."""
    suite, runner = request.baseline.suite, SuiteRunner(request)
    if not (tried := (*suite.reaching, *suite.fixable)):
        return suite
    outcomes = runner.run_tests(tried)
    passed = [id for id in tried if id in outcomes and outcomes[id].passed]
    return replace(
        suite,
        passing=tuple(dict.fromkeys([*suite.passing, *passed])),
        reaching=tuple(passed),
        failing=tuple(id for id in suite.failing if id not in passed),
        fixable=tuple(id for id in suite.fixable if id not in passed),
        reaching_seconds=runner.seconds,
    )


def require_reaching_tests_pass(request: ScoringRequest) -> None:
    """Raise `RefusalError` unless the candidate passes the quick tests that call a target."""
    if tests := request.baseline.suite.reaching:
        _require_passing(SuiteRunner(request).run_tests(tests, stop_early=True), tests)


def require_all_tests_pass(request: ScoringRequest) -> None:
    """Raise `RefusalError` unless the candidate passes every test that the original passes.

    A failed test outside `suite.reaching` is run once more, since the candidate is probably not the cause.
    """
    suite, runner = request.baseline.suite, SuiteRunner(request)
    outcomes = runner.run_tests() if suite.passing else {}
    known = {*suite.passing, *suite.failing}
    new = {id: outcome for id, outcome in outcomes.items() if id not in known}
    for id in (id for id in suite.passing if id not in outcomes):  # A parameter's id may be random, or hold the time.
        variants = [outcome for other, outcome in new.items() if other.partition("[")[0] == id.partition("[")[0]]
        if variants:
            outcomes[id] = min(variants, key=lambda outcome: outcome.passed)
    if to_retry := [id for id in _find_not_passing(outcomes, suite.passing) if id not in suite.reaching]:
        outcomes |= runner.run_tests(to_retry)
    _require_passing(outcomes, suite.passing)


def score_tests(request: ScoringRequest) -> dict[str, object]:
    """Return the share of the tests that call a target and pass, with reports on the failures.

    Raises `RefusalError` if a test that passed before now fails.
    """
    suite = request.baseline.suite
    outcomes = SuiteRunner(request).run_tests(tests := (*suite.reaching, *suite.fixable))
    _require_passing(outcomes, suite.reaching)
    failing = _find_not_passing(outcomes, suite.fixable)
    reports = [f"{id}\n{_explain_failure(outcomes, id)}" for id in failing[:_FAILURES_SHOWN]]
    notes = {"failures": "\n\n".join(reports)} if reports else {}
    return {"passing": 1 - len(failing) / len(tests), "failing_tests": len(failing), **notes}


def _find_not_passing(outcomes: Mapping[str, SuiteOutcome], tests: Sequence[str]) -> list[str]:
    """List the tests that did not pass, with those that ran before those that did not."""
    return sorted(
        (id for id in tests if id not in outcomes or not outcomes[id].passed), key=lambda id: id not in outcomes
    )


def _require_passing(outcomes: Mapping[str, SuiteOutcome], tests: Sequence[str]) -> None:
    if broken := _find_not_passing(outcomes, tests):
        raise RefusalError(
            f"{_explain_failure(outcomes, broken[0])}\n{FAILED_TEST} {broken[0]}, which the original passes."
        )


def _explain_failure(outcomes: Mapping[str, SuiteOutcome], id: str) -> str:
    known = outcomes.get(id) or outcomes.get(id.partition("::")[0])
    return (known.why[-_FAILURE_LENGTH:] or "It was skipped.") if known else "It did not run to its end."
