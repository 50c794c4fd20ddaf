"""Turns settings into the parts of a run. Below here, each part is given only what it needs."""

import random
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase, SamplingStrategy
from evolve.database.lease import leased
from evolve.database.location import open_storage
from evolve.database.named import STRATEGIES
from evolve.database.overview import Chronicle
from evolve.database.programs import new_run_id
from evolve.errors import InvalidConfigError
from evolve.events import RunStarted
from evolve.executor.base import Executor
from evolve.model.endpoint import find_endpoints
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposal
from evolve.ranking import Ranking
from evolve.search.budget import Budget
from evolve.search.focus import Focused
from evolve.search.run import Run
from evolve.search.slots import Slots
from evolve.source.project import Project
from evolve.source.secret_files import list_some
from evolve.workflows.executors import Confirm, executor_name
from evolve.workflows.launch import Launch
from evolve.workflows.masks import prompts_mask, secrets_mask
from evolve.workflows.pace import limits_for, pace
from evolve.workflows.proposing import Proposing
from evolve.workflows.recorded import recorded_flags, recorded_settings, secret_flags
from evolve.workflows.resume import require_same, starters
from evolve.workflows.sandbox import named_executor, passed_variables, sandbox_warnings
from evolve.workflows.state import Latest, StateFolder
from evolve.workflows.watching import attach_watchers

if TYPE_CHECKING:
    from evolve.workflows.commissioned.loading import Terms


@dataclass(frozen=True, kw_only=True)
class Part:
    """What makes a run a stage of a plan's run, whose executor, slots and storage it uses."""

    of: Run
    executor: Executor
    starters: Sequence[Proposal]
    keeps_the_original: bool
    focus: str


def assemble(
    launch: Launch,
    config: EvolveConfig,
    project: Project,
    resources: ExitStack,
    confirm: Confirm,
    slots: Slots | None = None,
    terms: "Terms | None" = None,
    *,
    plan: str = "",
    part: Part | None = None,
) -> Run:
    """What must be closed after the run is left on `resources`. `plan` is the fingerprint of one that it directs."""
    return _Assembly(launch, config, project, terms).run(resources, confirm, slots, plan, part)


def require_usable(launch: Launch, config: EvolveConfig, project: Project, terms: "Terms | None" = None) -> None:
    """Raise what `assemble` would of the proposer and the strategy, and open nothing."""
    _Assembly(launch, config, project, terms)


def location_of(config: EvolveConfig, project: Project) -> str:
    is_set = "database" in config.model_fields_set
    return config._database() if is_set else StateFolder(project.snapshot.root).default_database


def ranking_of(config: EvolveConfig) -> Ranking:
    aims = config.objectives or {config.primary_metric: config.direction}
    first, *further = (Ranking(metric=metric, direction=direction) for metric, direction in aims.items())
    return replace(first, then=tuple(further))


class _Assembly:
    """Making it finds what is wrong with the proposer, the strategy and the variables."""

    def __init__(self, launch: Launch, config: EvolveConfig, project: Project, terms: "Terms | None") -> None:
        self._launch, self._config, self._project, self._terms = launch, config, project, terms
        self._folders = launch.plugin_folders(project)
        self._notices = [(text, True) for text in config._warnings]
        passed_variables(config)
        self._mask = secrets_mask(config, launch.keys, code=project.sources.original("").code)
        self._proposing = Proposing(config, project, ranking_of(config), self._folders, self._tell, terms)
        self._strategy = _strategy_of(config, self._folders)

    def run(self, resources: ExitStack, confirm: Confirm, slots: Slots | None, plan: str, part: Part | None) -> Run:
        launch, config, project, proposing = self._launch, self._config, self._project, self._proposing
        state, location = StateFolder(project.snapshot.root), location_of(config, project)
        is_builtin = proposing.name == "builtin"
        if part:
            place, executor, storage = part.of.started.executor, part.executor, part.of.database.storage
        else:
            place = executor_name(config, project, builtin=is_builtin, confirm=confirm)
            executor = named_executor(place, launch, config, project, lambda text: database.notify(text))
            self._notices += [(text, True) for text in sandbox_warnings(config, place)]
            if Path(location).is_relative_to(state.path):
                state.create()
            storage = resources.enter_context(closing(open_storage(location, self._folders)))
        id = launch.resume if isinstance(launch.resume, str) else new_run_id()
        lease = resources.enter_context(leased(storage, id))
        chronicle = Chronicle()
        database = ProgramDatabase(storage, id, _follower=chronicle.add)
        started = replace(self._start(database, place), plan=plan, part_of=part.of.database.run if part else "")
        self._introduce(database, started)
        concurrency, lanes = pace(config, started.limits, proposing.name, executor.settings.workers)
        budget = Budget(started.limits, database, builtin=is_builtin)
        budget.cap.verdict_share = None if part else proposing.verdict_share
        mask = prompts_mask(self._mask, project.sources.credentials)
        proposer, judge, harness = proposing.parts(database, budget, concurrency, mask)
        run = Run(
            started=started,
            strategy=self._strategy,
            proposer=Focused(proposer, part.focus) if part and part.focus else proposer,
            keeps_the_original=part.keeps_the_original if part else True,
            judge=judge,
            harness=harness,
            min_gain=config.min_gain,
            tunes=config.tune_constants,
            executor=executor,
            database=database,
            chronicle=chronicle,
            slots=part.of.slots if part else slots,
            keeps_holds=launch.operator is not None,
            lease=lease,
            budget=budget,
            lanes=lanes,
            timeout=config.timeout,
            patch_file=state.patch_file(id),
            commands=config.checks,
            starters=self._starters(database, part),
            notices=self._notices,
        )
        attach_watchers(config, run, location, resources)
        if not part and (not launch.operator or launch.operator.keeps_runs):
            state.remember(Latest(id, location, launch.script_folder(project)))
        return run

    def _start(self, database: ProgramDatabase, executor: str) -> RunStarted:
        launch, config, project, proposer = self._launch, self._config, self._project, self._proposing.name
        limits, models = limits_for(config, proposer), [endpoint.model for endpoint in self._proposing.endpoints]
        usual_seed = database.started.seed if database.started else random.SystemRandom().randrange(1_000_000)
        return RunStarted(
            root=str(project.snapshot.root),
            script=project.command.script,
            arguments=tuple(map(self._mask, project.command.arguments)),
            targets=project.targets,
            ranking=ranking_of(config),
            proposer=proposer,
            executor=executor,
            seed=usual_seed if config.seed is None else config.seed,
            limits=launch.operator.bounded(limits, proposer) if launch.operator else limits,
            flags=recorded_flags(launch.flags, config.proposer, self._mask),
            flags_folder=str(launch.flags[0].folder),
            settings=recorded_settings(config, proposer, models, self._mask),
            commission=self._terms.commission if self._terms else None,
            module=project.command.module,
            entry_point=project.entry_point,
        )

    def _introduce(self, database: ProgramDatabase, started: RunStarted) -> None:
        require_same(database, self._project, started, self._launch.plan.files if self._launch.plan else ())
        if database.started and database.started.proposer in ASKS_THE_MODEL and self._config.proposer == "auto":
            find_endpoints(self._config, required=True)  # A lost key must not turn a paid run into a free one.
        if not database.started and self._launch.resume and not self._launch.operator and not started.part_of:
            self._warn("There is no run to resume, so this is a new one.")
        for text in database.storage.warnings():
            self._warn(text)
        snapshot = self._project.snapshot
        for path in snapshot.masked:
            self._warn(
                f"{path} holds a key, which evaluated code has as [hidden]. "
                "`evolve apply` leaves it in your file. Move it to .env."
            )
        if started.part_of:
            return
        if hidden := [path for path in snapshot.denied if not Path(path).name.startswith(".env")]:
            self._tell(f"Hidden from evaluated code as secrets: {list_some(hidden)}. `read_paths` grants one.")
        for key in secret_flags(self._launch.flags, self._mask):
            self._tell(f"`{key}` holds headers or a secret, which are not stored. To resume, give it again.")

    def _starters(self, database: ProgramDatabase, part: Part | None) -> Sequence[Proposal]:
        if database.tally.counts.proposed:
            return []
        return part.starters if part else starters(self._config, self._project, database.storage)

    def _tell(self, text: str) -> None:
        self._notices.append((text, False))

    def _warn(self, text: str) -> None:
        self._notices.append((text, True))


def _strategy_of(config: EvolveConfig, folders: Sequence[Path]) -> SamplingStrategy:
    chosen = config.strategy
    if isinstance(chosen, str):
        chosen = STRATEGIES.get(chosen) or plugins.load_class("strategy", chosen, SamplingStrategy, folders)
    strategy = plugins.build("strategy", chosen, **config.strategy_config) if isinstance(chosen, type) else chosen
    if not isinstance(strategy, SamplingStrategy):
        raise InvalidConfigError(
            f"The strategy {type(strategy).__name__} must extend evolve.database.SamplingStrategy."
        )
    return strategy
