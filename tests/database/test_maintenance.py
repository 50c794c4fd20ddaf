import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from scripted import answer

from evolve.cli import db, history
from evolve.database import ProgramDatabase
from evolve.database.lease import hold_lease
from evolve.database.sqlite import SQLiteStorage
from evolve.errors import DatabaseError, InvalidConfigError


@pytest.fixture
def storage(user):
    with closing(SQLiteStorage(user.folder / ".evolve" / "evolve.db")) as opened:
        yield opened


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backups" / "runs #1?.db"


def test_a_backup_is_one_file_that_a_restore_does_not_write_to(user, storage, backup):
    run = user.run(0).run
    db.backup(backup)
    db.delete(run)
    content = backup.read_bytes()
    backup.parent.chmod(0o555)
    db.restore(backup)
    assert storage.runs() == [run]
    assert os.listdir(backup.parent) == [backup.name] and backup.read_bytes() == content


def test_an_empty_file_is_no_backup(user, capsys):
    user.write("", "empty.db")
    with pytest.raises(SystemExit, match="1"):
        db.restore(user.folder / "empty.db")
    assert "is empty" in capsys.readouterr().err and user.read("empty.db") == ""


def test_a_damaged_or_live_run_holds_up_no_other(user, storage, backup, capsys):
    damaged, live, lost = (user.run(0).run for _ in range(3))
    storage.append(damaged, "{")
    with pytest.raises(SystemExit, match="1"):
        db.backup(backup)
    assert f"Run {damaged} was not copied" in capsys.readouterr().err
    db.delete(lost)
    with hold_lease(storage, live):
        db.restore(backup)
    assert lost in storage.runs()


def test_pruning_keeps_the_winner_of_a_run_that_went_on_and_a_restore_undoes_it(user, model, storage, backup, capsys):
    user.write(
        user.read()
        .replace("import evolve,", "import evolve, holdout,")
        .replace("@main_e", "@holdout\ndef unseen():\n    return answer() != 7\n\n\n@main_e")
    )
    model.script(answer(6), answer(20), answer(7))
    result = user.run(3, concurrency=1, strategy="random", seed=1)
    database = ProgramDatabase(storage, result.run)
    database.record(replace(database.started))
    db.backup(backup)
    with pytest.raises(SystemExit, match="2"):
        db.prune(result.best.id)
    db.prune()
    assert result.best.id.endswith(".1") and database.exchanges(result.best.id)
    assert not database.exchanges(f"{result.run}.2")
    db.restore(backup)
    assert "Restored 1 run" in capsys.readouterr().out and database.exchanges(f"{result.run}.2")


def test_a_delete_on_a_full_disk_says_what_it_did(user, storage, monkeypatch, capsys):
    def compact(self):
        raise DatabaseError("full") from sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(SQLiteStorage, "compact", compact)
    db.delete(user.run(0).run)
    assert "Deleted run" in capsys.readouterr().out and not storage.runs()


def test_the_file_is_not_rewritten_beside_a_live_run(storage):
    def count_free_pages():
        with closing(sqlite3.connect(storage.path)) as connection:
            return connection.execute("PRAGMA freelist_count").fetchone()[0]

    storage.put("old", "bulk", bytes(100_000))
    storage.delete_run("old")
    with hold_lease(storage, "live"):
        storage.compact()
        assert count_free_pages() > 0
    storage.compact()
    assert count_free_pages() == 0


def test_a_live_owner_whose_lock_is_out_of_sight_keeps_its_run(storage, tmp_path):
    storage.claim("run", f"{socket.gethostname()} {os.getppid()} {tmp_path / 'private' / 'lock'}", 30)
    with pytest.raises(InvalidConfigError, match="is live"), hold_lease(storage, "run"):
        pass


def test_the_lock_folders_of_killed_runs_are_removed_and_no_others(storage, tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def kill_the_owner_of(run):
        code = (
            f"import os, pathlib, sys; from {hold_lease.__module__} import {hold_lease.__name__} as hold\n"
            "from evolve.database.sqlite import SQLiteStorage\n"
            "with hold(SQLiteStorage(pathlib.Path(sys.argv[1])), sys.argv[2]): os._exit(0)"
        )
        before = set(temporary.iterdir())
        subprocess.run([sys.executable, "-c", code, storage.path, run], check=True)
        [folder] = set(temporary.iterdir()) - before
        return folder

    with hold_lease(storage, "live"):
        [live] = temporary.iterdir()
        resumed, abandoned = kill_the_owner_of("resumed"), kill_the_owner_of("abandoned")
        starting = Path(tempfile.mkdtemp(prefix="evolve-lease-"))
        for folder in (live, abandoned):
            os.utime(folder, (0, 0))
        with hold_lease(storage, "resumed"):
            assert not resumed.exists() and not abandoned.exists()
        assert set(temporary.iterdir()) == {live, starting}


@contextmanager
def not_as_root(folder):
    """Act as an ordinary user who owns the folder, since root may write anywhere."""
    if os.getuid() != 0:
        yield
        return
    nobody = 65534
    for path in (folder, *folder.rglob("*")):
        os.chown(path, nobody, -1)
    os.setresuid(nobody, nobody, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="It changes the user, and relies on file modes.")
@pytest.mark.parametrize("was_killed", [False, True])
def test_a_run_in_a_read_only_folder_can_be_shown(user, model, storage, monkeypatch, capfd, was_killed):
    model.script(answer(7))
    run = user.run().run
    if not was_killed:  # While a connection is open, the run is only in the write-ahead log.
        storage.close()
    capfd.readouterr()
    history.show()
    history.diff()
    expected = capfd.readouterr().out
    assert run in expected and "+    return 7" in expected

    with tempfile.TemporaryDirectory() as parent:  # Another user cannot reach `tmp_path`.
        project = shutil.copytree(user.folder, Path(parent, "project"))
        state = project / ".evolve"
        for path in (*state.rglob("*"), state):
            path.chmod(0o500 if path.is_dir() else 0o400)
        before = sorted(state.rglob("*"))
        with monkeypatch.context() as patched, not_as_root(Path(parent)):
            patched.chdir(project)
            history.show()
            history.diff()
            with closing(SQLiteStorage(state / "evolve.db")) as opened, pytest.raises(DatabaseError, match="readonly"):
                opened.append(run, "{}")
        assert capfd.readouterr().out == expected and sorted(state.rglob("*")) == before
