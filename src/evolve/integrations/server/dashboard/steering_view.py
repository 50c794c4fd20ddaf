"""What the page's controls and conversation show: what can be sent to a run now, and what became of what was sent."""

import time
from typing import Any

from evolve.integrations.server.dashboard.view import build_run_view
from evolve.runner.control import NOT_BEGUN, NOT_RUNNING, SILENT, Control, list_guidance_in_prompts
from evolve.runner.tasks.service import TaskService

_USUAL_ANSWER_SECONDS = 2
_HOLDS = {"pause": "The pause", "continue": "The request to continue", "stop": "The stop"}


def read_served_view(task_service: TaskService, name: str) -> dict[str, Any]:
    """Return a run's view as the server gives it. Unlike a report's, it has `steering`."""
    account, run = task_service.read(name)
    return {**build_run_view(account, run), "steering": _describe_steering(task_service.control_of(account, run))}


def _describe_steering(control: Control) -> dict[str, Any]:
    """Return the steering of a run or task, or of the plan that a stage belongs to."""
    fates = _describe_fates(control)
    return {
        "run": control.log.run,
        "is_plan": control.stage is not None,
        "buttons": _list_buttons(control),
        "refusal": control.explain_refusal("guide"),
        "notice": _describe_waiting_hold(control),
        "messages": [
            {"time": note.time, "kind": note.action, "text": note.text, "by": note.by, "fate": fates.get(note.id, "")}
            for note in control.notes
        ],
    }


def _describe_fates(control: Control) -> dict[str, str]:
    """Return a few words on each note that is not in effect, by its id."""
    fates = {note.id: "noted, not read yet" for note in control.unread}
    if control.account.state == "cancelled":
        fates = {note.id: "never read" for note in control.unread if note.action != "stop"}
    in_prompts = list_guidance_in_prompts(control.notes)
    dropped = (note for note in control.notes if note.action == "guide" and note not in in_prompts)
    return fates | {note.id: "no longer in the prompts" for note in dropped}


def _list_buttons(control: Control) -> list[str]:
    """Return the names of the buttons that make sense now."""
    account = control.account
    if account.state == "failed" and account.is_task:
        return ["retry"]
    if account.state == "stopping":
        return [] if any(note.action == "stop" for note in control.unread) else ["stop_now"]
    if control.explain_refusal("pause"):
        return []
    stop = "cancel" if account.state == "queued" else "stop"
    unread = [note.action for note in control.unread if note.action != "guide"]
    if control.awaits_review:
        if "continue" in unread:
            return [stop]
        return ["continue", stop] if control.stage else ["continue", "choose", stop]
    holds = [note.action for note in control.notes if note.action != "guide"]
    if unread or control.is_waiting:  # A task keeps its pause when it is resumed.
        return ["continue" if holds[-1:] == ["pause"] else "pause", stop]
    return ["continue" if account.state == "paused" else "pause", stop]


def _describe_waiting_hold(control: Control) -> str:
    """Return a sentence on a pause, continue or stop that the run has not acted on, if there is one."""
    holds = [note for note in control.unread if note.action != "guide"]
    if not holds or control.account.state in ("completed", "cancelled", "confirming"):
        return ""
    last = holds[-1]
    noted = (
        f"{'The approval' if control.awaits_review and last.action == 'continue' else _HOLDS[last.action]} is noted."
    )
    if control.is_listening:
        return f"{noted} {SILENT}" if time.time() - last.time > _USUAL_ANSWER_SECONDS else ""
    if control.is_waiting:
        return "" if last.action == "continue" else f"{noted} {NOT_BEGUN}"
    if control.awaits_review:
        return f"{noted} {NOT_RUNNING.format(run=control.log.run)}"
    return f"{noted} The run acts on it when it is resumed."
