"""Imports libraries in advance, so that each forked child starts quickly, and finds out whether forking is safe."""

import gc
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

_THREAD_EXIT_SECONDS = 0.2


def preload(libraries: Sequence[str], is_own: Callable[[str], bool]) -> str | None:
    """Import the libraries.

    Return the reason why this process can no longer be forked, or `None`. `is_own` tells whether a file belongs to
    the project.
    """
    guard = _ProjectImportGuard(is_own)
    sys.meta_path.insert(0, guard)
    gc.disable()  # Nearly all that an import makes stays, so collections would only slow it.
    try:
        for library in libraries:
            guard.library = library
            with suppress(BaseException):  # The child meets the same failure, with the user's traceback.
                _import(library)
        if "numpy" in sys.modules:
            with suppress(Exception):
                import_module("numpy.random")
    finally:
        gc.enable()
        sys.meta_path.remove(guard)
    return guard.fork_hazard or find_fork_hazard()


def _import(name: str) -> None:
    """Import a module, unless its package gives something else under that name, which the import would replace."""
    package, _, last = name.rpartition(".")
    if not package:
        import_module(name)
    elif find_spec(name):
        __import__(package, fromlist=[last])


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


def find_fork_hazard() -> str | None:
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
