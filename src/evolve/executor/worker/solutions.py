"""Offers the kept solution to evaluated code, and finds the solution that an evaluation makes.

An evaluation may have many processes, so both go through files.
"""

import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from evolve.coordinator import SOLUTION_VARIABLE, EvolutionCoordinator
from evolve.executor.worker import outcome
from evolve.executor.worker.text import Redactor
from evolve.program import Evaluation
from evolve.solution_format import NotASolutionError, SolutionTooLargeError, encode_solution

SOLUTION = "solution"
"""The key under which an entry point returns its solution."""
_SOLUTION_FILE = ".solution"
_CALLS_VARIABLE = "_EVOLVE_CALLS"
_NEW_STAGE, _NO_SOLUTION, _TOO_LARGE = "stage", "none", "large"
"""The lines of the calls' file that are no encoded result."""
_calls_noted = 0


def write_solution(text: str, folder: str) -> None:
    """Write the kept solution, if there is one, to a folder that all of the evaluation's processes can write in."""
    if text:
        with open(os.path.join(folder, _SOLUTION_FILE), "w") as file:
            file.write(text)


def offer_solution(text: str, folder: str) -> None:
    """Make `best_solution()` give the solution that was written to `folder`, here and in new processes."""
    EvolutionCoordinator().solution = text
    if text:
        os.environ[SOLUTION_VARIABLE] = os.path.join(folder, _SOLUTION_FILE)
    else:
        os.environ.pop(SOLUTION_VARIABLE, None)


def was_solution_used() -> bool:
    """Tell whether any process of the evaluation has got a solution from `best_solution()`."""
    return os.path.exists(os.environ.get(SOLUTION_VARIABLE, os.devnull) + ".used")


def start_noting_calls(folder: str) -> None:
    """Have the scorer's processes note the results of the targets in `folder`, starting afresh."""
    global _calls_noted
    _calls_noted = 0
    path = os.environ[_CALLS_VARIABLE] = os.path.join(folder, "calls")
    with suppress(FileNotFoundError):
        os.unlink(path)


def start_stage() -> None:
    """Note that a new level of a cascade starts. It may call the target once more."""
    global _calls_noted
    _calls_noted = 0
    _append_line(_NEW_STAGE)


def note_result(value: object) -> None:
    """Note what a target returned. After two calls there is no single result, so later ones cost nothing."""
    global _calls_noted
    _calls_noted += 1
    if _calls_noted > 2 or _CALLS_VARIABLE not in os.environ:
        return
    try:
        _append_line(encode_solution(value) if _calls_noted == 1 and _may_be_solution(value) else _NO_SOLUTION)
    except NotASolutionError as problem:
        _append_line(_TOO_LARGE if isinstance(problem, SolutionTooLargeError) else _NO_SOLUTION)


def evaluation_with_solution(value: Any, redact: Redactor) -> Evaluation:
    """Convert what an entry point returned, and add its `solution` or else the result of the targets' only call."""
    text = problem = ""
    returned = value.get(SOLUTION) if isinstance(value, Mapping) else None
    if _may_be_solution(returned):
        try:
            text = encode_solution(returned)
            value = {key: item for key, item in value.items() if key != SOLUTION}
        except NotASolutionError as error:
            problem = str(error)
    elif not (returned is None and isinstance(value, Mapping) and SOLUTION in value):
        text = _read_only_result()
        if text == _TOO_LARGE:
            text, problem = "", str(SolutionTooLargeError())
    evaluation = outcome.evaluation_from_value(value, redact)
    return evaluation if evaluation.error else replace(evaluation, solution=redact(text), solution_problem=problem)


def _may_be_solution(value: object) -> bool:
    """Tell whether a value is more than `None` or one number, without a call to the candidate if it is a proxy."""
    may_be_number = hasattr(type(value), "shape") or issubclass(type(value), numbers.Number)
    return value is not None and not (may_be_number and outcome.to_number(value) is not None)


def _read_only_result() -> str:
    """Return the line of the only call in the last stage that had any, or nothing if it had several."""
    calls: list[str] = []
    with suppress(KeyError, OSError), open(os.environ[_CALLS_VARIABLE], errors="replace") as file:
        is_new_stage = False
        for line in map(str.rstrip, file):
            if line != _NEW_STAGE:
                calls = [line] if is_new_stage else [*calls[:1], line]
            is_new_stage = line == _NEW_STAGE
    return calls[0] if len(calls) == 1 and calls[0] != _NO_SOLUTION else ""


def _append_line(line: str) -> None:
    with suppress(KeyError, OSError), open(os.environ[_CALLS_VARIABLE], "ab", buffering=0) as file:
        file.write(line.encode() + b"\n")
