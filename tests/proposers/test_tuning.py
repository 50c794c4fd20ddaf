"""Tuning the numbers of the best program with `tune_constants`."""

import pytest
from people import SCRIPT, script
from scripted import answer, fenced

HOLDOUT = "@holdout\ndef unseen():\n    return -abs(answer() - 3)\n"


def test_the_last_proposal_is_tuned_after_the_models_budget_is_spent(user, model):
    model.script(answer(4.5))
    result = user.run(None, max_cost=0.001, tune_constants=True, seed=1, target_score=-0.01)
    assert result.best.metrics["fitness"] > -0.01 and len(model.requests) == 1
    assert result.counts.ok <= 201 and user.candidates()[-1].applied_by == "tuning"


def test_tuning_counts_toward_evaluations_and_not_iterations(user, model):
    model.script(answer(4.5), answer(-3))
    result = user.run(2, max_evaluations=20, tune_constants=True, seed=1)
    assert (result.stop_reason, result.counts.ok) == ("evaluations", 17)
    assert user.run(None, resume=True, max_evaluations=50).best.metrics["fitness"] > result.best.metrics["fitness"]


def test_numbers_in_helpers_are_tuned_and_counts_stay_whole(user, model):
    user.write(SCRIPT.replace("value - 7", "value - 7.25"))
    model.script(fenced("RATE = 1.5\ndef answer():\n    return sum(RATE for _ in range(3))"))
    result = user.run(tune_constants=True, seed=1, target_score=-0.05)
    assert result.best.metrics["fitness"] > -0.05 and result.counts.failed == 0


def test_a_number_that_must_be_whole_is_tuned_whole(user, model):
    user.write(script("@evolve()\ndef answer():\n    return 1", "-abs(len('x' * answer()) - 70)"))
    model.script(answer(50))
    assert user.run(tune_constants=True, seed=1, target_score=-1).best.metrics["fitness"] >= -1


@pytest.mark.parametrize("body", ["len('seven')", "5 + 0 * len('')"])
def test_tuning_ends_where_there_is_little_or_nothing_to_tune(user, model, body):
    model.script(answer(body))
    assert user.run(tune_constants=True, seed=1).improved


def test_a_proposal_wins_where_its_tuned_versions_overfit(user, model):
    user.write(SCRIPT.replace("import evolve", "import holdout, evolve").replace("if __name", HOLDOUT + "if __name"))
    model.script(answer(4.5))
    assert user.run(tune_constants=True, seed=1, max_evaluations=40).best.holdout == {"fitness": -1.5}


def test_a_tie_is_not_tuned(user, model):
    model.script(answer("3 - 2"))
    assert user.run(tune_constants=True).counts.proposed == 1


@pytest.mark.parametrize(
    "code, score",
    [
        ("def answer():\n    return dict(rate=0.1)", "-abs(math.log10(answer()['rate']) + 5)"),
        ("W = [1.0, 0.0]\ndef answer():\n    return W", "-math.dist(answer(), (-0.5, -1))"),
        ("def answer(k=35.5):\n    return k", "-abs(answer() - 42)"),
    ],
    ids=["a-rate", "weights", "a-default"],
)
def test_numbers_of_each_kind_reach_their_best(user, model, code, score):
    user.write(script("import math\n@evolve()\ndef answer():\n    pass", f"{score} if answer() else -99"))
    model.script(fenced(code))
    assert user.run(tune_constants=True, seed=1, target_score=-0.2).best.metrics["fitness"] > -0.2
