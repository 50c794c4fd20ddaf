"""Writes the commit messages and the text of a pull request for a run's gains."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.events import RunStarted
from evolve.program import Program
from evolve.result import Result
from evolve.runner.markup import format_code, format_commit_text, format_prose
from evolve.runner.whole_program.run import WholeProgramRun
from evolve.runner.whole_program.steps import format_factor
from evolve.scorers.speedup import format_seconds
from evolve.search.run import Run
from evolve.text import format_count

_WIDTH, _LONGEST_ITEM = 72, 2000


@dataclass(frozen=True, kw_only=True)
class ConfirmedGain:
    """One gain, which becomes one commit."""

    program: Program
    """It includes the gains before this one."""
    title: str
    idea: str
    evidence: Sequence[str]
    warnings: Sequence[str]


def list_gains(run: Run, result: Result) -> list[ConfirmedGain]:
    """Return the gains of a run that has a winner, in the order in which they were made."""
    assert run.winner
    original = run.executor.project.sources.original("")
    if not isinstance(run, WholeProgramRun):
        verb = "Speed up" if result.primary_metric == "speedup" else "Improve"
        return [
            ConfirmedGain(
                program=run.winner,
                title=f"{verb} {_name_changes(original, run.winner)}",
                idea=run.winner.idea,
                evidence=[result.verdict, *result.checked],
                warnings=result.warnings,
            )
        ]
    gains = run.search_state.gains
    programs = [run.get_program(step.program) for step in gains]
    return [
        ConfirmedGain(
            program=program,
            title=f"Speed up {_name_changes(before, program)}",
            idea=step.idea,
            evidence=[step.verdict, *step.checked],
            warnings=step.warnings,
        )
        for step, before, program in zip(gains, [original, *programs], programs, strict=False)
    ]


def format_commit_message(gain: ConfirmedGain) -> str:
    """Return a commit message with the idea and the evidence."""
    paragraphs = [format_commit_text(each) for each in (_first_paragraph(gain.idea), *gain.evidence)]
    return "\n\n".join([gain.title, *(textwrap.fill(each, _WIDTH) for each in paragraphs if each.strip())]) + "\n"


def format_pull_request(
    started: RunStarted,
    result: Result,
    gains: Sequence[ConfirmedGain],
    commits: Sequence[str],
    uncommitted: Sequence[str],
) -> str:
    """Return Markdown whose first line is the title. `commits` begins with the one that the branch builds on."""
    command = started.optimize_request.workload if started.optimize_request else ""
    parts = [f"# {format_prose(gains[0].title)}" if len(gains) == 1 else f"# Speed up {len(gains)} hot spots"]
    if command and result.workload:
        time = result.workload
        parts = [
            f"# Make {format_code(command)} {format_factor(time.before / time.after)} times faster",
            f"It took {format_seconds(time.before)} and now takes {format_seconds(time.after)}. These are the medians "
            f"of {format_count(time.runs, 'fresh run')} of each version, made in turns in a sandbox.",
        ]
    elif result.hot_spots:
        parts.append(format_prose(result.verdict, _LONGEST_ITEM))
    if result.hot_spots:
        rows = (
            _format_row(format_code(each.target), f"{each.share:.0%}", format_prose(each.outcome or "Not tried"))
            for each in result.hot_spots
        )
        parts.append("\n".join(["| Hot spot | Share of the time | Outcome |", "|---|---|---|", *rows]))
        parts += ["## The combined patch", _format_list(result.checked)]
    for gain, commit in zip(gains, commits[1:], strict=True):
        idea = (
            f"The proposer's description: {format_prose(_first_paragraph(gain.idea), _LONGEST_ITEM)}"
            if gain.idea
            else ""
        )
        parts += [f"## {format_prose(gain.title)} ({commit[:9]})", idea, _format_list(gain.evidence)]
    warnings = list(dict.fromkeys(result.warnings))
    if len(gains) > 1 and any(gain.warnings for gain in gains):
        warnings.append("A function's warnings give line numbers as of its own commit. Later commits may move them.")
    if uncommitted:
        warnings.append(
            f"The checks ran with uncommitted changes to {', '.join(uncommitted)}, which this branch lacks."
        )
    parts += [
        "## Before you merge",
        _format_list(["The checks are evidence and not proof, so read the diff.", *warnings]),
    ]
    parts.append(f"Evolve measured this on {commits[0][:9]}, in run {result.run}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _name_changes(before: Program, after: Program) -> str:
    ids = [id for id, text in after.targets.items() if text != before.targets[id]] or list(after.targets)
    names = [id.rpartition("::")[2].partition("#")[0] for id in ids]
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"


def _format_list(items: Sequence[str]) -> str:
    return "\n".join(f"- {format_prose(item, _LONGEST_ITEM)}" for item in items)


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _first_paragraph(idea: str) -> str:
    """Return an idea without the notes on its reply that follow it."""
    return idea.partition("\n\n")[0]
