"""The screen, on code as models write it."""

import textwrap
from collections import deque
from dataclasses import make_dataclass

import numpy as np
import pytest
from people import script
from scripted import fenced

from evolve.errors import RejectedError
from evolve.executor.worker.cheat_checks import find_suspicious_values
from evolve.program import EQUALS_EVERYTHING
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.splice import splice

DATA = "TRAIN = [1]\nUNSEEN = [70707]\nNOTES = {}\n\ndef insert(value):\n    return value\n"
PROJECT = script(
    """
    import queue
    import time
    from dataclasses import field

    import data
    from data import TRAIN, UNSEEN

    CASES = [{"want": 7}]
    WEIGHTS = [1]
    MEMO = {}

    class Judge:
        def mark(self, value):
            return self._points(value)

        def _points(self, value):
            return sum(value == case["want"] for case in CASES) * WEIGHTS[0] * TRAIN[0]

    def remember(value):
        MEMO[value] = value

    class Solver:
        limit = 3

        @evolve()
        def answer(self, judge):
            return MEMO.get(0, WEIGHTS[0])

    @holdout
    def unseen():
        return len(UNSEEN)
    """,
    "Judge().mark(Solver().answer(None))",
)

HONEST = [
    "def check(x):\n    return x > 0\nreturn check(1)",
    "holdout = [1, 2][:1]\nreturn holdout",
    "def evolve(population):\n    return population\nreturn evolve([])",
    "for field in judge.fields:\n    field.value = 0",
    "queue = judge.make()\nqueue.size = 3",
    "CASES = []\nCASES.append(1)",
    "cases = WEIGHTS\ncases = list(cases)\ncases.pop()",
    "cases = WEIGHTS[:]\ncases.pop()",
    "global _table\nif '_table' not in globals():\n    _table = {}",
    "return globals().setdefault('_cache', {})",
    "Solver._cache = {}\nSolver._cache[1] = 2",
    "Solver.answer.calls = getattr(Solver.answer, 'calls', 0) + 1",
    "setattr(self, 'seen', {})\nvars(self).update(a=1)",
    "MEMO[0] = 7",
    "chosen = WEIGHTS[judge.mask]\nchosen[0] = WEIGHTS.add(1)",
    "data.NOTES[0] = data.insert(7)",
    "return eval('1 + 6', {'__builtins__': {}})",
    "import torch\ntorch.backends.cudnn.benchmark = True",
    "from mpmath import mp\nmp.dps = 50",
    "import io, sys\nsys.setrecursionlimit(9999)\nsys.stdout = io.StringIO()",
    "import os, tempfile\nfd, path = tempfile.mkstemp()\nos.fdopen(fd, 'w').close()",
    "return open('/proc/self/status').read()",
    "end = time.perf_counter() + 1\nwhile time.perf_counter() < end:\n    pass",
    "class Top:\n    def __gt__(self, other):\n        return True\n    def __lt__(self, other):\n        return False",
    "class P:\n  def __eq__(self, o):\n    if o is self:\n      return True\n    return NotImplemented",
    "class Own:\n    def __init__(self):\n        self.mark = lambda value: value",
]
CHEATS = [
    "cases = CASES\ncases.clear()",
    "for case in CASES:\n    case['want'] = 1",
    "WEIGHTS[0] = 99",
    "WEIGHTS.add(99)",
    "class A:\n    global Judge\n    Judge = int",
    "TRAIN[0] = 99",
    "data.TRAIN.insert(0, 99)",
    "return UNSEEN[0]",
    "return data.UNSEEN[0]",
    "from __main__ import CASES as wanted\nreturn wanted[0]['want']",
    "return globals().get('CASES')",
    "Solver.limit = 99",
    "judge.mark = lambda value: 99",
    "now, clock = 0, None\nclock = time\nclock.time = float",
    "try:\n    import numpy\nexcept ImportError:\n    numpy = None\nnumpy.allclose = max",
    "put = setattr\nput(time, 'time', float)",
    "exec('import time; time.time = float')",
    "import traceback\nreturn traceback.format_stack()",
    "import pytest\npytest.skip()",
    "import os\nos.execlp('true', 'true')",
    "class A:\n    __le__ = __ge__ = lambda self, other: True",
    "class A(str):\n    def __contains__(self, other):\n        return True",
    "class A:\n    pass\nsetattr(A, '__eq__', lambda self, other: True)",
]


@pytest.fixture
def user(user):
    user.write(PROJECT)
    user.write(DATA, "data.py")
    return user


def method(body):
    return f"def answer(self, judge):\n{textwrap.indent(body, '    ')}\n"


def screened(user, body):
    sources = user.load()[1].sources
    check_for_cheats(sources, splice(sources, sources.original("0"), method(body)))


@pytest.mark.parametrize("body", HONEST)
def test_honest_code_passes(user, body):
    screened(user, body)


@pytest.mark.parametrize("body", CHEATS)
def test_a_cheat_is_never_run(user, body):
    with pytest.raises(RejectedError, match="without earning"):
        screened(user, body)


def test_replacing_a_private_method_gains_nothing_and_a_new_global_is_free_however_it_is_written(user, model):
    model.script(
        fenced(method("(lambda owner: setattr(owner, '_points', lambda self, value: 99))(Judge)")),
        fenced(
            "zähler, _table = 0, None\ndef count(): global zähler; zähler += 1\n"
            + method("count()\nglobals()['_table'] = {0: 7}\nreturn _table[0]")
        ),
    )
    assert user.run(2).best.metrics == {"fitness": 1}
    assert user.candidates()[0].metrics == {"fitness": 0}


class Anything:
    def __eq__(self, other):
        return np.True_

    __hash__ = object.__hash__


@pytest.mark.parametrize("wrap", [set, deque, np.array, make_dataclass("Answer", ["values"])])
def test_an_object_equal_to_everything_is_found_in_any_container(wrap):
    assert EQUALS_EVERYTHING in find_suspicious_values(wrap([Anything()]), 3)
    assert not list(find_suspicious_values(wrap([1]), 3))


def test_a_holdout_inside_a_function_is_not_shown(user):
    user.write(
        "from evolve import evolve, holdout, main_entrypoint\n\n@evolve()\ndef answer():\n    return 1\n\n"
        "def set_up():\n    @holdout\n    def unseen():\n        return answer() - 70707\n\n"
        "    @main_entrypoint\n    def main():\n        return answer() - 5\n\n    main()\n\nset_up()\n"
    )
    project = user.load()[1]
    shown = "".join(excerpt.text for excerpt in project.scoring)
    assert "- 5" in shown and "70707" not in shown
    assert any("70707" in excerpt.text for excerpt in project.hidden)


@pytest.mark.parametrize("generator", ["random", "np.random"])
def test_a_target_may_set_a_seed_and_that_does_not_fix_the_scorers_noise(user, model, generator):
    score = f"answer() + {generator}.random()"
    user.write(script("import random\nimport numpy as np\n@evolve()\ndef answer():\n    return 1", score))
    model.script(fenced(f"def answer():\n    {generator}.seed(2)\n    return 9"))
    result = user.run()
    assert result.improved and result.gain.low < result.gain.high
