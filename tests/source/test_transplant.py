from dataclasses import replace

import pytest

from evolve.errors import InvalidConfigError
from evolve.program import Target
from evolve.source.document import Document
from evolve.source.patch import rebase_program
from evolve.source.project import Sources
from evolve.source.target_file import TargetFile

THEN = "import math\n\ndef f():\n    return math.floor(1.5)\n"


def sources(text):
    return Sources([TargetFile(Document("a.py", text.encode()), [Target(path="a.py", name="f", kind="function")])])


ORIGINAL = sources(THEN).original("r.0")
WINNER = replace(ORIGINAL, targets={"a.py::f": "def f():\n    return N\n"}, helpers={"a.py": ("N = 7\n",)})


def result(program, today):
    names, now = {}, sources(today)
    exec(now.files["a.py"].render(rebase_program(program, sources(THEN), now)), names)
    return names["f"]()


def test_an_import_that_was_tidied_away_comes_back():
    assert result(ORIGINAL, "def f():\n    return 2\n") == 1


def test_the_stored_helper_wins_over_its_edited_copy():
    assert result(WINNER, "N = 5\n\ndef f():\n    return N\n") == 7


@pytest.mark.parametrize(
    "today", ["def f():\n    return N\n\nN = 5\n", "N = 5\n\ndef f():\n    return 1\n\ndef score():\n    return N\n"]
)
def test_a_helper_that_would_be_hidden_or_would_change_the_scorer_does_not_fit(today):
    with pytest.raises(InvalidConfigError, match="its own `N`"):
        result(WINNER, today)
