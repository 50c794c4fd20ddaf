"""A quick first test of file names against many patterns."""

import re
from collections.abc import Callable, Iterable


def compile_name_filter(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a test that passes the last name of every path that one of `patterns` matches itself.

    The patterns are as in `.gitignore`, with no wildcards but `*` and `[...]`. Trying them in turn takes longer than
    reading a small file, so this rules out most names at once.
    """
    names = [pattern.rstrip("/").rpartition("/")[2] for pattern in patterns]
    by_ending = [name for name in names if name.startswith("*") and not name.endswith("*")]
    endings = tuple(re.split(r"[*\]]", name)[-1] for name in by_ending)
    with_ending, others = _join(by_ending).fullmatch, _join(set(names) - set(by_ending)).fullmatch
    return lambda name: bool(others(name) or (name.endswith(endings) and with_ending(name)))


def _join(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(name.replace(".", r"\.").replace("*", ".*") for name in sorted(names)), re.DOTALL)
