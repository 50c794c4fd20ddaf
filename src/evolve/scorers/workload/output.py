"""Compares a command's output with the original's, and allows for what the original does not repeat."""

import re
from collections import Counter
from collections.abc import Sequence

from evolve.scorers.workload.sandboxed.messages import Outputs

_NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"
_UNIT = r"(?:[nuµm]?s|secs?|(?:nano|micro|milli)?seconds?|mins?|minutes?)\b"
_TIME = re.compile(
    rf" *{_NUMBER} ?(?:{_UNIT}|[\w ]{{0,20}}(?:/| per )s(?:ec|econd)?\b)|\b\d+:\d\d:\d\d(?:[.,]\d+)?"
    rf"|\b(?:(?:run|wall_|cpu_)?time|elapsed|took|duration|seconds)\b[^\d,;\n]{{0,20}}{_NUMBER}(?: ?{_UNIT})?",
    re.IGNORECASE,
)
"""A time may be rounded so that the original always prints the same, and still differ for a faster program."""
_ANY_NUMBER = re.compile(rf" *-?{_NUMBER}")


def find_difference(new: Outputs, originals: Sequence[Outputs]) -> str:
    """Say how the outputs differ from those of the original's runs, or return nothing if they do not."""
    names = [set(each) for each in originals]
    if all(each == names[0] for each in names) and (extra := new.keys() - names[0]):
        return f"It writes {min(extra)}, and the original does not."
    for name in sorted(set.intersection(*names)):
        if name not in new:
            return f"It does not write {name}, as the original does."
        if why := _compare_lines(new[name], [each[name] for each in originals]):
            return f"There is a difference in {name}: {why}."
    return ""


def count_lines(originals: Sequence[Outputs]) -> tuple[int, int]:
    """Return how many lines the original's output has, and how many of those are not compared exactly."""
    total = loose = 0
    for name, lines in originals[0].items():
        others = [set(each.get(name, ())) for each in originals[1:]]
        total += sum(map(bool, lines))
        loose += sum(1 for line in lines if line and (_TIME.search(line) or any(line not in each for each in others)))
    return total, loose


def _compare_lines(lines: Sequence[str], runs: Sequence[Sequence[str]]) -> str:
    new, *olds = ([_TIME.sub("[time]", line) for line in each] for each in (lines, *runs))
    if len(set(map(len, olds))) == 1:
        for at, (line, *versions) in enumerate(zip(new, *olds, strict=False)):
            shapes = {_ANY_NUMBER.sub("#", each) for each in versions}
            is_kept = line == versions[0] if len(set(versions)) == 1 else _ANY_NUMBER.sub("#", line) in shapes
            if len(shapes) == 1 and not is_kept:
                return f"it has {lines[at]!r:.200} where the original has {runs[0][at]!r:.200}"
        if len(new) != len(olds[0]):
            return f"it has {'more' if len(new) > len(olds[0]) else 'fewer'} lines than the original"
    # A line that every run has equally often must be there, even if the order or the other lines vary.
    counts, first, *others = map(Counter, (new, *olds))
    missing = [
        line for line, count in first.items() if counts[line] < count and all(count == each[line] for each in others)
    ]
    return f"it lacks the line {missing[0]!r:.200}" if missing else ""
