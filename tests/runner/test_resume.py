import json
import sqlite3
import threading
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from commands import types
from people import KEY, SCRIPT, eventually
from redis_server import RedisServer
from scripted import Refusal, answer, edit, fenced

from evolve.database import ProgramDatabase
from evolve.database.sqlite import SQLiteStorage
from evolve.errors import DatabaseError, DSPyError, ExecutionError, InvalidConfigError, MissingAPIKeyError

EVOLVE = ("python", "main.py", "--evolve", "--json", "--quiet")


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_kill_loses_no_reply_and_asks_for_none_again(user, model, tmp_path, monkeypatch, kind):
    stuck = 'import os, time\n    time.sleep(600 * (answer() > 1 and "STUCK" in os.environ))\n    return {"fitness"'
    user.write(SCRIPT.replace('return {"fitness"', stuck))
    model.script(lambda n, _: answer(n + 2))
    with RedisServer(tmp_path) if kind == "redis" else nullcontext() as server:
        location = server.url if server else str(tmp_path / "runs.db")
        monkeypatch.setenv("EVOLVE_DATABASE", location)
        monkeypatch.setenv("EVOLVE_PASS_ENV", "STUCK")
        monkeypatch.setenv("STUCK", "1")
        with user.start(*EVOLVE, "--iterations", 6, "--concurrency", 3) as process:
            try:
                eventually(lambda: len(model.requests) == 3 and len(user.exported()) == 4)
                assert "is live" in user.types(*EVOLVE, "--resume", exits=2).stderr
            finally:
                process.kill()
        monkeypatch.delenv("STUCK")
        result = json.loads(user.types(*EVOLVE, "--resume").stdout)
    assert (result["counts"]["ok"], result["usage"]["requests"], len(model.requests)) == (6, 6, 6)
    assert result["best"]["metrics"] == {"fitness": 0}


def test_a_stored_reply_that_was_never_read_is_read_at_resume(user, model):
    model.script("Aim at seven.", Refusal(402))
    with pytest.raises(DSPyError):
        user.run(edit_mode="aider")
    model.script(edit("    return 1", "    return 7"))
    result = user.run(None, resume=True)
    assert (result.improved, result.counts.proposed, len(model.requests)) == (True, 1, 3)
    assert "Aim at seven." in model.prompts[2]


def test_budgets_count_the_whole_run_and_known_code_is_not_run_again(user, model):
    model.script(answer(2), answer(3), answer(2), answer(7))
    first = user.run(None, max_cost=0.004)
    assert user.run(None, resume=True).usage.requests == 2
    again = user.run(None, resume=first.run[:5], max_cost=0.008)
    assert (again.run, again.usage.requests, again.counts.duplicate) == (first.run, 4, 1)
    assert again.seconds > first.seconds and again.seed == first.seed


def test_a_full_disk_stops_the_run_which_then_resumes(user, model, monkeypatch):
    opened, prepare = [], SQLiteStorage._prepare
    monkeypatch.setattr(SQLiteStorage, "_prepare", lambda self: (prepare(self), opened.append(self)))

    def fill_the_disk(*_):
        opened[0]._run("PRAGMA max_page_count = 1")
        return answer(5) + " " * 50_000

    model.script(answer(2), fill_the_disk, answer(7))
    with pytest.raises(DatabaseError, match="full") as caught:
        user.run(2, concurrency=1)
    assert caught.value.result.best.metrics == {"fitness": -2}
    assert user.run(None, resume=True).best.metrics == {"fitness": 0}


@pytest.mark.parametrize(
    "path, settings, said",
    [
        ("main.py", {}, "main.py changed"),
        ("data.csv", {}, "data.csv changed"),
        ("run.log", {"direction": "minimize"}, "maximize"),
    ],
)
def test_resume_refuses_to_mix_scores(user, path, settings, said):
    for name in ("data.csv", "run.log"):
        user.write("1", name)
    first = user.run(0)
    user.write(user.read(path) + "\n", path)
    with pytest.raises(InvalidConfigError, match=f"(?s){said}.*--start-from {first.run}"):
        user.run(0, resume=True, **settings)


def test_resume_without_a_run_starts_one_and_says_so(user):
    assert "no run to resume" in user.run(0, resume=True).warnings[0]


def test_a_key_that_a_script_prints_from_its_arguments_is_not_stored(user, model):
    user.write(SCRIPT.replace('return {"fitness"', 'import sys\n    print(sys.argv)\n    return {"fitness"'))
    user.types("evolve", "run", "main.py", "--iterations", 0, "--", KEY)
    stored = b"".join(file.read_bytes() for file in Path(".evolve").rglob("*") if file.is_file())
    assert KEY.encode() not in stored and b"'main.py', '[hidden]'" in stored


def test_a_paid_run_does_not_go_on_without_its_model(user, model, monkeypatch):
    user.run()
    for name in ("MODEL", "API_BASE", "API_KEY"):
        monkeypatch.delenv(f"EVOLVE_{name}")
    with pytest.raises(MissingAPIKeyError):
        user.run(2, resume=True)


def test_a_run_starts_from_earlier_runs_and_files_scored_afresh(user, model):
    model.script(fenced("def seven():\n    return 7\ndef answer():\n    return seven()"))
    first = user.run()
    user.write(SCRIPT.replace("value - 7", "value - 8"))
    user.write("def answer():\n    return 4\n", "old/idea.py")
    result = user.run(0, start_from=[first.run, "old/idea.py"])
    assert [program.metrics["fitness"] for program in user.candidates()] == [-1, -4]
    assert "def seven" in result.best.files["main.py"] and len(model.requests) == 1
    with pytest.raises(InvalidConfigError, match="neither a file nor one run"):
        user.run(0, start_from=["gone.py"])


def read_blobs(file):
    with closing(sqlite3.connect(file)) as connection:
        return dict(connection.execute("SELECT name, content FROM blobs"))


def test_a_backup_of_a_live_run_is_whole_and_can_be_restored_and_resumed(user, model):
    asked, released = threading.Event(), threading.Event()
    model.script(answer(2), lambda *_: (asked.set(), released.wait(), answer(3))[2])
    with user.start(*EVOLVE, "--iterations", 2) as process:
        try:
            assert asked.wait(300)
            user.types("evolve", "db", "backup", "../backup.db")
            assert "is live" in user.types("evolve", "db", "prune", exits=2).stderr
        finally:
            released.set()
        run = json.loads(process.communicate()[0])["run"]
    assert "exists" in user.types("evolve", "db", "backup", "../backup.db", exits=2).stderr
    user.types("evolve", "db", "backup", "../ended.db")
    assert read_blobs(user.folder / "../ended.db") == read_blobs(user.folder / ".evolve" / "evolve.db")
    user.types("evolve", "db", "delete", run)
    assert "no run" in user.types("evolve", "show", exits=1).stderr
    assert "Restored 1 run" in user.types("evolve", "db", "restore", "../backup.db").stdout
    assert [program["reply"] for program in user.exported()] == [None, answer(2)]
    assert user.run(None, resume=True).counts.ok == 2
    assert "already holds" in user.types("evolve", "db", "restore", "../backup.db").stdout


def test_a_project_with_no_run_yet_uses_the_database_of_its_settings(user, tmp_path, monkeypatch):
    run = user.run(1).run
    types("db", "backup", str(tmp_path / "backup.db"))
    (other := tmp_path / "other").mkdir()
    (other / ".env").write_text("EVOLVE_DATABASE=../shared.db")
    monkeypatch.chdir(other)
    types("db", "restore", "../backup.db")
    assert (tmp_path / "shared.db").exists() and not (other / ".evolve" / "evolve.db").exists()
    assert run in types("runs").stdout


def test_pruning_keeps_every_program_and_the_text_of_the_winners_line(user, model):
    model.script(answer(3), answer(-9), answer(7), answer(-8))
    user.run(4, strategy="best", concurrency=1)
    user.types("evolve", "db", "prune")
    assert [program["reply"] for program in user.exported()] == [None, answer(3), None, answer(7), None]


def test_a_damaged_database_is_reported_and_left_as_it_is(user):
    user.run(30)
    file = user.folder / ".evolve" / "evolve.db"
    content = file.read_bytes()
    file.write_bytes(damaged := content[:-9000] + b"\xff" * 9000)
    with pytest.raises(DatabaseError, match="damaged"):
        user.run()
    assert "damaged" in user.types("evolve", "export", exits=1).stderr and file.read_bytes() == damaged


def test_a_run_from_a_newer_release_is_refused_by_name(user):
    result = user.run(0)
    with closing(sqlite3.connect(".evolve/evolve.db")) as connection, connection:
        connection.execute("""UPDATE records SET record = '{"format": 99}'""")
    with (
        closing(SQLiteStorage(user.folder / ".evolve/evolve.db")) as storage,
        pytest.raises(DatabaseError, match=f"{result.run}.*newer"),
    ):
        ProgramDatabase(storage)


def test_a_finished_run_keeps_its_verdict(user, model):
    user.write("import random\n" + SCRIPT.replace("answer())}", "answer()) + random.random()}"))
    first, again = user.run(), user.run(None, resume=True)
    assert first.improved and (again.best, again.gain, again.patch) == (first.best, first.gain, first.patch)


def test_start_from_outlasts_a_stop_before_the_search(user, monkeypatch):
    user.write("import os\nos.environ['READY']\n" + SCRIPT)
    user.write("def answer():\n    return 4\n", "idea.py")
    with pytest.raises(ExecutionError):
        user.run(0, start_from="idea.py", pass_env="READY")
    monkeypatch.setenv("READY", "1")
    assert user.run(None, resume=True).best.metrics == {"fitness": -3}


def test_a_file_that_has_become_a_secret_does_not_stop_a_resume(user):
    user.write("{}", "settings.json")
    first = user.run(2, seed=1)
    user.write('{"username": "me", "key": "0123456789abcdef0123456789abcdef"}', "settings.json")
    assert user.run(4, resume=True).run == first.run
