import gzip
import sqlite3
import tempfile
from contextlib import closing

import pytest

from evolve.scorers.function.sandboxed.calls import (
    describe_content,
    describe_file_changes,
    files_of,
    make_case,
    unpack_call,
)
from evolve.scorers.function.sandboxed.packing import pack


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder := tmp_path / "test_0").mkdir()
    (folder / "main.ini").write_text("include more.ini")
    (folder / "more.ini").write_text("size = 3")
    return folder


def recorded(*arguments):
    return make_case(0, pack((arguments, {}), {}, ""), "recorded")


def test_a_path_anywhere_in_a_call_comes_back_with_its_neighbours(folder):
    case = recorded({"paths": [folder / "main.ini", str(folder / "absent")]})
    (folder / "more.ini").unlink()
    main, absent = unpack_call(case)[0][0]["paths"]
    assert main.with_name("more.ini").read_text() == "size = 3"
    assert absent == str(main.with_name("absent"))


def test_what_one_call_did_to_its_files_is_seen_and_does_not_reach_the_next(folder):
    case = recorded(folder / "main.ini")
    (path,), _ = unpack_call(case)
    path.rename(path.with_name("old.ini"))
    assert describe_file_changes(files_of(case)) == "test_0/old.ini holds b'include more.ini', test_0/main.ini is gone"
    unpack_call(case)
    assert not describe_file_changes(files_of(case))


@pytest.mark.parametrize("worker", ["", "popen-gw1"])
def test_a_call_keeps_only_its_own_tests_folder(folder, worker):
    base = folder.parent / "pytest-of-me" / "pytest-1" / worker
    for name in ("test_own0", "test_other0"):
        (base / name).mkdir(parents=True)
    assert list(files_of(recorded(base / "test_own0"))) == ["test_own0"]


def test_a_folder_of_too_many_files_is_not_kept(folder):
    for number in range(200):
        (folder / str(number)).touch()
    with pytest.raises(OverflowError, match="more than 200 files"):
        recorded(folder)


def test_a_compressed_files_time_does_not_count(tmp_path):
    for time in (1, 2):
        (tmp_path / str(time)).write_bytes(gzip.compress(b"rows", mtime=time))
    assert describe_content(tmp_path / "1") == describe_content(tmp_path / "2") == "b'rows'"


def test_a_database_is_its_rows_however_they_got_there(tmp_path):
    def database(name, script):
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.executescript(f"CREATE TABLE t(n); INSERT INTO t VALUES {script}")
        return describe_content(tmp_path / name)

    assert database("a", "(1), (2)") == database("b", "(1); INSERT INTO t VALUES (2)") != database("c", "(1), (3)")
