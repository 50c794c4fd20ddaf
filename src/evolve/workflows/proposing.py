"""Turns settings into the parts of a run that may ask a model: its proposer, its judge and its harness."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase
from evolve.database.archive import recalled_lessons
from evolve.kinds import ModelEntry
from evolve.masking import Mask
from evolve.model.endpoint import find_endpoints, how_to_get_a_model
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposer
from evolve.ranking import Ranking
from evolve.search.budget import Budget
from evolve.search.harness import Harness
from evolve.search.purse import Purse
from evolve.source.project import Project
from evolve.source.veil import Veil

if TYPE_CHECKING:
    from evolve.proposers.model import Briefing, ModelJudge, Models
    from evolve.proposers.model.steps import Phase
    from evolve.workflows.commissioned.loading import Terms

_LESSON_INTERVAL = 20


class Proposing:
    """Making it finds all that can be wrong, before a database is opened."""

    def __init__(
        self,
        config: EvolveConfig,
        project: Project,
        ranking: Ranking,
        folders: Sequence[Path],
        notify: Callable[[str], None],
        terms: "Terms | None" = None,
    ) -> None:
        self._config, self._project, self._folders, self._notify = config, project, folders, notify
        self._terms, examples = terms, 0
        if terms and terms.blueprint.scores_a_prompt:
            from evolve.workflows.commissioned.prompts import examples_of, require_a_model

            examples = len(examples_of(terms, project)[0])
            require_a_model(config)
        repeated = examples + sum(objective.metric in config.judge for objective in ranking.objectives)
        self.verdict_share = repeated / (examples + len(config.judge) or 1)
        """The share of the requests that score a program which the verdict makes again."""
        required = config.proposer in ASKS_THE_MODEL or bool(examples or config.judge)
        self.endpoints = find_endpoints(config, required=required) if required or config.proposer == "auto" else []
        self.name = config.proposer if config.proposer != "auto" else "model" if self.endpoints else "builtin"
        if self.name == "model":
            self._phases = self._phased(ranking)
        elif self.name == "team":
            from evolve.workflows.teaming import template_for

            self._template, self._phases = template_for(config, notify), self._phased(ranking)
            for role in self._template.roles:
                self._enlist(role.model)
            if any({"read_file", "search_files"}.intersection(role.tools) for role in self._template.roles):
                self._tell_of_data("The team")
        elif self.name == "agent":
            from evolve.proposers.agent import find_agent

            self._agent = find_agent(config, project.snapshot.root, project.targets)
            self._phases = self._phased(ranking)
            self._tell_of_data("The agent")
        elif self.name != "builtin":
            self._own = plugins.build("proposer", plugins.load_class("proposer", self.name, Proposer, folders))
        elif config.proposer == "auto":
            notify(f"No model is set up, so the built-in proposer mutates the code. {how_to_get_a_model(config)}")
        elif not self.endpoints and max(config._lateness("model"), config._lateness("models")) >= config._lateness(
            "proposer"
        ):
            notify("The model is not asked, since `proposer` is `builtin`. To use it, set `proposer` to `model`.")

    def parts(
        self, database: ProgramDatabase, budget: Budget, concurrency: int, mask: Mask
    ) -> "tuple[Proposer, ModelJudge | None, Harness | None]":
        config, purse = self._config, Purse(budget, concurrency)
        agent = self._with_an_agent(database, budget, purse, mask) if self.name == "agent" else None
        if not self.endpoints:
            return agent or self._without_a_model(), None, self._harness(database, None)
        from evolve.proposers.model import ModelJudge, Models

        models = Models(self.endpoints, database, purse, mask=mask)
        judge = ModelJudge(models, self._project, config.judge) if config.judge else None
        proposer = self._with_a_model(models, budget, concurrency, mask) if self.name in ASKS_THE_MODEL else agent
        return proposer or self._without_a_model(), judge, self._harness(database, models)

    def _harness(self, database: ProgramDatabase, models: "Models | None") -> Harness | None:
        if self._terms is None:
            return None
        from evolve.workflows.commissioned.harnesses import harness_for

        return harness_for(self._terms, self._project, database, models)

    def _with_a_model(self, models: "Models", budget: Budget, concurrency: int, mask: Mask) -> Proposer:
        from evolve.proposers.model import Lessons, ModelProposer

        config, database = self._config, models.database
        interval = max(_LESSON_INTERVAL, 4 * concurrency) if config.lesson_interval is None else config.lesson_interval
        recalls = interval and not database.learned.lessons
        recalled = recalled_lessons(database.storage, self._project.targets) if recalls else []
        if recalled:
            self._notify("Prompts start with the lessons of an earlier run that had a similar goal.")
        lessons = Lessons(models, interval=interval, recalled=recalled)
        if self.name == "team":
            from evolve.proposers.model.steps import phase_at
            from evolve.proposers.team.proposer import TeamProposer
            from evolve.workflows.teaming import servers_for

            return TeamProposer(
                self._template,
                models,
                lessons,
                phase=lambda: phase_at(self._phases, budget.progress()),
                veil=self._veil,
                servers=servers_for(config, self._template, mask),
                mask=mask,
            )
        return ModelProposer(
            models, self._phases, lessons, progress=budget.progress, aider_asks=config.edit_mode == "aider"
        )

    def _with_an_agent(self, database: ProgramDatabase, budget: Budget, purse: Purse, mask: Mask) -> Proposer:
        from evolve.proposers.agent import AgentProposer, AgentSandbox
        from evolve.proposers.model.steps import phase_at

        def briefing() -> "Briefing":
            return phase_at(self._phases, budget.progress()).briefing

        sandbox = AgentSandbox(self._agent, self._veil, database.notify)
        return AgentProposer(sandbox, database, purse, briefing=briefing, max_cost=budget.limits.cost, mask=mask)

    @cached_property
    def _veil(self) -> Veil:
        if not (self._terms and self._terms.blueprint.scores_a_prompt):
            return Veil(self._project)
        from evolve.workflows.commissioned.prompts import examples_file

        return Veil(self._project, held=[examples_file(self._terms, self._project).resolve()])

    def _tell_of_data(self, reader: str) -> None:
        if self._project.holdout and not self._config.holdout_paths and (files := self._veil.data_in_view()):
            self._notify(
                f"{reader} can read {', '.join(files[:3])}{' and more' * (len(files) > 3)}. Files that only @holdout "
                "names are withheld, but a computed name can be missed: `holdout_paths` is the sure way."
            )

    def _phased(self, ranking: Ranking) -> "list[Phase]":
        """The models that a blueprint's stages name join the run's."""
        from evolve.workflows.phases import briefing_of, phases_of

        briefing = briefing_of(self._config, self._veil, ranking, self._folders)
        blueprint, own = self._terms.blueprint if self._terms else None, [each.model for each in self.endpoints]
        for stage in blueprint.stages if blueprint and self.name != "agent" else ():
            self._enlist(stage.model)
        return phases_of(self._config, briefing, blueprint, own)

    def _enlist(self, model: str | None) -> None:
        if model and model not in (endpoint.model for endpoint in self.endpoints):
            named = {"model": self._config.model, "models": [ModelEntry(model=model)]}
            self.endpoints += find_endpoints(self._config.model_copy(update=named), required=True)

    def _without_a_model(self) -> Proposer:
        if self.name != "builtin":
            own: Proposer = self._own
            return own
        from evolve.proposers.builtin import BuiltinProposer

        return BuiltinProposer()
