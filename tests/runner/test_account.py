"""Every view gives the same account of a run, and that account is true."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from people import SCRIPT, eventually
from scripted import answer
from service import served_here
from simulated import Table
from views import agreed_view, typed

from evolve import Evolution
from evolve.cli.terminal import format_row
from evolve.database.log import Log
from evolve.database.summary import SUMMARY
from evolve.errors import EvolveError
from evolve.runner.control import post
from evolve.runner.history import History


@pytest.fixture
def service(user, monkeypatch):
    monkeypatch.setenv("EVOLVE_EXECUTOR", "local")
    with served_here(user.folder, max_tasks=1) as service:
        yield service


def draw_scores(rng):
    base = rng.choice([0, -3.5, 12_345_678.89])
    return {1: base} | {value: rng.choice([None, base + rng.uniform(-5, 5), base]) for value in range(101, 140)}


def define(executor, **settings):
    settings = {"concurrency": 1, "workers": 1, "lesson_interval": 0, "tune_constants": False, **settings}
    return Evolution().define_problem("main.py", executor=executor, quiet=True, **settings)


def latest(service):
    return service.tasks.history.accounts()[-1]


@contextmanager
def going(service, start):
    """Carry out a run in a thread, and give its id."""
    known = len(service.tasks.history.accounts())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(start)
        eventually(lambda: running.done() or len(service.tasks.history.accounts()) > known)
        id = latest(service).run
        try:
            yield id
        finally:
            post(Log(service.tasks.history.storage, id), "stop", times=2)
        running.result()


def reached(service, id, state):
    eventually(lambda: service.tasks.account(id).state == state)
    return agreed_view(service, id)["account"]


@pytest.mark.parametrize("seed", range(6))
def test_all_views_agree_with_what_an_ended_run_did(user, model, service, seed):
    rng = random.Random(seed)
    model.script(lambda number, _: answer(101 + number))
    scores, sizes = draw_scores(rng), [rng.randint(1, 4) for _ in range(seed % 3 + 1)]
    sign = rng.choice([1, -1])
    objectives = {"fitness": "maximize" if sign > 0 else "minimize", **rng.choice([{}, {"size": "minimize"}])}
    if seed % 3:
        plan = define(Table(scores), seed=seed, objectives=objectives)
        for place, size in enumerate(sizes):
            plan.add_stage(f"stage {place}", size, strategy=rng.choice(["islands", "map_elites", "weighted"]))
        result = plan.run()
    else:
        result = user.run(*sizes, executor=Table(scores), seed=seed, objectives=objectives, lesson_interval=0)

    view = agreed_view(service, result.run)
    account, tried = view["account"], [scores[101 + number] for number in range(sum(sizes))]
    assert (account["state"], account["candidates"], account["failed"]) == ("completed", len(tried), tried.count(None))
    assert account["best"] == sign * max(sign * score for score in [scores[1], *tried] if score is not None)
    assert account["best"] == view["overview"]["curve"][-1]["score"] and account["original"] == scores[1]
    assert account["usage"]["requests"] == len(model.requests) and account["models"] == ["scripted"]
    for place, stage in enumerate(view["result"]["stages"]):
        so_far = [score for score in [scores[1], *tried[: sum(sizes[: place + 1])]] if score is not None]
        own = service.tasks.account(stage["runs"][0])
        assert (own.best, own.candidates) == (sign * max(sign * score for score in so_far), sizes[place])


def test_all_views_follow_a_run_through_its_live_states_and_its_death(user, service):
    held = {(1, 0), (102, 0), (101, 2)}
    table = Table({1: 0, 101: 5}, lambda value, times: (value, times) in held)
    storage = service.tasks.history.storage
    settings = {"proposer": "simulated:Numbered", "executor": table, "concurrency": 1, "workers": 1}
    with going(service, lambda: user.run(50, **settings)) as id:
        assert reached(service, id, "starting")["stage"] == "initializing"
        held.remove((1, 0))
        eventually(lambda: 102 in table.seen and table.seen.count(101) == 2)
        typed("pause", id)
        account = reached(service, id, "paused")
        assert (account["best"], account["best_source"], account["limits"]) == (5, "search", {"iterations": 50})
        assert "Left: " in typed("show", id)
        typed("continue", id)
        reached(service, id, "running")
        while_live = storage.get(id, SUMMARY)
        typed("stop", id)
        assert reached(service, id, "stopping")["is_live"]
        held.remove((102, 0))
        eventually(lambda: service.tasks.account(id).verdict_progress)
        reached(service, id, "confirming")
        held.clear()
        assert reached(service, id, "completed")["why"] == "It stopped because it was told to stop."
    storage.put(id, SUMMARY, while_live.replace(b'"updated": 1', b'"updated": 9'))  # As if killed this moment.
    account = agreed_view(service, id)["account"]
    assert (account["state"], account["is_live"], account["best"]) == ("interrupted", False, 5)


def test_a_killed_process_is_interrupted_at_once(user):
    with user.running("--executor", "local", "--iterations", "1000000") as process:
        assert History().account().is_live
        process.kill()
        process.wait()
        assert History().account().state == "interrupted"


def test_a_review_is_due_with_or_without_the_plans_process(user, service):
    plan = define(Table({1: 0, 101: 5}), proposer="simulated:Numbered").add_stage("a", 4)
    plan.with_human_guidance(review_frequency=2)
    storage = service.tasks.history.storage
    with going(service, plan.run) as id:
        assert reached(service, id, "review")["is_live"]
        at_review = {name: storage.get(id, name) for name in (SUMMARY, "steering")}
    for name, content in at_review.items():
        storage.put(id, name, content)
    account = agreed_view(service, id)["account"]
    assert (account["state"], account["is_live"]) == ("review", False) and "process is gone" in account["why"]
    typed("continue", id)
    account = agreed_view(service, id)["account"]
    assert account["state"] == "interrupted" and "has its answer" in account["why"]


def test_tasks_have_an_account_before_and_without_a_run(user, service):
    first = service.start(SCRIPT.replace("return 1", "import time; time.sleep(600)"))
    second = service.start(SCRIPT, goal="Its own goal")
    view = agreed_view(service, second)
    assert (view["account"]["state"], view["account"]["title"], view["result"]) == ("queued", "Its own goal", None)
    service.post(f"/api/tasks/{second}/cancel")
    assert agreed_view(service, second)["account"]["state"] == "cancelled"
    service.post(f"/api/tasks/{first}/cancel")


def test_a_failed_run_keeps_its_first_start_when_it_is_resumed(user, service):
    scores = {1: None}
    with pytest.raises(EvolveError):
        user.run(executor=Table(scores), proposer="simulated:Numbered")
    failed = agreed_view(service, latest(service).run)["account"]
    assert (failed["state"], failed["best"]) == ("failed", None) and "KeyError" in failed["error"]
    scores[1] = 0
    user.run(executor=Table(scores), proposer="simulated:Numbered", resume=True)
    assert (latest(service).state, latest(service).started) == ("completed", failed["started"])
    assert json.loads(typed("runs", "--json"))["run"] == History().account().run == failed["run"]


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([12_345_683.25, 12_345_678.89], ["12345683", "12345679"]),
        ([1.00000012, 1.00000019, None], ["1.0000001", "1.0000002", ""]),
        ([0.1 + 0.2, 0.3, -0.0], ["0.3", "0.3", "0"]),
        ([10**400, 2 / 3, float("inf")], [str(10**400), "0.666667", "inf"]),
    ],
)
def test_figures_get_the_digits_that_tell_them_apart(values, shown):
    assert format_row(values) == shown
