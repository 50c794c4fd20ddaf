"""Build the web application, and the server and socket that it runs on."""

import asyncio
import socket
import ssl
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from evolve.errors import EvolveError, InvalidConfigError
from evolve.integrations.server.auth import AccessStore
from evolve.integrations.server.dashboard.document import render_page
from evolve.integrations.server.middleware import RequestGuard, RequestRules, Viewer
from evolve.integrations.server.problems import add_error_handlers
from evolve.integrations.server.routes.admin import build_admin_routes
from evolve.integrations.server.routes.evidence import build_evidence_routes
from evolve.integrations.server.routes.monitoring import Health, PrometheusMetrics
from evolve.integrations.server.routes.programs import build_program_routes
from evolve.integrations.server.routes.run_list import build_run_list_routes
from evolve.integrations.server.routes.runs import build_run_routes
from evolve.integrations.server.routes.steering import build_steering_routes
from evolve.integrations.server.routes.tasks import build_task_routes
from evolve.integrations.server.schemas import Problem
from evolve.integrations.server.streams import Streams
from evolve.runner.tasks.service import TaskService
from evolve.serialization import to_json

PORT = 8765


class _AsciiResponse(JSONResponse):
    """A JSON response with ASCII escapes, because a candidate's text may not be valid in UTF-8."""

    def render(self, content: object) -> bytes:
        return to_json(content).encode()


def build_app(
    task_service: TaskService, access: AccessStore, streams: Streams, rules: RequestRules, *routers: APIRouter
) -> FastAPI:
    """Build the FastAPI application, with its routes, its request guard and its error handlers."""
    app = FastAPIOffline(
        title="Evolve",
        version=version("evolve-sdk"),
        redoc_url=None,
        default_response_class=_AsciiResponse,
        responses={"4XX": {"model": Problem, "description": "A refusal, with its cause"}},
        swagger_ui_parameters={"validatorUrl": None},
    )
    health, metrics = Health(task_service), PrometheusMetrics(task_service, streams)
    add_error_handlers(app)
    app.add_middleware(RequestGuard, access=access, rules=rules, count=metrics.count)
    for router in (
        build_task_routes(task_service),
        build_run_list_routes(task_service),
        build_run_routes(task_service, streams),
        build_program_routes(task_service),
        build_evidence_routes(task_service),
        build_steering_routes(task_service),
        build_admin_routes(access),
        *routers,
    ):
        app.include_router(router)

    @app.get("/", include_in_schema=False)
    def get_page() -> HTMLResponse:
        return HTMLResponse(render_page())

    @app.get("/health", tags=["operations"])
    async def get_health(response: Response) -> dict[str, bool]:
        """Return the result of each check. The status is 503 only if the engine is stuck, which a restart would fix."""
        checks, is_alive = await asyncio.gather(health.run_checks(), asyncio.to_thread(task_service.is_responsive))
        response.status_code = 200 if is_alive else 503
        return {**checks, "engine": is_alive}

    @app.get("/ready", tags=["operations"])
    async def get_readiness(response: Response) -> dict[str, bool]:
        """Return 503 unless the database, the executor and the disk all work. The log says what is wrong."""
        checks = await health.run_checks()
        response.status_code = 200 if all(checks.values()) else 503
        return checks

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def get_metrics(_: Viewer) -> Response:
        """Return the metrics in Prometheus's format."""
        for name, passes in (await health.run_checks()).items():
            metrics.checks.labels(name).set(passes)
        return Response(await asyncio.to_thread(generate_latest, metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def open_listener(host: str, port: int | None) -> socket.socket:
    """Open a listening socket. Without a port, use the default one, or any free port if that is taken."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, PORT if port is None else port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        if port is None:
            return open_listener(host, 0)
        raise EvolveError(
            f"Cannot listen on {host}, port {port}: {error}.\nChoose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def build_server(
    task_service: TaskService,
    access: AccessStore,
    rules: RequestRules,
    cert: Path | None,
    key: Path | None,
    *routers: APIRouter,
) -> uvicorn.Server:
    """Build the Uvicorn server. Raises `InvalidConfigError` if the certificate or its key cannot be loaded."""
    streams = Streams(task_service, access)
    config = uvicorn.Config(
        build_app(task_service, access, streams, rules, *routers),
        ssl_certfile=cert,
        ssl_keyfile=key,
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise InvalidConfigError(f"--tls-cert and --tls-key must be a matching pair of PEM files: {error}.") from error
    server = uvicorn.Server(config)
    streams.is_closing = lambda: server.should_exit
    return server
