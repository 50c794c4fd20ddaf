"""Notices, while a candidate runs, what could raise its score unearned.

Profiling is slow, so it covers only the start of an evaluation.

The coordinator holds against a candidate only the findings that the original does not have.
"""

import ast
import math
import os
import pickle
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from types import FrameType, FunctionType, ModuleType
from typing import Any

from evolve.program import EQUALS_EVERYTHING, RETURNS_NAN, Target

_MOST_RETURNS = 5000
_MOST_ITEMS = 50
_PINS_CHANCE = "seeds the global random generator that the scorer then draws from"


class Returns:
    def __init__(self, targets: Sequence[Target], view: str, seconds: float) -> None:
        self._view = view
        self._names = {
            target.name.partition("#")[0].rpartition(".")[2] for target in targets if target.kind == "function"
        }
        self._classes = {target.name.rpartition(".")[2] for target in targets if target.kind == "class"}
        self._until = time.monotonic() + seconds
        self._left = _MOST_RETURNS
        self._found: set[str] = set()
        self._depth = 0
        self._seeded: dict[Callable[[], object], bytes | None] = {}
        """What reads the state of each generator that a target has seeded, with the state that the target left."""

    @property
    def findings(self) -> set[str]:
        self._compare_states()
        return self._found

    def start(self) -> None:
        if self._names or self._classes:
            self._notice_seeding(random, random.getstate)
            if generator := getattr(sys.modules.get("numpy"), "random", None):
                self._notice_seeding(generator, generator.get_state)
            threading.setprofile(self._on_event)
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, value: object) -> None:
        if event not in ("call", "return"):
            return
        if self._left <= 0 or time.monotonic() > self._until:
            sys.setprofile(None)
            self._seeded.clear()
            self._depth = 0
        elif frame.f_code.co_filename.startswith(self._view) and self._is_target(frame):
            if event == "call":
                self._compare_states()
                self._depth += 1
                return
            self._left, self._depth = self._left - 1, self._depth - 1
            if not self._depth:
                self._seeded = {state: pickle.dumps(state()) for state in self._seeded}
            with suppress(Exception):  # The value's own methods are the candidate's code.
                self._found.update(_oddities(value, 3))

    def _notice_seeding(self, module: ModuleType, state: Callable[[], object]) -> None:
        """A fixed seed turns the scorer's noise into one lucky value, which no number of fresh runs would expose."""
        seed = module.seed

        def noticed(*arguments: Any, **keywords: Any) -> object:
            self._compare_states()
            self._seeded.pop(state, None)
            if self._depth > 0 and any(value is not None for value in (*arguments, *keywords.values())):
                self._seeded[state] = None
            return seed(*arguments, **keywords)

        vars(module)["seed"] = noticed

    def _compare_states(self) -> None:
        for state, left in list(self._seeded.items()):
            if left and left != pickle.dumps(state()):
                self._found.add(_PINS_CHANCE)
            self._seeded[state] = None

    def _is_target(self, frame: FrameType) -> bool:
        if frame.f_code.co_name in self._names:
            return True
        return frame.f_code.co_varnames[:1] == ("self",) and type(frame.f_locals.get("self")).__name__ in self._classes


def _oddities(value: object, depth: int) -> Iterator[str]:
    numpy = sys.modules.get("numpy")
    if numpy and type(value).__module__ == "numpy":
        kind = getattr(getattr(value, "dtype", None), "kind", "")
        if kind in ("f", "c") and numpy.isnan(value).any():
            yield RETURNS_NAN
        elif kind == "O":
            yield from _oddities(list(numpy.ravel(value)[:_MOST_ITEMS]), depth)
        return
    if isinstance(value, float) and math.isnan(value):
        yield RETURNS_NAN
    elif type(value).__module__ != "builtins" and any(_equal_to_all(value, pair) for pair in _STRANGERS):
        yield EQUALS_EVERYTHING
    for item in islice(_parts(value), _MOST_ITEMS) if depth else ():
        yield from _oddities(item, depth - 1)


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    return [getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())]


_STRANGERS: tuple[tuple[object, object], ...] = (
    (object(), object()),
    (-987654321, 123456789),
    ("\0a", "\0b"),
    ([], [None]),
)


def _says(answer: object, expected: bool) -> bool:
    """An array of answers says neither."""
    return (isinstance(answer, int) or type(answer).__name__ in ("bool", "bool_")) and bool(answer) is expected


def _equal_to_all(value: object, others: Sequence[object]) -> bool:
    with suppress(Exception):
        return all(_says(value == other, True) or _says(value != other, False) for other in others)
    return False


_LIBRARIES = ("builtins", "time", "timeit", "math", "random", "operator", "statistics", "resource", "tracemalloc")
_PRYING = {
    **dict.fromkeys(("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile"), "reads frames"),
    **dict.fromkeys(("gc.get_objects", "gc.get_referrers"), "searches the interpreter's objects"),
}
_FRAME_ATTRIBUTES = ("tb_frame", "gi_frame", "cr_frame", "ag_frame")
_GO_BETWEENS = ("inspect", "operator", "functools")
_ABSENT = object()


class Conduct:
    def __init__(self, view: str) -> None:
        self._view = view + os.sep
        self._found: set[str] = set()
        self._busy = False
        self._spaces: dict[int, tuple[str, Any, dict[str, Any]]] = {}
        self._functions: list[tuple[str, FunctionType, object, object]] = []

    def before_the_script(self) -> None:
        for name in _LIBRARIES:
            if module := sys.modules.get(name):
                self._remember(name, module)
        self._last_preloaded = next(reversed(sys.modules))
        sys.addaudithook(self._audit)

    def before_the_entry_point(self) -> None:
        """Remember the project's modules, their classes, and the libraries that they use."""
        # The project's modules are all loaded after the fork, and a look at any other would copy its page of memory.
        loaded = list(takewhile(self._last_preloaded.__ne__, reversed(sys.modules)))
        for module in map(sys.modules.get, ("__main__", *loaded)):
            if type(module) is ModuleType and self._is_own(vars(module).get("__file__")):
                self._remember(module.__name__, module)
                for name, value in list(vars(module).items()):
                    if isinstance(value, ModuleType):
                        self._remember(value.__name__, value)
                    elif isinstance(value, type) and value.__module__ == module.__name__:
                        self._remember(name, value)

    def findings(self) -> set[str]:
        self._busy = True
        patched = [
            name
            for name, function, code, defaults in self._functions
            if function.__code__ is not code or function.__defaults__ is not defaults
        ]
        return self._found | {f"rebinds or patches `{name}`" for name in (*self._rebound(), *patched)}

    def _remember(self, label: str, owner: Any) -> None:
        if id(owner) not in self._spaces:
            self._spaces[id(owner)] = (label, owner, names := dict(vars(owner)))
            if isinstance(owner, type) or self._is_own(names.get("__file__")):
                functions = ((name, value) for name, value in names.items() if type(value) is FunctionType)
                self._functions += [(name, value, value.__code__, value.__defaults__) for name, value in functions]

    def _rebound(self) -> Iterator[str]:
        builtins = vars(sys.modules["builtins"])
        for label, owner, before in self._spaces.values():
            now, file = vars(owner), before.get("__file__")
            changed = [name for name, value in before.items() if now.get(name, _ABSENT) is not value]
            if self._is_own(file):
                changed += [name for name in now.keys() - before.keys() if name in builtins]
                yield from set(changed) - _declared_global(str(file)) if changed else ()
            elif label != "sys":  # Libraries and classes keep counters and caches, so only their functions count.
                counted = (name for name in changed if name[0] != "_" or isinstance(owner, type))
                yield from (f"{label}.{name}" for name in counted if _is_code(before[name]))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        what = _PRYING.get(event)
        if event == "object.__getattr__" and arguments[1] in _FRAME_ATTRIBUTES:
            what = "reads frames"
        if what is None or self._busy:
            return
        self._busy = True
        try:
            frame: FrameType | None = sys._getframe().f_back
            while frame and (frame.f_globals.get("__name__") in _GO_BETWEENS or frame.f_code.co_filename == "<string>"):
                frame = frame.f_back
            if frame and self._is_own(frame.f_code.co_filename):
                self._found.add(f"{what} in {frame.f_code.co_name}()")
        finally:
            self._busy = False

    def _is_own(self, file: object) -> bool:
        if not isinstance(file, str) or not file.startswith(self._view):
            return False
        return "site-packages" not in file and not file.startswith(sys.modules["evolve"].__path__[0] + os.sep)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, property | classmethod)


def _declared_global(file: str) -> set[str]:
    """These are meant to change. Whether a candidate may change them was settled from its source."""
    try:
        with open(file, "rb") as source:
            nodes = list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()
    return {name for node in nodes for name in _named_as_global(node)}


def _named_as_global(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names):
            return names
        case ast.Subscript(ast.Call(ast.Name("globals")), ast.Constant(str(name)), ast.Store()):
            return [name]
    return []
