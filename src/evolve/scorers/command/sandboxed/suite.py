"""Runs the project's Python tests in this process: with pytest, or with unittest if pytest is not installed."""

import importlib.util
import io
import os
import resource
import sys
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from evolve.scorers.command.sandboxed.messages import CommandRequest, SuiteResult

_FAILURE_LENGTH = 1200


def run_suite(request: CommandRequest, targets: Sequence[str]) -> SuiteResult:
    """Run the tests that a request asks for. `targets` are absolute paths."""
    sys.path.insert(0, os.getcwd())
    result = _run_pytest(request) if importlib.util.find_spec("pytest") else _run_unittest(request.tests)
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()}
    has_started_processes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0
    is_all_python = all(path.endswith(".py") for path in targets)
    return replace(result, loads_a_target=has_started_processes or not is_all_python or not loaded.isdisjoint(targets))


class _Recorder:
    """A pytest plugin that selects tests, and records their outcomes."""

    def __init__(self, only: Sequence[str]) -> None:
        self._only = frozenset(only)
        self.passed: list[str] = []
        self.failures: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._only:
            items[:] = [item for item in items if item.nodeid in self._only]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-_FAILURE_LENGTH:]

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.pytest_collectreport(report)
        if report.passed and report.when == "call":
            self.passed.append(report.nodeid)


def _run_pytest(request: CommandRequest) -> SuiteResult:
    import pytest

    recorder = _Recorder(request.tests)
    flags = ["-q", "--rootdir=.", "--tb=short", "--color=no", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        flags += ["-n", "0"]  # Its workers would not have the recorder.
    files = dict.fromkeys(f"./{id.partition('::')[0]}" for id in request.tests)
    pytest.main([*flags, f"--maxfail={int(request.stops_early)}", *files], plugins=[recorder])
    passed = tuple(id for id in recorder.passed if id not in recorder.failures)
    return SuiteResult(passed=passed, failures=recorder.failures)


def _run_unittest(only: Sequence[str]) -> SuiteResult:
    folders = [".", *(name for name in ("tests", "test") if os.path.isdir(name))]
    found = {test.id(): test for each in folders for test in _flatten(unittest.TestLoader().discover(each))}
    tests = {id: test for id, test in found.items() if not only or id in only}
    result = unittest.TextTestRunner(io.StringIO(), buffer=True).run(unittest.TestSuite(tests.values()))
    failures = {
        getattr(test, "test_case", test).id(): text[-_FAILURE_LENGTH:] for test, text in result.failures + result.errors
    }
    others = {*failures, *(test.id() for test, _ in result.skipped)}
    return SuiteResult(passed=tuple(id for id in tests if id not in others), failures=failures, has_pytest=False)


def _flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from _flatten(each) if isinstance(each, unittest.TestSuite) else [each]
