"""The routes of runs. They cover every run in the project's database, whether or not it is a task's."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Request, Response

from evolve.database.log import CONVERSATION, MOST_NOTES, read_notes
from evolve.database.programs import list_run_ids
from evolve.errors import BusyError, DatabaseError, NotLiveError
from evolve.events import Action
from evolve.integrations.server.dashboard.view import (
    build_program_row,
    build_program_view,
    build_run_row,
    build_run_view,
)
from evolve.integrations.server.middleware import Operator, Viewer
from evolve.integrations.server.schemas import (
    Guidance,
    Limit,
    Offset,
    Page,
    ProgramRow,
    Question,
    Review,
    RunRow,
    SteeringReply,
    build_page,
)
from evolve.integrations.server.streams import Streams
from evolve.runner.questions import QuestionAnswer, answer
from evolve.runner.tasks.service import TaskService
from evolve.source.patch import render_patch

RunId = Annotated[str, Path(pattern=r"^\w{1,40}$", description="A run's id, which is also its task's.")]
_STREAM: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"text/event-stream": {}}}}}


def build_run_routes(task_service: TaskService, streams: Streams) -> APIRouter:
    """Build the routes that read, follow and steer runs."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history
    asking: Counter[str] = Counter()

    @router.get("", response_model=Page[RunRow])
    def list_runs(_: Viewer, offset: Offset = 0, limit: Limit = 50) -> Any:
        """List the runs, newest first."""
        ids, rows = list_run_ids(history.storage)[::-1], []
        for id in ids[offset : offset + limit]:
            with suppress(DatabaseError):  # A damaged run reports its error when it is requested alone.
                if run := history.read(id):
                    rows.append(build_run_row(run))
        return build_page(rows, offset, limit, len(ids))

    @router.get("/{run}")
    def get_run(_: Viewer, run: RunId) -> dict[str, Any]:
        """Return a run with its `result` so far, as `--json` prints it.

        Its `overview` is for the page, and may change.
        """
        return build_run_view(history.run(run))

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

    @router.post("/{run}/guidance")
    def guide(holder: Operator, run: RunId, guidance: Guidance) -> SteeringReply:
        """Add guidance to every prompt that is sent from now on."""
        return SteeringReply(note=task_service.steer(task_service.resolve_id(run), "guide", guidance.text, holder.name))

    def add_steering(action: Action, description: str) -> None:
        @router.post(f"/{{run}}/{action}", name=f"{action}_run", description=description)
        def steer(holder: Operator, run: RunId) -> SteeringReply:
            return SteeringReply(note=task_service.steer(task_service.resolve_id(run), action, by=holder.name))

    add_steering("pause", "Pause the run. Work that has started is finished, and no new work begins.")
    add_steering("stop", "Finish the current work, and then give the verdict. A second stop does not wait.")

    @router.post("/{run}/continue")
    def continue_run(holder: Operator, run: RunId, review: Review | None = None) -> SteeringReply:
        """End a pause or a plan's review, or resume a task whose run has failed."""
        parents = " ".join(map(str, review.parents if review else ()))
        return SteeringReply(note=task_service.steer(task_service.resolve_id(run), "continue", parents, holder.name))

    @router.post("/{run}/questions")
    async def ask(holder: Operator, run: RunId, question: Question) -> QuestionAnswer:
        """Have the model answer a question from the run's records. This costs one request from the run's budget."""
        stored = await asyncio.to_thread(history.run, run)
        asked = len(await asyncio.to_thread(read_notes, stored.log, CONVERSATION))
        if asked + asking[stored.log.run] >= MOST_NOTES:
            raise BusyError(f"A run may be asked {MOST_NOTES} questions, and this one has been.")
        asking[stored.log.run] += 1
        try:
            return await answer(stored, question.text, question.programs, task_service.config, holder.name)
        finally:
            asking[stored.log.run] -= 1

    return router
