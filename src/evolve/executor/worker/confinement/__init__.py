"""The levels of the sandbox."""

from importlib import import_module

from evolve.executor.worker.confinement.base import Confinement, Supervisor
from evolve.executor.worker.layout import Layout
from evolve.executor.worker.protocol import Start

__all__ = ["Confinement", "Supervisor", "confinement_for"]


def build_confinement(start: Start, layout: Layout) -> Confinement:
    """Return the confinement for the sandbox level that `start` names."""
    if start.level == "none":
        return Confinement(start, layout)
    level: type[Confinement] = getattr(import_module(f"{__name__}.{start.level}"), start.level.capitalize())
    return level(start, layout)
