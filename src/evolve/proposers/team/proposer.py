"""The team proposer, in which several roles take turns on each proposal, in the order that a pattern sets."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from evolve.errors import BudgetSpentError, RejectedError
from evolve.program import UNPAID, Program
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.model import Lessons, ModelRouter
from evolve.proposers.model.steps import Directions, Phase
from evolve.proposers.team.roles import RoleRunner, Turn, TurnRequest
from evolve.proposers.team.templates import DONE, Pattern, Role, Template
from evolve.proposers.team.tools import ToolServer
from evolve.source.holdout_filter import HoldoutFilter


class TeamProposer(Proposer):
    """Has the roles of a team template work together on each proposal."""

    def __init__(
        self,
        template: Template,
        models: ModelRouter,
        lessons: Lessons,
        *,
        phase: Callable[[], Phase],
        holdout_filter: HoldoutFilter,
        servers: Sequence[ToolServer],
        mask: Callable[[str], str],
    ) -> None:
        self._template, self._models, self._phase, self._lessons = template, models, phase, lessons
        self._holdout_filter, self._servers, self._mask = holdout_filter, servers, mask
        self._directions = Directions()
        if all(role.model for role in template.roles):  # Do not wait to learn the price of an unused model.
            models.limiter.untried_models.intersection_update(role.model for role in template.roles)

    async def __aenter__(self) -> "TeamProposer":
        async with AsyncExitStack() as parts:
            await parts.enter_async_context(self._models)
            for server in self._servers:
                await parts.enter_async_context(server)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._parts.aclose()

    async def propose(self, request: ProposalRequest) -> Proposal:
        """Run the template's pattern, and propose the team's draft. Raises `RejectedError` if there is none."""
        with self._directions.take() as direction:
            return await self._propose(request, direction)

    async def _propose(self, request: ProposalRequest, direction: str) -> Proposal:
        template, phase = self._template, self._phase()
        runner = RoleRunner(
            request=request,
            phase=phase,
            direction=direction,
            models=self._models,
            lessons=self._lessons,
            holdout_filter=self._holdout_filter,
            servers=self._servers,
            mask=self._mask,
        )
        session = TeamSession(template, runner)
        is_resumed = bool(self._models.database.answers(request.id))
        async with self._models.limiter.proposing():
            if not is_resumed and any("recall_lessons" in role.tools for role in template.roles):
                await self._lessons.refresh(phase.briefing.describe_goal(request.project), phase.briefing.longest)
            try:
                await PATTERNS[template.pattern](session, template.roles)
            except BudgetSpentError:
                if not session.choose_draft():  # A draft that is paid for is scored, finished or not.
                    raise
        if not (draft := session.choose_draft()):
            raise RejectedError(f"The team wrote no draft. {session.failure}")
        return Proposal(code=request.project.sources.whole(draft), idea=draft.idea, applied_by="team")

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Record a program for the lessons."""
        if program.applied_by not in UNPAID:
            self._lessons.record(program, parent)

    def dump_learned(self) -> object:
        """Return the attempts that the next lessons draw on."""
        return self._lessons.dump()

    def load_learned(self, state: Any) -> None:
        """Take up the attempts that the next lessons draw on."""
        self._lessons.load(state)


class TeamSession:
    """The turns that a team has taken on one proposal, and the number that it has left."""

    def __init__(self, template: Template, runner: RoleRunner) -> None:
        self._template, self._runner = template, runner
        self._turns: list[Turn] = []
        self.turns_left = template.max_turns
        self.failure = f"Its {template.max_turns} turns, the `max_turns`, passed without code."
        """Why there is no draft, if there is none."""

    @property
    def draft(self) -> Program | None:
        """The latest draft, if there is one."""
        return next((turn.draft for turn in reversed(self._turns) if turn.draft), None)

    def choose_draft(self) -> Program | None:
        """Return the draft to propose: the latest, or the best reviewed one if the latest was reviewed too.

        If no role wrote a draft, return the best one that was scored with the `try_draft` tool.
        """
        reviews = [turn for turn in reversed(self._turns) if turn.score is not None]
        if reviews and reviews[0].base is self.draft:
            return max(reviews, key=lambda turn: turn.score or 0).base
        return self.draft or self._runner.find_best_tried()

    async def give_turn(self, role: Role, choosing_from: Sequence[Role] = ()) -> Role | None:
        """Give the role a turn, if any is left. Return the role that it chose to go next, if it chose one."""
        if not self.turns_left:
            return None
        self.turns_left -= 1
        will_have_draft = bool(self.draft) or role.gives == "code"
        choices = [each for each in choosing_from if self.turns_left and (will_have_draft or each.gives != "score")]
        if not will_have_draft and self.turns_left <= 2:  # Without code soon, all the turns are wasted.
            choices = [each for each in choices if each.gives == "code"] or choices
        elif self.turns_left == 1:  # Nobody would read notes.
            choices = [each for each in choices if each.gives != "notes"]
        may_end = bool(choices) and will_have_draft and (not role.hands_to or DONE in role.hands_to)
        turn = await self._run_with_retries(role, self.draft, choices, may_end=may_end)
        if turn is None:
            return None if self.draft else next((each for each in choices if each.gives == "code"), None)
        self._turns.append(turn)
        if turn.score is not None and turn.score >= self._template.threshold:
            self.turns_left = 0
        return next((each for each in choices if each.name == turn.next), None)

    async def give_parallel_turns(self, roles: Sequence[Role]) -> None:
        """Give these roles a turn at the same time. Each works from the parent, and none sees another's answer."""
        self.turns_left -= len(roles)
        # All are allowed to finish, since a request that is given up is still paid for.
        results = await asyncio.gather(*(self._run_with_retries(role, None) for role in roles), return_exceptions=True)
        self._turns += [result for result in results if isinstance(result, Turn)]
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise errors[0]

    async def _run_with_retries(
        self, role: Role, draft: Program | None, choices: Sequence[Role] = (), *, may_end: bool = False
    ) -> Turn | None:
        """Run one turn under the template's retry policy. Return `None` if the role is skipped."""
        retry = self._template.retry
        call = TurnRequest(role=role, history=self._turns, draft=draft, choices=choices, may_end=may_end)
        for _ in range(retry.attempts):
            try:
                return await self._runner.run_turn(call)
            except RejectedError as error:
                call = replace(call, problem=str(error))
        failure = f"The role {role.name} gave no usable answer. {call.problem}"
        if retry.then == "reject":
            raise RejectedError(failure)
        self.failure = failure
        return None


async def _run_sequential(session: TeamSession, roles: Sequence[Role]) -> None:
    """Give each role one turn, in order."""
    for role in roles:
        if role.gives != "score" or session.draft:
            await session.give_turn(role)


async def _run_supervisor(session: TeamSession, roles: Sequence[Role]) -> None:
    """Let the first role choose a worker again and again, until it ends the work or the turns run out."""
    supervisor, *workers = roles
    while session.turns_left > 1 and (worker := await session.give_turn(supervisor, choosing_from=workers)):
        await session.give_turn(worker)


async def _run_fan_out(session: TeamSession, roles: Sequence[Role]) -> None:
    """Run all roles but the last in parallel, then let the last merge their answers."""
    await session.give_parallel_turns(roles[:-1])
    await session.give_parallel_turns(roles[-1:])


async def _run_handoff(session: TeamSession, roles: Sequence[Role]) -> None:
    """Start with the first role, and let each role choose the next."""
    role: Role | None = roles[0]
    while role:
        others = [each for each in roles if (each.name in role.hands_to if role.hands_to else each is not role)]
        role = await session.give_turn(role, choosing_from=others)


async def _run_evaluator_optimizer(session: TeamSession, roles: Sequence[Role]) -> None:
    """Alternate writing and reviewing, until a review reaches the threshold or the turns run out."""
    optimizer, evaluator = roles
    while session.turns_left > 1:
        before = session.draft
        await session.give_turn(optimizer)
        if session.draft is not before:
            await session.give_turn(evaluator)


PATTERNS: dict[Pattern, Callable[[TeamSession, Sequence[Role]], Awaitable[None]]] = {
    "sequential": _run_sequential,
    "supervisor": _run_supervisor,
    "fan_out": _run_fan_out,
    "handoff": _run_handoff,
    "evaluator_optimizer": _run_evaluator_optimizer,
}
