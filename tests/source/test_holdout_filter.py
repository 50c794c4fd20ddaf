import runpy

import pytest
from people import script

from evolve.proposers.agent.sandbox import AgentFolder
from evolve.ranking import Ranking
from evolve.runner.builders.proposer import choose_proposer
from evolve.source.holdout_filter import HoldoutFilter

FILES = ["data/train.csv", "data/test.csv", "data/test_2.csv", "data/held/train.csv", "seen/a.csv", "seen.py"]
READING = """
import seen

def load(name):
    return open(f"data/{{name}}.csv").read()

@evolve
def answer():
    return 1

@holdout
def exam():
    return {}
"""
SHARING = """
ALL = [1, 2]

def halves(values):
    return values[:1], values[1:]

{}

@evolve
def answer():
    return 1

@holdout
def exam():
    return sum(TEST)
"""


@pytest.mark.parametrize(
    "held, seen, withheld",
    [
        ("load('test')", "{'test': load('train')}", ["data/test.csv"]),
        ("Path('data/held').iterdir()", "load('train')", ["data/held/train.csv"]),
        ("Path('data') / 'held' / 'train.csv'", "'data/train.csv'", ["data/held/train.csv"]),
        ("os.path.join(ROOT, 'data', 'test.csv')", "0", ["data/test.csv"]),
        ("glob('data/test*.csv')", "load('train')", ["data/test.csv", "data/test_2.csv"]),
        ("f'{ROOT}/data/test_{n}.csv'", "load('train')", ["data/test_2.csv"]),
        ("Path('data/held').glob('*.csv')", "load('train'), Path('seen').iterdir()", ["data/held/train.csv"]),
        ("{'test': load('train'), 'data': f'{a}s'}", "load('train')", []),
        ("'seen'", "0", ["seen/a.csv"]),
    ],
)
def test_files_that_only_the_holdout_names_are_withheld(user, held, seen, withheld):
    for path in FILES:
        user.write("", path)
    user.write(script(READING.format(held), seen))
    assert sorted(HoldoutFilter(user.load()[1]).withheld) == withheld


def test_the_user_is_told_of_data_in_view_until_holdout_paths_is_set(user):
    user.write(script(READING.format("load(NAME)"), "load(OTHER)"))
    for path in ("data/a.csv", "data/b.csv", "requirements.txt"):
        user.write("", path)
    told = []
    for settings in ({"agent": "python"}, {"agent": "python", "holdout_paths": "data/a.csv"}):
        choose_proposer(*user.load(**settings), Ranking(), [], told.append)
        user.folder.with_name("snapshot").rename(user.folder.with_name(f"snapshot{len(settings)}"))
    assert len(told) == 1 and told[0].startswith("The agent can read data/a.csv, data/b.csv. ")


@pytest.mark.parametrize(
    "definitions, ending",
    [
        ("TRAIN, TEST = [1], [71717]", "print(main(), exam())"),
        ("MORE = [71717]\n(TRAIN, n), TEST = (\n    ([1], 2),\n    MORE,\n)", "held = exam()\n    print(held, main())"),
        ("TRAIN = [1]; TEST = [71717]", "assert exam() == 71717\n    print(main())"),
        ("TRAIN, TEST = halves(ALL)", "for each in TEST:\n        print(71717)\n    print(main())"),
        ("TRAIN = TEST = [1]\ndef report():\n    print(main())\n    return exam()", "report()"),
        ("from cases import TRAIN, TEST", "print(main(), TEST)"),
    ],
)
def test_the_copy_runs_without_the_held_out_values(user, tmp_path, monkeypatch, capsys, definitions, ending):
    user.write("TRAIN, TEST = [1], [71717]\n", "cases.py")
    user.write(f"{script(SHARING.format(definitions), 'sum(TRAIN)')}\nif __name__ == '__main__':\n    {ending}\n")
    holdout_filter = HoldoutFilter(user.load()[1])
    folder = AgentFolder(holdout_filter, tmp_path / "copy").folder
    paths = ["main.py", "cases.py"] if "cases" in definitions else ["main.py"]
    copied = "".join((folder / path).read_text() for path in paths)
    read = "".join(line for path in paths for _, line in holdout_filter.lines(path))
    prompted = "".join(excerpt.text for excerpt in holdout_filter.project.scoring)
    for shown in (copied, read, prompted):
        assert "71717" not in shown and "TEST" not in shown and ("TRAIN =" in shown or "TRAIN, _ =" in shown)
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(str(folder / "main.py"), run_name="__main__")
    assert capsys.readouterr().out == "1\n"


@pytest.mark.parametrize(
    "definitions", ["TRAIN, TEST = halves([1, 71717])", "TEST, UNUSED = [1], [71717]\nTRAIN = [1]"]
)
def test_what_cannot_be_parted_from_held_out_values_is_cut_with_them(user, definitions):
    user.write(script(SHARING.format(definitions), "sum(TRAIN)"))
    assert "71717" not in HoldoutFilter(user.load()[1]).document("main.py").text()


def test_a_script_runs_without_the_holdout_of_another_module(user):
    user.write("from evolve import holdout\n\n@holdout\ndef exam():\n    return 1\n", "exams.py")
    user.write(f"import exams\nfrom exams import exam as last\n{user.read()}    print(last(), exams.exam())\n")
    assert HoldoutFilter(user.load()[1]).document("main.py").text().split()[-2:] == ["print(main())", "pass"]
