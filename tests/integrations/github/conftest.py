import os
from contextlib import ExitStack, closing

import pytest
from github_server import TOKEN, serving

from evolve.config_sources import Layer
from evolve.integrations.github.client import RetryPolicy
from evolve.integrations.github.responder import Responder
from evolve.runner.tasks.service import TaskService


@pytest.fixture
def hub(tmp_path, monkeypatch, user):
    """GitHub, which the environment points at. Nothing waits long."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GH_", "RUNNER_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("evolve.integrations.github.client.FIRST_WAIT", 0)
    for name in ("request.POLL_SECONDS", "responder.POLL_SECONDS", "request.LISTEN_SECONDS"):
        monkeypatch.setattr(f"evolve.integrations.github.{name}", 0.1)
    with serving(tmp_path / "github") as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        yield server


@pytest.fixture
def machine(hub, tmp_path_factory):
    """Makes a responder that shares nothing but GitHub with any other, as each job of a workflow has."""
    with ExitStack() as stack:

        def make(**settings):
            folder = tmp_path_factory.mktemp("machine")
            task_service = stack.enter_context(closing(TaskService(folder, Layer("the test", folder, settings))))
            stack.callback((retry := RetryPolicy()).shut_down)
            return Responder(task_service, retry, listens=True)

        yield make
