"""The home page, the comparison and the addresses, in Chromium."""

from playwright.sync_api import expect
from simulated import Noisy


def test_back_and_reload_keep_the_program_that_is_open(user, serve, page):
    run = user.run(3, proposer="simulated:Numbered", executor=Noisy("none", {2: 1})).run
    page.goto(f"{serve().link}&run={run}&program=1")
    expect(page.locator("#program-title")).to_have_text("Program 1")
    page.locator("#line").get_by_role("link", name="#0").click()
    page.reload()
    expect(page.locator("#program-title")).to_have_text("The original")
    page.go_back()
    expect(page.locator("#program-title")).to_have_text("Program 1")
