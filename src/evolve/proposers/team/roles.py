"""Runs the turns of a team's roles: what each role is asked, and how its answer is parsed."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evolve.errors import RejectedError
from evolve.program import Program
from evolve.proposers.base import ProposalRequest
from evolve.proposers.llm.reply import Message, Reply, TooLongError, parse_code, parse_reply, parse_score
from evolve.proposers.llm.router import Purpose
from evolve.proposers.model import Lessons, ModelRouter
from evolve.proposers.model.editable import format_editable_code
from evolve.proposers.model.edits import extract_code, require_no_edit_elsewhere
from evolve.proposers.model.feedback import describe_draft
from evolve.proposers.model.left_out import describe_left_out_of_reply
from evolve.proposers.model.steps import Phase, Step
from evolve.proposers.team.templates import DONE, TOOLS, Role
from evolve.proposers.team.tools import LONGEST_RESULT, BuiltinTools, ToolServer
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.splice import splice
from evolve.text import shorten

_NEXT = re.compile(r"\bnext[*_ ]*:[*_`\"' ]*([a-z0-9_]*[a-z0-9])[*_`\"'. ]*$", re.IGNORECASE | re.MULTILINE)
_FORMS = {
    "notes": "Answer with brief notes for your team. Another role writes the code.",
    "code": "Say in a sentence or two what you change, then give each changed definition whole, in a fenced code "
    "block. You may add imports, helpers and constants with new names. The code must stay callable as before.",
    "score": 'Review the latest draft briefly, then write a line "Score: N", from 0 (worst) to 10.',
}

_LONGEST_TURN, _SHORTEST_TURN = 8000, 500
_SCALES = (1, 1 / 2, 1 / 4, 1 / 16, 0)


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A role's parsed answer."""

    role: Role
    text: str
    base: Program
    """The program that the role worked on."""
    draft: Program | None = None
    score: float | None = None
    next: str = ""
    """The role that it chose to go next, if it chose one."""


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    """What a role is given for one turn."""

    role: Role
    history: Sequence[Turn]
    draft: Program | None
    choices: Sequence[Role]
    """The roles that it may name as the next."""
    may_end: bool
    problem: str = ""
    """Why its last answer could not be used."""


@dataclass(kw_only=True)
class RoleRunner:
    """Runs the turns of the roles that work on one proposal."""

    request: ProposalRequest
    phase: Phase
    direction: str
    """What sets this proposal apart from the others in flight."""
    models: ModelRouter
    lessons: Lessons
    holdout_filter: HoldoutFilter
    servers: Sequence[ToolServer]
    mask: Callable[[str], str]

    def __post_init__(self) -> None:
        self._tried: list[Program] = []
        # Roles may run at once, but each one's own requests come in the same order again after a resume.
        self._stored_replies: dict[str, deque[Reply]] = defaultdict(deque)
        for exchange in self.models.database.exchanges(self.request.id):
            self._stored_replies[exchange.kind].append(Reply(text=exchange.reply, cut_off=exchange.cut_off))

    def find_best_tried(self) -> Program | None:
        """Return the best draft that a role scored with the `try_draft` tool, if any."""
        ranking = self.phase.briefing.ranking
        return min(self._tried, key=lambda draft: ranking.key(draft.metrics), default=None)

    async def run_turn(self, call: TurnRequest) -> Turn:
        """Ask a role, and parse its answer. Raises `RejectedError` if the answer cannot be used."""
        base = call.draft or self.request.parent
        names = [role.name for role in call.choices]
        if call.may_end:
            names.append(DONE)
        return parse_turn(await self._get_answer(call, base), call.role, names, self.request, base)

    async def _get_answer(self, call: TurnRequest, base: Program) -> Reply:
        """Get the role's final reply, using the longest prompt that the server accepts."""
        from evolve.proposers.team import react

        role = call.role
        own = BuiltinTools(
            holdout_filter=self.holdout_filter,
            lessons=lambda: self.lessons.current,
            score_draft=partial(self._try_draft, base),
        )
        tools: list[Any] = [react.wrap_function(getattr(own, name)) for name in TOOLS if name in role.tools]
        tools += [tool for server in self.servers if role.uses(server.name) for tool in server.tools]
        for scale in _SCALES:
            opening = self._build_opening(call, scale)
            if not scale or sum(len(message.text) for message in opening) <= self.phase.briefing.longest:
                filter_result = partial(self._filter_result, room=max(_SHORTEST_TURN, int(LONGEST_RESULT * scale)))
                try:
                    ask = partial(self._ask, role)
                    return await react.run_agent(opening, tools, role.tool_rounds, ask, filter_result)
                except TooLongError as error:
                    refusal = error
        raise refusal

    def _build_opening(self, call: TurnRequest, scale: float) -> list[Message]:
        """Build the first prompt of a turn."""
        from evolve.proposers.llm.signatures import format_role_messages

        inputs = self.phase.briefing.build_inputs(self.request, Step("edit"), (), scale)
        if call.role.gives != "score":  # It follows the parts that a provider caches.
            inputs["feedback"] = f"{inputs['feedback']}\n\n{self.direction}".rstrip()
        return format_role_messages(
            f"You are the {call.role.name} in a team that improves code toward a goal.\n{call.role.instructions}",
            describe_answer_form(call.role, call.choices, call.may_end),
            **inputs,
            team="\n\n".join(self._format_history(call.history, max(_SHORTEST_TURN, int(_LONGEST_TURN * scale)))),
            problem=call.problem,
        )

    def _format_history(self, turns: Sequence[Turn], room: int) -> Iterator[str]:
        """Yield the earlier turns as text. A draft's code is left out once another draft has been built on it."""
        for turn in turns:
            yield f"## {turn.role.name}\n{shorten(turn.text, room)}".rstrip()
            if turn.draft and not any(later.draft and later.base is turn.draft for later in turns):
                yield f"Its draft:\n{format_editable_code(self.request.project, turn.draft)}"

    async def _ask(self, role: Role, messages: Sequence[Message]) -> Reply:
        """Return the role's next stored reply, or else ask one of its models."""
        if stored := self._stored_replies[role.name]:
            return stored.popleft()
        request = self.request
        wanted = [role.model] if role.model else self.phase.models

        def choose(live: list[str]) -> str:
            return request.rng.choice(ModelRouter.select_models(live, wanted))

        async def ask(model: str) -> Reply | TooLongError:
            purpose = Purpose(kind=role.name, program=request.id, parent=request.parent.id)
            try:
                return await self.models.ask(model, messages, purpose)
            except TooLongError as error:  # It calls for a shorter prompt, not for another model.
                return error

        if isinstance(reply := await self.models.run_with_fallback(choose, ask), TooLongError):
            raise reply
        return reply

    def _filter_result(self, result: str, room: int) -> str:
        """Remove secrets and the holdout from a tool's result, and shorten it to `room` characters."""
        return shorten(self.holdout_filter.over(self.mask(result)), room)

    async def _try_draft(self, base: Program, code: str) -> str:
        """Score a draft for the `try_draft` tool, and describe the result."""
        request = self.request
        if not code.strip() and base is request.parent:
            return "The team has no draft yet. Give the code to try."
        try:
            draft = build_draft(Reply(text=code), request, base) if code.strip() else base
        except RejectedError as error:
            return f"The draft was not run. {error}"
        tried = await request.try_draft(draft) if request.try_draft else None
        if tried is None:
            return "The budget has no room for trying drafts."
        if tried.status == "ok":
            self._tried.append(tried)
        return describe_draft(tried, request.parent, self.phase.briefing.ranking)


def describe_answer_form(role: Role, choices: Sequence[Role], may_end: bool) -> str:
    """Tell a role how to answer. `choices` are the roles from which it must choose the next, if any."""
    named = [f"- {each.name}, who gives {each.gives}: {each.instructions.splitlines()[0]}" for each in choices]
    if may_end:
        named.append(f"- {DONE}: the latest draft is handed in.")
    handover = ['End with a line "Next: NAME", with one of these names:', *named] if len(named) > 1 else []
    return "\n".join([_FORMS[role.gives], *handover])


def parse_turn(reply: Reply, role: Role, names: Sequence[str], request: ProposalRequest, base: Program) -> Turn:
    """Parse a role's reply.

    Raises `RejectedError` with what the role should fix. If there are several `names`, the reply must choose one of
    them to go next.
    """
    named = [name.lower() for name in _NEXT.findall(reply.text)[-1:]] if len(names) > 1 else list(names)
    if not named and DONE in names and role.gives != "notes":  # Its draft or review is not thrown away for that.
        named = [DONE]
    if names and not set(named) & set(names):
        raise RejectedError(f'The answer must end with a line "Next: NAME", with one of {", ".join(names)}.')
    reply = replace(reply, text=_NEXT.sub(lambda found: "" if found[1].lower() in names else found[0], reply.text))
    if names and not reply.text.strip():
        reply = replace(reply, text="Go on.")
    parsed = parse_reply(reply.text)
    turn = Turn(role=role, text=parsed.bare.strip() or parsed.idea, base=base, next="".join(named))
    if role.gives == "code":
        draft = build_draft(reply, request, base)
        return replace(turn, text=draft.idea, draft=draft)
    if role.gives == "score":
        if (score := parse_score(reply)) is None:
            raise RejectedError('The answer has no line "Score: N", with N from 0 to 10.')
        return replace(turn, score=score)
    return turn


def build_draft(reply: Reply, request: ProposalRequest, base: Program) -> Program:
    """Splice the reply's code into `base`, and check it as a candidate is checked. Raises `RejectedError`."""
    sources = request.project.sources
    parsed = parse_code(reply)
    if not (code := extract_code(sources, base, parsed)):
        names = ", ".join(target.name or target.path for target in request.project.targets)
        cause = " It was cut off at the limit of tokens: raise `max_tokens`." if reply.cut_off else ""
        raise RejectedError(f"The answer holds no whole new version of {names}.{cause}")
    require_no_edit_elsewhere(request.project, base, code, parsed)
    spliced = splice(sources, base, code)
    left_out = describe_left_out_of_reply(request.project, base, code, parsed)
    draft = Program(
        id=request.id,
        parents=(request.parent.id,),
        targets=spliced.targets,
        helpers=spliced.helpers,
        idea=(parsed.idea + left_out).strip(),
    )
    check_for_cheats(sources, draft)
    return draft
