"""Resizes a small call. Hypothesis cannot draw values with thousands of items, or arguments that match each other."""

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

from evolve.scorers.function.sandboxed.constants import is_pinned
from evolve.scorers.function.sandboxed.inputs import objects
from evolve.scorers.function.sandboxed.inputs.shapes import is_element, is_graph, is_table, list_types
from evolve.scorers.function.sandboxed.inputs.strategies import (
    CHARACTER_FAMILIES,
    STEPS,
    add_steps,
    find_constructor_fields,
    find_sole_container,
    has_fields,
    is_record,
    with_container,
    with_fallback,
)
from evolve.scorers.function.sandboxed.packing import Files

_SEQUENCES = (list, tuple, deque, set, frozenset)
_LONGEST_ROW = 60
_MAX_GRAPH_DEPTH = 2
_MIN_LENGTH_TO_SLICE = 20
_NEXT_CHARACTER = bytes.maketrans(b"0123456789abcdefghijklmnopqrstuvwxyz", b"1234567891bcdefghijklmnopqrstuvwxyza")
_LOOKALIKES: dict[type, tuple[tuple[Any, ...], ...]] = {
    int: ((-2, -1, 0, 1), (0, 1, 2**61 - 1, 2**32, 256), (2**53, 2**53 + 1, 2**53 + 2), (1, 2, 10, 11, 12, 21, 112)),
    float: ((0.1, 0.2, 0.3, 0.1 + 0.2), (-0.5, 0.0, 0.5, 1.5, 2.5), (1e-12, 2e-12, -1e-12), (1e8 + 0.25, 1e8 + 0.5)),
    str: (
        ("a", "A", "b", "B", "", " a"),
        ("a", "ab", "b", "ba", "abc", "bc"),
        ("ss", "\xdf", "\xe9", "e\u0301", "\xc9"),
    ),
}
"""Groups of values that a wrong shortcut may treat as equal, by their hash, case or digits, or after rounding."""


class Resizer:
    """Gives every collection of one call the same size, and draws all its numbers and words from one range.

    So two lists stay equally long, and the neighbours in a graph are among its keys.
    """

    def __init__(self, size: int, rng: random.Random, *, is_chain: bool = False) -> None:
        """Choose the style of the values at random.

        With `is_chain`, each item refers to the next, which makes a recursion go as deep as possible.
        """
        self._is_chain = is_chain
        self._links: Iterator[int] = repeat(0)
        self._size, self._rng = size, rng
        self._is_fresh = is_chain or rng.random() < 0.7
        """Whether to make new items. Otherwise the existing items are repeated."""
        is_tricky = rng.random() < 0.4
        self._spread = max(1, rng.choice([size, size, size, size // 8, size * 50]))
        self._offset = 0 if is_chain else rng.choice([0, 0, 0, 0, -self._spread // 2, 10**9])
        self._sorts_descending = rng.choice([None, None, None, False, True])
        """With `None`, lists are not sorted."""
        self._lookalikes = {kind: rng.choice(sets) for kind, sets in _LOOKALIKES.items() if size < 40 and is_tricky}
        self._is_deep = not is_chain and rng.random() < 0.3
        """Whether a list of texts or of lists stays short, and its items grow."""
        self._has_square_rows = rng.random() < 0.6
        self._names: set[str] = set()
        """Texts that the call uses as names of things, and which are therefore not the fields of a record."""

    def resize_call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return resized arguments, in which all the collections grow, or one of them, or one number.

        When one collection grows, each other argument either stays or becomes a part of that collection.
        """
        rng = self._rng
        self._names = _find_names(arguments)
        sized = [name for name, each in arguments.items() if hasattr(each, "__len__") or isinstance(each, Iterator)]
        counts = [name for name, each in arguments.items() if type(each) is int]
        if sized and counts and not self._is_chain and rng.random() < 0.2:
            return arguments | {rng.choice(counts): rng.choice([self._size, rng.randint(6, 26)])}
        grown = {name: self._resize_argument(each, is_alone=not sized) for name, each in arguments.items()}
        if self._is_chain and sized:  # The chain is entered at its start.
            ends = [name for name, each in arguments.items() if type(each) in (int, str) and name != sized[0]]
            return grown | {
                name: self._make_numbered(arguments[name], at * self._size) for at, name in enumerate(ends[:2])
            }
        if sized and len(arguments) > 1 and rng.random() < 0.5:
            leader = rng.choice([sized[0], rng.choice(sized)])
            for name in (name for name in arguments if name != leader):
                part = with_fallback(lambda kind: self._pick_part(grown[leader], kind), None)(type(arguments[name]))
                fits = part is not None and list_types(part) <= list_types(arguments[name])
                grown[name] = part if fits and rng.random() < 0.6 else arguments[name]
        return grown

    def resize_files(self, files: Files) -> Files:
        """Return resized contents for the files that are not empty.

        Now and then, one file becomes another's copy but for one digit or letter. Random contents are never so alike.
        """
        rng = self._rng
        made = {name: with_fallback(self._resize_file, content)(content) for name, content in files.items() if content}
        if len(made) > 1 and rng.random() < 0.3:
            source, twin = rng.sample(sorted(made), 2)
            content = made[source]
            if places := [found.start() for found in re.finditer(rb"[0-9a-z]", content)]:
                at = rng.choice([places[-1], rng.choice(places)])
                made[twin] = content[:at] + content[at : at + 1].translate(_NEXT_CHARACTER) + content[at + 1 :]
        return made

    def _pick_part(self, whole: Any, kind: type) -> Any:
        """Return a random slice or item of `whole` that has the type `kind`, or `None`."""
        if isinstance(whole, str | bytes | list | tuple) and type(whole) is kind:
            start = self._rng.randrange(len(whole))
            return copy.deepcopy(whole[start : start + self._rng.randint(1, 4)])
        item = self._rng.choice(list(whole)) if hasattr(whole, "__len__") else None
        return copy.deepcopy(item) if type(item) is kind else None

    def _resize_argument(self, value: Any, *, is_alone: bool) -> Any:
        """Resize one argument. A number that `is_alone`, with no collection beside it, is taken as the problem size."""
        if type(value) is int:
            size, rng = self._size, self._rng
            scaled = [size, size, size // 2, size * 10, size**2, rng.randrange(size**3 + 1), rng.randrange(size + 1)]
            return rng.choice(scaled if is_alone else [value, value, rng.randrange(-1, size + 1), size // 2])
        if type(value) in STEPS:
            return add_steps(value, self._rng.choice([0, self._size, -self._size]))
        return with_fallback(self._resize_value, value)(value)

    def _resize_value(self, value: Any) -> Any:
        """Return a string, a collection or an object with collections at the new size. Other values are unchanged."""
        rng, size, kind = self._rng, self._size, type(value)
        if is_pinned(value):
            return value
        if kind in (str, bytes) and len(value) > 1:
            words = value.split() if self._is_fresh else []
            if kind is str and len(words) > 1 and (size >= 40 or rng.random() < 0.5):
                return " ".join(
                    self._make_item(word) if rng.random() < 0.5 else word for word in rng.choices(words, k=size)
                )
            alphabet = [value[at : at + 1] for at in range(len(value))]
            if self._lookalikes:
                alphabet = sorted(set(alphabet))[:2]
            elif kind is str and size < 40 and rng.random() < 0.5:
                alphabet = [*rng.choices(alphabet, k=3), *rng.choice(CHARACTER_FAMILIES)]
            characters = rng.choices(alphabet, k=size)
            return kind().join(characters) if self._is_fresh else value * math.ceil(size / len(value))
        if kind in _SEQUENCES and value and not (is_record([value]) and len(set(map(type, value))) > 1):
            return kind(self._make_items(list(value)))
        if isinstance(value, dict) and value and not has_fields([value]):
            (made := copy.copy(value)).clear()
            pairs = [pair for pair in value.items() if not self._is_chain or length_hint(pair[1], 1)]
            for number in range(size):
                key, item = rng.choice(pairs)
                made[self._make_numbered(key, number)] = self._make_linked_item(item, number + 1, number + 1)
            return made
        if isinstance(value, Iterator):
            return iter(self._make_items(list(islice(copy.deepcopy(value), 50))))
        if kind is range:
            return range(size)
        if kind.__name__ in ("ndarray", "DataFrame", "Series"):
            from evolve.scorers.function.sandboxed.inputs.arrays import resize_table

            return resize_table(value, size, rng, self._make_item)
        if isinstance(value, dict) and value and not self._is_chain:  # A record.
            parts = {key: each for key, each in value.items() if isinstance(each, list) or is_table(each)}
            (made := copy.copy(value)).update({key: self._resize_value(each) for key, each in parts.items()})
            return made
        return self._resize_object(value)

    def _resize_object(self, value: Any) -> Any:
        """Return a new object of the same class, made in a way that keeps its invariants, or else the same one."""
        rng, size = self._rng, self._size
        if is_element(value):
            return objects.make_tree(value, size, rng, self._is_chain)
        if is_graph(value):
            samples = list(islice(value, 50))
            nodes = dict.fromkeys(self._make_numbered(rng.choice(samples), number) for number in range(size))
            return objects.make_graph(value, list(nodes), rng, self._make_item, self._is_chain)
        if name := find_sole_container([value]):
            return with_container(value, name, self._resize_value(getattr(value, name)))
        names = find_constructor_fields(value)
        fields = {name: getattr(value, field) for name, field in names.items()}
        resized = {name: self._resize_value(each) for name, each in fields.items() if _is_resizable(each)}
        if not resized:
            return objects.grow_by_methods(value, size, rng, self._make_item)
        if all(map(is_table, resized.values())) and set(getattr(value, "__dict__", "?")) <= set(names.values()):
            # It was recorded while its constructor ran, which would call the target again.
            return objects.with_attributes(value, {names[name]: each for name, each in resized.items()})
        return type(value)(**fields | resized)

    def _resize_file(self, content: bytes) -> bytes:
        """Resize JSON as a value, and other text by its lines, usually keeping the first line as a header."""
        rng, text, is_odd = self._rng, content.decode(), self._size < 40 and self._rng.random() < 0.4
        if isinstance(value := with_fallback(json.loads, None)(text), list | dict):
            return json.dumps(self._resize_value(value)).encode()

        def word(found: re.Match[str]) -> str:
            new = str(self._make_item(int(found[0]) if found[0].isdecimal() else found[0]))
            odd = rng.choice(rng.choice(CHARACTER_FAMILIES))
            return rng.choice([f'"{new}"', odd + new, new + odd]) if is_odd and rng.random() < 0.3 else new

        lines = text.removesuffix("\n").split("\n")
        heading = lines[:1] if len(lines) > 1 and rng.random() < 0.7 else []
        pattern = rng.choice([r"\d+", r"\w+"])
        body = [re.sub(pattern, word, each) for each in rng.choices(lines[len(heading) :], k=self._size - 1)]
        return ("\n".join([*heading, *body]) + rng.choice(["\n", "\n", "\n", "", "\n\n"])).encode()

    def _make_items(self, pool: list[Any]) -> list[Any]:
        """Return the items of a resized collection, each like one of those in `pool`."""
        rng, size = self._rng, self._size
        if self._is_deep and all(type(each) in (str, bytes, list) for each in pool):
            return [with_fallback(self._resize_value, each)(each) for each in rng.choices(pool, k=rng.randint(1, 6))]
        if self._is_chain and self._has_square_rows and _is_grid(pool):  # One region fills it.
            row, at, width = rng.choice(pool), rng.randrange(len(pool[0])), math.isqrt(size) + 1
            return [row[at : at + 1] * width for _ in range(width)]
        if self._has_square_rows and all(type(row) is list and row and not _has_nested_list(row) for row in pool):
            width = min(size, _LONGEST_ROW, 3 * math.isqrt(size))
            return [[self._make_item(cell) for cell in rng.choices(rng.choice(pool), k=width)] for _ in range(width)]
        items = [self._make_linked_item(each, at, at + 1) for at, each in enumerate(rng.choices(pool, k=size))]
        return (
            items
            if self._sorts_descending is None
            else with_fallback(lambda them: sorted(them, reverse=bool(self._sorts_descending)), items)(items)
        )

    def _make_linked_item(self, template: Any, first: int, rest: int) -> Any:
        """Make an item. In a chain, its first name or number is `first`, and all the others are `rest`."""
        self._links = chain([first], repeat(rest))
        return self._make_item(template)

    def _make_item(self, template: Any) -> Any:
        """Make a new value with the type and shape of `template`."""
        kind, rng = type(template), self._rng
        if is_pinned(template):
            return template
        if kind in self._lookalikes:
            return rng.choice(self._lookalikes[kind])
        if kind in (int, str):
            number = next(self._links) if self._is_chain else rng.randrange(self._spread)
            return self._make_numbered(template, number) if self._is_fresh else template
        if kind in STEPS:
            return add_steps(template, rng.randrange(-self._size, self._size + 1))
        if kind is float:
            return self._offset + rng.uniform(0, self._spread) if self._is_fresh and template == template else template
        if kind in _SEQUENCES or is_record([template]):
            return getattr(kind, "_make", kind)([self._make_item(each) for each in template])
        if kind is dict:
            is_fixed = self._has_fields(template)
            return {key if is_fixed else self._make_item(key): self._make_item(each) for key, each in template.items()}
        if not callable(template) and hasattr(template, "__dict__") and (fields := find_constructor_fields(template)):
            given = {name: self._make_item(getattr(template, field)) for name, field in fields.items()}
            return with_fallback(lambda given: kind(**given), template)(given)
        return copy.deepcopy(template)

    def _has_fields(self, template: dict[Any, Any]) -> bool:
        """Return whether the dict is a record, whose keys must stay as they are."""
        return has_fields([template, template]) and self._names.isdisjoint(template)

    def _make_numbered(self, template: Any, number: int) -> Any:
        """Return the string or integer that stands for `number`, with the type of `template`."""
        if type(template) is str:
            return "".join(chr(ord("a") + int(digit)) for digit in str(number))
        return self._offset + number if type(template) is int else self._make_item(template)


class GraphResizer(Resizer):
    """Makes a few nodes that all refer to each other, as in a graph with many paths between two nodes.

    Every name and number is one of `size` values, also in the plain arguments. Inner collections vary in length.
    """

    def __init__(self, size: int, rng: random.Random) -> None:
        super().__init__(size, rng)
        self._spread, self._offset, self._lookalikes = size, 0, {}
        self._is_fresh = True
        self._depth = 0

    def resize_call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return arguments whose names and numbers all refer to the same few nodes."""
        self._names = _find_names(arguments)
        return {name: self._resize_argument(each, is_alone=False) for name, each in arguments.items()}

    def _resize_argument(self, value: Any, *, is_alone: bool) -> Any:
        if type(value) not in (int, str):
            return super()._resize_argument(value, is_alone=is_alone)
        return self._size if type(value) is int and self._rng.random() < 0.4 else self._make_item(value)

    def _make_items(self, pool: list[Any]) -> list[Any]:
        count = self._rng.choice([self._size, self._size, 2 * self._size])
        return [self._make_item(each) for each in self._rng.choices(pool, k=count)]

    def _make_item(self, template: Any) -> Any:
        kind = type(template)
        is_collection = kind in (list, set, frozenset) or (kind is dict and not self._has_fields(template))
        if not (is_collection and template and self._depth < _MAX_GRAPH_DEPTH) or len(set(map(type, template))) > 1:
            return super()._make_item(template)
        self._depth += 1
        picked = self._rng.choices(list(template), k=self._rng.randint(0, min(self._size, 4)))
        made = [
            (self._make_item(each), self._make_item(template[each])) if kind is dict else self._make_item(each)
            for each in picked
        ]
        self._depth -= 1
        return kind(made)


def slice_by_share(value: Any, start: float, stop: float) -> Any:
    """Return the part of a long collection between two shares of its length. Other values are unchanged."""

    def cut(whole: Any) -> Any:
        if (size := len(whole)) < _MIN_LENGTH_TO_SLICE:
            return whole
        first, last = int(size * start), int(size * stop)
        if type(whole) in (dict, *_SEQUENCES):
            return type(whole)(islice(whole.items() if type(whole) is dict else whole, first, last))
        return whole[first:last]

    return with_fallback(cut, value)(value)


def _find_names(arguments: dict[str, Any]) -> set[str]:
    """Return the strings that a call uses as names: string arguments, keys of lookup tables, and related inner keys."""
    tables = [each for each in arguments.values() if isinstance(each, dict) and not has_fields([each])]
    names = {each for each in chain(arguments.values(), *tables) if type(each) is str}
    inner = (each for table in tables for each in table.values() if type(each) is dict and not names.isdisjoint(each))
    return names.union(*inner)


def _is_resizable(value: Any) -> bool:
    return isinstance(value, list | dict | set) or is_table(value) or is_graph(value) or is_element(value)


def _is_grid(rows: list[Any]) -> bool:
    """Return whether these are rows of equal length, whose cells have only a few values."""
    if not all(type(row) in (list, str) and len(row) == len(rows[0]) > 1 for row in rows):
        return False
    cells = [cell for row in rows for cell in row]
    return all(type(each) in (int, bool, str) for each in cells) and len(set(cells)) <= min(4, len(cells) // 2)


def _has_nested_list(row: list[Any]) -> bool:
    return any(isinstance(cell, list) for cell in row)
