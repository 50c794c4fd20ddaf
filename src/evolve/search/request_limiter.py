"""Limits the model requests in flight to as many as the budget is sure to cover."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from evolve.database.charges import SETTINGS, Charge, Unit
from evolve.errors import BudgetSpentError
from evolve.search.budget import Budget
from evolve.search.spending import WaitingLine

_Answer = TypeVar("_Answer")


class RequestLimiter:
    """Makes each model request wait for its turn, and refuses it if the budget has no room."""

    def __init__(self, budget: Budget, concurrency: int) -> None:
        self._budget = budget
        self.untried_models = budget.untried_models
        self._line = WaitingLine(budget.covers, concurrency)

    @asynccontextmanager
    async def proposing(self) -> AsyncIterator[None]:
        """Hold a place for all the requests of one proposal.

        The last of the money then finishes that proposal, and starts no other.
        """
        async with self._line.proposals.enter(), self._budget.shared.proposals.enter():
            yield

    async def spend(
        self, request: Callable[[], Awaitable[_Answer]], least: Charge | None = None, *, for_scoring: bool = False
    ) -> _Answer:
        """Make one try of a request when its turn comes. It takes at `least` so much.

        Raises `BudgetSpentError` if the search ends first, or its time does. One `for_scoring` belongs to a program
        that is already paid for, so only the cap can refuse it.
        """
        async with self._line.requests.enter(), self._budget.shared.requests.enter():
            await self.check(least, for_scoring=for_scoring)
            try:
                return await asyncio.wait_for(request(), None if for_scoring else self._budget.seconds_left())
            except asyncio.TimeoutError:
                self._budget.stop("time")
                raise BudgetSpentError("The time is up.") from None

    async def check(self, least: Charge | None = None, *, for_scoring: bool = False) -> None:
        """Wait out a pause, and raise `BudgetSpentError` if a request may not go now."""
        budget, cap = self._budget, self._budget.cap
        if not for_scoring:
            await budget.steering.wait_if_paused()
        # Before the first reply, tokens are only guessed from the text, but a listed price is sure enough to act on.
        needed = Charge(least.cost if least else 0)
        if unit := cap.exceeded_by(needed.at_least(cap.charges.largest_scoring_request) if for_scoring else needed):
            budget.stop(unit)
            raise BudgetSpentError(f"`{SETTINGS[unit]}` leaves no room for another request.")
        if not for_scoring and budget.is_over():
            reason = budget.stop_reason
            if reason in ("cost", "tokens") and cap.is_set:
                raise BudgetSpentError(f"`{SETTINGS[reason]}` leaves no room for another request.")
            raise BudgetSpentError(str(budget.error or "The search has ended."))

    def dollars_left(self, *, for_scoring: bool = False) -> float:
        """Return the most that one more request may cost."""
        cap = self._budget.cap
        kept = cap.in_flight() + (Charge() if for_scoring else cap.reserved(self._budget.steps))
        return cap.left().cost - kept.cost

    def exceeded_by(self, needed: Charge) -> Unit | None:
        """Return the limit that has no room for `needed`, if there is one."""
        return self._budget.cap.exceeded_by(needed)
