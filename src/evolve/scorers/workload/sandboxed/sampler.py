"""Samples the stacks of a Python process, and writes them to a file beside this one.

A copy of this file is the `sitecustomize` module of each profiled process, so it must import nothing of Evolve.
Sampling leaves the cost of a call as it is, where a tracing profiler would make small functions look slow.
"""

import _thread
import atexit
import marshal
import os
import sys
from io import FileIO
from opcode import opmap
from time import perf_counter, sleep
from types import FrameType

ROOT, COUNTS_LINES = "EVOLVE_PROFILED_FOLDER", "EVOLVE_COUNTS_LINES"
"""The environment variables that give the project's folder, and that ask for counts of lines in place of samples."""
_INTERVAL, _WRITE_INTERVAL = 0.002, 0.2
_SET_UP = ("<frozen importlib._bootstrap>", "/re/_compiler.py", "/sre_compile.py", "/importlib/metadata/__init__.py")
"""Work under these files is done once for each module, pattern or package."""
_RESUME = opmap.get("RESUME")
_FOREIGN = ("site-packages", "/.evolve-scoring/")
_WAITING = tuple(
    f"/{name}.py"
    for name in (
        *("threading", "selectors", "queue", "subprocess", "futures/thread"),
        *("multiprocessing/connection", "multiprocessing/popen_fork", "multiprocessing/synchronize"),
    )
)
"""A thread that is in one of these files waits for another, whose own samples count."""

Stack = tuple[bool, str, tuple[tuple[str, int], ...]]
"""Whether it is set-up, the innermost file of an installed package, and the project's lines from the inside out."""


class Sampler:
    """Adds up the weight of each stack."""

    def __init__(self, root: str) -> None:
        self._root, self._folder = root + os.sep, os.path.dirname(__file__)
        self._paths: dict[str, str] = {}
        self._weights: dict[Stack, float] = {}

    def start_sampling(self) -> None:
        """Start a thread that weighs stacks by the clock. The `threading` module does not list it."""
        self._weights = {}
        sys.setswitchinterval(_INTERVAL / 8)  # Otherwise samples would gather wherever the code gives up the GIL.
        _thread.start_new_thread(self._sample, ())

    def count_lines(self, frame: FrameType, event: str, argument: object) -> object:
        """Weigh each call of the project's code by the lines that it runs. This is a function for `sys.settrace`."""
        if not self._find_path(frame.f_code.co_filename):
            return None
        lines = 0

        def count(frame: FrameType, event: str, argument: object) -> object:
            nonlocal lines
            lines += event == "line"
            if event == "return":
                self._add(frame, lines)
                lines = 0
            return count

        return count

    def write(self) -> None:
        """Append the weights so far to this process's file. It avoids `open`, which a test may have mocked."""
        weights, self._weights = self._weights, {}
        with FileIO(f"{self._folder}/{os.getpid()}.stacks", "a") as file:
            file.write(marshal.dumps(dict(weights)))

    def _sample(self) -> None:
        own, then = _thread.get_ident(), perf_counter()
        written = then
        while True:
            sleep(_INTERVAL)
            elapsed = perf_counter() - then
            self._add_threads(own, elapsed)
            if then - written > _WRITE_INTERVAL:  # A forked worker ends without running `atexit`.
                self.write()
                written = then
            then = perf_counter()

    def _add_threads(self, own: int, weight: float) -> None:
        for thread, frame in sys._current_frames().items():  # noqa: SLF001
            if thread != own and not frame.f_code.co_filename.endswith(_WAITING):
                # Python switches threads as it enters a function, before that has done any of the work.
                is_entering = frame.f_lasti < 0 or frame.f_code.co_code[frame.f_lasti] == _RESUME
                self._add(frame.f_back if is_entering else frame, weight)

    def _add(self, frame: FrameType | None, weight: float) -> None:
        is_set_up, installed, lines = False, "", dict[tuple[str, int], None]()
        while frame:
            file = frame.f_code.co_filename
            if path := self._find_path(file):
                lines[path, frame.f_lineno or frame.f_code.co_firstlineno] = None
            elif file.endswith(_SET_UP):
                is_set_up = True
            elif not installed and "site-packages" in file:
                installed = file
            frame = frame.f_back
        stack = is_set_up, installed, tuple(lines)
        self._weights[stack] = self._weights.get(stack, 0) + weight

    def _find_path(self, file: str) -> str:
        """Return a file's path within the project, or nothing if it is not the project's."""
        if file not in self._paths:
            full = os.path.abspath(file)
            is_ours = full.startswith(self._root) and full.endswith(".py") and not any(map(full.__contains__, _FOREIGN))
            self._paths[file] = full[len(self._root) :] if is_ours else ""
        return self._paths[file]


def _start() -> None:
    sampler = Sampler(os.environ[ROOT])
    atexit.register(sampler.write)
    if os.environ.get(COUNTS_LINES):
        sys.settrace(sampler.count_lines)  # type: ignore[arg-type]
    else:
        sampler.start_sampling()
        os.register_at_fork(after_in_child=sampler.start_sampling)


if __name__ == "sitecustomize":
    _start()
