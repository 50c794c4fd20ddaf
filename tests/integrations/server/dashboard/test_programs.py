"""The table of programs, the inspector, the cards and the charts."""

import re
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from people import SCRIPT
from playwright.sync_api import expect
from scripted import Stream, answer, chunk

from evolve import Evolution
from evolve.database import ProgramDatabase
from evolve.database.log import Log
from evolve.database.summary import load_summary, store_summary
from evolve.database.timing import suggest_speedup
from evolve.events import Evaluated, Proposed
from evolve.executor import Evaluation, Executor
from evolve.integrations.server.dashboard.document import render_report
from evolve.program import OptimizeRequest
from evolve.proposers import Proposal, Proposer
from evolve.runner.history import History

KEYS = {3: "alpha", 8: "beta", 13: "gamma", 18: "delta"}
ORIGINAL, BEST = 12_345_678.89, 12_345_683.25


class Long(Proposer):
    """Candidate n returns 100 + n, at the end of more lines than fit on a screen."""

    async def propose(self, request):
        number = int(request.id.rpartition(".")[2])
        code = "".join(f"    x{line} = {number}\n" for line in range(40))
        idea = f"Try a {'heap' if number % 10 == 0 else 'list'}"
        return Proposal(code=f"def answer():\n{code}    return {100 + number}", idea=idea)


class Close(Executor):
    """Scores differ only in their eighth digit. Program 7 is the best, and four raise a `KeyError` each."""

    async def run(self, job):
        number = int(re.search(rb"return (\d+)", job.files["main.py"])[1]) - 100 if job.files else 0
        if number in KEYS:
            return Evaluation(error=f"Traceback (most recent call last):\n  line 2\nKeyError: '{KEYS[number]}'")
        fitness = BEST if number == 7 else ORIGINAL - number / 100
        return Evaluation(metrics={"fitness": fitness, "size": -number, "calls": 1, "speedup": 1 + number % 9})


PLUGS = {"proposer": f"{__name__}:Long", "seed": 1}


@pytest.fixture(params=["served", "report"])
def show(request, user, serve, page):
    """Opens the latest run, from the server or as a report."""

    def open_latest():
        with closing(History()) as history:
            run = history.run()
            if request.param == "served":
                return page.goto(f"{serve().link}&run={run.log.run}")
            user.write(render_report(run), "report.html")
        return page.goto((user.folder / "report.html").as_uri())

    return open_latest


def expect_rows(page, numbers):
    expect(page.locator("#programs a")).to_have_text([f"#{number}" for number in numbers])


def test_the_table_sorts_filters_and_pages_and_the_address_keeps_the_place(user, page, show):
    user.run(40, executor=Close(), **PLUGS)
    show()
    expect_rows(page, range(40, 25, -1))
    page.locator("#programs").get_by_role("button", name="fitness").press("Enter")
    expect(page.locator("#programs tbody tr").nth(0)).to_contain_text("#7winner12,345,683.25")
    expect(page.locator("#programs tbody tr").nth(1)).to_contain_text("#0ok12,345,678.89")
    expect(page.locator("th[aria-sort=descending] button")).to_be_focused()
    for _ in range(3):
        page.get_by_role("button", name="Next", exact=True).press("Enter")
    expect_rows(page, [*range(34, 41), *KEYS])
    page.reload()
    expect(page.locator("#programs-place")).to_have_text("31\u201341 of 41")
    page.go_back()
    expect(page.locator("#programs-place")).to_have_text("16\u201330 of 41")

    page.get_by_label("Search ideas and errors").fill("HEAP")
    expect_rows(page, [10, 20, 30, 40])
    page.get_by_label("Sort by").select_option("speedup")
    expect_rows(page, [40, 30, 20, 10])
    page.get_by_label("Status", exact=True).select_option("failed")
    expect(page.locator("#programs-place")).to_have_text("No program matches.")
    page.get_by_label("Search ideas and errors").fill("'gamma")
    expect_rows(page, [13])
    page.locator("#failures").get_by_role("link", name="KeyError: '…'").click()
    expect_rows(page, KEYS)
    expect(page.locator("#programs")).to_contain_text("KeyError: 'delta'")
    expect(page.get_by_label("Search ideas and errors")).to_have_value("")


def test_the_inspector_and_the_charts_tell_close_scores_apart_and_work_by_keyboard(user, page, serve):
    run = user.run(20, executor=Close(), **PLUGS).run
    page.goto(f"{serve().link}&run={run}")
    expect(page.locator("#program-status")).to_have_text("winner")
    expect(page.locator("#verdict-metrics")).to_contain_text(re.compile("search and the verdict.*,679.*,683size"))
    ticks = page.evaluate("Chart.getChart('curve').scales.y.ticks.map(tick => tick.label)")
    assert len(set(ticks)) == len(ticks) > 2
    assert page.evaluate("chartAxis({}).ticks.callback(-0, 1, [{value: -1}, {value: -0}])") == "0"
    expect(page.locator("#curve")).to_have_accessible_name(re.compile("best fitness .* 12,345,679 to 12,345,683"))

    page.set_viewport_size({"width": 1400, "height": 500})
    page.locator(".side").evaluate("side => side.scrollTo(0, side.scrollHeight)")
    expect(page.locator("#program-title")).not_to_be_in_viewport()
    page.locator("#tree").focus()
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#tree + .chart-readout")).to_have_text("#3: failed")
    page.keyboard.press("Enter")
    expect(page.locator("#program-error")).to_contain_text("alpha")
    expect(page.locator("#program-error")).to_be_in_viewport()
    expect(page.locator("#program-title")).to_be_in_viewport()
    page.locator(".legend").get_by_role("button", name="Failed").press("Enter")
    assert not page.evaluate("Chart.getChart('tree').isDatasetVisible(2)")

    page.locator("#shown").fill("5")
    page.locator("#against").fill("7")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#search-metrics th")).to_have_text(["In the search", "#7", "#5"])
    expect(page.locator("#verdict-metrics")).to_have_count(0)
    page.go_back()
    expect(page.locator("#program-title")).to_have_text("Program 3")


def test_the_cards_label_the_searchs_speedups_and_give_evaluating_one_share(user, page, serve):
    run = user.run(2, executor=Close(), primary_metric="speedup", **PLUGS).run
    service, spent = serve(), {"proposing": 9, "waiting": 23, "evaluating": 68}
    summary = load_summary(log := Log(service.tasks.history.storage, run))
    started = replace(summary.started, optimize_request=OptimizeRequest(blueprint="algorithm_optimization"))
    result = replace(summary.result, time_spent=spent, advice=suggest_speedup(spent))
    result = replace(result, best=replace(result.best, metrics={"speedup": 2.5}))
    store_summary(log, replace(summary, started=started, result=result))
    page.goto(f"{service.link}&run={run}")
    expect(page.locator("#time")).to_contain_text(re.compile("Evaluating68%.*Evaluations took 68%"))
    expect(page.locator("#curve-title")).to_have_text("Best speed-up in the search")
    expect(page.locator("#verdict-metrics")).to_contain_text(re.compile(r"verdict's fresh runs.*speedup12\.5"))
    expect(page.locator("#search-metrics")).to_contain_text(re.compile("In the search.*speedup13"))
    expect(page.locator("#worth")).to_contain_text("speed-up, as measured in the search")
    expect(page.locator("#programs-note")).to_contain_text("Speed-ups are the search's")


def test_the_table_stays_still_while_the_run_grows(user, page, serve):
    run = user.run(40, executor=Close(), **PLUGS).run
    service = serve()
    database = ProgramDatabase(service.tasks.history.storage, run)

    def grow(numbers):
        for id in (f"{run}.{number}" for number in numbers):
            database.record(Proposed(program=replace(database.get(f"{run}.1"), id=id, status="pending", metrics={})))
            database.record(Evaluated(program=id, context="search", seed=0, evaluation=Evaluation(metrics={"a": 1})))
        summary = load_summary(database.log)
        store_summary(database.log, replace(summary, result=replace(summary.result, counts=database.tally.counts)))

    page.goto(f"{service.link}&run={run}")
    expect_rows(page, range(40, 25, -1))
    grow(range(41, 71))
    expect(page.locator("#new-programs")).to_have_text("30 new programs")
    expect_rows(page, range(40, 25, -1))
    page.get_by_role("button", name="Next", exact=True).click()
    expect_rows(page, range(25, 10, -1))
    grow(range(71, 101))
    page.get_by_role("button", name="Next", exact=True).click()
    page.reload()
    expect_rows(page, range(10, -1, -1))
    page.get_by_role("button", name="60 new programs").click()
    expect_rows(page, range(100, 85, -1))
    expect(page.locator("#new-programs")).to_be_hidden()
    for parameters in ({"status": "fine"}, {"as_of": "nan"}, {"limit": 0}):
        assert service.get(f"/api/runs/{run}/programs", params=parameters).status_code == 422


def test_a_plans_table_and_failures_lead_to_the_programs_of_its_stages(user, page, show):
    plan = Evolution().define_problem("main.py", executor=Close(), quiet=True, **PLUGS)
    result = plan.add_stage("wide", 9).add_stage("deep", 4).run()
    show()
    expect(page.locator("#failures tbody tr")).to_have_count(1)
    page.locator("#failures").get_by_role("link", name="KeyError: '…'").click()
    expect(page.locator("#programs tbody tr")).to_have_count(result.counts.failed)
    page.get_by_label("Stage", exact=True).select_option("wide")
    expect(page.locator("#programs tbody tr")).to_contain_text(["#8wide", "#3wide"])
    page.locator("#programs").get_by_role("link", name="#8").click()
    expect(page.locator("#program-error")).to_contain_text("beta")
    assert f"run={result.stages[0].runs[0]}" in page.url
    page.go_back()
    expect_rows(page, [8, 3])


def test_the_page_says_that_a_model_is_thinking_and_then_writing(user, model, page, serve):
    thought, written = threading.Event(), threading.Event()
    steps = chunk(reasoning_content="Hm. " * 50), thought.wait, chunk(content=answer(7)), written.wait, chunk("stop")
    model.script(Stream(*steps))
    service = serve()
    try:
        page.goto(f"{service.link}&run={service.start(SCRIPT, iterations=1)}")
        expect(page.locator("#replies")).to_contain_text(re.compile(r"scripted is thinking: .* about \d+ tokens"))
        thought.set()
        expect(page.locator("#replies")).to_contain_text("is writing")
    finally:
        thought.set()
        written.set()
    expect(page.locator("#replies")).to_be_hidden()
