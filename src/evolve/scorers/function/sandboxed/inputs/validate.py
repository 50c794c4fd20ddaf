"""Finds the cases that the original can get through, and what each costs it."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from evolve.scorers.function.sandboxed.calls import LoadedCode, thaw
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.observe import Observation, observe
from evolve.scorers.function.sandboxed.processes import Lost, Side

_AT_ONCE = 50
_LARGEST_FACTS = 16 << 20


def vetted(original: Side, cases: Iterable[Case], *, limit: float, patience: float) -> list[tuple[Case, Observation]]:
    """Each may take `limit` seconds, and all of them about `patience`. Lighter ones go first.

    Where one is too slow, so are the others of its kind, and no time is spent on finding that out.
    """
    cases = list(cases)
    kinds = original.each(_kind, cases, [30] * len(cases))
    while kinds and isinstance(kinds[-1], Lost):  # It cannot be unpickled here.
        del cases[len(kinds) - 1], kinds[-1]
        kinds += original.each(_kind, cases[len(kinds) :], [30] * (len(cases) - len(kinds)))
    weighed = [(kind, case) for kind, case in zip(kinds, cases, strict=True) if not isinstance(kind, Lost)]
    pending = deque(sorted(weighed, key=lambda pair: max(map(abs, pair[0]))))
    too_slow: set[tuple[int, ...]] = set()
    kept: list[tuple[Case, Observation]] = []
    deadline = time.monotonic() + patience
    while pending and (time.monotonic() < deadline or not kept):
        batch = [pending.popleft() for _ in range(min(len(pending), _AT_ONCE if limit < 1 else 1))]
        batch = [(kind, case) for kind, case in batch if not any(_covers(slow, kind) for slow in too_slow)]
        seen = original.each(observe, [case for _, case in batch], [limit] * len(batch))
        pending.extendleft(reversed(batch[len(seen) :]))
        for (kind, case), each in zip(batch, seen, strict=False):
            if isinstance(each, Lost):
                too_slow.update([kind] * each.timed_out)
            elif len(each.facts) < _LARGEST_FACTS:
                kept.append((replace(case, seconds=each.seconds, raises=each.raises), each))
    return kept


def _kind(version: LoadedCode, case: Case) -> tuple[int, ...]:
    """The order of magnitude of the whole, and of each argument that is an integer, with its sign."""
    arguments, keywords = thaw(case)
    numbers = [each if type(each) is int else 1 for each in (*arguments, *keywords.values())]
    return (
        max(0, len(case.frozen).bit_length() - 7),
        *(each.bit_length() * (-1 if each < 0 else 1) for each in numbers),
    )


def _covers(slow: tuple[int, ...], kind: tuple[int, ...]) -> bool:
    """Whether a case is as heavy in every way as one that was too slow. Nothing follows from a light one that hung."""
    if len(slow) != len(kind) or (max(map(abs, slow)) < 3 and min(slow) >= 0):
        return False
    return all(0 <= one <= other or other <= one < 0 for one, other in zip(slow, kind, strict=True))
