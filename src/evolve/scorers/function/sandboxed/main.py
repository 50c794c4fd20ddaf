"""The entry point of a generated script: it does what the job's order says."""

import json
import random
from dataclasses import replace
from pathlib import Path

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker.outcome import Delivery
from evolve.scorers.function.sandboxed import metrics as evaluators
from evolve.scorers.function.sandboxed import pytest_runner
from evolve.scorers.function.sandboxed.compare import BehaviourCheck
from evolve.scorers.function.sandboxed.inputs.select import gather
from evolve.scorers.function.sandboxed.messages import Baseline, Case, RefusalError, ScoringRequest, Secrets
from evolve.scorers.function.sandboxed.processes import Lost, Side
from evolve.scorers.function.sandboxed.record import hottest, record
from evolve.scorers.function.sandboxed.tracing import coverage, profile, trace
from evolve.serialization import from_plain, to_json


def carry_out() -> object:
    order = from_plain(ScoringRequest, json.loads(EvolutionCoordinator().request))
    secrets = Secrets(order.secrets)
    try:
        return _step(order)
    except RefusalError as error:
        raise RefusalError(secrets.hidden(str(error))) from None


def _step(order: ScoringRequest) -> object:
    if order.step in ("profile", "record", "gather"):
        return Delivery(to_json(_prepared(order)))
    if order.step == "skip":
        return {}
    return _Scoring(order).metrics() if order.keeps_behaviour else _mended(order)


def _prepared(order: ScoringRequest) -> Baseline:
    if order.step == "profile":
        return hottest(order)
    if order.step == "record":
        return record(order)
    if not order.keeps_behaviour:
        return Baseline(suite=pytest_runner.confirmed(order))
    baseline = gather(order, random.Random(random.getrandbits(32)))
    return replace(baseline, suite=pytest_runner.confirmed(order)) if baseline.cases else baseline


def _mended(order: ScoringRequest) -> dict[str, object]:
    metrics = pytest_runner.mending(order)
    if order.step == "final" and set(order.baseline.suite.passing) - set(order.baseline.suite.reaching):
        pytest_runner.require_all(order)
    sources = {path: Path(path).read_bytes() for path in order.originals}
    return metrics | (evaluators.simplicity(order, sources) if "simplicity" in order.evaluators else {})


class _Scoring:
    def __init__(self, order: ScoringRequest) -> None:
        self._order = order
        self._sources = {path: Path(path).read_bytes() for path in order.originals}
        started = {flag: Side(order, original=flag) for flag in random.sample([True, False], 2)}  # Neither gains by it.
        self._sides = self._original, self._candidate = started[True], started[False]
        self._cases = order.baseline.cases
        self._timed = [case for case in self._cases if case.timed or case.warms]

    def metrics(self) -> dict[str, object]:
        order, metrics = self._order, dict[str, object]()
        if any(source != order.original(path) for path, source in self._sources.items()):
            self._check()
        if "speed" in order.evaluators:
            metrics |= evaluators.speed(*self._sides, self._timed)
        if "memory" in order.evaluators:
            metrics |= evaluators.memory(*self._sides, self._timed)
        if "simplicity" in order.evaluators:
            metrics |= evaluators.simplicity(order, self._sources)
        if order.step == "search" and "speed" in order.evaluators:
            metrics |= self._line_profile()
        return metrics | (self._coverage() if order.step == "final" else {})

    def _check(self) -> None:
        order, comparison = self._order, BehaviourCheck(self._order, *self._sides)
        if order.step == "search":
            comparison.require_untouched(self._sources)
            comparison.require_alike(self._cases, shows=True)
            comparison.require_alike(comparison.aimed_cases(self._sources), shows=True)
            pytest_runner.require_reaching(order)
        elif order.step == "holdout":
            comparison.require_alike(self._cases, shows=False)
        elif order.step == "final":
            aimed = tuple(comparison.aimed_cases(self._sources))
            comparison.require_alike(aimed, shows=True)
            self._cases += aimed
            comparison.require_alike(comparison.swarm_cases(), shows=True)
            pytest_runner.require_all(order)

    def _line_profile(self) -> dict[str, object]:
        heaviest: list[Case] = sorted(self._timed, key=lambda case: -case.seconds)[:4]
        found = self._candidate.one(trace, (heaviest, 0.05), 10 + 20 * sum(case.seconds for case in heaviest))
        return {} if isinstance(found, Lost) else {"line profile": profile(found, self._sources)}

    def _coverage(self) -> dict[str, object]:
        found = self._candidate.sure(coverage, self._cases, 60 + len(self._cases))
        return {
            "lines": len(found.all_lines),
            "missed": len(found.missed),
            "missed lines": ", ".join(found.missed[:10]),
        }
