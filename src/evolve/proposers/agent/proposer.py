"""The agent proposer: it starts a coding agent for each proposal, and charges what that cost.

It reads the code, and how that is scored, in its copy of the project.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from evolve.database.programs import Exchange, ProgramDatabase
from evolve.errors import AgentError, InvalidConfigError, RejectedError
from evolve.events import MAX_GUIDANCE, Answered, Requested, Unanswered
from evolve.masking import Mask
from evolve.program import Usage
from evolve.proposers.agent.presets import AgentReport
from evolve.proposers.agent.sandbox import AgentSandbox, Work
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.llm.reply import Reply, read
from evolve.proposers.llm.router import Spender
from evolve.proposers.model.prompt import Briefing
from evolve.proposers.model.steps import Step
from evolve.source.document import Document
from evolve.text import shortened


@dataclass(frozen=True, kw_only=True)
class AgentAnswer:
    said: str
    code: Mapping[str, str] = field(default_factory=dict)
    refusal: str | None = None
    """Why there is no code."""

    @classmethod
    def of(cls, said: str, changed: Mapping[str, bytes | None], credentials: Mask) -> "AgentAnswer":
        try:
            return cls(said=said, code={path: _text(path, content, credentials) for path, content in changed.items()})
        except (RejectedError, InvalidConfigError) as error:
            return cls(said=said, refusal=str(error))

    @classmethod
    def from_reply(cls, reply: str) -> "AgentAnswer":
        said, _, last = reply.rpartition("\n\n")
        return cls(said=said, **json.loads(last))

    def as_reply(self) -> str:
        """Its words for people, then one line for a resumed run."""
        return f"{self.said}\n\n{json.dumps({'code': self.code, 'refusal': self.refusal})}"

    def proposal(self) -> Proposal:
        if self.refusal:
            raise RejectedError(self.refusal)
        if not self.code:
            words = f"It said: {shortened(self.said, 500)}" if self.said else "It printed nothing."
            raise RejectedError(f"The agent changed no file that holds a target. {words}")
        try:
            idea = read(self.said).idea
        except RejectedError:
            idea = ""
        return Proposal(code=self.code, idea=idea, applied_by="agent")


def _text(path: str, content: bytes | None, credentials: Mask) -> str:
    if content is None:
        raise RejectedError(f"The agent removed {path}, or left something there that is not a source file.")
    if credentials.in_bytes(content) != content:
        raise RejectedError(f"The agent wrote its credential into {path}, so its change was dropped.")
    return Document(path, content).text()


_RULES = """\
Edit the files in place. Only those parts are kept, with any new top-level functions, constants and imports that they \
use: every other change is dropped. Keep their names and signatures, and Evolve's decorators and markers.
Your version is scored elsewhere afterwards, so do not run Evolve. Nobody can answer a question.
Make one promising change, and say in a sentence what it is."""


def prompt_for(request: ProposalRequest, briefing: Briefing) -> str:
    """It starts with plain words, since an agent may take a leading `-`, `/` or `!` for a flag or a command."""
    project = request.project
    targets = "".join(f"\n- {f'`{each.name}` in' if each.name else 'all of'} {each.path}" for each in project.targets)
    reading = ", ".join([project.command.script, *briefing.context_files])
    guidance = shortened("\n- ".join(request.guidance), MAX_GUIDANCE)
    parts = [
        f"Improve these parts of the project in the current folder:{targets}",
        f"The goal:\n{briefing.goal(project)}",
        f"To see how they are used and scored, read {reading}.",
        shortened("\n\n".join(briefing.feedback(request, Step("edit"), 1)), briefing.longest),
        guidance and f"Follow this guidance from the code's owner, the last most of all:\n- {guidance}",
        _RULES,
    ]
    return "\n\n".join(filter(None, parts)).replace("\0", "").encode(errors="replace").decode()


FAILURES_IN_A_ROW = 3
_LONGEST_REPLY, _LONGEST_COMPLAINT = 20_000, 1_000
_NO_COST = 'reported no cost. A command of your own does so by printing JSON, such as {"total_cost_usd": 0.01}.'
_UNREPORTED = Usage(requests=1, cost_usd=None)


class AgentProposer(Proposer):
    def __init__(
        self,
        sandbox: AgentSandbox,
        database: ProgramDatabase,
        limiter: Spender,
        *,
        briefing: Callable[[], Briefing],
        max_cost: float | None,
        mask: Mask,
    ) -> None:
        self._sandbox, self._agent, self._database, self._limiter = sandbox, sandbox.agent, database, limiter
        self._briefing, self._max_cost, self._mask = briefing, max_cost, mask
        self._failures = 0

    async def __aenter__(self) -> "AgentProposer":
        await self._sandbox.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sandbox.close()

    async def propose(self, request: ProposalRequest) -> Proposal:
        if paid_for := self._database.exchanges(request.id):
            return AgentAnswer.from_reply(paid_for[0].reply).proposal()
        asked = self._database.tally.seconds()
        async with self._limiter.proposing():
            reply = await self._limiter.spend(lambda: self._ask(request, asked))
        return AgentAnswer.from_reply(reply.text).proposal()

    async def _ask(self, request: ProposalRequest, asked: float) -> Reply:
        database, prompt = self._database, self._mask(prompt_for(request, self._briefing()))
        waited = round(database.tally.seconds() - asked, 6)
        dollars = None if self._max_cost is None else max(0.0, self._limiter.dollars_left())
        with database.requesting(Requested(model=self._agent.name, kind="agent", program=request.id)) as (number, _):
            async with self._sandbox.work(request.parent, prompt, dollars) as work:
                return self._keep(request, prompt, work, waited, number)

    def _keep(self, request: ProposalRequest, prompt: str, work: Work, waited: float, number: int) -> Reply:
        report = self._agent.preset.read(work.output, work.log)
        said, failure = self._fit(report.said, _LONGEST_REPLY), self._failure(work, report)
        answer = (
            AgentAnswer(said=said, refusal=failure)
            if failure
            else AgentAnswer.of(said, work.changed, self._sandbox.mask)
        )
        reply = answer.as_reply()
        if failure and not report.usage:  # One answer of unknown cost would make the run's whole cost unknown.
            self._database.record(Unanswered(request=number, timed_out=work.ending.timed_out))
        else:
            answered = Answered(
                program=request.id,
                parent=request.parent.id,
                model=self._agent.name,
                kind="agent",
                usage=report.usage or _UNREPORTED,
                seconds=work.ending.seconds,
                waited=waited,
                request=number,
            )
            self._database.record_answer(answered, Exchange(prompt=prompt, reply=reply, kind=answered.kind))
            if self._max_cost is not None and answered.usage.cost_usd is None:
                self._database.notify(f"The agent {self._agent.name} {_NO_COST}", warning=True)
        self._failures = self._failures + 1 if failure else 0
        if self._failures >= FAILURES_IN_A_ROW:
            remedy = "Check `agent`, `agent_env` and `agent_timeout`; `--resume` then goes on with this run."
            raise AgentError(f"{FAILURES_IN_A_ROW} proposals in a row failed. {failure}\n{remedy}")
        if failure and self._failures == 1:
            self._database.notify(failure, warning=True)
        return Reply(text=reply)

    def _failure(self, work: Work, report: AgentReport) -> str | None:
        ending, name = work.ending, self._agent.name
        if ending.timed_out:
            cause = f"The agent {name} was stopped after {self._agent.timeout:g} s (`agent_timeout`)."
        elif ending.error or report.failed:
            cause = f"The agent {name} failed. {ending.error or ''}".strip()
        else:
            return None
        words = (self._fit(text, _LONGEST_COMPLAINT) for text in (report.said, ending.output))
        return " ".join([cause, *filter(None, words)])

    def _fit(self, text: str, limit: int) -> str:
        return shortened(self._mask(self._sandbox.mask(text)).strip(), limit).encode(errors="replace").decode()
