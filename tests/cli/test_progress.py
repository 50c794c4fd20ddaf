from types import SimpleNamespace

from people import eventually
from scripted import Stream, answer, chunk

import evolve
from evolve.cli import progress
from evolve.events import Evaluated
from evolve.program import Evaluation, Program, VerdictProgress
from evolve.ranking import Ranking


def test_the_terminal_tells_that_a_model_thinks_and_then_writes(user, model, monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "_SECONDS_OF_SILENCE", 0)
    monkeypatch.setattr(progress._Progress, "_print", lambda self, line: lines.append(line.plain))

    def until(words):
        return lambda: eventually(lambda: any(words in line for line in lines))

    thought = [chunk(content=piece) for piece in ("<th", "ink>", "Seven, perhaps. ")]
    said = [chunk(content="</think>"), chunk(content=answer(7))]
    model.script(Stream(*thought, until("scripted is thinking: "), *said, until("is writing"), chunk("stop"), "[DONE]"))
    assert evolve.run("main.py", iterations=1).improved


def test_a_combined_program_gets_no_ratio_before_the_verdict(capsys):
    shown = progress._Progress(quiet=False, verbose=False)
    shown._started, shown._is_whole_program = SimpleNamespace(ranking=Ranking(metric="speedup")), True
    shown._running["a.1"] = Program(id="a.1", idea="a.py::f is 3.0 times faster.")
    for id, context, seconds in [("a.0", "search", 1), ("a.1", "search", 2), ("a.1", "verdict", 2)]:
        metrics = {"speedup": 1 / seconds, "seconds": seconds, "original_seconds": 1}
        shown._handle_event(Evaluated(program=id, context=context, seed=0, evaluation=Evaluation(metrics=metrics)))
    assert capsys.readouterr().err.splitlines() == [
        "     0  original  1 s",
        "     1  combined  a.py::f is 3.0 times faster.",
    ]


def test_the_verdicts_progress_has_the_time_that_is_left(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 100)
    running, ending = (progress.describe_verdict(VerdictProgress(done=2, planned=7, ends=at)) for at in (190, 99))
    assert (running, ending) == (f"{ending}, with about 1 min 30 s left", "the verdict has made 2 of 7 runs")
