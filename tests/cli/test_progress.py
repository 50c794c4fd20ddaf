from people import eventually
from scripted import Stream, answer, chunk

import evolve
from evolve.cli import progress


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
