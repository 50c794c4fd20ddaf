"""Builds a run from its settings, in two steps.

`prepare_run` checks the settings and opens nothing. `assemble_run` then opens the database and connects the parts.
"""

import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase, SamplingStrategy, Storage
from evolve.database.lease import hold_lease
from evolve.database.location import open_storage
from evolve.database.overview import OverviewBuilder
from evolve.database.programs import new_run_id
from evolve.database.strategies import STRATEGIES
from evolve.errors import InvalidConfigError
from evolve.events import RunStarted
from evolve.executor.base import Executor
from evolve.masking import Mask
from evolve.plugins import is_file
from evolve.program import ASKS_THE_MODEL, PAID, Evaluation, Job, KeptSolution
from evolve.proposers import Proposal
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.ranking import Ranking
from evolve.runner.builders.executor import (
    Confirm,
    build_project_executor,
    choose_executor,
    require_valid_pass_env,
    sandbox_warnings,
)
from evolve.runner.builders.limits import choose_concurrency, choose_strategy, limits_for
from evolve.runner.builders.masks import (
    find_secret_flags,
    mask_workload,
    prompts_mask,
    secrets_mask,
    select_stored_flags,
    select_stored_settings,
)
from evolve.runner.builders.proposer import ProposerSetup, build_proposer, choose_proposer
from evolve.runner.builders.scorer import build_scorer
from evolve.runner.monitoring.alerts import Alerts, Thresholds
from evolve.runner.request import RunRequest
from evolve.runner.resume import load_solutions, load_starters, require_same
from evolve.runner.state_folder import Latest, StateFolder
from evolve.scorers import Scorer
from evolve.search.budget import Budget
from evolve.search.run import Run
from evolve.source.project import Project
from evolve.text import list_some

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec


_Run = TypeVar("_Run", bound=Run)
_Notice = tuple[str, bool]
"""A message for the user, and whether it is a warning."""


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """What a run is built from, once its settings have been checked. It holds nothing that must be closed."""

    request: RunRequest
    config: EvolveConfig
    project: Project
    spec: "OptimizeSpec | None"
    secrets: Mask
    proposer: ProposerSetup
    scorer: Scorer
    strategy: SamplingStrategy
    notices: list[_Notice]
    """What to tell the user when the run starts. Building the run adds to it, so a setup serves one run only."""


@dataclass(frozen=True, kw_only=True)
class _Environment:
    """Where a run evaluates and stores its programs. A stage gets these from its plan's run."""

    executor_name: str
    executor: Executor
    storage: Storage
    warnings: Sequence[str] = ()
    plan: str = ""
    """For a plan's own run, the plan's fingerprint."""
    part_of: str = ""
    """For a stage, the id of the plan's run."""
    starters: Sequence[Proposal] = ()
    """For a stage, the programs that it starts from."""


def prepare_run(
    request: RunRequest, config: EvolveConfig, project: Project, spec: "OptimizeSpec | None" = None
) -> RunSetup:
    """Check the settings, and choose the proposer, the scorer and the strategy. No database or sandbox is opened.

    Raises:
        ConfigurationError: If one of those, or `pass_env`, is invalid.
    """
    folders = request.plugin_folders(project)
    notices = [(text, True) for text in config.warnings]
    require_valid_pass_env(config)
    secrets = secrets_mask(config, request.keys, code=project.sources.original("").code)
    proposer = choose_proposer(
        config, project, ranking_of(config), folders, lambda text: notices.append((text, False)), spec
    )
    return RunSetup(
        request=request,
        config=config,
        project=project,
        spec=spec,
        secrets=secrets,
        proposer=proposer,
        scorer=build_scorer(config, project, folders, spec),
        strategy=_build_strategy(config, proposer.name, folders),
        notices=notices,
    )


def assemble_run(
    make_run: Callable[..., _Run], setup: RunSetup, resources: ExitStack, confirm: Confirm, *, plan: str = ""
) -> _Run:
    """Build a run with an executor and a database of its own, and note it as the project's latest.

    Args:
        make_run: `Run`, or a subclass.
        setup: What `prepare_run` returned.
        resources: Receives all that must be closed after the run.
        confirm: Asks the user before the project is uploaded.
        plan: For a plan's own run, the plan's fingerprint.
    """
    request, config, project = setup.request, setup.config, setup.project
    name = choose_executor(config, project, builtin=setup.proposer.name == "builtin", confirm=confirm)
    executor = build_project_executor(name, request, config, project, lambda text: run.database.notify(text))
    state = StateFolder(project.snapshot.root)
    location = location_of(config, project)
    if Path(location).is_relative_to(state.path):
        state.create()
    environment = _Environment(
        executor_name=name,
        executor=executor,
        storage=resources.enter_context(closing(open_storage(location, request.plugin_folders(project)))),
        warnings=sandbox_warnings(config, name),
        plan=plan,
    )
    run: _Run = _assemble(make_run, setup, environment, resources)
    if not request.operator or request.operator.keeps_runs:
        state.remember(Latest(run.database.run, location, request.script_folder(project)))
    return run


def assemble_stage_run(
    make_run: Callable[..., _Run], setup: RunSetup, resources: ExitStack, plan_run: Run, starters: Sequence[Proposal]
) -> _Run:
    """Build the run of a stage, which starts from `starters` and uses the executor, slots and storage of `plan_run`."""
    environment = _Environment(
        executor_name=plan_run.started.executor,
        executor=_SharedExecutor(plan_run.executor),
        storage=plan_run.database.storage,
        part_of=plan_run.database.run,
        starters=starters,
    )
    run = _assemble(partial(make_run, slots=plan_run.slots), setup, environment, resources)
    run.budget.steering.plan = plan_run.budget.steering
    return run


def location_of(config: EvolveConfig, project: Project) -> str:
    """Return the location of the run's database: the `database` setting, or the project's own file."""
    is_set = "database" in config.model_fields_set
    return config.resolve_database() if is_set else StateFolder(project.snapshot.root).default_database


def ranking_of(config: EvolveConfig) -> Ranking:
    """Return the ranking that `objectives`, or else `primary_metric` and `direction`, describe."""
    objectives = config.objectives or {config.primary_metric: config.direction}
    first, *further = (Ranking(metric=metric, direction=direction) for metric, direction in objectives.items())
    return replace(first, then=tuple(further))


def _assemble(make_run: Callable[..., _Run], setup: RunSetup, environment: _Environment, resources: ExitStack) -> _Run:
    """Take the run's lease, read what it has stored, and connect its parts."""
    request, config, project = setup.request, setup.config, setup.project
    run_id = request.resume if isinstance(request.resume, str) else new_run_id()
    lease = resources.enter_context(hold_lease(environment.storage, run_id))
    overview_builder = OverviewBuilder()
    database = ProgramDatabase(environment.storage, run_id, overview_builder=overview_builder)
    started = _make_start_event(setup, environment, database)
    _require_resumable(setup, database, started)
    setup.notices.extend(_collect_notices(setup, environment, database))

    concurrency, steps = choose_concurrency(
        config, started.limits, setup.proposer.name, environment.executor.settings.workers
    )
    budget = Budget(started.limits, database, builtin=setup.proposer.name == "builtin")
    budget.cap.verdict_share = None if environment.part_of else setup.proposer.verdict_share
    mask = prompts_mask(setup.secrets, project.sources.credentials)
    proposer, models = build_proposer(setup.proposer, database, budget, concurrency, mask)
    run = make_run(
        started=started,
        strategy=setup.strategy,
        proposer=proposer,
        scorer=setup.scorer,
        models=models,
        mask=setup.secrets,
        min_gain=config.min_gain,
        tunes=config.tune_constants,
        executor=environment.executor,
        database=database,
        overview_builder=overview_builder,
        keeps_pause_and_stop=request.operator is not None,
        lease=lease,
        budget=budget,
        steps_at_once=steps,
        proposals_at_once=concurrency if setup.proposer.name in PAID else steps,
        timeout=config.timeout,
        patch_file=StateFolder(project.snapshot.root).patch_file(run_id),
        commands=config.checks,
        starters=_find_starters(setup, environment, database),
        earlier_solutions=_find_earlier_solutions(setup, environment, database, started),
        notices=setup.notices,
    )
    _attach_monitoring(config, run, location_of(config, project), resources)
    return run


def _make_start_event(setup: RunSetup, environment: _Environment, database: ProgramDatabase) -> RunStarted:
    """Describe the run for its log, without any secret. A resumed run keeps its seed, unless `seed` is set."""
    request, config, project = setup.request, setup.config, setup.project
    proposer = setup.proposer.name
    limits = limits_for(config, proposer)
    models = [endpoint.model for endpoint in setup.proposer.endpoints]
    default_seed = database.started.seed if database.started else random.SystemRandom().randrange(1_000_000)
    return RunStarted(
        root=str(project.snapshot.root),
        script=project.command.script,
        arguments=tuple(map(setup.secrets, project.command.arguments)),
        targets=project.targets,
        ranking=ranking_of(config),
        proposer=proposer,
        executor=environment.executor_name,
        seed=default_seed if config.seed is None else config.seed,
        limits=request.operator.bound_limits(limits, proposer) if request.operator else limits,
        flags=select_stored_flags(request.flags, config.proposer, setup.secrets),
        flags_folder=str(request.flags[0].folder),
        settings=select_stored_settings(config, proposer, models, setup.secrets),
        optimize_request=mask_workload(setup.spec.optimize_request, setup.secrets) if setup.spec else None,
        module=project.command.module,
        entry_point=project.entry_point,
        plan=environment.plan,
        part_of=environment.part_of,
        command=setup.secrets(project.shell_command),
        task_folder=project.task_folder,
        is_started_by_script=bool(request.entry_point or request.seen),
        plan_flags=tuple(map(setup.secrets, request.plan.flags if request.plan else ())),
        plan_program=tuple(map(setup.secrets, request.plan.program if request.plan else ())),
    )


def _require_resumable(setup: RunSetup, database: ProgramDatabase, started: RunStarted) -> None:
    """Raise if the database holds an earlier start of this run that this one cannot continue."""
    require_same(
        database, setup.project, started, setup.secrets, setup.request.plan.files if setup.request.plan else ()
    )
    if database.started and database.started.proposer in ASKS_THE_MODEL and setup.config.proposer == "auto":
        find_endpoints(setup.config, required=True)  # A lost key must not turn a paid run into a free one.


def _collect_notices(setup: RunSetup, environment: _Environment, database: ProgramDatabase) -> Iterator[_Notice]:
    """Yield what the user should know about the sandbox, the database and the project's secrets."""
    request, snapshot = setup.request, setup.project.snapshot
    for text in environment.warnings:
        yield text, True
    if not database.started and request.resume and not request.operator and not environment.part_of:
        yield "There is no run to resume, so this is a new one.", True
    for text in database.storage.warnings():
        yield text, True
    for path in snapshot.masked:
        remedy = "`evolve apply` leaves it in your file. Move it to .env."
        yield f"{path} holds a key, which evaluated code has as [hidden]. {remedy}", True
    if environment.part_of:  # The plan's run has said the rest.
        return
    if hidden := [path for path in snapshot.denied if not Path(path).name.startswith(".env")]:
        yield f"Hidden from evaluated code as secrets: {list_some(hidden)}. `read_paths` grants one.", False
    for key in find_secret_flags(request.flags, setup.secrets):
        yield f"`{key}` holds headers or a secret, which are not stored. To resume, give it again.", False


def _find_starters(setup: RunSetup, environment: _Environment, database: ProgramDatabase) -> Sequence[Proposal]:
    """Return the programs to score before the search. A run that already has candidates gets none."""
    if database.tally.counts.proposed:
        return []
    if environment.part_of:
        return environment.starters
    return load_starters(setup.config, setup.project, database.storage)


def _find_earlier_solutions(
    setup: RunSetup, environment: _Environment, database: ProgramDatabase, started: RunStarted
) -> Sequence[tuple[KeptSolution, str]]:
    """Return the solutions that `start_from` brings. A resumed run has them already, and a stage has its plan's."""
    if database.tally.counts.proposed or environment.part_of:
        return []
    return load_solutions(
        setup.config,
        setup.project,
        database.storage,
        started,
        lambda text: setup.notices.append((text, True)),
        setup.request.plan.files if setup.request.plan else (),
    )


def _build_strategy(config: EvolveConfig, proposer: str, folders: Sequence[Path]) -> SamplingStrategy:
    """Build the sampling strategy, which the settings give by name, as a class or as an instance."""
    chosen = choose_strategy(config, proposer)
    if isinstance(chosen, str):
        chosen = STRATEGIES.get(chosen) or plugins.load_class("strategy", chosen, SamplingStrategy, folders)
    strategy = plugins.build("strategy", chosen, **config.strategy_config) if isinstance(chosen, type) else chosen
    if not isinstance(strategy, SamplingStrategy):
        raise InvalidConfigError(
            f"The strategy {type(strategy).__name__} must extend evolve.database.SamplingStrategy."
        )
    return strategy


def _attach_monitoring(config: EvolveConfig, run: Run, location: str, resources: ExitStack) -> None:
    """Connect the alerts to the run, and the webhook and the trace exporter if they are set."""
    database = run.database
    thresholds = Thresholds(
        stall=config.alert_stall,
        failure_rate=config.alert_failure_rate,
        budget=config.alert_budget,
        memory_mb=config.alert_memory_mb,
        disk_mb=config.alert_disk_mb,
    )
    folders = [Path(tempfile.gettempdir())]
    if is_file(location):
        folders.append(Path(location).parent)
    run.on_heartbeat.append(Alerts(database, run.started.limits, thresholds, folders).check)
    if config.alert_webhook:
        from evolve.runner.monitoring.alerts import AlertWebhook

        webhook = AlertWebhook(config.alert_webhook.get_secret_value(), database.run)
        database.subscribe(resources.enter_context(closing(webhook)).on_event)
    if config.otlp_endpoint:
        from evolve.runner.monitoring.tracing import TraceExporter

        exporter = TraceExporter(config.otlp_endpoint, database.run, config.saved.variables)
        database.subscribe(resources.enter_context(closing(exporter)).on_event)


class _SharedExecutor(Executor):
    """A stage's view of the plan's executor. Leaving it does not stop the executor, so the next stage can use it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.project = executor.project
        self.settings = executor.settings

    async def run(self, job: Job) -> Evaluation:
        return await self._executor.run(job)
