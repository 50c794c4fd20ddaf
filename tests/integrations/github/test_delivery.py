"""Git, and the way from a result to a pull request. The results are written here, so there is no search."""

import base64
import difflib
import subprocess
from dataclasses import replace

import pytest
from github_server import ISSUE, REPO, TOKEN, Fault, Link, Submodule
from markdown_it import MarkdownIt

from evolve.integrations.github.commands import OptimizeCommand, parse_event
from evolve.integrations.github.pull_request import deliver, fetch_checkout
from evolve.integrations.github.queue import TaskStart
from evolve.integrations.github.thread import Thread
from evolve.result import Version
from evolve.runner.tasks.service import Improvement, TaskResult
from evolve.runner.tasks.store import TaskStore

OLD, NEW = "def f():\r\n    return 1  # $Id$\r\n", "def f():\r\n    return 2  # ``` @all\r\n"
ASKED, BRANCH = OptimizeCommand(targets=("pkg/a.py::f",)), "evolve/1-run1"


class Finished:
    """A task that began at the tip of the thread's branch, and won."""

    def __init__(self, hub, responder, folder, number=ISSUE, new=NEW, path="pkg/a.py"):
        self.thread = Thread(responder.client, REPO, number)
        self.comment = parse_event("issue_comment", hub.write("/evolve optimize pkg/a.py::f", number=number))
        with fetch_checkout(self.thread, base := self.thread.find_base()) as checkout:
            facts = {"commit": checkout.commit, "blobs": checkout.find_blobs(ASKED.paths)}
        self.start = TaskStart(task="run1", url=base.url, branch=base.branch, **facts)
        lines = difflib.unified_diff(OLD.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}")
        (folder / "best.patch").write_bytes("".join(lines).encode())
        self.result = TaskResult(
            run="run1",
            status="completed",
            proposer="model",
            executor="local",
            seed=1,
            code=new,
            primary_metric="speedup",
            direction="maximize",
            improved=True,
            baseline=Version(id="0", metrics={"speedup": 1.0}),
            best=Version(id="1", metrics={"speedup": 3.5}),
            metrics=Improvement(improvement=250, before=1.0, after=3.5),
            checked=["It passes 12 tests."],
            warnings=[f"Ask @all, fixes #1 <img src=x> {TOKEN}"],
            patch=str(folder / "best.patch"),
        )

    def deliver(self, **changes):
        return deliver(self.thread, self.comment, ASKED, self.start, replace(self.result, **changes))


@pytest.fixture
def finished(hub, machine, tmp_path):
    hub.commit({"pkg/a.py": OLD, "b.py": OLD, ".gitattributes": "*.py text eol=lf ident\n"})
    return lambda **keywords: Finished(hub, machine(), tmp_path, **keywords)


def test_a_gain_becomes_one_pull_request_however_often_it_is_delivered(hub, finished):
    task = finished()
    hub.faults += [Fault("git-receive-pack", 503), Fault("POST .*/pulls", 502, after=True)]
    url = task.deliver().pull_request_url
    hub.pulls[int(url.rpartition("/")[2])]["state"] = "closed"
    assert task.deliver().pull_request_url == url
    [pull] = hub.opened
    assert (pull["head"], pull["base"], pull["title"]) == (BRANCH, "trunk", "Optimize pkg/a.py::f for speed")
    assert hub.git("show", f"{BRANCH}:pkg/a.py").decode() == NEW
    assert hub.tip(f"{BRANCH}^") == hub.tip("trunk") == task.start.commit
    assert "`speedup` went from 1 to 3.5." in pull["body"] and "- It passes 12 tests." in pull["body"]
    tokens = MarkdownIt().parse(pull["body"])
    assert "+    return 2  # ``` @all" in tokens[-1].content and TOKEN not in pull["body"]
    words = "".join(part.content for token in tokens for part in token.children or () if part.type != "code_inline")
    assert "@" not in words and "<" not in words and words.count("#") == 1


def test_no_gain_pushes_nothing(hub, finished):
    outcome = finished().deliver(improved=False, patch=None, verdict="Nothing was faster.")
    assert outcome.state == "no_gain" and "Nothing was faster." in outcome.message
    assert hub.branches() == ["trunk"] and not hub.opened


def test_a_run_that_was_stopped_says_so_and_its_warnings_say_what_to_do(finished):
    said = finished().deliver(improved=False, stop_reason="stopped", warnings=["No module named 'yaml'"]).message
    assert said.startswith("### Evolve was stopped before it tried a candidate") and "`extra_packages`" in said


def test_a_diff_that_a_comment_would_spoil_is_also_given_to_the_byte(hub, finished, tmp_path):
    number = hub.pull("trunk", is_fork=True)
    hub.commit({"pkg/a.py": OLD}, f"refs/pull/{number}/head")
    exact = MarkdownIt().parse(finished(number=number).deliver().message)[-1].content
    assert base64.b64decode(exact) == (tmp_path / "best.patch").read_bytes()


def test_on_a_pull_request_the_change_is_offered_to_its_branch(hub, finished):
    topic = hub.commit({"c.py": ""}, "refs/heads/topic", on=hub.tip("trunk"))
    finished(number=hub.pull("topic")).deliver()
    assert hub.opened[0]["base"] == "topic" and hub.tip(hub.opened[0]["head"] + "^") == topic


def test_a_forks_code_is_never_pushed_and_a_huge_diff_still_fits(hub, finished):
    number = hub.pull("trunk", is_fork=True)
    theirs = hub.commit({"pkg/a.py": OLD}, f"refs/pull/{number}/head")
    task = finished(number=number, new=NEW + "# more\n" * 20_000)
    outcome = task.deliver(warnings=["@a " * 9999] * 99)
    assert task.start.commit == theirs and outcome.state == "improved" and hub.branches() == ["trunk"]
    assert "characters are left out" in task.thread.reply("key", "stamp", outcome.message).text


def test_a_branch_that_has_moved_is_built_on_unless_the_target_has_changed(hub, finished):
    task = finished()
    hub.commit({"pkg/a.py": OLD + "x = 1\n"}, on=task.start.commit)
    outcome = task.deliver()
    assert outcome.state == "improved" and "has changed on trunk" in outcome.message and "```diff" in outcome.message
    rewritten = hub.commit({"pkg/a.py": OLD})
    assert task.deliver().state == "opened" and hub.tip(f"{BRANCH}^") == rewritten
    assert f"moved to {rewritten}" in hub.opened[0]["body"]


def test_when_github_refuses_the_work_is_not_lost(hub, finished):
    task, hook = finished(), hub.bare / "hooks" / "pre-receive"
    hook.parent.mkdir()
    hook.write_text("#!/bin/sh\necho 'Repository rule violations found' >&2\nexit 1\n")
    hook.chmod(0o755)
    assert "rule violations" in (message := task.deliver().message) and "+    return 2" in message
    hook.unlink()
    hub.faults.append(Fault("POST .*/pulls", 403, "GitHub Actions is not permitted to create or approve pull requests"))
    assert f"on the branch {BRANCH}" in task.deliver().message
    pushed = hub.tip(BRANCH)
    assert task.deliver().state == "opened" and hub.tip(BRANCH) == pushed
    hub.git("update-ref", "-d", "refs/heads/trunk")
    task.start = replace(task.start, task="run2")
    assert task.deliver().state == "improved"


def test_only_the_targets_files_can_be_changed(hub, finished):
    assert "b.py, which is not a target" in finished(path="b.py").deliver().message and hub.branches() == ["trunk"]


def test_a_checkout_holds_no_way_out_and_no_token(hub, machine, tmp_path, monkeypatch):
    (tmp_path / "private").write_text("private")
    (tmp_path / ".gitconfig").write_text(f'[filter "x"]\nsmudge = touch {tmp_path}/ran\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    links = {"in.py": "a.py", "out.py": str(tmp_path / "private"), "up": "../git", "d/top": "..", "via": "d/top/.."}
    modules = f'[submodule "sub"]\npath = sub\nurl = {hub.url}/other.git\n'
    hub.commit(
        {"a.py": OLD, "sub": Submodule(), ".gitmodules": modules, ".gitattributes": "* filter=x ident\n"}
        | {name: Link(to) for name, to in links.items()}
    )
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **more: commands.append(words) or run(words, **more))
    thread = Thread(machine().client, REPO, ISSUE)
    with fetch_checkout(thread, thread.find_base()) as checkout:
        (tasks := TaskStore(tmp_path / "tasks")).copy_project("a", files := checkout.write_files())
        tree = tasks.project("a")
        assert sorted(each.name for each in tree.glob("[a-z]*")) == ["a.py", "d", "in.py", "sub"]
        assert (tree / "in.py").read_bytes().decode() == OLD and not (tree / ".git").exists()
        assert list(checkout.find_blobs(["a.py", "in.py", "sub/a.py", "d/top/a.py"])) == ["a.py"]
        stored = b"".join(file.read_bytes() for file in (files.parent / "git").glob("*") if file.is_file())
    assert not any(sign in f"{stored}{commands}{hub.requests}" for sign in (TOKEN, "Authorization", "other.git"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pull", "settings", "said"),
    [
        (None, {}, "There is no file pkg/b.py in trunk"),
        ({"state": "closed"}, {}, "is closed"),
        ({"is_fork": True}, {"pass_env": ["HOME"]}, "a fork's"),
        ({"is_fork": True}, {"executor": "unsandboxed"}, "a fork's"),
    ],
)
def test_what_cannot_be_run_is_said_in_the_one_comment(hub, machine, pull, settings, said):
    hub.commit({"pkg/a.py": OLD})
    payload = hub.write("/evolve optimize pkg/b.py", number=hub.pull("trunk", **pull) if pull else ISSUE)
    assert machine(**settings).handle(parse_event("issue_comment", payload)).state == "failed"
    assert [said in reply for reply in hub.replies()] == [True]
