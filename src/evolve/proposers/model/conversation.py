"""One proposal from one model: ask, read the reply, and have Aider apply it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evolve.database.programs import Exchange
from evolve.errors import AiderError, DSPyError, RejectedError
from evolve.program import Program
from evolve.proposers.base import Proposal, ProposalRequest
from evolve.proposers.llm.aider import environment
from evolve.proposers.llm.aider.client import Aider
from evolve.proposers.llm.reply import Message, Reading, Reply, TooLongError, read, read_code
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.edits import blocks_for, code_for, fenced_python
from evolve.proposers.model.prompt import Briefing, editable, views
from evolve.proposers.model.steps import Step
from evolve.source.project import Project
from evolve.source.splice import splice

if TYPE_CHECKING:
    from evolve.proposers.llm.signatures import Form


class Editor:
    def __init__(self, notify: Callable[..., None]) -> None:
        self._notify = notify
        self._aider: Aider | None = None
        self._warming: asyncio.Task[None] | None = None
        self._has_started = True
        self.works = True

    async def __aenter__(self) -> None:
        try:
            self._aider = aider = Aider.borrowed(await environment.build(self._notify))
        except AiderError as error:
            self._go_without(error)
            return

        async def warm() -> None:
            try:
                await aider.start()
            except AiderError as error:
                self._has_started = False
                self._go_without(error)

        self._warming = asyncio.create_task(warm())

    async def __aexit__(self, *exception: object) -> None:
        if self._warming:
            self._warming.cancel()
            await asyncio.gather(self._warming, return_exceptions=True)
        if self._aider:
            await self._aider.give_back()

    async def apply(self, project: Project, program: Program, reading: Reading) -> dict[str, str]:
        """The program's files with the reply's blocks applied. Raises `RejectedError` if one does not match."""
        sources = project.sources
        blocks = blocks_for(sources, program, reading.blocks)
        for files in views(project, program):
            try:
                texts = await (await self._ready()).apply(blocks, files)
                break
            except AiderError as error:
                self._go_without(error)
                raise RejectedError("The reply holds edit blocks, and Aider is not there to apply them.") from error
            except RejectedError as error:
                mismatch = error
        else:
            raise mismatch
        beside = fenced_python(sources, reading)
        python = {target.path for target in sources.targets} - {t.path for t in sources.targets if t.kind == "text"}
        return {path: beside + text if path in python else text for path, text in texts.items()}

    async def prompt(self, instruction: str, files: Mapping[str, str]) -> list[Message] | None:
        """What Aider would ask the model, or `None` if it is not there."""
        try:
            return await (await self._ready()).prompt(instruction, files)
        except AiderError as error:
            self._go_without(error)
            return None

    async def _ready(self) -> Aider:
        if self._warming:
            await asyncio.shield(self._warming)
        if self._aider is None or not self._has_started:
            raise AiderError("Aider is not available.")
        return self._aider

    def _go_without(self, error: AiderError) -> None:
        if self.works:
            self.works = False
            self._notify(f"{str(error).rstrip('.')}. The model is asked for whole functions instead.", warning=True)


FAILED_BLOCKS_AT_FIRST, FAILED_BLOCKS_IN_A_ROW = 2, 4


@dataclass
class ReplyStyle:
    """What a run has found out about one model."""

    writes_blocks: bool = True
    has_written_blocks: bool = False
    tries_left: int = FAILED_BLOCKS_AT_FIRST
    scale: float = 1.0
    """Of the longest prompt that its server takes."""


class _NoEditsError(RejectedError):
    """The reply brought no edit that applies, but it may have brought an idea for Aider to work from."""


@dataclass(kw_only=True)
class Conversation:
    request: ProposalRequest
    step: Step
    briefing: Briefing
    lessons: Sequence[str]
    models: ModelRouter
    model: str
    habits: ReplyStyle
    editor: Editor
    aider_asks: bool
    """Whether the first request brings only the idea."""
    paid_for: list[Exchange]
    """Replies that came before a resume."""

    async def proposal(self) -> Proposal:
        self._form: Form = "suggestion" if self.aider_asks else "blocks"
        if not self._wants_blocks() or (self.step.kind in ("rewrite", "rethink") and not self.aider_asks):
            self._form = "whole"
        reply = await self._suggest()
        try:
            return await (self._have_aider_ask(reply, None) if self._form == "suggestion" else self._edit(reply))
        except _NoEditsError as failure:
            if self._form == "suggestion" or not self._wants_blocks() or reply.cut_off:
                raise
            return await self._have_aider_ask(reply, failure)

    @property
    def _shown(self) -> Program:
        return self.step.partner if self.step.kind == "repair" and self.step.partner else self.request.parent

    async def _suggest(self) -> Reply:
        """Ask with the longest prompt that the server takes."""
        scale, refused = self.habits.scale, None
        while True:
            messages = self.briefing.messages(self.request, self.step, self._form, self.lessons, scale)
            length = sum(len(message.text) for message in messages) + len(self.models.guidance())
            is_shorter = refused is None or length <= 0.75 * refused or (scale == 0 and length < refused)
            if is_shorter and (length <= self.briefing.longest or scale == 0):
                try:
                    reply = await self._ask(messages)
                except TooLongError as error:
                    refused, refusal = length, error
                else:
                    if refused and scale < self.habits.scale:
                        self.habits.scale = scale
                        self._notify(f"The prompt was too long for the model, and now has {length:,} characters.")
                    return reply
            if scale == 0 and self._shown.parents:
                raise refusal
            if scale == 0:
                raise DSPyError(
                    f"{refusal}\nThat is with little more than the goal and the code. "
                    "Mark less code, or give the model a larger context."
                )
            scale = scale / 2 if scale > 1 / 64 else 0

    async def _ask(self, messages: Sequence[Message]) -> Reply:
        if self.paid_for:
            exchange = self.paid_for.pop(0)
            return Reply(text=exchange.reply, cut_off=exchange.cut_off)
        request, partner = self.request, self.step.partner.id if self.step.partner else ""
        purpose = Purpose(kind=self.step.kind, program=request.id, parent=request.parent.id, partner=partner)
        return await self.models.ask(self.model, messages, purpose)

    async def _edit(self, reply: Reply, idea: str = "") -> Proposal:
        try:
            reading = read_code(reply)
            return await self._apply(reading, idea or reading.idea)
        except RejectedError as error:
            if reply.cut_off:
                raise RejectedError(f"{error}\nIt was cut off at the limit of tokens: raise `max_tokens`.") from error
            raise

    async def _apply(self, reading: Reading, idea: str) -> Proposal:
        project = self.request.project
        names = ", ".join(target.name or target.path for target in project.targets)
        failures = ["The reply ends inside a SEARCH/REPLACE block."] * reading.unfinished_block
        for base in self._quotable() if reading.blocks and not failures else ():
            try:
                code = await self.editor.apply(project, base, reading)
            except RejectedError as error:
                failures.append(str(error))
            else:
                self.habits.tries_left, self.habits.has_written_blocks = FAILED_BLOCKS_IN_A_ROW, True
                return self._proposal(base, code, idea, "aider")
        code = {} if reading.unfinished_block else code_for(project.sources, self._shown, reading)
        if self._form != "whole" and (reading.blocks or not code or not self.habits.has_written_blocks):
            self.habits.tries_left -= 1
            if self.habits.tries_left <= 0:
                self._ask_for_whole_code(f"{self.model} writes no edit blocks that apply")
        if not code:
            raise _NoEditsError([*failures, f"The reply holds neither edit blocks nor a new version of {names}."][0])
        return self._proposal(self._shown, code, idea, "splice")

    def _quotable(self) -> list[Program]:
        """The versions that the prompt shows, and so that a SEARCH may quote, likeliest first."""
        failed = [failure for failure in self.request.failures if failure.status == "failed"]
        return list({program.id: program for program in (self._shown, self.request.parent, *failed[-1:])}.values())

    def _proposal(self, base: Program, code: dict[str, str], idea: str, applied_by: str) -> Proposal:
        partner = self.step.partner if self.step.kind == "crossover" else None
        if base is not self.request.parent:  # The loop splices into the parent, so it needs all that `base` changed.
            sources, partner = self.request.project.sources, base
            code = sources.whole(splice(sources, base, code))
        return Proposal(code=code, idea=idea, applied_by=applied_by, other_parents=(partner.id,) if partner else ())

    async def _have_aider_ask(self, first: Reply, failure: RejectedError | None) -> Proposal:
        reading, project = read(first.text), self.request.project
        wish = f"{reading.idea}\n\n{reading.bare}".strip() if reading.idea not in reading.bare else reading.bare.strip()
        problem = f"\n\nThat could not be applied as it stands. {failure}" if failure and reading.blocks else ""
        instruction = f"The goal: {self.briefing.goal(project)}\n\nMake this change:\n{wish[:20_000]}{problem}"
        messages = await self.editor.prompt(instruction, editable(project, self._shown))
        if messages is None:
            raise failure or RejectedError("Aider is not there to ask for the edit.")
        try:
            reply = await self._ask(messages)
        except TooLongError as error:
            self._ask_for_whole_code("Aider's prompt is too long for the model")
            raise failure or error from None
        self._form = "blocks"
        try:
            return await self._edit(reply, reading.idea)
        except _NoEditsError as error:
            raise RejectedError(str(error)) from error

    def _wants_blocks(self) -> bool:
        return self.habits.writes_blocks and self.editor.works

    def _ask_for_whole_code(self, why: str) -> None:
        if self._wants_blocks():
            self.habits.writes_blocks = False
            self._notify(f"{why}. The model is asked for whole functions instead.")

    def _notify(self, text: str) -> None:
        self.models.database.notify(text)
