"""Replies that need no Aider, read without a model."""

import json

import pytest
from people import SCRIPT, script
from scripted import answer, edit, fenced

from evolve.errors import RejectedError
from evolve.proposers.llm.reply import parse_reply, shorten_at_a_word
from evolve.proposers.model.edits import extract_code, resolve_blocks
from evolve.source.splice import splice

SEVEN = "def answer():\n    return 7\n"
IDEA = "The score is the distance from seven, so the function returns seven at once and needs no search."


def outcome(user, reply, **settings):
    sources = user.load(**settings)[1].sources
    parent = sources.original("0")
    return sources.texts(splice(sources, parent, extract_code(sources, parent, parse_reply(reply))))


@pytest.mark.parametrize(
    "reply",
    [
        SEVEN,
        f"Sure! Here it is:\n\n{SEVEN}\nThat's all, I hope it helps.",
        f"<suggestion>Go up.</suggestion>\n<edits>\n{SEVEN}</edits>",
        f"<suggestion>Go up.</suggestion><edits>```python\n{SEVEN}```</edits>",
        f"<suggestion>\nGo up.\n{answer(7)}</suggestion>\n<edits>\nAs above.\n</edits>",
        f"[[ ## suggestion ## ]]\nGo up.\n[[ ## edits ## ]]\n{SEVEN}[[ ## completed ## ]]",
        f"<thinking>{answer(3)}</thinking>{answer(7)}",
        f"Hmm.\n{answer(3)}</think>\n{answer(7)}",
        f"~~~py\n{SEVEN}~~~",
        f"````\n{SEVEN}````",
        f"```python\n{SEVEN}",
        "1. Change it:\n   ```python\n   def answer():\n       return 7\n   ```",
        f"Before:\n{answer(1)}After:\n{answer(7)}```bash\npython main.py\n```\n```\n>>> answer()\n```",
        answer(7) + "It was:\n" + answer(1),
        answer(7).replace("\n", "\r\n"),
        edit("def answer( ):\n  return  1", SEVEN),
        f"Here it is: ```python\n{SEVEN}```",
        f"```python\n{SEVEN.rstrip()}```\nDone.",
        f"```xml\n<suggestion>Go up.</suggestion> <edits>\n{SEVEN}</edits>\n```",
        f"{SEVEN}\nRun it:\n```bash\npython main.py\n```",
        f"<edits>\n<old>\ndef answer():\n    return 1\n</edits>\n<new>\n{SEVEN}</new>",
        json.dumps({"suggestion": "Go up.", "edits": SEVEN}),
        answer(7) + "Or:\n```python\ndef answer():\n    half = 3",
        answer(7) + fenced("def answer(): ..."),
    ],
)
def test_a_whole_function_is_found_however_it_is_wrapped(user, reply):
    assert outcome(user, reply) == {"main.py": SCRIPT.replace("return 1", "return 7")}


def test_tags_and_fences_inside_code_are_code(user):
    body = (
        'def answer():\n    """Use:\n\n    ```python\n    answer()\n    ```\n    """\n    return "<think></edits> &lt;"'
    )
    assert body in outcome(user, fenced(body))["main.py"]


def test_a_helper_may_come_in_a_fence_of_its_own(user):
    assert "def seven" in outcome(user, fenced("def seven():\n    return 7") + answer("seven()"))["main.py"]


def test_a_fence_goes_to_the_file_named_above_it(user):
    user.write("one\n", "a.txt")
    user.write("two\n", "docs/b.txt")
    reply = f"**b.txt**\n```\n2\n```\nAnd in `main.py`:\n```python\n{SEVEN}```"
    changed = outcome(user, reply, targets=["a.txt", "docs/b.txt"])
    assert changed == {"docs/b.txt": "2\n", "main.py": SCRIPT.replace("return 1", "return 7")}


@pytest.mark.parametrize(
    "reply, reason",
    [
        (" \n", "empty"),
        ("<think>" + answer(7), "inside its reasoning"),
        ("```python\ndef answer():\n    return (1 +", "ends inside its code"),
        (fenced("def answer()\n    return 7"), "not valid Python"),
        ("x" * 1_000_001, "limit of 1,000,000"),
        (answer(7) * 201, "limit of 200"),
    ],
    ids=lambda value: value[:16],
)
def test_a_hopeless_reply_is_rejected_with_its_reason(user, reply, reason):
    with pytest.raises(RejectedError, match=reason):
        outcome(user, reply)


def test_a_text_file_is_never_replaced_by_half_a_reply(user):
    user.write(script("pass"))
    user.write("one\n", "a.txt")
    with pytest.raises(RejectedError, match="ends inside"):
        outcome(user, "```\nThe start of", targets=["a.txt"])


def test_a_command_is_not_taken_for_the_file_that_it_names(user):
    user.write(script("pass"))
    user.write("int a = 1;\n", "k.c")
    reply = fenced("int a = 2;", "c") + fenced("gcc -O3 -Wall k.c -o k", "bash")
    assert outcome(user, reply, targets=["k.c"]) == {"k.c": "int a = 2;\n"}


def test_a_block_that_quotes_only_an_opening_brings_no_whole_function(user):
    with pytest.raises(RejectedError, match="no new version"):
        outcome(user, edit("def answer( ):", "def answer():\n    if False:\n        return 0"))


@pytest.mark.parametrize(
    "filler", ["~", "`", " ", "\n", "# ", "<think></think>", "<edits>", "a.", "\n```", "\n=======\n"]
)
def test_a_long_odd_reply_is_read_to_its_end(user, filler):
    long = filler * (300_000 // len(filler))
    with pytest.raises(RejectedError):
        outcome(user, f"{long}x!`\n{edit('a', 'b', long)}")


def test_blocks_for_other_files_are_dropped(user):
    sources = user.load()[1].sources
    mixed = edit("", "x = 1", "../other.py") + edit("    return 1", "    return 7", "path/of/the/file.py")
    [block] = resolve_blocks(sources, sources.original("0"), parse_reply(mixed).blocks)
    assert (block.label, block.search, block.replace) == ("", "    return 1\n", "    return 7\n")


@pytest.mark.parametrize(
    "reply",
    [
        f"Let me think.\n\n{fenced('x = 1')}\nNo good.\n\n{IDEA}\n\nmain.py\n```python\n{SEVEN}```\nDone.",
        f"Let me think.\n\n{IDEA}\n\n{edit('a', 'b')}\nThat is all.",
        f"I put it in <suggestion> tags.\n<suggestion>{IDEA}</suggestion>\n<edits>\n{answer(7)}</edits>",
        f"```python\n{SEVEN}```\n{IDEA}",
    ],
)
def test_the_idea_is_the_statement_of_it_and_not_the_reasoning(reply):
    assert parse_reply(reply).idea == IDEA


def test_a_long_idea_is_cut_between_words():
    assert shorten_at_a_word("several words " * 9, 30) == "several words several ..."


def test_a_draft_does_not_stand_in_for_broken_final_code(user):
    with pytest.raises(RejectedError, match="not valid Python"):
        outcome(user, answer(3) + "Better:\n" + fenced("def answer():\n    half = (3.5\n    return 2 * half"))
