"""Finds the names of constants, such as sentinels and token types. Code tells these by identity, so a copy is no use.

The call recorder imports a copy of this file, so it must import nothing of Evolve.
"""

import copyreg
import re
import sys
from enum import Enum
from functools import cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_IMMUTABLE = (tuple, frozenset, str, bytes, int, float)
_TEST_MODULE = re.compile(r"\b(tests?|test_\w*|\w*_test|conftest)\b")

_names: dict[tuple[int, str], tuple[str, object]] = {}
"""The name of each constant by its id and the module that was searched. It is held, so that its id stays its own."""
_pinned: dict[int, str] = {}


def name_constant(value: Any, module: str = "") -> str | None:
    """Return `module:name` for a constant, or `None` for any other value.

    A constant is held by a module, by a class, or by another constant. The module of its class is searched, and so are
    `module` and the rest of its package. An object that may hold changing data is never a constant.
    """
    kind: type = type(value)
    if not _may_be_constant(kind):
        return None
    if (id(value), module) not in _names:
        if not issubclass(kind, _IMMUTABLE) and [*map(type, _attributes_of(value).values())] not in ([], [str]):
            return None
        found = list(_find_held(kind, module, len(sys.modules)))
        seen = {id(each) for _, each in found}
        for name, each in found:  # It may have made new members since the last search.
            _names.setdefault((id(each), module), (name, each))
            for key, member in _attributes_of(each).items():
                if type(member) is kind and id(member) not in seen and _is_capitalised(key):
                    seen.add(id(member))
                    found.append((f"{name}.{key}", member))
    return _names.get((id(value), module), (None,))[0]


def pin_constant(name: str) -> Any:
    """Return what has this name. If it is a constant, copying it gives the same object from now on, in this process."""
    kind: type = type(value := resolve_name(name))
    if _may_be_constant(kind):
        _pinned[id(value)] = name
        copyreg.pickle(kind, _reduce)
    return value


def is_pinned(value: object) -> bool:
    """Return whether the value is a constant of a call from which new inputs are made. It must stay as it is."""
    return id(value) in _pinned


def _reduce(value: Any) -> Any:
    name = _pinned.get(id(value)) or name_constant(value)
    return (resolve_name, (name,)) if name else value.__reduce_ex__(4)


@cache
def _may_be_constant(kind: type) -> bool:
    """Return whether this is a subclass of an immutable type, or a class of sentinels, which has no methods."""
    if kind is object:
        return True
    if str(kind.__module__).partition(".")[0] in (*sys.stdlib_module_names, "evolve") or issubclass(kind, Enum | type):
        return False
    if issubclass(kind, _IMMUTABLE):
        return not hasattr(kind, "_fields")
    members = {name for base in kind.__mro__[:-1] for name in vars(base)}
    return "__dict__" in members and "__call__" not in members and all(name.endswith("__") for name in members)


@cache
def _find_held(kind: type, module: str, imported: int) -> list[tuple[str, Any]]:
    """List the objects of a class that modules and their classes hold. It searches again when `imported` has grown."""
    package = module.partition(".")[0] + "."
    others = sorted(name for name in [*sys.modules] if f"{name}.".startswith(package) and not _TEST_MODULE.search(name))
    own = [] if _TEST_MODULE.search(kind.__module__) else [kind.__module__]
    found = []
    for name in dict.fromkeys([*own, module, *others]):
        if name == "__main__" or not isinstance(holder := sys.modules.get(name), ModuleType):
            continue
        for key, each in list(vars(holder).items()):
            if type(each) is kind and (_is_capitalised(key) or not issubclass(kind, _IMMUTABLE)):
                found.append((f"{name}:{key}", each))
            elif issubclass(type(each), type) and vars(each).get("__module__") == name:
                members = ((inner, one) for inner, one in vars(each).items() if type(one) is kind)
                found += [(f"{name}:{key}.{inner}", one) for inner, one in members if _is_capitalised(inner)]
    return found


def _attributes_of(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ else {}


def _is_capitalised(name: str) -> bool:
    """Return whether this is the name of a constant. A variable may have another value after a fresh import."""
    return name.lstrip("_")[:1].isupper()
