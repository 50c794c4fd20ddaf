"""`evolve serve`, `report`, `mcp` and `token`."""

import ipaddress
import logging
import os
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli.history import Database, RunName, open_history
from evolve.cli.run import raise_on_signals
from evolve.cli.terminal import TextHandler, exit_on_error, get_user_name, say
from evolve.config import EvolveConfig
from evolve.config_sources import Layer
from evolve.errors import EvolveError, InvalidConfigError, importing_extra
from evolve.integrations.server.auth import AccessStore
from evolve.runner.history import History
from evolve.runner.monitoring.logs import LOGGER, json_handler
from evolve.runner.state_folder import StateFolder
from evolve.runner.tasks.service import TASKS_AT_ONCE, TaskService

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Create, list or revoke the service's tokens.")
Name = Annotated[str, typer.Argument(help="The name of the token's holder, as the audit log shows it.")]
MaxTasks = Annotated[int, typer.Option(min=1, help="Run at most this many tasks at once. Others wait in a queue.")]


class _Role(str, Enum):
    viewer = "viewer"
    operator = "operator"
    admin = "admin"


def serve(
    name: RunName = None,
    host: Annotated[str, typer.Option(help="Listen on this address.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Listen on this port. The default is 8765, or any free port.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Accept requests for this host name. You can repeat this flag.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Read the certificate's private key from this file.")] = None,
    rate: Annotated[int, typer.Option(min=1, help="Allow each token this many requests a minute.")] = 1200,
    max_tasks: MaxTasks = TASKS_AT_ONCE,
    github: Annotated[
        list[str] | None,
        typer.Option(help="Answer comments in this repository: owner/name or owner/*. You can repeat this flag."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser, if this is a terminal.")] = True,
    database: Database = None,
) -> None:
    """Serve the page and the REST API for this project's runs and for submitted tasks."""
    with exit_on_error(), raise_on_signals(), suppress(KeyboardInterrupt):
        with importing_extra("serve", "`evolve serve`"):
            from evolve.integrations.server.app import build_server, open_listener
            from evolve.integrations.server.middleware import RequestRules
            from evolve.integrations.server.routes.github import open_github_routes
        if tls_key and not tls_cert:
            raise InvalidConfigError("--tls-key needs --tls-cert.")
        with (
            open_listener(host, port) as listener,
            _open_task_service(database, max_tasks) as task_service,
            closing(AccessStore(task_service.state.service_file)) as access,
            open_github_routes(task_service, github or ()) as github_router,
        ):
            address, port = listener.getsockname()[:2]
            names = [each.strip().lower().strip("[]") for given in allow_host or () for each in given.split(",")]
            ip = ipaddress.ip_address(address)
            if not ip.is_unspecified:
                names.append(host.lower())
            rules = RequestRules(hosts=tuple(names), rate=rate)
            server = build_server(task_service, access, rules, tls_cert, tls_key, github_router)
            url_host = f"[{host}]" if ":" in host else host
            scheme = "https" if tls_cert else "http"
            url = f"{scheme}://{'localhost' if ip.is_unspecified else url_host}:{port}/"
            if ip.is_loopback:
                _print_owner_link(
                    access, url, f"&run={task_service.history.run_id(name)}" if name else "", browser=browser
                )
            else:
                LOGGER.info("Serving on %s. Each client needs a token from `evolve token create`.", url)
                if not tls_cert:
                    LOGGER.warning("Tokens cross the network in the clear. Give --tls-cert, or use a proxy with TLS.")
            server.run([listener])


def report(
    name: RunName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to this file. The default is evolve-RUN.html.")
    ] = None,
    database: Database = None,
) -> None:
    """Write a run's page as one HTML file that works offline."""
    from evolve.integrations.server.dashboard.document import render_report

    with open_history(database) as history:
        run = history.run(name)
        output = output or Path(f"evolve-{run.log.run}.html")
        page = render_report(run).encode()
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_bytes(page)
        except OSError as error:
            raise EvolveError(f"Cannot write {output}: {error.strerror}. Name another file in --output.") from error
    say(f"Wrote {output} ({len(page) / 1e6:.1f} MB).")


def mcp(
    project: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Serve the project in this folder.")
    ] = Path(),
    max_tasks: MaxTasks = TASKS_AT_ONCE,
    database: Database = None,
) -> None:
    """Serve this project's runs to a coding agent, over MCP on standard input and output."""
    with exit_on_error(), raise_on_signals(), suppress(KeyboardInterrupt):
        with importing_extra("mcp", "`evolve mcp`"):
            from evolve.integrations.mcp import build_mcp_server
        os.chdir(project)
        with _open_task_service(database, max_tasks) as task_service:
            build_mcp_server(task_service).run()


@app.command()
def create(
    name: Name,
    role: Annotated[
        _Role,
        typer.Option(
            help="A viewer reads runs, an operator also starts and steers them, and an admin also manages tokens."
        ),
    ] = _Role.viewer,
) -> None:
    """Create a token and print it. Only its hash is stored."""
    with _open_access() as access:
        token = access.create(name, role.value)
        access.record(get_user_name(), "terminal", f"token create {name} {role.value}", 201)
    print(token)


@app.command("list")
def list_tokens() -> None:
    """List the tokens' names and roles."""
    with _open_access() as access:
        rows = [
            f"{datetime.fromtimestamp(each['created']):%Y-%m-%d}  {each['role']:<9}{each['name']}"
            for each in access.list_tokens()
        ]
    say("\n".join(rows) or "There are none. Make one with: evolve token create NAME")


@app.command()
def revoke(name: Name) -> None:
    """Revoke a token, so that it is refused from now on."""
    with _open_access() as access:
        access.revoke(name)
        access.record(get_user_name(), "terminal", f"token revoke {name}", 204)
    say(f"Revoked {name}.")


@contextmanager
def _open_access() -> Iterator[AccessStore]:
    """Open the project's tokens and audit log."""
    with exit_on_error():
        state = StateFolder.of(Path.cwd())
        state.create()
        with closing(AccessStore(state.service_file)) as access:
            yield access


@contextmanager
def _open_task_service(database: str | None, max_tasks: int) -> Iterator[TaskService]:
    """Set up logging, and open the task service for the current project."""
    config = EvolveConfig()
    logging.getLogger().addHandler(json_handler() if config.log_format == "json" else TextHandler())
    LOGGER.setLevel(logging.INFO)
    if database is None and "database" not in config.model_fields_set:
        with suppress(EvolveError), closing(History()) as history:  # The latest run may use another database.
            database = None if history.has_tasks() else history.location
    with closing(
        TaskService(Path.cwd(), Layer("flags", Path.cwd(), {"database": database}), max_tasks)
    ) as task_service:
        yield task_service


def _print_owner_link(access: AccessStore, url: str, link_suffix: str, *, browser: bool) -> None:
    """Print the link that makes its user an admin, and open it in a browser if possible.

    The token goes to standard output, and never to the log.
    """
    print(f"The page is at {url}#token={access.create_owner_token()}{link_suffix}", flush=True)
    print(f"That link makes you admin until Ctrl-C ends the server. The API is described at {url}docs", flush=True)
    has_screen = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if browser and has_screen and sys.stdout.isatty():
        threading.Thread(
            target=webbrowser.open, args=[f"{url}#code={access.create_owner_token()}{link_suffix}"], daemon=True
        ).start()
