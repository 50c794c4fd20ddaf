"""The client for one model. It streams each request, and tries again where that can help."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import dspy
import tenacity

from evolve.errors import DSPyError, InvalidConfigError
from evolve.masking import SHORTEST_KEY, Mask
from evolve.model import retries
from evolve.model.attempt import Attempt
from evolve.model.connection import connect
from evolve.model.endpoint import Endpoint
from evolve.model.failures import OF_THE_PROMPT, TRANSIENT, Failure, classify, describe, remedy_for
from evolve.model.options import Options
from evolve.model.prices import count_tokens, find_listing, read_usage
from evolve.model.providers import split_name
from evolve.model.reply import (
    MAX_REPLY_CHARACTERS,
    Message,
    RefusedError,
    Reply,
    TooLongError,
    UnansweredError,
    transcript,
)
from evolve.model.retries import Check, RateLimit
from evolve.model.truncation import TruncationDetector
from evolve.program import ReplyProgress, Usage

LOST_IN_A_ROW = 2
_ADAPTABLE_OPTIONS = 2
_USUAL_OUTPUT_TOKENS = 4000
_SHORTEST_USEFUL_REPLY = 256
_UNSEEN_TOKENS_A_SECOND = 50
"""How fast a model is taken to reason while it shows nothing."""
_MOST_THINKING_CHARACTERS = 10 * MAX_REPLY_CHARACTERS

logging.getLogger("dspy.clients.lm").addFilter(lambda record: "was truncated" not in str(record.msg))


class TryFailedError(Exception):
    """One try of a request has failed. `usage` is what it may have cost."""

    def __init__(self, failure: Failure, usage: Usage) -> None:
        super().__init__(failure.words)
        self.failure, self.usage = failure, usage


async def _go_on() -> None:
    """The `Check` of a request that is always wanted."""


class ModelClient:
    def __init__(
        self,
        endpoint: Endpoint,
        *,
        mask: Mask | None = None,
        notify: Callable[[str], None] = lambda text: None,
        warn: Callable[[str], None] = lambda text: None,
        patient: bool = True,
    ) -> None:
        """Raises `InvalidConfigError` for options that cannot be sent. One that is not `patient` never waits."""
        self.endpoint = endpoint
        self._own_key = Mask([endpoint.api_key or ""], shortest=SHORTEST_KEY)
        self._mask = mask or self._own_key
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
        self._lost = 0
        self._final: DSPyError | None = None
        if shutdown := self.listing.shutdown:
            when = "was shut down on" if shutdown <= date.today() else "will be shut down on"
            default = split_name(endpoint.model)[0].default_model
            example = f", such as {default}" if default not in ("", endpoint.model) else ""
            warn(f"By DSPy's list, {endpoint.model} {when} {shutdown}. Choose another `model`{example}.")

    async def close(self) -> None:
        await self._connection.close()

    async def ask(self, messages: Sequence[Message]) -> Reply:
        """Make a request that no run pays for. Raises as `retry` does."""

        async def attempt() -> Reply:
            await self.wait_for_turn()
            return await self.send(messages)

        return await self.retry(attempt)

    async def retry(
        self, attempt: Callable[[], Awaitable[Reply]], check: Check = _go_on, hurried: Callable[[], bool] = bool
    ) -> Reply:
        """Call `attempt` until it brings a reply. `check` is called all through the waits.

        Raises `RefusedError` if this prompt is given up, and `DSPyError` if the model is of no more use. If a try fails
        while `hurried()`, it raises `UnansweredError` in place of waiting.
        """
        failures: list[Failure] = []
        began = math.inf

        def should_retry(error: BaseException) -> bool:
            nonlocal began
            if not isinstance(error, TryFailedError):
                return False
            failure, began = error.failure, min(began, time.monotonic())
            failures.append(failure)
            if failure.cause not in TRANSIENT:
                return sum(each.cause == "request" for each in failures) <= _ADAPTABLE_OPTIONS and self._adapt_options(
                    failure
                )
            if failure.cause == "rate limit":
                self._hold_all(failure, len(failures))
            return self._patient and not hurried() and self._is_worth_waiting(failures, time.monotonic() - began)

        def own_wait(state: tenacity.RetryCallState) -> float:
            if failures[-1].cause != "outage":  # On a rate limit, `wait_for_turn` does the waiting.
                return 0
            seconds = retries.backoff(failures[-1], len(failures))
            self._notify(f"{self._describe(failures[-1])} Trying again in {seconds:.1f} s.")
            return seconds

        async def sleep(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            await retries.wait_until(lambda: deadline, self._also_final(check))

        retrying = tenacity.AsyncRetrying(retry=tenacity.retry_if_exception(should_retry), wait=own_wait, sleep=sleep)
        try:
            async for each_try in retrying:
                with each_try:
                    reply = await attempt()
        except TryFailedError:
            raise self._give_up(failures, hurried()) from None
        self._has_answered, self._lost = True, 0
        return reply

    async def wait_for_turn(self, check: Check = _go_on) -> None:
        """Wait out a rate limit. Raises `DSPyError` if another request has found the model to be of no more use."""
        if self._final:
            raise self._final
        await self._rate_limit.wait(self._also_final(check))

    def estimate(
        self, messages: Sequence[Message], output_tokens: int | None = None, max_tokens: int | None = None
    ) -> Usage:
        """Estimate a request's usage, with a reply of so many tokens or else of a usual length, within its limit."""
        output_tokens = _USUAL_OUTPUT_TOKENS if output_tokens is None else output_tokens
        most = max_tokens or self._options.output_limit or self.listing.most_output_tokens or output_tokens
        return self.listing.estimate(count_tokens(sum(len(each.text) for each in messages)), min(output_tokens, most))

    def estimate_least(self, messages: Sequence[Message]) -> Usage:
        """Estimate a request's usage with the shortest reply that could be of use."""
        return self.estimate(messages, self._shortest_reply)

    def affordable_output(self, messages: Sequence[Message], dollars: float) -> int | None:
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
        attempt = Attempt(progress=progress or ReplyProgress(model=self.endpoint.model), max_tokens=max_tokens)
        options = {**self._body, "max_tokens": max_tokens} if max_tokens else self._body
        try:
            response = await self._receive(messages, options, attempt)
        except (dspy.LMError, TimeoutError, ImportError, TypeError, ValueError) as error:
            if attempt.error or attempt.finish_reason not in ("stop", "length"):
                raise self._failed(classify(error, attempt), None, attempt, messages) from None
            response = None  # The whole answer has come, and only the report of its usage is lost.
        finish_reason = response.finish_reason if response else attempt.finish_reason
        if finish_reason == "content_filter":
            blocked = Failure(cause="blocked", words="the reply was withheld by a content filter", may_be_billed=True)
            raise self._failed(blocked, response, attempt, messages)
        self._rate_limit.lift()
        text, prompt = (response.text or "") if response else "".join(attempt.pieces), transcript(messages)
        usage = read_usage(response, attempt, self.endpoint, self.listing)
        if usage:
            self._notice_truncation(prompt, usage.input_tokens)
        return Reply(
            prompt=prompt,
            text=_encodable(self._own_key(text[: MAX_REPLY_CHARACTERS + 1])),
            cut_off=finish_reason == "length",
            usage=usage or self.estimate(messages, count_tokens(max(len(text), attempt.progress.characters))),
            seconds=attempt.progress.seconds,
        )

    async def _receive(self, messages: Sequence[Message], options: dict[str, Any], attempt: Attempt) -> Any:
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
        text = _encodable(self._mask(message.text))
        stable = _encodable(self._mask(message.stable_start)) if message.stable_start else ""
        return Message(message.role, text, stable if text.startswith(stable) else "")

    def _failed(self, failure: Failure, response: Any, attempt: Attempt, messages: Sequence[Message]) -> TryFailedError:
        usage, progress = read_usage(response, attempt, self.endpoint, self.listing), attempt.progress
        if usage is None and failure.may_be_billed:
            unseen = 0 if progress.thinking_characters else math.ceil(progress.seconds * _UNSEEN_TOKENS_A_SECOND)
            usage = self.estimate(messages, max(unseen, count_tokens(progress.characters)), attempt.max_tokens)
        words = " ".join(self._mask(failure.words).split())
        return TryFailedError(replace(failure, words=words), usage or Usage(requests=1))

    def _notice_truncation(self, prompt: str, counted: int) -> None:
        if self._truncation and self._truncation.seems_cut(prompt, counted):
            self._truncation = None
            self._warn(
                f"The server seems to cut prompts: it read {counted:,} tokens of about {count_tokens(len(prompt)):,}, "
                "so the model may not see the goal. Give it a larger context. For Ollama, start it as "
                "`OLLAMA_CONTEXT_LENGTH=64000 ollama serve`, or move the slider in its app. For llama.cpp, raise `-c`. "
                "If memory does not allow that, lower `max_prompt_tokens`."
            )

    def _adapt_options(self, failure: Failure) -> bool:
        """Do what the provider's refusal asks for, where the request's meaning allows. Returns whether to try again."""
        words, body, model = failure.words.lower(), self._body, self.endpoint.model
        if failure.cause != "request" or failure.status not in (400, 422):
            return False
        if "temperature" in words and self.endpoint.temperature is not None and "temperature" not in self._options.body:
            if body.pop("temperature", None) is not None:  # Another request may have come first.
                self._notify(f"{model} refuses `temperature`, so it is left out.")
            return True
        if re.search(r"max_tokens.*max_completion_tokens", words) and "max_tokens" in self._options.body:
            if "max_tokens" in body:
                body["max_completion_tokens"] = body.pop("max_tokens")
                self._notify(f"{model} asks for `max_completion_tokens`, so `max_tokens` is sent by that name.")
            return True
        return False

    def _hold_all(self, failure: Failure, tries: int) -> None:
        seconds = retries.backoff(failure, tries)
        if self._patient and seconds <= retries.RATE_LIMIT_SECONDS and self._rate_limit.hold(seconds):
            self._notify(f"{self._describe(failure)} All requests to {self.endpoint.model} wait for {seconds:.0f} s.")

    def _is_worth_waiting(self, failures: Sequence[Failure], waited: float) -> bool:
        latest = failures[-1]
        if sum(failure.may_be_billed for failure in failures) >= retries.BILLED_TRIES:
            return False
        if latest.cause == "rate limit":
            return waited + (latest.delay or 0) < retries.RATE_LIMIT_SECONDS
        if not self._has_answered and latest.status != 503:  # llama.cpp answers so while it loads its model.
            return sum(failure.cause == "outage" for failure in failures) < retries.TRIES_BEFORE_ANY_REPLY
        return latest.may_be_billed or waited + (latest.delay or 0) < retries.OUTAGE_SECONDS

    def _give_up(self, failures: Sequence[Failure], is_hurried: bool) -> Exception:
        failure = failures[-1]
        described = self._describe(failure)
        if failure.cause in OF_THE_PROMPT:
            return (TooLongError if failure.cause == "too long" else RefusedError)(described)
        if failure.cause in TRANSIENT and is_hurried:
            return UnansweredError(described)
        if failure.cause in TRANSIENT and len(failures) > 1:
            described += f" The request was tried {len(failures)} times."
        if failure.may_be_billed and failure.cause in TRANSIENT and self._has_answered:
            self._lost += 1  # This prompt may be one that the model cannot finish.
            if self._lost < LOST_IN_A_ROW:
                return RefusedError(described)
        self._final = self._final or DSPyError(f"{described}\n{remedy_for(failure, self.endpoint)}")
        return self._final

    def _describe(self, failure: Failure) -> str:
        return self._mask(describe(failure, self.endpoint))

    def _also_final(self, check: Check) -> Check:
        async def check_both() -> None:
            if self._final:
                raise self._final
            await check()

        return check_both


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
