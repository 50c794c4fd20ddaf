"""Builds a run's proposer from its settings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.config_types import ModelEntry
from evolve.database import ProgramDatabase
from evolve.database.summary import recalled_lessons
from evolve.errors import InvalidConfigError, require
from evolve.masking import Mask
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposer
from evolve.proposers.llm.endpoint import find_endpoints, how_to_get_a_model
from evolve.proposers.llm.router import ModelRouter
from evolve.proposers.model.prompt import Briefing
from evolve.proposers.model.steps import Phase
from evolve.proposers.team import templates
from evolve.proposers.team.templates import Template
from evolve.proposers.team.tools import ToolServer
from evolve.ranking import Ranking
from evolve.runner.request import project_path
from evolve.scorers.blueprints import Blueprint, PhaseSpec
from evolve.search.budget import Budget
from evolve.search.request_limiter import RequestLimiter
from evolve.source.capture import require_visible
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.project import Project
from evolve.text import CHARACTERS_IN_A_TOKEN

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec


def briefing_of(
    config: EvolveConfig, holdout_filter: HoldoutFilter, ranking: Ranking, folders: Sequence[Path]
) -> Briefing:
    goal = "" if any(target.goal == config.goal for target in holdout_filter.project.targets) else config.goal
    return Briefing(
        ranking=ranking,
        instructions=f"{goal}\n{config.instructions}".strip(),
        context_files=_context(config, holdout_filter),
        rubrics=config.judge,
        prompts={kind: _prompt(given, folders) for kind, given in config.prompts.items()},
        longest=config.max_prompt_tokens * CHARACTERS_IN_A_TOKEN,
    )


def phases_of(config: EvolveConfig, briefing: Briefing, blueprint: Blueprint | None, models: list[str]) -> list[Phase]:
    """One for each stage. `models` serve those that name none."""
    if not blueprint:
        return [Phase(briefing=briefing, kinds=config.steps)]
    stages, phases, passed = blueprint.stages or [PhaseSpec(name="search")], [], 0.0
    for stage in stages:
        words = "\n".join(filter(None, (blueprint.instructions, stage.instructions, briefing.instructions)))
        phases.append(
            Phase(
                name=stage.name * (len(stages) > 1),
                begins=passed / sum(each.share for each in stages),
                briefing=replace(briefing, instructions=words),
                kinds=stage.steps or config.steps,
                models=[stage.model] if stage.model else models,
            )
        )
        passed += stage.share
    return phases


def _prompt(given: object, folders: Sequence[Path]) -> object:
    is_reference = isinstance(given, str) and plugins.is_reference(given)
    return plugins.load_class("prompt", str(given), object, folders) if is_reference else given


def _context(config: EvolveConfig, holdout_filter: HoldoutFilter) -> dict[str, str]:
    snapshot, texts = holdout_filter.project.snapshot, {}
    for written in config.context_files:
        path = project_path(config, "context_files", written, snapshot.root)
        require_visible(snapshot, path, "The context file")
        if path in holdout_filter.withheld:
            raise InvalidConfigError(f"The context file {path} holds held-out data. Take it out of `context_files`.")
        texts[path] = holdout_filter.document(path).text()
    return texts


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
        terms: "OptimizeSpec | None" = None,
    ) -> None:
        self._config, self._project, self._folders, self._notify = config, project, folders, notify
        self._terms, examples = terms, 0
        if terms and terms.blueprint.scores_a_prompt:
            from evolve.scorers.prompt.scorer import examples_of, require_a_model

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
        elif not self.endpoints and max(
            config.precedence_of("model"), config.precedence_of("models")
        ) >= config.precedence_of("proposer"):
            notify("The model is not asked, since `proposer` is `builtin`. To use it, set `proposer` to `model`.")

    def parts(
        self, database: ProgramDatabase, budget: Budget, concurrency: int, mask: Mask
    ) -> "tuple[Proposer, ModelRouter | None]":
        """Build the proposer, and the router of the run's models if it has any."""
        limiter = RequestLimiter(budget, concurrency)
        agent = self._with_an_agent(database, budget, limiter, mask) if self.name == "agent" else None
        if not self.endpoints:
            return agent or self._without_a_model(), None
        models = ModelRouter(self.endpoints, database, limiter, mask=mask)
        proposer = self._with_a_model(models, budget, concurrency, mask) if self.name in ASKS_THE_MODEL else agent
        return proposer or self._without_a_model(), models

    def _with_a_model(self, models: "ModelRouter", budget: Budget, concurrency: int, mask: Mask) -> Proposer:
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

            return TeamProposer(
                self._template,
                models,
                lessons,
                phase=lambda: phase_at(self._phases, budget.progress()),
                holdout_filter=self._holdout_filter,
                servers=servers_for(config, self._template, mask),
                mask=mask,
            )
        return ModelProposer(
            models, self._phases, lessons, progress=budget.progress, aider_asks=config.edit_mode == "aider"
        )

    def _with_an_agent(
        self, database: ProgramDatabase, budget: Budget, limiter: RequestLimiter, mask: Mask
    ) -> Proposer:
        from evolve.proposers.agent import AgentProposer, AgentSandbox
        from evolve.proposers.model.steps import phase_at

        def briefing() -> "Briefing":
            return phase_at(self._phases, budget.progress()).briefing

        sandbox = AgentSandbox(self._agent, self._holdout_filter, database.notify)
        return AgentProposer(sandbox, database, limiter, briefing=briefing, max_cost=budget.limits.cost, mask=mask)

    @cached_property
    def _holdout_filter(self) -> HoldoutFilter:
        if not (self._terms and self._terms.blueprint.scores_a_prompt):
            return HoldoutFilter(self._project)
        from evolve.scorers.prompt.scorer import examples_file

        return HoldoutFilter(self._project, held=[examples_file(self._terms, self._project).resolve()])

    def _tell_of_data(self, reader: str) -> None:
        if self._project.holdout and not self._config.holdout_paths and (files := self._holdout_filter.data_in_view()):
            self._notify(
                f"{reader} can read {', '.join(files[:3])}{' and more' * (len(files) > 3)}. Files that only @holdout "
                "names are withheld, but a computed name can be missed: `holdout_paths` is the sure way."
            )

    def _phased(self, ranking: Ranking) -> "list[Phase]":
        """The models that a blueprint's stages name join the run's."""

        briefing = briefing_of(self._config, self._holdout_filter, ranking, self._folders)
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


def template_for(config: EvolveConfig, notify: Callable[[str], None]) -> Template:
    """Raises all that can be known to be wrong before a server starts."""
    file = templates.REGISTRY.find(
        config.team, config.resolve_path("team", ".") if "team" in config.model_fields_set else None
    )
    template = templates.REGISTRY.read(file)
    for role in template.roles:
        for server in (tool.removeprefix("mcp:") for tool in role.tools if tool.startswith("mcp:")):
            if server not in config.mcp_servers:
                raise InvalidConfigError(
                    f'{file.name}: the role {role.name} uses the MCP server "{server}". Name it in `mcp_servers`.'
                )
    used = [server.name for server in servers_for(config, template, Mask())]
    for unused in (name for name in config.mcp_servers if name not in used):
        notify(f'No role has "mcp" or "mcp:{unused}" among its tools, so that server is not started.')
    if used:
        require("mcp", "`mcp_servers`", "mcp")
    return template


def servers_for(config: EvolveConfig, template: Template, mask: Mask) -> list[ToolServer]:
    return [
        ToolServer(
            name=name,
            entry=entry,
            variables={variable: _value(config, name, variable) for variable in entry.variables},
            folder=config.resolve_path("mcp_servers", "."),
            timeout=config.request_timeout,
            mask=mask,
        )
        for name, entry in config.mcp_servers.items()
        if any(role.uses(name) for role in template.roles)
    ]


def _value(config: EvolveConfig, server: str, variable: str) -> str:
    if value := config.saved.variables.get(variable):
        return value
    raise InvalidConfigError(
        f'The MCP server "{server}" names a variable that is not set.\n'
        "Give the variable's name there, and its value in the environment or in .env."
    )
