"""Where proposals and their requests wait until the money is sure to cover them."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Gate:
    def __init__(self, covers: Callable[[int], bool] = lambda count: True, concurrency: float = math.inf) -> None:
        """`covers` says whether that many requests may be in flight."""
        self.proposals = _Turnstile(covers)
        self.requests = _Turnstile(lambda count: count <= concurrency and covers(count))


class _Turnstile:
    """Lets in one always, and in order as many more as `has_room` allows."""

    def __init__(self, has_room: Callable[[int], bool]) -> None:
        self._has_room = has_room
        self._inside = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def passed(self) -> AsyncIterator[None]:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
            yield
        finally:
            self._inside -= not turn.cancelled()
            self._admit()

    def _admit(self) -> None:
        while self._waiting and (not self._inside or self._has_room(self._inside + 1)):
            if not (turn := self._waiting.popleft()).cancelled():
                self._inside += 1
                turn.set_result(None)
