"""Stops a run whose original shows that nothing can come of it."""

from pathlib import PurePosixPath

from evolve import errors
from evolve.program import Evaluation
from evolve.source.project import Project
from evolve.source.secret_files import list_some
from evolve.source.snapshot import Snapshot

_OUTPUT_SHOWN = 1500


def require_sound(evaluation: Evaluation, project: Project, timeout: float, *, holdout: bool = False) -> None:
    who = f"The original's holdout, {project.holdout}()," if holdout else "The original"
    if evaluation.timed_out:
        raise errors.TimeoutError(
            f"{who} did not finish within the `timeout` of {timeout:g} s.\nRaise that setting, or make it faster."
        )
    if evaluation.error:
        lines = [f"{who} fails, so nothing was evolved.", evaluation.error.rstrip()]
        held = next((path for path in project.snapshot.held if PurePosixPath(path).name in evaluation.error), None)
        if held and not holdout:
            lines.append(f"{held} is in `holdout_paths`: only {project.holdout}() itself may read it.")
        lines += _hidden_secrets(evaluation, project.snapshot)
        if evaluation.output.strip():
            lines += ["Its last output:", evaluation.output[-_OUTPUT_SHOWN:].rstrip()]
        raise errors.ExecutionError("\n".join(lines))
    if evaluation.target_ran is False:
        names = ", ".join(target.id for target in project.targets)
        raise errors.ExecutionError(
            f"No target ran while {project.entry_point}() scored the original, so no change to {names} "
            "could move the score.\nCall the target from the entry point, or mark the code that it does call."
        )


def _hidden_secrets(evaluation: Evaluation, snapshot: Snapshot) -> list[str]:
    """Name the files that the failure mentions, or else all: code that finds none may fail in any way later on."""
    error = evaluation.error or ""
    if "`read_paths`" in error or not (hidden := snapshot.denied):
        return []
    named = [path for path in hidden if PurePosixPath(path).name in error + evaluation.output]
    return [f"Hidden from it as secrets: {list_some(named or hidden)}. If it needs one, add that to `read_paths`."]
