"""How programs are scored: by the user's script, against the original function, or against a prompt's examples."""

from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport, ScorerSetup
from evolve.scorers.script import ScriptScorer

__all__ = ["RunJob", "ScoreRequest", "Scorer", "ScorerReport", "ScorerSetup", "ScriptScorer"]
