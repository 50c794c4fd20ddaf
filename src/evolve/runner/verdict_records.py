"""Reads what a stored run's verdict measured and decided."""

from collections.abc import Iterator, Sequence
from itertools import islice

from evolve.database.verdict_record import (
    FAILURES,
    VERDICT_RECORD,
    FinalistOutcome,
    FinalistRecord,
    VerdictRecord,
    compare_runs,
)
from evolve.events import Evaluated, Proposed
from evolve.ranking import Metrics
from evolve.runner.history import StoredRun
from evolve.serialization import from_plain
from evolve.text import last_line


def read_verdict_record(run: StoredRun) -> VerdictRecord:
    """Return the record of the run's latest verdict. It is empty until the run has given one.

    A run of a release that stored no record gets one with what its log holds.
    """
    result = run.summary.result
    if result.status == "running" or not result.stop_reason:
        return VerdictRecord()
    if stored := run.log.get(VERDICT_RECORD):
        record = from_plain(VerdictRecord, stored)
        return record if record.verdict == result.verdict else VerdictRecord()
    events = list(_read_backwards_to_the_search(run))[::-1]
    return VerdictRecord(verdict=result.verdict, finalists=tuple(_rebuild_finalists(run, events)))


def _read_backwards_to_the_search(run: StoredRun) -> Iterator[Evaluated]:
    """Yield the evaluations that follow the search's last, the latest first."""
    for position in reversed(range(run.read_index().length)):
        event = run.log.at(position)
        if isinstance(event, Evaluated) and event.context in FAILURES:
            yield event
        elif isinstance(event, Proposed) or (isinstance(event, Evaluated) and event.context == "search"):
            return


def _rebuild_finalists(run: StoredRun, events: Sequence[Evaluated]) -> Iterator[FinalistRecord]:
    """Yield a record for each program that the verdict ran. It tested one after another, in pairs with the original."""
    ranking, original = run.summary.started.ranking, run.program("0")
    partners = iter(_list_metrics([each for each in events if each.program == original.id], "verdict"))
    held = _list_metrics(run.read_index().evaluations(original.id), "holdout")
    for id in dict.fromkeys(each.program for each in events if each.program != original.id):
        program, own = run.program(id), [each for each in events if each.program == id]
        objective, fresh = (
            ranking.find_deciding_objective(program.metrics, original.metrics),
            _list_metrics(own, "verdict"),
        )
        outcome, reason = _find_outcome(run, own)
        yield FinalistRecord(
            id=id,
            outcome=outcome,
            reason=reason,
            metric=objective.metric,
            search_score=program.metrics.get(objective.metric),
            fresh=compare_runs(objective, fresh, list(islice(partners, len(fresh)))),
            holdout=compare_runs(objective, _list_metrics(own, "holdout"), held),
        )


def _find_outcome(run: StoredRun, own: Sequence[Evaluated]) -> tuple[FinalistOutcome, str]:
    result, last = run.summary.result, own[-1]
    if result.improved and result.best.id == last.program:
        return "winner", ""
    if error := last.evaluation.error:
        outcome, where = FAILURES[last.context]
        return outcome, f"It failed {where}: {last_line(error).rstrip('.')}."
    return "unconfirmed", "The verdict did not confirm it. Only the verdict's text says why."


def _list_metrics(events: Sequence[Evaluated], context: str) -> list[Metrics]:
    return [each.evaluation.metrics for each in events if each.context == context and not each.evaluation.error]
