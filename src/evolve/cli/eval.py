"""`evolve eval`: score the current files or a stored program."""

import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evolve.cli.flags import collect_settings, with_setting_flags
from evolve.cli.history import AsJson
from evolve.cli.run import raise_on_signals
from evolve.cli.summary import describe_usage
from evolve.cli.terminal import (
    EXIT_FAILED,
    EXIT_NO_GAIN,
    confirm,
    exit_on_error,
    format_row,
    make_console,
    to_safe_text,
)
from evolve.runner.evaluate import LATEST, SETTINGS, EvalReport, evaluate
from evolve.runner.standalone import StandaloneEvaluator
from evolve.serialization import to_json

Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Evolve's own tracebacks.")]


def build_terminal_evaluator(*, quiet: bool) -> StandaloneEvaluator:
    """Build an evaluator that asks for confirmation and shows its progress on the terminal."""
    return StandaloneEvaluator(
        confirm, lambda line: None if quiet else make_console(sys.stderr).print(to_safe_text(line, "dim"))
    )


@with_setting_flags(SETTINGS)
def eval_(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCRIPT | RUN]",
            help="Give a script to score your current files, RUN for that run's winner (or else its original), "
            "or RUN.N for its program N. By default, your current files are scored as the run scored them.",
        ),
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments, after --.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="RUN", help=f"Compare with this program: RUN, RUN.N or {LATEST}.")
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Score your current files, or score a stored program again.

    The exit code is 1 if scoring fails. With --against, it is 3 for a regression, which is a real loss, a failing check
    or a crash.
    """
    with exit_on_error(verbose=verbose), raise_on_signals():
        report = evaluate(
            what, against, tuple(arguments or ()), collect_settings(flags), build_terminal_evaluator(quiet=quiet)
        )
    if as_json:
        print(to_json(report), flush=True)
    else:
        _print_report(make_console(sys.stdout), report)
    if report.regression:
        raise SystemExit(EXIT_NO_GAIN)
    raise SystemExit(EXIT_FAILED if report.scored.error else 0)


def _print_report(output: Console, report: EvalReport) -> None:
    scored = report.scored
    if report.against:
        heading = Text("Regression. ", "bold red") if report.regression else Text("No regression. ", "bold green")
        output.print(Text.assemble(heading, to_safe_text(report.verdict)))
    elif scored.error:
        output.print(to_safe_text(report.verdict, "bold red"))
    else:
        scorer = report.script or f"the blueprint {report.blueprint}"
        output.print(to_safe_text(f"{scored.name}, scored once by {scorer}."))
    if scored.error:
        output.print(to_safe_text(scored.error))
    if scored.metrics:
        output.print()
        output.print(_build_table(report), soft_wrap=False)
    if scored.notes and not report.against:
        output.print(to_safe_text("\n" + "\n".join(f"{name}: {note}" for name, note in scored.notes.items())))
    if report.usage.requests or report.usage.cost_usd:
        output.print(to_safe_text(f"\n{describe_usage(report.usage)}", "dim"))
    for warning in report.warnings:
        output.print(Text.assemble(Text("Warning: ", "yellow"), to_safe_text(warning)))


def _build_table(report: EvalReport) -> Table:
    """Build a table of the metrics, with one column for each program that was scored."""
    versions = [version for version in (report.against, report.scored) if version and version.metrics]
    table = Table("Metric", box=None, pad_edge=False, header_style="dim")
    for version in versions:
        table.add_column(version.program or "Working tree", justify="right")
    metrics = [version.metrics for version in versions]
    holdouts = [version.holdout or {} for version in versions]
    for suffix, columns in (("", metrics), (" (holdout)", holdouts)):
        names = dict.fromkeys(name for column in columns for name in column)
        for name in sorted(names, key=lambda name: name != report.primary_metric):
            table.add_row(to_safe_text(name + suffix), *format_row([each.get(name) for each in columns]))
    return table
