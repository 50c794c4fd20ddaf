"""Runs the tests or the workload, to record the targets' calls or to profile them."""

import json
import os
import pstats
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import frozen, is_own, pickled
from evolve.scorers.function.sandboxed.messages import (
    Baseline,
    Case,
    FunctionTarget,
    ScoringRequest,
    Secrets,
    Suite,
    cause_in,
)
from evolve.scorers.function.sandboxed.pytest_runner import SuiteOutcome, SuiteRunner

_MOST_PACKED_BYTES = 5 << 20
_FAILURE_SHOWN = 600
_REACHING_SECONDS = 3
"""Of tests for every candidate. A finalist faces them all."""


def record(order: ScoringRequest) -> Baseline:
    bench, baseline = SuiteRunner(order), order.baseline
    if order.has_tests:
        baseline = replace(baseline, suite=_suite(bench.tests(), bench.seconds, order))
    if order.workload:
        for file in (*bench.folder.glob("call-*"), *bench.folder.glob("variables-*")):
            file.unlink()
        bench.workload()
    modules, paths, here = dict(baseline.modules), dict.fromkeys(baseline.import_paths), os.getcwd() + os.sep
    for file in bench.folder.glob("module-*"):
        modules[order.subjects[int(file.name.split("-")[1])].path], searched = json.loads(file.read_bytes())
        paths |= dict.fromkeys(os.path.relpath(path) for path in searched if (path + os.sep).startswith(here))
    lost = sorted(file.read_text(errors="replace")[:200] for file in bench.folder.glob("lost-*"))
    return replace(
        baseline,
        cases=tuple(_cases(bench, order, "call")),
        variables=tuple(_cases(bench, order, "variables")),
        modules=modules,
        import_paths=tuple(paths),
        lack=f"Calls could not be recorded: {lost[0]}." if lost else "",
    )


def _suite(outcomes: Mapping[str, SuiteOutcome], seconds: float, order: ScoringRequest) -> Suite:
    names = "|".join(re.escape(each.name.partition("#")[0]) for each in order.subjects)
    misfit = re.compile(rf"TypeError: (?:{names})\(\) ")  # Such a call never gets as far as the tap.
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
        mendable=tuple(
            id for id, each in outcomes.items() if each.failed and (each.reached or misfit.search(each.why))
        ),
        unimportable={id: cause_in(each.why) for id, each in outcomes.items() if each.failed and "::" not in id},
    )


def _cases(bench: SuiteRunner, order: ScoringRequest, kind: str) -> Iterator[Case]:
    """The largest, and then from the smallest up, as many as fit."""
    files = sorted(bench.folder.glob(f"{kind}-*"), key=lambda file: (file.stat().st_size, file.name))
    secrets, room = Secrets(order.secrets), _MOST_PACKED_BYTES
    for file in files[-1:] + files[:-1]:
        case = frozen(int(file.name.split("-")[1]), packed := file.read_bytes(), "recorded")
        if len(packed) <= room and not (order.secrets and secrets.are_in(pickled(case))):
            room -= len(packed)
            yield case


_MOST_HOT, _LEAST_SHARE = 3, 0.15
_STARTUP = """\
import atexit, cProfile, os
_profile = cProfile.Profile()
atexit.register(lambda: _profile.dump_stats(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.prof")))
_profile.enable()
"""


def hottest(order: ScoringRequest) -> Baseline:
    """Of `order.subjects`, by their own time and that of the libraries that they call."""
    bench = SuiteRunner(order)
    (bench.folder / "sitecustomize.py").write_text(_STARTUP.replace("__file__", repr(str(bench.folder / "_"))))
    if order.workload:
        bench.workload()
    else:
        bench.tests()
    here, paths = os.getcwd() + os.sep, {subject.path for subject in order.subjects}
    seconds: Counter[tuple[str, int]] = Counter()
    for file in bench.folder.glob("*.prof"):
        for (filename, line, _), (_, _, own, _, callers) in pstats.Stats(str(file)).stats.items():  # type: ignore[attr-defined]
            if (path := _relative(filename, here, order.cwd)) is not None:
                seconds[path, line] += own
                continue
            for (caller, line, _), (_, _, _, with_callees) in callers.items():
                if (path := _relative(caller, here, order.cwd)) is not None:
                    seconds[path, line] += with_callees
    shares: Counter[FunctionTarget] = Counter()
    sources = {path: _read(path) for path in paths & {path for path, _ in seconds}}
    for subject in (subject for subject in order.subjects if subject.path in sources):
        lines = outline.span(outline.functions(sources[subject.path])[subject.name])
        shares[subject] = sum(each for (path, line), each in seconds.items() if path == subject.path and line in lines)
    ranked = [pair for pair in shares.most_common() if pair[1]]
    # A function without parameters is most often the driver of the workload, and has no inputs to vary.
    ranked = [pair for pair in ranked if _takes_arguments(sources[pair[0].path], pair[0].name)] or ranked
    hot = [subject for subject, share in ranked[:_MOST_HOT] if share >= _LEAST_SHARE * ranked[0][1]]
    return replace(order.baseline, hot=tuple(hot))


def _relative(filename: str, here: str, cwd: str) -> str | None:
    full = os.path.normpath(os.path.join(here, cwd, filename))
    return full[len(here) :] if is_own(full, here) and full.endswith(".py") else None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _takes_arguments(source: bytes, name: str) -> bool:
    arguments = outline.functions(source)[name].args
    return any((arguments.posonlyargs, arguments.args, arguments.kwonlyargs, arguments.vararg, arguments.kwarg))
