"""How long to wait after a failed try, and when to stop trying."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import ClassVar
from weakref import WeakValueDictionary

from evolve.model.failures import Failure

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
RATE_LIMIT_SECONDS = 1800
OUTAGE_SECONDS = 300
TRIES_BEFORE_ANY_REPLY = 6
"""A server that has never answered is more likely a wrong address than an outage."""
BILLED_TRIES = 3
_BETWEEN_REQUESTS, _BETWEEN_CHECKS = 0.25, 0.2

Check = Callable[[], Awaitable[None]]
"""Raises if the request is no longer wanted."""


def backoff(failure: Failure, tries: int) -> float:
    """Return the seconds to wait: what the provider asks for, or else a time that doubles with each try."""
    return failure.delay or min(LONGEST_WAIT, FIRST_WAIT * 2.0 ** min(tries - 1, 16)) * random.uniform(0.5, 1)


async def wait_until(deadline: Callable[[], float], check: Check) -> None:
    """Wait for a time on the monotonic clock, which may move meanwhile."""
    while (left := deadline() - time.monotonic()) > 0:
        await asyncio.sleep(min(left, _BETWEEN_CHECKS))
        await check()


class RateLimit:
    """Makes all requests to one model with one key wait together, in all the runs of this process."""

    _shared: ClassVar["WeakValueDictionary[Hashable, RateLimit]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self._ends = 0.0
        self._is_lifted = True

    @classmethod
    def of(cls, account: Hashable) -> "RateLimit":
        return cls._shared.setdefault(account, cls())

    def hold(self, seconds: float) -> bool:
        """Hold all requests back for so long. Returns false if they were waiting already."""
        now = time.monotonic()
        is_news = self._ends <= now + _BETWEEN_REQUESTS
        self._ends, self._is_lifted = max(self._ends, now + seconds), False
        return is_news

    def lift(self) -> None:
        """Note that a request has been answered."""
        self._is_lifted = self._is_lifted or self._ends <= time.monotonic() + _BETWEEN_REQUESTS

    async def wait(self, check: Check) -> None:
        """Wait out the limit. Until a request is answered again, they go one by one, so that one refusal holds all."""
        await wait_until(lambda: self._ends, check)
        if not self._is_lifted:
            self._ends = time.monotonic() + min(_BETWEEN_REQUESTS, FIRST_WAIT)
