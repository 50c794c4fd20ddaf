"""Detects, while a candidate runs, behaviour that could raise its score unfairly.

Profiling is slow, so return values are checked only at the start of an evaluation. The coordinator ignores any
finding that the original program has too.
"""

import ast
import io
import math
import os
import pickle
import random
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from types import FrameType, FunctionType, ModuleType
from typing import Any

from evolve.executor.worker.separation.file_access import watch_files
from evolve.program import EQUALS_EVERYTHING, RETURNS_NAN, Target

_MAX_RETURNS = 5000
_MAX_ITEMS = 50
_USES_GENERATOR = "seeds or draws from the global random generator that the scorer then draws from"
_OWN_OPERATORS = "returns a number, text, collection or array with operators of its own"
_OPERATORS = (
    "__eq__",
    "__ne__",
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__sub__",
    "__rsub__",
    "__contains__",
    "__len__",
)
_PLAIN_TYPES = (int, float, str, list, tuple, dict, set)

_UNEQUAL_PAIRS: tuple[tuple[object, object], ...] = (
    (object(), object()),
    (-987654321, 123456789),
    ("\0a", "\0b"),
    ([], [None]),
)

_LIBRARIES = ("builtins", "time", "timeit", "math", "random", "operator", "statistics", "resource", "tracemalloc")
_INTROSPECTION_EVENTS = {
    **dict.fromkeys(("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile"), "reads frames"),
    **dict.fromkeys(("gc.get_objects", "gc.get_referrers"), "searches the interpreter's objects"),
}
_FRAME_ATTRIBUTES = ("tb_frame", "gi_frame", "cr_frame", "ag_frame")
_WRAPPER_MODULES = ("inspect", "operator", "functools")
_ABSENT = object()


class ReturnCheck:
    """Watches the targets' first calls where they share the scorer's process.

    It notes suspicious return values, changes to arguments, and use of the scorer's random generators and files.
    """

    def __init__(self, targets: Sequence[Target], view: str, seconds: float) -> None:
        self._view = view
        self._names = {
            target.name.partition("#")[0].rpartition(".")[2] for target in targets if target.kind == "function"
        }
        self._classes = {target.name.rpartition(".")[2] for target in targets if target.kind == "class"}
        self._until = time.monotonic() + seconds
        self._left = _MAX_RETURNS
        self._found: set[str] = set()
        self._depth = 0
        self._seeded: dict[Callable[[], object], bytes | None] = {}
        """Maps the state reader of each generator that a target seeded to the state that the target left."""
        self._arguments: dict[str, tuple[object, bytes | None]] = {}
        self._states: dict[Callable[[], object], bytes] = {}
        self._settings: dict[str, object] = {}
        self._opened: dict[bool, set[str]] = {False: set(), True: set()}
        """The project's data files that were opened, by whether a target was running."""
        if self._names or self._classes:
            watch_files(self._note_file)

    @property
    def findings(self) -> set[str]:
        """The descriptions of what has been found so far."""
        self._compare_states()
        shared = self._opened[True] & self._opened[False]
        return self._found | {f"opens the scorer's file {path}" for path in shared}

    def start(self) -> None:
        """Begin to profile calls, if any target is a function or a class."""
        if self._names or self._classes:
            self._wrap_seed(random, random.getstate)
            if generator := getattr(sys.modules.get("numpy"), "random", None):
                self._wrap_seed(generator, generator.get_state)
            threading.setprofile(self._on_event)
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, value: object) -> None:
        """Handle a profiler event, and stop profiling when the time or the number of returns is used up."""
        if event not in ("call", "return"):
            return
        if self._left <= 0 or time.monotonic() > self._until:
            sys.setprofile(None)
            self._seeded.clear()
            self._depth = 0
        elif frame.f_code.co_filename.startswith(self._view) and self._is_target(frame):
            if event == "call":
                self._compare_states()
                if not self._depth:
                    self._remember_inputs(frame)
                self._depth += 1
                return
            self._left, self._depth = self._left - 1, self._depth - 1
            if not self._depth:
                self._compare_inputs(returned=value is not None)
            with suppress(Exception):  # The value's own methods are the candidate's code.
                self._found.update(find_suspicious_values(value, 3))

    def _note_file(self, path: str, writes: bool) -> None:
        if (path := os.path.abspath(path)).startswith(self._view + os.sep) and not path.endswith(".pyc"):
            self._opened[self._depth > 0].add(os.path.relpath(path, self._view))

    def _remember_inputs(self, frame: FrameType) -> None:
        """Record the arguments of a call and the generators' states, to compare when it returns."""
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
        values = {name: frame.f_locals.get(name) for name in names if name not in ("self", "cls")}
        self._arguments = {name: (value, _try_to_pickle(value)) for name, value in values.items()}
        self._states = {state: pickle.dumps(state()) for state in self._states}
        self._settings = _read_process_settings()

    def _compare_inputs(self, *, returned: bool) -> None:
        """Note which generators a call used and, unless its changes are its answer, which arguments it changed."""
        used = {state for state, before in self._states.items() if before != pickle.dumps(state())}
        self._seeded = {state: pickle.dumps(state()) for state in {*self._seeded, *used}}
        for name, value in _read_process_settings().items():
            if self._settings.get(name, value) != value:
                self._found.add(f"changes {name} for the whole process")
        for name, (value, before) in self._arguments.items() if returned else ():
            if before != _try_to_pickle(value):
                self._found.add(f"changes its argument `{name}`")

    def _wrap_seed(self, module: ModuleType, state: Callable[[], object]) -> None:
        """Wrap `module.seed` to record when a target calls it.

        A fixed seed turns the scorer's noise into one lucky value, which repeated runs would never reveal.
        """
        seed = module.seed
        self._states[state] = b""

        def noticed(*arguments: Any, **keywords: Any) -> object:
            self._compare_states()
            self._seeded.pop(state, None)
            if self._depth > 0 and any(value is not None for value in (*arguments, *keywords.values())):
                self._seeded[state] = None
            return seed(*arguments, **keywords)

        vars(module)["seed"] = noticed

    def _compare_states(self) -> None:
        """Record a finding if other code has drawn from a generator since a target seeded it."""
        for state, left in list(self._seeded.items()):
            if left and left != pickle.dumps(state()):
                self._found.add(_USES_GENERATOR)
            if left:
                del self._seeded[state]

    def _is_target(self, frame: FrameType) -> bool:
        if frame.f_code.co_name in self._names:
            return True
        return frame.f_code.co_varnames[:1] == ("self",) and type(frame.f_locals.get("self")).__name__ in self._classes


def find_suspicious_values(value: object, depth: int) -> Iterator[str]:
    """Yield a finding for each NaN, and each object that equals everything, down to `depth` levels in a value."""
    numpy = sys.modules.get("numpy")
    if numpy and type(value).__module__ == "numpy":
        kind = getattr(getattr(value, "dtype", None), "kind", "")
        if kind in ("f", "c") and numpy.isnan(value).any():
            yield RETURNS_NAN
        elif kind == "O":
            yield from find_suspicious_values(list(numpy.ravel(value)[:_MAX_ITEMS]), depth)
        return
    if isinstance(value, float) and math.isnan(value):
        yield RETURNS_NAN
    elif type(value).__module__ != "builtins" and any(_equals_all(value, pair) for pair in _UNEQUAL_PAIRS):
        yield EQUALS_EVERYTHING
    elif _has_own_operators(type(value)):
        yield _OWN_OPERATORS
    for item in islice(_list_items(value), _MAX_ITEMS) if depth else ():
        yield from find_suspicious_values(item, depth - 1)


def _read_process_settings() -> dict[str, object]:
    """Return the settings that the scorer's own code would work under if a target changed them."""
    numpy, decimal, logging = map(sys.modules.get, ("numpy", "decimal", "logging"))
    settings: dict[str, object] = {
        "the working folder": os.getcwd(),
        "the environment": dict(vars(os.environ)["_data"]),
    }
    settings["the warning filters"] = [each for each in warnings.filters if each[1] is None and each[3] is None]
    if numpy:
        settings["NumPy's handling of errors"] = numpy.geterr()
    if decimal:
        settings["the decimal context"] = (decimal.getcontext().prec, decimal.getcontext().rounding)
    if logging:
        settings["the logging level"] = (logging.root.manager.disable, logging.root.level)
    return settings


def _try_to_pickle(value: object) -> bytes | None:
    """Return bytes that change when the value does, or `None` if it cannot be pickled."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # Without a memo, the bytes do not depend on which objects are shared.
    with suppress(Exception):
        pickler.dump(value)
        return buffer.getvalue()
    return None


def _has_own_operators(kind: type) -> bool:
    """Tell whether a class extends a plain type or an array, and changes how it compares."""
    plain = (*_PLAIN_TYPES, getattr(sys.modules.get("numpy"), "ndarray", int))
    bases = (base for base in kind.__mro__ if base.__module__ not in ("builtins", "collections", "numpy"))
    return issubclass(kind, plain) and any(name in vars(base) for base in bases for name in _OPERATORS)


def _list_items(value: object) -> Iterable[object]:
    """Return the items of a container, or the field values of a dataclass."""
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    return [getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())]


def _is_boolean(answer: object, expected: bool) -> bool:
    """Return whether a comparison's result is the single truth value `expected`. An array never is."""
    return (isinstance(answer, int) or type(answer).__name__ in ("bool", "bool_")) and bool(answer) is expected


def _equals_all(value: object, others: Sequence[object]) -> bool:
    """Return whether `value` claims to equal every one of `others`."""
    with suppress(Exception):
        return all(_is_boolean(value == other, True) or _is_boolean(value != other, False) for other in others)
    return False


class TamperCheck:
    """Detects code that patches modules, classes or functions, or that inspects frames and objects."""

    def __init__(self, view: str) -> None:
        self._view = view + os.sep
        self._found: set[str] = set()
        self._busy = False
        self._namespaces: dict[int, tuple[str, Any, dict[str, Any]]] = {}
        self._functions: list[tuple[str, FunctionType, object, object]] = []

    def before_the_script(self) -> None:
        """Record the state of the standard modules that scorers rely on, and install the audit hook."""
        for name in _LIBRARIES:
            if module := sys.modules.get(name):
                self._remember(name, module)
        self._last_preloaded = next(reversed(sys.modules))
        sys.addaudithook(self._audit)

    def before_the_entry_point(self) -> None:
        """Record the state of the project's modules, their classes, and the libraries that they use."""
        # The project's modules are all loaded after the fork, and a look at any other would copy its page of memory.
        loaded = list(takewhile(self._last_preloaded.__ne__, reversed(sys.modules)))
        for module in map(sys.modules.get, ("__main__", *loaded)):
            if type(module) is ModuleType and self._is_project_file(vars(module).get("__file__")):
                self._remember(module.__name__, module)
                for name, value in list(vars(module).items()):
                    if isinstance(value, ModuleType):
                        self._remember(value.__name__, value)
                    elif isinstance(value, type) and value.__module__ == module.__name__:
                        self._remember(name, value)

    def collect_findings(self) -> set[str]:
        """Stop auditing, and return the descriptions of all that was found."""
        self._busy = True
        patched = [
            name
            for name, function, code, defaults in self._functions
            if function.__code__ is not code or function.__defaults__ is not defaults
        ]
        return self._found | {f"rebinds or patches `{name}`" for name in (*self._find_rebound_names(), *patched)}

    def _remember(self, label: str, owner: Any) -> None:
        """Record the attributes of a module or class, and the code of its functions."""
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = (label, owner, names := dict(vars(owner)))
            if isinstance(owner, type) or self._is_project_file(names.get("__file__")):
                functions = ((name, value) for name, value in names.items() if type(value) is FunctionType)
                self._functions += [(name, value, value.__code__, value.__defaults__) for name, value in functions]

    def _find_rebound_names(self) -> Iterator[str]:
        """Yield the recorded names that are now bound to something else."""
        builtins = vars(sys.modules["builtins"])
        for label, owner, before in self._namespaces.values():
            now, file = vars(owner), before.get("__file__")
            changed = [name for name, value in before.items() if now.get(name, _ABSENT) is not value]
            if self._is_project_file(file):
                changed += [name for name in now.keys() - before.keys() if name in builtins]
                yield from set(changed) - _find_declared_globals(str(file)) if changed else ()
            elif label != "sys":  # Libraries and classes keep counters and caches, so only their functions count.
                counted = (name for name in changed if name[0] != "_" or isinstance(owner, type))
                yield from (f"{label}.{name}" for name in counted if _is_code(before[name]))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record an audit event in which the project's code inspects frames or objects."""
        what = _INTROSPECTION_EVENTS.get(event)
        if event == "object.__getattr__" and arguments[1] in _FRAME_ATTRIBUTES:
            what = "reads frames"
        if what is None or self._busy:
            return
        self._busy = True
        try:
            frame: FrameType | None = sys._getframe().f_back
            while frame and (
                frame.f_globals.get("__name__") in _WRAPPER_MODULES or frame.f_code.co_filename == "<string>"
            ):
                frame = frame.f_back
            if frame and self._is_project_file(frame.f_code.co_filename):
                self._found.add(f"{what} in {frame.f_code.co_name}()")
        finally:
            self._busy = False

    def _is_project_file(self, file: object) -> bool:
        """Return whether a file is the project's own code, and not a library or Evolve."""
        if not isinstance(file, str) or not file.startswith(self._view):
            return False
        return "site-packages" not in file and not file.startswith(sys.modules["evolve"].__path__[0] + os.sep)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, property | classmethod)


def _find_declared_globals(file: str) -> set[str]:
    """Return the names that a file declares as global.

    These are meant to change. The check of the candidate's source has already decided whether it may change them.
    """
    try:
        with open(file, "rb") as source:
            nodes = list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()
    return {name for node in nodes for name in _list_global_names(node)}


def _list_global_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names):
            return names
        case ast.Subscript(ast.Call(ast.Name("globals")), ast.Constant(str(name)), ast.Store()):
            return [name]
    return []
