"""What takes the place of a mock, a lock, a connection or another live object when a recorded call is replayed.

Stored calls refer to this module and to its public names, so those must stay.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn


class NotRecordedError(BaseException):
    """A replayed call used something that could not be recorded. The code must not catch this as its own error."""


@dataclass
class MockActivity:
    """What the mocks have been asked during one call of a target."""

    calls: list[tuple["MockSpec", tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    failure: BaseException | None = None
    """An error that the next call of any mock raises."""

    def reset(self) -> None:
        """Forget the calls, so that each mock starts again with its first answer."""
        self.calls.clear()
        self.counts.clear()


activity = MockActivity()


@dataclass
class MockSpec:
    """How a test had set a mock up."""

    name: str
    is_async: bool = False
    answers: list[Any] = field(default_factory=list)
    """What its calls return or raise, in turn and then again from the start."""
    function: Any = None
    """Computes the answer instead, if it is set."""
    members: dict[str, Any] = field(default_factory=dict)


class StandIn:
    """An object whose own state is not compared."""


class MockStandIn(StandIn):
    """Answers as a recorded mock did, and notes each call in `activity`. It keeps no state between two cases."""

    def __init__(self, *spec: Any) -> None:
        self.__mock__ = MockSpec(*spec)

    def __repr__(self) -> str:
        return f"<{self.__mock__.name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__member__(name, self.__mock__.is_async)

    def __member__(self, name: str, is_async: bool = False) -> Any:
        spec = self.__mock__
        if name not in spec.members:
            spec.members[name] = MockStandIn(f"{spec.name}.{name}", is_async)
        return spec.members[name]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Note the call, and give the next answer."""
        spec = self.__mock__

        def answer() -> Any:
            activity.calls.append((spec, arguments, keywords))
            if failure := activity.failure:
                activity.failure = None
                raise failure
            if spec.function:
                return spec.function(*arguments, **keywords)
            if not spec.answers:
                return self.__member__("return_value")
            given = spec.answers[activity.counts[id(spec)] % len(spec.answers)]
            activity.counts[id(spec)] += 1
            if isinstance(given, BaseException) or (isinstance(given, type) and issubclass(given, BaseException)):
                raise given
            return given

        async def answer_later() -> Any:
            given = answer()
            return await given if hasattr(type(given), "__await__") else given

        return answer_later() if spec.is_async else answer()

    def __enter__(self) -> Any:
        return self.__member__("__enter__")()

    def __exit__(self, *_: object) -> None:
        self.__member__("__exit__")()

    async def __aenter__(self) -> Any:
        return await self.__member__("__aenter__", True)()

    async def __aexit__(self, *_: object) -> None:
        await self.__member__("__aexit__", True)()


class Unrecorded(StandIn):
    """Holds the place of something like a socket or a thread. A call that only carries it along can be replayed."""

    def __init__(self, kind: str) -> None:
        self.__kind__ = kind

    def __repr__(self) -> str:
        return f"<{self.__kind__}>"

    def __getattr__(self, name: str) -> "Unrecorded":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        """Raise `NotRecordedError`, as every other use does."""
        raise NotRecordedError(f"it uses a {self.__kind__}, which cannot be recorded")

    __next__ = __aiter__ = __await__ = __enter__ = __exit__ = __getitem__ = __call__


def open_stream(streams: dict[int, list[Any]], number: int) -> Iterator[Any]:
    """Return an iterator in place of a generator. The unpickler supplies `streams`, and fills its lists afterwards."""
    return iter(streams.setdefault(number, []))


def make_lock(is_reentrant: bool) -> object:
    """Return a new lock that nobody holds."""
    return threading.RLock() if is_reentrant else threading.Lock()


def make_thread_local(attributes: dict[str, Any]) -> threading.local:
    """Return thread-local data that has these attributes."""
    vars(made := threading.local()).update(attributes)
    return made


def make_database(statements: list[str], row_factory: Any, isolation_level: Any) -> object:
    """Return a connection to an SQLite database in memory that the statements have filled."""
    import sqlite3

    connection = sqlite3.connect(":memory:", isolation_level=isolation_level, check_same_thread=False)
    connection.executescript("\n".join(statements))
    connection.row_factory = row_factory
    return connection
