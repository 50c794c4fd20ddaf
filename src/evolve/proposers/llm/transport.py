"""Carries DSPy's HTTP requests, and records what is known of each try."""

import base64
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from dspy._vendor.lm15.transports import ConnectError, ConnectTimeout, StdlibAsyncTransport

from evolve.program import ReplyProgress

_LONGEST_BODY = 16 << 20
_MOST_CONNECTIONS = 4096
_WORTH_READING = re.compile(rb'"(?:usage|error)"\s*:\s*[{"]|"finish_reason"\s*:\s*"')
_EVENT_LINE = (b"data:", b"event:", b"id:", b"retry:", b":")


@dataclass(kw_only=True)
class RequestAttempt:
    """What is known so far of one try of a request."""

    progress: ReplyProgress
    max_tokens: int | None = None
    """The limit that the budget sets on the reply, if it sets one."""
    last_arrival: float = field(default_factory=time.monotonic)
    """When any data last arrived, even a keep-alive line."""
    pieces: list[str] = field(default_factory=list)
    """The pieces of the answer's text, in the order that they arrived."""
    finish_reason: str = ""
    is_sent: bool = True
    """False if no connection could be made, so that nothing can be billed."""
    status: int | None = None
    error: Any = None
    """What the provider sent to describe a failure: JSON data, or text."""
    usage: dict[str, Any] = field(default_factory=dict)
    """The provider's own report, as it was sent."""

    def note_arrival(self, text: str = "", thinking: str = "") -> None:
        """Record that data has arrived, with any answer text or reasoning that it held."""
        self.last_arrival = time.monotonic()
        self.progress.thinking_characters += len(thinking)
        self.progress.text_characters += len(text)
        if text:
            self.pieces.append(text)
            self._update_is_writing()

    def _update_is_writing(self) -> None:
        """Detect when the model stops reasoning and starts its answer.

        Some servers send the reasoning as text between tags, and a tag may be split over a few pieces.
        """
        if self.progress.text_characters > len("<think>") and not self.progress.is_writing:
            is_tagged = "".join(self.pieces[:8]).lstrip().startswith("<think")
            self.progress.is_writing = not is_tagged or "</think" in "".join(self.pieces[-8:])


@dataclass
class HttpExchange:
    """One request and its response."""

    attempt: RequestAttempt
    response: Any = None
    whole_body: bytes = b""
    """The body, if the server answered in one piece although it was asked for a stream."""


current_exchange: ContextVar[HttpExchange] = ContextVar("current_exchange")
"""The request in progress. It is a context variable because DSPy passes no caller's data to a transport."""


def split_address(address: str) -> tuple[str, dict[str, str], str]:
    """Split an address into what DSPy can take, the header for its user and password, and its query."""
    parts, headers = urlsplit(address), {}
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}", headers, parts.query


class Transport:
    """An lm15 transport that adds headers and a query to each request."""

    def __init__(self, headers: Mapping[str, str | None], query: str) -> None:
        """Set up the connection pool. A header whose value is `None` is removed from each request."""
        self._headers, self._query = headers, query
        self._replaced = {name.lower() for name in headers}
        self._http = StdlibAsyncTransport(
            read_timeout=None,  # The client has one time limit for all ways to reach a model.
            write_timeout=None,
            max_connections=_MOST_CONNECTIONS,
            trust_env=bool(getproxies().keys() - {"no"}),  # Or it would search the environment for each request.
        )

    async def aclose(self) -> None:
        """Close all connections."""
        await self._http.aclose()

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator["_Response"]:
        """Send a request, and yield its response."""
        exchange = current_exchange.get()
        if exchange.whole_body:  # DSPy reads such a body only as the reply to a plain request, so it is given it again.
            yield _Response(exchange)
            return
        request.headers = [(name, value) for name, value in request.headers if name.lower() not in self._replaced]
        request.headers += [(name, value) for name, value in self._headers.items() if value is not None]
        if self._query:
            request.url += ("&" if "?" in request.url else "?") + self._query
        try:
            exchange.attempt.is_sent = True
            async with self._http.stream(request) as exchange.response:
                exchange.attempt.status = exchange.response.status
                exchange.attempt.note_arrival()
                yield _Response(exchange)
        except (ConnectError, ConnectTimeout):
            exchange.attempt.is_sent = False
            raise


class _Response:
    """Wraps an HTTP response, and records its usage and errors in the attempt while DSPy reads it."""

    def __init__(self, exchange: HttpExchange) -> None:
        self._exchange, self._attempt = exchange, exchange.attempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange.response, name)

    async def read(self) -> bytes:
        """Return the whole body. Unless it is a saved `whole_body`, DSPy reads it this way only for an error."""
        if self._exchange.whole_body:
            return self._exchange.whole_body
        body = bytearray()
        async for chunk in self._exchange.response:
            self._attempt.note_arrival()
            body += chunk
            if len(body) > _LONGEST_BODY:
                break
        self._attempt.error = body.decode(errors="replace")
        self._record_json(body)
        return bytes(body)

    async def aiter_lines(self) -> AsyncIterator[bytes]:
        """Yield the lines of a stream. Any other lines are taken for a whole body."""
        body, is_a_stream = bytearray(), False
        async for line in self._exchange.response.aiter_lines():
            self._attempt.note_arrival()
            is_a_stream = is_a_stream or line.startswith(b"data:")
            if not is_a_stream and not line.startswith(_EVENT_LINE):
                body += line
                if len(body) > _LONGEST_BODY:
                    break
            elif _WORTH_READING.search(line):
                self._record_json(line.partition(b":")[2] if line.startswith((b"data:", b"error:")) else line)
            yield line
        if not is_a_stream and body.strip():
            if body.lstrip().startswith(b"{"):
                self._exchange.whole_body = bytes(body)
            else:
                self._attempt.error = body.decode(errors="replace")
            self._record_json(body)

    def _record_json(self, content: bytes | bytearray) -> None:
        """Record the usage, the error and the finish reason in one piece of JSON, in any provider's dialect."""
        with suppress(ValueError, RecursionError):
            data = json.loads(content)
            data = _get_first_object(data)  # Google puts an error in a list.
            for part in (
                data,
                _get_first_object(data.get("choices")),
                _get_first_object(data.get("message")),
                _get_first_object(data.get("response")),
            ):
                self._attempt.usage.update(_get_first_object(part.get("usage")))
                self._attempt.error = part.get("error") or self._attempt.error
                self._attempt.finish_reason = str(part.get("finish_reason") or self._attempt.finish_reason)


def _get_first_object(value: object) -> dict[str, Any]:
    """Return the value if it is an object, or the first object of a list, or else an empty one."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}
