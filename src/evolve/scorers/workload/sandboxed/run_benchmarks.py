"""Runs each benchmark in the named files once, with or without the tool that it was written for.

A copy of this file is the workload of a project that has benchmarks, so it must import nothing of Evolve. Each argument
is `pytest:FILE`, `asv:FILE` or `script:FILE`.
"""

import importlib
import itertools
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

_ONE_SECONDS, _ALL_SECONDS = 10, 60
"""The limits are on processor time, so that a busy machine runs the same benchmarks."""
_WAITING_FACTOR = 6
"""By the clock, the limits are this many times as long."""
_MOST_PARAMETERS = 3


class _TimeIsUp(BaseException):
    """A benchmark has run for long enough. It passes the benchmark's own handlers."""


class _BenchmarkFixture:
    """Takes the place of pytest-benchmark's fixture, and makes each call once."""

    def __init__(self) -> None:
        self.extra_info: dict[str, object] = {}

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def pedantic(self, target: Any, args: Any = (), kwargs: Any = None, setup: Any = None, **_: Any) -> Any:
        """Make the call, with the arguments from `setup` if that gives any."""
        args, kwargs = (setup and setup()) or (args, kwargs)
        return target(*args, **(kwargs or {}))


def _run_pytest(path: str) -> None:
    import pytest

    class Plugin:
        @pytest.fixture
        def benchmark(self) -> _BenchmarkFixture:
            return _BenchmarkFixture()

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if "benchmark" in getattr(item, "fixturenames", ())]

    flags = ["-q", "-o", "addopts=", "-p", "no:benchmark", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*flags, "-W", "ignore::pytest.PytestUnknownMarkWarning", path], [Plugin()]))


def _run_script(path: str) -> None:
    is_pyperf = b"pyperf" in Path(path).read_bytes()
    sys.argv = [path, "--worker", "--loops=1", "--warmups=0", "--values=1"] if is_pyperf else [path]
    sys.path.insert(0, str(Path(path).parent.resolve()))
    runpy.run_path(path, run_name="__main__")


def _list_asv_benchmarks(path: str) -> Iterator[Callable[[], None]]:
    file = Path(path).resolve()
    top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.append(str(top))
    module = importlib.import_module(".".join(file.relative_to(top).with_suffix("").parts))
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    for owner in (module, *classes):
        for name in (name for name in dir(owner) if name.startswith("time_") and callable(getattr(owner, name))):
            values = list(getattr(getattr(owner, name), "params", getattr(owner, "params", ())))
            axes = values if not values or isinstance(values[0], list | tuple) else [values]
            for arguments in itertools.islice(itertools.product(*axes), _MOST_PARAMETERS):
                yield partial(_run_asv, owner, name, arguments)


def _run_asv(owner: Any, name: str, arguments: Sequence[object]) -> None:
    suite = owner() if isinstance(owner, type) else owner
    if (cached := getattr(suite, "setup_cache", lambda: None)()) is not None:
        arguments = (cached, *arguments)
    for step in ("setup", name, "teardown"):
        if hasattr(suite, step):
            getattr(suite, step)(*arguments)


def _works(benchmark: Callable[[], object]) -> bool:
    """Run a benchmark for a limited time, and return whether it did not fail."""

    def stop(*_: object) -> None:
        raise _TimeIsUp

    signal.signal(signal.SIGALRM, stop)
    signal.signal(signal.SIGPROF, stop)
    signal.alarm(_WAITING_FACTOR * _ONE_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, _ONE_SECONDS)
    try:
        benchmark()
    except _TimeIsUp:
        pass
    except SystemExit as ending:
        return not ending.code
    except Exception:
        traceback.print_exc(limit=-1)
        return False
    finally:
        signal.alarm(0)
        signal.setitimer(signal.ITIMER_PROF, 0)
    return True


def main() -> int:
    """Run the benchmarks until their time is up. The exit code is 1 if none of them works."""
    benchmarks: list[Callable[[], object]] = []
    for kind, _, path in (argument.partition(":") for argument in sys.argv[1:]):
        if kind == "asv":
            _works(partial(benchmarks.extend, _list_asv_benchmarks(path)))
        else:
            benchmarks.append(partial(_run_pytest if kind == "pytest" else _run_script, path))
    deadline = time.monotonic() + _WAITING_FACTOR * _ALL_SECONDS
    outcomes = [
        _works(benchmark)
        for benchmark in benchmarks
        if time.monotonic() < deadline and time.process_time() < _ALL_SECONDS
    ]
    return 0 if any(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
