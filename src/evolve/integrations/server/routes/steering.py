"""The routes that steer a run, and ask about it."""

import asyncio
from collections import Counter

from fastapi import APIRouter

from evolve.database.log import CONVERSATION, MOST_NOTES, read_notes
from evolve.errors import BusyError
from evolve.events import Action
from evolve.integrations.server.middleware import Operator
from evolve.integrations.server.schemas import (
    Guidance,
    Question,
    Review,
    RunId,
    SteeringReply,
)
from evolve.runner.questions import QuestionAnswer, answer
from evolve.runner.tasks.service import TaskService


def build_steering_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that guide, pause, continue and stop a run, and that answer questions about it."""
    router, history = APIRouter(prefix="/api/runs", tags=["runs"]), task_service.history
    asking: Counter[str] = Counter()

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
