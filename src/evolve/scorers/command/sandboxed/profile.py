"""Profiles a Python command, to find the project's functions in which it spends its time."""

import os
import pstats
import tempfile

from evolve.scorers.command.command_line import add_profiler
from evolve.scorers.command.sandboxed.execute import run_in_shell

_MOST_FUNCTIONS = 15
_LEAST_SHARE = 0.01


def profile_command(command: str, view: str) -> list[dict[str, object]]:
    """Return the fields of a `HotFunction` for each function that takes much of the time, the slowest first."""
    file = os.path.join(tempfile.mkdtemp(), "profile")
    run_in_shell(add_profiler(command, file))
    if not os.path.exists(file):
        return []
    rows = vars(pstats.Stats(file))["stats"]
    paths = {name: os.path.relpath(name, view) for name, _, _ in rows if os.path.isfile(name)}
    ours = {key: row for key, row in rows.items() if _is_the_projects(paths.get(key[0], ".."))}
    seconds = {key: row[2] for key, row in ours.items()}
    for key, row in rows.items():
        for caller, (_, _, _, inclusive) in row[4].items() if key not in ours else ():
            if caller in ours and not key[0].startswith("<frozen importlib"):  # A library's time is its caller's.
                seconds[caller] += min(inclusive, row[3]) if key[0] != "~" else row[4][caller][2]
    total = sum(seconds.values()) or 1.0
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_FUNCTIONS]
    return [
        {"path": paths[key[0]], "line": key[1], "name": key[2], "share": seconds[key] / total, "calls": ours[key][1]}
        for key in slowest
        if seconds[key] >= _LEAST_SHARE * total
    ]


def _is_the_projects(path: str) -> bool:
    return not path.startswith("..") and "site-packages" not in path
