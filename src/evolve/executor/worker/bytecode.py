"""Keeps compiled code in the worker's memory, for the project's files and for libraries that have none on disk.

A view keeps no `__pycache__`, since a candidate could poison it. The code here is used only for the very bytes that it
came from, so it can never be stale, and no process that runs a candidate supplies any of it.
"""

import gc
import marshal
import mmap
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from types import CodeType
from typing import IO, Any

from evolve.executor.worker.files import is_within

_MISS_LIST_BYTES = 1 << 18


class BytecodeCache:
    """The compiled code of source files, which the worker keeps in memory for its children."""

    def __init__(self, view: str) -> None:
        self._view = view
        self._compiled: dict[str, tuple[bytes, CodeType] | None] = {}
        self._libraries: dict[str, tuple[bytes, bytes]] = {}
        """The hash of each file's source, and its marshalled code, which takes little memory."""
        self._misses = mmap.mmap(-1, _MISS_LIST_BYTES)
        """Shared with the child, which lists there the files that it had to compile."""

    def install(self) -> None:
        """Make imports use the cache, and list the files that the cache lacks. Children inherit this."""
        compile_source = SourceFileLoader.source_to_code

        def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
            if (known := self._compiled.get(path)) and known[0] == data and not more and not options:
                return known[1]
            if (kept := self._libraries.get(path)) and not more and not options and kept[0] == source_hash(data):
                return marshal.loads(kept[1])
            if path not in self._compiled and is_within(str(path), self._view):
                with suppress(ValueError):  # The list is full.
                    self._misses.write(os.fsencode(path) + b"\n")
            return compile_source(loader, data, path, *more, **options)

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]

    @contextmanager
    def record_libraries(self, file: IO[bytes]) -> Iterator[None]:
        """Write to `file` what a template compiles in the block, for the worker's `read_libraries`."""
        compile_source, compiled = SourceFileLoader.source_to_code, {}

        def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
            code = compile_source(loader, data, path, *more, **options)
            if type(data) is bytes and type(path) is str and not (more or options or path in self._libraries):
                compiled[path] = (source_hash(data), marshal.dumps(code))
            return code

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            SourceFileLoader.source_to_code = compile_source  # type: ignore[method-assign]
            file.write(marshal.dumps(compiled))
            compiled.clear()

    def read_libraries(self, file: IO[bytes]) -> None:
        """Add what `record_libraries` wrote, if it got that far."""
        file.seek(0)
        with suppress(EOFError, ValueError, TypeError):
            self._libraries.update(marshal.loads(file.read()))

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
