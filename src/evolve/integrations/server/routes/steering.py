"""The routes that steer a run, and ask about it."""

import asyncio
from collections import Counter

from fastapi import APIRouter

from evolve.database.log import CONVERSATION, MOST_NOTES, read_notes
from evolve.errors import BusyError, NotLiveError
from evolve.integrations.server.middleware import Operator
from evolve.integrations.server.schemas import (
    Guidance,
    Question,
    Review,
    RunId,
    SteeringReply,
    Stop,
)
from evolve.runner.questions import QuestionAnswer, answer
from evolve.runner.tasks.service import TaskService


def build_steering_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that guide, pause, continue and stop a run, and that answer questions about it.

    Steering that is sent to a stage goes to its plan.
    """
    router = APIRouter(prefix="/api/runs", tags=["runs"])
    asking: Counter[str] = Counter()

    @router.post("/{run}/guidance")
    def guide(holder: Operator, run: RunId, guidance: Guidance) -> SteeringReply:
        """Add guidance to every prompt that is sent from now on. `note` names any earlier guidance that makes room."""
        return SteeringReply(note=task_service.steer(run, "guide", guidance.text, holder.name))

    @router.post("/{run}/pause")
    def pause_run(holder: Operator, run: RunId) -> SteeringReply:
        """Pause the run. Work that has started is finished, and no new work begins."""
        return SteeringReply(note=task_service.steer(run, "pause", by=holder.name))

    @router.post("/{run}/stop")
    def stop_run(holder: Operator, run: RunId, stop: Stop | None = None) -> SteeringReply:
        """Finish the current work and give the verdict, or cancel a task that waits. A second stop does not wait."""
        return SteeringReply(note=task_service.stop(run, holder.name, at_once=stop.at_once if stop else None))

    @router.post("/{run}/continue")
    def continue_run(holder: Operator, run: RunId, review: Review | None = None) -> SteeringReply:
        """End a pause or a plan's review, or resume a task that has failed."""
        parents = " ".join(map(str, review.parents if review else ()))
        return SteeringReply(note=task_service.steer(run, "continue", parents, holder.name))

    @router.post("/{run}/questions")
    async def ask(holder: Operator, run: RunId, question: Question) -> QuestionAnswer:
        """Have the model answer a question from the run's records. This costs one request from the run's budget."""
        account, stored = await asyncio.to_thread(task_service.read, run)
        if stored is None:
            raise NotLiveError(f"Task {account.run} has no run, so there is nothing to ask about.")
        await asyncio.to_thread(task_service.read_keys_again)
        asked = len(await asyncio.to_thread(read_notes, stored.log, CONVERSATION))
        if asked + asking[stored.log.run] >= MOST_NOTES:
            raise BusyError(f"A run may be asked {MOST_NOTES} questions, and this one has been.")
        asking[stored.log.run] += 1
        try:
            return await answer(stored, question.text, question.programs, task_service.config, holder.name)
        finally:
            asking[stored.log.run] -= 1

    return router
