"""`evolve design`: have the model draft a scoring script."""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from evolve.cli.eval import Quiet, Verbose, build_terminal_evaluator
from evolve.cli.flags import collect_settings, with_setting_flags
from evolve.cli.history import AsJson
from evolve.cli.run import raise_on_signals
from evolve.cli.summary import describe_usage
from evolve.cli.terminal import EXIT_FAILED, EXIT_INTERRUPTED, exit_on_error, format_number, make_console, to_safe_text
from evolve.ranking import Metrics
from evolve.runner.design.script_file import find_subject
from evolve.runner.standalone import EXECUTOR_SETTINGS, MODEL_SETTINGS, SCORING_SETTINGS
from evolve.serialization import to_json

if TYPE_CHECKING:
    from evolve.runner.design.draft import Design

_SETTINGS = (
    *(*MODEL_SETTINGS, "max_cost", "max_total_tokens", "instructions", "context_files", "max_prompt_tokens"),
    *(*SCORING_SETTINGS, *EXECUTOR_SETTINGS),
)


@with_setting_flags(_SETTINGS)
def design(
    goal: Annotated[str, typer.Argument(help="What a better version is.")],
    target: Annotated[str, typer.Argument(metavar="FILE[::NAME]", help="The code to improve. It is not changed.")],
    output: Annotated[
        Path | None, typer.Option(help="Write the script to this new file. The default is evolve_FILE.py.")
    ] = None,
    attempts: Annotated[int, typer.Option(min=1, max=20, help="Ask for at most this many drafts.")] = 3,
    as_json: AsJson = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Have the model draft a scoring script, and test it in the sandbox.

    The exit code is 1 if no draft passes. The best draft is saved even then.
    """
    from evolve.runner.design import draft as designing  # Imported here so that other commands start faster.

    with exit_on_error(verbose=verbose), raise_on_signals():
        subject = find_subject(target, Path.cwd())
        script = output.parent.resolve() / output.name if output else subject.default_script
        result = designing.design(
            goal, subject, script, attempts, collect_settings(flags), build_terminal_evaluator(quiet=quiet)
        )
    if as_json:
        print(to_json(result), flush=True)
    else:
        _print_design(make_console(sys.stdout), result)
    if result.proved:
        raise SystemExit(0)
    raise SystemExit(EXIT_INTERRUPTED if result.interrupted else EXIT_FAILED)


def _print_design(output: Console, result: "Design") -> None:
    script = os.path.relpath(result.script) if result.script else ""
    proof = result.proof
    if result.proved:
        output.print(
            Text.assemble(Text("Proved: ", "bold green"), to_safe_text(f"{script} scores {', '.join(result.targets)}."))
        )
    else:
        saved = f"The draft that got furthest is in {script}." if script else "There is no draft."
        output.print(Text.assemble(Text("Not proved. ", "bold red"), to_safe_text(f"{saved} {result.stopped}")))
    if proof.metrics:
        holdout = f"; on the holdout, {_format_metrics(proof.holdout)}" if proof.holdout else ""
        output.print(
            to_safe_text(
                "\n".join(
                    f"  {line}"
                    for line in [f"Your code scores {_format_metrics(proof.metrics)}{holdout}.", *proof.caught]
                )
            )
        )
    if result.reason:
        output.print(Text.assemble(Text("Why not: ", "yellow"), to_safe_text(result.reason)))
    output.print(to_safe_text(describe_usage(result.usage), "dim"))
    if result.proved:
        advice = "\nRead it, because the search will favour whatever it rewards. Then: "
        output.print(Text.assemble(advice, to_safe_text(f"evolve run {shlex.quote(script)}", "bold")))
    elif script:
        output.print(
            Text.assemble("\nFix it, and try it with: ", to_safe_text(f"evolve eval {shlex.quote(script)}", "bold"))
        )


def _format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {format_number(value)}" for name, value in metrics.items())
