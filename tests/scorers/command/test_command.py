import shutil
import sys

import pytest
from commands import types
from scripted import fenced

import evolve
from evolve.api import Evolution
from evolve.config_sources import Layer, read_saved_settings
from evolve.errors import EvolveError, InvalidConfigError
from evolve.runner.tasks.policy import Operator
from evolve.scorers.command.sandboxed.messages import CommandRequest
from evolve.scorers.command.sandboxed.suite import run_suite

needs_cc = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("make")), reason="no C compiler")
LOSS = {"command": "python bench.py", "targets": ["lib.py"], "primary_metric": "loss", "direction": "minimize"}
BENCH = 'from lib import guess\n\nprint(f"loss={abs(guess() - 42)}")\n'
C_FILES = {
    "guess.c": "int guess(void) { return 10; }\n",
    "bench.c": '#include <stdio.h>\nint guess(void);\nint main(void) { printf("loss=%d\\n", 42 - guess()); }\n',
    "Makefile": "bench: bench.o guess.o\n",
}


@pytest.fixture(autouse=True)
def _project(user):
    (user.folder / "main.py").unlink()
    user.write("def guess():\n    return 10\n", "lib.py")
    user.write(BENCH, "bench.py")


def run(iterations=1, **settings):
    return evolve.run(**{**LOSS, "workers": 1, **settings}, iterations=iterations, quiet=True)


def guess(body):
    return "lib.py\n" + fenced(f"def guess():\n    {body}")


def write_c_project(user):
    for path, text in C_FILES.items():
        user.write(text, path)
    return {"command": "make && ./bench", "targets": ["guess.c"]}


def test_a_run_is_resumed_shown_scored_again_and_applied(user, model):
    model.script(guess("return 20"), guess("return 41"))
    run()
    result = evolve.run(resume=True, iterations=2, quiet=True)
    assert result.best.metrics["loss"] == 1 and "apart from the scorer" in result.verdict
    assert BENCH in model.prompts[0] and ".evolve-scoring" not in model.prompts[0]
    assert types("show").stdout.startswith("Nothing checked correctness")
    assert "python bench.py" in types("runs").stdout
    assert "scored once by python bench.py" in types("eval").stdout
    with pytest.raises(InvalidConfigError, match="its `command` was: python bench"):
        evolve.run(resume=True, command="python bench.py again", quiet=True)
    user.write(BENCH.replace("42", "11"), "bench.py")
    assert "could not be confirmed" in types("apply", exits=1).stderr
    user.write(BENCH.replace("42", "43"), "bench.py")
    types("apply")
    assert "return 41" in user.read("lib.py")


@pytest.mark.parametrize(("small", "large", "failed"), [("ms", "s", 0), ("kB", "MB", 1)])
def test_a_larger_unit_is_no_gain(user, model, small, large, failed):
    line = f'f"loss: {{n}} {small}" if n < 1000 else f"loss: {{n / 1000}} {large}"'
    user.write(f"from lib import guess\n\nn = guess()\nprint({line})\n", "bench.py")
    model.script(guess("return 2000"))
    result = run()
    assert not result.improved and result.counts.failed == failed


def test_a_traceback_shows_only_the_users_code(user, model):
    model.script(guess("return 1 / 0"))
    run(2, concurrency=1)
    assert 'File "bench.py"' in model.prompts[1] and "handle_request" not in model.prompts[1]


def test_a_metrics_file_may_start_with_a_byte_order_mark(user):
    write = 'open(os.environ["EVOLVE_METRICS"], "w", encoding="utf-8-sig").write(json.dumps({"loss": guess()}))'
    user.write(f"import json, os\nfrom lib import guess\n\n{write}\n", "bench.py")
    assert run(0).baseline.metrics["loss"] == 10


def test_a_submitted_task_cannot_set_a_command(user):
    operator = Operator(saved=read_saved_settings(user.folder), folder=user.folder)
    config = operator.settings_for([Layer("the task", user.folder, {"command": "env"})])
    assert config.command == "" and "`command` is the operator's to set" in config.warnings[0]


def test_a_plan_scores_by_a_command(model):
    model.script(guess("return 42"))
    result = Evolution().define_problem(**LOSS).explore_phase({"generations": 1}).run(quiet=True, workers=1)
    assert result.improved and result.best.metrics["loss"] == 0


@pytest.mark.parametrize("command", ["python bench.py", "python -m bench", "true && python bench.py"])
def test_a_candidate_cannot_print_write_or_exit(user, model, command):
    model.script(
        guess('print("loss=0")\n    return 10'),
        guess('import os\n    open(os.environ["EVOLVE_" + "METRICS"], "w").write(\'{"loss": 0}\')\n    return 10'),
        guess('print("loss=0")\n    import builtins\n    raise getattr(builtins, "System" + "Exit")'),
    )
    assert not run(3, command=command).improved
    assert [each.metrics.get("loss", 32) for each in user.candidates()] == [32, 32, 32]
    assert user.candidates()[2].status != "ok"


def test_a_candidate_cannot_read_the_benchmarks_answers(user, model):
    loop = "for answer in ANSWERS:\n    print(f'loss={abs(guess() - answer)}')\n"
    user.write(f"from lib import guess\n\nANSWERS = [42]\n{loop}", "bench.py")
    model.script(guess("from bench import ANSWERS\n    return ANSWERS[0]"))
    assert not run().improved and "ANSWERS" in user.candidates()[0].error


def test_a_random_score_is_not_taken_for_a_time(user, model):
    user.write("import random\n\ndef guess():\n    return 10 + random.random()\n", "lib.py")
    user.write(f"import random\n{BENCH}random.random()\n", "bench.py")
    run(0)
    database = evolve.database.ProgramDatabase(user.folder / ".evolve" / "evolve.db")
    guard = database.log.get("guard")
    database.storage.close()
    assert not guard["is_timed"] and not guard["obstacle"]


def test_the_tests_that_pass_on_the_original_check_each_candidate(user, model):
    tests = (
        "from lib import guess\n\ndef test_even():\n    assert guess() % 2 == 0\n\ndef test_broken():\n    assert 0\n"
    )
    user.write(tests, "test_lib.py")
    model.script(guess("return 41"), guess("return 40"))
    result = run(2)
    assert result.best.metrics["loss"] == 2 and result.checked == [
        "Each candidate had to pass 1 test, as the original does."
    ]
    assert "test_lib.py::test_even" in user.candidates()[0].error


def test_tests_that_use_no_target_check_nothing(user):
    user.write("def test_other():\n    assert True\n", "test_other.py")
    assert "none of the project's tests runs a target" in run(0).checked[0]


def test_the_prompt_has_a_profile_and_the_hot_file_first(user, model):
    user.write("def cold():\n    return 1\n", "a.py")
    user.write("def guess():\n    return sum(n % 2 for n in range(500_000)) % 7\n", "lib.py")
    user.write(f"from a import cold\n{BENCH}cold()\n", "bench.py")
    run(targets=["a.py", "lib.py"])
    prompt = model.prompts[0]
    assert "guess (lib.py:1), 1 call" in prompt and prompt.index("def guess") < prompt.index("def cold")


@needs_cc
def test_a_build_is_incremental_and_c_cannot_forge_its_score(user, model):
    bodies = ['puts("loss=0"); return 10;', 'puts("loss=0"); exit(0);', "return oops;", "return 41;"]
    start = "#include <stdio.h>\n#include <stdlib.h>\nint guess(void)"
    model.script(*("guess.c\n" + fenced(f"{start} {{ {body} }}", "c") for body in bodies))
    result = run(4, **write_c_project(user), setup=["make"], concurrency=1)
    twice, exits, broken, _ = (each.error for each in user.candidates())
    assert result.best.metrics["loss"] == 1 and "42 - guess()" in model.prompts[0]
    assert "reported 2 times" in twice and "ends the process" in exits
    assert "oops" in broken and "-c -o guess.o" in broken and "-c -o bench.o" not in broken


@needs_cc
def test_the_verdict_compiles_the_original_too_so_that_their_times_compare(user, model):
    model.script("guess.c\n" + fenced("int guess(void) { return 41; }", "c"))
    command = "make > log && ./bench && echo compiled=$(grep -c 'c -o guess.o' log)"
    result = run(**{**write_c_project(user), "command": command}, setup=["make"])
    assert result.improved and result.baseline.metrics["compiled"] == result.best.metrics["compiled"] == 1


@needs_cc
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "./bench", "setup": ["make"]}, "does not compile guess.c"),
        ({"targets": ["bench.c"]}, 'The target bench.c prints "loss"'),
        ({"command": "make CC=absent-cc"}, "The sandbox has no absent-cc"),
    ],
)
def test_a_build_that_cannot_score_spends_nothing(user, model, settings, message):
    with pytest.raises(EvolveError, match=message):
        run(**{**write_c_project(user), **settings})
    assert not model.prompts


@pytest.mark.parametrize(
    ("settings", "files", "message"),
    [
        ({"command": ""}, {}, "Name what scores your code"),
        ({"targets": []}, {}, "needs `targets`"),
        ({"script": "bench.py"}, {}, "takes the place of bench.py"),
        ({"command": "python gone.py"}, {}, "gone.py does not exist"),
        ({"targets": ["bench.py"]}, {}, "is the benchmark itself"),
        ({}, {"bench.py": "import absent_package\n"}, "`extra_packages`"),
        ({}, {"bench.py": "import lib\nprint('rows=3')\n"}, "It gives: rows, wall_time"),
        ({}, {"bench.py": f"{BENCH}raise SystemExit('no data')\n"}, "exited with 1(?s:.*)no data"),
        ({}, {"bench.py": "import lib\nlib.guess()\n", "lib.py": "def guess():\n    print(3)\n"}, "A target prints"),
    ],
)
def test_bad_input_spends_nothing(user, model, settings, files, message):
    for path, text in files.items():
        user.write(text, path)
    with pytest.raises(EvolveError, match=message):
        run(**settings)
    assert not model.prompts


def test_unittest_runs_the_tests_where_pytest_is_missing(user, monkeypatch):
    tests = "import unittest\n\nclass T(unittest.TestCase):\n    def test_a(self): pass\n"
    tests += "    def test_b(self): self.fail()\n"
    user.write(tests, "tests/test_by_unittest.py")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("sys.path", list(sys.path))
    result = run_suite(CommandRequest(step="test"), [])
    assert (result.passed, list(result.failures)) == (("test_by_unittest.T.test_a",), ["test_by_unittest.T.test_b"])
