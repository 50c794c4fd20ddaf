import ast
import dataclasses
import datetime
import math
from collections import Counter, OrderedDict, deque
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolve.scorers.function.instrument import instrument
from evolve.scorers.function.sandboxed.messages import RefusalError, Secrets, extract_cause
from evolve.scorers.function.sandboxed.metrics import compute_complexity
from evolve.scorers.function.sandboxed.values import Tolerance, ValueSnapshotter, describe_difference, format_snapshot
from evolve.source.definition import restore_annotations, restore_docstring
from evolve.source.document import Document
from evolve.source.target_file import index_definitions, resolve_numbered_name


@dataclasses.dataclass
class Point:
    x: float
    label: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(slots=True)
class Slotted:
    items: list


class Agreeable:
    def __eq__(self, other):
        return True


def cycle():
    ring = [1]
    ring.append(ring)
    return ring


def failing():
    yield 1
    raise KeyError


def differs(new, old):
    return describe_difference(
        ValueSnapshotter().snapshot(new, "it"), ValueSnapshotter().snapshot(old, "it"), "it", Tolerance.for_magnitude(1)
    )


FRAME = pd.DataFrame({"a": [1, 2], "b": [0.5, math.nan]})


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (0.1 + 0.2, 0.3),
        (0, 0.0),
        (math.nan, math.nan),
        (np.float64(2.5), 2.5),
        ({2, 1, 8}, {8, 1, 2}),
        (np.array([0.1 + 0.2, math.nan]), np.array([0.3, math.nan])),
        (np.float32([1.000001]), np.float32([1])),
        (FRAME.copy(), FRAME),
        (Point(0.1 + 0.2), Point(0.3)),
        (map(abs, [-1]), (each for each in [1])),
        (cycle(), cycle()),
    ],
)
def test_these_are_the_same(new, old):
    assert differs(new, old) is None


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (1.0, 1),
        (True, 1),
        (np.int64(1), 1),
        (1.00001, 1.0),
        (2**53 + 1, 2**53),
        ((1,), [1]),
        ({"b": 1, "a": 1}, {"a": 1, "b": 1}),
        (Counter(a=1), {"a": 1}),
        (OrderedDict(a=1), {"a": 1}),
        (deque([1], 5), deque([1])),
        ([[0]] * 2, [[0], [0]]),
        (Agreeable(), 1),
        (Point(1, "a"), Point(1, "b")),
        (Slotted([1]), Slotted([2])),
        (Decimal("1.0"), Decimal("1.00")),
        (datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1)),
        (np.zeros(2, "int32"), np.zeros(2, "int64")),
        (np.zeros((1, 2)), np.zeros(2)),
        (FRAME.set_axis([1, 2]), FRAME),
        (FRAME[["b", "a"]], FRAME),
        (FRAME.fillna(0), FRAME),
        (FRAME["a"].rename("c"), FRAME["a"]),
        ([1], iter([1])),
        (iter([1]), failing()),
    ],
)
def test_these_differ(new, old):
    assert "where the original's is" in differs(new, old)


def test_a_difference_deep_in_a_large_value_is_named_by_its_place():
    old = {"rows": [Point(number) for number in range(100)]}
    new = {"rows": [*old["rows"][:70], Point(0), *old["rows"][71:]]}
    assert differs(new, old).startswith("it['rows'][70] is Point(label='', x=0), where")


@settings(max_examples=30)
@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=3), max_leaves=5
    )
)
def test_plain_values_are_shown_as_python_writes_them(value):
    assert format_snapshot(ValueSnapshotter().snapshot(value, ""), 10_000) == repr(value)


def test_instrumenting_leaves_every_layout_of_a_function_valid():
    source = (
        "from __future__ import annotations\r\n"
        "def short(é): 'Doc'; return é\r\n"
        "if True:\r\n"
        "\tclass Box:\r\n"
        "\t\t@staticmethod\r\n"
        "\t\tasync def inner(next):\r\n"
        "\t\t\t'''Doc'''\r\n"
        "\t\t\t@print\r\n"
        "\t\t\tdef nested(): pass"
    )
    tree = ast.parse(instrument(Document("a.py", source.encode()), {0: "short", 1: "Box.inner"}, "a"))
    functions = [node for node in ast.walk(tree) if getattr(node, "name", "") in ("short", "inner")]
    assert [(ast.get_docstring(node), "record_call()" in ast.unparse(node.body[1])) for node in functions] == [
        ("Doc", True)
    ] * 2


def test_dropping_words_for_the_reader_is_no_simplification():
    kind = 'def total(prices: list[int]) -> int:\n    """Sum."""\n    return sum(prices)  # All.'
    assert compute_complexity(ast.parse(kind)) == compute_complexity(ast.parse("def t(p): return sum(p)"))


def test_a_rewrite_without_a_docstring_gets_the_originals():
    original = 'def f(x):\n    """One.\n\n    Two.\n    """\n    return x\n'
    assert restore_docstring("def f(x):\n    # Why.\n    return +x\n", original) == original.replace(
        "    return x", "    # Why.\n    return +x"
    )


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("  @fast\n  def f(x, y={1: 2}): return x  # One: two\n", True),
        ("  def f(x: str, y={1: 2}):\n    return x\n", True),
        ("  def f(x: str, y: dict = {1: 2}) -> str:\n    return x\n", False),
        ("  def f(x, y={1: 2}, z=3):\n    return x\n", False),
    ],
)
def test_a_rewrite_that_drops_annotations_gets_the_originals(new, kept):
    header = "  def f(\n    x: 'é', y: dict = {1: 2},\n  ) -> int"
    bare = new[new.index("  def") : new.find("):") + 1]
    assert restore_annotations(new, f"{header}:\n    return +x\n") == (new.replace(bare, header) if kept else new)


def test_a_propertys_name_means_its_getter():
    source = "class A:\n  @property\n  def x(s): 1\n  @x.setter\n  def x(s, v): 2\ndef f(): 1\ndef f(): 2"
    found = index_definitions(ast.parse(source))
    assert [resolve_numbered_name(found, name) for name in ("A.x", "A.x#2", "f")] == ["A.x", "A.x#2", "f#2"]


def test_a_failures_cause_is_the_first_of_its_marked_lines():
    assert (
        extract_cause("a.py:2: in f\nE   assert [1] == [2]\nE     \nE     Use -v to get more diff")
        == "assert [1] == [2]"
    )


def test_a_secret_is_hidden_even_where_it_was_cut_short(monkeypatch):
    monkeypatch.setenv("TOKEN", token := "".join(f"{number:x}" for number in range(200)))
    assert Secrets(["TOKEN"]).redact(f"url={token[:130]}... and {token[-40:]}") == "url=[hidden]... and [hidden]"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("STATS.calls += 1", "pass", "the global `STATS`"),
        ("Stats.made += 1", "pass", "the global `Stats.made`"),
        ("open('a.txt', 'w').write('x')", "open('b.txt', 'w').write('x')", "what it writes to files"),
        ("open('a', 'w').write('x'); os.replace('a', 'b')", "open('b', 'w').write('y')", "b'y' to"),
        ("os.remove('subject.py')", "pass", "the removal of"),
        ("raise Refused(code=4)", "raise Refused(code=5)", "what the exception holds"),
        ("logging.warning('late')", "pass", "what it logs"),
        ("return (each for each in items)", "return iter(list(items))", "what is left of its input"),
        ("return list(SEEN)", "return SEEN", "the very object"),
    ],
)
def test_effects_beside_the_result_count_too(pair, old, new, words):
    module = (
        "import logging, os\nclass Stats:\n    made = calls = 0\nSTATS, SEEN = Stats(), []\n"
        "class Refused(Exception):\n    def __init__(self, code):\n        self.code = code\n"
        "    __str__ = object.__repr__\ndef f(items):\n    {}\n"
    )
    with pytest.raises(RefusalError, match=words):
        pair(module.format(old), module.format(new), "(iter([1, 2]),)").compare()
