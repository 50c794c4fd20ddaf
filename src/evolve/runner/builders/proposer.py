"""Builds a run's proposer from its settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.config_types import ModelEntry
from evolve.database import ProgramDatabase
from evolve.database.summary import recall_lessons
from evolve.errors import InvalidConfigError, require_extra
from evolve.masking import Mask
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposer
from evolve.proposers.llm.endpoint import Endpoint, explain_model_setup, find_endpoints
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
    from evolve.proposers.agent.command import AgentCommand
    from evolve.proposers.llm.router import ModelRouter
    from evolve.proposers.model import Lessons
    from evolve.proposers.model.prompt import PromptBuilder
    from evolve.proposers.model.steps import Phase
    from evolve.proposers.team.templates import Template
    from evolve.proposers.team.tools import ToolServer
    from evolve.scorers.optimize_spec import OptimizeSpec


_LESSON_INTERVAL = 20


@dataclass(frozen=True, kw_only=True)
class ProposerSetup:
    """Which proposer a run uses, and all that can be loaded for it before a database is opened."""

    name: str
    config: EvolveConfig
    project: Project
    notify: Callable[[str], None]
    endpoints: Sequence[Endpoint]
    """Every model that the run may ask, to propose or to score."""
    verdict_share: float
    """Of the requests that score one program, the share that the verdict makes again."""
    phases: "Sequence[Phase]" = ()
    holdout_filter: HoldoutFilter | None = None
    template: "Template | None" = None
    agent: "AgentCommand | None" = None
    plugin: Proposer | None = None


def choose_proposer(
    config: EvolveConfig,
    project: Project,
    ranking: Ranking,
    folders: Sequence[Path],
    notify: Callable[[str], None],
    spec: "OptimizeSpec | None" = None,
) -> ProposerSetup:
    """Choose the proposer that the settings ask for, and load its models, prompts, team or agent.

    Raises:
        ConfigurationError: If one of those is missing or invalid.
    """
    examples = _count_prompt_examples(config, project, spec)
    needs_model = config.proposer in ASKS_THE_MODEL or bool(examples or config.judge)
    endpoints = find_endpoints(config, required=needs_model) if needs_model or config.proposer == "auto" else []
    name = config.proposer
    if name == "auto":
        name = "model" if endpoints else "builtin"
    repeated = examples + sum(objective.metric in config.judge for objective in ranking.objectives)
    setup = ProposerSetup(
        name=name,
        config=config,
        project=project,
        notify=notify,
        endpoints=endpoints,
        verdict_share=repeated / (examples + len(config.judge) or 1),
    )
    if name == "builtin":
        _explain_builtin(setup)
        return setup
    if name == "model":
        return _add_phases(setup, ranking, folders, spec)
    if name == "team":
        template = load_template(config, notify)
        setup = _add_phases(replace(setup, template=template), ranking, folders, spec)
        setup = _add_models(setup, [role.model for role in template.roles])
        if any({"read_file", "search_files"}.intersection(role.tools) for role in template.roles):
            _warn_of_readable_data(setup, "The team")
        return setup
    if name == "agent":
        from evolve.proposers.agent import find_agent

        agent = find_agent(config, project.snapshot.root, project.targets)
        setup = _add_phases(replace(setup, agent=agent), ranking, folders, spec)
        _warn_of_readable_data(setup, "The agent")
        return setup
    return replace(setup, plugin=plugins.build("proposer", plugins.load_class("proposer", name, Proposer, folders)))


def build_proposer(
    setup: ProposerSetup, database: ProgramDatabase, budget: Budget, concurrency: int, mask: Mask
) -> "tuple[Proposer, ModelRouter | None]":
    """Build the proposer, and the router of the run's models if it has any."""
    limiter = RequestLimiter(budget, concurrency)
    models = None
    if setup.endpoints:
        from evolve.proposers.llm.router import ModelRouter

        models = ModelRouter(list(setup.endpoints), database, limiter, mask=mask)
    if models is not None and setup.name in ASKS_THE_MODEL:
        return _build_model_or_team(setup, models, budget, concurrency, mask), models
    if setup.name == "agent":
        return _build_agent(setup, database, budget, limiter, mask), models
    if setup.plugin is not None:
        return setup.plugin, models
    from evolve.proposers.builtin import BuiltinProposer

    return BuiltinProposer(), models


def _build_model_or_team(
    setup: ProposerSetup, models: "ModelRouter", budget: Budget, concurrency: int, mask: Mask
) -> Proposer:
    from evolve.proposers.model import ModelProposer
    from evolve.proposers.model.steps import find_phase

    lessons = _build_lessons(setup, models, concurrency)
    if setup.template is None:
        aider_asks = setup.config.edit_mode == "aider"
        return ModelProposer(models, setup.phases, lessons, progress=budget.progress, aider_asks=aider_asks)
    from evolve.proposers.team.proposer import TeamProposer

    assert setup.holdout_filter
    return TeamProposer(
        setup.template,
        models,
        lessons,
        phase=lambda: find_phase(setup.phases, budget.progress()),
        holdout_filter=setup.holdout_filter,
        servers=_build_tool_servers(setup.config, setup.template, mask),
        mask=mask,
    )


def _build_lessons(setup: ProposerSetup, models: "ModelRouter", concurrency: int) -> "Lessons":
    """Build the part that draws lessons. A run that has none yet starts with those of a similar run."""
    from evolve.proposers.model import Lessons

    database = models.database
    interval = setup.config.lesson_interval
    if interval is None:
        interval = max(_LESSON_INTERVAL, 4 * concurrency)
    should_recall = interval and not database.learned.lessons
    recalled = recall_lessons(database.storage, setup.project.targets) if should_recall else []
    if recalled:
        setup.notify("Prompts start with the lessons of an earlier run that had a similar goal.")
    return Lessons(models, interval=interval, recalled=recalled)


def _build_agent(
    setup: ProposerSetup, database: ProgramDatabase, budget: Budget, limiter: RequestLimiter, mask: Mask
) -> Proposer:
    from evolve.proposers.agent import AgentProposer, AgentSandbox
    from evolve.proposers.model.steps import find_phase

    def get_briefing() -> "PromptBuilder":
        return find_phase(setup.phases, budget.progress()).briefing

    assert setup.agent and setup.holdout_filter
    sandbox = AgentSandbox(setup.agent, setup.holdout_filter, database.notify)
    return AgentProposer(sandbox, database, limiter, briefing=get_briefing, max_cost=budget.limits.cost, mask=mask)


def _count_prompt_examples(config: EvolveConfig, project: Project, spec: "OptimizeSpec | None") -> int:
    """Return how many examples a prompt is scored on, or 0 if no prompt is scored. Scoring one needs a model."""
    if not (spec and spec.blueprint.scores_a_prompt):
        return 0
    from evolve.scorers.prompt.scorer import examples_of, require_model

    count = len(examples_of(spec, project)[0])
    require_model(config)
    return count


def _explain_builtin(setup: ProposerSetup) -> None:
    """Say why the built-in proposer is used, if the user may have expected a model."""
    config = setup.config
    model_precedence = max(config.precedence_of("model"), config.precedence_of("models"))
    if config.proposer == "auto":
        setup.notify(f"No model is set up, so the built-in proposer mutates the code. {explain_model_setup(config)}")
    elif not setup.endpoints and model_precedence >= config.precedence_of("proposer"):
        setup.notify("The model is not asked, since `proposer` is `builtin`. To use it, set `proposer` to `model`.")


def _add_phases(
    setup: ProposerSetup, ranking: Ranking, folders: Sequence[Path], spec: "OptimizeSpec | None"
) -> ProposerSetup:
    """Return the setup with its holdout filter, its phases, and the models that those phases name."""
    holdout_filter = _make_holdout_filter(setup.project, spec)
    briefing = build_briefing(setup.config, holdout_filter, ranking, folders)
    blueprint = spec.blueprint if spec else None
    phases = _make_phases(setup.config, briefing, blueprint, [endpoint.model for endpoint in setup.endpoints])
    if blueprint and setup.name != "agent":
        setup = _add_models(setup, [phase.model for phase in blueprint.stages])
    return replace(setup, holdout_filter=holdout_filter, phases=phases)


def _add_models(setup: ProposerSetup, models: Sequence[str | None]) -> ProposerSetup:
    """Return the setup with an endpoint for each of these models that has none yet."""
    endpoints = list(setup.endpoints)
    for model in models:
        if model and model not in (endpoint.model for endpoint in endpoints):
            named = {"model": setup.config.model, "models": [ModelEntry(model=model)]}
            endpoints += find_endpoints(setup.config.model_copy(update=named), required=True)
    return replace(setup, endpoints=endpoints)


def _make_holdout_filter(project: Project, spec: "OptimizeSpec | None") -> HoldoutFilter:
    """Build the filter that hides held-out data, which includes the file of examples that a prompt is scored on."""
    if not (spec and spec.blueprint.scores_a_prompt):
        return HoldoutFilter(project)
    from evolve.scorers.prompt.scorer import find_examples_file

    return HoldoutFilter(project, held=[find_examples_file(spec, project).resolve()])


def _warn_of_readable_data(setup: ProposerSetup, reader: str) -> None:
    """Name the data files that a team or an agent can read, since held-out data may be among them."""
    assert setup.holdout_filter
    if setup.project.holdout and not setup.config.holdout_paths and (files := setup.holdout_filter.list_visible_data()):
        more = " and more" if len(files) > 3 else ""
        setup.notify(
            f"{reader} can read {', '.join(files[:3])}{more}. Files that only @holdout "
            "names are withheld, but a computed name can be missed: `holdout_paths` is the sure way."
        )


def build_briefing(
    config: EvolveConfig, holdout_filter: HoldoutFilter, ranking: Ranking, folders: Sequence[Path]
) -> "PromptBuilder":
    """Collect what every prompt is built from: the ranking, instructions, context files and custom prompts."""
    from evolve.proposers.model.prompt import PromptBuilder

    goal = "" if any(target.goal == config.goal for target in holdout_filter.project.targets) else config.goal
    return PromptBuilder(
        ranking=ranking,
        instructions=f"{goal}\n{config.instructions}".strip(),
        context_files=_read_context_files(config, holdout_filter),
        rubrics=config.judge,
        prompts={kind: _load_prompt(given, folders) for kind, given in config.prompts.items()},
        longest=config.max_prompt_tokens * CHARACTERS_IN_A_TOKEN,
    )


def _make_phases(
    config: EvolveConfig, briefing: "PromptBuilder", blueprint: Blueprint | None, models: list[str]
) -> "list[Phase]":
    """Return the blueprint's phases, or a single one if it has none. A phase that names no model uses `models`."""
    from evolve.proposers.model.steps import Phase

    if not blueprint:
        return [Phase(briefing=briefing, kinds=config.steps)]
    specs = blueprint.stages or [PhaseSpec(name="search")]
    phases = []
    share_before = 0.0
    for spec in specs:
        instructions = "\n".join(filter(None, (blueprint.instructions, spec.instructions, briefing.instructions)))
        phases.append(
            Phase(
                name=spec.name if len(specs) > 1 else "",
                begins=share_before / sum(each.share for each in specs),
                briefing=replace(briefing, instructions=instructions),
                kinds=spec.steps or config.steps,
                models=[spec.model] if spec.model else models,
            )
        )
        share_before += spec.share
    return phases


def _load_prompt(given: object, folders: Sequence[Path]) -> object:
    """Return a prompt as it was given, or load it if it is a `module:Class` reference."""
    is_reference = isinstance(given, str) and plugins.is_reference(given)
    return plugins.load_class("prompt", str(given), object, folders) if is_reference else given


def _read_context_files(config: EvolveConfig, holdout_filter: HoldoutFilter) -> dict[str, str]:
    """Read `context_files`, without held-out data and what `hide` names. Raise if one is a secret or is held out."""
    snapshot, texts = holdout_filter.project.snapshot, {}
    for written in config.context_files:
        path = project_path(config, "context_files", written, snapshot.root)
        require_visible(snapshot, path, "The context file")
        if path in holdout_filter.project.hidden_files:
            continue
        if path in holdout_filter.withheld:
            kind = "hidden or held-out" if config.hide else "held-out"
            raise InvalidConfigError(f"The context file {path} holds {kind} data. Take it out of `context_files`.")
        texts[path] = holdout_filter.document(path).text()
    return texts


def load_template(config: EvolveConfig, notify: Callable[[str], None]) -> "Template":
    """Read the team's template, and check the MCP servers that it uses. No server is started."""
    from evolve.proposers.team import templates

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
    used = [server.name for server in _build_tool_servers(config, template, Mask())]
    for unused in (name for name in config.mcp_servers if name not in used):
        notify(f'No role has "mcp" or "mcp:{unused}" among its tools, so that server is not started.')
    if used:
        require_extra("mcp", "`mcp_servers`", "mcp")
    return template


def _build_tool_servers(config: EvolveConfig, template: "Template", mask: Mask) -> "list[ToolServer]":
    """Build the MCP servers that the template's roles use."""
    from evolve.proposers.team.tools import ToolServer

    return [
        ToolServer(
            name=name,
            entry=entry,
            variables={variable: _read_variable(config, name, variable) for variable in entry.variables},
            folder=config.resolve_path("mcp_servers", "."),
            timeout=config.request_timeout,
            mask=mask,
        )
        for name, entry in config.mcp_servers.items()
        if any(role.uses(name) for role in template.roles)
    ]


def _read_variable(config: EvolveConfig, server: str, variable: str) -> str:
    """Return the value of a variable that an MCP server needs. Raise if it is not set."""
    if value := config.saved.variables.get(variable):
        return value
    key = "api_key_env" if config.mcp_servers[server].api_key_env else "pass_env"
    raise InvalidConfigError(
        f'The `{key}` of the MCP server "{server}" names a variable that is not set.\n'
        "Give the variable's name there, and its value in the environment or in .env."
    )
