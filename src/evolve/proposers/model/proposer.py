"""The model proposer: it picks a kind of step and a model for each proposal, and learns from how they fare."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from evolve.program import UNPAID, Program, Usage
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.llm.router import ModelRouter
from evolve.proposers.model.conversation import Conversation, Editor, ReplyStyle
from evolve.proposers.model.lessons import Lessons
from evolve.proposers.model.steps import Bandit, Phase, Step, Steps, phase_at

_WORTH_OF_BEATING_THE_PARENT = 0.3
"""Where a new best is worth 1."""


class ModelProposer(Proposer):
    def __init__(
        self,
        models: ModelRouter,
        phases: Sequence[Phase],
        lessons: Lessons,
        *,
        progress: Callable[[], float] = float,
        aider_asks: bool = False,
    ) -> None:
        self._models = models
        self._database = models.database
        self._phases, self._progress = phases, progress
        self._phase: Phase | None = None
        self._briefing = phases[0].briefing
        self._lessons = lessons
        self._aider_asks = aider_asks
        self._steps = Steps()
        self._model_bandit = Bandit()
        self._habits: dict[str, ReplyStyle] = defaultdict(ReplyStyle)
        self._editor = Editor(self._database.notify)

    async def __aenter__(self) -> "ModelProposer":
        async with AsyncExitStack() as parts:
            await parts.enter_async_context(self._editor)
            await parts.enter_async_context(self._models)
            self._briefing.prepare()
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._parts.aclose()

    async def propose(self, request: ProposalRequest) -> Proposal:
        phase = self._current_phase()
        earlier = self._database.answers(request.id)  # There are some only after a resume.
        paid_for = self._database.exchanges(request.id)
        step = (
            Step(earlier[0].kind, self._database.get(earlier[0].partner))
            if earlier
            else self._steps.choose(request, phase.kinds)
        )

        def choose(live: list[str]) -> str:
            is_bound = earlier and earlier[0].model in live
            wanted = ModelRouter.among(live, phase.models)
            return earlier[0].model if is_bound else self._model_bandit.choose(wanted, request.rng)

        async def converse(model: str) -> Proposal:
            conversation = Conversation(
                request=request,
                step=step,
                briefing=phase.briefing,
                lessons=self._lessons.current,
                models=self._models,
                model=model,
                habits=self._habits[model],
                editor=self._editor,
                aider_asks=self._aider_asks,
                paid_for=paid_for,
            )
            with self._model_bandit.pulling(model):
                return await conversation.proposal()

        with self._steps.bandit.pulling(step.kind):
            async with self._models.limiter.proposing():
                if not earlier:
                    await self._lessons.refresh(self._briefing.goal(request.project), self._briefing.longest)
                return await self._models.with_one(choose, converse)

    def _current_phase(self) -> Phase:
        phase = phase_at(self._phases, self._progress())
        if phase is not self._phase and phase.name:
            self._database.notify(f"Stage {self._phases.index(phase) + 1} of {len(self._phases)}: {phase.name}.")
        self._phase = phase
        return phase

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        if program.applied_by in UNPAID:
            return
        self._steps.note(best=best)
        self._lessons.note(program, parent)
        if answers := self._database.answers(program.id):
            ranking = self._briefing.ranking
            is_better = program.status == "ok" and parent and not ranking.covers(parent.metrics, program.metrics)
            gain = 1 if best else _WORTH_OF_BEATING_THE_PARENT if is_better else 0
            usage = sum((answer.usage for answer in answers), Usage())
            self._steps.bandit.learn(answers[-1].kind, gain, usage)
            self._model_bandit.learn(answers[-1].model, gain, usage)
