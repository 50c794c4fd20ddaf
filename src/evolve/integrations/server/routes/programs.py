"""The routes of a run's programs."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response

from evolve.errors import NotLiveError
from evolve.integrations.server.dashboard.program_view import build_program_row, build_program_view
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import (
    Limit,
    Offset,
    Page,
    ProgramRow,
    RunId,
    build_page,
)
from evolve.runner.tasks.service import TaskService
from evolve.source.patch import render_patch


def build_program_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that read a run's programs and their patches."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history

    @router.get("/{run}/programs", response_model=Page[ProgramRow])
    def list_programs(_: Viewer, run: RunId, offset: Offset = 0, limit: Limit = 50, newest_first: bool = False) -> Any:
        """List a run's programs."""
        catalogue = history.run(run).read_index()
        rows = [build_program_row(program) for program in catalogue.page(offset, limit, newest_first=newest_first)]
        return build_page(rows, offset, limit, len(catalogue))

    @router.get("/{run}/programs/{number}")
    def get_program(_: Viewer, run: RunId, number: Annotated[int, Path(ge=0)]) -> dict[str, Any]:
        """Return a program with its `code`, `output`, `exchanges`, `images` and `timeline`."""
        stored = history.run(run)
        return build_program_view(stored, stored.program(str(number)))

    @router.get("/{run}/patch", response_class=Response, responses={200: {"content": {"text/x-diff": {}}}})
    def get_patch(_: Viewer, run: RunId, program: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """Return the winner's patch. With `program`, return that program's patch, which has had no verdict."""
        stored = history.run(run)
        chosen = stored.winner() if program is None else stored.program(str(program))
        if chosen is None:
            raise NotLiveError(stored.explain_no_winner())
        return Response(render_patch(stored.sources, chosen), media_type="text/x-diff")

    return router
