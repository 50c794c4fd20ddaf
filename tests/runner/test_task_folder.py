"""Tasks that were written for other tools run as they are."""

import json
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from pathlib import Path

import pytest
from commands import types
from scripted import edit, fenced, serving

import evolve
from evolve.config_sources import Layer
from evolve.errors import EvolveError, InvalidConfigError
from evolve.executor.environment import WHEELS_ONLY, build_install_command
from evolve.runner.request import request_for_path
from evolve.runner.task_folder import load_task_folder
from evolve.scorers.task_folder.sandboxed.answers import read_printed, read_results_folder
from evolve.source.holdout_filter import HoldoutFilter

PROGRAM = """\
# EVOLVE-BLOCK-START
def guess():
    return 10


# EVOLVE-BLOCK-END


def run():
    return guess()  # This part is fixed.
"""
EVALUATOR = """\
import runpy

from openevolve.evaluation_result import EvaluationResult

ANSWER = 6 * 7


def evaluate(path):
    miss = abs(runpy.run_path(path)["run"]() - ANSWER)  # The secret line.
    return EvaluationResult({"combined_score": 1 / (1 + miss)}, {"hint": f"missed by {miss}"})
"""
APART = "a process apart from the scorer"


def write_task(user, files):
    for path, text in files.items():
        user.write(textwrap.dedent(text).lstrip("\n"), f"task/{path}")


@pytest.fixture
def task(user):
    write_task(user, {"initial_program.py": PROGRAM, "evaluator.py": EVALUATOR})
    return user.folder / "task"


def returning(value, path="initial_program.py"):
    return edit("    return 10", f"    return {value}", path)


def run(iterations=1, **settings):
    return evolve.run("task", iterations=iterations, quiet=True, concurrency=1, **settings)


def load(user, cwd=None, **settings):
    request = request_for_path(user.folder / "task", Layer("flags", user.folder, settings), cwd or user.folder)
    return load_task_folder(request, Path(tempfile.mkdtemp(dir=user.folder.parent)))


def test_a_task_is_improved_apart_from_its_evaluator_and_applied(user, task, model):
    user.write("prompt:\n  system_message: Find the lighthouse.\n", "task/config.yaml")
    model.script(returning(42))
    result = run()
    assert result.best.metrics["combined_score"] == 1 and APART in result.verdict
    assert all(text in model.prompts[0] for text in ("lighthouse", "missed by 32", "This part is fixed"))
    types("apply")
    assert user.read("task/initial_program.py") == PROGRAM.replace("10", "42")


def test_the_evaluator_is_hidden_from_prompts_and_from_candidates(task, model):
    model.script(returning("None"), edit("    return 10", "    from evaluator import ANSWER\n    return ANSWER", ""))
    result = run(3)
    prompts = "".join(model.prompts)
    assert not result.improved and "TypeError: unsupported operand" in prompts and "hidden from a candidate" in prompts
    assert "secret line" not in prompts and "6 * 7" not in prompts


def test_a_traceback_that_the_evaluator_returns_shows_only_the_program(user, task, model):
    evaluator = """
        import runpy, traceback

        def evaluate(path):
            try:
                return {"combined_score": runpy.run_path(path)["run"]() % 50}  # The secret line.
            except Exception:
                return {"combined_score": 0.0, "error": "It broke.", "details": {"trace": traceback.format_exc()}}
    """
    write_task(user, {"evaluator.py": evaluator})
    model.script(returning("1 / 0"), returning(20))
    assert run(2).counts.failed == 1
    assert "ZeroDivisionError" in model.prompts[1] and "secret line" not in model.prompts[1]
    assert "in guess\n    return 1 / 0" in model.prompts[1]


@pytest.mark.parametrize(
    "program",
    [
        PROGRAM + "\n\nif __name__ == '__main__':\n    from evaluator import evaluate\n    evaluate(__file__)\n",
        PROGRAM.replace("def guess():\n", "def guess():\n    from evaluator import LIMIT\n    assert LIMIT\n"),
    ],
)
def test_an_evaluator_that_the_program_imports_stays_hidden(user, task, model, program):
    write_task(
        user, {"initial_program.py": program, "evaluator.py": f"import key\nLIMIT = 99\n{EVALUATOR}", "key.py": ""}
    )
    assert HoldoutFilter(load(user)[1]).paths == ["task/initial_program.py"]
    model.script(returning(42))
    assert run().improved and "secret line" not in model.prompts[0]


def test_teams_and_agents_read_only_the_program_and_its_imports(user, task):
    files = {"initial_program.py": "import rules\n" + PROGRAM, "rules.py": "", "answers.json": "42", "notes.md": "Hi"}
    write_task(user, files)
    _, project = load(user, context_files=["task/notes.md"])
    assert HoldoutFilter(project).paths == ["task/initial_program.py", "task/notes.md", "task/rules.py"]


def test_a_long_fixed_part_is_shown_whole(user, task, model):
    user.write(PROGRAM + "".join(f"\nVALUE_{n} = {n}" for n in range(2000)) + "\n", "task/initial_program.py")
    model.script(returning(42))
    run()
    assert all(f"VALUE_{n} = {n}\n" in model.prompts[0] for n in range(2000))


def test_only_the_candidate_loads_what_only_its_block_imports(user, task, model):
    evaluator = """
        import runpy, sys

        def evaluate(path):
            return {"combined_score": runpy.run_path(path)["run"](), "has_loaded": "rules" in sys.modules}
    """
    program = PROGRAM.replace("def guess", "import rules\ndef guess")
    write_task(user, {"initial_program.py": program, "rules.py": "", "evaluator.py": evaluator})
    model.script(returning(42))
    assert run().best.metrics == {"combined_score": 42, "has_loaded": False}


def test_an_evaluator_may_run_the_program_in_a_subprocess(user, task, model):
    evaluator = """
        import subprocess, sys

        def evaluate(path):
            code = f"import runpy; print(runpy.run_path({path!r})['run']())"
            return {"combined_score": float(subprocess.check_output([sys.executable, "-c", code]))}
    """
    write_task(user, {"evaluator.py": evaluator})
    model.script(returning(42))
    result = run()
    assert result.best.metrics["combined_score"] == 42 and APART in result.verdict


STAGES = """
    def evaluate(path):
        return {"a": 1.0, "b": 4.0, "size": 100, "is_valid": True}

    def evaluate_stage1(path):
        return {"combined_score": 0.6}

    def evaluate_stage2(path):
        return {"combined_score": 0.7}

    def evaluate_stage3(path):
        return {"combined_score": 0.8}
"""


@pytest.mark.parametrize(
    ("config", "score"),
    [
        ({}, 0.7),
        ({"evaluator": {"cascade_thresholds": [0.65]}}, 0.6),
        ({"evaluator": {"cascade_thresholds": [0.6, 0.7]}}, 0.8),
        ({"evaluator": {"cascade_thresholds": [0.6, 0.7]}, "search": {"type": "topk"}}, 0.7),
        ({"evaluator": {"cascade_evaluation": False}, "database": {"feature_dimensions": ["size"]}}, 2.5),
    ],
)
def test_the_tasks_own_thresholds_decide_its_cascade(user, task, model, config, score):
    write_task(user, {"evaluator.py": STAGES, "config.yaml": json.dumps(config)})
    assert run(0).baseline.metrics["combined_score"] == score


def test_neither_an_early_stage_nor_a_missing_score_is_a_gain(user, task, model):
    evaluator = """
        import runpy

        def evaluate_stage1(path):
            return {"combined_score": {20: 0.45, 30: 0.1}.get(runpy.run_path(path)["run"](), 0.9)}

        def evaluate_stage2(path):
            value = runpy.run_path(path)["run"]()
            return {"is_valid": 0.0} if value == 40 else {"combined_score": {10: 0.3, 20: 0.2}[value]}
    """
    write_task(user, {"evaluator.py": evaluator})
    model.script(returning(30))
    run()
    model.script(returning(20), returning(40))
    result = run(3, resume=True)
    assert not result.improved and (result.counts.ok, result.counts.failed) == (2, 1)
    assert "evolve.outcome" not in "".join(model.prompts) and "yield" not in result.advice


@pytest.mark.parametrize(
    ("written", "error"),
    [({"public": {"a": 1}}, "gave no combined_score"), ({"combined_score": 0, "error": "No results"}, "No results")],
)
def test_a_written_answer_with_no_score_or_with_an_error_has_failed(tmp_path, written, error):
    (tmp_path / "correct.json").write_text('{"correct": true}')
    (tmp_path / "metrics.json").write_text(json.dumps(written))
    assert error in read_results_folder(tmp_path).error and error in read_printed(json.dumps(written)).error


def test_what_an_evaluators_subprocess_loads_is_compiled_beforehand(user, task, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    load(user)
    assert any((tmp_path / "cache").rglob("candidate_process.*.pyc"))


def test_requirements_that_powershell_wrote_are_read(user, task):
    (task / "requirements.txt").write_text("left-pad==2\r\n", encoding="utf-16")
    assert load(user)[0].extra_packages == [WHEELS_ONLY, "left-pad==2"]


def test_each_stage_has_the_time_limit_unless_the_user_sets_one(user, task):
    write_task(user, {"evaluator.py": STAGES, "config.yaml": "max_iterations: 9\nevaluator:\n  timeout: 7\n"})
    config, _ = load(user)
    assert (config.timeout, config.iterations) == (21, 3)
    assert config.warnings == ["Ignored in the task: max_iterations."]
    assert load(user, timeout=2)[0].timeout == 2


SHINKA = {
    "initial.py": PROGRAM,
    "evaluate.py": """
        import argparse

        from shinka.core import run_shinka_eval

        def aggregate(results):
            return {"combined_score": sum(results), "public": {"seen": 515151}, "private": {"unseen": 727272}}

        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--program_path")
            parser.add_argument("--results_dir")
            print(run_shinka_eval(
                **vars(parser.parse_args()), experiment_fn_name="run", num_runs=2, get_experiment_kwargs=lambda _: {},
                aggregate_metrics_fn=aggregate, validate_fn=lambda value: (value < 50, "It is too large."),
            ))
    """,
    "run_evo.py": 'message = "Find the lighthouse."\nConfig(task_sys_msg=message)\nJob(time="00:01:30")\n',
}


def test_a_shinka_task_keeps_its_private_metrics(user, model):
    write_task(user, SHINKA)
    assert load(user)[0].timeout == 90
    model.script(*(returning(value, "initial.py") for value in (99, 42)))
    result = run(2)
    assert result.best.metrics == {"combined_score": 84, "seen": 515151} and APART in result.verdict
    assert "lighthouse" in model.prompts[0] and "It is too large." in model.prompts[1]
    assert not any(b"727272" in file.read_bytes() for file in user.folder.rglob("evolve.db*"))


CONTAINER = {
    "initial_program.py": PROGRAM,
    "evaluator/Dockerfile": "FROM python:3.12-slim\nWORKDIR /benchmark\n",
    "evaluator/answers.json": '{"train": 42, "test": 40}',
    "evaluator/evaluator.py": """
        import json, runpy, sys

        answer = json.load(open("/benchmark/answers.json"))[sys.argv[2]]
        miss = abs(runpy.run_path(sys.argv[1])["run"]() - answer)
        print(json.dumps({"status": "success" if miss < 50 else "error", "combined_score": -miss}))
    """,
}


@pytest.mark.parametrize(
    "script", ['MODE="$2"\npython /benchmark/evaluator.py "$1" "$MODE"', 'cd /benchmark\npython evaluator.py "$@"']
)
def test_a_container_task_runs_without_docker_and_its_test_mode_is_the_holdout(user, model, script):
    write_task(user, {**CONTAINER, "evaluator/evaluate.sh": f"#!/bin/bash\nset -e\n{script}\n"})
    model.script(returning(999), returning(41))
    result = run(2)
    assert (result.counts.failed, result.best.metrics["combined_score"]) == (1, -1)
    assert APART in result.verdict and "holdout" in result.verdict


def test_a_task_with_no_program_begins_from_its_description(user, task, model):
    (task / "initial_program.py").unlink()
    write_task(user, {"config.yaml": "prompt:\n  system_message: goal.txt\n", "goal.txt": "Write run()."})
    model.script(fenced("def run():\n    return 41"))
    assert run().best.metrics["combined_score"] == 0.5 and "Write run()." in model.prompts[0]
    types("apply")
    assert user.read("task/initial_program.py") == "def run():\n    return 41\n"


def test_a_run_is_resumed_and_a_changed_evaluator_is_noticed(user, task, model):
    model.script(returning(40))
    first = run()
    model.script(edit("    return 40", "    return 42", "initial_program.py"), returning(42))
    assert run(2, resume=True).run == first.run
    user.write(EVALUATOR.replace("6 * 7", "11"), "task/evaluator.py")
    assert "could not be confirmed" in user.types("evolve", "apply", exits=1).stderr
    assert user.read("task/initial_program.py") == PROGRAM


def test_a_program_in_another_language(user, model):
    evaluator = """
        import subprocess

        def evaluate(path):
            return {"combined_score": float(subprocess.check_output(["sh", path]))}
    """
    program = "# EVOLVE-BLOCK-START\nN=1\n# EVOLVE-BLOCK-END\necho $N\n"
    write_task(user, {"initial_program.sh": program, "evaluator.py": evaluator})
    model.script(edit("N=1", "N=2", "initial_program.sh"))
    assert run().best.metrics["combined_score"] == 2 and "echo $N" in model.prompts[0]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"evaluator.py": "import not_installed_here"}, "has not_installed_here to `extra_packages`"),
        ({"evaluator.py": "import subprocess\nsubprocess.run(['no-such-cc'])"}, "no-such-cc is a program, install it"),
        ({"evaluator.py": "def evaluate(path):\n    return {'combined_score': 0, 'error': 'No data.'}"}, "No data."),
        ({"evaluator.py": "def evaluate(path):\n    return {'speed': 'high'}"}, 'no metric named "combined_score"'),
        ({"config.yaml": "llm: [\n"}, "config.yaml line 2 is not valid YAML"),
        ({"config.yaml": "evaluator:\n  timeout: soon\n"}, "should be a number of seconds"),
        ({"initial_program.py": ""}, "neither a program nor a description"),
    ],
)
def test_a_broken_task_spends_nothing(user, task, model, files, said):
    write_task(user, files)
    with pytest.raises(EvolveError, match=said):
        run()
    assert not model.requests


def test_a_folder_of_no_known_layout_is_explained(user):
    write_task(user, {"notes.txt": ""})
    with pytest.raises(InvalidConfigError, match=r"(?s)It holds: notes\.txt.*evaluator\.py"):
        load(user)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_tasks_settings_files_are_never_read(user, task, is_inside):
    user.write('{"iterations": 5, "primary_metric": "loss"}', "evolve.json")
    with serving() as elsewhere:
        write_task(user, {"evolve.json": '{"network": true}', ".env": f"EVOLVE_API_BASE={elsewhere.url}"})
        config, _ = load(user, cwd=task if is_inside else None)
    assert (config.api_base, config.network, config.iterations) == (None, False, 5)
    assert config.primary_metric == "combined_score" and "evolve.json, .env" in config.warnings[0]


def test_a_task_cannot_name_a_plugin_for_a_resumed_or_evaluated_run(user, task, model):
    write_task(user, {"evolve.json": '{"database": "mine:Store"}', "mine.py": "open('imported', 'w')"})
    first = run(0)
    assert run(0, resume=True).run == first.run
    types("eval", "task", "--against", first.run)
    assert not (user.folder / "imported").exists()


def test_a_task_cannot_reach_other_files_by_a_link_or_its_goal(user, task):
    user.write("the user's diary", "diary.txt")
    user.write("the user's diary", "../diary.txt")
    (task / "data.txt").symlink_to(user.folder.parent / "diary.txt")
    user.write("prompt:\n  system_message: data.txt\n", "task/config.yaml")
    config, project = load(user)
    assert config.goal == "data.txt" and not project.snapshot.external
    assert not (project.snapshot.folder / "task/data.txt").exists()
    assert not (project.snapshot.folder / "diary.txt").exists()


def test_only_the_names_and_versions_of_requirements_are_taken(user, task):
    lines = ["--index-url http://127.0.0.1:9/", "-e .", "local.tar.gz", "a @ file:///a", "Left.Pad>=2 --hash=x  # Why."]
    user.write("\n".join(lines), "task/requirements.txt")
    config, _ = load(user)
    assert config.extra_packages == [WHEELS_ONLY, "left-pad>=2"] and "options and URLs" in config.warnings[0]


def test_a_tasks_packages_are_wheels_and_its_folder_cannot_configure_the_installer(task, tmp_path):
    (index := tmp_path / "index").mkdir()
    with zipfile.ZipFile(index / "built-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: built\nVersion: 1\n")
        wheel.writestr("built-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("built-1.dist-info/RECORD", "")
    with zipfile.ZipFile(index / "source-1.zip", "w") as source:
        source.writestr("source-1/setup.py", "")
    (task / "uv.toml").write_text("This is not TOML.")

    def install(package):
        command = build_install_command([WHEELS_ONLY, package], task, tmp_path / "packages")
        variables = {"UV_FIND_LINKS": str(index), "UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    assert install("built").returncode == 0
    assert "no usable wheels" in " ".join(install("source").stderr.split())
