"""Turns events into log records, and log records into lines of JSON."""

import logging
import sys

from evolve.events import Alerted, Answered, Evaluated, Event, Notice, Proposed, RunEnded, RunStarted, Steered
from evolve.serialization import to_plain

LOGGER = logging.getLogger("evolve")


def json_handler() -> logging.Handler:
    """Return a logging handler that writes each record to standard error as a line of JSON."""
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields={"levelname": "level"}, timestamp=True)
    )
    return handler


def log_event(run: str, event: Event) -> None:
    """Log a run's event. Those about one candidate have the level `DEBUG`. No record holds code, a prompt or output."""
    is_bad = isinstance(event, Alerted) or (isinstance(event, Notice) and event.warning)
    is_news = isinstance(event, RunStarted | RunEnded | Steered | Notice)
    if is_bad:
        level = logging.WARNING
    elif is_news:
        level = logging.INFO
    else:
        level = logging.DEBUG
    if LOGGER.isEnabledFor(level):
        text, facts = _describe_event(event)
        LOGGER.log(level, "Run %s: %s", run, text, extra={"run": run, "event": type(event).__name__, **to_plain(facts)})


def _describe_event(event: Event) -> tuple[str, dict[str, object]]:
    """Return an event's message, and the fields to log with it."""
    match event:
        case RunStarted():
            return "started", {"script": event.scored_by, "proposer": event.proposer, "executor": event.executor}
        case RunEnded(result=result):
            facts = {name: getattr(result, name) for name in ("status", "stop_reason", "improved", "counts", "usage")}
            cause = result.error and result.error.partition("\n")[0]  # The rest may quote code and output.
            return f"{result.status} ({result.stop_reason})", {**facts, "error": cause}
        case Answered():
            return "a model answered", {"program": event.program, "model": event.model, "usage": event.usage}
        case Proposed(program=program):
            return "proposed", {"program": program.id, "parents": program.parents, "status": program.status}
        case Evaluated(evaluation=evaluation):
            facts = {"context": event.context, "status": evaluation.status, "metrics": evaluation.metrics}
            return "evaluated", {"program": event.program, "seconds": evaluation.seconds, **facts}
        case Steered():
            return f"was told to {event.action}", {"action": event.action, "by": event.by}
        case Alerted():
            return event.text, {"alert": event.kind}
        case Notice():
            return event.text, {}
    return type(event).__name__.lower(), {}
