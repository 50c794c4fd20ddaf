from pathlib import Path

import pytest

from evolve.scorers.command.command_line import PythonCall, list_python_calls, read_plain_python_call
from evolve.scorers.command.sandboxed.metrics import choose_reading, read_sources


@pytest.mark.parametrize(
    ("output", "file", "values"),
    [
        ('loss=1\n{"loss": 2}\n3', '{\n "loss": 4\n}', {"loss": 4}),
        ('loss=1\n{"loss": 9}\n{"loss": 2, "why": "late"}\n3', "", {"loss": 2, "why": "late"}),
        ("METRIC loss=1e-3\nrows: 1,200\n3", "", {"loss": 0.001, "rows": 1200}),
        ("loss=5\n\x1b[1mloss\x1b[0m = -.5, took: 12ms", "", {"loss": -0.5, "took": 12}),
        ("date: 2026-01-02\nversion=1.2.3\nat: 12:30\nlevel: info\nloss: 2.", "", {"loss": 2}),
        ("rows: 3\n 0.25 \n", "", {"loss": 0.25}),
        ("7\nall done", "", {}),
    ],
)
def test_the_first_source_with_the_metric_is_read(output, file, values):
    assert choose_reading(read_sources(output, file, 1, "loss"), ["loss"]).values == values


@pytest.mark.parametrize("output", ["loss=0\nxloss=3", '{"loss": 0}\nx{"loss": 3}', "3\n0"])
def test_a_second_report_is_counted_even_behind_a_prefix(output):
    assert choose_reading(read_sources(output, "", 0, "loss", ["loss"]), ["loss"]).counts["loss"] == 2


@pytest.mark.parametrize(
    ("command", "plain", "started"),
    [
        ("python3 -u b.py 'a*' -n 3", PythonCall(file="b.py", arguments=("a*", "-n", "3")), [PythonCall(file="b.py")]),
        ("python -m pkg.b", PythonCall(module="pkg.b"), [PythonCall(module="pkg.b")]),
        ("make && N=1 python b.py | tail -1", None, [PythonCall(file="b.py")]),
        ("other/bin/python b.py", None, [PythonCall(file="b.py")]),
        ("python -c pass", None, []),
    ],
)
def test_a_command_line_is_read(command, plain, started):
    assert (read_plain_python_call(command, Path.cwd()), list_python_calls(command)) == (plain, started)


@pytest.mark.parametrize(
    ("text", "milliseconds"),
    [("950ms", 950), ("1.2s", 1200), ("800 \u00b5s per call", 0.8), ("1m3.5s", 63500), ("7 s=3", 7), ("0,35", None)],
)
def test_a_time_is_read_in_the_originals_unit(text, milliseconds):
    reading = choose_reading(read_sources(f"time: {text}", "", 0, "time"), ["time"])
    assert reading.convert_times({"time": "ms"}).values.get("time") == pytest.approx(milliseconds)
