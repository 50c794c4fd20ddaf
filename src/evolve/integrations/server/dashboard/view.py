"""A run as plain data, for the page and the REST API."""

from typing import Any

from evolve.database.log import CONVERSATION, read_notes
from evolve.integrations.server.dashboard.evidence import build_outcomes
from evolve.runner.history import StoredRun
from evolve.serialization import to_plain


def build_run_row(run: StoredRun) -> dict[str, Any]:
    """Return the few facts about a run that a list shows."""
    started, result = run.summary.started, run.summary.result
    return {
        "run": result.run,
        "stage": run.account.stage,
        "progress": run.account.progress,
        "started": started.time,
        "script": started.scored_by,
        "goal": " ".join(dict.fromkeys(target.goal for target in started.targets)).strip(),
        "improved": result.improved,
    }


def build_run_view(run: StoredRun) -> dict[str, Any]:
    """Return all that the page shows about a run. Its size is bounded, and the run's log is not replayed."""
    started, result = run.summary.started, to_plain(run.summary.result)
    for version in (result["best"], *result["front"]):
        del version["files"]
    return {
        **build_run_row(run),
        "account": to_plain(run.account),
        "targets": [target.id for target in started.targets],
        "models": started.settings.get("models") or [],
        "strategy": started.settings.get("strategy"),
        "part_of": started.part_of,
        "result": result,
        "overview": run.overview(),
        "outcomes": build_outcomes(run),
        "conversation": read_notes(run.log, CONVERSATION),
    }
