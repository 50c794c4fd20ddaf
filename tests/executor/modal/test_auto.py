"""How `executor=auto` chooses, and what it shows and asks before a project goes up."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from evolve.runner.builders.executor import choose_executor, find_unused_settings

FLAGS = ("--evolve", "--json", "--iterations", "0")


@pytest.fixture
def signed_in(monkeypatch):
    """For choosing only, which calls nobody."""
    monkeypatch.setenv("MODAL_TOKEN_ID", "ak-1")
    monkeypatch.setenv("MODAL_TOKEN_SECRET", "as-1")


@pytest.fixture
def with_a_model(model, cloud, monkeypatch):
    monkeypatch.delenv("EVOLVE_EXECUTOR")


def choose(user, *, builtin=False, answer=True, **settings):
    """The executor's name, and what was asked."""
    asked = []
    name = choose_executor(*user.load(**settings), builtin=builtin, confirm=lambda text: asked.append(text) or answer)
    return name, asked


def megabytes(statement):
    return float(re.search(r"\(([\d.]+) MB", statement)[1])


def on_a_terminal(typed):
    """The run's result, and the start of what the terminal showed."""
    near, far = pty.openpty()
    command = [sys.executable, "main.py", *FLAGS, "--quiet"]
    try:
        os.write(near, typed)
        done = subprocess.run(command, stdin=far, stderr=far, stdout=subprocess.PIPE, check=True)
        os.write(far, b"\n")
        return json.loads(done.stdout.splitlines()[-1]), os.read(near, 4096).decode()
    finally:
        os.close(near)
        os.close(far)


def test_without_credentials_it_is_local_unless_a_gpu_is_wanted(user):
    assert choose(user) == ("local", [])
    assert choose(user, modal_gpu="A10G") == ("modal", [])


@pytest.mark.parametrize(
    ("case", "expected", "questions"),
    [
        ({}, "modal", 1),
        ({"builtin": True}, "local", 0),
        ({"builtin": True, "modal_gpu": "A10G"}, "modal", 1),
        ({"gpus": ["0"]}, "local", 0),
        ({"executor": "modal"}, "modal", 0),
    ],
)
def test_with_credentials_it_is_modal_where_that_helps(user, signed_in, case, expected, questions):
    name, asked = choose(user, **case)
    assert (name, len(asked)) == (expected, questions)


def test_the_size_counts_all_that_goes_up_and_nothing_else(user, signed_in):
    bare = megabytes(choose(user, answer=False)[1][0])
    for path, size in {"data.bin": 5, "../beside/more.bin": 2, "../own.whl": 1, "skipped.bin": 9, "a.pem": 9}.items():
        user.write(bytes(size * 10**6), path)
    _, (statement,) = choose(user, exclude=["skipped.bin"], read_paths=["../beside"], extra_packages=["../own.whl"])
    assert megabytes(statement) == pytest.approx(bare + 8, abs=0.02)
    assert "`read_paths`" in statement


def test_a_terminal_is_asked_until_it_says_yes(user, with_a_model, cloud):
    result, shown = on_a_terminal(b"\n")
    assert (result["executor"], cloud.calls) == ("local", {})
    assert 0 < shown.index(" MB") < shown.index("[y/N]")

    result, shown = on_a_terminal(b"y\n")
    assert (result["executor"], result["baseline"]["metrics"]) == ("modal", {"fitness": -6})
    assert "[y/N]" in shown and not cloud.running
    assert choose(user, answer=False) == ("modal", [])


def test_with_no_terminal_it_shows_the_size_and_evolves_on_modal(user, with_a_model, cloud):
    done = user.types("python", "main.py", "--evolve", "--iterations", "1")
    assert done.stderr.index(" MB") < done.stderr.index("Uploading the project") and "[y/N]" not in done.stderr
    assert "return 7" in done.stdout and "sandbox-seconds on modal" in done.stdout
    assert cloud.sandboxes and not cloud.running


def test_a_gpu_setting_of_the_other_executor_is_pointed_out(user):
    config, _ = user.load(gpus=["0"], modal_gpu="A10G")
    assert [text.split()[0] for text in find_unused_settings(config, "modal")] == ["`gpus`"]
    assert [text.split()[0] for text in find_unused_settings(config, "local")] == ["`modal_gpu`"]
