"""Routes a run's requests to its models, charges them to the budget, and records them."""

import asyncio
import importlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from evolve.database.charges import Charge, Unit
from evolve.database.programs import Exchange, ProgramDatabase
from evolve.errors import DSPyError
from evolve.events import SCORING_KINDS, Answered, Requested, Unanswered, fit_guidance
from evolve.masking import Mask
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.reply import Message, RefusedError, Reply, UnansweredError

if TYPE_CHECKING:
    from evolve.proposers.llm.client import ModelClient

_MOST_FAILURES_IN_A_ROW = 8
_Result = TypeVar("_Result")


class Spender(Protocol):
    """The part of the run's request limiter that proposers use."""

    untried_models: set[str]
    """The models whose price is not known yet, because they have not answered."""

    def proposing(self) -> AbstractAsyncContextManager[None]:
        """Return a context to hold over all requests of one proposal, so that the last money finishes it."""

    async def spend(
        self, request: Callable[[], Awaitable[Reply]], least: Charge | None = None, *, for_scoring: bool = False
    ) -> Reply:
        """Call `request` when its turn comes. Raise `SpentError` if the budget has no room for `least`."""

    async def check(self, least: Charge | None = None, *, for_scoring: bool = False) -> None:
        """Wait while the run is paused, and raise `SpentError` if no further request may be sent."""

    def dollars_left(self, *, for_scoring: bool = False) -> float:
        """Return the most that one more request may cost."""

    def exceeded_by(self, needed: Charge) -> Unit | None:
        """Return the unit of the budget that `needed` would exceed, if any."""


@dataclass(frozen=True, kw_only=True)
class Purpose:
    """What a request is for, as `Answered` records it."""

    kind: str
    program: str
    parent: str = ""
    partner: str = ""

    @property
    def is_for_scoring(self) -> bool:
        """Whether the request scores a program that is already paid for. It is then sent even after the search ends."""
        return self.kind in SCORING_KINDS


class ModelRouter:
    """Sends each request of a run to one of its models, and falls back to another when that one fails.

    Several parts of a run may enter it at once. Its clients are closed when the last part leaves.
    """

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        database: ProgramDatabase,
        limiter: Spender,
        *,
        mask: Mask | None = None,
        patient: bool = True,
    ) -> None:
        """Set up the router. Unless it is `patient`, a request is given up at its first failure."""
        self._endpoints: dict[str, Endpoint] = {}
        seen: Counter[str] = Counter()
        for endpoint in endpoints:
            seen[endpoint.model] += 1
            count = seen[endpoint.model]
            name = f"{endpoint.model} ({count})" if count > 1 else endpoint.model
            self._endpoints[name] = endpoint
        self.live = list(self._endpoints)
        """The names of the models that are still in use."""
        self.database = database
        self.limiter = limiter
        self._patient = patient
        self._mask = mask
        self._clients: dict[str, ModelClient] = {}
        self._users = 0
        self._failures_in_a_row: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}
        limiter.untried_models.update(self.live)

    async def __aenter__(self) -> None:
        # Importing DSPy is slow, and must not block the evaluation of the original program.
        await asyncio.to_thread(importlib.import_module, "evolve.proposers.llm.signatures")
        from evolve.proposers.llm.client import ModelClient

        for name in (name for name in self._endpoints if name not in self._clients):
            self._clients[name] = ModelClient(
                self._endpoints[name],
                mask=self._mask,
                notify=self.database.notify,
                warn=partial(self.database.notify, warning=True),
                patient=self._patient,
            )
        self._users += 1

    async def __aexit__(self, *exception: object) -> None:
        self._users -= 1
        while self._clients and not self._users:
            await self._clients.popitem()[1].close()

    @staticmethod
    def select_models(live: list[str], wanted: Collection[str]) -> list[str]:
        """Return the live models that are `wanted`, or all of them if none is.

        A model that is listed twice has a number after its name, which is ignored here.
        """
        return [name for name in live if name.partition(" (")[0] in wanted] or live

    async def run_with_fallback(
        self, choose: Callable[[list[str]], str], work: Callable[[str], Awaitable[_Result]]
    ) -> _Result:
        """Call `work` with the model that `choose` picks. If that model fails or refuses, try another."""
        while True:
            now = time.monotonic()
            name = choose([name for name in self.live if self._paused_until.get(name, 0) <= now] or self.live)
            try:
                return await work(name)
            except DSPyError as error:
                if self.live == [name]:
                    raise
                self._drop(name, error)
            except (RefusedError, UnansweredError) as error:
                if isinstance(error, RefusedError) and not self._has_fallback(name):
                    raise
                self._pause(name, error)

    async def ask_first(self, messages: Sequence[Message], purpose: Purpose) -> Reply:
        """Ask the first model that answers, in the order of the settings."""
        return await self.run_with_fallback(lambda live: live[0], lambda name: self.ask(name, messages, purpose))

    async def ask(self, name: str, messages: Sequence[Message], purpose: Purpose) -> Reply:
        """Ask one model. Each try passes the budget, and is recorded before it is sent."""
        client = self._clients[name]
        asked = self.database.tally.seconds()
        least = Charge.of(client.estimate_least(messages))

        async def check() -> None:
            await self.limiter.check(for_scoring=purpose.is_for_scoring)
            if self._has_fallback(name):
                raise UnansweredError(f"The requests to {name} have to wait.")

        async def send() -> Reply:
            await client.wait_for_turn(check)
            return await self._send(name, messages, purpose, asked)

        attempt = partial(self.limiter.spend, send, least, for_scoring=purpose.is_for_scoring)
        return await client.retry(attempt, check, lambda: self._has_fallback(name))

    async def _send(self, name: str, messages: Sequence[Message], purpose: Purpose, asked: float) -> Reply:
        """Send one try, limited to what the budget can pay for, and record the request and its outcome."""
        from evolve.proposers.llm.client import TryFailedError

        client, database = self._clients[name], self.database
        waited = round(database.tally.seconds() - asked, 6)
        if purpose.parent:  # Guidance is added only now, because the prompt may have waited a long time.
            messages = [*messages[:-1], messages[-1]._replace(text=messages[-1].text + self.format_guidance())]
        limit = client.find_output_limit(messages, self.limiter.dollars_left(for_scoring=purpose.is_for_scoring))
        largest = database.tally.charges.largest_reply.get(name)
        estimate = client.estimate(messages, largest.output_tokens if largest else None, limit)
        request = Requested(model=name, kind=purpose.kind, program=purpose.program, estimate=estimate)
        with database.requesting(request) as (number, progress):
            try:
                reply = await client.send(messages, progress, limit)
            except TryFailedError as error:
                database.record(Unanswered(request=number, usage=error.usage))
                raise
            answered = Answered(
                **vars(purpose), model=name, usage=reply.usage, seconds=reply.seconds, waited=waited, request=number
            )
            exchange = Exchange(prompt=reply.prompt, reply=reply.text, cut_off=reply.cut_off, kind=purpose.kind)
            database.record_answer(answered, exchange)
        del self._failures_in_a_row[name]
        self._paused_until.pop(name, None)
        if limit and reply.cut_off:
            database.notify("A reply was cut off, because `max_cost` had no room for a longer one.", warning=True)
        return reply

    def get_output_limit(self, name: str) -> int | None:
        """Return the limit that the user has set on the tokens of a model's replies, if there is one."""
        return self._clients[name].output_limit

    def format_guidance(self) -> str:
        """Return the text that adds the user's guidance to a prompt, with as many of the latest notes as fit."""
        texts = fit_guidance([note.text for note in self.database.guidance])
        heading = "\n\nFollow this guidance from the code's owner. Where it conflicts, the last counts:"
        return "\n- ".join([heading, *texts]) if texts else ""

    def _has_fallback(self, name: str) -> bool:
        """Return whether there is another live model whose latest request did not fail."""
        return any(other != name and not self._failures_in_a_row[other] for other in self.live)

    def _pause(self, name: str, error: Exception) -> None:
        """Avoid a failing model for a time that doubles with each failure in a row, and finally drop it.

        Requests that were already in flight do not count as further failures.
        """
        self.limiter.untried_models.discard(name)
        if self._paused_until.get(name, 0) > time.monotonic():
            return
        self._paused_until[name] = time.monotonic() + 2 ** self._failures_in_a_row[name]
        self._failures_in_a_row[name] += 1
        if self._failures_in_a_row[name] >= _MOST_FAILURES_IN_A_ROW and self._has_fallback(name):
            self._drop(name, error)
        else:
            self.database.notify(f"The other models stand in for {name} while it fails. {error}", warning=True)

    def _drop(self, name: str, error: Exception) -> None:
        """Stop using a model for the rest of the run."""
        self.limiter.untried_models.discard(name)
        if name in self.live:
            self.live.remove(name)
            self.database.notify(f"The run goes on without {name}. {error}", warning=True)
