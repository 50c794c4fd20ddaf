"""Which lines of the targets the cases run, and where the time goes."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, thaw
from evolve.scorers.function.sandboxed.measure import call
from evolve.scorers.function.sandboxed.messages import Case

Line = tuple[str, int]
_MOST_LINES_SHOWN = 12


@dataclass
class Trace:
    lines: dict[int, set[Line]] = field(default_factory=dict)
    """Those that can run, by subject, with those of the new helpers."""
    cut: list[Case] = field(default_factory=list)
    """Those that were not traced to their end."""
    hits: Counter[Line] = field(default_factory=Counter)
    seconds: dict[Line, float] = field(default_factory=dict)

    @property
    def all_lines(self) -> set[Line]:
        return set().union(*self.lines.values())

    @property
    def missed(self) -> list[str]:
        return [f"{path}:{number}" for path, number in sorted(self.all_lines - self.hits.keys())]


class _EnoughError(BaseException):
    """Tracing is slow, so a long call is cut short."""


def trace(version: LoadedCode, job: tuple[Sequence[Case], float]) -> Trace:
    """Each case in turn, for so many seconds at most."""
    (cases, each_seconds), found = job, Trace()
    for number, subject in enumerate(version.order.subjects):
        source, original = version.source(subject.path), version.order.original(subject.path)
        found.lines[number] = {(subject.path, line) for line in _runnable(source, original, subject.name)}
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
        if now > deadline:
            raise _EnoughError
        then = perf_counter()
        return on_line

    for case in cases:
        thawed, last, deadline = thaw(case), None, perf_counter() + each_seconds
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in paths else None)
        try:
            call(version, case, thawed)
        except _EnoughError:
            found.cut.append(case)
        except SystemExit:
            continue
        finally:
            sys.settrace(None)
    return found


def coverage(version: LoadedCode, cases: Sequence[Case]) -> Trace:
    """Where lines seem missed, a few of the calls that were cut short get more time."""
    found = trace(version, (cases, 0.02))
    for case in sorted(found.cut, key=lambda case: case.seconds)[:: len(found.cut) // 4 + 1]:
        if found.missed:
            found.hits += trace(version, ([case], 0.5)).hits
    return found


def profile(found: Trace, sources: dict[str, bytes]) -> str:
    """The dearest lines, in file order. A line's time includes what it calls, other than the targets."""
    total = sum(found.seconds.values())
    dearest = sorted(found.seconds, key=found.seconds.__getitem__)[-_MOST_LINES_SHOWN:]
    rows = [
        f"{found.seconds[line] / total:4.0%} {found.hits[line]:>9,}  {_text(sources, line)}" for line in sorted(dearest)
    ]
    return "\n".join(["share of time, hits, line", *rows]) if total else ""


def _text(sources: dict[str, bytes], line: Line) -> str:
    return sources[line[0]].splitlines()[line[1] - 1].decode(errors="replace").strip()[:120]


def _runnable(source: bytes, original: bytes, name: str) -> set[int]:
    nodes = outline.new_functions(source, original, name)
    bodies = [range(body[0].lineno, outline.span(node).stop) for node in nodes if (body := outline.body(node))]
    lines = {line for code in outline.codes(source) for _, _, line in code.co_lines() if line}
    return {line for line in lines if any(line in body for body in bodies)}
