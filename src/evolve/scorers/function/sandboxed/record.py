"""Runs the tests or the workload, to record the targets' calls."""

import json
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from evolve.scorers.function.sandboxed.calls import decompress_case, make_case
from evolve.scorers.function.sandboxed.messages import (
    Baseline,
    Case,
    ScoringRequest,
    Secrets,
    Suite,
    extract_cause,
)
from evolve.scorers.function.sandboxed.pytest_runner import SuiteOutcome, SuiteRunner

_MAX_PACKED_BYTES = 5 << 20
_FAILURE_SHOWN = 600
_REACHING_SECONDS = 3
"""How many seconds of tests every candidate runs. A finalist runs all the tests."""


def record_calls(request: ScoringRequest) -> Baseline:
    """Run the tests and the workload, and return a baseline with the calls that were recorded.

    If there is a workload, only its calls are kept.
    """
    runner, baseline = SuiteRunner(request), request.baseline
    if request.has_tests:
        baseline = replace(baseline, suite=_summarize_tests(runner.run_tests(), runner.seconds, request))
    if request.workload:
        for file in (*runner.folder.glob("call-*"), *runner.folder.glob("variables-*")):
            file.unlink()
        runner.run_workload()
    modules, paths, here = dict(baseline.modules), dict.fromkeys(baseline.import_paths), os.getcwd() + os.sep
    for file in runner.folder.glob("module-*"):
        modules[request.targets[int(file.name.split("-")[1])].path], searched = json.loads(file.read_bytes())
        paths |= dict.fromkeys(os.path.relpath(path) for path in searched if (path + os.sep).startswith(here))
    lost = sorted(file.read_text(errors="replace")[:200] for file in runner.folder.glob("lost-*"))
    return replace(
        baseline,
        cases=tuple(_read_cases(runner, request, "call")),
        variables=tuple(_read_cases(runner, request, "variables")),
        workload_calls=sum(int(file.read_bytes()) for file in runner.folder.glob("counts/*")),
        time=time.time(),
        monotonic_time=time.monotonic(),
        modules=modules,
        import_paths=tuple(paths),
        why_no_cases=f"Calls could not be recorded: {lost[0]}." if lost else "",
    )


def _summarize_tests(outcomes: Mapping[str, SuiteOutcome], seconds: float, request: ScoringRequest) -> Suite:
    names = "|".join(re.escape(each.name.partition("#")[0]) for each in request.targets)
    wrong_arguments = re.compile(rf"TypeError: (?:{names})\(\) ")  # Such a call never reaches the recorder.
    reaching, total = [], 0.0
    for id, outcome in sorted(outcomes.items(), key=lambda pair: pair[1].seconds):
        if outcome.reached and outcome.passed and (total < _REACHING_SECONDS):
            reaching.append(id)
            total += outcome.seconds
    return Suite(
        passing=tuple(id for id, outcome in outcomes.items() if outcome.passed),
        seconds=seconds,
        reaching=tuple(reaching),
        failing=tuple(id for id, outcome in outcomes.items() if outcome.failed),
        first_failure=next((outcome.why[-_FAILURE_SHOWN:] for outcome in outcomes.values() if outcome.failed), ""),
        fixable=tuple(
            id for id, each in outcomes.items() if each.failed and (each.reached or wrong_arguments.search(each.why))
        ),
        unimportable={id: extract_cause(each.why) for id, each in outcomes.items() if each.failed and "::" not in id},
    )


def _read_cases(runner: SuiteRunner, request: ScoringRequest, kind: str) -> Iterator[Case]:
    """Yield the largest recorded call, and then as many as fit from the smallest up.

    A call that contains a secret is left out.
    """
    files = sorted(runner.folder.glob(f"{kind}-*"), key=lambda file: (file.stat().st_size, file.name))
    secrets, room = Secrets(request.secrets), _MAX_PACKED_BYTES
    weights, log = Counter[tuple[int, int]](), runner.folder / "weights"
    for line in log.read_bytes().splitlines() if log.exists() else ():
        number, checksum, weight = map(int, line.split())
        weights[number, checksum] += weight
    for file in files[-1:] + files[:-1]:
        case = make_case(int(file.name.split("-")[1]), packed := file.read_bytes(), "recorded")
        if len(packed) <= room and not (request.secrets and secrets.appear_in(decompress_case(case))):
            room -= len(packed)
            yield replace(case, weight=weights[case.target_index, zlib.crc32(packed)])
