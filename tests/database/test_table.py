import math
import random
from contextlib import closing

import pytest
from simulated import Noisy

from evolve.database import Program, ProgramDatabase, segments
from evolve.database.failures import merge_causes, strip_details
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.maintenance import copy_run
from evolve.database.memory import MemoryStorage
from evolve.database.overview import OverviewBuilder
from evolve.database.programs import ProgramIndex
from evolve.database.table import ProgramQuery, find_programs
from evolve.events import Evaluated, Proposed
from evolve.executor import Evaluation
from evolve.program import number_of

ENDINGS = [
    lambda rng: Evaluation(metrics={"fitness": rng.randrange(9), "size": rng.choice([10**30, 1.5, -2, math.nan])}),
    lambda rng: Evaluation(metrics={"fitness": rng.random()}),
    lambda rng: Evaluation(error=f"Traceback:\n  in Größe\nKeyError: '{rng.choice('abc')}'"),
    lambda rng: Evaluation(error=f"{rng.choice('ABCDEFGHIJ')}{rng.choice('abcdefghij')}Error"),
    lambda rng: Evaluation(error="It ran out of time.", timed_out=True),
]


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "RECORDS", 16)


def grow(database, numbers, seed=0):
    """Steps end out of order, some programs are measured again, and the last few stay pending."""
    rng, pending, scored, run = random.Random(seed), [], [], database.run

    def evaluate(id, context, endings):
        evaluation = rng.choice(endings)(rng)
        database.record(Evaluated(time=database.length, program=id, context=context, seed=0, evaluation=evaluation))
        return evaluation.status == "ok"

    for number in numbers:
        idea = rng.choice(["Use a HEAP", "Sort first"])
        program = Program(id=f"{run}.{number}", parents=(f"{run}.0",) if number else (), idea=idea)
        database.record(Proposed(time=database.length, program=program))
        pending.append(program.id)
        if len(pending) > 3 or not number:
            id = pending.pop(rng.randrange(len(pending)))
            scored += [id] if evaluate(id, "search", ENDINGS if number else ENDINGS[:1]) else []
        if rng.random() < 0.3 and len(scored) > 1 and not evaluate(scored[-1], "repeat", ENDINGS[:3]):
            scored.pop()
    return database


def find(database, offset=0, limit=1000, **query):
    return find_programs([ProgramIndex(database.storage, database.run).refresh()], ProgramQuery(**query), offset, limit)


def numbers(programs):
    return [number_of(program.id) for program in programs]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("metric", ["fitness", "size", "unknown"])
def test_a_table_has_the_order_of_the_programs_means_with_those_that_lack_one_last(metric, descending):
    database = grow(ProgramDatabase(), range(90))
    scored = [each for each in database if math.isfinite(each.metrics.get(metric, math.nan))]
    expected = numbers(sorted(scored, key=lambda each: each.metrics[metric], reverse=descending))
    expected += [number for number in range(90) if number not in expected]
    pages = [find(database, offset, 40, metric=metric, descending=descending) for offset in (0, 40, 80)]
    assert [number for page in pages for number in numbers(page.programs)] == expected
    assert (pages[0].total, pages[0].metrics) == (90, ["fitness", "size"])


def test_a_table_is_filtered_by_status_and_by_text_in_the_idea_or_the_error():
    database = grow(ProgramDatabase(), range(90))
    for query, matches in [
        ({"statuses": {"pending", "timeout"}}, lambda each: each.status in ("pending", "timeout")),
        ({"text": "heap", "statuses": {"failed"}}, lambda each: "HEAP" in each.idea and each.status == "failed"),
        ({"text": "GRÖßE"}, lambda each: "Größe" in (each.error or "")),
    ]:
        assert numbers(find(database, **query).programs) == numbers(filter(matches, database)) != []


def test_each_failure_group_leads_to_as_many_programs_as_it_counts():
    builder = OverviewBuilder()
    database = grow(ProgramDatabase(overview_builder=builder), range(300))
    groups = builder.overview(0).failures
    listed = {(each.status, each.cause) for each in groups}
    assert {("failed", "KeyError: '…'"), ("failed", "Other causes")} <= listed
    for group in (each for each in groups if each.count > 1):
        page = find(database, limit=1, cause=group.cause, statuses={group.status}, listed_causes=listed)
        assert page.total == group.count, group


@pytest.mark.parametrize("query", [{"descending": True}, {"metric": "fitness"}, {"text": "keyerror"}])
def test_a_table_stays_as_it_was_while_the_run_grows_and_counts_what_is_new(query):
    database = grow(ProgramDatabase(), range(50))
    before = find(database, **query)
    for id in database.list_unscored():
        database.record(Evaluated(time=999, program=id, context="search", seed=0, evaluation=ENDINGS[2](random)))
    grow(database, range(50, 80))
    anchored, now = find(database, as_of=before.as_of, **query), find(database, **query)
    assert numbers(anchored.programs) == numbers(before.programs) and anchored.as_of == before.as_of
    assert (before.new, anchored.new) == (0, now.total - before.total) and anchored.new > 0


def test_stored_segments_spare_reading_the_log_and_are_not_trusted_if_they_do_not_fit(monkeypatch):
    database, other = grow(ProgramDatabase(), range(60)), grow(ProgramDatabase(), range(60), seed=1)
    expected, copy, starts, read = numbers(find(database, metric="fitness").programs), MemoryStorage(), [], Log.read_if
    copy_run(database.storage, copy, run := database.run)
    copied = ProgramDatabase(copy)
    monkeypatch.setattr(Log, "read_if", lambda log, start, *kinds: starts.append(start) or read(log, start, *kinds))
    assert numbers(find(copied, metric="fitness").programs) == expected and min(starts) > database.length - 16
    copy.delete(run, "segment/0")
    copy.put(run, "segment/16", other.storage.get(other.run, "segment/16"))
    copy.put(run, "segment/32", copy.get(run, "segment/32")[:-9])
    copy.put(run, "segment/48", b"[]")
    assert numbers(find(copied, metric="fitness").programs) == expected and {0, 16, 32, 48} < set(starts)


def test_a_resumed_run_stores_the_segments_that_it_lacks(user, monkeypatch):
    monkeypatch.setattr("evolve.search.checkpoints.FEWEST_RECORDS", 20)
    plugs = {"proposer": "simulated:Numbered", "executor": Noisy("none"), "database": "runs.db"}
    run = user.run(20, **plugs).run
    with closing(open_storage("runs.db")) as storage:
        storage.delete(run, "segment/16")
        user.run(30, resume=run, **plugs)
        assert all(storage.get(run, f"segment/{start}") for start in (0, 16, 32, 48))


@pytest.mark.parametrize(
    "one, other, merged",
    [
        ("KeyError: 'alpha'", "KeyError: 'beta'", "KeyError: '…'"),
        ("KeyError: '…'", "KeyError: 'beta'", "KeyError: '…'"),
        ("KeyError: 'alpha'", "KeyError: 3", "KeyError: …"),
        ("Index 7, of axis 0, is over 1,000.5.", "Index -9, of axis 0, is over 8.", "Index …, of axis 0, is over …."),
    ],
)
def test_a_merged_cause_keeps_only_the_details_that_both_have(one, other, merged):
    assert merge_causes(one, other) == merged and strip_details(merged) == strip_details(one) == strip_details(other)
