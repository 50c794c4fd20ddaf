"""Asks a run, in this process or another, to take guidance, pause, continue or stop."""

import os
import time
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import read_saved_settings
from evolve.database.log import STEERING, Log, add_notes, read_notes
from evolve.database.summary import load_summary
from evolve.errors import InvalidConfigError, NotLiveError
from evolve.events import MAX_GUIDANCE, Action, Steered
from evolve.runner.builders.masks import secrets_mask
from evolve.runner.history import StoredRun

_ANSWER_SECONDS = 10
_NOTED = "It is noted. The plan is not running now, and acts on it when it is started again."
SILENT = f"The run has not answered in {_ANSWER_SECONDS} s. If it is only busy, it will still act on this."


def steer(run: StoredRun, action: Action, text: str = "", by: str = "", config: EvolveConfig | None = None) -> str:
    """Send an action to a run, and wait until the run has read it.

    Return what the sender should know, or an empty string. Raise `NotLiveError` if the run has ended.
    """
    result = run.summary.result
    if result.status != "running" and not result.awaits_review:
        if result.status == "completed":
            remedy = f"Start another from its best with: --start-from {result.run}"
        else:
            remedy = f"Resume it with: --run {result.run}"
        raise NotLiveError(f"Run {result.run} is not live: it is {result.status}.\n{remedy}")
    if action == "guide":
        config = config or EvolveConfig(read_saved_settings(_script_folder(run)))
        passed = [*config.pass_env, *run.summary.started.settings.get("pass_env", ())]
        text = clean_guidance(text, config.model_copy(update={"pass_env": passed}))
    if action == "continue" and text:
        text = _resolve_parents(run, text.split())
    note_id = post(run.log, action, text, by)
    if result.status != "running":
        return _NOTED
    return _wait_for_answer(run, action, note_id)


def _wait_for_answer(run: StoredRun, action: Action, note_id: str) -> str:
    """Wait until a live run has read the note, and return what the sender should know, if anything."""
    result = run.summary.result
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        summary = load_summary(run.log)
        ids = [note["id"] for note in read_notes(run.log, STEERING)]
        if summary and (note_id not in ids or summary.steered in ids[ids.index(note_id) :]):
            if action == "guide" and result.proposer == "builtin":
                return "It is noted, but this run has the built-in proposer, which reads no guidance."
            return ""
        if not summary or summary.result.status != "running":
            return "The run has just ended."
        time.sleep(0.05)
    return _NOTED if result.awaits_review else SILENT


def _resolve_parents(run: StoredRun, names: list[str]) -> str:
    """Return the ids, joined by spaces, of the programs that a reviewer chose as parents."""
    if not run.summary.result.awaits_review:
        raise NotLiveError(f"Run {run.log.run} awaits no review, and only a review can choose parents.")
    programs = [run.program(name) for name in names]
    for name, program in zip(names, programs, strict=True):
        if program.status != "ok" or ("." in name and name != program.id):
            raise InvalidConfigError(f"{name} is not a program of run {run.log.run} that has a score.")
    return " ".join(program.id for program in programs)


def post(log: Log, action: Action, text: str = "", by: str = "") -> str:
    """Store an action in a run's log without waiting, and return the note's id. The run need not have begun."""
    add_notes(log, STEERING, note := Steered(id=os.urandom(8).hex(), action=action, text=text, by=by))
    return note.id


def clean_guidance(text: str, config: EvolveConfig, what: str = "guidance") -> str:
    """Check the length of a user's text and mask its secrets, so that it can be stored and put in a prompt."""
    if not 0 < len(text := text.strip()) <= MAX_GUIDANCE:
        raise InvalidConfigError(f"The {what} has {len(text):,} characters. Give from 1 to {MAX_GUIDANCE:,}.")
    return secrets_mask(config)(text.encode(errors="replace").decode())


def _script_folder(run: StoredRun) -> Path:
    started = run.summary.started
    return run.root / started.task_folder if started.task_folder else (run.root / started.script).parent
