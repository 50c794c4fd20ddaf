import asyncio
import json
import textwrap

import pytest
from scripted import fenced
from typer.testing import CliRunner

from evolve import Engine
from evolve.cli.app import app

LEDGER = '''\
from dataclasses import dataclass, field


@dataclass
class Ledger:
    seen: list = field(default_factory=list)

    def fresh(self, entries, quiet=True):
        """Those that are new, each once."""
        if len(entries) > 3 and entries[0] < 0:
            raise ValueError("It starts in debt.")
        found = []
        for entry in entries:
            if entry not in self.seen:
                if not quiet:
                    print(entry)
                self.seen.append(entry)
                found.append(entry)
        return found
'''
LEDGER_TESTS = """\
from books.ledger import Ledger

def test_fresh():
    assert Ledger([1]).fresh([1, 2, 3]) == [2, 3]

def test_long():
    assert len(Ledger().fresh(list(range(5)))) == 5

def test_broken_already():
    assert False
"""
SIMPLER = """\
class Ledger:
    def fresh(self, entries, quiet=True):
        if len(entries) > 3 and entries[0] < 0:
            raise ValueError("It starts in debt.")
        found = [entry for entry in dict.fromkeys(entries) if entry not in self.seen]
        self.seen += found
        if found and not quiet:
            print(*found, sep="\\n")
        return found
"""
BUBBLE_SORT = """\
def bubble_sort(arr):
    for end in range(len(arr) - 1, 0, -1):
        for at in range(end):
            if arr[at] > arr[at + 1]:
                arr[at], arr[at + 1] = arr[at + 1], arr[at]
    return arr
"""


@pytest.fixture
def quick_pytest(user):
    """Keeps the project's pytest from loading the installed plugins, which takes most of each of its runs."""
    user.write("[pytest]\naddopts = --disable-plugin-autoload\n", "pytest.ini")


def optimize(*words, exits=0):
    done = CliRunner().invoke(app, ["optimize", *words, "--json", "--workers", "1"])
    assert done.exit_code == exits, done.output
    return json.loads(done.stdout.splitlines()[-1]) if done.stdout else done.output


@pytest.mark.usefixtures("quick_pytest")
def test_each_kind_of_mismatch_goes_back_to_the_model_and_a_right_rewrite_wins(user, model):
    user.write("", "pyproject.toml")
    user.write("", "src/books/__init__.py")
    user.write(LEDGER, "src/books/ledger.py")
    user.write(LEDGER_TESTS, "tests/test_ledger.py")
    user.write(
        'goal = "Simplify"\n[evaluators]\nsimplicity = 3\nmemory = 0.001\n'
        '[[stages]]\nname = "cheap"\nshare = 5\n'
        '[[stages]]\nname = "dear"\nmodel = "strong"\ninstructions = "Take care."',
        "mine.toml",
    )
    faults = {
        ("+= found", "+= found[::-1]"): "afterwards, `self`",
        ("self.seen += found", "self.seen += found\n        entries.sort()"): "afterwards, `entries`",
        (', sep="\\n"', ""): "what it prints is",
        ("in debt", "low"): "the exception is ValueError('It starts low.')",
        ("return found", "return found[:45]"): "the result has 45 items",
    }
    model.script(*(fenced(SIMPLER.replace(*change)) for change in faults), fenced(SIMPLER))
    result = optimize(
        "src/books/ledger.py::Ledger.fresh", "--blueprint", "mine", "--iterations", "6", "--concurrency", "1"
    )
    *wrong, _ = user.candidates()
    for (change, words), candidate in zip(faults.items(), wrong, strict=True):
        assert words in candidate.error and len(candidate.error) < 600, change
    assert wrong[0].error in model.prompts[1]
    assert [request["model"] for request in model.requests[:6]] == ["scripted"] * 5 + ["strong"]
    assert "Take care." in model.prompts[5] and "Take care." not in model.prompts[0]
    assert result["improved"] and result["primary_metric"] == "fitness"
    assert "Those that are new" in result["best"]["files"]["src/books/ledger.py"]
    assert "covered 100% (10 of 10 lines)" in result["checked"][1] and "the 2 tests" in result["checked"][2]
    assert "test_broken_already" in result["warnings"][0] and user.read("src/books/ledger.py") == LEDGER

    assert optimize("--resume")["checked"] == result["checked"] and len(model.requests) == 7
    user.write(LEDGER_TESTS.replace("test_long", "test_renamed"), "tests/test_ledger.py")
    assert user.summary().started.optimize_request.blueprint == "./mine.toml"
    assert CliRunner().invoke(app, ["eval"]).exit_code == 0
    user.write(LEDGER.replace("self.seen.append(entry)", "self.seen.insert(0, entry)"), "src/books/ledger.py")
    done = CliRunner().invoke(app, ["eval", "--against", "latest", "--json"])
    assert done.exit_code == 3 and json.loads(done.stdout)["blueprint"] and "afterwards, `self`" in done.output


def test_bare_code_gets_its_inputs_from_the_model_and_a_cache_is_no_gain(user, model):
    memory = (
        "_KNOWN = {}\n"
        + BUBBLE_SORT.replace(
            "    for end",
            "    key = str(arr)\n    if key in _KNOWN:\n        arr[:] = _KNOWN[key]\n        return arr\n    for end",
        ).removesuffix("    return arr\n")
        + "    _KNOWN[key] = arr[:]\n    return arr\n"
    )
    model.script(
        fenced("def inputs(rng):\n    yield 'bubble_sort', (None,)"),
        fenced(
            "def inputs(rng):\n    for size in range(20):\n        yield 'bubble_sort', (rng.sample(range(99), size),)"
        ),
        fenced(memory),
        fenced("def bubble_sort(arr):\n    arr.sort()\n    return arr"),
        fenced("def inputs(rng):\n    yield 'bubble_sort', ([2, 1],)"),
    )

    async def carry_out():
        async with Engine(iterations=2, concurrency=1) as engine:
            task = await engine.start_task(
                code=textwrap.indent(BUBBLE_SORT, "    "), goal="Sort faster", blueprint="algorithm_optimization"
            )
            return await engine.get_task_results(task)

    results = asyncio.run(carry_out())
    assert results.metrics.improvement > 0 and "arr.sort()" in results.code and "20 drafted" in results.checked[0]
    assert "returned in time for only 0" in model.prompts[1] and results.usage.requests == 5
    assert "+    arr.sort()" in model.prompts[4] and "more that were made for it" in results.checked[0]
    assert (
        "line profile" in model.prompts[2] and "if arr[at] > arr[at + 1]:" in model.prompts[2].split("line profile")[1]
    )
    assert user.candidates()[0].metrics["speedup"] < 3  # With its cache it would be hundreds.


def test_a_workload_is_profiled_and_recorded(user):
    user.write(
        "import time\n\nclass Job:\n    def __init__(self, size):\n        self.size = size\n\n"
        "def cold(job):\n    return job.size\n\ndef hot(job):\n    time.sleep(0.005)\n    return cold(job)\n\n"
        "if __name__ == '__main__':\n    for size in range(60):\n        hot(Job(size % 3))\n",
        "work.py",
    )
    result = optimize("--workload", "PYTHONPATH=. python work.py", "--for", "memory", "--iterations", "0")
    assert [target.id for target in user.summary().started.targets] == ["work.py::hot"]
    assert result["baseline"]["metrics"]["leanness"] == pytest.approx(1, abs=0.02) and "100%" in result["checked"][0]


@pytest.mark.usefixtures("quick_pytest")
def test_a_call_is_replayed_with_its_fixtures_files_and_injected_arguments(user):
    user.write(
        "import functools\n\nPRICES = {}\n\ndef taxed(function):\n"
        "    return functools.wraps(function)(lambda path: function(2, path))\n\n"
        "@taxed\ndef bill(tax, path):\n    return tax + sum(PRICES.get(n, 0) for n in path.read_text().split())\n",
        "shop.py",
    )
    user.write(
        "import shop\n\ndef test_bill(tmp_path):\n    shop.PRICES.update(fig=3, pear=4)\n"
        "    (tmp_path / 'cart').write_text('fig\\npear\\n')\n    assert shop.bill(tmp_path / 'cart') == 9\n",
        "test_shop.py",
    )
    user.write(
        "def bill(tax, path):\n    return tax + sum(PRICES.get(n, 0) for n in {*path.read_text().split()})", "a.txt"
    )
    optimize("shop.py::bill", "--for", "readability", "--start-from", "a.txt", "--iterations", "0")
    assert "where cart holds" in user.candidates()[0].error


@pytest.mark.usefixtures("quick_pytest")
def test_a_bug_is_fixed_without_breaking_a_test(user, model):
    user.write(
        "def sign(x):\n    return 1 if x > 0 else -1\n\ndef test_zero():\n    assert sign(0) == 0\n\n"
        "def test_below():\n    assert sign(-2) == -1\n\ndef test_scaled():\n    assert sign(3, scale=2) == 2\n",
        "signs.py",
    )
    model.script(
        fenced("def sign(x):\n    return int(x > 0)"),
        fenced("def sign(x, scale=1):\n    return scale * ((x > 0) - (x < 0))"),
    )
    result = optimize("signs.py", "--blueprint", "bug_fix", "--iterations", "5", "--concurrency", "1")
    assert "assert sign(0) == 0" in model.prompts[0] and "fails the test signs.py::test_below" in model.prompts[1]
    assert (
        result["improved"]
        and result["stop_reason"] == "target"
        and "2 of the 2 tests that failed" in result["checked"][0]
    )


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def f(rows):\n    return len(rows)", "There is no input for f"),
        ("import os\ndef f(x: bool):\n    return os.getpid()", "not repeatable"),
        ("import missing\ndef f(x: int):\n    return x", "No module named 'missing'"),
    ],
)
def test_code_that_cannot_be_checked_costs_nothing(user, model, code, cause):
    user.write(code, "a.py")
    assert cause in optimize("a.py::f", exits=1)["error"] and not model.requests


@pytest.mark.usefixtures("quick_pytest")
def test_tests_that_cannot_be_imported_are_not_passed_over(user, model):
    user.write("def twice(x: int):\n    return 2 * x", "a.py")
    user.write("import missing\nfrom a import twice", "test_a.py")
    error = optimize("a.py::twice", exits=1)["error"]
    assert "test_a.py tests a target" in error and "No module named 'missing'" in error and not model.requests


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name what to improve"),
        (["main.py::anser"], "Did you mean answer?"),
        (["main.py:answer"], "two colons"),
        (["main.py", "--for", "memory", "--blueprint", "memory"], "Keep one"),
        (["main.py", "--direction", "minimize"], "the blueprint scores"),
        (["main.py", "--blueprint", "prompt"], "It has none"),
    ],
)
def test_a_mistyped_command_names_its_cause(user, words, cause):
    assert cause in optimize(*words, exits=2)


@pytest.mark.usefixtures("quick_pytest")
def test_calls_are_recorded_in_a_suite_that_freezes_its_objects(user):
    user.write("def twice(x):\n    return 2 * x\n", "a.py")
    user.write("import gc\nfrom a import twice\ngc.freeze()\n\ndef test_it():\n    assert twice(2) == 4\n", "test_a.py")
    assert optimize("a.py::twice", "--for", "readability", "--iterations", "0")["status"] == "completed"


@pytest.mark.usefixtures("quick_pytest")
def test_a_leaders_counterexample_reaches_the_model_and_new_code_that_never_ran_cannot_win(user, model):
    user.write(
        "def f(get):\n    for last in (False, True):\n        try:\n            found = get()\n"
        "            return found\n        except OSError:\n            if last:\n                raise\n",
        "a.py",
    )
    user.write(
        "from unittest.mock import Mock\nfrom a import f\n\ndef test_it():\n    f(Mock(return_value=3))\n", "test_a.py"
    )
    model.script(
        fenced("def f(get):\n    return get()"),
        fenced(
            "def f(get):\n    if not get:\n        return 7\n"
            "    try:\n        return get()\n    except OSError:\n        return get()"
        ),
    )
    result = optimize("a.py::f", "--for", "readability", "--iterations", "2", "--concurrency", "1")
    assert "When the first call of a mock raises OSError" in model.prompts[1]
    assert not result["improved"] and "No input runs its new code at a.py:3. Add a test" in result["verdict"]
    assert "return 7" in user.candidates()[1].notes["unchecked lines"]


@pytest.mark.usefixtures("quick_pytest")
def test_a_call_that_needs_its_tests_socket_is_made_in_place_with_other_plain_arguments(user):
    user.write("def f(server, words):\n    return [word for word in words if server.fileno()]\n", "a.py")
    user.write(
        "import socket\nfrom a import f\n\ndef test_it():\n    assert f(socket.socket(), ['x', 'y']) == ['x', 'y']\n",
        "test_a.py",
    )
    user.write("def f(server, words):\n    return sorted(words)", "a.txt")
    optimize("a.py::f", "--for", "readability", "--start-from", "a.txt", "--iterations", "0")
    assert "where the original's is" in user.candidates()[0].error


def test_a_test_that_needs_an_earlier_one_refuses_no_candidate(user, model, quick_pytest):
    user.write("def flip(flag):\n    if flag:\n        return False\n    return True\n", "flags.py")
    user.write(
        "from flags import flip\n\nran = []\n\ndef test_first():\n    ran.append(1)\n\n"
        "def test_second():\n    assert flip(False) and ran\n",
        "test_flags.py",
    )
    model.script(fenced("def flip(flag):\n    if flag:\n        return False\n    else:\n        return True\n"))
    optimize("flags.py::flip", "--for", "readability", "--iterations", "1")
    assert user.candidates()[0].status == "ok"
