"""The `evolve` command."""

from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated, Any

import typer

from evolve.cli import control as steering
from evolve.cli import db, history, serve, templates
from evolve.cli.design import design
from evolve.cli.doctor import doctor
from evolve.cli.eval import eval_
from evolve.cli.flags import with_run_flags
from evolve.cli.github import github
from evolve.cli.history import trace
from evolve.cli.init import init
from evolve.cli.run import optimize, run_at_terminal
from evolve.config_sources import Layer
from evolve.runner.request import RunRequest

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evolve {installed_version('evolve-sdk')}")
        raise typer.Exit


@app.callback()
def _evolve(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Mark a function, score it, and get a patch that is measurably better."""


@app.command()
@with_run_flags
def run(
    script: Annotated[Path, typer.Argument(help="The script with the entry point.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments, after --.")] = None,
    **flags: Any,
) -> None:
    """Evolve a script, running it only in the sandbox."""

    def request(overrides: Layer) -> RunRequest:
        return RunRequest(
            script=script.resolve(), overrides=overrides, cwd=Path.cwd(), arguments=tuple(arguments or ())
        )

    raise SystemExit(run_at_terminal(request, Path.cwd(), flags))


app.command()(optimize)
app.command()(design)
app.command("eval")(eval_)
for command in (init, doctor, history.runs, history.show, history.diff, history.apply, history.export, trace):
    app.command()(command)
for control in (steering.guide, steering.pause, steering.continue_, steering.stop):
    app.command(control.__name__.rstrip("_"))(control)
for front in (serve.serve, serve.report, serve.mcp, github):
    app.command()(front)
templates.add_to(app)
app.add_typer(serve.app, name="token")
app.add_typer(db.app, name="db")


def main() -> None:
    app(prog_name="evolve")
