"""`evolve guide`, `pause`, `continue` and `stop`."""

from typing import Annotated

import typer

from evolve.cli.history import Database, RunName, opened_history
from evolve.cli.terminal import say, user_name
from evolve.errors import EvolveError
from evolve.events import Action
from evolve.runner.control import SILENT, steer

RunFlag = Annotated[str | None, typer.Option("--run", metavar="RUN", help="The same as RUN.")]


def guide(
    words: Annotated[str, typer.Argument(metavar="TEXT", help="In quotes.")],
    name: RunName = None,
    run: RunFlag = None,
    database: Database = None,
) -> None:
    """Add guidance to a live run's prompts, from the next one on."""
    _steer("guide", name or run, database, "Run {} has the guidance, from its next prompt on.", words)


def pause(name: RunName = None, run: RunFlag = None, database: Database = None) -> None:
    """Hold a live run. What is in flight is finished."""
    _steer("pause", name or run, database, "Run {} is paused. `evolve continue` lets it go on.")


def continue_(
    name: RunName = None,
    run: RunFlag = None,
    database: Database = None,
    parents: Annotated[
        list[str] | None,
        typer.Option("--parent", metavar="N", help="At a review, a program to go on from. May be repeated."),
    ] = None,
) -> None:
    """Let a paused run go on, or approve a plan's review."""
    _steer("continue", name or run, database, "Run {} goes on.", " ".join(parents or ()))


def stop(name: RunName = None, run: RunFlag = None, database: Database = None) -> None:
    """End a live run's search, and have it give its verdict."""
    said = "Run {} is scoring what is in flight, and then gives its verdict. A second stop does not wait for that."
    _steer("stop", name or run, database, said)


def _steer(action: Action, name: str | None, database: str | None, said: str, words: str = "") -> None:
    with opened_history(database) as history:
        run = history.run(name) if name else history.live_run()
        if (note := steer(run, action, words, user_name())) == SILENT:
            raise EvolveError(note)
    say(note or said.format(run.log.run))
