import hashlib
import os

from evolve.database.summary import hashes_of
from evolve.source import file_hashes
from evolve.source.file_hashes import describe_files, is_same_content
from evolve.source.project import Command, Project
from evolve.source.snapshot import take_snapshot


def test_data_is_compared_by_content_and_read_only_after_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_hashes, "_SETTLED_SECONDS", -1)
    read, hash_file = [], file_hashes.hash_file
    monkeypatch.setattr(file_hashes, "hash_file", lambda file: read.append(file) or hash_file(file))

    def describe(content=None, time=1):
        if content:
            (tmp_path / "new").write_bytes(content)
            os.utime(tmp_path / "new", (time, time))
            os.replace(tmp_path / "new", tmp_path / "data")
        return describe_files(tmp_path, ["data"])["data"]

    first = describe(b"aaa")
    assert describe() == first and len(read) == 1
    assert not is_same_content(first, describe(b"aba"))
    assert is_same_content(first, describe(b"aaa", time=2))
    assert is_same_content("3 bytes", first) and not is_same_content("4 bytes", first)
    monkeypatch.setattr(file_hashes, "MAX_HASHED_BYTES", 2)
    assert is_same_content(first, describe(b"aaa")) and not is_same_content(first, describe(b"aba", time=3))
    assert len(read) == 3


def test_a_run_that_stored_sha256_hashes_still_tells_edited_files_from_others(tmp_path):
    (root := tmp_path / "project").mkdir()
    for name in ("same", "edited", "held"):
        (root / name).write_text(name)
    stored = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("same", "edited", "held")}
    (root / "edited").write_text("other")
    snapshot = take_snapshot(root, tmp_path / "copy", hold=[root / "held"])

    now = hashes_of(Project(snapshot=snapshot, command=Command(script="main.py")), stored)

    assert [path for path in stored if not is_same_content(stored[path], now[path])] == ["edited"]
