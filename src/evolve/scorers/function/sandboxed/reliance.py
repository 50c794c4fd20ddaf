"""Aims inputs at what a rewrite relies on and the original does not, such as recursion or a running sum."""

import ast
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from evolve.scorers.function.sandboxed import outline, probes
from evolve.scorers.function.sandboxed.calls import LoadedCode, has_mocks
from evolve.scorers.function.sandboxed.compare import BehaviourCheck, time_limit_for
from evolve.scorers.function.sandboxed.inputs.generate import generate_chains
from evolve.scorers.function.sandboxed.inputs.validate import validate_cases
from evolve.scorers.function.sandboxed.inputs.variables import vary_variables
from evolve.scorers.function.sandboxed.messages import Case, RefusalError, ScoringRequest
from evolve.scorers.function.sandboxed.observe import format_call, observe
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure
from evolve.source.names import Function

_SAMPLED, _QUICK_SECONDS, _MAX_NESTED = 30, 0.02, 4
_DEEP_SECONDS = 8
_ACCUMULATES = frozenset({"accumulate", "cumsum", "cumprod", "cumulative_sum"})
_STARTS_TASKS = frozenset({"gather", "create_task", "ensure_future", "as_completed", "wait", "TaskGroup"})
_HANDLES_MISSING = frozenset({"isna", "isnull", "notna", "notnull", "fillna", "dropna"})
_LOCK = re.compile(r"(^|_)r?(lock|mutex)$", re.IGNORECASE)
_REFILLED = "When the objects of an earlier call are changed and passed again, for"
_SPIKE = 1e17
"""A float so large that adding it and taking it away again wipes out a running sum."""
_LARGEST_USUAL = 1e9
"""The size of the other generated floats, which sets the tolerance in place of the spike's."""

_Done = TypeVar("_Done")


class RelianceCheck:
    """Checks the changed targets under the conditions that usual inputs never bring about."""

    def __init__(
        self, request: ScoringRequest, original: CodeProcess, candidate: CodeProcess, check: BehaviourCheck
    ) -> None:
        self._request, self._original, self._candidate, self._check = request, original, candidate, check
        self._matched: list[Case] = []

    def require_same_behaviour(self, sources: Mapping[str, bytes]) -> list[Case]:
        """Return the new cases on which the two matched. Raises `RefusalError` if a changed target differs."""
        for number, target in enumerate(self._request.targets):
            source, original = sources[target.path], self._request.original_source(target.path)
            new = outline.find_target_and_helpers(source, original, target.name)
            old = outline.find_functions(original)[target.name]
            if list(map(ast.dump, new)) == [ast.dump(old)] or not (cases := self._sample_cases(number)):
                continue
            new_words = outline.find_words(new) - outline.find_words([old])
            self._require_locks(new, old)
            self._require_same_effects(cases, new_words, old)
            self._require_same_on(self._collect(probes.make_unhashable, cases))
            self._require_same_on(self._collect(probes.use_subclasses, cases))
            if _HANDLES_MISSING & outline.find_words([old]):
                self._require_same_on(self._collect(probes.add_missing_cell, cases))
            self._require_fresh_variables(cases)
            if "id" in new_words or outline.dump_top_level(source) != outline.dump_top_level(original):
                self._check.require_same_when(probes.observe_refilled, cases, _REFILLED)
            if _accumulates(new):
                self._require_contained_outliers(cases, _subtracts(new) and not _subtracts([old]))
            if _may_recurse(new):
                self._require_same_depth(cases)
        return self._matched

    def _sample_cases(self, number: int) -> list[Case]:
        """Return quick cases of all sizes on which the original returns, with the real ones first."""
        known = (each for each in self._request.baseline.cases if each.target_index == number and not each.raises)
        ordered = sorted(known, key=lambda case: len(case.packed))
        quick = [case for case in ordered if case.seconds < _QUICK_SECONDS] or ordered[:1]
        real = [case for case in quick if case.origin != "generated"]
        return list(dict.fromkeys(case for group in (real, quick) for case in group[:: len(group) // _SAMPLED + 1]))

    def _require_locks(self, new: Sequence[Function], old: Function) -> None:
        """Refuse a rewrite that drops a lock. No call in a single thread could show that."""
        if dropped := sorted(filter(_LOCK.search, outline.find_words([old]) - outline.find_words(new))):
            raise RefusalError(f"It no longer uses `{dropped[0]}`, which guards the original against other threads.")

    def _require_same_effects(self, cases: Sequence[Case], new_words: set[str], old: Function) -> None:
        """Check the order of tasks' effects, the handling of a mock's errors, and the calls of callbacks."""
        if new_words & _STARTS_TASKS:
            self._check.require_same_when(probes.observe_reordered, cases, "When later tasks finish first, for")
        if any(map(has_mocks, (*cases, *self._request.baseline.variables))):
            for error in _list_handled_errors(old):
                when = f"When the first call of a mock raises {error}, for"
                self._check.require_same_when(partial(probes.observe_failure, error), cases, when)
        for case, before, after in self._run_both(probes.count_callbacks, cases):
            if after.total() <= before.total():
                continue
            if call := next((call for call, count in after.items() if count > before[call] > 0), None):
                counts = f"{after[call]} times, and the original {before[call]}"
                raise self._refuse(case, f"it calls {call} {counts}. A callback may have effects")

    def _require_fresh_variables(self, cases: Sequence[Case]) -> None:
        """Call again after a variable that the project changes has changed, so that a kept copy of it shows."""
        few = cases[:: len(cases) // 8 + 1]
        varied = self._original.run_one(vary_variables, few, 20)
        if varied and not isinstance(varied, WorkFailure):
            self._require_same_on([*few, *varied])

    def _require_contained_outliers(self, cases: Sequence[Case], subtracts: bool) -> None:
        """Refuse a rewrite in which one NaN, or one huge float, spoils results that it does not in the original."""
        with_nan = self._collect(partial(probes.add_outlier, math.nan), cases)
        for case, before, after in (seen := list(self._run_both(observe, with_nan))):
            if after.nans > before.nans > 0:
                raise self._refuse(case, f"one NaN spoils later values: {after.find_difference(before)}")
        if not (subtracts and any(before.nans for _, before, _ in seen)):  # A NaN shows that the floats are added up.
            return
        for case, before, after in self._run_both(observe, self._collect(partial(probes.add_outlier, _SPIKE), cases)):
            if not before.raises and (why := after.find_difference(replace(before, largest=_LARGEST_USUAL))):
                raise self._refuse(case, f"one huge value spoils later ones: {why}")

    def _require_same_depth(self, cases: Sequence[Case]) -> None:
        """Refuse a rewrite that reaches the limit of recursion on an input that the original can finish."""
        chains = self._original.run_one(generate_chains, (cases, probes.DEPTH, random.getrandbits(32)), 20)
        flags = self._run(self._original, probes.can_nest, cases)
        nestable = [case for case, flag in zip(cases, flags, strict=False) if flag is True]
        jobs = [(case, True) for case in nestable[:_MAX_NESTED]]
        jobs += [] if isinstance(chains, WorkFailure) else [(case, False) for case in chains]
        deadline = time.monotonic() + _DEEP_SECONDS
        for case, nests in (job for job in jobs if time.monotonic() < deadline):
            is_too_deep = self._candidate.run_one(probes.run_deep, (case, nests), 1) == "RecursionError"
            if is_too_deep and self._original.run_one(probes.run_deep, (case, nests), _DEEP_SECONDS / 2) == "":
                how = f"with its innermost part nested {probes.DEPTH:,} deep, " if nests else ""
                raise self._refuse(case, f"{how}it raises RecursionError, where the original returns")

    def _require_same_on(self, cases: Sequence[Case]) -> None:
        valid = validate_cases(self._original, cases, limit=0.25, total_seconds=1) if cases else []
        kept = [case for case, _ in valid if not case.raises]
        self._check.require_same_behaviour(kept, reveal_input=True)
        self._matched += kept

    def _collect(self, make: Callable[[LoadedCode, Case], Case | None], cases: Sequence[Case]) -> list[Case]:
        return [each for each in self._run(self._original, make, cases) if isinstance(each, Case)]

    def _run_both(
        self, work: Callable[[LoadedCode, Case], _Done], cases: Sequence[Case]
    ) -> Iterator[tuple[Case, _Done, _Done]]:
        """Yield each case that both versions finish, with the original's result and the candidate's."""
        old, new = (self._run(each, work, cases) for each in (self._original, self._candidate))
        for case, before, after in zip(cases, old, new, strict=False):
            if not (isinstance(before, WorkFailure) or isinstance(after, WorkFailure)):
                yield case, before, after

    def _run(
        self, process: CodeProcess, work: Callable[[LoadedCode, Case], _Done], cases: Sequence[Case]
    ) -> list[_Done | WorkFailure]:
        return process.run_each(work, cases, [time_limit_for(case) for case in cases]) if cases else []

    def _refuse(self, case: Case, why: str) -> RefusalError:
        call = self._original.run_or_raise(format_call, case, 10)
        return RefusalError(f"It does not behave as the original does.\nFor {call}: {why}.")


def _list_handled_errors(function: Function) -> list[str]:
    """List the expressions for the exceptions that a function handles."""
    kinds = (each.type for each in ast.walk(function) if isinstance(each, ast.ExceptHandler) and each.type)
    return sorted({ast.unparse(each) for kind in kinds for each in getattr(kind, "elts", [kind])})


def _subtracts(functions: Sequence[Function]) -> bool:
    """Return whether the code may take values out of a total, which an index such as `at - 1` does not."""
    nodes = (node for each in functions for node in ast.walk(each))
    taken = (
        getattr(n, "right", None) or getattr(n, "value", None)
        for n in nodes
        if isinstance(getattr(n, "op", None), ast.Sub)
    )
    return any(isinstance(each, ast.Subscript | ast.Call) for each in taken)


def _accumulates(functions: Sequence[Function]) -> bool:
    """Return whether the code may keep a running total: it has a library's, or it adds inside a loop."""
    loops = (node for each in functions for node in ast.walk(each) if isinstance(node, ast.For | ast.While))
    operators = (node for loop in loops for node in ast.walk(loop))
    return bool(_ACCUMULATES & outline.find_words(functions)) or any(
        isinstance(each, ast.Sub | ast.Add) for each in operators
    )


def _may_recurse(functions: Sequence[Function]) -> bool:
    """Return whether one of the functions, or one inside them, can lead back to itself."""
    nodes = [node for each in functions for node in ast.walk(each) if isinstance(node, Function)]
    reached = {node.name: outline.find_words(node.body) for node in nodes}
    for _ in nodes:
        reached = {name: words.union(*(reached.get(each, ()) for each in words)) for name, words in reached.items()}
    return any(name in words for name, words in reached.items())
