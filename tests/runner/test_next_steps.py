"""The commands that the page shows work when they are pasted into a shell, in any folder."""

import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from commands import Shell, types
from people import SCRIPT
from scripted import Refusal, answer
from simulated import Noisy

import evolve
from evolve.runner.history import History
from evolve.runner.next_steps import build_next_steps

ITERATIONS = "Resume with twice the budget"
FROM_THE_WINNER = "Start a new run from the winner"
GUESS = "# EVOLVE-BLOCK-START\ndef answer():\n    return 1\n# EVOLVE-BLOCK-END\n"
EVALUATOR = "import runpy\ndef evaluate(path):\n    return {'combined_score': runpy.run_path(path)['answer']()}\n"


def test_a_script_with_arguments_in_another_database_is_resumed_applied_and_gone_on_from(user, model):
    user.write(
        SCRIPT.replace("-distance(answer())", "distance(answer()) + int(__import__('sys').argv[1])"), "a b/it.py"
    )
    user.write("", "pyproject.toml")
    model.script(answer(3), answer(5), answer(7))
    os.chdir("a b")
    options = {"objectives": {"fitness": "minimize"}, "tune_constants": False, "goal": "It's near"}
    first = evolve.run("it.py", arguments=["2"], iterations=1, database="../other.db", quiet=True, **options)
    shell = Shell(user, str(user.folder / "other.db"))
    os.chdir(user.folder)
    user.run(0)  # The project's latest run is now in another database.

    resumed = shell.go_on(ITERATIONS, first.run)
    assert (resumed.run, resumed.counts.proposed, resumed.best.metrics) == (first.run, 2, {"fitness": 4})
    steps = shell.read()[1]
    shell.paste(steps.apply_program.command.replace(f"{first.run}.N", f"{first.run}.1"))
    assert "return 3" in user.read("a b/it.py")
    user.write(user.read("a b/it.py").replace("return 3", "return 1"), "a b/it.py")
    shell.paste(steps.apply_winner[0].command)
    assert "return 5" in user.read("a b/it.py")
    later = shell.go_on(FROM_THE_WINNER)
    assert later.run != first.run and (later.direction, later.best.metrics) == ("minimize", {"fitness": 2})


def test_a_run_that_its_script_started_is_resumed_by_that_script_after_the_project_has_moved(user):
    user.write(SCRIPT.replace("if __name__", "@main_entrypoint\ndef other():\n    return 0\n\n\nif __name__"))
    user.types("python", "main.py", "--evolve", "--iterations", "1", "--workers", "1")
    user.folder = Path(shutil.move(user.folder, user.folder.with_name("moved")))
    os.chdir(user.folder)
    assert Shell(user).go_on(ITERATIONS).counts.proposed == 2


@pytest.mark.parametrize(
    ("words", "file"),
    [
        (["--command", "python bench.py", "--targets", "lib.py::answer"], "lib.py"),
        (["task"], "task/initial_program.py"),
    ],
)
def test_a_command_or_a_task_folder_is_resumed_and_applied(user, model, words, file):
    user.write(GUESS, file)
    user.write("import lib\nprint(lib.answer())\n", "bench.py")
    user.write(EVALUATOR, "task/evaluator.py")
    model.script(answer(3), Refusal(401, "Wrong key"), answer(5))
    types("run", *words, "--iterations", "2", "--concurrency", "1", exits=1)
    shell = Shell(user)
    assert shell.go_on("Resume").best.id.endswith(".2")
    shell.paste(shell.read()[1].apply_winner[0].command)
    assert "return 5" in user.read(file)


def test_a_plan_is_resumed_with_its_file_and_variables_and_a_stage_s_program_is_applied(user, model):
    stage = '[[stages]]\nname = "{}"\nmax_generations = 1\n'
    user.write('[variables]\nname = "x"\n' + stage.format("${name}") + stage.format("b"), "p.toml")
    model.script(answer(3), Refusal(401, "Wrong key"), answer(7))
    types("run", "main.py", "--plan", "p.toml", "--var", "name=a", exits=1)
    shell = Shell(user)
    result = shell.go_on("Resume")
    assert result.best.metrics == {"fitness": 0} and [step.title for step in shell.read()[1].go_on] == [FROM_THE_WINNER]
    stage = result.stages[0].runs[0]
    shell.paste(shell.read(stage)[1].apply_program.command.replace(f"{stage}.N", f"{stage}.1"))
    assert user.read() == SCRIPT.replace("return 1", "return 3")


def test_a_command_holds_no_password_and_no_character_that_a_terminal_would_act_on(user):
    goal = "It's\x1b[201~\nnear \\n"
    user.run(3, executor=Noisy("none", {1: 1}), proposer="simulated:Numbered", goal=goal)
    with closing(History()) as history:
        steps = build_next_steps(replace(history.run(), location="redis://:hunter2@127.0.0.1/0"))
    command = steps.go_on[-1].command
    assert "hunter2" not in repr(steps) and command.isprintable()
    echoed = subprocess.check_output(["bash", "-c", f'evolve() {{ printf "%s\\0" "$@"; }}; {command}'], text=True)
    assert goal in echoed.split("\0")
