"""The home page, the comparison and the addresses, in Chromium."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
from axe_playwright_python.sync_playwright import Axe
from people import SCRIPT, eventually
from playwright.sync_api import expect
from simulated import Noisy
from stored import copy_run

from evolve import Evolution
from evolve.database.log import Log
from evolve.database.summary import store_summary
from evolve.integrations.server.dashboard.comparison import _find_differences, _read_settings
from evolve.runner.history import History

MARKUP = "<img src=x class=planted>"
BROKEN_WORDS = """() => {
  const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    if (node.parentElement.closest("script, pre, code, .diff, .line")) continue;
    for (const word of node.data.matchAll(/[\\p{L}\\d]{2,24}/gu)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


def run_with(user, gains, iterations=3, **settings):
    return user.run(iterations, proposer="simulated:Numbered", executor=Noisy("none", gains), **settings).run


def shown_runs(page):
    return [label.split()[-1] for label in page.eval_on_selector_all("#runs input", "all => all.map(x => x.ariaLabel)")]


def expect_first(page, run):
    expect(page.locator("#runs tbody tr").first).to_contain_text(run)


def test_the_list_sorts_filters_and_pages_over_all_runs_and_holds_still(user, serve, page):
    first = run_with(user, {0: 12_345_678.89, 2: 12_345_683.25}, goal=f"Unusual {MARKUP}")
    with closing(History()) as history:
        copies = copy_run(history.storage, run_with(user, {1: 5}), 110)
    service = serve()
    page.goto(service.link)
    expect(page.locator("#run-range")).to_have_text("1 to 25 of 112")
    page.get_by_role("button", name="Next").click()
    expect_first(page, copies[-26])
    page.get_by_role("button", name="Best").press("Enter")
    expect_first(page, first)
    row = page.locator("#runs tbody tr").first
    expect(row).to_contain_text(re.compile(f"Unusual {MARKUP}.*main.py::answer.*completed.*fitness.*all iterations"))
    assert len({row.locator(f".of-{each} span").text_content() for each in ("original", "best")}) == 2
    page.get_by_label("Search the runs").fill("unusual")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    row.get_by_role("link").press("Enter")
    expect(page.locator("#program-title")).to_have_text("Program 2")
    page.locator("#line").get_by_role("link", name="#0").click()
    page.reload()
    expect(page.locator("#program-title")).to_have_text("The original")
    page.go_back()
    expect(page.locator("#program-title")).to_have_text("Program 2")
    page.go_back()
    expect(page.get_by_label("Search the runs")).to_have_value("unusual")
    page.goto(f"{service.url}#page=99&sort=nonsense&state=constructor")
    expect(page.locator("#run-range")).to_have_text("101 to 112 of 112")

    page.get_by_role("link", name="Evolve").click()
    expect_first(page, copies[-1])
    row.hover()
    before = shown_runs(page), page.locator("#runs tbody tr").last.bounding_box()
    service.tasks.history.delete(copies[-1])
    expect(row).to_contain_text("deleted")
    expect(page.locator("#pick-note")).to_contain_text("order has changed")
    assert (shown_runs(page), page.locator("#runs tbody tr").last.bounding_box()) == before
    page.mouse.move(0, 0)
    expect_first(page, copies[-2])

    page.route("**/api/runs?*", lambda route: route.abort())
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#problem")).to_have_text("The server does not answer. The page keeps trying.")
    page.unroute("**/api/runs?*")
    expect(page.locator("#problem")).to_be_hidden()


def test_a_newcomer_reaches_the_live_run_and_finds_waiting_and_cancelled_tasks(user, serve, page):
    user.write(json.dumps({"executor": "local", "proposer": "builtin", "iterations": 100_000}), "evolve.json")
    service = serve(max_tasks=1)
    live = service.start(SCRIPT)
    service.post(f"/api/runs/{live}/pause").raise_for_status()
    eventually(lambda: service.stage(live) == "paused")
    waiting, cancelled = service.start(SCRIPT), service.start(SCRIPT)
    service.post(f"/api/tasks/{cancelled}/cancel").raise_for_status()
    page.goto(service.link)
    expect(page).to_have_url(f"{service.url}#run={live}")
    page.go_back()
    expect(page.locator("#runs tbody .of-state")).to_have_text(["cancelled", "queued", "paused"])
    expect(page.locator("#runs tr", has_text=waiting)).to_contain_text("waits for its turn")
    page.get_by_role("button", name="Cancelled 1").click()
    expect(page.locator("#runs tbody tr")).to_have_text([re.compile(cancelled)])

    tab = page.context.new_page()
    tab.goto(f"{service.url}#compare={live},{waiting}")
    expect(tab.locator("#curve-notes")).to_contain_text(f"no line for {waiting}: nothing has been scored")
    expect(tab.locator("#winners")).to_contain_text(f"Run {live} has no winner yet.")


def test_a_shared_comparison_survives_signing_in_and_says_what_cannot_be_compared(user, serve, page):
    one, other = run_with(user, {1: 5}, seed=1), run_with(user, {3: 9}, 4, seed=1)
    user.write(SCRIPT + "# Changed\n")
    flat = run_with(user, {}, objectives="fitness=minimize", seed=1)
    service = serve()
    page.goto(f"{service.url}#compare={one},{other}&axis=seconds")
    page.get_by_label("Token").fill(service.token_for("guest", "viewer"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Time")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#compared-settings tr")).to_have_text([f"Setting{one}{other}", f"iterations{one}3{other}4"])
    expect(page.locator("#winners .removed")).to_have_text("    return 101")
    expect(page.locator("#winners .added")).to_have_text("    return 103")
    lines = "Object.values(Chart.instances).map(c => c.data.datasets.map(each => [each.label, each.data.at(-1).y]))"
    assert page.evaluate(lines) == [[[one, 5], [other, 9]]] and page.locator(".not-comparable").count() == 0
    page.get_by_role("button", name="Cost").click()
    expect(page.locator("#curve-notes")).to_have_text(f"There is no line for {one} and {other}: nothing was spent.")

    page.get_by_role("link", name="All runs").click()
    for run in (one, flat):
        page.get_by_label(f"Compare run {run}").press("Space")
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.locator("#curve-notes")).to_contain_text("each metric has its own chart")
    expect(page.locator(".not-comparable")).to_contain_text("began from different code")
    expect(page.locator("#winners")).to_contain_text(f"Run {flat} has no winner: its verdict confirmed no gain.")
    assert page.evaluate(lines) == [[[one, 5]], [[flat, 0]]] and page.locator("#winners .diff").count() == 0
    page.goto(f"{service.url}#compare={one},missing")
    expect(page.locator(".not-comparable")).to_contain_text('There is no run "missing"')

    page.goto(f"{service.url}#run={one}")
    expect(page.locator("#program-title")).to_have_text("Program 1")
    service.tasks.history.delete(one)
    expect(page.locator("#blank")).to_contain_text("This run has been deleted")


def test_every_view_passes_axe_in_both_themes_and_fits_a_phone(user, serve, page):
    runs = [run_with(user, {1: 5}), run_with(user, {3: 9.123456}, strategy="islands")]
    service, faults = serve(), []
    page.goto(service.link)
    views = {"": "#runs a", f"compare={','.join(runs)}": "#winners .added", f"run={runs[1]}": "#program .added"}
    for address, drawn in views.items():
        page.goto(f"{service.url}#{address}")
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.locator("#theme").click()
            page.wait_for_selector(drawn)
            expect(page.locator("html")).to_have_js_property("scrollWidth", width)
            found = Axe().run(page).response["violations"]
            serious = [each for each in found if each["impact"] in ("serious", "critical")]
            faults += [(address, width, each["id"], node["html"]) for each in serious for node in each["nodes"]]
            faults += [(address, width, "broken", word) for word in page.evaluate(BROKEN_WORDS)]
    assert faults == []
    conversation, command, curve = (page.locator(id).bounding_box()["y"] for id in ("#conversation", "#take", "#curve"))
    assert max(conversation, command) < curve


@pytest.mark.parametrize(("descending", "expected"), [(True, [9, 1, 2, 8, None]), (False, [1, 9, 8, 2, None])])
def test_scores_are_sorted_within_their_metric_and_direction(user, serve, descending, expected):
    high, low = run_with(user, {}, 0), run_with(user, {}, 0, objectives="fitness=minimize")
    service = serve()
    history = service.tasks.history
    runs = [high, *copy_run(history.storage, high, 2), low, *copy_run(history.storage, low, 1)]
    for run, score in zip(runs, [1, None, 9, 8, 2], strict=True):
        summary = history.run(run).summary
        best = replace(summary.result.best, metrics={} if score is None else {"fitness": score})
        store_summary(Log(history.storage, run), replace(summary, result=replace(summary.result, best=best)))
    listed = service.get("/api/runs", params={"sort": "best", "descending": descending}).json()
    assert [each["best"] for each in listed["items"]] == expected and listed["counts"] == {"all": 5, "completed": 5}


def test_a_plan_is_compared_by_its_own_budget(user):
    plain = run_with(user, {1: 5}, 2, seed=1)
    plan = Evolution().define_problem(
        "main.py", proposer="simulated:Numbered", executor=Noisy("none"), seed=1, iterations=3, quiet=True
    )
    staged = plan.add_stage("only", 1).run().run
    with closing(History(folder=user.folder)) as history:
        settings = {id: _read_settings(history.run(id)) for id in (plain, staged)}
    assert _find_differences(settings) == {"iterations": {plain: 2, staged: 3}}
