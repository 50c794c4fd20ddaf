"""Records some of the numbers that the targets work on, for the built-in proposer.

The result is JSON: by target and by function, `columns` of equal length under the expression that reads each, the
`groups` that rows were seen together in, and the names of the columns that are `arrays` or `truths`.
"""

import json
import keyword
import math
import numbers
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import Any

from evolve.program import Target

_MAX_CALLS = 40_000
_MAX_FUNCTIONS = 12
_MAX_COLUMNS = 32
_ROWS = 384
_BURST = 8
"""Calls with scalars are kept in runs of this many: a rule is often asked about each rival in turn."""


class SampleRecorder:
    """Records a sample of the numbers in the targets' calls.

    It calls `enough`, which should end the job, once more calls would add little.
    """

    def __init__(self, targets: Sequence[Target], view: str, seconds: float, enough: Callable[[], object]) -> None:
        self._targets = [(os.path.realpath(os.path.join(view, target.path)), target) for target in targets]
        self._seconds = seconds
        self._enough = enough
        self._left = _MAX_CALLS
        self._owners: dict[CodeType, _CallSample | None] = {}
        self._calls: dict[tuple[str, str], _CallSample] = {}

    def start(self) -> None:
        """Begin to trace calls. If no target can be called, call `enough` at once."""
        if any(target.kind in ("function", "class") for _, target in self._targets):
            self._until = time.monotonic() + self._seconds
            threading.settrace(self._on_call)
            sys.settrace(self._on_call)
        elif self._targets:
            self._enough()

    def finish(self) -> str:
        """Stop tracing, and return the sample as JSON. It is an empty string if there are no targets."""
        if not self._targets:
            return ""
        self.stop()
        tables: dict[str, dict[str, object]] = {}
        for (target, function), calls in list(self._calls.items()):
            tables.setdefault(target, {})[function] = calls.to_table()
        return json.dumps(tables)

    def stop(self) -> None:
        """Stop tracing calls."""
        threading.settrace(None)  # type: ignore[arg-type, unused-ignore]
        sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, value: object) -> Any:
        """Trace a frame further only if it is a target's, which keeps the rest of the scorer fast."""
        if time.monotonic() > self._until:
            self._enough()
        if frame.f_code not in self._owners:
            self._owners[frame.f_code] = self._find_sample(frame)
        if self._owners[frame.f_code] is None:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, value: object) -> Any:
        """Record a target's variables when it returns."""
        if event == "return" and (calls := self._owners[frame.f_code]):
            self._left -= 1
            with suppress(Exception):  # Reading an attribute may run the user's code.
                calls.add(frame)
            if self._left <= 0:
                self._enough()
        return self._on_event

    def _find_sample(self, frame: FrameType) -> "_CallSample | None":
        """Return the sample that a frame's calls belong in, or `None` if it is not part of a target."""
        code, path = frame.f_code, os.path.realpath(frame.f_code.co_filename)
        # Before Python 3.11, code does not know its qualified name.
        guessed = f"{type(frame.f_locals.get('self')).__name__}.{code.co_name}"
        names = getattr(code, "co_qualname", guessed).split(".")
        for place, target in self._targets:
            if place == path and target.name.partition("#")[0].rpartition(".")[2] in names:
                key = target.id, code.co_name
                if len(self._calls) < _MAX_FUNCTIONS:
                    self._calls.setdefault(key, _CallSample())
                return self._calls.get(key)
        return None


@dataclass(frozen=True)
class _Call:
    """The rows of numbers from one call, and the names of the columns that came from arrays."""

    rows: list[dict[str, float]]
    arrays: frozenset[str]


class _CallSample:
    """A uniform random sample of one function's calls, however many there are."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._bursts: list[list[_Call]] = []
        self._open: list[_Call] | None = None
        self._length = _BURST
        self._left = self._seen = 0

    def add(self, frame: FrameType) -> None:
        """Count a call, and record it if it falls in the sample."""
        if self._left <= 0:
            self._begin_burst()
        self._left -= 1
        if self._open is not None:
            self._open.append(self._read(frame))
            if self._open[-1].arrays:
                self._length, self._left = 1, 0

    def to_table(self) -> dict[str, object]:
        """Return the sample in the format that this module's docstring describes."""
        calls = [call for burst in self._bursts for call in burst]
        share = max(_BURST, _ROWS // max(1, len(calls)))
        rows = [(group, row) for group, burst in enumerate(self._bursts) for call in burst for row in call.rows[:share]]
        names = [name for name in rows[0][1] if all(name in row for _, row in rows)] if rows else []
        return {
            "columns": {name: [float(row[name]) for _, row in rows] for name in names},
            "groups": [group for group, _ in rows],
            "arrays": [name for name in names if any(name in call.arrays for call in calls)],
            "truths": [name for name in names if isinstance(rows[0][1][name], bool)],
        }

    def _begin_burst(self) -> None:
        """Start a new run of consecutive calls, and decide by reservoir sampling whether to keep it."""
        self._seen += 1
        self._left, self._open = self._length, []
        if len(self._bursts) < _ROWS // _BURST:
            self._bursts.append(self._open)
        elif (place := self._rng.randrange(self._seen)) < len(self._bursts):
            self._bursts[place] = self._open
        else:
            self._open = None

    def _read(self, frame: FrameType) -> _Call:
        """Return the numbers in a frame's variables, as rows."""
        outside = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
        named = {**{name: value for name, value in outside.items() if _is_number(value)}, **frame.f_locals}
        found = (each for name, value in named.items() if name.isidentifier() for each in _find_numbers(name, value, 2))
        values = dict(islice(found, _MAX_COLUMNS))
        shapes = Counter(value.shape for value in values.values() if _is_array(value))
        scalars = {name: _to_python_number(value) for name, value in values.items() if not _is_array(value)}
        if not shapes:
            return _Call([scalars], frozenset())
        [(shape, _)] = shapes.most_common(1)
        arrays = {name: value for name, value in values.items() if _is_array(value) and value.shape == shape}
        places = self._rng.sample(range(math.prod(shape)), min(math.prod(shape), 2 * _ROWS))
        # An array may be mostly one value, and its other values are the ones that tell rules apart.
        distinct = dict.fromkeys(zip(*(array.flat[places].tolist() for array in arrays.values()), strict=True))
        order = [name for name in values if name in scalars or name in arrays]
        rows = ({**scalars, **dict(zip(arrays, row, strict=True))} for row in islice(distinct, _ROWS))
        return _Call([{name: row[name] for name in order} for row in rows], frozenset(arrays))


def _find_numbers(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and arrays in a value, each with the expression that reads it."""
    if _is_number(value) or _is_array(value):
        yield name, value
    elif depth and not isinstance(value, str | bytes | type | ModuleType):
        if isinstance(value, Mapping) and len(value) <= _MAX_COLUMNS and all(isinstance(key, str) for key in value):
            for key, item in value.items():
                yield from _find_numbers(f"{name}[{key!r}]", item, depth - 1)
        elif isinstance(value, tuple) and not hasattr(value, "_fields") and len(value) <= _BURST:
            for place, item in enumerate(value):
                yield from _find_numbers(f"{name}[{place}]", item, depth - 1)
        elif isinstance(value, Sized) and not hasattr(value, "_fields") and not hasattr(value, "shape"):
            yield f"len({name})", len(value)
        for attribute in _list_attributes(value):
            with suppress(Exception):
                yield from _find_numbers(f"{name}.{attribute}", getattr(value, attribute), depth - 1)


def _list_attributes(value: object) -> list[str]:
    """Return the names of a value's public fields and properties."""
    kind = type(value)
    properties = [name for name, member in vars(kind).items() if isinstance(member, property)]
    stored = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ()), *getattr(kind, "_fields", ())]
    usable = (name for name in (*stored, *properties) if name.isidentifier() and not keyword.iskeyword(name))
    return [name for name in usable if not name.startswith("_")][:_MAX_COLUMNS]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (_is_numeric_numpy(value) and value.shape == ())


def _is_array(value: Any) -> bool:
    return _is_numeric_numpy(value) and value.shape != ()


def _is_numeric_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biuf"


def _to_python_number(value: Any) -> float:
    plain = value.item() if _is_numeric_numpy(value) else value
    return plain if isinstance(plain, bool) else float(plain)
