"""Describes the timed calls for the model: their arguments, and the functions in which their time goes."""

import cProfile
import pstats
import re
from collections.abc import Sequence, Sized
from contextlib import suppress
from itertools import pairwise
from typing import Any

from evolve.masking import names_a_credential
from evolve.scorers.function.sandboxed.calls import LoadedCode, unpack_call
from evolve.scorers.function.sandboxed.measure import time_call
from evolve.scorers.function.sandboxed.messages import Callee, Case
from evolve.scorers.function.sandboxed.observe import name_arguments
from evolve.scorers.function.sandboxed.values import ValueSnapshotter, format_snapshot

_VALUE_CHARACTERS = 160
_MAX_FIELDS = 6
_MIN_SHARE = 0.02
_MAX_CALLEES = 8


def describe_arguments(version: LoadedCode, case: Case) -> str:
    """Return one line for each argument, with its type, its size and the start of its value.

    An enlarged case shows no value, since it may come from a held-out one. Nor does what may hold a credential.
    """
    lines = []
    for name, value in name_arguments(version, case, unpack_call(case)).items():
        shape = _describe_shape(value)
        text = format_snapshot(ValueSnapshotter().snapshot(value, ""), _VALUE_CHARACTERS)[: 2 * _VALUE_CHARACTERS]
        is_private = case.origin == "enlarged" or any(map(names_a_credential, re.findall(r"\w+", f"{name} {text}")))
        lines.append(f"- `{name}`: {shape}" + ("" if is_private else f": {text}"))
    return "\n".join(lines)


def _describe_shape(value: Any, *, is_field: bool = False) -> str:
    text = type(value).__name__
    with suppress(Exception):
        if isinstance(shape := getattr(value, "shape", None), tuple):
            return f"{text} of shape {shape}"
        if isinstance(value, Sized):
            text += f" of length {len(value):,}"
        elif not is_field and not callable(value):
            sized = [(name, each) for name, each in vars(value).items() if isinstance(each, Sized)][:_MAX_FIELDS]
            fields = ", ".join(f"{name}: {_describe_shape(each, is_field=True)}" for name, each in sized)
            text += f" ({fields})" if fields else ""
        if isinstance(value, list | tuple) and len(value) > 2:
            text += ", ascending" if all(one <= other for one, other in pairwise(value)) else ""
            text += f", {len(set(value)):,} distinct"
    return text


def find_callees(version: LoadedCode, job: tuple[Sequence[Case], Sequence[Case]]) -> list[Callee]:
    """Return the project's functions that take a notable share of the time, slowest first.

    `job` holds the cases to profile, and those to run first.
    """
    cases, warmups = job
    for case in warmups:
        time_call(version, case)
    profile = cProfile.Profile()
    for case in cases:
        profile.runcall(time_call, version, case, unpack_call(case))
    rows: dict[tuple[str, int, str], Any] = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    total = max(with_callees for _, _, _, with_callees, _ in rows.values())
    found = [
        Callee(path=file.removeprefix(version.root), line=line, share=with_callees / total, calls=calls)
        for (file, line, name), (_, calls, _, with_callees, _) in rows.items()
        if version.is_project_file(file) and name.isidentifier() and with_callees > _MIN_SHARE * total
    ]
    return sorted(found, key=lambda each: -each.share)[:_MAX_CALLEES]
