"""Compares a candidate with the original, and shrinks a mismatch to a small example."""

import ast
import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, files_of, unpack_call, with_files
from evolve.scorers.function.sandboxed.inputs.generate import name_missing_field
from evolve.scorers.function.sandboxed.inputs.validate import validate_cases
from evolve.scorers.function.sandboxed.messages import MISMATCH, Case, RefusalError, ScoringRequest
from evolve.scorers.function.sandboxed.observe import Observation, format_call, observe, observe_twice
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure

_MAX_SMALLER_CASES = 40
_MAX_POSITIONS = 8
_REPEATED_CASES = 60
_SHRINKING_SECONDS = 2
_SECOND_CALL = "Called twice, the second time as"

_Observer = Callable[[LoadedCode, Case], Observation]


class BehaviourCheck:
    """Checks that a candidate behaves like the original."""

    def __init__(self, request: ScoringRequest, original: CodeProcess, candidate: CodeProcess) -> None:
        self._request, self._original, self._candidate = request, original, candidate
        self.missing_field = ""
        """A key or attribute without which the two versions differ, but which all the recorded calls have."""

    def require_same_behaviour(self, cases: Sequence[Case], *, reveal_input: bool) -> None:
        """Raise `RefusalError` if the candidate differs from the original on one of the cases.

        The error shows the input only with `reveal_input`, which must be false for held-out cases.
        """
        cases = sorted(cases, key=lambda case: len(case.packed))
        repeated = [case for case in cases if not case.raises and case.seconds < 0.01]
        for observer, batch in ((observe, cases), (observe_twice, repeated[:: len(repeated) // _REPEATED_CASES + 1])):
            if found := self._find_mismatch(observer, batch):
                raise RefusalError(
                    self._explain_mismatch(observer, *found, "For" if observer is observe else _SECOND_CALL)
                    if reveal_input
                    else "It differs from the original on an input."
                )

    def require_same_when(self, observer: _Observer, cases: Sequence[Case], when: str) -> None:
        """Raise `RefusalError` if the two differ under an observer's conditions, which `when` puts into words."""
        if found := self._find_mismatch(observer, cases):
            raise RefusalError(self._explain_mismatch(observer, *found, when))

    def require_unchecked_unchanged(self, sources: dict[str, bytes]) -> None:
        """Raise `RefusalError` if the candidate changes a target that no input reaches."""
        for target in (self._request.targets[number] for number in self._request.baseline.unchecked):
            new, old = (
                ast.dump(outline.find_functions(source)[target.name])
                for source in (sources[target.path], self._request.original_source(target.path))
            )
            if new != old:
                raise RefusalError(
                    f"No input reaches {target.name}, so a change to it cannot be checked. Leave it as it was."
                )

    def _find_mismatch(self, observer: _Observer, cases: Sequence[Case]) -> tuple[Case, str] | None:
        """Return the first case on which the two versions differ, with a description of the difference.

        Each version makes all the calls in one process, so that state left by one call shows in the next.
        """
        if not cases:
            return None
        expected = self._original.run_each(observer, cases, [time_limit_for(case) for case in cases])
        if expected and isinstance(expected[-1], WorkFailure):  # The original failed, so this case proves nothing.
            return self._find_mismatch(observer, [*cases[: len(expected) - 1], *cases[len(expected) :]])
        actual = self._candidate.run_each(observer, cases, [time_limit_for(case) for case in cases])
        for case, new, old in zip(cases, actual, expected, strict=False):
            assert isinstance(old, Observation)
            why = (
                f"it {new.why}, and the original does not" if isinstance(new, WorkFailure) else new.find_difference(old)
            )
            if why and not self._lacks_a_field(case, new, old) and self._is_repeatable(observer, case):
                return case, why
        return None

    def _lacks_a_field(self, case: Case, new: Observation | WorkFailure, old: Observation) -> bool:
        """Return whether one version fails only because a generated input lacks what all the recorded ones have.

        The code must name the key or attribute, since otherwise it is an entry of a table and not a field.
        """
        if case.origin != "generated" or isinstance(new, WorkFailure):
            return False
        if not (new.is_failed_lookup or old.is_failed_lookup):
            return False
        target = self._request.targets[case.target_index]
        source, original = Path(target.path).read_bytes(), self._request.original_source(target.path)
        functions = (
            *outline.find_target_and_helpers(source, original, target.name),
            outline.find_functions(original)[target.name],
        )
        nodes = [node for each in functions for node in ast.walk(each)]
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        if is_missing := isinstance(found := self._original.run_one(name_missing_field, (case, names), 10), str):
            self.missing_field = str(found)
        return is_missing

    def _is_repeatable(self, observer: _Observer, case: Case) -> bool:
        """Return whether the original behaves the same in two runs of the case."""
        first, second = (self._original.run_one(observer, case, time_limit_for(case)) for _ in range(2))
        return (
            isinstance(first, WorkFailure)
            or isinstance(second, WorkFailure)
            or first.find_difference(second, exactly=True) is None
        )

    def _explain_mismatch(self, observer: _Observer, case: Case, why: str, when: str) -> str:
        """Return the error message for a mismatch, with the smallest input that could be found."""
        if "takes more than" not in why[:20]:
            if self._find_mismatch(observer, [case]):
                case, why = self._shrink_mismatch(observer, case, why)
            else:
                when = "After other calls, for" if observer in (observe, observe_twice) else when
        call = self._original.run_or_raise(format_call, case, time_limit_for(case))
        return f"{MISMATCH}\n{when} {call}: {why}."

    def _shrink_mismatch(self, observer: _Observer, case: Case, why: str) -> tuple[Case, str]:
        """Look briefly for a smaller case on which the two versions still differ."""
        deadline = time.monotonic() + _SHRINKING_SECONDS
        while time.monotonic() < deadline:
            smaller = self._original.run_one(shrink_case, case, 5)
            if isinstance(smaller, WorkFailure):
                break
            usable = validate_cases(self._original, smaller, limit=0.2, total_seconds=0.4)
            fitting = {each.packed: each for each, _ in usable if each.raises <= case.raises}
            ordered = [fitting[each.packed] for each in smaller if each.packed in fitting]
            if not (found := self._find_mismatch(observer, ordered)) or not self._find_mismatch(observer, [found[0]]):
                break
            case, why = found
        return case, why


def time_limit_for(case: Case) -> float:
    """Return how many seconds a case may take. The limit is generous, since other evaluations share the machine."""
    return 3 + 20 * case.seconds


def shrink_case(version: LoadedCode, case: Case) -> list[Case]:
    """Return smaller variants of a case, starting with those that remove the most."""
    arguments, keywords = unpack_call(case, keep_paths=True)
    calls = (*((each, keywords) for each in _shrink_one_value(arguments)),)[:_MAX_SMALLER_CASES]
    calls += tuple(
        (arguments, dict(zip(keywords, each, strict=True))) for each in _shrink_one_value((*keywords.values(),))
    )
    together = [tuple(_take_half(each, part) for each in arguments) for part in (slice(0, 1), slice(1, 2))]
    found = []
    for call in islice((*((each, keywords) for each in together), *calls), _MAX_SMALLER_CASES):
        with suppress(Exception):
            found.append(replace(version.pack_case(case.target_index, call, case.origin), variables=case.variables))
    for name, content in islice(files_of(case).items(), _MAX_POSITIONS):
        found += [
            with_files(case, {name: b"".join(part)}) for part in _remove_chunks((content or b"").splitlines(True))
        ]
    return [each for each in dict.fromkeys(found) if each.packed != case.packed]


def _shrink_one_value(values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield copies of the tuple in which one of the values is smaller."""
    for at, value in enumerate(values[:_MAX_POSITIONS]):
        for each in islice(_shrink_value(value), _MAX_SMALLER_CASES // 2):
            yield (*values[:at], each, *values[at + 1 :])


def _take_half(value: Any, half: slice) -> Any:
    """Return one half of a sequence. This lets arguments that must have equal lengths shrink together."""
    if not _is_sliceable(value) or len(value) < 2:
        return value
    middle = (len(value) + 1) // 2
    return copy.copy(value[half.start * middle : half.stop * middle])


def _is_sliceable(value: Any) -> bool:
    return type(value) in (list, str, bytes) or (type(value).__name__ in ("ndarray", "DataFrame") and value.ndim > 0)


def _shrink_value(value: Any) -> Iterator[Any]:
    """Yield smaller variants of a number or a collection."""
    kind = type(value)
    if kind is int and abs(value) > 3:
        yield from (value % 4, value // 1000, value // 2)
    elif kind is tuple and len(value) <= 4:
        yield from _shrink_one_value(value)
    elif kind in (dict, set, frozenset, tuple):
        yield from map(kind, _remove_chunks(list(value.items() if kind is dict else value)))
    elif kind in (list, str, bytes):
        yield from _remove_chunks(value)
        if kind is list and len(value) <= _MAX_POSITIONS:
            yield from map(list, _shrink_one_value(tuple(value)))
    elif _is_sliceable(value) and len(value):
        yield from (value[1:].copy(), value[:-1].copy())


def _remove_chunks(items: Any) -> Iterator[Any]:
    """Yield copies of a sequence that lack one half, then one quarter, then one eighth."""
    for width in dict.fromkeys(max(1, len(items) // parts) for parts in (2, 4, 8)):
        yield from (items[:at] + items[at + width :] for at in range(0, len(items), width))
