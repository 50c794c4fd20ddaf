"""Read the event that started a GitHub Actions job, and write the job's outputs."""

import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path

from evolve.errors import InvalidConfigError
from evolve.integrations.github.commands import EVENTS, Comment, parse_event
from evolve.integrations.github.queue import CommandOutcome


def read_job_comment(variables: Mapping[str, str], command: str, issue: int | None) -> Comment | None:
    """Return the comment that started this job, or `None` if the event should be ignored.

    If `command` is given, it is treated as a comment by the user who started the workflow.
    """
    try:
        event, payload = variables["GITHUB_EVENT_NAME"], json.loads(Path(variables["GITHUB_EVENT_PATH"]).read_bytes())
        if not command:
            if event not in EVENTS:
                raise InvalidConfigError(f"The event {event} has no comment. Give the inputs `command` and `issue`.")
            return parse_event(event, payload)
        if not (number := issue or (payload.get("pull_request") or payload.get("issue") or {}).get("number")):
            raise InvalidConfigError(f"The event {event} has no issue to answer in. Name one in the input `issue`.")
        return Comment(
            key=f"job-{int(variables['GITHUB_RUN_ID'])}-{hashlib.sha256(command.encode()).hexdigest()[:8]}",
            repo=variables["GITHUB_REPOSITORY"],
            number=number,
            author=variables["GITHUB_ACTOR"],
            body="/evolve " + command.strip().removeprefix("/evolve").lstrip(),
            written=time.time(),
            is_by_bot=variables["GITHUB_ACTOR"].endswith("[bot]"),
        )
    except (KeyError, OSError, ValueError) as error:
        raise InvalidConfigError(f"`evolve github` runs in a job of GitHub Actions, and found {error!r}.") from error


def write_outputs(variables: Mapping[str, str], outcome: CommandOutcome) -> None:
    """Write the job's outputs and its summary.

    No output holds text from a comment, so a comment cannot inject another output.
    """
    outputs = {"state": outcome.state, "pull_request_url": outcome.pull_request_url, "patch": outcome.patch}
    for name, text in {
        "GITHUB_OUTPUT": "".join(f"{key}={value or ''}\n" for key, value in outputs.items()),
        "GITHUB_STEP_SUMMARY": f"{outcome.message}\n",
    }.items():
        if file := variables.get(name):
            with open(file, "a", encoding="utf-8") as stream:
                stream.write(text)
