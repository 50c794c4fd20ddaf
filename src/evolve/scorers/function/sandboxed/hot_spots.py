"""Profiles the tests or the workload, to find the functions in which the time goes."""

import os
import pstats
from collections import Counter
from dataclasses import replace
from pathlib import Path

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import is_project_file
from evolve.scorers.function.sandboxed.messages import Baseline, FunctionTarget, ScoringRequest
from evolve.scorers.function.sandboxed.pytest_runner import SuiteRunner

_MAX_HOT = 3
_MIN_SHARE = 0.15
_PROFILER_STARTUP = """\
import atexit, cProfile, os
_profile = cProfile.Profile()
atexit.register(lambda: _profile.dump_stats(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.prof")))
_profile.enable()
"""


def find_hot_functions(request: ScoringRequest) -> Baseline:
    """Profile the workload or the tests, and return a baseline whose `hot` lists the slowest targets.

    A function's time includes that of the libraries that it calls.
    """
    runner = SuiteRunner(request)
    (runner.folder / "sitecustomize.py").write_text(
        _PROFILER_STARTUP.replace("__file__", repr(str(runner.folder / "_")))
    )
    if request.workload:
        runner.run_workload()
    else:
        runner.run_tests()
    here, paths = os.getcwd() + os.sep, {target.path for target in request.targets}
    seconds: Counter[tuple[str, int]] = Counter()
    for file in runner.folder.glob("*.prof"):
        for (filename, line, _), (_, _, own, _, callers) in pstats.Stats(str(file)).stats.items():  # type: ignore[attr-defined]
            if (path := _to_project_path(filename, here, request.cwd)) is not None:
                seconds[path, line] += own
                continue
            for (caller, line, _), (_, _, _, with_callees) in callers.items():
                if (path := _to_project_path(caller, here, request.cwd)) is not None:
                    seconds[path, line] += with_callees
    shares: Counter[FunctionTarget] = Counter()
    sources = {path: Path(path).read_bytes() for path in paths & {path for path, _ in seconds}}
    for target in (target for target in request.targets if target.path in sources):
        lines = outline.lines_of(outline.find_functions(sources[target.path])[target.name])
        shares[target] = sum(each for (path, line), each in seconds.items() if path == target.path and line in lines)
    ranked = [pair for pair in shares.most_common() if pair[1]]
    # A function without parameters is most often the driver of the workload, and has no inputs to vary.
    ranked = [pair for pair in ranked if _takes_arguments(sources[pair[0].path], pair[0].name)] or ranked
    hot = [target for target, share in ranked[:_MAX_HOT] if share >= _MIN_SHARE * ranked[0][1]]
    return replace(request.baseline, hot=tuple(hot))


def _to_project_path(filename: str, here: str, cwd: str) -> str | None:
    """Return a profiled file's path within the project, or `None` if it is not the project's."""
    full = os.path.normpath(os.path.join(here, cwd, filename))
    return full[len(here) :] if is_project_file(full, here) and full.endswith(".py") else None


def _takes_arguments(source: bytes, name: str) -> bool:
    arguments = outline.find_functions(source)[name].args
    return any((arguments.posonlyargs, arguments.args, arguments.kwonlyargs, arguments.vararg, arguments.kwarg))
