"""`evolve github`, which the GitHub Action runs."""

import logging
import os
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli.run import interruptible
from evolve.cli.terminal import EXIT_FAILED, TextHandler, reporting, say
from evolve.config_sources import Layer, read_saved
from evolve.errors import EvolveError, needing
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService


def github(
    command: Annotated[str, typer.Option(help="If the event has no comment, use this as the text after /evolve.")] = "",
    issue: Annotated[int | None, typer.Option(min=1, help="Answer in this issue in place of the event's own.")] = None,
    settings: Annotated[str, typer.Option(help="Use these settings, written like an evolve.json.")] = "",
) -> None:
    """Carry out the /evolve comment that started this GitHub Actions job."""
    with reporting(), interruptible():
        with needing("github", "`evolve github`"):
            from evolve.integrations.github.action import comment_of_job, write_outputs
            from evolve.integrations.github.client import Closing, RetryPolicy
            from evolve.integrations.github.responder import Responder
        comment = comment_of_job(os.environ, command, issue)
        logging.getLogger().addHandler(TextHandler())
        LOGGER.setLevel(logging.INFO)
        # Never the workspace, whose evolve.json may be a fork's. The runner clears this up, after later steps.
        folder = Path(tempfile.mkdtemp(prefix="evolve-", dir=os.environ.get("RUNNER_TEMP"))).resolve()
        with closing(TaskService(folder, _operators(folder, settings))) as task_service:
            responder = Responder(task_service, RetryPolicy(), listens=True)
            try:
                outcome = responder.handle(comment)
            except BaseException:
                with suppress(EvolveError, Closing):
                    responder.abandon()
                raise
    write_outputs(os.environ, replace(outcome, message=responder.account.mask(outcome.message)))
    # The message is not printed: a runner obeys lines of output that start with `::`, and it may quote a test's.
    say(f"{outcome.state}: {outcome.pull_request_url or outcome.comment_url or outcome.message}")
    raise SystemExit(EXIT_FAILED if outcome.state == "failed" else 0)


def _operators(folder: Path, settings: str) -> Layer:
    """The marks keep the search for a project, and for its settings, from going above the folder."""
    (folder / ".git").touch()
    (folder / ".evolve").mkdir()
    (folder / "evolve.json").write_text(settings, encoding="utf-8")
    return read_saved(folder).layers[0]
