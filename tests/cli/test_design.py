import ast
import json
import textwrap

import pytest
from commands import types
from people import KEY
from scripted import CutOff, Refusal, fenced

from evolve.proposers.model.edits import extract_script
from evolve.runner.design.draft import REQUIRED_DECORATORS

LIBRARY = "def double(x):\n    return x + x\n\n\ndef other():\n    return 0\n"
DRAFT = """\
from evolve import check, holdout, main_entrypoint
from shop.lib import double

@check
def is_right():
    assert double(0) == 0

@main_entrypoint(targets=["double"])
def main():
    return {"fitness": -abs(double(3) - 9)}

@holdout
def unseen():
    return {"fitness": -abs(double(4) - 16)}
"""
SCORED_ONLY = DRAFT.replace("== 0", "is not None")
BLIND = SCORED_ONLY.replace("-abs(double(3) - 9)", "len([double(3)])")


@pytest.fixture(autouse=True)
def _library(user):
    for path, content in {"pyproject.toml": "", "src/shop/__init__.py": "", "src/shop/lib.py": LIBRARY}.items():
        user.write(content, path)


def designed(*flags, target="src/shop/lib.py::double", exits=0):
    return json.loads(types("design", "Square it", target, "--json", *flags, exits=exits).stdout)


def test_a_blind_draft_goes_back_with_the_reason_and_the_proved_one_works_as_it_stands(user, model):
    user.write(f"{LIBRARY}# {KEY}\n", "src/shop/lib.py")
    model.script(fenced(BLIND), fenced(SCORED_ONLY))
    said = types("design", "Square it", "src/shop/lib.py", "--timeout", "30").stdout
    assert "gives wrong answers scores worse" in said and "cost $0.0040" in said and "evolve run evolve_lib.py" in said
    assert "is not shown to score worse" in model.prompts[1] and KEY not in "".join(model.prompts)
    assert 'targets=["src/shop/lib.py::double"], timeout=30' in user.read("evolve_lib.py")
    assert user.read("src/shop/lib.py") == f"{LIBRARY}# {KEY}\n" and not (user.folder / ".evolve").exists()
    done = user.types("python", "evolve_lib.py", "--evolve", "--iterations", 0, "--proposer", "builtin", "--json")
    assert json.loads(done.stdout)["baseline"]["holdout"] == {"fitness": -8}


def test_the_draft_that_got_furthest_is_kept_and_runs_only_in_the_sandbox(user, model):
    idle = DRAFT.replace("-abs(double(4) - 16)", "0") + "open('left.txt', 'w').close()\n"
    model.script(fenced(idle), CutOff("```python\ndef main(:"), "Sorry.", Refusal(402))
    result = designed("--attempts", "5", exits=1)
    assert "holdout must call the target" in result["reason"] and "out of credit" in result["stopped"]
    assert "cut off" in model.prompts[2] and len(model.prompts) == 4
    assert user.read("evolve_lib.py").startswith("# UNPROVED") and "left.txt" in user.read("evolve_lib.py")
    assert not (user.folder / "left.txt").exists()


@pytest.mark.parametrize("budget", ["--max-cost=0.005", "--max-total-tokens=70"])
def test_a_draft_cannot_widen_its_sandbox_and_a_budget_ends_the_attempts(user, model, budget):
    model.script(fenced(DRAFT.replace('targets=["double"]', 'executor="unsandboxed"')))
    result = designed(budget, "--output", "mine.py", exits=1)
    assert result["attempts"] == 2 and "leaves no room" in result["stopped"] and "`executor`" in result["reason"]
    assert "unsandboxed" not in user.read("mine.py")


def test_noise_is_not_taken_for_worse(user, model, monkeypatch):
    monkeypatch.setenv("EVOLVE_SEED", "1")
    model.script(fenced("import random\n" + BLIND.replace("len([double(3)])", "len([double(3)]) * random.random()")))
    assert "is not shown to score worse" in designed("--attempts", "1", exits=1)["reason"]


def test_a_file_that_cannot_be_imported_costs_nothing(user, model):
    user.write("import absent\n" + LIBRARY, "src/shop/lib.py")
    assert "absent" in types("design", "Square it", "src/shop/lib.py", exits=1).stderr
    assert model.requests == [] and not (user.folder / "evolve_lib.py").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["src/shop/lib.py::duble"], "Did you mean double?"),
        (["absent.py"], "Cannot read absent.py"),
        (["main.py"], "evolve run main.py"),
        (["src/shop/lib.py", "--output", "src/shop/lib.py"], "exists, and is kept"),
        (["src/shop/lib.py", "--output", "../elsewhere/a.py"], "outside the script's project"),
        (["src/shop/lib.py", "--executor", "unsandboxed"], "only in a sandbox"),
    ],
)
def test_bad_input_costs_nothing(user, model, words, said):
    assert said in types("design", "Square it", *words, exits=2).stderr
    assert model.requests == [] and user.read("src/shop/lib.py") == LIBRARY


def test_without_a_model_it_says_so(user):
    assert "needs a model" in types("design", "Square it", "src/shop/lib.py", exits=2).stderr
    assert not (user.folder / "evolve_lib.py").exists()


HEAD, TAIL = DRAFT.split("@holdout")


@pytest.mark.parametrize(
    "reply",
    [
        f"Here's the script:\n\n{DRAFT}\nIt doesn't take long.",
        f"[[ ## script ## ]]\n{DRAFT}\n[[ ## completed ## ]]",
        f"<script>\n{DRAFT}</script>",
        f"{DRAFT}\nRun it:\n```sh\npython a.py\n```",
        f"```python\n{textwrap.indent(DRAFT, '    ')}```",
        "".join(map(fenced, DRAFT.split("\n\n"))),
        f"{HEAD}And then this:\n@holdout{TAIL}",
        fenced(LIBRARY) + fenced(DRAFT) + fenced("import evolve_lib\nevolve_lib.main()"),
        fenced(DRAFT.replace("main():", "main()") + "# Oops.") + fenced(DRAFT),
        json.dumps({"script": DRAFT}),
        fenced(json.dumps({"script": fenced(DRAFT)}), "json"),
    ],
    ids=lambda reply: reply[:12],
)
def test_the_script_is_found_in_an_untidy_reply(reply):
    assert ast.dump(ast.parse(extract_script(reply, *REQUIRED_DECORATORS))) == ast.dump(ast.parse(DRAFT))


def test_a_generator_that_does_not_parse_gets_a_second_try_with_the_error(user, model):
    generator = "def inputs(rng):\n    for n in range(9):\n        yield 'double', (n,)\n"
    model.script(fenced(generator.replace("(rng):", "(rng)")), f"Sorry, here it is:\n{generator}That should work.")
    said = types("optimize", "src/shop/lib.py::double", "--blueprint=refactor", "--iterations=0").output
    assert "not valid Python" in model.prompts[1] and "9 drafted" in said
