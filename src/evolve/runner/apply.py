"""Writes a winner into the project, unless it no longer wins there."""

from collections.abc import Callable

from evolve.errors import EvolveError
from evolve.program import Program
from evolve.runner.changes import find_changes, find_changes_on_disk, has_other_ranking
from evolve.runner.evaluate import EvalReport, compare_with_working_tree, load_as_in_run
from evolve.runner.history import StoredRun
from evolve.runner.request import RunRequest, scratch_folder
from evolve.runner.standalone import StandaloneEvaluator
from evolve.source.patch import apply_program, merge_program


def apply_winner(
    run: StoredRun, winner: Program, make_request: Callable[[], RunRequest], standalone: StandaloneEvaluator
) -> list[str]:
    """Write the winner into the project's files, and return the paths that changed.

    If the scorer or its data may have changed since the run, the winner is first measured again, with the request from
    `make_request`. Raises `EvolveError`, and changes nothing, if it does not fit the files or is no longer better.
    """
    if not merge_program(run.sources, winner, run.root):
        return []
    if has_other_ranking(run):
        raise EvolveError(
            f"Nothing was changed. The run was to {run.summary.started.ranking.describe()}, and that has changed.\n"
            f"To score its winner afresh, start a run with --start-from {run.log.run}"
        )
    if changed := find_changes_on_disk(run):
        try:
            with scratch_folder() as scratch:
                request = make_request()
                config, project, spec = load_as_in_run(request, scratch / "project", run, standalone)
                if changed := find_changes(run, project):
                    standalone.notify(f"{_list_files(changed)} changed since the run, so the winner is measured again.")
                    report = compare_with_working_tree((run, winner), request, config, project, spec, standalone)
                    _require_gain(report, standalone)
        except EvolveError as error:
            raise EvolveError(
                f"Nothing was changed, because {_list_files(changed)} changed since the run, and the gain of "
                f"{winner.id} could not be confirmed.\n{error}\n"
                f"To search on from it, use --start-from {run.log.run}. "
                f"To take it as it is: evolve diff {run.log.run} | git apply"
            ) from error
    return apply_program(run.sources, winner, run.root)


def _require_gain(report: EvalReport, standalone: StandaloneEvaluator) -> None:
    """Raise `EvolveError` if the winner fails, is shown to be worse, or is no better on average."""
    if report.regression or report.against is None:
        raise EvolveError("\n".join(filter(None, (report.verdict, report.scored.error))))
    ours, theirs, metric = report.scored.metrics, report.against.metrics, report.primary_metric
    if not standalone.database.ranking.beats(ours, theirs):
        raise EvolveError(f'It now scores {ours[metric]:.6g} in "{metric}", and your code scores {theirs[metric]:.6g}.')


def _list_files(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (" and more" if len(paths) > 5 else "")
