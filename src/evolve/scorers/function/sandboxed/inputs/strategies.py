"""Hypothesis strategies for values like those that a target has been given, or that its annotations describe."""

import collections
import collections.abc as abc
import copy
import inspect
import math
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial, reduce
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from hypothesis import strategies as st

from evolve.scorers.function.sandboxed.constants import is_pinned

Strategy = st.SearchStrategy[Any]

_INTEGERS = (0, 1, -1, 2, 255, 256, 2**31 - 1, 2**31, -(2**31) - 1, 2**53 + 1, 2**63, -(2**63) - 1, 10**20 + 1)
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.1, 0.5, 1.5, 2.5, 2.675, 1e-9, -1e-9, 1e9 + 0.1, 1e9 + 0.2, 1e9 + 0.4)
CHARACTER_FAMILIES = (
    " \t\n\r",
    "\t\x00\x0b\xa0",
    "aAbB\xe9\xc9",
    "\xdf\u0130\u03a3\u4e2d\U0001f600",
    "01\xb2\u0663-.",
    ",.-_'\"",
    "\\*+[(|/:=#",
)
"""Characters that a library may treat alike where a loop does not, or the reverse."""
_NEAR_POWERS = st.builds(
    lambda base, power, step: base**power + step,
    st.sampled_from([2, 10, 3, -2]),
    st.sampled_from([2, 3, 4, 6, 8, 10, 16, 18, 30, 32, 54, 60, 64]),
    st.sampled_from([-1, 0, 1]),
)
STEPS: dict[type, Any] = {
    date: timedelta(days=1),
    datetime: timedelta(hours=7, minutes=30),
    timedelta: timedelta(hours=7, minutes=30),
    Decimal: Decimal("0.125"),
}
_PATH_PARTS = ("a", "ab", "b", "A", "a.b", "a.b.c", ".a", "a b")
_TEXT_TRANSFORMS = (str.upper, str.title, str.swapcase, lambda text: text * 2, lambda text: text[::-1], " {} ".format)
_MAX_EXAMPLES = 60
_MAX_DEPTH = 6
_CONTAINERS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable, abc.Iterator), list),
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{kind: kind for kind in (tuple, frozenset, collections.deque)},
}


class VagueAnnotationError(Exception):
    """An annotation says too little to make values from."""


class StrategyBuilder:
    """Builds Hypothesis strategies from annotations and from example values.

    `literals` are the code's own constants. Values near them are favoured, since branches often depend on them.
    """

    def __init__(self, literals: Collection[Any], *, with_nan: bool) -> None:
        numbers = sorted(each for each in literals if type(each) is not str and abs(each) < 1e300)
        self._words = sorted(each for each in literals if type(each) is str)
        near = [int(each) + step for each in numbers for step in (-1, 0, 1)]
        self.integers = st.one_of(
            st.integers(-3, 9),
            st.integers(0, 40),
            st.integers(-1000, 1000),
            st.sampled_from([*_INTEGERS, *near]),
            _NEAR_POWERS,
        )
        special = [*_FLOATS, *map(float, numbers)]
        if with_nan:
            special += [math.nan, math.nan]
        self.floats = st.one_of(
            st.integers(-9, 9).map(float),
            st.integers(-(10**6), 10**6).map(lambda each: each / 1000),
            st.sampled_from(special),
        )
        # Hypothesis's own floats reach infinity and overflow, where correct ways to add often disagree.
        for kind, strategy in {int: self.integers, float: self.floats, str: self._build_for_strings([])}.items():
            st.register_type_strategy(kind, strategy)
        for kind, start in {Decimal: Decimal(0), date: date(2024, 1, 31), datetime: datetime(2024, 1, 31)}.items():
            st.register_type_strategy(kind, st.integers(-45, 45).map(partial(add_steps, start)))
        for kind in (PurePath, PurePosixPath, Path):
            st.register_type_strategy(kind, st.lists(st.sampled_from(_PATH_PARTS), max_size=3).map("/".join).map(kind))

    def from_hint(self, hint: Any, *, fallback: type | None) -> Strategy:
        """Return a strategy for a type hint.

        `fallback` is the type to use where the hint gives none, as for the items of a bare `list`. Without it, such a
        hint raises `VagueAnnotationError`.
        """
        if (array := _find_array_dtype(hint)) is not None:
            if fallback is None:
                raise VagueAnnotationError
            numpy = sys.modules["numpy"]
            return st.one_of([self.from_examples([numpy.ones(shape, array)]) for shape in ((3,), (3, 3))])
        strategy: Strategy = st.from_type(_make_concrete(hint, fallback))
        strategy.validate()
        origin = typing.get_origin(hint) or hint
        if origin is abc.Iterator:
            return strategy.map(iter)
        return strategy | strategy.map(iter) if origin is abc.Iterable else strategy

    def from_examples(self, examples: Sequence[Any], depth: int = 0) -> Strategy:
        """Return a strategy for the examples, and for other values with their types and shapes."""
        groups: dict[Any, list[Any]] = {}
        for each in examples[:: max(1, len(examples) // _MAX_EXAMPLES)]:
            groups.setdefault(type(each), []).append(each)
        if not groups:
            return st.nothing()

        def build_valid(kind: type) -> Strategy | None:
            """Build and validate a strategy now, so that one for an always empty collection fails alone."""
            if (strategy := self._build_for_type(kind, groups[kind], depth + 1)) is not None:
                strategy.validate()
            return strategy

        known = [st.sampled_from(group) for group in groups.values()]
        others = [with_fallback(build_valid, None)(kind) for kind in groups if depth < _MAX_DEPTH]
        return st.one_of(*known, *(each for each in others if each is not None)).map(_copy_if_possible)

    def _build_for_type(self, kind: type, group: list[Any], depth: int) -> Strategy | None:
        """Return a strategy for new values like those in `group`, which all have the type `kind`, or `None`."""

        def inner(values: abc.Iterable[Any]) -> Strategy:
            return self.from_examples(list(islice(values, 50 * _MAX_EXAMPLES)), depth)

        def items() -> Strategy:
            return inner(item for each in group for item in islice(each, 50))

        if all(map(is_pinned, group)):
            return None
        if kind is bool:
            return st.booleans()
        if kind is int:
            return st.builds(operator.add, st.sampled_from(group), st.integers(-2, 2)) | self.integers
        if kind is float:
            return self.floats
        if kind in STEPS:
            return st.builds(add_steps, st.sampled_from(group), st.integers(-20, 20) | st.integers(-400, 400))
        if kind is str:
            return self._build_for_strings(group)
        if kind is re.Match:
            odd = st.sampled_from("".join(CHARACTER_FAMILIES) + "0123456789" * 3)
            return st.builds(_match_again, st.sampled_from(group), st.integers(0, 40), st.integers(0, 1), odd)
        if is_textual(group[0]):
            return self._build_for_strings(list(map(str, group))).map(with_fallback(kind, group[0]))
        if isinstance(group[0], Enum):
            return st.sampled_from(kind)
        if kind in (bytes, bytearray):
            return st.binary(max_size=12).map(kind)
        if kind is range:
            return st.builds(range, st.integers(-3, 3), st.integers(-3, 30), st.sampled_from([1, 1, 2, -1]))
        if is_record(group):
            fields = [inner(column) for column in zip(*group, strict=True)]
            return st.tuples(*fields).map(getattr(kind, "_make", kind))
        if kind in (list, tuple, collections.deque):
            return st.lists(items(), max_size=9).map(kind)
        if kind in (set, frozenset):
            return st.lists(items(), max_size=9).map(with_fallback(kind, group[0]))
        if issubclass(kind, dict):
            return self._build_for_mappings(group, inner)
        if issubclass(kind, Iterator):
            return None if (lists := _to_lists(group)) is None else inner(lists).map(iter)
        if kind.__name__ in ("ndarray", "DataFrame", "Series") and kind.__module__.startswith(("numpy", "pandas")):
            from evolve.scorers.function.sandboxed.inputs.arrays import build_table_strategy

            return build_table_strategy(group, inner)
        return self._build_for_objects(kind, group, inner)

    def _build_for_strings(self, group: list[str]) -> Strategy:
        own = sorted({character for text in group for character in text[:200]}) or ["a", "b", "c"]
        words = sorted({word for text in group for word in text[:500].split()[:20]} | {*self._words, *own[:3]})
        odd = st.sampled_from([*"".join(CHARACTER_FAMILIES), *words, ""])
        return st.one_of(
            st.lists(st.sampled_from(own), max_size=10).map("".join),
            st.lists(odd, max_size=6).map("".join),
            st.lists(st.sampled_from(words), max_size=7).map(" ".join),
            st.builds(_splice, st.sampled_from(group or words), st.integers(0, 40), st.integers(0, 2), odd),
            st.builds(
                lambda text, case: case(text), st.sampled_from(group or words), st.sampled_from(_TEXT_TRANSFORMS)
            ),
        )

    def _build_for_mappings(self, group: list[Any], inner: Callable[..., Strategy]) -> Strategy:
        def refill(pairs: abc.Iterable[tuple[Any, Any]]) -> Any:
            (made := copy.copy(group[0])).clear()
            for key, value in pairs:
                made[key] = value
            return made

        if has_fields(group):
            fields = [st.tuples(st.just(key), inner(each[key] for each in group)) for key in group[0]]
            return st.tuples(*fields).map(refill)
        keys = inner(key for each in group for key in islice(each, 50))
        values = inner(value for each in group for value in islice(each.values(), 50))
        return st.lists(st.tuples(keys, values), max_size=8).map(with_fallback(refill, group[0]))

    def _build_for_objects(self, kind: type, group: list[Any], inner: Callable[..., Strategy]) -> Strategy | None:
        """Return a strategy for objects of a class, or `None`.

        To keep their invariants, they are made only through the constructor or by replacing their one container.
        """
        if callable(group[0]):
            return None
        options = []
        if fields := find_constructor_fields(group[0]):
            values = {name: inner(getattr(each, field, None) for each in group) for name, field in fields.items()}
            options.append(st.fixed_dictionaries(values).map(with_fallback(lambda given: kind(**given), group[0])))
        if name := find_sole_container(group):
            contents = [getattr(each, name) for each in group]
            options.append(st.builds(with_container, st.sampled_from(group), st.just(name), inner(contents)))
        return st.one_of(options) if options else None


def add_steps(value: Any, steps: int) -> Any:
    """Move a date, a duration or a decimal by a number of small steps.

    Such values test the most when they lie near each other, as a holiday does within a range of days.
    """
    return with_fallback(lambda start: start + steps * STEPS[type(start)], value)(value)


def is_textual(value: Any) -> bool:
    """Return whether the value has a standard type that can be rebuilt from its text, such as a path."""
    return isinstance(value, PurePath | Fraction | complex) or type(value).__module__ in ("ipaddress", "uuid")


def is_record(group: Sequence[Any]) -> bool:
    """Return whether these are tuples in which each position has its own meaning."""
    if not all(isinstance(each, tuple) for each in group):
        return False
    return len(lengths := set(map(len, group))) == 1 and (hasattr(group[0], "_fields") or 0 < min(lengths) <= 4)


def has_fields(group: Sequence[Any]) -> bool:
    """Return whether these are dicts with fixed field names, rather than lookup tables."""
    first = group[0]
    if not first or len(first) > 30 or not all(isinstance(key, str) and key.isidentifier() for key in first):
        return False
    is_mixed = len(set(map(type, first.values()))) > 1
    return all(each.keys() == first.keys() for each in group) and (is_mixed or max(map(len, first)) > 1 < len(group))


def find_constructor_fields(value: Any) -> dict[str, str]:
    """Map each constructor parameter to the attribute that stores it. The result is empty if one is not stored."""
    try:
        names = inspect.signature(type(value)).parameters
    except (TypeError, ValueError):
        return {}
    fields = {name: next((each for each in (name, f"_{name}") if hasattr(value, each)), "") for name in names}
    return fields if all(fields.values()) and not any(callable(getattr(value, f)) for f in fields.values()) else {}


def find_sole_container(group: Sequence[Any]) -> str | None:
    """Return the name of the one collection that holds all of an object's state besides its constructor arguments."""
    given = find_constructor_fields(group[0]).values()
    own = [name for name in getattr(group[0], "__dict__", ()) if name not in given]
    is_sole = len(own) == 1 and all(isinstance(getattr(each, own[0], None), list | dict | set) for each in group)
    return own[0] if is_sole else None


def with_container(value: Any, name: str, content: Any) -> Any:
    """Return a copy of the object with new content in an attribute. A list that was sorted stays sorted."""
    made, old = copy.copy(value), getattr(value, name)
    if isinstance(old, list) and len(old) > 3 and with_fallback(sorted, None)(old) == old:
        content = with_fallback(sorted, old)(content)
    vars(made)[name] = content
    return made


def with_fallback(make: Callable[[Any], Any], otherwise: Any) -> Callable[[Any], Any]:
    """Wrap `make` so that it returns `otherwise` instead of raising."""

    def made(given: Any) -> Any:
        try:
            return make(given)
        except Exception:
            return otherwise

    return made


def _copy_if_possible(value: Any) -> Any:
    """Return a deep copy, so that a generated list does not hold the same object several times."""
    return with_fallback(copy.deepcopy, value)(value)


def _splice(text: str, at: int, cut: int, new: str) -> str:
    at %= len(text) + 1
    return text[:at] + new + text[at + cut :]


def _match_again(match: re.Match[Any], at: int, cut: int, new: str) -> re.Match[Any]:
    """Return the pattern's match in a slightly different text, or the old match if there is none."""
    if type(text := match.string) is not str:
        return match
    return match.re.match(text[: match.start()] + _splice(text[match.start() :], at, cut, new), match.start()) or match


def _to_lists(iterators: list[Any]) -> list[list[Any]] | None:
    listed: list[list[Any]] | None = with_fallback(
        lambda them: [list(islice(_copy_if_possible(it), 50)) for it in them], None
    )(iterators)
    return listed


def _find_array_dtype(hint: Any) -> Any:
    """Return the dtype that a NumPy array hint names, or `None` for any other hint."""
    if getattr(typing.get_origin(hint) or hint, "__name__", "") not in ("ndarray", "NDArray"):
        return None
    return next((name for name in ("int64", "int32", "uint8", "float32", "bool") if name in str(hint)), "float64")


def _make_concrete(hint: Any, fallback: type | None) -> Any:
    """Return the hint with each abstract type replaced by a common concrete one."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in (Any, object, abc.Hashable) or isinstance(hint, typing.TypeVar):
        if fallback is None:
            raise VagueAnnotationError
        return fallback
    if origin in (abc.Callable, type):
        raise VagueAnnotationError
    if origin in (typing.Union, types.UnionType):
        return reduce(operator.or_, (_make_concrete(each, fallback) for each in arguments))
    if (kind := _CONTAINERS.get(origin)) is None:
        return hint
    arguments = arguments or {dict: (Any, Any), tuple: (Any, ...)}.get(kind, (Any,))
    return kind[tuple(each if each is ... else _make_concrete(each, fallback) for each in arguments)]
