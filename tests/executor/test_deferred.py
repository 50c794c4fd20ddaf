"""Large folders are copied only when that is needed, and behave like a copy at every level."""

import os
import shutil

import pytest

from evolve.executor.worker.protocol import Overlay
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
def mounted(sandbox):
    if sandbox.level != "namespaces":
        pytest.skip("this machine has no namespaces")
    add_data(sandbox)
    return sandbox


def count_copies(sandbox, folder="data"):
    return len(list((sandbox.outside / "snapshot" / folder).rglob("*.csv")))


def test_a_large_folder_is_read_without_being_copied(mounted):
    mounted.write("data/a,b:c/1.csv", "1")
    mounted.write("odd,name:here/" + "x/" * 8 + "1.csv", "1")
    (mounted.root / "data/link").symlink_to(mounted.root / "data/part0/0.csv")

    assert mounted.value(f"open('new', 'w'); return {TOTAL}") == FILES + 2
    assert mounted.value(f"return os.path.exists('new') + {TOTAL}") == FILES + 2
    assert count_copies(mounted) == count_copies(mounted, "odd,name:here") == 0


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("int(open('data/part0/0.csv').read())", 1),
        ("os.path.isdir('data/part0') + 1", 2),
        ("len(subprocess.check_output(['find', 'data', '-type', 'f']).split())", FILES),
        ("open('data/new', 'w').write('ab')", 2),
    ],
)
def test_without_mounts_a_large_folder_is_copied_at_its_first_use(floor, use, expected):
    add_data(floor)
    add_data(floor, "node_modules")
    assert floor.value("return len(os.listdir('.')) + os.path.exists('data/new')") == 3
    assert count_copies(floor) == 0

    assert floor.value(f"return {use}") == expected
    assert floor.value(f"return {TOTAL}") == FILES
    assert (count_copies(floor), count_copies(floor, "node_modules")) == (FILES, 0)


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
def test_what_code_changes_in_a_large_folder_is_gone_for_the_next_evaluation(mounted, change):
    add_data(mounted, "other")

    assert mounted.value(f"{change}; return 1") == 1
    assert mounted.value(f"return {TOTAL}") == FILES
    assert [file.read_text() for file in (mounted.root / "data").rglob("*") if file.is_file()] == ["1"] * FILES
    assert mounted.notices == []


def test_only_the_folder_that_is_written_to_is_copied(mounted):
    add_data(mounted, "other")

    assert mounted.run({"main.py": mounted.entry(f"return {TOTAL}"), "data/new": "5"}).metrics == {"": FILES + 5}
    assert (count_copies(mounted), count_copies(mounted, "other")) == (FILES, 0)


def test_a_file_that_the_user_adds_during_the_run_is_never_seen(mounted):
    assert mounted.value(f"return {TOTAL}") == FILES
    mounted.write("data/part0/credentials.json", "1000")

    assert mounted.value(f"return {TOTAL}") == FILES
    assert mounted.notices == []


def test_an_edit_to_a_large_folder_is_reported_and_later_ones_are_not_seen(mounted):
    assert mounted.value(f"return {TOTAL}") == FILES
    mounted.write("data/part0/0.csv", "2")
    assert mounted.value(f"return {TOTAL}") == FILES + 1
    mounted.write("data/part0/0.csv", "3")

    assert mounted.value(f"return {TOTAL}") == FILES + 1
    assert [notice.partition(" changed during the run")[0] for notice in mounted.notices] == ["data/part0/0.csv"]


def test_edits_that_the_kernel_does_not_report_are_found_by_the_end(mounted):
    os.link(mounted.root / "data/part0/0.csv", mounted.outside / "other name")
    mounted.write("large.bin", "0" * (5 << 20))
    mounted.start()
    (mounted.outside / "other name").write_text("2")
    mounted.write("large.bin", "1")
    mounted.stop()

    assert [notice.partition(" changed")[0] for notice in mounted.notices] == ["data/part0/0.csv, large.bin"]


def test_a_large_folder_is_copied_if_it_cannot_be_mounted(mounted, monkeypatch):
    # The kernel refuses one folder in both roles.
    monkeypatch.setattr(
        "evolve.executor.deferred.overlays.Overlay", lambda **given: Overlay(**given | {"work": given["upper"]})
    )

    assert mounted.value(f"return {TOTAL}") == FILES
    assert count_copies(mounted) == FILES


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
