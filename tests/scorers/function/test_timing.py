"""What decides speed, and how the result is put."""

import time
from dataclasses import replace

import pandas as pd
import pytest
from scripted import fenced
from typer.testing import CliRunner

from evolve.cli.app import app
from evolve.program import Evaluation
from evolve.scorers.function.report import warn_of_noise
from evolve.scorers.function.sandboxed.clock import Stopwatch
from evolve.scorers.function.sandboxed.inputs.enlarge import STYLES, enlarge_call
from evolve.scorers.function.sandboxed.inputs.roles import assign_roles
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.speedup import describe_speedup, is_clear_gain


def enlarge(*arguments, **options):
    return enlarge_call((arguments, {}), 10, **options)[0]


def timing(speedup):
    return {"speedup": speedup, "original_seconds": 0.018, "seconds": 0.018 / speedup}


def case(origin, seconds):
    return Case(target_index=0, packed=f"{origin} {seconds}", origin=origin, seconds=seconds)


def test_an_enlarged_list_keeps_its_order_and_its_share_of_repeats():
    rising, falling, mixed, limit = enlarge([1, 4, 9], ["b", "a"], [2, 7, 2, 1], 3)
    assert rising == sorted(set(rising)) and len(rising) == 30
    assert falling == sorted(set(falling), reverse=True) and len(falling) == 20
    assert mixed != sorted(mixed) and (len(mixed), len(set(mixed))) == (40, 30)
    assert limit == 3


def test_an_enlarged_graph_leads_to_its_own_nodes():
    [graph] = enlarge({"rome": ["nice"], "nice": ["rome", "nice"]})
    assert len(graph) == 20 and all(town in graph for towns in graph.values() for town in towns)


def test_the_copies_of_a_graph_are_joined():
    [edges], [graph] = enlarge([(0, 1), (1, 2)]), enlarge({0: [1], 1: []})
    assert edges == [(node, node + 1) for node in range(29)]
    assert graph[0] == [1, 2] and graph[16] == [17, 18]


def test_a_count_of_steps_grows_where_larger_collections_add_no_work():
    assert enlarge({"rome": ["rome"]}, 3, style=STYLES[-1]) == ({"rome": ["rome"]}, 30)


def test_enlarged_records_keep_their_fields_and_the_words_that_the_code_knows():
    [rows] = enlarge([{"id": 1, "state": "open"}, {"id": 2, "state": "open"}], kept=["open"])
    assert len({row["id"] for row in rows}) == 20 and {row["state"] for row in rows} == {"open"}


def test_an_enlarged_series_continues_its_index():
    [series] = enlarge(pd.Series([3.0, 1.0], pd.date_range("2024-01-01", periods=2)))
    assert list(series.index) == list(pd.date_range("2024-01-01", periods=20))


def test_generated_inputs_are_timed_only_if_there_is_no_real_one():
    generated = [case("generated", 0.001 * n) for n in range(1, 5)]
    assert {each.origin for each in assign_roles([*generated, case("recorded", 1e-6)]) if each.timed} == {"recorded"}
    assert any(each.timed for each in assign_roles(generated))


def test_the_holdout_is_not_timed_on_trivial_calls_alone():
    cases = assign_roles([case("recorded", seconds) for seconds in (0.5, 2e-6, 1e-6)])
    assert [each.timed for each in cases if each.is_held_out] == [False]


def test_waiting_counts_as_time():
    stopwatch = Stopwatch()
    time.sleep(0.01)
    assert stopwatch.read() >= 0.01


@pytest.mark.parametrize(
    ("speedup", "words"),
    [
        (6, "6.0 times faster, 18 ms → 3 ms"),
        (0.01, "100 times slower, 18 ms → 1.8 s"),
        (1, "about as fast, 18 ms → 18 ms"),
    ],
)
def test_a_speedup_is_put_plainly(speedup, words):
    assert describe_speedup(timing(speedup)) == words


def test_a_gain_is_clear_only_if_every_run_shows_it_on_a_steady_machine():
    steady, fast = [timing(0.95), timing(1.05)], [timing(2), timing(2.2)]
    assert is_clear_gain(fast, steady)
    assert not is_clear_gain([*fast, timing(1.4)], steady) and not is_clear_gain(fast, [*steady, timing(0.6)])
    assert not is_clear_gain([{"speedup": 9}], [{"speedup": 1}])


def test_an_original_that_is_far_from_itself_gives_a_warning():
    [warning] = warn_of_noise([Evaluation(metrics=timing(each)) for each in (0.37, 1, 1.22)])
    assert "too noisy" in warning and "0.37 to 1.22" in warning
    assert not list(warn_of_noise([Evaluation(metrics=timing(1.03))]))


def test_work_that_moves_to_the_import_is_no_gain_and_the_prompt_shows_what_matters(user, model):
    user.write("class Base:\n    def weigh(self, count):\n        return sum(range(count))\n", "base.py")
    user.write(
        "from base import Base\n\ndef logged(function):\n    return function\n\n"
        "@logged\ndef total(scale, count, api_key):\n    return scale.weigh(min(count, 300_000))\n",
        "sums.py",
    )
    user.write("import base, sums\n\nsums.total(base.Base(), 300_000, 'hunter' + '2')\n", "job.py")
    model.script(
        fenced(
            "_FULL = sum([each for each in range(300_000)])\n\n@logged\ndef total(scale, count, api_key):\n"
            "    return _FULL if count >= 300_000 else scale.weigh(count)\n"
        )
    )
    words = ["optimize", "sums.py::total", "--workload", "python job.py", "--iterations", "1", "--workers", "1"]
    output = CliRunner().invoke(app, words).output
    assert user.candidates()[0].metrics["added_import_seconds"] > 0, output
    assert "No gain." in output and "times slower" in output.partition("No gain.")[2]
    prompt = model.prompts[0]
    assert "`count`: int: 300000" in prompt and "return sum(range(count))" in prompt and "runs on Python 3" in prompt
    assert "hunter2" not in prompt and "def logged" not in prompt


def test_cheap_calls_are_timed_in_the_proportions_of_the_workload():
    quick = [replace(case("recorded", 1e-6 + 1e-9 * n), weight=100) for n in range(90)]
    slow = [replace(case("recorded", 1e-4 + 1e-9 * n), weight=1) for n in range(30)]
    timed = [each for each in assign_roles([*quick, *slow]) if each.timed and not each.is_held_out]
    shares = [each.weight * each.seconds for each in timed]
    assert len(timed) == 24 and sum(each.weight for each in timed) == pytest.approx(24)
    assert sum(share for each, share in zip(timed, shares, strict=True) if each.seconds > 1e-5) == pytest.approx(
        sum(shares) / 4
    )
