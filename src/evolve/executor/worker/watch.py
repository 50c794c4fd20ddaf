"""Tells whether any target ran. It stops looking at the first one, so the rest of the evaluation runs at full speed."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from types import CodeType, FrameType

from evolve.executor.worker.processes import has_started_processes
from evolve.program import Target

_COMPILERS = ("numba", "triton", "taichi", "warp", "cython", "pythran", "torch._dynamo", "tensorflow", "cupyx.jit")
"""These can run a function's code without Python ever calling it."""
CHEAP_CALLS = 1_000_000
_TOOL = 4  # `sys.monitoring` reserves 0 to 2 and 5.


class TargetWatch:
    """Detects whether any target is called during an evaluation."""

    def __init__(self, targets: Sequence[Target], view: str, seconds: float) -> None:
        """Find the targets' code.

        Before Python 3.12, watching slows every call, so it stops once `CHEAP_CALLS` calls and `seconds` have both
        passed.
        """
        self._calls = count()
        self._until = time.monotonic() + seconds
        places = [list(_locate_code(target, view)) if target.kind == "function" else [] for target in targets]
        self._places = {place for found in places for place in found}
        self._names = {name for _, name, _ in self._places}
        self._certain = bool(places) and all(places)
        self._watching = self._ran = False

    def start(self) -> None:
        """Begin to watch calls."""
        if not self._places:
            return
        self._watching = True
        if sys.version_info >= (3, 12):
            sys.monitoring.use_tool_id(_TOOL, "evolve")
            sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, self._on_start)
            sys.monitoring.set_events(_TOOL, sys.monitoring.events.PY_START)
        else:
            threading.settrace(self._on_call)
            sys.settrace(self._on_call)

    def stop(self) -> None:
        """Stop watching calls."""
        if not self._watching:
            return
        self._watching = False
        if sys.version_info >= (3, 12):
            sys.monitoring.set_events(_TOOL, 0)
        elif sys.gettrace() == self._on_call:
            threading.settrace(None)
            sys.settrace(None)
        else:  # A debugger or a coverage tool took over.
            self._certain = False

    @contextmanager
    def ignore_calls(self) -> Iterator[None]:
        """Ignore calls inside the block. A target that only a check calls cannot change the score."""
        places, self._places = self._places, set()
        yield
        self._places = places
        if sys.version_info >= (3, 12) and self._watching:
            sys.monitoring.restart_events()

    def has_run(self) -> bool | None:
        """Return whether a target was called, or `None` if that cannot be known."""
        if self._ran:
            return True
        if not self._certain or any(name in sys.modules for name in _COMPILERS) or has_started_processes():
            return None
        return False

    def _check_code(self, code: CodeType) -> None:
        """Record that a target ran, and stop watching, if this code is a target's."""
        if (os.path.realpath(code.co_filename), code.co_name, code.co_firstlineno) in self._places:
            self._ran = True
            self.stop()

    if sys.version_info >= (3, 12):

        def _on_start(self, code: CodeType, offset: int) -> object:
            if code.co_name in self._names:
                self._check_code(code)
            return sys.monitoring.DISABLE

    else:

        def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
            if not self._watching:  # Another thread saw the target.
                sys.settrace(None)
            elif frame.f_code.co_name in self._names:
                self._check_code(frame.f_code)
            elif next(self._calls) > CHEAP_CALLS and time.monotonic() > self._until:
                self._certain = False
                self.stop()


def _locate_code(target: Target, view: str) -> Iterator[tuple[str, str, int]]:
    """Yield the file, name and first line of the target's code."""
    path = os.path.realpath(os.path.join(view, target.path))
    with suppress(OSError, SyntaxError, ValueError, RecursionError), open(path, "rb") as file:
        found = [compile(file.read(), path, "exec", dont_inherit=True)]
        for name in target.name.split("."):
            found = [inner for code in found for inner in _list_nested_code(code) if inner.co_name == name]
        yield from ((path, code.co_name, code.co_firstlineno) for code in found)


def _list_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of the functions and classes that are defined directly in `code`."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_nested_code(constant) if constant.co_name.startswith("<generic") else [constant]
