"""The errors that Evolve raises.

Each message says what happened, where, and what to do.
"""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


class EvolveError(Exception):
    """The base of every expected error."""

    result: Any = None
    """The `Result` of the run that this error ended, if one had begun."""


class ConfigurationError(EvolveError):
    """The settings, flags or decorators are wrong."""


class MissingAPIKeyError(ConfigurationError):
    """A model was asked for, with neither a key nor an `api_base`."""


class InvalidConfigError(ConfigurationError):
    """A setting, a decorator or the project is not usable as it stands."""


class UnknownNameError(InvalidConfigError):
    """No run, program or token has the name that was given."""


class RunOwnedError(InvalidConfigError):
    """A run or a task belongs to another process, at least for now."""


class NothingChangedError(InvalidConfigError):
    """No function differs from the commit that `--changed` names."""


class ExecutionError(EvolveError):
    """Code that the run depends on, such as the original or a `setup` command, did not run to its end."""


class TimeoutError(ExecutionError, builtins.TimeoutError):
    """The original took longer than `timeout`."""


class SandboxError(ExecutionError):
    """The sandbox failed, through no fault of the candidate. From `Executor.run`, it means "try the job again"."""


class EvolutionError(EvolveError):
    """The search did not achieve what was required."""


class NoImprovementError(EvolutionError):
    """A gain was required and none was confirmed. `result` holds the run's `Result`."""


class ConvergenceError(EvolutionError):
    """A gain was required, and the proposer only repeated itself. `result` holds the run's `Result`."""


class IntegrationError(EvolveError):
    """An external tool or service has failed."""


class AiderError(IntegrationError):
    """Aider could not be installed, started or kept running."""


class AgentError(IntegrationError):
    """A coding agent's command kept failing."""


class DSPyError(IntegrationError):
    """The model's provider refused a request, or stayed out of reach."""


class RejectedError(EvolveError):
    """A proposal has no code that can be run. This costs one iteration and never ends a run."""


class BudgetSpentError(EvolveError):
    """The budget has no room for another request. It ends a run's search, and never reaches the run's caller."""


class NoRunError(EvolveError):
    """There is no stored run to work on."""


class NotLiveError(EvolveError):
    """The action is not possible in the current state of the run or task."""


class BusyError(EvolveError):
    """There is no room for more work now."""


class DatabaseError(EvolveError):
    """The program database cannot be opened, read or written."""


@contextmanager
def importing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn an `ImportError` inside the block into an error which says that `what` needs this extra."""
    try:
        yield
    except ImportError as error:
        raise InvalidConfigError(describe_missing_extra(extra, what)) from error


def require_extra(extra: str, what: str, *modules: str) -> None:
    """Raise unless an extra's modules are installed. It does not import them, since only another process may."""
    if not all(map(find_spec, modules)):
        raise InvalidConfigError(describe_missing_extra(extra, what))


def describe_missing_extra(extra: str, what: str) -> str:
    """Return the message which says that `what` needs an extra, and how to install it."""
    return f'{what} needs the `{extra}` extra. In Evolve\'s folder, run: pip install ".[{extra}]"'
