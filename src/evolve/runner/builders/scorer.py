"""Builds a run's scorer from its settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.scorers import Scorer, ScriptScorer

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec


def build_scorer(config: EvolveConfig, folders: Sequence[Path], spec: "OptimizeSpec | None" = None) -> Scorer:
    """Build the scorer that `evolve optimize` needs, or else the one that the settings name, and add the judge.

    Args:
        config: The run's settings.
        folders: Where a `module:Class` may be found.
        spec: What `evolve optimize` was asked for, if it started the run.

    Raises:
        InvalidConfigError: If the `scorer` setting names a class that cannot be used.
    """
    scorer: Scorer
    if spec and spec.blueprint.scores_a_prompt:
        from evolve.scorers.prompt.scorer import PromptScorer

        scorer = PromptScorer(spec)
    elif spec:
        from evolve.scorers.function.scorer import FunctionScorer

        scorer = FunctionScorer(spec)
    elif config.scorer == "script":
        scorer = ScriptScorer()
    else:
        scorer = plugins.build("scorer", plugins.load_class("scorer", config.scorer, Scorer, folders))
    if not config.judge:
        return scorer
    from evolve.scorers.judge import JudgedScorer

    return JudgedScorer(scorer, config.judge)
