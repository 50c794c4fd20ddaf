"""What `evolve optimize` was asked for, as it applies to one project. The function and prompt scorers read it."""

from dataclasses import dataclass

from evolve.program import OptimizeRequest
from evolve.scorers.blueprints import Blueprint
from evolve.scorers.function.sandboxed.messages import FunctionTarget, ScoringRequest
from evolve.scorers.workload.sandboxed.messages import Profile


@dataclass(frozen=True, kw_only=True)
class OptimizeSpec:
    """An `OptimizeRequest` with its blueprint read and its targets found."""

    optimize_request: OptimizeRequest
    """Its paths are relative to the project's folder."""
    blueprint: Blueprint
    scoring_request: ScoringRequest
    """The request from which each job's own request is derived."""
    scope: tuple[FunctionTarget, ...] = ()
    """All the functions from which the targets were chosen."""
    profile: Profile | None = None
    """The profile by which they were chosen, unless the run is resumed."""
