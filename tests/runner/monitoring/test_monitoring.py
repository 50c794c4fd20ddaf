"""Alerts, traces, logs, and where the time went."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from people import eventually
from scripted import answer

from evolve.database import ProgramDatabase
from evolve.database.timing import suggest_speedup
from evolve.events import Alerted, Limits
from evolve.runner.monitoring.alerts import Alerts, AlertWebhook, Thresholds


@contextmanager
def receiver(refusals=0, authorization=None):
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.headers["Authorization"] != authorization:
                return self.send_error(401)
            posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) > refusals else 503)
            return self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


def test_each_alert_reaches_the_log_and_the_webhook_once(user, model, monkeypatch):
    model.script(lambda number, request: answer(f"{number} / 0"))
    with receiver() as (url, posts):
        monkeypatch.setenv("EVOLVE_ALERT_WEBHOOK", f"{url}/hook-secret")
        flags = [
            "--max-total-tokens",
            660,
            "--lesson-interval",
            0,
            "--alert-memory-mb",
            10**9,
            "--alert-disk-mb",
            10**9,
        ]
        lines = user.types("evolve", "run", "main.py", "--log-format", "json", *flags).stderr.splitlines()
        eventually(lambda: len(posts) == 4)
    records, kinds = [json.loads(line) for line in lines], ["budget", "disk", "failures", "memory"]
    assert sorted(record["alert"] for record in records if record["level"] == "WARNING") == kinds
    assert sorted(json.loads(body)["kind"] for _, body in posts) == kinds
    assert {"RunStarted", "Answered", "Evaluated", "RunEnded"} <= {record["event"] for record in records}
    assert not any(b"hook-secret" in file.read_bytes() for file in user.folder.glob(".evolve/*.*"))


@pytest.mark.parametrize("refusals, tries", [(1, 2), (9, 3)])
def test_a_refused_alert_is_posted_up_to_three_times_with_one_warning(monkeypatch, refusals, tries):
    warnings = []
    monkeypatch.setattr("evolve.runner.monitoring.alerts._FIRST_WAIT", 0)
    monkeypatch.setattr("evolve.runner.monitoring.alerts._CLOSING_SECONDS", 60)
    monkeypatch.setattr(
        "evolve.runner.monitoring.alerts.LOGGER.warning", lambda text, *parts: warnings.append(text % parts)
    )
    with receiver(refusals) as (url, posts):
        webhook = AlertWebhook(f"{url}/hook-secret", "one")
        webhook.on_event(Alerted(kind="disk", text="Full."))
        webhook.close()
    assert len(posts) == tries
    assert warnings == ["Run one: `alert_webhook` did not take an alert (503)."]


def test_a_run_that_finishes_nothing_is_stalled(monkeypatch):
    database, heard = ProgramDatabase(), []
    database.subscribe(heard.append)
    alerts = Alerts(database, Limits(), Thresholds(stall=60, failure_rate=0, budget=0, memory_mb=0, disk_mb=0), [])
    for now in (0, 59, 61, 62):
        monkeypatch.setattr(database.tally, "seconds", lambda now=now: now)
        alerts.check()
    assert [(type(event), event.kind) for event in heard] == [(Alerted, "stalled")] and "61 s" in heard[0].text


def test_a_step_is_one_trace_and_the_same_timeline_at_the_terminal(user, model):
    user.write("OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20abc\nOTEL_SERVICE_NAME=nightly", ".env")
    with receiver(authorization="Bearer abc") as (url, posts):
        result = user.run(otlp_endpoint=url)
        eventually(lambda: b"request" in b"".join(body for _, body in posts))
    batches = (ExportTraceServiceRequest.FromString(body).resource_spans for _, body in posts)
    spans = [span for batch in batches for each in batch for scope in each.scope_spans for span in scope.spans]
    trace = next(span.trace_id for span in spans if span.name == "request")
    assert {span.name for span in spans if span.trace_id == trace} >= {"step", "propose", "request", "evaluate"}
    assert {path for path, _ in posts} == {"/v1/traces"} and b"nightly" in posts[0][1]
    shown = user.types("evolve", "trace", "1").stdout
    assert result.best.id in shown and shown.index("propose") < shown.index("request") < shown.index("evaluate")
    assert result.time_spent["model"] > 0 and result.advice in user.types("evolve", "show").stdout


def test_a_collector_and_a_webhook_that_never_answer_do_not_hold_up_a_run(user, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("EVOLVE_ALERT_WEBHOOK", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "100000")
        flags = ["--iterations", 5, "--otlp-endpoint", url, "--alert-disk-mb", 10**9]
        done = user.types("evolve", "run", "main.py", *flags)
    assert "5 candidates" in done.stdout and "Alert: Only" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "seconds, said",
    [
        ({"model": 9, "waiting": 71, "evaluating": 20}, "waited 71% of the time and ran 20%: raise `workers`"),
        ({"model": 80, "proposing": 15, "evaluating": 5}, "80% of the time: raise `concurrency`"),
        ({"queued": 70, "model": 25, "evaluating": 5}, "for their turn: raise `concurrency`"),
        ({"proposing": 1, "evaluating": 9}, "cheap first score"),
        ({"proposing": 9, "waiting": 23, "evaluating": 68}, "took 68% of the time, and waited 23%: "),
        ({"proposing": 9, "evaluating": 1}, "no setting"),
    ],
)
def test_the_advice_names_the_setting_for_what_took_longest(seconds, said):
    assert said in suggest_speedup(seconds)
    assert "yield" not in suggest_speedup(seconds, has_script=False)
