import pytest
from hypothesis import given
from hypothesis import strategies as st
from people import script
from scripted import answer

from evolve.config import EvolveConfig
from evolve.errors import ExecutionError, InvalidConfigError
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.search.pareto import MOST_ON_THE_FRONT, ParetoFront

TARGET = "import random\n@evolve()\ndef answer():\n    return 5, 100"
SCRIPT = script(TARGET, "dict(zip(('accuracy', 'calls'), answer()))")
OBJECTIVES = {"accuracy": "maximize", "calls": "minimize"}
RANKING = Ranking(metric="accuracy", then=(Ranking(metric="calls", direction="minimize"),))


def front_of(points):
    programs = [Program(id=str(n), metrics=dict(zip(OBJECTIVES, p, strict=True))) for n, p in enumerate(points)]
    return [tuple(program.metrics.values()) for program in ParetoFront(RANKING, programs).programs()]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1))
def test_the_front_is_what_nothing_dominates_with_the_best_first(points):
    free = {(a, c) for a, c in points if not any(b >= a and d <= c and (b, d) != (a, c) for b, d in points)}
    assert front_of(points) == sorted(free, reverse=True)


def test_a_crowded_front_keeps_its_ends():
    front = front_of((n, n) for n in range(300))
    assert (len(front), front[0], front[-1]) == (MOST_ON_THE_FRONT, (299, 299), (0, 0))


def test_the_front_is_shown_and_exported_and_any_program_on_it_can_be_applied(user, model):
    user.write(SCRIPT)
    model.script(answer("5, 50"), answer("4, 10"), answer("3, 60"))
    result = user.run(3, objectives=OBJECTIVES)
    assert (result.best.metrics["calls"], result.gain.metric, result.gain.size) == (50, "calls", 50)
    assert 'then minimize the metric "calls"' in model.prompts[0]
    assert [program["front"] for program in user.exported()] == [False, True, True, False]
    shown = user.types("evolve", "show").stdout
    assert "calls went from 100 to 50" in shown and result.front[1].id in shown
    user.types("evolve", "apply", result.front[1].id)
    assert user.read() == result.front[1].files["main.py"] == SCRIPT.replace("5, 100", "4, 10")


@pytest.mark.parametrize("reply, improved", [("5, 100.0", False), ("5, 90", True), ("6, 500", True)])
def test_the_verdict_tests_the_objective_that_decides(user, model, reply, improved):
    user.write(script(TARGET, "{'accuracy': answer()[0], 'calls': answer()[1] + random.random()}"))
    model.script(answer(reply))
    assert user.run(objectives=OBJECTIVES, seed=1).improved == improved


def test_a_holdout_need_not_have_the_further_objectives(user, model):
    user.write(SCRIPT + "@holdout\ndef unseen():\n    return answer()[0]\n")
    model.script(answer("6, 200"))
    assert user.run(objectives=OBJECTIVES).best.holdout == {"accuracy": 6}


def test_an_unknown_objective_names_the_metrics(user, model):
    user.write(SCRIPT)
    with pytest.raises(ExecutionError, match=r'(?s)"cals".*"accuracy", "calls".*`objectives`'):
        user.run(objectives=["accuracy", "cals"])
    assert not model.requests


@pytest.mark.parametrize("written", ["accuracy, calls=Minimize", '{"accuracy": "maximize", "calls": "minimize"}'])
def test_objectives_are_read_as_people_write_them(user, written):
    assert EvolveConfig(objectives=written).objectives == OBJECTIVES
    with pytest.raises(InvalidConfigError, match="'maximize' or 'minimize'"):
        EvolveConfig(objectives={"calls": "low"})
