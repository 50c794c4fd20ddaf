"""What Evolve asks of GitHub, and what it does with the answers. No task is started."""

import asyncio
import sys
import time
from pathlib import Path
from typing import get_args

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from github_server import APP_ID, BOT, ISSUE, KINDS, REPO, TOKEN, Fault, stamp
from githubkit_schemas.latest import models
from pydantic import BaseModel

from evolve.errors import IntegrationError, InvalidConfigError
from evolve.integrations.github import IssueHandler
from evolve.integrations.github.commands import parse_event
from evolve.integrations.github.messages import ABOUT_TO_BEGIN, NO_RUN
from evolve.integrations.github.thread import Thread
from evolve.runner.tasks.service import TaskService
from evolve.runner.tasks.store import Task

LIVE = "<!-- evolve issue_comment-1 abc live -->\nAt 40%"


def event(hub, body, kind="issue_comment", **more):
    return parse_event(kind, hub.write(body, kind=kind, **more))


def process(body, **keywords):
    return asyncio.run(IssueHandler().process_comment(REPO, ISSUE, body, **keywords))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_comment_is_answered_once_on_any_machine(hub, machine, kind):
    comment, first = event(hub, "/evolve status", kind, number=hub.pull("topic")), machine()
    assert [each.handle(comment).state for each in (first, first, machine())] == ["answered", "repeated", "repeated"]
    assert hub.replies() == [NO_RUN]


def test_only_writers_are_obeyed_and_others_get_no_reply(hub, machine):
    responder = machine()
    for login in ("reader", "stranger", "unknown"):
        assert responder.handle(event(hub, "/evolve optimize a.py", by=login)).state == "denied"
    assert hub.replies() == [] and responder.handle(event(hub, "/evolve dance", by="root")).state == "answered"
    assert "no command `dance`" in hub.replies()[0]


def test_bots_edits_and_evolves_own_replies_cost_no_request(hub, machine):
    edited = parse_event("issue_comment", {**hub.write("/evolve stop"), "action": "edited"})
    wordless = event(hub, None, "pull_request_review")
    comments = [event(hub, "/evolve stop", by="other[bot]"), event(hub, f"{LIVE}\n\n/evolve stop"), edited, wordless]
    assert {outcome.state for outcome in map(machine().handle, comments)} == {"ignored"} and not hub.requests


def test_a_run_in_another_job_is_found_past_the_first_page_unless_it_is_forged_or_dead(hub, machine):
    responder = machine()
    hub.write(LIVE, by="stranger")
    hub.write(LIVE, by=BOT, updated_at=stamp(time.time() - 3600))
    assert responder.handle(event(hub, "/evolve stop")).message == NO_RUN
    hub.write(LIVE, by=BOT)
    assert "At 40%" in responder.handle(event(hub, "/evolve status")).message
    assert "under way here already" in responder.handle(event(hub, "/evolve optimize a.py")).message
    assert responder.handle(event(hub, "/evolve stop")).comment_url is None


def test_a_run_whose_job_has_not_replied_yet_is_waited_for(hub, machine):
    responder = machine()
    hub.write("/evolve optimize a.py", by="stranger")
    assert responder.handle(event(hub, "/evolve status")).message == NO_RUN
    hub.write("/evolve optimize a.py")
    assert responder.handle(event(hub, "/evolve status")).message == ABOUT_TO_BEGIN
    assert responder.handle(event(hub, "/evolve stop")).comment_url is None


def test_a_run_hears_no_comment_that_was_edited_into_a_command(hub, machine, monkeypatch):
    responder, number, heard, seen = machine(), hub.pull("topic"), [], {}
    monkeypatch.setattr(responder, "handle", lambda comment: heard.append(comment.body))
    thread, cause = Thread(responder.client, REPO, number), event(hub, "/evolve optimize a.py", number=number)
    review = hub.write("Nice", number=number, kind=KINDS[1])["review"]
    responder._listen(thread, cause, seen)
    review["body"] = "/evolve guide An edit"
    hub.write("/evolve guide An edit", number=number, updated_at=stamp(time.time() + 9))
    drafted = {"created_at": stamp(time.time() - 600), "pull_request_review_id": review["id"]}
    hub.write("/evolve stop", number=number, kind=KINDS[2], **drafted, updated_at=review["submitted_at"])
    responder._listen(thread, cause, seen)
    assert heard == ["/evolve stop"]


def test_the_token_follows_no_link_to_another_host(hub, machine):
    hub.next_page_at = hub.url.replace("127.0.0.1", "localhost")
    with pytest.raises(IntegrationError, match="token may not go"):
        machine().handle([event(hub, "/evolve status") for _ in range(4)][-1])


@pytest.mark.parametrize(
    ("status", "message", "headers", "waits"),
    [
        (403, "API rate limit exceeded", {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 900}, [900, 900]),
        (429, "You have exceeded a secondary rate limit", {"retry-after": 300}, [300, 300]),
        (403, "You have exceeded a secondary rate limit", {"x-ratelimit-remaining": 12}, [60, 120]),
    ],
)
def test_a_rate_limit_is_waited_out(hub, machine, monkeypatch, status, message, headers, waits):
    responder, waited = machine(), []
    monkeypatch.setattr(responder.client.retry, "wait", lambda seconds: waited.append((len(hub.requests), seconds)))
    if "x-ratelimit-reset" in headers:
        headers = {**headers, "x-ratelimit-reset": int(time.time()) + headers["x-ratelimit-reset"]}
    hub.faults += [Fault("permission", status, message, headers)] * 2
    assert responder.handle(event(hub, "/evolve status")).state == "answered"
    assert all(wait / 2 < dict(waited)[sent] <= wait for sent, wait in enumerate(waits, 1))


def test_a_comment_whose_answer_was_lost_is_not_posted_twice(hub, machine):
    hub.faults += [Fault("GET", 503), Fault("POST", 502, after=True)]
    assert machine().handle(event(hub, "/evolve status")).state == "answered" and hub.replies() == [NO_RUN]


def test_a_command_outlasts_an_outage(hub):
    hub.faults += [Fault("permission", 503)] * 6
    with pytest.raises(IntegrationError, match="503"):
        process("/evolve status", author="alice")
    assert [outcome.state for outcome in asyncio.run(IssueHandler().resume())] == ["answered"]


def test_a_job_that_is_interrupted_says_so_and_frees_its_thread(hub, machine, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("evolve.integrations.github.request.fetch_checkout", interrupt)
    responder = machine()
    with pytest.raises(KeyboardInterrupt):
        responder.handle(event(hub, "/evolve optimize a.py"))
    responder.abandon()
    assert "was interrupted" in hub.replies()[0] and machine().handle(event(hub, "/evolve status")).message == NO_RUN


def test_the_example_of_the_manual_works(hub, capsys):
    page = (Path(__file__).parents[3] / "docs" / "how-to" / "github.md").read_text(encoding="utf-8")
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.startswith(f"answered {hub.url}")


def test_without_an_author_the_text_is_whoever_wrote_it_or_else_the_tokens_user(hub, monkeypatch):
    with pytest.raises(InvalidConfigError, match="`author`"):
        process("/evolve status")
    monkeypatch.setenv("GITHUB_ACTOR", "reader")
    assert process("/evolve status").state == "denied"
    hub.tokens[TOKEN] = "root"
    assert process("/evolve status").state == "answered"
    hub.write("/evolve status\r\n", by="stranger")
    assert process("/evolve status").state == "denied"
    assert process("/evolve status", author="alice").state == "answered"


@pytest.mark.parametrize(
    ("body", "by", "kind", "ages", "state"),
    [
        ("Never mind", "stranger", KINDS[0], (60, 59), "denied"),
        ("Never mind", "stranger", KINDS[1], (60, 60), "denied"),
        ("Hi\n/evolve status", "stranger", KINDS[0], (60, 60), "denied"),
        ("Never mind", "stranger", KINDS[0], (60, 60), "answered"),
        ("Never mind", "stranger", KINDS[0], (99_999, 99_000), "answered"),
        ("Never mind", "alice", KINDS[0], (60, 59), "answered"),
        ("Never mind", BOT, KINDS[0], (60, 59), "answered"),
    ],
)
def test_a_text_that_may_have_been_a_strangers_needs_its_author(hub, body, by, kind, ages, state):
    hub.tokens[TOKEN], number, now = "root", hub.pull("topic"), time.time()
    hub.write(body, by, number, kind, created_at=stamp(now - ages[0]), updated_at=stamp(now - ages[1]))
    outcome = asyncio.run(IssueHandler().process_comment(REPO, number, "/evolve status"))
    assert outcome.state == state and ("`author`" in outcome.message) == (state == "denied")


def test_a_comment_that_is_no_command_needs_no_token_and_leaves_nothing(hub, user, monkeypatch):
    monkeypatch.delenv("GITHUB_TOKEN")
    assert process("Looks good, so no `/evolve stop`").state == "ignored"
    assert not hub.requests and not (user.folder / ".evolve").exists()


def test_a_server_may_leave_out_dates_and_links_and_any_other_gap_is_named(hub):
    hub.left_out = {"created_at", "updated_at", "html_url", "type", "clone_url"}
    hub.tokens[TOKEN] = "root"
    hub.write("/evolve stop", by="stranger")
    assert process("/evolve stop").state == "denied"
    assert f"GET /repos/{REPO} has no `clone_url`" in process("/evolve optimize a.py").message


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_kill_while_a_task_is_being_started_leads_to_one_task(hub, machine, monkeypatch, is_whole):
    started = []

    def start(task_service, *, id, **keywords):
        started.append(id)
        task_service.tasks.write_project(id, {})
        if is_whole or len(started) > 1:
            task_service.tasks.save(Task(id=id, ended=True, error="It was paid for."))
        if len(started) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(TaskService, "start", start)
    hub.commit({"a.py": ""})
    responder, comment = machine(), event(hub, "/evolve optimize a.py")
    with pytest.raises(KeyboardInterrupt):
        responder.handle(comment)
    outcome = responder.handle(comment)
    assert [each.name for each in (responder.queue.folder.parent / "tasks").iterdir()] == [outcome.task_id]
    assert (outcome.task_id == started[0]) == is_whole and ["was paid for" in each for each in hub.replies()] == [True]


def test_an_app_gets_a_token_for_one_repository_and_renews_it(hub, machine, monkeypatch, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    (file := tmp_path / "app.pem").write_bytes(key.private_bytes(*form))
    hub.app_key, hub.tokens = key.public_key(), {}
    monkeypatch.setenv("GITHUB_APP_ID", APP_ID)
    monkeypatch.setenv("GITHUB_APP_PRIVATE_KEY_FILE", str(file))
    responder, write = machine(), dict.fromkeys(("contents", "issues", "pull_requests"), "write")
    responder.handle(event(hub, "/evolve status"))
    assert hub.minted == [{"repositories": ["shop"], "permissions": write}]
    hub.tokens, hub.token_life = {}, 60
    assert responder.handle(event(hub, "/evolve status")).state == "answered" and len(hub.minted) > 2
    with pytest.raises(InvalidConfigError, match="App's key"):
        machine(read_paths=[str(tmp_path)])


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"GITHUB_TOKEN": ""}, "Set GITHUB_TOKEN"),
        ({"GITHUB_APP_ID": "1", "GITHUB_APP_PRIVATE_KEY": "no key"}, "private key"),
        ({"GITHUB_API_URL": "ftp://127.0.0.1"}, "https://"),
        ({"EVOLVE_PASS_ENV": "INDEX", "INDEX": f"user:{TOKEN}"}, "Take out INDEX"),
        ({"GITHUB_TOKEN": "ghs_revoked_some_time_ago"}, "Bad credentials. Check GITHUB_TOKEN"),
    ],
)
def test_a_wrong_setup_is_explained(hub, monkeypatch, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((InvalidConfigError, IntegrationError), match=said):
        process("/evolve status")


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "evolve.integrations.github.responder", None)
    with pytest.raises(InvalidConfigError, match="`github` extra"):
        process("/evolve status")


def models_in(hint):
    is_model = isinstance(hint, type) and not get_args(hint) and issubclass(hint, BaseModel)
    return [hint] if is_model else [model for part in get_args(hint) for model in models_in(part)]


def is_described(value, hint):
    def has_all(fields):
        return all(name in fields and is_described(part, fields[name].annotation) for name, part in value.items())

    return not isinstance(value, dict) or any(has_all(model.model_fields) for model in models_in(hint))


def test_the_loopback_server_sends_only_what_githubs_schema_has(hub):
    number = hub.pull("topic")
    comment, review = hub.write("a"), hub.write("a", kind=KINDS[1])
    review_comment = hub.write("a", kind=KINDS[2], path="a.py", pull_request_review_id=1)

    def got(path):
        return hub.answer("GET", f"/repos/{REPO}{path}", {}, {}, TOKEN)[1]

    for value, model in [
        (comment, models.WebhookIssueCommentCreated),
        (review, models.WebhookPullRequestReviewSubmitted),
        (review_comment, models.WebhookPullRequestReviewCommentCreated),
        (comment["comment"], models.IssueComment),
        (review["review"], models.PullRequestReview),
        (review_comment["comment"], models.PullRequestReviewComment),
        (got(""), models.FullRepository),
        (got(f"/issues/{number}"), models.Issue),
        (got(f"/pulls/{number}"), models.PullRequest),
        (got("/collaborators/alice/permission"), models.RepositoryCollaboratorPermission),
    ]:
        assert is_described(value, model) and not is_described({**value, "made_up": 1}, model), model
