"""Makes one call, and notes all that a caller could tell of it."""

import operator
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from evolve.harness import plain
from evolve.harness.calls import MOST_ITEMS, Call, Version, files_of, settled, thaw
from evolve.harness.difference import Tolerance, difference
from evolve.harness.effects import caught
from evolve.harness.files import changes_to
from evolve.harness.order import Case
from evolve.harness.portrait import Node, Painter, is_deliberate, shown, without_addresses
from evolve.harness.variables import variables

_RESULT, _EXCEPTION = "the result", "the exception"

_earlier_results: dict[int, object] = {}


@dataclass(frozen=True, kw_only=True)
class Observation:
    facts: bytes
    """Portraits by the words for them. They are kept as bytes, which are quick to compare."""
    seconds: float
    raises: bool
    is_accident: bool
    """Whether Python or a library raised, so that only the exception's type is the code's behaviour."""
    largest: float
    """Of the floats in the arguments."""
    passes_nan_on: bool
    """Whether NaN went in, and either came out or there is no result."""
    opaque: tuple[str, ...]

    is_shared: bool
    """Whether an earlier call returned the same mutable object, which its caller may have changed since."""

    @property
    def ending(self) -> str:
        return _ending(plain.loads(self.facts, Node))

    def unlike(self, old: "Observation", *, exactly: bool = False, alone: bool = False) -> str | None:
        """`alone` leaves out what depends on the calls before this one."""
        if self.is_shared and not old.is_shared and not alone:
            return "the result is the very object that an earlier call returned, where the original's is a new one"
        if self.facts == old.facts:
            return None
        mine, theirs = plain.loads(self.facts, Node), plain.loads(old.facts, Node)
        if (_RESULT in mine) != (_RESULT in theirs):
            return f"it {_ending(mine)}, where the original {_ending(theirs)}"
        if old.is_accident and mine[_EXCEPTION].kind == theirs[_EXCEPTION].kind and not exactly:
            return None
        tolerance = Tolerance() if exactly else Tolerance.after(old.largest)
        names = [*theirs, *(name for name in mine if name.startswith("the global") and name not in theirs)]
        names = [name for name in names if not (alone and name.startswith("the global"))]
        unchanged = Node("unchanged", [])
        pairs = ((mine.get(name, unchanged), theirs.get(name, unchanged), name) for name in names)
        return next(filter(None, (difference(new, other, name, tolerance) for new, other, name in pairs)), None)


def observe(version: Version, case: Case) -> Observation:
    version.vary(case)
    arguments, keywords = call = thaw(case)
    named, painter, facts = _named(version, case, call), Painter(), dict[str, Any]()
    before, taken = variables(version, case.subject), list[Any]()
    sources = [each for each in named.values() if isinstance(each, Iterator)]
    value = failure = rest = None
    with caught() as effects:
        began = time.perf_counter()
        try:
            value = settled(version.functions[case.subject](*arguments, **keywords))
            if isinstance(value, Iterator):
                rest = _consumed(value, sources, taken)
        except (RecursionError, MemoryError):
            raise  # How deep or how large a version can go is not its behaviour.
        except BaseException as error:
            failure = error
        seconds = time.perf_counter() - began
    says_why = failure is not None and is_deliberate(failure)
    after = {f"afterwards, `{name}`": painter.paint(each, f"`{name}`") for name, each in named.items()}
    largest, nans, painter.opaque = painter.largest, painter.nans, set()
    if failure is not None:
        facts[_EXCEPTION] = Node(type(failure).__name__, [without_addresses(str(failure))] * says_why)
        facts["what the exception holds"] = painter.paint(
            dict(sorted(vars(failure).items())) if says_why else {}, _EXCEPTION
        )
    elif rest is not None:
        facts[_RESULT] = painter.items(rest, _RESULT)
        facts["what is left of its input after the call and after one item"] = Node("list", taken)
    else:
        facts[_RESULT] = painter.paint(value, _RESULT)
    if failure is None or says_why:  # Where Python raises, how far the code had got is an accident.
        changed = {name: now for name, now in variables(version, case.subject).items() if now != before.get(name)}
        facts["the change to its files"] = changes_to(version.shared_files | files_of(case))
        facts |= after | effects | {f"the global `{name}`": now for name, now in changed.items()}
    return Observation(
        facts=plain.dumps(facts),
        seconds=seconds,
        raises=failure is not None or getattr(rest, "fails", False),
        is_accident=failure is not None and not says_why,
        largest=largest,
        passes_nan_on=bool(nans)
        and (painter.nans > nans or value is None or any(value is each for each in named.values())),
        opaque=tuple(painter.opaque),
        is_shared=_is_shared(value),
    )


def observe_twice(version: Version, case: Case) -> Observation:
    """The second of two like calls, which shows what the first has left behind."""
    observe(version, case)
    return observe(version, case)


def described(version: Version, case: Case) -> str:
    """The call, as it might be typed."""
    arguments, keywords = thaw(case)
    parts = [shown(Painter().paint(each, ""), 300) for each in arguments]
    parts += [f"{name}={shown(Painter().paint(each, ''), 300)}" for name, each in keywords.items()]
    files = [(name.rpartition("/")[2], content) for name, content in files_of(case).items() if content]
    contents = "".join(f", where {name} holds {content!r:.300}" for name, content in files[:3])
    for name, value in thaw(case.variables)[1].items() if case.variables else ():
        contents += f", where {name} is {shown(Painter().paint(value, ''), 300)}"
    return f"{version.order.subjects[case.subject].name.partition('#')[0]}({', '.join(parts)}){contents}"


class _Replay(Iterator[Any]):
    """Items that have been taken, and then the error that ended them."""

    def __init__(self, items: list[Any], error: Exception | None) -> None:
        self._items, self._error = iter(items), error
        self.fails = error is not None

    def __next__(self) -> Any:
        for item in self._items:
            return item
        raise self._error or StopIteration


def _consumed(iterator: Iterator[Any], sources: list[Iterator[Any]], taken: list[Any]) -> _Replay:
    """How much of the `sources` is left at two moments goes into `taken`: lazy code must stay lazy."""
    items: list[Any] = []
    try:
        for count in (1, MOST_ITEMS - 2):
            taken += [operator.length_hint(source, -1) for source in sources]
            items.extend(islice(iterator, count))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        return _Replay(items, error)
    return _Replay(items, None)


def _is_shared(value: Any) -> bool:
    is_known = id(value) in _earlier_results
    if isinstance(value, list | dict | set | bytearray) or type(value).__name__ in ("ndarray", "DataFrame"):
        _earlier_results[id(value)] = value
    return is_known


def _named(version: Version, case: Case, call: Call) -> dict[str, Any]:
    arguments, keywords = call
    names = version.parameters[case.subject]
    return {
        names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(arguments)
    } | keywords


def _ending(facts: dict[str, Any]) -> str:
    return f"returns {shown(facts[_RESULT])}" if _RESULT in facts else f"raises {shown(facts[_EXCEPTION])}"
