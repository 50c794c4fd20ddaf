"""The check of a program that takes the lead: further inputs, the coverage of its new code, and all the tests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from evolve.scorers.function.sandboxed import pytest_runner
from evolve.scorers.function.sandboxed.compare import BehaviourCheck
from evolve.scorers.function.sandboxed.inputs.further import FurtherInputs
from evolve.scorers.function.sandboxed.inputs.roles import choose_timed
from evolve.scorers.function.sandboxed.messages import Case, CheckReport, ScoringRequest, Secrets
from evolve.scorers.function.sandboxed.metrics import find_worst_slowdown
from evolve.scorers.function.sandboxed.new_code import find_new_lines
from evolve.scorers.function.sandboxed.observe import format_call
from evolve.scorers.function.sandboxed.processes import CodeProcess, WorkFailure
from evolve.scorers.function.sandboxed.reliance import RelianceCheck
from evolve.scorers.function.sandboxed.tracing import Line, find_lines_run, format_lines, trace_cases


class FullCheck:
    """Checks a candidate that has matched the original on the baseline's cases. A failure raises `RefusalError`."""

    def __init__(
        self, request: ScoringRequest, original: CodeProcess, candidate: CodeProcess, sources: Mapping[str, bytes]
    ) -> None:
        self._request, self._original, self._candidate, self._sources = request, original, candidate, sources
        self._comparison = BehaviourCheck(request, original, candidate)
        self._inputs = FurtherInputs(request, original, sources)
        self._matched: list[Case] = []
        """The cases beyond the baseline's on which the two have matched."""

    def run(self) -> CheckReport:
        """Make every check that needs neither the model nor the held-out cases."""
        request = self._request
        reliance = RelianceCheck(request, self._original, self._candidate, self._comparison)
        self._matched += reliance.require_same_behaviour(self._sources)
        self._compare_on(self._inputs.on_files_left_behind())
        self._compare_on(self._inputs.at_random())
        lines = self._candidate.run_or_raise(trace_cases, ((), 0), 30).all_lines
        missed = self._remove_lines_run(self._remove_lines_run(lines, request.baseline.cases), self._matched)
        if new := self._select_new(missed):
            missed = self._remove_lines_run(missed, self._compare_on(self._inputs.toward_lines(new)))
        pytest_runner.require_all_tests_pass(request)
        report = self._look_for_slowdown() if "speed" in request.evaluators else CheckReport()
        return self._update(replace(report, lines=len(lines)), missed)

    def finish(self) -> CheckReport:
        """Complete the request's report with the model's inputs, and with the lines that held-out cases run."""
        request = self._request
        cases = [*self._compare_on(self._inputs.from_model()), *(c for c in request.baseline.cases if c.is_held_out)]
        places = (each.rpartition(":") for each in request.report.missed)
        missed = self._remove_lines_run({(path, int(number)) for path, _, number in places}, cases)
        pytest_runner.require_all_tests_pass(request)
        return self._update(request.report, missed)

    def _compare_on(self, cases: Sequence[Case]) -> Sequence[Case]:
        self._comparison.require_same_behaviour(cases, reveal_input=True)
        self._matched += cases
        return cases

    def _remove_lines_run(self, lines: set[Line], cases: Sequence[Case]) -> set[Line]:
        run = self._candidate.run_one(find_lines_run, (cases, lines), 60) if lines and cases else set[Line]()
        return lines if isinstance(run, WorkFailure) else lines - run

    def _select_new(self, lines: set[Line]) -> set[Line]:
        paths = {path for path, _ in lines}
        new = {path: find_new_lines(self._sources[path], self._request.original_source(path)) for path in paths}
        return {(path, number) for path, number in lines if number in new[path]}

    def _update(self, report: CheckReport, missed: set[Line]) -> CheckReport:
        return replace(
            report,
            further_inputs=report.further_inputs + len(self._matched),
            missed=format_lines(missed),
            unchecked=format_lines(self._select_new(missed)),
            missing_field=self._comparison.missing_field or report.missing_field,
        )

    def _look_for_slowdown(self) -> CheckReport:
        """Time the heaviest generated cases, which do not decide speed, and report the one that loses the most."""
        baseline = self._request.baseline
        others = (case for case in baseline.cases if case.origin == "generated" and not (case.timed or case.raises))
        cases = list(choose_timed(sorted(others, key=lambda case: -case.seconds), keeps_slowest=False))
        if baseline.host_test or not (worst := find_worst_slowdown(self._original, self._candidate, cases)):
            return CheckReport()
        call = self._original.run_one(format_call, worst[0], 10)
        shown = "" if isinstance(call, WorkFailure) else Secrets(self._request.secrets).redact(call)
        return CheckReport(slowdown=worst[1], slowest_call=shown)
