"""The routes of runs. They cover every run in the project's database, whether or not it is a task's."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response

from evolve.integrations.server.dashboard.steering_view import read_served_view
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import Offset, RunId
from evolve.integrations.server.streams import Streams
from evolve.runner.tasks.service import TaskService

_STREAM: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"text/event-stream": {}}}}}


def build_run_routes(task_service: TaskService, streams: Streams) -> APIRouter:
    """Build the routes that read and follow a run."""
    router = APIRouter(prefix="/api/runs", tags=["runs"])

    @router.get("/{run}")
    def get_run(_: Viewer, run: RunId) -> dict[str, Any]:
        """Return a run's `account`, and its `result` so far, as `--json` prints it.

        A task that has no run yet has no `result`. The `overview` is for the page, and may change.
        """
        return read_served_view(task_service, run)

    @router.get("/{run}/events", **_STREAM)
    async def follow_events(
        _: Viewer,
        run: RunId,
        request: Request,
        start: Offset = 0,
        last_event_id: Annotated[int | None, Header(ge=0, le=10**9)] = None,
    ) -> Response:
        """Stream the run's log from position `start` until the run ends. Each event's id is its position."""
        id = await asyncio.to_thread(task_service.resolve_id, run)
        return streams.stream_events(request, id, start if last_event_id is None else last_event_id + 1)

    @router.get("/{run}/watch", **_STREAM)
    async def watch_run(_: Viewer, run: RunId, request: Request) -> Response:
        """Stream the run, as `GET /api/runs/{run}` returns it, whenever it changes and at most once a second."""
        return streams.stream_views(request, await asyncio.to_thread(task_service.resolve_id, run))

    return router
