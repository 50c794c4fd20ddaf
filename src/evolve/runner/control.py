"""Asks a run, in this process or another, to take guidance, pause, continue or stop.

Each request is a note in the run's storage. It is either refused with a sentence, or stays there until the run has read
it, even if that is only after a resume. A stage has no notes of its own: it follows its plan's.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import read_saved_settings
from evolve.database.log import MOST_NOTES, Log, edit_steering, list_unread, read_steering
from evolve.database.summary import load_summary
from evolve.errors import BusyError, InvalidConfigError, NotLiveError
from evolve.events import MAX_GUIDANCE, Action, Steered, fit_guidance
from evolve.runner.account import RunAccount
from evolve.runner.builders.masks import secrets_mask
from evolve.runner.history import History, StoredRun
from evolve.runner.tasks.store import TaskStore
from evolve.text import format_count

ANSWER_SECONDS = 10
SILENT = "The run has not answered yet. It acts on this when it does, or when it is resumed."
NOT_BEGUN = "The task acts on this when it begins."
NOT_RUNNING = (
    "The plan is not running now, and acts on this when you start it again. "
    "Give the same command with `--run {run}`, or call `run_with_checkpoints()` again."
)
CANCELLED = "The task is cancelled."
_QUOTED_CHARACTERS = 60


@dataclass
class Control:
    """Steers one run, or one task that may not have begun, as it stood when `account` was read."""

    account: RunAccount
    log: Log
    run: StoredRun | None
    tasks: TaskStore | None = None
    stage: str | None = None
    """The id of the stage that was named, if the run is that stage's plan."""

    @classmethod
    def of(cls, history: History, name: str | None = None) -> "Control":
        """Return the control of the named run or task, or else of the project's live run. A stage gives its plan's."""
        account, stage = history.account(name) if name else history.live_run().account, None
        if account.plan and (plan := history.read(account.plan)):
            account, stage = plan.account, account.run
        run = history.read(account.run)
        if account.state == "interrupted" and run and run.task and not run.task.ended:
            account = account.with_state("queued", is_live=False)  # The next engine resumes it.
        return cls(account, Log(history.storage, account.run), run, history.tasks, stage)

    @cached_property
    def notes(self) -> list[Steered]:
        """The latest notes that were posted for the run, oldest first."""
        return read_steering(self.log)

    @property
    def unread(self) -> list[Steered]:
        """The notes that the run has not read yet."""
        return list_unread(self.notes, self.run.summary.steered if self.run else "")

    @property
    def is_listening(self) -> bool:
        """Whether a process is reading the run's notes."""
        return self.account.is_live and self.run is not None and self.run.summary.result.status == "running"

    @property
    def is_waiting(self) -> bool:
        """Whether it is a task whose run has yet to begin or to be resumed."""
        return self.account.state in ("queued", "starting") and not self.is_listening

    @property
    def awaits_review(self) -> bool:
        """Whether it is a plan at a review, with or without a process."""
        return self.run is not None and self.run.summary.result.awaits_review

    @property
    def is_stopping(self) -> bool:
        """Whether it has been told to stop, even if it has not read that yet."""
        return self.account.state == "stopping" or any(note.action == "stop" for note in self.unread)

    def explain_refusal(self, action: Action) -> str:
        """Return why the run cannot take this action now, or an empty string if it can."""
        if not (self.account.is_live or self.is_waiting or self.awaits_review):
            return self._explain_end()
        if action == "stop":
            return ""
        refused = {"guide": "takes no guidance", "pause": "cannot be paused", "continue": "cannot be continued"}[action]
        if self.account.state == "confirming":
            return f"The search of run {self.log.run} has ended, so it {refused}. It is giving its verdict."
        return f"Run {self.log.run} has been told to stop, so it {refused}." if self.is_stopping else ""

    def send(self, action: Action, text: str = "", by: str = "", config: EvolveConfig | None = None) -> str:
        """Send an action, and wait until a live run has read it. Return what the sender should know, if anything.

        Raises `NotLiveError` if the run cannot take it.
        """
        if refusal := self.explain_refusal(action):
            raise NotLiveError(refusal)
        if action == "stop":
            return self.stop(by)
        if len(self.unread) >= MOST_NOTES - 2:  # Two stops must still fit.
            raise BusyError(f"Run {self.log.run} has {len(self.unread)} unread messages. Wait until it has read them.")
        if action == "guide":
            return self._guide(text, by, config)
        if action == "continue":
            text = self._resolve_parents(text.split())
        if self.awaits_review and action == "continue" and not self.is_listening:  # The latest answer counts.
            _withdraw(self.log, [note for note in self.unread if note.action != "guide"])
        return self._deliver(post(self.log, action, text, by))

    def stop(self, by: str = "", *, at_once: bool | None = None) -> str:
        """Stop the run, or cancel a task that waits. Raises `NotLiveError` if it has ended.

        `at_once` drops the work in flight. By default, a stop does that if the run has read one before.
        """
        if refusal := self.explain_refusal("stop"):
            raise NotLiveError(refusal)
        if self.account.state == "confirming":
            return "The search has ended already, and the run is giving its verdict."
        has_read_one = self.account.state == "stopping"
        if has_read_one and at_once is False:
            return "The run is stopping already."
        stops = [note for note in self.unread if note.action == "stop"]  # Repeating an unanswered stop adds none.
        stops += post(self.log, "stop", by=by, times=(2 if at_once and not has_read_one else 1) - len(stops))
        if self.account.state == "queued" and self.tasks:  # The note ends it, should its turn have just come.
            self.tasks.cancel(self.log.run)
            return CANCELLED
        return self._deliver(stops)

    def _explain_end(self) -> str:
        id, state = self.log.run, self.account.state
        if state == "cancelled":
            return f"Task {id} has ended: it was cancelled."
        if state == "completed":
            return f"Run {id} has ended.\nStart another from its best with `--start-from {id}`."
        if state == "failed" and self.account.is_task:
            return f"Task {id} has ended with an error.\nFix its cause, and continue the task where it was submitted."
        how = "with an error" if state == "failed" else "before its verdict"
        return f"Run {id} has ended {how}.\nResume it with `--run {id}`, and then send this again."

    def _guide(self, text: str, by: str, config: EvolveConfig | None) -> str:
        config = config or EvolveConfig(read_saved_settings(_script_folder(self.run) if self.run else Path.cwd()))
        passed = [*config.pass_env, *(self.run.summary.started.settings.get("pass_env", ()) if self.run else ())]
        text = clean_guidance(text, config.model_copy(update={"pass_env": passed}))
        before = list_guidance_in_prompts(self.notes)
        said = self._deliver(post(self.log, "guide", text, by))
        if self.account.proposers == ["builtin"]:
            said = f"{said or 'It is noted.'} The built-in proposer reads no guidance."
        after = list_guidance_in_prompts(read_steering(self.log))
        if dropped := [each for each in before if each not in after]:
            return f"{said or 'The run has it.'} {_describe_dropped(dropped)}"
        return said

    def _deliver(self, notes: Sequence[Steered]) -> str:
        """Wait until a live run has read these notes. If it ends first, take them back and raise `NotLiveError`."""
        if not self.is_listening:
            return f"It is noted. {NOT_BEGUN if self.is_waiting else NOT_RUNNING.format(run=self.log.run)}"
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            summary = load_summary(self.log)
            if summary and notes[-1] not in list_unread(read_steering(self.log), summary.steered):
                is_late = summary.ending and notes[-1].action != "stop"
                return "The run has it, but its search has just ended." if is_late else ""
            if summary and summary.result.status != "running" and summary.result.awaits_review:
                return f"It is noted. {NOT_RUNNING.format(run=self.log.run)}"
            if not summary or summary.result.status != "running":
                break
            if time.monotonic() > deadline:
                return SILENT
            time.sleep(0.05)
        if summary:
            _withdraw(self.log, notes)
        if notes[-1].action == "stop":
            return "The run has just ended."
        raise NotLiveError(f"Run {self.log.run} has ended, just before it could read this.")

    def _resolve_parents(self, names: list[str]) -> str:
        """Return the ids, joined by spaces, of the programs that a reviewer chose as parents."""
        if not names:
            return ""
        if not (self.run and self.awaits_review):
            raise NotLiveError(f"Run {self.log.run} awaits no review, and only a review can choose parents.")
        if self.stage:
            raise InvalidConfigError(
                f"Run {self.stage} is a stage. Choose parents among the programs of its plan, run {self.log.run}."
            )
        programs = [self.run.program(name) for name in names]
        for name, program in zip(names, programs, strict=True):
            if program.status != "ok" or ("." in name and name != program.id):
                raise InvalidConfigError(f"{name} is not a program of run {self.log.run} that has a score.")
        return " ".join(program.id for program in programs)


def post(log: Log, action: Action, text: str = "", by: str = "", *, times: int = 1) -> list[Steered]:
    """Store an action for a run without waiting, and return its notes. The run need not have begun.

    Only the latest notes are kept, together with the guidance that prompts still hold.
    """
    new = [Steered(id=os.urandom(8).hex(), action=action, text=text, by=by) for _ in range(times)]
    with edit_steering(log) as notes:
        notes += new
        in_prompts = list_guidance_in_prompts(notes)
        notes[:-MOST_NOTES] = [note for note in notes[:-MOST_NOTES] if note in in_prompts]
    return new


def _withdraw(log: Log, unwanted: Sequence[Steered]) -> None:
    with edit_steering(log) as notes:
        notes[:] = [note for note in notes if note not in unwanted]


def list_guidance_in_prompts(notes: Sequence[Steered]) -> list[Steered]:
    """Return the guidance among these notes that a prompt has room for."""
    guidance = [note for note in notes if note.action == "guide"]
    return guidance[len(guidance) - len(fit_guidance([note.text for note in guidance])) :]


def _describe_dropped(dropped: Sequence[Steered]) -> str:
    quotes = ", ".join(f'"{_quote(note.text)}"' for note in dropped)
    return f"To make room for it, prompts no longer hold {format_count(len(dropped), 'earlier message')}: {quotes}."


def _quote(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}..."


def clean_guidance(text: str, config: EvolveConfig, what: str = "guidance") -> str:
    """Check the length of a user's text and mask its secrets, so that it can be stored and put in a prompt."""
    if not 0 < len(text := text.strip()) <= MAX_GUIDANCE:
        raise InvalidConfigError(f"The {what} has {len(text):,} characters. Give from 1 to {MAX_GUIDANCE:,}.")
    return secrets_mask(config)(text.encode(errors="replace").decode())


def _script_folder(run: StoredRun) -> Path:
    started = run.summary.started
    return run.root / started.task_folder if started.task_folder else (run.root / started.script).parent
