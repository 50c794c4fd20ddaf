import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from commands import types
from people import SCRIPT, eventually
from scripted import answer, fenced

EVOLVE = ("python", "main.py", "--evolve")


def test_a_newcomer_goes_from_init_to_an_applied_gain(user):
    (user.folder / "main.py").unlink()
    user.types("evolve", "init")
    before = user.read()
    done = user.types(*EVOLVE, "--iterations", 60, "--seed", 1, "--workers", 1)
    assert "Improved" in done.stdout and "built-in proposer" in done.stderr and user.read() == before
    [_, listed] = user.types("evolve", "runs").stdout.splitlines()
    assert f"evolve apply {listed.split()[0]}" in done.stdout
    assert user.types("evolve", "diff").stdout in user.types("evolve", "show").stdout
    assert len(user.exported()) == 61
    user.types("evolve", "apply")
    assert "Kept" in user.types("evolve", "init").stdout and user.read() != before


def test_json_is_strict_and_on_a_line_of_its_own(user):
    user.write("print('no line end', end='')\n" + SCRIPT.replace("answer())}", 'answer()), "odd": float("nan")}'))
    done = user.types(*EVOLVE, "--json", "--iterations", 0, "--require-improvement", "--quiet", exits=3)
    assert json.loads(done.stdout.splitlines()[-1])["baseline"]["metrics"] == {"fitness": -6, "odd": None}
    assert done.stderr == ""


def test_a_module_keeps_its_arguments_and_its_computed_keywords(user):
    user.write("", "pkg/__init__.py")
    text = SCRIPT.replace("@main_entrypoint", "import sys\n@main_entrypoint(iterations=len(sys.argv) - 2)")
    user.write(text.replace("value - 7", "value - int(sys.argv[1])"), "pkg/bench.py")
    result = json.loads(user.types("python", "-m", "pkg.bench", 9, "--evolve", "--json").stdout)
    assert (result["baseline"]["metrics"], result["counts"]["proposed"]) == ({"fitness": -8}, 0)


def test_the_scripts_own_habits_do_not_reach_evolve(user, model):
    for name in ("secrets", "rich"):
        user.write("TOKEN = 1\n", f"{name}.py")
    quietly = "import contextlib, secrets, sys\nsys.setrecursionlimit(10**6)\nwith contextlib.redirect_stdout(None):"
    user.write(SCRIPT.replace('if __name__ == "__main__":', quietly))
    model.script(answer("1" + "+1" * 200_000), answer(7))
    assert "Improved" in user.types(*EVOLVE).stdout


def test_evolve_run_runs_nothing_outside_the_sandbox(user):
    user.write("import sys\nopen(sys.argv[2], 'w')\n" + SCRIPT.partition("if __name__")[0])
    user.types("evolve", "run", "main.py", "--iterations", 0, "--", "--out", "touched")
    assert not (user.folder / "touched").exists()


@pytest.mark.parametrize(
    "text, flags, said",
    [
        (SCRIPT, ["--iterations", "many"], '--iterations: "iterations" cannot be'),
        (SCRIPT, ["--iteration", "1"], "--iterations"),
        (SCRIPT, ["--api-key", "x"], "No such option"),
        (SCRIPT.replace("print(main())", "pass"), [], "never called"),
        (SCRIPT.replace("@main_entrypoint", ""), [], "@main_entrypoint"),
    ],
    ids=["value", "flag", "key", "never-called", "no-entry-point"],
)
def test_bad_input_exits_with_2_and_no_traceback(user, text, flags, said):
    user.write(text)
    stderr = user.types(*EVOLVE, *flags, exits=2).stderr
    assert said in stderr and "Traceback" not in stderr


def test_a_failing_original_shows_its_own_traceback_only(user):
    user.write(SCRIPT.replace("return 1", "return 1 / 0"))
    stderr = user.types(*EVOLVE, exits=1).stderr
    assert "return 1 / 0" in stderr and "evolve/" not in stderr


def test_help_comes_from_the_settings_and_runs_no_more_of_the_script(user):
    user.write(SCRIPT.replace("\n\n\n", "\n1 / 0\n", 1))
    assert "Allow one evaluation this many seconds" in user.types(*EVOLVE, "--help").stdout


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_with_the_verdict(user, model, sent):
    model.script(answer(7), lambda n, _: answer(100 + n))
    with user.start(*EVOLVE, "--json", "--quiet", "--iterations", 10**6, "--concurrency", 1) as process:
        eventually(lambda: len(model.requests) > 1 or process.poll() is not None)
        process.send_signal(sent)
        result = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, result["status"], result["improved"]) == (130, "interrupted", True)


def test_on_a_terminal_there_is_a_live_view_and_a_models_text_stays_text(user, model):
    model.script("[red]\x1b]0;title\x07\n" + fenced("def answer():\n    return 7  # \x1b[5m"))
    screen, device = pty.openpty()
    environment = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": ""}
    shown = b""
    with subprocess.Popen([sys.executable, *EVOLVE[1:]], stdout=device, stderr=device, env=environment) as process:
        os.close(device)
        with open(screen, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := terminal.read(65536):
                shown += chunk
    assert process.returncode == 0 and b"Progress" in shown and b"\x1b[32m+    return 7" in shown
    assert b"[red]" in shown and b"\x1b]0;" not in shown and b"\x1b[5m" not in shown


def test_one_program_is_shown_with_its_prompt_reply_and_output(user, model):
    model.script(fenced("def answer():\n    print('hel' + 'lo')\n    return 7"))
    shown = user.types("evolve", "show", user.run().best.id).stdout
    assert "Hit the mark" in shown and "Try this." in shown and "hello" in shown


def test_commands_find_the_latest_database_from_a_folder_below(user, monkeypatch):
    first, second = user.run(0), user.run(0, database="../other.db")
    (user.folder / "below").mkdir()
    monkeypatch.chdir("below")
    assert user.exported()[0]["id"] == second.baseline.id
    assert user.exported("--database", "../.evolve/evolve.db")[0]["id"] == first.baseline.id
    assert "no winner" in user.types("evolve", "apply", exits=1).stderr
    assert "no run" in user.types("evolve", "show", "zz", exits=2).stderr


def test_commands_say_why_there_is_nothing_to_show(user):
    assert "no .evolve folder" in user.types("evolve", "runs", exits=1).stderr
    user.run(0, database="memory")
    assert "`memory`" in user.types("evolve", "show", exits=1).stderr


def test_two_runs_share_one_file(user):
    both = [user.start(*EVOLVE, "--iterations", 30, "--json", "--quiet") for _ in range(2)]
    results = [json.loads(process.communicate(timeout=300)[0]) for process in both]
    assert [len(user.exported(result["run"])) for result in results] == [31, 31]


def test_doctor_checks_each_part(user, model):
    said = user.types("evolve", "doctor").stdout
    assert "scripted answered" in said and "Level: " in said and "0.86.2" in said
    user.write('{"timeout": -1}', "evolve.json")
    assert "evolve.json line 1" in user.types("evolve", "doctor", exits=2).stdout


def test_doctor_checks_the_options_of_a_remote_executor(user, monkeypatch):
    monkeypatch.setattr("evolve.proposers.llm.aider.environment.built_python", lambda: None)  # Or doctor starts Aider.
    user.write('{"executor": "ray", "ray_address": "head"}', "evolve.json")
    monkeypatch.delenv("EVOLVE_EXECUTOR", raising=False)
    assert "FAILED Executor Ray's `address` is 'head'" in types("doctor", exits=2).stdout
