"""Turns a call into bytes.

The call recorder imports a copy of this file, so it must import nothing of Evolve. The bytes are two pickles,
compressed: the temporary files that the call has paths to, and the call. If the call was given generators, two more
follow in the same way, for the items that it took from them.
"""

import copy
import io
import os
import pickle
import re
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PosixPath
from pkgutil import resolve_name
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from evolve.scorers.function.sandboxed.constants import name_constant
else:
    from _evolve_constants import name_constant

MAX_CALL_BYTES = 32 << 20
_MAX_FILES = 200
_MAX_ROWS, _MAX_ANSWERS = 20_000, 1000
_STAND_INS = "evolve.scorers.function.sandboxed.stand_ins"
LOCKS = (type(threading.Lock()), type(threading.RLock()))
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


_can_be_pickled: dict[type, bool] = {}


def pack(call: object, namespace: Mapping[str, Any], module: str) -> bytes:
    """Pickle and compress a call, together with the temporary files that it refers to.

    Constants, and definitions of the target's module, are stored by name, so that each version supplies its own. What
    cannot be pickled, such as a lock or a mock, is stored as a stand-in.
    """
    import cloudpickle

    markers = {id(value): name for name, value in namespace.items() if type(value) is object}
    is_main, collector = namespace.get("__name__") == "__main__", _FileCollector()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_paths = False

        def reducer_override(self, value: Any) -> Any:
            self.has_paths |= type(value) in (PosixPath, KeptPath)
            name = markers.get(id(value))
            if is_main and isinstance(value, type | FunctionType) and value.__module__ == "__main__":
                name = value.__name__ if value.__name__ in namespace else None
            if name:
                return resolve_name, (f"{module}:{name}",)
            if name := name_constant(value, module):
                return resolve_name, (name,)
            is_known = issubclass(type(value), type | FunctionType) or type(value) in self.dispatch_table
            return (not is_known and _reduce_live_object(value)) or super().reducer_override(value)

    buffer = _BoundedBuffer()
    plain = Pickler(buffer)
    plain.dump(call)
    if plain.has_paths or os.fsencode(collector.temporary) in buffer.getvalue():  # Looking at every object is slow.
        buffer = _BoundedBuffer()
        type("PathPickler", (Pickler,), {"persistent_id": collector.collect})(buffer).dump(call)
    return zlib.compress(pickle.dumps(collector.files) + buffer.getvalue(), 1)


def mark_stream(number: int) -> object:
    """Return what takes the place of a generator in a call whose items `join_streams` adds later."""
    return _Reference("open_stream", (number,))


def join_streams(call: bytes, streams: bytes) -> bytes:
    """Join a packed call and the packed lists of the items of its generators."""
    return zlib.compress(zlib.decompress(call) + zlib.decompress(streams), 1)


def is_mock(value: object) -> bool:
    """Return whether the value comes from `unittest.mock`."""
    return (mock := sys.modules.get("unittest.mock")) is not None and issubclass(type(value), mock.NonCallableMock)


def dump_database(value: Any) -> list[str] | None:
    """Return the statements that rebuild an SQLite connection's database, or `None` for any other value."""
    if not (sqlite3 := sys.modules.get("sqlite3")) or not issubclass(type(value), sqlite3.Connection):
        return None
    factory, value.row_factory = value.row_factory, None
    try:
        statements = list(islice(value.iterdump(), _MAX_ROWS))
    finally:
        value.row_factory = factory
    if len(statements) == _MAX_ROWS:
        raise OverflowError(f"a database has more than {_MAX_ROWS:,} rows")
    return statements


@dataclass(frozen=True)
class _Reference:
    """Pickles as something of `stand_ins.py`, or as a call of it, without importing that module."""

    name: str
    arguments: tuple[Any, ...] | None = None

    def __call__(self) -> None:
        """Do nothing. Pickle only requires that what it is to call is callable."""

    def __reduce__(self) -> Any:
        if self.arguments is None:
            return resolve_name, (f"{_STAND_INS}:{self.name}",)
        return _Reference(self.name), self.arguments


def _reduce_live_object(value: Any) -> tuple[Any, ...] | None:
    """Return how to pickle a stand-in for the value, or `None` if it needs none."""
    if _is_blank(value):
        return object.__new__, (type(value),)
    if _can_be_pickled.get(kind := type(value)):
        return None
    if kind is re.Match:
        return _reduce_match(value)
    if kind in LOCKS:
        return _Reference("make_lock"), (kind is LOCKS[1],)
    if kind is threading.local:
        return _Reference("make_thread_local"), (dict(vars(value)),)
    if is_mock(value):  # The state is separate because it may refer to the mock.
        return _Reference("MockStandIn"), ("",), {"__mock__": _Reference("MockSpec", _describe_mock(value))}
    if (statements := dump_database(value)) is not None:
        return _Reference("make_database"), (statements, value.row_factory, value.isolation_level)
    try:
        _can_be_pickled[kind] = not issubclass(kind, threading.Thread) and bool(value.__reduce_ex__(4))
    except TypeError:
        _can_be_pickled[kind] = False
    return None if _can_be_pickled[kind] else (_Reference("Unrecorded"), (kind.__name__,))


def _is_blank(value: Any) -> bool:
    """Return whether the constructor has yet to fill this object, so that its own way to be pickled would fail."""
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and kind.__dictoffset__ and not hasattr(kind, "__slots__")
    # A compiled class may keep its state outside `__dict__`, so only methods that are written in Python count.
    methods = (kind.__reduce__, getattr(kind, "__setstate__", None))
    return bool(is_plain and not vars(value) and any(isinstance(each, FunctionType) for each in methods))


def _reduce_match(match: re.Match[Any]) -> tuple[Any, ...]:
    """Return the call of its pattern that gives the match again."""
    for start in (match.pos, match.start()):
        for find in (match.re.match, match.re.fullmatch, match.re.search):
            if (again := find(match.string, start, match.endpos)) and again.regs == match.regs:
                return find, (match.string, start, match.endpos)
    return _Reference("Unrecorded"), ("Match",)


def _describe_mock(value: Any) -> tuple[Any, ...]:
    """Return the fields of a `MockSpec`. The public attributes of a mock would change it by being read."""
    mock, state = sys.modules["unittest.mock"], vars(value)
    effect, result = value.side_effect, state.get("_mock_return_value", mock.DEFAULT)
    answers, function = [] if result is mock.DEFAULT else [result], state["_mock_wraps"]
    if isinstance(effect, BaseException) or (isinstance(effect, type) and issubclass(effect, BaseException)):
        answers = [effect]
    elif isinstance(effect, Iterator):
        answers = list(islice(copy.copy(effect), _MAX_ANSWERS))
    elif effect is not None:
        function = effect
    members = {name: each for name, each in state["_mock_children"].items() if is_mock(each)}
    members |= {name: each for name, each in state.items() if not name.startswith(("_", "method_calls"))}
    name = value._extract_mock_name()  # noqa: SLF001
    return name, issubclass(type(value), mock.AsyncMock), answers, function, members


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
            depth = 4 if parts[2:3] and parts[2].startswith("popen-") else 3  # pytest-xdist adds a folder.
        elif parts[:1] == (RECORDED,):
            depth = 2
        else:
            depth = 1
        if ".." in parts or len(parts) < depth or not os.path.exists(root := Path(self.temporary, *parts[:depth])):
            return None
        if depth == 1 and any(root in Path(each).parents for each in sys.path):
            return None  # It holds installed code, whose path is in every function that is pickled by value.
        if root.name not in self.files:
            self.files |= read_files(root, root.name)
        return str in (type(value), getattr(value, "kind", None)), "/".join(parts[depth - 1 :])


class _BoundedBuffer(io.BytesIO):
    """A buffer that raises `OverflowError` rather than grow beyond `MAX_CALL_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_CALL_BYTES:
            raise OverflowError(f"the arguments are larger than {MAX_CALL_BYTES >> 20} MiB")
        return super().write(data)
