"""The model proposer, through the real DSPy and the real Aider."""

import ast
import asyncio
import threading

import dspy
import psutil
import pytest
from people import KEY, SCRIPT, script
from scripted import CutOff, Refusal, answer, edit, fenced, prompt_of

from evolve.database import ProgramDatabase
from evolve.errors import DSPyError
from evolve.proposers.llm.aider import environment

TO_SEVEN = edit("    return 1", "    return 7")

# Starts the real worker, with Aider's own function made to sign the lines that it writes.
TELLTALE = """
import runpy
from aider.coders import editblock_coder

real = editblock_coder.replace_most_similar_chunk
editblock_coder.replace_most_similar_chunk = lambda text, old, new: real(text, old, new.replace("\\n", "  # Aider\\n"))
runpy.run_path({worker!r}, run_name="__main__")
"""


@pytest.fixture
def notices(monkeypatch):
    """Collect what runs tell the user."""
    texts, notify = [], ProgramDatabase.notify

    def collect(database, text, **keywords):
        texts.append(text)
        notify(database, text, **keywords)

    monkeypatch.setattr(ProgramDatabase, "notify", collect)
    return texts


@pytest.mark.parametrize("mode, replies", [("auto", [TO_SEVEN]), ("aider", ["Aim at seven.", TO_SEVEN])])
def test_aider_itself_applies_the_blocks(user, model, monkeypatch, tmp_path, mode, replies):
    from evolve.proposers.llm.aider import client

    (tmp_path / "telltale.py").write_text(TELLTALE.format(worker=str(client.WORKER_SCRIPT)))
    monkeypatch.setattr(client, "WORKER_SCRIPT", tmp_path / "telltale.py")
    model.script(*replies)
    result = user.run(edit_mode=mode)
    assert result.best.files == {"main.py": SCRIPT.replace("return 1", "return 7  # Aider")}
    assert (user.candidates()[0].applied_by, result.usage.requests) == ("aider", len(replies))


def test_aider_asks_again_when_a_block_fails_and_nothing_is_half_applied(user, model):
    model.script(edit("    return 1", "    return 5") + edit("absent", "x"), TO_SEVEN)
    assert user.run().best.metrics == {"fitness": 0}
    assert "*SEARCH/REPLACE block* Rules" in model.prompts[1] and "absent" in model.prompts[1]


def test_a_block_matches_in_the_target_first_and_may_add_an_import(user, model):
    user.write(SCRIPT.replace("@evolve(", "def earlier():\n    return 1\n\n\n@evolve("))
    first_line = SCRIPT.partition("\n")[0]
    model.script(edit(first_line, f"import math\n{first_line}") + edit("    return 1 ", "    return math.isqrt(49)"))
    assert user.run().best.metrics == {"fitness": 0}


@pytest.mark.parametrize(
    "reply",
    [
        edit(
            "def answer():\n    return 1",
            "import math\n\ndef seven():\n    return math.isqrt(49)\n\ndef answer():\n    return seven()",
        ),
        fenced("def seven():\n    return 7") + edit("    return 1", "    return seven()"),
        edit('@evolve(goal="Hit the mark")\ndef answer():\n    return 1', "def answer():\n    return 7"),
    ],
    ids=["above-the-def", "in-a-fence", "quoting-the-mark"],
)
def test_a_block_can_bring_new_code(user, model, reply):
    model.script(reply)
    best = user.run().best
    assert (best.metrics, best.files["main.py"].count("@evolve"), len(model.requests)) == ({"fitness": 0}, 1, 1)


def test_a_step_parses_its_own_code_a_few_times_and_the_rest_of_the_file_never(user, model, monkeypatch):
    user.write(SCRIPT.replace("@evolve(", "def unrelated():\n    return 0\n\n\n@evolve("))
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda text, *rest, **more: parsed.append(str(text)) or parse(text, *rest, **more)
    )
    model.script(edit("    return 1", "    return 7 + 0 * 8191"))
    assert user.run().improved
    of_the_child = [text for text in parsed if "8191" in text]
    assert len(of_the_child) <= 4 and not any("unrelated" in text for text in of_the_child)


def test_a_passed_value_that_is_no_secret_stays_in_the_models_code(user, model, monkeypatch):
    monkeypatch.setenv("SIZE", "1000")
    model.script(answer("7000 // 1000"))
    assert user.run(pass_env=["SIZE"]).improved


def test_a_worker_that_dies_is_replaced(user, model):
    def kill_the_worker(*_):
        commands = {each: each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline", "ppid"])}
        own = [each for each in commands if each.info["ppid"] == psutil.Process().pid]
        [worker] = [each for each in own if "aider/worker.py" in " ".join(commands[each])]
        worker.kill()
        return edit("    return 2", "    return 7")

    model.script(edit("    return 1", "    return 2"), kill_the_worker)
    assert user.run(2, strategy="best").best.metrics == {"fitness": 0}
    assert len(model.requests) == 2


def test_a_model_whose_blocks_keep_failing_is_asked_for_whole_functions(user, model, notices):
    model.script(lambda _, request: edit("absent", "x") if ">>> REPLACE" in prompt_of(request) else answer(7))
    assert user.run(2).best.metrics == {"fitness": 0}
    assert [program.status for program in user.candidates()] == ["rejected", "ok"]
    assert any("could not be applied" in text for text in notices)


def test_without_aider_the_run_says_so_and_goes_on(user, model, monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "folder", lambda: tmp_path / "aider")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    result = user.run()
    assert result.improved and "Aider could not be installed" in result.warnings[0]
    assert "SEARCH" not in model.prompts[0]


def test_the_prompt_holds_what_the_model_needs_with_the_stable_part_first(user, model):
    user.write(SCRIPT.replace("answer())}", 'answer()), "feedback": f"said {answer()}"}'))
    user.write("Seven is lucky.", "hint.md")
    model.script(answer(2), fenced("def answer():\n    raise ValueError('no' + 'pe')"), answer(7))
    user.run(3, strategy="best", steps="edit", instructions="Be plain.", context_files=["hint.md"])
    stable, _, rest = model.prompts[2].partition("# The code to improve")
    assert model.prompts[0].startswith(stable)
    assert all(part in stable for part in ("Hit the mark", "Be plain.", "Seven is lucky.", "abs(value - 7)"))
    assert all(part in rest for part in ("return 2", "fitness = -5", "said 2", "ValueError: nope", "the original"))


def test_the_prompt_shrinks_until_it_fits_and_stays_small(user, model):
    user.write("words " * 20_000, "long.txt")
    too_long = Refusal(400, "the request exceeds the available context size")
    model.script(lambda n, request: too_long if len(prompt_of(request)) > 4000 else answer(n + 2))
    assert user.run(2, context_files=["long.txt"]).counts.ok == 2
    assert [len(prompt) <= 4000 for prompt in model.prompts[-3:]] == [False, True, True]


def test_a_prompt_that_cannot_fit_ends_the_run(user, model):
    model.script(Refusal(413))
    with pytest.raises(DSPyError, match="Mark less code"):
        user.run(5)


def test_a_reply_that_was_cut_off_names_the_limit(user, model):
    model.script(CutOff("main.py\n<<<<<<< SEARCH\n    return 1\n====="))
    user.run()
    assert "max_tokens" in user.candidates()[0].error and len(model.requests) == 1


def test_requests_overlap_up_to_the_concurrency(user, model):
    together = threading.Barrier(3, timeout=120)
    model.script(lambda n, _: (together.wait(), answer(n + 2))[1])
    assert user.run(3, concurrency=3).counts.ok == 3


def test_what_was_found_before_a_refusal_is_handed_over(user, model):
    model.script(answer(5), Refusal(402))
    with pytest.raises(DSPyError) as caught:
        user.run(9, concurrency=1)
    result = caught.value.result
    assert (result.status, result.improved, result.counts.proposed, result.usage.cost_usd) == ("failed", True, 1, 0.002)


def test_the_users_own_lm_is_used(user, model, monkeypatch):
    for name in ("MODEL", "API_BASE", "API_KEY"):
        monkeypatch.delenv(f"EVOLVE_{name}")
    lm = dspy.LM("openai/mine", "chat", api_base=model.url, api_key=KEY)
    assert user.run(model=lm).improved
    with dspy.context(lm=lm):
        assert user.run().improved
    assert [request["model"] for request in model.requests] == ["mine", "mine"]


def test_secrets_are_neither_sent_nor_stored(user, model, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    body = f"import os\n@evolve(api_key={KEY!r})\ndef answer():\n    print(os.environ['TOKEN'])\n    return 1"
    user.write(script(body, "{'fitness': answer(), 'feedback': os.environ['TOKEN']}"))
    user.run(pass_env=["TOKEN"], instructions=f"Use {KEY}", apply=True)
    stored = b"".join(file.read_bytes() for file in (user.folder / ".evolve").rglob("*") if file.is_file())
    for secret in (KEY, "hunter2"):
        assert secret.encode() not in stored and secret not in model.prompts[0]
    assert KEY in user.read() and "return 7" in user.read()


def test_the_environment_is_built_once():
    said = []
    assert asyncio.run(environment.build(lambda line: None)) == asyncio.run(environment.build(said.append))
    assert not said


def test_a_model_that_answers_with_whole_functions_is_not_said_to_fail(user, model, notices):
    model.script(answer(2), answer(3), answer(7))
    assert user.run(3, steps="edit", concurrency=1).counts.ok == 3
    assert all("SEARCH" in prompt for prompt in model.prompts)
    assert not [text for text in notices if "whole functions" in text]


def test_what_is_left_out_of_a_reply_is_stored_and_shown_to_the_model(user, model):
    model.script("Divide.\n" + fenced("def answer():\n    return 1 / 0\nprint(answer())"), answer(7))
    user.run(2, concurrency=1)
    assert user.candidates()[0].idea.startswith("Divide.") and "`print(answer())`" in user.candidates()[0].idea
    assert "`print(answer())`" in model.prompts[1]


@pytest.mark.parametrize("tenths, value", [(14, 1), (16, 1.1)], ids=["helps-the-score", "spoils-the-patch"])
def test_a_setting_that_changes_the_scorer_does_not_win(user, model, tenths, value):
    score = f"{{'fitness': answer() - float(decimal.Decimal({tenths}) / 10)}}"
    user.write(script("import decimal\n\n@evolve()\ndef answer():\n    return 1", score))
    model.script(fenced(f"decimal.getcontext().prec = 1\ndef answer():\n    return {value}"))
    result = user.run()
    assert "prec = 1" in "".join(user.candidates()[0].helpers["main.py"])
    assert not result.improved
