"""The ways to stream a reply: through DSPy's provider clients, LiteLLM, or the user's own `dspy.LM`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

import dspy
from dspy import lm15
from dspy.adapters import Prompt
from dspy.clients import requests as dspy_requests
from dspy.clients._litellm import get_litellm
from dspy.clients.engines.lifecycle import aclosing_stream
from dspy.clients.engines.litellm_errors import litellm_errors
from dspy.clients.errors import error_boundary
from dspy.clients.lm15_boundary import response_value

from evolve.errors import InvalidConfigError
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.prices import Listing
from evolve.proposers.llm.providers import LITELLM, SERVER, split_name
from evolve.proposers.llm.reply import Message
from evolve.proposers.llm.request import CacheMarks, Options, add_cache_control, build_request, require_unchanged
from evolve.proposers.llm.transport import HttpExchange, RequestAttempt, Transport, current_exchange, split_address

_NO_KEY = "none"  # Without a key of its own, DSPy would send a provider's key to any address.
_CHAT_SERVER = lm15.ProviderDefinition.chat(
    lm15.AccessPolicy(provider=SERVER, auth_modes=("bearer",), base_url="http://127.0.0.1/v1"),
    compat=lm15.OpenAIChatCompat(instruction_role="system", stream_usage="include", cache_control="none"),
)
_CLOUD_ALIASES = {
    "AWS_REGION": "AWS_REGION_NAME",
    "GOOGLE_CLOUD_PROJECT": "VERTEXAI_PROJECT",
    "GOOGLE_CLOUD_LOCATION": "VERTEXAI_LOCATION",
}
"""Variables that DSPy reads, and LiteLLM's names for them."""


class ModelConnection(ABC):
    """Streams the replies of one model."""

    @abstractmethod
    async def stream(self, messages: Sequence[Message], options: Mapping[str, Any], attempt: RequestAttempt) -> Any:
        """Send one request, and record in `attempt` all that arrives. Return an lm15 `Response`, or raise `LMError`."""

    async def close(self) -> None:  # noqa: B027
        """Release the connection's resources."""


def connect(endpoint: Endpoint, options: Options, listing: Listing) -> ModelConnection:
    """Make the connection for an endpoint. Raises `InvalidConfigError` for options that it cannot carry."""
    if endpoint.lm is not None:
        return _UserLMConnection(endpoint.lm.copy(num_retries=0))
    if endpoint.route.provider == LITELLM or options.needs_litellm:
        return _LiteLLMConnection(endpoint, options)
    return _DirectConnection(endpoint, options, listing)


class _DirectConnection(ModelConnection):
    """Uses DSPy's client for the provider. `dspy.LM` would drop or rewrite options, and hide the details of errors."""

    def __init__(self, endpoint: Endpoint, options: Options, listing: Listing) -> None:
        provider, self._model = endpoint.route
        address, login, query = split_address(endpoint.api_base) if endpoint.api_base else ("", {}, "")
        if provider == "azure":  # The portal shows a deployment's address. DSPy speaks the API that has no versions.
            address, query = address.partition("/openai/")[0], ""
        headers: dict[str, str | None] = {}
        if endpoint.key_origin == "ANTHROPIC_AUTH_TOKEN":
            headers = {"x-api-key": None, "Authorization": f"Bearer {endpoint.api_key}"}
        if login and endpoint.api_key and provider == SERVER:
            raise InvalidConfigError(
                "The address holds a user and a password, and a key is set too. Both would go in one header.\n"
                "Keep one, or send the key in another header with `extra_headers` in `model_options`."
            )
        query = "&".join(filter(None, (query, urlencode(options.query))))
        self._transport = Transport({**headers, **login, **options.headers}, query)
        is_cloud = split_name(endpoint.model)[0].is_cloud
        key = endpoint.api_key or (None if is_cloud else _NO_KEY)
        self._router = lm15.AsyncLMRouter(
            lm15.RouterConfig(
                env=_resolve_cloud_aliases(endpoint.variables) if is_cloud else {},
                api_keys={provider: key} if key else None,
                base_urls={provider: address} if address else None,
                providers=(_CHAT_SERVER,),
                transport=self._transport,
            )
        )
        self._name = f"{provider}:{self._model}"
        self._client = None
        adapter = self._router.resolve(self._name).adapter
        self._is_chat = adapter.endswith(("OpenAIChatLM", "XaiLM"))
        self._marks = _choose_cache_marks(endpoint, adapter, listing)
        chosen = {} if endpoint.temperature is None else {"temperature": endpoint.temperature}
        trial = self._build_request([Message("user", "?")], {**chosen, **options.body})
        require_unchanged(self._router.plan(replace(trial, model=self._name)), endpoint.model)

    async def close(self) -> None:
        await self._transport.aclose()

    async def stream(self, messages: Sequence[Message], options: Mapping[str, Any], attempt: RequestAttempt) -> Any:
        request = self._build_request(messages, options)
        exchange = HttpExchange(attempt)
        model = self._model
        end = None
        current_exchange.set(exchange)
        attempt.is_sent = False
        with error_boundary(self._model, unexpected=True):
            client = self._client = self._client or await asyncio.to_thread(self._router.lm, self._name)  # Signs in.
            async with aclosing(client.stream(request)) as events:
                async for event in events:
                    if event.type == "start":
                        model = event.model or model
                    elif event.type == "delta" and event.delta.type in ("text", "thinking"):
                        attempt.note_arrival(**{event.delta.type: event.delta.text})
                    elif event.type == "error":
                        raise lm15.ProviderError(event.error.message, provider_code=event.error.provider_code)
                    elif event.type == "end":
                        end = event
            if attempt.error or attempt.finish_reason == "error":
                raise lm15.ProviderError("the reply ended with an error")
            if exchange.whole_body:
                return await client.complete(request)
            if end is None:
                raise lm15.TransportError("the reply broke off before its end")
        return lm15.Response(
            id=None,
            model=model,
            message=lm15.Message.assistant("".join(attempt.pieces)),
            finish_reason=end.finish_reason or "stop",
            usage=end.usage or lm15.Usage(),
            provider_data=end.provider_data,
        )

    def _build_request(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Any:
        return build_request(self._model, messages, options, is_chat=self._is_chat, marks=self._marks)


class _LiteLLMConnection(ModelConnection):
    """Calls LiteLLM itself. DSPy's engine for it ends a stream at a field that it does not know, such as reasoning."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        provider, _ = split_name(endpoint.model)
        route = endpoint.route
        self._model = f"openai/{route.model}" if route.provider == SERVER else endpoint.model
        settings: dict[str, Any] = {
            option: next(filter(None, map(endpoint.variables.get, names)), None)
            for option, names in provider.litellm_options.items()
        }
        settings |= {
            "api_key": endpoint.api_key or (None if provider.is_cloud else _NO_KEY),
            "api_base": endpoint.api_base,
            "extra_headers": options.headers,
            "extra_query": options.query,
            "timeout": endpoint.timeout,
        }
        self._settings = {name: value for name, value in settings.items() if value}

    async def stream(self, messages: Sequence[Message], options: Mapping[str, Any], attempt: RequestAttempt) -> Any:
        attempt.is_sent = False
        litellm = await asyncio.to_thread(get_litellm, feature=self._model)  # Blocking could expire the run's lease.
        is_marked = "claude" in self._model and litellm.utils.supports_prompt_caching(self._model)
        turns = [{"role": message.role, "content": message.text} for message in messages]
        attempt.is_sent = True
        chunks = []
        with error_boundary(self._model, unexpected=True), litellm_errors(model=self._model):
            source = await litellm.acompletion(
                **{**self._settings, **options},
                model=self._model,
                messages=add_cache_control(messages) if is_marked else turns,
                stream=True,
                stream_options={"include_usage": True},
                num_retries=0,
                max_retries=0,
            )
            async with aclosing_stream(source):
                async for chunk in source:
                    chunks.append(chunk)
                    _record_chunk(chunk.model_dump(warnings=False), attempt)
            if not any(choice.finish_reason for chunk in chunks for choice in chunk.choices):
                raise lm15.TransportError("the reply broke off before its end")
            request = build_request(self._model, messages, {}, is_chat=True, marks="none")
            return response_value(litellm.stream_chunk_builder(chunks), "chat", request)


class _UserLMConnection(ModelConnection):
    """Uses the user's own LM."""

    def __init__(self, lm: Any) -> None:
        self._lm = lm
        self._can_stream = isinstance(lm.engine, str) or hasattr(lm.async_engine, "stream")

    async def stream(self, messages: Sequence[Message], options: Mapping[str, Any], attempt: RequestAttempt) -> Any:
        system = "\n\n".join(message.text for message in messages if message.role == "system")
        turns = tuple(getattr(lm15.Message, turn.role)(turn.text) for turn in messages if turn.role != "system")
        request = dspy_requests.build_request(self._lm, Prompt(system=system or None, messages=turns), dict(options))
        chunks = _ChunkReceiver(attempt) if self._can_stream else None
        try:
            with dspy.context(disable_history=True, send_stream=chunks):
                return await self._lm.acall(request, cache=False)
        except dspy.LMUnsupportedFeatureError as error:
            if not chunks or "streaming" not in str(error):
                raise
            self._can_stream = False  # DSPy can read some models' replies only whole, such as Bedrock's with reasoning.
            raise dspy.LMTransportError(f"DSPy cannot read this model's stream: {error}") from error


class _ChunkReceiver:
    """Receives the chunks that a `dspy.LM` streams, and records them in the attempt."""

    def __init__(self, attempt: RequestAttempt) -> None:
        self._attempt = attempt

    async def send(self, chunk: Any) -> None:
        _record_chunk(chunk, self._attempt)


def _record_chunk(chunk: Mapping[str, Any], attempt: RequestAttempt) -> None:
    """Record a streamed chunk. It proves that the request was accepted, whatever status a later error has."""
    delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
    attempt.status = 200
    attempt.note_arrival(delta.get("content") or "", delta.get("reasoning_content") or "")


def _resolve_cloud_aliases(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, with those that have LiteLLM's names also under the names that DSPy reads."""
    return {**{name: variables[alias] for name, alias in _CLOUD_ALIASES.items() if alias in variables}, **variables}


def _choose_cache_marks(endpoint: Endpoint, adapter: str, listing: Listing) -> CacheMarks:
    """Choose how this provider is told which start of a prompt to cache."""
    provider, model = endpoint.route
    if adapter.endswith("AnthropicLM"):
        return "anthropic"
    if (provider == "openrouter" or endpoint.model.startswith("openrouter/")) and model.startswith("anthropic/"):
        return "content parts"
    return "openai" if provider in ("openai", "openrouter") and listing.takes_cache_marks else "none"
