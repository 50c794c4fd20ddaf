"""The check of a leader, and the calls that need more than plain arguments."""

import random

import pytest

from evolve.scorers.function.sandboxed.inputs.further import FurtherInputs
from evolve.scorers.function.sandboxed.inputs.resize import Resizer
from evolve.scorers.function.sandboxed.messages import (
    CheckReport,
    RefusalError,
)
from evolve.scorers.function.sandboxed.new_code import find_new_lines
from evolve.scorers.function.sandboxed.processes import MAY_FORK

WINDOWS = "def f(xs):\n    return [sum(xs[at : at + 2]) for at in range(len(xs) - 1)]"
RUNNING = """
    def f(xs):
        if {}:
            return [sum(xs[at : at + 2]) for at in range(len(xs) - 1)]
        total, found = xs[0], []
        for at in range(1, len(xs)):
            total += xs[at]
            found.append(total)
            total -= xs[at - 1]
        return found
"""
FLOATS = "([1.0, 2.0, 3.0, 4.0, 5.0],)"
RELIANCES = {
    "RecursionError": (
        "def f(chain, at):\n    while at in chain:\n        at = chain[at]\n    return at",
        "def f(chain, at):\n    return f(chain, chain[at]) if at in chain else at",
        "({0: 1, 1: 2}, 0)",
    ),
    "nested 1,500 deep": (
        "def f(node):\n    while node['next']:\n        node = node['next']\n    return node['size']",
        "def f(node):\n    return f(node['next']) if node['next'] else node['size']",
        "({'size': 1, 'next': {'size': 2, 'next': None}},)",
    ),
    "innermost part": (
        "def f(text):\n    return text.strip('()')",
        "def f(text):\n    return f(text[1:-1]) if text[:1] + text[-1:] == '()' else text.strip('()')",
        "('(1)',)",
    ),
    "one NaN spoils": (WINDOWS, RUNNING.format("not xs"), FLOATS),
    "one huge value spoils": (WINDOWS, RUNNING.format("any(x != x for x in xs)"), FLOATS),
    "raises TypeError": (
        "from typing import Callable\ndef f(xs, key: Callable):\n    return key(0) in [key(x) for x in xs]",
        "from typing import Callable\ndef f(xs, key: Callable):\n    return key(0) in {key(x) for x in xs}",
        "([1, 2], abs)",
    ),
    "where subject.RATE is 3": (
        "RATE = 2\ndef set_rate(n):\n    global RATE\n    RATE = n\ndef f(x):\n    return x * RATE",
        "RATE = 2\ndef set_rate(n):\n    global RATE\n    RATE = n\n_RATE = RATE\ndef f(x):\n    return x * _RATE",
        "(5,)",
    ),
    "changed and passed again": (
        "def f(xs):\n    return sum(xs)",
        "LAST = [None, 0]\ndef f(xs):\n    if xs is not LAST[0]:\n        LAST[:] = xs, sum(xs)\n    return LAST[1]",
        "([1, 2],), ([3, 4],)",
    ),
    "later tasks finish first": (
        "async def put(log, x):\n    log.append(x)\nasync def f(log, xs):\n    for x in xs:\n        await put(log, x)",
        "import asyncio\nasync def put(log, x):\n    log.append(x)\n"
        "async def f(log, xs):\n    await asyncio.gather(*(put(log, x) for x in xs))",
        "([], [1, 2])",
    ),
    "first call of a mock raises OSError": (
        "def f(get):\n    try:\n        return get()\n    except OSError:\n        return get()",
        "def f(get):\n    return get()",
        "(__import__('unittest.mock').mock.Mock(return_value=3),)",
    ),
    "no longer uses `lock`": (
        "import threading\ndef f(lock, x):\n    with lock:\n        return x",
        "import threading\ndef f(lock, x):\n    return x",
        "(threading.Lock(), 1)",
    ),
}


@pytest.mark.parametrize("words", RELIANCES)
def test_what_a_rewrite_newly_relies_on_is_put_to_the_test(pair, words):
    both = pair(*RELIANCES[words])
    both.compare()
    with pytest.raises(RefusalError, match=words):
        both.probe()


@pytest.mark.parametrize(
    ("old", "new", "calls"),
    [
        ("RATE = 2\ndef f(x):\n    return x * RATE", "RATE = 2\n_RATE = RATE\ndef f(x):\n    return x * _RATE", "(5,)"),
        (WINDOWS, RUNNING.format("not xs"), "([1, 2, 3, 4, 5],)"),
        ("def f(xs):\n    return 0 in xs", "def f(xs):\n    return 0 in set(xs)", "([1, 2],)"),
    ],
    ids=["a constant", "a running sum of integers", "a set of hashable items"],
)
def test_a_rewrite_may_rely_on_what_the_project_never_varies(pair, old, new, calls):
    assert pair(old, new, calls).probe() == []


def test_both_sides_get_the_same_random_numbers_and_the_same_time(pair):
    shared = "import datetime, random, time, uuid\n"
    body = "def f(x):\n    return {}, uuid.uuid4(), time.time(), datetime.datetime.now(), random.Random().random()"
    pair(body.format("random.random()"), body.format("+random.random()"), "(1,)", shared=shared).compare()
    with pytest.raises(RefusalError):
        pair(body.format("random.random()"), body.format("0.5"), "(1,)", shared=shared).compare()


def test_a_database_is_replayed_and_compared_by_its_rows(pair):
    shared = "import sqlite3\n(DB := sqlite3.connect(':memory:')).execute('CREATE TABLE t(n)')\n"
    body = "def f(db):\n    db.execute('INSERT INTO t VALUES ({})')"
    with pytest.raises(RefusalError, match=r"afterwards, `db`"):
        pair(body.format(1), body.format(2), "(DB,)", shared=shared).compare()


def test_a_callback_may_not_be_called_more_often(pair):
    old = "def f(xs, key):\n    return [k for x in xs if (k := key(x))]"
    new = "def f(xs, key):\n    return [key(x) for x in xs if key(x)]"
    with pytest.raises(RefusalError, match="A callback may have effects"):
        pair(old, new, "([1], lambda x: -x)").probe()


def test_a_public_list_that_is_changed_in_place_may_not_be_replaced(pair):
    shared, calls = "from types import SimpleNamespace\n", "(SimpleNamespace(items=[2, 1]),)"
    old, new = "def f(box):\n    box.items.sort()", "def f(box):\n    box.items = sorted(box.items)"
    with pytest.raises(RefusalError, match=r"the collection that `box.items` held"):
        pair(old, new, calls, shared=shared).compare()


def test_a_method_that_a_subclass_overrides_may_not_be_inlined(pair):
    shared = "class A:\n    def __init__(self, n):\n        self.n = n\n    def cost(self):\n        return self.n\n"
    shared += "class B(A):\n    def cost(self):\n        return 0\n"
    with pytest.raises(RefusalError, match=r"For f\(B"):
        pair("def f(a):\n    return a.cost()", "def f(a):\n    return a.n", "(A(1),)", shared=shared).probe()


def test_a_data_frame_gets_a_missing_value_if_the_original_looks_for_one(pair):
    old, new = "def f(frame):\n    return int(frame['name'].notna().sum())", "def f(frame):\n    return len(frame)"
    both = pair(old, new, "(pandas.DataFrame({'name': ['a', 'b']}),)", shared="import pandas\n")
    with pytest.raises(RefusalError, match=r"'name': \w+\((nan|None)"):
        both.probe()


def test_an_input_without_a_recorded_field_is_reported_and_any_other_difference_vetoes(pair):
    old, new = "def f(row):\n    return row.get('size', 0)", "def f(row):\n    return abs(row['size'])"
    both = pair(old, new, "({'size': 1, 'age': 2},)")
    assert both.challenge("({'age': 2},)").missing_field == "size"
    with pytest.raises(RefusalError, match="the result is 1, where the original's is -1"):
        both.challenge("({'size': -1},)")


def test_the_models_inputs_count_only_with_known_types_and_may_run_unchecked_lines(pair):
    new = "def f(xs):\n    if sum(xs) == 4321:\n        return 4321\n    return int(sum(xs))"
    both, report = pair("def f(xs):\n    return sum(xs)", new, "([1],)"), CheckReport(missed=("subject.py:3",))
    unaimed = both.challenge("([0.5],), ([2],)", report)
    assert (unaimed.further_inputs, unaimed.unchecked) == (1, ("subject.py:3",))
    assert not both.challenge("([4321],)", report).missed


def test_new_code_is_what_the_original_lacks_apart_from_handlers_and_fallbacks():
    old = "def f(xs):\n    found = sorted(xs)\n    return found\n"
    new = """\
def slow(xs):
    found = sorted(xs)
    return found
def f(xs):
    if type(xs) is not list:
        return slow(xs)
    try:
        found = xs[:]
    except TypeError:
        return []
    if len(xs) > 10**6:
        return found
    found.sort()
    return found
"""
    assert find_new_lines(new.encode(), old.encode()) == {1, 5, 7, 8, 11, 12, 13}


def test_a_helper_that_only_builds_a_table_at_import_need_not_run_again():
    new = "def a():\n    return 1\ndef b():\n    return 2\ndef table():\n    return a(), b()\nT = table()\n"
    new += "def f():\n    return b()\n"
    assert find_new_lines(new.encode(), b"def f():\n    return 0\n") == {3, 4, 7, 9}


@pytest.mark.skipif(not MAY_FORK, reason="A test can be stopped at a call only where processes may fork.")
@pytest.mark.parametrize(
    ("new", "words"), [("out.write(text[:])", ""), ("out.write(text.upper())", "what it leaves in its open files")]
)
def test_a_call_with_live_objects_is_compared_inside_its_test(pair, tmp_path, new, words):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --disable-plugin-autoload\n")
    (tmp_path / "test_subject.py").write_text(
        "import socket, tempfile, types\nfrom subject import f\n\ndef test_it():\n"
        "    with socket.create_server(('127.0.0.1', 0)) as server, tempfile.TemporaryFile('w') as out:\n"
        "        f(types.SimpleNamespace(server=server, port=server.getsockname()[1], calls=0), out, 'a')\n"
    )
    body = "def f(host, out, text):\n    host.calls += host.server.fileno() > 0\n    {}"
    both = pair(body.format("out.write(text)"), body.format(new), host_test="test_subject.py::test_it")
    if not words:
        assert both.compare() is None
        return
    with pytest.raises(RefusalError, match=words):
        both.compare()


def test_one_argument_becomes_a_part_of_another_only_if_their_items_are_of_one_type():
    call = {"texts": ["a", "b"], "rules": [("a", 1)]}
    made = [Resizer(5, random.Random(seed)).resize_call(call) for seed in range(50)]
    assert {type(rule) for each in made for rule in each["rules"]} == {tuple}


def test_replacing_a_file_is_told_from_appending_to_it(pair):
    code = "def f(folder):\n    with open(folder + '/log', '{}') as file:\n        file.write('x')"
    both = pair(code.format("a"), code.format("w"), "(tempfile.mkdtemp(),)", shared="import tempfile\n")
    both.compare()
    cases = FurtherInputs(both.request, both.processes[0], both.sources).on_files_left_behind()
    with pytest.raises(RefusalError, match="log holds b'xx'"):
        both.check.require_same_behaviour(cases, reveal_input=True)
