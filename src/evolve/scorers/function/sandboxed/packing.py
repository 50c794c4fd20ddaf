"""Turns a call into bytes. The tap imports a copy of this file, so it imports nothing of Evolve.

The bytes are two pickles, compressed: the temporary files that the call has paths to, and the call.
"""

import io
import os
import pickle
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PosixPath
from types import FunctionType
from typing import Any

MAX_CALL_BYTES, _MOST_FILES = 32 << 20, 200
RECORDED = "recorded"
"""The temporary folder where kept files are put back."""
Files = dict[str, bytes | None]
"""By their paths in that folder. A folder has no content."""


@dataclass(frozen=True, slots=True)
class KeptPath:
    """Stands for a path while a call is varied, since a changed one would lead nowhere."""

    kind: type
    path: str

    def __fspath__(self) -> str:
        return os.path.join(tempfile.gettempdir(), RECORDED, self.path)


def pack(call: object, namespace: Mapping[str, Any], module: str) -> bytes:
    """What belongs to the target's module is named, so that each version of it supplies its own."""
    import cloudpickle

    markers = {id(value): name for name, value in namespace.items() if type(value) is object}
    is_main, keeper = namespace.get("__name__") == "__main__", _Keeper()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_paths = False

        def reducer_override(self, value: Any) -> Any:
            from pkgutil import resolve_name

            self.has_paths |= type(value) in (PosixPath, KeptPath)
            name = markers.get(id(value))
            if is_main and isinstance(value, type | FunctionType) and value.__module__ == "__main__":
                name = value.__name__ if value.__name__ in namespace else None
            return (resolve_name, (f"{module}:{name}",)) if name else super().reducer_override(value)

    (plain := Pickler(buffer := _Bounded())).dump(call)
    if plain.has_paths or os.fsencode(keeper.temporary) in buffer.getvalue():  # Looking at every object is slow.
        type("Keeping", (Pickler,), {"persistent_id": keeper.kept})(buffer := _Bounded()).dump(call)
    return zlib.compress(pickle.dumps(keeper.files) + buffer.getvalue(), 1)


def files_at(root: Path, name: str) -> Files:
    """A file, or a folder with all that is in it, under that name."""
    found = [each for each in (root, *islice(root.rglob("*"), _MOST_FILES)) if each.is_file() or each.is_dir()]
    if len(found) > _MOST_FILES or sum(each.stat().st_size for each in found) > MAX_CALL_BYTES:
        raise OverflowError(f"{root.name} has more than {_MOST_FILES} files or {MAX_CALL_BYTES >> 20} MiB")
    return {str(name / each.relative_to(root)): each.read_bytes() if each.is_file() else None for each in sorted(found)}


class _Keeper:
    """Keeps the whole of a test's `tmp_path`, since a file there may name its neighbours."""

    def __init__(self) -> None:
        self.temporary = os.path.join(tempfile.gettempdir(), "")
        self.files: Files = {}

    def kept(self, value: Any) -> tuple[bool, str] | None:
        """Whether it is text, and its path among the `files`."""
        if type(value) not in (str, PosixPath, KeptPath) or not (path := os.fspath(value)).startswith(self.temporary):
            return None
        parts = Path(path).relative_to(self.temporary).parts
        depth = 3 if path.startswith(f"{self.temporary}pytest-of-") else 2 if parts[:1] == (RECORDED,) else 1
        if ".." in parts or len(parts) < depth or not os.path.exists(root := Path(self.temporary, *parts[:depth])):
            return None
        if root.name not in self.files:
            self.files |= files_at(root, root.name)
        return str in (type(value), getattr(value, "kind", None)), "/".join(parts[depth - 1 :])


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_CALL_BYTES:
            raise OverflowError(f"the arguments are larger than {MAX_CALL_BYTES >> 20} MiB")
        return super().write(data)
