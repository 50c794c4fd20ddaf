"""Computes the metrics that compare a candidate with the original.

The first metric of each function is 1 for the original, and higher is better.
"""

import ast
import random
import statistics
import sys
from collections.abc import Mapping, Sequence

from evolve.executor.worker import libc
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.compare import time_limit_for
from evolve.scorers.function.sandboxed.measure import (
    TimingRequest,
    detect_timing_traits,
    measure_peak_bytes,
    measure_seconds,
    time_call,
)
from evolve.scorers.function.sandboxed.messages import Case, ScoringRequest
from evolve.scorers.function.sandboxed.processes import CodeProcess

_ROUNDS, _TIMING_SECONDS, _MAX_ISOLATED_CASES = 5, 1, 4
_COLD_SECONDS = 0.002
"""How long first calls in a fresh process may take even when the code has no cache."""
_EPSILON = 1e-9
_BYTES_OF_ANY_CALL = 2048
"""Added to both measurements, so that saving a few bytes of a tiny total is no gain."""
_BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.comprehension, ast.match_case)


def measure_speed(original: CodeProcess, candidate: CodeProcess, cases: Sequence[Case]) -> dict[str, float]:
    """Time both versions, and return the candidate's speedup.

    If either keeps state, each call runs in a fresh process, so that it never finds a filled cache.
    """
    old, new = found = [
        process.run_or_raise(detect_timing_traits, cases, sum(map(time_limit_for, cases)))
        for process in (original, candidate)
    ]
    warmups, cases = [case for case in cases if case.is_warmup], [case for case in cases if case.timed]
    can_pin = sys.platform == "linux" and not any(each.is_parallel for each in found)
    core = libc.call("sched_getcpu") if can_pin else None
    times = None
    if not (old.keeps_state or new.keeps_state or new.initializes > old.initializes):
        with original.reuse_process(), candidate.reuse_process():
            original.run_each(time_call, warmups, [time_limit_for(case) for case in warmups])
            candidate.run_each(time_call, warmups, [time_limit_for(case) for case in warmups])
            original.run_each(
                time_call, cases, [time_limit_for(case) for case in cases]
            )  # So that both are equally warm.
            first_seconds = sum(candidate.run_or_raise(time_call, case, time_limit_for(case)) for case in cases)
            times = _time_in_turns(
                original, candidate, [TimingRequest(case=case, core=core, repeats=True) for case in cases]
            )
    if times is None or _has_outside_cache(first_seconds, times):
        cases = sorted(cases, key=lambda case: -case.seconds)[:_MAX_ISOLATED_CASES]
        times = _time_in_turns(
            original, candidate, [TimingRequest(case=case, core=core, repeats=False) for case in cases]
        )
    metrics = {"speedup": _compute_speedup(times), "seconds": sum(new for _, new in times)}
    recorded = [pair for case, pair in zip(cases, times, strict=True) if case.origin == "recorded"]
    return metrics | ({"speedup_on_recorded": _compute_speedup(recorded)} if 0 < len(recorded) < len(cases) else {})


def _time_in_turns(
    original: CodeProcess, candidate: CodeProcess, timings: Sequence[TimingRequest]
) -> list[tuple[float, float]]:
    """Return the original's and the candidate's seconds for each case, timing them alternately.

    A shared machine's speed drifts by half within a second, so only calls that follow each other are compared.
    """
    pairs: dict[TimingRequest, list[tuple[float, float]]] = {timing: [] for timing in timings}
    processes = random.sample([original, candidate], 2)
    for _ in range(max(1, min(_ROUNDS, int(_TIMING_SECONDS / sum(each.case.seconds + _EPSILON for each in timings))))):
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
