from types import SimpleNamespace

from markdown_it import MarkdownIt

from evolve.program import OptimizeRequest, Program
from evolve.result import HotSpot, WorkloadTime
from evolve.runner.evidence import ConfirmedGain, format_commit_message, format_pull_request

IDEA = "Use @cache. Fixes #12, GH-3 [skip ci] <!-- ![x](http://example.com/x) \x1b[2J\0\nSigned-off-by: Ada"
GAIN = ConfirmedGain(
    program=Program(id="a.1"),
    title="Speed up Text.__call__",
    idea=IDEA,
    evidence=["6.0 times faster, 18 µs → 3 µs."],
    warnings=[],
)


def test_a_models_words_give_no_command_in_a_commit():
    message = " ".join(format_commit_message(GAIN).split())
    assert "Use cache." in message and GAIN.evidence[0] in message and message.isprintable()
    assert not [each for each in ("@", "#12", "GH-3", "[skip ci]", "Signed-off-by:") if each in message]


def test_a_models_words_are_no_markup_in_a_pull_request():
    result = SimpleNamespace(
        run="a",
        workload=WorkloadTime(before=2, after=1, runs=3),
        hot_spots=[HotSpot(target="a.py::f", share=0.5, outcome="Skipped: it takes int | <b>")],
        checked=[],
        warnings=["Text.__call__: slower for '<img src=x> @cache'"],
    )
    started = SimpleNamespace(
        optimize_request=OptimizeRequest(blueprint="algorithm_optimization", targets=(), workload="python `which job`")
    )
    text = format_pull_request(started, result, [GAIN], ["0" * 40, "1" * 40], [])
    pieces = [each for block in MarkdownIt().enable("table").parse(text) for each in block.children or ()]
    assert {each.type for each in pieces} == {"text", "code_inline"}
    prose, code = (" ".join(each.content for each in pieces if each.type == kind) for kind in ("text", "code_inline"))
    assert GAIN.evidence[0] in prose and not set("@#") & set(prose)
    assert "python `which job`" in code and "| <b>" in code and "Text.__call__" in code
