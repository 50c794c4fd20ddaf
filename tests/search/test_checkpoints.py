"""A resume from a checkpoint is one from the whole log, only quicker."""

import asyncio
import copy
import math
import random
import re
from array import array
from collections import deque
from contextlib import closing, nullcontext
from dataclasses import fields, is_dataclass
from itertools import pairwise

import pytest
from redis_server import RedisServer
from scripted import answer

from evolve.database import ProgramDatabase, SamplingStrategy
from evolve.database.checkpoint import DATABASE_CHECKPOINT, SEARCH_CHECKPOINT
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.maintenance import copy_run
from evolve.database.memory import MemoryStorage
from evolve.database.programs import ProgramIndex
from evolve.errors import DatabaseError, RejectedError
from evolve.events import Notice
from evolve.executor import Evaluation, Executor
from evolve.program import TUNED, Program
from evolve.proposers import Proposal, Proposer
from evolve.search import checkpoints
from evolve.search.run import Run

BLOBS = (DATABASE_CHECKPOINT, SEARCH_CHECKPOINT)


class Small(SamplingStrategy):
    def __init__(self, max_population=8):
        self.max_population = max_population

    def sample(self, programs):
        return self.rng.choice(programs)

    def keep(self, programs):
        return programs[-self.max_population // 2 :]


class Listening(Proposer):
    """Proposes numbers, some of them twice, and keeps all that it is told."""

    told = []  # noqa: RUF012

    def __init__(self):
        self.told = Listening.told = []

    async def propose(self, request):
        if request.rng.random() < 0.1:
            raise RejectedError("No idea.")
        code = f"def answer():\n    return {request.rng.randrange(2, 90)}"
        return Proposal(code=code, applied_by=TUNED if request.rng.random() < 0.2 else "splice")

    def learn(self, program, parent, *, best):
        self.told.append([program.id, program.status, parent and parent.id, best])


class Saving(Listening):
    def dump_learned(self):
        return self.told

    def load_learned(self, state):
        self.told += state


class Further(Saving):
    """Its base class cannot know all that it learns."""

    def learn(self, program, parent, *, best):
        super().learn(program, parent, best=best)

    def load_learned(self, state):
        raise AssertionError


class Faulty(Further):
    def dump_learned(self):
        return {1, 2}


class Varied(Executor):
    """Ends jobs out of order, in every way that a job can end. `on_job` is called while others are in flight."""

    def __init__(self, noise=0, on_job=lambda rng: None):
        self.noise, self.on_job = noise, on_job

    async def run(self, job):
        rng = random.Random(job.seed)
        value = int(float(re.search(rb"return (\S+)", job.files["main.py"])[1])) if job.files else 1
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        self.on_job(rng)
        if job.files and rng.random() < 0.15:
            return Evaluation(
                **rng.choice([{"error": "ValueError: 3"}, {"timed_out": True}, {"pruned": True, "stages": (0.0,)}])
            )
        fitness, uses = value // 3 + rng.gauss(0, self.noise), bool(job.solution) and value % 4 == 0
        return Evaluation(
            metrics={"fitness": fitness, "size": value % 7 + value / 9, "cost_usd": 0.001, "odd": math.nan},
            example_scores={"a": value % 5, "b": value % 11},
            stages=(value % 6, fitness),
            solution=str(value) if job.wants_solution else "",
            used_solution=uses,
        )


def describe(value):
    """Plain data to compare, with the types and the order of everything in it."""
    if isinstance(value, Program):  # Only a member's rank is kept up to date.
        return [describe(getattr(value, each.name)) for each in fields(value) if each.name not in RANKED]
    if is_dataclass(value):
        return [type(value).__name__, *(describe(getattr(value, each.name)) for each in fields(value))]
    if isinstance(value, dict):
        return [type(value).__name__, *((key, describe(item)) for key, item in value.items())]
    if isinstance(value, list | tuple | deque | array):
        return [type(value).__name__, getattr(value, "maxlen", None), *map(describe, value)]
    if isinstance(value, set):
        return sorted(value)
    if hasattr(value, "__dict__") and not isinstance(value, float):
        return {name: describe(item) for name, item in vars(value).items() if name not in NOT_FROM_THE_LOG}
    return repr(value)


RANKED = ("rank", "example_wins")
NOT_FROM_THE_LOG = ("_strategy", "_standings", "_database", "_directions", "_began", "_latest")


def describe_run(run):
    database, candidates, proposer = run.database, run.candidates, run.proposer
    population, leaders, noise = candidates.population, run.leaders(), candidates.repeats.noise
    if isinstance(proposer, Listening):
        learned = proposer.told
    else:
        learned = [proposer._steps, sorted(proposer._model_bandit._arms.items()), proposer._lessons._recent]
    return {
        "population": describe(population),
        "ranks": [(each.id, each.rank, each.example_wins) for each in leaders],
        "original": describe(candidates.original),
        "known": describe(candidates._known),
        "noise": describe([noise.noisy, sorted(noise.widest.items()), *map(noise.list_runs, leaders)]),
        "next repeat": describe(candidates.repeats.choose_next(population.standings, candidates.original)),
        "cutoffs": describe([candidates._pruner._early, candidates._pruner.cutoffs(population.standings, 1)]),
        "learned": describe(learned),
        "budget": (run.budget.taken, run.budget.since_gain, run.budget.stop_reason, candidates.number),
        "tally": describe(database.tally),
        "overview": describe(run.overview_builder),
        "index": describe([database._positions, database.list_ids(), database.unread_replies()]),
        "notes": describe([database.learned.lessons, database.learned.after, database.guidance, database.obeyed]),
        "unfinished": describe([getattr(work, "args", None) for work in run._loop._unfinished]),
    }


@pytest.fixture
def stored(monkeypatch):
    """Holds the storage that runs use, or its location. A log of 40 records is a long one."""
    holder = [MemoryStorage()]

    def open_held():
        return open_storage(holder[0]) if isinstance(holder[0], str) else holder[0]

    for module in ("evolve.runner.builders.run", "evolve.runner.history"):
        monkeypatch.setattr(f"{module}.open_storage", lambda *_: open_held())
    monkeypatch.setenv("EVOLVE_DATABASE", "evolve.database.memory:MemoryStorage")
    monkeypatch.setattr(checkpoints, "FEWEST_RECORDS", 40)
    return holder


@pytest.fixture
def resume(user, stored, monkeypatch):
    """Resumes the run of a storage up to its first step. Gives its state, and the records from which it read on."""

    def resume(storage, **settings):
        states, starts, read = [], [], Log.read

        async def search(run):
            states.append(describe_run(run))
            raise DatabaseError("That is enough.")

        with monkeypatch.context() as patch, pytest.raises(DatabaseError, match="enough"):
            patch.setattr(Run, "search", search)
            patch.setattr(Log, "read", lambda log, start=0: (starts.append(start), read(log, start))[1])
            stored[0] = storage
            user.run(1000, resume=True, executor=Varied(), **settings)
        return states[0], starts

    return resume


def copy_of(storage, without=()):
    other = MemoryStorage()
    other._logs, other._blobs = copy.deepcopy((storage._logs, storage._blobs))
    for name in without:
        other.delete(other.runs()[0], name)
    return other


USUAL = {"proposer": f"{__name__}:Saving", "strategy": Small, "seed": 1}


@pytest.mark.parametrize("seed", range(8))
def test_a_resume_from_a_checkpoint_has_the_state_of_one_from_the_whole_log(user, model, stored, resume, seed):
    rng, storage, runs, killed = random.Random(seed), stored[0], [], []
    model.script(lambda number, _: answer(random.Random(f"{seed} {number}").randrange(2, 90)))
    settings = {
        "seed": seed,
        "strategy": Small,
        "workers": 3,
        "concurrency": 4,
        "proposer": USUAL["proposer"] if seed % 4 else "model",
        "objectives": {"fitness": "maximize", "size": "minimize"} if seed % 3 == 1 else {},
        "patience": 500,
    }

    def save_or_kill(rng):
        if runs and rng.random() < 0.2:
            runs[0]._checkpoints.save()
        if rng.random() < 0.4 and storage.get(storage.runs()[0], SEARCH_CHECKPOINT):
            killed.append(copy_of(storage))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "search", lambda run, search=Run.search: (runs.append(run), search(run))[1])
        user.run(50, executor=Varied(seed % 2 or seed == 4, save_or_kill), max_evaluations=120, **settings)
    for moment in (rng.choice(killed), storage):
        whole, starts = resume(copy_of(moment, without=BLOBS), **settings)
        assert starts == [0, 0]
        quick, starts = resume(copy_of(moment), **settings)
        assert min(starts) >= 40
        for part in whole:
            assert quick[part] == whole[part], part


@pytest.fixture
def finished(user, stored):
    """The storage of a run that has ended, with its checkpoints."""
    user.run(30, executor=Varied(), **USUAL)
    return stored[0]


def test_a_checkpoint_that_does_not_fit_is_passed_over(finished, resume, monkeypatch):
    [run], (expected, starts) = finished.runs(), resume(copy_of(finished), **USUAL)
    assert min(starts) > 0
    for damage in (lambda blob: blob[:-9], lambda blob: blob.replace(b'"ok"', b'"no"'), lambda blob: b"[]\n"):
        storage = copy_of(finished)
        for name in BLOBS:
            storage.put(run, name, damage(storage.get(run, name)))
        assert resume(storage, **USUAL) == (expected, [0, 0])

    other_log = copy_of(finished)
    del other_log._logs[run][50:]
    for _ in range(200):
        Log(other_log, run).append(Notice(text="It went on from a backup."))
    assert resume(other_log, **USUAL)[1] == [0, 0]

    state, starts = resume(copy_of(finished), **USUAL, strategy_config={"max_population": 100})
    assert starts[0] > 0 == starts[1] and len(state["ranks"]) > len(expected["ranks"])

    monkeypatch.setattr("evolve.database.checkpoint.hash_own_code", lambda: "another version")
    assert resume(copy_of(finished), **USUAL) == (expected, [0, 0])


def test_a_proposer_that_cannot_save_what_it_learns_is_told_of_every_candidate_again(user, stored):
    for kind in (Listening, Further, Faulty):
        settings = {**USUAL, "proposer": f"{__name__}:{kind.__name__}", "executor": Varied()}
        result, told = user.run(25, **settings), Listening.told
        user.run(0, resume=True, **settings)
        assert Listening.told is not told and Listening.told == told and len(told) == 25
        assert any("dump_learned" in each for each in result.warnings) == (kind is Faulty)


def test_a_live_run_stores_checkpoints_and_outlasts_a_storage_that_refuses_them(user, stored, monkeypatch):
    class Refusing(MemoryStorage):
        def put(self, run, name, content):
            if name in BLOBS:
                refused.append(len(self.read(run, 0, 1000)))
                raise DatabaseError("That is too large.")
            super().put(run, name, content)

    stored[0], refused = Refusing(), []
    monkeypatch.setattr("evolve.search.run.HEARTBEAT_SECONDS", 0)
    assert user.run(60, executor=Varied(), **USUAL).status == "completed"
    *live, _ = sorted(set(refused))
    assert len(live) >= 2 and all(later - earlier >= 40 for earlier, later in pairwise(live))


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_copy_in_another_storage_is_resumed_and_shown_from_its_checkpoint(finished, resume, tmp_path, kind):
    [run] = finished.runs()
    with RedisServer(tmp_path) if kind == "redis" else nullcontext() as server:
        location = server.url if server else str(tmp_path / "copy.db")
        with closing(open_storage(location)) as storage:
            copy_run(finished, storage, run)
            expected = describe(ProgramDatabase(copy_of(finished, without=BLOBS)).programs())
            assert describe(ProgramIndex(storage, run).refresh().programs()) == expected
        state, starts = resume(location, **USUAL)
    assert min(starts) > 0 and state == resume(copy_of(finished, without=BLOBS), **USUAL)[0]
