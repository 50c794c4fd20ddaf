"""Makes inputs beyond the baseline's for one candidate, and keeps those that the original can finish."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, files_of, reread_recorded_files, with_files
from evolve.scorers.function.sandboxed.inputs.generate import (
    GenerationSpec,
    fuzz_cases,
    generate_cases,
    mentions_nan,
    run_challenge,
)
from evolve.scorers.function.sandboxed.inputs.validate import validate_cases
from evolve.scorers.function.sandboxed.messages import Case, ScoringRequest
from evolve.scorers.function.sandboxed.observe import observe
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure
from evolve.scorers.function.sandboxed.tracing import Line

_BOUNDARY_CASES, _AIMED_CASES, _FUZZ_CASES = 60, 200, 2000
_SECOND_CALLS = 20
_COMMON_NUMBERS = frozenset({0, 1, 2, -1})


class FurtherInputs:
    """Makes each kind of further input for the candidate whose files are `sources`."""

    def __init__(self, request: ScoringRequest, original: CodeProcess, sources: Mapping[str, bytes]) -> None:
        self._request, self._original, self._sources = request, original, sources

    def around_new_constants(self) -> list[Case]:
        """Generate inputs around the constants that the candidate adds, since a wrong shortcut may begin there."""
        cases = []
        for spec in self._build_specs(_BOUNDARY_CASES):
            target = self._request.targets[spec.target_index]
            new, old = self._sources[target.path], self._request.original_source(target.path)
            lines = outline.find_target_and_helper_lines(new, old, target.name)
            literals = frozenset(each for span in lines for each in outline.find_literals(new, span))
            literals |= outline.find_literals(new) - outline.find_literals(old)
            literals -= outline.find_literals(old, outline.lines_of(outline.find_functions(old)[target.name]))
            with_nan = any(mentions_nan(new, span) for span in lines)
            if (literals := literals - _COMMON_NUMBERS) or with_nan:
                known = tuple(case for case in spec.known if case.origin != "generated") or spec.known
                cases += self._make(generate_cases, [replace(spec, known=known, literals=literals, with_nan=with_nan)])
        return self._keep_valid(cases, limit=0.5, total_seconds=1.5, with_nan=True)

    def toward_lines(self, lines: set[Line]) -> list[Case]:
        """Generate inputs around the constants of the conditions that guard these lines."""
        sources = self._sources
        literals = frozenset(each for path, at in lines for each in outline.find_guard_literals(sources[path], at))
        with_nan = any(mentions_nan(sources[path]) for path, _ in lines)
        specs = self._build_specs(_AIMED_CASES // len(self._request.targets))
        made = self._make(generate_cases, [replace(each, literals=literals, with_nan=with_nan) for each in specs])
        return self._keep_valid(made, limit=0.9, total_seconds=3, with_nan=with_nan)

    def at_random(self) -> list[Case]:
        """Generate many small random inputs."""
        made = self._make(fuzz_cases, self._build_specs(_FUZZ_CASES // len(self._request.targets)))
        return self._keep_valid(made, limit=0.1, total_seconds=2)

    def on_files_left_behind(self) -> list[Case]:
        """Repeat recorded calls on the files that they wrote, since in an empty folder appending equals replacing."""
        known = [case for case in self._request.baseline.cases if case.origin == "recorded" and files_of(case)]
        return self._keep_valid(self._make(_make_second_call, known[:_SECOND_CALLS]), limit=1, total_seconds=2)

    def from_model(self) -> list[Case]:
        """Return the inputs from the model's generator, if the request has one."""
        numbers = range(len(self._request.targets) if self._request.generator else 0)
        return self._keep_valid(self._make(run_challenge, numbers), limit=1, total_seconds=4)

    def _build_specs(self, count: int) -> list[GenerationSpec]:
        """Return a spec for each target that has cases on which the original returns."""
        request = self._request
        return [
            GenerationSpec(
                target_index=number, known=known, count=request.limit_inputs(count), seed=random.getrandbits(32)
            )
            for number in range(len(request.targets))
            if (known := tuple(c for c in request.baseline.cases if c.target_index == number and not c.raises))
        ]

    def _make(self, work: Callable[[LoadedCode, Any], list[Case]], items: Sequence[Any]) -> list[Case]:
        made = (self._original.run_one(work, item, 20) for item in items)
        return [case for each in made if not isinstance(each, WorkFailure) for case in each]

    def _keep_valid(
        self, cases: Sequence[Case], *, limit: float, total_seconds: float, with_nan: bool = False
    ) -> list[Case]:
        valid = validate_cases(self._original, cases, limit=limit, total_seconds=total_seconds) if cases else []
        return [case for case, seen in valid if with_nan or not seen.passes_nan_on]


def _make_second_call(version: LoadedCode, case: Case) -> list[Case]:
    """Run a case, and return it with the files that it leaves behind, if it changes any."""
    observe(version, case)
    after = reread_recorded_files(files_of(case))
    return [] if after == files_of(case) else [replace(with_files(case, after), origin="generated")]
