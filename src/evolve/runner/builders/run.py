"""Builds a run from its settings.

Below here, each part is given only what it needs.
"""

import json
import random
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evolve import plugins
from evolve.config import SECRETS, EvolveConfig, setting_named
from evolve.config_sources import Layer
from evolve.database import ProgramDatabase, SamplingStrategy
from evolve.database.lease import leased
from evolve.database.location import open_storage
from evolve.database.overview import OverviewBuilder
from evolve.database.programs import new_run_id
from evolve.database.strategies import STRATEGIES
from evolve.errors import InvalidConfigError
from evolve.events import RunStarted
from evolve.executor.base import Executor
from evolve.masking import Mask, without_password
from evolve.plugins import is_file
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposal
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.ranking import Ranking
from evolve.runner.builders.executor import Confirm, executor_name, named_executor, passed_variables, sandbox_warnings
from evolve.runner.builders.limits import limits_for, pace
from evolve.runner.builders.masks import is_headers, prompts_mask, secrets_mask
from evolve.runner.builders.proposer import Proposing
from evolve.runner.builders.scorer import build_scorer
from evolve.runner.monitoring.alerts import Alerts, Thresholds
from evolve.runner.request import RunRequest
from evolve.runner.resume import require_same, starters
from evolve.runner.state_folder import Latest, StateFolder
from evolve.search.budget import Budget
from evolve.search.evaluator import Slots
from evolve.search.run import Run
from evolve.serialization import plain
from evolve.source.project import Project
from evolve.source.secret_files import list_some

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec

_MAY_HOLD_CREDENTIALS = ("executor_config", "mcp_servers")
_MAY_HOLD_HEADERS = ("model_options", "models")
_ADDRESS = re.compile(r"\b\w+://\S+")
_PLAIN = (str, int, float, list, tuple, Path, type(None))


def recorded_settings(config: EvolveConfig, proposer: str, models: Sequence[str], mask: Mask) -> dict[str, Any]:
    settings = {key: value for key, value in config if key not in SECRETS}
    settings["models"] = list(models)
    settings["model"] = ", ".join(models) if proposer in ASKS_THE_MODEL else None
    settings["model_options"] = _without_headers(config.model_options)
    for key in _MAY_HOLD_CREDENTIALS:
        settings[key] = sorted(settings[key])
    for key in ("strategy", "executor"):
        settings[key] = settings[key] if isinstance(settings[key], str) else type(settings[key]).__name__
    return {key: _masked(plain(value), mask) for key, value in settings.items()}


def recorded_flags(layers: Sequence[Layer], proposer: str, mask: Mask) -> dict[str, Any]:
    """The flags that a resumed run is given again: all that are plain data and no secret."""
    flags = _plain_flags(layers)
    if len(flags.keys() & {"proposer", "team", "agent"}) > 1:  # In one layer, their order no longer shows.
        flags["proposer"] = proposer
    flags |= {key: _without_headers(flags[key]) for key in _MAY_HOLD_HEADERS if key in flags}
    return {key: value for key, value in flags.items() if _masked(value, mask) == value}


def secret_flags(layers: Sequence[Layer], mask: Mask) -> list[str]:
    """The flags that are recorded only in part, or not at all, for what they hold."""
    flags = _plain_flags(layers)
    recorded = recorded_flags(layers, "", mask)
    return [key for key, value in flags.items() if key != "proposer" and recorded.get(key) != value]


def _plain_flags(layers: Sequence[Layer]) -> dict[str, Any]:
    flags = {setting_named(key) or key: value for layer in layers for key, value in layer.values.items()}
    private = (*SECRETS, "database", *_MAY_HOLD_CREDENTIALS)
    kept = {key: plain(value) for key, value in flags.items() if key not in private and _is_plain(value)}
    return kept | {key: _parsed(kept[key]) for key in _MAY_HOLD_HEADERS if key in kept}


def _parsed(value: Any) -> Any:
    """A flag gives an object as JSON, and several as a list of such texts."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and "model_options" in value:
        return value | {"model_options": _parsed(value["model_options"])}
    return [_parsed(item) for item in value] if isinstance(value, list) else value


def _without_headers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_headers(item) for key, item in value.items() if not is_headers(str(key))}
    return [_without_headers(item) for item in value] if isinstance(value, list) else value


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value.values())) if isinstance(value, dict) else isinstance(value, _PLAIN)


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(_ADDRESS.sub(lambda found: without_password(found[0]), value)) if isinstance(value, str) else value


def attach_watchers(config: EvolveConfig, run: Run, location: str, resources: ExitStack) -> None:
    database = run.database
    thresholds = Thresholds(
        stall=config.alert_stall,
        failure_rate=config.alert_failure_rate,
        budget=config.alert_budget,
        memory_mb=config.alert_memory_mb,
        disk_mb=config.alert_disk_mb,
    )
    folders = [Path(tempfile.gettempdir()), *[Path(location).parent] * is_file(location)]
    run.on_beat.append(Alerts(database, run.started.limits, thresholds, folders).look)
    if config.alert_webhook:
        from evolve.runner.monitoring.alerts import AlertWebhook

        webhook = AlertWebhook(config.alert_webhook.get_secret_value(), database.run)
        database.subscribe(resources.enter_context(closing(webhook)).hear)
    if config.otlp_endpoint:
        from evolve.runner.monitoring.tracing import Traces

        database.subscribe(resources.enter_context(closing(Traces(config.otlp_endpoint, database.run))).hear)


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """What makes a run a stage of a plan's run, whose executor, slots and storage it uses."""

    of: Run
    executor: Executor
    starters: Sequence[Proposal]


_Run = TypeVar("_Run", bound=Run)


def assemble(
    make_run: Callable[..., _Run],
    request: RunRequest,
    config: EvolveConfig,
    project: Project,
    resources: ExitStack,
    confirm: Confirm,
    slots: Slots | None = None,
    terms: "OptimizeSpec | None" = None,
    *,
    plan: str = "",
    part: StageContext | None = None,
) -> _Run:
    """What must be closed after the run is left on `resources`. `plan` is the fingerprint of one that it directs."""
    return _Assembly(request, config, project, terms).run(make_run, resources, confirm, slots, plan, part)


def require_usable(
    request: RunRequest, config: EvolveConfig, project: Project, terms: "OptimizeSpec | None" = None
) -> None:
    """Raise what `assemble` would of the proposer and the strategy, and open nothing."""
    _Assembly(request, config, project, terms)


def location_of(config: EvolveConfig, project: Project) -> str:
    is_set = "database" in config.model_fields_set
    return config.resolve_database() if is_set else StateFolder(project.snapshot.root).default_database


def ranking_of(config: EvolveConfig) -> Ranking:
    aims = config.objectives or {config.primary_metric: config.direction}
    first, *further = (Ranking(metric=metric, direction=direction) for metric, direction in aims.items())
    return replace(first, then=tuple(further))


class _Assembly:
    """Making it finds what is wrong with the proposer, the strategy and the variables."""

    def __init__(
        self, request: RunRequest, config: EvolveConfig, project: Project, terms: "OptimizeSpec | None"
    ) -> None:
        self._request, self._config, self._project, self._terms = request, config, project, terms
        self._folders = request.plugin_folders(project)
        self._notices = [(text, True) for text in config.warnings]
        passed_variables(config)
        self._mask = secrets_mask(config, request.keys, code=project.sources.original("").code)
        self._proposing = Proposing(config, project, ranking_of(config), self._folders, self._tell, terms)
        self._scorer = build_scorer(config, self._folders, terms)
        self._strategy = _strategy_of(config, self._folders)

    def run(
        self,
        make_run: Callable[..., _Run],
        resources: ExitStack,
        confirm: Confirm,
        slots: Slots | None,
        plan: str,
        part: StageContext | None,
    ) -> _Run:
        request, config, project, proposing = self._request, self._config, self._project, self._proposing
        state, location = StateFolder(project.snapshot.root), location_of(config, project)
        is_builtin = proposing.name == "builtin"
        if part:
            place, executor, storage = part.of.started.executor, part.executor, part.of.database.storage
        else:
            place = executor_name(config, project, builtin=is_builtin, confirm=confirm)
            executor = named_executor(place, request, config, project, lambda text: database.notify(text))
            self._notices += [(text, True) for text in sandbox_warnings(config, place)]
            if Path(location).is_relative_to(state.path):
                state.create()
            storage = resources.enter_context(closing(open_storage(location, self._folders)))
        id = request.resume if isinstance(request.resume, str) else new_run_id()
        lease = resources.enter_context(leased(storage, id))
        overview_builder = OverviewBuilder()
        database = ProgramDatabase(storage, id, _follower=overview_builder.add)
        started = replace(self._start(database, place), plan=plan, part_of=part.of.database.run if part else "")
        self._introduce(database, started)
        concurrency, lanes = pace(config, started.limits, proposing.name, executor.settings.workers)
        budget = Budget(started.limits, database, builtin=is_builtin)
        budget.cap.verdict_share = None if part else proposing.verdict_share
        mask = prompts_mask(self._mask, project.sources.credentials)
        proposer, models = proposing.parts(database, budget, concurrency, mask)
        run = make_run(
            started=started,
            strategy=self._strategy,
            proposer=proposer,
            scorer=self._scorer,
            models=models,
            min_gain=config.min_gain,
            tunes=config.tune_constants,
            executor=executor,
            database=database,
            overview_builder=overview_builder,
            slots=part.of.slots if part else slots,
            keeps_holds=request.operator is not None,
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
        if not part and (not request.operator or request.operator.keeps_runs):
            state.remember(Latest(id, location, request.script_folder(project)))
        return run

    def _start(self, database: ProgramDatabase, executor: str) -> RunStarted:
        request, config, project, proposer = self._request, self._config, self._project, self._proposing.name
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
            limits=request.operator.bounded(limits, proposer) if request.operator else limits,
            flags=recorded_flags(request.flags, config.proposer, self._mask),
            flags_folder=str(request.flags[0].folder),
            settings=recorded_settings(config, proposer, models, self._mask),
            optimize_request=self._terms.optimize_request if self._terms else None,
            module=project.command.module,
            entry_point=project.entry_point,
        )

    def _introduce(self, database: ProgramDatabase, started: RunStarted) -> None:
        require_same(database, self._project, started, self._request.plan.files if self._request.plan else ())
        if database.started and database.started.proposer in ASKS_THE_MODEL and self._config.proposer == "auto":
            find_endpoints(self._config, required=True)  # A lost key must not turn a paid run into a free one.
        if not database.started and self._request.resume and not self._request.operator and not started.part_of:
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
        for key in secret_flags(self._request.flags, self._mask):
            self._tell(f"`{key}` holds headers or a secret, which are not stored. To resume, give it again.")

    def _starters(self, database: ProgramDatabase, part: StageContext | None) -> Sequence[Proposal]:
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
