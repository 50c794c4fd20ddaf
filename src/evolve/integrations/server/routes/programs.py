"""The routes of a run's programs."""

import math
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field, FiniteFloat

from evolve.database.failures import OTHER_CAUSES
from evolve.database.table import ProgramQuery, find_programs
from evolve.errors import NotLiveError
from evolve.integrations.server.dashboard.program_view import build_program_row, build_program_view
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import Page, ProgramRow, RunId, build_page
from evolve.program import Status
from evolve.runner.history import StoredRun
from evolve.runner.tasks.service import TaskService
from evolve.source.patch import render_patch


class ProgramListRequest(BaseModel):
    """Which of a run's programs to list, and in what order."""

    offset: int = Field(0, ge=0, le=10**9)
    limit: int = Field(50, ge=1, le=200)
    newest_first: bool = False
    sort: str | None = Field(None, description="A metric to sort by, lowest first. Programs that lack it come last.")
    highest_first: bool = False
    status: list[Status] = Field([], description="Only programs that have one of these statuses.")
    text: str = Field("", description="Only programs whose idea or error has this text, in any case.")
    cause: str | None = Field(None, description="Only failures in the group with this cause, as the page lists it.")
    with_stages: bool = Field(False, description="For a plan, also the programs of all its stages.")
    stage: str | None = Field(None, description="For a plan, only the programs of the stage with this name.")
    as_of: FiniteFloat | None = Field(None, description="An earlier answer's `as_of`, which keeps that list as it was.")


class ProgramList(Page[ProgramRow]):
    """One page of a run's programs."""

    as_of: float = Field(description="The time of the latest event that decided which programs are listed, and where.")
    new: int = Field(description="How many more programs have come to match since then.")
    metrics: list[str] = Field(description="The metrics to sort by.")


def build_program_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that read a run's programs and their patches."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history

    @router.get("/{run}/programs", response_model=ProgramList)
    def list_programs(_: Viewer, run: RunId, request: Annotated[ProgramListRequest, Query()]) -> Any:
        """List a run's programs, sorted and filtered."""
        stored = history.run(run)
        stages = stored.stages() if request.with_stages or request.stage else []
        runs = [each for name, each in [("", stored), *stages] if request.stage in (None, name)]
        indexes = [each.read_index() for each in runs]
        page = find_programs(indexes, _build_query(request, stored), request.offset, request.limit)
        rows = [build_program_row(program) for program in page.programs]
        found = {"as_of": page.as_of, "new": page.new, "metrics": page.metrics}
        return build_page(rows, request.offset, request.limit, page.total) | found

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


def _build_query(request: ProgramListRequest, run: StoredRun) -> ProgramQuery:
    groups = run.overview()["failures"] if request.cause == OTHER_CAUSES else []
    return ProgramQuery(
        metric=request.sort,
        descending=request.newest_first if request.sort is None else request.highest_first,
        statuses=set(request.status),
        text=request.text,
        cause=request.cause,
        listed_causes={(group["status"], group["cause"]) for group in groups},
        as_of=math.inf if request.as_of is None else request.as_of,
    )
