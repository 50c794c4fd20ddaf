"""Steering a run from another process."""

import json
import signal
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from people import KEY, eventually, script
from redis_server import RedisServer
from scripted import answer

from evolve.database import ProgramDatabase
from evolve.database.log import MOST_NOTES, read_steering
from evolve.database.summary import store_summary
from evolve.database.tally import Tally
from evolve.errors import BusyError, NotLiveError
from evolve.events import Notice, RunEnded, RunStarted, Steered
from evolve.runner.control import SILENT, Control, post
from evolve.runner.history import History
from evolve.runner.tasks.store import Task
from evolve.search.budget import Steering


@pytest.fixture(params=["sqlite", "redis"])
def database(request, tmp_path, monkeypatch):
    if request.param == "sqlite":
        yield
        return
    with RedisServer(tmp_path) as server:
        monkeypatch.setenv("EVOLVE_DATABASE", server.url)
        yield


def result_of(process):
    return json.loads(process.communicate(timeout=300)[0].splitlines()[-1])


def notices():
    with closing(History()) as history:
        return [event.text for _, event in history.run().log.read() if isinstance(event, Notice)]


def tell(action, text=""):
    with closing(History()) as history:
        return Control.of(history).send(action, text)


def test_a_run_is_paused_guided_continued_and_stopped(user, model, database):
    model.script(lambda number, request: answer(7 + number / 1e6 if "Try seven" in str(request) else 100 + number))
    with user.running("--iterations", 100_000, "--concurrency", 2, "--lesson-interval", 0) as run:
        eventually(lambda: len(model.requests) > 3)
        assert "is paused" in user.types("evolve", "pause").stdout
        eventually(lambda: (now := user.summary().result).counts.ok == now.usage.requests == len(model.requests))
        asked, seconds = len(model.requests), user.summary().result.seconds
        user.types("evolve", "guide", f"Try seven <b>{KEY}</b>")
        assert (len(model.requests), user.summary().result.seconds) == (asked, seconds)
        tell("continue")
        eventually(lambda: len(model.requests) > asked)
        user.types("evolve", "stop")
        result = result_of(run)
    assert all("Try seven <b>[hidden]</b>" in prompt for prompt in model.prompts[asked:])
    assert (result["status"], result["improved"], run.returncode) == ("completed", True, 0)
    assert result["stop_reason"] == "stopped"
    assert "has ended" in user.types("evolve", "continue", exits=1).stderr


def test_a_stop_waits_for_a_paid_reply_and_a_second_does_not(user, model):
    release = threading.Event()
    model.script(lambda *asked: release.wait() and answer(7), lambda *asked: threading.Event().wait(600))
    with user.running("--iterations", 9, "--concurrency", 2) as run:
        eventually(lambda: len(model.requests) == 2)
        tell("stop")
        release.set()
        eventually(lambda: user.summary().result.counts.ok == 1)
        tell("stop")
        result = result_of(run)
    assert (result["stop_reason"], result["improved"], run.returncode, len(model.requests)) == ("stopped", True, 0, 2)


def test_a_run_that_is_interrupted_twice_is_not_shown_as_running(user, model):
    model.script(answer(7), lambda *asked: threading.Event().wait(600))
    hangs_when_asked = "import os, time\n@evolve()\ndef answer():\n    return 0"
    hang = user.folder.with_name("signals") / "hang"
    hang.parent.mkdir()
    user.write(script(hangs_when_asked, f"os.path.exists({str(hang)!r}) and time.sleep(600) or answer()"))
    with user.running("--iterations", 9, "--concurrency", 1, "--read-paths", hang.parent, "--timeout", 600) as run:
        eventually(lambda: len(model.requests) == 2)
        hang.touch()  # The verdict cannot end before the second interrupt.
        run.send_signal(signal.SIGINT)
        eventually(lambda: any("Interrupt again" in text for text in notices()))
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=300)
    result = user.summary().result
    assert (result.status, result.stop_reason, result.improved) == ("interrupted", "interrupted", False)
    assert "has ended" in user.types("evolve", "stop", exits=1).stderr


def test_a_resumed_run_keeps_its_guidance(user, model):
    model.script(lambda number, request: answer(100 + number))
    first = user.run(1)
    with closing(History()) as history:
        post(history.run().log, "guide", "Go lower")
    assert user.run(2, resume=True).counts.proposed == 2 and "Go lower" in model.prompts[-1]
    assert user.run(3, resume=True).run == first.run and model.prompts[-1].count("Go lower") == 1


def test_the_builtin_proposer_says_that_it_reads_no_guidance(user):
    with user.running("--max-time", "1h", "--workers", 1):
        assert "reads no guidance" in tell("guide", "Try harder")
        assert "4,000" in user.types("evolve", "guide", "x" * 4001, exits=2).stderr


def test_a_pause_is_not_counted_as_time():
    tally = Tally()
    started = {"root": "", "script": "", "targets": (), "ranking": ProgramDatabase().ranking, "seed": 0}
    tally.add(RunStarted(time=0, proposer="", executor="", **started))
    for time, action in [(10, "pause"), (20, "pause"), (100, "continue"), (103, "continue")]:
        tally.add(Steered(time=time, id="", action=action))
    assert tally.seconds(at=105) == 15


def test_a_stop_stands_at_a_later_start_only_until_it_has_been_obeyed(user):
    ended, stored = user.run(0), ProgramDatabase()
    post(stored.log, "stop")
    stops = []
    for reason in ("interrupted", "stopped", "iterations"):
        (steering := Steering(stored)).begin(keeps_pause_and_stop=True)
        stops.append(steering.stops)
        stored.record(RunEnded(result=replace(ended, stop_reason=reason)))
    assert stops == [1, 1, 0]


def begin_steering(database, plan=None):
    steering = Steering(database)
    steering.plan = plan
    steering.begin(keeps_pause_and_stop=False)
    return steering


def test_a_note_is_kept_for_a_silent_run_and_refused_by_one_that_has_ended(user, monkeypatch):
    monkeypatch.setattr("evolve.runner.control.ANSWER_SECONDS", 0)
    user.run(0)
    with closing(History()) as history:
        ended, log = history.run().summary, history.run().log
        live = replace(ended.result, status="running")
        store_summary(log, replace(ended, result=live, ending=None, owner="elsewhere 1", updated=ended.updated + 999))
        assert tell("pause") == SILENT
        control = Control.of(history)
        store_summary(log, ended)
        with pytest.raises(NotLiveError, match="just before it could read this"):
            control.send("guide", "Late")
        assert [note.action for note in read_steering(log)] == ["pause"]

        paused = []
        for _ in range(2):  # The first resume reads the pause, and the second takes it as over.
            resumed = ProgramDatabase(history.storage, log.run)
            resumed.record(ended.started)
            begin_steering(resumed)
            paused.append(resumed.tally.is_paused)
    assert paused == [True, False]


def test_a_stage_that_begins_later_follows_what_its_plan_was_told():
    plan, stage = ProgramDatabase(), ProgramDatabase()
    of_the_plan = begin_steering(plan)
    for action, text in [("pause", ""), ("continue", ""), ("guide", "Go lower"), ("pause", "")]:
        post(plan.log, action, text)
    of_the_plan.look()
    steering = begin_steering(stage, of_the_plan)
    assert stage.tally.is_paused and [note.text for note in stage.guidance] == ["Go lower"]
    post(plan.log, "stop")
    steering.look()
    assert (steering.stops, of_the_plan.stops) == (1, 1)


def test_the_terminal_steers_a_waiting_task_and_no_note_is_pushed_out(user):
    with closing(History(create=True)) as history:
        history.tasks.write_project("waiting", {})
        history.tasks.save(Task(id="waiting"))
        control = Control.of(history, "waiting")
        assert "when it begins" in control.send("guide", "Go lower")
        post(control.log, "continue", times=MOST_NOTES)
        assert read_steering(control.log)[0].text == "Go lower"
        with pytest.raises(BusyError, match="unread messages"):
            Control.of(history, "waiting").send("pause")
        assert Control.of(history, "waiting").send("stop") == "The task is cancelled."
        assert history.account("waiting").state == "cancelled"
