"""The `evolve` command."""

from collections.abc import Callable
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated, Any

import typer

from evolve.cli import control, db, history, serve, templates
from evolve.cli.design import design
from evolve.cli.doctor import doctor
from evolve.cli.eval import eval_
from evolve.cli.flags import with_run_flags
from evolve.cli.garbage_collection import collect_less_often
from evolve.cli.github import github
from evolve.cli.help import HELP_STYLE, GroupedCommands, GroupedFlags
from evolve.cli.init import init
from evolve.cli.run import optimize, run_at_terminal
from evolve.config_sources import Layer
from evolve.runner.request import RunRequest, request_for_path

app = typer.Typer(
    cls=GroupedCommands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, **HELP_STYLE
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evolve {installed_version('evolve-sdk')}")
        raise typer.Exit


@app.callback()
def _evolve(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Mark a function, score it, and get a patch that is measurably better."""


@with_run_flags
def run(
    script: Annotated[
        Path | None,
        typer.Argument(
            metavar="SCRIPT | FOLDER",
            help="The script with the entry point, or the folder of a task for OpenEvolve, ShinkaEvolve or "
            "SkyDiscover. Leave it out with --command.",
        ),
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments, after --.")] = None,
    **flags: Any,
) -> None:
    """Evolve code that a script, a command or another tool's task scores in the sandbox."""

    def build_request(overrides: Layer) -> RunRequest:
        return request_for_path(script, overrides, Path.cwd(), arguments or ())

    raise SystemExit(run_at_terminal(build_request, Path.cwd(), flags))


_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Improve code": [init, run, optimize, design, eval_, doctor],
    "Use the results": [
        history.runs,
        history.show,
        history.diff,
        history.apply,
        history.export,
        history.trace,
        serve.report,
    ],
    "Steer a live run": [control.guide, control.pause, control.continue_, control.stop],
    "Connect to other tools": [serve.serve, serve.mcp, github],
}
for heading, commands in _COMMANDS.items():
    for command in commands:
        has_settings = command in (run, optimize, design, eval_)
        app.command(command.__name__.rstrip("_"), cls=GroupedFlags if has_settings else None, rich_help_panel=heading)(
            command
        )
for name, group in {**templates.build_groups(), "token": serve.app, "db": db.app}.items():
    app.add_typer(group, name=name, rich_help_panel="Manage")


def main() -> None:
    """Run the `evolve` command with the arguments of this process."""
    collect_less_often()
    app(prog_name="evolve")
