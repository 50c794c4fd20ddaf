import sys
from types import SimpleNamespace

import pytest
from people import SCRIPT

from evolve.cli.script import require_no_lost_flag
from evolve.errors import InvalidConfigError

OWN = ["--max-cost", "--seed"]


def test_a_budget_before_the_evolve_flag_stops_the_run(user, model):
    done = user.types("python", "main.py", "--max-cost", "1", "--evolve", exits=2)
    assert "--max-cost stands before --evolve" in done.stderr and not model.requests


@pytest.mark.parametrize("argument", ["--max-cost", "--max-cost=1", "--max_cost"])
@pytest.mark.parametrize("code", ["", "max_cost = 3", "import argparse\nargparse.ArgumentParser().parse_known_args()"])
def test_a_flag_that_the_script_never_names_is_refused(user, argument, code):
    user.write(SCRIPT + code)
    with pytest.raises(InvalidConfigError, match="after --evolve"):
        require_no_lost_flag(user.folder / "main.py", ["data.csv", argument], OWN)


@pytest.mark.parametrize(
    "code",
    [
        "parser.add_argument('--seed')",
        "seed = sys.argv[sys.argv.index('--seed') + 1]",
        "import typer\ndef run(seed: int = 0): ...",
        "import tyro\nclass Settings:\n    seed: int",
        "for name in {'seed': 0}: parser.add_argument(f'--{name}')",
        "import docopt\n'Usage: main.py [--seed=N]'",
    ],
)
def test_a_script_keeps_a_flag_of_the_same_name_that_it_reads(user, code):
    user.write(SCRIPT + code)
    with pytest.raises(InvalidConfigError, match=r"^--max-cost"):
        require_no_lost_flag(user.folder / "main.py", ["--seed", "1", "--other", "--max-cost", "1"], OWN)


@pytest.mark.parametrize(
    "code",
    [
        "import argparse\ndef command():\n    return argparse.ArgumentParser().parse_args()",
        "if __name__ == '__main__':\n    parser.add_argument('--max-cost')",
    ],
)
def test_the_command_line_of_an_imported_module_does_not_count(user, monkeypatch, code):
    user.write(code, "tool.py")
    monkeypatch.setitem(sys.modules, "tool", SimpleNamespace(__file__=str(user.folder / "tool.py")))
    with pytest.raises(InvalidConfigError, match="after --evolve"):
        require_no_lost_flag(user.folder / "main.py", ["--max-cost", "1"], OWN)
