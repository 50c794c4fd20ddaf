"""The MCP server. An agent's runs are submitted tasks, so they cannot loosen their sandbox or raise their budget."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import MCPServerError, ResourceError, ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from evolve.errors import EvolveError, NotLiveError
from evolve.runner.tasks.policy import make_optimize_request
from evolve.runner.tasks.service import TaskService
from evolve.scorers import blueprints
from evolve.serialization import to_plain
from evolve.source.patch import render_patch

_SENDER = "mcp"
_MAX_LISTED_RUNS = 50
_ROW_FIELDS = (
    *("run", "state", "stage", "why", "progress", "started", "title", "script", "goal", "improved"),
    *("metric", "direction", "best_source", "candidates", "failed", "tokens", "cost_usd", "error"),
)
_ACCOUNT_FIELDS = (*_ROW_FIELDS, "stop_reason", "counts", "usage", "limits", "used", "plan", "stage_name")
_RESULT_FIELDS = ("verdict", "checked", "lessons", "advice", "warnings")
_READ_ONLY = ToolAnnotations(read_only_hint=True)
_Value = TypeVar("_Value")


def build_mcp_server(task_service: TaskService) -> MCPServer:
    """Build the MCP server. The docstrings of its tools and resources are sent to the agent."""
    guide = Path(__file__).with_name("guide.md").read_text(encoding="utf-8")
    server = MCPServer("evolve", instructions=guide, version=version("evolve-sdk"), log_level="WARNING")
    runs = _RunReader(task_service)

    @server.tool()
    async def start_run(
        script: Annotated[str | None, Field(description="A script's path in the project.")] = None,
        code: Annotated[str | None, Field(description="A whole script, in place of `script`.")] = None,
        goal: str = "",
        blueprint: Annotated[
            str | None, Field(description=f"For code with no scorer: {', '.join(blueprints.REGISTRY.available())}.")
        ] = None,
        settings: Annotated[dict[str, Any] | None, Field(description='Such as {"iterations": 30}.')] = None,
    ) -> dict[str, Any]:
        """Start evolving a script that has @evolve and @main_entrypoint, or bare code by a blueprint.

        It returns at once, with the run's id.
        """
        requested = {**(settings or {}), **({"goal": goal} if goal else {})}

        def start() -> str:
            optimize_request = make_optimize_request(blueprint, requested) if blueprint else None
            return task_service.start(code=code, script=script, optimize_request=optimize_request, settings=requested)

        return await _call_in_thread(lambda: runs.describe(start()))

    @server.tool(annotations=_READ_ONLY)
    async def list_runs() -> list[dict[str, Any]]:
        """List the project's latest runs, newest first."""
        return await _call_in_thread(runs.list_latest)

    @server.tool(annotations=_READ_ONLY)
    async def watch_run(run: str, wait_seconds: Annotated[float, Field(ge=0, le=50)] = 20) -> dict[str, Any]:
        """How a run stands, once it has ended or `wait_seconds` have passed."""
        id, deadline = await _call_in_thread(lambda: task_service.resolve_id(run)), time.monotonic() + wait_seconds
        while time.monotonic() < deadline and not await _call_in_thread(lambda: task_service.has_ended(id)):
            await asyncio.sleep(0.25)
        return await _call_in_thread(lambda: runs.describe(id))

    @server.tool()
    async def guide_run(run: str, guidance: str) -> str:
        """Add guidance to a live run's prompts, from the next one on."""
        return (
            await _call_in_thread(lambda: task_service.steer(task_service.resolve_id(run), "guide", guidance, _SENDER))
            or "The run has it."
        )

    @server.tool()
    async def steer_run(run: str, action: Literal["pause", "continue"]) -> str:
        """Hold a live run, or let it go on."""
        return (
            await _call_in_thread(lambda: task_service.steer(task_service.resolve_id(run), action, by=_SENDER))
            or "Done."
        )

    @server.tool()
    async def stop_run(run: str) -> str:
        """End the search. What is in flight is scored, and then comes the verdict."""
        return (
            await _call_in_thread(lambda: task_service.steer(task_service.resolve_id(run), "stop", by=_SENDER))
            or "Watch it for its verdict."
        )

    @server.tool(annotations=_READ_ONLY)
    async def get_patch(run: str) -> str:
        """Get the winner, as a patch. Apply it with `evolve apply RUN`, which checks that it still wins."""
        return await _call_in_thread(lambda: runs.render_patch(run))

    @server.resource("evolve://runs", mime_type="application/json")
    async def latest_runs() -> str:
        """List the project's latest runs."""
        return json.dumps(await _call_in_thread(runs.list_latest, ResourceError))

    @server.resource("evolve://runs/{run}", mime_type="application/json")
    async def one_run(run: str) -> str:
        """How a run stands."""
        return json.dumps(await _call_in_thread(lambda: runs.describe(task_service.resolve_id(run)), ResourceError))

    @server.resource("evolve://runs/{run}/patch", mime_type="text/x-diff")
    async def winning_patch(run: str) -> str:
        """Get a run's winner, as a patch."""
        return await _call_in_thread(lambda: runs.render_patch(run), ResourceError)

    @server.prompt(name="guide")
    def how_to_evolve() -> str:
        """How to improve code with Evolve."""
        return guide

    return server


async def _call_in_thread(call: Callable[[], _Value], failure: type[MCPServerError] = ToolError) -> _Value:
    """Run a blocking call in a thread, and turn an `EvolveError` into `failure`.

    The MCP library shows a client only the messages of its own error classes.
    """
    try:
        return await asyncio.to_thread(call)
    except EvolveError as error:
        raise failure(str(error)) from error


def _select(record: object, names: Iterable[str]) -> dict[str, Any]:
    """Return some fields of a dataclass as plain data."""
    return {name: to_plain(getattr(record, name)) for name in names}


class _RunReader:
    """Reads runs as plain data for the tools and resources."""

    def __init__(self, task_service: TaskService) -> None:
        self._task_service = task_service

    def list_latest(self) -> list[dict[str, Any]]:
        """Return a row for each of the latest runs, newest first."""
        latest = self._task_service.accounts()[::-1][:_MAX_LISTED_RUNS]
        return [_select(account, (*_ROW_FIELDS, "original", "best")) for account in latest]

    def describe(self, id: str) -> dict[str, Any]:
        """Return how a run or a task stands, with its result so far."""
        account, run = self._task_service.read(id)
        if run is None:
            return _select(account, _ACCOUNT_FIELDS)
        return {
            **_select(account, _ACCOUNT_FIELDS),
            **_select(run.summary.result, _RESULT_FIELDS),
            "original": to_plain(run.summary.result.baseline.metrics),
            "best": to_plain(account.best_metrics),
            "failures": run.overview()["failures"][:5],
        }

    def render_patch(self, name: str) -> str:
        """Return the winner's patch. Raises `NotLiveError` if the run has no winner."""
        account, run = self._task_service.read(self._task_service.resolve_id(name))
        if run is None:
            raise NotLiveError(f"Task {account.run} has no patch. {account.why}".strip())
        if (winner := run.winner()) is None:
            raise NotLiveError(run.explain_no_winner())
        return render_patch(run.sources, winner).decode(errors="replace")
