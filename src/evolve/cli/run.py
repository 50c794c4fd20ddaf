"""`evolve optimize`, and what every run at the terminal shares: its progress, summary, signals and exit code."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from evolve.cli.flags import collect_settings, with_run_flags
from evolve.cli.progress import show_progress
from evolve.cli.summary import print_summary
from evolve.cli.terminal import (
    EXIT_INTERRUPTED,
    EXIT_NO_GAIN,
    confirm,
    exit_on_error,
    make_console,
    report_error,
    to_safe_text,
)
from evolve.config_sources import Layer
from evolve.errors import EvolveError, InvalidConfigError, NothingChangedError
from evolve.program import AIMS, OptimizeRequest
from evolve.runner.execute import FinishedRun, evolve_script
from evolve.runner.request import RunRequest, request_for
from evolve.runner.state_folder import StateFolder
from evolve.serialization import to_json
from evolve.text import format_count

Aim = Enum("Aim", {name: name for name in AIMS})  # type: ignore[misc]


def run_at_terminal(build_request: Callable[[Layer], RunRequest], cwd: Path, flags: Mapping[str, Any]) -> int:
    """Carry out a run, print its progress and result, and return the exit code.

    `build_request` makes the run request from the settings that were given as flags.
    """

    def notify(words: str) -> None:
        if not flags["quiet"]:
            make_console(sys.stderr).print(to_safe_text(words, "dim"))

    with (
        exit_on_error(verbose=flags["verbose"]),
        raise_on_signals(),
        show_progress(quiet=flags["quiet"], verbose=flags["verbose"]) as watch,
    ):
        request = build_request(replace(collect_settings(flags), folder=cwd))
        request = replace(request, resume=flags["run"] or flags["resume"])
        try:
            outcome = evolve_script(_add_plan(request, flags), watch, confirm, notify)
        except NothingChangedError as why:  # In CI, that is no failure.
            print(to_json({"run": None, "improved": False, "verdict": str(why)}) if flags["json"] else why, flush=True)
            return EXIT_NO_GAIN if flags["require_improvement"] else 0
    errors = [outcome.error] if outcome.error else []
    applied: list[str] = []
    try:
        applied = outcome.apply() if flags["apply"] else []
    except EvolveError as error:
        errors.append(error)
    if flags["json"]:
        print(to_json(outcome.result), flush=True)
    elif outcome.result.baseline.metrics:
        _print_outcome(outcome, applied, spaced=not flags["quiet"])
    if errors:
        return max(report_error(error, verbose=flags["verbose"]) for error in errors)
    if outcome.result.status == "interrupted":
        return EXIT_INTERRUPTED
    return EXIT_NO_GAIN if flags["require_improvement"] and not outcome.result.improved else 0


def _add_plan(request: RunRequest, flags: Mapping[str, Any]) -> RunRequest:
    """Return the request with the plan that `--plan` and `--var` give, if any."""
    if not flags["plan"] and not flags["var"]:
        return request
    if not flags["plan"] or request.optimize_request:
        raise InvalidConfigError("--plan is for a script, and --var for a --plan. A blueprint has its own stages.")
    from evolve.runner.plans.planner import read_plan

    return replace(request, plan=read_plan((request.cwd / flags["plan"]).resolve(), flags["var"] or ()))


def _print_outcome(outcome: FinishedRun, applied: list[str], *, spaced: bool) -> None:
    """Print the result of a run, and the command that the user probably wants next."""
    result, output = outcome.result, make_console(sys.stdout)
    if spaced and sys.stderr.isatty():
        make_console(sys.stderr).print()
    print_summary(output, outcome.account, result, Path(result.patch).read_bytes() if result.patch else b"")
    if result.status != "completed" and result.counts.proposed:
        output.print(to_safe_text("\nTo continue this run, add: --resume"))
    if applied:
        output.print(to_safe_text(f"\nApplied to {', '.join(applied)}."))
    elif result.branch:
        name, commits = result.branch.name, format_count(len(result.branch.commits), "commit")
        output.print(to_safe_text(f"\nYour files are unchanged. The branch {name} has {commits}."))
        output.print(to_safe_text(f"The text of a pull request is in {os.path.relpath(result.branch.pull_request)}"))
    elif result.improved:
        is_here = StateFolder.above(Path.cwd()) == StateFolder(outcome.root)
        move = "" if is_here else f"cd {shlex.quote(os.path.relpath(outcome.root))} && "
        output.print(
            Text("\nYour files are unchanged. To apply this: ")
            + to_safe_text(f"{move}evolve apply {result.run}", "bold")
        )
    elif result.counts.failed + result.counts.rejected + result.counts.timeout and result.proposer != "builtin":
        first = next((stage.runs[0] for stage in result.stages if stage.candidates), result.run)
        output.print(to_safe_text(f"\nTo see a candidate's prompt, reply and output: evolve show {first}.1"))


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Make both SIGINT and SIGTERM raise `KeyboardInterrupt` within the block.

    This overrides any handlers that the script or its event loop has set.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {kind: signal.signal(kind, signal.default_int_handler) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for kind, handler in before.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


@with_run_flags
def optimize(
    code: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE::FUNCTION]...",
            help="The functions, or files or folders in which to find the slowest.",
            show_default="the hot spots of the benchmarks, or else of the tests",
        ),
    ] = None,
    aim: Annotated[
        Aim | None,
        typer.Option(
            "--for", case_sensitive=False, help="Choose what to improve: speed (the default), memory or readability."
        ),
    ] = None,
    blueprint: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Score by this blueprint: a name from evolve blueprint list, or a file."),
    ] = None,
    workload: Annotated[
        str,
        typer.Option(metavar="COMMAND", help="Make this command faster. Its calls take the place of the tests' calls."),
    ] = "",
    changed: Annotated[
        str, typer.Option(metavar="REF", help="Look only at the functions that differ from this commit.")
    ] = "",
    branch: Annotated[
        str,
        typer.Option(metavar="NAME", help="Commit each gain to this new Git branch, and write a pull request's text."),
    ] = "",
    tests: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Run only the tests at this path. You can repeat this flag."),
    ] = None,
    examples: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="Read the examples for the prompt blueprint from this file.", rich_help_panel="Inputs"
        ),
    ] = "",
    draft_inputs: Annotated[
        bool | None,
        typer.Option(
            "--draft-inputs/--no-draft-inputs",
            help="Have the model draft inputs if no test or annotation gives any.",
            rich_help_panel="Inputs",
            show_default="on with --blueprint",
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Improve functions or a whole program without a scoring script, and keep their behaviour and tests."""

    def build_request(overrides: Layer) -> RunRequest:
        if aim and blueprint:
            raise InvalidConfigError("--for chooses a blueprint, so it cannot go with --blueprint. Keep one.")
        if branch and flags["apply"]:
            raise InvalidConfigError("--branch leaves your files as they are, so it cannot go with --apply. Keep one.")
        is_repeated = (flags["resume"] or flags["run"]) and not (code or workload)
        if is_repeated and (aim or blueprint or tests or examples or draft_inputs is not None):
            raise InvalidConfigError("Without FILE::FUNCTION, --resume repeats the run's own choices. Give none.")
        optimize_request = OptimizeRequest(
            blueprint=blueprint or AIMS[aim.value if aim else "speed"],
            targets=tuple(code or ()),
            workload=workload,
            tests=tuple(tests or ()),
            examples=examples,
            drafts=bool(blueprint) if draft_inputs is None else draft_inputs,
            whole_program=not code or bool(changed) or (bool(workload) and not all("::" in each for each in code)),
            changed=changed,
            branch=branch,
        )
        return request_for(optimize_request, overrides, Path.cwd())

    raise SystemExit(run_at_terminal(build_request, Path.cwd(), flags))
