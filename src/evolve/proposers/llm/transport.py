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

from dspy._vendor.lm15.transports import ConnectError, ConnectTimeout, StdlibAsyncTransport

from evolve.program import ReplyProgress


@dataclass(kw_only=True)
class Attempt:
    progress: ReplyProgress
    max_tokens: int | None = None
    """The limit that the budget sets on the reply, if it sets one."""
    last_arrival: float = field(default_factory=time.monotonic)
    """When anything came last, be it only a sign of life."""
    pieces: list[str] = field(default_factory=list)
    """Of the answer's text."""
    finish_reason: str = ""
    is_sent: bool = True
    """False if no connection could be made, so that nothing can be billed."""
    status: int | None = None
    error: Any = None
    """What the provider sent to describe a failure: JSON data, or text."""
    usage: dict[str, Any] = field(default_factory=dict)
    """The provider's own report, as it was sent."""

    def note_arrival(self, text: str = "", thinking: str = "") -> None:
        self.last_arrival = time.monotonic()
        self.progress.thinking_characters += len(thinking)
        self.progress.text_characters += len(text)
        if text:
            self.pieces.append(text)
            self._note_phase()

    def _note_phase(self) -> None:
        """Some servers send the reasoning as text, between tags. A tag may be split over a few pieces."""
        if self.progress.text_characters > len("<think>") and not self.progress.is_writing:
            is_tagged = "".join(self.pieces[:8]).lstrip().startswith("<think")
            self.progress.is_writing = not is_tagged or "</think" in "".join(self.pieces[-8:])


_LONGEST_BODY = 16 << 20
_MOST_CONNECTIONS = 4096
_NO_TIMEOUT = 10**7  # The client has one time limit for all ways to reach a model.
_WORTH_READING = re.compile(rb'"(?:usage|error)"\s*:\s*[{"]|"finish_reason"\s*:\s*"')
_EVENT_LINE = (b"data:", b"event:", b"id:", b"retry:", b":")


@dataclass
class HttpExchange:
    """One request and its response."""

    attempt: Attempt
    response: Any = None
    whole_body: bytes = b""
    """The body, if the server answered in one piece although it was asked for a stream."""


current_exchange: ContextVar[HttpExchange] = ContextVar("current_exchange")
"""DSPy passes nothing of its caller's to a transport."""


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
        """A header whose value is `None` is removed."""
        self._headers, self._query = headers, query
        self._replaced = {name.lower() for name in headers}
        self._http = StdlibAsyncTransport(
            read_timeout=_NO_TIMEOUT, write_timeout=_NO_TIMEOUT, max_connections=_MOST_CONNECTIONS
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator["_Response"]:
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
    def __init__(self, exchange: HttpExchange) -> None:
        self._exchange, self._attempt = exchange, exchange.attempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange.response, name)

    async def read(self) -> bytes:
        if self._exchange.whole_body:
            return self._exchange.whole_body
        body = bytearray()
        async for chunk in self._exchange.response:
            self._attempt.note_arrival()
            body += chunk
            if len(body) > _LONGEST_BODY:
                break
        self._attempt.error = body.decode(errors="replace")
        self._note(body)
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
                self._note(line.partition(b":")[2] if line.startswith((b"data:", b"error:")) else line)
            yield line
        if not is_a_stream and body.strip():
            if body.lstrip().startswith(b"{"):
                self._exchange.whole_body = bytes(body)
            else:
                self._attempt.error = body.decode(errors="replace")
            self._note(body)

    def _note(self, content: bytes | bytearray) -> None:
        """Keep the usage, the error and the reason to finish of one piece of JSON, in any provider's dialect."""
        with suppress(ValueError, RecursionError):
            data = json.loads(content)
            data = _first(data)  # Google puts an error in a list.
            for part in (data, _first(data.get("choices")), _first(data.get("message")), _first(data.get("response"))):
                self._attempt.usage.update(_first(part.get("usage")))
                self._attempt.error = part.get("error") or self._attempt.error
                self._attempt.finish_reason = str(part.get("finish_reason") or self._attempt.finish_reason)


def _first(value: object) -> dict[str, Any]:
    """Return the value if it is an object, or the first object of a list, or else an empty one."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}
