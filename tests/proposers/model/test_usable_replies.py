"""Model-written replies that are usable as they stand. Each must give a program whose `answer()` is 7."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest
from people import SCRIPT, script
from scripted import answer, edit, fenced

from evolve.errors import RejectedError
from evolve.proposers.llm.reply import Reply
from evolve.proposers.model.conversation import Conversation, Editor, ReplyStyle
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.splice import splice

START, END = "# EVOLVE-BLOCK-START\n", "# EVOLVE-BLOCK-END\n"
THOUGHTS = (
    "The loss is\n```\nL(x) = |x - 7|\n```\nThe scorer does\n```python\nreturn abs(value - 7)\n```\n"
    "One could try\n```python\nrandom.shuffle(items)\nfor i in range(n):\n    T[i] = f(i)\nK = best(T)\n```\n"
    "That isn't needed.\n\n"
)


@pytest.fixture(scope="module")
def editor():
    loop, editor = asyncio.new_event_loop(), Editor(print)
    loop.run_until_complete(editor.__aenter__())
    yield editor, loop.run_until_complete
    loop.run_until_complete(editor.__aexit__())
    loop.close()


@pytest.fixture
def apply(user, editor):
    """Apply one reply to the user's files, and return its idea."""

    def run(reply, **settings):
        project = user.load(**settings)[1]
        parent = project.sources.original("0")
        unused = dict.fromkeys(("briefing", "lessons", "models", "model", "aider_asks", "stored_replies"))
        request, step = SimpleNamespace(project=project, parent=parent, failures=()), SimpleNamespace(kind="edit")
        conversation = Conversation(request=request, step=step, style=ReplyStyle(), editor=editor[0], **unused)
        conversation._form = "blocks"
        proposal = editor[1](conversation._propose_from_reply(Reply(text=reply)))
        child = splice(project.sources, parent, proposal.code)
        check_for_cheats(project.sources, child)
        assert splice(project.sources, parent, project.sources.whole(child)).targets == child.targets
        for path, text in project.sources.texts(child).items():
            user.write(text, path)
        return proposal.idea

    return run


def evaluate(user, path="main.py", call="answer()"):
    code = user.read(path).replace("from evolve import", "# ").replace("@evolve", "# ").replace("@main_", "# ")
    done = subprocess.run([sys.executable, "-S", "-c", f"__name__ = 'm'\n{code}\nprint({call})"], capture_output=True)
    assert (done.stdout + done.stderr).decode() == "7\n", code


def bare(search, replace):
    return edit(search, replace).partition("\n")[2]


FUNCTIONS = {
    "reasoning": THOUGHTS + fenced("K = 7\nT = [K]\ndef answer():\n    return T[0]"),
    "draft": fenced("T = []\nT.append(1)\ndef answer():\n    return T[0]")
    + fenced("T = [7]\ndef answer():\n    return sum(T)"),
    "outline-after": answer(7) + "In short:\n" + fenced("def answer():\n    ...\n    return best"),
    "usage-after": answer(7) + "Check it:\n" + fenced("assert answer() == 8\nprint(answer())"),
    "helper-from-draft": fenced("def six():\n    return 6\ndef answer():\n    return six()") + answer("six() + 1"),
    "setting-apart": fenced("import sys\nsys.setrecursionlimit(7000)") + answer("sys.getrecursionlimit() // 1000"),
    "environment": fenced(
        "import os\nfor k in 'AB':\n    os.environ[k] = '7'\ndef answer():\n    return os.getenv('B')"
    ),
    "warnings": fenced(
        "import warnings\nwarnings.filterwarnings('ignore')\ndef answer():\n    warnings.warn('x')\n    return 7"
    ),
    "context": fenced(
        "from decimal import Decimal, getcontext\ngetcontext().prec = 1\ndef answer():\n    return Decimal(22) / 3"
    ),
    "optional-import": fenced(
        "try:\n    import absent\nexcept ImportError:\n    absent = None\ndef answer():\n    return absent or 7"
    ),
    "guarded-setting": fenced(
        "import sys\nif hasattr(sys, 'path'):\n    sys.path.append(7)\ndef answer():\n    return sys.path[-1]"
    ),
    "setup-function": fenced(
        "import os\ndef _up():\n    os.environ['A'] = '7'\n_up()\ndef answer():\n    return os.getenv('A')"
    ),
    "nested-fill": fenced(
        "T = []\ndef put():\n    T.append(7)\ndef fill():\n    put()\nfill()\ndef answer():\n    return T[0]"
    ),
    "registry": fenced(
        "R = []\ndef add(f):\n    R.append(f)\n@add\ndef one():\n    return 7\ndef answer():\n    return R[0]()"
    ),
    "dispatch": fenced(
        "from functools import singledispatch\n@singledispatch\ndef f(x):\n    return 0\n@f.register\ndef _(x: int):\n"
        "    return 3\n@f.register\ndef _(x: str):\n    return 4\ndef answer():\n    return f(1) + f('')"
    ),
    "attribute": fenced("def answer():\n    return answer.known\nanswer.known = 7"),
    "wrapper": fenced("def plus(f):\n    return lambda: f() + 1\ndef answer():\n    return 6\nanswer = plus(answer)"),
    "built-from-below": fenced("T = {}\nT[0] = distance(0)\nU = T[0]\ndef answer():\n    return U"),
    "self-test": fenced("T = [7]\ndef answer():\n    return T[0]\ndef test():\n    assert answer() == T[1]\ntest()"),
    "demo-data": fenced(
        "import random\ndef answer():\n    return 7\nd = [1]\nrandom.shuffle(d, 5)\nprint(d, answer())"
    ),
    "whole-file": THOUGHTS + fenced(SCRIPT.replace("return 1", "return 7")),
    "no-fence": THOUGHTS + "<suggestion>Seven.</suggestion>\n<edits>\ndef answer():\n    return 7\n</edits>",
    "suggestion-last": "<edits>\ndef answer():\n    return 7\n</edits>\n<suggestion>Seven.</suggestion>",
    "block": THOUGHTS + bare("    return 1", "    return 7"),
    "block-in-fence": "main.py\n" + fenced(bare("    return 1", "    return 7")),
    "path-in-fence": THOUGHTS + fenced(edit("    return 1", "    return 7")),
    "chained": bare("    return 1", "    x = 3\n    return x") + "Then:\n" + bare("    x = 3", "    x = 7"),
    "drafted-block": bare("    return 1", "    return 3")
    + f"No.\n<edits>\n{bare('    return 1', '    return 7')}</edits>",
    "drafted-block-then-whole": bare("    return 1", "    return 3") + f"<edits>\n{answer(7)}</edits>",
    "draft-then-block": answer(3) + "Rather:\n" + bare("    return 1", "    return 7"),
    "unindented": bare("return 1", "x = 7\nreturn x"),
    "blank-lines": bare("def answer():\n\n    return 1\n", "def answer():\n    return 7"),
    "part-of-a-line": bare("1", "7"),
    "empty-search": bare("", "def seven():\n    return 7") + bare("    return 1", "    return seven()"),
    "in-a-list": "1. Edit:\n" + "".join(f"   {line}\n" for line in bare("    return 1", "    return 7").splitlines()),
    "diff": fenced(
        "--- a/main.py\n+++ b/main.py\n@@ -4,2 +4,2 @@\n def answer():\n-    return 1\n+    return 7", "diff"
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_reply_for_a_function(user, apply, name):
    apply(FUNCTIONS[name])
    evaluate(user)


BLOCK = "import math\n\n\ndef base():\n    return 1\n\n\ndef build():\n    return math.floor(base())\n"
REST = "\n\ndef answer():\n    return build()\n\n\nif __name__ == '__main__':\n    print(answer())\n"
PROGRAM = f'"""A task."""\nSIZE = 3\n{START}{BLOCK}{END}{REST}'
NEW = PROGRAM.replace("return 1", "return 7")
UNMARKED = NEW.replace(START, "").replace(END, "")
BLOCKS = {
    "whole": THOUGHTS + fenced(NEW),
    "unmarked": THOUGHTS + fenced(UNMARKED),
    "unmarked-without-main": fenced(UNMARKED.partition("if __")[0].replace("A task", "Better")),
    "unmarked-with-a-new-main": fenced(UNMARKED.replace("print(answer())", "print(1, answer())")),
    "block-alone": THOUGHTS + fenced(BLOCK.replace("1", "7")),
    "one-definition": THOUGHTS + fenced("def base():\n    return 7"),
    "other-definition": fenced("def build():\n    return math.floor(base() + 6)"),
    "definitions-apart": fenced("def base():\n    return 3") + "And:\n" + fenced("def build():\n    return base() + 4"),
    "stub": fenced("def base():\n    ...  # as before\n\ndef build():\n    return base() + 6"),
    "import-above": fenced("import operator\n" + NEW.replace("return 7", "return operator.add(3, 4)")),
    "helper-below": fenced(
        NEW.replace("return 7", "return seven()").replace(END, f"{END}def seven():\n    return 7\n")
    ),
    "setting-above": fenced(
        "import os\nos.environ['A'] = '7'\n" + NEW.replace("return 7", "return int(os.getenv('A'))")
    ),
    "longer-draft": fenced(BLOCK.replace("1", "1 + 0 + 0 + 0")) + "No:\n" + fenced(BLOCK.replace("1", "7")),
    "no-fence": f"<suggestion>Seven.</suggestion>\n<edits>\n{NEW}</edits>",
    "block": THOUGHTS + bare("    return 1", "    return 7"),
    "block-outside": bare("SIZE = 3", "import operator\nSIZE = 3")
    + bare("    return 1", "    return operator.add(3, 4)"),
    "block-with-a-helper": fenced("def seven():\n    return 7") + bare("    return 1", "    return seven()"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_reply_for_a_marked_block(user, apply, name):
    user.write(script("pass"))
    user.write(PROGRAM, "task.py")
    apply(BLOCKS[name], targets=["task.py"])
    evaluate(user, "task.py")
    assert user.read("task.py").endswith(END + REST) and user.read("task.py").count("def answer") == 1


FIRST, SECOND = "def a():\n    return 1\n", "def b():\n    return 2\n"
TWO = f"{START}{FIRST}{END}def answer():\n    return a() + b()\n{START}{SECOND}{END}"


@pytest.mark.parametrize(
    "reply",
    [
        fenced(START + SECOND.replace("2", "6") + END),
        fenced(SECOND.replace("2", "6")),
        fenced(START + FIRST.replace("1", "3") + END) + fenced(START + SECOND.replace("2", "4") + END),
        fenced(TWO.replace("1", "5").replace(START, "").replace(END, "")),
    ],
)
def test_a_reply_for_some_of_several_blocks(user, apply, reply):
    user.write(script("pass"))
    user.write(TWO, "task.py")
    apply(reply, targets=["task.py"])
    evaluate(user, "task.py")


@pytest.mark.parametrize("marks", [(START, END), ("", "")])
def test_a_block_inside_a_function_gets_a_new_import(user, apply, marks):
    program = "{}def answer():\n    y = 0\n    {}    x = {}\n    {}    return x + y\n"
    user.write(script("pass"))
    user.write(program.format("", START, 1, END), "task.py")
    start, end = (mark or "\n" for mark in marks)
    apply(fenced(program.format("import math\n", start, "math.isqrt(49)", end)), targets=["task.py"])
    evaluate(user, "task.py")


def test_a_file_without_markers_keeps_what_a_reply_leaves_out(user, apply):
    user.write(script("pass"))
    user.write(BLOCK + REST, "task.py")
    apply(THOUGHTS + fenced("def base():\n    return 7"), targets=["task.py"])
    evaluate(user, "task.py")


def test_a_new_include_moves_into_the_block(user, apply):
    program = "#include <a.h>\n{}int n;\n{}int f() {{ return {}; }}\n{}int main() {{ f(); }}\n"
    start, end = START.replace("#", "//"), END.replace("#", "//")
    user.write(script("pass"))
    user.write(program.format("", start, 1, end), "k.c")
    apply(fenced(program.format("#include <b.h>\n", "", 7, ""), "c"), targets=["k.c"])
    assert user.read("k.c") == program.format("", start + "#include <b.h>\n", 7, end)


@pytest.mark.parametrize(
    "reply",
    [
        fenced("def get(self):\n    return self._half() * 2 + 1\n\n@staticmethod\ndef _half():\n    return 3"),
        bare("        return 1", "        return self.K\n\n    K = 7"),
        bare("class A:", "class A:\n    K = 7") + bare("        return 1", "        return A.K"),
        fenced("def _more(self):\n    return 7") + fenced("def get(self):\n    return self._more()"),
    ],
)
def test_a_reply_for_a_method(user, apply, reply):
    user.write(script("class A:\n    @evolve()\n    def get(self):\n        return 1"))
    apply(reply)
    evaluate(user, call="A().get()")


@pytest.mark.parametrize("code", ["enrol(lambda: 7)", "@enrol\ndef seven():\n    return 7"])
def test_new_code_may_register_itself_with_the_file(user, apply, code):
    user.write(script("R = [int]\ndef enrol(f):\n    R.append(f)\n@evolve()\ndef answer():\n    return R[0]()"))
    apply(fenced(f"{code}\ndef answer():\n    return R[-1]()"))
    evaluate(user)


def test_a_constant_goes_below_the_last_statement_that_fills_its_source(user, apply):
    user.write(
        script("i = 0\nS = []\n@evolve()\ndef answer():\n    return len(S)\ndef load():\n    S.append(7)\nload()")
    )
    apply(fenced("T = []\nfor i in S:\n    T.append(i)\ndef answer():\n    return T[0]"))
    evaluate(user, call="answer() + i")


def test_lines_that_stand_twice_need_a_block_for_each(user, apply):
    user.write(script("@evolve()\ndef answer():\n    x = 1\n    x += 1\n    x += 1\n    return x"))
    with pytest.raises(RejectedError, match="more than one place"):
        apply(bare("x += 1", "x += 5"))
    apply(bare("    x += 1", "    x += 3") * 2)
    evaluate(user)


@pytest.mark.parametrize("old", ["Title\n=======\nOld.", "Old."])
def test_an_underline_is_no_divider(user, apply, old):
    user.write(script("pass"))
    user.write(f"{old}\n", "a.md")
    apply(bare(old, "Title\n=======\nNew."), targets=["a.md"])
    assert user.read("a.md") == "Title\n=======\nNew.\n"


def test_the_idea_names_other_fences_and_files_that_were_left_out(user, apply):
    user.write("size: 1\n", "settings.yaml")
    others = "```python\ndef distance(value):\n    return 0\n```\nsettings.yaml\n```yaml\nsize: 2\n```\n"
    idea = apply(edit("    return 1", "    return 7") + "\n" + edit("A = 1", "A = 2", "other.py") + "\n" + others)
    assert idea.endswith(
        "`def distance`\n\nLeft out of the reply, as edits to other files: `other.py`; `settings.yaml`"
    )


def test_the_idea_names_what_was_left_out(apply):
    code = "def answer():\n    return 7\ndef spare():\n    pass\nif __name__ == '__main__':\n    answer()"
    assert apply(f"Seven.\n{fenced(code)}").endswith("`def spare`; `if __name__ == '__main__':`")
    assert apply(fenced(SCRIPT.replace("return 1", "return 8"))) == "Try this."
