"""Check the host, origin, rate, token and size of every request before it reaches a route."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evolve.errors import DatabaseError
from evolve.integrations.server.auth import AccessStore, Holder, Role
from evolve.masking import HIDDEN
from evolve.runner.monitoring.logs import LOGGER

MAX_BODY_BYTES = 2 << 20
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PUBLIC_PATHS = re.compile(r"/|/health|/ready|/docs|/openapi\.json|/static-offline-docs/[\w.-]+|/github/webhook")
"""The paths that need no token. They reveal nothing about any run, and the webhook checks a signature."""
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_SCHEME = HTTPBearer(auto_error=False, description="From `evolve token create`.")


@dataclass(frozen=True, kw_only=True)
class RequestRules:
    """The limits that the service puts on requests."""

    hosts: tuple[str, ...] = ()
    """The host names that the service accepts, besides those of loopback."""
    rate: int = 1200
    """The requests allowed each minute for a token, and for an address that sends no token."""


class RequestGuard:
    """ASGI middleware that refuses bad requests, adds security headers and writes the audit log.

    `count` is called for each response with its route, its status and the seconds until it began.
    """

    def __init__(
        self, app: ASGIApp, access: AccessStore, rules: RequestRules, count: Callable[[str, int, float], None]
    ) -> None:
        self._app, self._access, self._rules, self._count = app, access, rules, count
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the application, or answer it with a refusal."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        began = time.monotonic()
        size = 0
        request.state.holder, request.state.subject = None, ""

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise _build_size_error()
            return message

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
                self._record(request, message["status"], time.monotonic() - began)
            await send(message)

        try:
            self._admit(request)
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(
                scope, receive, send_and_record
            )
        else:
            try:
                await self._app(scope, receive_within_limit, send_and_record)
            except Exception:
                self._record(request, 500, time.monotonic() - began)
                raise

    def _admit(self, request: Request) -> None:
        """Find the token's holder. Raises `HTTPException` if the request must be refused."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if _parse_host_name(host) not in (*LOOPBACK, *self._rules.hosts):
            raise HTTPException(400, "The `Host` header is no name of this service. Allow it with --allow-host.")
        origin_host = (origin or "").lower().partition("://")[2]
        if (
            origin is not None
            and origin_host != host
            and not (origin_host in self._rules.hosts and origin_host not in LOOPBACK)
        ):
            raise HTTPException(403, "The `Origin` header is another site's.")
        try:
            request.state.holder = holder = self._access.find_holder(token_of(request))
        except DatabaseError as error:
            LOGGER.error("%s", error)
            raise HTTPException(503, "Tokens cannot be checked now. The server's log says why.") from error
        limit = RateLimitItemPerMinute(self._rules.rate)
        who = ("token", holder.name) if holder else ("address", _address_of(request))
        if request.scope["path"] not in ("/health", "/ready") and not self._limiter.hit(limit, *who):
            wait = int(self._limiter.get_window_stats(limit, *who).reset_time - time.time()) + 1
            raise HTTPException(429, f"That is past {limit.amount:,} requests a minute.", {"Retry-After": str(wait)})
        if not holder and not _PUBLIC_PATHS.fullmatch(request.scope["path"]):
            why = "That token is unknown or revoked." if token_of(request) else "Send `Authorization: Bearer TOKEN`."
            raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _build_size_error()

    def _record(self, request: Request, status: int, seconds: float) -> None:
        """Count a response, and add it to the audit log if it is a change or a refusal."""
        self._count(getattr(request.scope.get("route"), "path", "other"), status, seconds)
        if request.method not in ("GET", "HEAD") or (400 <= status < 500 and status != 404):
            path = re.sub(r"evo_[\w-]{20,}", HIDDEN, request.scope["path"])
            action = f"{request.method} {path} {request.state.subject}".strip()
            try:
                self._access.record(getattr(request.state.holder, "name", ""), _address_of(request), action, status)
            except DatabaseError as error:
                LOGGER.error("The audit log lacks %r, answered with %s. %s", action, status, error)


def token_of(request: Request) -> str:
    """Return a request's bearer token, or an empty string."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def require_role(role: Role) -> Any:
    """Return a FastAPI dependency that gives the token's holder, and refuses a holder without this role."""

    async def holder(request: Request, _: Annotated[object, Depends(_SCHEME)]) -> Holder:
        found: Holder = request.state.holder
        if not found.has_role(role):
            raise HTTPException(403, f"That needs the role {role}, and this token's is {found.role}.")
        return found

    return Depends(holder)


Viewer = Annotated[Holder, require_role("viewer")]
Operator = Annotated[Holder, require_role("operator")]
Admin = Annotated[Holder, require_role("admin")]


def _parse_host_name(host: str) -> str:
    """Return the name in a `Host` header, without its port or brackets."""
    return re.sub(r":\d+$", "", host).strip("[]")


def _address_of(request: Request) -> str:
    return request.client.host if request.client else ""


def _build_size_error() -> HTTPException:
    return HTTPException(413, f"The body is past the limit of {MAX_BODY_BYTES >> 20} MiB.")
