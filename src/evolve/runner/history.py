"""Finds and reads the runs that a project has stored."""

import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from evolve.config import EvolveConfig
from evolve.config_sources import read_saved_settings
from evolve.database import Program, ProgramDatabase, Storage
from evolve.database.lease import LEASE_SECONDS, hold_lease, is_dead
from evolve.database.location import open_storage
from evolve.database.log import QUESTION_USAGE, Log
from evolve.database.overview import OVERVIEW, OverviewBuilder
from evolve.database.programs import Exchange, ProgramIndex, is_stage_run, list_run_ids
from evolve.database.storage import restrict_to_owner
from evolve.database.summary import SUMMARY, Summary, abandon, list_stage_runs, load_sources, load_summary
from evolve.errors import DatabaseError, EvolveError, InvalidConfigError, NoRunError, UnknownNameError
from evolve.masking import HIDDEN, without_password
from evolve.plugins import is_file
from evolve.program import number_of
from evolve.runner.account import RunAccount, build_account, build_task_account
from evolve.runner.plan_overview import RunOverview, sum_overviews
from evolve.runner.state_folder import StateFolder
from evolve.runner.tasks.store import Task, TaskStore
from evolve.serialization import to_plain
from evolve.source.project import Sources

_CACHED_INDEXES = 8
_LATEST_RUNS = 50


@dataclass
class StoredRun:
    """A run as it is read from a database. Another process may still be carrying it out."""

    log: Log
    summary: Summary
    root: Path
    is_ours: bool
    """Whether it is this project's, and not another's that shares the database."""
    index_of: "Callable[[str], ProgramIndex]"
    task: Task | None = None
    location: str = ""
    """The database that it was read from, as `--database` takes it."""

    @cached_property
    def account(self) -> RunAccount:
        """The run's state and figures."""
        return build_account(self.log, self.summary, self.task)

    def read_index(self) -> ProgramIndex:
        """Return the index of the run's programs, brought up to date with its log."""
        return self.index_of(self.log.run).refresh()

    def overview(self) -> dict[str, Any]:
        """Return the run's `Overview`, as plain data. A plan's is the sum of its stages'."""
        own = _read_overview(self.log, self.summary)
        if not self.summary.started.plan:
            return own.overview
        logs = [Log(self.log.storage, id) for id in list_stage_runs(self.log)]
        return sum_overviews(own, [_read_overview(log, summary) for log in logs if (summary := load_summary(log))])

    def stages(self) -> list[tuple[str, "StoredRun"]]:
        """Read the runs of a plan's stages, each with its stage's name."""
        logs = [(name, Log(self.log.storage, id)) for id, name in list_stage_runs(self.log).items()]
        return [
            (name, replace(self, log=log, summary=summary, task=None))
            for name, log in logs
            if (summary := _read_summary(log))
        ]

    @cached_property
    def database(self) -> ProgramDatabase:
        """The run's database. The first use replays the log from its checkpoint on."""
        return ProgramDatabase(self.log.storage, self.log.run)

    @cached_property
    def sources(self) -> Sources:
        """The files with the targets, as they were when the run started."""
        return load_sources(self.log, self.summary.started)

    def program(self, name: str) -> Program:
        """Find a program by its id, or by the number after the dot. Raise `UnknownNameError` if there is none."""
        program = self.read_index().get(f"{self.log.run}.{name.rpartition('.')[2]}")
        if program is None:
            last = len(self.read_index()) - 1
            raise UnknownNameError(f"Run {self.log.run} has no program {name}. Its numbers go from 0 to {last}.")
        return program

    def winner(self) -> Program | None:
        """Return the program whose gain the verdict confirmed, if there is one."""
        result = self.summary.result
        return self.program(result.best.id) if result.improved else None

    def explain_no_winner(self) -> str:
        """Return a message that says why the run has no winner, and what to use instead."""
        result = self.summary.result
        message = f"Run {result.run} has no winner. {result.verdict or 'It has not reached its verdict.'}"
        if result.best.id != result.baseline.id:
            message += f"\nIts best so far is {result.best.id}: name that to use it unchecked."
        return message


class History:
    """The runs in the database that `location` names, or else in the one that the project's latest run used."""

    def __init__(self, location: str | None = None, folder: Path | None = None, *, create: bool = False) -> None:
        """Open the database. The project is looked for from `folder` upwards. With `create`, it need not exist."""
        folder = folder or Path.cwd()
        self._state = StateFolder.above(folder)
        if create and not location and not self._state:
            self._state = StateFolder.of(folder)
            self._state.create()
        if self._state:
            restrict_to_owner(self._state.path)
        latest = self._state.latest() if self._state else None
        self._latest = latest.run if latest else None
        if not location and self._state:
            location = latest.database if latest else self._state.default_database
        if not location:
            raise NoRunError(
                "There is no run here: no .evolve folder is at or above this one.\n"
                "Go to the project, or start a run with: python main.py --evolve"
            )
        if location == "memory":
            raise EvolveError(
                "The latest run used the `memory` database, which ended with it, so it cannot be shown or resumed.\n"
                "Its patch, if it made one, is under .evolve. For earlier runs, give `--database .evolve/evolve.db`."
            )
        if HIDDEN in location and latest:
            location = _restore_password(location, latest.script_folder)
        if is_file(location) and not Path(location).is_file() and not create:
            raise NoRunError(f"There is no database {location}.")
        folders = [
            *([latest.script_folder] if latest else []),
            *([self._state.root] if self._state else []),
            folder,
        ]
        self._is_local = bool(self._state and Path(location).resolve().is_relative_to(self._state.root))
        self.location = location
        self.storage: Storage = open_storage(location, folders)
        self._index_of = lru_cache(_CACHED_INDEXES)(lambda run: ProgramIndex(self.storage, run))
        self.tasks = TaskStore(self._state.tasks_folder) if self._state else None
        self._accounts: dict[str, tuple[int, RunAccount]] = {}
        """The accounts of ended runs, each with a hash of what it was made from."""

    def close(self) -> None:
        """Close the database."""
        self.storage.close()

    def runs(self) -> list[StoredRun]:
        """Read all the runs, oldest first, except the stages of plans."""
        return [run for name in list_run_ids(self.storage) if (run := self.read(name))]

    def accounts(self, *, skips_damaged: bool = True, latest: int | None = None) -> list[RunAccount]:
        """Return the accounts of all runs and tasks, oldest first, without the stages of plans.

        With `latest`, only that many of the runs are read: those that were created last.
        """
        ids, tasks = list_run_ids(self.storage), set(self.tasks.ids() if self.tasks else ())
        accounts = []
        for id in [*(ids[-latest:] if latest else ids), *tasks.difference(ids)]:
            with suppress(DatabaseError) if skips_damaged else nullcontext():
                if account := self._read_account(id, self._find_task(id) if id in tasks else None):
                    accounts.append(account)
        return sorted(accounts, key=lambda account: account.started)

    def account(self, name: str | None = None) -> RunAccount:
        """Return the account of the named run or task, or else of the project's latest run."""
        task = self._find_task(name) if name else None
        return (task and self._read_account(task.id, task)) or self.run(name).account

    def _read_account(self, id: str, task: Task | None) -> RunAccount | None:
        """Return an account. That of an ended run is decoded again only when what it is made from has changed."""
        version = hash((self.storage.get(id, SUMMARY), self.storage.get(id, QUESTION_USAGE), repr(task)))
        if (known := self._accounts.get(id)) and known[0] == version:
            return known[1]
        if not (summary := _read_summary(log := Log(self.storage, id))):
            return build_task_account(task) if task else None
        account = build_account(log, summary, task)
        if summary.result.stop_reason and not summary.result.awaits_review:
            self._accounts[id] = version, account
        return account

    def _find_task(self, id: str) -> Task | None:
        with suppress(DatabaseError):  # The run can be shown without it.
            return self.tasks.find(id) if self.tasks else None
        return None

    def run(self, name: str | None = None, *, or_older: bool = True) -> StoredRun:
        """Read the named run, or else the project's latest.

        If the database lacks the latest, `or_older` allows the newest run that it does hold.
        """
        if name and name.isalnum() and (run := self.read(name)):
            return run
        known = list_run_ids(self.storage)
        latest = [run for run in known if run == self._latest] or (known[-1:] if or_older or not self._latest else [])
        for id in [self.run_id(name)] if name else latest:
            if run := self.read(id):
                return run
        raise NoRunError("The database holds no run yet.")

    def has_tasks(self) -> bool:
        """Return whether any task is stored in the project."""
        return bool(self._state and any(self._state.tasks_folder.glob("*/task.json")))

    def delete(self, run: str) -> None:
        """Delete a run, with its task or its stages. Raise if it is live, or is a stage of a stored plan."""
        if is_stage_run(run) and (stage := self.read(run)) and self.read(plan := stage.summary.started.part_of):
            raise InvalidConfigError(f"Run {run} is a stage of run {plan}. Delete that, and its stages go with it.")
        with hold_lease(self.storage, run):
            for id in (*list_stage_runs(Log(self.storage, run)), run):
                self.storage.delete_run(id)
                self._accounts.pop(id, None)
        if self._state and run.isalnum():
            shutil.rmtree(self._state.tasks_folder / run, ignore_errors=True)
            self._state.checkpoints_file(run).unlink(missing_ok=True)

    def live_run(self) -> StoredRun:
        """Read the project's latest run or, if that has ended, its only live run."""
        latest = self.run()
        if latest.account.is_live:
            return latest
        recent = (run for id in list_run_ids(self.storage)[-_LATEST_RUNS:] if (run := self.read(id)) and run.is_ours)
        live = [run for run in recent if run.account.is_live]
        if len(live) > 1:
            raise InvalidConfigError(f"Several runs are live. Name one: {', '.join(run.log.run for run in live)}.")
        return live[0] if live else latest

    def run_id(self, name: str) -> str:
        """Return a run's full id, given its id, the start of its id, or the id of one of its programs."""
        matches = [run for run in self.storage.runs() if run.startswith(name.partition(".")[0])]
        if len(matches) != 1:
            problem = "Several runs start with" if matches else "There is no run"
            raise UnknownNameError(f'{problem} "{name}". `evolve runs` lists them.')
        return matches[0]

    def read(self, name: str) -> StoredRun | None:
        """Read the run with this exact id."""
        log, task = Log(self.storage, name), self._find_task(name)
        if (summary := _read_summary(log)) is None:
            return None
        root = self._find_root(name, Path(summary.started.root))
        is_ours = bool(self._state and root in (self._state.root, self._state.tasks_folder / name / root.name))
        return StoredRun(log, summary, root, is_ours, self._index_of, task, self.location)

    def _find_root(self, run: str, stored: Path) -> Path:
        """Return the folder of a run's project.

        The project may have been moved or copied since the run, and a shared database may hold another project's runs.
        """
        if self._state and stored.parent.name == run:
            return self._state.tasks_folder / run / stored.name
        is_ours = self._state and (run == self._latest or self._state.patch_file(run).exists() or not stored.is_dir())
        return self._state.root if self._state and (is_ours or self._is_local) else stored


def _read_summary(log: Log) -> Summary | None:
    """Read a summary. A run whose process is gone, or has been silent for longer than its lease, is interrupted."""
    summary = load_summary(log)
    if summary is None or summary.result.status != "running":
        return summary
    if time.time() - summary.updated <= LEASE_SECONDS and not is_dead(summary.owner):
        return summary
    if (latest := load_summary(log)) is None or latest.updated != summary.updated:  # It has just ended.
        return latest
    return replace(summary, result=abandon(summary.result, "The run was killed before its verdict."))


def _read_overview(log: Log, summary: Summary) -> RunOverview:
    """Read a run's own overview, or build it from the log if none is stored."""
    if (stored := log.get(OVERVIEW)) is None:
        overview_builder = OverviewBuilder.of(event for _, event in log.read())
        stored = to_plain(overview_builder.overview(number_of(summary.result.best.id)))
    return RunOverview(summary, stored)


def _restore_password(masked: str, folder: Path) -> str:
    """Return the database's full address from the settings, because its password is never stored."""
    location = EvolveConfig(read_saved_settings(folder)).database
    if without_password(location) != masked:
        raise InvalidConfigError(
            f"The latest run used {masked}, whose password Evolve does not keep.\n"
            "Give the whole address in `--database`, or as EVOLVE_DATABASE in .env."
        )
    return location


def extract_reply(exchange: Exchange) -> str:
    """Return what was said in a reply, without the files that are stored with a coding agent's."""
    if exchange.kind == "agent":
        from evolve.proposers.agent.proposer import AgentAnswer

        with suppress(ValueError, TypeError):  # A team's role may have this name too.
            return AgentAnswer.from_reply(exchange.reply).message
    return exchange.reply
