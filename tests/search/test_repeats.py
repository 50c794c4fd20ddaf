"""Repeats during the search, and the time that the verdict is given."""

import asyncio
import random

import pytest
from people import SCRIPT
from scripted import answer
from simulated import Noisy, simulate

from evolve.database.tally import Tally
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.search.repeats import Repeats


def count_repeats(scores, draw, **settings):
    """`scores` has each program's first score, the original's first. The original has shown a noise of about 1."""
    original, *others = (
        Program(id=id, parents=("old",) * (id != "old"), metrics={"fitness": n}) for id, n in scores.items()
    )
    repeats, made = Repeats(Ranking(), **settings), []
    repeats.add(original, {"fitness": scores["old"] + 1.4})
    while program := repeats.choose_next([*others, original], original):
        made.append(program.id)
        repeats.add(program, {"fitness": draw(program.metrics["fitness"])})
    return made


def test_only_programs_whose_noise_could_change_the_lead_are_repeated():
    rng = random.Random(0)

    def wobble(score):
        return score + rng.choice([-1, 1]) * rng.uniform(0.9, 1)

    assert not count_repeats({"old": 0, "a": 50, "b": 40}, wobble)
    assert count_repeats({"old": 0, "a": 50, "b": 49.9, "c": 40}, wobble) == [*"aaabbb"]
    assert count_repeats({"old": 0, "a": 50, "b": 40}, wobble, target_score=49.9) == [*"aaa"]


def test_a_program_that_repeats_a_long_number_exactly_is_left_alone():
    assert count_repeats({"old": 0, "a": 50.123456789012, "b": 50.023456789012}, lambda score: score) == [*"ab"]


def test_a_slow_repeat_holds_up_neither_the_next_request_nor_the_verdict(user, model):
    class Stuck(Noisy):
        async def run(self, job):
            is_repeat = job.audit and job.files and any(each.files == job.files for each in self.jobs)
            evaluation = await super().run(job)
            if is_repeat:
                await asyncio.Event().wait()
            return evaluation

    user.write(SCRIPT)
    model.script(lambda n, _: answer(101 + n))
    executor = Stuck("none", {1: 1, 2: 2, 3: 3}, seconds=30)
    result = user.run(3, executor=executor, workers=2)
    assert result.gain.size == 3 and len(model.prompts) == 3
    assert [b"101" in job.files.get("main.py", b"") for job in executor.jobs].count(True) == 2


def test_runs_side_by_side_get_different_seeds(monkeypatch):
    class Waiting(Noisy):
        async def run(self, job):
            await asyncio.sleep(0)
            return await super().run(job)

    monkeypatch.setattr("evolve.scorers.script.ScriptScorer.may_be_timed", False)
    executor = Waiting("normal", {1: 9})
    assert simulate(executor, 0, iterations=1, workers=4).improved
    seeds = [job.seed for job in executor.jobs if job.afresh]
    assert len(seeds) == len(set(seeds)) > 16


@pytest.mark.parametrize("limit, left", [(10_000, 10_000 - 1.25 * 6 * 30), (100, 50)])
def test_the_search_leaves_the_verdict_its_time(monkeypatch, limit, left):
    seen = []
    monkeypatch.setattr("evolve.search.budget.Budget.note_best", lambda budget, _: seen.append(budget.seconds_left()))
    simulate(Noisy("none", {1: 1}, seconds=30), 0, iterations=1, workers=1, max_time=limit)
    assert seen[-1] == pytest.approx(left, abs=20)


def test_a_candidate_that_overruns_the_limit_does_not_cost_the_gain(user, model, monkeypatch):
    class Overrunning(Noisy):
        async def run(self, job):
            if b"102" in job.files.get("main.py", b""):
                monkeypatch.setattr(Tally, "seconds", lambda tally: 2000)
            return await super().run(job)

    user.write(SCRIPT)
    model.script(lambda n, _: answer(101 + n))
    result = user.run(2, executor=Overrunning("none", {1: 1}, seconds=2), workers=1, max_time=1000)
    assert result.improved, result.verdict
