"""A real `evolve serve` on loopback, and a real browser."""

import re
import shutil
import signal
import subprocess
import threading
from contextlib import closing, contextmanager

import httpx
from people import COMMAND


class Service(httpx.Client):
    """The owner's client."""

    def __init__(self, link, process=None, **options):
        self.link, self.process = link, process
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
            with Service(re.search(r"http\S+", process.stdout.readline())[0], process, **options) as service:
                yield service
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(120)


@contextmanager
def served_here(folder, max_tasks=4):
    """The same server in a thread of this process, which starts far sooner. `tasks` is its task service."""
    from evolve.config_sources import Layer
    from evolve.integrations.server.app import build_server, open_listener
    from evolve.integrations.server.auth import AccessStore
    from evolve.integrations.server.middleware import RequestRules
    from evolve.runner.tasks.service import TaskService

    with (
        open_listener("127.0.0.1", 0) as listener,
        closing(TaskService(folder, Layer("flags", folder, {}), max_tasks)) as tasks,
        closing(AccessStore(tasks.state.service_file)) as access,
    ):
        server = build_server(tasks, access, RequestRules(hosts=("127.0.0.1",), rate=100_000), None, None)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            link = f"http://127.0.0.1:{listener.getsockname()[1]}/#token={access.create_owner_token()}"
            with Service(link) as service:
                service.tasks = tasks
                yield service
        finally:
            server.should_exit = True
            thread.join()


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
