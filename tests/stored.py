"""Many stored runs, made cheaply from one."""

import time
from dataclasses import replace

from evolve.database.log import Log
from evolve.database.programs import new_run_id
from evolve.database.summary import SUMMARY, load_summary, store_summary


def copy_run(storage, run, copies):
    """Store later copies of a run with all that a list reads: the first record and the summary. Return their ids."""
    ids = [new_run_id() for _ in range(copies)]
    [record], content = storage.read(run, 0, 1), storage.get(run, SUMMARY)
    for id in ids:
        storage.append(id, record)
        storage.put(id, SUMMARY, content.replace(run.encode(), id.encode()))
        summary = load_summary(log := Log(storage, id))
        store_summary(log, replace(summary, started=replace(summary.started, time=time.time())))
    return ids
