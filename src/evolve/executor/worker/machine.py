"""Looks at the machine that an evaluation runs on, which only the sandbox itself can see."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from evolve.serialization import to_json

_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_TOP_LEVEL_FILE = re.compile(r"^(\w+)(?:/__init__)?\.py,", re.MULTILINE)


@dataclass(frozen=True)
class Package:
    """An installed distribution."""

    version: str
    modules: tuple[str, ...]
    """The names that it is imported by."""


@dataclass(frozen=True)
class Machine:
    """What an evaluation has to work with."""

    python: str
    cores: int
    packages: Mapping[str, Package]
    """By the distribution's name, in lower case and with underscores."""


def describe_machine() -> str:
    """Return this process's `Machine` as JSON. It imports nothing, and takes a few milliseconds."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", "")  # Every executor sets this to one evaluation's share.
    share = min(cores, int(threads)) if threads.isdecimal() else cores
    packages = dict(each for folder in sys.path[::-1] for each in _list_packages(str(folder)))
    return to_json(Machine(".".join(map(str, sys.version_info[:2])), max(1, share), packages))


def _list_packages(folder: str) -> Iterator[tuple[str, Package]]:
    """Yield the distributions in a folder. `importlib.metadata` would parse every file list, which takes a second."""
    entries: set[str] = set()
    with suppress(OSError):
        entries = set(os.listdir(folder))
    for found in filter(None, map(_METADATA_FOLDER.fullmatch, sorted(entries))):
        name = found[1].lower().replace(".", "_")
        modules = [name] if {name, f"{name}.py"} & entries else _read_modules(os.path.join(folder, found[0]))
        yield name, Package(found[2], tuple(each for each in modules if each.isidentifier() and each[0] != "_"))


def _read_modules(metadata: str) -> list[str]:
    with suppress(OSError, ValueError), open(os.path.join(metadata, "top_level.txt"), encoding="utf-8") as file:
        return file.read().split()
    with suppress(OSError, ValueError), open(os.path.join(metadata, "RECORD"), encoding="utf-8") as file:
        return _TOP_LEVEL_FILE.findall(file.read())
    return []
