"""Traces which lines of the targets the cases run, and how long each line takes."""

import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter, process_time
from types import FrameType
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, unpack_call
from evolve.scorers.function.sandboxed.measure import time_call
from evolve.scorers.function.sandboxed.messages import Case

Line = tuple[str, int]
_MAX_LINES_SHOWN = 12
_SEARCHING_SECONDS, _BATCH_SIZE = 2, 40


@dataclass
class Trace:
    """The lines that some cases ran, with their counts and times."""

    lines: dict[int, set[Line]] = field(default_factory=dict)
    """For each target's index, the executable lines of the target and of its new helpers."""
    cut: list[Case] = field(default_factory=list)
    """The cases that ran out of time while they were traced."""
    hits: Counter[Line] = field(default_factory=Counter)
    seconds: dict[Line, float] = field(default_factory=dict)

    @property
    def all_lines(self) -> set[Line]:
        """The executable lines of all the targets."""
        return set().union(*self.lines.values())

    @property
    def missed(self) -> tuple[str, ...]:
        """The lines that never ran, each as `path:number`."""
        return format_lines(self.all_lines - self.hits.keys())


class _TraceTimeoutError(BaseException):
    """Stops a long call, since tracing is slow."""


def trace_cases(version: LoadedCode, job: tuple[Sequence[Case], float]) -> Trace:
    """Trace the lines that the cases run. `job` holds the cases and the seconds that each may take."""
    (cases, each_seconds), found = job, Trace()
    for number, target in enumerate(version.request.targets):
        source, original = version.read_source(target.path), version.request.original_source(target.path)
        found.lines[number] = {(target.path, line) for line in _find_executable_lines(source, original, target.name)}
    paths = {getattr(module, "__file__", os.sep): path for path, module in version.modules.items()}
    wanted, hits, seconds = found.all_lines, found.hits, found.seconds
    last: Line | None = None
    then = deadline = 0.0

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, then
        now, line = perf_counter(), (paths[frame.f_code.co_filename], frame.f_lineno)
        if last:
            seconds[last] = seconds.get(last, 0) + now - then
        if event == "line" and line in wanted:
            hits[last := line] += 1
        if now > deadline and threading.current_thread() is threading.main_thread():
            raise _TraceTimeoutError
        then = perf_counter()
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        return on_line if frame.f_code.co_filename in paths else None

    for case in cases:
        version.prepare_case(case)
        unpacked, last, deadline = unpack_call(case), None, perf_counter() + each_seconds
        threading.settrace(on_call)
        sys.settrace(on_call)
        try:
            time_call(version, case, unpacked)
        except _TraceTimeoutError:
            found.cut.append(case)
        except SystemExit:
            continue
        finally:
            sys.settrace(None)
    return found


def measure_coverage(version: LoadedCode, cases: Sequence[Case]) -> Trace:
    """Trace the cases briefly. If lines were missed, give more time to a few cases that ran out of it."""
    found = trace_cases(version, (cases, 0.02))
    for case in sorted(found.cut, key=lambda case: case.seconds)[:: len(found.cut) // 4 + 1]:
        if found.missed:
            found.hits += trace_cases(version, ([case], 0.5)).hits
    return found


def find_lines_run(version: LoadedCode, job: tuple[Sequence[Case], set[Line]]) -> set[Line]:
    """Return those of the wanted lines that the cases run. `job` holds both. It ends as soon as all have run.

    Each case is first traced briefly. Those that ran out of time then get longer, for some seconds in all.
    """
    (cases, wanted), found, cut = job, set[Line](), list[Case]()
    mixed = random.sample(cases, len(cases))
    mixed += mixed[-_BATCH_SIZE:]  # Some lines run only when a call is repeated.
    for start in range(0, len(mixed), _BATCH_SIZE):
        if found != wanted:
            trace = trace_cases(version, (mixed[start : start + _BATCH_SIZE], 0.01))
            found, cut = found | wanted & trace.hits.keys(), cut + trace.cut
    deadline = process_time() + _SEARCHING_SECONDS
    for case in sorted(cut, key=lambda case: (case.origin == "generated", case.seconds)):
        if found != wanted and process_time() < deadline:
            found |= wanted & trace_cases(version, ([case], _SEARCHING_SECONDS / 2)).hits.keys()
    return found


def format_lines(lines: set[Line]) -> tuple[str, ...]:
    """Return the lines in order, each as `path:number`."""
    return tuple(f"{path}:{number}" for path, number in sorted(lines))


def format_profile(found: Trace, sources: dict[str, bytes]) -> str:
    """Return a table of the slowest lines, in file order.

    A line's time includes the functions that it calls, except for the targets.
    """
    total = sum(found.seconds.values())
    slowest = sorted(sorted(found.seconds, key=found.seconds.__getitem__)[-_MAX_LINES_SHOWN:])
    texts = (outline.get_line_text(sources, each)[:120] for each in format_lines(set(slowest)))
    rows = [
        f"{found.seconds[line] / total:4.0%} {found.hits[line]:>9,}  {text}"
        for line, text in zip(slowest, texts, strict=True)
    ]
    return "\n".join(["share of time, hits, line", *rows]) if total else ""


@cache
def _find_executable_lines(source: bytes, original: bytes, name: str) -> set[int]:
    nodes = outline.find_target_and_helpers(source, original, name)
    bodies = [range(body[0].lineno, outline.lines_of(node).stop) for node in nodes if (body := outline.body_of(node))]
    lines = {line for code in outline.compile_code_objects(source) for _, _, line in code.co_lines() if line}
    return {line for line in lines if any(line in body for body in bodies)}
