"""The built-in proposer's blind mutation, which it uses when it has no samples."""

import ast
import asyncio
import os
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolve.errors import InvalidConfigError, RejectedError
from evolve.program import Program, Target
from evolve.proposers.base import ProposalRequest
from evolve.proposers.builtin import BuiltinProposer
from evolve.source.syntax import parse

ID = "main.py::f"


def request_for(targets, rng, *, kind="function", others=(), parents=()):
    listed = [Target(path=id.partition("::")[0], name=id.partition("::")[2], kind=kind) for id in targets]
    return ProposalRequest(
        id="child",
        project=SimpleNamespace(targets=tuple(listed)),
        parent=Program(id="parent", parents=parents, targets=targets),
        others=tuple(Program(id="other", targets={ID: text}) for text in others),
        rng=rng,
    )


def proposals(targets, count, *, seed=0, **keywords):
    async def ask():
        proposer, rng = BuiltinProposer(), random.Random(seed)
        return [await proposer.propose(request_for(targets, rng, **keywords)) for _ in range(count)]

    return asyncio.run(ask())


def children(text, count=200, **keywords):
    return [proposal.code[ID] for proposal in proposals({ID: text}, count, **keywords)]


def search(text, score, count, seed):
    """Run a hill climb, and return the best code and its score. A tie goes to the shorter program."""

    async def climb():
        proposer, rng = BuiltinProposer(), random.Random(seed)
        best, best_score = text, score(define(text))
        for _ in range(count):
            child = (await proposer.propose(request_for({ID: best}, rng))).code[ID]
            with np.errstate(all="ignore"):
                child_score = score(define(child))
            if (child_score, -len(child)) > (best_score, -len(best)):
                best, best_score = child, child_score
        return best, best_score

    return asyncio.run(climb())


def define(text, **names):
    exec(textwrap.dedent(text), names)
    return names["f"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("wanted", [42, -7.5, 30_000])
def test_a_constant_is_tuned_at_any_scale(wanted, seed):
    _, score = search("def f():\n    return 10\n", lambda f: -abs(f() - wanted), 300, seed)
    assert score > -0.02 * abs(wanted)


@pytest.mark.parametrize("seed", range(3))
def test_a_formula_uses_an_unused_argument_and_stays_readable(seed):
    a, b = np.random.default_rng(0).uniform(1, 10, (2, 50))
    text, score = search("def f(a, b):\n    return a\n", lambda f: -np.abs(f(a, b) - a * b).mean(), 400, seed)
    assert score > -0.5 * np.abs(a - a * b).mean()
    assert "b" in text.partition("return")[2].replace("abs", "") and len(text) < 200


def test_the_simplest_formulas_are_one_step_away():
    formulas = {child.partition("return ")[2].strip() for child in children("def f(a, b):\n    return a\n", 500)}
    assert {"a + b", "a - b", "a * b", "a / b", "b", "-a", "a ** 2"} <= formulas


def test_a_formula_stays_bounded_with_no_selection_at_all():
    async def grow():
        proposer, rng, text = BuiltinProposer(), random.Random(0), "def f(a, b):\n    return a - b\n"
        for _ in range(500):
            text = (await proposer.propose(request_for({ID: text}, rng))).code[ID]
            yield len(text)

    async def longest():
        return max([length async for length in grow()])

    assert asyncio.run(longest()) < 400


def test_proposals_differ_from_their_parent_and_from_each_other():
    text = "def f(a, b):\n    return a - b\n"
    found = proposals({ID: text}, 300)
    assert len({text, *(proposal.code[ID] for proposal in found)}) == 301
    assert all(proposal.idea and "\n" not in proposal.idea for proposal in found)


def test_a_seed_repeats_whatever_the_hash_order():
    script = "from test_mutations import *; print(children('def f(a, b, c):\\n    d = a * 2\\n    return d-b\\n', 50))"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=Path(__file__).parent, env={**os.environ, "PYTHONHASHSEED": order}
        )
        for order in ("1", "2")
    }
    assert len(outputs) == 1


def test_all_but_the_expressions_is_kept_byte_for_byte():
    head = '''\
    @cache(size=128)  # 3 é
    def f(self, a: float, b: Annotated[int, 5] = 7) -> Literal[1]:
        """Scores 2 things."""
        naïve: Annotated[float, 9]   =   '''
    for child in children(head + "a * 2  # 4 times\n        return naïve - a  # done\n"):
        assert child.startswith(head)
        assert re.fullmatch(r"[^#\n]+  # 4 times\n        return [^#\n]+  # done\n", child.removeprefix(head))


def test_comments_inside_a_long_expression_survive():
    text = "def f(a, b):\n    return (\n        a * 2  # first\n        - b / 3  # second\n        + 1\n    )\n"
    for child in children(text):
        assert re.findall("#.*", child) == ["# first", "# second"]
        parse(child)


RUNNABLE = {
    "arrays": ("def f(a, b):\n    return a - 2 * b * (b > 3)\n", (2, np.arange(1.0, 6.0))),
    "branches": (
        "def f(a, b):\n    if a > b:\n        c = a - b\n        return c * 2\n    d = b / a\n    return d + 1\n",
        (2.5, 7.25),
    ),
    "loop": (
        "def f(values, weight):\n    total = 0.0\n    for i in range(len(values)):\n"
        "        scaled = values[i] * weight\n        total += scaled / 2\n    return total - weight\n",
        ([1.5, 2.25], 3.125),
    ),
    "strings": (
        "def f(name, size):\n    label = name + '-' * 3\n    return f'{label} {size + 1}', len(name) * 0.5 - size\n",
        ("box", 4.5),
    ),
    "attributes": (
        "def f(jobs, now):\n    return max(jobs, key=lambda job: job.weight / (job.due - now))\n",
        ([SimpleNamespace(weight=2.5, due=9.75)], 1.125),
    ),
    "comprehension": (
        "def f(values, cut):\n    return sum([x * 2 for x in values if x > cut]) / 3\n",
        ([1.5, 4.25], 0.75),
    ),
    "counts": ("def f(n):\n    size = n + 1\n    return [0] * size + list(range(size))[:2]\n", (3,)),
}


@pytest.mark.parametrize(("text", "arguments"), RUNNABLE.values(), ids=RUNNABLE)
def test_proposals_run_unless_they_divide_by_zero(text, arguments):
    ran = 0
    for child in children(text):
        with np.errstate(all="ignore"):
            try:
                define(child)(*arguments)
            except ZeroDivisionError:
                continue
        ran += 1
    assert ran >= 190


def test_a_function_that_returns_int_gets_no_fraction():
    for child in children("def f(a: int, b: int) -> int:\n    return a - 2 * b\n"):
        assert isinstance(define(child)(3, 5), int)


def test_what_ends_a_loop_is_left_alone():
    loop = "def f(n, x):\n    while n != 0:\n        step = 1\n        n -= step\n"
    assert all(child.startswith(loop) for child in children(loop + "        x = x * 2\n    return x\n"))


def test_arguments_of_other_functions_keep_their_type_and_sign_and_seeds_stay():
    text = "def f():\n    return dict(depth=3, rate=0.1, shift=-2, scale=True, random_state=0)\n"
    found = [define(child)() for child in children(text)]
    for values in found:
        assert [type(value) for value in values.values()] == [int, float, int, bool, int]
        assert values["depth"] > 0 and values["rate"] > 0 and values["shift"] < 0
    assert [key for key in found[0] if len({values[key] for values in found}) == 1] == ["random_state"]


def test_a_constant_changes_its_numbers_only():
    found = {tuple(define(child).items()) for child in children("f = {'top 3': 0.5, 7: 2}\n", 30, kind="constant")}
    assert len(found) > 20
    assert {tuple(key for key, _ in items) for items in found} == {("top 3", 7)}


def test_a_class_changes_in_its_methods_and_attributes():
    text = "class f:\n    rate = 0.5\n\n    def step(self, x):\n        return x * self.rate\n"
    found = [define(child)() for child in children(text, kind="class")]
    assert any(instance.rate != 0.5 for instance in found)
    assert any(instance.rate == 0.5 and instance.step(3.0) != 1.5 for instance in found)


def test_parts_of_other_programs_are_borrowed_if_their_names_are_in_scope():
    other = "def f(a, b):\n    c = a * 777\n    return c * 888 + b\n"
    found = "".join(children("def f(a, b):\n    return a - b\n", 400, others=[other]))
    assert "a * 777" in found
    assert not re.search(r"\bc\b", found)


def test_targets_change_alone_and_together():
    targets = {"a.py::f": "def f(x):\n    return x * 2\n", "b.py::g": "def g(y):\n    return y + 1\n"}
    assert {tuple(proposal.code) for proposal in proposals(targets, 100)} == {("a.py::f",), ("b.py::g",), (*targets,)}


def test_text_changes_in_its_numbers_only():
    template = 'int32_t x2 = {} - y*{}f; /* 5 */\nprintf("%3d", 0x1F, 007, v1.2.3); // 6\n#define N {}\n# 8\n'
    pattern = re.escape(template).replace(r"\{\}", "{}").format(r"(\d+)", r"([\d.e+-]+)", r"(\d+)")
    found = [re.fullmatch(pattern, child) for child in children(template.format(3, 0.5, 64), 50, kind="text")]
    assert all(found)
    assert all(len({match[group] for match in found}) > 3 for group in (1, 2, 3))


@pytest.mark.parametrize(
    ("text", "kind"),
    [('def f(s):\n    """Top 3."""\n    return s.strip()\n', "function"), ("f = 'v 2'\n", "constant"), ("Hi", "text")],
)
def test_targets_with_nothing_to_change_ask_for_a_model(text, kind):
    with pytest.raises(InvalidConfigError, match=r"(?s)main\.py::f.*Use a model"):
        children(text, 1, kind=kind)


def test_a_later_parent_with_nothing_to_change_does_not_end_the_run():
    with pytest.raises(RejectedError):
        children("def f(s):\n    return s.size\n", 1, parents=("original",))


def test_a_very_deep_expression_is_refused_by_name():
    with pytest.raises(InvalidConfigError, match="nested too deeply"):
        children("def f(a):\n    return " + " + ".join(["a"] * 1100) + "\n", 1)


FORMS = ["{} + {}", "({})*({})", "({} -\n {})", "({}) ** ({})", "({}) < ({})", "max({}, {})", "(({})if({})else 1)"]
FORMS += ["(-({}) or not({}))", "g({}, k=({}))", "[{} for a in({})]", "({}) << ({})", "({}).real / ({})", "(({}), {})"]
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "é", "2", "0", "0.5", "1e308", "True", "'#'", "a.x", "b[0]"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS, st.integers(0, 100))
def test_every_proposal_is_a_function_of_the_same_shape(expression, seed):
    text = f"def f(a, b, é):\n    c = {expression}\n    return(c-1)*2\n"
    for child in children(text, 15, seed=seed):
        (function,) = parse(child).body
        assert [type(statement) for statement in function.body] == [ast.Assign, ast.Return]
