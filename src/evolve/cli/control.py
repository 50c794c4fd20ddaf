"""`evolve guide`, `pause`, `continue` and `stop`."""

from typing import Annotated

import typer

from evolve.cli.history import Database, RunName, open_history
from evolve.cli.terminal import get_user_name, say
from evolve.errors import EvolveError
from evolve.events import Action
from evolve.runner.control import SILENT, Control

RunFlag = Annotated[
    str | None, typer.Option("--run", metavar="RUN", help="Name the run with a flag in place of the argument.")
]


def guide(
    words: Annotated[str, typer.Argument(metavar="TEXT", help="The guidance, in quotes.")],
    name: RunName = None,
    run: RunFlag = None,
    database: Database = None,
) -> None:
    """Add guidance to all later prompts of a live run."""
    _steer("guide", name or run, database, "Run {} has the guidance, from its next prompt on.", words)


def pause(name: RunName = None, run: RunFlag = None, database: Database = None) -> None:
    """Pause a live run. Work that has started is finished first."""
    _steer("pause", name or run, database, "Run {} is paused. To continue it, run `evolve continue`.")


def continue_(
    name: RunName = None,
    run: RunFlag = None,
    database: Database = None,
    parents: Annotated[
        list[str] | None,
        typer.Option(
            "--parent", metavar="N", help="At a review, continue from this program. You can repeat this flag."
        ),
    ] = None,
) -> None:
    """Continue a paused run, or approve a plan's review."""
    _steer("continue", name or run, database, "Run {} continues.", " ".join(parents or ()))


def stop(name: RunName = None, run: RunFlag = None, database: Database = None) -> None:
    """End the search of a live run. The run still gives its verdict. A task that waits is cancelled."""
    confirmation = (
        "Run {} is scoring what is in flight, and then gives its verdict. A second stop does not wait for that."
    )
    _steer("stop", name or run, database, confirmation)


def _steer(action: Action, name: str | None, database: str | None, confirmation: str, words: str = "") -> None:
    """Send an action to a run, and print the run's own note or else `confirmation` with the run's id in it."""
    with open_history(database) as history:
        control = Control.of(history, name)
        if (note := control.send(action, words, get_user_name())).startswith(SILENT):
            raise EvolveError(note)
    if control.stage:
        say(f"Run {control.stage} is a stage, so this goes to its plan, run {control.log.run}.")
    say(note or confirmation.format(control.log.run))
