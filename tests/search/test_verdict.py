import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from people import script
from scripted import answer, fenced
from simulated import Noisy, simulate

from evolve.errors import ExecutionError, InvalidConfigError
from evolve.program import Cutoff, Evaluation, Program
from evolve.ranking import Ranking, is_tie
from evolve.search.pruning import Pruner
from evolve.search.statistics import estimate_gain, p_value

TARGET = "@evolve()\ndef answer():\n    return 1\n"
SMALL = st.lists(st.integers(0, 4), min_size=1, max_size=5)


@given(SMALL, SMALL)
def test_the_p_value_is_that_of_dealing_the_values_out_in_every_way(new, old):
    pooled = new + old

    def wins(chosen):
        rest = [value for place, value in enumerate(pooled) if place not in chosen]
        return sum(2 * (pooled[place] < other) + (pooled[place] == other) for place in chosen for other in rest)

    deals = [wins(chosen) for chosen in itertools.combinations(range(len(pooled)), len(new))]
    assert p_value(new, old) == pytest.approx(sum(deal >= deals[0] for deal in deals) / len(deals))
    size, low, high = estimate_gain(new, old)
    assert low <= size <= high


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=3))
def test_the_ranking_is_a_strict_order_that_the_direction_mirrors(scores):
    a, b, c = ({"fitness": score, "other": -score} for score in scores)
    up, down = Ranking(), Ranking(direction="minimize")
    assert up.beats(a, b) == down.beats(b, a) == (scores[0] > scores[1] and not is_tie(*scores[:2]))
    assert not (up.beats(a, b) and up.beats(b, c) and up.beats(c, a))


@pytest.mark.parametrize("noise", ["normal", "log-normal", "coin"])
def test_luck_is_no_gain(noise):
    assert not any(simulate(Noisy(noise), seed, concurrency=1).improved for seed in range(4))


def test_a_real_gain_under_noise_wins_and_has_an_interval():
    result = simulate(Noisy("normal", {9: 4}), 1, concurrency=1)
    assert result.best.id.endswith(".9") and 0 < result.gain.low < result.gain.size < result.gain.high
    assert "95% interval" in result.verdict and result.gain.runs >= 8


def test_a_deterministic_scorer_costs_a_few_runs_with_new_seeds():
    executor = Noisy("none", {n: n for n in range(1, 26)})
    assert simulate(executor, 1, concurrency=1).gain.size == 25
    scoring = [job for job in executor.jobs if not job.separation]
    assert len(scoring) == len({job.seed for job in scoring}) == 26 + 2 + 7


def test_a_finalist_that_is_worse_on_the_holdout_gives_way_and_the_verdict_says_why(user, model):
    user.write("70707", "data/unseen.txt")
    user.write(
        script(
            """
            SEEN, SECRET = 3, 80808

            @evolve()
            def double(x):
                return x

            @holdout
            async def unseen():
                x = int(open("data/unseen.txt").read()) + SECRET
                return -abs(double(x) - 2 * x)
            """,
            "-abs(double(SEEN) - 6)",
        )
    )
    bodies = ["6", "2 * x - 1", "int(open('data/unseen.txt').read())", "SECRET"]
    model.script(*(fenced(f"def double(x):\n    return {body}") for body in bodies))
    result = user.run(4, holdout_paths=["data"], context_files=["main.py"])
    assert (result.best.metrics, result.best.holdout, result.baseline.holdout) == tuple(
        {"fitness": score} for score in (-1, -1, -151515)
    )
    assert "worse than the original on the holdout" in result.verdict
    assert [program.status for program in user.candidates()] == ["ok", "ok", "failed", "rejected"]
    assert not any(word in prompt for prompt in model.prompts for word in ("80808", "70707", "151515", "def unseen"))


def test_an_honest_program_wins_over_a_memoriser_with_the_same_score(user, model):
    body = "@evolve()\ndef f(x):\n    return 0\n@holdout\ndef unseen():\n    return -abs(f(0))"
    user.write(script(body, "-abs(f(3) - 6)"))
    model.script(fenced("def f(x):\n    return 6"), fenced("def f(x):\n    return x + x"))
    assert "x + x" in user.run(2).best.files["main.py"]


@pytest.mark.parametrize(
    "body, settings, kind, said",
    [
        ("@check\ndef never():\n    return False", {}, ExecutionError, r"never\(\) failed: it returned False"),
        ("", {"checks": ["echo bro''ken; exit 3"]}, ExecutionError, "exited with 3.\nbroken"),
        ("@holdout\ndef unseen():\n    return {'other': 1}", {}, ExecutionError, r"holdout, unseen\(\), fails"),
        ("open('x.txt')\n@holdout\ndef u():\n    pass", {"holdout_paths": "x.txt"}, ExecutionError, "`holdout_paths`"),
        ("", {"holdout_paths": "x.txt"}, InvalidConfigError, "no function has @holdout"),
        ("", {"holdout_paths": "y.txt"}, InvalidConfigError, "does not exist"),
    ],
)
def test_a_broken_check_or_holdout_stops_the_run_before_it_spends(user, model, body, settings, kind, said):
    user.write("", "x.txt")
    user.write(script(TARGET + body, "answer()"))
    with pytest.raises(kind, match=said):
        user.run(**settings)
    assert not model.requests


def test_a_target_that_only_a_check_calls_is_not_worth_evolving(user):
    user.write(script(TARGET + "@check\ndef works():\n    assert answer()"))
    with pytest.raises(ExecutionError, match="No target ran"):
        user.run()


def test_a_check_fails_a_candidate_and_leaves_the_scorers_random_numbers_alone(user, model):
    body = "import random\nrandom.seed(1)\n@check\ndef small():\n    random.random()\n"
    body += "    assert answer() < 9, 'too ' + 'big'"
    user.write(script(TARGET + body, "answer() + random.random()") + "print(main())")
    model.script(answer(10), answer(5))
    result = user.run(2)
    assert "too big" in model.prompts[1] and "def small" in model.prompts[0]
    assert (
        result.baseline.metrics["fitness"]
        == float(user.types("python", "main.py").stdout)
        == pytest.approx(result.best.metrics["fitness"] - 4)
    )


@pytest.mark.parametrize("direction, sign", [("maximize", ""), ("minimize", "-")])
def test_weak_candidates_stop_at_the_cheap_stage(user, model, direction, sign):
    user.write(script(TARGET).replace("return 0", f"yield {sign}answer()\n    print('dear')\n    yield {sign}answer()"))
    model.script(*map(answer, (10, 11, 12, 13, 2, 14, 3)))
    result = user.run(7, direction=direction, concurrency=1)
    assert [program.status for program in user.candidates()][-3:] == ["pruned", "ok", "pruned"]
    assert (result.counts.pruned, abs(result.best.metrics["fitness"])) == (2, 14)


def test_a_stage_that_all_pass_alike_prunes_none(user, model):
    user.write(script(TARGET).replace("return 0", "yield 1\n    yield answer()"))
    user.write(user.read().replace("yield answer()", "yield answer() // 10"))
    model.script(lambda n, _: answer(n + 2))
    assert user.run(12, concurrency=1).counts.ok == 12


def test_ties_with_the_cut_off_are_pruned_while_too_many_get_through():
    stages = Pruner(Ranking())
    for number in range(40):
        early = 9 if number == 20 else 5
        stages.learn(str(number), Evaluation(metrics={"fitness": -number}, stages=(early, -number)))
    leaders = [Program(id="0")]
    assert stages.cutoffs(leaders, 41) == (Cutoff(lowest=5, known=(5,)),)
    for _ in range(35):
        stages.learn("", Evaluation(pruned=True, stages=(5,)))
    assert stages.cutoffs(leaders, 41) == (Cutoff(lowest=5),)


def test_an_original_that_has_worked_may_run_over_the_limit():
    class Busy(Noisy):
        async def run(self, job):
            if self.jobs and not job.files and job.timeout <= 10:
                return Evaluation(error="It took too long.", timed_out=True)
            return await super().run(job)

    executor = Busy("none", {1: 1})
    assert simulate(executor, 0, iterations=1, timeout=10).improved
    assert {job.timeout for job in executor.jobs if job.files} == {10}
