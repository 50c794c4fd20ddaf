"""Reads a command line, to find the Python program that it starts."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

_PYTHON = re.compile(r"""(?<![^\s;&|(])(?:[^\s;&|('"=]*/)?python[\d.]*(?:\s+-[uBO]+)*\s+(?=-m\s|[^\s-])""")
"""Python and its flags, where a file or a module follows them."""
_SHELL_SYNTAX = re.compile(r"[;&|<>()$`*?\[{~#\n]")
_SINGLE_QUOTED = re.compile(r"'[^']*'")


@dataclass(frozen=True, kw_only=True)
class PythonCall:
    """A start of Python, with either a `file` or a `module`."""

    file: str = ""
    module: str = ""
    arguments: tuple[str, ...] = ()


def split_words(command: str) -> list[str]:
    """Return a command's words and operators. Raises `ValueError` if a quote is not closed."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)


def list_python_calls(command: str) -> list[PythonCall]:
    """Return each file or module that a command starts Python with, without its arguments."""
    found = (command[match.end() :].split() for match in _PYTHON.finditer(command))
    named = ([word.strip("'\";)") for word in words[:2]] for words in found)
    return [PythonCall(module=words[-1]) if words[0] == "-m" else PythonCall(file=words[0]) for words in named]


def read_plain_python_call(command: str, folder: Path) -> PythonCall | None:
    """Return the call if a command in `folder` only starts this Python, and so needs no shell or new process."""
    if _SHELL_SYNTAX.search(_SINGLE_QUOTED.sub("", command)):
        return None
    python, *words = shlex.split(command)
    names = ("python", "python3", f"python3.{sys.version_info.minor}")
    is_beside_ours = (folder / python).parent.resolve() == Path(sys.executable).parent.resolve()
    if Path(python).name not in names or ("/" in python and not is_beside_ours):
        return None
    while words and words[0] in ("-u", "-B"):
        del words[0]
    if words[:1] == ["-m"] and words[1:]:
        return PythonCall(module=words[1], arguments=tuple(words[2:]))
    return PythonCall(file=words[0], arguments=tuple(words[1:])) if words and words[0].endswith(".py") else None


def add_profiler(command: str, file: str) -> str:
    """Return the command with its last start of Python under cProfile, which writes to `file`."""
    ends = [match.end() for match in _PYTHON.finditer(command)]
    return f"{command[: ends[-1]]}-m cProfile -o {shlex.quote(file)} {command[ends[-1] :]}" if ends else command
