"""The agent proposer, which starts a coding agent for each proposal and charges its cost to the run.

The agent reads the code, and how it is scored, in its own copy of the project.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from evolve.database.programs import Exchange, ProgramDatabase
from evolve.errors import AgentError, InvalidConfigError, RejectedError
from evolve.events import Answered, Requested, Unanswered, fit_guidance
from evolve.masking import Mask
from evolve.program import Usage
from evolve.proposers.agent.presets import AgentReport
from evolve.proposers.agent.sandbox import AgentOutput, AgentSandbox
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.llm.reply import Reply, parse_reply
from evolve.proposers.llm.router import Spender
from evolve.proposers.model.feedback import format_feedback
from evolve.proposers.model.left_out import describe_left_out_of_files
from evolve.proposers.model.prompt import PromptBuilder
from evolve.proposers.model.steps import Directions, Step
from evolve.source.document import Document
from evolve.source.outside_changes import require_unused_changes
from evolve.source.splice import splice
from evolve.text import shorten

_FEEDBACK_CHARACTERS = 40_000
"""Some agents take their prompt as an argument, whose length the system limits."""
_RULES = """\
Edit the files in place. Only those parts are kept, with any new top-level functions, constants and imports that they \
use. Nothing else in the project changes, so a version that relies on your edits to another file is rejected.
Keep the parts' names and signatures, and Evolve's decorators and markers.
Your version is scored elsewhere afterwards, so do not run Evolve. Nobody can answer a question.
Make one promising change, and say in a sentence what it is."""

FAILURES_IN_A_ROW = 3
_LONGEST_REPLY, _LONGEST_ERROR = 20_000, 1_000
_NO_COST = 'reported no cost. A command of your own does so by printing JSON, such as {"total_cost_usd": 0.01}.'
_UNREPORTED = Usage(requests=1, cost_usd=None)


class AgentProposer(Proposer):
    """Has a coding agent edit a copy of the project for each proposal."""

    def __init__(
        self,
        sandbox: AgentSandbox,
        database: ProgramDatabase,
        limiter: Spender,
        *,
        briefing: Callable[[], PromptBuilder],
        max_cost: float | None,
        mask: Mask,
    ) -> None:
        self._sandbox, self._agent, self._database, self._limiter = sandbox, sandbox.agent, database, limiter
        self._briefing, self._max_cost, self._mask = briefing, max_cost, mask
        self._failures = 0
        self._directions = Directions()

    async def __aenter__(self) -> "AgentProposer":
        await self._sandbox.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sandbox.close()

    async def propose(self, request: ProposalRequest) -> Proposal:
        """Run the agent, and propose its changes. After a resume, use the stored answer if there is one."""
        if stored := self._database.exchanges(request.id):
            return AgentAnswer.from_reply(stored[0].reply).to_proposal()
        asked = self._database.tally.seconds()
        with self._directions.take() as direction:
            async with self._limiter.proposing():
                reply = await self._limiter.spend(lambda: self._run_agent(request, direction, asked))
        return AgentAnswer.from_reply(reply.text).to_proposal()

    async def _run_agent(self, request: ProposalRequest, direction: str, asked: float) -> Reply:
        """Run the agent once, and record the request and its outcome."""
        database = self._database
        prompt = self._mask(build_prompt(request, self._briefing(), direction))
        waited = round(database.tally.seconds() - asked, 6)
        dollars = None if self._max_cost is None else max(0.0, self._limiter.dollars_left())
        with database.requesting(Requested(model=self._agent.name, kind="agent", program=request.id)) as (number, _):
            async with self._sandbox.run(request.parent, prompt, dollars) as work:
                return self._record_output(request, prompt, work, waited, number)

    def _record_output(
        self, request: ProposalRequest, prompt: str, work: AgentOutput, waited: float, number: int
    ) -> Reply:
        """Record the agent's answer and usage, and return the stored reply.

        Raises `AgentError` after `FAILURES_IN_A_ROW` failures in a row.
        """
        report = self._agent.preset.read(work.output, work.log)
        said = self._clean_text(report.message, _LONGEST_REPLY)
        failure = self._describe_failure(work, report)
        answer = (
            AgentAnswer(message=said, refusal=failure)
            if failure
            else AgentAnswer.from_changes(said, work.changed, self._sandbox.mask)
        )
        if answer.code and (refusal := _find_lost_edit(request, answer.code, work.changed_elsewhere)):
            answer = AgentAnswer(message=said, refusal=self._clean_text(refusal, _LONGEST_ERROR))
        elif answer.code:
            shown = self._sandbox.holdout_filter
            left_out = describe_left_out_of_files(shown, request.parent, answer.code, work.changed_elsewhere)
            answer = replace(answer, left_out=self._mask(self._sandbox.mask(left_out)))
        reply = answer.to_reply()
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

    def _describe_failure(self, work: AgentOutput, report: AgentReport) -> str | None:
        """Say why the agent failed, or return `None` if it did not."""
        ending, name = work.ending, self._agent.name
        if ending.timed_out:
            cause = f"The agent {name} was stopped after {self._agent.timeout:g} s (`agent_timeout`)."
        elif ending.error or report.failed:
            cause = f"The agent {name} failed. {ending.error or ''}".strip()
        else:
            return None
        words = (self._clean_text(text, _LONGEST_ERROR) for text in (report.message, ending.output))
        return " ".join([cause, *filter(None, words)])

    def _clean_text(self, text: str, limit: int) -> str:
        """Mask the secrets in an agent's text, shorten it to `limit` characters, and replace invalid characters."""
        return shorten(self._mask(self._sandbox.mask(text)).strip(), limit).encode(errors="replace").decode()


@dataclass(frozen=True, kw_only=True)
class AgentAnswer:
    """The agent's message, and the files that it changed. It is stored as the request's reply."""

    message: str
    code: Mapping[str, str] = field(default_factory=dict)
    refusal: str | None = None
    """Why there is no code."""
    left_out: str = ""
    """A note on the agent's changes that are not kept."""

    @classmethod
    def from_changes(cls, said: str, changed: Mapping[str, bytes | None], credentials: Mask) -> "AgentAnswer":
        """Build an answer from the changed files. If one of them cannot be used, the answer is a refusal."""
        try:
            return cls(
                message=said, code={path: _decode_file(path, content, credentials) for path, content in changed.items()}
            )
        except (RejectedError, InvalidConfigError) as error:
            return cls(message=said, refusal=str(error))

    @classmethod
    def from_reply(cls, reply: str) -> "AgentAnswer":
        """Read an answer back from the text that `to_reply` wrote."""
        said, _, last = reply.rpartition("\n\n")
        return cls(message=said, **json.loads(last))

    def to_reply(self) -> str:
        """Return the text to store: the agent's message, then one line of JSON for a resumed run."""
        fields = {"code": self.code, "refusal": self.refusal, "left_out": self.left_out}
        return f"{self.message}\n\n{json.dumps(fields)}"

    def to_proposal(self) -> Proposal:
        """Return the proposal. Raises `RejectedError` if the agent failed or changed nothing."""
        if self.refusal:
            raise RejectedError(self.refusal)
        if not self.code:
            words = f"It said: {shorten(self.message, 500)}" if self.message else "It printed nothing."
            raise RejectedError(f"The agent changed no file that holds a target. {words}")
        try:
            idea = parse_reply(self.message).idea
        except RejectedError:
            idea = ""
        return Proposal(code=self.code, idea=(idea + self.left_out).strip(), applied_by="agent")


def _find_lost_edit(
    request: ProposalRequest, code: Mapping[str, str], elsewhere: Mapping[str, tuple[str, str]]
) -> str | None:
    """Say why the new `code` cannot be scored, if it uses an edit to a file without targets."""
    if not elsewhere:
        return None
    old, new = ({path: texts[side] for path, texts in elsewhere.items()} for side in (0, 1))
    try:
        child = splice(request.project.sources, request.parent, code)
        helpers = [text for texts in child.helpers.values() for text in texts]
        require_unused_changes([child.code, *helpers], old, new, [each.text for each in request.project.scoring])
    except RejectedError as error:
        return str(error)
    return None


def _decode_file(path: str, content: bytes | None, credentials: Mask) -> str:
    """Return the text of a changed file. Raises `RejectedError` if it is gone or holds the agent's credential."""
    if content is None:
        raise RejectedError(f"The agent removed {path}, or left something there that is not a source file.")
    if credentials.in_bytes(content) != content:
        raise RejectedError(f"The agent wrote its credential into {path}, so its change was dropped.")
    return Document(path, content).text()


def build_prompt(request: ProposalRequest, briefing: PromptBuilder, direction: str = "") -> str:
    """Build the agent's prompt.

    It starts with plain words, since an agent may take a leading `-`, `/` or `!` for a flag or a command.
    """
    project = request.project
    targets = "".join(f"\n- {f'`{each.name}` in' if each.name else 'all of'} {each.path}" for each in project.targets)
    to_read = ", ".join([project.command.script, *briefing.context_files])
    guidance = "\n- ".join(fit_guidance(request.guidance))
    parts = [
        f"Improve these parts of the project in the current folder:{targets}",
        f"The goal:\n{briefing.describe_goal(project)}",
        f"To see how they are used and scored, read {to_read}.",
        *project.remarks,
        format_feedback(request, Step("edit"), (), min(briefing.longest, _FEEDBACK_CHARACTERS)),
        direction,
        guidance and f"Follow this guidance from the code's owner, the last most of all:\n- {guidance}",
        _RULES,
    ]
    return "\n\n".join(filter(None, parts)).replace("\0", "").encode(errors="replace").decode()
