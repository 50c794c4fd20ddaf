"""Tells a model where its code will run and what it will be called with, from what the original's runs showed."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evolve.database import ProgramDatabase
from evolve.database.log import MACHINE
from evolve.executor.worker.machine import Machine
from evolve.executor.worker.separation.calls import RESULT, CallSummary
from evolve.masking import names_a_credential
from evolve.program import Evaluation
from evolve.serialization import from_plain
from evolve.source.document import is_python
from evolve.source.names import Function, find_definitions
from evolve.source.project import Project
from evolve.text import format_count

_EXPECTED = ("numpy", "scipy", "numba", "torch")
"""A model takes these for granted, so it is told which are missing."""
_WELL_KNOWN = (
    *_EXPECTED,
    *("jax", "ortools", "cvxpy", "highspy", "sklearn", "pandas", "networkx", "sympy", "mpmath", "gmpy2", "shapely"),
    *("triton", "cupy", "tensorflow", "optax", "xgboost", "lightgbm", "statsmodels", "polars", "pulp", "z3", "pysat"),
    *("nlopt", "cma", "skimage", "cv2"),
)
"""Other packages are named only if the project asks for them, since a winner must not need one of Evolve's own."""
_MAX_PACKAGES, _MAX_VERSIONS = 16, 5
_MAX_VALUE_CHARACTERS, _MAX_CALLS_CHARACTERS = 400, 2000
_REQUIREMENT_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(?=\s*(?:$|[\[<>=!~;@]))")
_DECIDE_THE_MACHINE = ("executor", "extra_packages", "modal_image", "cpus", "workers")


@dataclass(frozen=True)
class _StoredMachine:
    machine: Machine
    settings: str
    """The settings under which it was seen. A run may be resumed with others."""


def store_machine(database: ProgramDatabase, watched: Evaluation) -> None:
    """Store the machine that a watched job reported. An executor without Evolve's worker reports none."""
    try:
        machine = from_plain(Machine, json.loads(watched.answer), strict=True)
    except (ValueError, TypeError, KeyError):
        return
    database.store(database.log.put, MACHINE, _StoredMachine(machine, _identify_machine(database)))


def write_remarks(project: Project, database: ProgramDatabase, calls: Sequence[CallSummary]) -> None:
    """Fill in `project.remarks`."""
    if not database.started or "timeout" not in database.started.settings:
        return
    stored = from_plain(_StoredMachine, blob) if (blob := database.log.get(MACHINE)) else None
    machine = stored.machine if stored and stored.settings == _identify_machine(database) else None
    sentences = list(_describe_limits(database.started.settings, database.started.executor, machine, calls))
    if machine and any(is_python(target.path) for target in project.targets):
        sentences += _describe_python(machine, project, database.started.settings["extra_packages"])
    paragraphs, room = [" ".join(sentences)], _MAX_CALLS_CHARACTERS
    for paragraph in (_describe_calls(project, each) for each in calls):
        if len(paragraph) <= room:
            room -= len(paragraph)
            paragraphs.append(paragraph)
    project.remarks[:] = paragraphs


def _identify_machine(database: ProgramDatabase) -> str:
    started = database.started
    return json.dumps([started.executor, *map(started.settings.get, _DECIDE_THE_MACHINE)]) if started else ""


def _describe_limits(
    settings: Mapping[str, Any], executor: str, machine: Machine | None, calls: Sequence[CallSummary]
) -> Iterator[str]:
    count = sum(each.count for each in calls)
    shared = f", which all {_format_calls(count, all(each.is_exact for each in calls))} share" if count > 1 else ""
    yield f"One evaluation has a time limit of {settings['timeout']:g} seconds{shared}, and fails if it takes longer."
    yield "Starting up counts too, and times vary, so leave a quarter of that spare."
    cores = machine.cores if machine else settings["cpus"]
    gpu = settings["modal_gpu"] if executor == "modal" else ""
    has = [format_count(cores, "CPU core")] if cores else []
    has.append(f"{settings['memory_mb']:,} MB of memory")
    if gpu or (settings["gpus"] and executor != "modal"):
        has.append(f"a GPU ({gpu})" if gpu else "a GPU")
    elif executor in ("local", "modal", "unsandboxed"):  # The others have options of their own for one.
        has.append("no GPU")
    if settings["network"] or executor != "unsandboxed":
        has.append("a network" if settings["network"] else "no network")
    yield f"It has {_join(has)}."


def _describe_python(machine: Machine, project: Project, extra_packages: Sequence[str]) -> Iterator[str]:
    versions = {module: package.version for package in machine.packages.values() for module in package.modules}
    named = (found[0] for each in extra_packages if (found := _REQUIREMENT_NAME.match(each)))
    extras = filter(None, (machine.packages.get(re.sub(r"[-.]", "_", name.lower())) for name in named))
    wanted = [name.partition(".")[0] for name in project.libraries]
    wanted += [module for package in extras for module in package.modules[:2]]
    names = [name for name in dict.fromkeys([*wanted, *_WELL_KNOWN]) if name in versions and name != "evolve"]
    names.sort(key=lambda name: name not in _EXPECTED)
    listed = [
        f"{name} {'.'.join(versions[name].split('.')[:2])}" if place < _MAX_VERSIONS else name
        for place, name in enumerate(names[:_MAX_PACKAGES])
    ]
    yield f"The code runs on Python {machine.python}, and may import {_join(['the standard library', *listed])}."
    if missing := [name for name in _EXPECTED if name not in versions and name not in wanted]:
        yield f"There is no {_join(missing, 'or')}."


def _describe_calls(project: Project, calls: CallSummary) -> str:
    """Describe a target's calls. With `hide`, no value is given, since it may come from the hidden code."""
    parameters = _list_parameters(project, calls.site)
    lines = []
    for key, value in sorted(calls.values.items(), key=lambda item: item[0] == RESULT):
        name = parameters.get(key, key)
        is_private = project.hide or (names_a_credential(name) and "str" in value.shape)
        choices = [value.shape] if is_private else [value.details, value.shape]
        text = next((each for each in choices if len(each) <= _MAX_VALUE_CHARACTERS), value.shape.partition(" (")[0])
        label = "The result" if key == RESULT else f"Argument {int(key) + 1}" if name.isdecimal() else f"`{name}`"
        lines += [f"- {label}: {text}"] if text not in ("", "object") else []
    count = f"In one evaluation of the original, `{calls.site}` gets {_format_calls(calls.count, calls.is_exact)}."
    return "\n".join([f"{count} A sample shows:", *lines]) if lines else count


def _list_parameters(project: Project, site: str) -> dict[str, str]:
    """Return the names of a function's, a class's or a method's parameters, by their place in a call."""
    for file in project.sources.files.values():
        for name, node in find_definitions(file.module.body if file.document.is_python else ()):
            if isinstance(node, Function) and name in (site, f"{site}.__init__"):
                names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                is_static = any(ast.unparse(each) == "staticmethod" for each in node.decorator_list)
                return {str(place): each for place, each in enumerate(names["." in name and not is_static :])}
    return {}


def _format_calls(count: int, is_exact: bool) -> str:
    return format_count(count, "call") if is_exact else f"{count:,} or more calls"


def _join(words: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else words[0]
