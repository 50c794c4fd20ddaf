"""`evolve github`, which the GitHub Action runs."""

import logging
import os
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli.run import raise_on_signals
from evolve.cli.terminal import EXIT_FAILED, TextHandler, exit_on_error, say
from evolve.config_sources import Layer, read_saved_settings
from evolve.errors import EvolveError, importing_extra
from evolve.runner.monitoring.logs import LOGGER
from evolve.runner.tasks.service import TaskService


def github(
    command: Annotated[str, typer.Option(help="If the event has no comment, use this as the text after /evolve.")] = "",
    issue: Annotated[int | None, typer.Option(min=1, help="Answer in this issue in place of the event's own.")] = None,
    settings: Annotated[str, typer.Option(help="Use these settings, written like an evolve.json.")] = "",
) -> None:
    """Carry out the /evolve comment that started this GitHub Actions job."""
    with exit_on_error(), raise_on_signals():
        with importing_extra("github", "`evolve github`"):
            from evolve.integrations.github.action import read_job_comment, write_outputs
            from evolve.integrations.github.client import RetryPolicy, ShuttingDown
            from evolve.integrations.github.responder import Responder
        comment = read_job_comment(os.environ, command, issue)
        logging.getLogger().addHandler(TextHandler())
        LOGGER.setLevel(logging.INFO)
        # Do not use the workspace, because its evolve.json may come from a fork.
        # The runner deletes this folder after the job's later steps, which may read the patch in it.
        folder = Path(tempfile.mkdtemp(prefix="evolve-", dir=os.environ.get("RUNNER_TEMP"))).resolve()
        with closing(TaskService(folder, _load_workflow_settings(folder, settings))) as task_service:
            responder = Responder(task_service, RetryPolicy(), listens=True)
            try:
                outcome = responder.handle(comment)
            except BaseException:
                with suppress(EvolveError, ShuttingDown):
                    responder.abandon()
                raise
    write_outputs(os.environ, replace(outcome, message=responder.client.mask(outcome.message)))
    # Print a link in place of the message. The message may quote a test, and a runner obeys lines that start with `::`.
    say(f"{outcome.state}: {outcome.pull_request_url or outcome.comment_url or outcome.message}")
    raise SystemExit(EXIT_FAILED if outcome.state == "failed" else 0)


def _load_workflow_settings(folder: Path, settings: str) -> Layer:
    """Write the workflow's settings into `folder`, and read them back as a layer.

    The `.git` and `.evolve` markers stop the search for a project and its settings from going above the folder.
    """
    (folder / ".git").touch()
    (folder / ".evolve").mkdir()
    (folder / "evolve.json").write_text(settings, encoding="utf-8")
    return read_saved_settings(folder).layers[0]
