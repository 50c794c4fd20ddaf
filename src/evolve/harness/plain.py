"""Turns results into bytes, and reads them back without running anything that their sender chose.

The format is pickle's, for its speed. The reader imports nothing, and builds only the classes that it is given.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def dumps(value: object) -> bytes:
    """The value may hold Python's own plain types, counters, named tuples and dataclasses."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def loads(data: bytes, *records: type) -> Any:
    """Raises `pickle.UnpicklingError` if the data is broken, or names a function or a class outside `records`."""
    builders = {(kind.__module__, kind.__qualname__): kind for kind in (complex, Counter, *records)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Callable[..., object]:
            """Never the class itself, whose methods a pickle could replace."""
            if (kind := builders.get((module, name))) is None:
                raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
            return (lambda fields: kind(**fields)) if is_dataclass(kind) else (lambda *parts: kind(*parts))

    try:
        return Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # Broken data can raise almost anything.
        raise pickle.UnpicklingError(str(error)) from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Writes a record as a call of its class, since the reader hands out only something to call."""
        if isinstance(value, tuple):
            return type(value), tuple(value)
        if is_dataclass(type(value)):
            return type(value), (vars(value),)
        return NotImplemented
