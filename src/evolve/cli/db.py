"""`evolve db`: back up, restore, prune and delete stored runs."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli.history import Database, RunName, open_history
from evolve.cli.terminal import say
from evolve.database.lease import hold_lease
from evolve.database.maintenance import copy_run
from evolve.database.maintenance import prune as prune_run
from evolve.database.sqlite import SQLiteStorage
from evolve.database.storage import Storage
from evolve.errors import DatabaseError, EvolveError, InvalidConfigError
from evolve.text import format_count

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Back up, restore, prune or delete stored runs.")


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="A new SQLite file.")], database: Database = None) -> None:
    """Copy every run, including live ones, into one file."""
    with open_history(database) as history:
        if file.exists():
            raise InvalidConfigError(f"{file} exists. Name a new file.")
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        try:
            with closing(SQLiteStorage(draft)) as copy:
                copied, problems = _copy_runs(history.storage, copy, lease=False)
                copy.seal()
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        say(f"Copied {format_count(copied, 'run')} to {file}.")
        _raise_copy_errors(problems)


@app.command()
def restore(file: Annotated[Path, typer.Argument(help="A backup.")], database: Database = None) -> None:
    """Add what a backup holds and the database lacks.

    Nothing is overwritten.
    """
    with open_history(database, create=True) as history:
        if not file.is_file():
            raise InvalidConfigError(f"There is no backup {file}.")
        with closing(SQLiteStorage(file, read_only=True)) as copy:
            restored, problems = _copy_runs(copy, history.storage, lease=True)
        say(
            f"Restored {format_count(restored, 'run')}."
            if restored or problems
            else "The database already holds all of that."
        )
        _raise_copy_errors(problems)


@app.command()
def prune(name: RunName = None, database: Database = None) -> None:
    """Remove a run's prompts, replies and output to save space.

    Those of the winner and its ancestors are kept, and so are all programs and scores.
    """
    with open_history(database) as history:
        if name and "." in name:
            raise InvalidConfigError(f'"{name}" is not a run. Only whole runs can be pruned.')
        run = history.run(name)
        with hold_lease(history.storage, run.log.run):
            freed = prune_run(run.database) + sum(prune_run(each.database) for _, each in run.stages())
        _compact(history.storage)
    say(f"Dropped {freed / 1e6:.2f} MB from run {run.log.run}. All its programs and scores are kept.")


@app.command()
def delete(name: Annotated[str, typer.Argument(metavar="RUN", help="A run's id.")], database: Database = None) -> None:
    """Delete a run permanently.

    If the run is a submitted task, the task is deleted too. Otherwise its patch file is kept.
    """
    with open_history(database) as history:
        if "." in name or not name:
            raise InvalidConfigError(f'"{name}" is not a run. Only whole runs can be deleted.')
        run = history.run_id(name)
        history.delete(run)
        _compact(history.storage)
    say(f"Deleted run {run}.")


def _copy_runs(source: Storage, target: Storage, *, lease: bool) -> tuple[int, dict[str, EvolveError]]:
    """Copy every run that can be copied. Return how many were, and the error of each run that was not."""
    copied, problems = 0, {}
    for run in source.runs():
        try:
            copied += copy_run(source, target, run, lease=lease)
        except EvolveError as error:
            problems[run] = error
    return copied, problems


def _raise_copy_errors(problems: dict[str, EvolveError]) -> None:
    """Raise one error that lists every run that was not copied, if there are any."""
    if problems:
        first = next(iter(problems.values()))
        raise type(first)("\n".join(f"Run {run} was not copied. {why}" for run, why in problems.items()))


def _compact(storage: Storage) -> None:
    """Shrink the database file. A failure is only reported, because shrinking needs free disk space."""
    try:
        storage.compact()
    except DatabaseError as error:
        say(f"The file could not be shrunk ({error.__cause__ or error}), but new runs will reuse the space.")
