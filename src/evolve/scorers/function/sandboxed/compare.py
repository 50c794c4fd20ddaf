"""Compares a candidate with the original, and shrinks a mismatch to a small example."""

import ast
import copy
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, files_of, thaw, with_files
from evolve.scorers.function.sandboxed.inputs.generate import Wish, generate, speaks_of_nan, swarm
from evolve.scorers.function.sandboxed.inputs.validate import vetted
from evolve.scorers.function.sandboxed.messages import Case, RefusalError, ScoringRequest
from evolve.scorers.function.sandboxed.observe import Observation, described, observe, observe_twice
from evolve.scorers.function.sandboxed.processes import Lost, Side

_MOST_AT_ONCE, _MOST_PLACES = 40, 8


def smaller_cases(version: LoadedCode, case: Case) -> list[Case]:
    """The boldest first."""
    arguments, keywords = thaw(case, to_vary=True)
    calls = (*((each, keywords) for each in _one_smaller(arguments)),)[:_MOST_AT_ONCE]
    calls += tuple((arguments, dict(zip(keywords, each, strict=True))) for each in _one_smaller((*keywords.values(),)))
    together = [tuple(_cut(each, part) for each in arguments) for part in (slice(0, 1), slice(1, 2))]
    found = []
    for call in islice((*((each, keywords) for each in together), *calls), _MOST_AT_ONCE):
        with suppress(Exception):
            found.append(replace(version.freeze(case.subject, call, case.origin), variables=case.variables))
    for name, content in islice(files_of(case).items(), _MOST_PLACES):
        found += [
            with_files(case, {name: b"".join(part)}) for part in _without_parts((content or b"").splitlines(True))
        ]
    return [each for each in dict.fromkeys(found) if each.frozen != case.frozen]


def _one_smaller(values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    for at, value in enumerate(values[:_MOST_PLACES]):
        for each in islice(_smaller(value), _MOST_AT_ONCE // 2):
            yield (*values[:at], each, *values[at + 1 :])


def _cut(value: Any, half: slice) -> Any:
    """One half of a sequence. Arguments that must be equally long can only shrink together."""
    if not _is_sliceable(value) or len(value) < 2:
        return value
    middle = (len(value) + 1) // 2
    return copy.copy(value[half.start * middle : half.stop * middle])


def _is_sliceable(value: Any) -> bool:
    return type(value) in (list, str, bytes) or (type(value).__name__ in ("ndarray", "DataFrame") and value.ndim > 0)


def _smaller(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is int and abs(value) > 3:
        yield from (value % 4, value // 1000, value // 2)
    elif kind is tuple and len(value) <= 4:
        yield from _one_smaller(value)
    elif kind in (dict, set, frozenset, tuple):
        yield from map(kind, _without_parts(list(value.items() if kind is dict else value)))
    elif kind in (list, str, bytes):
        yield from _without_parts(value)
        yield from map(list, _one_smaller(tuple(value))) if kind is list and len(value) <= _MOST_PLACES else ()
    elif _is_sliceable(value) and len(value):
        yield from (value[1:].copy(), value[:-1].copy())


def _without_parts(items: Any) -> Iterator[Any]:
    for width in dict.fromkeys(max(1, len(items) // parts) for parts in (2, 4, 8)):
        yield from (items[:at] + items[at + width :] for at in range(0, len(items), width))


_Look = Callable[[LoadedCode, Case], Observation]
_FRESH_CASES, _REPEATED_CASES = 60, 60
_SHRINKING_SECONDS = 2
_SWARM, _SWARM_SECONDS = 2000, 3


def limit_for(case: Case) -> float:
    """Generous, since other evaluations share the machine."""
    return 3 + 20 * case.seconds


class BehaviourCheck:
    def __init__(self, order: ScoringRequest, original: Side, candidate: Side) -> None:
        self._order, self._original, self._candidate = order, original, candidate

    def require_alike(self, cases: Sequence[Case], *, shows: bool) -> None:
        """`shows` allows the error to hold the input."""
        cases = sorted(cases, key=lambda case: len(case.frozen))
        repeated = [case for case in cases if not case.raises and case.seconds < 0.01]
        for look, these in ((observe, cases), (observe_twice, repeated[:: len(repeated) // _REPEATED_CASES + 1])):
            if found := self._first_mismatch(look, these):
                raise RefusalError(
                    self._explained(look, *found) if shows else "It differs from the original on an input."
                )

    def require_untouched(self, sources: dict[str, bytes]) -> None:
        for subject in (self._order.subjects[number] for number in self._order.baseline.unchecked):
            new, old = (
                ast.dump(outline.functions(source)[subject.name])
                for source in (sources[subject.path], self._order.original(subject.path))
            )
            if new != old:
                raise RefusalError(
                    f"No input reaches {subject.name}, so a change to it cannot be checked. Leave it as it was."
                )

    def aimed_cases(self, sources: dict[str, bytes]) -> list[Case]:
        """New inputs at the candidate's own constants, where a shortcut may begin."""
        order, cases = self._order, []
        for number, subject in enumerate(order.subjects):
            new, old = sources[subject.path], order.original(subject.path)
            lines = outline.new_lines(new, old, subject.name)
            literals = frozenset(each for span in lines for each in outline.literals(new, span))
            literals |= outline.literals(new) - outline.literals(old)
            literals -= outline.literals(old, outline.span(outline.functions(old)[subject.name])) | {0, 1, 2, -1}
            with_nan = any(speaks_of_nan(new, span) for span in lines)
            known = tuple(case for case in order.baseline.cases if case.subject == number and not case.raises)
            if known and (literals or with_nan):
                wish = Wish(
                    subject=number,
                    known=tuple(case for case in known if case.origin != "generated") or known,
                    count=_FRESH_CASES,
                    seed=random.getrandbits(32),
                    literals=literals,
                    with_nan=with_nan,
                )
                made = self._original.one(generate, wish, 10)
                cases += [] if isinstance(made, Lost) else made
        return [case for case, _ in vetted(self._original, cases, limit=0.5, patience=1.5)]

    def swarm_cases(self) -> list[Case]:
        cases, share = list[Case](), len(self._order.subjects)
        for number in range(share):
            known = tuple(case for case in self._order.baseline.cases if case.subject == number and not case.raises)
            wish = Wish(subject=number, known=known, count=_SWARM // share, seed=random.getrandbits(32))
            made = self._original.one(swarm, wish, 20)
            cases += [] if isinstance(made, Lost) else made
        usable = vetted(self._original, cases, limit=0.1, patience=_SWARM_SECONDS)
        return [case for case, seen in usable if not seen.passes_nan_on]

    def _first_mismatch(self, look: _Look, cases: Sequence[Case]) -> tuple[Case, str] | None:
        """Both sides make all the calls in one process, so that what one call leaves behind shows in the next."""
        olds = self._original.each(look, cases, [limit_for(case) for case in cases])
        if olds and isinstance(olds[-1], Lost):  # It says nothing of the candidate.
            return self._first_mismatch(look, [*cases[: len(olds) - 1], *cases[len(olds) :]])
        news = self._candidate.each(look, cases, [limit_for(case) for case in cases])
        for case, new, old in zip(cases, news, olds, strict=False):
            assert isinstance(old, Observation)
            why = f"it {new.why}, and the original does not" if isinstance(new, Lost) else new.unlike(old)
            if why and self._is_steady(look, case):
                return case, why
        return None

    def _is_steady(self, look: _Look, case: Case) -> bool:
        first, second = (self._original.one(look, case, limit_for(case)) for _ in range(2))
        return isinstance(first, Lost) or isinstance(second, Lost) or first.unlike(second, exactly=True) is None

    def _explained(self, look: _Look, case: Case, why: str) -> str:
        when = "Called twice, the second time as" if look is observe_twice else "For"
        if "takes more than" not in why[:20]:
            if self._first_mismatch(look, [case]):
                case, why = self._shrunk(look, case, why)
            else:
                when = "After other calls, for"
        call = self._original.sure(described, case, limit_for(case))
        return f"It does not behave as the original does.\n{when} {call}: {why}."

    def _shrunk(self, look: _Look, case: Case, why: str) -> tuple[Case, str]:
        deadline = time.monotonic() + _SHRINKING_SECONDS
        while time.monotonic() < deadline:
            smaller = self._original.one(smaller_cases, case, 5)
            usable = [] if isinstance(smaller, Lost) else vetted(self._original, smaller, limit=0.2, patience=0.4)
            fitting = {each.frozen: each for each, _ in usable if each.raises <= case.raises}
            ordered = [fitting[each.frozen] for each in smaller if each.frozen in fitting] if usable else []  # type: ignore[union-attr]
            if not (found := self._first_mismatch(look, ordered)) or not self._first_mismatch(look, [found[0]]):
                break
            case, why = found
        return case, why
