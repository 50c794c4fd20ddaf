"""Builds a run's scorer from its settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.scorers import Scorer, ScriptScorer
from evolve.source.project import Project

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec


def build_scorer(
    config: EvolveConfig, project: Project, folders: Sequence[Path], spec: "OptimizeSpec | None" = None
) -> Scorer:
    """Build the scorer that the settings name, or else the one that the project needs, and add the judge.

    Args:
        config: The run's settings.
        project: What the run evolves.
        folders: Where a `module:Class` may be found.
        spec: What `evolve optimize` was asked for, if it started the run.

    Raises:
        InvalidConfigError: If the `scorer` setting names a class that cannot be used.
    """
    scorer: Scorer
    if spec and spec.blueprint.scores_a_prompt:
        from evolve.scorers.prompt.scorer import PromptScorer

        scorer = PromptScorer(spec)
    elif spec and spec.optimize_request.whole_program:
        from evolve.scorers.workload.scorer import WorkloadScorer

        scorer = WorkloadScorer(spec)
    elif spec:
        from evolve.scorers.function.scorer import FunctionScorer

        scorer = FunctionScorer(spec)
    elif config.scorer != "script":
        scorer = plugins.build("scorer", plugins.load_class("scorer", config.scorer, Scorer, folders))
    elif project.shell_command:
        from evolve.scorers.command.scorer import CommandScorer

        scorer = CommandScorer(has_checks=bool(config.checks), judged=frozenset(config.judge))
    elif project.task_folder:
        from evolve.scorers.task_folder.scorer import TaskFolderScorer

        scorer = TaskFolderScorer()
    else:
        scorer = ScriptScorer()
    if not config.judge:
        return scorer
    from evolve.scorers.judge import JudgedScorer

    return JudgedScorer(scorer, config.judge)
