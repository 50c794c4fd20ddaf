"""The client for one model. It streams each request, and retries where that may help."""

import asyncio
import logging
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import dspy

from evolve.errors import DSPyError, InvalidConfigError
from evolve.masking import SHORTEST_KEY, Mask
from evolve.program import ReplyProgress, Usage
from evolve.proposers.llm.connection import connect
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.failures import PROMPT_SPECIFIC, TRANSIENT, RequestFailure, classify, describe, suggest_remedy
from evolve.proposers.llm.prices import count_tokens, find_listing, read_usage
from evolve.proposers.llm.providers import split_name
from evolve.proposers.llm.reply import (
    MAX_REPLY_CHARACTERS,
    Message,
    RefusedError,
    Reply,
    TooLongError,
    UnansweredError,
    format_transcript,
)
from evolve.proposers.llm.request import Options
from evolve.proposers.llm.transport import RequestAttempt

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
RATE_LIMIT_SECONDS = 1800
OUTAGE_SECONDS = 300
TRIES_BEFORE_ANY_REPLY = 6
"""The most tries for a server that has never answered. Its address is more likely wrong than the server down."""
BILLED_TRIES = 3
"""The most failed tries of one request that the provider may have charged for."""
_BETWEEN_REQUESTS, _BETWEEN_CHECKS = 0.25, 0.2

Check = Callable[[], Awaitable[None]]
"""A function that is called during waits, and raises if the request is no longer wanted."""

_SMALLEST_CONTEXT = 1000  # In tokens. A server that reports fewer has invented the count.
_MOST_CHARACTERS_IN_A_TOKEN = 6

LOST_IN_A_ROW = 2
"""A model is given up when this many requests in a row were charged for and brought no reply."""
_ADAPTABLE_OPTIONS = 2
_USUAL_OUTPUT_TOKENS = 4000
_SHORTEST_USEFUL_REPLY = 256
_UNSEEN_TOKENS_A_SECOND = 50
"""The assumed speed of a model whose reasoning is hidden. It is used to estimate the cost of a failed try."""
_MOST_THINKING_CHARACTERS = 10 * MAX_REPLY_CHARACTERS

logging.getLogger("dspy.clients.lm").addFilter(lambda record: "was truncated" not in str(record.msg))


class TryFailedError(Exception):
    """One try of a request has failed. `usage` is what it may have cost."""

    def __init__(self, failure: RequestFailure, usage: Usage) -> None:
        super().__init__(failure.message)
        self.failure, self.usage = failure, usage


async def _never_cancel() -> None:
    """Do nothing. This is the `Check` of a request that is always wanted."""


class ModelClient:
    """Sends requests to one model, retries them, and reports their usage."""

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        mask: Mask | None = None,
        notify: Callable[[str], None] = lambda text: None,
        warn: Callable[[str], None] = lambda text: None,
        patient: bool = True,
    ) -> None:
        """Set up the connection.

        A client that is not `patient` never waits to retry. Raises `InvalidConfigError` for options that cannot be
        sent.
        """
        self.endpoint = endpoint
        self._own_key = Mask([endpoint.api_key or ""], shortest=SHORTEST_KEY)
        self._mask = mask or self._own_key
        self._mask_recent = lru_cache(maxsize=8)(self._mask)  # Most prompts of a run have the same start.
        self._notify, self._warn, self._patient = notify, warn, patient
        self._options = Options.read(endpoint.options)
        self._body = dict(self._options.body)
        self._shortest_reply = self._options.reasoning_budget + _SHORTEST_USEFUL_REPLY
        if endpoint.temperature is not None:
            self._body.setdefault("temperature", endpoint.temperature)
        self.listing = find_listing(endpoint)
        try:
            self._connection = connect(endpoint, self._options, self.listing)
        except (dspy.LMError, dspy.lm15.LM15Error, TypeError, ValueError) as error:
            raise InvalidConfigError(f"DSPy refuses `model` or `model_options`: {self._mask(str(error))}") from None
        self._rate_limit = RateLimit.of((endpoint.model, endpoint.api_base, endpoint.api_key))
        self._truncation = None if endpoint.is_at_a_provider else TruncationDetector()
        self._has_answered = False
        self._lost_in_a_row = 0
        self._fatal_error: DSPyError | None = None
        if shutdown := self.listing.shutdown:
            when = "was shut down on" if shutdown <= date.today() else "will be shut down on"
            default = split_name(endpoint.model)[0].default_model
            example = f", such as {default}" if default not in ("", endpoint.model) else ""
            warn(f"By DSPy's list, {endpoint.model} {when} {shutdown}. Choose another `model`{example}.")

    async def close(self) -> None:
        """Close the connection."""
        await self._connection.close()

    async def ask(self, messages: Sequence[Message]) -> Reply:
        """Send a request with retries, outside any run's budget. Raises the same errors as `retry`."""

        async def attempt() -> Reply:
            await self.wait_for_turn()
            return await self.send(messages)

        return await self.retry(attempt)

    async def retry(
        self, attempt: Callable[[], Awaitable[Reply]], check: Check = _never_cancel, hurried: Callable[[], bool] = bool
    ) -> Reply:
        """Call `attempt` until it returns a reply, and call `check` regularly while waiting.

        Raises `RefusedError` if this prompt is given up, and `DSPyError` if the model can no longer be used. If a try
        fails while `hurried()` is true, it raises `UnansweredError` instead of waiting.
        """
        failures: list[RequestFailure] = []
        began = math.inf
        while True:
            try:
                reply = await attempt()
                break
            except TryFailedError as error:
                failures.append(failure := error.failure)
            began = min(began, time.monotonic())
            if failure.cause == "rate limit":
                self._hold_all(failure, len(failures))
            if failure.cause in TRANSIENT:
                goes_on = self._patient and not hurried() and self._is_worth_waiting(failures, time.monotonic() - began)
            else:
                refusals = sum(each.cause == "request" for each in failures)
                goes_on = refusals <= _ADAPTABLE_OPTIONS and self._adapt_options(failure)
            if not goes_on:
                raise self._give_up(failures, hurried())
            if failure.cause == "outage":  # On a rate limit, `wait_for_turn` does the waiting.
                seconds = choose_delay(failure, len(failures))
                self._notify(f"{self._describe(failure)} Trying again in {seconds:.1f} s.")
                await self._sleep(seconds, check)
        self._has_answered, self._lost_in_a_row = True, 0
        return reply

    async def wait_for_turn(self, check: Check = _never_cancel) -> None:
        """Wait until any rate limit ends. Raises `DSPyError` if another request has found the model unusable."""
        if self._fatal_error:
            raise self._fatal_error
        await self._rate_limit.wait(self._with_fatal_check(check))

    def estimate(
        self, messages: Sequence[Message], output_tokens: int | None = None, max_tokens: int | None = None
    ) -> Usage:
        """Estimate a request's usage.

        The reply is assumed to have `output_tokens`, or else a usual length, but no more than the limit on it.
        """
        output_tokens = _USUAL_OUTPUT_TOKENS if output_tokens is None else output_tokens
        most = max_tokens or self._options.output_limit or self.listing.most_output_tokens or output_tokens
        return self.listing.estimate(count_tokens(sum(len(each.text) for each in messages)), min(output_tokens, most))

    def estimate_least(self, messages: Sequence[Message]) -> Usage:
        """Estimate a request's usage with the shortest reply that could be of use."""
        return self.estimate(messages, self._shortest_reply)

    @property
    def output_limit(self) -> int | None:
        """The most tokens of a reply, if the user has set that."""
        return self._options.output_limit or None

    def find_output_limit(self, messages: Sequence[Message], dollars: float) -> int | None:
        """Return the limit on a reply's tokens that keeps a request within `dollars`, if one is needed and possible."""
        listing, endpoint = self.listing, self.endpoint
        has_own_limit = self._options.output_limit or "generationConfig" in self._body
        if has_own_limit or endpoint.lm is not None or not endpoint.is_at_a_provider or not listing.output_price:
            return None
        tokens = (dollars - (self.estimate(messages, 0).cost_usd or 0)) / listing.output_price
        return max(self._shortest_reply, int(tokens)) if tokens < (listing.most_output_tokens or 0) else None

    async def send(
        self, messages: Sequence[Message], progress: ReplyProgress | None = None, max_tokens: int | None = None
    ) -> Reply:
        """Try a request once, and keep `progress` up to date. Raises `TryFailedError`."""
        messages = [self._prepare(message) for message in messages]
        attempt = RequestAttempt(progress=progress or ReplyProgress(model=self.endpoint.model), max_tokens=max_tokens)
        options = {**self._body, "max_tokens": max_tokens} if max_tokens else self._body
        try:
            response = await self._receive(messages, options, attempt)
        except (dspy.LMError, TimeoutError, ImportError, TypeError, ValueError) as error:
            if attempt.error or attempt.finish_reason not in ("stop", "length"):
                raise self._make_try_error(classify(error, attempt), None, attempt, messages) from None
            response = None  # The whole answer has come, and only the report of its usage is lost.
        finish_reason = response.finish_reason if response else attempt.finish_reason
        if finish_reason == "content_filter":
            blocked = RequestFailure(
                cause="blocked", message="the reply was withheld by a content filter", may_be_billed=True
            )
            raise self._make_try_error(blocked, response, attempt, messages)
        self._rate_limit.lift()
        text = (response.text or "") if response else "".join(attempt.pieces)
        prompt = format_transcript(messages)
        usage = read_usage(response, attempt, self.endpoint, self.listing)
        if usage:
            self._warn_if_truncated(prompt, usage.input_tokens)
        return Reply(
            prompt=prompt,
            text=_make_encodable(self._own_key(text[: MAX_REPLY_CHARACTERS + 1])),
            cut_off=finish_reason == "length",
            usage=usage or self.estimate(messages, count_tokens(max(len(text), attempt.progress.characters))),
            seconds=attempt.progress.seconds,
        )

    async def _receive(self, messages: Sequence[Message], options: dict[str, Any], attempt: RequestAttempt) -> Any:
        """Stream a reply. Raises `TimeoutError` when nothing has arrived for the endpoint's `timeout`."""
        streaming = asyncio.create_task(self._connection.stream(messages, options, attempt))
        try:
            while not streaming.done():
                silence = time.monotonic() - attempt.last_arrival
                if silence >= self.endpoint.timeout:
                    raise TimeoutError(f"nothing arrived for {self.endpoint.timeout:g} s (`request_timeout`)")
                progress = attempt.progress
                if progress.text_characters > MAX_REPLY_CHARACTERS or progress.characters > _MOST_THINKING_CHARACTERS:
                    attempt.finish_reason = "length"
                    return None
                await asyncio.wait([streaming], timeout=min(1, self.endpoint.timeout - silence))
            return streaming.result()
        finally:
            if not streaming.done():
                streaming.cancel()
                await asyncio.gather(streaming, return_exceptions=True)

    def _prepare(self, message: Message) -> Message:
        """Return the message with its secrets masked and its invalid characters replaced."""
        text = _make_encodable(self._mask_recent(message.text))
        stable = _make_encodable(self._mask_recent(message.stable_start)) if message.stable_start else ""
        return Message(message.role, text, stable if text.startswith(stable) else "")

    def _make_try_error(
        self, failure: RequestFailure, response: Any, attempt: RequestAttempt, messages: Sequence[Message]
    ) -> TryFailedError:
        """Build the error for a failed try, with its reported usage, or an estimate if it may have been charged for."""
        usage = read_usage(response, attempt, self.endpoint, self.listing)
        progress = attempt.progress
        if usage is None and failure.may_be_billed:
            unseen = 0 if progress.thinking_characters else math.ceil(progress.seconds * _UNSEEN_TOKENS_A_SECOND)
            usage = self.estimate(messages, max(unseen, count_tokens(progress.characters)), attempt.max_tokens)
        message = " ".join(self._mask(failure.message).split())
        return TryFailedError(replace(failure, message=message), usage or Usage(requests=1))

    def _warn_if_truncated(self, prompt: str, counted: int) -> None:
        if self._truncation and self._truncation.seems_cut(prompt, counted):
            self._truncation = None
            self._warn(
                f"The server seems to cut prompts: it read {counted:,} tokens of about {count_tokens(len(prompt)):,}, "
                "so the model may not see the goal. Give it a larger context. For Ollama, start it as "
                "`OLLAMA_CONTEXT_LENGTH=64000 ollama serve`, or move the slider in its app. For llama.cpp, raise `-c`. "
                "If memory does not allow that, lower `max_prompt_tokens`."
            )

    def _adapt_options(self, failure: RequestFailure) -> bool:
        """Drop or rename an option that the provider refused, where that is harmless. Return whether to try again."""
        message = failure.message.lower()
        body, model = self._body, self.endpoint.model
        if failure.cause != "request" or failure.status not in (400, 422):
            return False
        can_drop_temperature = self.endpoint.temperature is not None and "temperature" not in self._options.body
        if "temperature" in message and can_drop_temperature:
            if body.pop("temperature", None) is not None:  # Another request may have come first.
                self._notify(f"{model} refuses `temperature`, so it is left out.")
            return True
        if re.search(r"max_tokens.*max_completion_tokens", message) and "max_tokens" in self._options.body:
            if "max_tokens" in body:
                body["max_completion_tokens"] = body.pop("max_tokens")
                self._notify(f"{model} asks for `max_completion_tokens`, so `max_tokens` is sent by that name.")
            return True
        return False

    def _hold_all(self, failure: RequestFailure, tries: int) -> None:
        """Make all requests of this account wait after a rate limit, and tell the user once."""
        seconds = choose_delay(failure, tries)
        if self._patient and seconds <= RATE_LIMIT_SECONDS and self._rate_limit.hold(seconds):
            self._notify(f"{self._describe(failure)} All requests to {self.endpoint.model} wait for {seconds:.0f} s.")

    def _is_worth_waiting(self, failures: Sequence[RequestFailure], waited: float) -> bool:
        """Return whether to retry after these failures, when `waited` seconds have passed since the first."""
        latest = failures[-1]
        if sum(failure.may_be_billed for failure in failures) >= BILLED_TRIES:
            return False
        if latest.cause == "rate limit":
            return waited + (latest.delay or 0) < RATE_LIMIT_SECONDS
        if not self._has_answered and latest.status != 503:  # llama.cpp answers so while it loads its model.
            return sum(failure.cause == "outage" for failure in failures) < TRIES_BEFORE_ANY_REPLY
        return latest.may_be_billed or waited + (latest.delay or 0) < OUTAGE_SECONDS

    def _give_up(self, failures: Sequence[RequestFailure], is_hurried: bool) -> Exception:
        """Return the error that ends a request. If the model is unusable, keep the error for all later requests."""
        failure = failures[-1]
        described = self._describe(failure)
        if failure.cause in PROMPT_SPECIFIC:
            return (TooLongError if failure.cause == "too long" else RefusedError)(described)
        if failure.cause in TRANSIENT and is_hurried:
            return UnansweredError(described)
        if failure.cause in TRANSIENT and len(failures) > 1:
            described += f" The request was tried {len(failures)} times."
        if failure.may_be_billed and failure.cause in TRANSIENT and self._has_answered:
            self._lost_in_a_row += 1  # This prompt may be one that the model cannot finish.
            if self._lost_in_a_row < LOST_IN_A_ROW:
                return RefusedError(described)
        self._fatal_error = self._fatal_error or DSPyError(f"{described}\n{suggest_remedy(failure, self.endpoint)}")
        return self._fatal_error

    def _describe(self, failure: RequestFailure) -> str:
        return self._mask(describe(failure, self.endpoint))

    async def _sleep(self, seconds: float, check: Check) -> None:
        deadline = time.monotonic() + seconds
        await wait_until(lambda: deadline, self._with_fatal_check(check))

    def _with_fatal_check(self, check: Check) -> Check:
        """Extend `check` so that it also raises once the model is unusable."""

        async def check_both() -> None:
            if self._fatal_error:
                raise self._fatal_error
            await check()

        return check_both


class RateLimit:
    """Makes all requests to one model with one key wait together, in all the runs of this process."""

    _shared: ClassVar["WeakValueDictionary[Hashable, RateLimit]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self._ends = 0.0
        self._is_lifted = True

    @classmethod
    def of(cls, account: Hashable) -> "RateLimit":
        """Return the rate limit that all clients of one account share."""
        return cls._shared.setdefault(account, cls())

    def hold(self, seconds: float) -> bool:
        """Delay all requests for `seconds`. Return false if they were already waiting."""
        now = time.monotonic()
        is_new = self._ends <= now + _BETWEEN_REQUESTS
        self._ends, self._is_lifted = max(self._ends, now + seconds), False
        return is_new

    def lift(self) -> None:
        """Record that a request was answered, so that requests may be sent in parallel again."""
        self._is_lifted = self._is_lifted or self._ends <= time.monotonic() + _BETWEEN_REQUESTS

    async def wait(self, check: Check) -> None:
        """Wait until the limit ends.

        Until a request is answered again, requests are sent one by one, so that one refusal delays the rest.
        """
        await wait_until(lambda: self._ends, check)
        if not self._is_lifted:
            self._ends = time.monotonic() + min(_BETWEEN_REQUESTS, FIRST_WAIT)


class TruncationDetector:
    """Detects a server that silently cuts long prompts.

    The only evidence is the server's token count. Some servers invent that count, so the result is only a hint.
    """

    def __init__(self) -> None:
        self._length_by_count: dict[int, int] = {}

    def seems_cut(self, prompt: str, counted: int) -> bool:
        """Return whether the token count is too low for the prompt, or is stuck at the size of a context."""
        if counted < _SMALLEST_CONTEXT:
            return False
        length = len(" ".join(prompt.split()))
        if length > _MOST_CHARACTERS_IN_A_TOKEN * counted:
            return True
        is_a_context_size = abs(counted - 1024 * round(counted / 1024)) <= 8
        return is_a_context_size and abs(self._length_by_count.setdefault(counted, length) - length) > length / 10


def choose_delay(failure: RequestFailure, tries: int) -> float:
    """Return the seconds to wait: what the provider asks for, or else a time that doubles with each try."""
    return failure.delay or min(LONGEST_WAIT, FIRST_WAIT * 2.0 ** min(tries - 1, 16)) * random.uniform(0.5, 1)


async def wait_until(deadline: Callable[[], float], check: Check) -> None:
    """Wait until `deadline()` on the monotonic clock, calling `check` regularly. The deadline may change meanwhile."""
    while (left := deadline() - time.monotonic()) > 0:
        await asyncio.sleep(min(left, _BETWEEN_CHECKS))
        await check()


def _make_encodable(text: str) -> str:
    """Replace the characters that UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
