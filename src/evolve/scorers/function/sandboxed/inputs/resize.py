"""Resizes a small call. Hypothesis cannot draw values with thousands of items, nor ones that fit each other."""

import copy
import json
import math
import random
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import length_hint
from typing import Any

from evolve.scorers.function.sandboxed.inputs.strategies import (
    FAMILIES,
    STEPS,
    attempt,
    constructor_fields,
    has_fields,
    is_record,
    sole_container,
    stepped,
    with_container,
)
from evolve.scorers.function.sandboxed.packing import Files

_SEQUENCES = (list, tuple, deque, set, frozenset)
_LONGEST_ROW, _DEEPEST_WEB, _LONG = 60, 2, 20
_LOOKALIKES: dict[type, tuple[tuple[Any, ...], ...]] = {
    int: ((-2, -1, 0, 1), (0, 1, 2**61 - 1, 2**32, 256), (2**53, 2**53 + 1, 2**53 + 2), (1, 2, 10, 11, 12, 21, 112)),
    float: ((0.1, 0.2, 0.3, 0.1 + 0.2), (-0.5, 0.0, 0.5, 1.5, 2.5), (1e-12, 2e-12, -1e-12), (1e8 + 0.25, 1e8 + 0.5)),
    str: (
        ("a", "A", "b", "B", "", " a"),
        ("a", "ab", "b", "ba", "abc", "bc"),
        ("ss", "\xdf", "\xe9", "e\u0301", "\xc9"),
    ),
}
"""Values that a shortcut takes for one: by their hash, their case, their digits, or after rounding."""


class Growth:
    """Gives every collection of one call the same size, and draws all its numbers and words from one range.

    So two lists stay equally long, and the neighbours in a graph are among its keys.
    """

    def __init__(self, size: int, rng: random.Random, *, is_chain: bool = False) -> None:
        """In a chain each item leads to the next, which is the deepest that a recursion can be made to go."""
        self._is_chain = is_chain
        self._links: Iterator[int] = repeat(0)
        self._size, self._rng = size, rng
        self._is_fresh = is_chain or rng.random() < 0.7
        """If not, the items that are there are repeated."""
        is_tricky = rng.random() < 0.4
        self._spread = max(1, rng.choice([size, size, size, size // 8, size * 50]))
        self._offset = 0 if is_chain else rng.choice([0, 0, 0, 0, -self._spread // 2, 10**9])
        self._order = rng.choice([None, None, None, False, True])
        self._lookalikes = {kind: rng.choice(sets) for kind, sets in _LOOKALIKES.items() if size < 40 and is_tricky}
        self._is_deep = not is_chain and rng.random() < 0.3
        """Whether a list of texts or of lists stays short, and its items grow."""
        self._has_square_rows = rng.random() < 0.6
        self._names: set[str] = set()
        """Texts that the call uses as names of things, and which are therefore not the fields of a record."""

    def call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """All collections grow, or one, or a number. The other arguments then stay, or become a part of that one."""
        rng = self._rng
        self._names = _names_in(arguments)
        sized = [name for name, each in arguments.items() if hasattr(each, "__len__") or isinstance(each, Iterator)]
        counts = [name for name, each in arguments.items() if type(each) is int]
        if sized and counts and not self._is_chain and rng.random() < 0.2:
            return arguments | {rng.choice(counts): rng.choice([self._size, rng.randint(6, 26)])}
        grown = {name: self._argument(each, is_alone=not sized) for name, each in arguments.items()}
        if self._is_chain and sized:  # The chain is entered at its start.
            ends = [name for name, each in arguments.items() if type(each) in (int, str) and name != sized[0]]
            return grown | {name: self._numbered(arguments[name], at * self._size) for at, name in enumerate(ends[:2])}
        if sized and len(arguments) > 1 and rng.random() < 0.5:
            leader = rng.choice([sized[0], rng.choice(sized)])
            for name in (name for name in arguments if name != leader):
                part = attempt(lambda kind: self._part_of(grown[leader], kind), None)(type(arguments[name]))
                grown[name] = arguments[name] if part is None or rng.random() < 0.4 else part
        return grown

    def files(self, files: Files) -> Files:
        return {name: attempt(self._file, content)(content) for name, content in files.items() if content}

    def _part_of(self, whole: Any, kind: type) -> Any:
        if isinstance(whole, str | bytes | list | tuple) and type(whole) is kind:
            start = self._rng.randrange(len(whole))
            return copy.deepcopy(whole[start : start + self._rng.randint(1, 4)])
        item = self._rng.choice(list(whole)) if hasattr(whole, "__len__") else None
        return copy.deepcopy(item) if type(item) is kind else None

    def _argument(self, value: Any, *, is_alone: bool) -> Any:
        """A number that `is_alone`, with no collection beside it, is itself the size of the job."""
        if type(value) is int:
            size, rng = self._size, self._rng
            scaled = [size, size, size // 2, size * 10, size**2, rng.randrange(size**3 + 1), rng.randrange(size + 1)]
            return rng.choice(scaled if is_alone else [value, value, rng.randrange(-1, size + 1), size // 2])
        if type(value) in STEPS:
            return stepped(value, self._rng.choice([0, self._size, -self._size]))
        return attempt(self._resized, value)(value)

    def _resized(self, value: Any) -> Any:
        rng, size, kind = self._rng, self._size, type(value)
        if kind in (str, bytes) and len(value) > 1:
            words = value.split() if self._is_fresh else []
            if kind is str and len(words) > 1 and (size >= 40 or rng.random() < 0.5):
                return " ".join(self._item(word) if rng.random() < 0.5 else word for word in rng.choices(words, k=size))
            alphabet = [value[at : at + 1] for at in range(len(value))]
            if self._lookalikes:
                alphabet = sorted(set(alphabet))[:2]
            elif kind is str and size < 40 and rng.random() < 0.5:
                alphabet = [*rng.choices(alphabet, k=3), *rng.choice(FAMILIES)]
            characters = rng.choices(alphabet, k=size)
            return kind().join(characters) if self._is_fresh else value * math.ceil(size / len(value))
        if kind in _SEQUENCES and value and not (is_record([value]) and len(set(map(type, value))) > 1):
            return kind(self._items(list(value)))
        if isinstance(value, dict) and value and not has_fields([value]):
            (made := copy.copy(value)).clear()
            pairs = [pair for pair in value.items() if not self._is_chain or length_hint(pair[1], 1)]
            for number in range(size):
                key, item = rng.choice(pairs)
                made[self._numbered(key, number)] = self._link(item, number + 1, number + 1)
            return made
        if isinstance(value, Iterator):
            return iter(self._items(list(islice(copy.deepcopy(value), 50))))
        if kind is range:
            return range(size)
        if kind.__name__ in ("ndarray", "DataFrame", "Series"):
            from evolve.scorers.function.sandboxed.inputs.arrays import grown

            return grown(value, size, rng, self._item)
        if name := sole_container([value]):
            return with_container(value, name, self._resized(getattr(value, name)))
        fields = {name: getattr(value, field) for name, field in constructor_fields(value).items()}
        resized = {name: self._resized(each) for name, each in fields.items() if isinstance(each, list | dict | set)}
        return kind(**fields | resized) if resized else value

    def _file(self, content: bytes) -> bytes:
        """JSON grows as a value does, and other text by its lines, often below its heading."""
        rng, text, is_odd = self._rng, content.decode(), self._size < 40 and self._rng.random() < 0.4
        if isinstance(value := attempt(json.loads, None)(text), list | dict):
            return json.dumps(self._resized(value)).encode()

        def word(found: re.Match[str]) -> str:
            new = str(self._item(int(found[0]) if found[0].isdecimal() else found[0]))
            odd = rng.choice(rng.choice(FAMILIES))
            return rng.choice([f'"{new}"', odd + new, new + odd]) if is_odd and rng.random() < 0.3 else new

        lines = text.removesuffix("\n").split("\n")
        heading = lines[: len(lines) > 1 and rng.random() < 0.7]
        pattern = rng.choice([r"\d+", r"\w+"])
        body = [re.sub(pattern, word, each) for each in rng.choices(lines[len(heading) :], k=self._size - 1)]
        return ("\n".join([*heading, *body]) + rng.choice(["\n", "\n", "\n", "", "\n\n"])).encode()

    def _items(self, pool: list[Any]) -> list[Any]:
        rng, size = self._rng, self._size
        if self._is_deep and all(type(each) in (str, bytes, list) for each in pool):
            return [attempt(self._resized, each)(each) for each in rng.choices(pool, k=rng.randint(1, 6))]
        if self._has_square_rows and all(type(row) is list and row and not _nests(row) for row in pool):
            side = min(size, _LONGEST_ROW, 3 * math.isqrt(size))
            return [[self._item(cell) for cell in rng.choices(rng.choice(pool), k=side)] for _ in range(side)]
        items = [self._link(each, at, at + 1) for at, each in enumerate(rng.choices(pool, k=size))]
        return (
            items
            if self._order is None
            else attempt(lambda them: sorted(them, reverse=bool(self._order)), items)(items)
        )

    def _link(self, model: Any, first: int, rest: int) -> Any:
        self._links = chain([first], repeat(rest))
        return self._item(model)

    def _item(self, model: Any) -> Any:
        kind, rng = type(model), self._rng
        if kind in self._lookalikes:
            return rng.choice(self._lookalikes[kind])
        if kind in (int, str):
            number = next(self._links) if self._is_chain else rng.randrange(self._spread)
            return self._numbered(model, number) if self._is_fresh else model
        if kind in STEPS:
            return stepped(model, rng.randrange(-self._size, self._size + 1))
        if kind is float:
            return self._offset + rng.uniform(0, self._spread) if self._is_fresh and model == model else model
        if kind in _SEQUENCES or is_record([model]):
            return getattr(kind, "_make", kind)([self._item(each) for each in model])
        if kind is dict:
            is_fixed = self._has_fields(model)
            return {key if is_fixed else self._item(key): self._item(each) for key, each in model.items()}
        if not callable(model) and hasattr(model, "__dict__") and (fields := constructor_fields(model)):
            given = {name: self._item(getattr(model, field)) for name, field in fields.items()}
            return attempt(lambda given: kind(**given), model)(given)
        return copy.deepcopy(model)

    def _has_fields(self, model: dict[Any, Any]) -> bool:
        return has_fields([model, model]) and self._names.isdisjoint(model)

    def _numbered(self, model: Any, number: int) -> Any:
        if type(model) is str:
            return "".join(chr(ord("a") + int(digit)) for digit in str(number))
        return self._offset + number if type(model) is int else self._item(model)


class Web(Growth):
    """A few things that all refer to each other, as in a graph with many ways from one node to the next.

    Every name and number is one of `size`, also in the plain arguments, and each inner collection has its own length.
    """

    def __init__(self, size: int, rng: random.Random) -> None:
        super().__init__(size, rng)
        self._spread, self._offset, self._lookalikes = size, 0, {}
        self._is_fresh = True
        self._depth = 0

    def call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._names = _names_in(arguments)
        return {name: self._argument(each, is_alone=False) for name, each in arguments.items()}

    def _argument(self, value: Any, *, is_alone: bool) -> Any:
        if type(value) not in (int, str):
            return super()._argument(value, is_alone=is_alone)
        return self._size if type(value) is int and self._rng.random() < 0.4 else self._item(value)

    def _items(self, pool: list[Any]) -> list[Any]:
        count = self._rng.choice([self._size, self._size, 2 * self._size])
        return [self._item(each) for each in self._rng.choices(pool, k=count)]

    def _item(self, model: Any) -> Any:
        kind = type(model)
        is_table = kind in (list, set, frozenset) or (kind is dict and not self._has_fields(model))
        if not (is_table and model and self._depth < _DEEPEST_WEB) or len(set(map(type, model))) > 1:
            return super()._item(model)
        self._depth += 1
        picked = self._rng.choices(list(model), k=self._rng.randint(0, min(self._size, 4)))
        made = [(self._item(each), self._item(model[each])) if kind is dict else self._item(each) for each in picked]
        self._depth -= 1
        return kind(made)


def stretch_of(value: Any, start: float, stop: float) -> Any:
    """What lies between two shares of a long collection. Anything else stays as it is."""

    def cut(whole: Any) -> Any:
        if (size := len(whole)) < _LONG:
            return whole
        first, last = int(size * start), int(size * stop)
        if type(whole) in (dict, *_SEQUENCES):
            return type(whole)(islice(whole.items() if type(whole) is dict else whole, first, last))
        return whole[first:last]

    return attempt(cut, value)(value)


def _names_in(arguments: dict[str, Any]) -> set[str]:
    """Its plain texts, the keys of its tables, and the keys that stand beside any of those one level down."""
    tables = [each for each in arguments.values() if isinstance(each, dict) and not has_fields([each])]
    names = {each for each in chain(arguments.values(), *tables) if type(each) is str}
    inner = (each for table in tables for each in table.values() if type(each) is dict and not names.isdisjoint(each))
    return names.union(*inner)


def _nests(row: list[Any]) -> bool:
    return any(isinstance(cell, list) for cell in row)
