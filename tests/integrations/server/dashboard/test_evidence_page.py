"""The verdict's evidence and the next step, in the served page and in a report."""

import json
import shutil
import subprocess
from pathlib import Path

from commands import types
from people import SCRIPT, eventually, script
from playwright.sync_api import expect
from scripted import Refusal, answer, fenced
from simulated import Noisy

SAMPLES = Path(__file__).parents[3] / "formats" / "1"
HELD_OUT = script(
    """
    @evolve()
    def double(x):
        return x

    @holdout
    def unseen():
        return -abs(double(70707) - 2 * 70707)
    """,
    '{"fitness": -abs(double(3) - 6), "size": double(3), "solution": (double(3), 0)}',
)


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("button", name=name).click()
    return started.value.path().read_text()


def open_report(user, page):
    types("report", "--output", "report.html")
    page.goto((user.folder / "report.html").as_uri())


def test_a_refused_finalist_is_shown_as_such_and_each_program_has_its_own_patch(user, model, page, serve):
    user.write(HELD_OUT)
    model.script(*(fenced(f"def double(x):\n    return {body}") for body in ("6", "2 * x - 1")), "Because.")
    result = user.run(2, concurrency=1, objectives="fitness,size=minimize")
    service = serve()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    for open_run in (lambda: page.goto(f"{service.link}&run={result.run}"), lambda: open_report(user, page)):
        open_run()
        winner, refused = (page.locator("#finalists li").nth(place) for place in (0, 1))
        expect(winner.locator(".actions")).to_have_text("#2winnerfitness -1 in the search")
        expect(winner.locator(".fresh .score")).to_have_text(["-1", "-3"])
        expect(winner.locator(".fresh .strip i")).to_have_count(6)
        expect(winner.locator("#guard")).to_contain_text("a process apart from the scorer")
        expect(refused.locator(".pill")).to_have_text("refused by the holdout")
        expect(refused.locator(".holdout .score")).to_have_text(["-141,408", "-70,707"])
        expect(page.locator("#solution")).to_contain_text("fitness 0, size 6, from one run of #1")
        assert json.loads(download(page, "Download solution")) == [6, 0]
        expect(page.locator("#take .command code")).to_contain_text(f"evolve apply {result.run}")
        assert download(page, "Download patch") == Path(result.patch).read_text()

        refused.get_by_role("link").click()
        expect(page.locator("#take .caution")).to_contain_text("The verdict refused it. It is worse")
        expect(page.locator("#program-status")).to_have_text("refused by the holdout")
        expect(page.locator("#programs .pill", has_text="refused by the holdout")).to_have_count(1)
        assert "+    return 6\n" in download(page, "Download patch")
        page.locator("#take").get_by_role("button", name="Copy").click()
        expect(page.locator("#take .command button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()").endswith(f"evolve apply {result.run}.1")

    assert service.post(f"/api/runs/{result.run}/questions", json={"text": "Why did #1 lose?"}).is_success
    assert not any(word in model.prompts[-1] for word in ("70707", "141408", "holdout"))


def test_the_outcomes_are_those_of_the_latest_verdict_and_agree_with_the_result(user, serve):
    plugs = {"proposer": "simulated:Numbered", "concurrency": 1, "seed": 1}
    service = serve()

    def list_finalists(result):
        return service.get(f"/api/runs/{result.run}/evidence").json()["finalists"]

    lucky = list_finalists(user.run(8, executor=Noisy("normal"), **plugs))
    assert {"noise"} <= {each["outcome"] for each in lucky} <= {"noise", "untested"}
    result = user.run(8, executor=Noisy("normal", {3: 9}), **plugs)
    [winner] = [each for each in list_finalists(result) if each["outcome"] == "winner"]
    assert (winner["id"], len(winner["fresh"]["runs"])) == (result.best.id, result.gain.runs)
    scores = winner["fresh"]["score"], winner["fresh"]["original_score"]
    assert scores == (result.best.metrics["fitness"], result.baseline.metrics["fitness"])
    user.run(8, executor=Noisy("normal", {3: 9}), resume=True, **plugs)
    assert winner in list_finalists(result)


def test_runs_of_the_first_release_show_what_their_logs_hold(user, page):
    (user.folder / ".evolve").mkdir()
    shutil.copy(SAMPLES / "finished.db", user.folder / ".evolve" / "evolve.db")
    open_report(user, page)
    expect(page.locator("#finalists .actions")).to_have_text("#3winnerfitness 0 in the search")
    expect(page.locator("#finalists .score")).to_have_text(["0", "-6"])

    shutil.rmtree(user.folder / ".evolve")
    shutil.unpack_archive(SAMPLES / "optimize.zip", user.folder)
    open_report(user, page)
    expect(page.locator("#checked")).to_contain_text("100% of the original")
    expect(page.locator("#checked .counterexample")).to_contain_text("where the original's is")
    expect(page.locator("#go-on .command code").first).to_contain_text("evolve optimize --run")


def test_a_task_with_its_own_files_is_continued_by_its_service_and_applied_as_a_patch(user, model, page, serve):
    model.script(Refusal(401, "Wrong key"), answer(7))
    service = serve()
    task = service.start(SCRIPT, iterations=1)
    page.goto(f"{service.link}&run={task}")

    def paste(command):
        subprocess.run(["bash", "-c", f"export TOKEN={service.token} no_proxy=127.0.0.1; {command}"], check=True)

    paste(page.locator("#go-on .command code").text_content())
    eventually(lambda: service.stage(task) == "completed")
    expect(page.locator("#take h2")).to_have_text("Use the winner, #1")
    user.write(download(page, "Download patch"), f"{task}.1.patch")
    paste(page.locator("#take .command code").text_content())
    assert user.read() == SCRIPT.replace("return 1", "return 7")
