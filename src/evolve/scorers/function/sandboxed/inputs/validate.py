"""Finds the cases that the original can finish, and how long each takes."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from evolve.scorers.function.sandboxed.calls import LoadedCode, unpack_call
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.observe import Observation, observe
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure

_BATCH_SIZE = 50
_MAX_OBSERVATION_BYTES = 16 << 20


def validate_cases(
    original: CodeProcess, cases: Iterable[Case], *, limit: float, total_seconds: float
) -> list[tuple[Case, Observation]]:
    """Run the cases on the original, smallest first, and return those that finish, each with its observation.

    Each may take `limit` seconds, and all together about `total_seconds`. After one times out, cases that are at least
    as large are skipped.
    """
    cases = list(cases)
    sizes = original.run_each(_estimate_size, cases, [30] * len(cases))
    while sizes and isinstance(sizes[-1], WorkFailure):  # It cannot be unpickled here.
        del cases[len(sizes) - 1], sizes[-1]
        sizes += original.run_each(_estimate_size, cases[len(sizes) :], [30] * (len(cases) - len(sizes)))
    sized = [(size, case) for size, case in zip(sizes, cases, strict=True) if not isinstance(size, WorkFailure)]
    pending = deque(sorted(sized, key=lambda pair: max(map(abs, pair[0]))))
    too_slow: set[tuple[int, ...]] = set()
    kept: list[tuple[Case, Observation]] = []
    deadline = time.monotonic() + total_seconds
    while pending and (time.monotonic() < deadline or not kept):
        batch = [pending.popleft() for _ in range(min(len(pending), _BATCH_SIZE if limit < 1 else 1))]
        batch = [
            (size, case) for size, case in batch if not any(_is_at_least_as_large(slow, size) for slow in too_slow)
        ]
        seen = original.run_each(observe, [case for _, case in batch], [limit] * len(batch))
        pending.extendleft(reversed(batch[len(seen) :]))
        for (size, case), each in zip(batch, seen, strict=False):
            if isinstance(each, WorkFailure):
                if each.timed_out:
                    too_slow.add(size)
            elif len(each.facts) < _MAX_OBSERVATION_BYTES:
                kept.append((replace(case, seconds=each.seconds, raises=each.raises), each))
    return kept


def _estimate_size(version: LoadedCode, case: Case) -> tuple[int, ...]:
    """Return the order of magnitude of the whole case, and the signed one of each integer argument."""
    arguments, keywords = unpack_call(case)
    numbers = [each if type(each) is int else 1 for each in (*arguments, *keywords.values())]
    return (
        max(0, len(case.packed).bit_length() - 7),
        *(each.bit_length() * (-1 if each < 0 else 1) for each in numbers),
    )


def _is_at_least_as_large(slow: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Return whether `size` is in every way at least that of a case that was too slow.

    A small input that timed out is not a reason to skip larger ones.
    """
    if len(slow) != len(size) or (max(map(abs, slow)) < 3 and min(slow) >= 0):
        return False
    return all(0 <= one <= other or other <= one < 0 for one, other in zip(slow, size, strict=True))
