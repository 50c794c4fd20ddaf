"""The routes of tasks."""

from typing import Any

from fastapi import APIRouter, Request, Response

from evolve.errors import EvolveError
from evolve.integrations.server.middleware import Operator, Viewer
from evolve.integrations.server.schemas import Limit, NewTask, Offset, Page, build_page
from evolve.runner.tasks.policy import make_optimize_request
from evolve.runner.tasks.service import TaskResult, TaskService, TaskStatus
from evolve.serialization import to_json


def build_task_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that start, read and cancel tasks."""
    router = APIRouter(prefix="/api/tasks", tags=["tasks"])

    @router.post("", status_code=201)
    def start_task(_: Operator, task: NewTask, request: Request) -> TaskStatus:
        """Start a task. Its id is also its run's id, which you use to watch and steer it under `/api/runs`."""
        settings = {**task.settings, **({"goal": task.goal} if task.goal else {})}
        optimize_request = make_optimize_request(task.blueprint, settings) if task.blueprint else None
        id = task_service.start(code=task.code, files=task.files, optimize_request=optimize_request, settings=settings)
        request.state.subject = id
        return task_service.status(id)

    @router.get("", response_model=Page[TaskStatus])
    def list_tasks(_: Viewer, offset: Offset = 0, limit: Limit = 50) -> Any:
        """List the tasks, newest first."""
        tasks = task_service.tasks.all()[::-1]
        return build_page(
            [task_service.status(task.id) for task in tasks[offset : offset + limit]], offset, limit, len(tasks)
        )

    @router.get("/{task}")
    def get_task(_: Viewer, task: str) -> TaskStatus:
        """Return a task's status."""
        return task_service.status(task)

    @router.get("/{task}/result", response_model=TaskResult)
    def get_result(_: Viewer, task: str) -> Response:
        """Return a task's result. The status is 409 until it has ended, or if it ended before it had a run."""
        try:
            result = task_service.result(task)
        except EvolveError as error:
            if (result := error.result) is None:
                raise
        return Response(to_json(result), media_type="application/json")

    @router.post("/{task}/cancel")
    def cancel_task(holder: Operator, task: str) -> TaskStatus:
        """Cancel a task. If it has begun, its current work is dropped and it still gets its verdict."""
        task_service.cancel(task, holder.name)
        return task_service.status(task)

    return router
