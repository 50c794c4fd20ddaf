"""The routes of a run's evidence, its best solution, and what to do next."""

from typing import Any

from fastapi import APIRouter, Request, Response

from evolve.integrations.server.dashboard.evidence import build_evidence_view, render_solution
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import RunId
from evolve.runner.next_steps import build_next_steps
from evolve.runner.tasks.service import TaskService
from evolve.serialization import to_plain


def build_evidence_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that say why a run's result holds, and how to use it."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history

    @router.get("/{run}/evidence")
    def get_evidence(_: Viewer, run: RunId) -> dict[str, Any]:
        """Return the run's `finalists`, its `guard`, what `optimize` checked of its `functions`, and its `solution`."""
        return build_evidence_view(history.run(run))

    @router.get("/{run}/solution", response_class=Response, responses={200: {"content": {"application/json": {}}}})
    def get_solution(_: Viewer, run: RunId) -> Response:
        """Return the best solution that any evaluation has made, as in `solution.json`."""
        return Response(render_solution(history.run(run)), media_type="application/json")

    @router.get("/{run}/next-steps")
    def get_next_steps(_: Viewer, run: RunId, request: Request) -> Any:
        """Return the commands that apply the run's programs and resume it. They are for the page, and may change."""
        return to_plain(build_next_steps(history.run(run), str(request.base_url)))

    return router
