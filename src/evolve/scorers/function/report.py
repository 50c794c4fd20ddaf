"""Tells the user what was checked, and what was not."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from evolve.errors import ExecutionError
from evolve.program import Evaluation, Program
from evolve.ranking import Ranking
from evolve.scorers.function.sandboxed.messages import (
    MISSING_FIELD,
    TOLERANCE,
    Baseline,
    CheckReport,
    ScoringRequest,
    extract_cause,
)
from evolve.scorers.speedup import METRIC, STEADY, describe_speedup, format_seconds, is_timing
from evolve.text import format_count, last_line, list_some

_SLOWER = 0.9
_LARGE_SLOWDOWN = 2
_MAX_NOISY_SHARE = 0.2


def require_no_error(evaluation: Evaluation) -> None:
    """Raise `ExecutionError` if a job failed. If pytest is missing, the message says how to install it."""
    if evaluation.error:
        hint = "\nInstall it: pip install pytest" if "No module named pytest" in evaluation.error else ""
        raise ExecutionError(evaluation.error + hint)


def describe_inputs(baseline: Baseline) -> str:
    """Say how many inputs there are, where they came from, and how many are held out."""
    origins = Counter(case.origin for case in baseline.cases)
    parts = ", ".join(f"{count:,} {origin}" for origin, count in sorted(origins.items(), reverse=True))
    held_out = sum(case.is_held_out for case in baseline.cases)
    place = f" inside {baseline.host_test}" if baseline.host_test else ""
    return f"{format_count(len(baseline.cases), 'input')} ({parts}; {held_out:,} held out){place}"


def record_report(report: CheckReport) -> Evaluation:
    """Return the evaluation that stores a finalist's last check, and from which the result's sentences are made."""
    metrics = {"lines": report.lines, "missed": len(report.missed), "further inputs": report.further_inputs}
    notes = {
        "missed lines": list_some(report.missed),
        "slowest call": report.slowest_call,
        MISSING_FIELD: report.missing_field,
    }
    return Evaluation(
        metrics={**metrics, "slowdown": report.slowdown}, notes={name: text for name, text in notes.items() if text}
    )


def describe_checks(request: ScoringRequest, final: Evaluation | None) -> list[str]:
    """Return sentences that say what was checked. `final` is the winner's last evaluation, if there is a winner."""
    baseline, suite, sentences = request.baseline, request.baseline.suite, list[str]()
    if baseline.cases and final:
        sentences.append(
            f"The winner matches the original on {describe_inputs(baseline)}: in results, exceptions, printed "
            f"output and changes to arguments, with floats within a relative {TOLERANCE:.0e}.".replace("e-0", "e-")
        )
        if further := int(final.metrics.get("further inputs", 0)):
            sentences[0] += f" It also matches on {further:,} more that were made for it."
    if baseline.lines:
        covered = f"The inputs covered {_format_coverage(baseline.lines, len(baseline.missed))} of the original"
        winners = (
            final
            and f", and {_format_coverage(int(final.metrics['lines']), int(final.metrics['missed']))} of the winner"
        )
        sentences.append(f"{covered}{winners or ''}.")
    if final and not request.keeps_behaviour:
        fixed = len(suite.fixable) - int(final.metrics["failing_tests"])
        sentences.append(f"The winner passes {fixed} of the {format_count(len(suite.fixable), 'test')} that failed.")
    if final and suite.passing:
        idle = "" if suite.reaching or suite.fixable else ", but no test calls a target"
        sentences.append(f"It passes the {format_count(len(suite.passing), 'test')} that the original passes{idle}.")
    elif final and request.keeps_behaviour:
        sentences.append("No test was run, since none was found that passes.")
    return sentences


def find_warnings(request: ScoringRequest, final: Evaluation | None, timings: Sequence[Evaluation]) -> Iterator[str]:
    """Yield a warning for each weakness of the checks, such as lines that no input ran."""
    baseline = request.baseline
    yield from baseline.warnings
    suite = baseline.suite
    if files := list(suite.unimportable):
        yield f"The tests in {list_some(files)} cannot be imported, and did not count. {suite.unimportable[files[0]]}"
    if others := [
        id for id in suite.failing if id not in files and (id not in suite.fixable or request.keeps_behaviour)
    ]:
        why = "" if files else extract_cause(suite.first_failure)
        tests = format_count(len(others), "test")
        yield f"The original fails {tests} here, which did not count: {list_some(others)}. {why}".strip()
    if final and request.is_measured and not any(each.is_held_out and each.timed for each in baseline.cases):
        yield "There were too few calls to hold one out of the timing, so the holdout measured the search's own."
    if baseline.cases and not any(each.origin == "generated" for each in baseline.cases):
        yield "No further input could be generated, so the check is weak. Annotations or more tests would widen it."
    if baseline.unchecked:
        names = list_some([request.targets[number].name for number in baseline.unchecked])
        yield f"No input reaches {names}, so no change there is accepted."
    if baseline.missed:
        yield f"No input ran these lines of the original: {list_some(baseline.missed)}."
    if final and final.notes.get("missed lines"):
        lines = final.notes["missed lines"]
        yield (
            f"No input ran these lines of the winner: {lines}. Evolve allows that only for lines kept from the "
            "original, error handlers, and helpers that it cannot trace."
        )
    if baseline.bypassed:
        yield "The inputs go past a target's decorators, which supply an argument. Only the tests go through them."
    if any(case.origin == "guessed" for case in baseline.cases):
        yield "The types of the inputs were guessed. Annotate the parameters if the code takes others."
    on_recorded = [each.metrics["speedup_on_recorded"] for each in timings if "speedup_on_recorded" in each.metrics]
    if on_recorded and (speedup := statistics.median(on_recorded)) < _SLOWER:
        yield (
            f"The gain is on inputs larger than the tests'. On their own the winner takes {1 / speedup:.2g} times "
            "as long. To time the calls that matter to you, give a --workload."
        )
    if final and (slowdown := final.metrics.get("slowdown", 0)) >= _LARGE_SLOWDOWN:
        yield (
            f"On generated inputs, which did not decide its speed, the winner takes up to {slowdown:,.1f} times as "
            f"long, as for {final.notes.get('slowest call', ''):.200}"
        )
    if added := [each.metrics["added_import_seconds"] for each in timings if "added_import_seconds" in each.metrics]:
        yield f"The winner takes {format_seconds(statistics.median(added))} longer to import. Its figure counts that."


def warn_of_missing_field(runs: Sequence[Evaluation]) -> Iterator[str]:
    """Yield a warning if the winner, in one of these evaluations, differed only on inputs that lack a field."""
    if name := next((each.notes[MISSING_FIELD] for each in runs if MISSING_FIELD in each.notes), None):
        yield (
            f"The winner differs from the original on inputs without `{name}`. Every recorded input has it, so that "
            "did not count. If it may be missing, add a test without it."
        )


def warn_of_noise(controls: Sequence[Evaluation]) -> Iterator[str]:
    """Yield a warning if the original, timed against itself in these evaluations, often scored far from 1."""
    scores = [each.metrics[METRIC] for each in controls if METRIC in each.metrics]
    if sum(not STEADY[0] <= each <= STEADY[1] for each in scores) > _MAX_NOISY_SHARE * len(scores):
        yield (
            f"This machine is too noisy for exact timings: against itself, the original scored from {min(scores):.2f} "
            f"to {max(scores):.2f}. A small gain may be missed. Stop other programs, and run it again."
        )


def describe_best(candidates: Sequence[Program], ranking: Ranking) -> str:
    """Return a sentence on the best candidate's timing or, if none was scored, on why the last one failed."""
    if scored := [each for each in candidates if each.status == "ok"]:
        best = min(scored, key=lambda each: ranking.key(each.metrics))
        return f"The best, {best.id}, was {describe_speedup(best.metrics)}." if is_timing(best.metrics) else ""
    last = next((each for each in reversed(candidates) if each.error), None)
    return f"None passed the checks. The last was {last.id}: {last_line(last.error or ''):.300}" if last else ""


def _format_coverage(lines: int, missed: int) -> str:
    return f"{100 * (lines - missed) // max(1, lines)}% ({lines - missed} of {format_count(lines, 'line')})"
