"""A run's models. Every request goes through here, to be paid for and stored."""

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
from evolve.events import MAX_GUIDANCE, SCORING_KINDS, Answered, Requested, Unanswered
from evolve.masking import Mask
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.reply import Message, RefusedError, Reply, UnansweredError

if TYPE_CHECKING:
    from evolve.proposers.llm.client import ModelClient

_STRIKES = 8
_MOST_GUIDANCE = 20
_Done = TypeVar("_Done")


class Spender(Protocol):
    untried: set[str]

    def proposing(self) -> AbstractAsyncContextManager[None]: ...

    async def spend(
        self, request: Callable[[], Awaitable[Reply]], least: Charge | None = None, *, owed: bool = False
    ) -> Reply: ...

    async def check(self, least: Charge | None = None, *, owed: bool = False) -> None: ...

    def dollars_left(self, *, owed: bool = False) -> float: ...

    def exceeded_by(self, needed: Charge) -> Unit | None: ...


@dataclass(frozen=True, kw_only=True)
class Purpose:
    """What a request is for, as `Answered` records it."""

    kind: str
    program: str
    parent: str = ""
    partner: str = ""

    @property
    def is_owed(self) -> bool:
        """Whether it scores a program that is already paid for."""
        return self.kind in SCORING_KINDS


class ModelRouter:
    """May be entered by several parts at once."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        database: ProgramDatabase,
        limiter: Spender,
        *,
        mask: Mask | None = None,
        patient: bool = True,
    ) -> None:
        """Unless they are `patient`, a request is given up at its first failure."""
        self._endpoints: dict[str, Endpoint] = {}
        namesakes: Counter[str] = Counter()
        for endpoint in endpoints:
            namesakes[endpoint.model] += 1
            count = namesakes[endpoint.model]
            self._endpoints[endpoint.model + f" ({count})" * (count > 1)] = endpoint
        self.live = list(self._endpoints)
        """The names of those that have not failed for good."""
        self.database = database
        self.limiter = limiter
        self._patient = patient
        self._mask = mask
        self._clients: dict[str, ModelClient] = {}
        self._users = 0
        self._strikes: Counter[str] = Counter()
        self._rests_until: dict[str, float] = {}
        limiter.untried.update(self.live)

    async def __aenter__(self) -> None:
        await asyncio.to_thread(
            importlib.import_module, "evolve.proposers.llm.signatures"
        )  # Slow, and the original is running.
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
    def among(live: list[str], wanted: Collection[str]) -> list[str]:
        """Those of the wanted models, as the user names them, or else all. A namesake has a number after its name."""
        return [name for name in live if name.partition(" (")[0] in wanted] or live

    async def with_one(self, choose: Callable[[list[str]], str], work: Callable[[str], Awaitable[_Done]]) -> _Done:
        """Do the work with a chosen model, and hand it to another if that one does not answer or refuses it."""
        while True:
            now = time.monotonic()
            name = choose([name for name in self.live if self._rests_until.get(name, 0) <= now] or self.live)
            try:
                return await work(name)
            except DSPyError as error:
                if self.live == [name]:
                    raise
                self._drop(name, error)
            except (RefusedError, UnansweredError) as error:
                if isinstance(error, RefusedError) and not self._has_stand_in(name):
                    raise
                self._rest(name, error)

    async def ask_first(self, messages: Sequence[Message], purpose: Purpose) -> Reply:
        """Ask the first model that answers, in the order of the settings."""
        return await self.with_one(lambda live: live[0], lambda name: self.ask(name, messages, purpose))

    async def ask(self, name: str, messages: Sequence[Message], purpose: Purpose) -> Reply:
        """Ask one model. Each try passes the budget, and is recorded before it is sent."""
        client, asked = self._clients[name], self.database.tally.seconds()
        least = Charge.of(client.estimate_least(messages))

        async def check() -> None:
            await self.limiter.check(owed=purpose.is_owed)
            if self._has_stand_in(name):
                raise UnansweredError(f"The requests to {name} have to wait.")

        async def send() -> Reply:
            await client.wait_for_turn(check)
            return await self._send(name, messages, purpose, asked)

        attempt = partial(self.limiter.spend, send, least, owed=purpose.is_owed)
        return await client.retry(attempt, check, lambda: self._has_stand_in(name))

    async def _send(self, name: str, messages: Sequence[Message], purpose: Purpose, asked: float) -> Reply:
        from evolve.proposers.llm.client import TryFailedError

        client, database = self._clients[name], self.database
        waited = round(database.tally.seconds() - asked, 6)
        if purpose.parent:  # Guidance joins a prompt when its turn comes, which may be long after it was written.
            messages = [*messages[:-1], messages[-1]._replace(text=messages[-1].text + self.guidance())]
        limit = client.affordable_output(messages, self.limiter.dollars_left(owed=purpose.is_owed))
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
        del self._strikes[name]
        self._rests_until.pop(name, None)
        if limit and reply.cut_off:
            database.notify("A reply was cut off, because `max_cost` had no room for a longer one.", warning=True)
        return reply

    def guidance(self) -> str:
        """As many of the latest pieces as fit."""
        texts = [note.text for note in self.database.guidance[-_MOST_GUIDANCE:]]
        while sum(map(len, texts[1:])) and sum(map(len, texts)) > MAX_GUIDANCE:
            del texts[0]
        heading = "\n\nFollow this guidance from the code's owner. Where it conflicts, the last counts:"
        return "\n- ".join([heading, *texts]) if texts else ""

    def _has_stand_in(self, name: str) -> bool:
        return any(other != name and not self._strikes[other] for other in self.live)

    def _rest(self, name: str, error: Exception) -> None:
        """Each failure in a row doubles the rest. Requests that were already in flight do not count again."""
        self.limiter.untried.discard(name)
        if self._rests_until.get(name, 0) > time.monotonic():
            return
        self._rests_until[name] = time.monotonic() + 2 ** self._strikes[name]
        self._strikes[name] += 1
        if self._strikes[name] >= _STRIKES and self._has_stand_in(name):
            self._drop(name, error)
        else:
            self.database.notify(f"The other models stand in for {name} while it fails. {error}", warning=True)

    def _drop(self, name: str, error: Exception) -> None:
        self.limiter.untried.discard(name)
        if name in self.live:
            self.live.remove(name)
            self.database.notify(f"The run goes on without {name}. {error}", warning=True)
