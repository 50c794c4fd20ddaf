"""Runs a test up to its first call of a target, so that calls can be made there, among the test's live objects."""

import inspect
import io
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import count, islice
from pathlib import PosixPath
from types import FrameType
from typing import Any, NoReturn

from evolve.scorers.function.sandboxed.calls import MAX_ITERATOR_ITEMS, Call, LoadedCode
from evolve.scorers.function.sandboxed.inputs.shapes import is_table, walk
from evolve.scorers.function.sandboxed.live_objects import LiveArgument, live
from evolve.scorers.function.sandboxed.messages import Case

_PLAIN = frozenset(
    (type(None), bool, int, float, str, bytes, list, tuple, dict, set, frozenset, date, datetime, timedelta, Decimal)
) | {PosixPath}

_stopped_at: list[tuple[int, Call]] = []
"""The target's index and the arguments of the call at which this process has stopped its test."""


def run_to_call(version: LoadedCode, serve: Callable[[], NoReturn]) -> None:
    """Run the baseline's host test, and call `serve` in place of the first target. Return if the test calls none."""
    import pytest

    streams = sys.stdout, sys.stderr
    bodies = {version.find_body(number).__code__: number for number in range(len(version.functions))}

    def stop_at_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (number := bodies.get(frame.f_code)) is not None:
            sys.setprofile(None)
            sys.settrace(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.stdout, sys.stderr = streams
            _stopped_at.append((number, call := _read_arguments(version.find_body(number), frame)))
            live.hold(arguments := [*call[0], *call[1].values()], walk(arguments))
            sys.call_tracing(serve, ())  # Otherwise nothing could be traced from inside this callback.

    class Plugin:
        @pytest.hookimpl(hookwrapper=True)
        def pytest_cmdline_main(self, config: Any) -> Iterator[None]:
            config.option.numprocesses = 0  # pytest-xdist would run the test in another process.
            yield

        def pytest_runtest_setup(self) -> None:
            random.seed(0)
            if numpy := sys.modules.get("numpy.random"):
                numpy.seed(0)
            sys.setprofile(stop_at_call)

    test = f"./{version.request.baseline.host_test}"
    pytest.main(
        [test, "-q", "--rootdir=.", "--capture=no", "-o", f"cache_dir={tempfile.mkdtemp()}"], plugins=[Plugin()]
    )
    sys.setprofile(None)


def pack_live_call(version: LoadedCode, _: None) -> Case:
    """Return the case for the call at which the test has stopped. Its plain arguments are copied, and can be varied."""
    [(number, (arguments, keywords))], positions = _stopped_at, count()

    def choose(value: Any) -> Any:
        reference = LiveArgument(next(positions))
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            items = list(islice(value, MAX_ITERATOR_ITEMS))
            return iter(items) if len(items) < MAX_ITERATOR_ITEMS and _is_plain(items) else reference
        return value if _is_plain(value) else reference

    call = tuple(map(choose, arguments)), {name: choose(each) for name, each in keywords.items()}
    return version.pack_case(number, call, "recorded")


def _is_plain(value: Any) -> bool:
    return all(type(part) in _PLAIN or is_table(part) for part in walk(value))


def _read_arguments(function: Callable[..., Any], frame: FrameType) -> Call:
    signature, values = inspect.signature(function, follow_wrapped=False), frame.f_locals
    given = {name: values[name] for name, each in signature.parameters.items() if values[name] is not each.default}
    bound = inspect.BoundArguments(signature, given)
    return bound.args, bound.kwargs
