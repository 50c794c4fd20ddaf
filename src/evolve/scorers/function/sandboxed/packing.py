"""Turns a call into bytes.

The call recorder imports a copy of this file, so it must import nothing of Evolve. The bytes are two pickles,
compressed: the temporary files that the call has paths to, and the call.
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

MAX_CALL_BYTES = 32 << 20
_MAX_FILES = 200
RECORDED = "recorded"
"""The name of the temporary folder to which recorded files are restored."""
Files = dict[str, bytes | None]
"""The content of each file by its path in that folder, with `None` for a folder."""


@dataclass(frozen=True, slots=True)
class KeptPath:
    """Replaces a recorded path while new inputs are made from a call, since an altered path would name no file."""

    kind: type
    path: str

    def __fspath__(self) -> str:
        return os.path.join(tempfile.gettempdir(), RECORDED, self.path)


def pack(call: object, namespace: Mapping[str, Any], module: str) -> bytes:
    """Pickle and compress a call, together with the temporary files that it refers to.

    Sentinels and definitions of the target's module are stored by name, so that each version supplies its own.
    """
    import cloudpickle

    markers = {id(value): name for name, value in namespace.items() if type(value) is object}
    is_main, collector = namespace.get("__name__") == "__main__", _FileCollector()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_paths = False

        def reducer_override(self, value: Any) -> Any:
            from pkgutil import resolve_name

            self.has_paths |= type(value) in (PosixPath, KeptPath)
            name = markers.get(id(value))
            if is_main and isinstance(value, type | FunctionType) and value.__module__ == "__main__":
                name = value.__name__ if value.__name__ in namespace else None
            return (resolve_name, (f"{module}:{name}",)) if name else super().reducer_override(value)

    buffer = _BoundedBuffer()
    plain = Pickler(buffer)
    plain.dump(call)
    if plain.has_paths or os.fsencode(collector.temporary) in buffer.getvalue():  # Looking at every object is slow.
        buffer = _BoundedBuffer()
        type("PathPickler", (Pickler,), {"persistent_id": collector.collect})(buffer).dump(call)
    return zlib.compress(pickle.dumps(collector.files) + buffer.getvalue(), 1)


def read_files(root: Path, name: str) -> Files:
    """Read a file, or a folder with everything in it, and return the contents under `name`.

    Raises `OverflowError` if there are too many files or bytes.
    """
    found = [each for each in (root, *islice(root.rglob("*"), _MAX_FILES)) if each.is_file() or each.is_dir()]
    if len(found) > _MAX_FILES or sum(each.stat().st_size for each in found) > MAX_CALL_BYTES:
        raise OverflowError(f"{root.name} has more than {_MAX_FILES} files or {MAX_CALL_BYTES >> 20} MiB")
    return {str(name / each.relative_to(root)): each.read_bytes() if each.is_file() else None for each in sorted(found)}


class _FileCollector:
    """Collects the temporary files that a call refers to.

    It takes the whole of a test's `tmp_path`, since one file there may refer to another.
    """

    def __init__(self) -> None:
        self.temporary = os.path.join(tempfile.gettempdir(), "")
        self.files: Files = {}

    def collect(self, value: Any) -> tuple[bool, str] | None:
        """Collect the files at a temporary path, and return whether it is a `str` and its place among `files`.

        Any other value gives `None`.
        """
        if type(value) not in (str, PosixPath, KeptPath) or not (path := os.fspath(value)).startswith(self.temporary):
            return None
        parts = Path(path).relative_to(self.temporary).parts
        if path.startswith(f"{self.temporary}pytest-of-"):
            depth = 3
        elif parts[:1] == (RECORDED,):
            depth = 2
        else:
            depth = 1
        if ".." in parts or len(parts) < depth or not os.path.exists(root := Path(self.temporary, *parts[:depth])):
            return None
        if root.name not in self.files:
            self.files |= read_files(root, root.name)
        return str in (type(value), getattr(value, "kind", None)), "/".join(parts[depth - 1 :])


class _BoundedBuffer(io.BytesIO):
    """A buffer that raises `OverflowError` rather than grow beyond `MAX_CALL_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_CALL_BYTES:
            raise OverflowError(f"the arguments are larger than {MAX_CALL_BYTES >> 20} MiB")
        return super().write(data)
