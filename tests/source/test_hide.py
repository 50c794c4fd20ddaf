"""`hide` keeps parts of the scoring code from a model, and a marked block comes with the code around it."""

import asyncio
from types import SimpleNamespace

import pytest
from commands import types
from people import script
from scripted import answer

from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError
from evolve.executor.hiding import HidingExecutor
from evolve.program import Evaluation, Job, OptimizeRequest
from evolve.proposers.agent.sandbox import AgentFolder
from evolve.runner.optimize import load_optimize
from evolve.runner.request import request_for
from evolve.source.holdout_filter import HoldoutFilter

GRADED = """
SCALE = 2
EXPECTED = [7_654_321]
EXPECTED.append(1_234_567)

@evolve
def answer():
    return SCALE

def miss(value):
    return abs(value - EXPECTED[0] + 99_999)

# The first is the lighthouse's height.
def grade(value):
    return -miss(value) * SCALE
"""
SECRETS = ("7_654_321", "1_234_567", "99_999", "lighthouse", "-miss")


def show(project):
    return "".join(excerpt.text for excerpt in project.scoring)


def test_what_only_a_hidden_name_uses_is_hidden_from_prompts_teams_and_agents(user, tmp_path):
    user.write(script(GRADED, "grade(answer())"))
    project = user.load(hide="grade")[1]
    files = HoldoutFilter(project)
    copy = AgentFolder(files, tmp_path / "copy").folder / "main.py"
    for text in (show(project), files.document("main.py").text(), str(list(files.lines("main.py"))), copy.read_text()):
        assert "SCALE = 2" in text
        assert not [secret for secret in SECRETS if secret in text]


def test_what_shown_code_uses_too_is_still_shown(user):
    user.write(script(GRADED, "grade(answer()) + len(EXPECTED)"))
    shown = show(user.load(hide="main.py::grade")[1])
    assert "7_654_321" in shown and "99_999" not in shown


def test_a_hidden_file_is_withheld_with_the_data_that_only_it_names(user):
    user.write(script("import grader\n\n@evolve\ndef answer():\n    return 1", "grader.grade(answer())"))
    user.write("def grade(value):\n    return value - int(open('height.txt').read())\n", "grader.py")
    user.write("7", "height.txt")
    project = user.load(hide="grader.py")[1]
    assert "height" not in show(project)
    assert HoldoutFilter(project).paths == ["main.py"]


@pytest.mark.parametrize(
    "entry, message", [("grde", "Did you mean `grade`"), ("man.py", "Did you mean `main.py`"), ("answer", "to change")]
)
def test_a_name_that_cannot_be_hidden_is_an_error(user, entry, message):
    user.write(script(GRADED, "grade(answer())"))
    with pytest.raises(InvalidConfigError, match=message):
        user.load(hide=entry)


def test_no_prompt_or_stored_traceback_quotes_a_hidden_line(user, model):
    user.write(script(GRADED, "grade(answer())"))
    model.script(answer("'tall'"), answer(3))
    user.run(2, hide="grade", context_files="main.py", concurrency=1)
    assert "TypeError" in model.prompts[1]
    for text in (*model.prompts, user.candidates()[0].error):
        assert not [secret for secret in SECRETS if secret in text]


def test_a_benchmark_is_shown_without_its_hidden_names(user, model):
    user.write("def answer():\n    return 1\n", "lib.py")
    user.write("import lib\nHEIGHT = 7_654_321\nprint('fitness:', -abs(lib.answer() - HEIGHT))\n", "bench.py")
    types("run", "--command", "python bench.py", "--targets", "lib.py::answer", "--hide", "HEIGHT", "--iterations", "1")
    assert "abs(lib.answer()" in model.prompts[0] and "7_654_321" not in model.prompts[0]


@pytest.mark.parametrize("gap", ["", "\n"])
@pytest.mark.parametrize(
    "code",
    [
        "def solve(start):\n    # EVOLVE-BLOCK-START\n    return step(start + 5)\n{}    # EVOLVE-BLOCK-END\n",
        "# EVOLVE-BLOCK-START\ndef solve(start):\n    return step(start + 5)\nN = 1\n{}# EVOLVE-BLOCK-END\n",
    ],
)
def test_a_marked_block_comes_with_its_function_and_the_helpers_that_it_calls(user, code, gap):
    user.write("def step(value):\n    return value + 11\n" + code.format(gap), "lib.py")
    user.write(script("import lib", "getattr(lib, 'solve')(1)"))
    shown = show(user.load(targets="lib.py")[1])
    assert "value + 11" in shown and "start + 5" not in shown
    assert ("def solve(start)" in shown) == code.startswith("def")


def test_a_candidate_that_prints_the_script_brings_nothing_held_out_into_a_prompt(user, model):
    shared = "import tracemalloc\ntracemalloc.start()\nK = 99_999\n\n@evolve\ndef answer():\n    return 1\n"
    user.write(script(f"{shared}\n@holdout\ndef exam():\n    return answer() - K", "answer()"))
    model.script(answer("print(open('main.py').read()) or 2"))
    user.run(2, concurrency=1)
    assert "opens the scorer's file" in model.prompts[1] and "99_999" not in model.prompts[1]


def test_output_quotes_no_line_of_the_holdout_but_its_own_failure_does(user):
    line = "return answer() - 7_654_321"
    user.write(script(f"@evolve\ndef answer():\n    return 1\n\n@holdout\ndef exam():\n    {line}", "answer()"))

    async def time_out(job):
        return Evaluation(output=line, timed_out=True)

    executor = HidingExecutor(SimpleNamespace(project=user.load()[1], settings=None, run=time_out))
    assert [asyncio.run(executor.run(Job(holdout=each))).output for each in (False, True)] == ["[hidden]", line]


def test_optimize_hides_names_and_files_and_chooses_no_hidden_function(user, tmp_path):
    user.write("def weigh(x):\n    return x + 99_999\n", "rules.py")
    user.write(
        "import rules\nK = 7_654_321\ndef total(x):\n    return rules.weigh(x) + K\ndef grade(x): ...\n", "lib.py"
    )
    user.write("EXPECTED = 1_234_567\n", "main.py")
    flags = Layer("the flags", user.folder, {"hide": ["rules.py", "K", "grade", "EXPECTED"]})
    request = request_for(OptimizeRequest(blueprint="refactor", targets=(".",)), flags, user.folder)
    project = load_optimize(request, tmp_path / "copy")[1]
    files = HoldoutFilter(project)
    text = show(project) + "".join(files.document(path).text() for path in files.paths)
    assert [each.id for each in project.targets] == ["lib.py::total"]
    assert "def total" in text and not [secret for secret in SECRETS if secret in text]
