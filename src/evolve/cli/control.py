"""`evolve guide`, `pause`, `continue` and `stop`."""

from typing import Annotated

import typer

from evolve.cli.history import Database, RunName, opened_history
from evolve.cli.terminal import say, user_name
from evolve.errors import EvolveError
from evolve.events import Action
from evolve.runner.control import SILENT, steer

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
    _steer("pause", name or run, database, "Run {} is paused. `evolve continue` lets it go on.")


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
    _steer("continue", name or run, database, "Run {} goes on.", " ".join(parents or ()))


def stop(name: RunName = None, run: RunFlag = None, database: Database = None) -> None:
    """End the search of a live run. The run still gives its verdict."""
    said = "Run {} is scoring what is in flight, and then gives its verdict. A second stop does not wait for that."
    _steer("stop", name or run, database, said)


def _steer(action: Action, name: str | None, database: str | None, said: str, words: str = "") -> None:
    with opened_history(database) as history:
        run = history.run(name) if name else history.live_run()
        if (note := steer(run, action, words, user_name())) == SILENT:
            raise EvolveError(note)
    say(note or said.format(run.log.run))
