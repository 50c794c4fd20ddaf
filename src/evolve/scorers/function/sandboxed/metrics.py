"""Each gives metrics that set the candidate against the original. The first of them is 1 for the original."""

import ast
import random
import statistics
import sys
from collections.abc import Mapping, Sequence

from evolve.executor.worker import libc
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.compare import limit_for
from evolve.scorers.function.sandboxed.measure import Timing, call, habits, peak_bytes, timed
from evolve.scorers.function.sandboxed.messages import Case, ScoringRequest
from evolve.scorers.function.sandboxed.processes import Side

_ROUNDS, _SECONDS, _MOST_ALONE = 5, 1, 4
_COLD_SECONDS = 0.002
"""What first calls in a fresh process may take, without any cache."""
_TICK = 1e-9
_BYTES_OF_ANY_CALL = 2048
"""Added to both sides, so that saving a few bytes of next to nothing is no gain."""
_BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.comprehension, ast.match_case)


def speed(original: Side, candidate: Side, cases: Sequence[Case]) -> dict[str, float]:
    """Where either side keeps state, each call has a process to itself, and so finds no cache filled."""
    old, new = found = [side.sure(habits, cases, sum(map(limit_for, cases))) for side in (original, candidate)]
    first, cases = [case for case in cases if case.warms], [case for case in cases if case.timed]
    can_pin = sys.platform == "linux" and not any(each.is_parallel for each in found)
    core = libc.call("sched_getcpu") if can_pin else None
    times = None
    if not (old.keeps_state or new.keeps_state or new.sets_up > old.sets_up):
        with original.staying(), candidate.staying():
            original.each(call, first, [limit_for(case) for case in first])
            candidate.each(call, first, [limit_for(case) for case in first])
            original.each(call, cases, [limit_for(case) for case in cases])  # So that both are equally warm.
            at_first_sight = sum(candidate.sure(call, case, limit_for(case)) for case in cases)
            times = _in_turns(original, candidate, [Timing(case=case, core=core, repeats=True) for case in cases])
    if times is None or _learns(at_first_sight, times):
        cases = sorted(cases, key=lambda case: -case.seconds)[:_MOST_ALONE]
        times = _in_turns(original, candidate, [Timing(case=case, core=core, repeats=False) for case in cases])
    metrics = {"speedup": _ratio(times), "seconds": sum(new for _, new in times)}
    recorded = [pair for case, pair in zip(cases, times, strict=True) if case.origin == "recorded"]
    return metrics | ({"speedup_on_recorded": _ratio(recorded)} if 0 < len(recorded) < len(cases) else {})


def _in_turns(original: Side, candidate: Side, timings: Sequence[Timing]) -> list[tuple[float, float]]:
    """The old and the new seconds of each case.

    A shared machine's speed drifts by half within a second, so only calls that follow each other are compared.
    """
    pairs: dict[Timing, list[tuple[float, float]]] = {timing: [] for timing in timings}
    sides = random.sample([original, candidate], 2)
    for _ in range(max(1, min(_ROUNDS, int(_SECONDS / sum(each.case.seconds + _TICK for each in timings))))):
        sides.reverse()
        for timing in timings:
            took = {side: side.sure(timed, timing, limit_for(timing.case)) + _TICK for side in sides}
            pairs[timing].append((took[original], took[candidate]))
    olds = [statistics.median(old for old, _ in each) for each in pairs.values()]
    shares = [statistics.median(new / old for old, new in each) for each in pairs.values()]
    return [(old, old * share) for old, share in zip(olds, shares, strict=True)]


def _learns(at_first_sight: float, times: Sequence[tuple[float, float]]) -> bool:
    """Whether the candidate is fast only on what it has seen before, by a cache that lies outside the project."""
    old, new = map(sum, zip(*times, strict=True))
    return bool(at_first_sight > 2 * new + max(_COLD_SECONDS, old / 3))


def _ratio(times: Sequence[tuple[float, float]]) -> float:
    return sum(old for old, _ in times) / sum(new for _, new in times)


def memory(original: Side, candidate: Side, cases: Sequence[Case]) -> dict[str, float]:
    cases = sorted((case for case in cases if case.timed), key=lambda case: -case.seconds)[:_MOST_ALONE]
    old, new = ([side.sure(peak_bytes, case, 10 * limit_for(case)) for case in cases] for side in (original, candidate))
    floor = _BYTES_OF_ANY_CALL * len(cases)
    return {"leanness": (sum(old) + floor) / (sum(new) + floor), "peak_bytes": max(new)}


def simplicity(order: ScoringRequest, sources: Mapping[str, bytes]) -> dict[str, float]:
    """What is moved into a new helper still counts."""
    old = sum(_complexity(outline.functions(order.original(each.path))[each.name]) for each in order.subjects)
    added = sum(
        _complexity(outline.tree(source)) - _complexity(outline.tree(order.original(path)))
        for path, source in sources.items()
    )
    return {"simplicity": old / max(1, old + added), "complexity": old + added}


def _complexity(node: ast.AST, depth: int = 0) -> int:
    """One for each statement and expression, and more for each branch, the deeper it is.

    Names, comments, docstrings and annotations are free, so that dropping them gains nothing.
    """
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return 0
    branches = isinstance(node, _BRANCHES)
    total = isinstance(node, ast.stmt | ast.expr) + 3 * (1 + depth) * branches
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                total += _complexity(child, depth + (branches and field != "orelse"))
    return total
