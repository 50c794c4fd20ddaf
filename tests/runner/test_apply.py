import asyncio
import shutil

import pytest
from commands import types
from people import SCRIPT
from scripted import answer

from evolve.errors import EvolveError, InvalidConfigError

SCORER = SCRIPT.replace("value - 7", "value - open('data.bin', 'rb').read(1)[0]")
SIZE = 5_000_000


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("kept") / "project"


@pytest.fixture
def won(user, kept):
    """A run whose winner returns 7. Only the first test makes it; the others get the project at another path."""
    if not kept.exists():
        user.write(SCORER)
        user.write(bytes([7]) * SIZE, "data.bin")
        user.write("Notes", "README.md")
        user.write("def answer():\n    return 7\n", "idea.py")
        assert user.run(0, start_from=["idea.py"], workers=1).improved
        shutil.copytree(user.folder, kept)
    shutil.copytree(kept, user.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def test_unrelated_edits_are_not_measured(user, won):
    user.write("# A note\n" + SCORER.replace("Hit the", "Find the") + "\n\ndef unused():\n    return 2\n")
    user.write("Other notes", "README.md")
    assert "measured" not in types("apply").stderr and "return 7" in user.read()


def test_a_winner_that_still_wins_on_new_data_is_applied(user, won):
    user.write(bytes([8]) * SIZE, "data.bin")
    assert "data.bin changed" in types("apply").stderr and "return 7" in user.read()


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("[0]", "[0] + 5", "is worse than the working tree"),
        ("[0]", "[0] + 3", "your code scores -3"),
        ("    return abs", "    assert value < 5\n    return abs", "AssertionError"),
        ("@main_entrypoint", "@main_entrypoint(direction='minimize')", "was to maximize"),
    ],
)
def test_a_winner_that_no_longer_wins_is_refused(user, won, old, new, reason):
    user.write(edited := SCORER.replace(old, new))
    assert reason in " ".join(types("apply", exits=1).stderr.split()) and user.read() == edited


def test_resume_notices_new_data_of_the_same_size(user, won):
    user.write(bytes([7]) * (SIZE // 2) + bytes(SIZE // 2), "data.bin")
    with pytest.raises(InvalidConfigError, match=r"data\.bin changed"):
        user.run(0, resume=True)


def test_a_run_does_not_apply_a_winner_whose_scorer_and_granted_data_changed_meanwhile(user, model, tmp_path):
    (data := tmp_path / "mark.txt").write_text("7")

    def reply(*_):
        data.write_text("8")
        user.write(SCRIPT.replace("value - 7", "value - 4"))
        return answer(7)

    async def in_a_notebook():
        user.run(apply=True, database="memory", read_paths=[str(data)], workers=1)

    model.script(reply)
    with pytest.raises(EvolveError, match=r"(?s)mark\.txt, main\.py changed.*your code scores -3"):
        asyncio.run(in_a_notebook())
    assert "return 1" in user.read()
