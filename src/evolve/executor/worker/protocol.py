"""The messages between the coordinator and a worker: one JSON object a line.

`Start` is answered by `Ready`, then each `Job` or `Shell` by one `Evaluation`. `Cancel` has no answer of its own.
Fields are written and checked by their annotations, so a new one needs no code here.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from evolve.program import Evaluation, Job
from evolve.serialization import from_plain, to_lossless_json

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
    """Where the user has the project. It need not exist; paths under it are redirected into the view."""
    folder: str = ""
    """For the worker's own files. It is emptied first."""
    project: str | None = None
    """The files that each evaluation starts from. The worker never changes them."""
    home: str | None = None
    """The files that each evaluation's home folder starts from."""
    packages: str | None = None
    linked: tuple[str, ...] = ()
    """Large files that are read in their place under `root`, relative to it."""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    """The folders that `project` lacks, each with the folder to move into its place. They are not restored."""
    script: str = ""
    module: str | None = None
    arguments: tuple[str, ...] = ()
    cwd: str = "."
    import_paths: tuple[str, ...] = ()
    entry_point: str = ""
    libraries: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    """The project's Python files that the script can reach, relative to `root`."""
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
        """The folder that stands for `/` around the view, so that `../data` leads where it does for the user."""
        return os.path.join(self.folder, "tree")

    @property
    def view_folder(self) -> str:
        """The worker's writable copy of the project."""
        return self.tree_folder + self.root

    @property
    def home_folder(self) -> str:
        """The home folder of evaluated code."""
        return os.path.join(self.folder, "home")


@dataclass(frozen=True, kw_only=True)
class Ready:
    """The worker's answer to `Start`."""

    notices: tuple[str, ...] = ()
    """Lines for the user, when the worker had to use a slower method."""


@dataclass(frozen=True, kw_only=True)
class Shell:
    """A command to run at the top of the view. What it writes stays."""

    arguments: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 3600
    stdin: str = ""
    stdout: str = ""
    """Files in the view to use as standard input and output."""


@dataclass(frozen=True)
class Cancel:
    """Ends the running job, if there is one."""


Message = Start | Ready | Job | Shell | Cancel | Evaluation
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


class ProtocolError(Exception):
    """Bytes that are no message. The text completes "it sent ..."."""


class LineBuffer:
    """A buffer that splits chunks of bytes into lines of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._searched = 0

    def add(self, chunk: bytes) -> None:
        """Append a chunk to the buffer."""
        self._buffer += chunk

    def take(self) -> bytes | None:
        """Remove and return the next whole line, or `None`. Raise `ProtocolError` if the line is too long."""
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
    """Return a message as one line of JSON. NaN and infinity are kept."""
    return to_lossless_json({"type": type(message).__name__, "fields": message}).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Read a message from one line, checking every field's type. Raise `ProtocolError` if it is malformed."""
    try:
        envelope = json.loads(line)
        message: Message = from_plain(_TYPES[envelope["type"]], envelope["fields"], strict=True)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from error
    return message


class Channel:
    """A blocking connection for messages over two descriptors. It raises `EOFError` once the other end has gone."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming = incoming
        self.outgoing = outgoing
        self._lines = LineBuffer(MAX_REQUEST_BYTES)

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
        """Write one message."""
        rest = memoryview(encode(message))
        try:
            while rest:
                rest = rest[os.write(self.outgoing, rest) :]
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> Message:
        """Wait for the next message, and return it."""
        while (message := self.take_buffered()) is None:
            self.fill()
        return message

    def take_buffered(self) -> Message | None:
        """Return the next message if all of it has already been read, and otherwise `None`."""
        line = self._lines.take()
        return None if line is None else decode(line)

    def fill(self) -> None:
        """Read one chunk into the buffer, waiting for it if needed."""
        try:
            chunk = os.read(self.incoming, 1 << 16)
        except ConnectionError as error:
            raise EOFError from error
        if not chunk:
            raise EOFError
        self._lines.add(chunk)

    def close(self) -> None:
        """Close both descriptors."""
        os.close(self.incoming)
        os.close(self.outgoing)
