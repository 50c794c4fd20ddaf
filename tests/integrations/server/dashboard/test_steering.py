"""The page's controls and conversation, in Chromium."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from people import KEY, SCRIPT, eventually
from playwright.sync_api import expect
from scripted import Refusal, answer
from simulated import Noisy

from evolve import Evolution
from evolve.database.summary import store_summary
from evolve.runner.plans.runs import PlanRun

SETTINGS = {"concurrency": 1, "workers": 1, "lesson_interval": 0}


@pytest.fixture
def replies(model):
    """The model holds each reply until `replies.release()` lets one go."""
    gate = threading.Semaphore(0)
    model.script(lambda number, request: gate.acquire() and answer(100 + number))
    yield gate
    gate.release(100)


def press(page, name, *, confirm=None):
    if confirm is not None:
        page.once("dialog", lambda dialog: dialog.accept() if confirm else dialog.dismiss())
    page.get_by_role("button", name=name, exact=True).click()


def expect_buttons(page, *names):
    expect(page.locator("#controls button")).to_have_text(list(names))


def enter(page, text):
    page.locator("#words").fill(text)
    page.locator("#words").press("Enter")


def guide(page, text):
    enter(page, text)
    expect(page.locator("#words")).to_have_value("")


def visit(page, run):
    page.evaluate("run => go({ run })", run)


def test_tasks_are_steered_one_by_one_and_nothing_is_lost_or_paid_by_accident(
    user, model, replies, serve, page, monkeypatch
):
    monkeypatch.delenv("EVOLVE_API_KEY")
    user.write("EVOLVE_API_KEY=sk-mistyped-0123456789", ".env")
    user.write(json.dumps({**SETTINGS, "iterations": 50}), "evolve.json")
    model.script(Refusal(401), lambda number, request: replies.acquire() and answer(100 + number))
    service = serve(max_tasks=1)
    first = service.start(SCRIPT)
    page.goto(f"{service.link}&run={first}")
    words, note, problem = page.locator("#words"), page.locator("#say-note"), page.locator("#problem")

    # A refused key is corrected. No other setting is read again.
    expect(page.locator("#noted")).to_contain_text("Fix the error and press Continue")
    expect(page.locator("#figures dd").last).to_have_text("$0.00")
    expect(page.locator("#go-on p code")).to_have_text("evolve serve")
    user.write(f"EVOLVE_API_KEY={KEY}\nEVOLVE_NETWORK=true", ".env")
    press(page, "Continue")
    eventually(lambda: len(model.requests) == 2)
    assert model.authorizations[-1] == f"Bearer {KEY}" and not service.tasks.config.network
    expect_buttons(page, "Pause", "Stop")
    expect(page.locator("#noted")).to_be_hidden()

    # A waiting task has its own draft, takes notes, and is cancelled alone.
    words.fill("For the first")
    visit(page, second := service.start(SCRIPT))
    expect_buttons(page, "Pause", "Cancel the task")
    expect(words).to_have_value("")
    press(page, "Pause")
    expect(page.locator("#noted")).to_have_text("The pause is noted. The task acts on this when it begins.")
    press(page, "Cancel the task", confirm=True)
    expect_buttons(page)
    expect(page.locator("#noted")).to_be_hidden()
    assert [service.tasks.account(each).state for each in (first, second)] == ["running", "cancelled"]
    visit(page, first)
    expect(words).to_have_value("For the first")

    # Guidance reaches the prompt, or the user is told that it does not.
    enter(page, "y" * 4001)
    expect(note).to_contain_text("Not sent The field text is too long. Give at most 4,000 characters.")
    page.route("**/guidance", lambda route: route.abort(), times=1)
    enter(page, "Is a heap faster?")
    expect(note).to_have_text("Not sent The server did not answer.")
    expect(words).to_have_value("Is a heap faster?")
    for hint in (hints := ["Is a heap faster?", "a" * 3990, "Go lower"]):
        guide(page, hint)
    expect(note).to_be_hidden()
    replies.release()
    eventually(lambda: len(model.requests) == 3)
    assert all(hint in model.prompts[-1] for hint in hints)
    guide(page, "b" * 4000)
    guide(page, "c" * 4000)
    expect(note).to_contain_text('prompts no longer hold 1 earlier message: "Is a heap faster?"')
    expect(page.locator(".message", has_text="no longer in the prompts")).to_contain_text(["Is a heap faster?"])

    # A stop that did not arrive stays a stop. One that did leaves only "Stop now", which is confirmed.
    page.route("**/stop", lambda route: route.abort(), times=1)
    press(page, "Stop", confirm=True)
    expect(problem).to_contain_text('"Stop" may not have arrived')
    expect_buttons(page, "Pause", "Stop")
    page.route("**/pause", lambda route: service.post(f"/api/runs/{first}/stop") and route.continue_(), times=1)
    press(page, "Pause")
    expect_buttons(page, "Stop now")
    expect(problem).to_contain_text("has been told to stop, so it cannot be paused")
    enter(page, "Too late")
    expect(note).to_contain_text("takes no guidance")
    press(page, "Stop now", confirm=False)
    assert "already" in service.post(f"/api/runs/{first}/stop", json={"at_once": False}).json()["note"]
    assert service.tasks.account(first).state == "stopping"
    press(page, "Stop now", confirm=True)
    eventually(lambda: service.stage(first) == "completed")
    expect(problem).to_be_hidden()

    # Only its own button asks a question.
    model.script("It is not.")
    page.reload()
    expect(words).to_have_value("Too late")
    enter(page, "Why is it better?")
    expect(note).to_contain_text(f"Run {first} has ended.")
    assert len(model.requests) == 3
    press(page, "Ask (costs a request)")
    expect(page.locator("#messages")).to_contain_text("It is not.")
    assert len(model.requests) == 4 and "state is `completed`. It stopped because it was told" in model.prompts[-1]


def test_a_pause_that_a_killed_run_never_read_holds_after_the_resume(user, serve, page, monkeypatch):
    monkeypatch.setattr("evolve.runner.control.ANSWER_SECONDS", 0)
    settings = {"proposer": "simulated:Numbered", "executor": Noisy("none")}
    id, service = user.run(0, **settings).run, serve()
    run = service.tasks.history.run(id)
    silent = replace(run.summary, result=replace(run.summary.result, status="running"), ending=None, owner="far 1")
    store_summary(run.log, replace(silent, updated=silent.updated + 3600))
    page.goto(f"{service.link}&run={id}")
    press(page, "Pause")
    expect(page.locator("#noted")).to_contain_text("The pause is noted. The run has not answered yet.")
    store_summary(run.log, replace(silent, updated=0))
    expect(page.locator("#noted")).to_have_text("The pause is noted. The run acts on it when it is resumed.")
    with ThreadPoolExecutor() as threads:
        resumed = threads.submit(user.run, 1, resume=True, **settings)
        try:
            expect_buttons(page, "Continue", "Stop")
            expect(page.locator("#noted")).to_be_hidden()
            expect(page.locator("#problem")).to_be_hidden()
            assert service.tasks.account(id).candidates == 0
        finally:
            service.post(f"/api/runs/{id}/continue")
    assert resumed.result().counts.proposed == 1


def test_a_plan_is_steered_from_its_stages_and_a_review_outlives_its_process(
    user, model, replies, serve, page, monkeypatch
):
    interrupts, search = [], PlanRun.search

    async def search_until_interrupted(run):
        loop = asyncio.get_running_loop()
        interrupts.append(lambda: loop.is_closed() or loop.call_soon_threadsafe(run.interrupt))
        await search(run)

    def start():
        plan = Evolution().define_problem("main.py", quiet=True, **SETTINGS).with_human_guidance(2)
        return plan.add_stage("wide", 1).add_stage("deep", 1).add_stage("last", 9).run_with_checkpoints()

    monkeypatch.setattr(PlanRun, "search", search_until_interrupted)
    service, threads = serve(), ThreadPoolExecutor()
    try:
        running = threads.submit(start)
        eventually(lambda: model.requests or running.done())
        plan = user.summary().result.run
        eventually(lambda: user.summary().result.stages[0].runs)
        page.goto(f"{service.link}&run={(stage := user.summary().result.stages[0].runs[0])}")

        guide(page, "Aim at seven")
        press(page, "Pause the plan")
        expect_buttons(page, "Continue the plan", "Stop the plan")
        eventually(lambda: service.tasks.account(plan).state == "paused")
        replies.release(2)
        press(page, "Continue the plan")
        eventually(lambda: service.tasks.account(plan).state == "review")
        assert len(model.requests) == 2 and "Aim at seven" in model.prompts[1]
        refused = service.post(f"/api/runs/{stage}/continue", json={"parents": [1]})
        assert refused.status_code == 422 and f"its plan, run {plan}" in refused.text
        visit(page, plan)
        expect(page.locator("#verdict")).to_have_text("Waiting for review. A review is due.")

        interrupts[-1]()
        running.exception()
        expect(page.locator("#verdict")).to_contain_text("Waiting for review. A review is due, and the plan's process")
        page.evaluate("compare => go({ compare })", f"{plan},{stage}")
        expect(page.locator("td.of-state")).to_have_text(["waiting for review, not running", "completed"])
        expect(page.locator("#compared-curves .legend button")).to_have_text([plan, stage])
        visit(page, plan)
        expect_buttons(page, "Continue", "Continue from the shown program", "Stop")
        press(page, "Continue")
        expect_buttons(page, "Stop")
        page.reload()
        expect(page.locator("#noted")).to_contain_text("The approval is noted. The plan is not running now")
        expect(page.locator("#noted")).to_contain_text(f"--run {plan}")

        running = threads.submit(start)
        expect(page.locator("#noted")).to_be_hidden()
        eventually(lambda: len(model.requests) == 3)
        visit(page, stage)
        press(page, "Stop the plan", confirm=True)
        expect_buttons(page, "Stop the plan now")
        replies.release(9)
        assert (running.result().stop_reason, len(model.requests)) == ("stopped", 3)
        assert "Aim at seven" in model.prompts[2]
    finally:
        for interrupt in interrupts:
            interrupt()
        threads.shutdown()
