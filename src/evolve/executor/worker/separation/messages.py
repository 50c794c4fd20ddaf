"""What the scorer's process sends to the candidate's.

A reply is a JSON object. It has a `value`, an `error` or a `refusal`, or it is a `callback` that asks the scorer to
do something first. It may add `seconds`, `changes`, `variables`, `printed`, `facts`, `released` and `pid`.
"""

import json
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

INTERRUPT = signal.SIGURG
"""The signal that makes the candidate give up a call. Any other process ignores it."""
_encode = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode


class Call(NamedTuple):
    """One operation on a target, or on an object that a target gave."""

    target: Any
    """A handle, or a target's path and name."""
    operation: str
    values: Any = ()
    """The arguments and then the keywords' values: a list if they are all scalars, or else their pickles."""
    count: int = 0  # type: ignore[assignment]
    keywords: tuple[str, ...] = ()
    changeable: Sequence[tuple[int, int]] = ()
    """The ranges of pickled objects whose changes are part of the answer."""
    allows_live: bool = False
    captures_output: bool = False
    reads_cpu: bool = False
    updates: dict[str, Any] | None = None
    """What has changed in the scorer's process: its `environment`, `modules`, `variables` and `generators`."""


class Environment(NamedTuple):
    """The settings of the scorer's interpreter that the candidate's takes over."""

    folder: str
    import_paths: list[str]
    arguments: list[str]
    variables: dict[str, str]
    recursion_limit: int
    main: tuple[str | None, str | None]
    """The path and the package of the main module."""


def encode_reply(reply: dict[str, Any]) -> bytes:
    """Return a reply as JSON."""
    return _encode(reply).encode()
