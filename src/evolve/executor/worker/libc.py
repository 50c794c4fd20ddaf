"""Calls into the C library that the standard library lacks."""

import ctypes
import os
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long
for _name in ("capset", "fflush"):  # Looked up once here, and not in every child.
    getattr(_LIBC, _name, None)


def call(name: str, *arguments: Any) -> int:
    """Call a function that returns -1 on failure, and raise `OSError` then."""
    # Variadic functions read whole registers, so a bare C int could carry rubbish in its upper half.
    result: int = getattr(_LIBC, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    """Set one option of this process with `prctl`."""
    call("prctl", option, value, 0, 0, 0)
