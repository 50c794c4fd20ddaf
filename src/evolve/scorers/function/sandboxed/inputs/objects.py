"""Makes new values from recorded objects of any class, in ways that keep the class's invariants."""

import copy
import inspect
import random
import re
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice, pairwise
from types import FunctionType, MethodType
from typing import Any

from evolve.scorers.function.sandboxed.inputs.shapes import (
    attributes_of,
    is_element,
    is_graph,
    is_table,
    list_types,
    walk,
)
from evolve.scorers.function.sandboxed.inputs.strategies import find_constructor_fields, has_fields, with_fallback
from evolve.scorers.function.sandboxed.stand_ins import StandIn

_LONGEST_UNCUT, _CHARACTERS_PER_ITEM, _MAX_CUT_DEPTH = 12, 12, 4
_MAX_SAMPLES, _DEEPEST_TREE, _MAX_METHOD_CALLS, _METHOD_TRIES = 200, 30, 70, 4
_SIZED = (str, bytes, list, tuple, dict)
_ADDING_METHOD = re.compile(r"(add|append|insert|push|put|enqueue|set|record|register)(_|$)")


class Excerpter:
    """Cuts every long collection of a call down to a run of its items. Those of equal length keep the same rows."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self._size, self._position = size, rng.choice([0, rng.random(), rng.random(), rng.random()])

    def cut_call(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Return the smaller arguments, or `None` if there is nothing to cut."""
        return arguments | changed if (changed := self._cut_each(arguments, 0)) else None

    def _cut_each(self, values: dict[Any, Any], depth: int) -> dict[Any, Any]:
        """Return only those values that could be cut."""
        cut = {key: with_fallback(lambda it: self._cut(it, depth + 1), each)(each) for key, each in values.items()}
        return {key: each for key, each in cut.items() if each is not values[key]}

    def _choose_rows(self, length: int, scale: int = 1) -> slice:
        if length <= max(self._size, _LONGEST_UNCUT) * scale:
            return slice(0, length)
        start = int(self._position * (length - self._size * scale))
        return slice(start, start + self._size * scale)

    def _cut(self, value: Any, depth: int) -> Any:
        """Return a smaller value, or the very same one."""
        kind = type(value)
        if depth > _MAX_CUT_DEPTH:
            return value
        if not (kind in (str, bytes, list, tuple, deque) or isinstance(value, dict) or _is_library_collection(value)):
            return self._cut_object(value, depth)
        rows = self._choose_rows(len(value), _CHARACTERS_PER_ITEM if kind in (str, bytes) else 1)
        is_whole = rows == slice(0, len(value))
        if kind in (list, tuple, deque):
            items = dict(enumerate(islice(value, rows.start, rows.stop)))
            changed = self._cut_each(items, depth)
            return value if is_whole and not changed else kind((items | changed).values())
        if isinstance(value, dict):
            items = dict(value if has_fields([value]) else islice(value.items(), rows.start, rows.stop))
            if not (changed := self._cut_each(items, depth)) and len(items) == len(value):
                return value
            (made := copy.copy(value)).clear()
            for key, each in (items | changed).items():
                made[key] = each
            return made
        if is_element(value):
            made = _copy_element(value)
            made.extend(self._cut(child, depth + 1) for child in value[rows])
            return value if is_whole and list(made) == list(value) else made
        if is_whole:
            return value
        if is_graph(value):
            return value.subgraph(list(value)[rows]).copy()
        return _cut_table(value, rows) if is_table(value) else value[rows]

    def _cut_object(self, value: Any, depth: int) -> Any:
        """Cut an object's collections, unless its other attributes may depend on them."""
        attributes = attributes_of(value)
        if not (changed := self._cut_each(attributes, depth)):
            return value
        fields = find_constructor_fields(value)
        if attributes.keys() <= set(fields.values()):
            return with_attributes(value, changed)
        if changed.keys() & set(fields.values()):
            return type(value)(**{name: changed.get(field, getattr(value, field)) for name, field in fields.items()})
        lengths = {len(attributes[name]) for name in changed}
        has_count = any(type(each) is int and each in lengths for each in attributes.values())
        are_rows = len(changed) == 1 or not any(isinstance(each, dict) for each in changed.values())
        return with_attributes(value, changed) if len(lengths) == 1 and are_rows and not has_count else value


def with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """Return a copy of the object with these attributes replaced, even if it is frozen."""
    made = copy.copy(value)
    for name, each in attributes.items():
        object.__setattr__(made, name, each)
    return made


def make_graph(template: Any, nodes: list[Any], rng: random.Random, vary: Callable[[Any], Any], is_chain: bool) -> Any:
    """Return a graph of the template's class on these nodes, whose attributes are like the template's."""
    made = type(template)()
    made.graph.update(template.graph)
    node_data = [data for _, data in islice(template.nodes(data=True), _MAX_SAMPLES)]
    edge_data = [edge[-1] for edge in islice(template.edges(data=True), _MAX_SAMPLES)] or [{}]

    def draw(samples: list[dict[Any, Any]]) -> dict[Any, Any]:
        return {key: vary(each) for key, each in rng.choice(samples).items()}

    made.add_nodes_from((node, draw(node_data)) for node in nodes)
    count, has_loops = len(nodes) * rng.choice([1, 2, 4]) // 2, rng.random() < 0.15
    pairs = pairwise(nodes) if is_chain else (rng.choices(nodes, k=2) for _ in range(count))
    made.add_edges_from((one, other, draw(edge_data)) for one, other in pairs if has_loops or one != other)
    return made


def make_tree(template: Any, size: int, rng: random.Random, is_chain: bool) -> Any:
    """Return an XML tree with the template's root and `size` of its elements, in a new arrangement."""
    pool = list(islice(template.iter(), _MAX_SAMPLES))
    pool = rng.choices(pool[1:] if pool[1:] and rng.random() < 0.7 else pool, k=size)
    parents, is_flat = [(_copy_element(template), 0)], rng.random() < 0.2
    for each in rng.choices(pool, k=size):
        parent, depth = parents[-1] if is_chain else parents[0] if is_flat else rng.choice(parents)
        parent.append(child := _copy_element(each))
        if depth < _DEEPEST_TREE:
            parents.append((child, depth + 1))
    return parents[0][0]


def grow_by_methods(value: Any, size: int, rng: random.Random, vary: Callable[[Any], Any]) -> Any:
    """Return a copy of the object to which one of its own methods has added values like those that it holds.

    The arguments are guessed, so a result that holds a new type is dropped. If none is left, the object is returned.
    """
    names = [name for name in dir(type(value)) if _ADDING_METHOD.match(name)] if attributes_of(value) else []
    parts = [each for each in walk(value) if each is not value and not isinstance(each, list | dict | set | deque)]
    for _ in range(_METHOD_TRIES if names and parts else 0):
        with suppress(Exception):
            method = getattr(made := copy.deepcopy(value), rng.choice(names))
            needed = [each for each in inspect.signature(method).parameters.values() if each.default is each.empty]
            samples = rng.choices(parts, k=len(needed))
            for _ in range(min(size, _MAX_METHOD_CALLS)):
                method(*map(vary, samples))
            if list_types(made) <= list_types(value):
                return made
    return value


def change_one_value(arguments: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Return the arguments with one number or text, at any depth, replaced by one like another of theirs.

    The result is nearly a real call, such as a search tree with one key out of place. Objects are made anew by their
    constructors.
    """
    pool = [each for each in walk(arguments) if type(each) in (int, float, str)]

    def change(value: Any) -> Any:
        if (kind := type(value)) in (int, float, str):
            other = rng.choice([each for each in pool if type(each) is kind] or [value])
            return _mutate(other, rng) if other == value or rng.random() < 0.3 else other
        if kind in (list, tuple):
            return kind(change_part(dict(enumerate(value))).values())
        if kind is dict:
            return change_part(value)
        fields = find_constructor_fields(value) if attributes_of(value) else {}
        if fields and attributes_of(value).keys() <= set(fields.values()):
            return kind(**change_part({name: getattr(value, field) for name, field in fields.items()}))
        return _mutate(value, rng) if kind is bool else value

    def change_part(parts: dict[Any, Any]) -> dict[Any, Any]:
        keys = [key for key, each in parts.items() if each is not None]
        return parts | {(key := rng.choice(keys)): change(parts[key])} if keys else parts

    changed: dict[str, Any] = with_fallback(change_part, arguments)(arguments)
    return changed


def mutate_part(values: list[Any], names: Collection[str], rng: random.Random) -> None:
    """Change one number, text or list in place, in or under an attribute of the values that has one of the names."""
    places = [
        (holder, name, each)
        for holder in islice(walk(values), _MAX_SAMPLES)
        for name, each in attributes_of(holder).items()
        if (name in names or name.lstrip("_") in names) and type(each) in (bool, int, float, *_SIZED)
        if not _is_a_length(each, holder)
    ]
    holder, name, value = rng.choice(places)
    object.__setattr__(holder, name, _mutate(value, rng, may_resize=not _has_its_length(value, holder)))


def _is_callable_object(value: Any) -> bool:
    """Return whether the value is an object that holds data and can also be called."""
    is_code = isinstance(value, type | FunctionType | MethodType | StandIn)
    return callable(value) and not is_code and bool(getattr(value, "__dict__", None))


def rebuild_changed(value: Any, rng: random.Random, depth: int = _MAX_CUT_DEPTH) -> Any:
    """Return a callable object that is rebuilt as pickle would rebuild it, but from slightly different parts.

    Any other value is unchanged.
    """

    def change(part: Any) -> Any:
        if _is_callable_object(part):
            return rebuild_changed(part, rng, depth - 1) if depth else part
        return _mutate(part, rng) if rng.random() < 0.5 else part

    def rebuild(whole: Any) -> Any:
        make, arguments, *rest = whole.__reduce_ex__(4)
        if not any(rest):
            return make(*(each if type(each) is str else change(each) for each in arguments))  # A text may be a name.
        attributes = vars(whole).items()
        return with_attributes(whole, {name: change(each) for name, each in attributes if not name.endswith("__")})

    return with_fallback(rebuild, value)(value) if _is_callable_object(value) else value


def _mutate(value: Any, rng: random.Random, *, may_resize: bool = True) -> Any:
    """Return a value of the same type that differs a little, or the same one if its type is unknown."""
    kind = type(value)
    if kind is bool:
        return not value
    if kind in (int, float):
        return value + kind(rng.choice([-1, 1]) * rng.choice([1, 1, 2, rng.randint(3, 40)]))
    if kind not in _SIZED or not value:
        return value
    if kind is dict:
        return value | {(key := rng.choice(list(value))): _mutate(value[key], rng)}
    at, other = rng.randrange(len(value)), rng.randrange(len(value))
    is_text = kind in (str, bytes)
    if may_resize and rng.random() < 0.5:
        return value[:at] + value[other:]
    return value[:at] + (value[other : other + 1] if is_text else kind([_mutate(value[at], rng)])) + value[at + 1 :]


def _is_a_length(value: Any, holder: Any) -> bool:
    others = attributes_of(holder).values()
    return type(value) is int and value > 1 and any(type(each) in _SIZED and len(each) == value for each in others)


def _has_its_length(value: Any, holder: Any) -> bool:
    others = attributes_of(holder).values()
    return type(value) in _SIZED and any(type(each) is int and each == len(value) for each in others)


def _is_library_collection(value: Any) -> bool:
    return is_table(value) or is_graph(value) or is_element(value)


def _cut_table(table: Any, rows: slice) -> Any:
    if not hasattr(table, "iloc"):
        return table[tuple(rows if size == len(table) else slice(None) for size in table.shape)].copy()
    part = table.iloc[rows].copy()
    return part.reset_index(drop=True) if type(table.index).__name__ == "RangeIndex" else part


def _copy_element(element: Any) -> Any:
    """Return a copy of an element without its children."""
    made = element.makeelement(element.tag, dict(element.attrib))
    made.text, made.tail = element.text, element.tail
    return made
