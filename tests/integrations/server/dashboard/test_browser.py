"""The page in Chromium."""

import json

from people import SCRIPT, eventually
from playwright.sync_api import expect
from scripted import answer, fenced
from service import served

MARKUP = "</script><img src=x onerror=document.title=1 class=planted>"
RICH = f"""\
from evolve import evolve, main_entrypoint


@evolve(goal="Hit the mark {MARKUP}")
def answer():
    return 1


@main_entrypoint
def main():
    value = answer()
    print("printed {MARKUP}")
    picture = f'<svg viewBox="0 0 20 20" onload="top.document.title=1"><circle r="{{value}}"/></svg>'
    return {{"fitness": -abs(value - 7), "size": value, "{MARKUP}": 1, "note": "{MARKUP}", "drawn": picture}}
"""


def points(page, chart):
    return page.evaluate("id => Chart.getChart(id).data.datasets[0].data.map(point => point.y)", chart)


def test_a_report_shows_the_whole_run_offline_and_keeps_markup_as_text(user, model, page):
    user.write(RICH)
    replies = iter([answer(3), answer(f"1 / 0  # {MARKUP}"), fenced(f"def answer():\n    return 7  # {MARKUP}")])
    model.script(
        lambda number, request: (
            f"- Lesson {MARKUP}"
            if "Earlier lessons" in str(request) or "latest attempts" in str(request)
            else f"Idea {MARKUP}\n{next(replies)}"
        )
    )
    user.run(3, concurrency=1, lesson_interval=2, objectives="fitness,size=minimize", strategy="map_elites")
    user.types("evolve", "report", "--output", "out/report.html")
    page.context.set_offline(True)
    page.goto((user.folder / "out/report.html").as_uri())

    expect(page.locator("#verdict")).to_contain_text("Improved")
    expect(page.locator("#program-title")).to_have_text("Program 3")
    expect(page.locator("#program .added")).to_have_text(f"    return 7  # {MARKUP}")
    expect(page.locator("#program .removed .number")).to_have_text("1")
    for part, text in {
        "goal": MARKUP,
        "lessons": MARKUP,
        "failures": "ZeroDivisionError",
        "worth": "scripted",
        "niches": "MAP-Elites",
        "time": "Evaluating",
        "program": f"printed {MARKUP}",
    }.items():
        expect(page.locator(f"#{part}")).to_contain_text(text)
    assert points(page, "curve") == [-6, -4, 0, 0] and sorted(points(page, "front")) == [1, 3, 7]
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode()))") == [None, None]
    page.locator("summary", has_text="Prompt").last.click()
    assert page.locator("details[open] pre").text_content().endswith(model.requests[-1]["messages"][-1]["content"])

    page.locator("#failures a.link").press("Enter")
    expect(page.locator("#program-title")).to_have_text("Program 2")
    expect(page.locator("#inspector")).to_be_focused()
    page.locator("#shown").fill("1")
    page.locator("#against").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator("#program .added")).to_have_text("    return 3")
    expect(page.locator("#program .removed")).to_contain_text("return 7")
    page.locator("#shown").fill("99")
    page.keyboard.press("Enter")
    expect(page.locator("#program")).to_have_text("There is no program 99.")
    x, y = page.evaluate("Object.values(Chart.getChart('curve').getDatasetMeta(0).data[0].getCenterPoint())")
    page.locator("#curve").click(position={"x": x + 2, "y": y - 2})
    expect(page.locator("#program-title")).to_have_text("The original")
    expect(page.locator("#say")).to_be_hidden()
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.locator("#theme").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.set_viewport_size({"width": 360, "height": 700})
    eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_a_live_run_is_watched_paused_guided_asked_about_and_stopped(user, model, page):
    def reply(number, request):
        if "Why" in str(request):
            return f"Because {MARKUP}"
        return answer(f"7 + {number}e-9" if "Try seven" in str(request) else 100 + number)

    model.script(reply)
    user.write(json.dumps({"iterations": 100_000, "lesson_interval": 0, "concurrency": 1}), "evolve.json")
    with served(user.folder) as service:
        page.goto(service.url)
        expect(page.locator("#blank")).to_contain_text("needs a token")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#blank")).to_contain_text("unknown or revoked")
        page.goto(service.link.replace("#token", "#code"))
        expect(page.locator("#blank")).to_contain_text("No runs yet")
        assert service.token not in page.url and service.get("/api/me").status_code == 401
        service.headers["Authorization"] = f"Bearer {page.evaluate('sessionStorage.token')}"

        run = service.start(SCRIPT, strategy="islands")
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#stage")).to_have_text("paused")
        page.locator("#words").fill(f"Try seven {MARKUP}")
        page.keyboard.press("Enter")
        expect(page.locator("#messages")).to_contain_text(f"Try seven {MARKUP}")
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#program .added")).to_contain_text("return 7")
        expect(page.locator("#niches")).to_contain_text("Island")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#verdict")).to_contain_text("Improved")
        page.locator("#words").fill("Why is this one better?")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#messages")).to_contain_text(f"Because {MARKUP}")
        assert "which the asker is looking at" in model.prompts[-1]

        page.goto(f"{service.url}#token={service.token_for('guest', 'viewer')}&run={run}")
        expect(page.locator("#say")).to_be_hidden()
        expect(page.locator("#verdict")).to_be_visible()
    expect(page.locator("#problem")).to_contain_text("does not answer")
