"""Imports libraries and compiles the project once, so that each forked child starts quickly.

A view keeps no `__pycache__`, since a candidate could poison it. The code is held in the worker's memory instead,
and is used only for the very bytes that it came from, so it can never be stale.
"""

import gc
import mmap
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from evolve.executor.worker.files import is_within

_THREAD_EXIT_SECONDS = 0.2

_MISS_LIST_BYTES = 1 << 18


def preload(libraries: Sequence[str], is_own: Callable[[str], bool]) -> str | None:
    """Import the libraries.

    Return the reason why this process can no longer be forked, or `None`. `is_own` tells whether a file belongs to
    the project.
    """
    guard = _ProjectImportGuard(is_own)
    sys.meta_path.insert(0, guard)
    try:
        for library in libraries:
            guard.library = library
            with suppress(BaseException):  # The child meets the same failure, with the user's traceback.
                import_module(library)
        if "numpy" in sys.modules:
            with suppress(Exception):
                import_module("numpy.random")
    finally:
        sys.meta_path.remove(guard)
    return guard.fork_hazard or _find_fork_hazard()


class _ProjectImportGuard:
    """An import hook that refuses the user's own modules.

    If they were loaded before the fork, they would keep the original target.
    """

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self.library = ""
        self.fork_hazard: str | None = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec that the other finders give. Raise `ImportError` if it belongs to the project."""
        if path is not None and not any(map(self._is_own, path)):
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, path, target) if finder is not self and hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if name.partition(".")[0] != "evolve" and spec.origin and self._is_own(spec.origin):
                if name.partition(".")[0] != self.library.partition(".")[0]:
                    self.fork_hazard = f"{self.library} imports the project's own module {name}"
                raise ImportError(f"{name} belongs to the project")
            return spec
        return None


def _find_fork_hazard() -> str | None:
    """Return the reason why forking this process is unsafe, or `None`."""
    with open("/proc/self/maps", "rb") as maps:
        if b"/dev/nvidia" in maps.read():
            return "a library starts CUDA when it is imported"
    if "jax" in sys.modules:
        return "JAX does not survive a fork"
    # OpenBLAS stops its threads at a fork and starts them again on use, so only those that stay count.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            return "a library starts threads when it is imported"
        time.sleep(0.002)
    return None


class BytecodeCache:
    """The compiled code of the project's files, which the worker keeps in memory for its children."""

    def __init__(self, view: str) -> None:
        self._view = view
        self._compiled: dict[str, tuple[bytes, CodeType] | None] = {}
        self._misses = mmap.mmap(-1, _MISS_LIST_BYTES)
        """Shared with the child, which lists there the files that it had to compile."""

    def install(self) -> None:
        """Make imports in this child use the cache, and list the files that the cache lacks."""
        compile_source = SourceFileLoader.source_to_code

        def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
            if (known := self._compiled.get(path)) and known[0] == data and not more and not options:
                return known[1]
            if path not in self._compiled and is_within(str(path), self._view):
                with suppress(ValueError):  # The list is full.
                    self._misses.write(os.fsencode(path) + b"\n")
            return compile_source(loader, data, path, *more, **options)

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]

    def compile_missed_files(self) -> None:
        """Compile the files that the last child listed, without executing them.

        The worker calls this after it has restored the view.
        """
        misses = self._misses[: self._misses.find(b"\0")]
        self._misses[: len(misses)] = bytes(len(misses))
        for path in {os.fsdecode(line) for line in misses.splitlines()} - self._compiled.keys():
            if is_within(os.path.realpath(path), self._view) and os.path.isfile(path):
                self._compiled[path] = _compile(path)
        if misses:
            gc.freeze()


def _compile(path: str) -> tuple[bytes, CodeType] | None:
    """Return a file's source and its code, or `None` if it cannot be compiled."""
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source = file.read()
            return source, compile(source, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
