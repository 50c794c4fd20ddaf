"""The evidence for a run's result as plain data: its finalists, what `optimize` checked, and its best solution.

It holds scores on the holdout, so it is for people only. It never holds an input that is held out.
"""

import json
from collections import Counter
from typing import Any

from evolve.database.log import SOLUTION
from evolve.database.summary import BASELINE, HOT_SPOT_STATE
from evolve.database.verdict_record import REFUSALS, FinalistOutcome, FinalistRecord
from evolve.errors import UnknownNameError
from evolve.events import Evaluated
from evolve.program import Evaluation, KeptSolution, Program, number_of
from evolve.runner.history import StoredRun
from evolve.runner.verdict_records import read_verdict_record
from evolve.runner.whole_program.steps import HotSpotState
from evolve.scorers.function.sandboxed.messages import MISMATCH, Baseline
from evolve.scorers.speedup import is_timing
from evolve.serialization import from_plain, to_plain
from evolve.solution_format import to_plain_solution
from evolve.text import shorten

_LABELS: dict[FinalistOutcome, str] = {
    "winner": "winner",
    "outranked": "runner-up",
    "untested": "untested finalist",
    "unfinished": "not confirmed",
    "holdout": "refused by the holdout",
    "noise": "could be noise",
    "min_gain": "below min_gain",
    "failed": "failed a fresh run",
    "check": "failed its last check",
    "slower": "dropped",
    "unconfirmed": "not confirmed",
}
_MOST_COUNTEREXAMPLES, _LONGEST_COUNTEREXAMPLE = 5, 1000


def build_outcomes(run: StoredRun) -> dict[int, dict[str, Any]]:
    """Return what became of each finalist, by its number. A page shows this in place of the status `ok`."""
    return {number_of(each.id): _describe_outcome(each) for each in read_verdict_record(run).finalists}


def _describe_outcome(finalist: FinalistRecord) -> dict[str, Any]:
    return {
        "outcome": finalist.outcome,
        "label": _LABELS[finalist.outcome],
        "is_refused": finalist.outcome in REFUSALS,
        "reason": finalist.reason,
    }


def build_evidence_view(run: StoredRun) -> dict[str, Any]:
    """Return the evidence of a run. What does not apply to it is empty."""
    record, started = read_verdict_record(run), run.summary.started
    searches = ([stage for _, stage in run.stages()] if started.plan else [run]) if started.optimize_request else []
    return {
        "finalists": [{**to_plain(each), **_describe_outcome(each)} for each in record.finalists],
        "guard": list(record.guard),
        "functions": [view for each in searches if (view := _describe_function_search(each))],
        "begun_hot_spots": _list_begun_hot_spots(run),
        "solution": _describe_solution(run),
    }


def _list_begun_hot_spots(run: StoredRun) -> list[int]:
    """Return the places in the result's `hot_spots` of those on which a stage has begun."""
    if not (stored := run.log.get(HOT_SPOT_STATE)):
        return []
    state = from_plain(HotSpotState, stored)
    return [place for place, each in enumerate(state.first.functions) if state.list_steps(each.target)]


def render_solution(run: StoredRun) -> bytes:
    """Return the run's best solution as JSON. Raises `UnknownNameError` if it has kept none."""
    if not (stored := run.log.get(SOLUTION)):
        raise UnknownNameError(f"Run {run.log.run} has kept no solution.")
    return json.dumps(to_plain(to_plain_solution(stored["text"]))).encode() + b"\n"


def _describe_solution(run: StoredRun) -> dict[str, Any] | None:
    """Describe the kept solution, if it beats the original."""
    stored, original = run.log.get(SOLUTION), run.summary.result.baseline.metrics
    if not stored or not original:
        return None
    kept = from_plain(KeptSolution, stored["kept"])
    return to_plain(kept) if run.summary.started.ranking.beats(kept.metrics, original) else None


def _describe_function_search(run: StoredRun) -> dict[str, Any] | None:
    """Describe one run of `evolve optimize` on functions: its times, its inputs, and what those ran and caught."""
    if not (stored := run.log.get(BASELINE)):
        return None
    baseline, result, winner = from_plain(Baseline, stored), run.summary.result, run.winner()
    last_check, times = _find_last_check(run, winner), result.best.metrics
    profiled = {"original": run.program("0"), "winner": winner}
    return {
        "run": result.run,
        "targets": [target.id for target in run.summary.started.targets],
        "times": {"before": times["original_seconds"], "after": times["seconds"]}
        if winner and is_timing(times)
        else None,
        "inputs": dict(Counter(case.origin for case in baseline.cases).most_common()),
        "held_out": sum(case.is_held_out for case in baseline.cases),
        "further_inputs": int(last_check.metrics.get("further inputs", 0)),
        "tests": len(baseline.suite.passing),
        "coverage": {
            "original": _describe_coverage(baseline.lines, len(baseline.missed), ", ".join(baseline.missed[:10])),
            "winner": _describe_coverage(
                last_check.metrics.get("lines", 0),
                last_check.metrics.get("missed", 0),
                last_check.notes.get("missed lines", ""),
            ),
        },
        "profiles": {side: each.notes.get("line profile", "") if each else "" for side, each in profiled.items()},
        "counterexamples": _list_counterexamples(run),
    }


def _find_last_check(run: StoredRun, winner: Program | None) -> Evaluation:
    evaluations = run.read_index().evaluations(winner.id) if winner else []
    return next((each.evaluation for each in reversed(evaluations) if each.context == "inspection"), Evaluation())


def _describe_coverage(lines: float, missed: float, places: str) -> dict[str, Any] | None:
    return {"lines": int(lines), "covered": int(lines - missed), "missed": places} if lines else None


def _list_counterexamples(run: StoredRun) -> list[dict[str, Any]]:
    """List a few inputs on which a candidate differed from the original. Held-out inputs are never written out."""
    numbers = [number_of(each.id) for each in read_verdict_record(run).finalists]
    numbers += [number for failure in run.overview()["failures"] for number in failure["programs"]]
    found: dict[str, int] = {}
    for number in numbers:
        for event in run.read_index().events(f"{run.log.run}.{number}"):
            error = event.evaluation.error if isinstance(event, Evaluated) and event.context != "holdout" else None
            if error and MISMATCH in error:
                found.setdefault(shorten(error.partition(MISMATCH)[2].strip(), _LONGEST_COUNTEREXAMPLE), number)
        if len(found) >= _MOST_COUNTEREXAMPLES:
            break
    return [{"program": number, "text": text} for text, number in found.items()]
