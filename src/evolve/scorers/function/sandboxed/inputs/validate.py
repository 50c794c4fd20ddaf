"""Finds the cases that the original can finish, and how long each takes."""

import random
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from evolve.scorers.function.sandboxed.calls import LoadedCode, unpack_call
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.observe import Observation, observe
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure

_BATCH_SIZE, _PATIENT_BATCH_SIZE = 50, 10
_QUICK_SECONDS = 0.01
"""With a long limit, cases share a process only while they are this quick, since time is checked between batches."""
_MANY_TIMEOUTS = 4
_QUICK_SHARE = 100
"""If a case took less than the limit divided by this, its size is no reason for another to time out."""
_MAX_OBSERVATION_BYTES = 16 << 20


def validate_cases(
    original: CodeProcess, cases: Iterable[Case], *, limit: float, total_seconds: float, at_least: int = 0
) -> list[tuple[Case, Observation]]:
    """Run the cases on the original, smallest first, and return those that finish, each with its observation.

    Each may take `limit` seconds, and all together about `total_seconds`, or three times that to find `at_least` so
    many. After one times out because of its size, cases that are at least as large are skipped.
    """
    sized = _measure_sizes(original, list(cases))
    random.Random(0).shuffle(sized)  # Every kind of input then gets its turn before the time is up.
    pending = deque(sorted(sized, key=lambda pair: max(map(abs, pair[0]))))
    too_slow: set[tuple[int, ...]] = set()
    kept: list[tuple[Case, Observation]] = []
    finished: set[tuple[int, ...]] = set()
    began, timeouts = time.monotonic(), 0
    while pending and (time.monotonic() - began < total_seconds * (3 if len(kept) < at_least else 1) or not kept):
        are_quick = bool(kept) and all(case.seconds < _QUICK_SECONDS for case, _ in kept[-_PATIENT_BATCH_SIZE:])
        count = _BATCH_SIZE if limit < 1 else _PATIENT_BATCH_SIZE if are_quick else 1
        batch = [pending.popleft() for _ in range(min(len(pending), count))]
        batch = [
            (size, case) for size, case in batch if not any(_is_at_least_as_large(slow, size) for slow in too_slow)
        ]
        patience = limit
        if timeouts >= _MANY_TIMEOUTS and kept:  # Some inputs never end, and must not use up the time.
            patience = min(limit, max(limit / 4, 4 * max(case.seconds for case, _ in kept)))
        seen = original.run_each(observe, [case for _, case in batch], [patience] * len(batch))
        pending.extendleft(reversed(batch[len(seen) :]))
        for (size, case), each in zip(batch, seen, strict=False):
            if isinstance(each, WorkFailure):
                timeouts += each.timed_out
                is_by_size = not any(_is_at_least_as_large(size, other) for other in finished)
                too_slow |= {size} if each.timed_out and is_by_size else set()
            elif len(each.facts) < _MAX_OBSERVATION_BYTES:
                kept.append((replace(case, seconds=each.seconds, raises=each.raises), each))
                finished |= {size} if each.seconds < limit / _QUICK_SHARE and not each.raises else set()
    return kept


def _measure_sizes(original: CodeProcess, cases: list[Case]) -> list[tuple[tuple[int, ...], Case]]:
    """Return each case that can be unpickled, with the order of magnitude of its bytes and of its integers.

    Bytes that most cases have, as for a large `self`, do not count.
    """
    common = sorted(len(case.packed) for case in cases)[len(cases) // 4] if cases else 0
    found: list[tuple[int, ...] | WorkFailure] = []
    while rest := cases[len(found) :]:
        found += original.run_each(_measure_integers, rest, [30] * len(rest))
    return [
        ((max(0, max(0, len(case.packed) - common).bit_length() - 7), *integers), case)
        for case, integers in zip(cases, found, strict=True)
        if not isinstance(integers, WorkFailure)
    ]


def _measure_integers(version: LoadedCode, case: Case) -> tuple[int, ...]:
    """Return the signed order of magnitude of each argument that is an integer."""
    arguments, keywords = unpack_call(case)
    numbers = [each if type(each) is int else 1 for each in (*arguments, *keywords.values())]
    return tuple(each.bit_length() * (-1 if each < 0 else 1) for each in numbers)


def _is_at_least_as_large(slow: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Return whether `size` is in every way at least that of a case that was too slow.

    A small input that timed out is not a reason to skip larger ones.
    """
    if len(slow) != len(size) or (max(map(abs, slow)) < 3 and min(slow) >= 0):
        return False
    return all(0 <= one <= other or other <= one < 0 for one, other in zip(slow, size, strict=True))
