"""The head of a run's page, and its stages."""

import re
from dataclasses import replace

from axe_playwright_python.sync_playwright import Axe
from people import SCRIPT, eventually
from playwright.sync_api import expect
from scripted import answer
from simulated import Table
from views import typed

from evolve import Evolution
from evolve.database.summary import HOT_SPOT_STATE, store_summary
from evolve.integrations.server.dashboard import document
from evolve.program import OptimizeRequest
from evolve.ranking import Ranking
from evolve.result import NOTHING_CHECKED, HotSpot
from evolve.runner.whole_program.steps import HotSpotState, HotSpotStep
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.scorers.workload.sandboxed.messages import Profile, ProfiledFunction

NUMBERED = {"proposer": "simulated:Numbered", "concurrency": 1, "workers": 1}


def tile(page, name):
    return page.locator("#figures div", has=page.locator("dt", has_text=name)).locator("dd")


def test_a_plan_is_the_sum_of_its_stages_and_its_report_opens_them(user, model, page, monkeypatch):
    model.script(lambda number, _: answer(101 + number))
    scores = {1: 12_345_678.89, 101: 12_345_680.5, 102: None, 103: 12_345_683.25}
    plan = Evolution().define_problem("main.py", executor=Table(scores), concurrency=1, lesson_interval=0, quiet=True)
    result = plan.add_stage("wide", 2, strategy="islands").add_stage("deep", 1, strategy="best").run()
    monkeypatch.setattr(document, "MAX_PROGRAMS", 2)
    typed("report", "--output", "report.html")
    page.goto((user.folder / "report.html").as_uri())

    expect(tile(page, "Winner: fitness")).to_have_text(["12,345,683", "the verdict's fresh runs"])
    expect(tile(page, "Original: fitness").first).to_have_text("12,345,679")
    expect(tile(page, "Candidates")).to_have_text(["3", "1 failed"])
    expect(tile(page, "Cost")).to_have_text(["$0.0060", "90 tokens"])
    expect(page.locator("#about")).to_contain_text("strategies: islands, best")
    expect(page.locator("#about")).to_contain_text(f"seed {result.seed}")
    expect(page.locator("#verdict")).to_contain_text("all iterations were used")
    expect(page.locator("#failures")).to_contain_text("KeyError")
    expect(page.locator("#failures .actions")).to_have_text("wide#2")
    expect(page.locator("#program .idea a")).to_contain_text(result.stages[1].runs[0])
    expect(page.locator("#time")).to_contain_text("Model requests")
    expect(page.locator("#taken")).to_contain_text(re.compile(r"taken on .* It holds 2 of the run's \d+ programs"))

    page.locator("#stages").get_by_role("link", name="deep").click()
    expect(page.locator("#plan")).to_have_text(f"Stage deep of run {result.run}")
    expect(tile(page, "Stage's best: fitness")).to_have_text(["12,345,683", "search mean"])
    expect(tile(page, "Candidates")).to_have_text(["1"])
    expect(page.locator("#program .added")).to_have_text("    return 103")
    page.evaluate("document.querySelector('#stage').className = 'pill running'")
    assert Axe().run(page, context=".bar, .head", options={"runOnly": "color-contrast"}).violations_count == 0
    page.locator("#plan a").click()
    expect(page.locator("#verdict")).to_contain_text("Improved. The winner is #")
    page.evaluate("go({ run: 'absent', program: 1 })")
    expect(page.locator("#blank")).to_contain_text("This report leaves out that run")
    assert page.evaluate("figure(12345682.5)") == "12,345,682.5"


def test_tiles_name_each_objective_and_a_deleted_run_goes(user, serve, page):
    result = user.run(2, executor=Table({}), objectives="fitness,size=minimize", **NUMBERED)
    page.goto(f"{serve().link}&run={result.run}")
    expect(tile(page, "Winner: fitness (maximize)")).to_have_text(["0", re.compile("as the original")])
    expect(tile(page, "Winner: size (minimize)")).to_have_text(["0", re.compile(r"from 1 \(.100%\)")])
    expect(page.locator("#budget")).to_have_text("Budget: 0 of 2 candidates left")
    page.get_by_role("link", name="All runs").click()
    expect(page.locator("td.of-best small")).to_have_text("size 1 → 0")
    page.go_back()
    expect(page.locator("#budget")).to_be_visible()
    typed("db", "delete", result.run)
    expect(page.locator("#blank")).to_contain_text("deleted")


def test_a_task_shows_its_own_state_and_goal_and_a_report_of_it_says_when_it_was_taken(user, serve, page):
    user.write('{"executor": "local"}', "evolve.json")
    service = serve(max_tasks=1)
    slow = service.start(SCRIPT.replace("return 1", "import time; time.sleep(600)"))
    waiting = service.start(SCRIPT, goal="Its own goal")
    page.goto(f"{service.link}&run={slow}")
    expect(page.locator("#stage")).to_have_text("starting")
    page.goto(f"{service.url}#run={waiting}")
    expect(page.locator("#stage")).to_have_text("queued")
    expect(page).to_have_title("Its own goal · Evolve")
    expect(page.locator("#figures")).to_be_empty()
    service.post(f"/api/tasks/{waiting}/cancel")
    expect(page.locator("#verdict")).to_contain_text("cancelled while it waited")
    expect(page.locator(".message")).to_have_count(1)

    eventually(lambda: service.get(f"/api/runs/{slow}").json()["overview"])
    typed("report", slow, "--output", "report.html")
    page.goto((user.folder / "report.html").as_uri())
    expect(page.locator("#stage")).to_have_text("was starting")
    expect(page.locator("#taken")).to_contain_text("before the run had ended")


def test_an_optimize_run_is_named_after_its_function_and_has_one_speedup(user, serve, page):
    user.run(1, executor=Table({101: 1}), **NUMBERED)
    service = serve()
    run = service.tasks.history.run()
    started, result = run.summary.started, run.summary.result
    started = replace(started, optimize_request=OptimizeRequest(blueprint="speed"), ranking=Ranking(metric="speedup"))
    original, best = (
        replace(result.baseline, metrics={"speedup": 1.1}, holdout={"speedup": 0.997}),
        replace(result.best, metrics={"speedup": 161.9}, holdout={"speedup": 173.5}),
    )
    store_summary(run.log, replace(run.summary, started=started, result=replace(result, baseline=original, best=best)))
    page.goto(f"{service.link}&run={result.run}")
    expect(page).to_have_title("answer · Evolve")
    expect(page.locator("#figures dt")).to_have_text(["Speed-up", "Candidates", "Time", "Cost"])
    expect(tile(page, "Speed-up")).to_have_text(["162\N{MULTIPLICATION SIGN}", "the verdict's fresh runs"])
    page.get_by_role("link", name="All runs").click()
    expect(page.locator("td.of-best .won")).to_have_text("162\N{MULTIPLICATION SIGN}")


def test_a_whole_program_shows_its_workload_its_warnings_and_the_hot_spot_that_was_begun(user, serve, page):
    user.run(1, executor=Table({101: 1}), **NUMBERED)
    service = serve()
    run, names = service.tasks.history.run(), ["remove_all_the_duplicate_records", "second", "third"]
    functions = tuple(ProfiledFunction(target=FunctionTarget(path="a.py", name=name), share=0.3) for name in names)
    profile, step = Profile(functions=functions), HotSpotStep(name="2. second", function=functions[1])
    run.log.put(HOT_SPOT_STATE, HotSpotState(first=profile, latest=profile, steps=[step]))
    outcomes = zip(names, ["679 times faster", "", ""], strict=True)
    result = replace(
        run.summary.result,
        hot_spots=[HotSpot(target=f"a.py::{name}", share=0.3, outcome=outcome) for name, outcome in outcomes],
        checked=[f"{NOTHING_CHECKED}."],
        warnings=["Too few calls."],
    )
    request = OptimizeRequest(blueprint="speed", workload="python job.py")
    started = replace(run.summary.started, optimize_request=request)
    store_summary(run.log, replace(run.summary, started=started, result=result))
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(f"{service.link}&run={result.run}")

    expect(page.locator("#about")).to_contain_text("workload: python job.py")
    expect(page.locator("#warnings p")).to_have_text([f"Warning: {NOTHING_CHECKED}.", "Warning: Too few calls."])
    expect(page.locator("#hot-spots td:last-child")).to_have_text(["679 times faster", "Not finished", "Not tried"])
    assert page.locator("#hot-spots .scroll").evaluate("table => table.scrollWidth === table.clientWidth")
    assert "Gain" not in page.locator("#worth th").all_text_contents()
