"""The proposer that asks a model for each proposal."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from evolve.program import UNPAID, Program, Usage
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.llm.router import ModelRouter
from evolve.proposers.model.conversation import Conversation, Editor, ReplyStyle, is_small_model
from evolve.proposers.model.lessons import Lessons
from evolve.proposers.model.steps import Bandit, Phase, Step, StepChooser, find_phase

_REWARD_FOR_BEATING_PARENT = 0.3
"""The bandit's reward for a child that improves on its parent. A new best program earns 1."""


class ModelProposer(Proposer):
    """Chooses a kind of step and a model for each proposal, and favours the models that have improved the code."""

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
        self._steps = StepChooser(self._briefing.ranking)
        self._model_bandit = Bandit()
        self._styles: dict[str, ReplyStyle] = {}
        self._editor = Editor(self._database.notify)

    async def __aenter__(self) -> "ModelProposer":
        async with AsyncExitStack() as parts:
            await parts.enter_async_context(self._editor)
            await parts.enter_async_context(self._models)
            self._briefing.validate()
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._parts.aclose()

    async def propose(self, request: ProposalRequest) -> Proposal:
        """Ask a model for a proposal. After a resume, reuse the step, model and replies that the request had."""
        phase = self._update_phase()
        earlier = self._database.answers(request.id)  # There are some only after a resume.
        stored_replies = self._database.exchanges(request.id)
        chosen = (
            Step(earlier[0].kind, self._database.get(earlier[0].partner))
            if earlier
            else self._steps.choose(request, phase.kinds)
        )

        def choose(live: list[str]) -> str:
            must_keep_model = earlier and earlier[0].model in live
            wanted = ModelRouter.select_models(live, phase.models)
            return earlier[0].model if must_keep_model else self._model_bandit.choose(wanted, request.rng)

        async def ask_model(model: str) -> Proposal:
            is_small = is_small_model(model, self._models.get_output_limit(model))
            conversation = Conversation(
                request=request,
                step=step,
                briefing=phase.briefing,
                lessons=self._lessons.current,
                models=self._models,
                model=model,
                style=self._styles.setdefault(model, ReplyStyle(is_small=is_small)),
                editor=self._editor,
                aider_asks=self._aider_asks,
                stored_replies=stored_replies,
            )
            with self._model_bandit.track_in_flight(model):
                return await conversation.propose()

        with self._steps.direct(chosen) as step:
            async with self._models.limiter.proposing():
                if not earlier:
                    await self._lessons.refresh(self._briefing.describe_goal(request.project), self._briefing.longest)
                return await self._models.run_with_fallback(choose, ask_model)

    def _update_phase(self) -> Phase:
        """Return the phase for the share of the budget that is spent, and announce it if it is new."""
        phase = find_phase(self._phases, self._progress())
        if phase is not self._phase and phase.name:
            self._database.notify(f"Phase {self._phases.index(phase) + 1} of {len(self._phases)}: {phase.name}.")
        self._phase = phase
        return phase

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Reward the model that produced a program, and record it for the lessons."""
        if program.applied_by in UNPAID:
            return
        self._steps.record(program, best=best)
        self._lessons.record(program, parent)
        if answers := self._database.answers(program.id):
            ranking = self._briefing.ranking
            is_better = program.status == "ok" and parent and not ranking.covers(parent.metrics, program.metrics)
            if best:
                reward = 1.0
            elif is_better:
                reward = _REWARD_FOR_BEATING_PARENT
            else:
                reward = 0.0
            usage = sum((answer.usage for answer in answers), Usage())
            self._model_bandit.learn(answers[-1].model, reward, usage)

    def dump_learned(self) -> object:
        """Return what the choice of steps, the lessons and the choice of models go by."""
        return {"steps": self._steps.dump(), "lessons": self._lessons.dump(), "models": self._model_bandit.dump()}

    def load_learned(self, state: Any) -> None:
        """Take up what `dump_learned` returned."""
        self._steps.load(state["steps"])
        self._lessons.load(state["lessons"])
        self._model_bandit.load(state["models"])
