"""The entry point of the script that `evolve optimize` generates. It runs the step that the job asks for."""

import json
import random
from dataclasses import replace
from pathlib import Path

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker.machine import describe_machine
from evolve.executor.worker.outcome import ScorerAnswer
from evolve.scorers.function.sandboxed import metrics as evaluators
from evolve.scorers.function.sandboxed import pytest_runner
from evolve.scorers.function.sandboxed.compare import BehaviourCheck
from evolve.scorers.function.sandboxed.inputs.roles import choose_timed
from evolve.scorers.function.sandboxed.inputs.select import select_cases
from evolve.scorers.function.sandboxed.measure import split_for_profile, time_call
from evolve.scorers.function.sandboxed.messages import Baseline, RefusalError, ScoringRequest, Secrets
from evolve.scorers.function.sandboxed.observe import format_call
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure
from evolve.scorers.function.sandboxed.record import record_calls
from evolve.scorers.function.sandboxed.tracing import format_profile, measure_coverage, trace_cases
from evolve.serialization import from_plain, to_json

_PROFILE_SECONDS = 0.2


def handle_request() -> object:
    """Run the job's scoring request, and return its metrics or its baseline. Secrets are hidden in a refusal."""
    request = from_plain(ScoringRequest, json.loads(EvolutionCoordinator().request))
    secrets = Secrets(request.secrets)
    try:
        return _run_step(request)
    except RefusalError as error:
        raise RefusalError(secrets.redact(str(error))) from None


def _run_step(request: ScoringRequest) -> object:
    if request.step in ("record", "gather"):
        return ScorerAnswer(to_json(_prepare_baseline(request)))
    if request.step == "skip":
        return {}
    return _CandidateScoring(request).score() if request.keeps_behaviour else _score_bug_fix(request)


def _prepare_baseline(request: ScoringRequest) -> Baseline:
    """Run one of the steps that examine the original before the search."""
    if request.step == "record":
        return replace(record_calls(request), workload_calls=pytest_runner.count_workload_calls())
    if not request.keeps_behaviour:
        return Baseline(suite=pytest_runner.confirm_suite(request))
    baseline = replace(select_cases(request, random.Random(random.getrandbits(32))), machine=describe_machine())
    return replace(baseline, suite=pytest_runner.confirm_suite(request)) if baseline.cases else baseline


def _score_bug_fix(request: ScoringRequest) -> dict[str, object]:
    """Return the metrics of a candidate that is meant to make failing tests pass."""
    metrics = pytest_runner.score_tests(request)
    if request.step == "final" and set(request.baseline.suite.passing) - set(request.baseline.suite.reaching):
        pytest_runner.require_all_tests_pass(request)
    sources = {path: Path(path).read_bytes() for path in request.originals}
    return metrics | (evaluators.measure_simplicity(request, sources) if "simplicity" in request.evaluators else {})


class _CandidateScoring:
    """Checks and measures a candidate that must keep the original's behaviour."""

    def __init__(self, request: ScoringRequest) -> None:
        self._request = request
        self._sources = {path: Path(path).read_bytes() for path in request.originals}
        # They start in random order, so that neither gains from being first.
        started = {flag: CodeProcess(request, original=flag) for flag in random.sample([True, False], 2)}
        self._original, self._candidate = started[True], started[False]
        self._cases = request.baseline.cases
        self._timed = [case for case in self._cases if case.timed or case.is_warmup]

    def score(self) -> dict[str, object]:
        """Check the candidate's behaviour, and return the metrics that the blueprint asks for."""
        request, metrics = self._request, dict[str, object]()
        if any(source != request.original_source(path) for path, source in self._sources.items()):
            self._check_behaviour()
        if "speed" in request.evaluators:
            metrics |= evaluators.measure_speed(request, self._original, self._candidate, self._sources)
        if "memory" in request.evaluators:
            metrics |= evaluators.measure_memory(self._original, self._candidate, self._timed)
        if "simplicity" in request.evaluators:
            metrics |= evaluators.measure_simplicity(request, self._sources)
        if request.step == "search" and "speed" in request.evaluators:
            metrics |= self._profile_lines()
        if request.step == "final" and "speed" in request.evaluators:
            metrics |= self._look_for_slowdown()
        return metrics | (self._measure_coverage() if request.step == "final" else {})

    def _check_behaviour(self) -> None:
        """Raise `RefusalError` if the candidate fails one of this step's checks."""
        request, comparison = self._request, BehaviourCheck(self._request, self._original, self._candidate)
        if request.step == "search":
            comparison.require_unchecked_unchanged(self._sources)
            comparison.require_same_behaviour(self._cases, reveal_input=True)
            comparison.require_same_behaviour(comparison.generate_boundary_cases(self._sources), reveal_input=True)
            pytest_runner.require_reaching_tests_pass(request)
        elif request.step == "holdout":
            comparison.require_same_behaviour(self._cases, reveal_input=False)
        elif request.step == "final":
            boundary_cases = tuple(comparison.generate_boundary_cases(self._sources))
            comparison.require_same_behaviour(boundary_cases, reveal_input=True)
            self._cases += boundary_cases
            comparison.require_same_behaviour(comparison.generate_fuzz_cases(), reveal_input=True)
            pytest_runner.require_all_tests_pass(request)

    def _profile_lines(self) -> dict[str, object]:
        heaviest, warmups = split_for_profile(self._timed)
        limit = 10 + len(heaviest) * _PROFILE_SECONDS + 20 * max(case.seconds for case in self._timed)
        with self._candidate.reuse_process():
            self._candidate.run_each(time_call, warmups, [limit] * len(warmups))
            found = self._candidate.run_one(trace_cases, (heaviest, _PROFILE_SECONDS), limit)
        return {} if isinstance(found, WorkFailure) else {"line profile": format_profile(found, self._sources)}

    def _look_for_slowdown(self) -> dict[str, object]:
        """Time the heaviest generated cases, which do not decide speed, and report the one that loses the most."""
        others = (c for c in self._request.baseline.cases if c.origin == "generated" and not c.is_held_out)
        ordered = sorted((case for case in others if not (case.timed or case.raises)), key=lambda case: -case.seconds)
        cases = list(choose_timed(ordered, keeps_slowest=False))
        if not (worst := evaluators.find_worst_slowdown(self._original, self._candidate, cases)):
            return {}
        call = self._original.run_one(format_call, worst[0], 10)
        return {"slowdown": worst[1], "slowest call": "" if isinstance(call, WorkFailure) else call}

    def _measure_coverage(self) -> dict[str, object]:
        found = self._candidate.run_or_raise(measure_coverage, self._cases, 60 + len(self._cases))
        return {
            "lines": len(found.all_lines),
            "missed": len(found.missed),
            "missed lines": ", ".join(found.missed[:10]),
        }
