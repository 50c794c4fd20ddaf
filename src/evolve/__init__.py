"""Mark a function with `@evolve`, score it in a `@main_entrypoint`, and run the script with `--evolve`."""

from evolve.coordinator import EvolutionCoordinator

TYPE_CHECKING = False  # Importing `typing` would add half to the start of a plain run.
if TYPE_CHECKING:
    from evolve.api import Engine, Evolution, ExplorationStrategy, OptimizationStrategy, ResourceBudget, run
    from evolve.result import Result

__all__ = [
    "Engine",
    "Evolution",
    "ExplorationStrategy",
    "OptimizationStrategy",
    "ResourceBudget",
    "Result",
    "best_solution",
    "check",
    "evolve",
    "holdout",
    "main_entrypoint",
    "run",
]

evolve = EvolutionCoordinator().evolve
main_entrypoint = EvolutionCoordinator().main_entrypoint
check = EvolutionCoordinator().check
holdout = EvolutionCoordinator().holdout
best_solution = EvolutionCoordinator().best_solution

_LOADED_ON_USE = {
    "Engine": "evolve.api",
    "Evolution": "evolve.api",
    "ExplorationStrategy": "evolve.api",
    "OptimizationStrategy": "evolve.api",
    "ResourceBudget": "evolve.api",
    "Result": "evolve.result",
    "run": "evolve.api",
}


def __getattr__(name: str) -> object:
    """Import the rest of the API on first use, so that a plain run of a script stays fast."""
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'evolve' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LOADED_ON_USE[name]), name)
