import os
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from scripted import answer

from evolve.cli import db
from evolve.database import ProgramDatabase
from evolve.database.lease import leased
from evolve.database.sqlite import SQLiteStorage
from evolve.errors import DatabaseError, InvalidConfigError


@pytest.fixture
def storage(user):
    with closing(SQLiteStorage(user.folder / ".evolve" / "evolve.db")) as opened:
        yield opened


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "shelf" / "runs #1?.db"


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
    with leased(storage, live):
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
    storage.put("old", "bulk", bytes(100_000))
    storage.delete_run("old")
    with leased(storage, "live"):
        storage.compact()
        assert storage._run("PRAGMA freelist_count") != [(0,)]
    storage.compact()
    assert storage._run("PRAGMA freelist_count") == [(0,)]


def test_a_live_owner_whose_lock_is_out_of_sight_keeps_its_run(storage, tmp_path):
    storage.claim("run", f"{socket.gethostname()} {os.getppid()} {tmp_path / 'private' / 'lock'}", 30)
    with pytest.raises(InvalidConfigError, match="is live"), leased(storage, "run"):
        pass
