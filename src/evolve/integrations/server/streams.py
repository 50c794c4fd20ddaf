"""Server-sent events. However many clients watch a run, its view is read once a second."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from evolve.errors import EvolveError
from evolve.integrations.server.auth import AccessStore
from evolve.integrations.server.dashboard.steering_view import read_served_view
from evolve.integrations.server.middleware import token_of
from evolve.runner.tasks.service import TaskService

MAX_STREAMS = 500
_TICK_SECONDS, _PING_SECONDS = 1, 15
_RECORDS = 500


@dataclass
class _SharedView:
    """The latest view of a run, which all the clients that watch it share."""

    watchers: int = 0
    read_at: float = 0.0
    event: bytes = b""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Streams:
    """Makes the event streams of runs, and limits how many are open."""

    def __init__(self, task_service: TaskService, access: AccessStore) -> None:
        self.open = 0
        self.is_closing: Callable[[], bool] = lambda: False
        self._task_service = task_service
        self._access = access
        self._views: dict[str, _SharedView] = {}

    def stream_views(self, request: Request, run: str) -> StreamingResponse:
        """Stream a run's view whenever it changes."""
        return self._build_response(request, self._watch(run))

    def stream_events(self, request: Request, run: str, start: int) -> StreamingResponse:
        """Stream a run's log from position `start` until the run ends."""
        return self._build_response(request, self._follow(run, start))

    def _build_response(self, request: Request, source: AsyncIterator[bytes]) -> StreamingResponse:
        """Stream a source until it ends, the server closes or the token is revoked.

        The source must yield empty bytes when it has nothing new, so that those conditions are checked.
        """
        if self.open >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} streams are open already.", {"Retry-After": "10"})

        async def stream() -> AsyncIterator[bytes]:
            self.open += 1
            last_sent = 0.0
            try:
                with suppress(EvolveError):  # The client gets the error when it reconnects.
                    async for events in source:
                        if self.is_closing() or not self._access.find_holder(token_of(request)):
                            return
                        if events or time.monotonic() - last_sent > _PING_SECONDS:
                            last_sent = time.monotonic()
                            yield events or format_sse_event(comment="still here")
            finally:
                self.open -= 1

        return EventSourceResponse(stream(), headers={"X-Accel-Buffering": "no"})

    async def _watch(self, run: str) -> AsyncIterator[bytes]:
        shared, sent = self._views.setdefault(run, _SharedView()), b""
        shared.watchers += 1
        try:
            while True:
                async with shared.lock:
                    if time.monotonic() - shared.read_at >= _TICK_SECONDS:
                        await asyncio.to_thread(self._read_view, run, shared)
                is_new, sent = shared.event != sent, shared.event
                yield sent if is_new else b""
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            shared.watchers -= 1
            if not shared.watchers:
                del self._views[run]

    def _read_view(self, id: str, shared: _SharedView) -> None:
        """Read a run's view. If the run has been deleted this raises, which ends the stream."""
        shared.event = format_sse_event(data_str=json.dumps(read_served_view(self._task_service, id)))
        shared.read_at = time.monotonic()

    async def _follow(self, run: str, start: int) -> AsyncIterator[bytes]:
        storage, has_ended = self._task_service.history.storage, False
        while True:
            records = await asyncio.to_thread(storage.read, run, start, _RECORDS)
            if has_ended and not records:
                return
            yield b"".join(format_sse_event(data_str=each, id=str(at)) for at, each in enumerate(records, start))
            start += len(records)
            if len(records) < _RECORDS:
                await asyncio.sleep(_TICK_SECONDS)
            has_ended = not records and await asyncio.to_thread(self._task_service.has_ended, run)
