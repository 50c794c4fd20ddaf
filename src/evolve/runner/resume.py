"""Continues from earlier work: `--resume` and `start_from`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, read_saved_settings
from evolve.database import ProgramDatabase, Storage
from evolve.database.summary import hashes_of, load_sources
from evolve.errors import EvolveError, InvalidConfigError, NoRunError
from evolve.events import RunStarted
from evolve.masking import Mask
from evolve.program import STARTER, KeptSolution, Program
from evolve.proposers import Proposal
from evolve.runner.builders.masks import mask_workload
from evolve.runner.changes import NOT_READ_BY_SCORERS
from evolve.runner.history import History
from evolve.runner.request import RunRequest, request_for
from evolve.runner.state_folder import StateFolder
from evolve.search.solutions import SOLUTION_FILE, read_solution
from evolve.source.capture import modules_of
from evolve.source.document import Document
from evolve.source.file_hashes import is_same_content
from evolve.source.project import Project, is_generated
from evolve.source.splice import splice


def find_run_to_resume(request: RunRequest) -> RunRequest:
    """Return the request with the id of the run to resume, and the flags that started that run.

    If there is no earlier run and none is needed, return the request as it is.
    """
    config = EvolveConfig(read_saved_settings(request.settings_folder), [request.overrides])
    optimize = request.optimize_request
    needs_earlier_targets = optimize is not None and not (optimize.targets or optimize.workload)
    location = config.resolve_database() if "database" in config.model_fields_set else None
    name = request.resume if isinstance(request.resume, str) else None
    try:
        with closing(History(location, request.script.parent)) as history:
            run = history.run(name, or_older=False)
    except NoRunError:
        if name or needs_earlier_targets:
            raise
        return request
    started = run.summary.started
    earlier = Layer(f"the flags of run {run.log.run}", Path(started.flags_folder or request.cwd), started.flags)
    if location is None:
        earlier = replace(earlier, values={**started.flags, "database": history.location})
    if needs_earlier_targets and started.optimize_request:
        request = request_for(started.optimize_request, request.overrides, run.root)
    return replace(request, resume=run.log.run, earlier=earlier)


def require_same(
    database: ProgramDatabase, project: Project, now: RunStarted, secrets: Mask, plan_files: Collection[Path] = ()
) -> None:
    """Raise `InvalidConfigError` if the project, scorer or ranking has changed since the run first started.

    Scores from before such a change must never be ranked against scores from after it.
    """
    then = database.started
    if then is None:
        return
    if then.optimize_request:  # Format 1 stored a workload as it was given.
        then = replace(then, optimize_request=mask_workload(then.optimize_request, secrets))
    changed = _list_changed_files(database, then, project, plan_files)
    if difference := next(_find_differences(then, now, changed), None):
        raise InvalidConfigError(
            f"Run {database.run} cannot be resumed, because {difference}.\n"
            f"To go on from its best program, scored afresh, use `start_from`: --start-from {database.run}"
        )


def _list_changed_files(
    database: ProgramDatabase, then: RunStarted, project: Project, plan_files: Collection[Path]
) -> list[str]:
    """Return the files that differ from a run's, and that could change a score."""
    hashes_then = database.log.get("hashes")
    hashes, paths = hashes_of(project, hashes_then), {target.path for target in then.targets}
    return [
        path
        for path, stored in hashes_then.items()
        if not is_generated(path)
        if not is_same_content(stored, hashes.get(path))
        if path in paths or _may_be_scored(path, project, plan_files)
        if not project.snapshot.hides(path)
    ]


def _find_differences(then: RunStarted, now: RunStarted, changed: Sequence[str]) -> Iterator[str]:
    """Yield each reason why the two starts are not of the same run. `changed` lists the files that were edited."""
    if then.plan != now.plan:
        if not then.plan:
            yield "it had no plan"
        elif now.plan:
            yield "its plan had other stages"
        else:
            yield "it had a plan, which the same --plan or run_with_checkpoints() goes on with"
    if now.optimize_request and then.optimize_request != now.optimize_request:
        yield "`evolve optimize` was asked for something else"
    if then.optimize_request and not now.optimize_request:
        yield "it was started by `evolve optimize`"
    if changed:
        more = " and more" if len(changed) > 5 else ""
        yield f"{', '.join(changed[:5])}{more} changed"
    if then.scored_by != now.scored_by:
        yield f"its `command` was: {then.command}" if then.command else f"it was started from {then.scored_by}"
    if then.arguments != now.arguments:
        yield f"the script's arguments were {list(then.arguments)}"
    if [target.id for target in then.targets] != [target.id for target in now.targets]:
        yield "it had other targets"
    if then.ranking != now.ranking:
        yield f"it was to {then.ranking.describe()}"
    if then.settings.get("scorer", "script") != now.settings["scorer"]:
        yield "its `scorer` was another"
    if then.settings.get("judge", {}) != now.settings["judge"]:
        yield "it had a different `judge`"
    if then.settings.get("checks", []) != now.settings["checks"]:
        yield "it had other `checks`"


def _may_be_scored(path: str, project: Project, plan_files: Collection[Path]) -> bool:
    """Return whether a change to the file could change a score.

    A file that describes a plan can do so only if the script, or a target, imports it.
    """
    snapshot, command = project.snapshot, project.command
    if (snapshot.root / path).is_dir() or (path.startswith("../") and path not in snapshot.external):
        return False  # A granted folder may hold caches, and a grant may be withdrawn.
    if snapshot.root / path not in plan_files:
        return not path.endswith(NOT_READ_BY_SCORERS)
    modules = modules_of(snapshot, command)
    return any(
        module.path == path
        for module in modules.find_reachable(command.script, [project.scorer_file, *project.sources.files])
    )


def load_starters(config: EvolveConfig, project: Project, storage: Storage) -> list[Proposal]:
    """Load the programs that `start_from` names, and check that each fits the targets."""
    found, original = [], project.sources.original("")
    for written in config.start_from:
        file, program = config.resolve_path("start_from", written), None
        if file.is_file():
            code = _read_starter_file(file, project)
        else:
            database, started, program = _find_starter(written, storage)
            code = load_sources(database.log, started).whole(program)
        try:
            splice(project.sources, original, code)
        except EvolveError as error:
            if program and program.targets == original.targets:  # It has been applied, and is now the original.
                continue
            raise InvalidConfigError(f"`start_from` cannot use {written}. {error}") from error
        found.append(Proposal(code=code, idea=f"From {written}", applied_by=STARTER))
    return found


def load_solutions(
    config: EvolveConfig,
    project: Project,
    storage: Storage,
    now: RunStarted,
    warn: Callable[[str], None],
    plan_files: Collection[Path] = (),
) -> list[tuple[KeptSolution, str]]:
    """Load the solutions of the runs that `start_from` names, each with its text.

    A solution cannot be scored again as a program can, so it is taken over only if nothing could change its score.
    """
    found = []
    for written in (each for each in config.start_from if not config.resolve_path("start_from", each).is_file()):
        database, then, program = _find_starter(written, storage)
        if (solution := read_solution(database)) is None:
            continue
        applied = load_sources(database.log, then).render(program)
        changed = [
            path
            for path in _list_changed_files(database, then, project, plan_files)
            if path not in applied.keys() & project.snapshot.hashes or project.snapshot.read(path) != applied[path]
        ]
        if difference := next(_find_differences(replace(then, plan=now.plan), now, changed), None):
            file = StateFolder(Path(then.root)).patch_file(database.run).with_name(SOLUTION_FILE)
            warn(
                f"The solution of run {database.run} is not taken over, because {difference}, so its score may not "
                f"hold. To build on it, have your code load a copy of {file}"
            )
        else:
            found.append(solution)
    return found


def _read_starter_file(file: Path, project: Project) -> dict[str, str]:
    """Return a file's text, under the path of the target file that it matches by name or suffix."""
    paths = [PurePosixPath(path) for path in project.sources.files]
    alike = [path for path in paths if path.name == file.name] or [path for path in paths if path.suffix == file.suffix]
    return {str(alike[0]) if len(alike) == 1 else "": Document(file.name, file.read_bytes()).text()}


def _find_starter(written: str, storage: Storage) -> tuple[ProgramDatabase, RunStarted, Program]:
    """Return the named program, or the named run's winner or best program, after its run and that run's start."""
    run, dot, number = written.partition(".")
    matches = [known for known in storage.runs() if run and known.startswith(run)]
    if len(matches) != 1:
        raise InvalidConfigError(
            f"`start_from` names {written}, which is neither a file nor one run. See `evolve runs`."
        )
    database = ProgramDatabase(storage, matches[0])
    winner = database.result.best.id if database.result and database.result.improved else None
    chosen = f"{database.run}.{number}" if dot else winner
    program = database.get(chosen) if chosen else database.best()
    if program is None or not program.targets or database.started is None:
        raise InvalidConfigError(f"`start_from` names {written}, which has no program to start from.")
    return database, database.started, program
