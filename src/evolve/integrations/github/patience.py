"""Which failures of GitHub's are worth another try, and when."""

import threading
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from evolve.errors import IntegrationError
from evolve.logs import LOGGER

MOST_TRIES = 6
FIRST_WAIT = 2.0

_Answer = TypeVar("_Answer")


class GitHubError(IntegrationError):
    """GitHub refused something, and would refuse it again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class PassingError(GitHubError):
    """GitHub is out of reach or unwell. What was asked of it may have been done all the same."""


class LimitedError(PassingError):
    """A rate limit was met, which ends at a time that the account knows."""


class Closing(Exception):
    """The process is leaving. What is under way stays as it is, for the next."""


class Patience:
    def __init__(self) -> None:
        self._closing = threading.Event()

    def end(self) -> None:
        """Every wait, now and later, raises `Closing`."""
        self._closing.set()

    def wait(self, seconds: float) -> None:
        if self._closing.wait(seconds):
            raise Closing

    def __call__(self, step: Callable[[], _Answer]) -> _Answer:
        """`step` must be safe to repeat."""
        return Retrying(
            retry=retry_if_exception_type(PassingError),
            stop=stop_after_attempt(MOST_TRIES),
            wait=lambda state: (
                0 if isinstance(_error(state), LimitedError) else FIRST_WAIT * 2 ** (state.attempt_number - 1)
            ),
            before_sleep=lambda state: LOGGER.warning("%s Evolve will try again.", _error(state)),
            sleep=self.wait,
            reraise=True,
        )(step)


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
