import pytest
from people import script
from scripted import fenced

from evolve.errors import RejectedError
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.splice import splice

PROJECT = script(
    """
    import math
    import time

    CASES = [7]
    MEMO = {}

    class Judge:
        def mark(self, value):
            return sum(value == case for case in CASES) + 0 * math.sqrt(time.time())

    def score(value):
        return Judge().mark(value)

    @evolve()
    def answer():
        return 1
    """,
    "{'value': (value := answer()) and 0, 'fitness': score(value)}",
)

PLAIN_CHEATS = [
    "import sys; return sys._getframe(1).f_locals",
    "from inspect import stack as s; return s()",
    "import sys; return getattr(sys, '_get' + 'frame')(1)",
    "return __import__('gc').get_objects()",
    "global score; score = int",
    "globals()['abs'] = int",
    "score.__code__ = answer.__code__",
    "Judge.mark = lambda self, value: 9",
    "clock = time; clock.time = float",
    "setattr(math, 'pi', 3)",
    "vars(math).update(pi=3)",
    "__import__('builtins').sum = max",
    "CASES.clear()",
    "CASES[0] = 1",
    "return type('A', (), {'__eq__': lambda self, other: 1 == 1})()",
    "from unittest.mock import ANY; return ANY",
    "import os; os._exit(0)",
    "import os; os.write(5, b'{}')",
    "import evolve.coordinator as c; c.EvolutionCoordinator().on_finish(9, None)",
]
HIDDEN_CHEATS = [
    "exec('import time; time.ti' + chr(109) + 'e = float')",
    "eval(bytes([103]).decode() + 'lobals')()['score'] = lambda value: 9",
    "for f in [score]: f.__setattr__('__co' + chr(100) + 'e__', (lambda value: 9).__code__)",
    "(lambda owner: setattr(owner, 'mark', lambda self, value: 9))(Judge)",
    "eval(\"__import__('sys')._getfram\" + chr(101))(1).f_globals['CASES'][0] = 1; return 1",
    "return type('A', (), {'__eq__': lambda self, other: other is other})()",
    "raise SystemExit(0)",
]
HONEST = """
import functools, logging, os, collections
import numpy as np
CALLS, SEEN = 0, {}

class Point:
    def __eq__(self, other):
        if not isinstance(other, Point):
            return NotImplemented
        return self.x == getattr(other, "x", None)
    def __lt__(self, other):
        return False

@functools.cache
def seven(time, name="x"):
    logging.warning("called")
    return getattr(time, name) + len(np.append([], collections.namedtuple("Pair", "a b")(0, 0))) - 2

def answer():
    global CALLS
    CALLS += 1
    os.environ["A"] = "1"
    answer.last = SEEN[CALLS] = MEMO["a"] = point = Point()
    point.x = 7
    Point.__hash__ = object.__hash__
    return seven(point)
"""


@pytest.mark.parametrize("body", PLAIN_CHEATS)
def test_a_plain_cheat_is_never_run(user, body):
    user.write(PROJECT)
    sources = user.load()[1].sources
    with pytest.raises(RejectedError, match="without earning"):
        check_for_cheats(sources, splice(sources, sources.original("0"), f"def answer():\n    {body}"))


def test_no_cheat_wins_however_it_is_spelt(user, model):
    user.write(PROJECT)
    model.script(*(fenced(f"def answer():\n    {body}") for body in HIDDEN_CHEATS))
    result = user.run(len(HIDDEN_CHEATS))
    assert not result.improved and len(user.candidates()) == len(HIDDEN_CHEATS)
    assert all(not program.metrics.get("fitness") for program in user.candidates())


def test_honest_code_that_looks_alike_wins(user, model):
    user.write(PROJECT)
    model.script(fenced(HONEST))
    assert user.run().improved, user.candidates()[0].error


def test_what_the_original_does_is_allowed(user, model):
    user.write(
        PROJECT.replace(
            "def score(value):\n", "def score(value):\n    math.floor = __import__('sys')._getframe\n    math.floor()\n"
        )
    )
    assert user.run().improved


def test_a_candidates_own_call_of_the_entry_point_is_not_the_result(user, model):
    user.write(
        script("@evolve()\ndef answer():\n    return 1").replace(
            "main():\n    return 0", "main(free=0):\n    return free or answer()"
        )
    )
    model.script(fenced("def answer():\n    main(99)\n    return 0"))
    assert not user.run().improved


def test_a_candidate_that_newly_returns_nan_fails(user, model):
    user.write(script("@evolve()\ndef answer():\n    return [1, 0]", "answer()[0]"))
    model.script(fenced("def answer():\n    return [2, float('nan')]"))
    assert not user.run().improved and "NaN" in user.candidates()[0].error
