"""Pickles the scorer's values for the candidate. What cannot be copied stays with the scorer, and a handle crosses."""

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from evolve.executor.worker.separation.changes import CACHED_FUNCTION, is_array
from evolve.executor.worker.separation.connection import Handles, Proxy
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.generators import Generators, is_generator
from evolve.executor.worker.separation.modules import ProjectModules
from evolve.program import Separation

_PROTOCOL = 4
"""With protocol 5, the copy of a read-only array would be read-only too."""
_DEEPEST_PICKLE = 12_000
"""A recursion limit that is enough for a linked list of a few thousand nodes, and that fits in the stack."""


def load_reference(kind: str, *details: Any) -> Any:
    """Stand in a pickle for something that is not copied.

    `ArgumentLoader` puts its own function in this one's place.
    """
    raise pickle.UnpicklingError("only the candidate's process can load this")


class ArgumentPickler(pickle.Pickler):
    """Pickles the values of one message, in the scorer's process."""

    def __init__(self, crossing: "Crossing", *, is_trial: bool = False) -> None:
        """Start a message. A trial hands nothing over, and its bytes only show whether the values have changed."""
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, _PROTOCOL)
        self._crossing = crossing
        self._is_trial = is_trial
        self._objects: dict[int, Any] | None = None
        self.ends: list[int] = []
        """For each value, how many objects were pickled up to its end."""

    def dump_all(self, values: Sequence[Any], *, counts: bool = False) -> bytes:
        """Return one pickle after another. With `counts`, also fill `ends`."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_PICKLE))
        try:
            for value in values:
                self.dump(value)
                if counts:
                    self.ends.append(len(self.memo.copy()))
        finally:
            sys.setrecursionlimit(limit)
        return self._buffer.getvalue()

    @property
    def size(self) -> int:
        """The bytes that have been written."""
        return self._buffer.tell()

    def find_object(self, number: int) -> Any:
        """Return the scorer's own object, for the number that its copy has."""
        if self._objects is None:
            self._objects = dict(self.memo.copy().values())
        return self._objects[number]

    def reducer_override(self, value: Any) -> Any:
        """Decide whether an object crosses by name, as a copy or as a handle."""
        crossing = self._crossing
        if value is load_reference or is_array(value):
            return NotImplemented
        if isinstance(value, Proxy):
            return load_reference, ("candidate's", vars(value)["_evolve_handle"])
        if isinstance(value, type) and "_evolve_target" in vars(value):
            return load_reference, ("candidate's", vars(vars(value)["_evolve_target"])["_evolve_handle"])
        if isinstance(value, ModuleType) and not crossing.modules.path_of_file(getattr(value, "__file__", None)):
            return load_reference, ("module", value.__name__)
        if is_generator(value):
            details = (id(value),) if self._is_trial else crossing.generators.export(value)
            return load_reference, ("generator", *details)
        if isinstance(value, type | FunctionType) or type(value) is CACHED_FUNCTION:
            if crossing.has_definition(value) and (isinstance(value, type) or _is_found_by_name(value)):
                return NotImplemented
        elif not _stays_live(value, crossing.modules) and crossing.has_definition(type(value), of_an_instance=True):
            try:
                return value.__reduce_ex__(_PROTOCOL) if type(value) not in copyreg.dispatch_table else NotImplemented
            except Exception:  # A lock, a socket and the like.
                pass
        return load_reference, ("live", id(value)) if self._is_trial else ("live", *crossing.handles.export(value))


def _is_found_by_name(function: Any) -> bool:
    """Tell whether a function's name leads to it. A wrapper may bear the name of another."""
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _stays_live(value: Any, modules: ProjectModules) -> bool:
    """Tell whether a copy of the object would lose its effect on the scorer, or carry the scorer's data with it."""
    if isinstance(value, BuiltinFunctionType):
        return not isinstance(value.__self__, ModuleType | type | None)
    if isinstance(value, MethodType):
        return not isinstance(value.__self__, type) or bool(modules.name_of(value.__self__))
    if callable(value) and (isinstance(value, functools.partial) or modules.name_of(type(value))):
        return True
    return isinstance(value, Iterator | io.IOBase | MethodWrapperType | ModuleType)


class Crossing:
    """What the scorer's process needs in order to pass values to the candidate."""

    def __init__(self, facts: Facts, modules: ProjectModules, handles: Handles) -> None:
        self.modules = modules
        self.handles = handles
        self.generators = Generators(facts)
        self._facts = facts
        self._rewritten = self._defined = frozenset[str]()
        self._known: dict[Any, bool] = {}

    def set_candidate(self, separation: Separation) -> None:
        """Take note of what the candidate's process defines, before the first value is passed."""
        self._rewritten = frozenset(separation.candidate_files)
        self._defined = frozenset(separation.definitions)

    def has_definition(self, definition: Any, *, of_an_instance: bool = False) -> bool:
        """Tell whether the candidate's process can find a function or a class by its name."""
        if definition in self._known:
            return self._known[definition]
        name = self.modules.name_of(definition)
        if name is None:  # A library's class may have no name of its own, and still say how to copy an instance.
            return of_an_instance or "<" not in getattr(definition, "__qualname__", "<")
        path, _, qualified = name.partition("::")
        top = f"{path}::{qualified.partition('.')[0]}"
        found = "<" not in qualified and (path not in self._rewritten or top in self._defined)
        if found and isinstance(definition, type):
            self._facts.note("class", top)
            self._known[definition] = found
        return found


class ArgumentLoader(pickle.Unpickler):
    """Loads the values of one message, in the candidate's process."""

    def __init__(self, content: bytes, load_reference: Callable[..., Any], on_name: Callable[[str], None]) -> None:
        """`on_name` hears the name of each module before something is taken from it."""
        super().__init__(io.BytesIO(content))
        self._load_reference = load_reference
        self._on_name = on_name
        self.classes: list[type] = []

    def load_all(self, count: int) -> list[Any]:
        """Return the values."""
        return [self.load() for _ in range(count)]

    def find_class(self, module: str, name: str) -> Any:
        """Return a class or a function by its name, and remember each class."""
        if (module, name) == (__name__, "load_reference"):
            return self._load_reference
        self._on_name(module)
        if isinstance(found := super().find_class(module, name), type):
            self.classes.append(found)
        return found
