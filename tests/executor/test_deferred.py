"""Large folders are copied only when that is needed, and behave like a copy at every level."""

import os
import shutil

import pytest

from evolve.masking import Mask
from evolve.source.snapshot import take_snapshot

FILES = 12
TOTAL = "sum(int(open(os.path.join(d, n)).read()) for d, _, names in os.walk('data') for n in names)"


@pytest.fixture(autouse=True)
def small_folders_count_as_large(monkeypatch):
    monkeypatch.setattr("evolve.source.project_copy.ALWAYS_COPIED_FILES", 5)


def add_data(sandbox, folder="data"):
    for number in range(FILES):
        sandbox.write(f"{folder}/part{number % 2}/{number}.csv", "1")


@pytest.fixture
def large(anywhere):
    if anywhere.level not in ("namespaces", "floor"):
        pytest.skip("this level has no placeholders")
    add_data(anywhere)
    return anywhere


def count_copies(sandbox, folder="data"):
    return len(list((sandbox.outside / "snapshot" / folder).rglob("*.csv")))


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("int(open('data/part0/0.csv').read())", 1),
        ("os.path.isdir('data/part0') + 1", 2),
        ("len(subprocess.check_output(['find', 'data', '-type', 'f']).split())", FILES),
        ("open('data/new', 'w').write('ab')", 2),
        ("1 + os.system('ln data/part0/0.csv new 2> /dev/null')", 1),
        ("1 + os.system('touch new; ln new data/new 2> /dev/null')", 1),
        ("1 + os.system('mv data moved 2> /dev/null; test -f moved/part0/0.csv')", 1),
    ],
)
def test_a_large_folder_is_copied_at_its_first_use(large, use, expected):
    add_data(large, "node_modules")
    assert large.value("return len(os.listdir('.')) + os.path.exists('data/new')") == 3
    assert count_copies(large) == 0

    assert large.value(f"return {use}") == expected
    assert large.value(f"return {TOTAL}") == FILES
    assert (count_copies(large), count_copies(large, "node_modules")) == (FILES, 0)


def test_a_script_that_follows_no_link_sees_the_files(large):
    add_data(large, "node_modules")
    large.write("count.sh", "find data/part0 -type f | wc -l")

    assert large.value("return int(subprocess.check_output(['sh', 'count.sh']))") == FILES / 2
    assert count_copies(large, "node_modules") == 0


def test_secret_and_excluded_files_in_a_large_folder_stay_hidden(anywhere):
    add_data(anywhere)
    for path in ("data/.env", "data/part0/server.key", "data/.aws/config", "data/part1/notes.csv", "data/.git/config"):
        anywhere.write(path, "1000")
    anywhere.start(exclude=["notes.csv"])

    assert anywhere.value(f"return {TOTAL}") == FILES


@pytest.mark.parametrize(
    "change",
    [
        "open('data/part0/0.csv', 'a').write('0')",
        "import shutil; shutil.rmtree('data'); os.mkdir('data')",
        "open('new', 'w').write('5'); os.replace('new', 'data/new')",
        "os.chmod('data', 0)",
    ],
)
def test_what_code_changes_in_a_large_folder_is_gone_for_the_next_evaluation(large, change):
    add_data(large, "other")

    assert large.value(f"{change}; return 1") == 1
    assert large.value(f"return {TOTAL}") == FILES
    assert [file.read_text() for file in (large.root / "data").rglob("*") if file.is_file()] == ["1"] * FILES
    assert large.notices == []


def test_only_the_folder_that_is_written_to_is_copied(large):
    add_data(large, "other")

    assert large.run({"main.py": large.entry(f"return {TOTAL}"), "data/new": "5"}).metrics == {"": FILES + 5}
    assert (count_copies(large), count_copies(large, "other")) == (FILES, 0)


def test_a_file_that_the_user_adds_during_the_run_is_never_seen(large):
    assert large.value(f"return {TOTAL}") == FILES
    large.write("data/part0/credentials.json", "1000")

    assert large.value(f"return {TOTAL}") == FILES
    assert large.notices == []


def test_an_edit_never_reaches_a_folder_that_a_score_has_used(large):
    add_data(large, "unused")
    assert large.value(f"return {TOTAL}") == FILES
    large.write("data/part0/0.csv", "2")
    large.write("unused/part0/0.csv", "2")

    assert large.value(f"return {TOTAL}") == FILES
    large.stop()
    assert large.notices == []


def test_an_edit_before_the_first_use_is_reported(large):
    large.start()
    large.write("data/part0/0.csv", "2")

    assert large.value(f"return {TOTAL}") == FILES + 1
    assert [notice.partition(" changed")[0] for notice in large.notices] == ["data/part0/0.csv"]


def test_an_edit_to_a_large_data_file_is_reported(large):
    large.write("large.bin", "0" * (5 << 20))
    large.start()
    large.write("large.bin", "1")
    large.stop()

    assert [notice.partition(" changed")[0] for notice in large.notices] == ["large.bin"]


def test_the_whole_copy_has_no_key_and_no_file_that_has_become_a_secret(tmp_path):
    (data := tmp_path / "project/data").mkdir(parents=True)
    key = "made-up-0123456789abcdef"
    for number in range(FILES):
        (data / f"{number}.txt").write_text(key if number == 0 else "1")
    snapshot = take_snapshot(data.parent, tmp_path / "copy", keys=Mask([key]))
    assert os.listdir(tmp_path / "copy/data") == ["0.txt"]
    (data / "1.txt").write_text(key)
    (data / "2.txt").write_text("-----BEGIN PRIVATE KEY-----")
    shutil.move(data / "3.txt", data / "new.txt")

    assert [snapshot.read(f"data/{number}.txt") for number in range(5)] == [b"[hidden]", b"[hidden]", b"", b"", b"1"]
    assert {file.read_text() for file in (snapshot.folder / "data").iterdir()} == {"[hidden]", "1"}
    assert snapshot.copy.edited == {"data/1.txt", "data/2.txt", "data/3.txt"}
