"""Looks into values of any class, to find their parts, their types and the fields that they lack."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

from evolve.scorers.function.sandboxed.constants import is_pinned

_MAX_PARTS, _MAX_CHILDREN, _MAX_DEPTH = 2000, 200, 6


def is_element(value: Any) -> bool:
    """Return whether the value is an element of an XML tree."""
    return hasattr(type(value), "makeelement")


def is_graph(value: Any) -> bool:
    """Return whether the value is a graph with the interface of NetworkX."""
    return all(hasattr(type(value), name) for name in ("add_edge", "add_node", "subgraph", "is_multigraph"))


def is_table(value: Any) -> bool:
    """Return whether the value is an array, a series or a data frame with at least one dimension."""
    return type(value).__name__ in ("ndarray", "Series", "DataFrame") and getattr(value, "ndim", 0) > 0


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes of an object that holds data. Code, enums, constants and tables have none."""
    if callable(value) or isinstance(value, Enum | ModuleType) or is_table(value) or is_pinned(value):
        return {}
    members = (pair for base in type(value).__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    slots = (name for name, each in members if type(each) is MemberDescriptorType)
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    return {name: each for name, each in found.items() if not name.endswith("__")}


def list_children(value: Any) -> list[tuple[Any, Any]]:
    """List the first items or attributes of a value, each with its key, position or name."""
    if type(value) in (int, float, str, bytes, bool) or is_pinned(value):
        return []
    if isinstance(value, dict):
        return list(islice(value.items(), _MAX_CHILDREN))
    if isinstance(value, list | tuple | deque | set | frozenset) or is_element(value):
        return list(enumerate(islice(value, _MAX_CHILDREN)))
    return list(attributes_of(value).items())


def walk(value: Any) -> Iterator[Any]:
    """Yield the value and its parts, the outer ones first."""
    found, seen = [value], {id(value)}
    for each in found:
        yield each
        for _, child in list_children(each) if len(found) < _MAX_PARTS else ():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)


def list_types(value: Any) -> set[tuple[object, ...]]:
    """Return the value's type, and which types it holds in which kinds of container and in which attributes."""
    found: set[tuple[object, ...]] = {(type(value),)}
    for part in walk(value):
        is_object = not isinstance(part, dict)
        for key, child in list_children(part):
            found.add((type(part), key if is_object and isinstance(key, str) else type(key), type(child)))
    return found


def find_missing_field(value: Any, recorded: Sequence[Any], names: Collection[str], depth: int = 0) -> str | None:
    """Return one of `names` that all the recorded values have as a key, column or attribute, and that the value lacks.

    Its parts are compared with the parts in the same place of the recorded values.
    """
    others = [_map_fields(each) for each in recorded[:_MAX_CHILDREN] if type(each) is type(value)]
    if not others or depth > _MAX_DEPTH:
        return None
    shared = {key for key in others[0] if key in names and all(key in each for each in others)}
    if missing := shared - set(value if isinstance(value, dict) else _map_fields(value)):
        return str(min(missing))
    anywhere = [child for each in others for child in each.values()]
    for key, child in list_children(value):
        peers = [each[key] for each in others] if key in shared else anywhere
        if found := find_missing_field(child, peers, names, depth + 1):
            return found
    return None


def _map_fields(value: Any) -> dict[Any, Any]:
    if callable(value) and not isinstance(value, type | dict):  # An object with `__call__` has fields too.
        return dict(getattr(value, "__dict__", {}))
    return dict.fromkeys(value.columns) if is_table(value) and hasattr(value, "columns") else dict(list_children(value))
