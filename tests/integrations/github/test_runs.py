"""The three fronts, with real tasks. Their aim is readability, whose score does not depend on the clock."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import httpx
import yaml
from github_server import ISSUE, REPO, SECRET, TOKEN, signed
from people import KEY, eventually
from scripted import fenced
from service import served

from evolve.config_sources import Layer
from evolve.integrations.github import IssueHandler
from evolve.integrations.github.commands import parse_event
from evolve.integrations.github.webhook import GitHubWebhook
from evolve.runner.tasks.service import TaskService

ROOT = Path(__file__).parents[3]
SIMPLE = fenced("def total(n):\n    return sum(range(min(n, 30)))")
PROJECT = {
    "sums.py": "def total(n):\n    return sum([i for i in range(n if n < 30 else 30) if i > 0])\n",
    "test_sums.py": """\
import os

from sums import total


def test_total():
    assert [total(n) for n in (0, 5, 99)] == [0, 10, 435]
    assert not [name for name in os.environ if name.startswith("GITHUB")]
""",
    "pytest.ini": "[pytest]\naddopts = --disable-plugin-autoload\n",
    "evolve.json": json.dumps({"executor": "unsandboxed", "pass_env": ["GITHUB_TOKEN"], "iterations": 0}),
}


def held_until(event, reply):
    return lambda number, request: event.wait(300) and reply


def test_the_service_opens_one_pull_request_though_it_is_killed_and_the_event_comes_again(
    hub, user, model, monkeypatch
):
    monkeypatch.setenv("GITHUB_WEBHOOK_SECRET", SECRET)
    user.write(json.dumps({"iterations": 2, "concurrency": 1, "workers": 1, "goal": "Add no import."}), "evolve.json")
    hub.commit(PROJECT)
    model.script(SIMPLE, "No input tells them apart.", held_until(killed := threading.Event(), SIMPLE))
    payload = hub.write(f"/evolve optimize sums.py::total for readability\nKeep it short. {TOKEN}")

    def deliver(service, request):
        answer = httpx.post(f"{service.url}github/webhook", **request, trust_env=False, timeout=300)
        return answer.json().get("state", answer.status_code)

    with served(user.folder, "--github", "ACME/*") as service:
        elsewhere = {**payload, "repository": {"full_name": "other/shop"}}
        assert deliver(service, signed("issue_comment", payload, "a guess")) == 401
        assert deliver(service, {"json": payload}) == 401
        assert deliver(service, signed("issue_comment", {"action": "created"})) == 422
        assert deliver(service, signed("ping", {})) == deliver(service, signed("issue_comment", elsewhere)) == "ignored"
        assert deliver(service, signed("issue_comment", payload)) == "accepted"
        assert deliver(service, signed("issue_comment", hub.write("/evolve guide Think of Gauss"))) == "accepted"
        eventually(lambda: len(hub.replies()) == 2 and (len(model.requests) == 3 or "could not" in str(hub.replies())))
        assert any(reply.startswith("The run has your guidance.") for reply in hub.replies())
        service.process.kill()
    killed.set()
    with (
        closing(TaskService(user.folder, Layer("flags", user.folder, {}))) as task_service,
        closing(GitHubWebhook(task_service, [REPO])) as webhook,
    ):
        assert webhook.receive("issue_comment", json.dumps(payload).encode()) == "repeated"
        eventually(lambda: not list(user.folder.glob(".evolve/github/open/*.json")))
        assert len(task_service.tasks.all()) == 1

    assert len(hub.replies()) == 2 and "Evolve opened [a pull request]" in str(hub.replies())
    [pull] = hub.opened
    assert "`simplicity` went from" in pull["body"] and "What was checked" in pull["body"]
    assert "sum(range(" in hub.git("show", f"{pull['head']}:sums.py").decode()
    assert len(model.requests) == 4  # The first two replies are not asked for again.
    assert "Make it simpler" in model.prompts[0] and "Add no import.\nKeep it short." in model.prompts[0]
    assert "```text\nAdd no import.\nKeep it short." in hub.written[0] and "Think of Gauss" in model.prompts[3]
    kept = [*user.folder.rglob("*"), user.folder.parent / "serve.log"]
    everything = f"{hub.written}{model.prompts}".encode() + b"".join(f.read_bytes() for f in kept if f.is_file())
    assert not [secret for secret in (TOKEN, SECRET, KEY) if secret.encode() in everything]


def test_a_cancelled_call_goes_on_and_hears_comments_that_other_jobs_leave_to_it(hub, model, machine):
    hub.commit(PROJECT)
    number, handler = hub.pull("trunk"), IssueHandler(iterations=50, concurrency=1, workers=1)
    model.script("No idea.")
    asked = (REPO, number, "/evolve optimize sums.py::total for readability")

    async def until(condition, call):
        await asyncio.to_thread(eventually, lambda: condition() or call.done())

    async def scenario():
        call = asyncio.create_task(handler.process_comment(*asked, author="alice"))
        await until(lambda: "Progress" in str(hub.replies()), call)
        call.cancel()
        await asyncio.wait([call])
        hub.write("/evolve stop", by="stranger", number=number)
        stop = hub.write("/evolve stop", number=number, kind="pull_request_review")
        assert machine().handle(parse_event("pull_request_review", stop)).comment_url is None
        return await handler.process_comment(*asked, author="alice")

    assert asyncio.run(scenario()).state == "no_gain"
    progress, stopping = hub.replies()
    assert "was stopped" in progress and "is stopping" in stopping and hub.branches() == ["trunk"]


def test_the_actions_own_step_answers_its_event(hub, user, tmp_path):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    (tmp_path / "evolve-venv").symlink_to(sys.prefix)
    (tmp_path / "evolve.json").write_text("A checkout's, which is never read")
    (tmp_path / "event").write_text(json.dumps({"inputs": {}}))
    inputs = {name: each.get("default", "") for name, each in action["inputs"].items()}
    inputs |= {"github_token": TOKEN, "command": "status $(touch ran)", "issue": str(ISSUE), "settings": "{seed: 1}"}
    step = action["runs"]["steps"][-1]
    env = {name: inputs[value.split()[1].removeprefix("inputs.")] for name, value in step["env"].items()}
    env |= {"GITHUB_EVENT_NAME": "workflow_dispatch", "GITHUB_EVENT_PATH": "event", "GITHUB_OUTPUT": "output"}
    env |= {"GITHUB_REPOSITORY": REPO, "GITHUB_ACTOR": "alice", "GITHUB_RUN_ID": "9", "RUNNER_TEMP": str(tmp_path)}
    subprocess.run(["bash", "-e", "-c", step["run"]], env=os.environ | env, cwd=tmp_path, check=True)
    outputs = dict(line.split("=") for line in (tmp_path / "output").read_text().splitlines())
    assert outputs.keys() == action["outputs"].keys() and outputs["state"] == "answered"
    assert "No run is under way" in hub.replies()[0] and not (tmp_path / "ran").exists()


def test_only_the_functions_that_differ_from_a_branch_are_optimized(hub, model, machine):
    other = "def other(n):\n    return n\n"
    hub.commit({**PROJECT, "other.py": other, "sums.py": "def total(n):\n    return 0\n"}, ref="refs/heads/old")
    hub.commit({**PROJECT, "other.py": other})
    model.script(SIMPLE)
    responder = machine(iterations=1, workers=1)
    assert (
        responder.handle(parse_event("issue_comment", hub.write("/evolve optimize --changed trunk"))).state == "no_gain"
    )
    asked = hub.write("/evolve optimize --changed old for readability")
    assert responder.handle(parse_event("issue_comment", asked)).state == "opened"
    assert "No function differs" in hub.replies()[0] and "def other" not in model.prompts[0]


def test_a_comment_without_targets_works_down_the_hot_spots_of_the_tests(hub, model, machine):
    slow = "def unique(items):\n    return [item for n, item in enumerate(items) if item not in items[:n]]\n"
    test = "from lists import unique\n\ndef test_unique():\n    assert len(unique(list(range(2000)))) == 2000\n"
    hub.commit({"lists.py": slow, "test_lists.py": test, "pytest.ini": PROJECT["pytest.ini"]})
    model.script(fenced("def unique(items):\n    return list(dict.fromkeys(items))"))
    outcome = machine(iterations=1, workers=1).handle(parse_event("issue_comment", hub.write("/evolve optimize")))
    assert outcome.state == "opened", outcome.message
    assert "Hot spots" in str(hub.written) and "lists.py::unique" in str(hub.written)
