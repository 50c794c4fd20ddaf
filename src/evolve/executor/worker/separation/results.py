"""Writes a candidate's result as plain data, and builds the scorer's copy from that.

A value is a JSON scalar, or a list that starts with the name of its kind. Reading one runs none of the candidate's
code, and builds only built-in types, a few library types, and classes that the scorer has already loaded.
"""

import base64
import builtins
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import pathlib
import sys
import time
import types
import uuid
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from evolve.executor.worker.separation.changes import SCALARS, read_attributes
from evolve.executor.worker.separation.connection import Handles, Method, Proxy
from evolve.executor.worker.separation.modules import ProjectModules

HUGE = 1e30
"""Stands in for infinity. It fits in 32 bits, and its square in 64."""
_LARGEST_JSON_INT = 1 << 63
_FACTORIES = (list, dict, set, int, float, str, bool, tuple)
_now = time.perf_counter

_BY_PARTS: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    complex: (lambda value: (value.real, value.imag), complex),
    range: (lambda value: (value.start, value.stop, value.step), range),
    slice: (lambda value: (value.start, value.stop, value.step), slice),
    bytearray: (lambda value: [bytes(value)], bytearray),
    array: (lambda value: (value.typecode, value.tolist()), array),
    frozenset: (lambda value: [list(value)], frozenset),
    collections.deque: (lambda value: (list(value), value.maxlen), collections.deque),
    collections.Counter: (lambda value: [dict(value)], collections.Counter),
    collections.OrderedDict: (lambda value: [dict(value.items())], collections.OrderedDict),
    types.SimpleNamespace: (lambda value: [dict(vars(value))], lambda items: types.SimpleNamespace(**items)),
    fractions.Fraction: (lambda value: (value.numerator, value.denominator), fractions.Fraction),
    decimal.Decimal: (lambda value: [str(value) if value.is_finite() else float(value)], decimal.Decimal),
    pathlib.PosixPath: (lambda value: [str(value)], pathlib.PosixPath),
    uuid.UUID: (lambda value: [str(value)], uuid.UUID),
    datetime.timedelta: (lambda value: (value.days, value.seconds, value.microseconds), datetime.timedelta),
    datetime.date: (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda value: [value.isoformat()], datetime.time.fromisoformat),
    datetime.datetime: (lambda value: [value.isoformat()], datetime.datetime.fromisoformat),
}
"""For each of these types, how to take a value apart and how to build it again."""
_BUILDERS = {kind.__name__: build for kind, (_, build) in _BY_PARTS.items()}
_BASE_VALUES: dict[type, Callable[[Any], Any]] = {
    int: int.__index__,
    float: float.__float__,
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    list: lambda value: list(list.__iter__(value)),
    tuple: lambda value: tuple(tuple.__iter__(value)),
    dict: lambda value: dict(dict.items(value)),
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
}
"""How to get the plain value of a subclass's instance, without calling any of its methods."""


class NotPlainError(Exception):
    """A result that cannot reach the scorer. The text names what it holds."""


def write_scalar(value: Any) -> Any:
    """Return the data for `None`, a boolean, a number or a string."""
    return ["int", hex(value)] if type(value) is int and abs(value) >= _LARGEST_JSON_INT else value


class ResultWriter:
    """Turns the values of one reply into data for JSON, in the candidate's process."""

    def __init__(
        self,
        handles: Handles,
        modules: ProjectModules,
        data_classes: Collection[str],
        *,
        allows_live: bool,
        arguments: Mapping[int, int] | None = None,
    ) -> None:
        """`arguments` gives the scorer's number for each object that came from it, by the object's id."""
        self._handles = handles
        self._modules = modules
        self._data_classes = data_classes
        self._allows_live = allows_live
        self._arguments = arguments or {}
        self._seen: dict[int, tuple[int, object]] = {}
        self.names_an_argument = False
        self.has_converted = False
        """Whether a value lost behaviour of its own on the way."""
        self.lazy_seconds = 0.0
        """The time that lazy values took to compute, which counts as the candidate's."""

    def write(self, value: Any) -> Any:
        """Return the data for one value. Raises `NotPlainError` if it has none and may not stay live."""
        kind = type(value)
        if kind in SCALARS:
            return write_scalar(value)
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if issubclass(kind, Proxy):
            return ["scorer's", vars(value)["_evolve_handle"]]
        if id(value) in self._arguments:
            self.names_an_argument = True
            return ["argument", self._arguments[id(value)]]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        if kind is tuple:
            return ["tuple", self._write_items(value)]
        if kind is list or kind is set:
            self._remember(value)
            return [kind.__name__, self._write_items(value)]
        if kind is dict or (kind is collections.defaultdict and value.default_factory in _FACTORIES):
            self._remember(value)
            factory = None if kind is dict else value.default_factory.__name__
            return ["dict", self._write_items(value), self._write_items(value.values()), factory]
        if kind in _BY_PARTS:
            return ["parts", kind.__name__, self._write_items(list(_BY_PARTS[kind][0](value)))]
        if value is Method or value is NotImplemented:
            return ["method" if value is Method else "not implemented"]
        return self._write_library_value(value) or self._write_instance(value)

    def _remember(self, value: object) -> None:
        self._seen[id(value)] = (len(self._seen), value)

    def _write_items(self, items: Collection[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds <= SCALARS and (int not in kinds or (len(kinds) == 1 and max(map(abs, items)) < _LARGEST_JSON_INT)):
            return list(items)
        return [self.write(item) for item in items]

    def _write_library_value(self, value: Any) -> list[Any] | None:
        """Return the data for a value of NumPy, pandas or SciPy, or `None` for any other."""
        numpy, pandas, sparse = map(sys.modules.get, ("numpy", "pandas", "scipy.sparse"))
        kind = type(value)
        if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
            is_scalar = issubclass(kind, numpy.generic)
            self.has_converted |= kind.__module__ != "numpy"
            plain = numpy.generic.__array__(value) if is_scalar else numpy.ndarray.view(value, numpy.ndarray)
            layout = plain.dtype.descr if plain.dtype.names else plain.dtype.str
            content = plain.ravel().tolist() if plain.dtype.hasobject else plain.tobytes()
            return ["array", self.write(layout), list(plain.shape), self.write(content), is_scalar]
        if pandas and kind in (pandas.Series, pandas.DataFrame):
            is_series = kind is pandas.Series
            columns = [value] if is_series else [value.iloc[:, place] for place in range(value.shape[1])]
            labels = value.name if is_series else self._list_index(value.columns)
            parts = [self._list_index(value.index), labels, [self._list_column(each) for each in columns]]
            return [kind.__name__, self._write_items(parts)]
        if sparse and kind.__module__.startswith("scipy.sparse.") and sparse.issparse(value):
            entries = value.tocoo()
            return ["sparse", kind.__name__, self._write_items([entries.data, entries.row, entries.col, value.shape])]
        return None

    def _list_index(self, index: Any) -> list[Any]:
        return [list(index.names), [self._list_column(index.get_level_values(level)) for level in range(index.nlevels)]]

    def _list_column(self, column: Any) -> list[Any]:
        is_numpy = isinstance(column.dtype, sys.modules["numpy"].dtype)
        return [column.to_numpy() if is_numpy else column.to_numpy(object, na_value=None), str(column.dtype)]

    def _write_instance(self, value: Any) -> Any:
        """Return the data for an instance of any other class: its attributes, a handle, or its plain value."""
        kind = type(value)
        base = next((each for each in _BASE_VALUES if issubclass(kind, each)), None)
        names = (self._modules.name_of(each) for each in kind.__mro__)
        name = next((each for each in names if each in self._data_classes), None)
        if name and isinstance(value, enum.Enum):
            return ["member", name, self.write(value.value)]
        if name and (name == self._modules.name_of(kind) or not self._allows_live):
            self.has_converted |= name != self._modules.name_of(kind)
            inner = base and self.write(_BASE_VALUES[base](value))
            self._remember(value)
            return ["instance", name, inner, self.write(read_attributes(value))]
        is_record = base is tuple and type(getattr(kind, "_fields", None)) is tuple
        if is_record and (not self._allows_live or kind.__bases__ == (tuple,)):
            return ["named tuple", kind.__name__, list(kind._fields), self.write(_BASE_VALUES[tuple](value))]
        if self._allows_live and base not in (int, float, str, bytes):
            return ["live", *self._handles.export(value)]
        self.has_converted = True
        if base:
            return self.write(_BASE_VALUES[base](value))
        if dataclasses.is_dataclass(kind):
            return self.write(types.SimpleNamespace(**read_attributes(value)))
        if isinstance(value, Iterable) and not isinstance(value, type):
            began = _now()
            items = dict(value) if isinstance(value, Mapping) else list(value)
            self.lazy_seconds += _now() - began
            return self.write(items)
        raise NotPlainError(f"an object of the class {kind.__name__}")


class ResultReader:
    """Builds the values of one reply, in the scorer's process. Malformed data raises an ordinary exception."""

    def __init__(
        self,
        handles: Handles,
        modules: ProjectModules,
        *,
        origin: str,
        allows_live: bool,
        replaces_infinity: bool,
        find_argument: Callable[[int], Any],
    ) -> None:
        self._handles = handles
        self._modules = modules
        self._origin = origin
        self._allows_live = allows_live
        self._replaces_infinity = replaces_infinity
        self._find_argument = find_argument
        self._seen: list[Any] = []
        self.found: set[str] = set()
        """Which of `live`, `nan` and `infinity` the values hold."""

    def read_constant(self, text: str) -> float:
        """Return the number for JSON's `NaN`, `Infinity` or `-Infinity`, and note it."""
        self.found.add("nan" if text == "NaN" else "infinity")
        return math.copysign(HUGE, float(text)) if self._replaces_infinity and text != "NaN" else float(text)

    def read(self, data: Any) -> Any:
        """Return the value that the data describes."""
        if type(data) in SCALARS:
            return data
        match data:
            case ["tuple", items]:
                return tuple(self._read_items(items))
            case ["list", items]:
                self._seen.append(listed := list[Any]())
                listed.extend(self._read_items(items))
                return listed
            case ["set", items]:
                self._seen.append(members := set[Any]())
                members.update(self._read_items(items))
                return members
            case ["dict", keys, items, factory]:
                maker = {each.__name__: each for each in _FACTORIES}[factory] if factory else None
                self._seen.append(mapping := collections.defaultdict[Any, Any](maker) if maker else {})
                mapping.update(zip(self._read_items(keys), self._read_items(items), strict=True))
                return mapping
            case ["array", layout, shape, content, is_scalar]:
                found = self._read_array(self.read(layout), shape, self.read(content))
                return found[()] if is_scalar else found
            case ["argument", number]:
                return self._find_argument(number)
            case ["again", number]:
                return self._seen[number]
            case ["live", handle, kind, classes, operations] if self._allows_live:
                self.found.add("live")
                return self._handles.load_proxy(handle, kind, classes, operations, self._origin)
            case ["scorer's", handle]:
                return self._handles.get(handle)
        return self._read_other(data)

    def _read_other(self, data: Any) -> Any:
        match data:
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["parts", name, parts]:
                return _BUILDERS[name](*self._read_items(parts))
            case ["named tuple", name, fields, items]:
                return _make_named_tuple(name, tuple(fields))(*self.read(items))
            case ["member", name, value]:
                return self._find_class(name, enum.Enum)(self.read(value))
            case ["instance", name, inner, attributes]:
                return self._read_instance(self._find_class(name, object), inner, attributes)
            case ["Series" | "DataFrame" as kind, parts]:
                return _build_table(kind, *self._read_items(parts))
            case ["sparse", name, parts] if name.endswith(("_matrix", "_array")):
                values, rows, columns, shape = self._read_items(parts)
                sparse = __import__("scipy.sparse").sparse
                return getattr(sparse, name)(sparse.coo_matrix((values, (rows, columns)), shape=shape))
            case ["method"]:
                return Method
            case ["not implemented"]:
                return NotImplemented
        raise ValueError("an unknown kind of value")

    def _read_items(self, items: list[Any]) -> list[Any]:
        return items if set(map(type, items)) <= SCALARS else [self.read(item) for item in items]

    def _read_array(self, layout: Any, shape: list[int], content: Any) -> Any:
        numpy = __import__("numpy")
        if (kind := numpy.dtype(layout)).hasobject:
            return numpy.fromiter(content, kind, len(content)).reshape(shape)
        found = numpy.frombuffer(content, kind).reshape(shape).copy() if content else numpy.empty(shape, kind)
        if kind.kind in "fc" and not numpy.isfinite(found).all():
            self.found |= {
                name for name, test in (("nan", numpy.isnan), ("infinity", numpy.isinf)) if test(found).any()
            }
            if self._replaces_infinity:
                huge = min(HUGE, numpy.finfo(kind).max)
                numpy.nan_to_num(found, copy=False, nan=math.nan, posinf=huge, neginf=-huge)
        return found

    def _find_class(self, name: str, base: type) -> Any:
        kind = self._modules.find(name)
        if not (isinstance(kind, type) and issubclass(kind, base) and self._modules.name_of(kind) == name):
            raise ValueError(f"{name} is not a class of the project")
        return kind

    def _read_instance(self, kind: Any, inner: Any, attributes: Any) -> Any:
        base: Any = next((each for each in _BASE_VALUES if issubclass(kind, each)), None)
        if base in (list, set, dict):
            instance = base.__new__(kind)
            base.__init__(instance, self.read(inner))
        else:
            instance = base.__new__(kind, self.read(inner)) if base else object.__new__(kind)
        self._seen.append(instance)
        for name, value in self.read(attributes).items():
            require_data_attribute(kind, name)
            object.__setattr__(instance, name, value)
        return instance


def require_data_attribute(kind: type, name: str) -> None:
    """Raise `NotPlainError` if an instance's attribute of this name would replace a method or a constant."""
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    is_constant = name.isupper() and member is not None and name not in getattr(kind, "__dataclass_fields__", ())
    is_slot = isinstance(member, types.MemberDescriptorType)
    if name.startswith("__") or ((hasattr(member, "__get__") or is_constant) and not is_slot):
        raise NotPlainError(f"a {kind.__name__} whose attribute `{name}` replaces its class's own")


_named_tuples: dict[tuple[str, tuple[str, ...]], Any] = {}


def _make_named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    if (name, fields) not in _named_tuples:
        _named_tuples[name, fields] = collections.namedtuple(name, fields, rename=True)
    return _named_tuples[name, fields]


def _build_table(kind: str, index: Any, labels: Any, columns: list[Any]) -> Any:
    pandas = __import__("pandas")

    def build_index(names: list[Any], levels: list[Any]) -> Any:
        found = [
            pandas.Index(values, dtype=dtype, name=name) for name, (values, dtype) in zip(names, levels, strict=True)
        ]
        return found[0] if len(found) == 1 else pandas.MultiIndex.from_arrays(found)

    series = [pandas.Series(values, dtype=dtype) for values, dtype in columns]
    if kind == "Series":
        return series[0].set_axis(build_index(*index)).rename(labels)
    table = pandas.DataFrame(dict(enumerate(series)), index=range(len(index[1][0][0])))
    return table.set_axis(build_index(*index)).set_axis(build_index(*labels), axis=1)


def describe_error(error: BaseException, writer: ResultWriter, folders: tuple[str, str]) -> dict[str, Any]:
    """Return an exception as plain data. Paths under the first of `folders` are shown as under the second."""
    import traceback

    frames = [] if isinstance(error, StopIteration) else traceback.extract_tb(error.__traceback__)
    try:
        values = writer.write([error.args, read_attributes(error)])
    except Exception:
        values = None
    return {
        "classes": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__],
        "text": str(error).replace(*folders),
        "values": values,
        "frames": [[each.filename.replace(*folders), each.lineno, each.name, each.line] for each in frames],
    }


def build_error(data: Mapping[str, Any], reader: ResultReader) -> BaseException:
    """Return an exception of the nearest class that the scorer has loaded, with the same name, text and frames."""
    known = (getattr(sys.modules.get(module), name, None) for module, name in data["classes"])
    kind = next(each for each in known if _is_error_class(each))
    assert isinstance(kind, type)
    text, (module, name) = str(data["text"]), data["classes"][0]
    arguments, attributes = reader.read(data["values"]) if data["values"] else ((text,), {})
    try:
        error = kind(*arguments) if kind.__module__ == "builtins" and kind.__name__ == name else None
    except TypeError:
        error = None
    if error is None or str(error) != text:
        members = {"__str__": lambda self: text, "__module__": module, "__qualname__": name}
        error = kind.__new__(type(name.rpartition(".")[2], (kind,), members))  # type: ignore[call-overload]
        error.args = tuple(arguments)
    vars(error).update({key: value for key, value in attributes.items() if not hasattr(kind, key)})
    vars(error)["_evolve_frames"] = [tuple(frame) for frame in data["frames"]]
    assert isinstance(error, BaseException)
    return error


def _is_error_class(kind: object) -> bool:
    """Tell whether the scorer may be sent it. Others that are no `Exception` steer a test runner, as a skip does."""
    if not isinstance(kind, type) or not issubclass(kind, BaseException):
        return False
    return issubclass(kind, Exception) or getattr(builtins, kind.__name__, None) is kind
