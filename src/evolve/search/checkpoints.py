"""Saves the state of a long search now and then, so that a resume reads only the end of its log."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evolve.database import ProgramDatabase, SamplingStrategy
from evolve.database.checkpoint import (
    SEARCH_CHECKPOINT,
    Checkpoint,
    hash_files,
    hash_own_code,
    load_checkpoint,
    store_checkpoint,
)
from evolve.events import Evaluated, Proposed
from evolve.program import UNPAID, Program
from evolve.proposers import Proposer
from evolve.search.budget import Budget
from evolve.search.candidates import Candidates
from evolve.serialization import to_lossless_json

FEWEST_RECORDS = 2000
"""The least that the log grows between two checkpoints. A shorter log is replayed in a moment, and gets none."""
GROWTH = 0.02
"""The share by which a long log grows between two. Their size follows the log's, so each step pays the same."""


class Checkpoints:
    """Restores the population, and all else that follows from the candidates so far, and saves it as the log grows."""

    def __init__(
        self,
        candidates: Candidates,
        strategy: SamplingStrategy,
        proposer: Proposer,
        database: ProgramDatabase,
        budget: Budget,
    ) -> None:
        self._candidates = candidates
        self._proposer = proposer = getattr(proposer, "__wrapped__", proposer)
        self._database = database
        self._budget = budget
        # Code is hashed as the run starts, since its files may be replaced while it goes on.
        options = {name: value for name, value in vars(strategy).items() if not hasattr(SamplingStrategy, name)}
        parts = [*_describe_class(type(strategy)), *_describe_class(type(proposer))]
        self._settings = repr([hash_own_code(), database.ranking, parts, options, strategy.max_population])
        self._saved: int | None = None
        """The log's length at the latest checkpoint. It is `None` before the search and after it."""

    def restore(self) -> None:
        """Take up the stored checkpoint if it fits this run, and replay the records that follow it."""
        database, start, unscored = self._database, 0, dict[str, Program]()
        if found := load_checkpoint(database.log, SEARCH_CHECKPOINT, self._settings):
            start, state = found
            self._candidates.load(state["candidates"], start)
            self._proposer.load_learned(state["proposer"])
            self._budget.since_gain = state["since_gain"]
            unscored = {id: program for id in state["unscored"] if (program := database.read_search_results(id)[0])}
        elif database.length >= 2 * FEWEST_RECORDS:
            database.notify("Reading the run's whole log, since it has no checkpoint that fits.")
        self._replay(start, unscored)
        self._saved = start

    def save_if_due(self) -> None:
        """Store the checkpoints if the log has grown enough."""
        if self._saved is not None and self._database.length >= self._saved + count_records_between(self._saved):
            self.save()

    def save_last(self) -> None:
        """Store the checkpoints once the search is over. The verdict then adds runs that a replay would leave out."""
        self.save()
        self._saved = None

    def save(self) -> None:
        """Store the checkpoints, unless the log is short.

        Every recorded event must have had its effect. So none is stored after an error, which may have prevented that.
        """
        database = self._database
        if self._saved is None or database.length < FEWEST_RECORDS or self._budget.error:
            return
        self._saved = database.length
        database.save_checkpoint()
        if (learned := self._dump_proposer()) is not None:
            state = {
                "candidates": self._candidates.dump(),
                "proposer": learned,
                "since_gain": self._budget.since_gain,
                "unscored": database.list_unscored(),
            }
            checkpoint = Checkpoint(database.length, state)
            database.store(store_checkpoint, database.log, SEARCH_CHECKPOINT, checkpoint, self._settings)

    def _dump_proposer(self) -> Any:
        """Return what the proposer has learned, or `None` if it must be told of every candidate again."""
        proposer = self._proposer
        owners = (vars(each) for each in (proposer, *type(proposer).__mro__))
        if "dump_learned" not in next(members for members in owners if {"learn", "dump_learned"} & members.keys()):
            return None
        try:
            to_lossless_json(learned := proposer.dump_learned())
        except Exception as error:  # It may be a user's own, and a shortcut is not worth a run.
            self._database.notify(
                f"{type(proposer).__name__}.dump_learned() gave no data that JSON can hold ({error!r}), "
                "so a resume will read the whole log.",
                warning=True,
            )
            return None
        return learned

    def _replay(self, start: int, unscored: dict[str, Program]) -> None:
        """Give each record from `start` on the effect that it had when it was written, in the same order."""
        candidates = self._candidates
        for _, event in self._database.log.read(start):
            if isinstance(event, Proposed):
                candidates.remember(program := event.program)
                if program.status == "pending":
                    unscored[program.id] = program
                else:
                    self._count(program, gained=candidates.admit(program, None))
            elif isinstance(event, Evaluated) and event.context == "repeat":
                candidates.restore_repeat(event.program, event.evaluation)
            elif isinstance(event, Evaluated) and event.context == "search" and event.program in unscored:
                program = unscored[event.program]
                if program.parents or event.evaluation.error is None:  # An original that failed is scored again.
                    self._count(program, gained=candidates.admit(unscored.pop(program.id), event.evaluation))

    def _count(self, program: Program, *, gained: bool) -> None:
        if gained:
            self._budget.since_gain = 0
        elif program.applied_by not in UNPAID:
            self._budget.since_gain += 1


def count_records_between(length: int) -> int:
    """Return how many records follow a checkpoint at this length of the log before the next is due."""
    return max(FEWEST_RECORDS, int(GROWTH * length))


def _describe_class(kind: type) -> Iterator[str]:
    """Yield the name of a class and of each of its bases, with a hash of the file that defines it."""
    for each in kind.__mro__:
        file = getattr(sys.modules.get(each.__module__), "__file__", None)
        yield f"{each.__qualname__} {hash_files([Path(file)] if file else [])}"
