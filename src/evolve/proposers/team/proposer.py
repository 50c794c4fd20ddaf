"""The team proposer: the roles take turns on each proposal, in the order of a pattern.

Each ends early once the meeting is over.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from evolve.errors import RejectedError, SpentError
from evolve.program import UNPAID, Program
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.model import Lessons, ModelRouter
from evolve.proposers.model.steps import Phase
from evolve.proposers.team.members import Call, Members, Turn
from evolve.proposers.team.templates import DONE, Pattern, Role, Template
from evolve.proposers.team.tools import ToolServer
from evolve.source.holdout_filter import HoldoutFilter


class Meeting:
    def __init__(self, template: Template, members: Members) -> None:
        self._template, self._members = template, members
        self._turns: list[Turn] = []
        self.turns_left = template.max_turns
        self.failure = f"Its {template.max_turns} turns, the `max_turns`, passed without code."
        """Why there is no draft, if there is none."""

    @property
    def draft(self) -> Program | None:
        """The latest."""
        return next((turn.draft for turn in reversed(self._turns) if turn.draft), None)

    def outcome(self) -> Program | None:
        """The latest draft, unless it was reviewed and an earlier one did better. Failing that, one that was tried."""
        reviews = [turn for turn in reversed(self._turns) if turn.score is not None]
        if reviews and reviews[0].base is self.draft:
            return max(reviews, key=lambda turn: turn.score or 0).base
        return self.draft or self._members.best_tried()

    async def hear(self, role: Role, choosing_from: Sequence[Role] = ()) -> Role | None:
        """Give the role a turn, if any is left. Returns the role that it chose to go next, if it chose one."""
        if not self.turns_left:
            return None
        self.turns_left -= 1
        will_have_draft = bool(self.draft) or role.gives == "code"
        choices = [each for each in choosing_from if self.turns_left and (will_have_draft or each.gives != "score")]
        if not will_have_draft and self.turns_left <= 2:  # Or all that was paid for would bring nothing.
            choices = [each for each in choices if each.gives == "code"] or choices
        elif self.turns_left == 1:  # Nobody would read notes.
            choices = [each for each in choices if each.gives != "notes"]
        may_end = bool(choices) and will_have_draft and (not role.hands_to or DONE in role.hands_to)
        turn = await self._turn(role, self.draft, choices, may_end=may_end)
        if turn is None:
            return None if self.draft else next((each for each in choices if each.gives == "code"), None)
        self._turns.append(turn)
        if turn.score is not None and turn.score >= self._template.threshold:
            self.turns_left = 0
        return next((each for each in choices if each.name == turn.next), None)

    async def hear_at_once(self, roles: Sequence[Role]) -> None:
        """Each works from the parent, and none hears another."""
        self.turns_left -= len(roles)
        # All run to their end, since a request that is given up is still paid for.
        ends = await asyncio.gather(*(self._turn(role, None) for role in roles), return_exceptions=True)
        self._turns += [end for end in ends if isinstance(end, Turn)]
        for error in (end for end in ends if isinstance(end, BaseException)):
            raise error

    async def _turn(
        self, role: Role, draft: Program | None, choices: Sequence[Role] = (), *, may_end: bool = False
    ) -> Turn | None:
        """By the retry policy. `None` where the role is skipped."""
        retry, call = (
            self._template.retry,
            Call(role=role, heard=self._turns, draft=draft, choices=choices, may_end=may_end),
        )
        for _ in range(retry.attempts):
            try:
                return await self._members.turn(call)
            except RejectedError as error:
                call = replace(call, problem=str(error))
        failure = f"The role {role.name} gave no usable answer. {call.problem}"
        if retry.then == "reject":
            raise RejectedError(failure)
        self.failure = failure
        return None


async def _sequential(meeting: Meeting, roles: Sequence[Role]) -> None:
    for role in roles:
        if role.gives != "score" or meeting.draft:
            await meeting.hear(role)


async def _supervisor(meeting: Meeting, roles: Sequence[Role]) -> None:
    supervisor, *workers = roles
    while meeting.turns_left > 1 and (worker := await meeting.hear(supervisor, choosing_from=workers)):
        await meeting.hear(worker)


async def _fan_out(meeting: Meeting, roles: Sequence[Role]) -> None:
    await meeting.hear_at_once(roles[:-1])
    await meeting.hear_at_once(roles[-1:])


async def _handoff(meeting: Meeting, roles: Sequence[Role]) -> None:
    role: Role | None = roles[0]
    while role:
        others = [each for each in roles if (each.name in role.hands_to if role.hands_to else each is not role)]
        role = await meeting.hear(role, choosing_from=others)


async def _evaluator_optimizer(meeting: Meeting, roles: Sequence[Role]) -> None:
    optimizer, evaluator = roles
    while meeting.turns_left > 1:
        before = meeting.draft
        await meeting.hear(optimizer)
        if meeting.draft is not before:
            await meeting.hear(evaluator)


PATTERNS: dict[Pattern, Callable[[Meeting, Sequence[Role]], Awaitable[None]]] = {
    "sequential": _sequential,
    "supervisor": _supervisor,
    "fan_out": _fan_out,
    "handoff": _handoff,
    "evaluator_optimizer": _evaluator_optimizer,
}


class TeamProposer(Proposer):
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
        if all(role.model for role in template.roles):  # Or requests would go one by one, waiting for its price.
            models.limiter.untried.intersection_update(role.model for role in template.roles)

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
        template, phase = self._template, self._phase()
        members = Members(
            request=request,
            phase=phase,
            models=self._models,
            lessons=self._lessons,
            holdout_filter=self._holdout_filter,
            servers=self._servers,
            mask=self._mask,
        )
        meeting, is_resumed = Meeting(template, members), self._models.database.answers(request.id)
        async with self._models.limiter.proposing():
            if not is_resumed and any("recall_lessons" in role.tools for role in template.roles):
                await self._lessons.refresh(phase.briefing.goal(request.project), phase.briefing.longest)
            try:
                await PATTERNS[template.pattern](meeting, template.roles)
            except SpentError:
                if not meeting.outcome():  # A draft that is paid for is scored, finished or not.
                    raise
        if not (draft := meeting.outcome()):
            raise RejectedError(f"The team wrote no draft. {meeting.failure}")
        return Proposal(code=request.project.sources.whole(draft), idea=draft.idea, applied_by="team")

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        if program.applied_by not in UNPAID:
            self._lessons.note(program, parent)
