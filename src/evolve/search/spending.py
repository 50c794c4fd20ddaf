"""Enforces a run's limit on dollars and tokens.

Every request, of every kind, passes its one check.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from evolve.database.charges import Charge, Charges, Unit

QUIET_VERDICT_RUNS, NOISY_VERDICT_RUNS, HOLDOUT_RUNS = 6, 16, 3
"""The fewest evaluations with which a verdict can confirm a gain."""
CHOOSING_RUNS, NOISY_HOLDOUT_RUNS = 12, 9
"""What a noisy score also takes, to choose among the finalists and to show the gain on the holdout."""
_ROUNDING = 1e-9


class Cap:
    """A limit on dollars and tokens, and what must be kept back from it for scoring and the verdict."""

    def __init__(self, charges: Charges, cost: float | None = None, tokens: int | None = None) -> None:
        self.charges = charges
        self.cost, self.tokens = cost, tokens
        self.spent_elsewhere: Callable[[], Charge] = Charge
        """What other runs have taken from the same limit, as the stages of a plan do."""
        self.verdict_share: float | None = None
        """The share of an evaluation's requests that the verdict makes again. `None` where no verdict is to come."""
        self.is_noisy: Callable[[], bool] = bool

    @property
    def is_set(self) -> bool:
        """Whether there is any limit."""
        return self.cost is not None or self.tokens is not None

    @property
    def evaluation(self) -> Charge:
        """The most that scoring one program has cost."""
        return self.charges.largest_evaluation + self.charges.largest_scoring["search"]

    def left(self) -> Charge:
        """Return the dollars and tokens that are not yet spent."""
        spent = self.charges.total + self.spent_elsewhere()
        return Charge(
            math.inf if self.cost is None else self.cost - spent.cost,
            math.inf if self.tokens is None else self.tokens - spent.tokens,
        )

    def exceeded_by(self, needed: Charge) -> Unit | None:
        """Return the limit that has no room for `needed`, if there is one. A used-up limit has room for nothing."""
        left = self.left()
        if left.cost <= _ROUNDING or needed.cost > left.cost + _ROUNDING:
            return "cost"
        return "tokens" if left.tokens <= 0 or needed.tokens > left.tokens else None

    def verdict_reserve(self) -> Charge:
        """Return what the search must leave for the verdict.

        A noisy score needs more runs, so room is kept for them unless that would take half of the limit. Once noise
        has been seen, the same goes for the runs that choose among the finalists.
        """
        if self.verdict_share is None:
            return Charge()
        run = self.charges.largest_evaluation + self.charges.largest_scoring["search"] * self.verdict_share
        ample = run * (NOISY_VERDICT_RUNS + CHOOSING_RUNS) + self._last_checks(NOISY_HOLDOUT_RUNS)
        if self.is_noisy() and not self._takes_half(ample):
            return ample
        is_quiet = not self.is_noisy() and self._takes_half(run * NOISY_VERDICT_RUNS)
        return run * (QUIET_VERDICT_RUNS if is_quiet else NOISY_VERDICT_RUNS) + self._last_checks(HOLDOUT_RUNS)

    def can_spare(self, runs: int) -> bool:
        """Tell whether the verdict can make this many runs, and still pay for the holdout and the last check."""
        holdout_runs = NOISY_HOLDOUT_RUNS if self.is_noisy() else HOLDOUT_RUNS
        needed = self.evaluation * runs + self._last_checks(holdout_runs)
        left = self.left()
        return needed.cost <= max(0, left.cost) + _ROUNDING and needed.tokens <= max(0, left.tokens)

    def _last_checks(self, holdout_runs: int) -> Charge:
        """Return the cost of the runs on the holdout, and of the look at what the targets return."""
        charges, own = self.charges, self.charges.largest_evaluation
        holdout = own + charges.largest_scoring["holdout"] if charges.has_holdout else Charge()
        return holdout * holdout_runs + own

    def _takes_half(self, charge: Charge) -> bool:
        return 2 * charge.cost > (self.cost or math.inf) or 2 * charge.tokens > (self.tokens or math.inf)

    def reserved(self, steps: int) -> Charge:
        """Return what is kept for the verdict, and for scoring the programs of so many steps."""
        return self.evaluation * steps + self.verdict_reserve()

    def in_flight(self) -> Charge:
        """Return the estimates of the requests that have been sent and not answered."""
        return sum((Charge.of(request.estimate) for request in self.charges.in_flight.values()), Charge())

    def covers(self, requests: int, answers: int, steps: int = 0) -> bool:
        """Tell whether this many requests may be in flight, with a margin that narrows as `answers` come in."""
        if requests > answers + 1:
            return False
        largest = self.charges.largest_request.at_least(self.charges.largest_scoring_request)
        return not self.exceeded_by(largest * (requests * (1.25 + 8 / answers)) + self.reserved(steps))

    def explain_unenforceable(self, *, ends_anyway: bool) -> str | None:
        """Say why `max_cost` cannot be enforced, if it cannot. One request that was lost is not yet a reason."""
        charges = self.charges
        has_no_price = any(count > 1 or model in charges.largest_reply for model, count in charges.unpriced.items())
        is_free = charges.answers and not charges.total.cost and not ends_anyway and self.tokens is None
        if self.cost is not None and (has_no_price or is_free):
            return (
                "`max_cost` cannot be enforced, because no price is known or reported for its requests.\n"
                "Use `max_total_tokens` or `iterations` in its place; `--resume --max-cost none` goes on with this run."
            )
        if self.tokens is not None and charges.answers and not charges.total.tokens:
            return "`max_total_tokens` cannot be enforced, because no tokens are reported. Use `iterations`."
        return None


class WaitingLine:
    """The two queues in which proposals, and their requests, wait until the cap is sure to cover them."""

    def __init__(self, covers: Callable[[int], bool] = lambda count: True, concurrency: float = math.inf) -> None:
        """`covers` says whether that many requests may be in flight."""
        self.proposals = _AdmissionQueue(covers)
        self.requests = _AdmissionQueue(lambda count: count <= concurrency and covers(count))


class _AdmissionQueue:
    """Always admits one caller, and admits more in order while `has_room` allows."""

    def __init__(self, has_room: Callable[[int], bool]) -> None:
        self._has_room = has_room
        self._inside = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        """Wait for a turn, and hold it until the block ends."""
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._inside -= 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and (not self._inside or self._has_room(self._inside + 1)):
            if not (turn := self._waiting.popleft()).cancelled():
                self._inside += 1
                turn.set_result(None)
