"""A mirror returns to its source after any change, with or without the kernel's reports."""

import os
import shutil

import pytest

from evolve.executor.worker.workspace import Mirror

CHANGES = {
    "overwrite": lambda top: (top / "a/b/deep.txt").write_text("DEEP"),
    "delete-a-tree": lambda top: shutil.rmtree(top / "a"),
    "rename-then-write": lambda top: ((top / "a").rename(top / "z"), (top / "z/b/deep.txt").write_text("x")),
    "same-name-again": lambda top: (shutil.rmtree(top / "a"), (top / "a/b").mkdir(parents=True)),
    "file-for-folder": lambda top: (shutil.rmtree(top / "a"), (top / "a").write_text("x")),
    "link-for-folder": lambda top: (shutil.rmtree(top / "a"), (top / "a").symlink_to(top.parent / "source/a")),
    "lock-a-folder": lambda top: ((top / "a/b/new").mkdir(), (top / "a/b/new/x").touch(), (top / "a/b").chmod(0)),
    "change-a-mode": lambda top: (top / "top.txt").chmod(0o400),
    "through-a-hard-link": lambda top: (os.link(top / "top.txt", top / "new"), (top / "new").write_text("x")),
    "more-events-than-fit": lambda top: [((top / "x").touch(), (top / "x").unlink()) for _ in range(7000)],
    "delete-everything": shutil.rmtree,
}


def contents(top):
    return {
        path.relative_to(top): (path.lstat().st_mode, path.is_file() and path.read_text()) for path in top.rglob("*")
    }


@pytest.fixture(params=["watched", "scanned"])
def mirror(request, tmp_path):
    (tmp_path / "source/a/b").mkdir(parents=True)
    (tmp_path / "source/a/b/deep.txt").write_text("deep")
    (tmp_path / "source/top.txt").write_text("top")
    (tmp_path / "source/link").symlink_to("top.txt")
    (tmp_path / "copy").mkdir()
    mirror = Mirror(str(tmp_path / "copy"), str(tmp_path / "source"))
    if request.param == "scanned":
        mirror.close()
    yield mirror
    mirror.close()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_undone_and_so_is_the_next(mirror, tmp_path, name):
    copy, source = contents(tmp_path / "copy"), contents(tmp_path / "source")
    for change in (CHANGES[name], CHANGES["overwrite"]):
        change(tmp_path / "copy")
        mirror.restore()
        assert contents(tmp_path / "copy") == copy
    assert contents(tmp_path / "source") == source


def test_restoring_looks_only_at_what_changed(tmp_path, monkeypatch):
    for number in range(200):
        (tmp_path / "source" / str(number)).mkdir(parents=True)
        (tmp_path / "source" / str(number) / "file").touch()
    (tmp_path / "copy").mkdir()
    mirror = Mirror(str(tmp_path / "copy"), str(tmp_path / "source"))
    (tmp_path / "copy/7/file").write_text("changed")
    looked_at, lstat = set(), os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **options: looked_at.add(path) or lstat(path, **options))
    mirror.restore()
    mirror.close()
    assert looked_at == {str(tmp_path / "copy/7/file"), str(tmp_path / "source/7/file")}
