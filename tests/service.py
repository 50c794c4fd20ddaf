"""A real `evolve serve` on loopback, and a real browser."""

import re
import shutil
import signal
import subprocess
from contextlib import contextmanager

import httpx
from people import COMMAND


class Service(httpx.Client):
    """The owner's client."""

    def __init__(self, process, **options):
        self.process = process
        self.link = re.search(r"http\S+", process.stdout.readline())[0]
        self.url, _, self.token = self.link.partition("#token=")
        headers = {"Authorization": f"Bearer {self.token}"}
        super().__init__(base_url=self.url, headers=headers, timeout=300, trust_env=False, **options)

    def token_for(self, name, role):
        return self.post("/api/tokens", json={"name": name, "role": role}).json()["token"]

    def start(self, code, **settings):
        answer = self.post("/api/tasks", json={"code": code, "settings": settings})
        assert answer.status_code == 201, answer.text
        return answer.json()["task_id"]

    def stage(self, task):
        return self.get(f"/api/tasks/{task}").json()["stage"]


@contextmanager
def served(folder, *flags, **options):
    command = [COMMAND, "serve", "--port", "0", *map(str, flags)]
    with (
        (folder.parent / "serve.log").open("a") as log,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            with Service(process, **options) as service:
                yield service
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(120)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback, "--disable-gpu"]
        )
        yield browser
        browser.close()
