import pytest

from evolve.scorers.workload.output import find_difference
from evolve.scorers.workload.sandboxed.messages import PRINTED


def difference(new, *originals):
    return find_difference({PRINTED: new.split("\n")}, [{PRINTED: each.split("\n")} for each in originals])


@pytest.mark.parametrize(
    ("new", "originals"),
    [
        ("7 rows\ndone in 80 ms", ["7 rows\ndone in 1.2s"] * 2),
        ("elapsed: 0.1", ["elapsed: 2.0"] * 2),
        ("9000 rows/s", ["300 rows/s"] * 2),
        ("pid 3", ["pid 100", "pid 205"]),
        ("in /tmp/cd", ["in /tmp/ab", "in /tmp/xy"]),
        ("b\nc\na", ["a\nb\nc", "c\na\nb"]),
        ("total 7", ["tick\ntotal 7", "tick\ntick\ntotal 7"]),
    ],
)
def test_what_the_original_does_not_repeat_may_differ(new, originals):
    assert not difference(new, *originals)


@pytest.mark.parametrize(
    ("new", "originals"),
    [
        ("8 rows in 0.1s", ["7 rows in 1.2s", "7 rows in 1.3s"]),
        ("b\na", ["a\nb"] * 2),
        ("a\nb", ["a"] * 2),
        ("error 3", ["pid 100", "pid 205"]),
        ("b\nc\nc", ["a\nb\nc", "c\na\nb"]),
        ("total 8", ["tick\ntotal 7", "tick\ntick\ntotal 7"]),
    ],
)
def test_anything_else_may_not(new, originals):
    assert PRINTED in difference(new, *originals)


def test_written_files_count():
    old = [{PRINTED: [], "out.csv": ["1,2"]}] * 2
    assert "out.csv" in find_difference({PRINTED: [], "out.csv": ["1,3"]}, old)
    assert "does not write out.csv" in find_difference({PRINTED: []}, old)
    assert "writes cache" in find_difference({**old[0], "cache": ["x"]}, old)
