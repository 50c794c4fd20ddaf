"""A project in a folder, and a real executor over it whose event loop runs in another thread."""

import asyncio
import textwrap
import threading
import time
from pathlib import Path

import pytest

from evolve.executor import Job, LocalExecutor, SandboxSettings, UnsandboxedExecutor
from evolve.executor.local import SandboxDescription, describe_sandbox
from evolve.executor.worker.confinement import kernel
from evolve.source.project import Command, Project
from evolve.source.snapshot import take_snapshot

HEADER = "import os, socket, subprocess, sys, time\nfrom evolve import main_entrypoint\n"


class Sandbox:
    def __init__(self, folder, level):
        self.level = level
        self.outside = folder
        self.root = folder / "my projéct"
        self.notices = []
        self.executor = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.write("main.py", self.entry("return 0"))

    @staticmethod
    def entry(body):
        """A script whose entry point has this body."""
        return f"{HEADER}@main_entrypoint\ndef main():\n{textwrap.indent(textwrap.dedent(body), '    ')}\nmain()\n"

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(content), encoding="utf-8")
        return file

    def start(self, *, command=None, libraries=(), exclude=(), limits=None, **settings):
        snapshot = take_snapshot(self.root, self.outside / "snapshot", exclude=exclude)
        command = Command(**{"script": "main.py", **(command or {})})
        project = Project(snapshot=snapshot, command=command, entry_point="main", libraries=libraries)
        kind = UnsandboxedExecutor if self.level == "none" else LocalExecutor
        executor = kind().over(project, SandboxSettings(notify=self.notices.append, **settings))
        executor.limits = limits or executor.limits
        self.executor = self.submit(executor.__aenter__()).result()

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def begin(self, files=None, **job):
        if self.executor is None:
            self.start()
        files = {path: textwrap.dedent(text).encode() for path, text in (files or {}).items()}
        return self.submit(self.executor.run(Job(files=files, **job)))

    def run(self, files=None, **job):
        return self.begin(files, **job).result()

    def script(self, text, **job):
        return self.run({"main.py": HEADER + textwrap.dedent(text)}, **job)

    def score(self, body, **job):
        return self.run({"main.py": self.entry(body)}, **job)

    def value(self, body, **job):
        """The number that this body returns. It must not fail."""
        evaluation = self.score(body, **job)
        assert evaluation.error is None, evaluation.output
        return evaluation.metrics[""]

    def stop(self):
        if self.executor is not None:
            self.submit(self.executor.__aexit__(None, None, None)).result()
            self.executor = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def has_floor():
    try:
        return kernel.get_landlock_version() > 0
    except (OSError, AttributeError):
        return False


def sandbox_fixture(name, *levels):
    @pytest.fixture(name=name, params=levels)
    def fixture(request, tmp_path, monkeypatch):
        level = describe_sandbox().level if request.param == "best" else request.param
        if level not in ("none", describe_sandbox().level) and not (level == "floor" and has_floor()):
            pytest.skip(f"this machine has no {level}")
        monkeypatch.setattr(
            "evolve.executor.local.describe_sandbox", lambda: SandboxDescription(level=level, details=())
        )
        sandbox = Sandbox(tmp_path.resolve(), level)
        yield sandbox
        sandbox.close()

    return fixture


best_level = sandbox_fixture("sandbox", "best")
confining_levels = sandbox_fixture("confined", "namespaces", "floor")
every_level = sandbox_fixture("anywhere", "namespaces", "floor", "none")
floor_level = sandbox_fixture("floor", "floor")


@pytest.fixture
def running():
    """Lists the processes whose command line holds a marker."""

    def find(marker):
        found = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if marker.encode() in file.read_bytes():
                    found.append(int(file.parent.name))
            except OSError:
                continue
        return found

    return find


@pytest.fixture
def eventually():
    """Waits for a condition. The bound only keeps a broken test from hanging."""

    def wait(condition):
        deadline = time.monotonic() + 60
        while not (value := condition()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return value

    return wait
