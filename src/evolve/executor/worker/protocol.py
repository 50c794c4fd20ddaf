"""The messages between the coordinator and a worker: one JSON object a line.

`Start` is answered by `Ready`, then each `Job` or `Shell` by one `Evaluation`. `Cancel` has no answer of its own.
Fields are written and checked by their annotations, so a new one needs no code here.
"""

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from evolve.program import Evaluation, Job

MAX_JOB_BYTES = 64 << 20
MAX_REQUEST_BYTES = 2 * MAX_JOB_BYTES
MAX_ANSWER_BYTES = 32 << 20

Level = Literal["namespaces", "floor", "seatbelt", "container", "none"]


@dataclass(frozen=True, kw_only=True)
class ResourceLimits:
    """The limits of one evaluation that are not settings."""

    processes: int = 512
    output_mb: int = 256
    disk_mb: int = 4096
    sample_seconds: float = 0.02
    """How often memory and processes are looked at."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """All that a worker needs for its life. Paths are absolute and on the worker's machine, unless said otherwise."""

    root: str
    """Where the user has the project. It need not exist; paths under it are led into the view."""
    folder: str = ""
    """For the worker's own files. It is emptied first."""
    project: str | None = None
    """The files that each evaluation starts from. The worker never changes them."""
    home: str | None = None
    """The same for its home folder."""
    packages: str | None = None
    linked: tuple[str, ...] = ()
    """Large files that are read in their place under `root`, relative to it."""
    script: str = ""
    module: str | None = None
    arguments: tuple[str, ...] = ()
    cwd: str = "."
    import_paths: tuple[str, ...] = ()
    entry_point: str = ""
    libraries: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    """The names of the worker's variables whose values are masked."""
    level: Level = "none"
    network: bool = False
    read_paths: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    """The real paths of the secrets within `read_paths` and the import paths, which stay unreadable."""
    gpu: bool = False
    cores: tuple[int, ...] = ()
    memory_mb: int = 4096
    limits: ResourceLimits = field(default_factory=ResourceLimits)

    @property
    def tree_folder(self) -> str:
        """Stands for `/` around the view, so that `../data` can lead where it does for the user."""
        return os.path.join(self.folder, "tree")

    @property
    def view_folder(self) -> str:
        return self.tree_folder + self.root

    @property
    def home_folder(self) -> str:
        return os.path.join(self.folder, "home")


@dataclass(frozen=True, kw_only=True)
class Ready:
    notices: tuple[str, ...] = ()
    """Lines for the user, where the worker had to take a slower way."""


@dataclass(frozen=True, kw_only=True)
class Shell:
    """A command to run at the top of the view. What it writes stays."""

    arguments: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 3600
    stdin: str = ""
    stdout: str = ""
    """Files in the view, to stand for those streams."""


@dataclass(frozen=True)
class Cancel:
    """Ends the running job, if there is one."""


Message = Start | Ready | Job | Shell | Cancel | Evaluation
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


class ProtocolError(Exception):
    """Bytes that are no message. The text completes "it sent ..."."""


class Lines:
    """Cuts chunks of bytes into lines of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._searched = 0

    def add(self, chunk: bytes) -> None:
        self._buffer += chunk

    def take(self) -> bytes | None:
        end = self._buffer.find(b"\n", self._searched)
        if (len(self._buffer) if end < 0 else end) > self._limit:
            raise ProtocolError(f"a message past the limit of {self._limit:,} bytes")
        if end < 0:
            self._searched = len(self._buffer)
            return None
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        self._searched = 0
        return line


def encode(message: Message) -> bytes:
    """One line. NaN and infinity are written as Python's `json` reads them."""
    return json.dumps({"type": type(message).__name__, "fields": message}, default=_plain).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        envelope = json.loads(line)
        message: Message = _reader(_TYPES[envelope["type"]])(envelope["fields"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from error
    return message


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    return {each.name: getattr(value, each.name) for each in fields(value)}


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """A function that turns parsed JSON into a `kind`, or raises."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        readers = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}
        return lambda value: kind(**{name: readers[name](item) for name, item in _checked(value, dict).items()})
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (Union, UnionType):
        (present,) = (_reader(each) for each in arguments if each is not type(None))
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        return lambda value: tuple(map(_reader(arguments[0]), _checked(value, list)))
    if origin is Mapping:
        return lambda value: {key: _reader(arguments[1])(item) for key, item in _checked(value, dict).items()}
    if kind is bytes:
        return base64.b64decode
    return lambda value: _checked(value, int | float if kind is float else kind)


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind}")
    return value


class Channel:
    """Raises `EOFError` once the other end has gone."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming = incoming
        self.outgoing = outgoing
        self._lines = Lines(MAX_REQUEST_BYTES)

    @classmethod
    def from_standard_streams(cls) -> "Channel":
        """Take over standard input and output, so that nothing that a library prints or reads touches them."""
        channel = cls(os.dup(0), os.dup(1))
        empty = os.open(os.devnull, os.O_RDONLY)
        os.dup2(empty, 0)
        os.close(empty)
        os.dup2(2, 1)
        return channel

    def send(self, message: Message) -> None:
        rest = memoryview(encode(message))
        try:
            while rest:
                rest = rest[os.write(self.outgoing, rest) :]
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> Message:
        while (message := self.buffered()) is None:
            self.fill()
        return message

    def buffered(self) -> Message | None:
        line = self._lines.take()
        return None if line is None else decode(line)

    def fill(self) -> None:
        try:
            chunk = os.read(self.incoming, 1 << 16)
        except ConnectionError as error:
            raise EOFError from error
        if not chunk:
            raise EOFError
        self._lines.add(chunk)

    def close(self) -> None:
        os.close(self.incoming)
        os.close(self.outgoing)
