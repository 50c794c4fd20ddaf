"""How programs are scored: by the user's script, against the original function, or against a prompt's examples."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport, ScorerSetup
    from evolve.scorers.script import ScriptScorer

__all__ = ["RunJob", "ScoreRequest", "Scorer", "ScorerReport", "ScorerSetup", "ScriptScorer"]


def __getattr__(name: str) -> object:
    """Load a name on use, since the `sandboxed` subpackages run where Evolve's dependencies are not installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("evolve.scorers.script" if name == "ScriptScorer" else "evolve.scorers.base"), name)
