"""What stands in the scorer's modules in place of the candidate's functions and classes."""

from types import MethodType
from typing import Any

from evolve.executor.worker.separation.connection import Proxy


class Stub(Proxy):
    """Stands for a top-level function or class of the candidate's."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._evolve_operate(self, "__call__", args, kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


class StubClass(type):
    """The type of a class that stands for one of the candidate's. Its instances live in the candidate's process."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> "StubClass":
        if bases:
            raise TypeError(f"the scorer's class {name} extends a target")
        return super().__new__(cls, name, bases, members)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return vars(cls)["_evolve_target"](*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(cls)["_evolve_target"], name)

    def __setattr__(cls, name: str, value: object) -> None:
        setattr(vars(cls)["_evolve_target"], name, value)

    def __getitem__(cls, item: object) -> Any:
        return cls

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Proxy) and cls.__name__ in vars(type(value)).get("_evolve_classes", ())


def wrap_in_coroutine(stub: Any, name: str, module: str) -> Any:
    """Return an `async def` that calls a stub."""

    async def call(*args: Any, **kwargs: Any) -> Any:
        return stub(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = module
    return call
