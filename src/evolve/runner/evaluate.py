"""`evolve eval`: scores the working tree or a stored program again, alone or against another program.

A stored program is scored inside today's working tree, so a change outside the targets affects both programs in a
comparison.
"""

import ast
import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, find_project_root, read_saved_settings
from evolve.database.summary import BASELINE, hashes_of
from evolve.errors import ExecutionError, InvalidConfigError, NoRunError
from evolve.events import Context, RunStarted
from evolve.masking import HIDDEN
from evolve.program import OptimizeRequest, Program, Usage
from evolve.ranking import Metrics, mean_metrics
from evolve.runner.history import History, StoredRun
from evolve.runner.request import RunRequest, find_settings_folder, load, request_for, request_for_path, scratch_folder
from evolve.runner.standalone import (
    EXECUTOR_SETTINGS,
    MODEL_SETTINGS,
    SCORING_SETTINGS,
    StandaloneEvaluator,
    explain_failure,
)
from evolve.runner.state_folder import StateFolder
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.search import statistics as evidence
from evolve.search.comparison import FailedRunError, Loss, PairedComparison
from evolve.search.evaluator import Evaluator
from evolve.source.document import Document, is_python
from evolve.source.file_hashes import is_same_content
from evolve.source.patch import rebase_program
from evolve.source.project import Project, is_generated
from evolve.source.target_file import index_definitions, parse_document

SETTINGS = (
    *SCORING_SETTINGS,
    "command",
    "targets",
    "holdout_paths",
    "judge",
    "seed",
    "database",
    *EXECUTOR_SETTINGS,
    *MODEL_SETTINGS,
)
"""The settings that affect how a program is scored again."""
LATEST = "latest"
_WORKING_TREE_ID = "tree.0"

_StoredProgram = tuple[StoredRun, Program]


@dataclass(kw_only=True)
class Scores:
    """The scores of one program, or of the working tree."""

    program: str | None
    """Its id, or `None` for the working tree."""
    metrics: Metrics = field(default_factory=dict)
    holdout: Metrics | None = None
    notes: dict[str, str] = field(default_factory=dict)
    runs: int = 0
    """How many evaluations `metrics` is the mean of."""
    error: str | None = None

    @property
    def name(self) -> str:
        """How a sentence refers to what was scored."""
        return f"Program {self.program}" if self.program else "The working tree"


@dataclass(kw_only=True)
class EvalReport:
    """The result of `evolve eval`. `--json` prints these fields."""

    script: str | None
    blueprint: str | None = None
    """The blueprint that scores, if no script does."""
    primary_metric: str
    direction: str
    scored: Scores
    against: Scores | None = None
    regression: bool = False
    loss: Loss | None = None
    on_holdout: bool = False
    """Whether the loss was found on the holdout."""
    verdict: str = ""
    usage: Usage = field(default_factory=Usage)
    warnings: list[str] = field(default_factory=list)


def evaluate(
    what: str | None, against: str | None, arguments: tuple[str, ...], flags: Layer, standalone: StandaloneEvaluator
) -> EvalReport:
    """Score `what`, compare it with `against` if that is given, and return the report.

    `what` is a script, a task's folder, a run, a program, or `None` for the working tree. `against` is a run or a
    program.
    """
    if against == "":  # As from a variable that CI has not set, which must not pass for "no regression".
        raise InvalidConfigError(f"--against is empty. Give it a run's id, RUN.N or `{LATEST}`.")
    script = (flags.folder / what).resolve() if what and (is_python(what) or Path(what).exists()) else None
    stored = None if script else what
    if against is None and (script or (not what and "command" in flags.values)):
        return _evaluate(request_for_path(script, flags, flags.folder, arguments), standalone)
    try:
        history = _open_history(flags, script)
    except NoRunError as error:
        hint = "Name the run's database in `--database`." if against else "To score a script: evolve eval main.py"
        raise NoRunError(f"{error}\n{hint}") from error
    with closing(history):
        run = _find_run(history, against or stored)
        return _evaluate(
            rebuild_request(run, history.location, flags, script, arguments),
            standalone,
            run,
            _find_program(history, stored) if stored else None,
            _find_program(history, against) if against else None,
        )


def _find_changed_files(run: StoredRun, project: Project) -> list[str]:
    """List the files without targets that have changed since the run."""
    stored = {path: each for path, each in run.log.get("hashes").items() if not is_generated(path)}
    hashes, files = hashes_of(project, stored), project.sources.files
    return [path for path in stored if path not in files and not is_same_content(stored[path], hashes.get(path))]


def _find_changes_around_targets(run: StoredRun, then: Program, project: Project, now: Program) -> list[str]:
    """List the files with targets whose other code has changed since the run.

    `then` is a stored program, and `now` is the same program moved into today's project.
    """
    rendered, files = project.sources.render(now), project.sources.files
    return [
        path
        for path, file in run.sources.files.items()
        if file.render(then) != rendered.get(path, files[path].document.content)
    ]


def _has_same_scoring(run: StoredRun, project: Project) -> bool:
    """Return whether the command and the entry point are the run's own, so that old and new scores are comparable."""
    started, command = run.summary.started, project.command
    if (started.scored_by, started.arguments, started.entry_point) != (
        project.scored_by,
        command.arguments,
        project.entry_point,
    ):
        return False
    if command.script not in run.sources.files or command.script not in project.sources.files:
        scorer = project.scorer_file or command.script
        stored = run.log.get("hashes")
        return bool(stored.get(scorer) == hashes_of(project, stored).get(scorer))
    then, now = (
        _dump_definition(each.sources.files[command.script].document, project.entry_point) for each in (run, project)
    )
    return then == now


def _dump_definition(document: Document, name: str) -> str:
    return ast.dump(index_definitions(parse_document(document)).get(name) or ast.Pass())


def _open_history(flags: Layer, script: Path | None) -> History:
    """Open the stored runs, from the database that the settings name or else from the nearest state folder."""
    folder = (script if script.is_dir() else script.parent) if script else flags.folder
    is_task = script and script.is_dir()
    saved = read_saved_settings(find_settings_folder(folder.resolve(), flags.folder) if is_task else folder)
    config = EvolveConfig(saved, [flags])
    is_named = "database" in flags.values or ("database" in config.model_fields_set and not StateFolder.above(folder))
    return History(config.resolve_database() if is_named else None, folder)


def rebuild_request(
    run: StoredRun, database: str, flags: Layer, script: Path | None, arguments: tuple[str, ...]
) -> RunRequest:
    """Return a run request that scores programs as the stored run did.

    `script` and `arguments` replace the run's own, if they are given.
    """
    started = run.summary.started
    if started.optimize_request:
        if script or arguments:
            extra = script.name if script else "the arguments"
            raise InvalidConfigError(f"Run {run.log.run} is scored by a blueprint, not by a script. Leave {extra} out.")
        return _rebuild_optimize_request(run, started.optimize_request, database, flags)
    if started.task_folder and script and script.is_dir():
        root = _find_working_tree(run, script)
    elif script and script.as_posix().endswith(f"/{started.script}"):
        root = script.parents[started.script.count("/")]
    else:
        root = find_project_root(script.parent) if script else _find_working_tree(run, flags.folder)
    then = Path(started.flags_folder or started.root)
    cwd = root / then.relative_to(started.root) if then.is_relative_to(started.root) else root
    if script is None and not started.command:
        script = root / (started.task_folder or started.script)
    if not arguments and script == root / started.script:
        arguments = started.arguments
        if any(HIDDEN in argument for argument in arguments):
            raise InvalidConfigError(
                f"The arguments of run {run.log.run} held a secret, which was not stored.\n"
                f"Give them again: evolve eval {started.script} -- ARGUMENTS"
            )
    # The run's paths outside the project are still where they were, unless the project has moved.
    folder = then if root == Path(started.root) else cwd
    earlier = Layer(f"the flags of run {run.log.run}", folder, {**_restore_settings(started), "database": database})
    request = replace(request_for_path(script, flags, cwd, arguments), earlier=earlier)
    is_the_same = script == root / started.script
    return replace(request, module=started.module, entry_point=started.entry_point or None) if is_the_same else request


def _rebuild_optimize_request(
    run: StoredRun, optimize_request: OptimizeRequest, database: str, flags: Layer
) -> RunRequest:
    started = run.summary.started
    root = _find_working_tree(run, flags.folder)
    kept = {key: value for key, value in started.flags.items() if key in SETTINGS}
    earlier = Layer(f"the flags of run {run.log.run}", root, {**kept, "database": database})
    optimize_request = replace(optimize_request, targets=tuple(target.id for target in started.targets))
    return replace(request_for(optimize_request, flags, root), earlier=earlier)


def _find_working_tree(run: StoredRun, here: Path) -> Path:
    """Return the root of the run's project on this machine. The run may come from another path, as in CI."""
    started, state = run.summary.started, StateFolder.above(here)
    script = started.targets[0].path if is_generated(started.script) else started.script
    if Path(run.summary.started.root).parent.name == run.log.run:
        raise InvalidConfigError(f"Run {run.log.run} is a submitted task, which has no working tree to be scored in.")
    roots = [run.root] if run.is_ours else [here, find_project_root(here), *([state.root] if state else [])]
    for root in roots:
        if (root / script).is_file() or (started.task_folder and run.is_ours and (root / started.task_folder).is_dir()):
            return root
    rename = f", or name the script as it is now: evolve eval SCRIPT --against {run.log.run}"
    raise InvalidConfigError(
        f"Run {run.log.run} was started from {script}, which is not in {roots[0]}.\n"
        f"Go to its project{', or put that file back.' if is_generated(started.script) else rename}"
    )


def _restore_settings(started: RunStarted) -> dict[str, object]:
    """Return the stored run's flags and ranking as settings.

    Settings that only steer the search are set to `None`, so that a decorator may compute their values.
    """
    ranking = started.ranking
    return {
        **dict.fromkeys(EvolveConfig.model_fields.keys() - {*SETTINGS, "models", "api_key"}),
        **started.flags,
        "primary_metric": ranking.metric,
        "direction": ranking.direction,
        "objectives": {each.metric: each.direction for each in ranking.objectives if ranking.then},
    }


def _find_run(history: History, name: str | None) -> StoredRun:
    return history.run(None if name == LATEST else name)


def _find_program(history: History, name: str) -> _StoredProgram:
    """Return the named program with its run. A run's name means its winner, or else its original."""
    run = _find_run(history, name)
    program = run.program(name) if "." in name else run.winner() or run.program("0")
    if not program.targets:
        raise InvalidConfigError(f"Program {program.id} has no code, since it was `{program.status}`. Name another.")
    return run, program


def _evaluate(
    request: RunRequest,
    standalone: StandaloneEvaluator,
    run: StoredRun | None = None,
    stored: _StoredProgram | None = None,
    against: _StoredProgram | None = None,
) -> EvalReport:
    """Load the project for a request, and score the stored program or the working tree in it."""
    with scratch_folder() as scratch:
        config, project, spec = load_as_in_run(request, scratch / "project", run, standalone)
        program = _transplant(stored, project) if stored else project.sources.original(_WORKING_TREE_ID)
        reference = _transplant(against, project) if against else None

        async def measure() -> EvalReport:
            async with standalone.open(request, config, project, spec) as evaluator:
                measurement = _Measurement(evaluator, standalone, project, config.timeout)
                report = await measurement.build_report(program, reference)
                if against and not report.regression:
                    await measurement.compare_with_stored_score(against, program, report)
                return report

        report = asyncio.run(measure())
    if request.optimize_request:  # Its script is generated, and in no folder that the user has.
        report = replace(report, script=None, blueprint=request.optimize_request.blueprint)
    return replace(report, usage=standalone.database.tally.usage)


def load_as_in_run(
    request: RunRequest, copy: Path, run: StoredRun | None, standalone: StandaloneEvaluator
) -> tuple[EvolveConfig, Project, OptimizeSpec | None]:
    """Load today's project into the folder `copy`, to be scored as the run scored it."""
    if run and request.optimize_request:
        return _load_optimize_run(request, copy, run, standalone)
    return *load(request, copy), None


def compare_with_working_tree(
    stored: _StoredProgram,
    request: RunRequest,
    config: EvolveConfig,
    project: Project,
    spec: OptimizeSpec | None,
    standalone: StandaloneEvaluator,
) -> EvalReport:
    """Measure the working tree with a stored program applied to it, against the working tree as it is."""
    tree, moved = project.sources.original(_WORKING_TREE_ID), _transplant(stored, project)
    edited = stored[0].sources.render(stored[1])
    targets = {each.id: (moved if each.path in edited else tree).targets[each.id] for each in project.sources.targets}
    program = replace(moved, targets=targets, helpers={path: moved.helpers.get(path, ()) for path in edited})

    async def measure() -> EvalReport:
        async with standalone.open(request, config, project, spec) as evaluator:
            return await _Measurement(evaluator, standalone, project, config.timeout).build_report(program, tree)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(measure())
    with ThreadPoolExecutor(1) as pool:  # The caller is inside an event loop, as in a notebook.
        return pool.submit(asyncio.run, measure()).result()


def _load_optimize_run(
    request: RunRequest, copy: Path, run: StoredRun, standalone: StandaloneEvaluator
) -> tuple[EvolveConfig, Project, OptimizeSpec]:
    """Load the project of a stored `evolve optimize` run.

    The run's own inputs are used, and the working tree must still behave like the run's original.
    """
    from evolve.runner.optimize import load_optimize
    from evolve.scorers.function.targets import is_test_file

    config, project, spec = load_optimize(request, copy)
    if spec.blueprint.scores_a_prompt:
        return config, project, spec
    if (baseline := run.log.get(BASELINE)) is None:
        raise InvalidConfigError(f"Run {run.log.run} ended before it had inputs to score with. Name another.")
    standalone.database.log.put(BASELINE, baseline)
    then = project.sources.render(_transplant((run, run.sources.original(f"{run.log.run}.0")), project))
    originals = {
        **spec.scoring_request.originals,
        **{path: content.decode("latin-1") for path, content in then.items()},
    }
    spec = replace(spec, scoring_request=replace(spec.scoring_request, originals=originals, tests_may_go=True))
    if edited := [path for path in _find_changed_files(run, project) if is_test_file(path)]:
        standalone.notify(f"The tests in {', '.join(edited[:5])} have changed. New or renamed ones do not count.")
    return config, project, spec


def _transplant(stored: _StoredProgram, project: Project) -> Program:
    """Return a stored program as it would be in today's project. Raises `InvalidConfigError` if it does not fit."""
    run, program = stored
    try:
        return rebase_program(program, run.sources, project.sources)
    except InvalidConfigError as error:
        raise InvalidConfigError(
            f"Program {program.id} no longer fits the working tree. {error}\n"
            "Undo that change, or use a newer run: `--iterations 0` stores the working tree as one."
        ) from error


class _Measurement:
    """Scores one program, compares it with a reference, and writes the report."""

    def __init__(self, evaluator: Evaluator, standalone: StandaloneEvaluator, project: Project, timeout: float) -> None:
        self._evaluator, self._project, self._timeout = evaluator, project, timeout
        self._ranking, self._notify = standalone.database.ranking, standalone.notify
        self._context: Context = "search"

    async def build_report(self, program: Program, reference: Program | None) -> EvalReport:
        """Score the program, and compare it with the reference if there is one."""
        report = EvalReport(
            script=self._project.scored_by,
            primary_metric=self._ranking.metric,
            direction=self._ranking.direction,
            scored=Scores(program=None if program.id == _WORKING_TREE_ID else program.id),
            against=Scores(program=None if reference.id == _WORKING_TREE_ID else reference.id) if reference else None,
        )
        try:
            await self._score(program, report.scored, report.warnings)
            if reference and report.against:
                await self._compare(program, reference, report, report.against)
        except FailedRunError as failed:
            why = explain_failure(failed.evaluation, self._timeout)
            if failed.program is not program and failed.program.id == _WORKING_TREE_ID:
                raise ExecutionError(f"The working tree fails, so there is nothing to compare with.\n{why}") from None
            if failed.program is not program:
                raise ExecutionError(
                    f"Program {failed.program.id} fails in the working tree, so there is nothing to compare with.\n"
                    f"{why}\nIf the code around it has moved on, use a newer run: `--iterations 0` stores one."
                ) from None
            report.scored.error, report.regression = why, reference is not None
            where = " on the holdout" if self._context == "holdout" else ""
            report.verdict = f"{report.scored.name} fails{where}."
        return report

    async def compare_with_stored_score(self, stored: _StoredProgram, program: Program, report: EvalReport) -> None:
        """Add a regression or a warning to the report if the reference now scores worse than it did in its run.

        A loss that affects both programs shows only in this way. It is a regression only if it cannot be noise.
        """
        run, then = stored
        project = self._project
        objective = self._ranking.objectives[0]
        fresh = report.against.metrics if report.against else {}
        if not all(objective.metric in each for each in (then.metrics, fresh)) or not objective.beats(
            then.metrics, fresh
        ):
            return
        changed = _find_changed_files(run, project) + _find_changes_around_targets(
            run, then, project, _transplant(stored, project)
        )
        if not changed:
            return
        was, now = then.metrics[objective.metric], report.scored.metrics[objective.metric]
        files = ", ".join(sorted(changed)[:5])
        is_code = not run.summary.started.optimize_request and any(map(is_python, changed))
        is_lost = objective.beats(then.metrics, report.scored.metrics)
        if is_lost and is_code and _has_same_scoring(run, project) and await self._is_repeatable(program, now):
            size = abs(was - now)
            report.regression, report.loss = True, Loss(metric=objective.metric, size=size, low=size, high=size)
            report.verdict = (
                f"{report.scored.name} scores {now:.6g} every time, and {then.id} scored {was:.6g} in its run. The "
                f"cause is outside the targets: see {files}. If that is meant, store a new run with `--iterations 0`."
            )
        else:
            report.warnings.append(
                f"{then.id} scored {was:.6g} in its run, and {fresh[objective.metric]:.6g} now. That may be noise, or "
                f"a change outside the targets, which both sides share: see {files}."
            )

    async def _is_repeatable(self, program: Program, score: float) -> bool:
        """Return whether several more runs all give exactly this score."""
        for _ in range(min(evidence.LOOKS)):
            if (await self._evaluator.score(program, "verdict")).metrics.get(self._ranking.metric) != score:
                return False
        return True

    async def _score(self, program: Program, scores: Scores, warnings: list[str]) -> None:
        """Score a program once with every check, and fill in `scores`. Raises `FailedRunError` if it fails."""
        contexts: list[Context] = ["search", "holdout"] if self._project.holdout else ["search"]
        for context in contexts:
            self._context = context
            evaluation = await self._evaluator.score(program, context)
            if evaluation.error:
                raise FailedRunError(program, evaluation)
            if context == "holdout":
                scores.holdout = evaluation.metrics
            else:
                scores.metrics, scores.notes, scores.runs = evaluation.metrics, dict(evaluation.notes), 1
            if evaluation.target_ran is False:
                warnings.append(f"{scores.name} was scored, but none of its targets ran.")

    async def _compare(self, program: Program, reference: Program, report: EvalReport, against: Scores) -> None:
        """Measure both programs in pairs of fresh runs, and put the verdict in the report."""
        scored, render = report.scored, self._project.sources.render
        other = against.program or "the working tree"
        if render(program) == render(reference):
            report.against = replace(scored, program=reference.id)
            report.verdict = f"{scored.name} has the same targets as {other}."
            return
        await self._score(reference, against, report.warnings)
        self._notify(f"Measuring {scored.program or 'the working tree'} and {other} side by side.")
        fresh = await self._measure_loss("verdict", program, reference, report)
        # A judge scores the metrics that are no objective only once.
        scored.metrics = {**scored.metrics, **mean_metrics(fresh.runs)}
        against.metrics = {**against.metrics, **mean_metrics(fresh.reference_runs)}
        scored.runs = against.runs = len(fresh.runs)
        if self._project.holdout and not report.loss:
            fresh = await self._measure_loss("holdout", program, reference, report)
            scored.holdout, against.holdout = mean_metrics(fresh.runs), mean_metrics(fresh.reference_runs)
        if loss := report.loss:
            report.regression, report.on_holdout = True, self._context == "holdout"
            interval = f" (95% interval {loss.low:.4g} to {loss.high:.4g})" if loss.low != loss.high else ""
            where = " on the holdout" if report.on_holdout else ""
            report.verdict = (
                f'{scored.name} is worse than {other} in "{loss.metric}"{where} '
                f"by {loss.size:.4g}{interval}, over {len(fresh.runs)} fresh runs of each."
            )
        else:
            report.verdict = (
                f"{scored.name} is not shown to be worse than {other}, in {scored.runs} fresh runs of each."
            )

    async def _measure_loss(
        self, context: Context, program: Program, reference: Program, report: EvalReport
    ) -> PairedComparison:
        self._context = context
        comparison = PairedComparison(self._evaluator, context, program, reference)
        report.loss = await comparison.loss(self._ranking)
        return comparison
