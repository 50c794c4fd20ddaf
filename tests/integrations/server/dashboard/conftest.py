"""One Chromium for all the tests of the page, and a served project."""

import asyncio
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from service import chromium, served_here

expect.set_options(timeout=120_000)


@pytest.fixture(scope="session")
def _chromium():
    """Playwright leaves its event loop marked as running, which would break `asyncio.run` in every later test."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with chromium() as browser:
        loop = asyncio.get_running_loop()
        yield browser, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def page(_chromium):
    """It fails the test for any error in the page's script, and for any element that planted markup makes."""
    browser, loop = _chromium
    asyncio._set_running_loop(loop)
    page, errors = browser.new_context(viewport={"width": 1400, "height": 900}).new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: errors.append(error.stack or str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    yield page
    try:
        assert (errors, page.locator(".planted").count()) == ([], 0)
    finally:
        page.context.close()
        asyncio._set_running_loop(None)


@pytest.fixture
def serve(user):
    """`serve(max_tasks=1)` serves the user's project, with its `evolve.json` as it then is, until the test ends.

    It returns the owner's client. `page.goto(f"{service.link}&run={id}")` opens a run.
    """
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(served_here(user.folder, **options))
