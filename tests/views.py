"""Reads one run through every view, and checks that they all give the same account of it."""

import asyncio
import base64
import gzip
import json
import re

import pytest
from typer.testing import CliRunner

from evolve.cli.app import app
from evolve.integrations.mcp import build_mcp_server
from evolve.integrations.server.dashboard.document import render_report

FIGURES = ("state", "stage", "why", "improved", "metric", "candidates", "failed", "tokens", "cost_usd", "best_source")
WORDS = {("review", True): "waiting for review", ("review", False): "waiting for review, not running"}


def typed(*words):
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 0, done.output
    return done.stdout


def unpack(report):
    """The view of each run in a report, by id."""
    packs = re.search(r'id="data">(.*?)<', report)[1].split()
    views = [json.loads(gzip.decompress(base64.b64decode(pack)).splitlines()[0])["view"] for pack in packs]
    return {view["run"]: view for view in views}


def figures(account):
    return {name: account[name] for name in FIGURES}


def agreed_view(service, id):
    """The API's view of a run that stands still, once every other view has been found to agree with it."""
    view = service.get(f"/api/runs/{id}").json()
    account = view["account"]
    _check_mcp(service, account)
    _check_show(account)
    if account["is_task"]:
        status = service.get(f"/api/tasks/{id}").json()
        assert (status["state"], status["stage"], status["error"]) == (
            account["state"],
            view["stage"],
            account["error"],
        )
    if not account["plan"]:
        _check_lists(service, account)
    if view["result"]:
        _check_records(service, view)
    return view


def _check_mcp(service, account):
    arguments = {"run": account["run"], "wait_seconds": 0}
    told = asyncio.run(build_mcp_server(service.tasks).call_tool("watch_run", arguments)).structured_content
    assert figures(told) == figures(account)
    assert told.get("best", {}).get(account["metric"]) == account["best"]


def _check_show(account):
    shown = typed("show", account["run"])
    if account["state"] in ("completed", "failed") and account["stop_reason"]:
        assert account["why"].removeprefix("It stopped") in shown
    elif not account["stop_reason"] or account["state"] == "review":
        assert f", {WORDS.get((account['state'], account['is_live']), account['state'])}" in shown
    if account["seed"] is not None:
        assert f"\n{account['candidates']:,} candidate" in shown
    if row := re.search(rf"^{account['metric'] or '!'} +(\S+) +(-?\d\S*)? *(search mean|fresh runs)", shown, re.M):
        assert [float(row[1]), float(row[2] or row[1])] == pytest.approx([account["original"], account["best"]], 1e-5)
        assert (row[3] == "fresh runs") == (account["best_source"] == "verdict")
    else:
        assert account["original"] is None or account["blueprint"]


def _check_lists(service, account):
    [row] = [row for row in service.get("/api/runs?limit=200").json()["items"] if row["run"] == account["run"]]
    assert (figures(row), row["best"]) == (figures(account), account["best"])
    [line] = [line for line in typed("runs").splitlines() if line.startswith(account["run"])]
    _, _, _, state, tried, metric, original, best, source, _ = re.split(r"  +", line.strip())
    assert state == WORDS.get((account["state"], account["is_live"]), account["state"])
    assert int(tried) == account["candidates"]
    if account["original"] is not None:
        [shown] = [each for each in account["objectives"] if each["metric"] == metric]
        assert [float(original), float(best)] == pytest.approx([shown["original"], shown["best"]], 1e-5)
        assert source == account["best_source"]


def _check_records(service, view):
    """The account agrees with the report, with the result, with the overview and with the stages."""
    account, result, overview = view["account"], view["result"], view["overview"]
    reported = unpack(render_report(service.tasks.history.run(account["run"])))
    assert figures(reported[account["run"]]["account"]) == figures(account)
    assert json.loads(typed("show", account["run"], "--json"))["counts"] == result["counts"] == account["counts"]
    failures = [each for each in overview["failures"] if each["status"] == "failed" and each["programs"] != [0]]
    assert sum(each["count"] for each in failures) == account["failed"]
    assert sum(each["tokens"] for each in overview["models"].values()) == account["tokens"]
    assert (
        sum(each["proposals"] for name, each in overview["kinds"].items() if name != "start_from")
        == (account["candidates"])
    )
    along = [point["candidates"] for point in overview["curve"]]
    assert along == sorted(along) and max(along, default=0) <= account["candidates"]
    stages = {run: stage["name"] for stage in result["stages"] for run in stage["runs"]}
    assert list(reported) == [account["run"], *stages]
    if stages:
        parts = [agreed_view(service, run)["account"] for run in stages]
        assert [(each["plan"], each["stage_name"]) for each in parts] == [(view["run"], n) for n in stages.values()]
        for name in ("candidates", "failed", "tokens", "cost_usd"):
            assert sum(each[name] for each in parts) == pytest.approx(account[name])
        assert {name for each in parts for name in each["strategies"]} == set(account["strategies"])
