"""A run keeps its best solution, and candidates can start from it."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from people import script
from scripted import edit, fenced

import evolve
from evolve.database import ProgramDatabase
from evolve.search.population import Population

BUILD = '@evolve(goal="Find a long list")\ndef build():\n    return []'
RETURNED = '{"fitness": len(items := build()), "solution": items}'
ADDS_ONE = "[*(best_solution() or []), 0]"


def building(value):
    return fenced(f"import random\nfrom evolve import best_solution\n\ndef build():\n    return {value}")


def kept(result):
    return json.loads(Path(result.solution.path).read_text())


def contexts(user, number):
    with closing((database := ProgramDatabase(user.folder / ".evolve" / "evolve.db")).storage):
        return [each.context for each in database.evaluations(f"{database.run}.{number}")]


def test_there_is_no_solution_outside_a_run():
    assert evolve.best_solution() is None


@pytest.mark.parametrize("score", [RETURNED, '{"fitness": len(build())}'])
def test_a_program_adds_to_the_solution_but_ranks_by_what_it_earns_alone(user, model, score):
    user.write(script(BUILD, score))
    model.script(building("[1, 2, 3]"), building(ADDS_ONE))
    result = user.run(2, concurrency=1)
    borrower = user.candidates()[1]
    assert (kept(result), result.solution.program) == ([1, 2, 3, 0], borrower.id)
    assert (borrower.metrics, borrower.solution_metrics, borrower.solution_gain) == ({"fitness": 1}, {"fitness": 4}, 1)
    assert result.best.metrics == {"fitness": 3} and "the same over" in result.verdict
    assert "solution" not in borrower.notes


def test_a_program_that_cannot_be_a_finalist_is_scored_once(user, model):
    user.write(script(BUILD.replace("[]", "[1, 2]"), RETURNED))
    model.script(building("(best_solution() or [])[:1]"))
    assert kept(user.run()) == [1, 2]
    assert contexts(user, 1) == ["search"]


def test_a_program_that_needs_the_solution_is_no_patch_and_the_summary_names_the_file(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building("best_solution() + [7]"))
    result = user.run()
    assert not result.improved and kept(result) == [7]
    assert "returning None" in user.candidates()[0].error
    shown = user.types("evolve", "show").stdout
    assert "Best solution: fitness 1" in shown and result.solution.path in shown


def test_a_resumed_run_goes_on_from_the_solution(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building("[1, 2]"), building(ADDS_ONE))
    Path(user.run().solution.path).unlink()
    assert kept(user.run(2, resume=True)) == [1, 2, 0]


def test_start_from_brings_the_solution_even_after_apply_unless_the_scoring_has_changed(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building(ADDS_ONE))
    first = user.run(apply=True)
    assert user.run(0, start_from=first.run).solution.program == first.solution.program
    user.write(user.read().replace("len(", "-len("))
    changed = user.run(0, start_from=first.run)
    assert changed.solution.metrics == {"fitness": -1} and first.solution.path in changed.warnings[0]


def test_a_program_that_has_run_only_with_the_solution_must_pass_the_checks_without_it(user, model, monkeypatch):
    monkeypatch.setattr(Population, "could_contend", lambda *_: False)  # As when its rivals fail only later.
    user.write(script(BUILD, RETURNED))
    model.script(building("[1] if best_solution() is not None else [1, 2, 3]"))
    result = user.run(checks=[f'{sys.executable} -c "import main; assert len(main.build()) < 3"'])
    assert not result.improved and kept(result) == [1] and contexts(user, 1) == ["search", "repeat"]


def test_the_second_scoring_stays_within_max_evaluations(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building(ADDS_ONE))
    result = user.run(5, max_evaluations=2)
    assert kept(result) == [0] and not result.improved and contexts(user, 1) == ["search"]


def test_nothing_is_kept_from_a_failed_check_or_the_holdout(user, model):
    extras = """
@check
def is_short():
    return len(build()) < 4

@holdout
def final():
    return {"fitness": 100 + len(build()), "solution": ["held out"]}
"""
    user.write(script(BUILD + "\n" + extras, '{"fitness": len(build())}'))
    model.script(building("[1, 2, 3]"), building(ADDS_ONE))
    assert kept(user.run(2, concurrency=1)) == [1, 2, 3]
    assert "is_short" in user.candidates()[1].error


@pytest.mark.parametrize(
    "score",
    [
        '{"fitness": len(build()), "solution": 5, "again": len(build())}',
        '{"fitness": len(build()), "solution": None}',
        '{"fitness": time.perf_counter() - (build(), time.perf_counter())[1], "solution": [1]}',
        '{"fitness": time.perf_counter() - (build(), time.perf_counter())[1]}',
    ],
)
def test_nothing_is_kept_of_one_number_of_none_or_of_a_timed_scorer(user, model, score):
    user.write(script("import time\n\n" + BUILD, score))
    result = user.run(0)
    assert result.solution is None
    assert result.baseline.metrics.get("solution") == (5 if "5" in score else None)


@pytest.mark.parametrize("draw", ["random.random()", "random.Random().random()"])
def test_a_scorer_that_only_reports_its_time_keeps_the_solution_of_a_noisy_program(user, model, draw):
    noisy = "import random, time\n\n" + BUILD.replace("[]", f"[{draw}]")
    user.write(script(noisy, '{"began": time.time(), "fitness": build()[0]}'))
    model.script(building("[1 + random.random()]"))
    result = user.run()
    assert kept(result) == [result.solution.metrics["fitness"]] and kept(result)[0] > 1


def test_a_solution_past_the_limit_is_refused_with_one_warning(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building("['x' * 5_000_000]"))
    result = user.run()
    assert result.improved and kept(result) == []
    assert sum("4 MiB" in warning for warning in result.warnings) == 1


PROGRAM = """\
import numpy as np

# EVOLVE-BLOCK-START
def pack():
    return np.ones((2, 2)), np.ones(2)
# EVOLVE-BLOCK-END
"""
EVALUATOR = """\
import subprocess, sys

def evaluate(path):
    code = f"import runpy; print(runpy.run_path({path!r})['pack']()[1].sum())"
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return {"combined_score": float(done.stdout)}

evaluate_stage1 = evaluate_stage2 = evaluate
"""
GROWS = """\
    from evolve import best_solution
    centres, radii = best_solution() or (np.ones((2, 2)), np.full(2, 2.0))
    assert centres.shape == (2, 2)
    return centres, radii * 3"""


def test_a_tasks_arrays_come_back_as_arrays_and_its_patch_runs_without_evolve(user, model):
    user.write(PROGRAM, "task/initial_program.py")
    user.write(EVALUATOR, "task/evaluator.py")
    user.write("evaluator:\n  cascade_evaluation: true\n  cascade_thresholds: [0.5]\n", "task/config.yaml")
    start = "    return np.ones((2, 2)), np.ones(2)"
    model.script(edit(start, GROWS, "initial_program.py"))
    result = evolve.run("task", iterations=1, quiet=True)
    assert result.best.metrics["combined_score"] == 12 and kept(result) == [[[1, 1], [1, 1]], [6, 6]]
    [patched] = result.best.files.values()
    without_evolve = f"import sys\nsys.modules['evolve'] = None\n{patched}\nprint(pack()[1].sum())"
    assert subprocess.check_output([sys.executable, "-c", without_evolve], text=True) == "12.0\n"


@pytest.mark.parametrize("command", ["python bench.py", "true && python bench.py"])
def test_a_commands_only_call_is_kept_and_a_child_inherits_the_import(user, model, command):
    user.write("def build():\n    return (1,)\n", "lib.py")
    user.write('from lib import build\nprint(f"fitness={len(build())}")\n', "bench.py")
    model.script(building("(best_solution() or (1, 1)) + (2,)"), building("(best_solution() or ()) + (3,)"))
    flags = "--targets", "lib.py::build", "--iterations", 2, "--concurrency", 1, "--json"
    result = json.loads(user.types("evolve", "run", "--command", command, *flags).stdout)
    assert json.loads(Path(result["solution"]["path"]).read_text()) == [1, 1, 2, 3]
    assert result["best"]["files"]["lib.py"].count("except ImportError") == 1


def test_a_plan_keeps_the_best_solution_over_its_stages(user, model):
    user.write(script(BUILD, RETURNED))
    model.script(building("[1, 2]"), building(ADDS_ONE))
    one = evolve.ResourceBudget(generations=1)
    result = evolve.Evolution().define_problem("main.py").explore_phase(budget=one).optimize_phase(budget=one).run()
    assert kept(result) == [1, 2, 0] and result.best.metrics == {"fitness": 2}


def test_a_candidate_that_shares_the_scorers_process_can_add_to_a_returned_solution(user, model):
    traced = "import tracemalloc\n\ntracemalloc.start()\n\n" + BUILD
    user.write(script(traced, RETURNED))
    model.script(building("[1, 2]"), building(ADDS_ONE))
    result = user.run(2, concurrency=1)
    assert "shared the scorer's process" in result.verdict
    assert kept(result) == [1, 2, 0] and result.best.metrics == {"fitness": 2}
