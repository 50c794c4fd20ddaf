"""The verdict alone, on scores that the tests dictate."""

import asyncio
import itertools
import random
import time
from collections import Counter
from dataclasses import replace

import pytest

from evolve.database.charges import Charge, Charges
from evolve.program import Evaluation, Program
from evolve.ranking import Ranking
from evolve.search.finalists import MOST_RUNS_EACH
from evolve.search.fresh_runs import GRACE_SECONDS, Allowance
from evolve.search.noise import Noise
from evolve.search.spending import Cap
from evolve.search.verdict import MOST_RUNS, OUT_OF_BUDGET, Verifier

TWO = Ranking(then=(Ranking(metric="calls", direction="minimize"),))


def as_metrics(score):
    score = score() if callable(score) else score
    return score if isinstance(score, dict) else {"fitness": score}


def cycle(*scores):
    return itertools.cycle(scores).__next__


def normal(rng, mean, spread=1):
    return lambda: rng.gauss(mean, spread)


class Trial:
    """`search` has the search's scores, the original's first. A program is as long as its name.

    Another program has varied by `wobble` on the `noisy` objectives. `seconds` is what each program's run takes, on a
    clock that passes only in these figures.
    """

    workers = 2

    def __init__(self, search, fresh=(), held=None, *, noisy=(), wobble=3, cheats=(), runs=10**6, **settings):
        self.fresh, self.held, self.cheats, self.calls = search | dict(fresh), held, cheats, []
        self.seconds, self.may_be_timed = settings.pop("seconds", {}), settings.pop("is_timed", True)
        self.running = self.most_at_once = 0
        self.progress = []
        ranking, time_left = settings.pop("ranking", Ranking()), settings.pop("time_left", 10**6)
        original, *finalists = (
            Program(id=id, parents=("old",) * (id != "old"), targets={"f": id}, metrics=as_metrics(score))
            for id, score in search.items()
        )
        allowance = Allowance(
            can_pay=lambda: len(self.calls) < runs,
            can_spare=lambda count: len(self.calls) + count < runs,
            seconds_left=lambda: time_left - sum(self.seconds.get(id, 0) for id, _ in self.calls) / self.workers,
        )
        verifier = Verifier(
            self,
            ranking,
            has_holdout=bool(held),
            seed=0,
            allowance=allowance,
            on_progress=self.progress.append,
            **settings,
        )
        noise, other = Noise(ranking), replace(original, id="other", parents=("old",))
        noise.add(other, other.metrics | {name: other.metrics[name] + wobble for name in noisy})

        async def judge():
            await verifier.admit(original)
            return await verifier.judge(finalists, noise)

        verdict = asyncio.run(judge())
        self.winner, self.reason, self.gain = verdict.winner and verdict.winner.id, verdict.reason, verdict.gain
        self.runs = Counter(id for id, context in self.calls if context == "verdict")
        assert self.runs.total() <= MOST_RUNS and len(self.calls) <= runs
        assert not self.winner or self.calls.count((self.winner, "inspection")) == 1

    def seconds_of(self, program):
        return self.seconds.get(program.id, 0)

    async def score(self, program, context, *, alone=False):
        self.calls.append((program.id, context))
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        if context == "inspection" and program.id in self.cheats:
            return Evaluation(error="It cheats.")
        if context == "inspection":
            seconds = self.seconds_of(program)
            return Evaluation(metrics=as_metrics(self.fresh[program.id]), seconds=seconds) if seconds else Evaluation()
        score = (self.held if context == "holdout" else self.fresh)[program.id]
        return Evaluation(error="It broke.") if score is None else Evaluation(metrics=as_metrics(score))


def test_steady_scores_cost_only_the_leaders_test():
    trial = Trial({"old": 0, "a": 3, "bb": 3, "c": 2})
    assert (trial.winner, trial.runs) == ("a", {"old": 3, "a": 3})


def test_another_programs_noise_costs_a_steady_leader_nothing_unless_it_could_hide_the_gain():
    assert Trial({"old": 0, "a": 9}, noisy=["fitness"], wobble=1).runs == {"old": 3, "a": 3}
    assert Trial({"old": 0, "a": 9}, noisy=["fitness"], wobble=5).runs == {"old": 8, "a": 8}


SLOW = {"seconds": {"a": 30, "b": 30}, "is_timed": False}
FINE = 2.635983084917


@pytest.mark.parametrize(
    "search, fresh, runs",
    [
        ({"old": 2, "a": FINE}, {}, {"a": 1, "old": 4}),
        ({"old": 2, "a": FINE, "b": FINE - 1e-3}, {"a": cycle(FINE - 2e-4, FINE + 1e-4)}, {"a": 1, "old": 4}),
        ({"old": 2, "a": 2.75}, {}, {"a": 3, "old": 4}),
        ({"old": 2, "a": FINE}, {"old": cycle(1.9, 2.1)}, {"a": 4, "old": 20}),
        ({"old": 2, "a": FINE}, {"a": cycle(2.5, 2.7)}, {"a": 8, "old": 8}),
    ],
    ids=["steady", "a trace of noise", "a short number", "a noisy original", "noisy"],
)
def test_a_slow_finalist_is_run_no_more_than_its_evidence_needs(search, fresh, runs):
    trial = Trial(search, fresh, **SLOW)
    assert (trial.winner, trial.runs) == ("a", runs) and trial.most_at_once > 1


def test_a_slow_finalist_that_was_lucky_or_fails_its_last_check_gives_way():
    search = {"old": 2, "a": FINE, "b": FINE - 0.1}
    assert Trial(search, {"a": cycle(FINE, 1, 1)}, **SLOW).winner == "b"
    assert Trial(search, cheats=["a"], **SLOW).winner == "b"
    rng = random.Random(0)
    assert not any(Trial({"old": 2, "a": FINE}, {"a": normal(rng, 2, 0.4)}, **SLOW).winner for _ in range(100))


@pytest.mark.parametrize("is_timed", [True, False])
def test_only_timings_take_turns(is_timed):
    noisy = {"old": cycle(0, 0.1), "a": cycle(5, 5.1)}
    trial = Trial({"old": 0.05, "a": 5}, noisy, noisy, is_timed=is_timed)
    assert trial.winner and (trial.most_at_once == 1) == is_timed


def test_progress_counts_up_to_the_planned_runs_with_the_time_that_they_take():
    first, *_, last = Trial({"old": 2, "a": FINE}, **SLOW).progress
    assert (first.done, first.planned, last.done, last.planned) == (0, 6, 6, 6)
    assert first.ends - time.time() == pytest.approx(30, abs=10)


def test_a_finalist_that_the_time_does_not_cover_gives_way_to_a_quicker_one():
    settings = SLOW | {"time_left": 29 - GRACE_SECONDS}
    trial = Trial({"old": 2, "a": FINE, "quick": 2.5}, **settings)
    assert trial.winner == "quick" and not trial.runs["a"] and "`max_time`" in trial.reason
    assert Trial({"old": 2, "a": FINE}, **settings).reason.endswith(OUT_OF_BUDGET)


def test_steady_finalists_below_min_gain_are_not_run():
    trial = Trial({"old": 100, "a": 103, "b": 102}, min_gain=0.05)
    assert (trial.winner, trial.runs) == (None, {"old": 3, "a": 3}) and "min_gain" in trial.reason
    assert Trial({"old": 3.0, "a": 3.3}, min_gain=0.1).winner == "a"


@pytest.mark.parametrize("noisy", [(), ["fitness"]])
@pytest.mark.parametrize("luck", [(0.5,), (1.01, 0.92), (1.01, 1.01, 0.7)])
def test_a_lucky_leader_gives_way_to_a_steady_better_one(luck, noisy):
    trial = Trial({"old": 0, "a": 1.01, "steady": 1.0}, {"a": cycle(*luck)}, noisy=noisy)
    assert trial.winner == "steady" and "a, at 1.01 in the search" in trial.reason


@pytest.mark.parametrize("best", [1, 1.01])
def test_a_leader_that_slips_only_in_its_test_still_gives_way(best):
    slips = itertools.chain([best] * (MOST_RUNS_EACH + 1), itertools.cycle([0.7, best])).__next__
    assert Trial({"old": 0, "a": best, "steady": 1}, {"a": slips}, noisy=["fitness"]).winner == "steady"


def test_a_noisy_finalist_that_is_clearly_better_wins():
    assert Trial({"old": 0, "noisy": 2, "a": 1}, {"noisy": cycle(1.8, 2.2)}).winner == "noisy"


def test_ties_go_to_the_steadier_and_then_the_shorter():
    search = {"old": 0, "a": 5.2, "longest": 5.1, "long": 5}
    fresh = {"a": cycle(4, 6.1), "longest": cycle(4.9, 5.12), "long": cycle(4.9, 5.1)}
    assert Trial(search, fresh, noisy=["fitness"]).winner == "long"


def test_a_finalist_far_behind_is_not_run_under_noise():
    trial = Trial({"old": 0, "a": 50, "b": 49, "c": 5}, {"a": cycle(49, 50), "b": cycle(49, 48)}, noisy=["fitness"])
    assert trial.winner == "a" and trial.runs["c"] <= 2


def test_the_runs_that_chose_a_finalist_do_not_confirm_it():
    def lucky():
        return itertools.chain([9] * MOST_RUNS_EACH, itertools.repeat(0)).__next__

    assert not Trial({"old": 0, "a": 9, "b": 9}, {"a": lucky(), "b": lucky()}, noisy=["fitness"], wobble=9).winner


def test_equal_noisy_finalists_rarely_win_and_the_best_of_unequal_ones_mostly_does():
    rng, search = random.Random(0), {"old": 0, "a": 6, "b": 5.5, "c": 5}

    def winners(count, *means):
        fresh = {id: normal(rng, mean) for id, mean in zip(search, means, strict=True)}
        return Counter(Trial(search, fresh, noisy=["fitness"]).winner for _ in range(count))

    assert winners(100, 0, 0, 0, 0)[None] >= 99
    assert winners(40, 0, 3, 3, 5)["c"] >= 36


def test_a_noisy_finalist_that_is_level_with_a_steady_original_rarely_wins():
    fresh = {"a": normal(random.Random(0), 0)}
    assert sum(bool(Trial({"old": 0, "a": 2}, fresh).winner) for _ in range(300)) <= 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"seconds": {"a_random": 30}, "is_timed": False}, {"noisy": ["fitness"]}],
    ids=["quick", "slow", "beside a noisy candidate"],
)
def test_a_streak_of_luck_is_not_taken_for_a_steady_score(settings):
    search = {"old": 0.5, "a_random": 1}
    assert not Trial(search, {"a_random": cycle(*[1] * 9, *[0] * 13)}, **settings).winner
    assert Trial(search, **settings).winner == "a_random"


def test_a_noisy_further_objective_chooses_only_among_those_level_on_the_first():
    def scores(fitness, calls):
        return {"fitness": fitness, "calls": calls}

    search = {"old": scores(0, 9), "a": scores(2, 3), "b": scores(2, 4), "c": scores(1, 1)}
    trial = Trial(search, {"a": cycle(scores(2, 7), scores(2, 8))}, noisy=["calls"], ranking=TWO)
    assert trial.winner == "b" and not trial.runs["c"]


def test_the_next_best_wins_if_the_best_fails_a_run_or_its_last_check():
    trial = Trial({"old": 0, "a": 3, "b": 2, "c": 1}, {"a": None}, noisy=["fitness"], cheats=["b"])
    assert trial.winner == "c" and "It broke" in trial.reason and "It cheats" in trial.reason


def test_choosing_never_takes_the_budget_that_the_test_needs():
    search = {"old": 0, "a": 5.1, "b": 5}
    for runs, noisy in itertools.product(range(14, 45), [(), ["fitness"]]):
        trial = Trial(search, {"a": cycle(5.2, 5.0), "b": cycle(5.0, 5.2)}, noisy=noisy, runs=runs)
        assert trial.winner if runs >= 17 else trial.reason.endswith(OUT_OF_BUDGET), (runs, noisy)
    assert Trial(search, {"a": 1}, runs=19).winner == "b"


def test_the_reserve_has_room_for_choosing_once_noise_is_seen():
    charges = Charges()
    charges.largest_evaluation = Charge(1)
    cap = Cap(charges, cost=100)
    cap.verdict_share = 1
    assert cap.verdict_reserve().cost == 17
    cap.is_noisy = lambda: True
    assert cap.verdict_reserve().cost == 29
    cap.cost = 40
    assert cap.verdict_reserve().cost == 17 and cap.can_spare(39) and not cap.can_spare(40)


@pytest.mark.parametrize(
    "old, new, settings, said",
    [
        (0.5, 0.6, {}, "The gain"),
        (0.5, 0.5, {}, "no gain on unseen data"),
        (0.3, 0.1 + 0.2, {}, "no gain on unseen data"),
        (0.5, 0.4, {}, "is worse"),
        (0.9, 0.9, {}, "The gain"),
        (0.95, 0.9, {}, "is worse"),
        (0.8, 0.8, {"target_score": 0.8}, "The gain"),
        (0.8, 0.8, {"target_score": 1}, "no gain on unseen data"),
    ],
)
@pytest.mark.parametrize("direction, sign", [("maximize", 1), ("minimize", -1)])
def test_the_gain_must_show_on_a_holdout_that_leaves_room(old, new, settings, said, direction, sign):
    settings = {name: sign * value for name, value in settings.items()}
    held = {"old": sign * old, "a": sign * new}
    trial = Trial({"old": 0, "a": sign * 0.9}, held=held, ranking=Ranking(direction=direction), **settings)
    assert said in trial.reason and bool(trial.winner) == (said == "The gain")


@pytest.mark.parametrize("gain, least, most", [(0, 0, 10), (2, 96, 100)])
def test_a_noisy_holdout_tells_a_tie_from_a_gain(gain, least, most):
    rng = random.Random(0)
    held = {"old": normal(rng, 0), "a": normal(rng, gain)}
    assert least <= sum(bool(Trial({"old": 0, "a": 9}, held=held).winner) for _ in range(100)) <= most


@pytest.mark.parametrize(
    "old, new, wins",
    [
        (1, 1, True),
        (1, 0, False),
        ({"fitness": 1, "calls": 9}, {"fitness": 1, "calls": 9}, False),
        ({"fitness": 1, "calls": 9}, {"fitness": 1, "calls": 8}, True),
        ({"fitness": 1, "calls": 9}, {"fitness": 0, "calls": 1}, False),
    ],
)
def test_a_gain_in_a_further_objective_must_show_if_the_holdout_has_it(old, new, wins):
    search = {"old": {"fitness": 1, "calls": 9}, "a": {"fitness": 1, "calls": 2}}
    assert bool(Trial(search, held={"old": old, "a": new}, ranking=TWO, target_score=1).winner) == wins
