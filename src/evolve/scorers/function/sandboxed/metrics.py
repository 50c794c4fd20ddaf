"""Computes the metrics that compare a candidate with the original.

The first metric of each function is 1 for the original, and higher is better.
"""

import ast
import random
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from evolve.executor.worker import libc
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.compare import time_limit_for
from evolve.scorers.function.sandboxed.measure import (
    TimingRequest,
    detect_timing_traits,
    measure_peak_bytes,
    measure_seconds,
    time_call,
    time_import,
)
from evolve.scorers.function.sandboxed.messages import Case, ScoringRequest, TimingTraits
from evolve.scorers.function.sandboxed.processes import CodeProcess

_ROUNDS, _TIMING_SECONDS, _MAX_ISOLATED_CASES = 5, 0.5, 4
_COLD_SECONDS = 0.002
"""How long first calls in a fresh process may take even when the code has no cache."""
_LONG_SECONDS = 0.2
"""A call of this length gains next to nothing from a warm process."""
_MIN_CONCURRENCY, _MAX_CONCURRENCY, _CONCURRENT_SECONDS = 4, 32, 0.5
_IMPORT_NOISE, _IMPORT_NOISE_SECONDS = 1.2, 0.0005
_NOTABLE_SECONDS = 0.0001
_EPSILON = 1e-9
_BYTES_OF_ANY_CALL = 2048
"""Added to both measurements, so that saving a few bytes of a tiny total is no gain."""
_BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.comprehension, ast.match_case)


def measure_speed(
    request: ScoringRequest, original: CodeProcess, candidate: CodeProcess, sources: Mapping[str, bytes]
) -> dict[str, float]:
    """Time both versions on the request's timed cases, and return the speedup and the seconds of each."""
    cases = [case for case in request.baseline.cases if case.timed or case.is_warmup]
    old = request.baseline.traits or find_traits(original, cases)
    is_changed = any(source != request.original_source(path) for path, source in sources.items())
    new = find_traits(candidate, cases) if is_changed else old
    core = libc.call("sched_getcpu") if sys.platform == "linux" and not (old.is_parallel or new.is_parallel) else None
    warmups = [case for case in cases if case.is_warmup]
    timings = [TimingRequest(case=case, core=core, repeats=True) for case in cases if case.timed]
    keeps_state = old.keeps_state or new.keeps_state or new.initializes > old.initializes
    times = None if keeps_state else _time_when_warm(original, candidate, warmups, timings)
    if is_isolated := times is None:  # Each call gets a fresh process, so that it never finds a filled cache.
        slowest = sorted(timings, key=lambda each: -each.case.seconds * (each.case.weight or 1))[:_MAX_ISOLATED_CASES]
        timings = [replace(each, repeats=False) for each in slowest]
    times = times or _time_in_turns(original, candidate, timings)
    if (together := [_make_concurrent(request, each) for each in timings]) != timings:
        concurrent = _time_in_turns(original, candidate, together)
        # Calls that run together have equal arguments, so they alone would reward a cache.
        times = min(times, concurrent, key=_compute_speedup) if is_isolated else concurrent
    added = _measure_added_import_seconds(request, original, candidate, sources)
    share = added / max(len(times), request.baseline.workload_calls)
    weights = [each.case.weight or 1 for each in timings]
    times = [
        (before * weight, (after + share) * weight) for (before, after), weight in zip(times, weights, strict=True)
    ]
    before, after = map(sum, zip(*times, strict=True))
    metrics = {"speedup": before / after, "seconds": after, "original_seconds": before}
    recorded = [pair for each, pair in zip(timings, times, strict=True) if each.case.origin == "recorded"]
    if 0 < len(recorded) < len(times):
        metrics["speedup_on_recorded"] = _compute_speedup(recorded)
    return metrics | ({"added_import_seconds": added} if added else {})


def find_traits(process: CodeProcess, cases: Sequence[Case]) -> TimingTraits:
    """Find out how a version must be timed on these cases."""
    return process.run_or_raise(detect_timing_traits, cases, 10 + sum(map(time_limit_for, cases)))


def find_worst_slowdown(
    original: CodeProcess, candidate: CodeProcess, cases: Sequence[Case]
) -> tuple[Case, float] | None:
    """Return the case on which the candidate loses the most, and how many times as long it takes there."""
    timings = [TimingRequest(case=case, core=None, repeats=True) for case in cases]
    with original.reuse_process(), candidate.reuse_process():
        times = _time_in_turns(original, candidate, timings)
    ratios = [(case, new / old) for case, (old, new) in zip(cases, times, strict=True) if new - old > _NOTABLE_SECONDS]
    return max(ratios, key=lambda pair: pair[1], default=None)


def _time_when_warm(
    original: CodeProcess, candidate: CodeProcess, warmups: Sequence[Case], timings: Sequence[TimingRequest]
) -> list[tuple[float, float]] | None:
    """Time both versions in one process each. Return `None` if the candidate turns out to have a cache."""
    cases = [each.case for each in timings]
    quick = [case for case in cases if case.seconds < _LONG_SECONDS]
    with original.reuse_process(), candidate.reuse_process():
        for process, first in ((original, [*warmups, *quick]), (candidate, warmups)):
            process.run_each(time_call, first, [time_limit_for(case) for case in first])
        first_seconds = sum(candidate.run_or_raise(time_call, case, time_limit_for(case)) for case in cases)
        if len(quick) < len(cases) and first_seconds > _LONG_SECONDS / 2:  # A close race needs both equally warm.
            original.run_each(time_call, cases, [time_limit_for(case) for case in cases])
        times = _time_in_turns(original, candidate, timings)
    return None if _has_outside_cache(first_seconds, times) else times


def _make_concurrent(request: ScoringRequest, timing: TimingRequest) -> TimingRequest:
    """Return the timing with many calls at once if its target is async, since only then does blocking show."""
    target = request.targets[timing.case.target_index]
    if not isinstance(outline.find_functions(request.original_source(target.path))[target.name], ast.AsyncFunctionDef):
        return timing
    fitting = int(_CONCURRENT_SECONDS / (timing.case.seconds + _EPSILON))
    return replace(timing, concurrency=max(_MIN_CONCURRENCY, min(_MAX_CONCURRENCY, fitting)))


def _measure_added_import_seconds(
    request: ScoringRequest, original: CodeProcess, candidate: CodeProcess, sources: Mapping[str, bytes]
) -> float:
    """Return how much longer the top level of the candidate's modules takes than the original's."""
    added = 0.0
    for path, source in sources.items():
        if outline.dump_top_level(source) != outline.dump_top_level(request.original_source(path)):
            old, new = (
                min(process.run_or_raise(time_import, path, request.timeout) for _ in range(2))
                for process in (original, candidate)
            )
            added += new - old if new > _IMPORT_NOISE * old + _IMPORT_NOISE_SECONDS else 0
    return added


def _time_in_turns(
    original: CodeProcess, candidate: CodeProcess, timings: Sequence[TimingRequest]
) -> list[tuple[float, float]]:
    """Return the original's and the candidate's seconds for each case, timing them alternately.

    A shared machine's speed drifts by half within a second, so only calls that follow each other are compared.
    """
    pairs: dict[TimingRequest, list[tuple[float, float]]] = {timing: [] for timing in timings}
    seconds = _EPSILON + sum(each.case.seconds * each.concurrency for each in timings)
    processes = random.sample([original, candidate], 2)
    for _ in range(max(1, min(_ROUNDS, int(_TIMING_SECONDS / seconds)))):
        processes.reverse()
        for timing in timings:
            took = {
                process: process.run_or_raise(measure_seconds, timing, time_limit_for(timing.case)) + _EPSILON
                for process in processes
            }
            pairs[timing].append((took[original], took[candidate]))
    olds = [statistics.median(old for old, _ in each) for each in pairs.values()]
    ratios = [statistics.median(new / old for old, new in each) for each in pairs.values()]
    return [(old, old * ratio) for old, ratio in zip(olds, ratios, strict=True)]


def _has_outside_cache(first_seconds: float, times: Sequence[tuple[float, float]]) -> bool:
    """Return whether the candidate is fast only on inputs that it has seen, which means a cache outside the project."""
    old, new = map(sum, zip(*times, strict=True))
    return bool(first_seconds > 2 * new + max(_COLD_SECONDS, old / 3))


def _compute_speedup(times: Sequence[tuple[float, float]]) -> float:
    return sum(old for old, _ in times) / sum(new for _, new in times)


def measure_memory(original: CodeProcess, candidate: CodeProcess, cases: Sequence[Case]) -> dict[str, float]:
    """Return the original's peak memory divided by the candidate's, and the candidate's peak in bytes."""
    cases = sorted((case for case in cases if case.timed), key=lambda case: -case.seconds)[:_MAX_ISOLATED_CASES]
    old, new = (
        [process.run_or_raise(measure_peak_bytes, case, 10 * time_limit_for(case)) for case in cases]
        for process in (original, candidate)
    )
    floor = _BYTES_OF_ANY_CALL * len(cases)
    return {"leanness": (sum(old) + floor) / (sum(new) + floor), "peak_bytes": max(new)}


def measure_simplicity(request: ScoringRequest, sources: Mapping[str, bytes]) -> dict[str, float]:
    """Return the original's complexity divided by the candidate's. Code that moves to a new helper still counts."""
    old = sum(
        compute_complexity(outline.find_functions(request.original_source(each.path))[each.name])
        for each in request.targets
    )
    added = sum(
        compute_complexity(outline.parse(source)) - compute_complexity(outline.parse(request.original_source(path)))
        for path, source in sources.items()
    )
    return {"simplicity": old / max(1, old + added), "complexity": old + added}


def compute_complexity(node: ast.AST, depth: int = 0) -> int:
    """Count one for each statement and expression, and more for each branch, the deeper it is nested.

    Names, comments, docstrings and annotations do not count, so removing them gains nothing.
    """
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return 0
    branches = isinstance(node, _BRANCHES)
    total = 1 if isinstance(node, ast.stmt | ast.expr) else 0
    if branches:
        total += 3 * (1 + depth)
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                total += compute_complexity(child, depth + 1 if branches and field != "orelse" else depth)
    return total
