"""The routes of tasks."""

from typing import Any

from fastapi import APIRouter, Request, Response

from evolve.errors import EvolveError
from evolve.integrations.server.middleware import Operator, Viewer
from evolve.integrations.server.schemas import Limit, NewTask, Offset, Page, page
from evolve.runner.tasks.policy import on_bare_code
from evolve.runner.tasks.service import TaskResult, TaskService, TaskStatus
from evolve.serialization import to_json


def task_routes(task_service: TaskService) -> APIRouter:
    router = APIRouter(prefix="/api/tasks", tags=["tasks"])

    @router.post("", status_code=201)
    def start_task(_: Operator, task: NewTask, request: Request) -> TaskStatus:
        """Its id is also its run's, which is watched and steered under `/api/runs`."""
        settings = {**task.settings, **({"goal": task.goal} if task.goal else {})}
        optimize_request = on_bare_code(task.blueprint, settings) if task.blueprint else None
        id = task_service.start(code=task.code, files=task.files, optimize_request=optimize_request, settings=settings)
        request.state.subject = id
        return task_service.status(id)

    @router.get("", response_model=Page[TaskStatus])
    def list_tasks(_: Viewer, offset: Offset = 0, limit: Limit = 50) -> Any:
        """Newest first."""
        tasks = task_service.tasks.all()[::-1]
        return page(
            [task_service.status(task.id) for task in tasks[offset : offset + limit]], offset, limit, len(tasks)
        )

    @router.get("/{task}")
    def get_task(_: Viewer, task: str) -> TaskStatus:
        return task_service.status(task)

    @router.get("/{task}/result", response_model=TaskResult)
    def get_result(_: Viewer, task: str) -> Response:
        """409 until the task has ended, and for one that ended before it had a run."""
        try:
            result = task_service.result(task)
        except EvolveError as error:
            if (result := error.result) is None:
                raise
        return Response(to_json(result), media_type="application/json")

    @router.post("/{task}/cancel")
    def cancel_task(holder: Operator, task: str) -> TaskStatus:
        """One that has begun drops what is in flight, and still gets its verdict."""
        task_service.cancel(task, holder.name)
        return task_service.status(task)

    return router
