"""Decides which cases are timed and which are held out, and makes larger ones to time."""

import time
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from evolve.scorers.function.sandboxed.calls import decompress_case
from evolve.scorers.function.sandboxed.compare import time_limit_for
from evolve.scorers.function.sandboxed.inputs.enlarge import STYLES, Style, enlarge_case
from evolve.scorers.function.sandboxed.messages import REALISTIC, Case
from evolve.scorers.function.sandboxed.observe import Observation, observe
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure

HELD_ONE_IN = 3
TIMED_SECONDS = 0.02
_MAX_TIMED, _DRAWS = 8, 24
_HEAVY_SECONDS = 0.002
"""A call that takes this long shows how the code scales, and is not enlarged."""
LONGEST_SET_UP = 0.5
"""Up to this many seconds of a first call may be one-time set-up."""
_MAX_FACTOR, _LONGEST_ENLARGED = 4096, 0.5
_MAX_ENLARGED_BYTES = 200_000
_UNREAD_BYTES = 50_000
"""If this much more input adds little time, the code does not read it."""
_LIGHTEST_HOLDOUT = 0.1
"""The least share of the search's time that the held-out calls must take to be timed."""


def enlarge_cases(
    original: CodeProcess, known: Sequence[Case], words: Sequence[str], seconds: float
) -> list[tuple[Case, Observation]]:
    """Return larger versions of the slowest real calls that are too quick to show how the code scales.

    There are at least two where possible, so that the holdout gets one. It takes about `seconds` at most. The `words`
    mean something to the code, and are kept.
    """
    real = [case for case in known if case.origin in REALISTIC and not case.raises]
    slowest = sorted(real, key=lambda case: -case.seconds)[:HELD_ONE_IN]
    deadline, found = time.monotonic() + seconds, list[tuple[Case, Observation]]()
    for case in (each for each in slowest if each.seconds < LONGEST_SET_UP):
        if (warm := _observe_warm(original, case, case)) and warm[0].seconds < _HEAVY_SECONDS:
            attempts = (
                _grow_until_heavy(original, warm[0], each, words, deadline)
                for each in _select_styles(original, case, words)
            )
            grown = next(filter(None, attempts), [])
            found += grown[-2 if len(real) == 1 else -1 :]
    return list({case.packed: (case, seen) for case, seen in found}.values())


def _select_styles(original: CodeProcess, case: Case, words: Sequence[str]) -> list[Style]:
    """Return the styles that make the case larger, each in a way that no earlier one does."""
    jobs = [(case, factor, style, words) for style in STYLES for factor in (1, 2)]
    made = original.run_each(enlarge_case, jobs, [5] * len(jobs))
    packed = [each.packed for each in made if isinstance(each, Case)]
    return [
        style
        for at, style in enumerate(STYLES)
        if 2 * at + 1 >= len(packed) or packed.index(packed[2 * at + 1]) > 2 * at
    ]


def _grow_until_heavy(
    original: CodeProcess, case: Case, style: Style, words: Sequence[str], deadline: float
) -> list[tuple[Case, Observation]]:
    """Return ever larger versions of a case, or none if the original refuses them or does no more work on them."""
    grown, factor, seconds = list[tuple[Case, Observation]](), 2, case.seconds
    while seconds < _HEAVY_SECONDS and factor <= _MAX_FACTOR and time.monotonic() < deadline:
        made = original.run_one(enlarge_case, (case, factor, style, words), 5)
        if isinstance(made, WorkFailure) or made.packed == case.packed or len(made.packed) > _MAX_ENLARGED_BYTES:
            break
        if not (seen := _observe_warm(original, case, made)):
            break
        grown.append(seen)
        seconds = seen[0].seconds
        is_level = seconds < 1.5 * case.seconds
        if is_level and len(decompress_case(made)) > len(decompress_case(case)) + _UNREAD_BYTES:
            break
        factor *= 4 if (is_level or seconds < _HEAVY_SECONDS / 16) and not style.grows_number else 2
    return grown if seconds > 2 * case.seconds else []


def _observe_warm(original: CodeProcess, first: Case, case: Case) -> tuple[Case, Observation] | None:
    """Run a case after one that does the set-up, and return it with its seconds, unless it fails or is slow."""
    seen = original.run_each(observe, [first, case], [time_limit_for(first), _LONGEST_ENLARGED])[-1]
    return None if isinstance(seen, WorkFailure) or seen.raises else (replace(case, seconds=seen.seconds), seen)


def assign_roles(cases: Sequence[Case]) -> list[Case]:
    """Mark the cases that are held out, timed or used for warm-up.

    They are split by cost, so that the search and the holdout each get both quick and slow ones. A target is timed on
    generated cases only if it has no realistic one.
    """
    has_real = {case.target_index for case in cases if case.origin in REALISTIC and not case.raises}
    groups: dict[tuple[int, str], list[Case]] = {}
    for case in sorted(cases, key=lambda case: (case.raises, -case.seconds)):
        groups.setdefault((case.target_index, case.origin if case.origin in REALISTIC else ""), []).append(case)
    assigned: list[Case] = []
    for (target, real), group in groups.items():
        for is_held_out in (False, True):
            part = [case for at, case in enumerate(group) if (at % HELD_ONE_IN == 1) == is_held_out]
            returning = [case for case in part if not case.raises and (real or target not in has_real)]
            sample = _sample_workload(returning)
            timed = set(sample) or choose_timed(returning, keeps_slowest=bool(real))
            assigned += [
                replace(case, is_held_out=is_held_out, timed=case in timed, weight=sample.get(case, 0.0))
                for case in part
            ]
    searched, held = (sum(c.seconds for c in assigned if c.timed and c.is_held_out is flag) for flag in (False, True))
    if held < _LIGHTEST_HOLDOUT * searched:  # A better algorithm often loses on trivial calls.
        assigned = [replace(case, timed=False) if case.is_held_out else case for case in assigned]
    untimed = sorted(
        (case for case in assigned if not (case.timed or case.is_held_out or case.raises)),
        key=lambda case: -case.seconds,
    )
    warming = {case.target_index: case for case in untimed}.values()
    return [replace(case, is_warmup=case in warming) for case in assigned]


def _sample_workload(cases: Sequence[Case]) -> dict[Case, float]:
    """Return a sample of a workload's calls with weights that average 1, or nothing if it would take too long to time.

    A call is drawn in proportion to its share of the workload's time, so that a rare slow one is not missed. The
    weights undo that preference, and so a weighted sum of times is in proportion to the workload's.
    """
    cases = [case for case in cases if case.weight and case.seconds]
    if not (ends := list(accumulate(case.weight * case.seconds for case in cases))):
        return {}
    draws = Counter(cases[bisect(ends, (at + 0.5) / _DRAWS * ends[-1])] for at in range(_DRAWS))
    if sum(case.seconds for case in draws) > TIMED_SECONDS:
        return {}
    calls = {case: count / case.seconds for case, count in draws.items()}
    return {case: count * len(calls) / sum(calls.values()) for case, count in calls.items()}


def choose_timed(cases: Sequence[Case], *, keeps_slowest: bool) -> set[Case]:
    """Choose the slowest cases that fit into a short time. `cases` has the slowest first."""
    chosen, left = set(cases[:1]) if keeps_slowest else set[Case](), TIMED_SECONDS
    for case in cases:
        if case.seconds < left / 2 and len(chosen) < _MAX_TIMED:
            chosen.add(case)
            left -= case.seconds
    return chosen or set(cases[-1:])
