import json

from evolve.program import Target

TARGET = Target(path="main.py", name="rule", kind="function")
ENTRY = """
        @main_entrypoint
        def main():
            {}
            return 1
        main()
"""


def recorded(sandbox, definitions, calls, target=TARGET):
    evaluation = sandbox.script(definitions + ENTRY.format(calls), sample=(target,))
    assert evaluation.error is None
    return json.loads(evaluation.answer)[target.id]


def test_arguments_locals_attributes_and_items_are_recorded(sandbox):
    definitions = """
        LIMIT = 7
        class Job:
            def __init__(self, size):
                self.size, self.name, self.urgent, self._secret = size, "job", size > 1, 5
            @property
            def broken(self):
                raise ValueError
        def rule(job, entry, queue):
            twice = 2 * job.size
            return min(twice, LIMIT)"""
    table = recorded(sandbox, definitions, "[rule(Job(n), {'age': n / 2}, [0] * n) for n in (1, 2)]")["rule"]
    assert table["columns"] == {
        "LIMIT": [7, 7],
        "job.size": [1, 2],
        "job.urgent": [0, 1],
        "entry['age']": [0.5, 1],
        "len(queue)": [1, 2],
        "twice": [2, 4],
    }
    assert (table["truths"], table["arrays"]) == (["job.urgent"], [])


def test_an_array_gives_a_row_for_each_distinct_element(sandbox):
    definitions = """
        import numpy as np
        def rule(item, bins):
            return item - bins"""
    table = recorded(sandbox, definitions, "[rule(n, np.array([n, 5, *[9] * 200])) for n in (1, 2)]")["rule"]
    rows = sorted(zip(table["groups"], *table["columns"].values(), strict=True))
    assert rows == [(0, 1, 1), (0, 1, 5), (0, 1, 9), (1, 2, 2), (1, 2, 5), (1, 2, 9)]
    assert table["arrays"] == ["bins"]


def test_an_endless_evaluation_is_cut_short_and_sampled_evenly_and_alike_each_time(sandbox):
    definitions = """
        import itertools
        def rule(n):
            return n"""
    first, second = (recorded(sandbox, definitions, "[rule(n) for n in itertools.count()]") for _ in range(2))
    seen = first["rule"]["columns"]["n"]
    assert first == second
    assert len(seen) == 384 and min(seen) < 10_000 and max(seen) > 30_000


def test_the_methods_of_a_class_are_recorded_apart(sandbox):
    definitions = """
        class Rule:
            def __init__(self, rate):
                self.rate = rate
            def score(self, x):
                return x * self.rate"""
    tables = recorded(sandbox, definitions, "Rule(3).score(2)", Target(path="main.py", name="Rule", kind="class"))
    assert tables["score"]["columns"] == {"self.rate": [3], "x": [2]}


def test_other_jobs_record_nothing(sandbox):
    assert sandbox.score("return 1").answer == ""


def test_calls_in_other_threads_are_recorded(sandbox):
    definitions = """
        from concurrent.futures import ThreadPoolExecutor
        def rule(x):
            return x"""
    assert recorded(sandbox, definitions, "list(ThreadPoolExecutor(1).map(rule, (1, 2)))")["rule"]["columns"] == {
        "x": [1, 2]
    }
