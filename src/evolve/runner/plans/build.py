"""Builds a plan's own run, which carries out the stages and gives the verdict."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.programs import list_run_ids, stage_run_id
from evolve.database.summary import load_summary
from evolve.errors import InvalidConfigError, importing_extra
from evolve.program import Program
from evolve.proposers import Proposer
from evolve.proposers.llm.endpoint import has_model
from evolve.ranking import Ranking
from evolve.runner.builders.executor import Confirm
from evolve.runner.builders.limits import BUILTIN_SECONDS
from evolve.runner.builders.run import assemble_run, assemble_stage_run, location_of, prepare_run
from evolve.runner.plans.budget import BUDGETS, Amounts, amounts_in
from evolve.runner.plans.execute import PlanExecution, config_for
from evolve.runner.plans.focus import as_proposal
from evolve.runner.plans.runs import PlanRun, StageRun
from evolve.runner.plans.stages import Plan, PlanContext, Stage, fingerprint, require_valid_graph
from evolve.runner.request import RunRequest
from evolve.runner.state_folder import StateFolder
from evolve.search.run import Run
from evolve.source.project import Project

_RUNS_SEARCHED = 200


def build_plan(
    request: RunRequest, config: EvolveConfig, project: Project, resources: ExitStack, confirm: Confirm
) -> Run:
    """Expand the request's plan into stages, check them all, and build the plan's run."""
    plan = request.plan
    assert plan
    with importing_extra("plans", "A plan"):
        if not find_spec("langgraph.checkpoint.sqlite"):  # The slow import happens later, while the original is scored.
            raise ImportError
    if plan.review_frequency and location_of(config, project) == "memory":
        raise InvalidConfigError(
            "A review is answered from another process, which cannot reach the `memory` database.\n"
            "Leave `database` out or name a file, or leave out `with_human_guidance`."
        )
    request = replace(request, keys=plan.keys(config))
    given = {
        find_setting(key)
        for layer in (*plan.settings, *request.flags)
        for key, value in layer.values.items()
        if value is not None
    }
    amounts = amounts_in(config)
    # Saved `iterations` are meant for a plain run, and are no reason to refuse or cut short a plan.
    caps = {key: amount for key, amount in amounts.items() if key != "iterations" or key in given}
    stages = plan.stages(PlanContext(targets=project.targets, budget=caps))
    require_valid_graph(stages, {key: amount for key, amount in caps.items() if key in given})
    for stage in {repr(stage.settings): stage for stage in stages}.values():
        prepare_run(request, config_for(stage, config, request, {}, 0), project)
    mark = fingerprint(stages, plan.review_frequency)
    request = _resume_unfinished(request, config, project, mark) if plan.resumes and not request.resume else request
    idle = Layer("the plan", request.cwd, {"iterations": 0, "alert_stall": 0})
    own = config.with_layer(idle, without=[*BUDGETS, "patience", "tune_constants"])
    try:
        run = assemble_run(PlanRun, prepare_run(request, own, project), resources, confirm, plan=mark)
    except InvalidConfigError as error:
        if plan.resumes and "cannot be resumed" in str(error):
            raise type(error)(f"{error}\nTo start this plan afresh, use run().") from error
        raise
    run.execution = _build_execution(request, plan, config, run, stages, amounts, caps)
    return run


def _build_execution(
    request: RunRequest,
    plan: Plan,
    config: EvolveConfig,
    run: PlanRun,
    stages: Sequence[Stage],
    amounts: Amounts,
    caps: Amounts,
) -> PlanExecution:
    """Build the object that carries out the stages.

    `amounts` are all the set budgets, and `caps` those that bind the plan.
    """
    project = run.executor.project

    def build(
        stage: Stage,
        number: int,
        budget: Amounts,
        starts: Sequence[Program],
        take_proposer: Callable[[Ranking], Proposer | None],
        resources: ExitStack,
    ) -> StageRun:
        own = config_for(stage, config, request, budget, run.started.seed + number)
        id = stage_run_id(run.database.run, stage.name, number)
        starters = [as_proposal(each, project.sources, f"From {each.id}") for each in starts if each.parents]
        keeps_the_original = not starts or any(not each.parents for each in starts)
        make_run = partial(
            StageRun, keeps_the_original=keeps_the_original, focus=stage.focus, take_proposer=take_proposer
        )
        setup = prepare_run(replace(request, resume=id), own, project)
        return assemble_stage_run(make_run, setup, resources, run, starters)

    paid: dict[str, bool] = {}

    def is_paid(stage: Stage) -> bool:
        if (key := repr(stage.settings)) not in paid:
            paid[key] = has_model(config_for(stage, config, request, {}, 0))
        return paid[key]

    shares = sum(stage.share for stage in stages if not stage.pool)
    is_stored = plan.keeps_checkpoints and location_of(config, project) != "memory"
    return PlanExecution(
        run,
        stages,
        build,
        pool=_size_pool(
            config, amounts, caps, shares, is_paid=any(is_paid(stage) for stage in stages if not stage.pool)
        ),
        is_paid=is_paid,
        caps=caps,
        review_frequency=plan.review_frequency,
        checkpoints=StateFolder(project.snapshot.root).checkpoints_file(run.database.run) if is_stored else None,
    )


def _size_pool(config: EvolveConfig, amounts: Amounts, caps: Amounts, shares: float, *, is_paid: bool) -> Amounts:
    """Return the budget for the stages that have none of their own.

    If the plan has no budget either, a share of 1 gets what a plain run would.
    """
    if "iterations" in caps or (caps and "iterations" not in amounts):
        return caps
    if "iterations" in amounts or is_paid:
        return {**caps, "iterations": round(config.iterations * shares)}
    return {"max_time": BUILTIN_SECONDS * shares}


def _resume_unfinished(request: RunRequest, config: EvolveConfig, project: Project, mark: str) -> RunRequest:
    """Return the request with the id of this plan's latest run, if that run did not complete."""
    with closing(open_storage(location_of(config, project), request.plugin_folders(project))) as storage:
        for id in list_run_ids(storage)[::-1][:_RUNS_SEARCHED]:
            summary = load_summary(Log(storage, id))
            started = summary and (summary.started.plan, summary.started.scored_by, summary.started.root)
            if summary and started == (mark, project.scored_by, str(project.snapshot.root)):
                return request if summary.result.status == "completed" else replace(request, resume=id)
    return request
