"""Builds the run of a whole program, and the run of each of its stages."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import Layer
from evolve.errors import RejectedError
from evolve.executor.base import Executor
from evolve.program import PAID, Evaluation, Job
from evolve.proposers import Proposal
from evolve.runner.builders.executor import Confirm
from evolve.runner.builders.limits import limits_for
from evolve.runner.builders.run import assemble_run, assemble_stage_run, prepare_run
from evolve.runner.generated import add_file
from evolve.runner.hot_spots import describe_program
from evolve.runner.optimize import capture_targets
from evolve.runner.plans.budget import BUDGETS, Amounts, amounts_in
from evolve.runner.request import RunRequest, scratch_folder
from evolve.runner.resume import load_starters
from evolve.runner.whole_program.run import WholeProgramRun
from evolve.runner.whole_program.steps import HotSpotStep
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.search.evaluator import Slots
from evolve.search.run import Run
from evolve.source.project import Project
from evolve.source.snapshot import Snapshot
from evolve.source.splice import splice

_PLAN = "hot spots"
_BUILTIN_SECONDS = 120
"""The budget of the built-in proposer for a whole program, if none is set."""
_ENOUGH_SPEEDUP = 20
"""A stage ends at this gain, and leaves its budget to the others. A new profile says whether more is worth having."""


def build_whole_program_run(
    request: RunRequest,
    config: EvolveConfig,
    project: Project,
    spec: OptimizeSpec,
    resources: ExitStack,
    confirm: Confirm,
    slots: Slots | None,
) -> WholeProgramRun:
    """Build the run that holds the budget, combines the gains and gives the verdict. It proposes nothing itself."""
    idle = Layer("the whole program", request.cwd, {"iterations": 0, "alert_stall": 0})
    own = config.with_layer(idle, without=[*BUDGETS, "patience", "tune_constants", "start_from"])
    setup = prepare_run(request, own, project, spec)
    limits = limits_for(config, setup.proposer.name)
    limits = request.operator.bound_limits(limits, setup.proposer.name) if request.operator else limits
    given = zip(
        BUDGETS, (limits.iterations, limits.seconds, limits.tokens, limits.cost, limits.evaluations), strict=True
    )
    caps = amounts_in(config) | {key: amount for key, amount in given if amount is not None}
    if limits.search_seconds:
        caps.setdefault("max_time", _BUILTIN_SECONDS)
    stages = _StageBuilder(request, config, spec)
    make_run = partial(
        WholeProgramRun,
        slots=slots,
        spec=spec,
        caps=caps,
        is_paid=setup.proposer.name in PAID,
        build_stage=stages.build,
    )
    return assemble_run(make_run, setup, resources, confirm, plan=_PLAN)


@dataclass(frozen=True)
class _StageBuilder:
    """Builds stages. Each is an ordinary `optimize` run, on a copy of the project that has the gains so far."""

    request: RunRequest
    config: EvolveConfig
    spec: OptimizeSpec

    def build(
        self, whole: Run, id: str, step: HotSpotStep, files: Mapping[str, bytes], budget: Amounts, resources: ExitStack
    ) -> Run:
        """Build the run with this id for a step. `files` holds the gains so far."""
        values = {
            **budget,
            "target_score": _ENOUGH_SPEEDUP,
            "seed": zlib.crc32(f"{whole.started.seed} {step.name}".encode()),
            "instructions": f"{self.config.instructions}\n{self._describe(step)}".strip(),
        }
        layer = Layer(f"the stage {step.name}", self.request.cwd, values)
        config = self.config.with_layer(layer, without=[*BUDGETS, "start_from", "target_score"])
        base = whole.executor.project
        snapshot = _copy_with(base.snapshot, files, resources.enter_context(scratch_folder()) / "project")
        project, spec = capture_targets(config, snapshot, base.command, self._narrow_spec(step))
        setup = prepare_run(replace(self.request, resume=id), config, project, spec)
        setup.notices.clear()  # The run of the whole program has given them.

        def make_run(*, executor: Executor, **parts: object) -> Run:
            return Run(executor=_PatchedExecutor(executor, project, files), **parts)  # type: ignore[arg-type]

        starters = _select_starters(load_starters(self.config, base, whole.database.storage), project)
        return assemble_stage_run(make_run, setup, resources, whole, starters)

    def _narrow_spec(self, step: HotSpotStep) -> OptimizeSpec:
        targets, asked, scoring = (
            (step.function.target, *step.callers),
            self.spec.optimize_request,
            self.spec.scoring_request,
        )
        if not step.function.share:  # The workload never calls it, so its inputs must come from the tests.
            asked, scoring = replace(asked, workload="", benchmarks=()), replace(scoring, workload="")
        names = tuple(f"{each.path}::{each.name}" for each in targets)
        return replace(
            self.spec,
            optimize_request=replace(asked, targets=names, whole_program=False, changed="", branch=""),
            scoring_request=replace(scoring, targets=targets),
        )

    def _describe(self, step: HotSpotStep) -> str:
        """Tell the model why it is shown these functions."""
        name, share = step.function.target.name.partition("#")[0], step.function.share
        why = f"`{name}` takes {share:.0%} of the time of {describe_program(self.spec)}." if share else ""
        why += f" From an earlier attempt: {step.lesson}" if step.lesson else ""
        if not step.callers:
            return why
        return (
            f"{why} Its callers are shown too, and may change: they might call it less often, or give their work to a "
            "new helper that takes it all at once. Each of them must keep its signature and its behaviour."
        )


def _copy_with(snapshot: Snapshot, files: Mapping[str, bytes], folder: Path) -> Snapshot:
    """Return a snapshot in `folder` that has these files in place of its own. The others are hard links."""
    snapshot = replace(snapshot, copy=snapshot.copy.duplicate(folder))
    for path, content in files.items():
        snapshot = add_file(snapshot, path, content)
    return snapshot


def _select_starters(starters: Sequence[Proposal], project: Project) -> list[Proposal]:
    """Return the programs of `start_from` that change one of the project's targets."""
    original, chosen = project.sources.original(""), []
    for starter in starters:
        with suppress(RejectedError):
            if splice(project.sources, original, starter.code).targets != original.targets:
                chosen.append(starter)
    return chosen


class _PatchedExecutor(Executor):
    """A stage's view of the shared executor, in which the gains so far are part of the project."""

    def __init__(self, executor: Executor, project: Project, files: Mapping[str, bytes]) -> None:
        self._executor, self._files = executor, files
        self.project = project
        self.settings = executor.settings

    async def run(self, job: Job) -> Evaluation:
        return await self._executor.run(replace(job, files={**self._files, **job.files}))
