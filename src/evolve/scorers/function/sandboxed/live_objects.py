"""The live objects of a test that has been stopped at a call. A case refers to them by their position."""

import io
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evolve.scorers.function.sandboxed.stand_ins import StandIn


class LiveObjects:
    """Holds the arguments of the call, and puts the files that are open among them back between two calls."""

    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self._files: dict[Any, tuple[int, int]] = {}
        """The position and the size of each open file. Forked processes share these."""

    def hold(self, arguments: Iterable[Any], parts: Iterable[Any]) -> None:
        """Keep the arguments, and note the state of those of their `parts` that are open files."""
        self.arguments = list(arguments)
        for file in (each for each in parts if isinstance(each, io.IOBase)):
            with suppress(OSError, ValueError):
                file.flush()
                if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    self._files[file] = os.lseek(file.fileno(), 0, os.SEEK_CUR), status.st_size

    def rewind_files(self) -> None:
        """Undo what an earlier process has read from the open files, or added to them."""
        for file, (position, size) in self._files.items():
            if file.writable():
                os.ftruncate(file.fileno(), size)
            os.lseek(file.fileno(), position, os.SEEK_SET)

    def flush_files(self) -> list[Path]:
        """Flush the files that are open for writing, and return their paths."""
        files = [each for each in self._files if not each.closed and each.writable()]
        for each in files:
            each.flush()
        return [Path(f"/proc/self/fd/{each.fileno()}") for each in files]


live = LiveObjects()


class LiveArgument(StandIn):
    """Takes the place of a live argument while new inputs are made. It is callable, so that nothing varies it."""

    def __init__(self, position: int) -> None:
        self.__position__ = position

    def __call__(self) -> None:
        """Do nothing."""

    def __deepcopy__(self, memo: object = None) -> "LiveArgument":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return get_live_argument, (self.__position__,)


def get_live_argument(position: int) -> Any:
    """Return an argument of the call. Stored cases name this function."""
    return live.arguments[position]
