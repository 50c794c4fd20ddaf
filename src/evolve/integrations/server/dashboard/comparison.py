"""Several runs side by side, as plain data for the page."""

import hashlib
from typing import Any

from evolve.errors import DatabaseError, NoRunError, UnknownNameError
from evolve.runner.history import StoredRun
from evolve.runner.plans.budget import BUDGETS
from evolve.runner.tasks.service import TaskService
from evolve.serialization import to_plain


def build_comparison(task_service: TaskService, names: list[str]) -> dict[str, Any]:
    """Return the named runs, the settings in which they differ, and a sentence for each name that cannot be shown."""
    runs, settings, problems = {}, {}, []
    for name in dict.fromkeys(names):
        try:
            account, run = task_service.read(name)
            runs[account.run] = {
                "account": to_plain(account),
                "curve": run.overview()["curve"] if run else [],
                "files": _hash_target_files(run) if run else None,
            }
        except (NoRunError, UnknownNameError, DatabaseError) as error:
            problems.append(str(error))
        else:
            if run:
                settings[account.run] = _read_settings(run)
    return {"runs": list(runs.values()), "settings": _find_differences(settings), "problems": problems}


def _hash_target_files(run: StoredRun) -> str:
    """Return a hash of the files that held the targets when the run began."""
    contents = sorted(file.document.content for file in run.sources.files.values())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _read_settings(run: StoredRun) -> dict[str, Any]:
    """Return a run's settings, with what it chose for those that were left to it. They hold no secret."""
    started = run.summary.started
    chosen = {"seed": started.seed, "proposer": started.proposer, "executor": started.executor}
    settings = {**started.settings, **chosen, "arguments": list(started.arguments)}
    settings.pop("models", None)  # `model` names those that were asked.
    settings.pop("database", None)  # All are in this one, however each spelled its path.
    if started.plan:  # Its own run has no budget and no search, since its stages do the work.
        settings.pop("alert_stall", None)
        settings |= {name: run.summary.caps.get(name) for name in BUDGETS}
    if run.task:
        settings.pop("mount_dir", None)  # The engine gives each task a folder of its own.
    return settings


def _find_differences(settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Map each setting that differs to its value in each run. A run that did not store a setting is left out of it."""
    names = sorted({name for each in settings.values() for name in each})
    values = {name: {run: each[name] for run, each in settings.items() if name in each} for name in names}
    return {
        name: by_run
        for name, by_run in values.items()
        if any(value != next(iter(by_run.values())) for value in by_run.values())
    }
