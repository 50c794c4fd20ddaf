"""What comes back from a script, and how a failure reads."""

import math
import sys

import pytest

from evolve.executor.worker.watch import CHEAP_CALLS, TargetWatch
from evolve.program import Target

GUESS = (Target(path="main.py", name="guess", kind="function"),)


def test_numbers_become_metrics_and_the_rest_notes(sandbox):
    sandbox.start(libraries=("numpy",))
    evaluation = sandbox.score("""
        import numpy as np
        print('{"fitness": 999}')
        return {"a": np.float32(1.5), "b": np.int64(2), "c": np.True_, "d": np.array(3.0), "nan": float("nan"),
                "huge": -10**400, "curve": np.arange(3), "long": "x" * 100_000, "odd": "\\ud800"}
    """)
    metrics = dict(evaluation.metrics)
    assert math.isnan(metrics.pop("nan"))
    assert metrics == {"a": 1.5, "b": 2, "c": True, "d": 3.0, "huge": -math.inf}
    assert (evaluation.notes["curve"], evaluation.notes["odd"]) == ("[0 1 2]", "\\ud800")
    assert len(evaluation.notes["long"]) < 4100
    assert evaluation.output == '{"fitness": 999}\n'
    assert evaluation.seconds > 0 and evaluation.memory_mb > 1


def test_each_failure_names_its_cause(anywhere):
    causes = {
        "return None": "returned None",
        "return [1]": "returned a list",
        "return dict.fromkeys(range(5000), 1)": "past the limit of 1,000",
        "sys.exit(0)": "sys.exit, with 0",
        "os._exit(3)": "os._exit) with code 3",
        "os.abort()": "SIGABRT",
        "__import__('ctypes').string_at(0)": "SIGSEGV",
        "input()": "waited for input()",
        "return main()": "RecursionError",
        "return (": "SyntaxError",
    }
    for body, cause in causes.items():
        assert cause in anywhere.score(body).error
    assert anywhere.value("return 7") == 7


def test_a_traceback_holds_only_the_users_frames(anywhere):
    anywhere.write("pkg/lib.py", "try:\n    {}['k']\nexcept KeyError:\n    1 / 0\n")
    error = anywhere.score("import pkg.lib").error
    files = [line.split('"')[1] for line in error.splitlines() if line.startswith("  File")]
    assert files == ["pkg/lib.py", "main.py", "pkg/lib.py"]
    assert error.endswith("ZeroDivisionError: division by zero")


def test_the_first_result_ends_the_script(sandbox):
    evaluation = sandbox.script("""
        @main_entrypoint
        def main(value):
            return value
        main(1)
        print("after")
        main(2)
    """)
    assert (evaluation.metrics, evaluation.output) == ({"": 1}, "")


def test_an_entry_point_that_the_script_leaves_uncalled_is_called(sandbox):
    other = "@main_entrypoint\ndef other():\n    return 0\n"
    for definition in ("def main():\n    return 5", "async def main():\n    return 5", "def main():\n    yield 5"):
        assert sandbox.script(f"@main_entrypoint\n{definition}\n{other}sys.exit()").metrics == {"": 5}
    assert "needs arguments" in sandbox.script("@main_entrypoint\ndef main(data): ...").error
    assert "without defining its entry point, main()" in sandbox.script(other).error


def test_an_entry_point_may_be_called_from_a_thread_beside_an_idle_pool(sandbox):
    evaluation = sandbox.script("""
        import concurrent.futures, threading
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(int).result()
        main = main_entrypoint(lambda value: value)
        threading.Timer(0.05, main, [9]).start()
    """)
    assert evaluation.metrics == {"": 9}


def test_a_module_runs_with_its_arguments_and_working_directory(anywhere):
    data = anywhere.write("work/data.txt", "40")
    anywhere.write("work/pkg/__init__.py", "TWO = 2")
    body = "from . import TWO\nassert __name__ == '__main__' and os.path.exists('data.txt')\n"
    anywhere.write("work/pkg/bench.py", anywhere.entry(body + "return int(open(sys.argv[1][7:]).read()) + TWO"))
    command = {"script": "work/pkg/bench.py", "module": "pkg.bench", "cwd": "work", "arguments": (f"--data={data}",)}
    anywhere.start(command=command)
    evaluation = anywhere.run()
    assert (evaluation.error, evaluation.metrics) == (None, {"": 42})


@pytest.mark.parametrize("libraries", [("numpy",), ()], ids=["preloaded", "imported-by-the-script"])
def test_a_seed_repeats_a_run(sandbox, libraries):
    sandbox.start(libraries=libraries)
    body = "import random, numpy\nreturn {'python': random.random(), 'numpy': numpy.random.rand()}"
    first, again, other = (sandbox.score(body, seed=seed).metrics for seed in (1, 1, 2))
    assert first == again
    assert first["python"] != other["python"] and first["numpy"] != other["numpy"]
    assert sandbox.value("return sys.flags.hash_randomization") == 0


def test_output_keeps_its_head_and_tail(sandbox):
    output = sandbox.score("print('first', 'x' * 1_000_000, 'last')\nos._exit(1)").output
    assert output.startswith("first") and output.endswith("last\n") and "left out" in output
    assert len(output) < 8200


def test_passed_values_are_masked_even_where_text_is_cut(sandbox):
    sandbox.start(env={"TOKEN": "QZ-dummy-JK"})
    for padding in range(11):
        text = f"text = '.' * {padding} + os.environ['TOKEN'] * 9000\nprint(text)\n"
        returned, raised = (sandbox.score(text + end) for end in ("return {'note': text}", "raise ValueError(text)"))
        for shown in (returned.output, returned.notes["note"], raised.error):
            assert "[hidden]" in shown and not set("QZJ") & set(shown)


def test_the_watch_tells_whether_a_target_ran(sandbox):
    def ran(body, watch=GUESS):
        definitions = "def guess(): return 1\nclass Other:\n    def guess(self): return 2\n"
        return sandbox.run({"main.py": definitions + sandbox.entry(body + "\nreturn 0")}, watch=watch).target_ran

    assert ran("guess()\nassert sys.gettrace() is None") is True
    assert ran("import threading\nthread = threading.Thread(target=guess)\nthread.start()\nthread.join()") is True
    assert ran("Other().guess()") is False
    assert ran("Other().guess()", (Target(path="main.py", name="Other.guess", kind="function"),)) is True
    assert ran("subprocess.run(['true'])") is None
    assert ran("Other()", (Target(path="main.py", name="Other", kind="class"),)) is None
    assert ran("guess()", ()) is None


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="looking costs nothing there")
def test_the_lookout_for_a_target_gives_up_before_it_can_cause_a_timeout(tmp_path):
    (tmp_path / "main.py").write_text("def f():\n    pass\n")
    watch = TargetWatch([Target(path="main.py", name="f", kind="function")], str(tmp_path), seconds=0)
    watch.start()
    sum(1 for _ in range(CHEAP_CALLS + 5))
    assert sys.gettrace() is None and watch.has_run() is None
