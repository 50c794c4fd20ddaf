"""The executors, which run and score candidates in a sandbox."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evolve.executor.base import Executor, SandboxSettings
    from evolve.executor.local import LocalExecutor, UnsandboxedExecutor
    from evolve.program import Evaluation, Job

__all__ = ["Evaluation", "Executor", "Job", "LocalExecutor", "SandboxSettings", "UnsandboxedExecutor"]

# The worker is a subpackage, and runs where Evolve's dependencies are not installed.
_LOADED_ON_USE = {
    "Evaluation": "evolve.program",
    "Job": "evolve.program",
    "Executor": "evolve.executor.base",
    "SandboxSettings": "evolve.executor.base",
    "LocalExecutor": "evolve.executor.local",
    "UnsandboxedExecutor": "evolve.executor.local",
}


def __getattr__(name: str) -> object:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LOADED_ON_USE[name]), name)
