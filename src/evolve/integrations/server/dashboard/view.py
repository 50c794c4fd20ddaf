"""A run as plain data, for the page and the REST API."""

from typing import Any

from evolve.database.log import CONVERSATION, read_notes
from evolve.integrations.server.dashboard.evidence import build_outcomes
from evolve.result import Result
from evolve.runner.account import RunAccount
from evolve.runner.history import StoredRun
from evolve.serialization import to_plain

_REPEATED = ("run", "stage", "progress", "started", "script", "goal", "improved", "targets", "models")
"""The fields of the account that the API also gives beside it."""


def build_run_view(account: RunAccount, run: StoredRun | None) -> dict[str, Any]:
    """Return all that the page shows about a run. Its size is bounded, and the run's log is not replayed.

    A task that has no run yet has no `result` and no `overview`.
    """
    plain, started = to_plain(account), run.summary.started if run else None
    request = started.optimize_request if started else None
    return {
        **{name: plain[name] for name in _REPEATED},
        "strategy": ", ".join(account.strategies),
        "part_of": account.plan or "",
        "account": plain,
        "command": started.command if started else "",
        "workload": request.workload if request else "",
        "result": run and _describe_result(run.summary.result),
        "overview": run and run.overview(),
        "outcomes": build_outcomes(run) if run else {},
        "replies": to_plain(run.summary.replies) if run and account.is_live else [],
        "conversation": read_notes(run.log, CONVERSATION) if run else [],
    }


def _describe_result(result: Result) -> dict[str, Any]:
    """Return a result without the text of any file."""
    plain: dict[str, Any] = to_plain(result)
    for version in (plain["best"], *plain["front"]):
        del version["files"]
    return plain
