"""A quick first test of file names against many patterns."""

import re
from collections.abc import Iterable


def compile_name_filter(patterns: Iterable[str]) -> re.Pattern[str]:
    """Return an expression that fully matches the last name of every path that one of `patterns` matches itself.

    The patterns are as in `.gitignore`, with no wildcards but `*` and `[...]`. Trying them in turn takes longer than
    reading a small file, so this rules out most names at once.
    """
    whole: list[str] = []
    ends: list[str] = []
    for pattern in patterns:
        name = pattern.rstrip("/").rpartition("/")[2]
        expression = name.lstrip("*").replace(".", r"\.").replace("*", ".*")
        (ends if name.startswith("*") else whole).append(expression)
    return re.compile("|".join([*whole, f".*(?:{'|'.join(ends)})"] if ends else whole), re.DOTALL)
