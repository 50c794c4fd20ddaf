"""The route that lists the runs."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter

from evolve.database.programs import list_run_ids
from evolve.errors import DatabaseError
from evolve.integrations.server.dashboard.view import (
    build_run_row,
)
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import (
    Limit,
    Offset,
    Page,
    RunRow,
    build_page,
)
from evolve.runner.tasks.service import TaskService


def build_run_list_routes(task_service: TaskService) -> APIRouter:
    """Build the route that lists the runs."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history

    @router.get("", response_model=Page[RunRow])
    def list_runs(_: Viewer, offset: Offset = 0, limit: Limit = 50) -> Any:
        """List the runs, newest first."""
        ids, rows = list_run_ids(history.storage)[::-1], []
        for id in ids[offset : offset + limit]:
            with suppress(DatabaseError):  # A damaged run reports its error when it is requested alone.
                if run := history.read(id):
                    rows.append(build_run_row(run))
        return build_page(rows, offset, limit, len(ids))

    return router
