import pytest
from people import script
from scripted import edit, fenced

from evolve.errors import RejectedError
from evolve.proposers.llm.reply import parse_reply
from evolve.proposers.model.edits import extract_code, require_no_edit_elsewhere
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.fingerprint import fingerprint
from evolve.source.splice import splice

RATE = "RATE = 1\n"
SCALE = 'def scale(x: int) -> int:\n    """Scale."""\n    return x * RATE  # kept\n'
TABLE = "T = {}\nfor i in range(2):\n    T[i] = i\n"
POINT = "class P:\n    def size(self):\n        return 1\n"
OWNER = RATE + (
    "class A:\n    K = 1\n    def __init__(self):\n        self.n = 1\n    def inner(self):\n        return RATE\n"
    "    def outer(self):\n        return self.inner()\n    def unused(self):\n        return 0\n"
    "    @evolve()\n    def f(self):\n        return self.outer() * self.K * self.n\n"
)


def answer(value):
    return f"def answer():\n    return {value}\n"


def build(user, *replies, **settings):
    sources = user.load(**settings)[1].sources
    program = sources.original("0")
    for reply in replies:
        program = splice(sources, program, reply)
        check_for_cheats(sources, program)
    return sources, program


def run(sources, program):
    names = {"__name__": "candidate"}
    exec(sources.whole(program)["main.py"], names)
    return names


@pytest.mark.parametrize(
    "above, value, replies",
    [
        (RATE, "RATE", ["RATE = 7"]),
        (RATE, "1", ["RATE = 7\n" + answer("RATE")]),
        (RATE, "RATE", ["RATE = 7\nRATE = 1\n" + answer("RATE")]),
        (RATE, "RATE", ["RATE += 6"]),
        (RATE, "RATE", ["RATE = 7\n" + answer("int(f'{RATE}')")]),
        (RATE, "RATE", ["RATE = 6\n" + answer("(lambda RATE=RATE: RATE)() + [RATE for RATE in [1]][0]")]),
        (RATE, "RATE", ["RATE = 7\nclass C:\n    RATE = RATE\n" + answer("C.RATE")]),
        (RATE, "RATE", ["def get():\n    return RATE\n" + answer("get()"), "RATE = 7"]),
        (RATE, "RATE", ["RATE = 2", "RATE_FOR_ANSWER = 7"]),
        (RATE, "RATE", ["RATE = 2", "RATE = 5\n" + answer("RATE + RATE_FOR_ANSWER")]),
        (RATE + SCALE, "scale(1)", ["RATE = 7"]),
        (RATE + SCALE, "scale(1)", ["def scale(x):\n    return 7 if x == 0 else scale(x - 1)"]),
        (RATE + SCALE, "scale(1)", ["RATE = 7\ndef scale(x):\n    ...\n" + answer("scale(1)")]),
        (RATE + "TWICE = 2 * RATE\n", "TWICE", ["RATE = 3.5"]),
        ("A, RATE = 0, 1\n", "A + RATE", ["A, RATE = 0, 7"]),
        (TABLE, "T[1]", [TABLE.replace("= i", "= 7")]),
        ("T = [1]\n", "T[-1]", ["T.append(7)"]),
        ("from math import floor as near\n", "near(6.5)", ["from math import pi, ceil as near"]),
        (POINT, "P().size()", [POINT.replace("1", "7")]),
    ],
)
def test_a_changed_name_is_private_to_the_candidate(user, above, value, replies):
    user.write(script(f"{above}@evolve()\n{answer(value)}", "answer()"))
    sources, program = build(user, *replies)
    assert run(sources, program)["answer"]() == 7 and above in sources.whole(program)["main.py"]
    assert fingerprint(splice(sources, sources.original("0"), sources.whole(program))) == fingerprint(program)


def test_a_whole_file_gives_a_readable_patch_and_leaves_the_scorer_alone(user):
    text = script(f"{RATE}{SCALE}@evolve(iterations=RATE)\n{answer('scale(1)')}", "answer() + scale(100)")
    user.write(text)
    reply = text.replace("RATE = 1", "RATE = 7")
    sources, program = build(user, reply)
    copy = SCALE.replace("scale(", "scale_for_answer(").replace("RATE", "RATE_FOR_ANSWER")
    assert program.helpers == {"main.py": ("RATE_FOR_ANSWER = 7\n", copy)} and "iterations=RATE)" in program.code
    assert run(sources, program)["scale"](100) == 100
    assert fingerprint(splice(sources, program, reply)) == fingerprint(program)


@pytest.mark.parametrize(
    "quoted",
    [
        RATE + SCALE,
        "RATE: int = 1\ndef scale(x):\n    return x * RATE\n",
        "RATE = ...\ndef scale(x): ...\n",
        "def scale(x):\n    pass\n",
        "def scale(x):\n    raise NotImplementedError\n",
        "DATA = [1, 2, ...]\n",
        "UNUSED = 2\ndef main():\n    return 9\n",
    ],
)
def test_a_repeated_definition_a_stub_and_an_unused_change_add_nothing(user, quoted):
    user.write(script(f"{RATE}UNUSED = 1\nDATA = [1, 2, 3]\n{SCALE}@evolve()\n{answer(1)}"))
    _, program = build(user, quoted + answer("scale(DATA[2])"))
    assert not program.helpers and "scale(DATA[2])" in program.code


@pytest.mark.parametrize(
    "above, value, score, reply, named",
    [
        ("LOG = []\n", "LOG.append(1)", "LOG", "LOG = [0]\ndef answer():\n    LOG.append(2)", "LOG"),
        (RATE + "def setup():\n    global RATE\n    RATE = 3\n", "RATE", "setup()", "RATE = 2", "RATE"),
        (RATE + "DATA = [RATE]\n", "DATA", "DATA", "RATE = 2", "RATE"),
        (RATE + "LABELS = [RATE]\n", "1", "LABELS", "RATE = 2\n" + answer("LABELS"), "RATE"),
        ("LABELS = [1]\n", "1", "LABELS", "LABELS.append(0)\n" + answer("LABELS"), "LABELS"),
        (TABLE, "T[1]", "0", "T = {5: 5}", "T"),
        (RATE + SCALE, "scale(1)", "0", "def scale(x):\n    x += 1\n    ...", "scale"),
        (POINT, "P().size()", "P()", POINT.replace("1", "7") + answer("P().size() + 1"), "P.size"),
    ],
)
def test_a_change_that_cannot_be_private_is_rejected_by_name(user, above, value, score, reply, named):
    user.write(script(f"{above}@evolve()\n{answer(value)}", score))
    with pytest.raises(RejectedError, match=f"changes `{named}`"):
        build(user, reply)


@pytest.mark.parametrize(
    "old, new, named",
    [
        ("K = 1", "K = 2", "A.K"),
        ("return RATE", "return 5", "A.inner"),
        ("self.n = 1", "self.n = 2", "A.__init__"),
        ("RATE = 1", "RATE = 2", "RATE"),
        ("class A:", "class A(dict):", "A"),
    ],
)
def test_a_method_cannot_rely_on_a_change_to_its_class(user, old, new, named):
    user.write(script(OWNER, "A().f()"))
    with pytest.raises(RejectedError, match=f"changes `{named}`"):
        build(user, OWNER.replace(old, new).replace("* self.n", "* self.n * 2"))


def test_a_sibling_is_noticed_without_its_class_and_an_unused_one_is_dropped(user):
    user.write(script(OWNER, "A().f()"))
    with pytest.raises(RejectedError, match=r"changes `A\.outer`"):
        build(user, "def outer(self):\n    return 2\ndef f(self):\n    return self.outer()")
    sources, program = build(user, OWNER.replace("return 0", "return 9").replace("* self.n", "* 7"))
    assert sources.whole(program)["main.py"] == user.read().replace("* self.n", "* 7")


def test_a_nested_target_cannot_rely_on_a_changed_local(user):
    user.write(
        script(outer := "def outer():\n    k = 1\n    @evolve()\n    def f():\n        return k\n    return f()")
    )
    with pytest.raises(RejectedError, match=r"changes `outer\.k`"):
        build(user, outer.replace("k = 1", "k = 2").replace("return k", "return k + 1"))


@pytest.mark.parametrize(
    "path, text",
    [
        ("x.c", "#define N 1\nint g() {\n  return N;\n}\nint f() {\n  // {0}\n  return g() + 5;\n  // {1}\n}\n"),
        ("x.c", "int f() {\n  int N = 1;\n  // {0}\n  return N + 5;\n  // {1}\n}\n"),
        ("x.py", "N = 1\n# {0}\ndef f():\n    return N + 5\n# {1}\n"),
    ],
)
def test_a_marked_block_cannot_rely_on_a_change_around_it(user, path, text):
    text = text.replace("{0}", "EVOLVE-BLOCK-START").replace("{1}", "EVOLVE-BLOCK-END")
    user.write(script("pass"))
    user.write(text, path)
    assert "6" in build(user, text.replace("5", "6"), targets=[path])[1].code
    with pytest.raises(RejectedError, match="changes `N`"):
        build(user, text.replace("5", "6").replace("1", "2"), targets=[path])


def test_a_target_cannot_rely_on_a_change_to_another_targets_file(user):
    user.write(lib := f"from evolve import evolve\n{RATE}@evolve()\ndef other():\n    return 1\n", "lib.py")
    user.write(script(f"import lib\n@evolve()\n{answer('lib.RATE + lib.other()')}"))
    assert "return 2" in build(user, {"lib.py": lib.replace("return 1", "return 2")})[1].code
    with pytest.raises(RejectedError, match=r"changes `RATE` in lib\.py"):
        build(user, {"lib.py": lib.replace("1", "2")})


def test_a_part_of_a_class_and_a_shared_new_helper_are_no_change_to_another_file(user):
    user.write("from evolve import evolve\n" + OWNER, "lib.py")
    user.write(script(f"from lib import A\n@evolve()\n{answer('A().f()')}"))
    new = "def seven():\n    return 7\n"
    part = "class A:\n    def f(self):\n        return 2\n"
    _, program = build(user, {"lib.py": new + part, "main.py": new + answer("A().f() * seven()")})
    assert program.helpers == {"main.py": (new,)}


@pytest.mark.parametrize(
    "change",
    ["lib.py\n<<<<<<< SEARCH\n{0} = 1\n=======\n{0} = 2\n>>>>>>> REPLACE\n", "```python\n# lib.py\n{0} = 2\n```\n"],
)
def test_a_reply_cannot_rely_on_its_change_to_a_file_without_targets(user, change):
    user.write(f"OTHER = 1\n{RATE}{SCALE}", "lib.py")
    user.write(script(f"import lib\n@evolve()\n{answer(1)}"))
    project, code = user.load()[1], {"": answer("lib.scale(2)")}
    require_no_edit_elsewhere(project, project.sources.original("0"), code, parse_reply(change.format("OTHER")))
    with pytest.raises(RejectedError, match=r"changes `RATE` in lib\.py"):
        require_no_edit_elsewhere(project, project.sources.original("0"), code, parse_reply(change.format("RATE")))


@pytest.mark.parametrize("fences", [["RATE = 7"], ["RATE = 7\nK = 0", "K = 0\n" + answer("RATE + K")]])
def test_a_constant_in_a_fence_of_its_own_counts(user, fences):
    user.write(script(f"{RATE}@evolve()\n{answer('RATE')}"))
    sources, original = build(user)
    code = extract_code(sources, original, parse_reply("\n".join(map(fenced, fences))))
    assert run(sources, splice(sources, original, code))["answer"]() == 7


def test_an_edit_block_may_change_a_constant_outside_the_target(user, model):
    user.write(script(f"{RATE}{SCALE}@evolve()\n{answer('scale(1)')}", "-abs(answer() - scale(7))"))
    model.script(edit("RATE = 1", "RATE = 7"))
    assert user.run(workers=1).best.metrics == {"fitness": 0} and user.candidates()[0].applied_by == "aider"
