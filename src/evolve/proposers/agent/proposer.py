"""The agent proposer: it starts the agent once for each proposal, charges what that reports, and stores its answer."""

from collections.abc import Callable

from evolve.database.programs import Exchange, ProgramDatabase
from evolve.errors import AgentError
from evolve.events import Answered, Requested, Unanswered
from evolve.masking import Mask
from evolve.model.reply import Reply
from evolve.program import Usage
from evolve.proposers.agent.answer import Answer
from evolve.proposers.agent.prompt import prompt_for
from evolve.proposers.agent.reports import Report
from evolve.proposers.agent.sandbox import AgentSandbox, Work
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.model.models import Spender
from evolve.proposers.model.prompt import Briefing
from evolve.wording import shortened

FAILURES_IN_A_ROW = 3
_LONGEST_REPLY, _LONGEST_COMPLAINT = 20_000, 1_000
_NO_COST = 'reported no cost. A command of your own does so by printing JSON, such as {"total_cost_usd": 0.01}.'
_UNREPORTED = Usage(requests=1, cost_usd=None)


class AgentProposer(Proposer):
    def __init__(
        self,
        sandbox: AgentSandbox,
        database: ProgramDatabase,
        purse: Spender,
        *,
        briefing: Callable[[], Briefing],
        max_cost: float | None,
        mask: Mask,
    ) -> None:
        self._sandbox, self._agent, self._database, self._purse = sandbox, sandbox.agent, database, purse
        self._briefing, self._max_cost, self._mask = briefing, max_cost, mask
        self._failures = 0

    async def __aenter__(self) -> "AgentProposer":
        await self._sandbox.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sandbox.close()

    async def propose(self, request: ProposalRequest) -> Proposal:
        if paid_for := self._database.exchanges(request.id):
            return Answer.from_reply(paid_for[0].reply).proposal()
        asked = self._database.tally.seconds()
        async with self._purse.proposing():
            reply = await self._purse.spend(lambda: self._ask(request, asked))
        return Answer.from_reply(reply.text).proposal()

    async def _ask(self, request: ProposalRequest, asked: float) -> Reply:
        database, prompt = self._database, self._mask(prompt_for(request, self._briefing()))
        waited = round(database.tally.seconds() - asked, 6)
        dollars = None if self._max_cost is None else max(0.0, self._purse.dollars_left())
        with database.requesting(Requested(model=self._agent.name, kind="agent", program=request.id)) as (number, _):
            async with self._sandbox.work(request.parent, prompt, dollars) as work:
                return self._keep(request, prompt, work, waited, number)

    def _keep(self, request: ProposalRequest, prompt: str, work: Work, waited: float, number: int) -> Reply:
        report = self._agent.preset.read(work.output, work.log)
        said, failure = self._fit(report.said, _LONGEST_REPLY), self._failure(work, report)
        answer = Answer(said=said, refusal=failure) if failure else Answer.of(said, work.changed, self._sandbox.mask)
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

    def _failure(self, work: Work, report: Report) -> str | None:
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
