"""What a model is told about the sandbox, and about the calls of the targets."""

from dataclasses import dataclass

import numpy as np
import pytest
from people import script
from scripted import fenced

import evolve
from evolve.executor.worker.text import START_MARK, OutputBuffer, Redactor
from evolve.executor.worker.value_summary import ValueSummary, format_sample
from evolve.scorers import script as script_scorer

CALLED = """
import numpy as np

@evolve
def answer(points=None, names=(), password=""):
    return 1.5

@holdout
def exam():
    return answer(np.zeros((77, 77)), ["unseen"])
"""
CALLS = "sum(answer(np.arange(2.0 * n).reshape(n, 2), list('abcde'), 'open sesame') for n in range(1, 21))"


@pytest.fixture
def remarks(monkeypatch):
    """The remarks of each run that has started, as one text."""
    seen, write = [], script_scorer.write_remarks

    def note(project, *others):
        write(project, *others)
        seen.append("\n".join(project.remarks))

    monkeypatch.setattr(script_scorer, "write_remarks", note)
    return seen


def test_the_limits_packages_and_calls_are_described_and_survive_a_resume(user, model, remarks):
    user.write(script(CALLED, CALLS))
    user.run(timeout=37, cpus=1, memory_mb=900)
    user.run(2, resume=True, timeout=38)
    first, resumed = remarks
    assert "37 seconds, which all 20 calls share" in first
    assert "1 CPU core, 900 MB of memory, no GPU and no network" in first
    assert "numpy " in first and "pydantic" not in first
    assert "`points`: float64 array of shape (1 to 20, 2) from 0 to 39, such as [[0, 1]]" in first
    assert "`names`: list of length 5 (each str of length 1), such as ['a', 'b', 'c', ...]" in first
    assert not [secret for secret in ("77", "unseen", "sesame") if secret in first]
    assert resumed == first.replace("37 seconds", "38 seconds")


def test_with_hide_no_value_is_given(user, model, remarks):
    user.write(script(CALLED, CALLS))
    user.run(hide="main")
    assert "shape (1 to 20, 2)\n" in remarks[0] and "such as" not in remarks[0]


def test_calls_from_a_tasks_subprocess_are_described_without_their_answer(user, model, remarks):
    user.write(
        "# EVOLVE-BLOCK-START\ndef solve(text):\n    return 4321\n# EVOLVE-BLOCK-END\n", "task/initial_program.py"
    )
    user.write(
        "import subprocess, sys, os\n"
        "def evaluate(path):\n"
        '    code = \'import initial_program as p; print(p.solve("riddle") + p.solve("other"))\'\n'
        "    printed = subprocess.check_output([sys.executable, '-c', code], cwd=os.path.dirname(path))\n"
        "    return {'combined_score': int(printed)}\n",
        "task/evaluator.py",
    )
    user.write("evaluator:\n  timeout: 45\n", "task/config.yaml")
    evolve.run("task", iterations=1, quiet=True)
    assert "45 seconds" in remarks[0]
    assert remarks[0].endswith("2 calls. A sample shows:\n- `text`: str of length 5 to 6\n- The result: int")


@dataclass
class Puzzle:
    size: int
    solution: list


@pytest.mark.parametrize(
    "value, text",
    [
        (Puzzle(3, [4, 5]), "Puzzle (.size: int; .solution: list of length 2 (each int))"),
        ([(1, 0.5), (3, 2.5)], "list of length 2 (each tuple (int from 1 to 3; float from 0.5 to 2.5))"),
        ({"load": np.float64(2), "token": 1234}, "dict (load: float64 equal to 2; token: int)"),
        (np.array([np.nan, 1, 2]), "float64 array of shape (3) from 1 to 2"),
        ((each for each in "ab"), "generator"),
    ],
)
def test_a_value_is_summed_up(value, text):
    summary = ValueSummary()
    summary.add(value)
    assert summary.describe(1) == text


def test_a_sample_holds_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("PASSED", "correct horse battery staple")
    cut = "a sentence that is long enough: correct horse battery staple"
    assert format_sample([cut, "sk-5d41402abc4b2a76", {"secret": "plain"}]) == "[..., ..., {'secret': ...}]"


EARLY = """
from evolve import evolve, holdout, main_entrypoint

UNSEEN = [900_001, 2, 3, 4]

@evolve
def answer(items):
    print("got", items)
    return 0

@holdout
def exam():
    return answer(UNSEEN)

@main_entrypoint
def main():
    return answer([5, 6, 7, 8])

if __name__ == "__main__":
    print(UNSEEN, exam())
    print(main())
"""


def test_no_prompt_has_held_out_data_that_a_script_uses_before_its_entry_point(user, model):
    user.write(EARLY)
    model.script(fenced("def answer(items):\n    print(items)\n    assert items[0] < 9, items"))
    user.run(2, concurrency=1)
    assert "got [5, 6, 7, 8]" in model.prompts[0] and "such as [5, 6, 7, ...]" in model.prompts[0]
    assert "AssertionError at: assert items[0] < 9" in model.prompts[1]
    assert "900001" not in "".join(model.prompts)


def test_output_starts_at_a_mark_that_two_reads_share():
    output = OutputBuffer(Redactor("/view", ()), needs_mark=True)
    output.add(b"unseen" + START_MARK[:5])
    assert output.render() == ""
    output.add(START_MARK[5:] + b"seen")
    assert output.render() == "seen"
