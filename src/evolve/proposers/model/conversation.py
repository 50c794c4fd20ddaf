"""Gets one proposal from one model: asks it, parses the reply, and has Aider apply any edit blocks."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evolve.database.programs import Exchange
from evolve.errors import AiderError, DSPyError, RejectedError
from evolve.program import Program
from evolve.proposers.base import Proposal, ProposalRequest
from evolve.proposers.llm.aider import environment
from evolve.proposers.llm.aider.client import Aider, AmbiguousEditError
from evolve.proposers.llm.reply import (
    Message,
    ParsedReply,
    Reply,
    TooLongError,
    convert_diffs,
    parse_code,
    parse_reply,
    shorten_at_a_word,
)
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.editable import list_search_views, render_editable_code
from evolve.proposers.model.edits import add_fenced_code, extract_code, require_no_edit_elsewhere, resolve_blocks
from evolve.proposers.model.left_out import describe_left_out_of_reply
from evolve.proposers.model.prompt import PromptBuilder
from evolve.proposers.model.steps import Step
from evolve.source.project import Project
from evolve.source.splice import splice
from evolve.text import shorten

if TYPE_CHECKING:
    from evolve.proposers.llm.signatures import Form

FAILED_BLOCKS_AT_FIRST, FAILED_BLOCKS_IN_A_ROW = 2, 4
"""How many replies without usable code make Evolve ask for whole functions instead.

The first number holds until one of the model's blocks has applied, and the second from then on.
"""
_TOKENS_TO_REASON = 1000
_SHORT_CODE = 800
"""A small model seldom gets an edit block right, so it writes code of up to so many characters afresh."""


@dataclass
class ReplyStyle:
    """What a run has found out about how to ask one model."""

    is_small: bool = False
    """Whether its name or its limit says that it is small, or its first replies were all unusable."""
    has_proposed: bool = False
    writes_blocks: bool = True
    tries_left: int = FAILED_BLOCKS_AT_FIRST
    """How many more replies may come without usable code before whole functions are asked for."""
    scale: float = 1.0
    """The scale, from 0 to 1, of the longest prompt that the model's server accepts."""


def is_small_model(model: str, output_limit: int | None = None) -> bool:
    """Tell whether a model has no room to reason, or is named for under five billion parameters, as `qwen3:1.7b` is."""
    if output_limit and output_limit < _TOKENS_TO_REASON:
        return True
    size = re.search(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([bm])(?![a-z\d])", model.lower())
    return size is not None and (float(size[1]) < 5 if size[2] == "b" else float(size[1]) >= 100)


class _NoEditsError(RejectedError):
    """The reply has no edit that applies, but it may have an idea for Aider to work from."""


class Editor:
    """Applies edit blocks through Aider. If Aider cannot be used, it warns once and sets `works` to false."""

    def __init__(self, notify: Callable[..., None]) -> None:
        self._notify = notify
        self._aider: Aider | None = None
        self._starting: asyncio.Task[None] | None = None
        self._can_start = True
        self.works = True

    async def __aenter__(self) -> None:
        try:
            self._aider = aider = Aider.acquire(await environment.build(self._notify))
        except AiderError as error:
            self._disable(error)
            return

        async def start_worker() -> None:
            try:
                await aider.start()
            except AiderError as error:
                self._can_start = False
                self._disable(error)

        self._starting = asyncio.create_task(start_worker())

    async def __aexit__(self, *exception: object) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        if self._aider:
            await self._aider.release()

    async def apply(self, project: Project, program: Program, parsed: ParsedReply) -> dict[str, str]:
        """Return the program's files with the reply's blocks applied. Raises `RejectedError` if one does not match."""
        sources = project.sources
        blocks = resolve_blocks(sources, program, parsed.blocks)
        for files in list_search_views(project, program):
            try:
                texts = await (await self._wait_for_aider()).apply(blocks, files)
                break
            except AiderError as error:
                self._disable(error)
                raise RejectedError("The reply holds edit blocks, and Aider is not there to apply them.") from error
            except AmbiguousEditError:
                raise
            except RejectedError as error:
                mismatch = error
        else:
            raise mismatch
        return add_fenced_code(sources, program, parsed, texts)

    async def build_prompt(self, instruction: str, files: Mapping[str, str]) -> list[Message] | None:
        """Return the messages that Aider would send to the model, or `None` if Aider is not available."""
        try:
            return await (await self._wait_for_aider()).build_prompt(instruction, files)
        except AiderError as error:
            self._disable(error)
            return None

    async def _wait_for_aider(self) -> Aider:
        """Return Aider once its worker has started. Raises `AiderError` if it is not available."""
        if self._starting:
            await asyncio.shield(self._starting)
        if self._aider is None or not self._can_start:
            raise AiderError("Aider is not available.")
        return self._aider

    def _disable(self, error: AiderError) -> None:
        """Stop using Aider, and warn the user once."""
        if self.works:
            self.works = False
            self._notify(f"{str(error).rstrip('.')}. The model is asked for whole functions instead.", warning=True)


@dataclass(kw_only=True)
class Conversation:
    """The one or two requests to a model that produce one proposal."""

    request: ProposalRequest
    step: Step
    briefing: PromptBuilder
    lessons: Sequence[str]
    models: ModelRouter
    model: str
    style: ReplyStyle
    editor: Editor
    aider_asks: bool
    """Whether the first request asks only for the idea, and Aider's prompt then asks for the edit."""
    stored_replies: list[Exchange]
    """The replies to this request that came before a resume. They are used before any new request is sent."""

    async def propose(self) -> Proposal:
        """Ask the model, and return its proposal. Raises `RejectedError` if no reply has usable code."""
        self._form: Form = "suggestion" if self.aider_asks else "blocks"
        if not self._wants_blocks() or (self.step.kind in ("rewrite", "rethink") and not self.aider_asks):
            self._form = "whole"
        reply = await self._ask_for_change()
        try:
            return await (
                self._ask_with_aider_prompt(reply, None)
                if self._form == "suggestion"
                else self._propose_from_reply(reply)
            )
        except _NoEditsError as failure:
            if self._form == "suggestion" or not self._wants_blocks() or reply.cut_off:
                raise
            return await self._ask_with_aider_prompt(reply, failure)

    @property
    def _shown_program(self) -> Program:
        """The program that the prompt shows as the code to improve."""
        return self.step.partner if self.step.kind == "repair" and self.step.partner else self.request.parent

    async def _ask_for_change(self) -> Reply:
        """Ask with the longest prompt that the server accepts, shortening it each time that it is refused."""
        scale = self.style.scale
        refused = None  # The length of the last prompt that was too long.
        while True:
            messages = self.briefing.build_messages(
                self.request, self.step, self._form, self.lessons, scale, is_brief=self.style.is_small
            )
            length = sum(len(message.text) for message in messages) + len(self.models.format_guidance())
            is_shorter = refused is None or length <= 0.75 * refused or (scale == 0 and length < refused)
            if is_shorter and (length <= self.briefing.longest or scale == 0):
                try:
                    reply = await self._ask(messages)
                except TooLongError as error:
                    refused, refusal = length, error
                else:
                    if refused and scale < self.style.scale:
                        self.style.scale = scale
                        self._notify(f"The prompt was too long for the model, and now has {length:,} characters.")
                    return reply
            if (
                scale == 0 and self._shown_program.parents
            ):  # Another parent may be shorter, so only this proposal fails.
                raise refusal
            if scale == 0:
                raise DSPyError(
                    f"{refusal}\nThat is with little more than the goal and the code. "
                    "Mark less code, or give the model a larger context."
                )
            scale = scale * 0.7 if scale > 1 / 256 else 0

    async def _ask(self, messages: Sequence[Message]) -> Reply:
        """Return the next stored reply, or else ask the model."""
        if self.stored_replies:
            exchange = self.stored_replies.pop(0)
            return Reply(text=exchange.reply, cut_off=exchange.cut_off)
        request = self.request
        partner = self.step.partner.id if self.step.partner else ""
        purpose = Purpose(kind=self.step.kind, program=request.id, parent=request.parent.id, partner=partner)
        return await self.models.ask(self.model, messages, purpose)

    async def _propose_from_reply(self, reply: Reply, idea: str = "") -> Proposal:
        """Turn a reply into a proposal. If that fails and the reply was cut off, say so in the error."""
        try:
            parsed = parse_code(reply)
            if not parsed.blocks and self.editor.works and (hunks := convert_diffs(parsed)):
                has_code = extract_code(self.request.project.sources, self._shown_program, replace(parsed, bare=""))
                parsed = parsed if has_code else replace(parsed, blocks=hunks)
            return await self._apply(parsed, idea or parsed.idea)
        except RejectedError as error:
            if reply.cut_off:
                raise RejectedError(f"{error}\nIt was cut off at the limit of tokens: raise `max_tokens`.") from error
            raise

    async def _apply(self, parsed: ParsedReply, idea: str) -> Proposal:
        """Build a proposal from the reply's edit blocks, or else from its whole definitions."""
        project = self.request.project
        names = ", ".join(target.name or target.path for target in project.targets)
        failures = ["The reply ends inside a SEARCH/REPLACE block."] if parsed.unfinished_block else []
        for base in self._list_quotable_programs() if parsed.blocks and not failures else ():
            try:
                code = await self.editor.apply(project, base, parsed)
            except RejectedError as error:
                failures.append(str(error))
                if isinstance(error, AmbiguousEditError):
                    break
            else:
                self.style.tries_left = FAILED_BLOCKS_IN_A_ROW
                return self._make_proposal(base, code, parsed, idea, "aider")
        code = {} if parsed.unfinished_block else extract_code(project.sources, self._shown_program, parsed)
        if self._form != "whole":
            self._count_reply_without_edits(is_usable=bool(code) and not parsed.blocks)
        if not code:
            no_code = f"The reply holds neither edit blocks nor a new version of {names}."
            raise _NoEditsError(failures[0] if failures else no_code)
        return self._make_proposal(self._shown_program, code, parsed, idea, "splice")

    def _count_reply_without_edits(self, *, is_usable: bool) -> None:
        """Stop asking for edit blocks if they keep failing, or if a small model ignores the request for them."""
        if is_usable and not self.style.is_small:
            self.style.tries_left = max(self.style.tries_left, FAILED_BLOCKS_AT_FIRST)
            return
        self.style.tries_left -= 1
        if self.style.tries_left <= 0 and is_usable:
            self.style.writes_blocks = False
        elif self.style.tries_left <= 0:
            self._switch_to_whole_code(
                f"The edits of {self.model} could not be applied, so it is asked for whole functions instead."
            )

    def _list_quotable_programs(self) -> list[Program]:
        """Return the programs that the prompt shows, and so that a SEARCH block may quote, likeliest first."""
        failed = [failure for failure in self.request.failures if failure.status == "failed"]
        return list(
            {program.id: program for program in (self._shown_program, self.request.parent, *failed[-1:])}.values()
        )

    def _make_proposal(
        self, base: Program, code: dict[str, str], parsed: ParsedReply, idea: str, applied_by: str
    ) -> Proposal:
        """Build the proposal for a reply's `code`, which is a change to `base`."""
        project, sources = self.request.project, self.request.project.sources
        require_no_edit_elsewhere(project, base, code, parsed)
        self.style.has_proposed = True
        partner = self.step.partner if self.step.kind == "crossover" else None
        idea = (shorten_at_a_word(idea) + describe_left_out_of_reply(project, base, code, parsed)).strip()
        if base is not self.request.parent:  # The loop splices into the parent, so it needs all that `base` changed.
            partner = base
            code = sources.whole(splice(sources, base, code))
        return Proposal(code=code, idea=idea, applied_by=applied_by, other_parents=(partner.id,) if partner else ())

    async def _ask_with_aider_prompt(self, first: Reply, failure: RejectedError | None) -> Proposal:
        """Ask again with Aider's own prompt, for edit blocks that carry out the idea of the `first` reply."""
        parsed = parse_reply(first.text)
        project = self.request.project
        change = (parsed.bare if parsed.idea in parsed.bare else f"{parsed.idea}\n\n{parsed.bare}").strip()
        problem = f"\n\nThat could not be applied as it stands. {failure}" if failure and parsed.blocks else ""
        change = shorten(change, self.briefing.longest // 4)
        instruction = f"The goal: {self.briefing.describe_goal(project)}\n\nMake this change:\n{change}{problem}"
        messages = await self.editor.build_prompt(instruction, render_editable_code(project, self._shown_program))
        if messages is None:
            raise failure or RejectedError("Aider is not there to ask for the edit.")
        try:
            reply = await self._ask(messages)
        except TooLongError as error:
            self._switch_to_whole_code("Aider's prompt is too long for the model, so it is asked for whole functions.")
            raise failure or error from None
        self._form = "blocks"
        try:
            return await self._propose_from_reply(reply, parsed.idea)
        except _NoEditsError as error:
            raise RejectedError(str(error)) from error

    def _wants_blocks(self) -> bool:
        rewrites = self.style.is_small and len(self._shown_program.code) <= _SHORT_CODE and not self.aider_asks
        return self.style.writes_blocks and self.editor.works and not rewrites

    def _switch_to_whole_code(self, notice: str) -> None:
        """Ask this model for whole functions from now on, and show `notice` once."""
        if self._wants_blocks():
            self.style.writes_blocks = False
            self.style.is_small |= not self.style.has_proposed
            self._notify(notice)

    def _notify(self, text: str) -> None:
        self.models.database.notify(text)
