"""The roles at work on one proposal: what each is asked, and how its answer is read."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evolve.errors import RejectedError
from evolve.program import Program
from evolve.proposers.base import ProposalRequest
from evolve.proposers.llm.reply import Message, Reply, TooLongError, read, read_code, read_score
from evolve.proposers.llm.router import Purpose
from evolve.proposers.model import Lessons, ModelRouter
from evolve.proposers.model.edits import code_for
from evolve.proposers.model.prompt import shown_code, trial_of
from evolve.proposers.model.steps import Phase, Step
from evolve.proposers.team.templates import DONE, TOOLS, Role
from evolve.proposers.team.tools import LONGEST_RESULT, Tools, ToolServer
from evolve.source.cheat_checks import screen
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.splice import splice
from evolve.text import shortened

_NEXT = re.compile(r"\bnext[*_ ]*:[*_`\"' ]*([a-z0-9_]*[a-z0-9])[*_`\"'. ]*$", re.IGNORECASE | re.MULTILINE)
_FORMS = {
    "notes": "Answer with brief notes for your team. Another role writes the code.",
    "code": "Say in a sentence or two what you change, then give each changed definition whole, in a fenced code "
    "block. You may add imports, helpers and constants with new names. The code must stay callable as before.",
    "score": 'Review the latest draft briefly, then write a line "Score: N", from 0 (worst) to 10.',
}


@dataclass(frozen=True, kw_only=True)
class Turn:
    role: Role
    words: str
    base: Program
    """The version that it worked on."""
    draft: Program | None = None
    score: float | None = None
    next: str = ""


def form_for(role: Role, choices: Sequence[Role], may_end: bool) -> str:
    """`choices` are the roles that it is to name the next from, if any."""
    named = [f"- {each.name}, who gives {each.gives}: {each.instructions.splitlines()[0]}" for each in choices]
    named += [f"- {DONE}: the latest draft is handed in."] * may_end
    handover = ['End with a line "Next: NAME", with one of these names:', *named] if len(named) > 1 else []
    return "\n".join([_FORMS[role.gives], *handover])


def turn_from(reply: Reply, role: Role, names: Sequence[str], request: ProposalRequest, base: Program) -> Turn:
    """Raises `RejectedError` with what the role should mend. It has to name the next, if there are several `names`."""
    named = [name.lower() for name in _NEXT.findall(reply.text)[-1:]] if len(names) > 1 else list(names)
    if not named and DONE in names and role.gives != "notes":  # Its draft or review is not thrown away for that.
        named = [DONE]
    if names and not set(named) & set(names):
        raise RejectedError(f'The answer must end with a line "Next: NAME", with one of {", ".join(names)}.')
    reply = replace(reply, text=_NEXT.sub(lambda found: found[0] * (found[1].lower() not in names), reply.text))
    reply = reply if reply.text.strip() or not names else replace(reply, text="Go on.")
    reading = read(reply.text)
    turn = Turn(role=role, words=reading.bare.strip() or reading.idea, base=base, next="".join(named))
    if role.gives == "code":
        draft = draft_from(reply, request, base)
        return replace(turn, words=draft.idea, draft=draft)
    if role.gives == "score":
        if (score := read_score(reply)) is None:
            raise RejectedError('The answer has no line "Score: N", with N from 0 to 10.')
        return replace(turn, score=score)
    return turn


def draft_from(reply: Reply, request: ProposalRequest, base: Program) -> Program:
    """`base` with the reply's code, spliced and screened as a candidate is."""
    sources, reading = request.project.sources, read_code(reply)
    if not (code := code_for(sources, base, reading)):
        names = ", ".join(target.name or target.path for target in request.project.targets)
        cause = " It was cut off at the limit of tokens: raise `max_tokens`." * reply.cut_off
        raise RejectedError(f"The answer holds no whole new version of {names}.{cause}")
    spliced = splice(sources, base, code)
    draft = Program(
        id=request.id, parents=(request.parent.id,), targets=spliced.targets, helpers=spliced.helpers, idea=reading.idea
    )
    screen(sources, draft)
    return draft


_LONGEST_TURN, _SHORTEST_TURN = 8000, 500
_SCALES = (1, 1 / 2, 1 / 4, 1 / 16, 0)


@dataclass(frozen=True, kw_only=True)
class Call:
    """A role's cue."""

    role: Role
    heard: Sequence[Turn]
    draft: Program | None
    choices: Sequence[Role]
    """The roles that it may name as the next."""
    may_end: bool
    problem: str = ""
    """Why its last answer could not be used."""


@dataclass(kw_only=True)
class Members:
    request: ProposalRequest
    phase: Phase
    models: ModelRouter
    lessons: Lessons
    holdout_filter: HoldoutFilter
    servers: Sequence[ToolServer]
    mask: Callable[[str], str]

    def __post_init__(self) -> None:
        self._tried: list[Program] = []
        # Roles may speak at once, but each one's own requests come in the same order again after a resume.
        self._paid_for: dict[str, deque[Reply]] = defaultdict(deque)
        for exchange in self.models.database.exchanges(self.request.id):
            self._paid_for[exchange.kind].append(Reply(text=exchange.reply, cut_off=exchange.cut_off))

    def best_tried(self) -> Program | None:
        ranking = self.phase.briefing.ranking
        return min(self._tried, key=lambda draft: ranking.key(draft.metrics), default=None)

    async def turn(self, call: Call) -> Turn:
        """Raises `RejectedError` if the answer cannot be used."""
        base = call.draft or self.request.parent
        names = [*(role.name for role in call.choices), *[DONE] * call.may_end]
        return turn_from(await self._answer(call, base), call.role, names, self.request, base)

    async def _answer(self, call: Call, base: Program) -> Reply:
        """With the longest prompt that the server takes."""
        from evolve.proposers.team import react

        role, own = (
            call.role,
            Tools(
                holdout_filter=self.holdout_filter, lessons=lambda: self.lessons.current, tried=partial(self._try, base)
            ),
        )
        tools: list[Any] = [react.tool_of(getattr(own, name)) for name in TOOLS if name in role.tools]
        tools += [tool for server in self.servers if role.uses(server.name) for tool in server.tools]
        for scale in _SCALES:
            opening = self._opening(call, scale)
            if not scale or sum(len(message.text) for message in opening) <= self.phase.briefing.longest:
                shown = partial(self._shown, room=max(_SHORTEST_TURN, int(LONGEST_RESULT * scale)))
                try:
                    return await react.answer(opening, tools, role.tool_rounds, partial(self._ask, role), shown)
                except TooLongError as error:
                    refusal = error
        raise refusal

    def _opening(self, call: Call, scale: float) -> list[Message]:
        from evolve.proposers.llm.signatures import role_messages

        return role_messages(
            f"You are the {call.role.name} in a team that improves code toward a goal.\n{call.role.instructions}",
            form_for(call.role, call.choices, call.may_end),
            **self.phase.briefing.inputs(self.request, Step("edit"), (), scale),
            team="\n\n".join(self._minutes(call.heard, max(_SHORTEST_TURN, int(_LONGEST_TURN * scale)))),
            problem=call.problem,
        )

    def _minutes(self, turns: Sequence[Turn], room: int) -> Iterator[str]:
        """A draft's code is left out once another has been built on it."""
        for turn in turns:
            yield f"## {turn.role.name}\n{shortened(turn.words, room)}".rstrip()
            if turn.draft and not any(later.draft and later.base is turn.draft for later in turns):
                yield f"Its draft:\n{shown_code(self.request.project, turn.draft)}"

    async def _ask(self, role: Role, messages: Sequence[Message]) -> Reply:
        if paid_for := self._paid_for[role.name]:
            return paid_for.popleft()
        request, wanted = self.request, [role.model] if role.model else self.phase.models

        def choose(live: list[str]) -> str:
            return request.rng.choice(ModelRouter.among(live, wanted))

        async def ask(model: str) -> Reply | TooLongError:
            purpose = Purpose(kind=role.name, program=request.id, parent=request.parent.id)
            try:
                return await self.models.ask(model, messages, purpose)
            except TooLongError as error:  # It calls for a shorter prompt, not for another model.
                return error

        if isinstance(reply := await self.models.with_one(choose, ask), TooLongError):
            raise reply
        return reply

    def _shown(self, result: str, room: int) -> str:
        return shortened(self.holdout_filter.over(self.mask(result)), room)

    async def _try(self, base: Program, code: str) -> str:
        """It tells what a prompt tells of any candidate. What the script prints may be the holdout's score."""
        request = self.request
        if not code.strip() and base is request.parent:
            return "The team has no draft yet. Give the code to try."
        try:
            draft = draft_from(Reply(text=code), request, base) if code.strip() else base
        except RejectedError as error:
            return f"The draft was not run. {error}"
        tried = await request.try_draft(draft) if request.try_draft else None
        if tried is None:
            return "The budget has no room for trying drafts."
        if tried.status == "ok":
            self._tried.append(tried)
        return trial_of(tried, request.parent, self.phase.briefing.ranking)
