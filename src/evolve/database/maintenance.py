"""Copies runs between storages, and prunes them."""

from collections.abc import Iterator

from evolve.database.checkpoint import DATABASE_CHECKPOINT, SEARCH_CHECKPOINT
from evolve.database.lease import hold_lease
from evolve.database.log import CONVERSATION, QUESTION_USAGE, SCORER_BLOBS, SOLUTION, STEERING
from evolve.database.overview import OVERVIEW
from evolve.database.programs import ProgramDatabase
from evolve.database.segments import list_segment_names
from evolve.database.storage import Storage
from evolve.database.summary import BASELINE, HOT_SPOT_STATE, PLAN_STATE, SUMMARY, WORKLOAD_TIME
from evolve.database.verdict_record import VERDICT_RECORD
from evolve.errors import DatabaseError
from evolve.events import RunEnded

_PAGE = 1000


def copy_run(source: Storage, target: Storage, run: str, *, lease: bool = False) -> bool:
    """Bring the target's copy of a run up to date, and return whether it was behind.

    A log only grows, and a blob is written before its record. So a copy of a live run, made in this order, is the run
    as it was at one moment. With `lease`, a target that is behind is refused if the run is live there.
    """
    progress = (PLAN_STATE, HOT_SPOT_STATE, WORKLOAD_TIME, SOLUTION, VERDICT_RECORD)
    changing = (OVERVIEW, CONVERSATION, QUESTION_USAGE, STEERING, *SCORER_BLOBS, *progress, SUMMARY)
    latest = {name: source.get(run, name) for name in (DATABASE_CHECKPOINT, SEARCH_CHECKPOINT, *changing)}
    database = ProgramDatabase(source, run)
    if lease and _count_missing_records(database, target):
        with hold_lease(target, run):
            return copy_run(source, target, run)
    missing, blobs = _count_missing_records(database, target), 0
    for name in _list_blob_names(database):
        if target.get(run, name) is None and (content := source.get(run, name)) is not None:
            target.put(run, name, content)
            blobs += 1
    for start in range(database.length - missing, database.length, _PAGE):
        for record in source.read(run, start, min(_PAGE, database.length - start)):
            target.append(run, record)
    for name, content in latest.items():
        if content is not None and (missing or target.get(run, name) is None):
            target.put(run, name, content)
            blobs += 1
    return missing + blobs > 0


def _count_missing_records(database: ProgramDatabase, target: Storage) -> int:
    """Return how many records the target lacks. Raises `DatabaseError` if those that it has are different."""
    source, run, missing = database.storage, database.run, database.length
    for start in range(0, database.length, _PAGE):
        theirs = target.read(run, start, min(_PAGE, database.length - start))
        if theirs and theirs != source.read(run, start, len(theirs)):
            raise DatabaseError(
                f"Both databases have a run {run}, and they differ. Delete one with `evolve db delete`."
            )
        missing -= len(theirs)
    return missing


def prune(database: ProgramDatabase) -> int:
    """Delete the prompts, replies, output and images of programs that led to no winner. Return the bytes freed."""
    winners = [event.result.best.id for _, event in database.log.read() if isinstance(event, RunEnded)]
    heads = [*winners, getattr(database.best(), "id", None)]
    kept = set(database.unread_replies())
    while heads:
        if (id := heads.pop()) and id not in kept and (program := database.get(id)):
            kept.add(id)
            heads += program.parents
    freed = 0
    for id, name in database.bulky_blobs():
        if id not in kept and (content := database.storage.get(database.run, name)) is not None:
            database.storage.delete(database.run, name)
            freed += len(content)
    return freed


def _list_blob_names(database: ProgramDatabase) -> Iterator[str]:
    """Yield the names of the blobs that are written once and never change."""
    yield from ("hashes", BASELINE)
    yield from {f"file/{target.path}" for target in database.started.targets} if database.started else ()
    yield from (name for _, name in database.bulky_blobs())
    yield from list_segment_names(database.length)
