import pytest

from evolve.config_sources import read_saved_settings
from evolve.errors import InvalidConfigError


def read(folder, text):
    (folder / ".env").write_text(text, encoding="utf-8")
    return read_saved_settings(folder).dotenv


@pytest.mark.parametrize(
    "line",
    [
        "EVOLVE_MAX_COST: 0.5",
        "EVOLVE_MAX_COST:0.5",
        "EVOLVE_MAX_COST 0.5",
        "set EVOLVE_MAX_COST=0.5",
        '$env:EVOLVE_MAX_COST="0.5"',
        '"EVOLVE_MAX_COST"=0.5',
        'EVOLVE_MAX_COST="0.5',
        "\ufeffEVOLVE_MAX_COST=0.5",
        "OPENAI_API_KEY='0.5",
    ],
)
def test_a_budget_or_a_key_on_a_broken_line_of_dotenv_stops_the_run(tmp_path, line):
    with pytest.raises(InvalidConfigError, match=r"line 3 cannot be read. Write it as [A-Z_]+=value") as raised:
        read(tmp_path, f"A=1\n\n{line}\nB=2\n")
    assert "0.5" not in str(raised.value)


def test_a_budget_that_an_open_quote_swallows_stops_the_run(tmp_path):
    with pytest.raises(InvalidConfigError, match="line 2 cannot be read"):
        read(tmp_path, 'A="1\nEVOLVE_MAX_COST=0.5\nB="2"\n')


@pytest.mark.parametrize("key", ["\u201cmade-up\u201d", "made-up\u200b"])
def test_a_key_pasted_from_a_document_is_refused(tmp_path, key):
    with pytest.raises(InvalidConfigError, match=r"OPENAI_API_KEY in .* curly quote"):
        read(tmp_path, f"OPENAI_API_KEY={key}\n")


def test_comments_and_other_programs_lines_are_passed_over(tmp_path):
    text = "source other.sh\n# EVOLVE_SEED: 1\n; EVOLVE_SEED=1\nunset OPENAI_API_KEY\na.b=1\nEVOLVE_SEED=${a.b}2"
    assert read(tmp_path, text) == {"a.b": "1", "EVOLVE_SEED": "12"}
