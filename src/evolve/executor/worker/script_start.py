"""Makes a script's start, up to its entry point, serve many jobs.

It can if a fork taken there is just what each of those jobs would have made by itself. The scorer's process has no
candidate yet, so any use of a target ends the attempt. The worker checks that no file was written.
"""

import gc
import linecache
import os
import random
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any

from evolve.executor.worker import processes
from evolve.executor.worker.child import SEED_FUNCTIONS, ChildTask, reseed
from evolve.executor.worker.files import is_within
from evolve.executor.worker.preload import find_fork_hazard
from evolve.executor.worker.separation.modules import ProjectModules
from evolve.executor.worker.templates import refuse, serve_copies

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_VARYING_NAMES = re.compile(rb"\b(?:now|utcnow|today|getpid|getrusage|times|localtime|gmtime|ctime)\(")
"""These calls give another value in each run, and cannot all be wrapped."""
_SEEDED_STATE = re.compile(r"[^(]*\bRandomState\((?:seed=)?(\w+)\)\s*(?:#.*\s*)?")
_STATE_FUNCTIONS = {"random": "getstate", "numpy.random": "get_state", "torch": "get_rng_state"}


class ReusedStart:
    """Watches a script's start for anything that would differ from job to job, and becomes a template if nothing does.

    `control` and `result` are as in `serve_copies`.
    """

    def __init__(self, view: str, writable: Sequence[str], control: int, result: int) -> None:
        self._view, self._writable, self._control, self._result = view, writable, control, result

    def watch(self) -> None:
        """Begin to watch, just before the script's first line."""
        self._modules = ProjectModules(self._view)
        self._wrapped: list[tuple[Any, str, object, object]] = []
        self._is_watching = True
        self._descriptors = _identify_descriptors()
        self._mappings = set(self._list_changing_mappings())
        self._states = {name: _read_state(name) for name in SEED_FUNCTIONS if name in sys.modules}
        self._seeded: set[str] = set()
        for name in self._states:
            self._wrap(sys.modules[name], SEED_FUNCTIONS[name], self._note_seeding(name))
        for owner, name in ((os, "urandom"), (os, "getrandom"), (random, "_urandom"), (random.Random, "seed")):
            self._wrap(owner, name, self._note_entropy)
        for name in _CLOCKS:
            self._wrap(time, name, self._note_clock)
            self._wrap(time, f"{name}_ns", self._note_clock)
        self._wrap(sys.modules.get("timeit"), "default_timer", self._note_clock)
        # A pool's new Pythons would find no candidate, and the pool would replace them until the timeout.
        self._wrap(import_module("_posixsubprocess"), "fork_exec", self._note_process)

    def wait(self) -> ChildTask:
        """End this process if the start cannot be reused. Otherwise, return in a new process for each task."""
        self._is_watching = False
        for owner, name, real, wrapper in self._wrapped:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, real)
        if obstacle := next(self._list_obstacles(), None):
            refuse(self._result, obstacle)
        state, folder = random.getstate(), os.getcwd()
        # A start may seed a generator for a while, and then put back the state that came from the job's seed.
        seeded = {name for name in self._seeded if _read_state(name) != self._states[name]}
        gc.freeze()  # A collection in a copy would otherwise copy every page that holds an object.
        task = serve_copies(self._control, self._result)
        random.setstate(state)  # Python seeds it anew in a forked process.
        reseed(task.job.seed, except_for=seeded)
        os.chdir(folder)  # It is a new folder if an earlier job moved or removed it.
        return task

    def _list_obstacles(self) -> Iterator[str]:
        if any(self._has_drawn(name) for name in SEED_FUNCTIONS if name in sys.modules):
            yield "it draws random numbers"
        if processes.has_started_processes():
            yield "it starts processes"
        if any(signal.getitimer(each)[0] for each in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
            yield "it sets a timer"
        if _identify_descriptors() != self._descriptors:
            yield "it leaves a file open"
        if set(self._list_changing_mappings()) - self._mappings:
            yield "it maps memory that a job could change"
        for module in self._modules.loaded().values():
            with open(str(module.__file__), "rb") as file:
                if _VARYING_NAMES.search(file.read()):
                    yield "it may read the date or the process's id"
        if hazard := find_fork_hazard():
            yield hazard

    def _has_drawn(self, name: str) -> bool:
        """Tell whether a global generator's state has come to depend on the job's seed."""
        return name not in self._seeded and self._states.get(name) != _read_state(name)

    def _list_changing_mappings(self) -> Iterator[str]:
        """Yield the mapped memory that a fork does not keep apart: what is shared, or comes from a writable file."""
        with open("/proc/self/maps", errors="surrogateescape") as mappings:
            for line in mappings:
                _, rights, _, _, _, *path = line.rstrip("\n").split(maxsplit=5)
                is_library = not path or "site-packages" in path[0] or is_within(path[0], sys.base_prefix)
                is_writable = not is_library and any(is_within(path[0], folder) for folder in self._writable)
                if (rights[1], rights[3]) == ("w", "s") or (is_writable and not _is_read_only(path[0])):
                    yield line

    def _wrap(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        """Have `note` called with the arguments of each call to a function, until the watch ends."""
        if (real := getattr(owner, name, None)) is None:
            return

        @wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching:
                note(*args, *kwargs.values())
            return real(*args, **kwargs)

        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name, real, wrapper))

    def _note_seeding(self, name: str) -> Callable[..., None]:
        def note(seed: object = None, *others: object) -> None:
            if seed is None or self._has_drawn(name):
                refuse(self._result, "it draws random numbers")
            self._seeded.add(name)

        return note

    def _note_entropy(self, first: object = None, seed: object = None, *others: object) -> None:
        is_seeded = seed is not None and isinstance(first, random.Random)
        if not (is_seeded or _is_making_a_seeded_state(sys._getframe(2))):
            refuse(self._result, "it makes a random generator with no seed")

    def _note_clock(self, *arguments: object) -> None:
        """Object to a reading that the project's code takes. A library's is for its own timeouts and logs."""
        # The code of a dataclass's `__init__` has no file, but its globals do.
        frame = sys._getframe(2)
        if any(map(self._modules.path_of_file, (frame.f_code.co_filename, frame.f_globals.get("__file__")))):
            refuse(self._result, "it reads a clock")

    def _note_process(self, *arguments: object) -> None:
        refuse(self._result, "it starts processes")


def _is_making_a_seeded_state(frame: FrameType) -> bool:
    """Tell whether random bytes are for NumPy's `RandomState(number)`, which draws some and then discards them."""
    while frame.f_back and frame.f_globals is vars(random):
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if not (call := _SEEDED_STATE.fullmatch(line)):
        return False
    return call[1].isdecimal() or isinstance(frame.f_locals.get(call[1], frame.f_globals.get(call[1])), int)


def _read_state(name: str) -> object:
    """Return the state of a global generator, in a form that can be compared."""
    if not (read := getattr(sys.modules[name], _STATE_FUNCTIONS[name], None)):
        return None
    state = read()
    return [each.tolist() if hasattr(each, "tolist") else each for each in state]


def _identify_descriptors() -> dict[int, tuple[int, int]]:
    """Return the file that each open descriptor stands for."""
    statuses = {descriptor: os.fstat(descriptor) for descriptor in processes.list_descriptors()}
    return {descriptor: (status.st_dev, status.st_ino) for descriptor, status in statuses.items()}


def _is_read_only(path: str) -> bool:
    return os.path.exists(path) and bool(os.statvfs(path).f_flag & os.ST_RDONLY)
