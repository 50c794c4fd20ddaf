"""`evolve design`."""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from evolve.cli.eval import Quiet, Verbose, terminal_bench
from evolve.cli.flags import settings_among, with_setting_flags
from evolve.cli.history import AsJson
from evolve.cli.run import interruptible
from evolve.cli.summary import describe_usage
from evolve.cli.terminal import EXIT_FAILED, EXIT_INTERRUPTED, console, number, reporting, text
from evolve.ranking import Metrics
from evolve.runner.design.script_file import subject_of
from evolve.runner.standalone import MODEL_SETTINGS, PLACE_SETTINGS, SCORING_SETTINGS
from evolve.serialization import to_json

if TYPE_CHECKING:
    from evolve.runner.design.draft import Design

_SETTINGS = (
    *(*MODEL_SETTINGS, "max_cost", "max_total_tokens", "instructions", "context_files", "max_prompt_tokens"),
    *(*SCORING_SETTINGS, *PLACE_SETTINGS),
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
    from evolve.runner.design import draft as designing  # Every other command would start more slowly.

    with reporting(verbose=verbose), interruptible():
        subject = subject_of(target, Path.cwd())
        script = output.parent.resolve() / output.name if output else subject.default_script
        result = designing.design(goal, subject, script, attempts, settings_among(flags), terminal_bench(quiet=quiet))
    if as_json:
        print(to_json(result), flush=True)
    else:
        _print_design(console(sys.stdout), result)
    raise SystemExit(0 if result.proved else EXIT_INTERRUPTED if result.interrupted else EXIT_FAILED)


def _print_design(output: Console, result: "Design") -> None:
    script, proof = os.path.relpath(result.script) if result.script else "", result.proof
    if result.proved:
        output.print(
            Text.assemble(Text("Proved: ", "bold green"), text(f"{script} scores {', '.join(result.targets)}."))
        )
    else:
        saved = f"The draft that got furthest is in {script}." if script else "There is no draft."
        output.print(Text.assemble(Text("Not proved. ", "bold red"), text(f"{saved} {result.stopped}")))
    if proof.metrics:
        held = f"; on the holdout, {_shown(proof.holdout)}" * bool(proof.holdout)
        output.print(
            text("\n".join(f"  {line}" for line in [f"Your code scores {_shown(proof.metrics)}{held}.", *proof.caught]))
        )
    if result.reason:
        output.print(Text.assemble(Text("Why not: ", "yellow"), text(result.reason)))
    output.print(text(describe_usage(result.usage), "dim"))
    if result.proved:
        advice = "\nRead it, since a search will chase whatever it rewards. Then: "
        output.print(Text.assemble(advice, text(f"evolve run {shlex.quote(script)}", "bold")))
    elif script:
        output.print(Text.assemble("\nMend it, and try it with: ", text(f"evolve eval {shlex.quote(script)}", "bold")))


def _shown(metrics: Metrics) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in metrics.items())
