"""Messages between the two processes, and proxies for the objects that stay in the other one."""

import copy
import operator
import socket
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_UNARY = ("neg", "pos", "abs", "invert")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "hash")
OPERATORS = frozenset(
    f"__{name}__"
    for name in (*_COMPARISONS, *_UNARY, *_ARITHMETIC, *(side + name for side in "ri" for name in _ARITHMETIC))
)
"""With these, an object decides how it compares with the scorer's own values."""
_PROTOCOLS = "call len iter next reversed getitem setitem delitem contains bool enter exit float int index array"
OPERATIONS = OPERATORS | {f"__{name}__" for name in (*_PROTOCOLS.split(), "str", "repr", "format")}
"""The special methods that a proxy forwards, if its object has them."""
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "__call__": lambda function, /, *args, **kwargs: function(*args, **kwargs),
    "__setattr__": setattr,
    "__delattr__": delattr,
    "__getitem__": operator.getitem,
    "__copy__": copy.copy,
    "__deepcopy__": copy.deepcopy,
}

Operate = Callable[["Proxy", str, tuple[Any, ...], dict[str, Any]], Any]


class Connection:
    """Sends and receives whole messages on a socket. Raises `EOFError` once the other end has gone."""

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self._buffer = b""

    @staticmethod
    def frame(message: bytes) -> bytes:
        """Return a message as it is sent, after its length."""
        return len(message).to_bytes(8, "big") + message

    def send(self, message: bytes) -> None:
        """Send one message."""
        try:
            self.stream.sendall(self.frame(message))
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> bytes:
        """Wait for the next message."""
        if not self._buffer:  # Most messages come whole, in one piece.
            self._buffer = self._read()
            if len(self._buffer) == 8 + int.from_bytes(self._buffer[:8], "big"):
                message, self._buffer = self._buffer[8:], b""
                return message
        self._fill(8)
        end = 8 + int.from_bytes(self._buffer[:8], "big")
        self._fill(end)
        message, self._buffer = self._buffer[8:end], self._buffer[end:]
        return message

    def _fill(self, size: int) -> None:
        chunks, missing = [self._buffer], size - len(self._buffer)
        try:
            while missing > 0:
                chunks.append(self._read())
                missing -= len(chunks[-1])
        finally:  # An alarm must not lose the start of a message.
            self._buffer = b"".join(chunks)

    def _read(self) -> bytes:
        try:
            chunk = self.stream.recv(1 << 16)
        except ConnectionError as error:
            raise EOFError from error
        if not chunk:
            raise EOFError
        return chunk


class Method:
    """The answer to `__getattr__` for an ordinary method. The proxy then calls it with one message, not two."""


class Proxy:
    """Stands for an object of the other process, and forwards what is done to it."""

    _evolve_operate: Operate
    _evolve_handle: Any
    _evolve_origin: str
    """The target that it came from."""
    _evolve_classes: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_evolve_") or name in ("__array_struct__", "__array_interface__", "__wrapped__"):
            raise AttributeError(name)
        value = self._evolve_operate(self, "__getattr__", (name,), {})
        if value is not Method:
            return value
        setattr(type(self), name, _forward(name))
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._evolve_operate(self, "__setattr__", (name, value), {})

    def __delattr__(self, name: str) -> None:
        self._evolve_operate(self, "__delattr__", (name,), {})

    def __copy__(self) -> Any:
        return self._evolve_operate(self, "__copy__", (), {})

    def __deepcopy__(self, memo: object) -> Any:
        return self._evolve_operate(self, "__deepcopy__", (), {})

    def __reduce__(self) -> Any:
        return self._evolve_operate(self, "__reduce__", (), {})


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return self._evolve_operate(self, name, args, kwargs)

    method.__name__ = name
    return method


def perform(owner: Any, operation: str, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Do to an object what was done to its proxy."""
    if operation == "__getattr__":
        (name,) = args
        is_own = name in getattr(owner, "__dict__", ())
        return Method if type(getattr(type(owner), name, None)) is FunctionType and not is_own else getattr(owner, name)
    if operation in _BUILT_IN:
        return _BUILT_IN[operation](owner, *args, **kwargs)
    if operation in OPERATIONS:
        return getattr(type(owner), operation)(owner, *args, **kwargs)
    return getattr(owner, operation)(*args, **kwargs)


class Handles:
    """One process's numbered objects, and its proxies for those of the other.

    Each side counts how often a handle has crossed, so an object is let go only when no message can still name it.
    """

    def __init__(self, operate: Operate) -> None:
        self._operate = operate
        self._objects: dict[int, list[Any]] = {}
        """Each object by its handle, with the number of times that it was sent."""
        self._descriptions: dict[type, list[Any]] = {}
        self._proxies: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self._classes: dict[int, type[Proxy]] = {}
        self.released: list[int] = []
        """The handles whose proxies have gone. The next message tells the other process."""

    def export(self, value: object) -> list[Any]:
        """Keep an object alive for the other process, and return the arguments of `load_proxy` there."""
        self._objects.setdefault(id(value), [value, 0])[1] += 1
        if (kind := type(value)) not in self._descriptions:
            names = {name for base in kind.__mro__[:-1] for name, method in vars(base).items() if method is not None}
            classes = [base.__name__ for base in kind.__mro__]
            self._descriptions[kind] = [id(kind), classes, sorted(names & OPERATIONS)]
        return [id(value), *self._descriptions[kind]]

    def get(self, handle: int) -> Any:
        """Return the object that the other process means by a handle."""
        return self._objects[handle][0]

    def release(self, handles: Iterable[int]) -> None:
        """Forget the objects that the other process no longer has a proxy for."""
        for handle in handles:
            entry = self._objects[handle]
            entry[1] -= 1
            if not entry[1]:
                del self._objects[handle]

    def take_released(self) -> list[int]:
        """Return the handles to release, and forget them."""
        taken = self.released[:]
        del self.released[: len(taken)]
        return taken

    def load_proxy(self, handle: int, kind: int, classes: list[str], operations: list[str], origin: str = "") -> Proxy:
        """Return the one proxy for an object of the other process."""
        if (proxy := self._proxies.get(handle)) is not None:
            self.released.append(handle)
            return proxy
        if kind not in self._classes:
            members: dict[str, Any] = {name: _forward(name) for name in operations if name in OPERATIONS}
            members |= {"_evolve_operate": staticmethod(self._operate), "_evolve_classes": tuple(classes)}
            self._classes[kind] = type(classes[0], (Proxy,), members)
        proxy = self._proxies[handle] = object.__new__(self._classes[kind])
        vars(proxy).update(_evolve_handle=handle, _evolve_origin=origin)
        weakref.finalize(proxy, self.released.append, handle)
        return proxy

    def find_proxy(self, handle: int) -> Proxy | None:
        """Return the proxy for a handle, if it still exists."""
        return self._proxies.get(handle)
