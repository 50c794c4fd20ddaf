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
from evolve.scorers.function.sandboxed.full_check import FullCheck
from evolve.scorers.function.sandboxed.inputs.further import FurtherInputs
from evolve.scorers.function.sandboxed.inputs.select import select_cases
from evolve.scorers.function.sandboxed.measure import split_for_profile, time_call
from evolve.scorers.function.sandboxed.messages import MISSING_FIELD, Baseline, RefusalError, ScoringRequest, Secrets
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure
from evolve.scorers.function.sandboxed.record import record_calls
from evolve.scorers.function.sandboxed.tracing import format_profile, trace_cases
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
    if request.step in ("record", "gather", "confirm"):
        return ScorerAnswer(to_json(_prepare_baseline(request)))
    if request.step == "skip":
        return {}
    return _CandidateScoring(request).score() if request.keeps_behaviour else _score_bug_fix(request)


def _prepare_baseline(request: ScoringRequest) -> Baseline:
    """Run one of the steps that examine the original."""
    if request.step == "record":
        return record_calls(request)
    if request.step == "confirm" or not request.keeps_behaviour:
        return Baseline(suite=pytest_runner.confirm_suite(request))
    baseline = replace(select_cases(request, random.Random(random.getrandbits(32))), machine=describe_machine())
    if baseline.cases and baseline.suite.fixable:  # The recorder may be why they failed.
        return replace(baseline, suite=pytest_runner.confirm_suite(request))
    return baseline


def _score_bug_fix(request: ScoringRequest) -> dict[str, object]:
    """Return the metrics of a candidate that is meant to make failing tests pass."""
    metrics = pytest_runner.score_tests(request)
    if request.step == "last" and set(request.baseline.suite.passing) - set(request.baseline.suite.reaching):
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

    def score(self) -> object:
        """Check the candidate's behaviour, and return the blueprint's metrics or the report of the full check."""
        request = self._request
        if request.step in ("full", "challenge", "last"):
            check = FullCheck(request, self._original, self._candidate, self._sources)
            return ScorerAnswer(to_json(check.run() if request.step == "full" else check.finish()))
        is_changed = any(source != request.original_source(path) for path, source in self._sources.items())
        notes = self._check_behaviour() if is_changed else {}
        return self._measure() | notes

    def _measure(self) -> dict[str, object]:
        request, metrics = self._request, dict[str, object]()
        if "speed" in request.evaluators:
            metrics |= evaluators.measure_speed(request, self._original, self._candidate, self._sources)
        if "memory" in request.evaluators:
            metrics |= evaluators.measure_memory(self._original, self._candidate, self._timed)
        if "simplicity" in request.evaluators:
            metrics |= evaluators.measure_simplicity(request, self._sources)
        if request.step == "search" and "speed" in request.evaluators:
            metrics |= self._profile_lines()
        return metrics

    def _check_behaviour(self) -> dict[str, object]:
        """Raise `RefusalError` if the candidate fails one of this step's checks. Note a difference that is excused."""
        request, comparison = self._request, BehaviourCheck(self._request, self._original, self._candidate)
        if request.step == "search":
            comparison.require_unchecked_unchanged(self._sources)
            comparison.require_same_behaviour(self._cases, reveal_input=True)
            further = FurtherInputs(request, self._original, self._sources)
            comparison.require_same_behaviour(further.around_new_constants(), reveal_input=True)
            pytest_runner.require_reaching_tests_pass(request)
        elif request.step == "holdout":
            comparison.require_same_behaviour([c for c in self._cases if c.is_held_out], reveal_input=False)
        return {MISSING_FIELD: comparison.missing_field} if comparison.missing_field else {}

    def _profile_lines(self) -> dict[str, object]:
        heaviest, warmups = split_for_profile(self._timed)
        limit = 10 + len(heaviest) * _PROFILE_SECONDS + 20 * max(case.seconds for case in self._timed)
        with self._candidate.reuse_process():
            self._candidate.run_each(time_call, warmups, [limit] * len(warmups))
            found = self._candidate.run_one(trace_cases, (heaviest, _PROFILE_SECONDS), limit)
        return {} if isinstance(found, WorkFailure) else {"line profile": format_profile(found, self._sources)}
