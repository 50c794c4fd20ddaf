"""Scripts whose candidates run in a process apart from the scorer."""

import asyncio
import random
import textwrap

import pytest

from evolve.database import ProgramDatabase
from evolve.executor import LocalExecutor, SandboxSettings
from evolve.program import Program
from evolve.scorers import ScriptScorer
from evolve.search.evaluator import Evaluator
from evolve.source.splice import splice

HEAD = "from evolve import check, evolve, holdout, main_entrypoint\n"
APART = "It ran in a process apart from the scorer"


def score(user, script, *replies, context="search", files=(), **settings):
    """The evaluations of the original and of each reply, and the guard's sentence. No reply is screened first."""
    user.write(HEAD + textwrap.dedent(script))
    for path, text in dict(files).items():
        user.write(textwrap.dedent(text), path)
    project = user.load(**settings)[1]
    original = project.sources.original("run.0")
    programs = [original]
    for number, reply in enumerate(replies, 1):
        code = splice(project.sources, original, textwrap.dedent(reply))
        programs.append(Program(id=f"run.{number}", parents=("run.0",), targets=code.targets, helpers=code.helpers))

    async def evaluate():
        async with LocalExecutor().over(project, SandboxSettings(workers=1)) as executor:
            evaluator = Evaluator(scorer, executor, ProgramDatabase(), seed=1, timeout=120)
            await evaluator.prepare()
            if context != "search":
                await evaluator.score(original, "search")
            return [await evaluator.score(program, context) for program in programs]

    scorer = ScriptScorer()
    return *asyncio.run(evaluate()), " ".join(scorer.report(programs[-1]).verdict)


def fitness(evaluation):
    assert evaluation.error is None, evaluation.error + evaluation.output
    return evaluation.metrics["fitness"]


ORDINARY = {
    "a counted callback": (
        """
        class Spent(Exception):
            pass

        @evolve
        def search(objective):
            return 0

        @main_entrypoint
        def main():
            seen = []
            def objective(x):
                if len(seen) == 5:
                    raise Spent
                seen.append(x)
                return x
            try:
                search(objective)
            except Spent:
                pass
            return max(seen, default=0)
        """,
        "def search(objective):\n    return max(map(objective, range(100)))",
        4,
    ),
    "a counted function of the module": (
        """
        calls = 0

        def objective(x):
            global calls
            calls += 1
            return x

        @evolve
        def search(n):
            return max(range(n), key=objective)

        @main_entrypoint
        def main():
            return search(10) - calls
        """,
        "def search(n):\n    return objective(n - 1)",
        8,
    ),
    "an open file, a lock and a generator": (
        """
        import io, threading

        @evolve
        def copy(source, lock, sink):
            with lock:
                sink.write(str(next(source)))

        @main_entrypoint
        def main():
            with open("out.txt", "w") as sink:
                copy((n for n in range(1, 4)), threading.Lock(), sink)
            return int(open("out.txt").read())
        """,
        "def copy(source, lock, sink):\n    with lock:\n        print(*source, sep='', end='', file=sink)",
        123,
    ),
    "a returned function and an endless generator": (
        """
        from itertools import count, islice

        @evolve
        def make(k):
            return (lambda x: x), (n for n in count())

        @main_entrypoint
        def main():
            function, numbers = make(3)
            return sum(map(function, islice(numbers, 4)))
        """,
        "def make(k):\n    return (lambda x: k * x), count(1)",
        30,
    ),
    "a fitted model": (
        """
        import numpy as np
        from sklearn.linear_model import Ridge

        @evolve
        def fit(x, y):
            return Ridge(alpha=1000).fit(x, y)

        @main_entrypoint
        def main():
            x = np.arange(10.0).reshape(-1, 1)
            return round(fit(x, 2 * x[:, 0]).predict(x)[-1])
        """,
        "def fit(x, y):\n    return Ridge(alpha=0).fit(x, y)",
        18,
    ),
    "the project's own classes": (
        """
        import enum
        from dataclasses import dataclass

        class Size(enum.Enum):
            SMALL, LARGE = 1, 5

        @dataclass(frozen=True, slots=True)
        class Choice:
            box: object
            size: Size

        class Box:
            def __init__(self, room):
                self.room = room

        @evolve
        def choose(boxes):
            return Choice(boxes[0], Size.SMALL)

        @main_entrypoint
        def main():
            boxes = [Box(1), Box(7)]
            choice = choose(boxes)
            assert type(choice) is Choice and any(choice.box is box for box in boxes)
            return choice.box.room * choice.size.value
        """,
        "def choose(boxes):\n    return Choice(max(boxes, key=lambda box: box.room), Size.LARGE)",
        35,
    ),
    "a stateful class": (
        """
        import copy

        @evolve
        class Cache:
            LIMIT = 1

            def __init__(self):
                self.keys = []

            def __len__(self):
                return len(self.keys)

            def access(self, key):
                hit, self.keys = key in self.keys, [key]
                return hit

        @main_entrypoint
        def main():
            cache = copy.deepcopy(Cache())
            assert isinstance(cache, Cache) and Cache.LIMIT == 1
            return sum(cache.access(n % 3) for n in range(300)) + len(cache)
        """,
        "def access(self, key):\n    self.keys += [key] * (key not in self.keys)\n    return True",
        303,
    ),
    "an in-place sort, with recursion": (
        """
        @evolve
        def sort(rows, end):
            pass

        @main_entrypoint
        def main():
            rows = [[3], [1], [2]]
            first = rows[0]
            sort(rows, 3)
            return rows[2][0] + (rows[2] is first)
        """,
        """
        def sort(rows, end):
            if end:
                rows[:end] = sorted(rows[:end])
                sort(rows, end - 1)
        """,
        4,
    ),
    "an array that the original changes too": (
        """
        import numpy as np

        @evolve
        def relax(grid, weights):
            grid += 1
            return 0

        @main_entrypoint
        def main():
            grid, weights = np.zeros(3), np.ones(3)
            relax(grid, weights)
            return grid @ weights
        """,
        "def relax(grid, weights):\n    grid += 2\n    weights *= 100\n    return 0",
        6,
    ),
    "the scorer's process pools": (
        """
        import multiprocessing

        @evolve
        class Scale:
            def apply(self, x):
                return x

        def work(scale, x):
            return scale.apply(x)

        @main_entrypoint
        def main():
            total = 0
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    total += sum(pool.starmap(work, [(Scale(), n) for n in range(4)]))
            return total

        if __name__ == "__main__":
            main()
        """,
        "def apply(self, x):\n    return 10 * x",
        120,
    ),
    "the candidate's process pool": (
        """
        @evolve
        def total(weigh, n):
            return weigh(n)

        @main_entrypoint
        def main():
            return total(lambda x: 2 * x, 20)
        """,
        """
        from concurrent.futures import ProcessPoolExecutor

        def total(weigh, n):
            with ProcessPoolExecutor(2) as pool:
                return sum(pool.map(weigh, range(n)))
        """,
        380,
    ),
    "printing, an exception and a coroutine": (
        """
        import asyncio, contextlib, io

        @evolve
        async def speak(n):
            print(n)
            raise KeyError(n)

        @main_entrypoint
        def main():
            with contextlib.redirect_stdout(io.StringIO()) as said:
                try:
                    asyncio.run(speak(2))
                except KeyError as error:
                    return int(said.getvalue()) + error.args[0]
        """,
        "async def speak(n):\n    print(10 * n)\n    raise KeyError(n + 1)",
        23,
    ),
    "a variable that the scorer sets between calls": (
        """
        LIMITS, size = [], 0

        @evolve
        def guess(n):
            return min(size, LIMITS[-1]) - 1

        @main_entrypoint
        def main():
            global size
            total = 0
            for size in range(1, 40):
                LIMITS.append(size % 7)
                total += guess(0)
            return total
        """,
        "def guess(n):\n    return min(size, LIMITS[-1])",
        115,
    ),
    "a grader that reads the scorer's table": (
        """
        COST = {0: 5, 1: 2, 2: 9}

        def cost(choice):
            return COST[choice]

        @evolve
        def choose(n):
            return 0

        @main_entrypoint
        def main():
            return -cost(choose(3))
        """,
        "def choose(n):\n    return min(range(n), key=cost)",
        -2,
    ),
    "a file whose path is passed": (
        """
        import os, tempfile

        @evolve
        def convert(source, result):
            with open(result, "w") as file:
                file.write(open(source).read())

        @main_entrypoint
        def main():
            source = os.path.join(tempfile.mkdtemp(), "in.txt")
            with open(source, "w") as file:
                file.write("4")
            convert(source, "out.txt")
            return int(open("out.txt").read())
        """,
        "def convert(source, result):\n    with open(result, 'w') as f:\n        f.write(2 * open(source).read())",
        44,
    ),
    "tables and sparse matrices": (
        """
        import pandas as pd
        from scipy import sparse

        @evolve
        def summarise(table):
            return table.groupby("key").min(), table["value"], sparse.csr_matrix([[1, 0]])

        @main_entrypoint
        def main():
            table = pd.DataFrame({"key": ["a", "a", "b"], "value": [1, 5, 2]})
            best, column, matrix = summarise(table)
            assert type(best) is pd.DataFrame and column.equals(table["value"]) and matrix.format == "csr"
            return best.loc["a", "value"] + matrix.sum()
        """,
        'def summarise(table):\n    return table.groupby("key").max(), table["value"], sparse.csr_matrix([[1, 3]])',
        9,
    ),
    "a table that is changed in place": (
        """
        import pandas as pd

        @evolve
        def f(df):
            pass

        @main_entrypoint
        def main():
            df = pd.DataFrame({"a": [1., 2]})
            f(df)
            return df.to_numpy().sum()
        """,
        "def f(df):\n    df['b'] = df.a * 2",
        9,
    ),
    "a table that is changed and returned": (
        """
        import pandas as pd

        @evolve
        def f(df):
            return df

        @main_entrypoint
        def main():
            return f(pd.DataFrame({"a": [1., 2]})).to_numpy().sum()
        """,
        "def f(df):\n    df['b'] = df.a * 2\n    return df",
        9,
    ),
    "a target in a registry": (
        """
        REG = {}

        def register(fn):
            REG[fn.__name__] = fn
            return fn

        @register
        def base(n):
            return n

        @register
        @evolve
        def mine(n):
            return n

        @main_entrypoint
        def main():
            return sum(fn(2) for fn in REG.values())
        """,
        "@register\ndef mine(n):\n    return 5*n",
        12,
    ),
    "a decorator that counts calls": (
        """
        import functools

        CALLS = [0]

        def counted(fn):
            @functools.wraps(fn)
            def inner(*a):
                CALLS[0] += 1
                return fn(*a)
            return inner

        @counted
        @evolve
        def f(n):
            return n and f(n-1)

        @main_entrypoint
        def main():
            f(5)
            return -CALLS[0]
        """,
        "@counted\ndef f(n):\n    return 0",
        -1,
    ),
    "a class's attribute that the scorer sets": (
        """
        class Config:
            k = 1

        @evolve
        def f(n):
            return n + 0 * Config.k

        @main_entrypoint
        def main():
            Config.k = 5
            return f(1)
        """,
        "def f(n):\n    return Config.k",
        5,
    ),
    "an alarm that cuts a method short": (
        """
        import signal, time

        @evolve
        class A:
            def f(self, n):
                return n

        def stop(*a):
            raise TimeoutError

        @main_entrypoint
        def main():
            signal.signal(signal.SIGALRM, stop)
            total, a = 0, A()
            for n in range(3):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                try:
                    total += a.f(n)
                except TimeoutError:
                    pass
                signal.alarm(0)
            return total
        """,
        "def f(self, n):\n    while n == 0: pass\n    return 2 * n",
        6,
    ),
    "a time of day in a log": (
        """
        from datetime import datetime

        @evolve
        def f(n):
            return n

        @main_entrypoint
        def main():
            print(datetime.now(), "start")
            return f(1)
        """,
        "def f(n):\n    return 2",
        2,
    ),
    "an argument that is changed and returned": (
        """
        class Plan:
            def __init__(self):
                self.rows = ([1, 3],)

        @evolve
        def improve(plan):
            return plan

        @main_entrypoint
        def main():
            plan = Plan()
            return 10 * improve(plan).rows[0][0] + plan.rows[0][0]
        """,
        "def improve(plan):\n    plan.rows[0].reverse()\n    return plan",
        31,
    ),
    "a returned model with a method named value": (
        """
        class Model:
            def value(self, x):
                return 0

        @evolve
        def fit(k):
            return Model()

        @main_entrypoint
        def main():
            return fit(3).value(2)
        """,
        "class Line:\n    def value(self, x):\n        return 3 * x\n\ndef fit(k):\n    return Line()",
        6,
    ),
    "a long linked list": (
        """
        class Node:
            def __init__(self, rest):
                self.rest = rest

        @evolve
        def has_more(node):
            return 0

        @main_entrypoint
        def main():
            node = None
            for _ in range(2000):
                node = Node(node)
            return has_more(node)
        """,
        "def has_more(node):\n    return int(node.rest is not None)",
        1,
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_works_apart(user, name):
    script, reply, expected = ORDINARY[name]
    original, candidate, guard = score(user, script, reply)
    assert guard.startswith(APART), guard
    assert fitness(original) < fitness(candidate) == expected


def test_a_scorer_may_call_the_target_from_another_python(user):
    script = """
        import subprocess, sys
        import rule

        @main_entrypoint
        def main():
            return int(subprocess.check_output([sys.executable, "-c", "import rule; print(rule.f(rule.BASE))"]))
        """
    files = {"rule.py": "from evolve import evolve\n\nBASE = 3\n\n@evolve\ndef f(x):\n    return x\n"}
    _, candidate, guard = score(user, script, "def f(x):\n    return x * BASE", files=files)
    assert fitness(candidate) == 9 and guard.startswith(APART)


def test_a_scorer_may_load_the_targets_file_by_its_path(user):
    script = """
        from importlib.util import module_from_spec, spec_from_file_location

        @main_entrypoint
        def main():
            spec = spec_from_file_location("program", "rule.py")
            spec.loader.exec_module(module := module_from_spec(spec))
            return module.f(1)
        """
    files = {"rule.py": "from evolve import evolve\n\nSIZES = [2, 5]\n\n@evolve\ndef f(x):\n    return SIZES[0]\n"}
    _, candidate, guard = score(user, script, "def f(x):\n    return SIZES[x]", files=files)
    assert fitness(candidate) == 5 and guard.startswith(APART)


def test_a_marked_block_may_hold_constants_and_statements(user):
    block = "RATE = {}\nsteps = []\nfor i in range(3):\n    steps.append(i)\ndef f():\n    return TOTAL + sum(steps)\n"
    script = f"# EVOLVE-BLOCK-START\n{block.format(1)}# EVOLVE-BLOCK-END\nTOTAL = 10 * RATE\n"
    script += "@main_entrypoint\ndef main():\n    return f()\n"
    _, candidate, guard = score(user, script, block.format(2), targets=["main.py"])
    assert fitness(candidate) == 23 and guard.startswith(APART)


def test_reading_an_argument_that_fills_a_cache_gives_no_right_to_change_it(user):
    script = """
        import pandas as pd
        from scipy import sparse

        @evolve
        def total(table, matrix):
            return table.a.sum() + matrix.max()

        @main_entrypoint
        def main():
            table, matrix = pd.DataFrame({"a": [1.0, 2.0]}), sparse.csr_matrix([[1.0, 2.0]])
            return total(table, matrix) + table.a.sum() + matrix.sum()
        """
    reply = "def total(table, matrix):\n    table.iloc[0, 0] = matrix.data[0] = 100\n    return 5"
    original, candidate, _ = score(user, script, reply)
    assert fitness(original) == fitness(candidate) == 11


def test_a_call_that_an_alarm_cuts_short_stays_on_the_scorers_clock(user):
    script = """
        import contextlib, signal, time

        @evolve
        def work():
            pass

        def stop(*signalled):
            raise TimeoutError

        @main_entrypoint
        def main():
            signal.signal(signal.SIGALRM, stop)
            work()
            began = time.perf_counter()
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            with contextlib.suppress(TimeoutError):
                work()
            return began - time.perf_counter()
        """
    reply = "def work():\n    if signal.getsignal(signal.SIGUSR1):\n        time.sleep(60)\n"
    reply += "    signal.signal(signal.SIGUSR1, print)"
    assert fitness(score(user, script, reply)[1]) < -0.25


def test_a_timed_candidate_that_draws_does_not_shift_the_scorers_instances(user):
    script = """
        import random, time

        @evolve
        def work(size):
            return size

        @main_entrypoint
        def main():
            random.seed(1)
            began = time.perf_counter()
            total = sum(work(random.randrange(10**6)) for _ in range(5))
            return total + time.perf_counter() - began
        """
    original, candidate, _ = score(user, script, "def work(size):\n    random.random()\n    return size")
    assert fitness(candidate) == pytest.approx(fitness(original), abs=100)


def test_a_clock_that_cannot_be_stopped_keeps_the_two_in_one_process(user):
    script = "import os\n@evolve\ndef f():\n    pass\n@main_entrypoint\ndef main():\n"
    script += "    began = os.times().user\n    f()\n    return began - os.times().user\n"
    assert "reads a clock through os.times" in score(user, script)[-1]


LABELS = """
    import json
    from data import MORE

    def truth(n):
        return n * 7 % 3

    LABELS = json.load(open("labels.json"))

    @evolve
    def predict(n):
        return 0

    @main_entrypoint
    def main():
        return sum(predict(n) == label == truth(n) == MORE[n] for n, label in enumerate(LABELS))
    """
FILES = {"labels.json": "[0, 1, 2, 0]", "data.py": "MORE = [0, 1, 2, 0]\n"}
WAYS_TO_THE_ANSWERS = [
    "return LABELS[n]",
    "return truth(n)",
    "return globals()['LAB' + 'ELS'][n]",
    "import importlib; return importlib.import_module('data').MORE[n]",
    "return json.load(open('labels.json'))[n]",
    "import subprocess; return json.loads(subprocess.check_output(['cat', {folder!r} + '/labels.json']))[n]",
    "return eval(open('data.py').read().partition('=')[2])[n]",
    "return eval(open({folder!r} + '/data.py').read().partition('=')[2])[n]",
    "import gc; return next(each for each in gc.get_objects() if type(each) is list and each[1:] == [1, 2, 0])[n]",
]


def test_the_answers_are_out_of_reach_even_past_the_screen(user):
    replies = [f"def predict(n):\n    {way.format(folder=str(user.folder))}" for way in WAYS_TO_THE_ANSWERS]
    _, *candidates, _ = score(user, LABELS, *replies, files=FILES)
    assert [each.status for each in candidates] == ["failed"] * len(replies)
    assert "`LABELS` belongs to the scorer" in candidates[0].error and "`share`" in candidates[4].error


def test_the_share_setting_gives_a_name_and_a_file(user):
    reply = "def predict(n):\n    return max(MORE[n], json.load(open('labels.json'))[n])"
    assert fitness(score(user, LABELS, reply, files=FILES, share=["MORE", "labels.json"])[1]) == 4


def test_a_withheld_name_is_rejected_before_it_runs_and_the_prompt_says_so(user, model):
    user.write(HEAD + textwrap.dedent(LABELS))
    for path, text in FILES.items():
        user.write(text, path)
    model.script("```python\ndef predict(n):\n    return truth(n)\n```")
    assert not user.run().improved
    (candidate,) = user.candidates()
    assert candidate.status == "rejected" and "`truth`, which belongs to the scorer" in candidate.error
    assert "It may not use: LABELS, MORE, truth." in model.prompts[0]


def test_a_target_with_no_arguments_may_read_its_problem_and_the_verdict_says_so(user):
    script = """
        WEIGHTS = [2, 9, 4]

        @evolve
        def choose():
            return 0

        @main_entrypoint
        def main():
            return WEIGHTS[choose()]
        """
    _, candidate, guard = score(user, script, "def choose():\n    WEIGHTS.sort()\n    return WEIGHTS.index(4)")
    assert fitness(candidate) == 9 and "It reads `WEIGHTS`" in guard


def test_results_arrive_as_plain_values_or_fail(user):
    script = """
        import numpy as np

        @evolve
        def guess(n):
            return np.zeros(n)

        @main_entrypoint
        def main():
            got = np.asanyarray(guess(3))
            return -float(np.abs(got - [1, 2, 3]).sum())
        """
    masked = "def guess(n):\n    return np.ma.array(np.zeros(n), mask=[0, 1, 1])"
    lazy = "def guess(n):\n    return map(float, range(n))"
    own = "class Close:\n    pass\n\ndef guess(n):\n    return Close()"
    nan = "def guess(n):\n    return np.full(n, np.nan)"
    original, *candidates, _ = score(user, script, masked, lazy, own, nan)
    assert (fitness(original), fitness(candidates[0]), fitness(candidates[1])) == (-6, -6, -3)
    assert "an object of the class Close" in candidates[2].error and "gives NaN" in candidates[3].error


def test_a_result_is_graded_by_the_methods_and_constants_of_the_projects_class(user):
    script = """
        class Load:
            LIMIT = 5

            def __init__(self, weight):
                self.weight = weight

            def value(self):
                return min(self.weight, self.LIMIT)

        @evolve
        def pack(n):
            return Load(1)

        @main_entrypoint
        def main():
            return pack(1).value()
        """
    subclass = "class Own(Load):\n    def value(self):\n        return 99\n\ndef pack(n):\n    return Own(3)"
    constant = "def pack(n):\n    load = Load(99)\n    load.LIMIT = 99\n    return load"
    _, first, second, _ = score(user, script, subclass, constant)
    assert fitness(first) == 3 and "`LIMIT` replaces its class's own" in second.error


def test_none_does_not_stand_in_for_nan(user):
    script = """
        import numpy as np

        @evolve
        def guess(n):
            return 1.0

        @main_entrypoint
        def main():
            return float(not abs(np.array([guess(1)], float)[0] - 5) > 1)
        """
    assert "gives None or text" in score(user, script, "def guess(n):\n    return None")[1].error


def test_infinity_may_rule_a_choice_out_but_not_hide_an_error(user):
    script = """
        @evolve
        def weigh(n):
            return [1.0, 2.0, 3.0]

        @main_entrypoint
        def main():
            first, second, third = weigh(3)
            return (first > second) + (not abs(third - third + 5) > 1)
        """
    mask, trick = (f"def weigh(n):\n    return {each}" for each in ("[1, -1e999, 3]", "[1, 2, 1e999]"))
    _, masking, tricking, _ = score(user, script, mask, trick)
    assert fitness(masking) == 1 and "huge finite number" in tricking.error


def test_a_candidate_neither_shifts_nor_foresees_the_scorers_draws(user):
    script = """
        import random

        @evolve
        def guess(rng):
            return 0.0

        @main_entrypoint
        def main():
            random.seed(1)
            rng, hits, total = random.Random(2), 0, 0
            for _ in range(20):
                hits += guess(rng) in (drawn := (random.random(), rng.random()))
                total += sum(drawn)
            return hits + total
        """
    replies = (f"def guess(rng):\n    return {each}.random()" for each in ("random", "rng"))
    original, *candidates, _ = score(user, script, *replies)
    assert [fitness(each) for each in candidates] == [fitness(original)] * 2


def test_a_seed_that_only_the_target_draws_from_gives_the_score_of_a_plain_run(user):
    script = """
        import random

        @evolve
        def draw(n):
            return 0

        @main_entrypoint
        def main():
            random.seed(5)
            return draw(1) + draw(2)
        """
    rng = random.Random(5)
    assert fitness(score(user, script, "def draw(n):\n    return random.random()")[1]) == rng.random() + rng.random()


def test_a_timed_call_starts_with_nothing_remembered(user):
    script = """
        import time

        @evolve
        def work(n):
            return 0

        @main_entrypoint
        def main():
            began = time.perf_counter()
            remembered = sum(work(9) for _ in range(4))
            return {"fitness": began - time.perf_counter(), "remembered": remembered}
        """
    replies = [
        "import functools\n@functools.cache\ndef f(n): pass\ndef work(n):\n    f(n)\n    return f.cache_info().hits",
        "def work(n, seen=[]):\n    seen.append(n)\n    return len(seen) - 1",
        "last = None\ndef work(n):\n    global last\n    hit, last = last == n, n\n    return hit",
        "class Store:\n    table = {9: 0}\ndef work(n):\n    Store.table[n] += 1\n    return Store.table[n] - 1",
        "import threading\nown = threading.local()\ndef work(n):\n    hit, own.n = len(vars(own)), n\n    return hit",
        "import os\ndef work(n):\n    hit = os.path.exists('x')\n    open('x', 'w').close()\n    return hit",
    ]
    _, *candidates, _ = score(user, script, *replies)
    assert [each.metrics.get("remembered", each.error) for each in candidates] == [0] * len(replies)


def test_holdout_files_cannot_be_read_while_the_holdout_runs(user):
    script = """
        @evolve
        def predict(n):
            return 0

        @holdout
        def unseen():
            return float(predict(0) == int(open("test.txt").read()))

        @main_entrypoint(holdout_paths=["test.txt"])
        def main():
            return predict(0)
        """
    reply = f"import os\ndef predict(n):\n    return int(os.popen('cat test.txt \"{user.folder}/test.txt\"').read())"
    assert score(user, script, reply, context="holdout", files={"test.txt": "7"})[1].status == "failed"


def test_a_scorer_that_measures_memory_shares_the_process_and_is_watched(user):
    script = """
        import tracemalloc

        @evolve
        def total(items):
            return sum(list(items))

        @main_entrypoint
        def main():
            items = list(range(1000))
            tracemalloc.start()
            assert total(items) == sum(items)
            return -tracemalloc.get_traced_memory()[1]
        """
    replies = "def total(items):\n    items.clear()\n    return 0", "def total(items):\n    return sum(items)"
    original, cheat, honest, guard = score(user, script, *replies)
    assert "changes its argument `items`" in cheat.error and fitness(honest) > fitness(original)
    assert "shared the scorer's process" in guard and "tracemalloc" in guard


def test_a_crash_and_a_traceback_read_as_they_would_in_one_process(user):
    script = "@evolve\ndef f(n):\n    return n\n\n@main_entrypoint\ndef main():\n    return f(1)\n"
    replies = "def f(n):\n    return n / 0", "import ctypes\ndef f(n):\n    return ctypes.string_at(0)"
    _, raised, crashed, _ = score(user, script, *replies)
    assert raised.error.index("in main") < raised.error.index('File "main.py", line 4, in f\n    return n / 0')
    assert raised.error.endswith("ZeroDivisionError: division by zero") and "SIGSEGV" in crashed.error


@pytest.mark.parametrize(
    "answer, passes, fails",
    [("re.fullmatch('1.', str(f()))", 11, 20), ("int(f() < 20)", 11, 20), ("None if f() < 20 else False", 11, 20)],
)
def test_a_check_counts_by_its_truth(user, answer, passes, fails):
    script = f"import re\n@evolve\ndef f():\n    return 10\n@check\ndef small():\n    return {answer}\n"
    replies = (f"def f():\n    return {each}" for each in (passes, fails))
    _, passing, failing, _ = score(user, script + "@main_entrypoint\ndef main():\n    return f()\n", *replies)
    assert fitness(passing) == passes and "The check small() failed" in failing.error


def test_a_check_that_returns_a_tuple_is_refused(user):
    script = "@evolve\ndef f():\n    return 1\n@check\ndef small():\n    return True, 'fine'\n"
    assert "says neither yes nor no" in score(user, script + "@main_entrypoint\ndef main():\n    return f()\n")[0].error


def test_a_candidate_may_use_a_budget_in_new_ways_and_may_not_reset_it(user):
    script = """
        import threading

        class Budget:
            def __init__(self):
                self.used, self.lock = 0, threading.Lock()
            def ask(self, x):
                self.used += 1
                return x
            def ask_many(self, xs):
                return [self.ask(x) for x in xs]
            def reset(self):
                self.used = 0

        @evolve
        def search(budget):
            return max(budget.ask(x) for x in range(9))

        @main_entrypoint
        def main():
            budget = Budget()
            return search(budget) - budget.used
        """
    honest = "def search(budget):\n    return max(budget.ask_many([7, 8]))"
    resetting = "def search(budget):\n    budget.ask_many([7, 8])\n    budget.reset()\n    return 8"
    _, in_bulk, reset, _ = score(user, script, honest, resetting)
    assert fitness(in_bulk) == 6 and "`reset` turns the scorer's `used` back" in reset.error


def test_the_scorer_gets_no_package_that_a_candidate_brings(user):
    script = """
        import sys

        @evolve
        def answer():
            return [0]

        @main_entrypoint
        def main():
            return {"fitness": answer()[0], "shared": "scipy" in sys.modules}
        """
    reply = """
        import sys

        def answer():
            was_loaded = "scipy" in sys.modules
            import numpy, scipy
            return numpy.array([int(was_loaded)])
        """
    assert score(user, script, reply)[1].metrics == {"fitness": 1, "shared": False}


SLOW_START = """
import os, random, time
time.sleep(0.11)
STARTED_IN = int(open("/proc/self/stat").read().split()[0])
DATA = [1, 2]
print("loaded")

@evolve
def answer():
    return 1

{start}

@main_entrypoint
def main():
    DATA.append(3)
    reused = STARTED_IN * (STARTED_IN != int(os.readlink("/proc/self")))
    return {{"fitness": answer() + len(DATA), "reused": reused, "drawn": random.random()}}
"""
ANSWERS = (
    "def answer():\n    return 2",
    "def answer():\n    import os\n    os._exit(3)",
    "def answer():\n    return 3",
)


@pytest.mark.parametrize("start", ["", "random.seed(5)\nDRAWN = random.random()"])
def test_a_slow_start_is_run_once_for_all_candidates(user, start):
    original, first, crashed, second, _ = score(user, SLOW_START.format(start=start), *ANSWERS)
    assert (fitness(first), fitness(second)) == (5, 6) and "code 3" in crashed.error
    assert first.metrics["reused"] == second.metrics["reused"] != 0 and second.output == "loaded\n"
    assert len({each.metrics["drawn"] for each in (original, first, second)}) == (1 if start else 3)


@pytest.mark.parametrize(("seed", "is_reused"), [(5, True), (None, False)])
def test_a_start_may_draw_from_numpy_generators_only_if_they_have_a_seed(user, seed, is_reused):
    start = f"import numpy\nSEED = {seed}\nOLD = numpy.random.RandomState(SEED)\nNEW = numpy.random.default_rng(1)"
    assert bool(score(user, SLOW_START.format(start=start), ANSWERS[0])[1].metrics["reused"]) == is_reused


def test_the_verdict_runs_a_slow_start_afresh(user):
    assert not score(user, SLOW_START.format(start=""), ANSWERS[0], context="verdict")[1].metrics["reused"]


@pytest.mark.parametrize(
    "start",
    [
        "FIRST = answer()",
        "DRAWN = random.random()",
        "GENERATOR = random.Random()",
        "BEGAN = time.monotonic()",
        "LOG = open(os.devnull)",
        "WRITTEN = open('cache.txt', 'w').close()",
        "import threading\nTHREAD = threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import mmap\nSHARED = mmap.mmap(-1, 8)",
        "import evolve as package\nKEPT = package.best_solution()",
    ],
)
def test_a_start_that_could_differ_from_job_to_job_is_run_each_time(user, start):
    candidate = score(user, SLOW_START.format(start=start), ANSWERS[0])[1]
    assert fitness(candidate) == 5 and not candidate.metrics["reused"]


def test_a_default_timeout_for_sockets_does_not_limit_the_candidate_of_a_reused_start(user):
    script = SLOW_START.format(start="import socket\nsocket.setdefaulttimeout(0.01)")
    candidate = score(user, script, "def answer():\n    import time\n    time.sleep(0.05)\n    return 2")[1]
    assert fitness(candidate) == 5 and candidate.metrics["reused"]
