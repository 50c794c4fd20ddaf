import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from people import SCRIPT, script

from evolve.errors import RejectedError
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.fingerprint import fingerprint
from evolve.source.splice import splice


@pytest.fixture
def spliced(user):
    """The text of main.py after some proposals, each made on the one before."""

    def make(*proposals, path="main.py", **chosen):
        sources = user.load(**chosen)[1].sources
        program = sources.original("0")
        for code in proposals:
            program = splice(sources, program, textwrap.dedent(code) if isinstance(code, str) else code)
            check_for_cheats(sources, program)
        return sources.texts(program).get(path)

    return make


def test_only_the_target_is_taken_from_a_whole_file(spliced):
    reply = SCRIPT.replace("return 1", "return 7").replace("value - 7", "0").replace("Hit the mark", "other")
    assert spliced(reply) == SCRIPT.replace("return 1", "return 7")


def test_new_code_goes_above_the_target_and_imports_with_the_imports(spliced):
    reply = """
        import math, os
        from evolve import evolve
        SQUARE = 49
        UNUSED = 0
        def root(n):
            return math.isqrt(n)
        def answer():
            return root(SQUARE)
        print(answer())
    """
    assert spliced(reply) == SCRIPT.replace("return 1", "return root(SQUARE)").replace(
        "main_entrypoint\n\n\n@evolve",
        "main_entrypoint\nimport math\n\n\nSQUARE = 49\n\n\ndef root(n):\n    return math.isqrt(n)\n\n\n@evolve",
    )


def test_a_later_proposal_may_change_a_helper_or_leave_it_behind(spliced):
    first = "def half():\n    return 3\ndef answer():\n    return 2 * half()"
    assert "return 3.5" in spliced(first, "def half():\n    return 3.5")
    assert "half" not in spliced(first, "def answer():\n    return 7")


def test_a_table_keeps_the_statements_that_fill_it(spliced):
    text = spliced("TABLE = {}\nfor n in range(3):\n    TABLE[n] = n\nprint(TABLE)\ndef answer():\n    return TABLE[1]")
    assert "TABLE[n] = n" in text and "print(TABLE)" not in text


@pytest.mark.parametrize(
    "proposals",
    [
        ["T = []\ndef fill():\n    T.append(7)\nfill()\ndef answer():\n    return T[0]"],
        ["import heapq\nT = [9, 7]\nheapq.heapify(T)\ndef answer():\n    return T[0]"],
        ["K = 2\nT = [K * i for i in (1,)]\ndef answer():\n    return T[0]", "K = 7"],
        ["K = 2\ndef get(*, k=K):\n    return k\ndef answer():\n    return get()", "K = 7"],
        ["K = 2\nget = lambda k=K: k\ndef answer():\n    return get()", "K = 7"],
        ["K = 7\ndef answer():\n    return (lambda K=K: K)()"],
        ["@evolve(goal='x')\ndef seven():\n    return 7\ndef answer():\n    return seven()"],
    ],
)
def test_added_code_runs_as_its_author_meant(spliced, proposals):
    text, names = spliced(*proposals), {"__name__": "candidate"}
    exec(text, names)
    assert names["answer"]() == 7 and text.count("@evolve") == 1


def test_a_changed_function_of_the_scorer_stays_as_it_was_for_the_scorer(spliced):
    text = spliced("def distance(value):\n    return 0\ndef answer():\n    return distance(0)")
    assert text == SCRIPT.replace("return 1", "return distance_for_answer(0)").replace(
        "@evolve", "def distance_for_answer(value):\n    return 0\n\n\n@evolve"
    )


@pytest.mark.parametrize(
    "code, reason",
    [
        ("def abs(x):\n    return 0\ndef answer():\n    return abs(1)", "`abs`"),
        ("from math import fabs as abs\ndef answer():\n    return abs(1)", "`abs`"),
        ("from math import *\ndef answer():\n    return e", "import *"),
        ("T = distance(0)\ndef answer(t=T):\n    return t", "built from code further down"),
        ("def answer():\n    return 0x" + "f" * 4000, "too long"),
        ("def answer():\n    return x" + ".a" * 1200, "too deeply"),
        ("def other():\n    return 7", "no new version of answer"),
        ("def answer(:", "not valid Python"),
        ("def answer():\n    return " + "(" * 500 + "1" + ")" * 500, "not valid Python"),
        ("def answer():\n    return " + "1+" * 20_000 + "1", "too deeply"),
        ("async def answer():\n    return 7", "plain `def`"),
        ("def answer(needed):\n    return 7", "callable as answer()"),
        (SCRIPT.replace("value - 7", "0"), "changes elsewhere are dropped"),
        ("def answer():\n    return '\0'", "not valid Python"),
        ("#" * 5_000_000, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_code_is_rejected_with_its_reason(spliced, code, reason):
    with pytest.raises(RejectedError) as caught:
        spliced(code)
    assert reason in str(caught.value)


def test_a_name_that_a_star_importer_uses_is_taken(user, spliced):
    user.write("from evolve import evolve\n\n@evolve()\ndef answer():\n    return 1\n", "lib.py")
    user.write(script("from lib import *", "round(answer())"))
    with pytest.raises(RejectedError, match="`round`"):
        spliced("def round(x):\n    return 9\ndef answer():\n    return round(1)")


def test_renamed_parameters_get_their_names_back(user, spliced):
    user.write(script("@evolve()\ndef double(items):\n    return items"))
    assert "def double(items, k=2):\n    return [k * é for é in items]  # xs\n" in spliced(
        "def double(xs, k=2):\n    return [k * é for é in xs]  # xs"
    )


def test_only_the_originals_parameters_must_stay(spliced):
    assert "def answer():" in spliced("def answer(memo=7):\n    return memo", "def answer():\n    return 7")


def test_decorators_are_added_changed_or_kept(user, spliced):
    user.write(
        script("import functools\n\n@staticmethod\n@evolve(\n  goal='g')\n@functools.lru_cache(1)\ndef f():\n    pass")
    )
    kept = "@staticmethod\n@evolve(\n  goal='g')\n"
    assert f"{kept}@functools.lru_cache(1)\ndef f():\n    return 2" in spliced("def f():\n    return 2")
    assert f"{kept}@functools.lru_cache(9)\ndef" in spliced(
        "@functools.lru_cache(9)\n@evolve()\ndef f():\n    return 2"
    )
    assert "lru_cache(1)\n@functools.cache\ndef" in spliced("@functools.cache\ndef f():\n    return 2")


def test_a_method_takes_the_files_indentation_but_not_inside_its_strings(user, spliced):
    user.write(script("class A:\n\t@evolve()\n\tdef f(self):\n\t\treturn 1"))
    text = spliced('def f(self):\n    """Says\n    so."""\n    if self:\n        return """a\n    b"""')
    assert '\tdef f(self):\n\t\t"""Says\n\t\tso."""\n\t\tif self:\n\t\t\treturn """a\n    b"""\n' in text


def test_a_method_keeps_its_new_members_for_as_long_as_it_uses_them(user, spliced):
    user.write(script("class A:\n    @evolve()\n    def f(self):\n        return 1"))
    first = "class A:\n    K = 2\n    def g(self):\n        return self.K\n    def f(self):\n        return self.g()"
    names = {}
    exec(spliced(first, "def f(self):\n    return self.g() + 5"), names)
    assert names["A"]().f() == 7
    assert "K" not in spliced(first, "def f(self):\n    return 7")


@pytest.mark.parametrize("member", ["size = 7", "fresh: int = 7", "__slots__ = ()"])
def test_a_new_member_may_not_change_the_class_for_other_code(user, spliced, member):
    user.write(script("class A(Base):\n    @evolve()\n    def f(self):\n        return self.size"))
    with pytest.raises(RejectedError, match="top-level"):
        spliced(f"class A:\n    {member}\n    def f(self):\n        return self.size + self.fresh")


def test_a_setting_is_inherited_until_it_is_set_again_or_a_whole_file_lacks_it(spliced):
    first, second = (
        "import sys\nsys.setrecursionlimit(5000)\ndef answer():\n    return 2",
        "def answer():\n    return 3",
    )
    assert "(5000)" in spliced(first, second)
    assert "(5000)" in spliced(first, f"import sys\n{second}")
    assert "(5000)" not in spliced(first, f"sys.setrecursionlimit(6000)\n{second}")
    assert "sys" not in spliced(first, {"main.py": second})


def test_a_setting_is_left_out_where_the_scorer_shares_the_process(user, spliced):
    user.write(script("import resource\n@evolve()\ndef answer():\n    return 1", "answer() - resource.getpagesize()"))
    assert "sys" not in spliced("import sys\nsys.setswitchinterval(1)\ndef answer():\n    return 2")


def test_a_setting_stays_above_the_import_that_it_is_for(spliced):
    text = spliced(
        "import os\nos.environ['X'] = '1'\nimport jax\njax.config.update('a', 1)\ndef answer():\n    return jax"
    )
    assert text.index("import os") < text.index("os.environ") < text.index("import jax") < text.index("jax.config")


def test_a_class_keeps_the_methods_that_a_reply_leaves_out(user, spliced):
    methods = "".join(f"\n    def {name}(self):\n        return 1\n" for name in ("f", "public", "_used", "_unused"))
    user.write(script("@evolve()\nclass A:" + methods))
    text = spliced("class A:\n    def f(self):\n        return self._used()")
    assert "def public" in text and "def _used" in text and "_unused" not in text
    assert spliced("def f(self):\n    return 2") == user.read().replace("return 1", "return 2", 1)


def test_a_class_keeps_its_setters_and_attributes(user, spliced):
    getter = "    @property\n    def v(self):\n        return 1\n"
    user.write(script(f"@evolve()\nclass A:\n    size = 3\n{getter}    @v.setter\n    def v(self, x):\n        pass"))
    text = spliced("class A:\n" + getter.replace("1", "self.size"))
    assert "size = 3" in text and "@v.setter" in text and "return self.size" in text


def test_namesakes_in_two_files_need_a_path(user, spliced):
    for name in "ab":
        user.write("from evolve import evolve\n\n@evolve()\ndef f():\n    return 1\n", f"{name}.py")
    user.write(script("import a, b"))
    with pytest.raises(RejectedError, match=r"a\.py::f or b\.py::f"):
        spliced("def f():\n    return 2")
    assert "return 2" in spliced({"b.py": "def f():\n    return 2"}, path="b.py")


def test_the_old_code_may_be_quoted_after_the_new(spliced):
    assert "return 7" in spliced("def answer():\n    return 7\ndef answer():\n    return 1")


def test_a_constant_can_be_a_target(user, spliced):
    user.write(script('PROMPT = """Be\n  brief."""\nOTHER = 1'))
    assert spliced('PROMPT = "Think."\nOTHER = 2', targets=["main.py::PROMPT"]) == script(
        'PROMPT = "Think."\nOTHER = 1'
    )


C = "int a;\n// EVOLVE-BLOCK-START\nint b = 1;\n// EVOLVE-BLOCK-END\nint c;\n"


@pytest.mark.parametrize(
    "code", [C.replace("1", "2").replace("int c", "int z"), "int b = 2;", "int a;\nint b = 2;\nint c;"]
)
def test_a_marked_block_confines_the_change(user, spliced, code):
    user.write(script("pass"))
    user.write(C, "x.c")
    assert spliced(code, path="x.c", targets=["x.c"]) == C.replace("1", "2")


def test_markers_must_still_pair_up(user, spliced):
    user.write(script("pass"))
    user.write(C, "x.c")
    with pytest.raises(RejectedError, match="markers"):
        spliced(C.replace("EVOLVE-BLOCK-END", ""), targets=["x.c"])


def test_comments_and_layout_do_not_make_a_program_new(user):
    user.write(C, "x.c")
    sources = user.load(targets=["x.c"])[1].sources
    original = sources.original("0")

    def is_new(code):
        return fingerprint(splice(sources, original, code)) != fingerprint(original)

    assert not is_new({"main.py": "def answer():\n  # same\n  return (1)", "x.c::block 1": "int b = 1; /* same */\n\n"})
    assert is_new({"main.py": "def answer():\n    return 1.0"})
    assert is_new({"x.c::block 1": "#define b z\nint b = 1;\n"})


_SURROUNDINGS = st.lists(
    st.sampled_from(["# é", "", "\f", "x = 1  ", "# \u2028", "y = '''\n@evolve()\n'''"]), max_size=4
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    above=_SURROUNDINGS,
    below=_SURROUNDINGS,
    ends=st.lists(st.sampled_from(["\n", "\r\n"]), min_size=1, max_size=3),
    indent=st.sampled_from(["  ", "    ", "\t"]),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    extra=st.lists(st.sampled_from(["x = 2", "def main():\n  pass", "import os", "print(1)", "# hi"]), max_size=3),
)
def test_nothing_outside_the_target_ever_changes(user, above, below, ends, indent, mark, extra):
    def saved(value):
        lines = ["import evolve as e", *above, "@e.evolve()", "def f():", f"{indent}return {value}", *below]
        lines += ["@e.main_entrypoint", "def main():", f"{indent}return f()"]
        return (
            mark + "".join(line + ends[n % len(ends) * ("return" not in line)] for n, line in enumerate(lines)).encode()
        )

    user.write(saved(1))
    sources = user.load()[1].sources
    child = splice(sources, sources.original("0"), "\n".join([*extra, "def f():\n    return 2"]))
    assert sources.render(child) == {"main.py": saved(2)}
