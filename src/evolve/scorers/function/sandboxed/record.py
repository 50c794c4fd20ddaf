"""Runs the tests or the workload, to record the targets' calls or to profile them."""

import json
import os
import pstats
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import decompress_case, is_project_file, make_case
from evolve.scorers.function.sandboxed.messages import (
    Baseline,
    Case,
    FunctionTarget,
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
_MAX_HOT = 3
_MIN_SHARE = 0.15
_PROFILER_STARTUP = """\
import atexit, cProfile, os
_profile = cProfile.Profile()
atexit.register(lambda: _profile.dump_stats(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.prof")))
_profile.enable()
"""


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
    for file in files[-1:] + files[:-1]:
        case = make_case(int(file.name.split("-")[1]), packed := file.read_bytes(), "recorded")
        if len(packed) <= room and not (request.secrets and secrets.appear_in(decompress_case(case))):
            room -= len(packed)
            yield case


def find_hot_functions(request: ScoringRequest) -> Baseline:
    """Profile the workload or the tests, and return a baseline whose `hot` lists the slowest targets.

    A function's time includes that of the libraries that it calls.
    """
    runner = SuiteRunner(request)
    (runner.folder / "sitecustomize.py").write_text(
        _PROFILER_STARTUP.replace("__file__", repr(str(runner.folder / "_")))
    )
    if request.workload:
        runner.run_workload()
    else:
        runner.run_tests()
    here, paths = os.getcwd() + os.sep, {target.path for target in request.targets}
    seconds: Counter[tuple[str, int]] = Counter()
    for file in runner.folder.glob("*.prof"):
        for (filename, line, _), (_, _, own, _, callers) in pstats.Stats(str(file)).stats.items():  # type: ignore[attr-defined]
            if (path := _to_project_path(filename, here, request.cwd)) is not None:
                seconds[path, line] += own
                continue
            for (caller, line, _), (_, _, _, with_callees) in callers.items():
                if (path := _to_project_path(caller, here, request.cwd)) is not None:
                    seconds[path, line] += with_callees
    shares: Counter[FunctionTarget] = Counter()
    sources = {path: Path(path).read_bytes() for path in paths & {path for path, _ in seconds}}
    for target in (target for target in request.targets if target.path in sources):
        lines = outline.lines_of(outline.find_functions(sources[target.path])[target.name])
        shares[target] = sum(each for (path, line), each in seconds.items() if path == target.path and line in lines)
    ranked = [pair for pair in shares.most_common() if pair[1]]
    # A function without parameters is most often the driver of the workload, and has no inputs to vary.
    ranked = [pair for pair in ranked if _takes_arguments(sources[pair[0].path], pair[0].name)] or ranked
    hot = [target for target, share in ranked[:_MAX_HOT] if share >= _MIN_SHARE * ranked[0][1]]
    return replace(request.baseline, hot=tuple(hot))


def _to_project_path(filename: str, here: str, cwd: str) -> str | None:
    """Return a profiled file's path within the project, or `None` if it is not the project's."""
    full = os.path.normpath(os.path.join(here, cwd, filename))
    return full[len(here) :] if is_project_file(full, here) and full.endswith(".py") else None


def _takes_arguments(source: bytes, name: str) -> bool:
    arguments = outline.find_functions(source)[name].args
    return any((arguments.posonlyargs, arguments.args, arguments.kwonlyargs, arguments.vararg, arguments.kwarg))
