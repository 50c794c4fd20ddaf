"""The commands that read stored runs: `runs`, `show`, `diff`, `apply`, `export` and `trace`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evolve.cli.summary import describe_cost, describe_state, print_diff, print_state, print_summary
from evolve.cli.terminal import exit_on_error, format_row, make_console, to_safe_text
from evolve.config import EvolveConfig
from evolve.config_sources import Layer
from evolve.database.programs import ProgramIndex
from evolve.database.timing import TimeSpan, build_timeline
from evolve.errors import EvolveError
from evolve.events import JUDGE
from evolve.program import Program
from evolve.runner.account import RunAccount, name_targets
from evolve.runner.history import History, StoredRun, extract_reply
from evolve.runner.state_folder import StateFolder
from evolve.serialization import to_json
from evolve.source import patch

RunName = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id. The default is the latest run.")]
RunOrProgram = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="A run's id, or RUN.N for its program N. The default is the latest run."),
]
Database = Annotated[str | None, typer.Option(help="Use this database in place of the one that the latest run used.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_TIMELINE_WIDTH = 24


@contextmanager
def open_history(database: str | None, *, create: bool = False) -> Iterator[History]:
    """Open the stored runs. An `EvolveError` in the block is printed and ends the command."""
    with exit_on_error(), closing(History(database or _find_configured_database(), create=create)) as history:
        yield history


def _find_configured_database() -> str | None:
    """Return the database that the settings name, if the project has had no run yet. `memory` holds no runs."""
    if (state := StateFolder.above(Path.cwd())) and state.latest():
        return None
    config = EvolveConfig()
    return config.resolve_database() if "database" in config.model_fields_set and config.database != "memory" else None


def runs(database: Database = None, as_json: AsJson = False) -> None:
    """List the runs and the waiting tasks, oldest first."""
    with open_history(database) as history:
        if as_json:
            for run in history.runs():
                print(to_json(run.summary.result))
            return
        accounts = history.accounts(skips_damaged=False)
    titles = ("Run", "Started", "Script", "Status", "Tried", "Metric", "Original", "Best", "From", "Cost")
    table = Table(*titles, box=None, pad_edge=False)
    for account in accounts:
        table.add_row(*map(to_safe_text, _describe_row(account)))
    output = make_console(sys.stdout)
    output.width = max(output.width, 200)  # Never cut a run's id short.
    output.print(table, soft_wrap=False)


def _describe_row(account: RunAccount) -> list[str]:
    """Return the cells of a run's row. Of several objectives, it shows the one on which the winner won."""
    shown = next((each for each in account.objectives if each.metric == account.gain_metric), None)
    is_scored = shown and shown.original is not None
    return [
        account.run,
        datetime.fromtimestamp(account.started).strftime("%Y-%m-%d %H:%M"),
        name_targets(account.targets) if account.blueprint else account.script,
        describe_state(account),
        str(account.candidates),
        account.gain_metric or "-",
        *format_row([shown.original, shown.best] if shown else [None, None], missing="-"),
        account.best_source if is_scored else "-",
        describe_cost(account.usage),
    ]


def show(name: RunOrProgram = None, database: Database = None, as_json: AsJson = False) -> None:
    """Show a run, or one program with its prompt, reply and output."""
    output = make_console(sys.stdout)
    with open_history(database) as history:
        if name and not as_json and (account := history.account(name)).seed is None:  # A task with no run.
            print_state(output, account)
            _print_error(output, account)
            return
        run = history.run(name)
        if name and "." in name:
            if as_json:
                print(to_json(_export_program(run, run.read_index(), run.program(name))))
            else:
                _show_program(output, run, run.program(name))
        elif as_json:
            print(to_json(run.summary.result))
        else:
            _show_run(output, run)


def _show_run(output: Console, run: StoredRun) -> None:
    account, winner = run.account, run.winner()
    print_summary(output, account, run.summary.result, patch.render_patch(run.sources, winner) if winner else b"")
    _print_error(output, account)
    example = account.best_program or run.summary.result.best.id
    output.print(to_safe_text(f"\nTo see one program: evolve show {example}", "dim"))


def _print_error(output: Console, account: RunAccount) -> None:
    if account.error and account.error != account.why:
        output.print(Text("\nError: ", "bold red") + to_safe_text(account.error, "not bold default"))


def diff(name: RunOrProgram = None, database: Database = None) -> None:
    """Print the winning patch."""
    with open_history(database) as history:
        run = history.run(name)
        program = _choose_program(run, name)
        if program is None:
            make_console(sys.stderr).print(to_safe_text(run.explain_no_winner()))
        elif sys.stdout.isatty():
            print_diff(make_console(sys.stdout), patch.render_patch(run.sources, program))
        else:
            sys.stdout.buffer.write(patch.render_patch(run.sources, program, run.root))


def apply(name: RunOrProgram = None, database: Database = None) -> None:
    """Write the winner into your files, and keep your other edits."""
    with open_history(database) as history:
        run = history.run(name)
        program = _choose_program(run, name)
        if program is None:
            raise EvolveError(run.explain_no_winner())
        if program.status != "ok":
            raise EvolveError(
                f"Program {program.id} has the status `{program.status}`. Only one that is `ok` is applied."
            )
        if run.summary.result.improved and program.id == run.summary.result.best.id:
            changed = _apply_winner(run, program, history.location)
        else:
            changed = patch.apply_program(run.sources, program, run.root)
    message = f"Applied {program.id} to {', '.join(changed)}." if changed else f"Your files already hold {program.id}."
    make_console(sys.stdout).print(to_safe_text(message))


def _apply_winner(run: StoredRun, winner: Program, database: str) -> list[str]:
    """Apply a winner, and measure it again if need be. What that takes is slow to import."""
    from evolve.cli.eval import build_terminal_evaluator
    from evolve.runner.apply import apply_winner
    from evolve.runner.evaluate import rebuild_request

    make_request = partial(rebuild_request, run, database, Layer("the flags", run.root, {}), None, ())
    return apply_winner(run, winner, make_request, build_terminal_evaluator(quiet=False))


def export(name: RunName = None, database: Database = None) -> None:
    """Print a run's programs as JSON Lines, the original first."""
    with open_history(database) as history:
        run = history.run(name)
        for stage, each in [(None, run), *run.stages()]:
            catalogue = each.read_index()
            for program in catalogue:
                print(to_json({**_export_program(each, catalogue, program), "stage": stage}))


def _choose_program(run: StoredRun, name: str | None) -> Program | None:
    """Return the program that `name` gives as `RUN.N`, or else the run's winner."""
    return run.program(name) if name and "." in name else run.winner()


def _export_program(run: StoredRun, catalogue: ProgramIndex, program: Program) -> dict[str, object]:
    """Return the JSON object that `evolve export` prints for a program."""
    exchanges = [each for each in catalogue.exchanges(program.id) if each.kind != JUDGE]
    answers = catalogue.answers(program.id)
    files = run.sources.files
    changed = run.sources.texts(program)
    unchanged = {path: file.document.decode(file.document.content) for path, file in files.items()}
    return {
        "id": program.id,
        "parents": program.parents,
        "status": program.status,
        "metrics": program.metrics,
        "notes": program.notes,
        "error": program.error,
        "idea": program.idea,
        "files": {**unchanged, **changed} if program.targets else {},
        "reply": exchanges[-1].reply if exchanges else None,
        "applied_by": program.applied_by,
        "step": answers[-1].kind if answers else None,
        "model": answers[-1].model if answers else None,
        "front": any(version.id == program.id for version in run.summary.result.front),
    }


def _show_program(output: Console, run: StoredRun, program: Program) -> None:
    """Print a program's idea, metrics, prompts, replies, output and change."""

    def section(title: str, body: str | None) -> None:
        if body and body.strip():
            output.print(Text(f"\n{title}", "bold"))
            output.print(to_safe_text(body.rstrip()))

    ancestry = f", a child of {' and '.join(program.parents)}" if program.parents else ", the original"
    output.print(to_safe_text(f"Program {program.id}{ancestry}: {program.status}", "bold"))
    section("Idea", program.idea)
    section("Metrics", "\n".join(f"{name}: {value}" for name, value in {**program.metrics, **program.notes}.items()))
    borrowed = [f"{name}: {value}" for name, value in program.solution_metrics.items()]
    gain = [f"It improved that solution by {program.solution_gain:.6g}."] if program.solution_gain else []
    section("Metrics when it started from the kept solution", "\n".join([*borrowed, *gain]))
    section("Error", program.error)
    for exchange in run.read_index().exchanges(program.id):
        section(f"Prompt ({exchange.kind})", exchange.prompt)
        section("Reply", extract_reply(exchange))
    for evaluated in [each for each in run.read_index().evaluations(program.id) if not each.draft][:1]:
        section(f"Output (seed {evaluated.seed}, {evaluated.evaluation.seconds:.3f} s)", evaluated.evaluation.output)
    if change := patch.render_patch(run.sources, program):
        output.print(Text("\nChange from the original", "bold"))
        print_diff(output, change)
    elif not program.parents:
        section("Code", program.code)


def trace(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN.N]", help="A program's id, or only N for the latest run. The default is the best program."
        ),
    ] = None,
    database: Database = None,
    as_json: AsJson = False,
) -> None:
    """Show the timeline of the step that made a program, and of its later evaluations."""
    with open_history(database) as history:
        is_number = bool(name and name.isdecimal())
        run = history.run(None if is_number else name)
        program = run.program(name if name and (is_number or "." in name) else run.summary.result.best.id)
        spans = build_timeline(run.read_index().events(program.id))
    if as_json:
        print(to_json({"program": program.id, "spans": spans}))
        return
    output = make_console(sys.stdout)
    output.print(to_safe_text(f"Program {program.id}: {program.status}", "bold"))
    table = Table("Part", box=None, pad_edge=False, header_style="dim")
    for title in ("After", "Took", "", ""):
        table.add_column(title, justify="right" if title else "left", no_wrap=len(table.columns) < 4)
    ended = next((span.end for span in spans if span.facts.get("context") == "search"), spans[-1].end if spans else 0)
    for span in spans:
        began = spans[0].start
        facts = ", ".join(
            str(span.facts[name]) for name in ("kind", "model", "context", "status") if name in span.facts
        )
        bar = _draw_bar(span, began, ended, "#" if output.options.ascii_only else "█")
        table.add_row(
            span.name,
            f"{span.start - began:,.3f} s",
            f"{span.end - span.start:,.3f} s",
            bar,
            to_safe_text(facts, "dim"),
        )
    output.print(table if spans else "It has not been run yet.", soft_wrap=False)


def _draw_bar(span: TimeSpan, began: float, ended: float, block: str) -> Text:
    """Draw a span as a bar. The bars cover only the step itself, because later evaluations may come hours after it."""
    start, end = (round(_TIMELINE_WIDTH * (moment - began) / (ended - began or 1)) for moment in (span.start, span.end))
    return Text(
        " " * start + block * max(1, end - start) if span.end <= ended else "", "red" if span.failed else "green"
    )
